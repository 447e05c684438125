"""What `epireel inspect` prints: each group with its keys, and what differs between the groups."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import combinations
from typing import Any

import numpy as np

from epireel.common.text import as_lines, counted
from epireel.converters.mapping.rules import VECTORS
from epireel.inspection.groups import OTHER_SCALE, Group, KeyFacts, is_same_rate
from epireel.schema.spaces import are_placeholders

_MOST_NAMED = 5
_WIDTH = 120
_FACTORS = {(40, 80): "degrees and radians", (70, 140): "percent and fractions", (300, 3000): "millimetres and metres"}


def as_json(groups: list[Group], failures: dict[str, str]) -> dict[str, Any]:
    listed = [
        {
            **{name: group.columns.get(name) for name in ("source", "embodiment")},
            "datasets": group.datasets,
            "recordings": len(group.recordings),
            "read": group.read,
            "example": group.recordings[0].id,
            "fps": group.fps,
            "keys": {name: _of_key(key) for name, key in (group.streams | group.keys).items()},
        }
        for group in groups
    ]
    return {"groups": listed, "differences": list(differences(groups)), "failed": failures}


def _of_key(key: KeyFacts) -> dict[str, Any]:
    facts = {"kind": key.kind, "shape": list(key.shape), "rate": key.rate, "original": key.original}
    ends = {"min": key.low, "max": key.high}
    ranges = {name: [None if each != each else each for each in end.tolist()] for name, end in ends.items()}
    return facts | ({"names": list(key.names), "units": list(key.units), **ranges} if key.names else {})


def as_text(groups: list[Group]) -> str:
    lines = []
    for number, group in enumerate(groups, 1):
        lines += [f"Group {number}: {title_of(group)}", f"  The ranges are from {group.read} of them."]
        keys, first_with = group.streams | group.keys, dict[tuple[str, ...], str]()
        width = max(map(len, keys), default=0)
        for name, key in keys.items():
            shape = "x".join(map(str, key.shape[:2]))
            rate = f"{key.rate:.4g} Hz" if key.rate else ""
            more = "  ".join(filter(None, [range_of(key), key.original and f"({key.original})"]))
            lines.append(f"  {name:<{width}}  {key.kind:<7} {shape:>9}  {rate:>9}  {more}".rstrip())
            if len(key.names) > 1 and key.names[0] != f"{(key.original or name).lstrip('/')}_0":
                named = [f"{each}[{unit}]" if unit else each for each, unit in zip(key.names, key.units, strict=True)]
                first = first_with.setdefault(tuple(named), name)
                text = ", ".join(named) if first == name else f"the names of {first}"
                lines += textwrap.wrap(text, _WIDTH, initial_indent=" " * 6, subsequent_indent=" " * 6)
        lines.append("")
    found = [f"  {each}" for each in differences(groups)]
    return as_lines([*lines, "What differs:", *found] if found else lines[:-1])


def title_of(group: Group) -> str:
    robot = f" of {group.columns['embodiment']}" if group.columns["embodiment"] else ""
    rate = f"at {group.fps:.4g} Hz" if group.fps else "without a clock"
    recordings = counted(len(group.recordings), f"{group.columns['source']} recording")
    return f"{recordings}{robot}, {rate}, in {_few(group.datasets)}"


def range_of(key: KeyFacts) -> str:
    if not key.names or np.isnan(key.low).all():
        return "no valid value" if key.names else ""
    return f"{np.nanmin(key.low):.4g} to {np.nanmax(key.high):.4g}"


def differences(groups: list[Group]) -> Iterator[str]:
    numbered = dict(enumerate(groups, 1))
    if not all(is_same_rate(one.fps, other.fps) for one, other in combinations(groups, 2)):
        yield _listed("rate", {n: f"{each.fps:.4g} Hz" if each.fps else "none" for n, each in numbered.items()})
    cameras = {
        n: ", ".join(f"{name} {key.shape[0]}x{key.shape[1]}" for name, key in sorted(each.streams.items())) or "none"
        for n, each in numbered.items()
    }
    if len(set(cameras.values())) > 1:
        yield _listed("cameras", cameras)
    for vector in VECTORS:
        keys = {n: each.keys[vector] for n, each in numbered.items() if vector in each.keys}
        if len({frozenset(keys[n].names if n in keys else ()) for n in numbered}) > 1:
            yield _listed(f"{vector} elements", {n: _elements(keys.get(n)) for n in numbered})
        firsts: dict[frozenset[str], int] = {}
        for number, key in keys.items():
            if (first := firsts.setdefault(frozenset(key.names), number)) != number:
                yield from _of_one_vector(vector, key, number, keys[first], first)


def _of_one_vector(vector: str, key: KeyFacts, number: int, other: KeyFacts, first: int) -> Iterator[str]:
    """For two groups whose elements have the same names."""
    if key.names != other.names:
        yield f"order: group {number} has the {vector} of group {first} in another order: {_few(key.names)}"
    if (ratio := key.times_larger_than(other)) < 1:
        ratio, number, first = 1 / ratio, first, number
    if ratio >= OTHER_SCALE:
        like = next((f", as with {units}" for (low, high), units in _FACTORS.items() if low < ratio < high), "")
        yield f"scale: the {vector} is about {ratio:,.0f} times larger in group {number} than in group {first}{like}"


def _elements(key: KeyFacts | None) -> str:
    if key is None:
        return "none"
    return f"{len(key.names)} ({'unnamed' if are_placeholders(list(key.names)) else _few(sorted(key.names), 2)})"


def _listed(title: str, values: dict[int, str]) -> str:
    numbers = defaultdict(list)
    for number, value in values.items():
        numbers[value].append(str(number))
    return f"{title}: " + "; ".join(f"{value} in group {_few(each)}" for value, each in numbers.items())


def _few(names: Iterable[str], most: int = _MOST_NAMED) -> str:
    listed = list(names)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most:,} more" if len(listed) > most else "")
