"""What goes into an episode's page, which the report and the viewer share, but for where its pictures come from."""

import base64
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np

from epireel.checks.kinds import Finding
from epireel.common.text import counted, printable
from epireel.pages import panels, pictures
from epireel.pages.panels import Lane, Panel, bad_lanes, lanes_of, panels_of, span_lanes
from epireel.pages.pictures import NO_ROW, Mosaic, Tile
from epireel.readers.episode import Episode
from epireel.schema import columns
from epireel.schema.spans import Array

# MERGED from alignment.py: How the streams were lined up: each one's offset from the row's time, and the tactile
# frames before their shift.


@dataclass(frozen=True)
class TactileShift:
    ours: int
    producers: int
    reason: str

    @property
    def total(self) -> int:
        return self.ours + self.producers

    def explained(self) -> str:
        shares = {"epireel": self.ours, "the producer": self.producers}
        moves = " and ".join(f"{counted(frames, 'frame')} by {who}" for who, frames in shares.items() if frames)
        return f"Shifted {moves}: {self.reason}." if moves else f"Not shifted: {self.reason}."


def tactile_shift(data: Episode) -> TactileShift | None:
    match data.record.decisions.get("tactile_shift"):
        case {"ours": int(ours), "producers": int(producers), "reason": str(reason)}:
            return TactileShift(ours, producers, reason)
    return None


def source_frames(data: Episode, stream: str) -> Array:
    return data.column(columns.source_index(stream))


def rows_before_shift(data: Episode, stream: str, shift: TactileShift, rows: Array) -> Array:
    """For each row, the row that now holds the frame recorded with it, or NO_ROW if the shift pushed that out."""
    frames, first_rows = np.unique(source_frames(data, stream), return_index=True)
    wanted = rows - shift.producers  # the producer's shift is in the file's own numbering already
    found = frames.searchsorted(wanted).clip(max=len(frames) - 1)
    return np.where(frames[found] == wanted, first_rows[found], NO_ROW)


def offsets_ms(data: Episode, stream: str) -> Array:
    """The time stamped on each row's frame, less the row's own. NaN for a frame that has no stamp."""
    times, clock, frames = data.steady_times(), data.record.streams[stream].clock, source_frames(data, stream)
    stamps = times if clock is None else data.signal(clock)["timestamp_ns"].to_numpy()
    offsets, stamped = np.full(data.frames, np.nan), frames < len(stamps)
    offsets[stamped] = (stamps[frames[stamped]] - times[stamped]) / 1e6
    return offsets


def offsets_panel(offsets: dict[str, Array]) -> Panel | None:
    """Of the streams that are ever off the row's time."""
    apart = {name: values for name, values in offsets.items() if np.nan_to_num(values).any()}
    return Panel("offset", list(apart), ["ms"] * len(apart), np.array(list(apart.values())).T) if apart else None


def offset_figures(offsets: Array) -> list[str]:
    """The median, the largest, and the row of the largest."""
    if np.isnan(offsets).all():
        return ["no stamps", "", ""]
    worst = int(np.nanargmax(np.abs(offsets)))
    return [f"{np.nanmedian(offsets):.1f}", f"{offsets[worst]:.1f}", str(worst) if offsets[worst] else ""]


# MERGED from episode_page.py: What goes into an episode's page, which the report and the viewer share, but for where
# its pictures come from.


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
    tiles = [Tile(name, rows) for name in pictures.stream_names(data)]
    if shift and shift.total:
        tiles += [Tile(name, rows_before_shift(data, name, shift, rows)) for name in _streams(data, "tactile")]
    return Mosaic(data, tiles) if tiles else None


def page_context(data: Episode, mosaic: Mosaic | None, findings: list[Finding]) -> dict[str, Any]:
    streams, times = pictures.stream_names(data), data.steady_times()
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
    return context | {"panels": panels_of(data), "charts": panels}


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
