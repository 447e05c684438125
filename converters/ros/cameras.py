"""The streams of a bag's picture topics, and which frame of each goes with which row."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from epireel.converters.api import (
    ImageFrames,
    PixelFrames,
    SourceError,
    Span,
    VideoPackets,
    doubtful_pairing,
    nearest,
    spans_where,
)
from epireel.converters.ros import images
from epireel.converters.ros.images import Array, Form
from epireel.converters.ros.topics import SALVAGE, Bag, Topic

_LEAST_REACH_NS = 50_000_000
_LEAST_HOLE_STEPS = 2.5
_MOST_MISSED = 600  # frames of another camera


@dataclass
class Camera:
    topic: Topic
    form: Form
    pictures: ImageFrames | PixelFrames | VideoPackets
    times: Array
    """Of every picture that was sent, in order. The next two have an entry for each."""
    frames: Array
    """Its frame, or if it is lost the nearest."""
    is_lost: Array
    clock: pa.Table
    """A row for each frame."""
    bit_planes: list[PixelFrames] = field(default_factory=list)
    unit_m: float | None = None
    """For depth that is not in millimetres, the metres of one step."""

    @property
    def kind(self) -> str:
        if not self.form.is_16_bit_grey:
            return "rgb"
        is_distance = self.form.encoding != "mono16" or "depth" in self.topic.topic.lower()
        return "depth" if is_distance and self.unit_m is None else "grey16"

    def pair(self, name: str, rows_ns: Array, gives_rows: bool) -> tuple[Array, list[Span]]:
        """Each row's frame, and the bad rows."""
        sent = np.arange(len(rows_ns)) if gives_rows else nearest(self.times, rows_ns)
        is_far = np.abs(self.times[sent] - rows_ns) > reach_of(self.times)
        bad = spans_where(is_far, f"{name}_gap") + spans_where(self.is_lost[sent], f"{name}_lost")
        return self.frames[sent], bad + doubtful_pairing(name, self._lack_a_keyframe()[self.frames[sent]] & ~is_far)

    def _lack_a_keyframe(self) -> Array:
        """The frames after a hole in the times that had room for one. If a whole GOP is lost, no packet shows it."""
        is_doubted = np.zeros(self.pictures.count, bool)
        if not isinstance(self.pictures, VideoPackets) or len(keys := np.flatnonzero(self.pictures.is_key)) < 2:
            return is_doubted
        times = self.times[~self.is_lost]
        steps = np.diff(times) / max(_usual_step(times), 1)
        for first in np.flatnonzero(steps > max(np.median(np.diff(keys)), _LEAST_HOLE_STEPS)) + 1:
            is_doubted[first : np.append(keys, len(times))[keys.searchsorted(first)]] = True
        return is_doubted


def reach_of(times: Array) -> int:
    """How far from a row the nearest of these times may be: two of their usual steps."""
    return max(2 * _usual_step(times), _LEAST_REACH_NS)


