"""A bag as an episode: its rows, streams, signals, state and calibration."""

import itertools
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from epireel.converters.api import EpisodeSpec, SourceError, Span, StreamSpec, limits, nearest, slug, spans_where
from epireel.converters.ros.cameras import Camera, first_camera, open_camera, set_depth_units, usual_form
from epireel.converters.ros.images import Array
from epireel.converters.ros.joints import JOINT_STATE, Positions, by_name, longer_trajectories
from epireel.converters.ros.listing import WRITE_AHEAD_LOG, Listing
from epireel.converters.ros.storage import open_file
from epireel.converters.ros.topics import Bag, Topic, set_times

_RESERVED = (
    *("episode", "frame_index", "timestamp_ns", "state", "state_valid", "action", "action_valid"),
    *("bad", "bad_reasons", "span", "source_rows"),
)
_CALIBRATION_TYPES = ("CameraInfo", "CameraCalibration")
_INTRINSICS = ("fx", "fy", "cx", "cy", "width", "height")
_UNIX_TIME_FROM_NS = 10**18
_STEP_BACK_NS = 10**9
_FAR_NS, _MOST_UNSHOWN = 500_000_000, 0.02


def describe(listing: Listing, salvage: bool, paths: dict[str, Path]) -> EpisodeSpec:
    bag = _read(listing, salvage, paths)
    forms = {topic: usual_form(topic) for topic in bag.topics if topic.is_camera and not topic.left_out}
    clock, cameras = set_times([topic for topic in bag.topics if not topic.left_out]), list[Camera]()
    for topic, form in forms.items():
        try:
            cameras += [open_camera(bag, topic, form, salvage)] if form else []
        except SourceError as error:
            bag.tolerate(f"{bag.where}: {error}", salvage)
            topic.leave_out("has no picture that can be read")
    if not (kept := [topic for topic in bag.topics if not topic.left_out]):
        reasons = [f"{topic.topic} {topic.left_out}" for topic in bag.topics[:5]]
        cause = f"no topic that epireel can read: {'; '.join(reasons)}" if reasons else "no messages"
        raise SourceError(" ".join([f"{bag.where} has {cause}.", *bag.faults]))

    names = _Names(kept)
    signals = {topic: by_name(topic.take_signal()) for topic in kept if not topic.is_camera}
    set_depth_units(cameras, signals)
    joints = [topic for topic in signals if topic.type == JOINT_STATE]
    positions = Positions.of(signals[joints[0]]) if len(joints) == 1 else None
    if listing.rows_from:
        leader, times = _named_leader(listing, kept, cameras)
    elif cameras:
        leader, times = (camera := first_camera(cameras)).topic, camera.times
    elif positions:
        leader, times = joints[0], positions.row_times
    else:
        times = np.unique((leader := max(kept, key=lambda topic: len(topic.times))).times)
    state, state_valid, findings = positions.at(times) if positions else (None, None, [])
    streams, clocks, derived = {}, {}, dict[str, list[str]]()
    for camera in cameras:
        name = names[camera.topic]
        rows, bad = camera.pair(name, times, camera.topic is leader)
        clocks[own := names.free(f"{name}_timestamps")] = camera.clock
        streams[name], findings = StreamSpec(camera.pictures, rows, camera.kind, own), findings + bad
        for number, plane in enumerate(camera.bit_planes):
            streams[bits := names.free(f"{name}_bits{number}")] = StreamSpec(plane, rows, "grey16", own)
            derived.setdefault(name, []).append(bits)
    stepped_back = _steps_back(leader, times)
    calibration, changing = _calibration(signals)
    notes = [*listing.notes, *(f"Salvaged. {fault}" for fault in bag.faults)]
    notes += _notes(bag, cameras, clock, joints, signals, changing)
    notes += (
        [f"The log's clock steps back in {leader.topic}. The rows that then overlap are bad."] if stepped_back else []
    )
    notes += [] if listing.rows_from else _unshown(leader, times, cameras)
    if (has_rate := times[0] < times[-1]) and (len(times) - 1) * 1e9 / (times[-1] - times[0]) > limits.HIGHEST_FPS:
        raise SourceError(
            f"{bag.where} has over {limits.HIGHEST_FPS:,} messages a second in {leader.topic}, the limit."
        )
    notes += [] if has_rate else ["Its rows span no time, so it has no rate. 1 fps stands in."]
    began = min(int(topic.logged.min()) for topic in kept)
    return EpisodeSpec(
        timestamps_ns=times,
        trusts_times=True,
        fps=None if has_rate else 1.0,
        streams=streams,
        state=state,
        state_valid=state_valid,
        state_vector=positions.vector if positions else None,
        signals={names[topic]: table for topic, table in signals.items()} | clocks,
        findings=findings + stepped_back,
        date=datetime.fromtimestamp(began // 10**9, UTC).date().isoformat() if began > _UNIX_TIME_FROM_NS else None,
        alignment="time",
        derived=derived,
        calibration=calibration,
        intrinsics=_INTRINSICS if "cameras" in calibration else (),
        original_keys=names.topics | ({"state": f"{joints[0].topic}/position"} if positions else {}),
        decisions={"clock": clock, "rows": names[leader]} | ({"salvage": {"faults": bag.faults}} if bag.faults else {}),
        notes=notes,
        not_kept=list(_not_kept(bag, cameras)),
        source_metadata={"topics": [_about(topic, names, bag) for topic in bag.topics]}
        | ({"custom_data": listing.custom_data} if listing.custom_data else {}),
    )


def _named_leader(listing: Listing, kept: list[Topic], cameras: list[Camera]) -> tuple[Topic, Array]:
    if not (leader := next((each for each in kept if each.topic.strip("/") == listing.rows_from.strip("/")), None)):
        known = ", ".join(each.topic for each in [*(camera.topic for camera in cameras), *kept][:8])
        raise SourceError(f"{listing.where} has no topic {listing.rows_from} for --rows-from. It has {known}.")
    return leader, next((camera.times for camera in cameras if camera.topic is leader), np.unique(leader.times))


def _unshown(leader: Topic, rows_ns: Array, cameras: list[Camera]) -> list[str]:
    """For the camera that runs longest where there are no rows."""
    shares = {
        each.topic.topic: float((np.abs(rows_ns[nearest(rows_ns, each.times)] - each.times) > _FAR_NS).mean())
        for each in cameras
    }
    topic = max(shares, key=shares.__getitem__, default="")
    if shares.get(topic, 0) <= _MOST_UNSHOWN or len(rows_ns) < 2:
        return []
    return [f"{leader.topic} gives the rows, and is silent for {shares[topic]:.0%} of {topic}. See --rows-from."]


def _read(listing: Listing, salvage: bool, paths: dict[str, Path]) -> Bag:
    bag = Bag(listing.where, [])
    for fault in listing.faults:
        bag.tolerate(fault, salvage)
    for key in listing.files:
        try:
            bag.files.append(file := open_file(paths[key], paths.get(key + WRITE_AHEAD_LOG)))
        except SourceError as error:
            if len(listing.files) == 1:
                raise
            bag.tolerate(str(error), salvage)
            continue
        if file.fault:
            bag.tolerate(f"{paths[key]} {file.fault}, as after a recorder was killed or a copy broke off.", salvage)
    bag.read(salvage)
    for key in listing.files:  # a file from a URL has a path only for now
        bag.faults = [fault.replace(str(paths[key]), f"Its file {key}") for fault in bag.faults]
    return bag


class _Names:
    """The names of streams and signals: `/camera/image_raw` becomes `camera_image_raw`. They differ in any case."""

    def __init__(self, topics: list[Topic]) -> None:
        self._taken = set(_RESERVED)
        self._names = {topic: self.free(slug(topic.topic, 100)) for topic in topics}
        self.topics: dict[str, str] = {}
        """By name. Where a topic has several types, the first has its name."""
        for topic, name in self._names.items():
            self.topics |= {} if topic.topic in self.topics.values() else {name: topic.topic}

    def __getitem__(self, topic: Topic) -> str:
        return self._names[topic]

    def free(self, wanted: str) -> str:
        wanted = f"raw_{wanted}" if wanted.lower() in _RESERVED else wanted
        choices = itertools.chain([wanted], (f"{wanted}_{number}" for number in itertools.count(2)))
        name = next(name for name in choices if name.lower() not in self._taken)
        self._taken.add(name.lower())
        return name


def _steps_back(leader: Topic, rows_ns: Array) -> list[Span]:
    """As after a simulation's reset. Two runs then share their times, and their messages cannot be told apart."""
    falls = np.flatnonzero(np.diff(leader.logged) < -_STEP_BACK_NS)
    if len(falls) > len(leader.logged) / 10:  # such disorder comes from the writer, not from the clock
        return []
    is_shared = np.zeros(len(rows_ns), bool)
    for fall in falls:
        before, after = leader.times[: fall + 1], leader.times[fall + 1 :]
        low, high = after[0], before[-1]
        # Parts that were only written out of order leave each other's times free.
        early, late = (own[(own >= low) & (own <= high)] for own in (before, after))
        if len(early) and len(late):
            is_shared |= (rows_ns >= max(early.min(), late.min())) & (rows_ns <= min(early.max(), late.max()))
    return spans_where(is_shared, "step_back")


def _calibration(signals: dict[Topic, pa.Table]) -> tuple[dict[str, Any], list[str]]:
    """Also gives the topics whose calibration changes. Every message stays in its signal."""
    cameras, transforms, changing = {}, dict[str, Any](), []
    for topic, table in signals.items():
        if topic.type.endswith(_CALIBRATION_TYPES):
            table = table.rename_columns([name.lower() for name in table.column_names])
            if "k" in table.column_names and (camera := _camera(table.slice(0, 1).to_pylist()[0])):
                cameras[topic.topic] = camera
                lists = table["k"].combine_chunks()
                changing += [] if lists[1:].equals(lists[:-1]) else [topic.topic]
        elif topic.topic.endswith("tf_static"):
            sent = (each for message in table.to_pylist() for each in message.get("transforms") or [message])
            transforms |= {
                each["child_frame_id"]: each for each in sent if isinstance(each, dict) and "child_frame_id" in each
            }
    found = {"cameras": cameras, "transforms": list(map(_transform, transforms.values()))}
    return {name: value for name, value in found.items() if value}, changing


def _camera(info: dict[str, Any]) -> dict[str, Any] | None:
    """Without the matrices K and P as such, which a resize would leave wrong. An uncalibrated camera sends zeros."""
    k, p, size = info["k"], info.get("p"), {"width": info.get("width"), "height": info.get("height")}
    if not isinstance(k, list) or len(k) != 9 or not k[0] or not all(size.values()):
        return None
    camera = {"frame_id": info.get("header.frame_id", info.get("frame_id"))}
    camera["intrinsics"] = {**size, "fx": k[0], "fy": k[4], "cx": k[2], "cy": k[5]}
    camera |= {"distortion_model": info.get("distortion_model"), "distortion": info.get("d")}
    if isinstance(p, list) and len(p) == 12 and p[0] and p[5]:
        shift = {"rotation": info.get("r"), "translation": [p[3] / p[0], p[7] / p[5]]}
        camera["rectified"] = {**size, "fx": p[0], "fy": p[5], "cx": p[2], "cy": p[6], **shift}
    return camera


def _transform(message: dict[str, Any]) -> dict[str, Any]:
    """From a `TransformStamped`, or from Foxglove's `FrameTransform`."""
    flat = pa.Table.from_pylist([message]).flatten().flatten().to_pylist()[0]
    values = {name.removeprefix("transform."): value for name, value in flat.items()}
    return {
        "parent": values.get("header.frame_id", values.get("parent_frame_id")),
        "child": values["child_frame_id"],
        "translation": [values.get(f"translation.{axis}") for axis in "xyz"],
        "rotation_xyzw": [values.get(f"rotation.{axis}") for axis in "xyzw"],
    }


def _notes(
    bag: Bag,
    cameras: list[Camera],
    clock: dict[str, Any],
    joints: list[Topic],
    signals: dict[Topic, pa.Table],
    changing: list[str],
) -> Iterator[str]:
    yield from (f"{topic.topic} is left out: it {topic.left_out}." for topic in bag.topics if topic.is_unexpected)
    if clock["times"] == "log" and any(topic.stamps is not None for topic in [*joints, *(c.topic for c in cameras)]):
        yield f"Its times are the log's, since {clock['because']}."
    if len(joints) > 1:
        keys = ", ".join(f"{topic.topic}/position" for topic in joints)
        yield f"It has several JointState topics, so it has no state. Choose with --state and --action: {keys}."
    for topic, table in signals.items():
        for name in (name for name in table.column_names if name.endswith("_unnamed")):
            count = len(table) - table[name].null_count
            yield f"In {count:,} messages of {topic.topic}, the values do not match the names. They are in {name}."
        if count := longer_trajectories(table):
            yield f"{count:,} messages of {topic.topic} have several points, so they give no valid `positions`."
    yield from (
        f"{topic} changes. The calibration has its first message, and its signal has all." for topic in changing
    )
    for camera in cameras:
        if count := int(camera.is_lost.sum()):
            yield f"{count:,} of the pictures of {camera.topic.topic} {_loss(camera)}. Their rows are bad."
        if camera.unit_m:
            yield f"{camera.topic.topic} is in steps of {camera.unit_m * 1000:.4g} mm, so its kind is grey16."


def _loss(camera: Camera) -> str:
    is_video = camera.form.packing in ("h264", "hevc")
    return "lack their keyframe" if is_video else "are empty, broken, or of another size or encoding than the rest"


def _not_kept(bag: Bag, cameras: list[Camera]) -> Iterator[str]:
    for topic in bag.topics:
        if topic.left_out:
            yield f"the topic {topic.topic} ({topic.type or 'of no type'}), which {topic.left_out}"
    for camera in cameras:
        if count := int(camera.is_lost.sum()):
            yield f"{count:,} of the pictures of {camera.topic.topic}, which {_loss(camera)}"


def _about(topic: Topic, names: _Names, bag: Bag) -> dict[str, Any]:
    first, *_ = topic.connections
    about = {"topic": topic.topic, "type": first.type, "encoding": first.encoding, "messages": topic.count}
    about["name"] = None if topic.left_out else names[topic]
    if not all(file.has_wrapper for file in bag.files):
        about["connections"] = [dict(connection.details) for connection in topic.connections]
        about["definition"] = first.definition if first.encoding != "protobuf" else None
    return about
