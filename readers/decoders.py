"""What decoding keeps for each process: idle decoders, and a converter for each thread."""

import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from typing import Any

from ..common import threads
from ..common.machine import usable_cores
from ..schema.video.decoder import Decoder
from ..schema.video.index import ChunkIndex, Coding
from ..schema.video.pixels import PixelConverter

_MOST_IDLE = 16
_MOST_IDLE_PIXELS = 16 * 640 * 480
_CHEAP_GOP = 4


class _Shared:
    def __init__(self) -> None:
        self.guard = threading.Lock()
        self.idle: list[Decoder] = []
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


def return_decoder(decoder: Decoder) -> None:
    with _shared.guard:
        idle = _shared.idle
        idle.append(decoder)
        while len(idle) > threads.DECODING_THREADS and (len(idle) > _MOST_IDLE or _pixels_of(idle) > _MOST_IDLE_PIXELS):
            del idle[0]


def _pixels_of(idle: list[Decoder]) -> int:
    return sum(decoder.coding.height * decoder.coding.width for decoder in idle)


def converter_for(coding: Coding, shape: tuple[int, ...]) -> PixelConverter:
    """A scaler is slow to set up again, so each kind of frame keeps its own."""
    converters: dict[object, PixelConverter] = _shared.converters.__dict__.setdefault("by_kind", {})
    kind = (coding.height, coding.width, coding.pixel_format, coding.colorspace, coding.color_range, shape)
    if kind not in converters:
        if len(converters) >= _MOST_IDLE:
            converters.clear()
        converters[kind] = PixelConverter()
    return converters[kind]


def loader_worker() -> Any:
    """torch's description of this DataLoader worker, or None. It never imports torch."""
    data = sys.modules.get("torch.utils.data")
    return data.get_worker_info() if data else None


def run_all(tasks: Sequence[Callable[[], None]]) -> None:
    """On threads, except in a DataLoader worker, whose siblings have the other cores."""
    if len(tasks) < 2 or loader_worker() or usable_cores() < 2:
        for task in tasks:
            task()
        return
    futures = [threads.decoding.submit(task) for task in tasks[1:]]
    try:
        tasks[0]()
    finally:
        wait(futures)  # none may still use its decoder when the caller hands it back
    for future in futures:
        future.result()
