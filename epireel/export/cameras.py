"""A camera as a feature: whether it is video or images, how it is written, and how meta/info.json declares it.

Each segment of a video feature is written as an MP4 file, its clip. Frame i is the segment's row i, and the file holds
no other frame. Packets are copied where packets.py allows it, and the other frames are encoded. Touch and depth are
encoded without loss. Encoded frames are decoded again to check them. Copied packets are checked against their
checksums, and only those are decoded that sampling.py chooses for the statistics.

An image feature is a column of image files, which LeRobot keeps in its tables.
"""

import io
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from fractions import Fraction
from functools import cache, cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

import cv2
import msgspec
import numpy as np
import pyarrow as pa

from epireel.converters.formats.video_file import VideoFile
from epireel.export.packets import (
    ENCODERS,
    Joining,
    Obstacle,
    can_follow_other_packets,
    keeps_its_codec,
    matching_encoder,
    must_be_lossless,
    places_of_rows,
    read_chunk,
    read_packets,
    run_to_copy,
)
from epireel.export.sampling import Sample, choose_sample, count_pixels
from epireel.readers.cursor import Cursor
from epireel.readers.episode import Episode
from epireel.readers.stream import each_frame
from epireel.schema.errors import DamageError, EpireelError, SourceError
from epireel.schema.record import Key
from epireel.schema.spans import Array
from epireel.schema.video import encoder, remux
from epireel.schema.video.bitstream import ParameterSets
from epireel.schema.video.chunk import BLOSC, JPEG, MOST_REORDERED, PNG, Coding
from epireel.schema.video.decoder import Picture
from epireel.schema.video.pixels import PixelConverter

Declared = dict[str, Any]
"""A feature's entry in meta/info.json."""

_DETAILS = ("video_info", "info")
"""The members of a camera's declaration that describe its files."""
_HAS_AUDIO = ("has_audio", "video.has_audio")
_VIDEO_DETAILS = ("height", "width", "channels", "fps", "codec", "pix_fmt")
_ENCODER_SETTINGS = {f"video.{name}" for name in ("g", "crf", "preset", "fast_decode", "extra_options")}
_MILLIMETRES_PER_METRE = 1000
_IMAGE = pa.struct({"bytes": pa.binary(), "path": pa.string()})


class Form(StrEnum):
    VIDEO = auto()
    IMAGES = auto()
    ORIGINAL_IMAGES = auto()
    """Copied from the signal that holds the source's image files."""


@dataclass(frozen=True)
class VideoFormat:
    codec: str
    pixel_format: str
    is_original: bool
    """Whether the packets are those that the source's encoder made."""


@dataclass(frozen=True)
class Clip:
    """A segment's MP4 file. The arrays are as in a PacketRun."""

    path: Path
    coding: Coding
    order: Array
    keys: Array
    delay: int = 0
    resets_decoder: bool = True
    """Whether its first frame makes a decoder forget all earlier ones."""

    def can_follow(self, other: "Clip") -> bool:
        """Whether it decodes to the same pixels after that one in a shared file."""
        is_alike = (self.coding, self.delay) == (other.coding, other.delay)
        return is_alike and self.resets_decoder and not self.coding.colours_vary


@dataclass(frozen=True)
class Video:
    """What was written for one segment of a video feature."""

    histograms: Array
    format: VideoFormat
    clip: Clip | None
    """None for a link."""
    encoded_frames: int = 0
    is_lossless: bool = False
    """Whether those frames were encoded without loss."""
    why_encoded: Obstacle | None = None
    """Set if all frames were encoded."""
    hides_keyframes: bool = False


@dataclass(frozen=True)
class Images:
    """One segment of an image feature."""

    histograms: Array
    column: pa.Array | None
    """None for a link."""
    are_copied: bool


