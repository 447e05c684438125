"""An episode's next revision: its files written again to agree with new labels, so that plain readers see them too.

Most labels change only the record, or the record and the table. A shift writes all of the episode's files again, with
the same packets cut into new chunks. It always starts from the episode as it was converted, which the new files keep,
so it can be undone exactly. No picture is ever encoded.
"""

import time
from collections.abc import Callable, Collection, Mapping
from fnmatch import fnmatchcase
from glob import escape
from typing import Any

import pyarrow as pa
from msgspec.structs import replace

from epireel.converters.writing import edit_log
from epireel.converters.writing.edit_log import ColumnFiles
from epireel.converters.writing.stored_pictures import StoredPictures
from epireel.converters.writing.transaction import Transaction
from epireel.converters.writing.writer import ZARR_GROUP, EpisodeFiles, write_chunks
from epireel.schema import columns, layout, spans
from epireel.schema.errors import DamageError, MissingFileError, StoreError, UsageError
from epireel.schema.files import read_file, read_table
from epireel.schema.migrations.records import has_outdated_mask
from epireel.schema.record import DOUBTFUL_PAIRING, Key, Labels, Record, Requirement, Span, Unshifted, to_fields
from epireel.schema.snapshot import read_record
from epireel.schema.spans import Array
from epireel.schema.storage import Storage

_STREAM_FAULTS = ("lost", "gap", "ended", "damaged", "unreadable")

Change = Callable[[Record, int], Labels]
"""Gives an episode's new labels. It gets the record, and a time for its edits that is later than all in the log."""


def relabel(
    writing: Transaction, episode_id: str, change: Change, column_files: ColumnFiles, more_fields: Mapping[str, str]
) -> bool:
    """Commit one episode's new labels, and further fields of its record. Says whether a reader would notice."""
    record = record_to_edit(writing, episode_id)
    labels = change(record, edit_log.next_time(record.labels, time.time_ns()))
    is_noticed = has_outdated_mask(record) or edit_log.effect(labels) != edit_log.effect(record.labels)
    if more_fields or labels != record.labels or has_outdated_mask(record):
        own = column_files_of(writing.storage, record)
        missing = {digest: place for digest, place in column_files.items() if digest not in own}
        fields = prepare_revision(writing, writing.stored(episode_id, "record"), labels, missing)
        writing.commit(fields | dict(more_fields), is_noticed)
    return is_noticed


def record_to_edit(writing: Transaction, episode_id: str) -> Record:
    """The episode's current record, with its complete log."""
    if not writing.holds(episode_id):
        raise UsageError(f"{episode_id} is no longer in {writing.storage.name}.")
    record = writing.read(episode_id)[0]
    return replace(record, labels=edit_log.labels_of(record))


def prepare_revision(writing: Transaction, path: str, labels: Labels, column_files: ColumnFiles) -> dict[str, Any]:
    """Write the files, and give the record to commit: the one at `path`, with the fields that this release ignores."""
    record, fields = read_record(writing.storage, path)
    before = to_fields(record)
    after = to_fields(write_labelled(writing.storage, writing.run, record, labels, column_files, writing.begin))
    changed = {name: value for name, value in after.items() if value != before[name]}
    return fields | changed | {"labels": fields["labels"] | after["labels"]}


def write_labelled(
    storage: Storage,
    run: str,
    record: Record,
    labels: Labels,
    column_files: ColumnFiles,
    begin: Callable[[], None] | None = None,
) -> Record:
    """The record with these labels. Files that must change for them are written, after a call of `begin`.

    `column_files` are stored even where the episode has them already, which repairs a damaged one.
    """
    for name in labels.fields.keys() & labels.columns.keys():
        raise UsageError(f"{name} would be both a field and a derived column of {record.id}. Remove one with --unset.")
    old, new = record.labels, _with_labels(record, labels)
    is_same = (set(new.bad_spans), labels.spans, labels.columns) == (set(record.bad_spans), old.spans, old.columns)
    if is_same and labels.totals == old.totals and not column_files and not has_outdated_mask(record):
        return new
    if begin:
        begin()
    if labels.totals != old.totals:
        shifted, table = _write_shifted(storage, run, record, labels.totals)
        new = _with_labels(shifted, labels)
    else:
        table = columns.without_edits(read_table(storage, record, record.table), old)
    files = EpisodeFiles(storage, {path: file for path, file in new.files.items() if path != record.table})
    derived = _write_derived(files, new, column_files_of(storage, record), column_files)
    _require_columns_to_fit(new, table, derived)
    keys = {name: key for name, key in record.keys.items() if name not in old.columns}
    keys |= {name: key for name, stored in derived.items() if (key := _derived_key(stored[columns.VALUES]))}
    data = columns.encode_table(columns.with_edits(table, new.bad_spans, labels.spans, derived))
    path = files.put(f"{layout.TABLES}/{layout.new_revision(record.id, run)}.parquet", data, replace=True)
    return replace(new, table=path, keys=keys, files=files.sums)


