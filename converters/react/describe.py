"""A React episode: row i has view, depth and pose i, and everything tactile from i + lag."""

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
    Span,
    StreamSpec,
    Vector,
    VideoFile,
    numbers,
    seconds_to_ns,
    spans_where,
)
from epireel.converters.react.latency import Shift, uncut_name
from epireel.converters.react.task_folder import TABLE, Entries

_NOMINAL_FPS = 30.0
_TACTILE_PREFIXES = ("tactile_", "force_")
_KINDS = {"view": "rgb", "wrist": "rgb", "tactile": "tactile", "depth": "depth"}
_POSE = ("x", "y", "z", "qx", "qy", "qz", "qw")
_TIME_COLUMN = re.compile(r"time|(^|_)(ts|t|sec|stamp)($|_)")
_ACTION_FLAGS = ("action_valid", "action_valid_left", "action_valid_right")
_WORLD_FRAME = "twm.world_frame"
_TACTILE_KEYS = {"intensity_spikes", "tactile_freeze_L", "tactile_freeze_R", "tactile_corruption"}
_CAMERA_KEYS = {"pose_teleports_L", "pose_teleports_R", "ot_loss_L", "ot_loss_R", "cam_corruption"}
_SHORTEST_SEGMENT = 16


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
    intervals = _Intervals(task, entries, shift, len(rows))
    segments, held_out = intervals.segments(), intervals.held_out()
    schema_metadata = {key.decode(errors="replace"): value for key, value in (table.schema.metadata or {}).items()}
    schema_metadata.pop("pandas", None)  # it describes the source's columns, not ours
    axis, notes = _up_axis(entries, schema_metadata.get(_WORLD_FRAME), where)
    times = _times(table, where, notes)

    poses = [_numbers(table, f"sensor_{side}_pose", (len(_POSE),), where) for side in ("left", "right")]
    tracked = [np.isfinite(pose).all(axis=1) & pose[:, 3:].any(axis=1) for pose in poses]
    action, action_valid = _action(table)
    # An action that float32 would round is also kept as it came.
    is_exact = action is not None and np.array_equal(
        action, _numbers(table, "action", action.shape[1:], where), equal_nan=True
    )
    own = {name: table[name] for name in table.column_names if name != "action" or not is_exact}
    tactile = [name for name in own if name.startswith(_TACTILE_PREFIXES)]
    scalars = [name for name in tactile if pa.types.is_floating(own[name].type) and not _TIME_COLUMN.search(name)]
    pushed_out = {"source_index": rows[:lag], **{name: own[name][:lag] for name in tactile}}

    task_text = _uniform_text(table, "task") or task.name
    origin = _uniform_text(table, "source_episode") or uncut_name(episode)
    pose_names = [f"{side}_{part}" for side in ("left", "right") for part in _POSE]
    space = f"react/{axis}-up"
    state = Vector(f"{space}-poses", pose_names, (["m"] * 3 + [""] * 4) * 2)
    if (entries.summary or {}).get("n_frames") not in (None, len(rows), str(len(rows))):
        notes.append(f"It has {len(rows)} frames, but episodes.jsonl gives a different length.")
    if shift.ours >= len(rows):
        notes.append(
            f"Its tactile latency of {shift.ours:,} frames is at least as long as its {len(rows):,} rows. So no "
            "row has its tactile frame, and every row is bad. --tactile-latency counts frames."
        )
    return EpisodeSpec(
        recording=f"react/{task_text}/{origin if '/' in origin else f'{date}/{origin}'}",
        date=date[:10],
        task=task_text,
        embodiment="handheld",
        is_robot=False,
        sim=False,
        fps=None if times is not None and times.max() > times.min() else _NOMINAL_FPS,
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
        declared_fps=_NOMINAL_FPS,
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
    """The columns and bad reasons that move with the stream when it is shifted later."""
    if kind != "tactile":
        return ["cam_corruption"]
    side = stream.removeprefix("tactile_")
    of_both = [f"{prefix}*" for prefix in _TACTILE_PREFIXES]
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
        notes.append(f"It has no timestamp column, so times are from the nominal {_NOMINAL_FPS:g} fps.")
        return None
    times = seconds_to_ns(_numbers(table, "timestamp", (), where), f"The timestamp column of {where}")
    if len(backward := np.flatnonzero(np.diff(times) < 0)):
        notes.append(
            f"Its timestamps are out of order from row {backward[0] + 1}. They are kept, since rows and frames are "
            "paired by number."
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
    listed = ", ".join(f"{axis} in {name}" for name, axis in declared.items())
    if not set(declared.values()) <= {"y", "z"}:
        raise SourceError(f"{where}: up_axis must be y or z, but is {listed}.")
    # The table's own declaration counts first. In other files a y may be out of date, and a z never is.
    axis = declared.get("the Parquet file") or max(declared.values(), default="y")
    notes = []
    if len(set(declared.values())) > 1:
        notes.append(f"The up axis is recorded as {axis}, but the files disagree: {listed}.")
    cameras = [name for name, content in entries.calibration.items() if "T_mocap_to_cam" in (content or {})]
    if differing := [name for name in cameras if declared.get(name, "y") != axis]:
        notes.append(
            f"The poses are {axis.upper()}-up, but the camera calibration in {', '.join(differing)} is "
            f"{'Y' if axis == 'z' else 'Z'}-up (no up_axis means Y). Both are kept as they are: rotate one before you "
            "project poses into the pictures."
        )
    return axis, notes


def good_runs(bad: list[tuple[int, int]], rows: int) -> list[tuple[int, int]]:
    is_good = np.ones(rows, bool)
    for start, stop in bad:
        is_good[start:stop] = False
    return [(run.start, run.stop) for run in spans_where(is_good, "good")]


class _Intervals:
    """The index files' inclusive frame intervals, as half-open rows after the shift."""

    def __init__(self, task: SourcePath, entries: Entries, shift: Shift, rows: int) -> None:
        self._task, self._entries, self._lag, self._rows = task, entries, shift.ours, rows
        self.notes: list[str] = []
        for name, entry in (("bad_frames.json", entries.bad_frames), ("splits.json", entries.split)):
            if entry and entry.get("n_frames", rows) not in (rows, str(rows)):
                raise SourceError(f"{task / name} gives this episode {entry['n_frames']!r} frames, but it has {rows}.")
        padding = self._clipped(rows - shift.ours - shift.producers, rows, "tactile_padding")
        self.bad = self._faults() + padding

    def _faults(self) -> list[Span]:
        if self._entries.bad_frames is None:
            self.notes.append("bad_frames.json is missing or does not list it, so none of its faults are masked.")
        faults = []
        for key, value in (self._entries.bad_frames or {}).items():
            is_known = key in _TACTILE_KEYS | _CAMERA_KEYS
            if value is None or not (is_known or (isinstance(value, list) and any(type(v) is list for v in value))):
                continue
            is_tactile = key in _TACTILE_KEYS or (not is_known and key.startswith("tactile"))
            if not is_known:
                numbering = "tactile" if is_tactile else "camera"
                self.notes.append(f"The unknown key {key} of bad_frames.json counts as bad, in {numbering} frames.")
            lag = self._lag if is_tactile else 0
            for start, stop in self._pairs(value, "bad_frames.json", key):
                faults += self._clipped(start - lag, stop - lag, key)
        return faults

    def segments(self) -> list[tuple[int, int]]:
        if self._entries.segments is None:
            good = good_runs([(span.start, span.stop) for span in self.bad], self._rows)
            if found := [(start, stop) for start, stop in good if stop - start >= _SHORTEST_SEGMENT]:
                self.notes.append("segments.json does not list it, so its segments are its runs of good rows.")
            return found
        pairs = self._pairs(self._entries.segments, "segments.json", "frame_range")
        if any(start < 0 or stop > self._rows for start, stop in pairs):
            raise SourceError(f"{self._task / 'segments.json'} has a segment outside the {self._rows} frames.")
        return sorted({(start, stop - self._lag) for start, stop in pairs if start < stop - self._lag})

    def held_out(self) -> list[Span] | None:
        split = self._entries.split
        if split is None:
            return None
        if split.get("whole") not in (None, "train", "test"):
            raise SourceError(f'{self._task / "splits.json"}: "whole" is {split["whole"]!r}, not "test" or null.')
        if split.get("whole") == "test":
            return [Span(0, self._rows, "test")]
        held = []
        for role in ("test", "guard"):
            for start, stop in self._pairs(split.get(role) or [], "splits.json", role):
                held += self._clipped(start, stop, role)
                # After our shift, the rows just before show tactile frames from inside it.
                held += self._clipped(start - self._lag, start, "guard")
        return held

    def _clipped(self, start: int, stop: int, reason: str) -> list[Span]:
        start, stop = max(start, 0), min(stop, self._rows)
        return [Span(start, stop, reason)] if start < stop else []

    def _pairs(self, value: Any, file: str, key: str) -> list[tuple[int, int]]:
        for pair in value if isinstance(value, list) else [value]:
            is_pair = isinstance(pair, list) and len(pair) == 2 and all(type(end) in (int, float) for end in pair)
            if not is_pair or not pair[0] <= pair[1] or pair[0] % 1 or pair[1] % 1:
                raise SourceError(f"{self._task / file}: {key} has {pair!r}, which is not [first, last] in frames.")
        return [(int(first), int(last) + 1) for first, last in value]
