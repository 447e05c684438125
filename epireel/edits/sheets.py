"""Label sheets: writing a store's labels as CSV, and turning an edited sheet into requests.

A sheet has a row for each episode, or several where they name ranges of rows. It is checked whole before anything
changes. Only a cell that a person changed is an edit, so these cells change nothing, and are listed in a note:

- a value that the spreadsheet reformatted;
- an untouched value, where the store has changed since. The column `as_exported` has digests of the exported values.
  In an export without that column, any earlier value of the label counts as untouched;
- a value, mark or span that was imported before, and then changed in the store. The log has a receipt for each
  imported cell. After an undo it can be imported again;
- an earlier value, mark or span in a file that was saved before the store changed, if `as_exported` says no more.
"""

import os
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple, Self

from epireel.common.text import as_lines, counted, normal_name, plain_text
from epireel.converters.writing import edit_log
from epireel.converters.writing.content import Content
from epireel.converters.writing.edit_log import TEXT_LABELS
from epireel.edits.calls import MOST_LISTED
from epireel.edits.cells import DATE_ORDERS, csv_text, is_reformatted, plain_name, plain_number, read_sheet, truth_of
from epireel.edits.request import (
    LabelRequest,
    Range,
    checked_name,
    checked_value,
    parse_range,
    parse_value,
    receipts_in,
    times_of,
)
from epireel.readers.episode import Episode
from epireel.readers.store import Store
from epireel.schema import catalog, limits, spans
from epireel.schema.catalog import as_text
from epireel.schema.errors import StoreError, UsageError, suggest
from epireel.schema.migrations import edits as migrations
from epireel.schema.record import Edit, Record, Span, Value, bounds

_READ_ONLY = ("source", "date", "frames", "bad_frames")
_LABELS = (*TEXT_LABELS, "excluded")
_IDS = ("id", "episode", "episode_id")
_RANGE_COLUMNS = ("bad", "reason", "span", "text", "start", "stop")
_AS_EXPORTED = "as_exported"
_RESERVED = {*_IDS, *_LABELS, *_RANGE_COLUMNS, _AS_EXPORTED, "exclude"}
_FIELD = "field:"
_IGNORED = "#"
_YES = {"yes", "y", "1", "x", "ja", "oui"}
_NO = {"no", "n", "0", "nein", "non"}
_UNKNOWN = {"nan", "n/a", "#n/a"}
_FAILED_FORMULA = re.compile(r"#[A-Z/0]+[!?]")
_SHORT_DATE = re.compile(r"(\d\d?)([./-])(\d\d?)\2\d{2,4}\b")
_MOST_NUMBERED = 100
_REVISION, _CONTENT, _ORIGIN = ".r", ".m", ".o"

# The titles of notes, each above a list of lines.
_USE_A_FLAG = "To set such a value anyway, use a flag of `epireel label`"
_REFORMATTED = "Ignored {} that may be the stored value, reformatted by a spreadsheet. " + _USE_A_FLAG + ":"
_OUTDATED = "Ignored {} that nobody changed in the sheet, since the store has a newer edit:"
_MAYBE_OUTDATED = "Ignored {} that may be older than an edit in the store. " + _USE_A_FLAG + ", or a new sheet:"
_REVERTED = "{} restored an earlier value. If the sheet is an old one, undo this with `epireel label --undo`:"
_DATE_AS_TEXT = "{} replaced a date, and the new date is stored as the spreadsheet wrote it:"