@dataclass(frozen=True)
class Camera:
    name: str
    key: Key
    declared: Declared
    form: Form = Form.VIDEO
    channels: int = 3
    full_scale: int = 255
    """The pixel value that LeRobot's statistics count as 1. For depth, a metre or a millimetre."""

    @property
    def is_depth(self) -> bool:
        return self.key.kind == "depth"

    @property
    def details(self) -> Declared:
        members = [self.declared.get(name) for name in _DETAILS]
        return {name: value for each in members if isinstance(each, dict) for name, value in each.items()}

    @property
    def had_sound(self) -> bool:
        return any(map(self.details.get, _HAS_AUDIO))

    @property
    def originals(self) -> str:
        """The name of the signal for `Form.ORIGINAL_IMAGES`."""
        return f"{self.name}_originals"

    def new_histograms(self) -> Array:
        return np.zeros((1, 1 << 16) if self.key.is_16_bit else (min(self.channels, 3), 1 << 8), np.int64)

    def declaration(self, formats: Counter[VideoFormat], fps: float) -> Declared:
        """`declared`, corrected to match the files. If they have several formats, it names the most common."""
        declared, (height, width) = dict(self.declared), self.key.shape[:2]
        channels_first, channels_last = [self.channels, height, width], [height, width, self.channels]
        if declared.get("shape") not in (channels_first, channels_last, list(self.key.shape)):
            first_name = names[0] if isinstance(names := declared.get("names"), list) and names else None
            declared["shape"] = channels_first if first_name in ("channel", "channels") else channels_last
        actual: Declared = {"video.height": height, "video.width": width, "video.channels": self.channels}
        stale = set[str]()
        if self.form is Form.VIDEO:
            ((usual, _),) = formats.most_common(1)
            # LeRobot's editing tools fail on a pixel format that their encoder for the codec does not have.
            pixel_format = None if (usual.codec, usual.pixel_format) == ("h264", "gbrp") else usual.pixel_format
            actual |= {"video.fps": fps, "video.codec": usual.codec, "video.pix_fmt": pixel_format}
            stale = set() if usual.is_original else _ENCODER_SETTINGS
        actual |= dict.fromkeys(_HAS_AUDIO, False)
        for member in _DETAILS:
            if isinstance(details := declared.get(member), dict):
                kept = [name for name in details if name not in stale and not name.startswith("audio.")]
                declared[member] = {name: actual.get(name, details[name]) for name in kept}
        if self.key.kind == "tactile":  # so that an import of the dataset knows it
            declared["info"] = (info if isinstance(info := declared.get("info"), dict) else {}) | {"is_tactile": True}
        return declared | {"dtype": "video" if self.form is Form.VIDEO else "image"}


def new_camera(name: str, key: Key) -> Camera:
    """For a stream that was not imported. `declaration` fills in its shape and details."""
    info = {f"video.{detail}": None for detail in _VIDEO_DETAILS} | {"has_audio": False, "is_depth_map": False}
    return Camera(name, key, {"dtype": "video", "shape": [], "names": ["height", "width", "channels"], "info": info})


def imported_camera(episode: Episode, runs: list[tuple[int, int]], name: str, declared: Declared) -> Camera:
    camera, stored = Camera(name, episode.key_info[name], declared), episode.record.streams[name]
    # Copied images may be grey, or have an alpha channel.
    sides, shape = list(camera.key.shape[:2]), declared.get("shape")
    channels = next((count for count in (1, 4) if shape in ([*sides, count], [count, *sides])), 3)
    if camera.originals in episode.record.signals and not stored.lossy:
        return replace(camera, form=Form.ORIGINAL_IMAGES, channels=channels)
    if str(declared.get("dtype")).lower() == "image":
        return replace(camera, form=Form.IMAGES, channels=channels if stored.codec in (JPEG, PNG) else 3)
    # Depth is never quantised a second time, so it stays video only if its original codes can be kept.
    if camera.key.is_16_bit and not (
        episode.chunk_index(name, 0).coding.depth_table and keeps_its_codec(episode, name, runs)
    ):
        return replace(camera, form=Form.IMAGES)
    return camera


def common_camera(old: Camera, new: Camera) -> Camera | None:
    """A camera that fits the episodes of both, if there is one."""
    if (old.key.shape, old.is_depth) != (new.key.shape, new.is_depth):
        return None
    # Under other settings, the same codes or bytes mean another depth.
    if (old.form, old.channels) == (new.form, new.channels) and not (old.is_depth and old.details != new.details):
        return old
    return replace(old, form=Form.IMAGES, channels=3)


