"""What a call of `label`, or the rows of a sheet, ask to change in one episode: parsing it, and making its edits."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np
from msgspec.structs import replace

from epireel.checks.kinds import CHECKS, Reason
from epireel.common.text import plain_text
from epireel.converters.writing import edit_log
from epireel.converters.writing.labels import label_flags, label_text
from epireel.schema import catalog, columns, limits
from epireel.schema.errors import UsageError, suggest, whole_number
from epireel.schema.files import read_table
from epireel.schema.record import DOUBTFUL_PAIRING, CheckedRows, Edit, Labels, Record, Value
from epireel.schema.spans import Array
from epireel.schema.storage import Storage
from epireel.schema.times import without_strays

Rows = str | Sequence[int | None]
Ranges = Rows | Sequence[Rows] | None

_END = r"\s*(?:(\d{1,18})|(\d{1,9}(?:\.\d*)?|\.\d+)\s*s)?\s*"
_RANGE = re.compile(f"{_END}:{_END}", re.ASCII | re.IGNORECASE)
_ROUNDING_NS = 1000

_NAME = re.compile(r"[^\W\d]([\w. -]{0,62}\w)?")
_RESERVED = {
    *catalog.SCHEMA.names,
    catalog.STORE,
    *columns.COMMON.names,
    columns.SPAN,
    "frame_start",
    "episodes",
    "has",
}
_FLAGS = {"task": "--set-task", "outcome": "--set-outcome", "excluded": "--exclude"}
# Only numbers as a program prints them: 007 and 1e5 are more often names than numbers.
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,18})(\.\d+)?|-?\d(\.\d+)?[eE][+-][0-2]?\d\d", re.ASCII)


@dataclass(frozen=True)
class Range:
    """Half-open. In seconds, it has the rows from the first at or after `start`, up to the first at or after `stop`."""

    start: float
    stop: float | None
    in_seconds: bool = False

    def __str__(self) -> str:
        unit = "s" if self.in_seconds else ""  # a sheet's receipts are digests of this text, so it must not change
        return ":".join("" if end is None else f"{end:.10g}{unit}" for end in (self.start, self.stop))

    def rows(self, record: Record, times_ns: Callable[[], Array], may_pass_the_end: bool = False) -> tuple[int, int]:
        if self.in_seconds:
            elapsed = np.maximum.accumulate(times_ns() - times_ns()[0])
            # The last row lasts for a period too, and people type a rounded length.
            end = elapsed[-1] / 1e9 + 1 / record.fps
            has, is_inside = f"lasts {end:.2f} s", self.stop is None or self.stop <= end + 0.05
            ends = [self.start, end if self.stop is None else min(self.stop, end)]
            start, stop = elapsed.searchsorted([round(each * 1e9) - _ROUNDING_NS for each in ends]).tolist()
        else:
            start, stop = int(self.start), int(record.frames if self.stop is None else self.stop)
            has, is_inside = f"has {record.frames} rows", stop <= record.frames
        if not may_pass_the_end and (not is_inside or start >= record.frames):
            raise UsageError(f"{record.id} {has}, so {self} is not in it.")
        if not may_pass_the_end and start >= stop:
            raise UsageError(f"No row of {record.id} is in {self}.")
        return min(start, record.frames), min(stop, record.frames)


RowsWithText = list[tuple[Range, str | None]]


@dataclass
class LabelRequest:
    values: dict[str, Value] = field(default_factory=dict)
    """The task, the outcome, and whether the episode is excluded."""
    fields: dict[str, Value | None] = field(default_factory=dict)
    marks: RowsWithText = field(default_factory=list)
    unmarks: RowsWithText = field(default_factory=list)
    """A reason of None means any reason."""
    spans: RowsWithText = field(default_factory=list)
    """In order. None removes the text."""
    dismissals: list[tuple[Reason, Range | None]] = field(default_factory=list)
    receipts: set[str] = field(default_factory=set)
    """Digests of a sheet's cells. The log keeps them, so that the same cells are not imported twice."""

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def topics(self) -> list[str]:
        """What it changes, without any of its texts."""
        others = {"fields": self.fields, "bad rows": self.marks or self.unmarks, "spans": self.spans}
        return [*self.values, *(name for name, asked in (others | {"dismissals": self.dismissals}).items() if asked)]

    def apply(self, storage: Storage, record: Record, at: int) -> Labels:
        labels = edit_log.with_edits(record.labels, self._edits(record, at, times_of(storage, record)))
        if len(labels.fields) > limits.FIELDS:
            raise UsageError(f"{record.id} would be over the limit of {limits.FIELDS} fields.")
        return labels

    def _edits(self, record: Record, at: int, times_ns: Callable[[], Array]) -> Iterator[Edit]:
        labels, edit = record.labels, partial(Edit, at)
        # A value is logged even if the episode has it already: it then wins over an earlier edit in a copy.
        yield from (edit(name, value=value) for name, value in self.values.items())
        derived = edit_log.columns_of(labels)
        for name, value in self.fields.items():
            if value is not None and (name in record.keys or name in derived):
                raise UsageError(f"{record.id} has a key {name}, so a field cannot have that name.")
            if value is not None or name in labels.fields or name in derived:
                yield edit("column" if name in derived else "field", name, value)
        dismissed: list[CheckedRows] = []
        for asked, reason in self.unmarks:
            start, stop = asked.rows(record, times_ns, may_pass_the_end=True)
            yield from _unmark_edits(record, at, start, stop, reason) if start < stop else ()
            found = [*record.doubts, *(labels.checked.marks if labels.checked else [])]
            found = [each for each in found if reason in (None, each.reason, each.check)]
            dismissed += _undismissed_in(record, found, (start, stop))
        yield from (edit("mark", reason, rows=asked.rows(record, times_ns)) for asked, reason in self.marks)
        for asked, text in self.spans:
            start, stop = asked.rows(record, times_ns, may_pass_the_end=text is None)
            if text is not None or any(max(each.start, start) < min(each.stop, stop) for each in labels.spans):
                yield edit("span", value=text, rows=(start, stop))
        for (check, key), rows in self.dismissals:
            pair = rows.rows(record, times_ns) if rows else None
            if check == DOUBTFUL_PAIRING:  # only those that exist now, since the user has not seen any later one
                dismissed += _undismissed_in(record, [each for each in record.doubts if key in (None, each.key)], pair)
            elif pair:
                dismissed += record.rows_as_converted(check, key, *pair)
            else:
                dismissed.append(CheckedRows(check, key, 0, record.frames))
        yield from (edit("dismiss", each.check, each.key, (each.start, each.stop)) for each in dismissed)
        if self.receipts and (receipts := self.receipts - receipts_in(edit_log.active_edits(labels))):
            yield edit("imported", value=" ".join(sorted(receipts)))