def sheet_of(store: Store) -> str:
    """The store's labels and fields as CSV. A field whose name could be misread gets "field:" in front."""
    table, fields = store.catalog, catalog.field_names(store.catalog)
    alike = Counter([*_RESERVED, *catalog.SCHEMA.names, *map(plain_name, fields)])
    titles = [name if alike[plain_name(name)] == 1 else _FIELD + name for name in fields]
    lines: list[list[Any]] = [["id", *_READ_ONLY, *_LABELS, *titles, _AS_EXPORTED]]
    shown = ["id", *_READ_ONLY, *_LABELS, *fields]
    rows = table.select([*shown, "record", "arrays", "profile", "fingerprint", "content_digest"]).to_pylist()
    for number, row in enumerate(rows):
        origin, content = row["fingerprint"], row["content_digest"]
        if not content or row["profile"] != "exact":  # then only the lineage links a copy with its original
            with suppress(StoreError):
                origin = store.episode(number).record.lineage[-1]
        values = {name: row[name] for name in (*_LABELS, *fields)}
        exported = _AsExported.of(values, row["record"] + row["arrays"], origin, content)
        lines.append([*(row[name] for name in shown), exported.text])
    return csv_text(lines)


@dataclass(frozen=True)
class _AsExported:
    """A row's cell `as_exported`: digests of each value, of the record and of the recording. It may be empty."""

    text: str

    @classmethod
    def of(cls, values: dict[str, Value | None], revision: str, origin: str, content: str | None) -> Self:
        """`origin` is a fingerprint of the episode's lineage, and `content` its content digest."""
        digests = [_digest(name, value) for name, value in values.items() if value is not None]
        recording = _ORIGIN + _crc(origin) + (_CONTENT + _crc(content) if content else "")
        return cls("x" + ".".join(digests) + _REVISION + _crc(revision) + recording)

    def has_content(self, content: str | None) -> bool:
        return content is not None and _CONTENT + _crc(content) in self.text

    def may_be_of(self, episode: Episode) -> bool:
        """Whether the row may be for this recording. Its lineage stays through a new profile, a repair and a copy."""
        if not migrations.names_its_recording(self.text):
            return True
        record = episode.record
        if any(_ORIGIN + _crc(fingerprint) in self.text for fingerprint in record.lineage):
            return True
        content = record.content_digest or Content(episode.storage, record).digests()["content_digest"]
        return self.has_content(content)

    def had(self, name: str, value: Value | None) -> bool:
        return value is not None and _digest(name, value) in self.text

    def receipt(self, name: str, value: Value) -> str:
        """What the log notes of a cell of this row that was imported."""
        return _crc(f"{self.text} {name}={as_text(value)}")


def _digest(name: str, value: Value) -> str:
    """Users' sheets hold these, so it must not change."""
    value = parse_value(value) if isinstance(value, str) else value
    text = " ".join(as_text(value).split()) if isinstance(value, str | bool) else f"{value:.15g}"
    return _crc(f"{name}={text}")


def _crc(text: str) -> str:
    return f"{zlib.crc32(text.encode()):08x}"


