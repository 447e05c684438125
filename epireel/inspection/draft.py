"""A mapping to start from. It converts as it stands and loses nothing, and whatever is a guess is a comment."""

import textwrap
from collections.abc import Iterator
from typing import Any

import yaml

from epireel.common.text import printable
from epireel.converters.mapping.rules import VECTORS
from epireel.converters.mapping.units import KNOWN
from epireel.inspection.groups import Group, KeyFacts, is_same_rate
from epireel.inspection.report import differences, range_of, title_of
from epireel.schema.spaces import vector_candidates

_HEAD = """\
# A draft from `epireel inspect`. It converts as it stands: epireel convert SRC --out STORE --mapping THIS_FILE
# To unify the groups, take the # from the lines that you need. Rules that give `as` share one layout, so give equal
# names to equal things, in one unit. `streams` has new name: old name, and leaves out any other camera.
"""
_MOST_RADIANS, _MOST_DEGREES = 7, 400
_MOST_TAKEN = 200


def draft_mapping(groups: list[Group], recorded_fps: float | None) -> str:
    lines = [line for each in differences(groups) for line in _comment(each)]
    if rates := [group.fps for group in groups if group.fps]:
        why = "" if is_same_rate(min(rates), max(rates)) else "  # the lowest rate, at which no picture repeats"
        lines.append(f"# fps: {max(round(min(rates)), 1)}{why}")
    if recorded_fps:
        lines.append(f"recorded_fps: {recorded_fps}")
    lines.append("rules:")
    for number, group in enumerate(groups, 1):
        lines += [*_comment(f"Group {number}: {title_of(group)}", "  "), f"  - where: {_inline(_where(group, groups))}"]
        if not group.fps:
            lines.append("    # recorded_fps:  # these recordings have no clock, so they need their rate here")
        if group.streams:
            lines.append(f"    # streams: {_inline({name: name for name in group.streams})}")
        for vector in VECTORS:
            lines += _vector(vector, group, groups)
    return _HEAD + "\n".join(lines) + "\n"


def _where(group: Group, groups: list[Group]) -> dict[str, Any]:
    """The fewest and plainest columns that tell it from the other groups."""
    where, others = {"source": group.columns["source"]}, [each for each in groups if each is not group]
    others = [each for each in others if each.columns["source"] == where["source"]]

    def values(name: str, of: Group) -> list[str | None] | None:
        if name in ("dataset", "id"):
            return [*of.datasets] if name == "dataset" else [found.id for found in of.recordings]
        return [of.columns[name]] if name in of.columns else None

    chosen: dict[str, Any] = {}
    for name in ("embodiment", "dataset", "state_space", "action_space", "id"):
        own = values(name, group)
        left = [each for each in others if own is None or set(own) & set(values(name, each) or own)]
        if own and len(left) < len(others):
            chosen[name], others = own[0] if len(own) == 1 else own, left
    return where | chosen


def _vector(vector: str, group: Group, groups: list[Group]) -> Iterator[str]:
    numeric = {key.original or name: name for name, key in group.keys.items() if key.names and name not in VECTORS}
    candidates = vector_candidates(vector, {own: len(group.keys[name].names) for own, name in numeric.items()})
    if not (names := [vector] if vector in group.keys else [numeric[own] for own in candidates]):
        yield f"    # {vector}: [{{from: KEY}}]  # no key has a usual name for one"
        return
    yield f"    {vector}:"
    for name in names:
        key, order = group.keys[name], _common_order(name, group, groups)
        yield f"      - from: {_inline(name)}"
        if len(key.names) <= _MOST_TAKEN:
            taken = order or key.names if len(set(key.names)) == len(key.names) else range(len(key.names))
            yield f"        {'' if order else '# '}take: {_inline(list(taken))}"
            yield f"        # as: {_inline(list(order or key.names))}"
        yield from _unit_comments(key)


def _common_order(name: str, group: Group, groups: list[Group]) -> tuple[str, ...] | None:
    """The first group's, if groups of this robot have the same elements in several orders."""
    robot, own = group.columns["embodiment"], group.keys[name].names
    orders = [each.keys[name].names for each in groups if name in each.keys and each.columns["embodiment"] == robot]
    orders = [order for order in orders if sorted(order) == sorted(own)]
    return orders[0] if len(set(orders)) > 1 and len(set(own)) == len(own) else None


def _unit_comments(key: KeyFacts) -> Iterator[str]:
    largest, seen = max(key.sizes.values()), f"it ranges from {range_of(key)}"
    if known := [unit for unit in dict.fromkeys(key.units) if unit in KNOWN]:
        yield f"        # The source gives its units: {', '.join(known)}."
    elif largest > _MOST_RADIANS:
        old, new = ("deg", "rad") if largest <= _MOST_DEGREES else ("mm", "m")
        yield from (f"        # from_unit: {old}  # a guess, since {seen}", f"        # unit: {new}")
    elif largest:
        yield f"        # unit: rad  # or m. A guess, since {seen}"


def _inline(value: Any) -> str:
    """On one line, so that no name can leave its comment."""
    style = None if str(value).isprintable() and "\\" not in repr(value) else '"'
    text = yaml.safe_dump([value], default_flow_style=True, default_style=style, width=1 << 30, sort_keys=False)
    return text.strip()[1:-1]


def _comment(text: str, indent: str = "") -> list[str]:
    plain = "".join(each if each.isprintable() else " " for each in printable(text))
    return textwrap.wrap(plain, 120, initial_indent=f"{indent}# ", subsequent_indent=f"{indent}#   ")
