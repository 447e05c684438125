"""A store as SRC, so that another profile needs no original."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from .converters.api import EpisodeSpec, Recording, SourcePath, StreamSpec
from .converters.formats.pictures import Chunks, Pictures
from .converters.pipeline.discovery import Claim, Found
from .converters.writing.draft import AS_GIVEN
from .readers.cursor import Cursor
from .readers.episode import EpisodeReader, OpenStore
from .readers.store import Selection
from .schema import columns
from .schema.errors import StoreError, UsageError
from .schema.files import read_file
from .schema.record import Labels
from .schema.spans import Array
from .schema.storage import Storage
from .schema.video.decoder import Picture
from .schema.video.index import BLOSC, JPEG, PNG
from .schema.video.remux import Chunk


def add_stores(found: Found, stores: list[Selection], out: Storage) -> None:
    for store in (member for each in stores for member in each.by_store()):
        storage = store.storage
        if storage.name == out.name or (
            not storage.remote and os.path.realpath(storage.name) == os.path.realpath(out.name)
        ):
            raise UsageError(f"{storage.name} is both SRC and --out. Convert it into another store.")
        if not len(store):
            found.failures[storage.name] = "The selection has no episodes."
        found.failures |= {storage.where(path): str(error) for path, error in store.opened.unreadable.items()}
        for data in store:
            recording = Recording(
                describe=partial(_describe, storage, data.row), shaped_by={"episode": data.row["fingerprint"]}
            )
            try:
                marks = [span for span in data.bad if span not in data.record.findings]
            except StoreError as error:
                found.failures[data.id] = str(error)
                continue
            labels = Labels(data.row["task"], data.row["outcome"], marks_from_convert=marks)
            origin = SourcePath(f"{data.id} of {storage.name}")
            found.claims.append(
                Claim(
                    id=data.id,
                    source=data.row["source"],
                    origin=origin,
                    prepare=partial(_as_is, recording),
                    labels=labels,
                )
            )


def _as_is(recording: Recording, options: object) -> Recording:
    return recording


def _describe(storage: Storage, row: dict[str, Any], paths: dict[str, Path]) -> EpisodeSpec:
    data = EpisodeReader(OpenStore(storage, {}), row)
    record, table = data.record, data.table()
    described = {name: getattr(record, name) for name in AS_GIVEN}
    # The first conversion's account of the originals, which `verify --against` needs.
    origin = record.decisions.get("from_store") or {
        "options": record.options,
        "files": msgspec.to_builtins(record.fingerprint.files),
    }
    described["decisions"] = record.decisions | {"from_store": origin}
    ours = {*columns.COMMON.names, *map(columns.source_index, record.streams)}
    streams = {}
    for name, stored in record.streams.items():
        rows = data.column(columns.source_index(name))
        streams[name] = StreamSpec(_StoredPictures(data, name, rows), rows, record.keys[name].kind, stored.clock)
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


class _StoredPictures(Pictures):
    def __init__(self, data: EpisodeReader, stream: str, frame_of_row: Array) -> None:
        self._data, self._stream, self._frame_of_row = data, stream, frame_of_row
        self._stored = stored = data.record.streams[stream]
        self.name, self.count, self.lossy = stored.source_file, stored.source_frames, stored.lossy
        self.coding = data.index(stream, 0).coding
        self.seeks_fast = data.record.profile == "seek" or self.coding.is_depth or stored.codec in (JPEG, PNG)

    def decode(self, frames: Array) -> Iterator[Picture]:
        shown, first_rows = np.unique(self._frame_of_row, return_index=True)
        rows = first_rows[np.searchsorted(shown, frames)].tolist()
        # Never closed: the encoder retimes these frames, so their decoder must not serve anyone else.
        return map(Cursor(self._data, self._stream, [rows], is_long=True).picture, rows)

    def copy(self, rows: Array) -> Chunks | None:
        return None if self._stored.codec == BLOSC else Chunks(self._stored.chunk_rows, self._chunks())

    def _chunks(self) -> Iterator[Chunk]:
        record = self._data.record
        for number, place in enumerate(self._stored.chunks):
            with self._data.explaining_errors():
                data = read_file(self._data.store.storage, record, record.chunk_path(self._stream, number))
            yield Chunk(data, self._data.index(self._stream, number), place)
