"""A stream's rows as MP4 files, one for each segment. Frame i is the segment's row i, and there is no other frame."""

import io
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import msgspec
import numpy as np
import pyarrow as pa

from epireel.export.features import Camera, Form
from epireel.export.packets import Obstacle, PacketRun, find_run, places_of_rows, read_chunk, read_packets
from epireel.export.pictures import Images, Video, VideoFormat
from epireel.export.rows import Segments
from epireel.export.statistics import InexactError, add_picture, new_histograms, video_histograms
from epireel.readers.cursor import Cursor
from epireel.readers.episode import Episode
from epireel.readers.store import Store
from epireel.readers.stream import each_frame
from epireel.schema.spans import Array
from epireel.schema.video import encoder, remux
from epireel.schema.video.bitstream import ParameterSets
from epireel.schema.video.chunk import BLOSC, JPEG, PNG, Coding
from epireel.schema.video.decoder import Picture

# MERGED from videos.py: A stream's rows as MP4 files, one for each segment. Frame i is the segment's row i, and there
# is no other frame.


_Options = dict[str, str]


class _Encoder(NamedTuple):
    """With a keyframe every 4 frames, and no B-frames."""

    name: str
    pixel_formats: tuple[str, ...]
    smallest_side: int
    lossy: _Options
    lossless: _Options | None


_YUV = tuple(f"yuv{chroma}p{bits}" for chroma in (420, 422, 444) for bits in ("", "10le"))
_FULL_RANGE = ("yuvj420p", "yuvj422p", "yuvj444p")
_X264 = {"preset": "veryfast", "tune": "fastdecode", "bf": "0", "g": "4", "sc_threshold": "0"}
_X264_LOSSLESS = {"qp": "0", "x264-params": "partitions=none:8x8dct=0"}  # as in the `seek` profile
_X265 = "log-level=none:pools=none:frame-threads=1:keyint=4:bframes=0:open-gop=0:scenecut=0:info=0"
_SVT = {"g": "4", "preset": "10", "svtav1-params": "lp=1"}
_VPX = {"g": "4", "cpu-used": "4", "lag-in-frames": "0"}
_ENCODERS = {
    "h264": _Encoder("h264", (*_YUV, *_FULL_RANGE, "gbrp"), 1, _X264 | {"crf": "18"}, _X264 | _X264_LOSSLESS),
    "hevc": _Encoder(
        "libx265",
        (*_YUV, *_FULL_RANGE, "gray10le", "gray12le"),
        16,
        {"preset": "veryfast", "x265-params": f"{_X265}:crf=18"},
        {"preset": "veryfast", "x265-params": f"{_X265}:lossless=1"},
    ),
    "av1": _Encoder(
        "libsvtav1", ("yuv420p", "yuv420p10le"), 32, _SVT | {"crf": "18"}, _SVT | {"svtav1-params": "lp=1:lossless=1"}
    ),
    "vp9": _Encoder("libvpx-vp9", _YUV, 1, _VPX | {"crf": "15", "b": "0"}, _VPX | {"lossless": "1"}),
    "mpeg4": _Encoder("mpeg4", ("yuv420p",), 1, {"g": "4", "qmin": "2", "qmax": "2"}, None),
}


@dataclass(frozen=True)
class Joining:
    """What a feature's files share. LeRobot's merge joins their packets, and so it needs one codec too."""

    copies: bool
    """Whether any file has copied packets. The rest is then encoded in their codec."""
    encodes: bool
    delay: int
    """How many frames before its turn a packet is decoded. The decoding times of joined files must not overlap."""


def joining_of(store: Store, segments: Segments, stream: str) -> Joining:
    copies, encodes, delay = False, False, 0
    for number, runs in segments.items():
        for start, stop in runs:
            run = _run_to_copy(store.episode(number), stream, start, stop)
            encodes |= isinstance(run, Obstacle) or len(run.rows) < stop - start
            if isinstance(run, PacketRun):
                copies, delay = True, max(delay, int((np.arange(len(run.order)) - run.order).max()))
    return Joining(copies, encodes, delay)


def keeps_its_codec(data: Episode, stream: str, runs: list[tuple[int, int]]) -> bool:
    """Whether each of these segments can be written as the stream is coded."""
    return _own_encoder(data, stream) is not None or all(
        isinstance(_run_to_copy(data, stream, *run), PacketRun) for run in runs
    )


