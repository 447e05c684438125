"""The source's own values, which stay in the store whatever a mapping does: its table, and the fields of its record.

The table is the signal `source_rows`. That leaves out the columns which the mapped table has unchanged.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import msgspec
import pyarrow as pa

from epireel.converters.writing.draft import Draft
from epireel.schema.errors import SourceError
from epireel.schema.record import SOURCE_ROWS, Description, Key, Mapped

_CHANGED_FIELDS = (
    *("state", "action", "absent", "fps", "declared_fps", "task", "task_spans", "outcome"),
    *("findings", "segments", "held_out", "original_keys"),
)
_NOT_THE_SOURCES = ("episode", "bad", "bad_reasons")
_ALWAYS_KEPT = ("frame_index", "timestamp_ns")


def with_source_rows(draft: Draft, source: Draft) -> Draft:
    """A draft that is ready to be mapped, with the whole table of `source`, which may differ from it by a shift."""
    if mapped := draft.description.mapping:
        table = whole_table(mapped, draft.signals[SOURCE_ROWS], source.table)
        mapped = msgspec.structs.replace(mapped, same_columns={})
    elif SOURCE_ROWS in draft.signals:
        raise SourceError(f"It has a signal called {SOURCE_ROWS}, which a mapping needs for itself.")
    else:
        table = source.table.drop_columns(list(_NOT_THE_SOURCES))
        fields = {name: getattr(source.description, name) for name in _CHANGED_FIELDS}
        fields |= {"frames": len(table), "keys": source.keys, "signals": list(source.signals)}
        fields["streams"] = {name: {"source_frames": each.pictures.count} for name, each in source.streams.items()}
        plain = msgspec.json.decode(msgspec.json.encode(fields))
        mapped = Mapped([], plain, (0, len(table)), {}, {name: name for name in source.streams}, {})
    description = msgspec.structs.replace(draft.description, mapping=mapped)
    return replace(draft, description=description, signals=draft.signals | {SOURCE_ROWS: table})


def whole_table(mapped: Mapped, signal: pa.Table, table: pa.Table) -> pa.Table:
    """`table` is the mapped one, before any shift."""
    for name, stored in mapped.same_columns.items():
        signal = signal.append_column(name, table[stored])
    return signal


def same_columns(source: pa.Table, table: pa.Table, renamed: Mapping[str, str]) -> dict[str, str]:
    """As in `Mapped`. A column with NaN differs from itself, and is kept twice."""
    pairs = {name: renamed.get(name, name) for name in source.column_names if name not in _ALWAYS_KEPT}
    return {old: new for old, new in pairs.items() if new in table.column_names and table[new].equals(source[old])}


def source_keys(description: Description) -> dict[str, Key]:
    assert description.mapping
    return msgspec.convert(description.mapping.source["keys"], dict[str, Key])


def as_unmapped(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields of a record, as they would be without any mapping."""
    return fields | (fields["mapping"]["source"] if fields.get("mapping") else {})