def _with_labels(record: Record, labels: Labels) -> Record:
    """`requires` makes a reader refuse the episode if it would compute another mask."""
    record = replace(record, labels=labels)
    uses = {
        Requirement.CHECK_MARKS: labels.has_check_marks,
        Requirement.DISMISSED_FINDINGS: record.open_findings != record.findings,
        Requirement.EXCLUDED: labels.excluded,
        Requirement.MOVED_MARKS: bool(record.moved_marks),
    }
    requires = [name for name in record.requires if name not in uses] + [name.value for name in uses if uses[name]]
    return replace(record, requires=requires)


def column_digest(data: bytes) -> str:
    """What the log calls a file of a derived column's values."""
    return layout.checksum(data)[:32]


def column_files_of(storage: Storage, record: Record) -> ColumnFiles:
    paths = {digest: layout.derived_path(record.arrays, digest) for digest in _logged_digests(record.labels)}
    return {digest: (storage, path) for digest, path in paths.items() if path in record.files}


def _logged_digests(labels: Labels) -> list[str]:
    return list(dict.fromkeys(str(edit.value) for edit in labels.edits if edit.kind == "column" and edit.value))


def _write_derived(files: EpisodeFiles, record: Record, own: ColumnFiles, given: ColumnFiles) -> dict[str, pa.Table]:
    """Store all values that the log names. Gives those in use, by column."""
    derived, places = dict[str, pa.Table](), {**own, **given}
    for digest in _logged_digests(record.labels):
        path = layout.derived_path(record.arrays, digest)
        names = [name for name, used in record.labels.columns.items() if used == digest]
        if not names and path in files.sums:
            continue
        if data := _read_intact(places, digest):
            derived |= dict.fromkeys(names, columns.decode_table(data))
            if path not in files.sums or digest in given:
                files.put(path, data, replace=True)  # a run that died may have left this same file
        elif names:  # lost values matter only while they are in use
            raise StoreError(
                f"{record.id}: the values of its derived column {names[0]} are lost or damaged. Compute it again, or "
                f"remove it with `epireel label --unset {names[0]}`."
            )
    return dict(sorted(derived.items()))


def _read_intact(places: ColumnFiles, digest: str) -> bytes | None:
    if digest not in places:
        return None
    place = places[digest]
    try:
        data = place if isinstance(place, bytes) else place[0].get(place[1])
    except (MissingFileError, DamageError):
        return None
    return data if column_digest(data) == digest else None


def _require_columns_to_fit(record: Record, table: pa.Table, derived: dict[str, pa.Table]) -> None:
    for name in columns.added_columns(record.labels):
        if name in table.column_names or name in record.streams:
            raise UsageError(f"{record.id} has a key {name!r} from its recording, so an edit cannot add that column.")
    for name, stored in derived.items():
        if not stored["timestamp_ns"].equals(table["timestamp_ns"]):
            raise UsageError(
                f"The derived column {name} of {record.id} was computed for rows with other times. Remove it with "
                f"`epireel label --unset {name}`, and compute it again afterwards."
            )


def _derived_key(values: pa.ChunkedArray) -> Key | None:
    """A derived column is read in the precision in which it was given."""
    kind = values.type
    while columns.is_list(kind):
        kind = kind.value_type
    return columns.key_of(values, kind == pa.float64())


def unshifted_table(storage: Storage, record: Record) -> pa.Table:
    """The table as it was converted, except for its mask."""
    if record.unshifted:
        return read_table(storage, record, record.unshifted.table)
    return columns.without_edits(read_table(storage, record, record.table), record.labels)


def unshifted_crcs(storage: Storage, record: Record) -> dict[str, Array]:
    """For each shifted stream, the CRC of the packet that each row showed before any shift."""
    table = read_table(storage, record, record.unshifted.packets) if record.unshifted else pa.table({})
    return {name: table[name].to_numpy() for name in table.column_names}


def require_shifts_to_fit(record: Record, column_names: Collection[str], totals: Mapping[str, int]) -> None:
    for key, frames in totals.items():
        if key not in record.streams and key not in column_names:
            raise UsageError(f"{record.id} has a shift of {key}, but no longer has that key. Undo that shift first.")
        if abs(frames) >= record.frames:
            raise UsageError(f"{record.id} has {record.frames} rows, so a shift of {key} by {frames} would leave none.")


def own_reasons(stream: str) -> list[str]:
    """The reasons of findings that are about this stream alone."""
    return [f"{DOUBTFUL_PAIRING}:{stream}", *(f"{stream}_{fault}" for fault in _STREAM_FAULTS)]


def owning_streams(record: Record, name: str, is_column: bool) -> list[str]:
    """The streams with which a column, or a finding's reason, moves: those with the longest pattern that matches it."""
    return owners(record.derived, {stream: record.keys[stream].kind for stream in record.streams}, name, is_column)


