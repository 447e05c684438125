"""Conditions on the catalog as a user types them: outcome=fail*, frames>100, date<=2 June 2026."""

import operator
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import date, datetime, timedelta
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from epireel.common.text import glob_matcher, normal_name
from epireel.schema import catalog
from epireel.schema.catalog import as_text
from epireel.schema.errors import UnknownKeyError, UsageError, suggest
from epireel.schema.migrations.records import names_of_space
from epireel.schema.spans import Array

_FORM = re.compile(r"([^=<>!]+?)( *)(!=|<=|>=|=|<|>)(.*)", re.DOTALL)
_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_DAYS_AGO = {"today": 0, "yesterday": 1}
_LONGEST_DATE = 60


class Condition(NamedTuple):
    column: str
    sign: str
    value: str

    def __str__(self) -> str:
        return "".join(self)


def parse_condition(text: str) -> Condition:
    if not (match := _FORM.fullmatch(text)):
        raise UsageError(f"--where takes COLUMN=GLOB, or !=, <, <=, > or >= in place of =, not {text!r}.")
    return Condition(match[1].strip(), match[3], match[4].strip() if match[2] else match[4])


def masks_of(table: pa.Table, conditions: Iterable[Condition]) -> dict[tuple[Condition, ...], Array]:
    """A row must pass every mask. Conditions with `=` on the same column are alternatives, and share one."""
    groups: dict[Any, list[Condition]] = {}
    for condition in conditions:
        groups.setdefault(condition.column if condition.sign == "=" else condition, []).append(condition)
    return {tuple(group): np.any([_holds(table, each) for each in group], axis=0) for group in groups.values()}


def scalar_fields(table: pa.Table | None) -> tuple[str, ...]:
    """The catalog columns that hold one value for an episode, with the user's own fields."""
    own = [name for name in table.column_names if name not in catalog.SCHEMA.names] if table is not None else []
    return tuple(dict.fromkeys([*catalog.SCALAR_FIELDS, catalog.DATASET, *own]))


def require_field(name: str, table: pa.Table | None = None) -> str:
    if name not in (known := scalar_fields(table)):
        raise UnknownKeyError(f"The catalog has no column {name!r} that can be used here. {suggest(str(name), known)}")
    return name


def matching(table: pa.Table, name: str, globs: Iterable[str]) -> Array:
    """Whether each value matches one of the globs. Null is `none`, and booleans are `true` and `false`."""
    globs = [same for glob in globs for same in names_of_space(normal_name(glob))]
    column = table[require_field(name, table)]
    if column.type == pa.bool_():
        globs += [glob.lower() for glob in globs if glob.lower() in ("true", "false", "none")]
    texts = (
        str(value).lower() if value is None or isinstance(value, bool) else str(value) for value in column.to_pylist()
    )
    return np.array(list(map(glob_matcher(globs), texts)), bool)


def parse_date(text: str) -> str:
    """A date as a user types it, in the catalog's form: 2026-06-02, or 2026-06 for a month, or 2026 for a year."""
    from dateutil.parser import parse

    text = text.strip()
    if text.lower() in _DAYS_AGO:
        return str(date.today() - timedelta(_DAYS_AGO[text.lower()]))
    wrong = UsageError(f"{text[:_LONGEST_DATE]!r} is not a date. Write it as 2026-06-02.")
    if len(text) > _LONGEST_DATE or not re.search(r"\d{4}", text):
        raise wrong
    spaced = re.sub(r"^(\d{4})[._]?(\d\d)$", r"\1-\2", text).replace("_", "-")
    # After a leading year comes the month. A date with dots begins with the day. Any other may begin with either.
    orders = [False] if re.match(r"\d{4}", text) else [True] if re.match(r"\d+\.", text) else [False, True]
    dates = set()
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
        dates.add(str(one.date())[: 10 if one == other else 7 if one.month == other.month else 4])
    if len(dates) > 1:
        raise UsageError(f"{text!r} may be {' or '.join(sorted(dates))}. Write the one that you mean.")
    return dates.pop()


def _holds(table: pa.Table, condition: Condition) -> Array:
    name, sign, text = condition
    column = table[require_field(name, table)]
    is_numeric = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
    if sign in _COMPARISONS:
        wanted = _number(condition) if is_numeric else parse_date(text) if name == "date" else text.strip()
        if not is_numeric and name != "date" and name not in ("id", "recording", "source_folder"):
            _require_no_number(condition)
        values = [value if value is None or is_numeric else as_text(value) for value in column.to_pylist()]
        if name == "date":  # a month is compared as a whole
            values = [value and value[: len(str(wanted))] for value in values]
        return np.array([value is not None and _COMPARISONS[sign](value, wanted) for value in values], bool)
    is_equal = matching(table, name, [text])
    if name == "date" and not is_equal.any() and text != "none" and not set(text) & set("*?["):
        is_equal = matching(table, name, [parse_date(text) + "*"])
    if is_numeric:
        with suppress(ValueError):
            is_equal |= column.to_numpy() == float(text)
    return is_equal if sign == "=" else ~is_equal


def _number(condition: Condition) -> float:
    try:
        return float(condition.value)
    except ValueError:
        raise UsageError(f"{condition.column} holds numbers, and {condition.value!r} is not a number.") from None


def _require_no_number(condition: Condition) -> None:
    if re.fullmatch(r"\s*-?\d+(\.\d*)?\s*", condition.value):
        raise UsageError(f"{condition.column} holds text, in which 10 comes before 9, so {condition} is refused.")
