"""A React episode: row i holds view, depth and pose i, and everything tactile from i + lag."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from epireel.converters.api import (
    EpisodeSpec,
    ParquetFile,
    Request,
    SourceError,
    SourcePath,
    StreamSpec,
    Vector,
    VideoFile,
    numbers,
    seconds_to_ns,
)
from epireel.converters.react.latency import Intervals, Shift, uncut_name
from epireel.converters.react.task_folder import TABLE, Entries

NOMINAL_FPS = 30.0
FROM_TACTILE = ("tactile_", "force_")
_KINDS = {"view": "rgb", "wrist": "rgb", "tactile": "tactile", "depth": "depth"}
_POSE = ("x", "y", "z", "qx", "qy", "qz", "qw")
_TIME_COLUMN = re.compile(r"time|(^|_)(ts|t|sec|stamp)($|_)")
_ACTION_FLAGS = ("action_valid", "action_valid_left", "action_valid_right")
_WORLD_FRAME = "twm.world_frame"


def describe(
    task: SourcePath, date: str, episode: str, entries: Entries, shift: Shift, paths: dict[str, Path]
) -> EpisodeSpec:
    where = paths[TABLE]
    table = ParquetFile(where).read()
    rows = np.arange(len(table))
    if "frame_idx" in table.column_names and not np.array_equal(_numbers(table, "frame_idx", (), where), rows):
        raise SourceError(f"{where}: frame_idx does not run from 0 to {len(rows) - 1}, so rows may not match frames.")
    lag = min(shift.ours, len(rows))
    shifted = (rows + lag).clip(max=len(rows) - 1)
    videos = {Path(name).stem: _video(path, name, len(rows), where) for name, path in paths.items() if name != TABLE}
    kinds = {name: _KINDS[name.partition("_")[0]] for name in videos}
    intervals = Intervals(task, entries, shift, len(rows))
    segments, held_out = intervals.segments(), intervals.held_out()
    schema_metadata = {key.decode(errors="replace"): value for key, value in (table.schema.metadata or {}).items()}
    schema_metadata.pop("pandas", None)  # it describes the source's columns, not ours
    axis, notes = _up_axis(entries, schema_metadata.get(_WORLD_FRAME), where)
    times = _times(table, where, notes)
    poses = [_numbers(table, f"sensor_{side}_pose", (len(_POSE),), where) for side in ("left", "right")]
    tracked = [np.isfinite(pose).all(axis=1) & pose[:, 3:].any(axis=1) for pose in poses]
    action, action_valid = _action(table)
    # An action that float32 would round is also kept as it came.
    is_moved = action is not None and np.array_equal(action, _numbers(table, "action", action.shape[1:], where), True)
    own = {name: table[name] for name in table.column_names if name != "action" or not is_moved}
    tactile = [name for name in own if name.startswith(FROM_TACTILE)]
    scalars = [name for name in tactile if pa.types.is_floating(own[name].type) and not _TIME_COLUMN.search(name)]
    pushed_out = {"source_index": rows[:lag], **{name: own[name][:lag] for name in tactile}}
    task_text = _uniform_text(table, "task") or task.name
    origin = _uniform_text(table, "source_episode") or uncut_name(episode)
    pose_names = [f"{side}_{part}" for side in ("left", "right") for part in _POSE]
    space = f"react/{axis}-up"
    state = Vector(f"{space}-poses", pose_names, (["m"] * 3 + [""] * 4) * 2)
    if (entries.summary or {}).get("n_frames") not in (None, len(rows), str(len(rows))):
        notes.append(f"episodes.jsonl gives it another length than its {len(rows)} frames.")
    if shift.ours >= len(rows):
        notes.append(
            f"Its tactile latency of {shift.ours:,} frames is no shorter than its {len(rows):,} rows. So no row has "
            "its tactile frame, and every row is bad. --tactile-latency counts frames."
        )
    return EpisodeSpec(
        recording=f"react/{task_text}/{origin if '/' in origin else f'{date}/{origin}'}",
        date=date[:10],
        task=task_text,
        embodiment="handheld",
        is_robot=False,
        sim=False,
        fps=None if times is not None and times.max() > times.min() else NOMINAL_FPS,
        state_vector=state,
        action_vector=_action_vector(action, state, space),
        request=Request(
            {"state": "state", **{name: name for name in videos if name.startswith(("view", "tactile"))}},
            task="stack the cubes",
        ),
        findings=intervals.bad,
        segments=segments,
        held_out=held_out,
        decisions={
            "tactile_shift": {"ours": shift.ours, "producers": shift.producers, "reason": shift.reason},
            "shifted_columns": tactile if shift.ours else [],
            "up_axis": axis,
        },
        notes=[
            f"Tactile shift of {shift.ours} frames: {shift.reason}.",
            *filter(None, [*notes, *intervals.notes, entries.calibration_note]),
        ],
        not_kept=[item for video in videos.values() for item in video.not_kept],
        plots={
            stream: [name for name in scalars if name.startswith(f"{stream}_")]
            for stream in videos
            if kinds[stream] == "tactile"
        },
        derived={stream: _derived(stream, kind) for stream, kind in kinds.items() if kind != "depth"},
        declared_fps=NOMINAL_FPS,
        calibration=entries.calibration,
        intrinsics=("fx", "fy", "ppx", "ppy", "width", "height"),
        source_metadata={
            "bad_frames": entries.bad_frames,
            "segments": entries.segments,
            "episodes": entries.summary,
            "splits": entries.split,
            "parquet": schema_metadata,
        },
        timestamps_ns=times,
        state=np.concatenate(poses, axis=1),
        state_valid=np.repeat(np.stack(tracked, axis=1), len(_POSE), axis=1),
        action=action,
        action_valid=action_valid,
        streams={
            name: StreamSpec(videos[name], shifted if kinds[name] == "tactile" else rows, kinds[name])
            for name in sorted(videos, key=lambda name: list(_KINDS).index(name.partition("_")[0]))
        },
        columns=own | {name: own[name].take(shifted) for name in tactile},
        precise_columns=frozenset(name for name in own if _TIME_COLUMN.search(name)),
        column_spaces={name: space for name in own if name.endswith("_pose")},
        signals={"tactile_before_shift": pa.table(pushed_out)} if shift.ours else {},
    )


def _derived(stream: str, kind: str) -> list[str]:
    if kind != "tactile":
        return ["cam_corruption"]
    side = stream.removeprefix("tactile_")
    of_both = [f"{prefix}*" for prefix in FROM_TACTILE]
    return [*of_both, "intensity_spikes", f"force_{side}_*", f"tactile_*_{side[:1].upper()}"]


def _video(path: Path, name: str, rows: int, table: Path) -> VideoFile:
    video = VideoFile(path, name)
    if video.count != rows:
        raise SourceError(f"{path} has {video.count} frames, but {table} has {rows} rows. One of them is cut off.")
    return video


def _numbers(table: pa.Table, name: str, shape: tuple[int, ...], where: Path) -> NDArray[Any]:
    values = numbers(table[name]) if name in table.column_names else None
    if values is None or values.shape[1:] != shape:
        raise SourceError(f"{where} needs a column {name} with {shape[0] if shape else 'one'} number(s) in each row.")
    return values


def _times(table: pa.Table, where: Path, notes: list[str]) -> NDArray[Any] | None:
    if "timestamp" not in table.column_names:
        notes.append(f"It has no timestamp column, so times are from the nominal {NOMINAL_FPS:g} fps.")
        return None
    times = seconds_to_ns(_numbers(table, "timestamp", (), where), f"The timestamp column of {where}")
    if len(backward := np.flatnonzero(np.diff(times) < 0)):
        notes.append(
            f"Its timestamps are out of order from row {backward[0] + 1}. They are kept, since rows pair by number."
        )
    return times


def _action(table: pa.Table) -> tuple[NDArray[Any] | None, NDArray[Any] | None]:
    action = numbers(table["action"], "float32") if "action" in table.column_names else None
    if action is None or action.ndim != 2:
        return None, None
    valid = np.asarray(np.isfinite(action).all(axis=1))
    for name in [name for name in _ACTION_FLAGS if name in table.column_names]:
        if (flags := numbers(table[name])) is not None:
            valid &= (flags > 0).reshape(len(table), -1).all(axis=1)
    return action, valid


def _action_vector(action: NDArray[Any] | None, state: Vector, space: str) -> Vector:
    """An action is the next frame's absolute poses, not a difference."""
    width = len(state.names) if action is None else action.shape[1]
    if action is not None and width == len(state.names):
        return Vector(f"{space}-next-poses", [f"next_{name}" for name in state.names], state.units)
    return Vector(None if action is None else f"{space}-next-poses", [f"action_{number}" for number in range(width)])


