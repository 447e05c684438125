"""An episode's files made to agree with new labels, so that plain readers see them too. No picture is encoded."""

from collections.abc import Callable, Collection, Mapping
from fnmatch import fnmatchcase
from glob import escape

import msgspec
import pyarrow as pa
from msgspec.structs import replace

from epireel.converters.writing.stored_pictures import StoredPictures
from epireel.converters.writing.streams import write_chunks
from epireel.converters.writing.writer import ZARR_GROUP
from epireel.schema import columns, layout, spans
from epireel.schema.columns import without_edits
from epireel.schema.errors import DamageError, MissingFileError, StoreError, UsageError
from epireel.schema.files import read_file, read_table
from epireel.schema.record import (
    CHECK_MARKS,
    DISMISSED_FINDINGS,
    DOUBTFUL_PAIRING,
    EXCLUDED,
    MOVED_MARKS,
    FileSum,
    Key,
    Labels,
    Record,
    Span,
    Unshifted,
)
from epireel.schema.spans import Array
from epireel.schema.storage import Storage

# MERGED from followers.py: What moves when a key is shifted: the columns that derive from it, its findings, segments
# and held-out rows.


_FAULTS_OF_A_STREAM = ("lost", "gap", "ended", "damaged", "unreadable")


def owners(record: Record, name: str, is_column: bool) -> list[str]:
    """The streams that a column or a reason belongs to: those with the longest pattern that fits it."""
    fitting = {}
    for stream in record.streams:
        patterns = list(record.derived.get(stream, []))
        if record.keys[stream].kind == "tactile":
            patterns.append(f"{escape(stream)}_*")
        reasons = [f"{DOUBTFUL_PAIRING}:{stream}", *(f"{stream}_{each}" for each in _FAULTS_OF_A_STREAM)]
        if name in ([columns.source_index(stream)] if is_column else reasons):
            return [stream]
        fitting[stream] = max((len(pattern) for pattern in patterns if fnmatchcase(name, pattern)), default=0)
    longest = max(fitting.values(), default=0)
    return [stream for stream, length in fitting.items() if length == longest > 0]


def column_shifts(record: Record, names: Collection[str], totals: Mapping[str, int]) -> dict[str, int | None]:
    """How far each column moves, where that is not 0. None for one whose streams move by different amounts."""
    moves: dict[str, int | None] = {}
    for name in names:
        if name not in columns.COMMON.names:
            amounts = {totals.get(key, 0) for key in owners(record, name, is_column=True) or [name]}
            moves |= {name: amounts.pop() if len(amounts) == 1 else None} if amounts != {0} else {}
    return moves


def findings(record: Record, before: Unshifted, totals: Mapping[str, int]) -> list[Span]:
    """One that may be of either of several keys is marked for each."""
    moved = []
    for span in before.findings:
        amounts = {totals.get(stream, 0) for stream in owners(record, span.reason, is_column=False)}
        # A name alone does not prove that it belongs to a key, so such a finding stays as well.
        amounts = amounts or {0, *(frames for key, frames in totals.items() if span.reason.startswith(f"{key}_"))}
        pairs = spans.within(record.frames, [(span.start - each, span.stop - each) for each in sorted(amounts)])
        moved += [Span(*pair, span.reason) for pair in pairs]
    ends = (pair for frames in _extremes(totals) for pair in spans.padding(record.frames, frames))
    return moved + [Span(*pair, spans.PADDING) for pair in ends]


def segments(record: Record, before: Unshifted, totals: Mapping[str, int]) -> list[tuple[int, int]] | None:
    """A row stays in its segment only if all that it shows comes from there."""
    least, most = _extremes(totals)
    if before.segments is None:
        return None
    return spans.within(record.frames, [(start - least, stop - most) for start, stop in before.segments])


def held_out(record: Record, before: Unshifted, totals: Mapping[str, int]) -> list[Span] | None:
    """Rows that now show something of a held-out row must not train either."""
    least, most = _extremes(totals)
    if before.held_out is None:
        return None
    beside = [
        pair for span in before.held_out for pair in ((span.start - most, span.start), (span.stop, span.stop - least))
    ]
    return before.held_out + [Span(*pair, "guard") for pair in spans.within(record.frames, beside)]


def _extremes(totals: Mapping[str, int]) -> tuple[int, int]:
    return min(0, *totals.values(), 0), max(0, *totals.values(), 0)


# MERGED from shifted_files.py: An episode's files under a fresh revision, with its keys shifted. A shift always
# starts from the episode as it was converted, which the new files keep. So it can be taken back exactly.


