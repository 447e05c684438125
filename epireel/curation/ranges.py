"""Ranges of rows as people give them: (10, 50), "10:50", "120:" or "4.5s:6s"."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from epireel.schema.errors import UsageError, whole_number
from epireel.schema.record import Record
from epireel.schema.spans import Array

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
