"""Choosing episodes, and rows of them, from the catalog alone."""

import fnmatch
import re
import warnings
from collections.abc import Iterable
from datetime import date, datetime, timedelta
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epireel.common.text import normal_name
from epireel.readers.episode import parse_keys
from epireel.schema import catalog, spans
from epireel.schema.catalog import as_text
from epireel.schema.errors import UnknownKeyError, UsageError, suggest
from epireel.schema.migrations.records import names_of_space
from epireel.schema.record import Key
from epireel.schema.spans import Array

# MERGED from dates.py: Dates as people type them.


_DAYS_AGO = {"today": 0, "yesterday": 1}
_LONGEST = 60


def parse_date(text: str) -> str:
    """As the catalog has it, 2026-06-02; or its beginning, for a month or a year."""
    from dateutil.parser import parse

    text = text.strip()
    if text.lower() in _DAYS_AGO:
        return str(date.today() - timedelta(_DAYS_AGO[text.lower()]))
    wrong = UsageError(f"{text[:_LONGEST]!r} is not a date. Write it as 2026-06-02.")
    if len(text) > _LONGEST or not re.search(r"\d{4}", text):
        raise wrong
    spaced = re.sub(r"^(\d{4})[._]?(\d\d)$", r"\1-\2", text).replace("_", "-")
    # A year in front is followed by the month, and whoever writes dots begins with the day.
    orders = [False] if re.match(r"\d{4}", text) else [True] if re.match(r"\d+\.", text) else [False, True]
    readings = set()
    for is_day_first in orders:
        try:
            one, other = (
                parse(spaced, default=default, dayfirst=is_day_first, ignoretz=True)
                for default in (datetime(2000, 1, 1), datetime(2004, 3, 3))
            )
        except (ValueError, OverflowError):
            raise wrong from None
        if one.year != other.year:
            raise wrong
        readings.add(str(one.date())[: 10 if one == other else 7 if one.month == other.month else 4])
    if len(readings) > 1:
        raise UsageError(f"{text!r} may be {' or '.join(sorted(readings))}. Write the one that you mean.")
    return readings.pop()


# MERGED from filters.py: Choosing episodes, and rows of them, from the catalog alone.


Part = Literal["train", "test"] | None
"""Which side of the source's own split a selection is on."""
_SAME_RATE = 1.1
"""Cameras of one nominal rate drift apart by less, and 25 Hz against 30 Hz is more."""


def scalar_fields(table: pa.Table | None) -> tuple[str, ...]:
    further = [name for name in table.column_names if name not in catalog.SCHEMA.names] if table is not None else []
    return (*catalog.SCALAR_FIELDS, *further)


def require_field(name: str, table: pa.Table | None = None) -> str:
    if name not in (known := scalar_fields(table)):
        raise UnknownKeyError(f"The catalog has no column {name!r} to go by. {suggest(str(name), known)}")
    return name


def equal_to(table: pa.Table, name: str, wanted: Any) -> Array:
    column = table[require_field(name, table)]
    values = list(wanted) if isinstance(wanted, list | tuple | set | frozenset) else [wanted]
    if name == "action_space":
        values = [alike for value in values for alike in names_of_space(value)]
    if name == "date":
        values = [_as_stored_date(value) for value in values]
    if name not in catalog.SCHEMA.names and column.type == pa.string():  # a field of several kinds is held as text
        values = [None if value is None else as_text(value) for value in values]
    if pa.types.is_integer(column.type) and any(isinstance(value, float | np.floating) for value in values):
        column = column.cast(pa.float64(), safe=False)  # Arrow would cut 0.5 to 0
    try:
        found = pc.is_in(column, pa.array(values, column.type))
    except (pa.ArrowException, TypeError):
        raise UsageError(f"The catalog's {name} holds {column.type} values, so it cannot equal {wanted!r}.") from None
    return np.asarray(found.to_numpy())


def _as_stored_date(value: Any) -> Any:
    if not isinstance(value, str | date):
        return value
    try:
        return parse_date(str(value))
    except UsageError as error:
        warnings.warn(f"No episode can have this date. {error}", stacklevel=5)
        return value


def matching(table: pa.Table, name: str, globs: Iterable[str]) -> Array:
    """A value also matches itself, since names may hold brackets. Null reads as `none`, booleans in lower case."""
    globs = [alike for glob in globs for alike in names_of_space(normal_name(glob))]
    pattern = re.compile("|".join(map(fnmatch.translate, globs)) or "(?!)")
    values = table[require_field(name, table)].to_pylist()
    texts = [str(value).lower() if value is None or isinstance(value, bool) else str(value) for value in values]
    exact = set(globs) | ({glob.lower() for glob in globs} if table[name].type == pa.bool_() else set())
    return np.array([text in exact or pattern.match(text) is not None for text in texts], bool)


def layouts(table: pa.Table) -> tuple[list[dict[str, Key]], Array]:
    """The distinct sets of keys, and which one each episode has."""
    column = table["keys"].combine_chunks()
    used, which = np.unique(column.indices.to_numpy(), return_inverse=True)
    return [parse_keys(column.dictionary[int(number)].as_py()) for number in used], which


def has_key(keys: dict[str, Key], name: str) -> bool:
    """Every table has a state and an action column, but one without a space is empty."""
    return name in keys and (name not in ("state", "action") or keys[name].space is not None)


def having(table: pa.Table, names: list[str]) -> Array:
    distinct, which = layouts(table)
    return np.array([all(has_key(keys, name) for name in names) for keys in distinct], bool)[which]


def withheld(table: pa.Table, part: Part) -> tuple[Array, Array]:
    """The rows that lie on the other side of the source's split: each interval's episode, and its rows."""
    if part is None:
        return np.empty(0, np.int64), spans.as_spans([])
    if part == "train":
        return catalog.intervals(table, "held_out")
    frames = table["frames"].to_numpy()
    bases = np.cumsum(frames) - frames
    episode, rows = catalog.intervals(table, "held_out", "test")
    outside = spans.gaps(rows + bases[episode, None], 0, int(frames.sum()))
    episode, rows = spans.overlaps(np.stack([bases, bases + frames], axis=1), outside)
    return episode, rows - bases[episode, None]


def warn_of_mixed_rates(table: pa.Table, chosen: Array, stacklevel: int) -> bool:
    """For callers that count time in rows. It says whether it warned."""
    numbers = np.flatnonzero(chosen)
    rates = table["fps"].to_numpy()[numbers]
    if are_mixed := bool(len(rates) and rates.max() > _SAME_RATE * rates.min()):
        slow, fast = (table["id"][int(numbers[place])].as_py() for place in (rates.argmin(), rates.argmax()))
        warnings.warn(
            f"The episodes' rates differ, from {rates.min():.3g} Hz in {slow!r} to {rates.max():.3g} Hz in {fast!r}, "
            "so equal numbers of rows span different times. Give seconds= in place of rows, or select one rate.",
            stacklevel=stacklevel + 1,
        )
    return are_mixed