def _run_to_copy(data: Episode, stream: str, start: int, stop: int) -> PacketRun | Obstacle:
    run = find_run(data, stream, start, stop)
    if isinstance(run, PacketRun) and len(run.rows) < stop - start and not _own_encoder(data, stream):
        return Obstacle.CUT_GOP
    return run


def _must_be_exact(data: Episode, stream: str) -> bool:
    return data.key_info[stream].kind != "rgb"


def _own_encoder(data: Episode, stream: str) -> tuple[str, _Options] | None:
    """The name and options of one whose packets can stand beside the stream's."""
    coding = data.index(stream, 0).coding
    if (own := _ENCODERS.get(coding.codec)) is None or not coding.is_upright or coding.colours_vary:
        return None
    options = own.lossless if _must_be_exact(data, stream) else own.lossy
    fits = coding.pixel_format in own.pixel_formats and min(coding.height, coding.width) >= own.smallest_side
    return (own.name, options) if options and fits else None


@dataclass(frozen=True)
class _Piece:
    """Consecutive frames from one encoder. The arrays are as in a PacketRun."""

    packets: Iterable[memoryview]
    order: Array
    keys: Array
    extradata: bytes


class StreamVideos:
    def __init__(self, data: Episode, camera: Camera, fps: float, joining: Joining) -> None:
        self._data, self._camera, self._stream, self._joining = data, camera, camera.name, joining
        self._rate, self._source = Fraction(fps).limit_denominator(1001), data.index(camera.name, 0).coding
        self._is_exact = _must_be_exact(data, camera.name)

    def write(self, path: Path, start: int, stop: int) -> Video:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            return self._write(path, start, stop)
        except InexactError:  # an encoder's output may differ from run to run
            return self._write(path, start, stop)

    def _write(self, path: Path, start: int, stop: int) -> Video:
        run, rows = _run_to_copy(self._data, self._stream, start, stop), range(start, stop)
        if isinstance(run, Obstacle):
            coding = self._write_encoded(path, rows)
            form = VideoFormat(coding.codec, coding.pixel_format, is_original=False)
            return Video(self._histograms(path, rows, range(0)), form, len(rows), self._is_exact, why_encoded=run)
        copied = _Piece(read_packets(self._data, self._stream, run.places), run.order, run.keys, self._source.extradata)
        before, after = (
            [self._encoded(part)[1]] if part else []
            for part in (range(start, run.rows.start), range(run.rows.stop, stop))
        )
        self._mux(path, self._first_chunk, self._source.codec, [*before, copied, *after])
        is_original = not self._data.record.streams[self._stream].lossy
        form = VideoFormat(self._source.codec, self._source.pixel_format, is_original)
        encoded = len(rows) - len(run.rows)
        return Video(
            self._histograms(path, rows, run.rows), form, encoded, self._is_exact, hides_keyframes=run.hides_keyframes
        )

    def _histograms(self, path: Path, rows: range, copied: range) -> Array:
        to_prove = [row for row in rows if row not in copied] if self._is_exact else []
        return video_histograms(path, self._data, self._camera, rows, to_prove)

    @cached_property
    def _first_chunk(self) -> bytes:
        return read_chunk(self._data, self._stream, 0)

    def _write_encoded(self, path: Path, rows: range) -> Coding:
        if not self._joining.copies:
            return self._encode(str(path), rows)[0]
        chunk, piece = self._encoded(rows)
        self._mux(path, chunk.data, chunk.index.coding.codec, [piece])
        return chunk.index.coding

    def _mux(self, path: Path, like: bytes, codec: str, pieces: list[_Piece]) -> None:
        # A decoder that seeks must find the parameter sets at the keyframe, wherever two encoders' packets meet. That
        # includes LeRobot's merge, which adds them itself only for H.264.
        if len(pieces) > 1 or (self._joining.encodes and codec != "h264"):
            pieces = [replace(piece, packets=_with_parameter_sets(piece, codec)) for piece in pieces]
        firsts = np.cumsum([0, *(len(piece.order) for piece in pieces[:-1])])
        order = np.concatenate([first + piece.order for first, piece in zip(firsts, pieces, strict=True)])
        keys, packets = np.concatenate([piece.keys for piece in pieces]), chain(*(piece.packets for piece in pieces))
        with remux.stream_of(like) as stream:
            remux.mux(str(path), stream, self._rate, packets, order, keys, self._joining.delay)

    def _encoded(self, rows: range) -> tuple[remux.Chunk, _Piece]:
        coding, keys = self._encode(file := io.BytesIO(), rows)
        order = np.arange(len(rows))
        chunk = remux.to_chunk(file.getvalue(), coding, order, remux.decoding_starts(order, keys), order)
        data, index = memoryview(chunk.data), chunk.index
        packets = (data[offset:end] for offset, end in zip(index.offsets.tolist(), index.ends.tolist(), strict=True))
        return chunk, _Piece(packets, order, keys, index.coding.extradata)

    def _encode(self, file: Any, rows: range) -> tuple[Coding, Array]:
        """Gives which packets are keyframes too."""
        source = self._source
        own = _own_encoder(self._data, self._stream) if self._joining.copies or source.is_depth else None
        if own:  # depth's codes go to the encoder as they are
            coding, (name, options) = msgspec.structs.replace(source, depth_table=msgspec.UNSET), own
        else:
            if not source.is_upright:  # not every decoder of LeRobot's obeys a display matrix, so the pixels are turned
                source = Coding(BLOSC, source.shape[0], source.shape[1], source.pixel_format)
            coding = (encoder.lossless_coding if self._is_exact else encoder.encoded_coding)(source, None)
            name, _, _, lossy, lossless = _ENCODERS["h264"]
            options = lossless if lossless and self._is_exact else lossy
        pictures: Iterator[Picture]
        if not self._source.is_upright or coding.pixel_format == "gbrp":
            pictures = each_frame(self._data, self._stream, rows)
        else:
            # Never closed: the encoder retimes these frames, so their decoder must not serve anyone else.
            pictures = map(Cursor(self._data, self._stream, [list(rows)], is_long=True).picture, rows)
        os.environ.setdefault("SVT_LOG", "1")  # or the AV1 encoder prints its settings for each file
        named = msgspec.structs.replace(coding, codec=name)
        return coding, encoder.write_video(file, pictures, named, self._rate, options)