def with_depth_units(camera: Camera) -> Camera:
    """Sets the scale of 16-bit pictures. Depth that is written from the store's pixels is always in millimetres."""
    if not camera.is_depth:
        return replace(camera, channels=1, full_scale=1) if camera.key.is_16_bit else camera
    unit = camera.details.get("depth_unit")
    if camera.form is not Form.IMAGES:
        is_metres = unit == "m" or (unit is None and camera.form is Form.ORIGINAL_IMAGES)
        return replace(camera, channels=1, full_scale=_MILLIMETRES_PER_METRE if is_metres else 1)
    declared = camera.declared
    if unit == "m" or str(declared.get("dtype")).lower() != "image":
        declared = {name: value for name, value in declared.items() if name not in _DETAILS}
        declared["info"] = {"is_depth_map": True, "depth_unit": "mm"}
    return replace(camera, declared=declared, channels=1, full_scale=1)


class _InexactError(EpireelError):
    """A frame that was encoded without loss does not decode to the store's pixels."""


@dataclass(frozen=True)
class _Piece:
    """Consecutive frames from one encoder. The arrays are as in a PacketRun."""

    packets: Iterable[memoryview]
    order: Array
    keys: Array
    extradata: bytes


def video_rate(fps: float) -> Fraction:
    return Fraction(fps).limit_denominator(1001)


