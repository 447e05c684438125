"""An episode's files made to agree with new labels, so that plain readers see them too. No picture is encoded."""

from collections.abc import Callable, Mapping

import pyarrow as pa
from msgspec.structs import replace

from epireel.converters.writing.shifted_files import write_shifted
from epireel.schema import columns, edited, layout
from epireel.schema.errors import DamageError, MissingFileError, StoreError, UsageError
from epireel.schema.files import read_table
from epireel.schema.record import CHECK_MARKS, DISMISSED_FINDINGS, EXCLUDED, MOVED_MARKS, FileSum, Key, Labels, Record
from epireel.schema.storage import Storage

Versions = Mapping[str, tuple[Storage, str]]
"""Where the values of derived columns lie, by their digest. Earlier ones are kept, for an undo."""


def digest_of(version: bytes) -> str:
    return layout.checksum(version)[:32]


def versions_of(storage: Storage, record: Record) -> Versions:
    paths = {digest: layout.derived_path(record.arrays, digest) for digest in _digests(record.labels)}
    return {digest: (storage, path) for digest, path in paths.items() if path in record.files}


def _digests(labels: Labels) -> list[str]:
    return list(dict.fromkeys(str(edit.value) for edit in labels.edits if edit.kind == "column" and edit.value))


def write_labelled(
    storage: Storage, run: str, record: Record, labels: Labels, versions: Versions, begin: Callable[[], None] | None
) -> Record:
    """`versions` are stored even where the episode has them. `begin` is called before anything is written."""
    for name in labels.fields.keys() & labels.columns.keys():
        raise UsageError(
            f"{name} would be both a field and a derived column of {record.id}. Take one away with --unset."
        )
    old, new = record.labels, _with_labels(record, labels)
    is_same = (set(new.bad_spans), labels.spans, labels.columns) == (set(record.bad_spans), old.spans, old.columns)
    if is_same and labels.totals == old.totals and not versions and not record.has_outdated_mask:
        return new
    if begin:
        begin()
    if labels.totals != old.totals:
        shifted, table = write_shifted(storage, run, record, labels.totals)
        new = _with_labels(shifted, labels)
    else:
        table = edited.without_edits(read_table(storage, record, record.table), old)
    files = {path: file for path, file in new.files.items() if path != record.table}

    def put(path: str, data: bytes) -> str:
        storage.create(path, data, replace=True)  # a run that died may have left this very version
        files[path] = FileSum(len(data), layout.checksum(data))
        return path

    derived, places = dict[str, pa.Table](), {**versions_of(storage, record), **versions}
    for digest in _digests(labels):
        path = layout.derived_path(new.arrays, digest)
        names = [name for name, used in labels.columns.items() if used == digest]
        if (names or path not in files) and (data := _read_version(record.id, names, digest, places)):
            derived |= dict.fromkeys(names, columns.decode_table(data))
            if path not in files or digest in versions:
                put(path, data)
    derived = dict(sorted(derived.items()))
    _require_fit(new, table, derived)
    keys = {name: key for name, key in record.keys.items() if name not in old.columns}
    keys |= {name: key for name, version in derived.items() if (key := _key_of(version[edited.VALUES]))}
    data = columns.encode_table(edited.with_edits(table, new.bad_spans, labels.spans, derived))
    path = put(f"{layout.TABLES}/{layout.new_revision(record.id, run)}.parquet", data)
    return replace(new, table=path, keys=keys, files=files)


def _with_labels(record: Record, labels: Labels) -> Record:
    """An older reader must refuse an episode whose mask it would work out otherwise."""
    record = replace(record, labels=labels)
    uses = {
        CHECK_MARKS: labels.has_check_marks,
        DISMISSED_FINDINGS: record.open_findings != record.findings,
        EXCLUDED: labels.excluded,
        MOVED_MARKS: bool(record.moved_marks),
    }
    requires = [name for name in record.requires if name not in uses] + [name for name in uses if uses[name]]
    return replace(record, requires=requires)


def _key_of(values: pa.ChunkedArray) -> Key | None:
    """It reads in the precision that it was given."""
    kind = values.type
    while columns.is_list(kind):
        kind = kind.value_type
    return columns.key_of(values, kind == pa.float64())


def _read_version(episode_id: str, names: list[str], digest: str, places: Versions) -> bytes | None:
    """One that is lost matters only while it is in use."""
    try:
        data = places[digest][0].get(places[digest][1]) if digest in places else b""
    except (MissingFileError, DamageError):
        data = b""
    if digest_of(data) == digest:
        return data
    if names:
        raise StoreError(
            f"{episode_id}: the values of its derived column {names[0]} are lost or damaged. Compute it again, or "
            f"take it away with `epireel label --unset {names[0]}`."
        )
    return None


def _require_fit(record: Record, table: pa.Table, derived: dict[str, pa.Table]) -> None:
    for name in edited.added_columns(record.labels):
        if name in table.column_names or name in record.streams:
            raise UsageError(f"{record.id} has a key {name!r} from its recording, so your edits cannot add one.")
    for name, version in derived.items():
        if not version["timestamp_ns"].equals(table["timestamp_ns"]):
            raise UsageError(
                f"The derived column {name} of {record.id} was computed for rows with other times. Take it away with "
                f"`epireel label --unset {name}`, and compute it again afterwards."
            )
