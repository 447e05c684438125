"""The one writer: a described episode into data files under a fresh revision. It commits nothing."""

from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from ...schema import FORMAT_VERSION, VERSION, columns, jsontext, layout, spans
from ...schema.errors import SourceError, StoreError
from ...schema.record import Description, FileSum, Fingerprint, Key, Labels, Record, StoredStream
from ...schema.storage import Storage
from ...schema.video.index import BLOSC
from .options import Options
from .spec import EpisodeSpec
from .stream_writer import write_stream

ZARR_GROUP = b'{"zarr_format": 3, "node_type": "group", "attributes": {}}\n'
_INTRINSICS = {"fx", "fy", "ppx", "ppy", "width", "height"}


def write_episode(
    storage: Storage,
    run: str,
    episode_id: str,
    spec: EpisodeSpec,
    options: Options,
    fingerprint: Fingerprint,
    labels: Labels,
) -> Record:
    for name in (*spec.streams, *spec.signals):
        if "/" in name or not layout.stays_inside(name) or name == "zarr.json" or name in columns.COMMON.names:
            raise SourceError(f"{name!r} cannot be the name of a stream or a signal.")
    revision = layout.new_revision(episode_id, run)
    arrays, table_path = f"{layout.ARRAYS}/{revision}", f"{layout.TABLES}/{revision}.parquet"
    signals = {name: f"{layout.SIGNALS}/{revision}/{name}.parquet" for name in spec.signals}
    files: dict[str, FileSum] = {}

    def put(path: str, data: bytes) -> None:
        storage.create(path, data)
        files[path] = FileSum(len(data), layout.checksum(data))

    description = _resized(spec.description, options.resize)
    table, column_keys = _table(episode_id, spec)
    try:
        put(f"{arrays}/zarr.json", ZARR_GROUP)
        streams = {
            name: write_stream(put, f"{arrays}/{name}", stream, options, description.fps)
            for name, stream in spec.streams.items()
        }
        put(table_path, columns.encode_table(columns.with_mask(table, [*description.findings, *labels.marks])))
        for name, path in signals.items():
            put(path, columns.encode_table(spec.signals[name]))
    except Exception:
        # The sweep would get them too, but a full disk needs the room for the next episode.
        for path in (arrays, table_path, f"{layout.SIGNALS}/{revision}"):
            with suppress(StoreError):
                storage.delete(path)
        raise
    described = jsontext.strict(msgspec.to_builtins(description, enc_hook=jsontext.strict, builtin_types=[bytes]))
    return Record(
        **msgspec.structs.asdict(msgspec.convert(described, Description)),
        format_version=FORMAT_VERSION,
        writer=f"epireel {VERSION}",
        requires=[],
        id=episode_id,
        frames=len(table),
        profile=_profile(options, [stored for _, stored in streams.values()]),
        options=options.recorded(),
        fingerprint=fingerprint,
        labels=labels,
        keys={name: key for name, (key, _) in streams.items()} | column_keys,
        streams={name: stored for name, (_, stored) in streams.items()},
        no_action=spans.as_pairs(spans.runs(~table["action_valid"].to_numpy())),
        arrays=arrays,
        table=table_path,
        signals=signals,
        files=files,
    )


def _profile(options: Options, streams: list[StoredStream]) -> str:
    """Copying a lossy store's chunks does not make them exact."""
    if options.profile != "exact" or not any(stream.lossy for stream in streams):
        return options.profile
    return "raw" if all(stream.codec == BLOSC for stream in streams) else "seek"


def _table(episode_id: str, spec: EpisodeSpec) -> tuple[Any, dict[str, Key]]:
    rows, described = len(spec.timestamps_ns), spec.description
    action = np.full((rows, len(described.action.names)), np.nan) if spec.action is None else spec.action
    with np.errstate(over="ignore"):
        common = {
            "episode": pa.repeat(episode_id, rows),
            "frame_index": pa.array(np.arange(rows)),
            "timestamp_ns": pa.array(spec.timestamps_ns),
            "state": columns.from_numpy(spec.state.astype(np.float32)),
            "state_valid": columns.from_numpy(spec.state_valid),
            "action": columns.from_numpy(action.astype(np.float32), np.asarray(~np.isnan(action).all(axis=1))),
            "action_valid": pa.array(np.zeros(rows, bool) if spec.action_valid is None else spec.action_valid),
            "bad": pa.repeat(False, rows),
            "bad_reasons": pa.nulls(rows, columns.COMMON.field("bad_reasons").type),
        }
    table = pa.table(common, schema=columns.COMMON)
    for name, stream in spec.streams.items():
        table = table.append_column(columns.source_index(name), pa.array(stream.rows, pa.int64()))
    keys = {name: key for name in table.column_names if name != "action" and (key := columns.key_of(table[name]))}
    for name in ("state", "state_valid"):
        keys[name] = msgspec.structs.replace(keys[name], space=described.state.space)
    keys["action"] = Key("column", action.shape[1:], "float32", described.action.space)
    ours = {*table.column_names, *spec.streams}
    for own_name, values in spec.columns.items():
        name = own_name
        while name in ours or (name != own_name and name in spec.columns):
            name = f"raw_{name}"
        ours.add(name)
        table = table.append_column(name, values.cast(_plain_lists(values.type)))
        if key := columns.key_of(table[name], own_name in spec.time_columns):
            keys[name] = msgspec.structs.replace(key, space=spec.column_spaces.get(own_name))
    return table, {name: keys[name] for name in table.column_names if name in keys}


def _plain_lists(kind: Any) -> Any:
    return pa.list_(_plain_lists(kind.value_type)) if columns.is_list(kind) else kind


def _resized(description: Description, size: tuple[int, int] | None) -> Description:
    if size is None:
        return description
    decisions = description.decisions | {"resize": {"height": size[0], "width": size[1], "depth": "nearest"}}
    return msgspec.structs.replace(
        description, calibration=_scaled(description.calibration, *size), decisions=decisions
    )


def _scaled(value: Any, height: int, width: int) -> Any:
    """The calibration, with every set of intrinsics in it scaled. Pixel centres lie at whole coordinates."""
    if isinstance(value, list):
        return [_scaled(item, height, width) for item in value]
    if not isinstance(value, dict):
        return value
    if not value.keys() >= _INTRINSICS:
        return {key: _scaled(item, height, width) for key, item in value.items()}
    try:
        across, down = width / value["width"], height / value["height"]
        centre = {"ppx": (value["ppx"] + 0.5) * across - 0.5, "ppy": (value["ppy"] + 0.5) * down - 0.5}
        return value | centre | {"fx": value["fx"] * across, "fy": value["fy"] * down, "width": width, "height": height}
    except (TypeError, ZeroDivisionError):
        raise SourceError(f"The calibration's intrinsics cannot be scaled: {value}.") from None
