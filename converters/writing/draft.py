"""An EpisodeSpec, checked and with its defaults filled in, as the writer takes it. A source may get anything wrong."""

import math
import numbers
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from epireel.converters.formats.paths import require_rows
from epireel.converters.formats.pictures import Pictures
from epireel.converters.formats.times import require_nanoseconds, require_signal_nanoseconds, times_from_rate
from epireel.converters.writing.spec import EpisodeSpec, StoredSpec, StreamSpec
from epireel.schema import columns, jsontext, layout, limits
from epireel.schema.errors import SourceError
from epireel.schema.record import PICTURE_KINDS, SIXTEEN_BIT_KINDS, Description, Key, Request, Span, Vector, spans_where
from epireel.schema.spaces import qualify_spaces
from epireel.schema.spans import Array, finite_rows
from epireel.schema.times import measured_rate, without_strays

UNUSUAL_VIDEO = "unusual_video"
"""The decision that lists, for each stream, what is unusual about its video. `--repair` compares it."""

_LONGEST_NAME = 200

SHARED_FIELDS = [
    name
    for name in Description.__struct_fields__
    if name not in ("source", "source_folder", "source_path", "state", "action", "mapping")
]
"""The fields that an EpisodeSpec and a Description have in common."""


@dataclass(frozen=True)
class StreamDraft:
    pictures: Pictures
    rows: Array
    kind: str
    clock: str | None
    kept: range | None = None
    """For a cut, the frames that belong to it."""


@dataclass(frozen=True)
class Draft:
    description: Description
    table: pa.Table
    """Its mask is still to be filled in."""
    keys: dict[str, Key]
    streams: dict[str, StreamDraft]
    signals: dict[str, pa.Table]
    digests: Mapping[str, str] = field(default_factory=dict)
    """For a mapped episode, those of its source's own values, so that it is one recording under any mapping."""
    shared_files: Mapping[str, str] = field(default_factory=dict)
    """As in `EpisodeFiles.shared`."""
    needs_a_rate: bool = False
    """Its source gave none, so its times are only placeholders."""

    @property
    def has_no_clock(self) -> bool:
        return has_no_clock(self.description)


def has_no_clock(description: Description) -> bool:
    """Its rate is at most what a converter has assumed. One that a user has given for it counts as its own."""
    steps = description.mapping.steps if description.mapping else []
    is_given = any("recorded_fps" in step["rule"] for step in steps)
    return description.clock == "frame_rate" and description.declared_fps is None and not is_given


def make_draft(spec: EpisodeSpec, episode_id: str, defaults: Mapping[str, str]) -> Draft:
    """`defaults` has the `source` and the `source_folder`, and the `recording` for a spec that names none."""
    require_stream_names(spec.streams)
    streams = {name: _stream(name, stream) for name, stream in spec.streams.items()}
    own = {name: as_column(f"The column {name}", values) for name, values in spec.columns.items()}
    signals = {name: as_signal(name, table) for name, table in spec.signals.items()}
    state, action = as_vectors("state", spec.state), as_vectors("action", spec.action)
    given = {"timestamps_ns": spec.timestamps_ns, "state": state, "action": action}
    count = _row_count([*given.items(), *((name, each.rows) for name, each in streams.items()), *own.items()])
    times, fps, is_stray = _times(spec, count, signals)
    state_vector = _vector("state", spec.state_vector, state, defaults["source"])
    action_vector = _vector("action", spec.action_vector, action, defaults["source"])
    state = np.zeros((count, len(state_vector.names)), np.float32) if state is None else state
    action = np.full((count, len(action_vector.names)), np.nan, np.float32) if action is None else action
    common = _common_columns(spec, episode_id, times, state, action)
    findings, notes = _lost_frames(spec, streams)
    if is_stray.any():
        findings += spans_where(is_stray, "stray_timestamp")
        notes.append(
            f"{is_stray.sum()} of its timestamps are far from the others, first that of row {is_stray.argmax()}. "
            "Their rows are bad."
        )
    if spec.state_valid is None:
        findings += spans_where(~finite_rows(state), "state_not_finite")
    sent = [] if spec.state is None else ["state"]
    sent += [name for name, stream in streams.items() if stream.kind not in SIXTEEN_BIT_KINDS]
    fields = {**defaults, **{name: value for name in SHARED_FIELDS if (value := getattr(spec, name)) is not None}}
    fields |= {"fps": fps, "state": state_vector, "action": action_vector}
    fields |= {"findings": [*spec.findings, *findings], "notes": [*spec.notes, *notes]}
    stored_names = _stored_names(own, streams)
    fields["original_keys"] = {**spec.original_keys, **{new: old for old, new in stored_names.items() if new != old}}
    fields.setdefault("clock", "frame_rate" if spec.timestamps_ns is None else "recorded")
    fields.setdefault("request", Request({name: name for name in sent}))
    description = _description(_with_unusual_video(fields, streams))
    description = qualify_spaces(description, episode_id)
    table, keys = _table(common, spec, description, streams, own, stored_names)
    if isinstance(spec, StoredSpec):
        description = msgspec.structs.replace(description, mapping=spec.mapping)
        return Draft(description, table, keys, streams, signals, spec.digests, spec.shared_files)
    return Draft(description, table, keys, streams, signals)


