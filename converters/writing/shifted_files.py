"""An episode's files under a fresh revision, with its keys shifted.

A shift always starts from the episode as it was converted, which the new files keep. So it can be taken back exactly.
"""

from collections.abc import Mapping

import msgspec
import pyarrow as pa

from epireel.converters.writing import followers
from epireel.converters.writing.stored_pictures import StoredPictures
from epireel.converters.writing.stream_writer import write_chunks
from epireel.converters.writing.writer import ZARR_GROUP
from epireel.schema import columns, layout, shifts
from epireel.schema.edited import without_edits
from epireel.schema.errors import UsageError
from epireel.schema.files import read_file, read_table
from epireel.schema.record import FileSum, Record, Unshifted
from epireel.schema.spans import Array
from epireel.schema.storage import Storage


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
        order = shifts.shifted_rows(record.frames, totals.get(name, 0))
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
        findings=followers.findings(record, before, totals),
        segments=followers.segments(record, before, totals),
        held_out=followers.held_out(record, before, totals),
        unshifted=unshifted,
    )
    for name, frames in followers.column_shifts(record, table.column_names, totals).items():
        moved = table[name].take(shifts.shifted_rows(record.frames, frames or 0))
        table = table.set_column(table.schema.get_field_index(name), table.field(name), moved)
    return msgspec.structs.replace(record, files=files), table
