"""A LeRobot episode: a row for each row of its table, with the frame or image of each camera."""

import math
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from epireel.converters.api import (
    EpisodeSpec,
    ImageFrames,
    PixelFrames,
    Recording,
    SourceError,
    Span,
    StreamSpec,
    Vector,
    VideoFile,
    doubtful_pairing,
    limits,
    nearest,
    numbers,
    remembered,
    seconds_to_ns,
    spans_where,
    vector_candidates,
    without_strays,
)
from epireel.converters.lerobot.clips import SPARE_FRAMES, SharedVideo
from epireel.converters.lerobot.episode_list import Entry
from epireel.converters.lerobot.info import ACTION, STATE, Info, vector
from epireel.converters.lerobot.rows import SUBTASKS, TABLE, listed_tasks, read_rows, read_subtasks

_EVEN_WITHIN_S = 1e-3
_JPEG, _PNG = b"\xff\xd8", b"\x89P"
_COPIED = (_JPEG, _PNG)
_DECODED = (b"BM", b"II", b"MM", b"RI")  # BMP, TIFF and WebP
_PNG_BITS = 24
"""Where a PNG's header has its bits per sample."""


@dataclass(frozen=True)
class Episode:
    """What `describe` needs to know of the dataset."""

    dataset: str
    info: Info
    entry: Entry
    shares_table: bool
    shared_videos: dict[str, SharedVideo]
    """For each camera whose file is shared."""


@dataclass(frozen=True, kw_only=True)
class EpisodeRecording(Recording):
    episode: Episode
    """It tells the reference reading which files are shared, and with which episodes."""


@dataclass
class _Paired:
    """A camera's pictures, paired with the rows."""

    stream: StreamSpec
    findings: list[Span] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    originals: pa.Array | None = None
    """The original images, if the stream does not have all that is in them."""


def describe(episode: Episode, paths: dict[str, Path]) -> EpisodeSpec:
    info, notes = episode.info, list[str]()
    table, tasks = read_rows(paths[TABLE])
    if not len(table):
        raise SourceError(f"{episode.entry.where} gives episode {episode.entry.number} no rows.")
    table = _in_order(table, notes)
    own = {name: table[name].combine_chunks() for name in table.column_names}
    rows = np.arange(len(table))
    if (frame_index := _scalars(own, "frame_index")) is not None and np.array_equal(frame_index, rows):
        del own["frame_index"]
    if (named := _scalars(own, "episode_index")) is not None and (named != episode.entry.number).any():
        notes.append(
            f"Its rows have the episode_index {named[0]:.0f}. Unless it was renumbered, this is the wrong table."
        )

    times_ns = _times_ns(own, info.fps, len(rows), notes)
    seconds = rows / info.fps if times_ns is None else times_ns / 1e9
    steady = seconds if times_ns is None else without_strays(times_ns) / 1e9
    paired, not_kept = _pictures(episode, own, paths, steady, notes)

    state_key, action_key = _vector_key(own, "state", STATE), _vector_key(own, "action", ACTION)
    state, action = _take_vectors(own, state_key, "state", notes), _take_vectors(own, action_key, "action", notes)
    # `epireel export` writes this column.
    flags = numbers(own["state_valid"], "bool") if "state_valid" in own else None
    has_flags = state is not None and flags is not None and flags.shape == state.shape and np.isfinite(state).all()
    runs = _task_runs(own, tasks, episode.entry, notes)
    if len(runs) > 1 and "task" not in own:
        own["task"] = pa.array([run.reason for run in runs for _ in range(run.start, run.stop)])
    subtasks = _add_subtasks(own, paths)
    success = _scalars(own, "next.success")
    names = {"state": state_key if state is not None else None, "action": action_key if action is not None else None}
    names |= {name: key for key, name in info.stream_names.items() if name in paired}
    row_times = {"timestamp_ns": np.round(seconds * 1e9).astype(np.int64)}
    return EpisodeSpec(
        fps=info.fps if times_ns is None else None,
        declared_fps=info.fps,
        timestamps_ns=times_ns,
        streams={name: each.stream for name, each in paired.items()},
        state=state,
        state_valid=flags if has_flags else None,
        state_vector=None if state is None else _vector(episode, "state", state_key, state.shape[1]),
        action=action,
        action_vector=None if action is None else _vector(episode, "action", action_key, action.shape[1]),
        absent=_absent(own, {"state": state, "action": action}),
        columns=own,
        precise_columns=[name for name, column in own.items() if _item_type(column.type) == pa.float64()],
        signals={
            f"{name}_originals": row_times | {"bytes": each.originals}
            for name, each in paired.items()
            if each.originals
        },
        findings=[span for each in paired.values() for span in each.findings],
        task=runs[0].reason or None,
        task_spans=runs if len(runs) > 1 else (),
        outcome=None if success is None or np.isnan(success).all() else "success" if (success > 0).any() else "failure",
        embodiment=info.robot,
        is_robot=True if info.robot else None,
        recording=_recording(episode.entry),
        decisions={"lossy_source": True} if episode.entry.fields.get("epireel/lossy") is True else {},
        features=info.features,
        original_keys={name: key for name, key in names.items() if key},
        notes=notes + [note for each in paired.values() for note in each.notes],
        not_kept=not_kept,
        source_metadata={
            "info": info.stable_fields,
            "episode": episode.entry.stable_fields,
            "tasks": tasks,
            "modality": info.modality,
            **subtasks,
        },
    )


