"""An episode's table: the columns that all have, those that edits add, and conversion to Parquet and NumPy."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from epireel.schema import spans
from epireel.schema.errors import import_extra
from epireel.schema.record import Key, Labels, Span, bounds
from epireel.schema.spans import Array

COMMON = pa.schema(
    [
        ("episode", pa.string()),
        ("frame_index", pa.int64()),
        ("timestamp_ns", pa.int64()),
        ("state", pa.list_(pa.float32())),
        ("state_valid", pa.list_(pa.bool_())),
        ("action", pa.list_(pa.float32())),
        ("action_valid", pa.bool_()),
        ("bad", pa.bool_()),
        ("bad_reasons", pa.list_(pa.string())),
    ]
)
SPAN = "span"
VALUES = "values"
"""The column of a derived column's own file, beside `timestamp_ns`."""


def source_index(stream: str) -> str:
    return f"{stream}_source_index"


def from_numpy(values: Array, present: Array | None = None) -> pa.Array:
    """As variable-size lists, since fixed-size ones of different widths do not read as one dataset."""
    if values.ndim == 1:
        return pa.array(values)
    offsets = pa.array(np.arange(len(values) + 1, dtype=np.int32) * values.shape[1])
    lists = pa.ListArray.from_arrays(offsets, from_numpy(values.reshape(-1, *values.shape[2:])))
    return lists if present is None or present.all() else lists.take(pa.array(np.arange(len(values)), mask=~present))


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _whole(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def unnested(lists: pa.Array) -> tuple[Array, pa.Array]:
    """The lengths of the lists that are not null, and their items. Arrow's own functions are slow on short columns."""
    if lists.null_count or not len(lists):
        return lists.value_lengths().drop_null().to_numpy(), lists.flatten()
    if pa.types.is_fixed_size_list(lists.type):
        width = lists.type.list_size
        return np.full(len(lists), width), lists.values.slice(lists.offset * width, len(lists) * width)
    offsets = lists.offsets.to_numpy()
    return offsets[1:] - offsets[:-1], lists.values.slice(offsets.item(0), offsets.item(-1) - offsets.item(0))


def key_of(column: pa.Array | pa.ChunkedArray, is_time: bool = False) -> Key | None:
    """How a column reads as an array, or None if it is not numbers of one shape."""
    shape, values, has_gaps = [], _whole(column), column.null_count > 0
    while is_list(values.type):
        widths, values = unnested(values)
        if not len(widths) or (widths != widths[0]).any():
            return None
        shape.append(int(widths[0]))
        has_gaps |= values.null_count > 0
    if pa.types.is_floating(values.type):
        dtype = "float64" if is_time else "float32"
    elif pa.types.is_integer(values.type):
        dtype = "float64" if has_gaps else "uint64" if values.type == pa.uint64() else "int64"
    elif pa.types.is_boolean(values.type):
        dtype = "float32" if has_gaps else "bool"
    else:
        return None
    return Key("column", tuple(shape), dtype)


def to_numpy(column: pa.Array | pa.ChunkedArray, shape: tuple[int, ...], dtype: str) -> Array:
    """A null reads as NaN."""
    values = _whole(column)
    if not shape:
        if values.null_count:
            values = values.cast(pa.float64(), safe=False)
        with np.errstate(over="ignore"):
            return np.array(values.to_numpy(zero_copy_only=False), dtype)
    items = to_numpy(unnested(values)[1], shape[1:], dtype).reshape(len(values) - values.null_count, *shape)
    if not values.null_count:
        return items
    filled = np.full((len(values), *shape), np.nan, dtype)
    filled[values.is_valid().to_numpy(zero_copy_only=False)] = items
    return filled


def with_mask(table: pa.Table, bad: list[Span]) -> pa.Table:
    """The table with `bad` and `bad_reasons` derived from these spans."""
    reasons = sorted({span.reason for span in bad})
    rows = [np.flatnonzero(spans.to_mask(bounds([s for s in bad if s.reason == r]), len(table))) for r in reasons]
    marked = np.concatenate([np.empty(0, np.int64), *rows])
    which = np.repeat(np.arange(len(reasons)), [len(found) for found in rows])[np.argsort(marked, kind="stable")]
    counts = np.bincount(marked, minlength=len(table))
    offsets = pa.array(np.concatenate([[0], np.cumsum(counts)]).astype(np.int32))
    lists = pa.ListArray.from_arrays(offsets, pa.array(reasons, pa.string()).take(pa.array(which)))
    for name, values in (("bad", pa.array(counts > 0)), ("bad_reasons", lists)):
        table = table.set_column(table.schema.get_field_index(name), COMMON.field(name), values)
    return table


def encode_table(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    leaves = dict(_leaves(table.schema))
    texts = [path for path, kind in leaves.items() if pa.types.is_string(kind) or pa.types.is_dictionary(kind)]
    deltas = {path: "DELTA_BINARY_PACKED" for path, kind in leaves.items() if kind == pa.int64()}
    pq.write_table(table, sink, compression="zstd", use_dictionary=texts, column_encoding=deltas)
    return bytes(sink.getvalue())


def _leaves(fields: Iterable[pa.Field], prefix: str = "") -> Iterable[tuple[str, pa.DataType]]:
    for field in fields:
        path, kind = prefix + field.name, field.type
        while is_list(kind):
            path, kind = path + ".list.element", kind.value_type
        yield from _leaves(kind, path + ".") if pa.types.is_struct(kind) else [(path, kind)]


def decode_table(data: bytes, only: list[str] | None = None) -> pa.Table:
    # Arrow's thread pool is of no use for small tables, and a risk across fork.
    return pq.ParquetFile(pa.BufferReader(data), pre_buffer=False).read(only, use_threads=False)


def to_frame(table: pa.Table, library: str) -> Any:
    """As a DataFrame of pandas or of polars."""
    module = import_extra(library, "notebook")
    return table.to_pandas() if library == "pandas" else module.from_arrow(table)


def added_columns(labels: Labels) -> list[str]:
    return [*labels.columns, SPAN] if labels.spans else list(labels.columns)


def without_edits(table: pa.Table, labels: Labels) -> pa.Table:
    return table.drop_columns(added_columns(labels))


def with_edits(table: pa.Table, bad: list[Span], texts: list[Span], derived: Mapping[str, pa.Table]) -> pa.Table:
    for name, version in derived.items():
        table = table.append_column(name, version[VALUES])
    if texts:
        table = table.append_column(SPAN, _span_column(texts, len(table)))
    return with_mask(table, bad)


def _span_column(texts: list[Span], count: int) -> pa.Array:
    which = np.full(count, len(texts))
    for number, span in enumerate(texts):
        which[span.start : span.stop] = number
    return pa.array([*(span.reason for span in texts), None], pa.string()).take(pa.array(which))