class VideoWriter:
    """Writes the segments of one stream of one episode as MP4 files. Several threads may use it at once."""

    def __init__(self, episode: Episode, camera: Camera, fps: float, joining: Joining, step: int) -> None:
        """`step` is that of the sample for the statistics."""
        self._episode, self._camera, self._stream, self._joining = episode, camera, camera.name, joining
        self._rate, self._source, self._step = video_rate(fps), episode.chunk_index(camera.name, 0).coding, step
        self._is_lossless = must_be_lossless(episode, camera.name)
        self._is_scaled = camera.key.shape != episode.key_info[camera.name].shape
        self._first_chunk = cache(partial(read_chunk, episode, camera.name, 0))

    def write(self, path: Path, start: int, stop: int) -> Video:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            return self._write(path, range(start, stop))
        except _InexactError:  # an encoder's output may differ from run to run
            return self._write(path, range(start, stop))

    def _write(self, path: Path, rows: range) -> Video:
        episode, stream, source = self._episode, self._stream, self._source
        run = run_to_copy(episode, stream, rows.start, rows.stop, self._camera.key)
        if isinstance(run, Obstacle):
            clip = self._write_encoded(path, rows)
            form = VideoFormat(clip.coding.codec, clip.coding.pixel_format, is_original=False)
            histograms = self._histograms(path, rows, range(0))
            return Video(histograms, form, clip, len(rows), self._is_lossless, why_encoded=run)
        copied = _Piece(read_packets(episode, stream, run.places), run.order, run.keys, source.extradata)
        before, after = (
            [self._encoded(part)[1]] if part else []
            for part in (range(rows.start, run.rows.start), range(run.rows.stop, rows.stop))
        )
        clip = self._mux(path, self._first_chunk(), source, [*before, copied, *after])
        if not before and not can_follow_other_packets(episode, stream, run.places[0]):
            clip = replace(clip, resets_decoder=False)
        form = VideoFormat(source.codec, source.pixel_format, not episode.record.streams[stream].lossy)
        histograms, encoded = self._histograms(path, rows, run.rows), len(rows) - len(run.rows)
        return Video(histograms, form, clip, encoded, self._is_lossless, hides_keyframes=run.hides_keyframes)

    def _write_encoded(self, path: Path, rows: range) -> Clip:
        if not self._joining.copies:
            coding, keys = self._encode(str(path), rows)
            coding = msgspec.structs.replace(coding, extradata=remux.extradata_of(str(path)))
            return Clip(path, coding, np.arange(len(rows)), keys)
        chunk, piece = self._encoded(rows)
        return self._mux(path, chunk.data, chunk.index.coding, [piece])

    def _mux(self, path: Path, like: bytes, coding: Coding, pieces: list[_Piece]) -> Clip:
        # Where two encoders' packets share a file, a decoder that seeks must find the parameter sets at the keyframe.
        # They also meet in LeRobot's merge, which adds the sets itself only for H.264.
        joining = self._joining
        if joining.has_seams or coding.parameters_vary or (joining.encodes and coding.codec != "h264"):
            pieces = [replace(piece, packets=_with_parameter_sets(piece, coding.codec)) for piece in pieces]
        firsts = np.cumsum([0, *(len(piece.order) for piece in pieces[:-1])])
        order = np.concatenate([first + piece.order for first, piece in zip(firsts, pieces, strict=True)])
        keys, packets = np.concatenate([piece.keys for piece in pieces]), chain(*(piece.packets for piece in pieces))
        with remux.stream_of(like) as stream:
            remux.mux(str(path), stream, self._rate, packets, order, keys, joining.delay)
        return Clip(path, coding, order, keys, joining.delay)

    def _encoded(self, rows: range) -> tuple[remux.Chunk, _Piece]:
        coding, keys = self._encode(file := io.BytesIO(), rows)
        order = np.arange(len(rows))
        chunk = remux.to_chunk(file.getvalue(), coding, order, remux.decoding_starts(order, keys), order)
        data, index = memoryview(chunk.data), chunk.index
        packets = (data[offset:end] for offset, end in zip(index.offsets.tolist(), index.ends.tolist(), strict=True))
        return chunk, _Piece(packets, order, keys, index.coding.extradata)

    def _encode(self, file: Any, rows: range) -> tuple[Coding, Array]:
        """Returns the coding, and which packets are keyframes. The codec is H.264 unless it must match the stream's."""
        source, key = self._source, self._camera.key
        # Some of LeRobot's decoders ignore a display matrix, so the pixels are rotated.
        is_from_pixels = self._is_scaled or not source.is_upright
        must_match = (self._joining.copies or source.is_depth) and not self._is_scaled
        matching = matching_encoder(self._episode, self._stream) if must_match else None
        if matching:  # depth codes go to the encoder unchanged
            coding, (name, options) = msgspec.structs.replace(source, depth_table=msgspec.UNSET), matching
        else:
            if is_from_pixels:
                source = Coding(BLOSC, key.shape[0], key.shape[1], source.pixel_format)
            coding = (encoder.lossless_coding if self._is_lossless else encoder.encoded_coding)(source, None)
            name, _, _, lossy, lossless = ENCODERS["h264"]
            options = lossless if lossless and self._is_lossless else lossy
        pictures: Iterator[Picture]
        if is_from_pixels or coding.pixel_format == "gbrp":
            pictures = each_frame(self._episode, self._stream, rows, key)
        else:
            # Never closed: the encoder changes the times of these frames, so their decoder must not be reused.
            pictures = map(Cursor(self._episode, self._stream, [list(rows)], is_streaming=True).picture, rows)
        os.environ.setdefault("SVT_LOG", "1")  # or the AV1 encoder prints its settings for each file
        named = msgspec.structs.replace(coding, codec=name)
        return coding, encoder.write_video(file, pictures, named, self._rate, options)

    def _histograms(self, path: Path, rows: range, copied: range) -> Array:
        """Of a sample of the pixels that LeRobot will read from the file."""
        if self._step == 1 or not copied:
            checked = [rows]
        else:  # the encoded frames, and the copied ones that they could disturb
            head = range(rows.start, copied.start + MOST_REORDERED + 1 if copied.start > rows.start else rows.start)
            tail = range(copied.stop - 1 if copied.stop < rows.stop else rows.stop, rows.stop)
            checked = [rows] if head.stop >= tail.start else [part for part in (head, tail) if part]
        sample = choose_sample(self._episode, self._stream, rows, self._step, copied)
        left = {row: weight for row, weight in sample.items() if not any(row in part for part in checked)}
        histograms = _stored_histograms(self._episode, self._camera, left)
        for part in checked:
            for row, pixels in self._read_back(path, rows, part, copied, sample):
                count_pixels(histograms, pixels, sample[row])
        return histograms

    def _read_back(
        self, path: Path, rows: range, part: range, copied: range, sample: Sample
    ) -> Iterator[tuple[int, Array]]:
        """Decodes a part of the file's rows, and gives the pixels of those in the sample.

        This checks that they decode, and that frames encoded without loss have exactly the store's pixels.
        """
        episode, stream, table = self._episode, self._stream, self._source.depth_table
        to_compare = [row for row in part if row not in copied] if self._is_lossless else []
        stored, compared = each_frame(episode, stream, to_compare, self._camera.key), set(to_compare)
        converter, row = PixelConverter(), part.start
        with closing(stored), suppress(SourceError):  # reported below, with the row
            video = VideoFile(path, path.name, depth_table=np.frombuffer(table, "<u2") if table else None)
            pixels = np.empty(video.coding.shape, video.coding.dtype)
            for picture in video.decode(np.arange(part.start, part.stop) - rows.start):
                if row in compared or row in sample:
                    converter.convert(picture, video.coding, pixels)
                if row in compared and not np.array_equal(pixels, next(stored)):
                    raise _InexactError(
                        f"The lossless encoder changed row {row} of {stream} of {episode.id}, so nothing was "
                        "exported. Try another version of PyAV, or use --link."
                    )
                if row in sample:
                    yield row, pixels
                row += 1
        if row < part.stop:
            raise DamageError(
                f"{stream} of {episode.id} does not decode at row {row}. Find the damaged rows with "
                "`epireel verify --deep`, and mark them with `epireel label --bad`."
            )


