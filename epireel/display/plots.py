"""`ep.plot()`: an episode's values over its rows, with the bad spans shaded and named."""

import io
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from epireel.common.text import printable
from epireel.display.panels import LINE_COLOURS, Panel, panels_of
from epireel.display.timeline import Lane, bad_lanes, lanes_of, span_lanes
from epireel.readers.episode import Episode
from epireel.schema.errors import import_extra

# Names come from recordings, and a `$` in one is not mathematics.
_AS_TEXT = {"parse_math": False, "usetex": False}
_WIDTH_INCHES = 11
_MOST_HEAT_COLUMNS = 4000


def plot_episode(data: Episode, keys: Sequence[str] | None) -> Any:
    figures = import_extra("matplotlib.figure", "notebook")
    panels, bad, lanes = panels_of(data, keys), bad_lanes(data), lanes_of(data)
    heights = [0.2 * len(lanes), *map(_height, panels)]
    figure = figures.Figure((_WIDTH_INCHES, sum(heights) + 0.4 * len(heights) + 0.5), layout="constrained")
    top, *rest = axes = figure.subplots(len(heights), sharex=True, height_ratios=heights, squeeze=False)[:, 0]
    _draw_lanes(top, lanes)
    task = f": {data.row['task']}" if data.row["task"] else ""
    top.set_title(_short(data.id + task, 110), loc="left", fontsize=11, fontweight="bold", **_AS_TEXT)
    for each, panel in zip(rest, panels, strict=True):
        _draw_panel(each, panel, bad, span_lanes(data))
    axes[-1].set(xlim=(-0.5, data.frames - 0.5), xlabel=f"row ({data.row['fps']:.1f} a second)")
    # pyplot never hears of this figure, so a notebook shows it only as the cell's value. IPython learns how to
    # draw figures when pyplot starts, and until then it needs this.
    figure._repr_png_ = partial(_png, figure)
    return figure


def _png(figure: Any) -> bytes:
    figure.savefig(file := io.BytesIO(), format="png")
    return file.getvalue()


def _height(panel: Panel) -> float:
    if panel.is_empty:
        return 0.4
    return min(0.05 * len(panel.names) + 0.4, 5) if panel.is_heat_map else max(0.9, 0.19 * len(panel.names))


def _short(text: str, most: int = 40) -> str:
    text = printable(text)
    return text if len(text) <= most else text[: most - 1] + "…"


def _ranges(lane: Lane) -> list[tuple[float, int]]:
    """Row i is drawn at x = i, so it covers half a row to either side."""
    return [(start - 0.5, stop - start) for start, stop in lane.spans.tolist()]


def _draw_lanes(axes: Any, lanes: list[Lane]) -> None:
    for number, lane in enumerate(lanes):
        axes.broken_barh(_ranges(lane), (number - 0.35, 0.7), color=lane.colour, linewidth=0.5)
    axes.set_yticks(range(len(lanes)), [_short(lane.name) for lane in lanes], fontsize=9, **_AS_TEXT)
    axes.set_ylim(len(lanes) - 0.5, -0.5)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def _draw_panel(axes: Any, panel: Panel, bad: list[Lane], named: list[Lane]) -> None:
    axes.set_title(_short(panel.title), loc="left", fontsize=10, **_AS_TEXT)
    axes.set_title(panel.subtitle, loc="right", fontsize=8, color="grey")
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=8)
    if panel.is_empty:
        axes.text(0.5, 0.5, "no valid values", transform=axes.transAxes, ha="center", va="center", color="grey")
        axes.set_yticks([])
    elif panel.is_heat_map:
        _draw_heat_map(axes, panel)
    else:
        _draw_lines(axes, panel)
    limits, opacity = axes.get_ylim(), 0.45 if panel.is_heat_map else 0.16
    for lane in bad:
        axes.broken_barh(_ranges(lane), (0, 1), transform=axes.get_xaxis_transform(), color=lane.colour, alpha=opacity)
    for lane in named:
        axes.broken_barh(_ranges(lane), (0, 0.035), transform=axes.get_xaxis_transform(), color=lane.colour)
    axes.set_ylim(limits)


def _draw_lines(axes: Any, panel: Panel) -> None:
    lines = []
    for name, values, colour in zip(panel.names, panel.values.T, LINE_COLOURS, strict=False):
        valid = np.pad(~np.isnan(values), 1)
        alone = valid[1:-1] & ~valid[:-2] & ~valid[2:]  # a line through one point draws nothing
        dots = {"marker": ".", "markevery": alone} if alone.any() else {}
        lines += axes.plot(values, color=colour, linewidth=1.2, label=name, **dots)
    # The texts are set afterwards, since a legend drops a label that begins with an underscore.
    legend = axes.legend(
        lines, ["-"] * len(lines), loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=8
    )
    for text, label in zip(legend.get_texts(), panel.labels, strict=True):
        text.set(text=_short(label), **_AS_TEXT)
    axes.grid(axis="y", alpha=0.25)


def _draw_heat_map(axes: Any, panel: Panel) -> None:
    rows, count = panel.values.shape
    levels = panel.heat_map(_MOST_HEAT_COLUMNS)
    extent = (-0.5, rows - 0.5, count - 0.5, -0.5)
    axes.imshow(levels, cmap="viridis", vmin=0, vmax=1, aspect="auto", interpolation="nearest", extent=extent)
    ticks, names = zip(*panel.ticks(), strict=True)
    axes.set_yticks(ticks, [_short(name) for name in names], **_AS_TEXT)