def _vector(episode: Episode, part: str, key: str, width: int) -> Vector:
    info = episode.info
    inputs = repr((key, width, episode.dataset, info.robot, info.features.get(key), info.modality))
    return remembered(f"vector of {part}", inputs, lambda: vector(info, part, key, width, episode.dataset))


def _in_order(table: pa.Table, notes: list[str]) -> pa.Table:
    given = _scalars({name: table[name] for name in table.column_names if name == "frame_index"}, "frame_index")
    if given is None or (np.diff(given) > 0).all():
        return table
    if len(np.unique(given)) < len(given):
        notes.append("Its frame_index repeats, so the rows keep the order of the file.")
        return table
    notes.append("Its rows were out of order, and were sorted by frame_index.")
    return table.take(np.argsort(given))


def _times_ns(own: dict[str, pa.Array], fps: float, count: int, notes: list[str]) -> NDArray[Any] | None:
    """None where they are only the row's number over the rate, as they nearly always are."""
    seconds = _scalars(own, "timestamp")
    if seconds is None or np.allclose(seconds, np.arange(count) / fps, rtol=2e-7, atol=_EVEN_WITHIN_S):
        return None
    try:
        if seconds.max() > seconds.min():
            return seconds_to_ns(seconds, "Its timestamp column")
    except SourceError:
        pass
    notes.append(f"Its timestamps are not usable seconds, so times are from the nominal {fps:g} fps.")
    return None


def _vector_key(own: dict[str, pa.Array], part: str, standard: str) -> str:
    """LeRobot's own key, or else a lone one in another usual spelling."""
    if standard in own:
        return standard
    shapes = {key: values.shape[1:] for key, column in own.items() if (values := numbers(column)) is not None}
    keys = vector_candidates(part, {key: math.prod(shape) for key, shape in shapes.items() if len(shape) < 2})
    return keys[0] if len(keys) == 1 else standard


def _take_vectors(own: dict[str, pa.Array], key: str, part: str, notes: list[str]) -> NDArray[Any] | None:
    """Its column stays in `own`, unless it has the standard key and is float32, which the store holds whole."""
    values = numbers(own[key]) if key in own else None
    if values is None or values.ndim > 2 or not values.size:
        cause = f"Its {key} is not one vector a row, and stays a column" if key in own else f"It has no {key}"
        notes.append(f"{cause}, so the episode has no {part}.")
        return None
    if key not in (STATE, ACTION):
        notes.append(f"Its {key} is taken as the {part}.")
    elif _item_type(own[key].type) == pa.float32():
        del own[key]
    return values.reshape(len(values), -1)


def _absent(own: dict[str, pa.Array], vectors: dict[str, NDArray[Any] | None]) -> dict[str, list[int]]:
    """From the masks that `epireel export` writes for the elements that a robot lacks."""
    absent: dict[str, list[int]] = {}
    for part, values in vectors.items():
        mask = numbers(own[key], "bool") if (key := f"mask.{part}") in own else None
        if mask is not None and values is not None and mask.size == values.size:
            lacks = ~mask.reshape(values.shape).any(axis=0)
            absent |= {} if values[:, lacks].any() else {part: np.flatnonzero(lacks).tolist()}
    return absent


def _task_runs(own: dict[str, pa.Array], tasks: dict[int, str], entry: Entry, notes: list[str]) -> list[Span]:
    """The rows say which task is theirs. The episode's own list may hold other labels too, such as `valid`."""
    indexes, listed = _scalars(own, "task_index"), listed_tasks(entry)
    if indexes is None or not set(indexes.tolist()) <= tasks.keys():
        instead = " The first task of its entry is used." if listed else ""
        notes.append(f"Its rows name no task that the dataset lists.{instead}")
        return [Span(0, entry.length, listed[0] if listed else "")]
    runs: list[Span] = []
    for task, rows in groupby(tasks[index] for index in indexes.tolist()):
        start = runs[-1].stop if runs else 0
        runs.append(Span(start, start + len(list(rows)), task))
    if len(runs) > 1:
        notes.append("Its task changes within the episode. Each row keeps its own, and the catalog has the first.")
    return runs


