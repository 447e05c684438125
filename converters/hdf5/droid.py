"""DROID's raw layout: `trajectory.h5`, with a video for each camera in `recordings/MP4` beside it."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from epireel.converters.api import (
    EpisodeSpec,
    SourcePath,
    StreamSpec,
    Vector,
    VideoFile,
    doubtful_pairing,
    hdf5,
    slug,
    spans_where,
)
from epireel.converters.hdf5.layouts import Joined, Layout, date, text
from epireel.converters.hdf5.pictures import unique_names

ROBOT_STATE = "observation/robot_state"
TRAJECTORY, RECORDINGS = "trajectory.h5", "recordings"

_VIDEOS = f"{RECORDINGS}/MP4/"
_CLOCKS = ("observation/timestamp/control/step_start", "observation/timestamp/robot_state/read_start")
_SKIPPED = "observation/timestamp/skip_action"
_CAMERA_TYPE, _ON_THE_HAND = "observation/camera_type/", 0
_NAMES, _UNITS = [*(f"joint_{number}" for number in range(7)), "gripper"], [*["rad"] * 7, ""]


def files_beside(trajectory: SourcePath) -> tuple[dict[str, SourcePath], list[str]]:
    """Its videos and JSON files by their paths from its folder, and the paths of its other files."""
    folder = trajectory.parent.listing()
    found = {name: file for name, file in folder.files.items() if name.startswith("metadata_") or is_derived(name)}
    if RECORDINGS in folder.folders:
        for name, inner in folder.folders[RECORDINGS].listing().folders.items():
            found |= {f"{RECORDINGS}/{name}/{key}": file for key, file in inner.listing().files.items()}
    # `fused.mp4` is made of two of the others.
    videos = [name for name in found if name.startswith(_VIDEOS) and name.endswith(".mp4") and "fused" not in name]
    taken = {name: file for name, file in found.items() if name in videos or name.endswith(".json")}
    return taken, [name for name in found if name not in taken]


def is_derived(name: str) -> bool:
    """`trajectory_im128.h5` is the same episode again, with small pictures for robomimic."""
    return name.startswith("trajectory_im") and name.endswith(".h5")


def layout(found: hdf5.Contents) -> Layout:
    def joined(joints: str, gripper: str, space: str) -> Joined:
        if not {joints, gripper} <= found.datasets.keys():
            return Joined()
        fits = [(found.datasets[path].shape or ())[1:] for path in (joints, gripper)] == [(7,), ()]
        return Joined([joints, gripper], Vector(space, _NAMES, _UNITS) if fits else None)

    attributes = found.attributes
    outcome = next((name for name in ("success", "failure") if attributes.get(name)), None)
    return Layout(
        name="droid",
        state=joined(f"{ROBOT_STATE}/joint_positions", f"{ROBOT_STATE}/gripper_position", "droid/joints"),
        action=joined("action/joint_position", "action/gripper_position", "droid/joint-targets"),
        clock=next(((path, 10**6) for path in _CLOCKS if path in found.datasets), None),
        labels={
            "task": text(attributes.get("current_task")),
            "outcome": outcome,
            "embodiment": "droid",
            "is_robot": True,
            "sim": False,
            "date": date(attributes.get("time"), "%a_%b_%d_%H:%M:%S_%Y")
            or date(attributes.get("time"), "%a_%b__%d_%H:%M:%S_%Y"),
        },
    )


def completed(spec: EpisodeSpec, rows: int, paths: Mapping[str, Path]) -> EpisodeSpec:
    """With its videos, and without the actions that were never sent."""
    streams, keys, findings = dict(spec.streams), dict(spec.original_keys), list(spec.findings)
    notes, not_kept, videos = list(spec.notes), list(spec.not_kept), _video_names(spec, paths)
    for file, name in videos.items():
        video = VideoFile(paths[file], file)
        # Frame i is row i, as in DROID's own reader. The videos usually lack the last row's.
        streams[name], keys[name] = StreamSpec(video, np.minimum(np.arange(rows), video.count - 1)), Path(file).stem
        findings += spans_where(np.arange(rows) >= video.count, f"{name}_lost")
        if abs(video.count - rows) > 1:
            findings += doubtful_pairing(name, np.arange(rows) < video.count)
            notes.append(f"{file} has {video.count} frames for {rows} rows, so they may not belong together.")
        notes += video.notes
        not_kept += video.not_kept
    if not streams:
        notes.append(f"It has no pictures, since there is no video in {_VIDEOS} beside a file named {TRAJECTORY}.")
    action_valid = None
    if spec.action is not None and np.shape(skipped := spec.columns.get(_SKIPPED, ())) == (rows,):
        action_valid = np.isfinite(spec.action).all(axis=1) & ~np.asarray(skipped, bool)
    return replace(
        spec,
        streams=streams,
        original_keys=keys,
        action_valid=action_valid,
        findings=findings,
        notes=notes,
        not_kept=not_kept,
        decisions={**spec.decisions, "videos": {name: file for file, name in videos.items()}}
        | ({} if action_valid is None else {"no_action_where": _SKIPPED}),
    )


def _video_names(spec: EpisodeSpec, paths: Mapping[str, Path]) -> dict[str, str]:
    """`wrist`, `ext1` and `ext2` as in DROID's metadata, since serial numbers differ between labs."""
    types = {path.removeprefix(_CAMERA_TYPE): v for path, v in spec.columns.items() if path.startswith(_CAMERA_TYPE)}
    others = sorted(serial for serial, values in types.items() if np.any(values[0] != _ON_THE_HAND))
    roles = dict.fromkeys(types, "wrist") | {serial: f"ext{number}" for number, serial in enumerate(others, 1)}
    wanted = {name: name for name in spec.streams}
    for file in sorted(name for name in paths if name.endswith(".mp4")):
        serial, _, view = Path(file).stem.partition("-")
        wanted[file] = slug(f"{roles.get(serial, serial)}_{view}")
    return {file: name for file, name in unique_names(wanted).items() if file in paths}
