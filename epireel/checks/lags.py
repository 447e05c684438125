"""A lag from the curves of a group of episodes, or why they cannot give one. A wrong number is worse than none.

One episode can mislead, so curves are pooled. The interval is a bootstrap's 95% over episodes, or over their quarters
if there are few. It does not cover the method's own bias, which may be a frame or two where pictures and joints see
different motions. A small shift, or one in few episodes, may go unseen.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from glob import escape
from itertools import chain
from typing import Any, NamedTuple

import msgspec
import numpy as np

from epireel.checks.curves import MOTION, REACH, Curve, Pair
from epireel.checks.episode import EpisodeResult
from epireel.checks.kinds import Limits
from epireel.common.text import counted
from epireel.readers.store import Store
from epireel.schema.catalog import as_text, with_fields
from epireel.schema.conditions import masks_of, parse_condition, require_field
from epireel.schema.errors import UsageError
from epireel.schema.spans import Array

_FEW_EPISODES = 5
_LEAST_CORRELATIONS = {1: 0.65, _FEW_EPISODES: 0.5, 10: 0.4, 20: 0.3}
"""From so many episodes on."""
_LEAST_SIGMAS, _LEAST_SIGMAS_IF_CLEAR, _CLEAR = 5.0, 3.0, 0.7
_RIVAL = 0.75
_SWING, _CLEAR_SWING = 0.75, 0.9
_WIDEST_INTERVAL, _WIDEST_IF_CLEAR = 5, 10
_AGREEING_FRAMES, _FAR_CLEARER = 3, 0.2
_MOST_BINS, _DRAWS = 200, 400
_LEAST_OF_A_PART, _LARGE_SHARE, _UNRELATED = 2, 0.15, 0.25


class Group(NamedTuple):
    """Episodes that share a rig, and so a lag."""

    name: str
    where: tuple[tuple[str, Any], ...]
    """The catalog's values that select it."""


class Part(msgspec.Struct, frozen=True):
    """A lag that only some of a group's episodes have, and those of which that is sure."""

    frames: float
    interval: tuple[float, float]
    episodes: list[str]


class Lag(msgspec.Struct, frozen=True):
    episodes: int
    frames: float | None
    interval: tuple[float, float] | None
    correlation: float | None
    why: str | None
    curve: list[float | None]
    """The correlation at each lag from -REACH to REACH."""
    parts: list[Part] = []


def group_namer(store: Store, by: str | None) -> Callable[[dict[str, Any]], Group]:
    column = by if by is None else require_field(by, store.catalog)
    return lambda row: group_of(row, [column] if column else ["source", "date" if row["date"] else "source_folder"])


def group_of(row: dict[str, Any], columns: list[str]) -> Group:
    where = tuple((name, row[name]) for name in columns)
    source, *rest = (str(value) for _, value in where)
    # A folder may begin with its source's name already.
    return Group("/".join([source, *(part.removeprefix(f"{source}/") for part in rest if part != source)]), where)


def can_be_removed(lag: dict[str, Any], part: dict[str, Any] | None = None) -> bool:
    """Whether a lag of `Pools.rows`, or that part of it, is surely its own stream's fault."""
    # Against another stream, it may as well be that one which is off.
    return (part or lag)["frames"] is not None and (part or lag)["wrong"] and lag["against"] == "state"


def shift_flags(store: Store, ids: list[str], lag: dict[str, Any], part: dict[str, Any] | None = None) -> list[str]:
    """For `epireel shift`. They choose exactly the `ids` that were measured: others may not have this lag."""
    conditions = [f"{name}={'none' if value is None else escape(as_text(value))}" for name, value in lag["group"].where]
    if not part and _meeting(conditions, store) == set(ids):
        chosen = [("--where", each) for each in conditions]
    else:
        chosen = [("--episodes", escape(each)) for each in (part["episodes"] if part else ids)]
    return [*chain(*chosen), "--key", lag["key"], "--frames", str(round((part or lag)["frames"]))]