def _common_columns(spec: EpisodeSpec, episode_id: str, times: Array, state: Array, action: Array) -> pa.Table:
    count = len(times)
    has_action = np.asarray(~np.isnan(action).all(axis=1))
    state_valid = _valid_flags("state", spec.state_valid, np.isfinite(state) & (spec.state is not None))
    common = {
        "episode": pa.repeat(episode_id, count),
        "frame_index": pa.array(np.arange(count)),
        "timestamp_ns": pa.array(times),
        "state": columns.from_numpy(state),
        "state_valid": columns.from_numpy(state_valid),
        "action": columns.from_numpy(action, has_action),
        "action_valid": pa.array(_valid_flags("action", spec.action_valid, has_action & finite_rows(action))),
        "bad": pa.repeat(False, count),
        "bad_reasons": pa.nulls(count, columns.COMMON.field("bad_reasons").type),
    }
    return pa.table(common, schema=columns.COMMON)


def _with_unusual_video(fields: dict[str, Any], streams: Mapping[str, StreamDraft]) -> dict[str, Any]:
    """A description's fields, with findings, notes and a decision for what is unusual about the streams' video."""
    findings, notes = list(fields["findings"]), list(fields["notes"])
    kinds = dict(fields["decisions"].get(UNUSUAL_VIDEO, {}))  # a copy starts with those of its original
    for name, stream in streams.items():
        for unusual in stream.pictures.anomalies:
            kinds[name] = [*kinds.get(name, []), unusual.kind]
            if unusual.note:
                notes.append(f"{stream.pictures.name} {unusual.note}")
            findings += spans_where(np.isin(stream.rows, unusual.unreadable), f"{name}_unreadable")
            findings += spans_where(np.isin(stream.rows, unusual.damaged), f"{name}_damaged")
    decisions = {**fields["decisions"], UNUSUAL_VIDEO: kinds} if kinds else fields["decisions"]
    return fields | {"findings": findings, "notes": notes, "decisions": decisions}


def _description(fields: dict[str, Any]) -> Description:
    try:
        plain = msgspec.to_builtins(fields, enc_hook=jsontext.strict, builtin_types=[bytes])
        return msgspec.convert(jsontext.strict(plain), Description)
    except (msgspec.ValidationError, TypeError) as error:
        raise SourceError(f"The episode's description is invalid: {error}.") from None


def require_stream_names(names: Collection[str]) -> None:
    for name in names:
        require_name(name)
        if (column := columns.source_index(name)) in names:
            raise SourceError(f"{column!r} cannot be the name of a stream, since {name} needs it for a column.")


def require_name(name: str) -> None:
    if (
        not isinstance(name, str)
        or "/" in name
        or len(name) > _LONGEST_NAME
        or not layout.stays_inside(name)
        or name == "zarr.json"
        or name in columns.COMMON.names
    ):
        raise SourceError(
            f"{name!r} cannot be the name of a stream or a signal. Use up to {_LONGEST_NAME} ASCII letters, digits, "
            f"_, . and -. These names are reserved: {', '.join(columns.COMMON.names)}."
        )


