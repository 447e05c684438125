"""A store as SRC: its episodes as recordings, to copy under another profile or to map."""

import os
from functools import cache, partial
from pathlib import Path
from typing import Any

import msgspec

from epireel.checks.known import findings_in
from epireel.converters.api import Recording, SourcePath, StreamSpec
from epireel.converters.pipeline.discovery import Discovery, FoundRecording, SourceEpisode
from epireel.converters.pipeline.fingerprint import LabelledRecording
from epireel.converters.recording.commit import uncommitted
from epireel.converters.writing.content import DIGEST_FIELDS
from epireel.converters.writing.draft import SHARED_FIELDS
from epireel.converters.writing.edit_log import labels_of
from epireel.converters.writing.revisions import column_files_of, unshifted_crcs, unshifted_table
from epireel.converters.writing.side_files import trimmed_for
from epireel.converters.writing.spec import StoredSpec
from epireel.converters.writing.stored_pictures import StoredPictures
from epireel.readers.episode import Episode
from epireel.readers.opened import OpenStore
from epireel.readers.store import Store
from epireel.schema import columns, layout
from epireel.schema.errors import DamageError, StoreError
from epireel.schema.findings import Findings
from epireel.schema.record import Record
from epireel.schema.storage import Storage


def is_same_store(one: Storage, other: Storage) -> bool:
    return one.name == other.name or (not one.remote and os.path.realpath(one.name) == os.path.realpath(other.name))


def add_store(discovery: Discovery, store: Store) -> None:
    storage = store.storage
    if not len(store):
        discovery.failures[storage.name] = "The selection has no episodes."
    discovery.failures |= {storage.where(path): str(error) for path, error in store.opened.unreadable.items()}
    discovery.notices += uncommitted(storage)
    try:
        found = findings_in(store.opened.members[0]).findings
    except DamageError as error:
        found = Findings()
        discovery.notices.append(str(error))
    chosen: list[Record] = []
    trimmed = cache(partial(trimmed_for, storage, chosen))  # first called after this loop, and only if one is copied
    for episode in store:
        try:
            record = episode.record
        except StoreError as error:
            discovery.failures[episode.id] = str(error)
            continue
        chosen.append(record)
        with_log = msgspec.structs.replace(record, labels=labels_of(record))
        own = _findings_of(record, found)
        as_it_reads = partial(_labelled, storage, episode.row, with_log, own)
        discovery.recordings.append(
            FoundRecording(
                id=episode.id,
                source=record.source,
                origin=SourcePath(f"{episode.id} of {storage.name}"),
                prepare=partial(_as_converted, storage, episode.row, record.mapped_digest),
                source_path=record.source_path,
                from_store=SourceEpisode(
                    storage, with_log, column_files_of(storage, record), trimmed, as_it_reads, own
                ),
            )
        )


def _findings_of(record: Record, found: Findings) -> Findings | None:
    if (checked := found.episodes.get(record.id)) is None:
        return None
    return Findings({record.id: checked.moved_to(record)}, {name: found.groups[name] for name in checked.groups})


def _as_converted(storage: Storage, row: dict[str, Any], mapped_digest: str | None, options: object) -> Recording:
    """For a copy. Its shifts come as labels, so that the copy can undo them too."""
    describe = partial(_describe, storage, row, False)
    shaped_by = {"episode": row["fingerprint"]} | ({"rows": mapped_digest} if mapped_digest else {})
    return Recording(describe=describe, shaped_by=shaped_by, source_folder=row["source_folder"])


def _labelled(storage: Storage, row: dict[str, Any], record: Record, found: Findings | None) -> LabelledRecording:
    """For a mapping. New findings count as new labels, since only the mapping can tell their rows."""
    findings = [found.episodes[record.id].findings] if found else []
    copy, rows = _as_converted(storage, row, None, None), [record.mapped_digest] if record.mapped_digest else []
    return LabelledRecording(
        describe=partial(_describe, storage, row, True),
        as_converted=partial(copy.describe, {}),
        shaped_by=copy.shaped_by,
        source_folder=copy.source_folder,
        labels=layout.checksum(
            msgspec.json.encode([record.labels, record.findings, record.recording, *rows, *findings])
        ),
        record=record,
        row=row,
    )


def _describe(storage: Storage, row: dict[str, Any], is_labelled: bool, paths: dict[str, Path]) -> StoredSpec:
    """With its shifts and its derived columns, or else as it was converted."""
    episode = Episode(OpenStore(storage, {}), row)
    record = episode.record if is_labelled else episode.record.as_converted()
    with episode.explaining_errors():
        table = episode.table if is_labelled else unshifted_table(storage, record)
        crcs = {} if is_labelled else unshifted_crcs(storage, record)
        pictures = {name: StoredPictures(storage, record, name, crcs.get(name)) for name in record.streams}
    described = {name: getattr(record, name) for name in SHARED_FIELDS}
    # What the first conversion recorded about the originals, which `verify --against` needs.
    origin = record.decisions.get("from_store") or {
        "options": record.options,
        "files": msgspec.to_builtins(record.fingerprint.files),
    }
    described["decisions"] = record.decisions | {"from_store": origin | {"lineage": record.lineage}}
    ours = {*columns.COMMON.names, *map(columns.source_index, record.streams)}
    streams = {}
    for name, stored in record.streams.items():
        rows, is_shifted = table[columns.source_index(name)].to_numpy(), is_labelled and record.shift_of(name)
        streams[name] = StreamSpec(pictures[name], rows, record.keys[name].kind, None if is_shifted else stored.clock)
    # A plain copy may be a backup, so it shares no file.
    chunks = (record.chunk_path(name, n) for name, each in record.streams.items() for n in range(len(each.chunks)))
    shared = [*chunks, *record.signals.values()] if is_labelled and not storage.remote else []
    return StoredSpec(
        **described,
        state_vector=record.state,
        action_vector=record.action,
        timestamps_ns=episode.column("timestamp_ns"),
        state=episode.column("state"),
        state_valid=episode.column("state_valid"),
        action=episode.column("action"),
        action_valid=episode.column("action_valid"),
        streams=streams,
        columns={name: table[name] for name in table.column_names if name not in ours},
        precise_columns=frozenset(name for name, key in record.keys.items() if key.dtype == "float64"),
        column_spaces={name: key.space for name, key in record.keys.items() if key.space},
        signals={name: episode.signal(name) for name in record.signals},
        mapping=record.mapping,
        digests={name: value for name in DIGEST_FIELDS if record.mapping and (value := getattr(record, name))},
        shared_files={record.files[path].sha256: storage.where(path) for path in shared},
    )
