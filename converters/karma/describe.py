"""A karma episode: one row for each timestamp of the top camera."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from epireel.converters.api import (
    EpisodeSpec,
    McapFile,
    Request,
    SourceError,
    SourcePath,
    Span,
    StreamSpec,
    Topic,
    Vector,
    doubtful_pairing,
    nearest,
    numbers,
    read_json_object,
    slug,
    spans_where,
    without_strays,
)
from epireel.converters.karma.cameras import GAP_PERIODS, Camera, open_videos, read_cameras, step_back_of
from epireel.converters.karma.layout import (
    META,
    SIDES,
    TIMES_SUFFIX,
    VIDEO_SUFFIX,
    Nodes,
    listed_nodes,
    read_nodes,
    side_of,
)

# MERGED from arms.py: State and action at each row's time.


JOINTS = 6
WIDTH = JOINTS + 1
STATE_GAP_NS = 50_000_000
COMMAND_HOLD_NS = 1_000_000_000


@dataclass
class Motion:
    state: NDArray[Any]
    state_valid: NDArray[Any]
    action: NDArray[Any] | None = None
    action_valid: NDArray[Any] | None = None
    findings: list[Span] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def vector(space: str | None) -> Vector:
    parts = [*(f"joint_{number}" for number in range(JOINTS)), "gripper"]
    units = ["rad"] * JOINTS + ["0 closed to 1 open"]
    return Vector(space, [f"{side}_{part}" for side in SIDES for part in parts], units * len(SIDES))


def motion_at(times_ns: NDArray[Any], nodes: Nodes) -> Motion:
    shape = (len(times_ns), len(SIDES) * WIDTH)
    motion = Motion(np.zeros(shape, np.float32), np.zeros(shape, bool))
    for side, arm in nodes.arms.items():
        _require_nanoseconds(arm)
        values, has_gripper = _positions(arm)
        chosen = nearest(arm.times_ns, times_ns)
        half = _half(side)
        motion.state[:, half], motion.state_valid[:, half] = values[chosen], np.isfinite(values[chosen])
        motion.state_valid[:, half.stop - 1] &= has_gripper[chosen]
        is_far = np.abs(arm.times_ns[chosen] - times_ns) > STATE_GAP_NS
        motion.findings += spans_where(is_far, f"{side}_arm_gap")
        if not has_gripper.all():
            motion.notes.append(f"The {side} arm has no gripper value. It reads 0.0, with state_valid false.")
        if outside := int((is_far & ((times_ns < arm.times_ns[0]) | (times_ns > arm.times_ns[-1]))).sum()):
            motion.notes.append(
                f"{outside} of {len(times_ns)} rows lie outside the {side} arm's time range, and are bad."
            )
    motion.findings += spans_where(~np.isfinite(motion.state).all(axis=1), "state_not_finite")
    if nodes.arms and nodes.commands.keys() == nodes.arms.keys():
        motion.action, motion.action_valid = _actions(times_ns, nodes.commands)
    return motion


def _half(side: str) -> slice:
    return slice(SIDES.index(side) * WIDTH, (SIDES.index(side) + 1) * WIDTH)


def _actions(times_ns: NDArray[Any], commands: dict[str, Topic]) -> tuple[NDArray[Any], NDArray[Any]]:
    action, valid = np.zeros((len(times_ns), len(SIDES) * WIDTH), np.float32), np.ones(len(times_ns), bool)
    for side, topic in commands.items():
        _require_nanoseconds(topic)
        targets = _numbers(topic, "joint_pos", (JOINTS, WIDTH))
        last = np.searchsorted(topic.times_ns, times_ns, side="right") - 1
        if targets.shape[1] == JOINTS:
            raise SourceError(f"{topic.path}: the commands of {topic.name} have no gripper value.")
        action[:, _half(side)] = targets[last]
        valid &= (last >= 0) & (times_ns - topic.times_ns[last] <= COMMAND_HOLD_NS)
    valid &= np.isfinite(action).all(axis=1)
    action[~valid] = np.nan
    return action, valid


def _positions(arm: Topic) -> tuple[NDArray[Any], NDArray[Any]]:
    """Six joints and the gripper for each message, and whether it has a gripper."""
    joints = _numbers(arm, "joint_pos", (JOINTS, WIDTH))
    gripper = _gripper(arm)
    has_gripper = gripper.is_valid().to_numpy(zero_copy_only=False)
    stand_in = joints[:, JOINTS] if joints.shape[1] == WIDTH else 0
    with np.errstate(over="ignore"):
        values = np.where(has_gripper, gripper.to_numpy(zero_copy_only=False), stand_in).astype(np.float32)
    return np.column_stack([joints[:, :JOINTS], values]), has_gripper | (joints.shape[1] == WIDTH)


def _gripper(arm: Topic) -> pa.Array:
    if "gripper_pos" not in arm.values.column_names:
        return pa.nulls(len(arm.times_ns), pa.float64())
    values = arm.values["gripper_pos"].combine_chunks()
    if pa.types.is_list(values.type):
        offsets = values.offsets.to_numpy()
        values = values.values.take(pa.array(offsets[:-1], mask=np.diff(offsets) == 0))
    if not (pa.types.is_floating(values.type) or pa.types.is_integer(values.type) or pa.types.is_null(values.type)):
        raise SourceError(f"{arm.path}: gripper_pos of {arm.name} is not a number or a list of numbers.")
    return values.cast(pa.float64(), safe=False)


def _numbers(topic: Topic, name: str, widths: tuple[int, ...]) -> NDArray[Any]:
    values = numbers(topic.values[name], "float32") if name in topic.values.column_names else None
    if values is None or values.shape[1:] not in [(width,) for width in widths]:
        expected = " or ".join(map(str, widths))
        raise SourceError(f"{topic.path}: {name} of {topic.name} must be {expected} numbers, alike in every message.")
    return values


def _require_nanoseconds(topic: Topic) -> None:
    # Unix time in seconds, milliseconds or microseconds, read as nanoseconds, falls in January 1970.
    is_too_dense = len(topic.times_ns) > 1 and np.diff(topic.times_ns).mean() < 200_000
    if topic.times_ns[0] < 0 or (is_too_dense and topic.times_ns[-1] < 10**16):
        raise SourceError(f"{topic.path}: the log times of {topic.name} are not nanoseconds ({topic.times_ns[0]}...).")


# MERGED from describe.py: A karma episode: one row for each timestamp of the top camera.


_USUAL_CAMERAS = ("top", "left", "right")
_REQUEST = {"state": "state", **{f"{name}_camera-images-rgb": f"camera_{name}" for name in _USUAL_CAMERAS}}


def describe(location: SourcePath, options: Mapping[str, Any], paths: dict[str, Path]) -> EpisodeSpec:
    videos = open_videos(paths, options["salvage"])
    if not videos:
        raise SourceError(f"{location} has no *{VIDEO_SUFFIX}, so there are no rows to make.")
    mcaps = {name: path for name, path in paths.items() if name.endswith(".mcap")}
    unfinished = [name for name, path in mcaps.items() if not McapFile(path).is_finished]
    faults = [f"{name} {'has no footer' if paths[name].stat().st_size else 'is empty'}" for name in unfinished]
    faults += [f"{node}{TIMES_SUFFIX} is missing" for node, _ in videos if node + TIMES_SUFFIX not in paths]
    if faults and not options["salvage"]:
        raise SourceError(f"{location} is incomplete: {', '.join(faults)}. Use --salvage to convert what is there.")
    meta, notes = _read_meta(paths, options["salvage"])
    nodes = read_nodes(mcaps, meta)
    lost_arms = [side for name in unfinished if (side := side_of(name)) and side not in nodes.arms]
    if not nodes.arms and not lost_arms:
        raise SourceError(f"{location} has no MCAP file with /<arm>/joint_state messages.")
    cameras = read_cameras(videos, paths, _start_ns(meta, nodes), options["align"])
    times = cameras[0].clock.times_ns
    motion = motion_at(times, nodes)
    findings = motion.findings + [Span(0, len(times), f"{side}_arm_gap") for side in sorted(set(lost_arms))]
    streams, signals, doubts, doubt_notes = {}, {}, list[Span](), []
    arms_steps = [step_back_of(arm) for arm in nodes.arms.values()]
    for camera in cameras:
        is_by_tick = options["align"] == "index" or camera.node == cameras[0].node
        rows, misfits = camera.by_tick(len(times), camera is cameras[0]) if is_by_tick else camera.by_time(times)
        signals[clock := f"{camera.name}_timestamps"] = pa.table({"timestamp_ns": camera.stamps_ns})
        if camera.has_holes:
            signals[clock := f"{camera.name}_frame_times"] = pa.table({"timestamp_ns": camera.stamps_ns[camera.ticks]})
        streams[camera.name] = StreamSpec(camera.video, rows, clock=clock)
        findings += misfits
        if doubt := camera.doubt(arms_steps, is_timed=not is_by_tick or camera.node == cameras[0].node):
            doubts += doubtful_pairing(camera.name, rows >= doubt.frame)
            doubt_notes.append(
                f"{camera.name} {doubt.cause}. So its rows are bad from frame {doubt.frame} on. If its pictures fit, "
                f"use `epireel label --dismiss doubtful_pairing:{camera.name}`."
            )
    for topic in nodes.topics:
        if signals.setdefault(slug(topic.name), signal := topic.signal()) is not signal:
            raise SourceError(f"{topic.path}: {topic.name} has the name of another topic of this episode.")
    absent = [side for side in SIDES if side not in nodes.arms]
    space = "karma/yam" + (f"-{next(iter(nodes.arms))}-only" if len(absent) == 1 and not lost_arms else "")
    estimated = [camera.name for camera in cameras if camera.is_estimated]
    decisions = _decisions(cameras, nodes, options)
    if untrusted := {camera.name: camera.clock.untrusted for camera in cameras if camera.clock.untrusted}:
        decisions["untrusted_timestamps"] = untrusted
    if skips := {camera.name: camera.skips for camera in cameras if camera.skips}:
        decisions["skipped_frames"] = skips
    if faults:
        decisions["salvage"] = {"faults": faults, "estimated_times": estimated}
        guess = f" The times of {', '.join(estimated)} are estimated from the frame rate." if estimated else ""
        notes.append(f"Salvaged: {', '.join(faults)}.{guess}")
    notes += [f"There is no {side} arm. Its half of the state is 0.0, with state_valid false." for side in absent]
    return EpisodeSpec(
        date=_date(location.parent.name, int(without_strays(times)[0])),
        task=next((text for key in ("instruction", "prompt") if (text := _text(meta.get(key)))), None),
        embodiment="yam",
        is_robot=True,
        sim=any(node.get("sim_config") is not None for node in [meta, *listed_nodes(meta)]),
        alignment=options["align"],
        clock="estimated" if cameras[0].is_estimated else "recorded",
        fps=None if times.max() > times.min() else float(cameras[0].video.rate),
        declared_fps=float(cameras[0].video.rate),
        state_vector=vector(space),
        action_vector=vector(None if motion.action is None else f"{space}-targets"),
        request=Request(
            _REQUEST,
            gaps={"state": f"the {' and '.join(absent)} arm"} if absent else {},
            never_send=[camera.ended for camera in cameras[1:]] if options["align"] == "index" else [],
            task="stack the cubes",
            # The karma script pairs by number too, and sends these rows.
            always_send=sorted({span.reason for span in doubts}) if options["align"] == "index" else [],
        ),
        findings=findings + doubts,
        decisions=decisions,
        notes=notes
        + nodes.notes
        + motion.notes
        + _camera_notes(cameras)
        + doubt_notes
        + _clock_notes(cameras, nodes, options["align"]),
        not_kept=nodes.not_kept + _unused(paths, cameras, bool(meta)),
        source_metadata=meta,
        timestamps_ns=times,
        state=motion.state,
        state_valid=motion.state_valid,
        action=motion.action,
        action_valid=motion.action_valid,
        streams=streams,
        signals=signals,
    )


def _read_meta(paths: dict[str, Path], salvage: bool) -> tuple[dict[str, Any], list[str]]:
    try:
        return (read_json_object(paths[META]) or {} if META in paths else {}), []
    except SourceError as error:
        if not salvage:
            raise SourceError(f"{error} Mend it, or use --salvage to convert without it.") from None
        return {}, [f"{META} cannot be read, so commands were found by their names."]


def _text(value: object) -> str | None:
    return value if isinstance(value, str) and value.strip() else None


def _start_ns(meta: dict[str, Any], nodes: Nodes) -> int | None:
    start = meta.get("episode_start_time")
    if isinstance(start, int | float) and 0 < start < 9e9:
        return int(start * 1e9)
    return min((int(topic.times_ns[0]) for topic in nodes.topics), default=None)


def _date(folder: str, time_ns: int) -> str:
    match = re.fullmatch(r"(\d{4})(\d\d)(\d\d)", folder)
    return "-".join(match.groups()) if match else datetime.fromtimestamp(time_ns / 1e9, UTC).date().isoformat()


def _decisions(cameras: list[Camera], nodes: Nodes, options: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "alignment": {"mode": options["align"], "rows_from": cameras[0].name, "camera_gap_periods": GAP_PERIODS},
        "state": {"topics": {side: arm.name for side, arm in nodes.arms.items()}, "gap_ns": STATE_GAP_NS},
        "action": {
            "topics": {side: each.name for side, each in nodes.commands.items()},
            "hold_ns": COMMAND_HOLD_NS,
        },
    }


def _camera_notes(cameras: list[Camera]) -> list[str]:
    notes = [note for camera in cameras for note in camera.notes()]
    names = [camera.name for camera in cameras]
    if absent := [f"camera_{name}" for name in _USUAL_CAMERAS if f"camera_{name}" not in names]:
        notes.append(f"There is no {' or '.join(absent)}. The rows are the frames of {names[0]}.")
    return notes


def _clock_notes(cameras: list[Camera], nodes: Nodes, align: str) -> list[str]:
    leader, arm = cameras[0], next(iter(nodes.arms.values()), None)
    if arm and (clock := leader.other_clock(arm.times_ns, "the arms'")):
        return [f"{clock}. It gives the rows their times, so no row has its state, whatever --align says."]
    clocks = [camera.other_clock(leader.clock.times_ns, f"{leader.name}'s") for camera in cameras[1:]]
    advice = "So every row is bad. To pair its frames by number, convert again with --align index --overwrite."
    return [f"{clock}. {advice}" for clock in clocks if clock and align == "time"]


def _unused(paths: dict[str, Path], cameras: list[Camera], has_meta: bool) -> list[str]:
    used = {camera.node + TIMES_SUFFIX for camera in cameras}
    orphans = [name for name in paths if name.endswith(TIMES_SUFFIX) and name not in used]
    unreadable = [META] if META in paths and not has_meta else []
    return [*orphans, *unreadable, *(item for camera in cameras for item in camera.video.not_kept)]
