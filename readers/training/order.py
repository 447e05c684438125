"""The order of a block shuffle. It is computed from whole numbers, without reading any file.

A block is a half-open range of window numbers in one episode, which is cheap to read in one pass. An epoch permutes the
blocks, and gives each rank and worker a part. A worker keeps some blocks open, reads a few windows at a time from a
random one into a buffer, and yields random windows from the buffer. The memory budget sets the sizes of both.

Saved states depend on this order, so the constants and the arithmetic here must not change.
"""

import math
import numbers
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import pyarrow as pa

from epireel.common.text import byte_size, counted
from epireel.readers.cursor import PIECE_BYTES
from epireel.readers.filters import layouts
from epireel.readers.windows.spec import FIELD, Output, WindowSpec
from epireel.readers.windows.windows import Windows
from epireel.schema import spans
from epireel.schema.conditions import require_field
from epireel.schema.errors import UsageError
from epireel.schema.record import Key
from epireel.schema.spans import Array
from epireel.schema.video.pixels import fits_planes

Weights = Mapping[Any, float] | Literal["equal"]

_SHORTEST_ROWS = 64
_MOST_WASTE = 0.1
"""Decodes spent on reaching a block's first row, as a share of those in the block before."""
_LONGEST_ROWS = 4096
_BURST_ROWS = 16
_MOST_BLOCKS = 64
_ENOUGH_BUFFERED, _MOST_BUFFERED = 1800, 4096
_BUFFERED_PER_PREFETCH = 8
_ARRAY_OVERHEAD = 300
# Measured: reference and reordered frames, and the decoder's own tables.
_FRAMES_IN_A_DECODER = 9
_MOST_CONVERSIONS = 2
_MOST_NAMED = 20


def plan_blocks(windows: Windows) -> Array:
    """Cut the windows into blocks at keyframes. Only rows that two blocks share are decoded twice."""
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
    """Rows where a block may start. Where the streams' keyframes do not line up, blocks get longer, to waste less."""
    rows = np.unique(np.concatenate(keyframes))
    waste = sum(rows - each[each.searchsorted(rows, side="right") - 1] for each in keyframes) / len(keyframes)
    chosen = [0]
    for row, wasted in zip(rows.tolist(), np.asarray(waste).tolist(), strict=True):
        length = row - chosen[-1]
        if length >= shortest and (wasted <= _MOST_WASTE * length or length > _LONGEST_ROWS):
            chosen.append(row)
    return np.array(chosen)


def without_range(blocks: Array, first: int, count: int) -> Array:
    """The blocks without `count` windows from `first` on. That range wraps around the end."""
    total = int(blocks[-1, 1]) if len(blocks) else 0
    removed = spans.as_spans([(first, first + count), (first - total, first + count - total)])
    return spans.overlaps(blocks, spans.gaps(removed, 0, total))[1]


def slice_blocks(blocks: Array, first: int, count: int) -> Array:
    """The blocks that hold windows [first, first + count) of their sequence, trimmed to them."""
    ends = np.cumsum(blocks[:, 1] - blocks[:, 0])
    places = np.stack([ends - (blocks[:, 1] - blocks[:, 0]), ends], axis=1)
    owner, kept = spans.overlaps(places, spans.merge(spans.as_spans([(first, first + count)])))
    return np.asarray(kept + (blocks[:, 0] - places[:, 0])[owner, None])


def worker_counts(windows: int, workers: int, batch_size: int) -> list[int]:
    """How many windows each worker gets. A DataLoader asks them in turn, and only the last batch may be short."""
    batches, rest = divmod(windows, batch_size)
    counts = [batch_size * len(range(worker, batches, workers)) for worker in range(workers)]
    counts[batches % workers] += rest
    return counts


@dataclass(frozen=True)
class Shares:
    """The share of an epoch for each value of a catalog column. Its episodes are a group. Null sorts last."""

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
            weights = _checked_weights(weights, present, by)
        total, places = sum(weights.values()), {value: place for place, value in enumerate(present)}
        groups = np.array([places.get(value, -1) for value in values], np.int64)
        return cls(bounds, groups, np.array([float(weights[value] / total) for value in present]))

    def per_window(self) -> Array:
        groups = np.repeat(self.groups, np.diff(self.bounds))
        return np.asarray((self.shares / np.bincount(groups, minlength=len(self.shares)))[groups])

    def blocks(self, blocks: Array, total: int, random: np.random.Generator) -> Array:
        """Blocks of `total` windows. A group uses all of its windows before it repeats any."""
        groups = self.groups[self.bounds.searchsorted(blocks[:, 0], side="right") - 1]
        by_group = np.split(blocks[np.argsort(groups, kind="stable")], np.cumsum(np.bincount(groups))[:-1])
        counts = np.diff(np.round(np.cumsum([0, *self.shares]) * total)).astype(int)
        chosen = []
        for own, count in zip(by_group, counts.tolist(), strict=True):
            rounds, rest = divmod(count, int((own[:, 1] - own[:, 0]).sum()))
            chosen += [*[own] * rounds, slice_blocks(own[random.permutation(len(own))], 0, rest)]
        return np.concatenate(chosen)


def _checked_weights(weights: Any, present: list[Any], by: str) -> dict[Any, float]:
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
        faults = [f"It lacks {_few(lacking)}."] if lacking else []
        faults += [f"No window has {_few(unknown)}."] if unknown else []
        what = "sources" if by == "source" else f"values of {by}"
        raise UsageError(f"weights must name the {what} that have windows, {_few(present)}. {' '.join(faults)}")
    return given