def _usual_step(times: Array) -> int:
    steps = np.sort(np.diff(np.unique(times)))
    return int(steps[(len(steps) - 1) // 2]) if len(steps) else 0


def usual_form(topic: Topic) -> Form | None:
    """That of most of its pictures. Without one that a store can hold, the topic is left out."""
    form = next((form for form, _ in Counter(topic.forms).most_common() if form), None)
    if form is None:
        topic.leave_out("has only pictures that are empty, broken or over the limit in size")
    elif form.packing == "unknown":
        topic.leave_out(f"has pictures in {form.encoding!r}, which epireel does not read")
    return None if topic.left_out else form


def open_camera(bag: Bag, topic: Topic, form: Form, salvage: bool) -> Camera:
    read, times = bag.reader(topic), topic.times[topic.order]
    fps = 1e9 / (_usual_step(times) or 1e9)
    if form.packing in ("h264", "hevc"):
        return _video(topic, form, read, fps)
    order, decoder = topic.order.tolist(), topic.decoder
    lost = {frame for frame, number in enumerate(order) if topic.forms[number] != form}
    planes = []
    pictures: ImageFrames | PixelFrames
    if form.packing == "image":

        def image(frame: int) -> bytes:
            return b"" if frame in lost else images.image_of(decoder.data_of(read(order[frame])))

        pictures = ImageFrames(topic.topic, len(order), image, fps, "bgr" if form.encoding == "bgr" else "rgb")
    else:

        def samples(frame: int) -> Array:
            try:
                return images.samples_of(form, decoder, read(order[frame]))
            except ValueError as error:
                cause = f"{bag.where} is damaged at picture {frame} of {topic.topic}: {error}."
                raise SourceError(f"{cause} {SALVAGE}") from None

        # Damage shows only in decoding, which is too slow to do twice without need.
        for frame in sorted({*range(len(order))} - lost) if salvage and form.packing != "raw" else ():
            try:
                samples(frame)
            except SourceError:
                lost.add(frame)

        def picture(frame: int) -> Array:
            return images.picture_of(form.encoding, samples(frame))

        def plane(number: int, frame: int) -> Array:
            return images.bit_planes(samples(frame))[..., number]

        shape = (len(order), form.height, form.width, *(() if form.is_16_bit_grey else (3,)))
        pictures = PixelFrames(topic.topic, shape, picture, sorted(lost))
        for number in range(images.plane_count(form.encoding, topic.has_alpha)):
            shape = (len(order), images.rows_of(form), form.width)
            planes.append(PixelFrames(topic.topic, shape, partial(plane, number), sorted(lost)))
    frames = pictures.usual_rows()
    return Camera(topic, form, pictures, times, frames, frames != np.arange(len(frames)), topic.take_signal(), planes)


def _video(topic: Topic, form: Form, read: Callable[[int], Any], fps: float) -> Camera:
    """Packets are decoded in the order in which they arrived. The frames that come out take the times in order."""
    arrival = np.argsort(topic.logged, kind="stable")
    codec: Literal["h264", "hevc"] = "h264" if form.packing == "h264" else "hevc"
    video = VideoPackets(
        topic.topic, codec, len(arrival), lambda number: bytes(topic.decoder.data_of(read(arrival[number]))), fps
    )
    is_frame, is_skipped = np.zeros((2, len(arrival)), bool)
    is_frame[arrival[video.messages]], is_skipped[arrival[video.skipped]] = True, True
    if video.count != len(video.messages):
        raise SourceError(f"{topic.topic} has {len(video.messages)} packets, and {video.count} frames.")
    sent = topic.order[(is_frame | is_skipped)[topic.order]]
    frames = (np.cumsum(is_frame[sent]) - 1).clip(0)
    return Camera(topic, form, video, topic.times[sent], frames, is_skipped[sent], topic.take_signal(is_frame))


def set_depth_units(cameras: list[Camera], signals: dict[Topic, pa.Table]) -> None:
    """RealSense's recorder states them in each picture, or in a topic. Some of its cameras have finer steps."""
    stated = [table["data"] for topic, table in signals.items() if re.search("/option/Depth.Units/value$", topic.topic)]
    for camera in (camera for camera in cameras if camera.kind == "depth"):
        own = [camera.clock["depth_units"]] if "depth_units" in camera.clock.column_names else []
        units = (unit for column in own + stated for unit in column.to_pylist() if unit)
        camera.unit_m = next((unit for unit in units if abs(unit - 0.001) > 1e-7), None)


def first_camera(cameras: list[Camera]) -> Camera:
    """The first by its topic's name. Depth comes after the others, and so does a camera that is silent for long."""

    def is_silent(camera: Camera) -> bool:
        # Its rows would leave out that time, and the others' frames in it would all go into one chunk.
        missed = max(int(np.bincount(camera.times.searchsorted(other.times)).max()) for other in cameras)
        return missed > _MOST_MISSED or 10 * len(camera.times) < max(len(other.times) for other in cameras)

    return min(cameras, key=lambda camera: (is_silent(camera), camera.kind != "rgb"))
