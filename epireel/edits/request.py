"""What one call asks to have changed in an episode, and the edits that it comes to."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, Self

import numpy as np
from msgspec.structs import replace

from epireel.checks.kinds import MEANINGS, Reason
from epireel.common.text import as_list
from epireel.converters.writing import edit_log
from epireel.converters.writing.labels import label_flags, label_text
from epireel.edits.columns import checked_name, checked_value
from epireel.edits.old_sheets import receipts_in
from epireel.schema import limits
from epireel.schema.errors import UsageError, suggest, whole_number
from epireel.schema.files import read_table
from epireel.schema.record import DOUBTFUL_PAIRING, CheckedRows, Edit, Labels, Record, Value
from epireel.schema.spans import Array
from epireel.schema.storage import Storage
from epireel.schema.times import without_strays

# MERGED from ranges.py: Ranges of rows as people give them: (10, 50), "10:50", "120:" or "4.5s:6s".


Rows = str | Sequence[int | None]
Ranges = Rows | Sequence[Rows] | None

_END = r"\s*(?:(\d{1,18})|(\d{1,9}(?:\.\d*)?|\.\d+)\s*s)?\s*"
_FORM = re.compile(f"{_END}:{_END}", re.ASCII | re.IGNORECASE)
_ROUNDING_NS = 1000


@dataclass(frozen=True)
class Range:
    """Half-open. In seconds, it has the rows from the first at or after `start`, up to the first at or after `stop`."""

    start: float
    stop: float | None
    in_seconds: bool = False

    def __str__(self) -> str:
        return ":".join("" if end is None else f"{end:.10g}" + "s" * self.in_seconds for end in (self.start, self.stop))

    def rows(self, record: Record, times_ns: Callable[[], Array], may_pass_the_end: bool = False) -> tuple[int, int]:
        if self.in_seconds:
            elapsed = np.maximum.accumulate(times_ns() - times_ns()[0])
            # The last row lasts for a period too, and a length is typed rounded.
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
            raise UsageError(f"No row of {record.id} lies in {self}.")
        return min(start, record.frames), min(stop, record.frames)


def parse_ranges(name: str, given: Any) -> list[Range]:
    if given is None:
        return []
    is_several = isinstance(given, tuple | list) and all(isinstance(each, str | tuple | list) for each in given)
    return [parse_range(name, each) for each in (given if is_several else [given])]


def parse_range(name: str, given: Any) -> Range:
    if isinstance(given, str):
        return _from_text(name, given)
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise UsageError(f'{name} must be (start, stop), or a text such as "120:" or "4.5s:6s", not {given!r}.')
    start = 0 if given[0] is None else whole_number(f"The start of {name}", given[0], 0)
    return Range(start, None if given[1] is None else whole_number(f"The stop of {name}", given[1], start + 1))


def _from_text(name: str, text: str) -> Range:
    if not (match := _FORM.fullmatch(text)):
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
        raise UsageError(f"The stop of {name} must come after its start, unlike in {text!r}.")
    return Range(start, stop, in_seconds=True)


# MERGED from request.py: What one call asks to have changed in an episode, and the edits that it comes to.


@dataclass
class LabelRequest:
    values: dict[str, Value] = field(default_factory=dict)
    """The task, the outcome, and whether it is excluded."""
    fields: dict[str, Value | None] = field(default_factory=dict)
    marks: list[tuple[Range, str | None]] = field(default_factory=list)
    unmarks: list[tuple[Range, str | None]] = field(default_factory=list)
    spans: list[tuple[Range, str | None]] = field(default_factory=list)
    """In order. None takes the text away."""
    dismissals: list[tuple[Reason, Range | None]] = field(default_factory=list)
    receipts: set[str] = field(default_factory=set)
    """Of a sheet's cells, so that the same ones are not imported twice."""

    @classmethod
    def checked(cls, given: Mapping[str, Any]) -> Self:
        """From the arguments of `epireel.label`."""
        values: dict[str, Value] = {**label_flags(given["task"], given["outcome"])}
        if given["exclude"] not in (None, True, False) or not isinstance(given["fields"] or {}, Mapping):
            raise UsageError('exclude is True or False, and fields is a mapping, such as {"operator": "A"}.')
        values |= {} if given["exclude"] is None else {"excluded": bool(given["exclude"])}
        bad, unmark, span, unspan = (parse_ranges(name, given[name]) for name in ("bad", "unmark", "span", "unspan"))
        reasons, texts = _texts("reason", given["reason"]), _texts("text", given["text"])
        if (bad and not reasons) or (reasons and not bad and not unmark):
            raise UsageError("Rows to mark bad and their reason go together: --bad START:STOP --reason TEXT.")
        if bool(span) != bool(texts):
            raise UsageError("A span and its text go together: --span START:STOP --text TEXT.")
        return cls(
            values,
            {checked_name(name): checked_value(name, value) for name, value in (given["fields"] or {}).items()},
            _paired(bad, "reason", reasons),
            _paired(unmark, "reason", reasons or [None]),
            _paired(unspan, "text", [None]) + _paired(span, "text", texts),
            [_dismissal(text) for text in as_list(given["dismiss"] or ())],
        )

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def applied(self, storage: Storage, record: Record, at: int) -> Labels:
        labels = edit_log.with_edits(record.labels, self._edits(storage, record, at))
        if len(labels.fields) > limits.FIELDS:
            raise UsageError(f"{record.id} would pass the limit of {limits.FIELDS} fields.")
        return labels

    def _edits(self, storage: Storage, record: Record, at: int) -> Iterator[Edit]:
        times_ns = times_of(storage, record)
        labels, edit = record.labels, partial(Edit, at)
        # Saying again what is so already counts too: it outranks an earlier edit in a copy of the store.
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
            yield from edit_log.unmarking(record, at, start, stop, reason) if start < stop else ()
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
            if check == DOUBTFUL_PAIRING:  # only the doubts that are there: nobody has seen a later one
                dismissed += _undismissed_in(record, [each for each in record.doubts if key in (None, each.key)], pair)
            elif pair:
                dismissed += record.rows_as_converted(check, key, *pair)
            else:
                dismissed.append(CheckedRows(check, key, 0, record.frames))
        yield from (edit("dismiss", each.check, each.key, (each.start, each.stop)) for each in dismissed)
        if receipts := self.receipts and self.receipts - receipts_in(labels):
            yield edit("imported", value=" ".join(sorted(receipts)))


