"""From the control loop to an episode's folder. The loop only copies, and a thread of its own writes.

Nothing is compressed or synced here, so the thread needs little of the GIL, and keeps up when the encoder does not.
If even the disk falls behind, or is filling up with frames for the encoder, the loop waits. That bounds the memory, and
what a kill can lose.
"""

import os
import shutil
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import NamedTuple

import msgspec
import numpy as np

from epireel.converters.recording.folder import FRAMES, Entry, Folder, Frame, Message, Row, block, explaining_errors
from epireel.schema.errors import StoreError
from epireel.schema.spans import Array

_MOST_WAITING_S = 0.5
_MOST_WAITING_BYTES = 128 << 20
_POLL_S = 0.05
_ENCODER_PATIENCE_S = 10
_MOST_SEGMENT_BYTES = 128 << 20
_MOST_PIECES = 512
"""Of one `writev`."""
_GOP = 3
_encode = partial(msgspec.msgpack.encode, enc_hook=str)  # for subclasses of str, such as NumPy's


def stay_in_background() -> None:
    """This thread and its children still get their share of the cores, but take none from the loop on waking."""
    if hasattr(os, "SCHED_BATCH"):
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


class _Waiting(NamedTuple):
    since: float
    entry: Entry
    frames: memoryview | None
    """The start of one of the journal's buffers."""


