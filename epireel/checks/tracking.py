"""Whether a state follows its action, element by element, and how many rows later."""

from typing import NamedTuple

import numpy as np

from epireel.checks.evidence import Evidence
from epireel.schema.spans import Array

_LONGEST_DELAY_S = 0.6
_FOLLOWS = 0.7
_MOST_ROWS, _MOST_DELAYS = 2000, 64


class Tracking(NamedTuple):
    delay: int
    commands: Array
    """For each row of the state, the action that should have brought it there."""


def tracking_of(evidence: Evidence) -> Tracking | None:
    """None where the action is of another kind, such as a velocity, or is a mere copy and so no second witness."""
    state, action = evidence.state, evidence.action
    if len(state.names) != len(action.names) or not action.scale or not state.scale:
        return None
    moving, rows = action.ranges > 0.25 * action.scale, np.arange(0, len(evidence), -(-len(evidence) // _MOST_ROWS))
    reached = state.values[rows][:, moving]
    longest = evidence.rows(_LONGEST_DELAY_S)
    delays = range(0, longest + 1, -(-longest // _MOST_DELAYS))
    fits = [np.median(_correlations(reached, action.values[(rows - delay).clip(0)][:, moving])) for delay in delays]
    if max(fits) < _FOLLOWS or any(copied_rows(evidence, ahead).mean() > 0.5 for ahead in (0, 1)):
        return None
    delay = delays[int(np.argmax(fits))]
    return Tracking(delay, action.values[(np.arange(len(evidence)) - delay).clip(0)])


def copied_rows(evidence: Evidence, ahead: int) -> Array:
    """Where the action is the very state of so many rows later."""
    state, action = evidence.state, evidence.action
    if len(state.names) != len(action.names) or not state.names:
        return np.zeros(len(evidence), bool)
    later = state.raw[(np.arange(len(evidence)) + ahead).clip(max=len(evidence) - 1)]
    return np.asarray(
        ((later == action.raw) | (np.isnan(later) & np.isnan(action.raw))).all(axis=1) & action.is_usable.any(axis=1)
    )


def _correlations(first: Array, second: Array) -> Array:
    first, second = first - first.mean(axis=0), second - second.mean(axis=0)
    spread = np.sqrt(np.square(first).sum(axis=0) * np.square(second).sum(axis=0))
    return np.asarray((first * second).sum(axis=0) / np.where(spread > 0, spread, np.inf))
