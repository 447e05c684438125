"""A store as SRC, so that another profile needs no original."""

import os
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import msgspec

from epireel.converters.api import EpisodeSpec, Recording, SourcePath, StreamSpec
from epireel.converters.pipeline.discovery import Claim, Found, Stored
from epireel.converters.pipeline.kinship import copy_of
from epireel.converters.writing.draft import AS_GIVEN
from epireel.converters.writing.edits import logged
from epireel.converters.writing.labelled_files import versions_of
from epireel.converters.writing.shifted_files import unshifted_crcs, unshifted_table
from epireel.converters.writing.stored_pictures import StoredPictures
from epireel.converters.writing.trimming import trimmed_for
from epireel.readers.episode import Episode, OpenStore
from epireel.readers.store import Store
from epireel.schema import columns
from epireel.schema.errors import StoreError, UsageError
from epireel.schema.record import Record
from epireel.schema.storage import Storage


def add_stores(found: Found, stores: list[Store], out: Storage) -> None:
    for store in (member for each in stores for member in each.by_store()):
        storage = store.storage
        if storage.name == out.name or (
            not storage.remote and os.path.realpath(storage.name) == os.path.realpath(out.name)
        ):
            raise UsageError(f"{storage.name} is both SRC and --out. Convert it into another store.")
        if not len(store):
            found.failures[storage.name] = "The selection has no episodes."
        found.failures |= {storage.where(path): str(error) for path, error in store.opened.unreadable.items()}
        chosen: list[Record] = []
        trimmed = cache(partial(trimmed_for, storage, chosen))  # called when all are chosen, if one is copied
        for data in store:
            try:
                record = data.record
            except StoreError as error:
                found.failures[data.id] = str(error)
                continue
            chosen.append(record)
            recording = copy_of(data.row["fingerprint"], partial(_describe, storage, data.row))
            versions = versions_of(storage, record)
            found.claims.append(
                Claim(
                    id=data.id,
                    source=record.source,
                    origin=SourcePath(f"{data.id} of {storage.name}"),
                    prepare=partial(_as_is, replace(recording, source_folder=record.source_folder)),
                    source_path=record.source_path,
                    stored=Stored(
                        logged(record),
                        versions,
                        record.lineage,
                        record.options,
                        record.frames,
                        record.fps,
                        record.lossy,
                        storage,
                        record.side_files,
                        trimmed,
                    ),
                )
            )


def _as_is(recording: Recording, options: object) -> Recording:
    return recording


def _describe(storage: Storage, row: dict[str, Any], paths: dict[str, Path]) -> EpisodeSpec:
    """As it was converted. Its shifts come as labels, so the copy can take them back too."""
    data = Episode(OpenStore(storage, {}), row)
    record = data.record.as_converted()
    with data.explaining_errors():
        table = unshifted_table(storage, record)
        crcs = unshifted_crcs(storage, record)
        pictures = {name: StoredPictures(storage, record, name, crcs.get(name)) for name in record.streams}
    described = {name: getattr(record, name) for name in AS_GIVEN}
    # The first conversion's account of the originals, which `verify --against` needs.
    origin = record.decisions.get("from_store") or {
        "options": record.options,
        "files": msgspec.to_builtins(record.fingerprint.files),
    }
    described["decisions"] = record.decisions | {"from_store": origin | {"lineage": record.lineage}}
    ours = {*columns.COMMON.names, *map(columns.source_index, record.streams)}
    streams = {}
    for name, stored in record.streams.items():
        rows = table[columns.source_index(name)].to_numpy()
        streams[name] = StreamSpec(pictures[name], rows, record.keys[name].kind, stored.clock)
    return EpisodeSpec(
        **described,
        state_vector=record.state,
        action_vector=record.action,
        timestamps_ns=data.column("timestamp_ns"),
        state=data.column("state"),
        state_valid=data.column("state_valid"),
        action=data.column("action"),
        action_valid=data.column("action_valid"),
        streams=streams,
        columns={name: table[name] for name in table.column_names if name not in ours},
        precise_columns=frozenset(name for name, key in record.keys.items() if key.dtype == "float64"),
        column_spaces={name: key.space for name, key in record.keys.items() if key.space},
        signals={name: data.signal(name) for name in record.signals},
    )
