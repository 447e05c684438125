"""The content of an episode's page. The report and the viewer share it, and differ in where the pictures come from.

Besides frames and values, the page shows how the streams were aligned: each stream's offset from the row's time, and
the tactile frames before and after their shift. A stream without timestamps is on the table's clock. So if epireel
shifted it by 15 frames at 30 fps, its offset is about 500 ms, which is the lag that was removed.
"""

import base64
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np

from epireel.common.text import counted, printable
from epireel.pages import pictures
from epireel.pages.panels import Lane, Panel, bad_lanes, lanes_of, panels_of, span_lanes
from epireel.pages.pictures import NO_ROW, Mosaic, Tile
from epireel.readers.episode import Episode
from epireel.schema import columns
from epireel.schema.findings import Finding
from epireel.schema.spans import Array

_MOST_ROWS_WITH_READINGS = 200_000
"""Above this, a page leaves out the current row's values, which would make it too large."""


def page_context(episode: Episode, mosaic: Mosaic | None, findings: list[Finding]) -> dict[str, Any]:
    streams, times = pictures.stream_names(episode), episode.steady_times()
    context = _timeline_context(episode, (times - times[0]) / 1e9, findings)
    series, offsets = context["series"], {name: _offsets_ms(episode, name) for name in streams}
    frames = {name: series.add(_source_frames(episode, name)) for name in streams}
    for number, (tile, rect) in enumerate(zip(mosaic.tiles, mosaic.rects, strict=True) if mosaic else ()):
        rows = series.add(tile.rows) if number >= len(streams) else None
        entry = {"stream": tile.stream, "rect": astuple(rect), "frames": frames[tile.stream], "rows": rows}
        context["script_data"]["tiles"].append(entry)
    return context | {
        "mosaic": mosaic,
        "streams": streams,
        "shift": _tactile_shift(episode),
        "views": _streams(episode, "rgb"),
        "tactile": _streams(episode, "tactile"),
        "offsets": offsets,
        "offsets_panel": _offsets_panel(offsets),
        "offset_summaries": {name: _offset_summary(values) for name, values in offsets.items()},
        "panels": panels_of(episode),
    }


def damaged_context(episode: Episode, cause: str) -> dict[str, Any]:
    """The page of an episode that cannot be read. It needs only the catalog."""
    return _timeline_context(episode, np.arange(episode.frames) / episode.row["fps"], []) | {"cause": cause}


def page_mosaic(episode: Episode) -> Mosaic | None:
    """A tile for each stream, and then one for each tactile stream as it was before its shift."""
    rows, shift = np.arange(episode.frames), _tactile_shift(episode)
    tiles = [Tile(name, rows) for name in pictures.stream_names(episode)]
    if shift and shift.total:
        tiles += [Tile(name, _rows_before_shift(episode, name, shift, rows)) for name in _streams(episode, "tactile")]
    return Mosaic(episode, tiles) if tiles else None


class _Series:
    """Values for each row, which the page's script looks up by their number here."""

    def __init__(self) -> None:
        self.packed: list[str] = []

    def add(self, values: Array) -> int:
        with np.errstate(over="ignore"):
            self.packed.append(base64.b64encode(values.astype("<f4").tobytes()).decode())
        return len(self.packed) - 1


def _timeline_context(episode: Episode, seconds: Array, findings: list[Finding]) -> dict[str, Any]:
    series = _Series()
    script_data = {
        "length": episode.frames,
        "rate": episode.row["fps"],
        "seconds": series.add(seconds),
        "bad": _lane_data(bad_lanes(episode)),
        "spans": _lane_data(span_lanes(episode)),
        "tiles": [],
        "series": series.packed,  # the template adds one for each value that it prints
    }
    return {
        "episode": episode,
        "lanes": lanes_of(episode, findings),
        "cause": None,
        "shift": None,
        "series": series,
        "script_data": script_data,
        "has_readings": episode.frames <= _MOST_ROWS_WITH_READINGS,
    }


def _lane_data(lanes: list[Lane]) -> list[dict[str, object]]:
    return [{"name": printable(lane.name), "spans": lane.spans.tolist()} for lane in lanes]


def _streams(episode: Episode, kind: str) -> list[str]:
    return [name for name, key in episode.key_info.items() if key.kind == kind]


@dataclass(frozen=True)
class _TactileShift:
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


def _tactile_shift(episode: Episode) -> _TactileShift | None:
    match episode.record.decisions.get("tactile_shift"):
        case {"ours": int(ours), "producers": int(producers), "reason": str(reason)}:
            return _TactileShift(ours, producers, reason)
    return None


def _source_frames(episode: Episode, stream: str) -> Array:
    return episode.column(columns.source_index(stream))


def _rows_before_shift(episode: Episode, stream: str, shift: _TactileShift, rows: Array) -> Array:
    """For each row, the row that now has the frame that was recorded with it, or NO_ROW if no row has it."""
    frames, first_rows = np.unique(_source_frames(episode, stream), return_index=True)
    wanted = rows - shift.producers  # the producer's shift is in the file's own numbering already
    found = frames.searchsorted(wanted).clip(max=len(frames) - 1)
    return np.where(frames[found] == wanted, first_rows[found], NO_ROW)


def _offsets_ms(episode: Episode, stream: str) -> Array:
    """The timestamp of each row's frame minus the row's time. NaN for a frame without a timestamp."""
    times, clock, frames = episode.steady_times(), episode.record.streams[stream].clock, _source_frames(episode, stream)
    of_rows = times[:0] if episode.record.mapping else times  # a mapping's rows are not those of the frames
    stamps = of_rows if clock is None else episode.signal(clock)["timestamp_ns"].to_numpy()
    offsets, stamped = np.full(episode.frames, np.nan), frames < len(stamps)
    offsets[stamped] = (stamps[frames[stamped]] - times[stamped]) / 1e6
    return offsets


def _offsets_panel(offsets: dict[str, Array]) -> Panel | None:
    """A plot of the streams whose offset is not always zero."""
    apart = {name: values for name, values in offsets.items() if np.nan_to_num(values).any()}
    return Panel("offset", list(apart), ["ms"] * len(apart), np.array(list(apart.values())).T) if apart else None


def _offset_summary(offsets: Array) -> list[str]:
    """The median, the largest, and the row of the largest."""
    if np.isnan(offsets).all():
        return ["no timestamps", "", ""]
    worst = int(np.nanargmax(np.abs(offsets)))
    return [f"{np.nanmedian(offsets):.1f}", f"{offsets[worst]:.1f}", str(worst) if offsets[worst] else ""]
