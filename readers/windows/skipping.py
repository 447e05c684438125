"""`skip_bad`: which of the bad rows a window keeps away from."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from epireel.readers.episode import Episode
from epireel.readers.filters import as_list
from epireel.schema import catalog, spans
from epireel.schema.errors import UsageError, suggest
from epireel.schema.record import bounds
from epireel.schema.spans import Array

SkipBad = bool | frozenset[str]
"""All bad rows or none, or those with these reasons."""


def checked_skip_bad(table: pa.Table, asked: Any) -> SkipBad:
    """A check's name stands for its reasons on every key: `black` for `black:camera_top`."""
    if not isinstance(asked, Iterable) or getattr(asked, "ndim", 1) == 0:
        return bool(asked)
    names = as_list(asked)
    if not all(isinstance(name, str) for name in names):
        raise UsageError(f'skip_bad must be True, False or a list of reasons, such as ["black"], not {asked!r:.200}.')
    known, reasons = sorted(set(_reasons(table).to_pylist())), set()
    for name in names:
        reasons |= (found := {reason for reason in known if name in (reason, reason.partition(":")[0])})
        if not found:  # no error, since a reason may well be absent from one side of a split
            warnings.warn(f"No chosen episode has bad rows for {name!r}. {suggest(name, known)}", stacklevel=4)
    return frozenset(reasons)


def skipped_in_catalog(table: pa.Table, skip_bad: SkipBad) -> tuple[Array, Array]:
    """Each interval's episode, and its rows."""
    episodes, rows = catalog.intervals(table, "bad_intervals")
    if isinstance(skip_bad, bool):
        is_skipped = np.full(len(rows), skip_bad)
    else:
        is_skipped = np.array([reason in skip_bad for reason in _reasons(table).to_pylist()], bool)
    return episodes[is_skipped], rows[is_skipped]


def skipped_rows(data: Episode, skip_bad: SkipBad) -> tuple[Array, list[int]]:
    """Merged intervals, and each of their starts and stops in order."""
    if skip_bad is True:
        return data.bad_rows, data.bad_bounds

    def load() -> tuple[Array, list[int]]:
        rows = spans.merge(bounds([span for span in data.bad if span.reason in (skip_bad or ())]))
        return rows, rows.ravel().tolist()

    return data.cached(("skipped", skip_bad), load, lambda found: 500 + 50 * len(found[1]))


def segments(table: pa.Table, skip_bad: SkipBad) -> tuple[Array, Array]:
    """Each segment's episode and rows. Given reasons, segments run on through rows that are bad for others alone."""
    episodes, edges = catalog.intervals(table, "segments")
    if isinstance(skip_bad, bool):
        return episodes, edges
    room = table["frames"].to_numpy() + 1  # all episodes on one line, where no two touch
    bases = np.cumsum(room) - room
    found = skipped_in_catalog(table, True), skipped_in_catalog(table, skip_bad)
    bad, skipped = (rows + bases[owners, None] for owners, rows in found)
    _, tolerated = spans.overlaps(spans.merge(bad), spans.gaps(skipped, 0, int(room.sum())))
    edges = edges + bases[episodes, None]
    # Segments that meet were parted by their source, and stay so.
    cuts = np.concatenate([[0], np.intersect1d(edges[:, 0], edges[:, 1]), [room.sum()]])
    _, edges = spans.overlaps(np.stack([cuts[:-1], cuts[1:]], axis=1), spans.merge(np.concatenate([edges, tolerated])))
    episodes = bases.searchsorted(edges[:, 0], side="right") - 1
    return episodes, edges - bases[episodes, None]


def _reasons(table: pa.Table) -> pa.Array:
    return table["bad_intervals"].combine_chunks().flatten().field("reason")
