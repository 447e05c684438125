"""Recordings in each producer's real format and codec. Every frame carries its own number."""

import hashlib
import json
import os
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from cachetools import LRUCache

from epireel.converters.api import PlainVideo, rgb_converter
from epireel.converters.karma import sample as karma
from epireel.converters.ph2d import sample as ph2d
from epireel.converters.react import sample as react

SIZE = (48, 64)
START = karma.START_S
OLD, NEW = "2026-05-10", "2026-09-14"
REACT_STREAMS = ("view_left", "view_middle", "view_right", "tactile_left", "tactile_right")
DEPTH_STREAMS = ("depth_left", "depth_middle", "depth_right")
SCALARS = [f"tactile_{side}_{name}" for side in ("left", "right") for name in ("intensity", "area", "mixed")]


_videos = LRUCache(256 << 20, len)


def write_once(path, frames, settings, encode):
    """The same frames give the same file, which an encoder does not promise, and tests of "unchanged" rely on."""
    frames, digest = list(frames), hashlib.sha1(repr((path.suffix, settings)).encode())
    for frame in frames:
        digest.update(repr((frame.shape, frame.dtype)).encode() + frame.tobytes())
    path.parent.mkdir(parents=True, exist_ok=True)
    if (key := digest.digest()) in _videos:
        path.write_bytes(_videos[key])
    else:
        encode(path, frames)
        _videos[key] = path.read_bytes()


def record(encoder, path, frames):
    write_once(path, frames, encoder, encoder.write)


