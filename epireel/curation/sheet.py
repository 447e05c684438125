"""Labels in a spreadsheet: a row for each episode, or several where they name rows."""

import os
import re
import zlib
from collections import Counter
from typing import Any

import pyarrow as pa

from ..common.text import as_lines, counted, normal_name
from ..converters.writing.edits import LABELLED
from ..schema import catalog, limits
from ..schema.errors import UsageError, suggest
from ..schema.fields import as_text
from ..schema.record import Value
from .cells import csv_text, plain_name, plain_number, read_sheet
from .names import checked_name, checked_value, typed
from .ranges import parse_range
from .request import LabelRequest

_FACTS = ("source", "date", "frames", "bad_frames")
_LABELS = (*LABELLED, "excluded")
_IDS = ("id", "episode", "episode_id")
_OF_ROWS = ("bad", "reason", "span", "text", "start", "stop")
_AS_EXPORTED = "as_exported"
"""A digest of each cell of the row, so that an old sheet does not take back what was edited since."""
_OURS = {*_IDS, *_LABELS, *_OF_ROWS, _AS_EXPORTED, "exclude"}
_FIELD = "field:"
_INDEX = "#"
_YES = {"true", "yes", "y", "1", "x", "wahr", "ja", "vrai", "oui", "verdadero"}
_NO = {"false", "no", "n", "0", "falsch", "nein", "faux", "non", "falso"}
_UNKNOWN = {"nan", "n/a", "#n/a"}
_FAILED_FORMULA = re.compile(r"#[A-Z/0]+[!?]")
_MOST_TOLD = 10


def sheet_of(table: pa.Table) -> str:
    fields = catalog.field_names(table)
    alike = Counter([*_OURS, *catalog.SCHEMA.names, *map(plain_name, fields)])
    titles = [name if alike[plain_name(name)] == 1 else _FIELD + name for name in fields]
    lines: list[list[Any]] = [["id", *_FACTS, *_LABELS, *titles, _AS_EXPORTED]]
    for row in table.select(["id", *_FACTS, *_LABELS, *fields]).to_pylist():
        digests = [_digest(name, row[name]) for name in (*_LABELS, *fields) if row[name] is not None]
        lines.append([*row.values(), "x" + ".".join(digests)])
    return csv_text(lines)


def _digest(name: str, value: Value) -> str:
    """The same however a spreadsheet spells the value."""
    value = typed(value) if isinstance(value, str) else value
    text = " ".join(as_text(value).split()) if isinstance(value, str | bool) else f"{value:.15g}"
    return f"{zlib.crc32(f'{name}={text}'.encode()):08x}"


