"""A karma episode: one row for each timestamp of the top camera."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import pyarrow as pa

from epireel.converters.api import (
    EpisodeSpec,
    McapFile,
    Request,
    SourceError,
    SourcePath,
    Span,
    StreamSpec,
    doubtful_pairing,
    read_json_object,
    slug,
    without_strays,
)
from epireel.converters.karma.arms import (
    COMMAND_HOLD_NS,
    SIDES,
    STATE_GAP_NS,
    Nodes,
    listed_nodes,
    motion_at,
    read_nodes,
    side_of,
    vector,
)
from epireel.converters.karma.cameras import (
    GAP_PERIODS,
    TIMES_SUFFIX,
    VIDEO_SUFFIX,
    Camera,
    open_videos,
    read_cameras,
    step_back_of,
)

META = "session_meta.json"
_USUAL_CAMERAS = ("top", "left", "right")
_REQUEST = {"state": "state", **{f"{name}_camera-images-rgb": f"camera_{name}" for name in _USUAL_CAMERAS}}


@dataclass
class _Pictures:
    """The cameras, paired with the rows."""

    streams: dict[str, StreamSpec] = field(default_factory=dict)
    signals: dict[str, pa.Table] = field(default_factory=dict)
    findings: list[Span] = field(default_factory=list)
    doubts: list[Span] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def describe(folder: SourcePath, options: Mapping[str, Any], paths: dict[str, Path]) -> EpisodeSpec:
    align, salvage = options["align"], options["salvage"]
    videos = open_videos(paths, salvage)
    if not videos:
        raise SourceError(f"{folder} has no *{VIDEO_SUFFIX}, so it has no rows.")
    mcaps = {name: path for name, path in paths.items() if name.endswith(".mcap")}
    unfinished = [name for name, path in mcaps.items() if not McapFile(path).is_finished]
    faults = [f"{name} {'has no footer' if paths[name].stat().st_size else 'is empty'}" for name in unfinished]
    faults += [f"{node}{TIMES_SUFFIX} is missing" for node, _ in videos if node + TIMES_SUFFIX not in paths]
    if faults and not salvage:
        raise SourceError(f"{folder} is incomplete: {', '.join(faults)}. Use --salvage to convert what is there.")
    meta, notes = _read_meta(paths, salvage)
    nodes = read_nodes(mcaps, meta)
    lost_arms = {side for name in unfinished if (side := side_of(name)) and side not in nodes.arms}
    if not nodes.arms and not lost_arms:
        raise SourceError(f"{folder} has no MCAP file with /<arm>/joint_state messages.")

    cameras = read_cameras(videos, paths, _start_ns(meta, nodes), align)
    times, rate = cameras[0].clock.times_ns, float(cameras[0].video.rate)
    motion = motion_at(times, nodes)
    motion.findings += [Span(0, len(times), f"{side}_arm_gap") for side in sorted(lost_arms)]
    pictures = _pair(cameras, nodes, align)
    signals = dict(pictures.signals)
    for topic in nodes.topics:
        if signals.setdefault(slug(topic.name), signal := topic.signal()) is not signal:
            raise SourceError(f"{topic.path}: {topic.name} has the same name as another topic of this episode.")

    absent = [side for side in SIDES if side not in nodes.arms]
    space = "karma/yam" + (f"-{next(iter(nodes.arms))}-only" if len(absent) == 1 and not lost_arms else "")
    decisions = _decisions(cameras, nodes, align)
    if faults:
        estimated = [camera.name for camera in cameras if camera.is_estimated]
        decisions["salvage"] = {"faults": faults, "estimated_times": estimated}
        guess = f" The times of {', '.join(estimated)} are estimated from the frame rate." if estimated else ""
        notes.append(f"Salvaged: {', '.join(faults)}.{guess}")
    notes += [f"There is no {side} arm. Its half of the state is 0.0, with state_valid false." for side in absent]
    notes += [*nodes.notes, *motion.notes, *_camera_notes(cameras), *pictures.notes]
    return EpisodeSpec(
        date=_date(folder.parent.name, int(without_strays(times)[0])),
        task=next((text for key in ("instruction", "prompt") if (text := _text(meta.get(key)))), None),
        embodiment="yam",
        is_robot=True,
        sim=any(node.get("sim_config") is not None for node in [meta, *listed_nodes(meta)]),
        alignment=align,
        clock="estimated" if cameras[0].is_estimated else "recorded",
        fps=None if times.max() > times.min() else rate,
        declared_fps=rate,
        state_vector=vector(space),
        action_vector=vector(None if motion.action is None else f"{space}-targets"),
        request=Request(
            _REQUEST,
            gaps={"state": f"the {' and '.join(absent)} arm"} if absent else {},
            never_send=[camera.ended_reason for camera in cameras[1:]] if align == "index" else [],
            task="stack the cubes",
            # karma's own replay script also pairs by number, and sends these rows.
            always_send=sorted({span.reason for span in pictures.doubts}) if align == "index" else [],
        ),
        findings=motion.findings + pictures.findings + pictures.doubts,
        decisions=decisions,
        notes=notes + _clock_notes(cameras, nodes, align),
        not_kept=nodes.not_kept + _unused(paths, cameras, bool(meta)),
        source_metadata=meta,
        timestamps_ns=times,
        state=motion.state,
        state_valid=motion.state_valid,
        action=motion.action,
        action_valid=motion.action_valid,
        streams=pictures.streams,
        signals=signals,
    )


def _pair(cameras: list[Camera], nodes: Nodes, align: str) -> _Pictures:
    pictures, first = _Pictures(), cameras[0]
    times = first.clock.times_ns
    arm_steps = [step_back_of(arm) for arm in nodes.arms.values()]
    for camera in cameras:
        name, shares_clock = camera.name, camera.node == first.node
        if align == "index" or shares_clock:
            frames, findings = camera.by_tick(len(times), gives_times=camera is first)
        else:
            frames, findings = camera.by_time(times)
        clock = f"{name}_timestamps"
        pictures.signals[clock] = pa.table({"timestamp_ns": camera.stamps_ns})
        if camera.has_holes:
            clock = f"{name}_frame_times"
            pictures.signals[clock] = pa.table({"timestamp_ns": camera.stamps_ns[camera.ticks]})
        pictures.streams[name] = StreamSpec(camera.video, frames, clock=clock)
        pictures.findings += findings
        if doubt := camera.doubt(arm_steps, is_timed=align != "index" or shares_clock):
            pictures.doubts += doubtful_pairing(name, frames >= doubt.frame)
            pictures.notes.append(
                f"{name} {doubt.cause}. So its rows are bad from frame {doubt.frame} on. If its pictures fit, "
                f"use `epireel label --dismiss doubtful_pairing:{name}`."
            )
    return pictures


def _decisions(cameras: list[Camera], nodes: Nodes, align: str) -> dict[str, Any]:
    decisions: dict[str, Any] = {
        "alignment": {"mode": align, "rows_from": cameras[0].name, "camera_gap_periods": GAP_PERIODS},
        "state": {"topics": {side: arm.name for side, arm in nodes.arms.items()}, "gap_ns": STATE_GAP_NS},
        "action": {"topics": {side: topic.name for side, topic in nodes.commands.items()}, "hold_ns": COMMAND_HOLD_NS},
    }
    if untrusted := {camera.name: camera.clock.untrusted for camera in cameras if camera.clock.untrusted}:
        decisions["untrusted_timestamps"] = untrusted
    if skips := {camera.name: camera.skips for camera in cameras if camera.skips}:
        decisions["skipped_frames"] = skips
    return decisions


def _read_meta(paths: dict[str, Path], salvage: bool) -> tuple[dict[str, Any], list[str]]:
    try:
        return (read_json_object(paths[META]) or {} if META in paths else {}), []
    except SourceError as error:
        if not salvage:
            raise SourceError(f"{error} Fix it, or use --salvage to convert without it.") from None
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


def _camera_notes(cameras: list[Camera]) -> list[str]:
    notes = [note for camera in cameras for note in camera.notes()]
    names = [camera.name for camera in cameras]
    if absent := [f"camera_{name}" for name in _USUAL_CAMERAS if f"camera_{name}" not in names]:
        notes.append(f"There is no {' or '.join(absent)}. The rows are the frames of {names[0]}.")
    return notes


def _clock_notes(cameras: list[Camera], nodes: Nodes, align: str) -> list[str]:
    first, arm = cameras[0], next(iter(nodes.arms.values()), None)
    if arm and (clock := first.other_clock(arm.times_ns, "the arms'")):
        return [f"{clock}. The rows take their times from it, so no row has a state. --align does not help."]
    clocks = [camera.other_clock(first.clock.times_ns, f"{first.name}'s") for camera in cameras[1:]]
    advice = "So every row is bad. To pair its frames by number, convert again with --align index --overwrite."
    return [f"{clock}. {advice}" for clock in clocks if clock and align == "time"]


def _unused(paths: dict[str, Path], cameras: list[Camera], has_meta: bool) -> list[str]:
    used = {camera.node + TIMES_SUFFIX for camera in cameras}
    orphans = [name for name in paths if name.endswith(TIMES_SUFFIX) and name not in used]
    unreadable = [META] if META in paths and not has_meta else []
    return [*orphans, *unreadable, *(item for camera in cameras for item in camera.video.not_kept)]
