"""Labels in a spreadsheet: a row for each episode, or several where they name rows."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa

from epireel.common.text import as_lines, counted, normal_name, plain_text
from epireel.converters.writing.edit_log import LABELLED
from epireel.edits.cells import ORDERS, csv_text, is_respelling, plain_name, plain_number, read_sheet, truth_of
from epireel.edits.columns import checked_name, checked_value, typed
from epireel.edits.old_sheets import Exported, History
from epireel.edits.request import LabelRequest, Range, parse_range, times_of
from epireel.readers.store import Store
from epireel.schema import catalog, limits, spans
from epireel.schema.catalog import as_text
from epireel.schema.errors import StoreError, UsageError, suggest
from epireel.schema.record import Span, Value, bounds

_FACTS = ("source", "date", "frames", "bad_frames")
_LABELS = (*LABELLED, "excluded")
_IDS = ("id", "episode", "episode_id")
_OF_ROWS = ("bad", "reason", "span", "text", "start", "stop")
_AS_EXPORTED = "as_exported"
_OURS = {*_IDS, *_LABELS, *_OF_ROWS, _AS_EXPORTED, "exclude"}
_FIELD = "field:"
_INDEX = "#"
_YES = {"yes", "y", "1", "x", "ja", "oui"}
_NO = {"no", "n", "0", "nein", "non"}
_UNKNOWN = {"nan", "n/a", "#n/a"}
_FAILED_FORMULA = re.compile(r"#[A-Z/0]+[!?]")
_SHORT_DATE = re.compile(r"(\d\d?)([./-])(\d\d?)\2\d{2,4}\b")
_MOST_TOLD = 10
_MOST_NUMBERED = 100
_TO_SET = "To set one all the same, use a flag of `epireel label`"
_RESPELT = "{} may be a spreadsheet's spelling of what the store had, and changed nothing. " + _TO_SET + ":"
_OUTDATED = "{} gave way to a later edit in the store:"
_OLD = "{} may be older than a later edit in the store, and changed nothing. " + _TO_SET + ", or a new sheet:"
_BACK = "{} brought back an earlier value. If the sheet is an old one, `epireel label --undo` takes its import back:"
_AS_TYPED = "{} had a date, and now has it as the spreadsheet wrote it:"


class _Rows(NamedTuple):
    """A mark or a span that a line asks for."""

    line: int
    kind: str
    rows: Range
    text: str
    exported: Exported


def sheet_of(store: Store) -> str:
    table, fields = store.catalog, catalog.field_names(store.catalog)
    alike = Counter([*_OURS, *catalog.SCHEMA.names, *map(plain_name, fields)])
    titles = [name if alike[plain_name(name)] == 1 else _FIELD + name for name in fields]
    lines: list[list[Any]] = [["id", *_FACTS, *_LABELS, *titles, _AS_EXPORTED]]
    shown = ["id", *_FACTS, *_LABELS, *fields]
    rows = table.select([*shown, "record", "arrays", "profile", "fingerprint", "content_digest"]).to_pylist()
    for number, row in enumerate(rows):
        origin, content = row["fingerprint"], row["content_digest"]
        if not content or row["profile"] != "exact":  # then only its lineage may lead from a copy to the original
            with suppress(StoreError):
                origin = store.episode(number).record.lineage[-1]
        values = {name: row[name] for name in (*_LABELS, *fields)}
        exported = Exported.of(values, row["record"] + row["arrays"], origin, content)
        lines.append([*(row[name] for name in shown), exported.text])
    return csv_text(lines)


class SheetOfLabels:
    """Checked whole when it is made. Only a cell that a person changed, and that was not imported before, is an edit.

    `table` is the catalog of the chosen episodes, and `store` has their histories.
    """

    def __init__(self, path: str | os.PathLike[str], table: pa.Table, store: Store | None = None) -> None:
        self.requests: dict[str, LabelRequest] = {}
        self.remarks: list[str] = []
        self._sheet, fields, self._store = read_sheet(path, _IDS), catalog.field_names(table), store
        self._stored = {row["id"]: row for row in table.select(["id", "date", *_LABELS, *fields]).to_pylist()}
        self._said: dict[tuple[str, str], tuple[int, Value]] = {}
        self._spellings: dict[tuple[str, Value], str] = {}
        self._histories: dict[str, History] = {}
        self._rows: dict[str, list[_Rows]] = defaultdict(list)
        self._by_line: dict[str, list[tuple[int, str]]] = defaultdict(list)
        self._empty = 0
        header, titles = self._header(path, fields), list(map(plain_name, self._sheet.header))
        self._is_export = len({*_FACTS} & {*titles}) > 1
        self._orders = self._orders_shown(
            ["date" if title == "date" else name for title, name in zip(titles, header, strict=True)]
        )
        self._take_all(path, header)
        for episode_id, asked in self._rows.items():
            self._take_new_rows(episode_id, asked)
        if not any(each.values or each.fields or each.marks or each.spans for each in self.requests.values()):
            self.requests = {}  # a sheet that changes nothing leaves no receipts
        if self._empty:
            self.remarks.append(f"{counted(self._empty, 'empty cell')} left a label as it is. --unset takes one away.")
        self.remarks += [as_lines(_listed(title, lines)) for title, lines in self._by_line.items()]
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

    def _orders_shown(self, header: list[str]) -> dict[tuple[str, str], set[str]]:
        """For a column and a separator, whether the day or the month comes first, by the cells that prove it."""
        shown: dict[tuple[str, str], set[str]] = defaultdict(set)
        for _, cells in self._sheet.rows:
            row = {name.removeprefix(_FIELD): cell for name, cell in zip(header, cells, strict=False)}
            stored = self._stored.get(row.get("id", ""), {})
            for name, cell in row.items():
                match = _SHORT_DATE.match(cell)
                if match and stored.get(name) and (name == "date" or max(int(match[1]), int(match[3])) > 12):
                    fitting = {order for order in ORDERS if is_respelling(cell, stored[name], [order])}
                    shown[name, match[2]] |= fitting
        return dict(shown)

    def _fits(self, name: str, cell: str, value: Value | None) -> bool:
        separator = match[2] if (match := _SHORT_DATE.match(cell)) else ""
        orders = self._orders.get((name, separator)) or self._orders.get(("date", separator)) or ORDERS
        return value is not None and is_respelling(cell, value, orders)

    def _history(self, episode_id: str) -> History | None:
        if (
            self._store is not None
            and episode_id not in self._histories
            and (number := self._store.number_of(episode_id)) is not None
        ):
            self._histories[episode_id] = History(self._store.episode(number).record)
        return self._histories.get(episode_id)

    def _take_row(self, line: int, cells: dict[str, str]) -> None:
        given, exported = normal_name(cells.pop("id", "")), Exported(cells.pop(_AS_EXPORTED, ""))
        if (episode_id := given if given in self._stored else plain_text(given)) not in self._stored:
            advice = suggest(episode_id[:200], list(self._stored)[:2000], 1)
            raise UsageError(f"{episode_id!r:.200} is none of the chosen episodes. {advice}")
        request = self.requests.setdefault(episode_id, LabelRequest())
        before = dict(request.values), dict(request.fields), len(self._rows.get(episode_id, ()))
        for kind, rows, text in _rows_in(*(plain_text(cells.pop(name, "")) for name in _OF_ROWS)):
            self._rows[episode_id].append(_Rows(line, kind, rows, text, exported))
        for title, cell in cells.items():
            name = title.removeprefix(_FIELD)
            stored = self._stored[episode_id].get(name)
            if not cell or (cell.lower() in _UNKNOWN and name not in _LABELS and not self._fits(name, cell, stored)):
                self._empty += stored is not None and stored is not False
                continue
            value = self._take_cell(line, episode_id, name, cell, exported)
            first, earlier = self._said.setdefault((episode_id, name), (line, value))
            if earlier != value:
                raise UsageError(f"the {name} of {episode_id} is {value!r} here, and {earlier!r} in line {first}.")
        if before != (request.values, request.fields, len(self._rows.get(episode_id, ()))):
            self._require_same_recording(episode_id, exported)

    def _require_same_recording(self, episode_id: str, exported: Exported) -> None:
        store = self._store
        if store is None or exported.may_be_of(store[episode_id]):
            return
        rows = store.catalog.select(["id", "content_digest"]).to_pylist()
        now = next((row["id"] for row in rows if exported.has_content(row["content_digest"])), None)
        advice = f"That one is now {now}: put this id in the row." if now else "Export a new sheet."
        raise UsageError(f"{episode_id} is another recording than the one that this row was exported for. {advice}")

    def _take_cell(self, line: int, episode_id: str, name: str, cell: str, exported: Exported) -> Value:
        """Gives the value that it stands for."""
        request = self.requests[episode_id]
        stored: Value | None = self._stored[episode_id].get(name)
        # To type a text again without its no-break space is an edit.
        is_cleaned = isinstance(stored, str) and cell == plain_text(stored) != stored.strip()
        if stored is not None and self._fits(name, cell, stored) and not is_cleaned:
            if not _is_plainly(cell, stored):
                self._by_line[_RESPELT].append((line, f"{name} is {cell!r}, and stays {stored!r}"))
            if not exported.had(name, stored) and (exported.text or not self._is_export):
                request.receipts.add(exported.receipt(name, stored))
            return stored
        history = None if is_cleaned else self._history(episode_id)
        if history and (old := self._old_value(history, name, cell, exported, stored)) is not None:
            title = _OUTDATED if exported.had(name, old) else _OLD
            kept = "unset" if stored is None else repr(stored)
            self._by_line[title].append((line, f"{name} is {cell!r}, and stays {kept}"))
            return old
        value = self._value(name, cell, stored)
        if stored is not None and as_text(value) == as_text(stored):
            return value
        if exported.text and stored is not None and not exported.had(name, stored):
            if exported.had(name, value):  # from a store that this one is no copy of, or before an overwrite
                self._by_line[_OUTDATED].append((line, f"{name} is {cell!r}, and stays {stored!r}"))
                return value
            self.remarks.append(f"{episode_id}: conflict over {name}: {stored!r}, set since, gives way to {value!r}.")
        if history and not exported.text and name != "excluded" and value in history.values(name, undone_too=False):
            self._by_line[_BACK].append((line, f"{name} was {stored!r}, and is {value!r} again"))
        if _SHORT_DATE.match(cell) and re.match(r"\d{4}-\d\d-\d\d", str(stored)):
            self._by_line[_AS_TYPED].append((line, f"{name} was {stored!r}, and is now {value!r}"))
        (request.values if name in _LABELS else request.fields)[name] = value
        request.receipts.add(exported.receipt(name, value))
        return value

    def _old_value(
        self, history: History, name: str, cell: str, exported: Exported, stored: Value | None
    ) -> Value | None:
        """The earlier value that the cell has, unless a person has typed it since the store last changed it."""

        def fits(value: Value) -> bool:
            return self._fits(name, cell, value) or (isinstance(value, bool) and _truth(cell) is value)

        is_bare_export = self._is_export and not exported.text
        for value in filter(fits, history.values(name, undone_too=True)):
            may_be_untouched = is_bare_export and exported.receipt(name, value) not in history.undone_receipts
            if value != stored and (exported.had(name, value) or may_be_untouched):
                return value
        # Without a revision, an import by 1.1.0 may lie in between, and that left no receipt.
        may_be_old = not exported.has_revision and (
            self._sheet.saved_at < history.changed_at(name) or bool(exported.text and not exported.had(name, stored))
        )
        for value in filter(fits, history.values(name, undone_too=False)):
            if value != stored and (may_be_old or exported.receipt(name, value) in history.receipts):
                return value
        return None

    def _take_new_rows(self, episode_id: str, asked: list[_Rows]) -> None:
        """Marks and spans that were imported before are not made again."""
        request, history = self.requests[episode_id], self._history(episode_id)
        texts: list[tuple[_Rows, bool]] = []
        for each in asked:
            receipt = each.exported.receipt(f"{each.kind} {each.rows}", each.text)
            request.receipts.add(receipt)
            is_old, stands = self._fate(history, each, receipt) if history else (False, False)
            if is_old and not stands:
                what = f"the {each.kind} {each.rows} ({each.text}) was changed or taken away since"
                self._by_line[_OLD].append((each.line, what))
            elif each.kind == "span":
                texts.append((each, is_old))
            elif not is_old:
                request.marks.append((each.rows, each.text))
        # A row has the text of its last line, so one that still stands is given again behind a new one.
        first = next((number for number, (_, is_old) in enumerate(texts) if not is_old), len(texts))
        request.spans += [(each.rows, each.text) for each, _ in texts[first:]]

    def _fate(self, history: History, asked: _Rows, receipt: str) -> tuple[bool, bool]:
        """Whether it was imported before, and whether the store still has all of it."""
        assert self._store is not None
        record, labels = history.record, history.labels
        rows = asked.rows.rows(record, times_of(self._store.storage, record))
        now: list[Span] = [*labels.marks, *record.moved_marks] if asked.kind == "mark" else labels.spans
        stands = not len(spans.gaps(bounds([span for span in now if plain_text(span.reason) == asked.text]), *rows))
        # 1.1.0 left no receipt, but a file that was saved before the very same edit is where that came from.
        times = [] if asked.exported.has_revision else history.made_at(asked.kind, rows, asked.text)
        return receipt in history.receipts or any(self._sheet.saved_at < at for at in times), stands

    def _value(self, name: str, cell: str, stored: Value | None) -> Value:
        cell = plain_text(cell)
        if name in LABELLED:
            return cell
        if name == "excluded" or isinstance(stored, bool):
            if (truth := _truth(cell)) is not None:
                return truth
            if name == "excluded":
                raise UsageError(f"excluded must be true or false, not {cell!r:.60}.")
        if _FAILED_FORMULA.fullmatch(cell):
            raise UsageError(f"the {name} is {cell}, which is a formula's error.")
        checked_value(name, cell)
        is_percent = isinstance(stored, int | float) and cell.endswith("%")
        plain = plain_number(name, cell[:-1].rstrip() if is_percent else cell, self._sheet.separator)
        if isinstance(value := typed(plain), str):
            return cell
        if isinstance(value, float) and (other := self._spellings.setdefault((name, value), plain)) != plain:
            self.remarks.append(f"The {name} {plain} and {other} are stored as one number.")
            self._spellings[name, value] = plain
        return float(f"{value / 100:.15g}") if is_percent else value


def _truth(cell: str) -> bool | None:
    return cell.lower() in _YES if cell.lower() in _YES | _NO else truth_of(cell)


def _is_plainly(cell: str, stored: Value) -> bool:
    """So that no person can have meant another value by it."""
    if isinstance(stored, str):
        return plain_text(cell).split() == plain_text(stored).split()
    return isinstance(stored, bool) or typed(cell.replace(",", ".")) == stored


def _listed(title: str, lines: list[tuple[int, str]]) -> Iterator[str]:
    yield title.format(counted(len(lines), "untouched cell" if title == _OUTDATED else "cell"))
    yield from (f"  line {line}: {what:.300}" for line, what in lines[:_MOST_TOLD])
    if rest := list(dict.fromkeys(str(line) for line, _ in lines[_MOST_TOLD:])):
        yield f"  and in lines {', '.join(rest[:_MOST_NUMBERED])}" + (" and more" if rest[_MOST_NUMBERED:] else "")


def _rows_in(bad: str, reason: str, span: str, text: str, start: str, stop: str) -> Iterator[tuple[str, Range, str]]:
    rows = f"{start.removesuffix('.0')}:{stop.removesuffix('.0')}" if start or stop else ""
    if rows and not reason and not text:
        raise UsageError("start and stop need a text, for a span, or a reason, for bad rows.")
    for kind, name, own, word, said in (("mark", "bad", bad, "reason", reason), ("span", "span", span, "text", text)):
        if (own and not said) or (said and not own and not rows):
            raise UsageError(f"a {word} and its rows go together. Give them under {name}, or under start and stop.")
        if said:
            yield kind, parse_range(name, own or rows), said
