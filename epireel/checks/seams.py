"""Sharp horizontal lines in a stream's frames, and whether the frame before or after shows the same edge.

A tear makes such a line. So does a straight edge in the scene, in the frames in which it lies level and is not blurred.
But that edge is in the neighbouring frames too, only higher or lower, tilted or blurred.
"""

from functools import partial
from typing import Any

import numpy as np

from epireel.schema.spans import Array
from epireel.schema.video.opencv import with_opencv

_LEVELS = 6
_SEAMS_A_FRAME = 4
_LINES_AT_ONCE = 960
"""So many stay in the CPU's cache through all the steps."""
_LEAST_WIDTH = 0.1
_REACH, _BORDER = 0.2, 0.12
"""Shares of the height: how far an edge is looked for, and where one may have come from outside the picture."""
_PIECES = 8
_MOST_BLURRED_LINES = 4
_SAME_EDGE = 0.5


class Seams:
    """Takes a stream's frames in batches, and gives these traces. Widths are shares of the picture's.

    seam, seam_line: the width and the line of each frame's widest seams.
    seam_comes: the width of a seam that the frame before does not show.
    seam_goes: the width of a seam of the frame before that this one does not show.
    """

    def __init__(self) -> None:
        self._before: tuple[Array, Array] | None = None

    def add(self, strips: Array) -> dict[str, Array]:
        changes = {name: np.zeros(len(strips), np.float16) for name in ("seam_comes", "seam_goes")}
        if strips.shape[1] < _SEAMS_A_FRAME + 3:
            return changes | dict.fromkeys(("seam", "seam_line"), np.zeros((len(strips), 1), np.uint8))
        widths = with_opencv(partial(_widths, strips))
        last, last_widths = self._before or (strips[0], widths[0])
        self._before, earlier = (strips[-1].copy(), widths[-1]), np.concatenate([last_widths[None], widths[:-1]])
        frames = [last, *strips]
        for name, gains, own, other in (
            ("seam_comes", widths - earlier, frames[1:], frames),
            ("seam_goes", earlier - widths, frames, frames[1:]),
        ):
            for row in np.flatnonzero(gains.max(axis=1) > _LEAST_WIDTH).tolist():
                changes[name][row] = _unmatched(own[row], int(gains[row].argmax()) + 1, other[row])
        lines = np.argpartition(widths, -_SEAMS_A_FRAME)[:, -_SEAMS_A_FRAME:]
        widest = np.take_along_axis(widths, lines, axis=1).astype(np.float16)
        return changes | {"seam": widest, "seam_line": lines.astype(np.uint8)}


def _widths(strips: Array, cv2: Any) -> Array:
    """For each line but the first and the last two: where it differs from the next, as those beside it do not."""
    tall = strips.reshape(-1, strips.shape[2])
    counts = np.zeros(len(tall), np.int32)
    for first in range(0, len(tall) - 3, _LINES_AT_ONCE):
        lines = tall[first : first + _LINES_AT_ONCE + 3]
        steps = cv2.absdiff(lines[1:], lines[:-1])
        work = cv2.max(steps[:-2], steps[2:])
        cv2.subtract(steps[1:-1], cv2.add(work, work, work), work)
        cv2.compare(work, _LEVELS, cv2.CMP_GT, work)
        counts[first : first + len(work)] = cv2.reduce(work, 1, cv2.REDUCE_SUM, dtype=cv2.CV_32S)[:, 0]
    return np.asarray(counts.reshape(strips.shape[:2])[:, :-3] / (255 * strips.shape[2]))


def _unmatched(frame: Array, line: int, other: Array) -> float:
    """The width of the seam below this line, less the pieces of it whose two sides meet in the other frame too."""
    height, width = frame.shape
    if not _BORDER < (line + 1) / height < 1 - _BORDER:
        return 0.0
    steps = np.abs(np.diff(frame[line - 1 : line + 3].astype(np.int16), axis=0))
    is_seam = steps[1] > 2 * np.maximum(steps[0], steps[2]) + _LEVELS
    starts, reach = np.arange(0, width, -(-width // _PIECES)), round(_REACH * height)
    near = other[max(line - reach, 0) : line + reach + 2].astype(np.int16)
    above, below = (np.add.reduceat(np.abs(near - frame[line + side]) * is_seam, starts, axis=1) for side in (0, 1))
    misfits = np.concatenate([above[:-apart] + below[apart:] for apart in range(1, _MOST_BLURRED_LINES + 1)])
    is_unmatched = misfits.min(axis=0) > _SAME_EDGE * np.add.reduceat(steps[1] * is_seam, starts)
    return float(np.add.reduceat(is_seam.astype(int), starts)[is_unmatched].sum() / width)