def _meeting(conditions: list[str], store: Store) -> set[str]:
    """Also those that the selection lacks."""
    table = store.catalog if store.is_whole else with_fields(store.opened.members[0].whole_catalog())
    try:
        masks = masks_of(table, list(map(parse_condition, conditions)))
    except UsageError:
        return set()
    return set(table["id"].filter(np.all(list(masks.values()), axis=0)).to_pylist())


class Pools:
    def __init__(self) -> None:
        self._pools: dict[Group, dict[Pair, Pool]] = defaultdict(dict)
        self._rates: dict[Group, list[float]] = defaultdict(list)
        self.members: dict[Group, list[str]] = defaultdict(list)

    def add(self, group: Group, row: dict[str, Any], result: EpisodeResult) -> None:
        self._rates[group].append(result.fps)
        self.members[group].append(row["id"])
        for pair, curve in result.curves:
            self._pools[group].setdefault(pair, Pool(pair.by)).add(row["id"], curve)

    def rows(self, limits: Limits) -> Iterator[dict[str, Any]]:
        for group, pools in self._pools.items():
            ways: dict[tuple[str, str], list[Lag]] = defaultdict(list)
            for pair, pool in pools.items():
                ways[pair.key, pair.against].append(pool.lag())
            limit = limits.lag * math.fsum(self._rates[group]) / len(self._rates[group])
            for (key, against), lags in ways.items():
                lag = _best_of(lags)
                parts = [
                    msgspec.structs.asdict(part) | {"wrong": _is_wrong(key, part.interval, limit)} for part in lag.parts
                ]
                yield {
                    "key": key,
                    "against": against,
                    "group": group,
                    **msgspec.structs.asdict(lag),
                    "limit": round(limit, 1),
                    "wrong": _is_wrong(key, lag.interval, limit) or any(part["wrong"] for part in parts),
                    "parts": parts,
                }


def _is_wrong(key: str, interval: tuple[float, float] | None, limit: float) -> bool:
    # The lag of the state is the controller's delay, and never a fault.
    return key != "state" and interval is not None and (interval[0] > limit or interval[1] < -limit)


class _Halves(NamedTuple):
    episode: str
    curves: Array
    """(2, lags): the correlations in the episode's first and second half."""
    rows: float
    chance: float


class Pool:
    """Past a few hundred episodes they are drawn in bins, and little is kept of each."""

    def __init__(self, by: str) -> None:
        self._by = by
        self._bins: list[Array] = []
        self._halves: list[_Halves] = []

    def add(self, episode: str, curve: Curve | None) -> None:
        if curve is None:
            return
        sums = np.stack([curve.products, curve.counts], axis=1)
        if len(self._bins) < _MOST_BINS:
            self._bins.append(sums)
        else:
            self._bins[len(self._halves) % _MOST_BINS] += sums
        products, counts = sums.reshape(2, -1, *sums.shape[1:]).sum(axis=1).swapaxes(0, 1)
        curves = (products / np.maximum(counts, counts.max() / 2)).astype(np.float16)
        self._halves.append(_Halves(episode, curves, float(counts[:, REACH].mean()), curve.chance))

    def lag(self) -> Lag:
        if not (count := len(self._halves)):
            return Lag(
                0,
                None,
                None,
                None,
                "it or the signal that it is compared with never changes, changes too slowly, or has too few good rows",
                [],
            )
        bins = np.array(self._bins, np.float64)
        units = bins.reshape(-1, *bins.shape[2:]) if count < _FEW_EPISODES else bins.sum(axis=1)
        whole = _measure(units, count, sum(each.chance for each in self._halves), self._by)
        if not (parts := _parts(self._halves, self._by)):
            return whole
        least = _LEAST_OF_A_PART if len(parts) > 1 else max(_LEAST_OF_A_PART, count / 4)
        parts = [part for part in parts if len(part.episodes) >= least]
        told = " and ".join(f"{part.frames:+g} frames in {counted(len(part.episodes), 'episode')}" for part in parts)
        why = (
            "the lag differs from one part of the data to the next",
            f"the episodes do not share one lag: it is {told}, and different or unknown in the rest",
            f"there are two lags: {told}",
        )[len(parts)]
        return msgspec.structs.replace(whole, frames=None, interval=None, why=why, parts=parts)


