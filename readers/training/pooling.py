"""Whether datasets can be pooled for statistics and export.

A space is defined by names, and names say nothing about units. So the values themselves are compared, to find degrees
beside radians, or millimetres beside metres. A dataset that only moves less around the same poses is pooled, and a
joint that rests near 0 is ignored. There are two limits: smooth motion around 0 that is 57 times smaller looks like
another unit, and a unit that only a few episodes of a dataset have may be missed.
"""

import glob
import shlex
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from epireel.common.text import as_lines
from epireel.readers.episode import Episode
from epireel.readers.filters import having
from epireel.readers.store import Store
from epireel.schema.errors import UsageError
from epireel.schema.spaces import are_placeholders, declared_names
from epireel.schema.spans import Array

_EPISODES = 15
"""How many evenly spaced episodes of each dataset are measured."""
_MOST_COMPARED = 200
"""Every dataset is compared with this many of those with the smallest values."""
_MOST_NAMED = 10
_OTHER_UNIT = 25
"""Degrees are 57 times radians, and two datasets never hold quite the same poses."""
_LARGER, _WIDER = 10, 4
"""How many times an element's size and its spread must be the other's, to count as larger."""
_DEGREES, _MILLIMETRES = (40, 80), (300, 3000)
_TOO_LARGE_FOR_RADIANS = 10
_JITTER, _SMOOTH = 0.2, 0.1
"""The mean step over the spread. It is 0.34 for white noise."""
_TWO_UNITS = "as with degrees and radians, or millimetres and metres. They cannot be pooled."


def require_poolable(store: Store, name: str) -> None:
    """For a numeric column that has one shape and one space wherever it is."""
    store = store.where(having(store.catalog, [name]))
    if not (datasets := datasets_of(store.catalog)):
        return
    _require_one_order({dataset: store.episode(numbers[0]) for dataset, numbers in datasets.items()}, name)
    key = store.episode(0).key_info[name]
    if key.space and len(key.shape) == 1 and key.dtype.startswith("float"):
        what, typical = f"{name} ({key.space})", []
        for numbers in datasets.values():
            episodes = _measure(store, numbers, name)
            _require_one_group(episodes, what)
            typical.append(_typical(episodes.values()))
        _require_one_scale(list(datasets), _Scales(*np.stack(typical, axis=1)), what)


def datasets_of(catalog: pa.Table) -> dict[str, list[int]]:
    """A dataset is the episodes whose ids differ only in their last part."""
    datasets = defaultdict(list)
    for number, episode_id in enumerate(catalog["id"].to_pylist()):
        datasets[episode_id.rpartition("/")[0]].append(number)
    return datasets


def valid_values(episode: Episode, name: str) -> Array:
    """A column, with NaN in place of what is not valid, and of the elements that the episode lacks."""
    values = episode.column(name).copy()
    if name in ("state", "action"):
        values[~episode.column(f"{name}_valid")] = np.nan
        values[:, list(episode.key_info[name].absent or ())] = np.nan
    return values


def names_in_source(episode: Episode, name: str) -> list[str] | None:
    """What an imported dataset itself calls the elements of a vector, unless those are placeholders."""
    record, shape = episode.record, episode.key_info[name].shape
    is_remade = record.mapping is not None and name in ("state", "action")
    feature = record.features.get(record.original_keys.get(name, "" if is_remade else name))
    names = declared_names(feature.get("names"), shape[0]) if isinstance(feature, dict) and len(shape) == 1 else None
    return names if names and not are_placeholders(names) else None


def _require_one_order(examples: dict[str, Episode], name: str) -> None:
    """A shared space is not enough: most columns have none, and a space need not show the names."""
    named = {
        tuple(names): dataset for dataset, episode in examples.items() if (names := names_in_source(episode, name))
    }
    if len(named) > 1:
        lines = [f"  {dataset}: {', '.join(names):.200}" for names, dataset in list(named.items())[:_MOST_NAMED]]
        cause = f"These datasets give the elements of {name} other names or another order, so they cannot be pooled:"
        raise UsageError(as_lines([cause, *lines, _advice(next(iter(named.values())))]))


@dataclass(frozen=True)
class _Scales:
    """Each array has a row for each dataset, and a value for each element."""

    size: Array
    """How far from 0 the values are. This stays the same in a dataset that only moves less."""
    spread: Array
    step: Array


def _measure(store: Store, numbers: list[int], name: str) -> dict[str, Array]:
    """The size, spread and step of some of these episodes, by id."""
    chosen = [numbers[place] for place in np.linspace(0, len(numbers) - 1, min(len(numbers), _EPISODES), dtype=int)]
    each = (valid_values(store.episode(number), name)[store.good_mask(number)].astype(np.float64) for number in chosen)
    return dict(zip(store.catalog["id"].take(chosen).to_pylist(), map(_of_episode, each), strict=True))


def _typical(measures: Iterable[Array]) -> Array:
    """The median, so that one unusual episode does not decide."""
    return np.nan_to_num(_quantile(np.stack(list(measures)), 0.5))