class _History:
    """What an episode's log says about earlier values. An undone import does not count, so that it can be repeated."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self.labels = edit_log.labels_of(record)
        self.edits = edit_log.active_edits(self.labels)

    @cached_property
    def receipts(self) -> set[str]:
        return receipts_in(self.edits)

    @cached_property
    def undone_receipts(self) -> set[str]:
        return receipts_in(self.labels.edits) - self.receipts

    def values(self, name: str, undone_too: bool) -> Iterator[Value]:
        """All values that a label or a field has had."""
        if name == "excluded":
            yield False
        elif name in TEXT_LABELS and (own := getattr(self.record, name)) is not None:
            yield own
        log = self.labels.edits if undone_too else self.edits
        yield from (edit.value for edit in log if _sets(edit, name) and edit.value is not None)

    def changed_at(self, name: str) -> int:
        return max((edit.at for edit in self.edits if _sets(edit, name)), default=0)

    def made_at(self, kind: str, rows: tuple[int, int], text: str) -> Iterator[int]:
        """The times at which exactly this mark or span was made."""
        same = (edit for edit in self.edits if (edit.kind, edit.rows) == (kind, rows))
        return (edit.at for edit in same if plain_text(str(edit.name or edit.value)) == text)


def _sets(edit: Edit, name: str) -> bool:
    return edit.name == name if edit.kind == "field" else edit.kind == name and name in _LABELS


class _AskedRows(NamedTuple):
    """A mark or a span that a line asks for."""

    line: int
    kind: str
    rows: Range
    text: str
    exported: _AsExported


class _Import(Enum):
    """Whether a mark or a span of the sheet was imported before."""

    NEW = auto()
    STILL_THERE = auto()
    CHANGED_SINCE = auto()


class SheetImport:
    """The `requests` that a sheet makes of the store's episodes, and `notes` for the user."""

    def __init__(self, path: str | os.PathLike[str], store: Store) -> None:
        self.requests: dict[str, LabelRequest] = {}
        self.notes: list[str] = []
        self._sheet, self._store, fields = read_sheet(path, _IDS), store, catalog.field_names(store.catalog)
        self._stored = {row["id"]: row for row in store.catalog.select(["id", "date", *_LABELS, *fields]).to_pylist()}
        self._first_values: dict[tuple[str, str], tuple[int, Value]] = {}
        self._spellings: dict[tuple[str, Value], str] = {}
        self._histories: dict[str, _History] = {}
        self._rows: dict[str, list[_AskedRows]] = defaultdict(list)
        self._lines_by_note: dict[str, list[tuple[int, str]]] = defaultdict(list)
        self._empty_cells = 0
        header, titles = self._header(path, fields), list(map(plain_name, self._sheet.header))
        self._is_export = len({*_READ_ONLY} & {*titles}) > 1
        self._orders = self._date_orders(
            ["date" if title == "date" else name for title, name in zip(titles, header, strict=True)]
        )
        self._read_rows(path, header)
        for episode_id, asked in self._rows.items():
            self._add_new_ranges(episode_id, asked)
        if not any(each.values or each.fields or each.marks or each.spans for each in self.requests.values()):
            self.requests = {}  # a sheet that changes nothing leaves no receipts
        if self._empty_cells:
            self.notes.append(f"Ignored {counted(self._empty_cells, 'empty cell')}. To remove a field, use --unset.")
        self.notes += [as_lines(_listed(title, lines)) for title, lines in self._lines_by_note.items()]
        if self._sheet.encoding == "cp1252":
            self.notes.append(f"{path} is not UTF-8, and was read as Windows-1252.")

    def _header(self, path: object, fields: list[str]) -> list[str]:
        """What each column means: one of our names, a field with _FIELD in front, or _IGNORED for one to ignore."""
        plain = [plain_name(title) for title in self._sheet.header]
        known = {plain_name(name): _FIELD + name for name in fields} | {name: name for name in _RESERVED - {*_IDS}}
        known |= {name: _IGNORED for name in (*catalog.SCHEMA.names, catalog.STORE, *_IDS) if name not in known}
        known |= {next(name for name in _IDS if name in plain): "id", "exclude": "excluded", "": ""}
        header = [
            title if title.startswith(_FIELD) else known.get(name, _FIELD + name)
            for title, name in zip(self._sheet.header, plain, strict=True)
        ]
        if fixed := [name for name, ours in zip(plain, header, strict=True) if ours == _IGNORED]:
            self.notes.append(f"These columns cannot be edited, and were ignored: {', '.join(fixed)}.")
        header[0] = header[0] or _IGNORED  # pandas saves its index in a first column with no name
        named = Counter(name for name in header if name not in ("", _IGNORED))
        if twice := [name for name, count in named.items() if count > 1]:
            raise UsageError(f"{path} has the column {twice[0].removeprefix(_FIELD)} twice.")
        if sum(name.startswith(_FIELD) for name in named) > limits.FIELDS:
            raise UsageError(f"{path} is over the limit of {limits.FIELDS} fields.")
        try:
            return [_FIELD + checked_name(name[len(_FIELD) :]) if name.startswith(_FIELD) else name for name in header]
        except UsageError as error:
            raise UsageError(f"The header of {path}: {error}") from None

    def _read_rows(self, path: object, header: list[str]) -> None:
        problems = [] if self._sheet.rows else ["  it has no rows below its header."]
        for line, cells in self._sheet.rows:
            try:
                if any(cell and (number >= len(header) or not header[number]) for number, cell in enumerate(cells)):
                    raise UsageError(
                        "it has a cell in a column with no name. "
                        "If a text contains the separator, put the text in quotes."
                    )
                if cells != self._sheet.header:
                    pairs = zip(header, cells, strict=False)
                    self._read_row(line, {name: cell for name, cell in pairs if name not in ("", _IGNORED)})
            except UsageError as error:
                problems.append(f"  line {line}: {error}")
            if len(problems) > MOST_LISTED:
                problems[-1] = "  and more"
                break
        if problems:
            raise UsageError(as_lines([f"Nothing was changed, since {path} has errors:", *problems]))

    def _date_orders(self, header: list[str]) -> dict[tuple[str, str], set[str]]:
        """For each column and separator, the order of day, month and year, as far as its unchanged dates show it."""
        shown: dict[tuple[str, str], set[str]] = defaultdict(set)
        for _, cells in self._sheet.rows:
            row = {name.removeprefix(_FIELD): cell for name, cell in zip(header, cells, strict=False)}
            stored = self._stored.get(row.get("id", ""), {})
            for name, cell in row.items():
                match = _SHORT_DATE.match(cell)
                if match and stored.get(name) and (name == "date" or max(int(match[1]), int(match[3])) > 12):
                    fitting = {order for order in DATE_ORDERS if is_reformatted(cell, stored[name], [order])}
                    shown[name, match[2]] |= fitting
        return dict(shown)

    def _matches(self, name: str, cell: str, value: Value | None) -> bool:
        separator = match[2] if (match := _SHORT_DATE.match(cell)) else ""
        orders = self._orders.get((name, separator)) or self._orders.get(("date", separator)) or DATE_ORDERS
        return value is not None and is_reformatted(cell, value, orders)

    def _history(self, episode_id: str) -> _History:
        if episode_id not in self._histories:
            self._histories[episode_id] = _History(self._store[episode_id].record)
        return self._histories[episode_id]

    def _read_row(self, line: int, cells: dict[str, str]) -> None:
        given, exported = normal_name(cells.pop("id", "")), _AsExported(cells.pop(_AS_EXPORTED, ""))
        if not given:
            raise UsageError("it has no id.")
        if (episode_id := given if given in self._stored else plain_text(given)) not in self._stored:
            advice = suggest(episode_id[:200], list(self._stored)[:2000], 1)
            raise UsageError(f"{episode_id!r:.200} is not one of the chosen episodes. {advice}")
        request = self.requests.setdefault(episode_id, LabelRequest())
        before = dict(request.values), dict(request.fields), len(self._rows.get(episode_id, ()))
        for kind, rows, text in _ranges_in(*(plain_text(cells.pop(name, "")) for name in _RANGE_COLUMNS)):
            self._rows[episode_id].append(_AskedRows(line, kind, rows, text, exported))
        for title, cell in cells.items():
            name = title.removeprefix(_FIELD)
            stored = self._stored[episode_id].get(name)
            if not cell or (cell.lower() in _UNKNOWN and name not in _LABELS and not self._matches(name, cell, stored)):
                self._empty_cells += stored is not None and stored is not False
                continue
            value = self._read_cell(line, episode_id, name, cell, exported)
            first, earlier = self._first_values.setdefault((episode_id, name), (line, value))
            if earlier != value:
                raise UsageError(f"the {name} of {episode_id} is {value!r} here, but {earlier!r} in line {first}.")
        if before != (request.values, request.fields, len(self._rows.get(episode_id, ()))):
            self._require_same_recording(episode_id, exported)

    def _require_same_recording(self, episode_id: str, exported: _AsExported) -> None:
        if exported.may_be_of(self._store[episode_id]):
            return
        rows = self._store.catalog.select(["id", "content_digest"]).to_pylist()
        now = next((row["id"] for row in rows if exported.has_content(row["content_digest"])), None)
        advice = f"That recording is now {now}: put this id in the row." if now else "Export a new sheet."
        raise UsageError(f"{episode_id} is another recording than the one that this row was exported for. {advice}")

    def _read_cell(self, line: int, episode_id: str, name: str, cell: str, exported: _AsExported) -> Value:
        """Add the cell to the episode's request if it is an edit. Gives the value that the cell means."""
        request = self.requests[episode_id]
        stored: Value | None = self._stored[episode_id].get(name)
        # Typing a text again without its no-break space is an edit.
        is_cleaned = isinstance(stored, str) and cell == plain_text(stored) != stored.strip()
        if stored is not None and self._matches(name, cell, stored) and not is_cleaned:
            if not _is_obviously(cell, stored):
                self._lines_by_note[_REFORMATTED].append((line, f"{name} is {cell!r}, and stays {stored!r}"))
            if not exported.had(name, stored) and (exported.text or not self._is_export):
                request.receipts.add(exported.receipt(name, stored))
            return stored
        history = self._history(episode_id)
        if not is_cleaned and (old := self._old_value(history, name, cell, exported, stored)) is not None:
            title = _OUTDATED if exported.had(name, old) else _MAYBE_OUTDATED
            kept = "unset" if stored is None else repr(stored)
            self._lines_by_note[title].append((line, f"{name} is {cell!r}, and stays {kept}"))
            return old
        value = self._value(name, cell, stored)
        if stored is not None and as_text(value) == as_text(stored):
            return value
        if exported.text and stored is not None and not exported.had(name, stored):
            if exported.had(name, value):  # from a store that this one is no copy of, or before an overwrite
                self._lines_by_note[_OUTDATED].append((line, f"{name} is {cell!r}, and stays {stored!r}"))
                return value
            self.notes.append(
                f"{episode_id}: conflict over {name}: {stored!r} was set after the export. "
                f"Replaced it with {value!r} from the sheet."
            )
        is_earlier = not is_cleaned and name != "excluded" and value in history.values(name, undone_too=False)
        if is_earlier and not exported.text:
            self._lines_by_note[_REVERTED].append((line, f"{name} was {stored!r}, and is {value!r} again"))
        if _SHORT_DATE.match(cell) and re.match(r"\d{4}-\d\d-\d\d", str(stored)):
            self._lines_by_note[_DATE_AS_TEXT].append((line, f"{name} was {stored!r}, and is now {value!r}"))
        (request.values if name in _LABELS else request.fields)[name] = value
        request.receipts.add(exported.receipt(name, value))
        return value

    def _old_value(
        self, history: _History, name: str, cell: str, exported: _AsExported, stored: Value | None
    ) -> Value | None:
        """The label's earlier value that the cell shows, unless a person has typed it since the label last changed."""

        def matches(value: Value) -> bool:
            return self._matches(name, cell, value) or (isinstance(value, bool) and _truth(cell) is value)

        is_bare_export = self._is_export and not exported.text
        for value in filter(matches, history.values(name, undone_too=True)):
            may_be_untouched = is_bare_export and exported.receipt(name, value) not in history.undone_receipts
            if value != stored and (exported.had(name, value) or may_be_untouched):
                return value
        has_changed_since = self._sheet.saved_at < history.changed_at(name) or (
            exported.text and not exported.had(name, stored)
        )
        may_be_old = has_changed_since and migrations.may_lack_receipts(exported.text)
        for value in filter(matches, history.values(name, undone_too=False)):
            if value != stored and (may_be_old or exported.receipt(name, value) in history.receipts):
                return value
        return None

    def _add_new_ranges(self, episode_id: str, asked: list[_AskedRows]) -> None:
        """Marks and spans that were imported before are not made again."""
        request, history = self.requests[episode_id], self._history(episode_id)
        for each in asked:
            receipt = each.exported.receipt(f"{each.kind} {each.rows}", each.text)
            request.receipts.add(receipt)
            state = self._earlier_import(history, each, receipt)
            if state is _Import.CHANGED_SINCE:
                what = f"the {each.kind} {each.rows} ({each.text}) was changed or removed since"
                self._lines_by_note[_MAYBE_OUTDATED].append((each.line, what))
            elif each.kind == "mark" and state is _Import.NEW:
                request.marks.append((each.rows, each.text))
            # A row gets the text of its last line, so after a new span the old ones that follow it are set again.
            elif each.kind == "span" and (state is _Import.NEW or request.spans):
                request.spans.append((each.rows, each.text))

    def _earlier_import(self, history: _History, asked: _AskedRows, receipt: str) -> _Import:
        record, labels = history.record, history.labels
        rows = asked.rows.rows(record, times_of(self._store.storage, record))
        times = history.made_at(asked.kind, rows, asked.text)
        if receipt not in history.receipts and not migrations.may_be_source_of(
            asked.exported.text, self._sheet.saved_at, times
        ):
            return _Import.NEW
        now: list[Span] = [*labels.marks, *record.moved_marks] if asked.kind == "mark" else labels.spans
        missing = spans.gaps(bounds([span for span in now if plain_text(span.reason) == asked.text]), *rows)
        return _Import.CHANGED_SINCE if len(missing) else _Import.STILL_THERE

    def _value(self, name: str, cell: str, stored: Value | None) -> Value:
        cell = plain_text(cell)
        if name in TEXT_LABELS:
            return cell
        if name == "excluded" or isinstance(stored, bool):
            if (truth := _truth(cell)) is not None:
                return truth
            if name == "excluded":
                raise UsageError(f"excluded must be true or false, not {cell!r:.60}.")
        if _FAILED_FORMULA.fullmatch(cell):
            raise UsageError(f"the {name} is {cell}, which is the error of a formula.")
        checked_value(name, cell)
        is_percent = isinstance(stored, int | float) and cell.endswith("%")
        plain = plain_number(name, cell[:-1].rstrip() if is_percent else cell, self._sheet.separator)
        if isinstance(value := parse_value(plain), str):
            return cell
        if isinstance(value, float) and (other := self._spellings.setdefault((name, value), plain)) != plain:
            self.notes.append(f"The {name} {plain} and {other} are stored as the same number.")
            self._spellings[name, value] = plain
        return float(f"{value / 100:.15g}") if is_percent else value