def owners(derived: Mapping[str, list[str]], kinds: Mapping[str, str], name: str, is_column: bool) -> list[str]:
    lengths = {}
    for stream, kind in kinds.items():
        patterns = [*derived.get(stream, []), *([f"{escape(stream)}_*"] if kind == "tactile" else [])]
        if name in ([columns.source_index(stream)] if is_column else own_reasons(stream)):
            return [stream]
        lengths[stream] = max((len(pattern) for pattern in patterns if fnmatchcase(name, pattern)), default=0)
    longest = max(lengths.values(), default=0)
    return [stream for stream, length in lengths.items() if length == longest > 0]


def column_shifts(record: Record, names: Collection[str], totals: Mapping[str, int]) -> dict[str, int | None]:
    """How far each column moves, where that is not 0. None for one whose streams move by different amounts."""
    moves: dict[str, int | None] = {}
    for name in names:
        if name not in columns.COMMON.names:
            amounts = {totals.get(key, 0) for key in owning_streams(record, name, is_column=True) or [name]}
            if amounts != {0}:
                moves[name] = amounts.pop() if len(amounts) == 1 else None
    return moves


def _write_shifted(storage: Storage, run: str, record: Record, totals: dict[str, int]) -> tuple[Record, pa.Table]:
    """The new record, and its table. That is not written yet, since the labels still go into it."""
    table, crcs = unshifted_table(storage, record), unshifted_crcs(storage, record)
    require_shifts_to_fit(record, table.column_names, totals)
    revision, files = layout.new_revision(record.id, run), EpisodeFiles(storage)
    arrays, beside = f"{layout.ARRAYS}/{revision}", f"{layout.SIGNALS}/{revision}"
    files.put(f"{arrays}/zarr.json", ZARR_GROUP)
    streams = {}
    for name, stored in record.streams.items():
        order = spans.shifted_rows(record.frames, totals.get(name, 0))
        if name in totals and name not in crcs:
            crcs[name] = StoredPictures(storage, record, name).crcs_of_rows()
        is_moved = totals.get(name, 0) != record.shift_of(name)
        pictures = StoredPictures(storage, record, name, crcs[name][order] if is_moved else None)
        chunks = pictures.chunks(table[columns.source_index(name)].to_numpy()[order])
        streams[name], _ = write_chunks(
            files, f"{arrays}/{name}", chunks, record.keys[name].kind, record.frames, stored
        )
    signals = {
        name: files.put(f"{beside}/{name}.parquet", read_file(storage, record, path))
        for name, path in record.signals.items()
    }
    converted, unshifted = record.as_converted(), None
    if totals:
        packets = pa.table({name: values for name, values in crcs.items() if name in totals})
        unshifted = Unshifted(
            totals=totals,
            table=files.put(f"{beside}/unshifted/table.parquet", columns.encode_table(table)),
            packets=files.put(f"{beside}/unshifted/packets.parquet", columns.encode_table(packets)),
            findings=converted.findings,
            segments=converted.segments,
            held_out=converted.held_out,
        )
    for name, frames in column_shifts(record, table.column_names, totals).items():
        moved = table[name].take(spans.shifted_rows(record.frames, frames or 0))
        table = table.set_column(table.schema.get_field_index(name), table.field(name), moved)
    shifted = replace(converted, arrays=arrays, signals=signals, streams=streams, unshifted=unshifted, files=files.sums)
    return _with_shifted_ranges(shifted, totals), table


def _with_shifted_ranges(record: Record, totals: Mapping[str, int]) -> Record:
    """Move the findings, segments and held-out rows of an episode as it was converted."""
    count, least, most = record.frames, min([0, *totals.values()]), max([0, *totals.values()])
    findings = []
    for span in record.findings:
        # A finding that may belong to several streams is marked for each of them.
        amounts = {totals.get(stream, 0) for stream in owning_streams(record, span.reason, is_column=False)}
        # A name alone does not prove that a finding belongs to a key, so such a finding also stays where it is.
        amounts = amounts or {0, *(frames for key, frames in totals.items() if span.reason.startswith(f"{key}_"))}
        pairs = spans.within(count, [(span.start - frames, span.stop - frames) for frames in sorted(amounts)])
        findings += [Span(*pair, span.reason) for pair in pairs]
    findings += [Span(*pair, spans.PADDING) for frames in (least, most) for pair in spans.padding(count, frames)]
    segments, held_out = record.segments, record.held_out
    if segments is not None:  # a row stays in its segment only if all that it shows comes from there
        segments = spans.within(count, [(start - least, stop - most) for start, stop in segments])
    if held_out is not None:  # rows that now show a frame of a held-out row must not be used for training either
        beside = [pair for s in held_out for pair in ((s.start - most, s.start), (s.stop, s.stop - least))]
        held_out = held_out + [Span(*pair, "guard") for pair in spans.within(count, beside)]
    return replace(record, findings=findings, segments=segments, held_out=held_out)
