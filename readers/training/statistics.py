"""Statistics: computing them exactly from arrays, pieces of arrays or histograms, and saving them.

A saved file is strict JSON: `{"format": "epireel-stats", "version": 1, "stats": NODE}`. A node is
`{"figures": {"count": [...], ...}, "store_version": ...}` or `{"groups": [[key, NODE], ...]}`.
NaN is the string "NaN".
"""

import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np

from epireel.schema import jsontext
from epireel.schema.errors import UsageError
from epireel.schema.spans import Array

Pieces = Callable[[], Iterator[Array]]
"""Gives the same arrays of floats at each call, with a row for each element."""

QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
STATISTICS = ("count", "min", "max", "mean", "std", *QUANTILES)
_DIGIT_BITS = 11
_MOST_RANGE_RATIO = 100


class Statistics(dict[str, Any]):
    """Those of a store, with its version. That is an attribute, so that every item is an array."""

    def __init__(self, figures: Mapping[str, Any], version: str | None) -> None:
        super().__init__(figures)
        self.version = version

    def __reduce__(self) -> tuple[Any, ...]:
        """A checkpoint that holds statistics must load without epireel."""
        return dict, (dict(self),)


def of_values(values: Array) -> dict[str, Array]:
    """For each element of a row, over its finite values. The statistics of an element that has none are NaN."""
    shape = values.shape[1:]
    stats = np.full((len(STATISTICS), math.prod(shape)), np.nan)
    for place, column in enumerate(values.reshape(len(values), math.prod(shape)).T):
        finite = column[np.isfinite(column)].astype(np.float64)
        stats[0, place] = len(finite)
        if len(finite):
            moments = [finite.min(), finite.max(), finite.mean(), finite.std()]
            stats[1:, place] = [*moments, *np.quantile(finite, list(QUANTILES.values()))]
    return _named(stats.reshape(len(STATISTICS), *shape))


def of_pieces(pieces: Pieces, shape: tuple[int, ...]) -> dict[str, Array]:
    """What `of_values` gives for all the pieces together, though only one is held at a time."""
    stats = np.zeros((len(STATISTICS), math.prod(shape)))
    count, low, high, mean, squares = stats[:5]
    low[:], high[:], dtype = np.inf, -np.inf, np.dtype(np.float64)
    for place, values in _finite(pieces):
        dtype, values = values.dtype, values.astype(np.float64)
        own_mean, share = values.mean(), len(values) / (count[place] + len(values))
        squares[place] += values.var() * len(values) + (own_mean - mean[place]) ** 2 * count[place] * share
        mean[place] += (own_mean - mean[place]) * share
        low[place], high[place] = min(low[place], values.min()), max(high[place], values.max())
        count[place] += len(values)
    stats[4] = np.sqrt(squares / np.maximum(count, 1))
    ranks = np.outer(np.maximum(count - 1, 0), list(QUANTILES.values()))
    below, above = np.hsplit(_at_ranks(pieces, np.hstack([np.floor(ranks), np.ceil(ranks)]).astype(np.int64), dtype), 2)
    stats[5:] = (below + (above - below) * (ranks % 1)).T
    stats[1:, count == 0] = np.nan
    return _named(stats.reshape(len(STATISTICS), *shape))


def _finite(pieces: Pieces) -> Iterator[tuple[int, Array]]:
    for piece in pieces():
        for place, line in enumerate(piece):
            if len(values := line[np.isfinite(line)]):
                yield place, values


def _at_ranks(pieces: Pieces, ranks: Array, dtype: np.dtype[np.floating]) -> Array:
    """The values that sorting would put at these ranks. A radix select: each pass finds more of their bits."""
    unsigned, unknown = np.dtype(f"u{dtype.itemsize}").type, 8 * dtype.itemsize
    sign, found, ranks = unsigned(1 << unknown - 1), np.zeros(ranks.shape, unsigned), ranks.copy()
    while unknown:
        shift = max(unknown - _DIGIT_BITS, 0)
        digits, known = 1 << unknown - shift, ~unsigned((1 << unknown) - 1)
        counts = [{prefix: np.zeros(digits, np.int64) for prefix in line} for line in found]
        for place, values in _finite(pieces):
            bits = values.view(unsigned)
            ordered = np.where(bits & sign, ~bits, bits | sign)  # as whole numbers, these sort as the floats do
            prefixes = ordered & known
            for prefix, histogram in counts[place].items():
                next_digits = (ordered[prefixes == prefix] - prefix) >> unsigned(shift)
                histogram += np.bincount(next_digits.astype(np.intp), minlength=digits)
        for (place, which), prefix in np.ndenumerate(found.copy()):
            ends = np.cumsum(counts[place][prefix])
            digit = min(int(ends.searchsorted(ranks[place, which], side="right")), digits - 1)
            ranks[place, which] -= ends[digit - 1] if digit else 0
            found[place, which] |= unsigned(digit << shift)
        unknown = shift
    return np.asarray(np.where(found & sign, found ^ sign, ~found).view(dtype), np.float64)


def of_histograms(histograms: Array) -> dict[str, Array]:
    """The same statistics for whole numbers, from how often each occurs: one histogram a channel."""
    stats = np.full((len(STATISTICS), len(histograms)), np.nan)
    levels = np.arange(histograms.shape[1])
    for place, counts in enumerate(histograms):
        stats[0, place] = total = counts.sum()
        if total:
            mean = counts @ levels / total
            ranks = np.array([0, 1, *QUANTILES.values()]) * (total - 1)
            below, above = (
                np.searchsorted(np.cumsum(counts), whole(ranks), side="right") for whole in (np.floor, np.ceil)
            )
            low, high, *quantiles = below + (above - below) * (ranks % 1)
            stats[1:, place] = [low, high, mean, math.sqrt(counts @ (levels - mean) ** 2 / total), *quantiles]
    return _named(stats)