def numbered(number, tag=0, size=SIZE):
    """The top third holds 16 bits: 12 of the number and 4 of the tag. The rest is reddish, with a moving ramp."""
    height, width = size
    frame = np.empty((height, width, 3), np.uint8)
    frame[:] = (200, 90, 0)
    frame[..., 2] = (np.arange(width) * 3 + np.arange(height)[:, None] + 2 * number) % 120
    bits = ((number | tag << 12) >> np.arange(16) & 1).reshape(2, 8)
    rows, columns = np.arange(height // 3) * 6 // height, np.arange(width) * 8 // width
    frame[: height // 3] = (40 + 170 * bits[rows[:, None], columns])[..., None]
    return frame


def _bits_of(frames):
    frames = np.asarray(frames)
    height, width = frames.shape[-3:-1]
    rows, columns = (2 * np.arange(2) + 1) * height // 12, (2 * np.arange(8) + 1) * width // 16
    cells = frames[..., rows[:, None], columns, 1] > 125
    return cells.reshape(*cells.shape[:-2], 16) @ (1 << np.arange(16))


def number_of(frames):
    """Of one frame, or as a list, of many."""
    return (_bits_of(frames) & 0xFFF).tolist()


def tag_of(frames):
    return (_bits_of(frames) >> 12).tolist()


def depth_frame(number, size=SIZE):
    """Its first pixel is 1000 + the number."""
    return (1000 + number + 7 * np.arange(size[0] * size[1]).reshape(size)).astype(np.uint16)


def _misplaces_chroma(frame):
    """PyAV 15 does, where it must interpolate. Then ours is used, which test_environments compares with PyAV 18's."""
    is_blended = "420" in frame.format.name and (frame.height % 2 or frame.format.name.endswith("le"))
    return is_blended and not hasattr(frame, "color_trc")


def rgb(frame):
    """PyAV 15 obeys the frame's matrix and range only if it is told them, and told to change the matrix."""
    if _misplaces_chroma(frame):
        return rgb_converter()(frame)
    told = {"src_colorspace": frame.colorspace, "dst_colorspace": 0, "src_color_range": frame.color_range}
    return frame.to_ndarray(format="rgb24", **({} if hasattr(frame, "color_trc") else told))


def decode(path):
    """A whole file, decoded with PyAV."""
    with av.open(str(path)) as container:
        frames = list(container.decode(video=0))
    if _misplaces_chroma(frames[0]):
        return np.stack(list(PlainVideo(Path(path), "video").frames()))
    return np.stack([frame.to_ndarray() if frame.format.name == "gray16le" else rgb(frame) for frame in frames])


def age(folder):
    """Make files look finished long ago, so that convert does not wait to see whether they grow."""
    for path in Path(folder).rglob("*"):
        os.utime(path, (START, START))


def arm_message(side, index):
    """joint_pos[0] is the message's number, in thousandths."""
    sign = 1 if side == "left" else -1
    return {
        "joint_pos": [index / 1000, sign * 0.9, 0.7 + index / 7000, -0.2, 0, 0.3],
        "joint_vel": [0, 0, 0, 0, 0, index / 3],
        "joint_eff": [0, 1.5, 4.0, 1.1, 0, 0],
        "gripper_pos": [index % 100 / 100],
        "gripper_vel": [0.0],
        "gripper_eff": [0.05],
    }


def write_arm(path, side, times, message=arm_message, node=None, **options):
    topic = f"/{node or side}/joint_state"
    karma.write_mcap(path, ((topic, int((START + t) * 1e9), message(side, n)) for n, t in enumerate(times)), **options)


def write_camera(folder, node, times, tag=0, frames=None, size=SIZE):
    count = len(times) if frames is None else frames
    record(karma.ENCODER, folder / f"{node}-images-rgb.mp4", (numbered(n, tag, size) for n in range(count)))
    np.save(folder / f"{node}-rgb-timestamp.npy", START + np.asarray(times))


def karma_episode(
    root, name="episode_101500_0a1b2c3d", date="20260602", seconds=2.0, rates=(30, 30, 30), size=SIZE, **meta
):
    """Cameras top, left and right have tags 0, 1 and 2. Command n has n as its first target."""
    folder = Path(root) / date / name
    folder.mkdir(parents=True)
    karma.write_meta(folder, START, **meta)
    for tag, (camera, rate) in enumerate(zip(("top", "left", "right"), rates, strict=True)):
        write_camera(folder, f"camera_{camera}", 0.003 * tag + np.arange(round(seconds * rate)) / rate, tag, size=size)
    for side, offset in (("left", 0), ("right", 0.0021)):
        write_arm(folder / f"{side}.mcap", side, offset + np.arange(-0.02, seconds + 0.02, 0.005))
    commands = (
        (f"/molmoact2_policy/{side}_pos", int((START + t) * 1e9), {"joint_pos": [n, sign, 2, 3, 4, 5, 0.5]})
        for n, t in enumerate(np.arange(0.15, seconds, 0.1))
        for side, sign in (("left", 1), ("right", -1))
    )
    karma.write_mcap(folder / "molmoact2_policy.mcap", commands)
    age(folder)
    return folder


def react_episode(task, key, frames, corrected=False, depth=False, size=SIZE, columns=None, streams=REACT_STREAMS):
    """A stream's tag is its place in `streams`. Scalars and the left x count frames. `corrected` shifts by 15."""
    rows = np.arange(frames)
    touch = np.minimum(rows + 15, frames - 1) if corrected else rows
    for tag, name in enumerate(streams):
        numbers = touch if name.startswith("tactile") else rows
        record(react.ENCODER, task / "videos" / key / f"{name}.mp4", (numbered(int(n), tag, size) for n in numbers))
    for offset, name in enumerate(DEPTH_STREAMS if depth else ()):
        depths = (depth_frame(n + 500 * offset, size) for n in rows)
        record(react.DEPTH_ENCODER, task / "depth" / key / f"{name}.mkv", depths)
    table = {
        "frame_idx": rows.astype(np.int32),
        "timestamp": 1_778_400_000.25 + rows / 29.9,
        "sensor_left_pose": pa.array([[n, 0.1, 0.2, 0, 0, 0, 1] for n in rows.tolist()], pa.list_(pa.float32())),
        "sensor_right_pose": pa.array([[0.3, n / 7, 0.2, 0, 1, 0, 0] for n in rows.tolist()], pa.list_(pa.float32())),
        **{name: (touch + number / 8).astype(np.float32) for number, name in enumerate(SCALARS)},
    }
    (task / "meta" / key).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(table | (columns or {})), task / "meta" / f"{key}.parquet")


def react_task(root, episodes, name="motherboard", marker=False, **options):
    """`episodes` maps each "<date>/<episode>" to its length and its entry's bad intervals."""
    task = Path(root) / "data" / name
    for key, (frames, _) in episodes.items():
        react_episode(task, key, frames, **options)
    react.write_index(task, episodes)
    react.write_calibration(task / "calibration", options.get("size", SIZE))
    if marker:
        (Path(root) / "tasks.json").write_text(
            '{"tactile_latency": {"status": "CORRECTED_IN_DATA", "frames_shifted": 15}}'
        )
    return task


def ph2d_file(
    root, folder="001-grasp", number=0, frames=20, embodiment="human_zed", size=SIZE, datasets=None, **attributes
):
    """Cameras have tags 0 and 1, and state[:, 30] counts frames. A dataset given as None is left out."""
    action = np.zeros((frames, 128), np.float32)
    action[:, 30] = np.arange(frames) + 1
    action[:, 80] = number
    content = {
        f"observation.image.{side}": ph2d.padded_jpegs(numbered(n, tag, size) for n in range(frames))
        for tag, side in enumerate(("left", "right"))
    }
    content |= {"observation.state": action - np.eye(128, dtype=np.float32)[30], "action": action} | (datasets or {})
    path = Path(root) / folder / f"processed_episode_{number}.hdf5"
    attributes = {"description": "grasp the cup", "embodiment": embodiment, "sim": False} | attributes
    ph2d.write_file(path, {name: values for name, values in content.items() if values is not None}, attributes)
    return path


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def notes(episode):
    return " ".join(episode.metadata["notes"])


def reasons(episode):
    return {(span["reason"], span["start"], span["stop"]) for span in episode.metadata["findings"]}


def has_words(text, words):
    """Whether a message has each of these words, such as a file's name and its fault, in any order."""
    return all(word in text for word in words.split())


def mixed_tree(root):
    """Two karma episodes, an uncorrected React episode with depth and a new one, and two PH2D files."""
    karma_episode(root / "recordings_fail", seconds=10.0, rates=(29.6, 30.1, 30.0))
    karma_episode(root / "recordings_fail", "episode_102000_0a1b2c3e", instruction="fold the towel")
    episodes = {
        f"{OLD}/episode_000": (300, {"intensity_spikes": [[100, 106]], "ot_loss_L": [[200, 209]]}),
        f"{NEW}/episode_001": (70, {"pose_teleports_R": [[30, 33]]}),
    }
    react_task(root / "React", episodes, depth=True)
    ph2d_file(root / "PH2D", frames=40)
    ph2d_file(root / "PH2D", "002-pour", 3, embodiment="h1_inspire", description="pour the water")
    ph2d.write_metadata(root / "PH2D", {"001-grasp": "human_zed", "002-pour": "h1_inspire"})
    return root
