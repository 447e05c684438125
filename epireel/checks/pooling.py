"""Which episodes share a rig, and so a lag."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec

from epireel.checks.curves import Pair
from epireel.checks.lags import Lag, Pool, best_of
from epireel.checks.limits import Limits
from epireel.checks.survey import Survey
from epireel.readers.filters import require_field
from epireel.readers.store import Store


class Group(NamedTuple):
    name: str
    where: tuple[tuple[str, Any], ...]
    """The catalog's values that select it."""


def group_namer(store: Store, by: str | None) -> Callable[[dict[str, Any]], Group]:
    column = by if by is None else require_field(by, store.catalog)

    def group_of(row: dict[str, Any]) -> Group:
        where = tuple(
            (name, row[name])
            for name in ([column] if column else ["source", "date" if row["date"] else "source_folder"])
        )
        source, *rest = (str(value) for _, value in where)
        # A folder may begin with its source's name already.
        return Group("/".join([source, *(part.removeprefix(f"{source}/") for part in rest if part != source)]), where)

    return group_of


class Pools:
    def __init__(self) -> None:
        self._pools: dict[Group, dict[Pair, Pool]] = defaultdict(dict)
        self._rates: dict[Group, list[float]] = defaultdict(list)

    def add(self, group: Group, row: dict[str, Any], survey: Survey) -> None:
        self._rates[group].append(survey.fps)
        for pair, curve in survey.curves:
            self._pools[group].setdefault(pair, Pool(pair.by)).add(row["id"], curve)

    def rows(self, limits: Limits) -> Iterator[dict[str, Any]]:
        for group, pools in self._pools.items():
            ways: dict[tuple[str, str], list[Lag]] = defaultdict(list)
            for pair, pool in pools.items():
                ways[pair.key, pair.against].append(pool.lag())
            limit = limits.lag * math.fsum(self._rates[group]) / len(self._rates[group])
            for (key, against), lags in ways.items():
                lag = best_of(lags)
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