def times_of(storage: Storage, record: Record) -> Callable[[], Array]:
    """The rows' times, read on first use. Only a range in seconds needs them."""
    return cache(lambda: without_strays(read_table(storage, record, record.table)["timestamp_ns"].to_numpy()))


def receipts_in(edits: Iterable[Edit]) -> set[str]:
    return {receipt for edit in edits if edit.kind == "imported" for receipt in str(edit.value).split()}


def _unmark_edits(record: Record, at: int, start: int, stop: int, reason: str | None) -> list[Edit]:
    """Unmark what these rows show now. A mark that is left on no row is removed entirely, even from hidden frames."""
    labels = record.labels
    shown, seen = list(labels.shown_marks(record.frames)), labels.totals_seen()
    partly_left = {edit for edit, mark in shown if mark.start < start or stop < mark.stop}
    cancelled = defaultdict(set)
    for edit, mark in shown:
        if reason in (None, plain_text(mark.reason)) and mark.start < stop and start < mark.stop:
            cut = Edit(at, "unmark", mark.reason, rows=(start, stop))
            if seen[edit.at] != labels.totals:
                cut = replace(cut, value="shown") if edit in partly_left else replace(cut, rows=edit.rows)
            cancelled[cut].add(edit.at)
    return [replace(cut, cancels=tuple(sorted(times))) for cut, times in cancelled.items()]


def _undismissed_in(record: Record, found: list[CheckedRows], rows: tuple[int, int] | None) -> Iterator[CheckedRows]:
    """The parts of the findings in these rows that are not dismissed yet. Rows count as shown now, and None is all."""
    for each in found:
        for asked in record.rows_as_converted(each.check, each.key, *rows) if rows else [each]:
            both = replace(each, start=max(each.start, asked.start), stop=min(each.stop, asked.stop))
            yield from record.labels.undismissed(both) if both.start < both.stop else []


def parse_values(task: str | None, outcome: str | None, exclude: bool | None) -> dict[str, Value]:
    if exclude not in (None, True, False):
        raise UsageError(f"exclude must be True or False, not {exclude!r}.")
    values: dict[str, Value] = {**label_flags(task, outcome)}
    return values if exclude is None else values | {"excluded": bool(exclude)}


def parse_fields(fields: Mapping[str, Any] | None) -> dict[str, Value | None]:
    if fields and not isinstance(fields, Mapping):
        raise UsageError('fields must be a mapping, such as {"operator": "A"}.')
    return {checked_name(name): checked_value(name, value) for name, value in (fields or {}).items()}


def parse_marks(bad: Ranges, unmark: Ranges, reason: str | Sequence[str] | None) -> tuple[RowsWithText, RowsWithText]:
    """The rows to mark, and the rows to unmark."""
    to_mark, to_unmark, reasons = _ranges("bad", bad), _ranges("unmark", unmark), _texts("reason", reason)
    if (to_mark and not reasons) or (reasons and not to_mark and not to_unmark):
        raise UsageError("Rows to mark bad and their reason go together: --bad START:STOP --reason TEXT.")
    return _paired(to_mark, "reason", reasons), _paired(to_unmark, "reason", reasons or [None])


