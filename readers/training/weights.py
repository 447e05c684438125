"""Giving each value of a catalog column a share of training that its size does not set."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

from epireel.readers.filters import require_field
from epireel.readers.training.blocks import cut_out
from epireel.readers.windows.window_set import Windows
from epireel.schema.errors import UsageError
from epireel.schema.spans import Array

Weights = Mapping[Any, float] | Literal["equal"]
_MOST_NAMED = 20


@dataclass(frozen=True)
class Shares:
    """A group is the episodes of one value. Groups are in the order of their values, with null last."""

    bounds: Array
    """Episode e has the windows from [e] up to [e + 1]."""
    groups: Array
    """Each episode's group, or -1 if no episode of its value has a window."""
    shares: Array

    @classmethod
    def checked(cls, windows: Windows, weights: Weights, by: str) -> Self:
        catalog, bounds = windows.store.catalog, windows.episode_bounds()
        values = catalog[require_field(by, catalog)].to_pylist()
        present = sorted({values[episode] for episode in np.flatnonzero(np.diff(bounds))}, key=lambda v: (v is None, v))
        if isinstance(weights, str) and weights == "equal":
            weights = dict.fromkeys(present, 1)
        else:
            weights = _checked(weights, present, by)
        total, places = sum(weights.values()), {value: place for place, value in enumerate(present)}
        groups = np.array([places.get(value, -1) for value in values], np.int64)
        return cls(bounds, groups, np.array([float(weights[value] / total) for value in present]))

    def per_window(self) -> Array:
        groups = np.repeat(self.groups, np.diff(self.bounds))
        return np.asarray((self.shares / np.bincount(groups, minlength=len(self.shares)))[groups])

    def blocks(self, blocks: Array, total: int, random: np.random.Generator) -> Array:
        """`total` windows. A group goes through all of its own before any comes again."""
        groups = self.groups[self.bounds.searchsorted(blocks[:, 0], side="right") - 1]
        by_group = np.split(blocks[np.argsort(groups, kind="stable")], np.cumsum(np.bincount(groups))[:-1])
        counts = np.diff(np.round(np.cumsum([0, *self.shares]) * total)).astype(int)
        chosen = []
        for own, count in zip(by_group, counts.tolist(), strict=True):
            rounds, rest = divmod(count, int((own[:, 1] - own[:, 0]).sum()))
            chosen += [*[own] * rounds, cut_out(own[random.permutation(len(own))], 0, rest)]
        return np.concatenate(chosen)


def _checked(weights: Any, present: list[Any], by: str) -> dict[Any, float]:
    if not hasattr(weights, "items"):
        raise UsageError(f'weights must be "equal", or map each {by} to its share, not {weights!r}.')
    given = dict(weights.items())
    wrong = [each for each in given.values() if not (isinstance(each, numbers.Real) and 0 <= float(each) < math.inf)]
    if wrong or not any(given.values()):
        raise UsageError(f"weights must be numbers of at least 0, and not all 0: {_few(wrong or [*given.values()])}.")
    known = set(present)
    lacking = [value for value in present if value not in given]
    unknown = [value for value, weight in given.items() if weight and value not in known]
    if lacking or unknown:
        faults = [f"It lacks {_few(lacking)}."] * bool(lacking) + [f"No window has {_few(unknown)}."] * bool(unknown)
        what = "sources" if by == "source" else f"values of {by}"
        raise UsageError(f"weights must name the {what} that have windows, {_few(present)}. {' '.join(faults)}")
    return given


def _few(values: list[Any]) -> str:
    return repr(values[:_MOST_NAMED]) + (f" and {len(values) - _MOST_NAMED:,} more" * (len(values) > _MOST_NAMED))
