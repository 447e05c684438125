"""`windows.show(i)`: the very frames that a window holds, a line for each stream."""

import operator
from contextlib import closing
from typing import TYPE_CHECKING

import cv2
import numpy as np

from ...schema.errors import OutOfRangeError, UsageError
from ...schema.spans import Array
from . import previews
from .markup import Html, Shown, joined, notebook_output, tag
from .timeline import Lane, bad_lanes, reasons_at

if TYPE_CHECKING:
    from ..windows import Windows

MOST_FRAMES = 16
_BOX = (84, 112)


def show_window(windows: "Windows", number: int) -> Shown:
    if not hasattr(number, "__index__") or not -len(windows) <= operator.index(number) < len(windows):
        raise OutOfRangeError(f"There is no window {number!r}: give a whole number below {len(windows)}.")
    if not windows._spec.pictures:
        raise UsageError(f"These windows hold no pictures to show, only {', '.join(windows.keys())}.")
    number = operator.index(number) % len(windows)
    # Not windows[number]: looking at a few is not the random access that it warns of.
    with closing(windows._reader(np.array([number]))) as reader:
        (sample,) = reader.take(1)
    lanes = bad_lanes(reader._data)
    lines = [
        _line(output.name, sample[output.name], reader._rows[output.name][0], lanes)
        if output.chosen(reader._data.keys)
        else tag("p.muted", f"{output.name}: this episode has none, so it reads as zeros")
        for output in windows._spec.pictures
    ]
    title = f"Window {number:,}: {sample['episode']}, from row {sample['frame_start']}"
    markup = notebook_output(tag("div.heading", title), tag("div.reel", lines))
    return Shown(markup, f"<{title}. It shows in a notebook.>")


def _line(name: str, frames: Array, rows: Array, lanes: list[Lane]) -> Html:
    places = previews.spread(len(frames), MOST_FRAMES)
    height, width = previews.fitted(frames.shape[1:], _BOX)
    # Averaging depth would make up distances at the edges of objects.
    method = cv2.INTER_AREA if frames.ndim == 4 else cv2.INTER_NEAREST
    small = np.stack([cv2.resize(frames[place], (width, height), interpolation=method) for place in places])
    coloured, legend = previews.in_colour(small)
    thinned = f"{len(places)} of {len(frames)} frames" if len(places) < len(frames) else None
    figures = (
        previews.figure(frame, f"row {row}", reasons_at(lanes, row))
        for row, frame in zip(rows[places].tolist(), coloured, strict=True)
    )
    remarks = "; ".join(filter(None, [thinned, legend]))
    return joined(tag("p", tag("b", name), " ", tag("span.muted", remarks)), tag("div.strip", figures))