def _few(values: list[Any]) -> str:
    return repr(values[:_MOST_NAMED]) + (
        f" and {len(values) - _MOST_NAMED:,} more" if len(values) > _MOST_NAMED else ""
    )


@dataclass(frozen=True)
class Budget:
    """How a worker spends its memory: on open blocks, and on buffered windows."""

    open_blocks: int
    burst: int
    """Windows read from a block in one go, which keeps its decoder in the CPU's cache."""
    buffered: int

    @property
    def prefetch(self) -> int:
        """How many more windows threads may be decoding."""
        return max(self.burst, self.buffered // _BUFFERED_PER_PREFETCH)


def plan_budget(windows: Windows, memory: int, workers: int, batch_size: int | None = None) -> Budget:
    """With `batch_size`, the items are whole batches, and the budget also counts on pictures buffered as planes."""
    spec, available, distinct = windows.spec, memory // workers, layouts(windows.store.catalog)[0]
    sample = sum(len(spec.rows_of(output)) * _row_bytes(output.key) + _ARRAY_OVERHEAD for output in spec.outputs)
    sample += _ARRAY_OVERHEAD
    block = 1 + max((_block_bytes(spec, keys) for keys in distinct), default=0)
    if batch_size:
        # The next batch is made ahead, but large ones must leave room to mix in.
        available -= max(0, min(batch_size * sample, available // 4, available - block - sample))
        saved = min((_saved_by_planes(spec, keys) for keys in distinct), default=0)
        sample = min(sample, (sample - saved) * (_BUFFERED_PER_PREFETCH + 1) // _BUFFERED_PER_PREFETCH)
    if available < block + sample:
        raise UsageError(
            f"memory={memory} is too little: these windows need {byte_size((block + sample) * workers)} for "
            f"{counted(workers, 'worker')}. Raise it, or use fewer workers, fewer keys or size=."
        )
    # Too few large samples fit in the buffer to mix well, so then the open blocks do the mixing.
    share = 0.4 if 0.6 * available / sample >= 64 else 0.75
    open_blocks = max(1, min(_MOST_BLOCKS, int(min(share * available, available - sample) // block)))
    if batch_size:
        # Once the buffer is large enough to separate neighbours, more blocks mix better than a larger buffer.
        open_blocks = max(open_blocks, min(2 * _MOST_BLOCKS, (available - _ENOUGH_BUFFERED * sample) // block))
    room = min(_MOST_BUFFERED, (available - open_blocks * block) // sample)
    burst = max(1, min(_BURST_ROWS // spec.step, room // 32))
    return Budget(open_blocks, burst, room - burst)


def buffers_planes(spec: WindowSpec, output: Output, stream: Key) -> bool:
    """YUV planes take half the memory, but are converted for each window. So rows of many windows are kept as RGB."""
    return (
        stream.shape == output.key.shape
        and not stream.is_16_bit
        and fits_planes(stream.pixel_format, *stream.shape[:2])
        and len(spec.rows_of(output)) <= _MOST_CONVERSIONS * spec.step
    )


def _row_bytes(key: Key) -> int:
    return 0 if key.kind == FIELD else math.prod(key.shape) * np.dtype(key.dtype).itemsize


def _saved_by_planes(spec: WindowSpec, keys: dict[str, Key]) -> int:
    return sum(
        len(spec.rows_of(output)) * _row_bytes(output.key) // 2
        for output in spec.pictures
        if (name := output.chosen(keys)) and buffers_planes(spec, output, keys[name])
    )


def _block_bytes(spec: WindowSpec, keys: dict[str, Key]) -> int:
    total = 0
    for output in spec.pictures:
        if name := output.chosen(keys):
            frame = _row_bytes(keys[name]) // (2 if "420" in (keys[name].pixel_format or "") else 1)
            total += _FRAMES_IN_A_DECODER * frame + min(2 * PIECE_BYTES, 4 * frame)
            total += _rows_held(spec, output) * _row_bytes(output.key)
    return total


def _rows_held(spec: WindowSpec, output: Output) -> int:
    """How many decoded rows a block keeps for its later windows."""
    rows = spec.rows_of(output)
    earliest: dict[int, int] = {}
    for row in sorted(rows):
        earliest.setdefault(row % spec.step, row)
    return sum((max(rows) - row) // spec.step for row in earliest.values()) + (output.offsets is not None)


class Read(NamedTuple):
    """Append a block's next windows to the buffer."""

    block: int
    windows: int
    opened: int
    """How many blocks have been opened so far."""


def schedule(sizes: list[int], budget: Budget, seed: int) -> Iterator[Read | int]:
    """The steps of one pass. An int means: yield the window at this place in the buffer, and put the last there."""
    # Only random() is promised to give the same numbers in every Python version.
    draw = random.Random(seed).random
    left: dict[int, int] = {}
    opened = buffered = 0
    while True:
        while opened < len(sizes) and len(left) < budget.open_blocks:
            left[opened], opened = sizes[opened], opened + 1
        if left:
            block = _pick(left, draw(), by_size=opened == len(sizes))
            count = min(budget.burst, left[block])
            yield Read(block, count, opened)
            buffered += count
            left[block] -= count
            if not left[block]:
                del left[block]
        is_done = not left and opened == len(sizes)
        while buffered > (0 if is_done else budget.buffered):
            yield int(draw() * buffered)
            buffered -= 1
        if is_done:
            return


def _pick(left: dict[int, int], chance: float, by_size: bool) -> int:
    """Once no block is left to open, longer ones go faster, so that the epoch does not end on a few."""
    if not by_size:
        return list(left)[int(chance * len(left))]
    place = int(chance * sum(left.values()))
    return next(block for block, count in left.items() if (place := place - count) < 0)