def _with_parameter_sets(piece: _Piece, codec: str) -> Iterator[memoryview]:
    sets = ParameterSets(codec, piece.extradata)
    for packet, is_keyframe in zip(piece.packets, piece.keys.tolist(), strict=True):
        sets.follow(packet, is_keyframe)
        yield sets.completed(packet) if is_keyframe else packet


class ImageWriter:
    """Gives the segments of one stream of one episode as columns of image files."""

    def __init__(self, episode: Episode, camera: Camera) -> None:
        self._episode, self._camera = episode, camera

    def collect(self, start: int, stop: int, step: int) -> Images:
        """The source's files, if the store has them. Otherwise PNGs of the store's pixels."""
        episode, name, rows = self._episode, self._camera.name, range(start, stop)
        copied, encoded, histograms = self.stored_files(start, stop), [], self._camera.new_histograms()
        sample = choose_sample(episode, name, rows, step, rows if copied else range(0))
        decoded = list(sample if copied else rows)
        for row, pixels in zip(decoded, each_frame(episode, name, decoded), strict=True):
            if row in sample:
                count_pixels(histograms, pixels, sample[row])
            if not copied:
                as_opencv = pixels if pixels.ndim == 2 else np.ascontiguousarray(pixels[..., ::-1])
                encoded.append(cv2.imencode(".png", as_opencv)[1].tobytes())
        column = pa.array([{"bytes": file, "path": None} for file in copied or encoded], _IMAGE)
        return Images(histograms, column, are_copied=bool(copied))

    def stored_files(self, start: int, stop: int) -> list[bytes]:
        """Empty if the store has only pixels."""
        episode, name = self._episode, self._camera.name
        if self._camera.form is Form.ORIGINAL_IMAGES:
            return list(self.originals[start:stop].to_pylist())
        if episode.record.streams[name].codec in (JPEG, PNG):
            return list(map(bytes, read_packets(episode, name, places_of_rows(episode, name, start, stop))))
        return []

    @cached_property
    def originals(self) -> pa.ChunkedArray:
        return self._episode.signal(self._camera.originals)["bytes"]


def sampled_pictures(episode: Episode, camera: Camera, start: int, stop: int, step: int) -> Video | Images:
    """For a link. Nothing is written."""
    rows = range(start, stop)
    histograms = _stored_histograms(episode, camera, choose_sample(episode, camera.name, rows, step, rows))
    if camera.form is not Form.VIDEO:
        return Images(histograms, None, are_copied=True)
    coding, is_original = episode.chunk_index(camera.name, 0).coding, not episode.record.streams[camera.name].lossy
    return Video(histograms, VideoFormat(coding.codec, coding.pixel_format, is_original), None)


def _stored_histograms(episode: Episode, camera: Camera, sample: Sample) -> Array:
    histograms = camera.new_histograms()
    for weight, pixels in zip(sample.values(), each_frame(episode, camera.name, list(sample), camera.key), strict=True):
        count_pixels(histograms, pixels, weight)
    return histograms
