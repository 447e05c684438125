"""Blocks: runs of windows that are cheap to read in one pass, and each worker's share of them for an epoch.

A block is a half-open range of window numbers within one episode."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa

from epireel.readers.filters import layouts, require_field
from epireel.readers.windows.windows import Windows
from epireel.schema import spans
from epireel.schema.errors import UsageError
from epireel.schema.spans import Array

# MERGED from blocks.py: Blocks: runs of windows that are cheap to read in one pass, and each worker's share of them
# for an epoch. A block is a half-open range of window numbers within one episode.


_SHORTEST_ROWS = 64
_MOST_WASTE = 0.1
"""Decodes spent on reaching a block's first row, as a share of those in the block before."""
_LONGEST_ROWS = 4096


def plan_blocks(windows: Windows) -> Array:
    spec, table, bounds = windows.spec, windows.store.catalog, windows.episode_bounds()
    # Neighbouring blocks both decode the rows that their windows share, so overlap calls for longer ones.
    shortest = max(_SHORTEST_ROWS, 8 * (spec.reach[1] - spec.reach[0] + 1 - spec.step))
    lead = min((min(spec.rows_of(output)) for output in spec.pictures), default=0)
    distinct, which = layouts(table)
    streams = [{output.chosen(keys) for output in spec.pictures} for keys in distinct]
    cuts = [bounds]
    for episode in np.flatnonzero(np.diff(bounds) * spec.step > shortest).tolist():
        numbers = np.arange(bounds[episode], bounds[episode + 1])
        keyframes = _keyframes(table["keyframes"][episode], streams[which[episode]])
        if keyframes:
            starts = windows.index.locate(numbers)[1]
            rows = _cheap_rows(keyframes, shortest)
            cuts.append(numbers[0] + np.searchsorted(starts, rows - lead))
        else:
            cuts.append(numbers[:: max(1, shortest // spec.step)])
    edges = np.unique(np.concatenate(cuts))
    return np.stack([edges[:-1], edges[1:]], axis=1)


def _keyframes(cell: pa.ListScalar, streams: set[str | None]) -> list[Array]:
    return [item["rows"].values.to_numpy() for item in cell if item["stream"].as_py() in streams]


def _cheap_rows(keyframes: list[Array], shortest: int) -> Array:
    """Rows where a block may start. Where the streams' keyframes do not line up, blocks grow to pay for it."""
    rows = np.unique(np.concatenate(keyframes))
    waste = sum(rows - each[each.searchsorted(rows, side="right") - 1] for each in keyframes) / len(keyframes)
    chosen = [0]
    for row, wasted in zip(rows.tolist(), np.asarray(waste).tolist(), strict=True):
        length = row - chosen[-1]
        if length >= shortest and (wasted <= _MOST_WASTE * length or length > _LONGEST_ROWS):
            chosen.append(row)
    return np.array(chosen)


def without(blocks: Array, first: int, count: int) -> Array:
    """The blocks, less `count` windows from `first` on, counting round the end."""
    total = int(blocks[-1, 1]) if len(blocks) else 0
    removed = spans.as_spans([(first, first + count), (first - total, first + count - total)])
    return spans.overlaps(blocks, spans.gaps(removed, 0, total))[1]


def cut_out(blocks: Array, first: int, count: int) -> Array:
    """The blocks that hold windows [first, first + count) of their sequence, trimmed to them."""
    ends = np.cumsum(blocks[:, 1] - blocks[:, 0])
    places = np.stack([ends - (blocks[:, 1] - blocks[:, 0]), ends], axis=1)
    owner, kept = spans.overlaps(places, spans.merge(spans.as_spans([(first, first + count)])))
    return np.asarray(kept + (blocks[:, 0] - places[:, 0])[owner, None])


def worker_counts(windows: int, workers: int, batch_size: int) -> list[int]:
    """Batches go round the workers, as a DataLoader asks for them, and only the very last may be short."""
    batches, rest = divmod(windows, batch_size)
    counts = [batch_size * len(range(worker, batches, workers)) for worker in range(workers)]
    counts[batches % workers] += rest
    return counts


# MERGED from weights.py: Giving each value of a catalog column a share of training that its size does not set.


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