def _add_subtasks(own: dict[str, pa.Array], paths: dict[str, Path]) -> dict[str, Any]:
    """Gives the rows their texts, and returns what the record keeps. An index without a text gives an empty one."""
    if SUBTASKS not in paths or (indexes := _scalars(own, "subtask_index")) is None:
        return {}
    texts = read_subtasks(paths[SUBTASKS])
    own.setdefault("subtask", pa.array([texts.get(index, "") for index in indexes.tolist()]))
    return {"subtasks": texts}


def _recording(entry: Entry) -> str | None:
    """`epireel export` says what each episode was cut from."""
    named = entry.fields.get("epireel/recording") or entry.fields.get("epireel/episode")
    return named if named and isinstance(named, str) else None


def _scalars(columns: dict[str, pa.Array], name: str) -> NDArray[Any] | None:
    """A feature of shape [1] may be a number or a list of one."""
    values = numbers(columns[name]) if name in columns else None
    return values.ravel() if values is not None and values.size == len(values) else None


def _item_type(kind: pa.DataType) -> pa.DataType:
    return _item_type(kind.value_type) if hasattr(kind, "value_type") else kind


def _pictures(
    episode: Episode, own: dict[str, pa.Array], paths: dict[str, Path], seconds: NDArray[Any], notes: list[str]
) -> tuple[dict[str, _Paired], list[str]]:
    """Takes the image columns out of `own`."""
    info, paired, not_kept = episode.info, {}, []
    for key, name in info.stream_names.items():
        if (file := f"{key}.mp4") in paths:
            table = info.depth_table(key) if info.is_depth(key) else None
            shared = episode.shared_videos.get(key)
            clip = shared.clip(episode.entry.number) if shared else None
            video = VideoFile(
                paths[file], file, length_s=clip.stop - clip.start if clip else math.inf, depth_table=table
            )
            # A clock that does not start in the video, such as Unix time, counts from its first row.
            start = seconds[0] if not 0 <= seconds[0] <= video.seconds[-1] else 0
            paired[name] = _video_stream(name, video, seconds - start, info.fps, clip.doubt if clip else None)
            not_kept += video.not_kept
            not_kept += [f"{file}: its {kind} track" for kind in shared.extent().other_tracks] if shared else []
            if table is not None and not video.is_depth:
                notes.append(f"{name} is declared as depth, but is {video.pixel_format} video. It is kept as colour.")
        elif key in own and key in info.keys_of("image"):
            paired[name] = _image_stream(name, key, own.pop(key), info.fps, info.details(key).get("depth_unit"))
        else:
            notes.append(f"Its features list the camera {key}, which no episode has.")
            continue
        stream = paired[name].stream
        paired[name].stream = replace(stream, kind=stream.kind or info.kind_of(key, stream.pictures.coding.is_depth))
    return paired, not_kept


def _video_stream(name: str, video: VideoFile, seconds: NDArray[Any], fps: float, doubt: str | None) -> _Paired:
    """`doubt` is why the frames themselves may be the wrong ones, where they were cut from a shared file."""
    paired, unexplained = _pair(name, video, seconds, fps)
    if unexplained > SPARE_FRAMES:
        doubt = doubt or "its frames and rows differ in number, and it is unknown where"
    first = 0
    if not doubt and video.skips and video.count < len(seconds):
        first, doubt = video.skips[0][0], "a frame was lost there, and its times show no gap"
    if doubt:
        paired.findings += doubtful_pairing(name, np.asarray(paired.stream.rows) >= first)
        paired.notes.append(
            f"Its rows{f' from {first} on' if first else ''} are bad, since {name} may show the pictures of other "
            f"rows: {doubt}. If you know that they are right, use "
            f"`epireel label --dismiss doubtful_pairing:{name}`."
        )
    return paired


