"""The report's plots, as SVG. They need neither matplotlib nor a script to be drawn."""

from itertools import cycle

import cv2
import numpy as np

from ..schema import spans
from ..schema.spans import Array
from .panels import LINE_COLOURS, Panel

_MOST_COLUMNS = 1000
_MARGIN = 0.06


def readings(values: Array) -> list[float | None]:
    """As the page prints them for the row under the scrubber."""
    return [None if np.isnan(value) else float(f"{value:.4g}") for value in values]


def lines(panel: Panel) -> tuple[float, float, list[tuple[str, str, str, Array, str]]]:
    """The ends of the y axis, and each line's SVG path, name, label, values and colour."""
    least, greatest = float(np.nanmin(panel.values)), float(np.nanmax(panel.values))
    levels = (panel.values - least) / (greatest - least) if greatest > least else panel.values - least + 0.5
    paths = map(_svg_path, (1 - _MARGIN - (1 - 2 * _MARGIN) * levels).T)
    return least, greatest, list(zip(paths, panel.names, panel.labels, panel.values.T, cycle(LINE_COLOURS)))


def heat_map_png(panel: Panel) -> bytes:
    levels = panel.heat_map(_MOST_COLUMNS)
    colours = cv2.applyColorMap((255 * np.nan_to_num(levels)).astype(np.uint8), cv2.COLORMAP_VIRIDIS)
    pixels = np.dstack([colours, np.where(np.isnan(levels), 0, 255).astype(np.uint8)])
    return bytes(cv2.imencode(".png", pixels)[1])


def _svg_path(heights: Array) -> str:
    """A line that breaks where values are not valid. When it is thinned, each run of rows keeps its extremes."""
    step = -(-len(heights) // _MOST_COLUMNS)
    parts = []
    for start, stop in spans.runs(~np.isnan(heights)).tolist():
        runs = np.pad(heights[start:stop], (0, (start - stop) % step), "edge").reshape(-1, step)
        firsts = np.arange(start, stop, step)
        rows = np.unique([start, stop - 1, *(firsts + runs.argmin(axis=1)), *(firsts + runs.argmax(axis=1))])
        # h0 makes a dot of a value that stands alone.
        parts.append("M" + " ".join(f"{row}.5 {heights[row]:.3f}" for row in rows.tolist()) + "h0")
    return "".join(parts)
