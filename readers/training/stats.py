"""Exact statistics of a key over a selection's good rows and valid values."""

import math
from contextlib import closing
from typing import Any

import numpy as np

from ...schema.errors import UsageError, whole_number
from ...schema.record import Key
from ...schema.spans import Array
from ..cursor import Cursor
from ..filters import equal_to, require_field
from ..store import Selection
from ..windows.outputs import FIELD, ClashError, Layouts, Output

QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
FIGURES = ("count", "min", "max", "mean", "std", *QUANTILES)


def stats(store: Selection, name: str, by: str | None, sample: int) -> dict[Any, Any]:
    if by is not None:
        values = dict.fromkeys(store.catalog[require_field(by)].to_pylist())
        return {value: stats(store.where(equal_to(store.catalog, by, value)), name, None, sample) for value in values}
    if not len(store):
        raise UsageError("The selection has no episodes, so it has no statistics.")
    try:
        key = Layouts(store.catalog, size=(1, 1)).settle(Output(name, (name,))).key
    except ClashError as clash:
        raise UsageError(f'{clash.finding} They cannot be pooled: give by="{clash.column}".') from None
    if key.kind == FIELD:
        raise UsageError(f"{name} is a catalog field. Statistics are for streams and numeric columns.")
    if key.is_picture:
        return _of_pictures(store, name, key, whole_number("sample", sample))
    return of_values(np.concatenate([_valid_values(store, number, name) for number in range(len(store))]))


def _valid_values(store: Selection, number: int, name: str) -> Array:
    """The good rows, with NaN in place of what is not valid."""
    data, good = store.episode(number), store.good_mask(number)
    values = data.column(name)[good]
    if name in ("state", "action"):
        values[~data.column(f"{name}_valid")[good]] = np.nan
    return np.asarray(values)


def of_values(values: Array) -> dict[str, Array]:
    """For each element of a row, over its finite values. The figures of an element that has none are NaN."""
    shape = values.shape[1:]
    figures = np.full((len(FIGURES), math.prod(shape)), np.nan)
    for place, column in enumerate(values.reshape(len(values), math.prod(shape)).T):
        finite = column[np.isfinite(column)].astype(np.float64)
        figures[0, place] = len(finite)
        if len(finite):
            moments = [finite.min(), finite.max(), finite.mean(), finite.std()]
            figures[1:, place] = [*moments, *np.quantile(finite, list(QUANTILES.values()))]
    return _named(figures.reshape(len(FIGURES), *shape))


def of_histograms(histograms: Array) -> dict[str, Array]:
    """The same figures for whole numbers, from how often each occurs: one histogram a channel."""
    figures = np.full((len(FIGURES), len(histograms)), np.nan)
    levels = np.arange(histograms.shape[1])
    for place, counts in enumerate(histograms):
        figures[0, place] = total = counts.sum()
        if total:
            mean = counts @ levels / total
            ranks = np.array([0, 1, *QUANTILES.values()]) * (total - 1)
            below, above = (
                np.searchsorted(np.cumsum(counts), whole(ranks), side="right") for whole in (np.floor, np.ceil)
            )
            low, high, *quantiles = below + (above - below) * (ranks % 1)
            figures[1:, place] = [low, high, mean, math.sqrt(counts @ (levels - mean) ** 2 / total), *quantiles]
    return _named(figures)


def add_to_histograms(histograms: Array, pixels: Array) -> None:
    for counts, channel in zip(histograms, pixels.reshape(-1, len(histograms)).T, strict=True):
        counts += np.bincount(channel, minlength=len(counts))


def _named(figures: Array) -> dict[str, Array]:
    return dict(zip(FIGURES, figures, strict=True)) | {"count": figures[0].astype(np.int64)}


def _of_pictures(store: Selection, name: str, key: Key, sample: int) -> dict[str, Any]:
    counts = np.array([store.good_mask(number).sum() for number in range(len(store))])
    total, firsts = int(counts.sum()), np.cumsum(counts) - counts
    taken = min(sample, total)
    picks = (2 * np.arange(taken) + 1) * total // max(2 * taken, 1)
    episodes = np.searchsorted(firsts + counts, picks, side="right")
    is_depth = key.kind == "depth"
    histograms = np.zeros((1, 1 << 16) if is_depth else (3, 1 << 8), np.int64)
    for number in np.unique(episodes).tolist():
        data = store.episode(number)
        rows = np.flatnonzero(store.good_mask(number))[picks[episodes == number] - firsts[number]]
        pixels = np.empty((1, *data.keys[name].shape), key.dtype)
        with closing(Cursor(data, name, rows[:, None].tolist(), is_long=True)) as cursor:
            for _ in rows:
                cursor.fill(pixels)
                add_to_histograms(histograms, pixels)
    if is_depth:
        histograms[0, 0] = 0  # no reading
    figures = {figure: values[0] if is_depth else values for figure, values in of_histograms(histograms).items()}
    return figures | {"sample": {"rows": taken, "of": total, "method": "evenly spaced good rows, every pixel"}}
