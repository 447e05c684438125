"""`windows.show(i)`: the very frames that a window holds, a line for each stream."""

from contextlib import closing

import cv2
import numpy as np

from epireel.display import previews
from epireel.display.templating import NotebookOutput, notebook_html
from epireel.readers.windows.window_set import Windows
from epireel.schema.errors import UsageError
from epireel.schema.spans import Array

MOST_FRAMES = 16
_BOX = (84, 112)


def show_window(windows: Windows, number: int) -> NotebookOutput:
    number = windows.checked(number)
    if not windows.spec.pictures:
        raise UsageError(f"These windows hold no pictures to show, only {', '.join(windows.keys())}.")
    # Not windows[number]: looking at a few is not the random access that it warns of.
    with closing(windows.reader(np.array([number]))) as reader:
        (sample,) = reader.take(1)
    strips = {
        output.name: _filmstrip(sample[output.name], reader.rows[output.name][0])
        for output in windows.spec.pictures
        if output.chosen(reader.data.key_info)
    }
    title = f"Window {number:,}: {sample['episode']}, from row {sample['frame_start']}"
    html = notebook_html("window", title, data=reader.data, spec=windows.spec, strips=strips)
    return NotebookOutput(html, f"<{title}. It shows in a notebook.>")


def _filmstrip(frames: Array, rows: Array) -> previews.Filmstrip:
    chosen = previews.evenly_spaced(len(frames), MOST_FRAMES)
    height, width = previews.size_to_fit(frames.shape[1:], _BOX)
    # Averaging depth would make up distances at the edges of objects.
    method = cv2.INTER_AREA if frames.ndim == 4 else cv2.INTER_NEAREST
    small = np.stack([cv2.resize(frames[index], (width, height), interpolation=method) for index in chosen])
    return previews.filmstrip(small, rows[chosen].tolist())
