"""The pages' plots, as SVG. They need neither matplotlib nor a script to be drawn."""

from itertools import cycle
from typing import NamedTuple

import cv2
import numpy as np

from epireel.display.panels import LINE_COLOURS, Panel
from epireel.schema import spans
from epireel.schema.spans import Array

_MOST_COLUMNS = 1000
_MOST_RUNS = 400
"""Each gives a line two points. A browser is slow to draw many more, and a plot has no room for them."""
_MARGIN = 0.06


class Line(NamedTuple):
    name: str
    label: str
    colour: str
    values: Array
    path: str
    compared: Array | None
    compared_path: str


def lines(panel: Panel) -> tuple[float, float, list[Line]]:
    """The ends of the y axis, and the lines."""
    both = panel.values if panel.compared is None else np.concatenate([panel.values, panel.compared])
    least, greatest = float(np.nanmin(both)), float(np.nanmax(both))

    def path(values: Array) -> str:
        levels = (values - least) / (greatest - least) if greatest > least else values - least + 0.5
        return _svg_path(1 - _MARGIN - (1 - 2 * _MARGIN) * levels)

    drawn = []
    for number, (name, label, colour) in enumerate(zip(panel.names, panel.labels, cycle(LINE_COLOURS))):
        values, other = panel.values[:, number], None if panel.compared is None else panel.compared[:, number]
        drawn.append(Line(name, label, colour, values, path(values), other, "" if other is None else path(other)))
    return least, greatest, drawn


def heat_map_png(panel: Panel) -> bytes:
    levels = panel.heat_map(_MOST_COLUMNS)
    colours = cv2.applyColorMap((255 * np.nan_to_num(levels)).astype(np.uint8), cv2.COLORMAP_VIRIDIS)
    pixels = np.dstack([colours, np.where(np.isnan(levels), 0, 255).astype(np.uint8)])
    return bytes(cv2.imencode(".png", pixels)[1])


def _svg_path(heights: Array) -> str:
    """A line that breaks where values are not valid. When it is thinned, each run of rows keeps its extremes."""
    step = -(-len(heights) // _MOST_RUNS)
    parts = []
    for start, stop in spans.runs(~np.isnan(heights)).tolist():
        runs = np.pad(heights[start:stop], (0, (start - stop) % step), "edge").reshape(-1, step)
        firsts = np.arange(start, stop, step)
        rows = np.unique(np.r_[start, stop - 1, firsts + runs.argmin(axis=1), firsts + runs.argmax(axis=1)])
        # h0 makes a dot of a value that stands alone.
        parts.append("M" + " ".join(map("{}.5 {:.3f}".format, rows.tolist(), heights[rows].tolist())) + "h0")
    return "".join(parts)
