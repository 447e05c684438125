"""The reference reading of a karma episode, with the `mcap` library, `json.loads` and one lookup for each row.

It takes these decisions from the record: which camera gives the rows, which timestamps are out of order, which packets
were lost, and which topics are commands. It imports nothing from the other modules here, not even file names.
"""

import json
import math
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from mcap import records
from mcap.stream_reader import StreamReader
from mcap.writer import MCAP0_MAGIC

from epireel.converters.api import (
    Original,
    PlainEpisode,
    PlainStream,
    PlainVideo,
    SourceError,
    as_float32,
    closest,
    read_json_object,
    slug,
)

_SIDES = ("left", "right")
_HOLD_NS = 10**9

_META, _TIMES = "session_meta.json", "-rgb-timestamp.npy"
_VIDEO = re.compile(r"(?s)(?P<node>.*)-images-rgb(-(?P<eye>\w+)_rgb)?\.mp4")


class _Topic:
    """Payloads stay bytes until they are asked for, since parsed ones take ten times the memory."""

    def __init__(self, messages: list[tuple[int, bytes]]) -> None:
        messages.sort(key=lambda message: message[0])
        self.times, self._payloads = [time for time, _ in messages], [payload for _, payload in messages]

    def __getitem__(self, number: int) -> Any:
        return json.loads(self._payloads[number])

    def rows(self) -> Iterator[dict[str, Any]]:
        free = "raw_timestamp_ns"
        while any(f'"{free}"'.encode() in payload and free in json.loads(payload) for payload in self._payloads):
            free = f"raw_{free}"
        for number, time in enumerate(self.times):
            values = {free if key == "timestamp_ns" else key: value for key, value in self[number].items()}
            yield {"timestamp_ns": time, **values}


@dataclass(frozen=True)
class _Camera:
    node: str
    video: PlainVideo
    stamps: list[int]
    """As recorded."""
    ticks: list[int]
    """For each frame, the number of its timestamp."""
    times: list[int]
    """The timestamps up to the last frame's, put in order."""


def read(original: Original, paths: dict[str, Path]) -> PlainEpisode:
    decisions, not_kept = original.record["decisions"], list[str]()
    topics: dict[str, _Topic] = {}
    origins: dict[str, tuple[str, str]] = {}  # each signal's file and topic
    for name in [name for name in paths if name.endswith(".mcap")]:
        topics |= (found := _read_mcap(original, name, paths[name], not_kept))
        for topic in found:  # of two topics with one signal name, the one that is spelled as karma's are
            if slug(topic) not in origins or re.fullmatch(r"/\w+/\w+", topic):
                origins[slug(topic)] = name, topic
    meta = _read_meta(original, paths)
    cameras = _read_cameras(original, paths, partial(_start_ns, meta, topics))
    if (first := cameras.get(decisions["alignment"]["rows_from"])) is None:
        raise SourceError(f"the video of {decisions['alignment']['rows_from']} is missing")

    times, streams, bad = first.times, {}, dict[str, Sequence[int]]()
    signals: dict[str, Iterable[dict[str, Any]]] = {}
    for name, camera in cameras.items():
        ticks = camera.ticks
        stamped = [tick for tick in ticks if tick < len(camera.stamps)]
        if camera.node == first.node or original.options["align"] == "index":
            rows = [closest(ticks, row) for row in range(len(times))]
            bad[f"{name}_gap"] = [row for row, frame in enumerate(rows) if ticks[frame] != row and row < ticks[-1]]
        else:
            moments = [camera.times[tick] for tick in stamped]
            rows = [closest(moments, time) for time in times]
        streams[name] = PlainStream(camera.video.frames, rows)
        signals[f"{name}_timestamps"] = [{"timestamp_ns": stamp} for stamp in camera.stamps]
        if ticks[-1] >= len(ticks):
            signals[f"{name}_frame_times"] = [{"timestamp_ns": camera.stamps[tick]} for tick in stamped]
        not_kept += camera.video.unheld

    arms = _arms(topics)
    commands = {side: topics.get(name) for side, name in decisions["action"]["topics"].items()}
    states = [_state(arms, time) for time in times]
    actions = [_action(commands, time) if arms and commands.keys() == arms.keys() else None for time in times]
    return PlainEpisode(
        common={
            "timestamp_ns": times,
            "state": [values for values, _ in states],
            "state_valid": [valid for _, valid in states],
            "action": actions,
            "action_valid": [action is not None for action in actions],
        },
        streams=streams,
        bad=bad,
        signals=signals | {signal: topics[topic].rows() for signal, (_, topic) in origins.items()},
        metadata=meta,
        compared={name: [topic for file, topic in origins.values() if file == name] for name, _ in origins.values()},
        unheld=not_kept,
    )


def _read_cameras(original: Original, paths: dict[str, Path], start_ns: Callable[[], int]) -> dict[str, _Camera]:
    cameras, decisions = {}, original.record["decisions"]
    for match in filter(None, map(_VIDEO.fullmatch, paths)):
        file, node = match[0], match["node"]
        name = slug(f"{node}_{match['eye']}" if match["eye"] else node)
        stored = original.record["streams"].get(name)
        salvaged = stored["source_frames"] if stored and original.options["salvage"] else None
        video = PlainVideo(paths[file], file, salvaged)
        if node + _TIMES in paths:
            stamps = [int(float(second) * 1e9) for second in np.load(paths[node + _TIMES])]
        elif name in decisions.get("salvage", {}).get("estimated_times", ()):
            start = start_ns()
            stamps = [start + round(frame * 1e9 / video.rate) for frame in range(video.count)]
        else:
            raise SourceError(f"{node}{_TIMES} is missing")
        skips = decisions.get("skipped_frames", {}).get(name, ())
        ticks = [
            tick + sum(lost for at, lost in skips if at <= frame) for frame, tick in enumerate(_ticks(video, stamps))
        ]
        times = _filled(stamps[: ticks[-1] + 1], decisions.get("untrusted_timestamps", {}).get(name, ()))
        cameras[name] = _Camera(node, video, stamps, ticks, times)
    return cameras