def _truth(cell: str) -> bool | None:
    return cell.lower() in _YES if cell.lower() in _YES | _NO else truth_of(cell)


def _is_obviously(cell: str, stored: Value) -> bool:
    """Whether the cell is so close to the value that nobody can have meant another one. It then needs no note."""
    if isinstance(stored, str):
        return plain_text(cell).split() == plain_text(stored).split()
    return isinstance(stored, bool) or parse_value(cell.replace(",", ".")) == stored


def _listed(title: str, lines: list[tuple[int, str]]) -> Iterator[str]:
    yield title.format(counted(len(lines), "cell"))
    yield from (f"  line {line}: {what:.300}" for line, what in lines[:MOST_LISTED])
    if rest := list(dict.fromkeys(str(line) for line, _ in lines[MOST_LISTED:])):
        yield f"  and in lines {', '.join(rest[:_MOST_NUMBERED])}" + (" and more" if rest[_MOST_NUMBERED:] else "")


def _ranges_in(bad: str, reason: str, span: str, text: str, start: str, stop: str) -> Iterator[tuple[str, Range, str]]:
    rows = f"{start.removesuffix('.0')}:{stop.removesuffix('.0')}" if start or stop else ""
    if rows and not reason and not text:
        raise UsageError("start and stop need a text, for a span, or a reason, for bad rows.")
    for kind, name, own, word, label in (("mark", "bad", bad, "reason", reason), ("span", "span", span, "text", text)):
        if (own and not label) or (label and not own and not rows):
            raise UsageError(f"a {word} and its rows go together. Put the rows in {name}, or in start and stop.")
        if label:
            yield kind, parse_range(name, own or rows), label
