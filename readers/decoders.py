"""What decoding keeps for each process: idle decoders, and a converter for each thread."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from typing import Any

from epireel.common import threads
from epireel.common.machine import usable_cores
from epireel.schema.spans import Array
from epireel.schema.video.decoder import Decoder, Picture
from epireel.schema.video.index import ChunkIndex, Coding
from epireel.schema.video.pixels import PixelConverter

_MOST_IDLE = 16
_MOST_IDLE_PIXELS = 16 * 640 * 480
_CHEAP_GOP = 4


class _Shared:
    def __init__(self) -> None:
        self.guard = threading.Lock()
        self.idle: list[Decoder] = []
        self.visited: deque[tuple[int, int]] = deque(maxlen=_MOST_IDLE)
        self.converters = threading.local()


_shared = _Shared()


def _start_afresh() -> None:
    global _shared
    _shared = _Shared()


os.register_at_fork(after_in_child=_start_afresh)


def take_decoder(index: ChunkIndex, packet: int) -> Decoder:
    """One that can run on to the packet, else one whose place is worth little."""
    with _shared.guard:
        alike = [decoder for decoder in _shared.idle if decoder.coding == index.coding]
        ahead = {decoder: far for decoder in alike if (far := decoder.packets_to(index, packet)) is not None}
        if ahead:
            chosen = min(ahead, key=ahead.__getitem__)
        elif alike and index.longest_gop <= _CHEAP_GOP:
            chosen = alike[-1]  # it is still in the CPU's cache
        elif len(alike) >= threads.DECODING_THREADS:
            chosen = alike[0]
        else:
            return Decoder(index.coding)
        _shared.idle.remove(chosen)
        return chosen


def is_first_visit(index: ChunkIndex, start: int) -> bool:
    """Whether no recent read began in this GOP. A reader that comes back is likely to go on from where it stops."""
    with _shared.guard:
        is_new = (place := (id(index), start)) not in _shared.visited
        _shared.visited.append(place)
    return is_new


def return_decoder(decoder: Decoder) -> None:
    with _shared.guard:
        idle = _shared.idle
        idle.append(decoder)
        while len(idle) > threads.DECODING_THREADS and (len(idle) > _MOST_IDLE or _pixels_of(idle) > _MOST_IDLE_PIXELS):
            del idle[0]


def _pixels_of(idle: list[Decoder]) -> int:
    return sum(decoder.coding.height * decoder.coding.width for decoder in idle)


def convert(picture: Picture, coding: Coding, out: Array, fast_color: bool = False) -> None:
    """A scaler is slow to set up again, so each kind of frame keeps its own."""
    converters: dict[Any, PixelConverter] = _shared.converters.__dict__
    kind = (coding.height, coding.width, coding.pixel_format, coding.colorspace, coding.color_range, out.shape)
    if kind not in converters:
        if len(converters) >= _MOST_IDLE:
            converters.clear()
        converters[kind] = PixelConverter()
    converters[kind].convert(picture, coding, out, fast_color)


def loader_worker() -> Any:
    """torch's description of this DataLoader worker, or None. It never imports torch."""
    data = sys.modules.get("torch.utils.data")
    return data.get_worker_info() if data else None


def spare_threads() -> int:
    """None on one core, nor in a DataLoader worker, whose siblings have the other cores."""
    cores = 1 if loader_worker() else usable_cores()
    return min(cores, threads.DECODING_THREADS) if cores > 1 else 0


def run_all(tasks: Sequence[Callable[[], None]]) -> None:
    """On as many threads as there are cores to spare, this one among them."""
    left = deque(tasks)

    def work() -> None:
        while left:
            try:
                task = left.popleft()
            except IndexError:
                return
            task()

    count = spare_threads() if len(tasks) > 1 else 0
    if count and len(tasks) <= threads.DECODING_THREADS:
        count = len(tasks)  # so that three streams on two cores do not take two turns
    futures = [threads.decoding.submit(work) for _ in range(count - 1)]
    try:
        work()
    finally:
        left.clear()
        if futures := [future for future in futures if not future.cancel()]:
            wait(futures)  # none may still use its decoder when the caller hands it back
    for future in futures:
        future.result()
