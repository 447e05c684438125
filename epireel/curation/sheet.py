"""Labels in a spreadsheet: a row for each episode, or several where they name rows."""

import os
import re
from collections import Counter
from typing import Any

import pyarrow as pa

from ..common.text import counted, normal_name
from ..converters.writing.edits import LABELLED
from ..schema import catalog, limits
from ..schema.errors import UsageError, suggest
from ..schema.fields import as_text
from ..schema.record import Value
from .cells import Sheet, csv_text, plain_name, plain_number, read_sheet
from .names import checked_name, checked_value, typed
from .ranges import parse_range
from .request import LabelRequest

_FACTS = ("source", "date", "frames", "bad_frames")
_IDS = ("id", "episode", "episode_id")
_OF_ROWS = ("bad", "reason", "span", "text", "start", "stop")
_YES = {"true", "yes", "y", "1", "x", "wahr", "ja", "vrai", "oui", "verdadero"}
_NO = {"false", "no", "n", "0", "falsch", "nein", "faux", "non", "falso"}
_UNKNOWN = {"nan", "n/a", "#n/a"}
_FAILED_FORMULA = re.compile(r"#[A-Z/0]+[!?]")
_MOST_TOLD = 10


def sheet_of(table: pa.Table) -> str:
    names = ["id", *_FACTS, *LABELLED, "excluded", *catalog.field_names(table)]
    return csv_text([names, *(row.values() for row in table.select(names).to_pylist())])


class SheetOfLabels:
    """Checked whole when it is made. Only a cell that differs from the store is an edit."""

    def __init__(self, path: str | os.PathLike[str], table: pa.Table) -> None:
        self.requests: dict[str, LabelRequest] = {}
        self.remarks: list[str] = []
        self._sheet, fields = read_sheet(path, _IDS), catalog.field_names(table)
        stored = table.select(["id", *LABELLED, "excluded", *fields]).to_pylist()
        self._stored = {row["id"]: row for row in stored}
        self._said: dict[tuple[str, str], tuple[int, Value]] = {}
        self._empty = 0
        header, problems = self._header(path, self._sheet, fields), list[str]()
        for line, cells in self._sheet.rows:
            try:
                if any(cell and (number >= len(header) or not header[number]) for number, cell in enumerate(cells)):
                    raise UsageError("it has a cell under no name. Is a separator inside a text that has no quotes?")
                if [plain_name(cell) for cell in cells] != self._sheet.header:
                    self._take(line, {name: cell for name, cell in zip(header, cells, strict=False) if name})
            except UsageError as error:
                problems.append(f"  line {line}: {error}")
            if len(problems) > _MOST_TOLD:
                problems[-1] = "  and more"
                break
        if problems or not self._sheet.rows:
            raise UsageError(
                "\n".join([f"Nothing was changed, since {path} has faults:", *(problems or ["  no rows"])])
            )
        if self._empty:
            self.remarks.append(f"{counted(self._empty, 'empty cell')} left a label as it is. --unset takes one away.")
        if self._sheet.encoding == "cp1252":
            self.remarks.append(f"{path} is not UTF-8, and was read as Windows-1252.")

    def _header(self, path: object, sheet: Sheet, fields: list[str]) -> list[str]:
        first = next(name for name in _IDS if name in sheet.header)
        known = {plain_name(name): name for name in fields} | {first: "id", "exclude": "excluded"}
        header = [known.get(name, name) for name in sheet.header]
        if twice := [name for name, count in Counter(filter(None, header)).items() if count > 1]:
            raise UsageError(f"{path} has the column {twice[0]} twice.")
        if len(list(filter(None, header))) > limits.FIELDS:
            raise UsageError(f"{path} is over the limit of {limits.FIELDS} columns.")
        if not header[0]:  # pandas saves its index there
            header[0] = "#"
        ours = {"id", *LABELLED, "excluded", *_OF_ROWS}
        self._fixed = [
            name for name in header if name not in ours and name in (*catalog.SCHEMA.names, catalog.STORE, "#")
        ]
        if told := [name for name in self._fixed if name != "#"]:
            self.remarks.append(f"These columns cannot be edited, and were passed over: {', '.join(told)}.")
        try:
            return [name if name in {"", *ours, *self._fixed} else checked_name(name) for name in header]
        except UsageError as error:
            raise UsageError(f"The header of {path}: {error}") from None

    def _take(self, line: int, cells: dict[str, str]) -> None:
        episode_id = normal_name(cells.pop("id", ""))
        if episode_id not in self._stored:
            nearby = list(self._stored)[:2000]
            raise UsageError(
                f"{episode_id!r:.200} is none of the chosen episodes. {suggest(episode_id[:200], nearby, 1)}"
            )
        request, stored = self.requests.setdefault(episode_id, LabelRequest()), self._stored[episode_id]
        _add_rows(request, *(cells.pop(name, "") for name in _OF_ROWS))
        for name, cell in cells.items():
            if name in self._fixed:
                continue
            if not cell or (cell.lower() in _UNKNOWN and cell != stored.get(name)):
                self._empty += stored.get(name) not in (None, False)
                continue
            value = self._value(name, cell)
            first, earlier = self._said.setdefault((episode_id, name), (line, value))
            if earlier != value:
                raise UsageError(f"the {name} of {episode_id} is {value!r} here, and {earlier!r} in line {first}.")
            if not _is_same(stored.get(name), cell, value):
                (request.values if name in (*LABELLED, "excluded") else request.fields)[name] = value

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
        number = typed(plain_number(name, cell, self._sheet.separator))
        return cell if isinstance(number, str) else number


def _is_same(stored: Any, cell: str, value: Value) -> bool:
    if isinstance(stored, str):
        return stored.split() == cell.split() or stored == as_text(value)
    return isinstance(stored, bool) == isinstance(value, bool) and stored == value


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
