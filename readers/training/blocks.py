"""Blocks: runs of windows that are cheap to read in one pass, and each worker's share of them for an epoch.

A block is a half-open range of window numbers within one episode.
"""

import numpy as np
import pyarrow as pa

from epireel.readers.filters import layouts
from epireel.readers.windows.window_set import Windows
from epireel.schema import spans
from epireel.schema.spans import Array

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