def _stream(name: str, spec: StreamSpec) -> StreamDraft:
    pictures = spec.pictures
    rows = pictures.usual_rows() if spec.rows is None else np.asarray(spec.rows)
    kind = spec.kind or ("depth" if pictures.coding.is_depth else "rgb")
    if kind not in PICTURE_KINDS or (kind in SIXTEEN_BIT_KINDS) != pictures.coding.is_depth:
        raise SourceError(f"{pictures.name} has {pictures.coding.pixel_format} pixels, so its kind cannot be {kind}.")
    if rows.ndim != 1 or rows.dtype.kind not in "iu" or ((rows < 0) | (rows >= pictures.count)).any():
        raise SourceError(f"The rows of {name} must be frame numbers, from 0 to {pictures.count - 1}.")
    return StreamDraft(pictures, rows.astype(np.int64), kind, spec.clock)


def _lost_frames(spec: EpisodeSpec, streams: dict[str, StreamDraft]) -> tuple[list[Span], list[str]]:
    """Findings and notes for missing images. A source that pairs frames with rows itself reports its own."""
    findings, notes = [], []
    for name, stream in streams.items():
        is_lost = stream.rows != np.arange(len(stream.rows))
        if spec.streams[name].rows is None and is_lost.any():
            findings += spans_where(is_lost, f"{name}_lost")
            notes.append(f"{is_lost.sum()} of the images of {name} are empty or broken. Their rows are bad.")
    return findings, notes


def as_column(title: str, values: Any) -> pa.Array | pa.ChunkedArray:
    try:
        if isinstance(values, pa.Array | pa.ChunkedArray):
            return values
        if not hasattr(values, "__array__"):
            return pa.array(list(values))
        array = np.asarray(_unmasked(values))
        return columns.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))
    except (pa.ArrowException, TypeError, ValueError, IndexError, OverflowError) as error:
        raise SourceError(f"{title} must have a value of one type for each row: {error}.") from None


def _unmasked(values: Any) -> Any:
    return values.astype(np.float64).filled(np.nan) if np.ma.is_masked(values) else values


def as_signal(name: str, table: Any) -> pa.Table:
    require_name(name)
    if not isinstance(table, pa.Table) and hasattr(table, "items"):
        parts = {str(key): as_column(f"{key} of the signal {name}", values) for key, values in table.items()}
        if len(set(map(len, parts.values()))) > 1:
            raise SourceError(f"The signal {name} has arrays of different lengths.")
        table = pa.table(parts)
    if not isinstance(table, pa.Table):
        raise SourceError(f"The signal {name} must be a table or a mapping of arrays, with timestamp_ns.")
    return table


def as_vectors(name: str, values: Any) -> Array | None:
    if values is None:
        return None
    try:
        with np.errstate(over="ignore"):
            array = np.asarray(_unmasked(values), np.float32)
    except (TypeError, ValueError) as error:
        raise SourceError(f"The {name} is not numbers of one shape: {error}.") from None
    if array.ndim not in (1, 2):
        raise SourceError(f"The {name} has shape {array.shape}, and must have one vector a row.")
    return array[:, None] if array.ndim == 1 else array


def _row_count(parts: list[tuple[str, Any]]) -> int:
    lengths = [(name, len(values)) for name, values in parts if values is not None]
    if not lengths:
        raise SourceError("The episode has no stream, state, action or column.")
    if len({length for _, length in lengths}) > 1:
        raise SourceError(f"The lengths differ: {', '.join(f'{name} has {n:,} rows' for name, n in lengths)}.")
    require_rows(lengths[0][1], "The episode")
    return lengths[0][1]


