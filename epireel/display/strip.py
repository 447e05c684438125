"""`windows.show(i)`: the very frames that a window holds, a line for each stream."""

from contextlib import closing

import cv2
import numpy as np

from ..readers.windows.window_set import WindowSet
from ..schema.errors import UsageError
from ..schema.spans import Array
from . import previews
from .markup import Html, NotebookOutput, joined, notebook_output, tag
from .timeline import Lane, bad_lanes, reasons_at

MOST_FRAMES = 16
_BOX = (84, 112)


def show_window(windows: WindowSet, number: int) -> NotebookOutput:
    number = windows.checked(number)
    if not windows.spec.pictures:
        raise UsageError(f"These windows hold no pictures to show, only {', '.join(windows.names())}.")
    # Not windows[number]: looking at a few is not the random access that it warns of.
    with closing(windows.reader(np.array([number]))) as reader:
        (sample,) = reader.take(1)
    lanes = bad_lanes(reader.data)
    lines = [
        _line(output.name, sample[output.name], reader.rows[output.name][0], lanes)
        if output.chosen(reader.data.keys)
        else tag("p.muted", f"{output.name}: this episode has none, so it reads as zeros")
        for output in windows.spec.pictures
    ]
    title = f"Window {number:,}: {sample['episode']}, from row {sample['frame_start']}"
    markup = notebook_output(tag("div.heading", title), tag("div.reel", lines))
    return NotebookOutput(markup, f"<{title}. It shows in a notebook.>")


def _line(name: str, frames: Array, rows: Array, lanes: list[Lane]) -> Html:
    places = previews.evenly_spaced(len(frames), MOST_FRAMES)
    height, width = previews.size_to_fit(frames.shape[1:], _BOX)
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