def _uniform_text(table: pa.Table, name: str) -> str | None:
    values = set(table[name].unique().to_pylist()) if name in table.column_names else set()
    return values.pop() if len(values) == 1 and isinstance(next(iter(values)), str) else None


def _up_axis(entries: Entries, world_frame: bytes | None, where: Path) -> tuple[str, list[str]]:
    try:
        in_table = json.loads(world_frame) if world_frame else {}
    except (ValueError, RecursionError) as error:
        raise SourceError(f"{where}: its {_WORLD_FRAME} metadata is not valid JSON: {error}.") from None
    places = {"the Parquet file": in_table, "episodes.jsonl": entries.summary, **entries.calibration}
    declared = {
        name: str(content["up_axis"]).strip().lower()
        for name, content in places.items()
        if isinstance(content, dict) and content.get("up_axis") is not None
    }
    said = ", ".join(f"{axis} in {name}" for name, axis in declared.items())
    if not set(declared.values()) <= {"y", "z"}:
        raise SourceError(f"{where}: up_axis must be y or z, and is {said}.")
    # The table speaks for its own numbers. Elsewhere a y may be stale, and a z never is.
    axis = declared.get("the Parquet file") or max(declared.values(), default="y")
    notes = (
        [f"The up axis is recorded as {axis}, though files disagree: {said}."]
        if len(set(declared.values())) > 1
        else []
    )
    cameras = [name for name, content in entries.calibration.items() if "T_mocap_to_cam" in (content or {})]
    if apart := [name for name in cameras if declared.get(name, "y") != axis]:
        notes.append(
            f"The poses are {axis.upper()}-up, but the camera calibration in {', '.join(apart)} is "
            f"{'Y' if axis == 'z' else 'Z'}-up (no up_axis means Y). Both are kept as they are: turn one before you "
            "project poses into the pictures."
        )
    return axis, notes