def _times(spec: EpisodeSpec, count: int, signals: dict[str, pa.Table]) -> tuple[Array, float, Array]:
    """Each row's time as it was given, the rate, and which of those times are stray."""
    if isinstance(spec, StoredSpec) and spec.fps:  # a copy keeps its original's times and findings, unchecked
        return np.asarray(spec.timestamps_ns), spec.fps, np.zeros(count, bool)
    fps = spec.fps
    if fps is not None and (not isinstance(fps, numbers.Real) or not 0 < fps < math.inf):
        raise SourceError(f"fps must be a positive number, not {fps!r}.")
    if spec.timestamps_ns is not None:
        times = np.asarray(spec.timestamps_ns)
    elif fps:
        times = times_from_rate(count, fps)
    else:
        raise SourceError("The episode needs fps or timestamps_ns. If its recording has no clock, give --recorded-fps.")
    if times.ndim != 1 or times.dtype.kind not in "iu":
        raise SourceError(f"timestamps_ns must be integer nanoseconds, not {times.dtype} of shape {times.shape}.")
    times = times.astype(np.int64)
    steady, stated = without_strays(times), fps or spec.declared_fps
    if not spec.trusts_times:
        require_nanoseconds(steady, stated, bool(spec.streams))
    for name, table in signals.items():
        if is_timed(table) and not spec.trusts_times:
            require_signal_nanoseconds(name, table["timestamp_ns"].drop_null().to_numpy(), steady)
    if not (rate := fps or measured_rate(steady) or stated):
        raise SourceError("The timestamps span no time, so the episode needs fps too.")
    if not limits.LOWEST_FPS <= rate <= limits.HIGHEST_FPS:
        raise SourceError(
            f"{'fps gives' if fps else 'The timestamps give'} {float(rate):.6g} rows a second, and the limits are "
            f"{limits.LOWEST_FPS:g} and {limits.HIGHEST_FPS:,}."
        )
    return times, float(rate), times != steady


def is_timed(signal: pa.Table) -> bool:
    return "timestamp_ns" in signal.column_names and pa.types.is_integer(signal["timestamp_ns"].type)


def _vector(name: str, given: Vector | None, values: Array | None, source: str) -> Vector:
    width = 0 if values is None else values.shape[1]
    vector = given or Vector(f"{source}/{name}-{width}" if width else None, [f"{name}_{n}" for n in range(width)])
    if values is not None and len(vector.names) != width:
        raise SourceError(f"The {name} has {width} values, and {len(vector.names)} names.")
    return Vector(vector.space, vector.names, vector.units or [""] * len(vector.names))


def _valid_flags(name: str, given: Any, default: Array) -> Array:
    flags = default if given is None else np.asarray(given, bool)
    if flags.shape != default.shape:
        raise SourceError(f"{name}_valid has shape {flags.shape}, not {default.shape}.")
    return flags


def _stored_names(own: Collection[str], streams: Collection[str]) -> dict[str, str]:
    """For each of the source's own columns, its name in the table."""
    taken, names = {*columns.COMMON.names, *streams, *map(columns.source_index, streams)}, {}
    for own_name in own:
        name = own_name
        while name in taken or (name != own_name and name in own):
            name = f"raw_{name}"
        taken.add(name)
        names[own_name] = name
    return names


def _table(
    table: pa.Table,
    spec: EpisodeSpec,
    description: Description,
    streams: dict[str, StreamDraft],
    own: dict[str, Any],
    stored_names: dict[str, str],
) -> tuple[pa.Table, dict[str, Key]]:
    for name, stream in streams.items():
        table = table.append_column(columns.source_index(name), pa.array(stream.rows, pa.int64()))
    keys = {name: key for name in table.column_names if name != "action" and (key := columns.key_of(table[name]))}
    for name in ("state", "state_valid"):
        keys[name] = msgspec.structs.replace(keys[name], space=description.state.space)
    keys["action"] = Key("column", (len(description.action.names),), "float32", description.action.space)
    for name, absent in description.absent.items():
        if name not in ("state", "action") or max(absent, default=-1) >= keys[name].shape[0]:
            raise SourceError(f"absent must name elements of the state or the action, not {absent} of {name}.")
        keys[name] = msgspec.structs.replace(keys[name], absent=tuple(absent))
    for own_name, name in stored_names.items():
        values = own[own_name]
        table = table.append_column(name, _with_plain_lists(values))
        if key := columns.key_of(table[name], own_name in spec.precise_columns):
            keys[name] = msgspec.structs.replace(key, space=spec.column_spaces.get(own_name))
    return table, {name: keys[name] for name in table.column_names if name in keys}


def _with_plain_lists(values: Any) -> Any:
    # Even a cast to its own type corrupts a list of structs that has a field of the null type.
    return values if (kind := _plain_lists(values.type)) == values.type else values.cast(kind)


def _plain_lists(kind: pa.DataType) -> pa.DataType:
    return pa.list_(_plain_lists(kind.value_type)) if columns.is_list(kind) else kind