def add_to_histograms(histograms: Array, pixels: Array) -> None:
    for counts, channel in zip(histograms, pixels.reshape(-1, len(histograms)).T, strict=True):
        counts += np.bincount(channel, minlength=len(counts))


def _named(stats: Array) -> dict[str, Array]:
    return dict(zip(STATISTICS, stats, strict=True)) | {"count": stats[0].astype(np.int64)}


def is_statistics(stats: object) -> bool:
    """Whether it is the statistics of one key, rather than a mapping of several."""
    return isinstance(stats, Mapping) and any(not isinstance(stats.get(name, {}), Mapping) for name in STATISTICS)


def blow_up_warning(name: str, stats: Mapping[str, Any]) -> str | None:
    """Scaling by quantiles maps q01 and q99 to -1 and 1, so rare values far outside them become huge."""
    least, low, high, greatest = (np.asarray(stats[each], float) for each in ("min", "q01", "q99", "max"))
    is_narrow = np.atleast_1d(greatest - least > _MOST_RANGE_RATIO * (high - low))
    elements = np.flatnonzero(is_narrow.reshape(-1, is_narrow.shape[-1]).any(axis=0)).tolist() if is_narrow.size else []
    listed = ", ".join(map(str, elements[:12])) + (", ..." if len(elements) > 12 else "")
    where = f"{name}[{listed}]" if least.ndim else name
    warning = (
        f"Scaling by quantiles would blow up {where}: its range is over {_MOST_RANGE_RATIO} times that from q01 to "
        "q99. Scale it by its deviation or its range, or clip it. `epireel check` finds jumps, and values that hardly "
        "vary."
    )
    return warning if elements else None


class _Node(msgspec.Struct, forbid_unknown_fields=True):
    figures: dict[str, Any] | None = None
    groups: "list[tuple[str | bool | int | float | None, _Node]] | None" = None
    """Pairs, since the keys of a JSON object can only be text."""
    store_version: str | None = None


class _File(msgspec.Struct):
    format: Literal["epireel-stats"]
    version: Literal[1]
    stats: _Node


def save_stats(stats: Mapping[Any, Any], path: str | os.PathLike[str]) -> None:
    """Write statistics to a strict JSON file, from which `load_stats` gives them back equal, with their `version`.

        epireel.save_stats({"state": store.stats("state"), "action": store.stats("action")}, "stats.json")

    Args:
        stats: what `Store.stats` gave, with or without `by`, or a mapping from names to such results.
        path: a local file, which is replaced.

    Raises:
        UsageError: these are not statistics, or the file cannot be written.
    """
    content = {"format": "epireel-stats", "version": 1, "stats": _encoded(stats)}
    try:
        Path(path).write_text(json.dumps(jsontext.strict(content), allow_nan=False, indent=1) + "\n", "utf-8")
    except OSError as error:
        raise UsageError(f"{path} cannot be written: {error.strerror}.") from None


def load_stats(path: str | os.PathLike[str]) -> dict[Any, Any]:
    """Read what `save_stats` wrote.

        normalizer = epireel.Normalizer(epireel.load_stats("stats.json"))

    Args:
        path: a local file.

    Returns:
        The mapping that was saved, with its arrays.

    Raises:
        UsageError: the file cannot be read, or does not hold statistics.
    """
    try:
        values = jsontext.read_lenient(Path(path))
        if len(values) != 1:
            raise ValueError(f"it holds {len(values)} JSON values")
        return _decoded(msgspec.convert(values[0], _File).stats)
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, TypeError, OverflowError) as error:
        raise UsageError(f"{path} is not a file of save_stats: {error}.") from None


def _encoded(stats: Any) -> dict[str, Any]:
    if is_statistics(stats) and set(STATISTICS) <= set(stats):
        return {"figures": dict(stats), "store_version": stats.version if isinstance(stats, Statistics) else None}
    if not isinstance(stats, Mapping) or not all(isinstance(key, str | int | float | None) for key in stats):
        raise UsageError(
            f"save_stats takes what store.stats() gave, or a mapping from names to that, not {stats!r:.80}."
        )
    return {"groups": [[key, _encoded(each)] for key, each in stats.items()]}


def _decoded(node: _Node) -> dict[Any, Any]:
    if node.figures is None and node.groups is not None:
        if len(groups := {key: _decoded(each) for key, each in node.groups}) < len(node.groups):
            raise ValueError("a group appears twice")
        return groups
    if node.figures is None or node.groups is not None or not set(STATISTICS) <= set(node.figures):
        raise ValueError(f"statistics need either groups, or the figures {', '.join(STATISTICS)}")
    arrays = {name: np.array(node.figures[name], np.float64) for name in STATISTICS}  # this reads "NaN" too
    counts = arrays["count"]
    if len({each.shape for each in arrays.values()}) > 1 or not ((counts >= 0) & (counts < 2**63)).all():
        raise ValueError("its arrays differ in shape, or a count is wrong")
    arrays["count"] = counts.astype(np.int64)
    return Statistics(node.figures | {name: values[()] for name, values in arrays.items()}, node.store_version)
