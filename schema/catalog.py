"""The catalog: one row for each episode, with all that selecting and building windows needs.

It is a cache of the records. Each of the users' own fields also gets a typed column.
"""

from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epireel.schema import spans
from epireel.schema.migrations.records import same_space, with_qualified_spaces
from epireel.schema.record import Key, Record, bounds
from epireel.schema.spans import Array

_ROWS = pa.list_(pa.struct([("start", pa.int64()), ("stop", pa.int64())]))
_MARKED_ROWS = pa.list_(pa.struct([("start", pa.int64()), ("stop", pa.int64()), ("reason", pa.string())]))
# Few episodes differ in these, so they are small as a dictionary.
_SHARED_JSON = pa.dictionary(pa.int32(), pa.string())

SCHEMA = pa.schema(
    [
        ("id", pa.string()),
        ("source", pa.string()),
        ("task", pa.string()),
        ("outcome", pa.string()),
        ("embodiment", pa.string()),
        ("is_robot", pa.bool_()),
        ("sim", pa.bool_()),
        ("date", pa.string()),
        ("source_folder", pa.string()),
        ("recording", pa.string()),
        ("frames", pa.int64()),
        ("bad_frames", pa.int64()),
        ("fps", pa.float64()),
        ("state_space", pa.string()),
        ("action_space", pa.string()),
        ("alignment", pa.string()),
        ("profile", pa.string()),
        ("lossy", pa.bool_()),
        ("bytes", pa.int64()),
        ("keys", _SHARED_JSON),
        ("options", _SHARED_JSON),
        ("segments", _ROWS),
        ("bad_intervals", _MARKED_ROWS),
        ("no_action", _ROWS),
        ("held_out", _MARKED_ROWS),
        ("keyframes", pa.list_(pa.struct([("stream", pa.string()), ("rows", pa.list_(pa.int32()))]))),
        ("requires", pa.list_(pa.string())),
        ("fingerprint", pa.string()),
        ("stamp", pa.string()),
        ("record", pa.string()),
        ("arrays", pa.string()),
        ("table", pa.string()),
        ("excluded", pa.bool_()),
        ("spans", _MARKED_ROWS),
        ("fields", _SHARED_JSON),
        ("derived", _SHARED_JSON),
        ("path_under_src", pa.string()),
        ("content_digest", pa.string()),
        ("content_sketch", pa.string()),
        ("dismissed_checks", pa.list_(pa.string())),
    ]
)
SCALAR_FIELDS = tuple(field.name for field in SCHEMA if field.type != _SHARED_JSON and not field.type.num_fields)
STORE = "store"
"""An extra column in the catalog of several stores that are opened together."""
DATASET = "dataset"
"""An extra column that follows from the id. A user's field of this name takes its place."""
_COPIED_FROM_RECORD = (
    *("id", "source", "embodiment", "is_robot", "sim", "date", "source_folder", "recording", "frames", "fps"),
    *("alignment", "profile", "lossy", "no_action", "requires", "arrays", "table", "content_digest", "content_sketch"),
)


def row_of(record: Record, path: str) -> dict[str, Any]:
    record = with_qualified_spaces(record)
    bad = spans.merge(bounds(record.bad_spans))
    good = spans.as_pairs(spans.gaps(bad, 0, record.frames))
    return {
        **{name: getattr(record, name) for name in _COPIED_FROM_RECORD},
        "task": record.labelled("task"),
        "outcome": record.labelled("outcome"),
        "bad_frames": int((bad[:, 1] - bad[:, 0]).sum()),
        "state_space": record.state.space,
        "action_space": record.action.space,
        "bytes": sum(file.size for file in record.files.values()),
        "keys": msgspec.json.encode(record.keys).decode(),
        "options": msgspec.json.encode(record.options).decode(),
        "segments": good if record.segments is None else _without_check_marks(record.segments, record),
        "bad_intervals": msgspec.to_builtins(record.bad_spans),
        "held_out": msgspec.to_builtins(record.held_out),
        "keyframes": [(name, stream.keyframes) for name, stream in record.streams.items() if stream.keyframes],
        "fingerprint": record.fingerprint.content,
        "stamp": record.fingerprint.stamp,
        "record": path,
        "path_under_src": record.source_path,
        "excluded": record.labels.excluded,
        "spans": msgspec.to_builtins(record.labels.spans),
        "fields": msgspec.json.encode(record.labels.fields, order="sorted").decode(),
        "dismissed_checks": sorted({each.check for each in record.labels.dismissed}),
        "derived": msgspec.json.encode(record.labels.columns, order="sorted").decode(),
    }