def parse_spans(span: Ranges, unspan: Ranges, text: str | Sequence[str] | None) -> RowsWithText:
    to_name, to_clear, texts = _ranges("span", span), _ranges("unspan", unspan), _texts("text", text)
    if bool(to_name) != bool(texts):
        raise UsageError("A span and its text go together: --span START:STOP --text TEXT.")
    return _paired(to_clear, "text", [None]) + _paired(to_name, "text", texts)


def _texts(name: str, given: Any) -> list[str | None]:
    several = given if isinstance(given, tuple | list) else [] if given is None else [given]
    return [label_text(name, "" if text is None else text) for text in several]


def _paired(ranges: list[Range], name: str, texts: Sequence[str | None]) -> RowsWithText:
    if ranges and len(texts) not in (1, len(ranges)):
        raise UsageError(
            f"--{name} is given {len(texts)} times for {len(ranges)} ranges. Give one for all, or one each."
        )
    return [(rows, texts[number % len(texts)]) for number, rows in enumerate(ranges)]


def parse_dismissal(text: object) -> tuple[Reason, Range | None]:
    """CHECK[:KEY][@ROWS]"""
    reason, sign, rows = str(text).rpartition("@")
    if not sign or ":" not in rows:
        reason, rows = str(text), ""
    check, _, key = reason.partition(":")
    if check != DOUBTFUL_PAIRING and check not in CHECKS:
        raise UsageError(
            f"There is no check {check!r}. Of the converter's findings, only {DOUBTFUL_PAIRING} can be dismissed. "
            + suggest(check, [*CHECKS, DOUBTFUL_PAIRING])
        )
    return Reason(check, key or None), parse_range("dismiss", rows) if rows else None


def _ranges(name: str, given: Any) -> list[Range]:
    if given is None:
        return []
    is_several = isinstance(given, tuple | list) and all(isinstance(each, str | tuple | list) for each in given)
    return [parse_range(name, each) for each in (given if is_several else [given])]


def parse_range(name: str, given: Any) -> Range:
    if isinstance(given, str):
        return _range_from_text(name, given)
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise UsageError(f'{name} must be (start, stop), or a text such as "120:" or "4.5s:6s", not {given!r}.')
    start = 0 if given[0] is None else whole_number(f"The start of {name}", given[0], 0)
    return Range(start, None if given[1] is None else whole_number(f"The stop of {name}", given[1], start + 1))


def _range_from_text(name: str, text: str) -> Range:
    if not (match := _RANGE.fullmatch(text)):
        raise UsageError(
            f"{text[:60]!r} is not START:STOP. {name} takes rows, as 120:150 or 120:, or seconds, as 4.5s:6s."
        )
    first_row, first_s, last_row, last_s = match.groups()
    if first_s is None and last_s is None:
        return parse_range(name, [None if end is None else int(end) for end in (first_row, last_row)])
    if int(first_row or 0) or last_row:
        raise UsageError(f"{text!r} mixes rows and seconds. Put an s after both ends, or after neither.")
    start, stop = float(first_s or 0), None if last_s is None else float(last_s)
    if stop is not None and stop <= start:
        raise UsageError(f"The stop of {name} must be after its start: {text!r}.")
    return Range(start, stop, in_seconds=True)


def checked_name(name: object) -> str:
    """The name of a field or of a derived column."""
    if not isinstance(name, str) or not _NAME.fullmatch(name := plain_text(name)):
        raise UsageError(
            f"{name!r:.80} cannot be a name. Begin with a letter, and use up to 64 letters, digits, spaces, _, . and -."
        )
    if (lower := name.lower()) in _RESERVED:
        advice = f"Use {_FLAGS[lower]}." if lower in _FLAGS else "Choose another name."
        raise UsageError(f"{name} is one of epireel's own names. {advice}")
    return name


def checked_value(name: str, value: object) -> Value | None:
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, str) and plain_text(value).strip():
        if len(value) > limits.FIELD_TEXT:
            raise UsageError(f"The value of {name} is over the limit of {limits.FIELD_TEXT:,} characters.")
        return plain_text(value)
    if value is None or (isinstance(value, int) and abs(value) < 1 << 63):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return value
    raise UsageError(
        f"{name} must be some text, a finite number, or a boolean, not {value!r:.60}. To remove it, use --unset."
    )


def parse_value(text: str) -> Value:
    """A field's value, as typed into a terminal or a cell. It is a number or a boolean if it looks like one."""
    word = text.strip()
    if word.lower() in ("true", "false"):
        return word.lower() == "true"
    if _NUMBER.fullmatch(word):
        number = int(word) if word.lstrip("-").isdigit() else float(word)
        return text if isinstance(number, int) and abs(number) >= 1 << 63 else number
    return text