def _best_of(lags: Iterable[Lag]) -> Lag:
    """Of several ways to measure one lag. Those that give a number must agree, unless one is far the clearer."""
    first, *others = sorted(
        lags, key=lambda lag: (len(lag.parts) < 2, lag.frames is None, not lag.parts, -(lag.correlation or 0))
    )
    for other in others if first.frames is not None else []:
        is_rival = other.frames is not None and (first.correlation or 0) - (other.correlation or 0) < _FAR_CLEARER
        if is_rival and abs((first.frames or 0) - (other.frames or 0)) > _AGREEING_FRAMES:
            why = f"its motion and its contact disagree: {first.frames:+g} and {other.frames:+g} frames"
            return Lag(first.episodes, None, None, first.correlation, why, first.curve)
    return first


def _measure(units: Array, episodes: int, chance: float, by: str) -> Lag:
    """`units` are (n, 2, lags): the products and the counts of the pieces that the bootstrap draws."""
    curve = _correlations(units.sum(axis=0))
    draws = np.random.default_rng(0).multinomial(len(units), np.full(len(units), 1 / len(units)), _DRAWS)
    peaks = [_peak(_correlations(sums)) for sums in np.tensordot(draws, units, 1)]
    frames, height = _peak(curve), float(np.nanmax(curve))
    # Half a frame at least, since a frame's exposure and its stamp differ by that, in every episode alike.
    low, high = np.percentile(peaks, [2.5, 97.5]) + np.array([-0.5, 0.5])
    sigmas = np.arctanh(np.clip(height, 0, 0.99)) * units[:, 1, REACH].sum() / np.sqrt(chance)
    listed = [None if np.isnan(each) else round(each, 3) for each in curve.tolist()]
    if why := _why_unknown(curve, episodes, sigmas, high - low, by):
        return Lag(episodes, None, None, round(height, 2), why, listed)
    interval = (round(min(float(low), frames), 1), round(max(float(high), frames), 1))
    return Lag(episodes, round(frames, 1) + 0.0, interval, round(height, 2), None, listed)