def _with_parameter_sets(piece: _Piece, codec: str) -> Iterator[memoryview]:
    sets = ParameterSets(codec, piece.extradata)
    for packet, is_keyframe in zip(piece.packets, piece.keys.tolist(), strict=True):
        sets.follow(packet, is_keyframe)
        yield sets.completed(packet) if is_keyframe else packet


# MERGED from images.py: A stream's rows as a column of image files, which LeRobot keeps in its tables.


_IMAGE = pa.struct({"bytes": pa.binary(), "path": pa.string()})


class StreamImages:
    def __init__(self, data: Episode, camera: Camera) -> None:
        self._data, self._camera = data, camera

    def collect(self, start: int, stop: int) -> Images:
        """The files that came, where the store has them. Otherwise PNGs of its pixels."""
        copied, encoded, histograms = self.copied(start, stop), [], new_histograms(self._camera)
        for pixels in each_frame(self._data, self._camera.name, range(start, stop)):
            add_picture(histograms, pixels)
            encoded += [] if copied else [_png(pixels)]
        column = pa.array([{"bytes": file, "path": None} for file in copied or encoded], _IMAGE)
        return Images(histograms, column, are_copied=bool(copied))

    def copied(self, start: int, stop: int) -> list[bytes]:
        """Empty where the store has only pixels."""
        data, name = self._data, self._camera.name
        if self._camera.form is Form.ORIGINAL_IMAGES:
            return list(self.originals[start:stop].to_pylist())
        if data.record.streams[name].codec in (JPEG, PNG):
            return list(map(bytes, read_packets(data, name, places_of_rows(data, name, start, stop))))
        return []

    @cached_property
    def originals(self) -> pa.ChunkedArray:
        return self._data.signal(self._camera.originals)["bytes"]


def _png(pixels: Array) -> bytes:
    as_opencv = pixels if pixels.ndim == 2 else np.ascontiguousarray(pixels[..., ::-1])
    return bytes(cv2.imencode(".png", as_opencv)[1].tobytes())
