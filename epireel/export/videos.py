"""A stream's rows as MP4 files, one for each segment."""

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from pathlib import Path

from ..readers.cursor import Cursor
from ..readers.episode import EpisodeReader
from ..readers.stream import each_frame
from ..schema.files import read_file
from ..schema.spans import Array
from ..schema.video import encoder, remux
from ..schema.video.decoder import Picture
from ..schema.video.index import BLOSC, Coding
from .packets import PacketRun, find_run
from .statistics import picture_histograms

_H264_OPTIONS = {"crf": "18", "preset": "veryfast", "tune": "fastdecode", "bf": "0", "g": "4", "sc_threshold": "0"}


@dataclass(frozen=True)
class Video:
    lead: int
    """The frames before the first row's."""
    pixel_format: str
    histograms: Array
    why_encoded: str | None


class StreamVideos:
    def __init__(self, data: EpisodeReader, stream: str, fps: int) -> None:
        self._data, self._stream, self._fps = data, stream, fps

    def write(self, path: Path, start: int, stop: int) -> Video:
        path.parent.mkdir(parents=True, exist_ok=True)
        run = find_run(self._data, self._stream, start, stop, self._fps)
        if isinstance(run, PacketRun):
            coding, lead = self._copy(path, run), run.lead
        else:
            coding, lead = self._encode(path, list(range(start, stop))), 0
        histograms = picture_histograms(path, lead, stop - start, f"{self._stream} of {self._data.id}", start)
        return Video(lead, coding.pixel_format, histograms, run if isinstance(run, str) else None)

    @cached_property
    def _first_chunk(self) -> bytes:
        with self._data.explaining_errors():
            return read_file(self._data.store.storage, self._data.record, self._data.record.chunk_path(self._stream, 0))

    def _copy(self, path: Path, run: PacketRun) -> Coding:
        with remux.stream_of(self._first_chunk) as stream:
            packets = run.packets(self._data, self._stream)
            remux.mux(str(path), stream, Fraction(self._fps), packets, run.order, run.keys)
        return self._data.index(self._stream, 0).coding

    def _encode(self, path: Path, rows: list[int]) -> Coding:
        source = self._data.index(self._stream, 0).coding
        pictures: Iterator[Picture]
        if source.rotation:  # not every decoder of LeRobot's obeys a rotation tag, so the pixels are turned
            pictures = each_frame(self._data, self._stream, rows)
            source = Coding(BLOSC, source.shape[0], source.shape[1], source.pixel_format)
        else:
            # Never closed: the encoder retimes these frames, so their decoder must not serve anyone else.
            pictures = map(Cursor(self._data, self._stream, [rows], is_long=True).picture, rows)
        coding = encoder.encoded_coding(source, None)
        encoder.write_video(str(path), pictures, coding, Fraction(self._fps), _H264_OPTIONS)
        return coding