def _parts(episodes: list[_Halves], by: str) -> list[Part]:
    """Two lags, or one that many episodes lack, or nothing where the episodes do not differ.

    Single episodes scatter widely, so sorting them by their own lags would always give two clusters. Here each half of
    an episode is sorted by what its other half shows. Chance then gives both clusters the same lag.
    """
    if len(episodes) < 2 * _LEAST_OF_A_PART:
        return []
    curves = np.array([each.curves for each in episodes], np.float32)
    rows, chances = np.array([(each.rows, each.chance / 2) for each in episodes]).T
    whole = curves.mean(axis=1)
    first, second = _best_two(whole, rows)
    is_later = curves[..., second] > curves[..., first]
    clusters, sure = [], []
    for leans in (~is_later, is_later):
        numbers, halves = np.nonzero(leans[:, ::-1])
        if len(numbers) < 2 * _LEAST_OF_A_PART:
            return []
        products = curves[numbers, halves] * rows[numbers, None]
        units = np.zeros((min(len(numbers), _MOST_BINS), 2, products.shape[1]))
        sums = np.stack([products, np.broadcast_to(rows[numbers, None], products.shape)], axis=1)
        np.add.at(units, np.arange(len(numbers)) % _MOST_BINS, sums)
        clusters.append(_measure(units, len(numbers) // 2, float(chances[numbers].sum()), by))
        sure.append(leans.all(axis=1))
    parts = []
    for lag, is_sure, other in zip(clusters, sure, clusters[::-1], strict=True):
        if lag.frames is not None and lag.interval and _differs(lag, other, len(episodes)):
            own = whole[:, REACH + round(lag.frames)]
            is_sure &= (own > _RIVAL * whole.max(axis=1)) & (own > (lag.correlation or 0) / 2)
            parts.append(Part(lag.frames, lag.interval, [episodes[each].episode for each in np.flatnonzero(is_sure)]))
    return parts


def _best_two(curves: Array, weights: Array) -> tuple[int, int]:
    """The places of the two lags that fit best, if each episode may have either."""
    fits = np.array([weights @ np.maximum(curves, column[:, None]) for column in curves.T])
    first, second = sorted(divmod(int(fits.argmax()), len(fits)))
    return first, second


def _differs(lag: Lag, other: Lag, episodes: int) -> bool:
    """Whether the other cluster surely has another lag, or is large and shows little of this one."""
    frames, (low, high) = lag.frames or 0, lag.interval or (0, 0)
    if other.frames is not None and other.interval:
        is_clear = min(lag.correlation or 0, other.correlation or 0) > _CLEAR
        is_apart = other.interval[0] > high or other.interval[1] < low
        return is_apart and abs(other.frames - frames) > _AGREEING_FRAMES / (2 if is_clear else 1)
    there = other.curve[REACH + round(frames)] or 0
    is_unrelated = there < max(_UNRELATED * (lag.correlation or 0), (other.correlation or 0) / 2)
    return is_unrelated and other.episodes >= _LARGE_SHARE * episodes


def _correlations(sums: Array) -> Array:
    """NaN at a lag that leaves too few rows to compare."""
    products, counts = sums
    return np.asarray(np.where(counts >= counts.max() / 2, products / np.maximum(counts, 1), np.nan).clip(-1, 1))


def _peak(curve: Array) -> float:
    top = int(np.nanargmax(curve))
    left, middle, right = np.pad(curve, 1, constant_values=np.nan)[top : top + 3]
    bend = left - 2 * middle + right
    return top - REACH + (float((left - right) / (2 * bend)) if bend < 0 else 0.0)


def _why_unknown(curve: Array, episodes: int, sigmas: float, width: float, by: str) -> str | None:
    top, known = int(np.nanargmax(curve)), np.flatnonzero(~np.isnan(curve))
    height, filled = curve[top], np.nan_to_num(curve, nan=-1)
    least = min(each for count, each in _LEAST_CORRELATIONS.items() if episodes >= count)
    if height < least:
        return f"the best correlation is {height:.2f}, and {least} is needed for {counted(episodes, 'episode')}"
    if not known[0] + 2 < top < known[-1] - 2:
        return f"the best correlation is at the edge of the {REACH} frames searched, or of the episodes"
    if sigmas < (_LEAST_SIGMAS_IF_CLEAR if height > _CLEAR else _LEAST_SIGMAS):
        return "there is so little motion that the correlation may be chance"
    valleys = np.flatnonzero(filled < height / 2)
    first, last = valleys[valleys < top].max(initial=0), valleys[valleys > top].min(initial=len(curve))
    rival = np.concatenate([filled[:first], filled[last:]]).max(initial=-1)
    if rival > _RIVAL * height:
        return "another lag fits about as well, which happens when the motion repeats itself"
    # Pictures and joints then trace two waves, and a difference in their shapes looks just like a lag.
    if by == MOTION and np.nanmin(curve) < -(_CLEAR_SWING if height > _CLEAR_SWING else _SWING) * height:
        return "the motion is smooth and repeats itself, so its shape can look like a lag"
    if width > (_WIDEST_IF_CLEAR if height > _CLEAR else _WIDEST_INTERVAL):
        return f"the lag differs from one part of the data to the next, over {width:.0f} frames"
    return None