class Journal:
    """One caller at a time may `put`."""

    def __init__(
        self, folder: Folder, fps: float, on_segment: Callable[[int], None], say: Callable[[str], None]
    ) -> None:
        """`on_segment` gets the first row of each segment that is complete."""
        self._folder, self._fps, self._on_segment, self._say = folder, fps, on_segment, say
        self._waiting, self._buffers = deque[_Waiting](), deque[bytearray]()
        self._bell = SimpleQueue[None]()  # unlike an Event, it is safe from Ctrl-C at any point
        self._is_closing = self._has_waited = False
        self._rows = self._first_row = self._segment_bytes = 0
        self._bytes_put = self._bytes_written = 0
        self._segment: int | None = None
        self._unencoded = deque[tuple[Path, int]]()
        """The complete segments that the encoder may not have had yet, with their sizes."""
        self.error: StoreError | None = None
        """Once it is set, nothing more is written."""
        self.has_raised = False
        self._done = threading.Event()
        threading.Thread(target=self._run, name="epireel-journal", daemon=True).start()

    def put(self, entry: Entry, frames: Mapping[str, Array | bytes] | None = None) -> None:
        """The frames are copied. If this raises, nothing was added."""
        packed = self._packed(frames) if frames else None
        while self._is_behind() and not self.error:
            self._has_waited = True
            time.sleep(0.001)
        if self.error:
            self.has_raised = True
            raise self.error
        self._waiting.append(_Waiting(time.monotonic(), entry, packed))
        self._bytes_put += len(packed or b"")
        if packed or not isinstance(entry, Row | Message):
            self._bell.put(None)

    def close(self, last: Entry | None) -> None:
        """Write what is waiting. It may be called again after a Ctrl-C."""
        if last and not self._is_closing:
            self._waiting.append(_Waiting(time.monotonic(), last, None))
        self._is_closing = True
        self._bell.put(None)
        self._done.wait()

    def _is_behind(self) -> bool:
        try:
            age = time.monotonic() - self._waiting[0].since
        except IndexError:
            return False
        return age > _MOST_WAITING_S or self._bytes_put - self._bytes_written > _MOST_WAITING_BYTES

    def _packed(self, frames: Mapping[str, Array | bytes]) -> memoryview:
        parts, described = [], []
        for name, frame in frames.items():
            if isinstance(frame, bytes):
                described.append(Frame(name, (), len(frame), False))
            else:
                # `bgr[..., ::-1]` is the usual way from OpenCV, and copies ten times as fast in its own order.
                described.append(Frame(name, frame.shape, frame.nbytes, frame.ndim == 3 and frame.strides[2] < 0))
                frame = frame[..., ::-1] if described[-1].is_reversed else frame
            parts.append(frame)
        head = _encode(described)
        start = 4 + len(head)
        packed = self._buffer(start + sum(each.size for each in described))
        packed[:start] = len(head).to_bytes(4, "little") + head
        for part, each in zip(parts, described, strict=True):
            place = packed[start : (start := start + each.size)]
            if isinstance(part, bytes):
                place[:] = part
            elif part.flags.c_contiguous:
                place[:] = part.data.cast("B")  # NumPy would give up the GIL, and might wait to get it back
            else:
                np.frombuffer(place, part.dtype).reshape(part.shape)[...] = part
        return packed

    def _buffer(self, size: int) -> memoryview:
        """A used one if possible, since touching new memory costs more than the copy."""
        buffer = self._buffers.pop() if self._buffers else None
        return memoryview(buffer if buffer and len(buffer) >= size else bytearray(size + size // 8))[:size]

    def _run(self) -> None:
        stay_in_background()
        try:
            with explaining_errors(self._folder.path), ExitStack() as files:
                values = os.open(self._folder.values, os.O_WRONLY | os.O_APPEND)
                files.callback(os.close, values)
                files.callback(self._end_segment)
                has_said = False
                while not self._is_closing or self._waiting:
                    if self._waiting:
                        self._write_some(values)
                    else:
                        with suppress(Empty):
                            self._bell.get(timeout=_POLL_S)
                    if self._has_waited and not has_said:
                        self._say("rows come faster than they can be stored, so `add` has to wait. None is dropped.")
                        has_said = True
        except Exception as error:
            kind = type(error) if isinstance(error, StoreError) else StoreError
            self.error = kind(
                f"{error}. The recording stops here. Its first {self._rows:,} rows are kept, and will be committed as "
                "interrupted: now if that is possible, and else by the next recorder, writer or convert."
            )
        finally:
            self._done.set()

    def _write_some(self, values: int) -> None:
        """All that waits, up to the end of a segment. Each system call costs a wait for the GIL, so there are two."""
        taken, rows, is_full = list[_Waiting](), self._rows, False
        while len(taken) < min(len(self._waiting), _MOST_PIECES // 2) and not is_full:
            taken.append(each := self._waiting[len(taken)])
            if isinstance(each.entry, Row):
                rows += 1
                self._segment_bytes += len(each.frames or b"")
                length = rows - self._first_row
                is_full = length % _GOP == 0 and (length >= self._fps or self._segment_bytes >= _MOST_SEGMENT_BYTES)
        # Frames first, so that no row is ever without them.
        if frames := [each.frames for each in taken if each.frames]:
            if self._segment is None:
                path = self._folder.segment(self._first_row, FRAMES)
                self._segment = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
            _write(self._segment, [piece for each in frames for piece in block(each, FRAMES)])
        _write(values, [piece for each in taken for piece in block(_encode(each.entry))])
        self._rows = rows
        self._bytes_written += sum(map(len, frames))
        self._buffers.extend(each.obj for each in frames if isinstance(each.obj, bytearray))
        for _ in taken:
            self._waiting.popleft()
        if is_full:
            self._unencoded.append((self._folder.segment(self._first_row, FRAMES), self._segment_bytes))
            self._end_segment()
            self._wait_for_room()

    def _wait_for_room(self) -> None:
        """Keep to the encoder's pace once its frames take half of the space that was free. It may be stuck, though."""
        while self._unencoded and not self._unencoded[0][0].exists():
            self._unencoded.popleft()
        backlog = sum(size for _, size in self._unencoded)
        if len(self._unencoded) > 1 and backlog > shutil.disk_usage(self._folder.path).free:
            deadline = time.monotonic() + _ENCODER_PATIENCE_S
            while self._unencoded[0][0].exists() and not self._is_closing:
                if time.monotonic() > deadline:
                    self._unencoded.clear()
                    return
                time.sleep(_POLL_S)

    def _end_segment(self) -> None:
        if self._segment is not None:
            descriptor, self._segment = self._segment, None
            os.close(descriptor)
        first, self._first_row, self._segment_bytes = self._first_row, self._rows, 0
        self._on_segment(first)


def _write(descriptor: int, pieces: Sequence[bytes | memoryview]) -> None:
    written = os.writev(descriptor, pieces)
    for piece in pieces:  # after a short write, the next one gives the cause
        rest, written = memoryview(piece)[written:], max(0, written - len(piece))
        while rest:
            rest = rest[os.write(descriptor, rest) :]