def _ticks(video: PlainVideo, stamps: list[int]) -> list[int]:
    """The number of each frame's timestamp. The video's own times may show holes that the stamps do not have."""
    steps = [later - earlier for earlier, later in pairwise(video.seconds)]
    if not steps or min(steps) <= 0:
        return list(range(video.count))
    period = fmean(step for step in steps if step < 1.5 * min(steps))
    if any(abs(step / period - round(step / period)) > 0.25 for step in steps):
        return list(range(video.count))
    apart = [
        (stamp - stamps[0]) / 1e9 - (time - video.seconds[0])
        for stamp, time in zip(stamps, video.seconds, strict=False)
    ]
    if len(stamps) == video.count and max(map(abs, apart)) < 0.75 * period:
        return list(range(video.count))
    ticks = list(accumulate((round(step / period) for step in steps), initial=0))
    lead = round(video.seconds[0] / period)
    return [tick + lead for tick in ticks] if lead > 0 and ticks[-1] + lead < len(stamps) else ticks


def _filled(stamps: list[int], untrusted: Iterable[Sequence[int]]) -> list[int]:
    """With the untrusted ones spaced evenly between their neighbours."""
    times = list(stamps)
    for start, stop in untrusted:
        before, after = stamps[start - 1 if start else stop], stamps[stop if stop < len(stamps) else start - 1]
        for tick in range(start, stop):
            times[tick] = before + (after - before) * (tick - start + 1) // (stop - start + 1)
    return times


def _read_mcap(original: Original, name: str, path: Path, not_kept: list[str]) -> dict[str, _Topic]:
    channels: dict[int, records.Channel] = {}
    messages, is_kept, others = defaultdict(list), {}, set()
    with path.open("rb") as file:
        try:
            for item in StreamReader(file, validate_crcs=True).records:
                if isinstance(item, records.Channel):
                    channels[item.id] = item
                    is_kept[item.id] = (
                        item.message_encoding == "json" and slug(item.topic) in original.record["signals"]
                    )
                elif isinstance(item, records.Message) and is_kept[item.channel_id]:
                    messages[channels[item.channel_id].topic].append((item.log_time, item.data))
                elif isinstance(item, records.Message):
                    others.add(f"the topic {channels[item.channel_id].topic}")
        except Exception as error:  # a file that ends early fails in many ways
            if not original.options["salvage"] or _has_footer(path):
                raise SourceError(f"{path} cannot be read to its end ({type(error).__name__}: {error})") from None
            if path.stat().st_size:
                others.add("whatever follows its last whole record")
    not_kept += [f"{name}: {other}" for other in sorted(others)]
    return {topic: _Topic(found) for topic, found in messages.items()}


def _has_footer(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - len(MCAP0_MAGIC), len(MCAP0_MAGIC)))
        return file.read() == MCAP0_MAGIC


def _read_meta(original: Original, paths: dict[str, Path]) -> dict[str, Any]:
    try:
        return read_json_object(paths[_META]) or {} if _META in paths else {}
    except SourceError:
        if not original.options["salvage"]:
            raise
        return {}


def _start_ns(meta: dict[str, Any], topics: dict[str, _Topic]) -> int:
    start = meta.get("episode_start_time")
    if isinstance(start, int | float) and 0 < start < 9e9:
        return int(start * 1e9)
    return min(topic.times[0] for topic in topics.values())


def _arms(topics: dict[str, _Topic]) -> dict[str, _Topic]:
    arms = {}
    for name, topic in topics.items():
        if name.endswith("/joint_state") and "leader" not in name and "gello" not in name:
            arms["right" if "right" in name.lower() and "left" not in name.lower() else "left"] = topic
    return arms


def _state(arms: dict[str, _Topic], time: int) -> tuple[list[float], list[bool]]:
    values: list[Any] = []
    present = []
    for side in _SIDES:
        if side not in arms:
            values += [0.0] * 7
            present += [False] * 7
            continue
        message = arms[side][closest(arms[side].times, time)]
        joints, gripper = message.get("joint_pos") or [None] * 6, message.get("gripper_pos")
        listed = gripper if isinstance(gripper, list) else [gripper]
        grippers = [value for value in listed[:1] if value is not None] + joints[6:]
        values += [*joints[:6], grippers[0] if grippers else 0.0]
        present += [True] * 6 + [bool(grippers)]
    state = as_float32(values)
    return state, [is_there and math.isfinite(value) for is_there, value in zip(present, state, strict=True)]


def _action(commands: dict[str, _Topic | None], time: int) -> list[float] | None:
    values: list[Any] = []
    for side in _SIDES:
        if side not in commands:
            values += [0.0] * 7
            continue
        topic = commands[side]
        sent = bisect_right(topic.times, time) if topic else 0
        if not topic or not sent or time - topic.times[sent - 1] > _HOLD_NS:
            return None
        values += topic[sent - 1].get("joint_pos") or [None]
    action: list[float] = as_float32(values)
    return action if all(map(math.isfinite, action)) else None