def times_of(storage: Storage, record: Record) -> Callable[[], Array]:
    """They are read only for a range in seconds."""
    return cache(lambda: without_strays(read_table(storage, record, record.table)["timestamp_ns"].to_numpy()))


def _texts(name: str, given: Any) -> list[str | None]:
    several = given if isinstance(given, tuple | list) else [] if given is None else [given]
    return [label_text(name, "" if text is None else text) for text in several]


def _paired(ranges: list[Range], name: str, texts: Sequence[str | None]) -> list[tuple[Range, str | None]]:
    if ranges and len(texts) not in (1, len(ranges)):
        raise UsageError(f"There are {len(texts)} of --{name} for {len(ranges)} ranges. Give one for all, or one each.")
    return [(rows, texts[number % len(texts)]) for number, rows in enumerate(ranges)]


def _dismissal(text: object) -> tuple[Reason, Range | None]:
    reason, sign, rows = str(text).rpartition("@")
    if not sign or ":" not in rows:
        reason, rows = str(text), ""
    check, _, key = reason.partition(":")
    if check != DOUBTFUL_PAIRING and check not in MEANINGS:
        raise UsageError(
            f"There is no check {check!r}. Of the converter's findings, only {DOUBTFUL_PAIRING} can be dismissed. "
            + suggest(check, [*MEANINGS, DOUBTFUL_PAIRING])
        )
    return Reason(check, key or None), parse_range("dismiss", rows) if rows else None


def _undismissed_in(record: Record, found: list[CheckedRows], rows: tuple[int, int] | None) -> Iterator[CheckedRows]:
    """`rows` are counted as they are shown now, and None is all."""
    for each in found:
        for asked in record.rows_as_converted(each.check, each.key, *rows) if rows else [each]:
            both = replace(each, start=max(each.start, asked.start), stop=min(each.stop, asked.stop))
            yield from record.labels.undismissed(both) if both.start < both.stop else []
