"""Decoding rows of one stream. A Cursor makes one pass, serves a list of requests for rows, and decodes each row once.

Each process keeps some idle decoders, so that a later read can continue where an earlier one stopped, and a pixel
converter for each thread. Frames that are not asked for are not converted.
"""

import os
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from typing import Any, Protocol, TypeVar

import numpy as np

from epireel.common import machine
from epireel.common.machine import usable_cores
from epireel.readers.episode import Episode, Packets
from epireel.schema.errors import StoreError
from epireel.schema.spans import Array
from epireel.schema.video.chunk import ChunkIndex, Coding, PacketFeed, packet_ranges
from epireel.schema.video.decoder import Decoder, Picture
from epireel.schema.video.pixels import PixelConverter

T = TypeVar("T")

PIECE_BYTES = 1 << 19
"""How much of a chunk a streaming cursor holds. It holds twice this when it prefetches."""
_FEW = 8
_MOST_IDLE = 16
_MOST_IDLE_PIXELS = 16 * 640 * 480
SHORT_GOP = 4


class StandIn(Protocol):
    """Other chunks for the same rows, as in a seek copy."""

    def packets(self, episode: Episode, stream: str, number: int) -> Packets | None: ...


class Cursor:
    """Use it from one thread at a time, and close it to release its decoder.

    With `is_streaming`, it fetches packets in pieces and keeps one decoder, so a long pass needs little memory.
    """

    def __init__(
        self,
        episode: Episode,
        stream: str,
        requests: list[list[int]],
        fast_color: bool = False,
        is_streaming: bool = False,
        stand_in: StandIn | None = None,
    ) -> None:
        self._episode, self.stream, self._requests, self._fast_color = episode, stream, requests, fast_color
        self._is_streaming, self._stand_in = is_streaming, stand_in
        self._chunk_rows = episode.record.streams[stream].chunk_rows
        self._last_use = {row: number for number, rows in enumerate(requests) for row in rows}
        self._rows = sorted(self._last_use)
        self.is_sequential = self._rows == [row for rows in requests for row in rows]
        """Each row is asked for once, and in order, so none is ever held."""
        self._served = self._decoded = 0
        self._held: dict[int, Any] = {}
        self._chunk = -1
        self._decoder: Decoder | None = None
        self._may_flush = False
        self.extra_decodes = 0
        """How many packets had to be decoded only to reach the first row."""

    def fetch_start(self) -> None:
        """Read the index of the first chunk, and the first packets."""
        self._open_chunk(self._rows[0] // self._chunk_rows)
        try:
            self._feed.start()
        except StoreError as error:
            raise self._explained(error) from None

    def verify(self) -> None:
        """Check every packet that the pass will decode, without decoding any."""
        for number in sorted({row // self._chunk_rows for row in self._rows}):
            self._open_chunk(number)
            try:
                self._feed.verify()
            except StoreError as error:
                raise self._explained(error) from None
        self._chunk = -1

    def fill(self, out: Array) -> None:
        """Serve the next request."""
        rows = self._requests[self._served]
        if self.is_sequential:
            for place, row in enumerate(rows):
                convert(self.picture(row), self.index.coding, out[place], self._fast_color)
            self._served += 1
            return
        places = defaultdict(list)
        for place, row in enumerate(rows):
            places[row].append(place)
        last = max(rows)
        while self._decoded < len(self._rows) and (row := self._rows[self._decoded]) <= last:
            if row in places:
                self._convert(row, target := out[places[row].pop()])
                if places[row] or self._last_use[row] > self._served:
                    self._held[row] = target.copy()
            else:
                self._convert(row, self._held.setdefault(row, np.empty_like(out[0])))
            self._decoded += 1
        for row, left in places.items():
            for place in left:
                out[place] = self._held[row]
            if self._last_use[row] == self._served:
                self._held.pop(row, None)
        self._served += 1

    def keep(self, make: Callable[[Picture, Coding], T], count: int) -> Iterator[list[T]]:
        """Serve the next requests with what `make` gives for each row. A row that comes again is not made again."""
        held = self._held
        for rows in self._requests[self._served : self._served + count]:
            if self.is_sequential:
                kept = [make(self.picture(row), self.index.coding) for row in rows]
            else:
                last = max(rows)
                while self._decoded < len(self._rows) and (row := self._rows[self._decoded]) <= last:
                    held[row] = make(self.picture(row), self.index.coding)
                    self._decoded += 1
                kept = [held[row] for row in rows]
                for row in rows:
                    if self._last_use[row] == self._served:
                        held.pop(row, None)
            self._served += 1
            yield kept

    def picture(self, row: int) -> Picture:
        """The frame of one of the requested rows, as its decoder gives it."""
        number, within = divmod(row, self._chunk_rows)
        if number != self._chunk:
            self._open_chunk(number)
        packet = self.index.rows.item(within)
        if self._decoder is None:
            self._decoder = take_decoder(self.index, packet)
            if row == self._rows[0] and self._decoder.packets_to(self.index, packet) is None:
                self.extra_decodes = packet - (start := self.index.starts.item(packet))
                if self.extra_decodes and self.index.coding.reorder_depth and not self._is_streaming:
                    self._may_flush = _is_first_visit(self.index, start)
        try:
            return self._decoder.picture(self.index, packet, self._feed, self._may_flush and row == self._rows[-1])
        except StoreError as error:
            raise self._explained(error) from None

    def close(self) -> None:
        if self._decoder is not None:
            return_decoder(self._decoder)
            self._decoder = None

    def _convert(self, row: int, out: Array) -> None:
        convert(self.picture(row), self.index.coding, out, self._fast_color)

    def _open_chunk(self, number: int) -> None:
        first = number * self._chunk_rows
        self.index, fetch, self._explained, is_remote = packets_of(self._episode, self.stream, number, self._stand_in)
        # A long pass has no use for another decoder, and each one holds its frames.
        if not (self._is_streaming and self._decoder and self._decoder.coding == self.index.coding):
            self.close()
        self._chunk = number
        wanted = [self.index.rows.item(row - first) for row in self._rows if first <= row < first + self._chunk_rows]
        ranges = packet_ranges(self.index, wanted)
        if self._is_streaming:
            self._feed = PacketFeed(self.index, ranges, fetch, PIECE_BYTES, machine.fetching if is_remote else None)
        else:
            self._feed = PacketFeed(self.index, ranges, fetch)


def packets_of(episode: Episode, stream: str, number: int, stand_in: StandIn | None) -> Packets:
    return (stand_in and stand_in.packets(episode, stream, number)) or episode.packets(stream, number)


class _ProcessState:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.idle: list[Decoder] = []
        self.least_idle = max(_FEW, min(usable_cores(), machine.DECODING_THREADS))
        self.visited: deque[tuple[int, int]] = deque(maxlen=_MOST_IDLE)
        self.converters = threading.local()


_shared = _ProcessState()


def _reset() -> None:
    global _shared
    _shared = _ProcessState()


os.register_at_fork(after_in_child=_reset)


def take_decoder(index: ChunkIndex, packet: int) -> Decoder:
    """An idle decoder that can continue to the packet, else one whose position is cheap to lose, else a new one."""
    with _shared.lock:
        usable = [decoder for decoder in _shared.idle if decoder.coding == index.coding]
        ahead = {decoder: distance for decoder in usable if (distance := decoder.packets_to(index, packet)) is not None}
        if ahead:
            chosen = min(ahead, key=ahead.__getitem__)
        elif usable and index.longest_gop <= SHORT_GOP:
            chosen = usable[-1]  # it is still in the CPU's cache
        elif len(usable) >= _FEW:
            chosen = usable[0]
        else:
            return Decoder(index.coding)
        _shared.idle.remove(chosen)
        return chosen


def _is_first_visit(index: ChunkIndex, start: int) -> bool:
    """Whether no recent read began in this GOP. A reader that returns will probably continue from where it stops."""
    with _shared.lock:
        is_new = (place := (id(index), start)) not in _shared.visited
        _shared.visited.append(place)
    return is_new


def return_decoder(decoder: Decoder) -> None:
    with _shared.lock:
        idle = _shared.idle
        idle.append(decoder)
        while len(idle) > _shared.least_idle and (len(idle) > _MOST_IDLE or _pixels_of(idle) > _MOST_IDLE_PIXELS):
            del idle[0]


def _pixels_of(idle: list[Decoder]) -> int:
    return sum(decoder.coding.height * decoder.coding.width for decoder in idle)


def convert(picture: Picture, coding: Coding, out: Array, fast_color: bool = False) -> None:
    """Write a picture's pixels to `out`. A scaler is slow to set up, so each kind of frame keeps its own."""
    converters: dict[Any, PixelConverter] = _shared.converters.__dict__
    kind = (coding.height, coding.width, coding.pixel_format, coding.colorspace, coding.color_range, out.shape)
    if kind not in converters:
        if len(converters) >= _MOST_IDLE:
            converters.clear()
        converters[kind] = PixelConverter()
    converters[kind].convert(picture, coding, out, fast_color)


def run_all(tasks: Sequence[Callable[[], None]]) -> None:
    """Run the tasks on the spare cores, and on this thread."""
    left = deque(tasks)

    def work() -> None:
        while left:
            try:
                task = left.popleft()
            except IndexError:
                return
            task()

    count = spare_threads() if len(tasks) > 1 else 0
    if count and len(tasks) <= max(count, _FEW):
        count = len(tasks)  # so that three streams on two cores do not take two turns
    futures = [machine.decoding.submit(work) for _ in range(count - 1)]
    try:
        work()
    finally:
        left.clear()
        if futures := [future for future in futures if not future.cancel()]:
            wait(futures)  # the caller may release a decoder only when no task uses it
    for future in futures:
        future.result()


def spare_threads() -> int:
    """0 on one core, and in a DataLoader worker, since the other workers use the other cores."""
    cores = 1 if loader_worker() else usable_cores()
    return min(cores, machine.DECODING_THREADS) if cores > 1 else 0


def loader_worker() -> Any:
    """torch's description of this DataLoader worker, or None. It never imports torch."""
    torch_data = sys.modules.get("torch.utils.data")
    return torch_data.get_worker_info() if torch_data else None
