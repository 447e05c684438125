"""Exact statistics of a key over a selection's good rows and valid values."""

import warnings
from contextlib import closing
from typing import Any

import numpy as np

from epireel.readers.cursor import Cursor
from epireel.readers.filters import equal_to, layouts, require_field, warn_of_mixed_rates
from epireel.readers.store import Store
from epireel.readers.training.chunks import Chunk, of_chunks
from epireel.readers.training.figures import add_to_histograms, blow_up_warning, of_histograms, of_values
from epireel.readers.training.pooling import require_poolable, valid_values
from epireel.readers.windows.outputs import FIELD, ClashError, Layouts, Output
from epireel.schema.errors import UsageError, whole_number
from epireel.schema.record import Key

__all__ = ["add_to_histograms", "of_histograms", "of_values", "stats"]


def stats(store: Store, name: str, by: str | None, sample: int, chunk: Chunk | None = None) -> dict[Any, Any]:
    groups = {None: store}
    if by is not None:
        values = dict.fromkeys(store.catalog[require_field(by, store.catalog)].to_pylist())
        groups = {value: store.where(equal_to(store.catalog, by, value)) for value in values}
    found = {value: _of_group(group, name, sample, chunk) for value, group in groups.items()}
    is_float = any(name in keys and keys[name].dtype.startswith("float") for keys in layouts(store.catalog)[0])
    if is_float and (warning := next(filter(None, (blow_up_warning(name, each) for each in found.values())), None)):
        warnings.warn(warning, stacklevel=3)
    if chunk and chunk.counts_rows:
        for group in groups.values():
            if warn_of_mixed_rates(group.catalog, np.ones(len(group), bool), stacklevel=3):
                break
    return found[None] if by is None else found


def _of_group(store: Store, name: str, sample: int, chunk: Chunk | None) -> dict[str, Any]:
    if not len(store):
        raise UsageError("The selection has no episodes, so it has no statistics.")
    key = _shared_key(store, name)
    if chunk:
        return of_chunks(store, chunk, key, _shared_key(store, chunk.relative_to) if chunk.relative_to else None)
    if key.is_picture:
        return _of_pictures(store, name, key, whole_number("sample", sample))
    return of_values(np.concatenate([valid_values(data, name)[store.good_mask(n)] for n, data in enumerate(store)]))


def _shared_key(store: Store, name: str) -> Key:
    try:
        key = Layouts(store.catalog, size=(1, 1)).settle(Output(name, (name,))).key
    except ClashError as clash:
        raise UsageError(f'{clash.finding} They cannot be pooled: give by="{clash.column}".') from None
    if key.kind == FIELD:
        raise UsageError(f"{name} is a catalog field. Statistics are for streams and numeric columns.")
    if not key.is_picture:
        require_poolable(store, name)
    return key


def _of_pictures(store: Store, name: str, key: Key, sample: int) -> dict[str, Any]:
    counts = np.array([store.good_mask(number).sum() for number in range(len(store))])
    total, firsts = int(counts.sum()), np.cumsum(counts) - counts
    taken = min(sample, total)
    picks = (2 * np.arange(taken) + 1) * total // max(2 * taken, 1)
    episodes = np.searchsorted(firsts + counts, picks, side="right")
    histograms = np.zeros((1, 1 << 16) if key.is_16_bit else (3, 1 << 8), np.int64)
    for number in np.unique(episodes).tolist():
        data = store.episode(number)
        rows = np.flatnonzero(store.good_mask(number))[picks[episodes == number] - firsts[number]]
        pixels = np.empty((1, *data.key_info[name].shape), key.dtype)
        with closing(Cursor(data, name, rows[:, None].tolist(), is_long=True)) as cursor:
            for _ in rows:
                cursor.fill(pixels)
                add_to_histograms(histograms, pixels)
    if key.kind == "depth":
        histograms[0, 0] = 0  # no reading
    figures = {figure: values[0] if key.is_16_bit else values for figure, values in of_histograms(histograms).items()}
    return figures | {"sample": {"rows": taken, "of": total, "method": "evenly spaced good rows, every pixel"}}