def _of_episode(values: Array) -> Array:
    values[~np.isfinite(values)] = np.nan
    low, high, steps = _quantile(values, 0.05), _quantile(values, 0.95), np.abs(np.diff(values, axis=0))
    step = np.nansum(steps, axis=0) / np.maximum(np.isfinite(steps).sum(axis=0), 1)
    return np.stack([np.maximum(np.abs(low), np.abs(high)), high - low, step])


def _quantile(values: Array, share: float) -> Array:
    """Along the first axis, without NaN. np.nanquantile loops in Python, and warns if all values are NaN."""
    if not len(values):
        return np.full(values.shape[1:], np.nan)
    ranks = np.rint(share * (np.isfinite(values).sum(axis=0, keepdims=True) - 1)).astype(np.intp)
    return np.asarray(np.take_along_axis(np.sort(values, axis=0), ranks, axis=0)[0])


def _require_one_group(episodes: dict[str, Array], what: str) -> None:
    """Within a dataset, some episodes may rest. So only a known factor counts, in both motion and poses."""
    sizes = {name: size for name, measures in episodes.items() if (size := np.nansum(measures[0]))}
    ids = sorted(sizes, key=sizes.__getitem__)
    for cut in range(2, len(ids) - 1):
        if sizes[ids[cut]] < _LARGER * sizes[ids[cut - 1]]:
            continue
        groups = sorted(ids[:cut]), sorted(ids[cut:])
        scales = _Scales(*np.stack([_typical(episodes[name] for name in group) for group in groups], axis=1))
        factor, (narrow, wide) = _factors_over(scales, 0)[1], scales.spread.max(axis=1)
        is_known = any(low < factor < high for low, high in (_DEGREES, _MILLIMETRES))
        if is_known and wide < _WIDER * factor * narrow and scales.size[1].max() > _TOO_LARGE_FOR_RADIANS:
            smaller, larger = (", ".join(group[:3]) for group in groups)
            raise UsageError(
                f"The {what} is about {factor:,.0f} times larger in episodes such as {larger} than in {smaller}, "
                f"{_TWO_UNITS} Choose those that agree, with select(episodes=...) or --episodes."
            )


def _require_one_scale(datasets: list[str], scales: _Scales, what: str) -> None:
    smallest = np.argsort(scales.size.sum(axis=1), kind="stable")[:_MOST_COMPARED]
    factors = np.stack([_factors_over(scales, small) for small in smallest])
    if not factors.any():
        return
    best = np.count_nonzero(factors, axis=1).argmax()
    large = factors[best].argmax()
    larger, smaller = (
        ", ".join([datasets[each] for each in found[:_MOST_NAMED]] + (["..."] if len(found) > _MOST_NAMED else []))
        for found in (np.flatnonzero(factors[best]), np.sort(smallest[factors[:, large] > 0]))
    )
    raise UsageError(
        f"The {what} is about {factors[best, large]:,.0f} times larger in {larger} than in {smaller}, "
        f"{_TWO_UNITS} {_advice(datasets[smallest[best]])}"
    )


def _factors_over(scales: _Scales, small: int) -> Array:
    """For each dataset, how many times larger its unit makes it than the dataset `small`, or 0."""
    size, spread, step = scales.size[small], scales.spread[small], scales.step[small]
    is_used = (scales.size > 0) & (size > 0)
    ratios = np.divide(scales.size, size, out=np.zeros_like(scales.size), where=is_used)
    is_larger = (ratios > _LARGER) & (scales.spread > _WIDER * spread)
    # A joint that rests near 0 is small in any unit, so it says nothing.
    is_at_rest = (spread == 0) | ((step > _JITTER * spread) & (scales.step < _SMOOTH * scales.spread))
    is_ignored = (ratios > _LARGER) & (is_at_rest | (scales.spread == 0))
    is_larger &= ~is_ignored
    count = is_larger.sum(axis=1)
    # Most elements, since a gripper may run from 0 to 1 in both.
    is_throughout = (3 * count >= 2 * (is_used & ~is_ignored).sum(axis=1)) & (3 * count >= is_used.sum(axis=1))
    # Or a position in millimetres, beside a rotation that is the same in both.
    low, high = _MILLIMETRES
    is_position = is_larger & (low < ratios) & (ratios < high) & (scales.size > _TOO_LARGE_FOR_RADIANS)
    is_position &= scales.spread < _WIDER * high * spread
    factors = np.zeros(len(ratios))
    for large in np.flatnonzero((is_throughout & (count > 0)) | (is_position.sum(axis=1) >= 3)):
        factor = np.median(ratios[large][is_larger[large]])
        # Where both could be radians or metres, as differences and speeds can, only a known factor counts.
        is_known = _DEGREES[0] < factor < _DEGREES[1] or factor > low
        if is_known or (factor > _OTHER_UNIT and scales.size[large][is_larger[large]].max() > _TOO_LARGE_FOR_RADIANS):
            factors[large] = factor
    return factors


def _advice(dataset: str) -> str:
    pattern = f"{glob.escape(dataset)}/*"
    return (
        f"Choose those that agree, as with select(episodes={pattern!r}) or --episodes {shlex.quote(pattern)}. "
        'Statistics also take by="dataset". A mapping can give them one order and unit: see `epireel inspect`.'
    )
