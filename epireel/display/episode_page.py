"""What goes into an episode's page, which the report and the viewer share, but for where its pictures come from."""

import base64
from dataclasses import astuple
from typing import Any

import numpy as np

from epireel.checks.kinds import Finding
from epireel.common.text import printable
from epireel.display import charts, previews
from epireel.display.alignment import (
    offset_figures,
    offsets_ms,
    offsets_panel,
    rows_before_shift,
    source_frames,
    tactile_shift,
)
from epireel.display.mosaic import Mosaic, Tile
from epireel.display.panels import panels_of
from epireel.display.timeline import Lane, bad_lanes, lanes_of, span_lanes
from epireel.readers.episode import Episode
from epireel.schema.spans import Array

MOST_ROWS_WITH_READINGS = 200_000


class Series:
    """Values for each row, which the page's script looks up by their number here."""

    def __init__(self) -> None:
        self.packed: list[str] = []

    def add(self, values: Array) -> int:
        with np.errstate(over="ignore"):
            self.packed.append(base64.b64encode(values.astype("<f4").tobytes()).decode())
        return len(self.packed) - 1


def page_mosaic(data: Episode) -> Mosaic | None:
    """A tile for each stream, and then one for each tactile stream as it was before its shift."""
    rows, shift = np.arange(data.frames), tactile_shift(data)
    tiles = [Tile(name, rows) for name in previews.stream_names(data)]
    if shift and shift.total:
        tiles += [Tile(name, rows_before_shift(data, name, shift, rows)) for name in _streams(data, "tactile")]
    return Mosaic(data, tiles) if tiles else None


def page_context(data: Episode, mosaic: Mosaic | None, findings: list[Finding]) -> dict[str, Any]:
    streams, times = previews.stream_names(data), data.steady_times()
    context = _timeline_context(data, (times - times[0]) / 1e9, findings)
    series, offsets = context["series"], {name: offsets_ms(data, name) for name in streams}
    frames = {name: series.add(source_frames(data, name)) for name in streams}
    for number, (tile, rect) in enumerate(zip(mosaic.tiles, mosaic.rects, strict=True) if mosaic else ()):
        rows = series.add(tile.rows) if number >= len(streams) else None
        entry = {"stream": tile.stream, "rect": astuple(rect), "frames": frames[tile.stream], "rows": rows}
        context["script_data"]["tiles"].append(entry)
    context |= {"mosaic": mosaic, "streams": streams, "shift": tactile_shift(data)}
    context |= {"views": _streams(data, "rgb"), "tactile": _streams(data, "tactile")}
    context |= {"offsets": offsets, "offsets_panel": offsets_panel(offsets), "offset_figures": offset_figures}
    return context | {"panels": panels_of(data), "charts": charts}


def damaged_context(data: Episode, cause: str) -> dict[str, Any]:
    """From the catalog alone."""
    return _timeline_context(data, np.arange(data.frames) / data.row["fps"], []) | {"cause": cause}


def _timeline_context(data: Episode, seconds: Array, findings: list[Finding]) -> dict[str, Any]:
    series = Series()
    script_data = {
        "length": data.frames,
        "rate": data.row["fps"],
        "seconds": series.add(seconds),
        "bad": _lane_data(bad_lanes(data)),
        "spans": _lane_data(span_lanes(data)),
        "tiles": [],
        "series": series.packed,  # the template adds one for each value that it prints
    }
    context = {"data": data, "lanes": lanes_of(data, findings), "cause": None, "shift": None}
    return context | {
        "series": series,
        "script_data": script_data,
        "has_readings": data.frames <= MOST_ROWS_WITH_READINGS,
    }


def _lane_data(lanes: list[Lane]) -> list[dict[str, object]]:
    return [{"name": printable(lane.name), "spans": lane.spans.tolist()} for lane in lanes]


def _streams(data: Episode, kind: str) -> list[str]:
    return [name for name, key in data.key_info.items() if key.kind == kind]
