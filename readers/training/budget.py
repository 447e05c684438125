"""How to spend a worker's memory: on blocks that are open, and on samples that wait."""

import math
from dataclasses import dataclass

import numpy as np

from epireel.common.text import byte_size
from epireel.readers.cursor import PIECE_BYTES
from epireel.readers.filters import layouts
from epireel.readers.training.waiting import waits_as_planes
from epireel.readers.windows.outputs import FIELD, Output
from epireel.readers.windows.spec import WindowSpec
from epireel.readers.windows.window_set import Windows
from epireel.schema.errors import UsageError
from epireel.schema.record import Key

_BURST_ROWS = 16
_MOST_BLOCKS = 64
_ENOUGH_WAITING, _MOST_WAITING = 1800, 4096
_WAITING_FOR_ONE_AHEAD = 8
_ARRAY_OVERHEAD = 300
# Measured: reference and reordered frames, and the decoder's own tables.
_FRAMES_IN_A_DECODER = 9


@dataclass(frozen=True)
class Budget:
    open_blocks: int
    burst: int
    """Windows read from a block in one go, which keeps its decoder in the CPU's cache."""
    waiting: int

    @property
    def ahead(self) -> int:
        """How many more windows threads may be decoding."""
        return max(self.burst, self.waiting // _WAITING_FOR_ONE_AHEAD)


def plan_budget(windows: Windows, memory: int, workers: int, batch_size: int | None = None) -> Budget:
    """The budget decides the order, so a released one never changes. That of whole batches is the tighter."""
    spec, mine, distinct = windows.spec, memory // workers, layouts(windows.store.catalog)[0]
    sample = sum(len(spec.rows_of(output)) * _row_bytes(output.key) + _ARRAY_OVERHEAD for output in spec.outputs)
    sample += _ARRAY_OVERHEAD
    block = 1 + max((_block_bytes(spec, keys) for keys in distinct), default=0)
    if batch_size:
        # The next batch is made ahead, but large ones must leave room to mix in.
        mine -= max(0, min(batch_size * sample, mine // 4, mine - block - sample))
        saved = min((_saved_by_planes(spec, keys) for keys in distinct), default=0)
        sample = min(sample, (sample - saved) * (_WAITING_FOR_ONE_AHEAD + 1) // _WAITING_FOR_ONE_AHEAD)
    if mine < block + sample:
        raise UsageError(
            f"memory={memory} is too little: these windows need {byte_size((block + sample) * workers)} for "
            f"{workers} worker(s). Raise it, or use fewer workers, fewer keys or size=."
        )
    # Large samples cannot wait in numbers that would mix them, so then the open blocks do the mixing.
    share = 0.4 if 0.6 * mine / sample >= 64 else 0.75
    open_blocks = max(1, min(_MOST_BLOCKS, int(min(share * mine, mine - sample) // block)))
    if batch_size:
        # Once enough small samples wait to part neighbours, more blocks mix better than more of them would.
        open_blocks = max(open_blocks, min(2 * _MOST_BLOCKS, (mine - _ENOUGH_WAITING * sample) // block))
    room = min(_MOST_WAITING, (mine - open_blocks * block) // sample)
    burst = max(1, min(_BURST_ROWS // spec.step, room // 32))
    return Budget(open_blocks, burst, room - burst)


def _row_bytes(key: Key) -> int:
    return 0 if key.kind == FIELD else math.prod(key.shape) * np.dtype(key.dtype).itemsize


def _saved_by_planes(spec: WindowSpec, keys: dict[str, Key]) -> int:
    return sum(
        len(spec.rows_of(output)) * _row_bytes(output.key) // 2
        for output in spec.pictures
        if (name := output.chosen(keys)) and waits_as_planes(spec, output, keys[name])
    )


def _block_bytes(spec: WindowSpec, keys: dict[str, Key]) -> int:
    total = 0
    for output in spec.pictures:
        if name := output.chosen(keys):
            frame = _row_bytes(keys[name]) // (2 if "420" in (keys[name].pixel_format or "") else 1)
            total += _FRAMES_IN_A_DECODER * frame + min(2 * PIECE_BYTES, 4 * frame)
            total += _rows_held(spec, output) * _row_bytes(output.key)
    return total


def _rows_held(spec: WindowSpec, output: Output) -> int:
    """How many decoded rows a block keeps for its later windows."""
    rows = spec.rows_of(output)
    earliest: dict[int, int] = {}
    for row in sorted(rows):
        earliest.setdefault(row % spec.step, row)
    return sum((max(rows) - row) // spec.step for row in earliest.values()) + (output.offsets is not None)
