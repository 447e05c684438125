"""What a reply's steps mean in an episode: their rows, their absolute actions, and what was recorded there.

Replay's summary, `score` and the viewer all read replies through `Timeline`, so they cannot disagree.
"""

import hashlib
import math
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from epireel.readers.episode import Episode
from epireel.readers.filters import has_key
from epireel.readers.store import Dims
from epireel.readers.training.pooling import valid_values
from epireel.readers.training.store_statistics import relative_pairs, state_counterparts
from epireel.readers.windows.rows import Clock
from epireel.schema import spans
from epireel.schema.errors import UsageError
from epireel.schema.spans import Array

SAME_MOMENT = 0.1
"""In periods. Timestamps jitter, so a step this near a row is that row's."""
_GAP_PERIODS = 1.5
_RELATIVE = ("state", "previous")


@dataclass(frozen=True)
class StepOptions:
    """What the user says about a policy's steps. None means that nothing was said."""

    policy_fps: float | None = None
    relative_to: str | None = None
    dims: tuple[Any, ...] | None = None
    """Numbers, globs, a mask, or pairs of an action's element and a state's. They survive JSON."""

    @classmethod
    def checked(cls, policy_fps: float | None = None, relative_to: str | None = None, dims: Dims = None) -> Self:
        if policy_fps is not None and not (
            isinstance(policy_fps, numbers.Real) and 1e-6 < float(policy_fps) < math.inf
        ):
            raise UsageError(f"--policy-fps must be a positive number of steps a second, not {policy_fps!r}.")
        if relative_to not in (None, "none", *_RELATIVE):
            raise UsageError(f"--relative-to takes state, previous or none, not {relative_to!r}.")
        if dims is not None and relative_to not in _RELATIVE:
            raise UsageError("--dims needs --relative-to state or --relative-to previous.")
        items: Any = dims.items() if isinstance(dims, Mapping) else dims
        items = items if isinstance(items, Iterable) and not isinstance(items, str) else [items]
        plain = None if dims is None else tuple(map(_plain, items))
        if len({isinstance(item, tuple) for item in plain or ()}) > 1:
            raise UsageError("--dims takes either elements, or pairs such as ACTION=STATE, and not both.")
        return cls(None if policy_fps is None else float(policy_fps), relative_to, plain)

    def over(self, saved: "StepOptions") -> "StepOptions":
        """These options, with those of the replay where these say nothing."""
        relative = self if self.relative_to else saved
        return StepOptions(self.policy_fps or saved.policy_fps, relative.relative_to, relative.dims)


def _plain(item: Any) -> Any:
    if isinstance(item, tuple | list) and len(item) == 2:
        return tuple(map(_plain, item))
    if not isinstance(item := item.item() if isinstance(item, np.generic) else item, str | int):
        raise UsageError(f"--dims takes names or numbers, not {item!r}.")
    return item


class Steps(NamedTuple):
    """One reply. Each array has a row for each step."""

    rows: Array
    """Where each step falls, perhaps between two rows. NaN past the episode's end, and in a gap of its clock."""
    actions: Array
    """The reply's, made absolute."""
    recorded: Array
    """NaN for each value that does not count."""


class Timeline:
    """An episode, as a policy with these options steps through it. It raises UsageError if they do not fit.

    rows, actions, recorded = Timeline(episode, options).steps(row, chunk)
    """

    def __init__(self, episode: Episode, options: StepOptions) -> None:
        self.episode, self.options = episode, options
        self.width = episode.key_info["action"].shape[0] if has_key(episode.key_info, "action") else 0
        self._relative: dict[int, int] = {}
        if self.width and options.relative_to in _RELATIVE:
            dims: Any = options.dims
            self._relative = relative_pairs(episode, dict(dims) if dims and isinstance(dims[0], tuple) else dims)

    def steps(self, row: int, chunk: Array) -> Steps:
        """`row` is the request's present row. A chunk of another width than `width` is left as it is."""
        rows, actions = self._rows(row, len(chunk)), chunk.astype(np.float64)
        recorded = self._recorded_at(rows)
        if self._relative and chunk.shape[1] == self.width:
            own = list(self._relative)
            with np.errstate(invalid="ignore"):
                moves = actions[:, own].cumsum(axis=0) if self.options.relative_to == "previous" else actions[:, own]
            actions[:, own] = moves + self.held[row, own]
            recorded[:, own] += 0 * self.held[row, own]  # without a valid state, the step's meaning is unknown
        return Steps(rows, actions, recorded)

    @cached_property
    def is_bad(self) -> Array:
        return spans.to_mask(self.episode.bad_rows, self.episode.frames)

    @cached_property
    def recorded(self) -> Array:
        """Each row's action, with NaN for what is invalid, absent or in a bad row."""
        if not self.width:
            return np.empty((self.episode.frames, 0))
        values = valid_values(self.episode, "action").astype(np.float64)
        values[self.is_bad[:, None] | ~np.isfinite(values)] = np.nan
        return values

    @cached_property
    def held(self) -> Array:
        """Each row's state as an action, with NaN for what is invalid or has no counterpart."""
        held = np.full((self.episode.frames, self.width), np.nan)
        if self.width and (pairs := state_counterparts(self.episode) | self._relative):
            held[:, list(pairs)] = valid_values(self.episode, "state")[:, list(pairs.values())]
        held[~np.isfinite(held)] = np.nan
        return held

    @cached_property
    def digest(self) -> str:
        """Of all that a score reads from the rows. Labels and shifts leave it as it is."""
        total = hashlib.sha256(str(self.episode.frames).encode())
        for name in ("state", "action"):
            if has_key(self.episode.key_info, name):
                values = valid_values(self.episode, name)
                total.update(np.where(np.isfinite(values), values, np.inf).astype("<f4").tobytes())
        return total.hexdigest()[:16]

    @cached_property
    def _clock(self) -> tuple[Array, int]:
        clock = Clock.of(self.episode)
        return clock.rising_ns.astype(np.float64), clock.period_ns

    def _rows(self, row: int, count: int) -> Array:
        if self.options.policy_fps is None:
            rows = np.arange(row, row + count, dtype=np.float64)
            rows[max(self.episode.frames - row, 0) :] = np.nan
            return rows
        times, period = self._clock
        wanted = times[row] + np.arange(count) * (1e9 / self.options.policy_fps)
        before = times.searchsorted(wanted, side="right") - 1
        after = np.minimum(before + 1, len(times) - 1)
        since, until = wanted - times[before], np.abs(times[after] - wanted)
        is_between = (after > before) & (since + until <= _GAP_PERIODS * period)
        rows = np.where(is_between, before + since / np.maximum(since + until, 1), np.nan)
        rows = np.where(np.minimum(since, until) <= SAME_MOMENT * period, np.where(since <= until, before, after), rows)
        rows[0] = row  # rows may share a time
        return rows

    def _recorded_at(self, rows: Array) -> Array:
        """Between two rows it is interpolated, so both must be valid."""
        is_nowhere = np.isnan(rows)
        known = np.where(is_nowhere, 0, rows)
        values = self.recorded[before := known.astype(np.intp)]
        if self.options.policy_fps is not None:
            values += (known - before)[:, None] * (self.recorded[np.ceil(known).astype(np.intp)] - values)
        values[is_nowhere] = np.nan
        return np.asarray(values)
