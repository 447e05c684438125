"""What a mapping can say. docs/guides/mapping.md explains each key, and `parsing` checks them."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import msgspec
import pyarrow as pa
from msgspec import Struct

from epireel.schema.conditions import masks_of, parse_condition
from epireel.schema.errors import SourceError
from epireel.schema.record import Vector

VECTORS = ("state", "action")
METHODS = ("linear", "hold", "nearest", "angle", "slerp", "sum")
Path = tuple[str | int, ...]
"""The keys and positions that lead to a value of the mapping."""


class Part(Struct, frozen=True, omit_defaults=True, rename={"key": "from", "names": "as"}):
    """Some elements of a state or an action."""

    key: str
    take: list[str | int] | None = None
    names: list[str] | None = None
    from_unit: str | None = None
    unit: str | None = None
    scale: float = 1.0
    offset: float = 0.0
    resample: str | None = None


class Lookup(Struct, frozen=True, rename={"key": "from"}):
    """A text that the episode has under a key."""

    key: str


class Cut(Struct, frozen=True, omit_defaults=True, rename={"gap_in": "in", "flag": "while"}):
    gap: float | None = None
    """In seconds."""
    gap_in: str | None = None
    by: str | None = None
    flag: str | None = None


class Rule(Struct, frozen=True, omit_defaults=True):
    where: list[str] = []
    """As `--where` takes them."""
    fps: float | None = None
    recorded_fps: float | None = None
    streams: dict[str, str] | None = None
    columns: dict[str, str] = {}
    state: list[Part] | None = None
    action: list[Part] | None = None
    task: str | Lookup | None = None
    outcome: str | Lookup | None = None
    tactile: list[str] = []
    cut: Cut | None = None

    def parts(self, vector: str) -> list[Part]:
        return (self.state if vector == "state" else self.action) or []

    def recorded(self) -> dict[str, Any]:
        fields: dict[str, Any] = msgspec.to_builtins(self)
        return fields


class MisfitError(SourceError):
    """A rule does not fit an episode. `path` leads to the value that is at fault, within the rule."""

    def __init__(self, message: str, *path: str | int) -> None:
        super().__init__(message)
        self.path = path


@dataclass(frozen=True)
class Mapping:
    """It is pickled and sent to workers."""

    rules: Sequence[Rule]
    name: str = "The mapping"
    lines: dict[Path, int] = field(default_factory=dict)
    """For a file, where each value is."""

    def recorded(self) -> dict[str, Any]:
        """Equal for files that differ only in their comments and spellings. It is a valid mapping itself."""
        return {"rules": [rule.recorded() for rule in self.rules]}

    @property
    def recorded_fps(self) -> float | None:
        """That of any rule."""
        return next((rule.recorded_fps for rule in self.rules if rule.recorded_fps), None)

    def place(self, path: Path) -> str:
        """Where a value is, for a message."""
        if not self.lines:
            return self.name
        known = next(path[:length] for length in range(len(path), -1, -1) if path[:length] in self.lines)
        return f"{self.name}, line {self.lines[known]}"

    @cached_property
    def layouts(self) -> dict[str, Vector]:
        """For the state and the action, what the rules that give `as` share."""
        layouts = {}
        for vector in VECTORS:
            units: dict[str, str] = {}
            for part in (part for rule in self.rules for part in rule.parts(vector)):
                units |= {name: units.get(name) or part.unit or "" for name in part.names or ()}
            if units:
                space = f"layout:{vector}-{len(units)}-{digest(list(units.items()))}"
                layouts[vector] = Vector(space, list(units), list(units.values()))
        return layouts

    def number_for(self, row: pa.Table) -> int:
        """That of the first rule which fits a row of the catalog."""
        for number, rule in enumerate(self.rules):
            conditions, table = list(map(parse_condition, rule.where)), row
            for name in {each.column for each in conditions} - set(row.column_names):  # a field of another store
                table = table.append_column(name, pa.nulls(1, pa.float64()))
            if all(mask[0] for mask in masks_of(table, conditions).values()):
                return number
        asked = dict.fromkeys(parse_condition(each).column for rule in self.rules for each in rule.where)
        (values,) = row.to_pylist()
        has = ", ".join(f"{name} {'none' if values.get(name) is None else values[name]}" for name in asked)
        raise SourceError(
            f"{self.name} has no rule that fits it: it has {has}. Add a rule, or leave it out with --episodes."
        )


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:6]