def field_names(catalog: pa.Table) -> list[str]:
    """The columns that are users' own fields."""
    names = [name for name in catalog.column_names if name != STORE and name not in SCHEMA.names]
    texts = catalog["fields"].combine_chunks().dictionary.to_pylist()
    return [name for name in names if name != DATASET or any(DATASET in msgspec.json.decode(text) for text in texts)]


def dataset_of(episode_id: str, source: str) -> str:
    """The id without its last part, and without its source unless nothing else is left."""
    return episode_id.rpartition("/")[0].removeprefix(f"{source}/")


def parse_keys(text: str) -> dict[str, Key]:
    keys = msgspec.json.decode(text, type=dict[str, Key])
    return {name: msgspec.structs.replace(key, space=same_space(key.space)) for name, key in keys.items()}


def updated(catalog: pa.Table, rows: list[dict[str, Any]], dropped_records: Iterable[str] = ()) -> pa.Table:
    """The catalog with these rows added or replaced, sorted by id."""
    ids, dropped = {row["id"] for row in rows}, set(dropped_records)
    pairs = zip(catalog["id"].to_pylist(), catalog["record"].to_pylist(), strict=True)
    keep = pa.array([episode not in ids and record not in dropped for episode, record in pairs], pa.bool_())
    joined = pa.concat_tables([catalog.filter(keep), pa.Table.from_pylist(rows, SCHEMA)])
    joined = joined.unify_dictionaries().combine_chunks().sort_by("id")
    # A dictionary keeps the values that no row has any more, such as a removed episode's fields.
    for number, field in enumerate(joined.schema):
        if field.type == _SHARED_JSON:
            whole = joined[number].combine_chunks()
            used = whole.indices.dictionary_encode()
            fresh = pa.DictionaryArray.from_arrays(used.indices, whole.dictionary.take(used.dictionary))
            joined = joined.set_column(number, field, fresh)
    return joined


def intervals(catalog: pa.Table, column: str, reason: str | None = None) -> tuple[Array, Array]:
    """All of a column's intervals at once: each one's episode, and its rows."""
    lists = catalog[column].combine_chunks()
    items = lists.flatten()
    episode = np.repeat(np.arange(len(lists)), lists.value_lengths().fill_null(0).to_numpy())
    rows = np.stack([items.field("start").to_numpy(), items.field("stop").to_numpy()], axis=1)
    if reason is None:
        return episode, rows
    chosen = items.field("reason").to_numpy(zero_copy_only=False) == reason
    return episode[chosen], rows[chosen]


def as_text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def with_fields(catalog: pa.Table) -> pa.Table:
    """Add a column for each name in `fields`, and `dataset`. Values of mixed types become text."""
    column = catalog["fields"].combine_chunks()
    used = column.indices.unique()
    distinct = [msgspec.json.decode(text) for text in column.dictionary.take(used).to_pylist()]
    names = sorted({name for fields in distinct for name in fields} - set(catalog.column_names))
    places = pc.index_in(column.indices, used) if names else None
    for name in names:
        catalog = catalog.append_column(name, _typed([fields.get(name) for fields in distinct]).take(places))
    if DATASET in catalog.column_names:
        return catalog
    folders = pc.replace_substring_regex(catalog["id"].combine_chunks(), "[^/]*$", "").dictionary_encode()
    _, firsts = np.unique(folders.indices.to_numpy(), return_index=True)
    examples = catalog.select(["id", "source"]).take(firsts).to_pylist()
    datasets = pa.array([dataset_of(row["id"], row["source"]) for row in examples], pa.string())
    return catalog.append_column(DATASET, datasets.take(folders.indices))


def _without_check_marks(segments: list[tuple[int, int]], record: Record) -> list[tuple[int, int]]:
    if not len(marked := bounds(record.check_marks)):
        return segments
    return [part for segment in segments for part in spans.as_pairs(spans.gaps(marked, *segment))]


def _typed(values: list[Any]) -> pa.Array:
    kinds = {type(value) for value in values if value is not None}
    if kinds == {int, float}:
        return pa.array([None if value is None else float(value) for value in values])
    return pa.array(values if len(kinds) == 1 else [None if value is None else as_text(value) for value in values])