def _pair(name: str, video: VideoFile, seconds: NDArray[Any], fps: float) -> tuple[_Paired, int]:
    """By number where the counts agree. Otherwise by time, as LeRobot reads, unless the file has another rate.

    Also gives the number of frames, too many or too few, that the times do not account for.
    """
    rows = np.arange(len(seconds))
    if video.count == len(rows):
        return _Paired(StreamSpec(video, rows)), 0
    period = float(np.median(np.diff(video.seconds))) if video.count > 1 else 1 / fps
    counts = f"{name} has {video.count:,} frames for {len(rows):,} rows."
    if abs(period * fps - 1) > 0.02 and abs(video.count - len(rows)) <= SPARE_FRAMES:
        ended = spans_where(rows >= video.count, f"{name}_ended")
        note = f"{counts} The video has another frame rate, so it is paired by number."
        return _Paired(StreamSpec(video, rows.clip(max=video.count - 1)), ended, [note]), 0
    # A file that starts late has lost its first frames, if there is room for them.
    times = video.seconds + (video.start_s if 0 < round(video.start_s / period) <= len(rows) - video.count else 0)
    frames = nearest(times, seconds)
    lacks, is_late = np.abs(times[frames] - seconds) > 0.51 * period, seconds > times[-1]
    findings = spans_where(lacks & ~is_late, f"{name}_gap") + spans_where(lacks & is_late, f"{name}_ended")
    result = (
        f"The {lacks.sum():,} rows without a frame are bad."
        if lacks.any()
        else "The extra frames are kept, but no row shows them."
    )
    step = max(period, 1 / fps)
    surplus = round((times[-1] - seconds.max()) / step)
    if round(seconds[0] / step) > SPARE_FRAMES:  # the rows were cut from a longer take, and their times say where
        surplus = min(surplus, 0)
    return _Paired(StreamSpec(video, frames), findings, [f"{counts} They are paired by time. {result}"]), abs(surplus)


def _image_stream(name: str, key: str, column: pa.Array, fps: float, unit: Any) -> _Paired:
    """JPEGs and 8-bit PNGs are copied. Depth and other formats are decoded, and stored without loss."""
    is_struct = pa.types.is_struct(column.type) and column.type.get_field_index("bytes") >= 0
    images = column.flatten()[column.type.get_field_index("bytes")] if is_struct else column
    is_binary = pa.types.is_binary(images.type) or pa.types.is_large_binary(images.type)
    if not is_binary or images.null_count == len(images):
        raise SourceError(f"The images of {key} are not in the table. epireel does not follow their paths.")

    def read(row: int) -> bytes:
        return images[row].as_py() or b""

    starts = {
        (data[:2], data[:2] == _PNG and data[_PNG_BITS:][:1] > b"\x08")
        for data in map(read, range(len(images)))
        if data
    }
    known = {start for start in starts if start[0] in _COPIED + _DECODED}
    if known in [{(start, False)} for start in _COPIED]:
        return _Paired(StreamSpec(ImageFrames(key, len(images), read, fps)))

    def pixels(row: int) -> NDArray[Any]:
        return _as_stored(_decoded(read(row), key, row), unit)

    first = _decoded(read(0), key, 0)
    frames = PixelFrames(key, (len(images), *_as_stored(first, unit).shape), pixels)
    paired = _Paired(StreamSpec(frames, kind="depth" if first.dtype.kind == "f" else None))  # floats are read as metres
    is_whole = first.dtype == np.uint8 or (first.dtype == np.uint16 and unit != "m")
    if not is_whole or first.shape[2:] == (4,):
        paired.originals = images
        what = "rounded to millimetres of 16 bits" if first.ndim == 2 else "read without its alpha channel"
        paired.notes.append(f"{name} is {what}. The original images are kept in the signal {name}_originals.")
    return paired


def _decoded(data: bytes, key: str, row: int) -> NDArray[Any]:
    import cv2

    if data.startswith(_PNG) and max(int.from_bytes(data[16:20]), int.from_bytes(data[20:24])) > limits.PICTURE_SIDE:
        raise SourceError(f"The image of {key} in row {row} is over the limit of {limits.PICTURE_SIDE} pixels a side.")
    fits = 0 < len(data) <= limits.JPEG_BYTES
    image = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED) if fits else None
    if image is None or (image.ndim == 3 and image.dtype != np.uint8):
        raise SourceError(f"The image of {key} in row {row} does not decode as 8-bit colour or as depth.")
    return np.asarray(image)


def _as_stored(image: NDArray[Any], unit: Any) -> NDArray[Any]:
    """RGB, or millimetres with 0 for no reading. Without a unit, floats are metres and integers millimetres."""
    if image.dtype == np.uint8:
        return np.ascontiguousarray(np.dstack([image] * 3) if image.ndim == 2 else image[..., 2::-1])
    is_metres = unit == "m" or (unit is None and image.dtype.kind == "f")
    millimetres = np.rint(image.astype(np.float64) * (1000 if is_metres else 1))
    return np.where((millimetres >= 0) & (millimetres <= 65535), millimetres, 0).astype(np.uint16)