def unshifted_table(storage: Storage, record: Record) -> pa.Table:
    """As it was converted, but for its mask."""
    if record.unshifted:
        return read_table(storage, record, record.unshifted.table)
    return without_edits(read_table(storage, record, record.table), record.labels)


def unshifted_crcs(storage: Storage, record: Record) -> dict[str, Array]:
    """For each stream that is shifted, the CRC of the packet that each row showed before."""
    table = read_table(storage, record, record.unshifted.packets) if record.unshifted else pa.table({})
    return {name: table[name].to_numpy() for name in table.column_names}


def require_fit(record: Record, names: list[str], totals: Mapping[str, int]) -> None:
    for key, frames in totals.items():
        if key not in record.streams and key not in names:
            raise UsageError(f"{record.id} is shifted in {key}, which it no longer has. Take that shift back first.")
        if abs(frames) >= record.frames:
            raise UsageError(f"{record.id} has {record.frames} rows, so a shift of {key} by {frames} would leave none.")


def write_shifted(storage: Storage, run: str, record: Record, totals: dict[str, int]) -> tuple[Record, pa.Table]:
    """The table is given back unwritten, since the labels go into it."""
    table, crcs = unshifted_table(storage, record), unshifted_crcs(storage, record)
    require_fit(record, table.column_names, totals)
    revision, files = layout.new_revision(record.id, run), dict[str, FileSum]()
    arrays, beside = f"{layout.ARRAYS}/{revision}", f"{layout.SIGNALS}/{revision}"

    def put(path: str, data: bytes) -> str:
        storage.create(path, data)
        files[path] = FileSum(len(data), layout.checksum(data))
        return path

    put(f"{arrays}/zarr.json", ZARR_GROUP)
    streams = {}
    for name, stored in record.streams.items():
        order = spans.shifted_rows(record.frames, totals.get(name, 0))
        if name in totals and name not in crcs:
            crcs[name] = StoredPictures(storage, record, name).crcs_of_rows()
        is_recut = totals.get(name, 0) != record.shift_of(name)
        pictures = StoredPictures(storage, record, name, crcs[name][order] if is_recut else None)
        rows = table[columns.source_index(name)].to_numpy()[order]
        streams[name] = write_chunks(
            put, f"{arrays}/{name}", pictures.chunks(rows), record.keys[name].kind, record.frames, stored
        )[0]
    signals = {
        name: put(f"{beside}/{name}.parquet", read_file(storage, record, path)) for name, path in record.signals.items()
    }
    before = record.unshifted or Unshifted({}, "", "", record.findings, record.segments, record.held_out)
    unshifted = None
    if totals:
        packets = pa.table({name: values for name, values in crcs.items() if name in totals})
        unshifted = msgspec.structs.replace(
            before,
            totals=totals,
            table=put(f"{beside}/unshifted/table.parquet", columns.encode_table(table)),
            packets=put(f"{beside}/unshifted/packets.parquet", columns.encode_table(packets)),
        )
    record = msgspec.structs.replace(
        record,
        arrays=arrays,
        signals=signals,
        streams=streams,
        findings=findings(record, before, totals),
        segments=segments(record, before, totals),
        held_out=held_out(record, before, totals),
        unshifted=unshifted,
    )
    for name, frames in column_shifts(record, table.column_names, totals).items():
        moved = table[name].take(spans.shifted_rows(record.frames, frames or 0))
        table = table.set_column(table.schema.get_field_index(name), table.field(name), moved)
    return msgspec.structs.replace(record, files=files), table


# MERGED from labelled_files.py: An episode's files made to agree with new labels, so that plain readers see them too.
# No picture is encoded.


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
        table = columns.without_edits(read_table(storage, record, record.table), old)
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
    keys |= {name: key for name, version in derived.items() if (key := _key_of(version[columns.VALUES]))}
    data = columns.encode_table(columns.with_edits(table, new.bad_spans, labels.spans, derived))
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
    for name in columns.added_columns(record.labels):
        if name in table.column_names or name in record.streams:
            raise UsageError(f"{record.id} has a key {name!r} from its recording, so your edits cannot add one.")
    for name, version in derived.items():
        if not version["timestamp_ns"].equals(table["timestamp_ns"]):
            raise UsageError(
                f"The derived column {name} of {record.id} was computed for rows with other times. Take it away with "
                f"`epireel label --unset {name}`, and compute it again afterwards."
            )
