"""The report's plots, as SVG. They need neither matplotlib nor a script to be drawn."""

from itertools import cycle

import cv2
import numpy as np

from ..schema import spans
from ..schema.spans import Array
from .markup import Html, data_uri, tag
from .panels import LINE_COLOURS, Panel
from .timeline import Lane, bands, stretched_svg

_MOST_COLUMNS = 1000
_MARGIN = 0.06


class Charts:
    """Draws an episode's panels, and gathers the values that the page prints for the row under the scrubber."""

    def __init__(self, frames: int, rows: Array, bad: list[Lane]) -> None:
        self._frames, self._rows = frames, rows
        self._shade = tag("g.shade", map(bands, bad))
        self.readings: list[list[float | None]] = []

    def reading(self, values: Array) -> Html:
        """A place where the page prints this series' current value."""
        self.readings.append([None if np.isnan(value) else float(f"{value:.4g}") for value in values[self._rows]])
        return tag("output", data_reading=len(self.readings) - 1)

    def chart(self, panel: Panel) -> Html:
        title = tag("h3", panel.title, tag("span.muted", panel.subtitle))
        if panel.is_empty:
            return tag("div.chart", title, tag("p.muted", "No valid values."))
        return tag("div.chart", title, self._heat_map(panel) if panel.is_heat_map else self._lines(panel))

    def _lines(self, panel: Panel) -> list[Html]:
        least, greatest = float(np.nanmin(panel.values)), float(np.nanmax(panel.values))
        levels = (panel.values - least) / (greatest - least) if greatest > least else panel.values - least + 0.5
        heights = 1 - _MARGIN - (1 - 2 * _MARGIN) * levels
        paths, legend = [], []
        for place, (name, label, colour) in enumerate(zip(panel.names, panel.labels, cycle(LINE_COLOURS))):
            paths.append(tag("path.line", d=_outline(heights[:, place]), stroke=colour))
            swatch = tag("i", style=f"background:{colour}")
            legend.append(tag("li", swatch, tag("span", name, title=label), self.reading(panel.values[:, place])))
        axis = tag("div.axis", tag("span", f"{greatest:.3g}"), tag("span", f"{least:.3g}"))
        return [tag("div.plot", axis, self._area(self._shade, paths)), tag("ul.legend", legend)]

    def _heat_map(self, panel: Panel) -> list[Html]:
        levels, count = panel.normalised()[:: -(-self._frames // _MOST_COLUMNS)].T, len(panel.names)
        colours = cv2.applyColorMap((255 * np.nan_to_num(levels)).astype(np.uint8), cv2.COLORMAP_VIRIDIS)
        pixels = np.dstack([colours, np.where(np.isnan(levels), 0, 255).astype(np.uint8)])
        source = data_uri("image/png", bytes(cv2.imencode(".png", pixels)[1]))
        image = tag("image", href=source, width=self._frames, height=1, preserveAspectRatio="none")
        labels = [tag("span", name, style=f"top:{place / count:.2%}", title=name) for place, name in panel.ticks()]
        height = f"height:{min(max(5 * count, 100), 500)}px"
        return [tag("div.plot.heat", tag("div.axis", labels), self._area(image, self._shade), style=height)]

    def _area(self, *children: object) -> Html:
        return tag("div.track", stretched_svg(self._frames, children))


def _outline(heights: Array) -> str:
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
