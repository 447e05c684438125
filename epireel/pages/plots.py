"""The plots of an episode's page, and the numbers behind them. static/plots.js draws them with Plotly.

A joint's state and action share a plot, and joints are grouped by name. Every row's exact value goes to the browser,
which thins only what it draws.
"""

import base64
import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from epireel.common.text import printable
from epireel.pages.panels import (
    LINE_COLOURS,
    MOST_LINES,
    hidden_note,
    name_groups,
    names_and_units,
    source_columns,
    valid_values,
)
from epireel.readers.episode import Episode
from epireel.readers.filters import has_key
from epireel.readers.training.store_statistics import state_counterparts
from epireel.schema.spans import Array

_VALUES_A_BLOCK = 400_000
_FOLLOWS_WITHIN = 0.25
"""Of the state's range."""


class Series:
    """Lists of numbers, which the page's script looks up by their number here.

    They come in blocks. The page holds the first, and loads each other one when a plot of it comes into view.
    """

    def __init__(self) -> None:
        self.blocks: list[list[Array]] = [[]]
        self._count = self._in_block = self._crc = 0

    def add(self, values: Array, in_page: bool = False) -> int:
        """Those that must be `in_page` are added first."""
        if self._in_block > _VALUES_A_BLOCK and not in_page:
            self.blocks.append([])
            self._in_block = 0
        with np.errstate(over="ignore"):
            self.blocks[-1].append(packed := np.ascontiguousarray(values, "<f4"))
        self._count, self._in_block = self._count + 1, self._in_block + len(packed)
        self._crc = zlib.crc32(packed.data, self._crc)
        return self._count - 1

    @property
    def checksum(self) -> str:
        return f"{self._crc:08x}"

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for block in self.blocks for each in block)

    def for_page(self, addresses: Sequence[str]) -> dict[str, Any]:
        """`addresses` are those of the scripts of all blocks but the first."""
        return {"first": self._texts(0), "counts": list(map(len, self.blocks)), "addresses": list(addresses)}

    def script(self, block: int) -> bytes:
        """A script, since a page from disk cannot fetch."""
        return f"window.loadedSeries = {json.dumps(self._texts(block))};\n".encode()

    def _texts(self, block: int) -> list[str]:
        return [base64.b64encode(each.data).decode() for each in self.blocks[block]]


@dataclass(frozen=True, eq=False)
class Chunks:
    """Divides a line's values into pieces that are drawn apart. They may overlap."""

    requests: Array
    """The row from which each is in force, ascending."""
    lengths: Array
    rows: Array
    """For each value. It may lie between two rows, or be NaN."""


@dataclass(frozen=True, eq=False)
class Line:
    name: str
    """Lines of one name share a row of the legend, which has a column for each role."""
    label: str
    colour: str
    values: Array
    """One for each row, unless there are `chunks`. NaN leaves a gap."""
    role: str = ""
    is_dashed: bool = False
    chunks: Chunks | None = None


class Plot(NamedTuple):
    title: str
    lines: list[Line]


@dataclass
class Plots:
    """Those of one tab."""

    plots: list[Plot] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def for_page(self, series: Series) -> list[dict[str, Any]]:
        added: dict[Chunks, list[int]] = {}

        def described(line: Line) -> dict[str, Any]:
            if (chunks := line.chunks) and chunks not in added:
                added[chunks] = [series.add(each) for each in (chunks.requests, chunks.lengths, chunks.rows)]
            texts = {"name": printable(line.name), "label": printable(line.label), "role": line.role}
            numbers = {"values": series.add(line.values), "chunks": added[chunks] if chunks else None}
            return texts | numbers | {"colour": line.colour, "isDashed": line.is_dashed}

        return [{"title": printable(title), "lines": list(map(described, lines))} for title, lines in self.plots]


class Value(NamedTuple):
    """An element of a vector, or a scalar column."""

    name: str
    unit: str
    by_role: dict[str, Array]

    @property
    def label(self) -> str:
        return f"{self.name} ({self.unit})" if self.unit else self.name


def value_plots(episode: Episode) -> Plots:
    headed = [(name, elements(episode, name, "")) for name in json.loads(episode.row["derived"])]
    state, action = elements(episode, "state", "state"), elements(episode, "action", "action")
    pairs = paired(episode, state, action)
    for own, other in pairs.items():
        state[other].by_role.update(action[own].by_role)
    headed += [("" if pairs else "state", state), ("action", [v for n, v in enumerate(action) if n not in pairs])]
    for heading, columns in source_columns(episode).items():
        values = [Value(name, "", {"": valid_values(episode, column)[:, 0]}) for name, column in columns.items()]
        headed.append((heading, values))
    found = Plots()
    for heading, values in headed:
        shown = [each for each in values if len(values) <= MOST_LINES or _is_used(each)] or values
        if len(shown) < len(values):
            found.notes.append(f"{heading or 'State and action'}: {hidden_note(len(shown), len(values))}.")
        found.plots += grouped(heading, shown)
    return found


def elements(episode: Episode, key: str, role: str) -> list[Value]:
    if not has_key(episode.key_info, key):
        return []
    values = valid_values(episode, key)
    names, units = names_and_units(episode, key, values.shape[1])
    return [Value(name, unit, {role: each}) for name, unit, each in zip(names, units, values.T, strict=True)]


def paired(episode: Episode, state: list[Value], action: list[Value]) -> dict[int, int]:
    """From an element of the action to the state's of the same name and unit.

    A number is no name: element 0 of an action may be the velocity of anything. There the values must agree too.
    """
    pairs = state_counterparts(episode) if state and action else {}
    if not pairs or any(action[own].name != f"action_{own}" for own in pairs):
        return pairs
    apart, reach = 0.0, 0.0
    for own, other in pairs.items():
        (asked,), (reached,) = action[own].by_role.values(), state[other].by_role.values()
        if (valid := ~np.isnan(asked + reached)).any():
            apart, reach = apart + np.abs(asked - reached)[valid].mean(), reach + np.ptp(reached[valid])
    return pairs if apart <= _FOLLOWS_WITHIN * reach else {}


def grouped(heading: str, values: list[Value]) -> list[Plot]:
    plots = []
    for group in name_groups([each.name for each in values]):
        lines = [
            Line(name, values[index].label, colour, each, role, is_dashed=place > 0)
            for index, name, colour in zip(group.indices, group.short_names, LINE_COLOURS, strict=False)
            for place, (role, each) in enumerate(values[index].by_role.items())
        ]
        units = {values[index].unit for index in group.indices}
        unit = f" ({units.pop()})" if len(units) == 1 and "" not in units else ""
        plots.append(Plot((group.titled(heading) or "state and action") + unit, lines))
    return plots


def _is_used(value: Value) -> bool:
    return any(np.nan_to_num(each).any() for each in value.by_role.values())
