"""Conditions on the catalog as a user types them: outcome=fail*, frames>100, date<=2 June 2026."""

import operator
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from epireel.common.text import counted
from epireel.readers.filters import matching, parse_date, require_field
from epireel.readers.store import Store
from epireel.schema.catalog import as_text
from epireel.schema.errors import UsageError
from epireel.schema.spans import Array

_FORM = re.compile(r"([^=<>!]+?)( *)(!=|<=|>=|=|<|>)(.*)", re.DOTALL)
_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_EXAMPLES = 5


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


def meeting(store: Store, conditions: Sequence[Condition]) -> Store:
    """The episodes that meet the conditions. Those with `=` on the same column are alternatives."""
    groups: dict[Any, list[Condition]] = {}
    for condition in conditions:
        groups.setdefault(condition.column if condition.sign == "=" else condition, []).append(condition)
    masks = [np.any([_holds(store.catalog, each) for each in group], axis=0) for group in groups.values()]
    named = [" or ".join(map(str, group)) for group in groups.values()]
    none = f"None of the {counted(len(store), 'episode')} matches"
    for group, mask, name in zip(groups.values(), masks, named, strict=True):
        if not mask.any():
            raise UsageError(f"{none} {name}. {_values_of(store.catalog, group[0].column)}")
    if masks and not np.all(masks, axis=0).any():
        counts = ", ".join(f"{mask.sum():,} for {name}" for name, mask in zip(named, masks, strict=True))
        raise UsageError(f"{none} all the conditions at once. The matches for each are: {counts}.")
    return store.where(np.all(masks, axis=0)) if masks else store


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


def _values_of(table: pa.Table, name: str) -> str:
    values = sorted(table[name].unique().to_pylist(), key=lambda value: (value is None, value))
    shown = values if len(values) <= _EXAMPLES else [*values[: _EXAMPLES - 2], "...", *values[-2:]]
    return f"Values of {name} include: {', '.join('none' if each is None else as_text(each) for each in shown)}."
