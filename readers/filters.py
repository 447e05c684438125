"""Choosing episodes, and rows of them, from the catalog alone."""

import warnings
from collections.abc import Iterable
from datetime import date
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epireel.common.text import counted, normal_name
from epireel.readers.episode import parse_keys
from epireel.readers.opened import OpenStore
from epireel.schema import catalog, spans
from epireel.schema.catalog import as_text
from epireel.schema.conditions import parse_date, require_field
from epireel.schema.errors import UnknownKeyError, UsageError, suggest
from epireel.schema.migrations.records import names_of_space
from epireel.schema.record import Key
from epireel.schema.spans import Array

Part = Literal["train", "test"] | None
"""Which side of the source's own split a selection is on."""

_SAME_RATE = 1.1
"""Cameras of the same nominal rate differ by less than this factor, and 25 Hz and 30 Hz differ by more."""
_MOST_NAMED = 20


def equal_to(table: pa.Table, name: str, wanted: Any) -> Array:
    column = table[require_field(name, table)]
    values = list(wanted) if isinstance(wanted, list | tuple | set | frozenset) else [wanted]
    if name == "action_space":
        values = [same for value in values for same in names_of_space(value)]
    if name == "date":
        values = list(map(_as_stored_date, values))  # a comprehension adds a stack level in Python 3.11
    if name not in catalog.SCHEMA.names and column.type == pa.string():  # a field of mixed types is stored as text
        values = [None if value is None else as_text(value) for value in values]
    if pa.types.is_integer(column.type) and any(isinstance(value, float | np.floating) for value in values):
        column = column.cast(pa.float64(), safe=False)  # Arrow would cut 0.5 to 0
    try:
        found = pc.is_in(column, pa.array(values, column.type))
    except (pa.ArrowException, TypeError):
        raise UsageError(f"The catalog's {name} holds {column.type} values, so it cannot equal {wanted!r}.") from None
    return np.asarray(found.to_numpy())


def satisfying(table: pa.Table, expression: pc.Expression) -> Array:
    try:
        kept = table.filter(expression)["id"].to_pylist()
    except (pa.ArrowException, TypeError) as error:
        raise UsageError(f"The expression does not fit the catalog: {str(error).splitlines()[0][:200]}") from None
    return equal_to(table, "id", kept)


def checked_ids(table: pa.Table, wanted: Any, stores: list[OpenStore]) -> list[str]:
    """An id that is in the store but outside this selection is allowed, since conditions narrow each other."""
    given = wanted.to_pylist() if isinstance(wanted, pa.Array | pa.ChunkedArray) else wanted
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if wrong := [item for item in items if not isinstance(item, str)]:
        raise UsageError(f"id takes ids, which are text, not {wrong[0]!r:.80}.")
    ids, known = [normal_name(item) for item in items], set(table["id"].to_pylist())
    for store in stores:
        if not known.issuperset(ids):
            known.update(store.whole_catalog()["id"].to_pylist())
    if unknown := list(dict.fromkeys(each for each in ids if each not in known)):
        named = ", ".join(map(repr, unknown[:_MOST_NAMED])) + (", ..." if len(unknown) > _MOST_NAMED else "")
        names = " + ".join(each.storage.name for each in stores)
        raise UnknownKeyError(
            f"{names} lacks {counted(len(unknown), 'episode')} given in id=: "
            f"{named}. {suggest(unknown[0], sorted(known)[:5000], most=3)}"
        )
    return ids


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


def bad_reasons(table: pa.Table) -> list[str]:
    """The reason of each bad interval, in the order of `catalog.intervals`."""
    return list(table["bad_intervals"].combine_chunks().flatten().field("reason").to_pylist())


def other_split_rows(table: pa.Table, part: Part) -> tuple[Array, Array]:
    """The rows that belong to the other side of the source's split: each interval's episode, and its rows."""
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


def shared_part(selections: list[tuple[pa.Table, Part]]) -> Part:
    """The side of the source's split that all these are on. Episodes that hold nothing out count as training."""
    parts = {part for _, part in selections}
    holds_out = any(len(catalog.intervals(table, "held_out")[0]) for table, part in selections if not part)
    if parts == {None, "train"} and not holds_out:
        return "train"
    if len(parts) > 1:
        raise UsageError("These are not all on one side of source_split(). Open them as one first, and split that.")
    return parts.pop()


def warn_of_mixed_rates(table: pa.Table, chosen: Array, stacklevel: int) -> bool:
    """For callers that count time in rows. Returns whether it warned."""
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


def _as_stored_date(value: Any) -> Any:
    if not isinstance(value, str | date):
        return value
    try:
        return parse_date(str(value))
    except UsageError as error:
        warnings.warn(f"No episode can have this date. {error}", stacklevel=4)
        return value
