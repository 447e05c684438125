"""A stream's rows as MP4 files, one for each segment."""

from collections.abc import Iterator
from fractions import Fraction
from functools import cached_property
from pathlib import Path

from ..readers.cursor import Cursor
from ..readers.episode import EpisodeReader
from ..readers.stream import each_frame
from ..schema.video import encoder, remux
from ..schema.video.decoder import Picture
from ..schema.video.index import BLOSC, Coding
from .features import Camera
from .packets import Obstacle, PacketRun, find_run, read_chunk, read_packets
from .pictures import Video, VideoFormat
from .statistics import video_histograms
from .times import Clock

_H264_OPTIONS = {"crf": "18", "preset": "veryfast", "tune": "fastdecode", "bf": "0", "g": "4", "sc_threshold": "0"}


class StreamVideos:
    def __init__(self, data: EpisodeReader, camera: Camera, clock: Clock) -> None:
        self._data, self._camera, self._stream = data, camera, camera.name
        self._clock, self._rate = clock, Fraction(clock.fps).limit_denominator(1001)

    def write(self, path: Path, start: int, stop: int, delay: int) -> Video:
        """`delay` frames that no row shows come first, for rows whose times do not start at 0."""
        path.parent.mkdir(parents=True, exist_ok=True)
        run, rows = find_run(self._data, self._stream, start, stop, self._clock.fps), range(start, stop)
        if isinstance(run, PacketRun) and run.lead and not self._clock.may_start_late:
            run = Obstacle.BETWEEN_KEYFRAMES
        if isinstance(run, Obstacle):
            coding = self._encode(path, [*[start] * delay, *rows])
            histograms = video_histograms(path, delay, self._data, self._camera, rows)
            return Video(histograms, VideoFormat(coding.codec, coding.pixel_format, False), delay, why_encoded=run)
        coding = self._copy(path, run := run.delayed(delay))
        histograms = video_histograms(path, run.lead, self._data, self._camera, rows)
        form = VideoFormat(coding.codec, coding.pixel_format, not self._data.record.streams[self._stream].lossy)
        return Video(histograms, form, run.lead, hides_keyframes=run.hides_keyframes)

    @cached_property
    def _first_chunk(self) -> bytes:
        return read_chunk(self._data, self._stream, 0)

    def _copy(self, path: Path, run: PacketRun) -> Coding:
        with remux.stream_of(self._first_chunk) as stream:
            packets = read_packets(self._data, self._stream, run.places)
            remux.mux(str(path), stream, self._rate, packets, run.order, run.keys)
        return self._data.index(self._stream, 0).coding

    def _encode(self, path: Path, rows: list[int]) -> Coding:
        source = self._data.index(self._stream, 0).coding
        pictures: Iterator[Picture]
        if not source.is_upright:  # not every decoder of LeRobot's obeys a display matrix, so the pixels are turned
            pictures = each_frame(self._data, self._stream, rows)
            source = Coding(
                BLOSC, source.shape[0], source.shape[1], "gray16le" if source.is_depth else source.pixel_format
            )
        else:
            # Never closed: the encoder retimes these frames, so their decoder must not serve anyone else.
            pictures = map(Cursor(self._data, self._stream, [rows], is_long=True).picture, rows)
        coding = encoder.encoded_coding(source, None)
        encoder.write_video(str(path), pictures, coding, self._rate, _H264_OPTIONS)
        return coding
