"""Which element of the state is taken from which element of an action."""

import fnmatch
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from epireel.schema.errors import UnknownKeyError, UsageError, suggest
from epireel.schema.spaces import are_placeholders

Dims = str | Iterable[int | str | bool] | Mapping[int | str, int | str] | None

_ROLE = re.compile(r"^(next|target|action|state)[_.]")
_ROTATION = re.compile(r"quat|rot_?6d|(^|[_.])(q[wxyz]|r[0-2][0-2])$", re.IGNORECASE)
_WAY = "Name the elements that are relative in dims=[...], or pair them yourself with dims={action's: state's}."


@dataclass(frozen=True)
class Elements:
    space: str | None
    names: list[str]
    """The most telling ones, by which they are paired."""
    shown: list[str]
    """Those of the record, which may only count within a part, as `arm_0` does. `dims` takes either."""
    units: list[str]


def paired(own: Elements, base: Elements, dims: Dims) -> list[list[int]]:
    """Pairs of an element's number and that of its base. A mapping is taken at its word."""
    if isinstance(dims, Mapping):
        pairs = {_only(own, mine): _only(base, other) for mine, other in dims.items()}
    else:
        chosen = range(len(own.names)) if dims is None else _chosen(own, dims)
        pairs = {number: _counterpart(own, base, number, dims is not None) for number in chosen}
    if not pairs:
        raise UsageError("dims names no element, so nothing would be relative.")
    return [list(pair) for pair in sorted(pairs.items())]


def _counterpart(own: Elements, base: Elements, number: int, is_chosen: bool) -> int:
    name, others = _ROLE.sub("", own.names[number]), [_ROLE.sub("", each) for each in base.names]
    subject = f"{own.names[number]} of {own.space}"
    if (name.isdigit() or are_placeholders(own.names)) and not is_chosen and len(own.names) != len(others):
        raise UsageError(f"{own.space} and {base.space} differ in width, and do not name their elements. {_WAY}")
    if name not in others:
        raise UsageError(f"{subject} has no counterpart in {base.space}. {_WAY} {suggest(name, base.names)}")
    if not is_chosen and _ROTATION.search(name):
        raise UsageError(f"{subject} is part of a rotation, and a difference of those is no relative rotation. {_WAY}")
    mine = [_ROLE.sub("", each) for each in own.names]
    if mine != others and max(mine.count(name), others.count(name)) > 1:
        raise UsageError(f"{subject} shares its name with another element, so its counterpart is not known. {_WAY}")
    other = number if others[number : number + 1] == [name] else others.index(name)
    if len(units := {*own.units[number : number + 1], *base.units[other : other + 1]} - {""}) > 1:
        raise UsageError(f"{subject} and its counterpart differ in their units: {' and '.join(sorted(units))}. {_WAY}")
    return other


def _chosen(vector: Elements, dims: Any) -> list[int]:
    items = list(dims) if isinstance(dims, Iterable) and not isinstance(dims, str) else [dims]
    if items and all(isinstance(item, bool | np.bool_) for item in items):
        items = np.flatnonzero(items).tolist()
    return [number for item in items for number in _numbers(vector, item)]


def _only(vector: Elements, item: Any) -> int:
    number, *more = _numbers(vector, item)
    if more:
        raise UsageError(f"dims pairs single elements, and {item!r} matches {len(more) + 1} of {vector.space}.")
    return number


def _numbers(vector: Elements, item: Any) -> list[int]:
    width = len(vector.names)
    if isinstance(item, str):
        found = [
            number
            for number, names in enumerate(zip(vector.names, vector.shown, strict=True))
            if any(name == item or fnmatch.fnmatchcase(name, item) for name in names)
        ]
        if not found:
            raise UnknownKeyError(f"{vector.space} has no element {item!r}. {suggest(item, vector.names)}")
        return found
    if isinstance(item, bool) or not isinstance(item, int | np.integer) or not -width <= item < width:
        raise UsageError(f"dims takes names, or numbers below {width} for {vector.space}, not {item!r}.")
    return [int(item) % width]