class SheetOfLabels:
    """Checked whole when it is made. Only a cell that differs from the store is an edit."""

    def __init__(self, path: str | os.PathLike[str], table: pa.Table) -> None:
        self.requests: dict[str, LabelRequest] = {}
        self.remarks: list[str] = []
        self._sheet, fields = read_sheet(path, _IDS), catalog.field_names(table)
        self._stored = {row["id"]: row for row in table.select(["id", *_LABELS, *fields]).to_pylist()}
        self._said: dict[tuple[str, str], tuple[int, Value]] = {}
        self._spellings: dict[tuple[str, Value], str] = {}
        self._empty = self._outdated = 0
        self._take_all(path, self._header(path, fields))
        if self._empty:
            self.remarks.append(f"{counted(self._empty, 'empty cell')} left a label as it is. --unset takes one away.")
        if self._outdated:
            self.remarks.append(f"{counted(self._outdated, 'untouched cell')} gave way to a later edit in the store.")
        if self._sheet.encoding == "cp1252":
            self.remarks.append(f"{path} is not UTF-8, and was read as Windows-1252.")

    def _header(self, path: object, fields: list[str]) -> list[str]:
        """A field's name has _FIELD in front, and that of a column to pass over is _INDEX."""
        plain = [plain_name(title) for title in self._sheet.header]
        known = {plain_name(name): _FIELD + name for name in fields} | {name: name for name in _OURS - {*_IDS}}
        known |= {name: _INDEX for name in (*catalog.SCHEMA.names, catalog.STORE, *_IDS) if name not in known}
        known |= {next(name for name in _IDS if name in plain): "id", "exclude": "excluded", "": ""}
        header = [
            title if title.startswith(_FIELD) else known.get(name, _FIELD + name)
            for title, name in zip(self._sheet.header, plain, strict=True)
        ]
        if fixed := [name for name, ours in zip(plain, header, strict=True) if ours == _INDEX]:
            self.remarks.append(f"These columns cannot be edited, and were passed over: {', '.join(fixed)}.")
        header[0] = header[0] or _INDEX  # pandas saves its index there
        named = Counter(name for name in header if name not in ("", _INDEX))
        if twice := [name for name, count in named.items() if count > 1]:
            raise UsageError(f"{path} has the column {twice[0].removeprefix(_FIELD)} twice.")
        if sum(name.startswith(_FIELD) for name in named) > limits.FIELDS:
            raise UsageError(f"{path} is over the limit of {limits.FIELDS} fields.")
        try:
            return [_FIELD + checked_name(name[len(_FIELD) :]) if name.startswith(_FIELD) else name for name in header]
        except UsageError as error:
            raise UsageError(f"The header of {path}: {error}") from None

    def _take_all(self, path: object, header: list[str]) -> None:
        problems = [] if self._sheet.rows else ["  no rows"]
        for line, cells in self._sheet.rows:
            try:
                if any(cell and (number >= len(header) or not header[number]) for number, cell in enumerate(cells)):
                    raise UsageError("it has a cell under no name. Is a separator inside a text that has no quotes?")
                if cells != self._sheet.header:
                    pairs = zip(header, cells, strict=False)
                    self._take_row(line, {name: cell for name, cell in pairs if name not in ("", _INDEX)})
            except UsageError as error:
                problems.append(f"  line {line}: {error}")
            if len(problems) > _MOST_TOLD:
                problems[-1] = "  and more"
                break
        if problems:
            raise UsageError(as_lines([f"Nothing was changed, since {path} has faults:", *problems]))

    def _take_row(self, line: int, cells: dict[str, str]) -> None:
        episode_id, exported = normal_name(cells.pop("id", "")), cells.pop(_AS_EXPORTED, "")
        if episode_id not in self._stored:
            advice = suggest(episode_id[:200], list(self._stored)[:2000], 1)
            raise UsageError(f"{episode_id!r:.200} is none of the chosen episodes. {advice}")
        request = self.requests.setdefault(episode_id, LabelRequest())
        _add_rows(request, *(cells.pop(name, "") for name in _OF_ROWS))
        for title, cell in cells.items():
            name = title.removeprefix(_FIELD)
            stored: Any = self._stored[episode_id].get(name)
            is_stored = stored is not None and cell.split() == as_text(stored).split()
            if not cell or (cell.lower() in _UNKNOWN and name not in _LABELS and not is_stored):
                self._empty += stored is not None and stored is not False
                continue
            value = stored if is_stored else self._value(name, cell)
            first, earlier = self._said.setdefault((episode_id, name), (line, value))
            if _digest(name, earlier) != _digest(name, value):
                raise UsageError(f"the {name} of {episode_id} is {value!r} here, and {earlier!r} in line {first}.")
            if stored is not None and _digest(name, value) == _digest(name, stored) and not _are_texts(value, stored):
                continue
            if _digest(name, value) in exported and (stored is None or _digest(name, stored) not in exported):
                self._outdated += 1
                continue
            if exported and stored is not None and _digest(name, stored) not in exported:
                self.remarks.append(
                    f"{episode_id}: conflict over {name}: {stored!r}, set since, gives way to {value!r}."
                )
            (request.values if name in _LABELS else request.fields)[name] = value

    def _value(self, name: str, cell: str) -> Value:
        if name in LABELLED:
            return cell
        if name == "excluded":
            if cell.lower() not in _YES | _NO:
                raise UsageError(f"excluded must be true or false, not {cell!r:.60}.")
            return cell.lower() in _YES
        if _FAILED_FORMULA.fullmatch(cell):
            raise UsageError(f"the {name} is {cell}, which is a formula's error.")
        checked_value(name, cell)
        if isinstance(value := typed(plain := plain_number(name, cell, self._sheet.separator)), str):
            return cell
        if isinstance(value, float) and (other := self._spellings.setdefault((name, value), plain)) != plain:
            self.remarks.append(f"The {name} {plain} and {other} are stored as one number.")
            self._spellings[name, value] = plain
        return value


def _are_texts(one: Value, other: Value) -> bool:
    """And different ones, though they may spell one number."""
    return isinstance(one, str) and isinstance(other, str) and one != other


def _add_rows(request: LabelRequest, bad: str, reason: str, span: str, text: str, start: str, stop: str) -> None:
    rows = f"{start.removesuffix('.0')}:{stop.removesuffix('.0')}" if start or stop else ""
    if rows and not reason and not text:
        raise UsageError("start and stop need a text, for a span, or a reason, for bad rows.")
    for name, own, word, said, listed in (
        ("bad", bad, "reason", reason, request.marks),
        ("span", span, "text", text, request.spans),
    ):
        if (own and not said) or (said and not own and not rows):
            raise UsageError(f"a {word} and its rows go together. Give them under {name}, or under start and stop.")
        listed += [(parse_range(name, own or rows), said)] if said else []
