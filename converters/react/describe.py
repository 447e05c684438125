"""A React episode: row i holds view, depth and pose i, and everything tactile from i + lag."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ...schema import columns, jsontext
from ...schema.errors import SourceError
from ...schema.record import Description, Request, Vector
from ...schema.spans import Array, finite_rows
from ..formats.inputs import first_out_of_order, measured_fps, seconds_to_ns, times_from_rate
from ..formats.parquet import parse_table
from ..formats.paths import SourcePath
from ..formats.video_file import VideoFile
from ..writing.spec import EpisodeSpec, StreamSpec
from .intervals import Intervals
from .latency import Shift, uncut_name
from .task_folder import TABLE, Entries

NOMINAL_FPS = 30.0
FROM_TACTILE = ("tactile_", "force_")
_KINDS = {"view": "rgb", "wrist": "rgb", "tactile": "tactile", "depth": "depth"}
_POSE = ("x", "y", "z", "qx", "qy", "qz", "qw")
_TIME_COLUMN = re.compile(r"time|(^|_)(ts|t|sec|stamp)($|_)")
_WORLD_FRAME = "twm.world_frame"


def describe(
    task: SourcePath, date: str, episode: str, entries: Entries, shift: Shift, paths: dict[str, Path]
) -> EpisodeSpec:
    where = paths[TABLE]
    table = parse_table(where.read_bytes(), where)
    rows = np.arange(len(table))
    if "frame_idx" in table.column_names and not np.array_equal(_numbers(table, "frame_idx", (), where), rows):
        raise SourceError(f"{where}: frame_idx does not run from 0 to {len(rows) - 1}, so rows may not match frames.")
    shifted = (rows + min(shift.ours, len(rows))).clip(max=len(rows) - 1)
    videos = {Path(name).stem: _video(path, name, len(rows), where) for name, path in paths.items() if name != TABLE}
    kinds = {name: _KINDS[name.partition("_")[0]] for name in videos}
    intervals = Intervals(task, entries, shift, len(rows))
    segments, held_out = intervals.segments(), intervals.held_out()
    schema_metadata = {key.decode(errors="replace"): value for key, value in (table.schema.metadata or {}).items()}
    schema_metadata.pop("pandas", None)  # it describes the source's columns, not ours
    axis, notes = _up_axis(entries, schema_metadata.get(_WORLD_FRAME), where)
    times = _times(table, where, notes)
    poses = [_numbers(table, f"sensor_{side}_pose", (len(_POSE),), where) for side in ("left", "right")]
    tracked = [finite_rows(pose) & pose[:, 3:].any(axis=1) for pose in poses]
    action, action_valid = _action(table)
    # An action that float32 would round is also kept as it came.
    is_moved = action is not None and np.array_equal(action, _numbers(table, "action", action.shape[1:], where), True)
    own = {name: table[name] for name in table.column_names if name != "action" or not is_moved}
    tactile = [name for name in own if name.startswith(FROM_TACTILE)]
    pushed_out = {"source_index": rows[: shift.ours], **{name: own[name][: shift.ours] for name in tactile}}
    task_text = _uniform_text(table, "task") or task.name
    origin = _uniform_text(table, "source_episode") or uncut_name(episode)
    pose_names = [f"{side}_{part}" for side in ("left", "right") for part in _POSE]
    action_names = [f"action_{number}" for number in range(len(pose_names) if action is None else action.shape[1])]
    space = f"react/{axis}-up"
    if (entries.summary or {}).get("n_frames") not in (None, len(rows), str(len(rows))):
        notes.append(f"episodes.jsonl gives it another length than its {len(rows)} frames.")
    description = Description(
        source="react",
        recording=f"react/{task_text}/{origin if '/' in origin else f'{date}/{origin}'}",
        source_folder=f"{task.name}/{date}",
        date=date[:10],
        task=task_text,
        embodiment="handheld",
        is_robot=False,
        sim=False,
        alignment="index",
        clock="recorded" if "timestamp" in own else "frame_rate",
        fps=measured_fps(times, NOMINAL_FPS),
        state=Vector(f"{space}-poses", pose_names, (["m"] * 3 + [""] * 4) * 2),
        action=Vector(None if action is None else f"{space}-motion", action_names, [""] * len(action_names)),
        request=Request({"state": "state", **{name: name for name in videos if name.startswith(("view", "tactile"))}}),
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
        calibration=entries.calibration,
        source_metadata={
            "bad_frames": entries.bad_frames,
            "segments": entries.segments,
            "episodes": entries.summary,
            "splits": entries.split,
            "parquet": schema_metadata,
        },
    )
    return EpisodeSpec(
        description=description,
        timestamps_ns=times,
        state=np.concatenate(poses, axis=1),
        state_valid=np.repeat(np.stack(tracked, axis=1), len(_POSE), axis=1),
        action=action,
        action_valid=action_valid,
        streams={
            name: StreamSpec(kinds[name], videos[name], shifted if kinds[name] == "tactile" else rows)
            for name in sorted(videos, key=lambda name: list(_KINDS).index(name.partition("_")[0]))
        },
        columns=own | {name: own[name].take(shifted) for name in tactile},
        time_columns=frozenset(name for name in own if _TIME_COLUMN.search(name)),
        column_spaces={name: space for name in own if name.endswith("_pose")},
        signals={"tactile_before_shift": pa.table(pushed_out)} if shift.ours else {},
    )


def _video(path: Path, name: str, rows: int, table: Path) -> VideoFile:
    video = VideoFile(path, name)
    if video.count != rows:
        raise SourceError(f"{path} has {video.count} frames, but {table} has {rows} rows. One of them is cut off.")
    return video


def _numbers(table: Any, name: str, shape: tuple[int, ...], where: Path) -> Array:
    key = columns.key_of(table[name]) if name in table.column_names else None
    if key is None or key.shape != shape:
        raise SourceError(f"{where} needs a column {name} with {shape[0] if shape else 'one'} number(s) in each row.")
    return columns.to_numpy(table[name], shape, "float64")


def _times(table: Any, where: Path, notes: list[str]) -> Array:
    if "timestamp" not in table.column_names:
        notes.append(f"It has no timestamp column, so times are from the nominal {NOMINAL_FPS:g} fps.")
        return times_from_rate(len(table), NOMINAL_FPS)
    times = seconds_to_ns(_numbers(table, "timestamp", (), where), f"The timestamp column of {where}")
    if (row := first_out_of_order(times)) is not None:
        notes.append(f"Its timestamps are out of order from row {row}. They are kept, since rows pair by number.")
    return times


def _action(table: Any) -> tuple[Array | None, Array | None]:
    key = columns.key_of(table["action"]) if "action" in table.column_names else None
    if key is None or len(key.shape) != 1:
        return None, None
    action = columns.to_numpy(table["action"], key.shape, "float32")
    valid = finite_rows(action)
    if "action_valid" in table.column_names and (flag := columns.key_of(table["action_valid"])):
        valid &= (
            (columns.to_numpy(table["action_valid"], flag.shape, "float64") > 0).reshape(len(table), -1).all(axis=1)
        )
    return action, valid


def _uniform_text(table: Any, name: str) -> str | None:
    values = set(table[name].unique().to_pylist()) if name in table.column_names else set()
    return values.pop() if len(values) == 1 and isinstance(next(iter(values)), str) else None


def _up_axis(entries: Entries, world_frame: bytes | None, where: Path) -> tuple[str, list[str]]:
    try:
        in_table = jsontext.loads(world_frame) if world_frame else {}
    except ValueError as error:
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
    return axis, [f"The up axis is recorded as {axis}, though files disagree: {said}."] * (
        len(set(declared.values())) > 1
    )
