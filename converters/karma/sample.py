"""Writes karma episodes as its recorder does."""

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from mcap.writer import Writer

from epireel.converters.api import Encoder, scene
from epireel.converters.karma.cameras import TIMES_SUFFIX, VIDEO_SUFFIX
from epireel.converters.karma.describe import META

ENCODER = Encoder("libx264", "yuv420p", (("crf", "18"), ("profile", "baseline")))
START_S = 1_780_394_400.0
_CAMERAS = {"top": (29.6, 0.0), "left": (30.1, -1.0), "right": (30.0, 1.0)}


def write_samples(root: Path, seconds: float, size: tuple[int, int]) -> None:
    for number in range(2):
        folder = root / "recordings_fail" / "20260602" / f"episode_10{number}000_5a3b1c0{number}"
        folder.mkdir(parents=True)
        start = START_S + 600 * number
        write_meta(folder, start, instruction="press the cube")
        for name, (rate, angle) in _CAMERAS.items():
            times = np.arange(0.004 * angle + 0.01, seconds, 1 / rate)
            if number and name == "left":  # a wrist camera that stalls
                times = times[(times < 0.5 * seconds) | (times > 0.5 * seconds + 0.4)]
            ENCODER.write(folder / f"camera_{name}{VIDEO_SUFFIX}", (scene.view(t, size, angle, number) for t in times))
            np.save(folder / f"camera_{name}{TIMES_SUFFIX}", start + times)
        for side in ("left", "right"):
            states = (
                (f"/{side}/joint_state", int((start + t) * 1e9), _state(t, side)) for t in np.arange(0, seconds, 0.005)
            )
            write_mcap(folder / f"{side}.mcap", states)
        commands = (
            (f"/molmoact2_policy/{side}_pos", int((start + t) * 1e9), {"joint_pos": _pose(t + 0.1, side)})
            for t in np.arange(0.2, seconds, 0.1)
            for side in ("left", "right")
        )
        write_mcap(folder / "molmoact2_policy.mcap", commands)


def write_mcap(path: Path, messages: Iterable[tuple[str, int, Any]], **options: Any) -> None:
    """Each message is its topic, its log time in nanoseconds and its payload."""
    with path.open("wb") as file:
        writer, channels = Writer(file, **options), dict[str, int]()
        writer.start()
        for topic, time, payload in messages:
            if topic not in channels:
                channels[topic] = writer.register_channel(
                    topic, "json", writer.register_schema(topic, "jsonschema", b"{}")
                )
            writer.add_message(channels[topic], time, json.dumps(payload).encode(), time)
        writer.finish()  # type: ignore[no-untyped-call]


def write_meta(folder: Path, start: float, **extra: Any) -> None:
    arms = [
        {"name": side, "published_topics": ["joint_state"], "subscribed_topics": [f"molmoact2_policy/{side}_pos"]}
        for side in ("left", "right")
    ]
    meta = {"session_start_time": start - 20, "episode_start_time": start, "record_topic": None, "nodes": arms}
    (folder / META).write_text(json.dumps(meta | extra, indent=2))


def _pose(seconds: float, side: str) -> list[float]:
    up, sway = scene.lift(seconds), math.sin(seconds + (side == "right"))
    return [0.3 * sway, 0.9 - 0.4 * up, 0.7 + 0.3 * up, -0.2 * up, 0.1 * sway, 0.3, 0.4 + 0.6 * up]


def _state(seconds: float, side: str) -> dict[str, list[float]]:
    pose = np.array(_pose(seconds, side))
    speed = (np.array(_pose(seconds + 0.005, side)) - pose) / 0.005
    effort = np.array([0, 1.5, 4.0, 1.1, 0, 0, 0.05]) + scene.pressure(seconds)
    parts = {"pos": pose, "vel": speed, "eff": effort}
    joints = {f"joint_{name}": values[:6].tolist() for name, values in parts.items()}
    return joints | {f"gripper_{name}": values[6:].tolist() for name, values in parts.items()}
