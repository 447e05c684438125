"""Users' own fields, as typed columns of the catalog."""

from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc


def as_text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def with_fields(catalog: pa.Table) -> pa.Table:
    """With a column for each name in its `fields`. Where the values are of several kinds, it holds them as text."""
    column = catalog["fields"].combine_chunks()
    used = column.indices.unique()
    distinct = [msgspec.json.decode(text) for text in column.dictionary.take(used).to_pylist()]
    names = sorted({name for fields in distinct for name in fields} - set(catalog.column_names))
    places = pc.index_in(column.indices, used) if names else None
    for name in names:
        catalog = catalog.append_column(name, _typed([fields.get(name) for fields in distinct]).take(places))
    return catalog


def _typed(values: list[Any]) -> pa.Array:
    kinds = {type(value) for value in values if value is not None}
    if kinds == {int, float}:
        return pa.array([None if value is None else float(value) for value in values])
    return pa.array(values if len(kinds) == 1 else [None if value is None else as_text(value) for value in values])
