"""The content of an episode's page. The report and the viewer share it, and differ in where the pictures come from.

Besides frames and values, the page shows how the streams were aligned: each stream's offset from the row's time, and
the tactile frames before and after their shift. A stream without timestamps is on the table's clock. So if epireel
shifted it by 15 frames at 30 fps, its offset is about 500 ms, which is the lag that was removed.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import Any, NamedTuple

import msgspec
import numpy as np

from epireel.checks.kinds import CHECKS
from epireel.checks.known import Known
from epireel.common.text import counted, printable
from epireel.pages import pictures
from epireel.pages.overview import fields_of
from epireel.pages.panels import Lane, bad_lanes, lanes_of, span_lanes
from epireel.pages.pictures import NO_ROW, Mosaic, Tile
from epireel.pages.plots import Plots, Series, Value, grouped, value_plots
from epireel.pages.templating import plotly_name
from epireel.readers.episode import Episode
from epireel.schema import columns
from epireel.schema.layout import checksum
from epireel.schema.record import doubted_stream
from epireel.schema.spans import Array

MOSAIC_WIDTHS = (1920, 1280)
"""The most for all tiles, and for one. That is enough for their usual size on a screen with two pixels to a point."""
_DOUBT = "these rows may have the wrong picture, so they are bad until this finding is dismissed"


class Page(NamedTuple):
    context: dict[str, Any]
    series: Series

    def finished(self, address_of: Callable[[int], str], **script_data: object) -> dict[str, Any]:
        """The template's context. `address_of` says where the page finds a further block of the series."""
        series = self.series.for_page([address_of(block) for block in range(1, len(self.series.blocks))])
        return self.context | {"script_data": self.context["script_data"] | script_data | {"series": series}}


def episode_page(episode: Episode, mosaic: Mosaic | None, known: Known, replies: Plots | None = None) -> Page:
    streams, times = pictures.stream_names(episode), episode.steady_times()
    context, series = _timeline_page(episode, (times - times[0]) / 1e9, known, _doubtful_pairings(episode))
    frames = {name: series.add(_source_frames(episode, name), in_page=True) for name in streams}
    for number, (tile, rect) in enumerate(zip(mosaic.tiles, mosaic.rects, strict=True) if mosaic else ()):
        rows = series.add(tile.rows, in_page=True) if number >= len(streams) else None
        entry = {"stream": tile.stream, "rect": astuple(rect), "frames": frames[tile.stream], "rows": rows}
        context["script_data"]["tiles"].append(entry)
    offsets = {name: _offsets_ms(episode, name) for name in streams}
    tabs = {"values": value_plots(episode), "offsets": _offset_plots(offsets)}
    if replies is not None:
        tabs["replies"] = replies
    plots = context["script_data"]["plots"] = {name: each.for_page(series) for name, each in tabs.items()}
    context |= {
        "mosaic": mosaic,
        "streams": streams,
        "shift": _TactileShift.of(episode),
        "views": _streams(episode, "rgb"),
        "tactile": _streams(episode, "tactile"),
        "offsets": {name: (series.add(each.round(1)), _offset_summary(each)) for name, each in offsets.items()},
        "tabs": tabs,
    }
    made_from = episode.row["arrays"], episode.record.labels.shifts, plots, series.checksum
    return Page(context | {"stage_version": checksum(repr(made_from).encode())[:16]}, series)


def damaged_page(episode: Episode, cause: str) -> Page:
    """The page of an episode that cannot be read. It needs only the catalog."""
    context, series = _timeline_page(episode, np.arange(episode.frames) / episode.row["fps"], None, [])
    return Page(context | {"cause": cause, "stage_version": "damaged"}, series)


def page_mosaic(episode: Episode) -> Mosaic | None:
    """A tile for each stream, and then one for each tactile stream as it was before any shift."""
    rows, shift = np.arange(episode.frames), _TactileShift.of(episode)
    tiles = [Tile(name, rows) for name in pictures.stream_names(episode)]
    if shift.moves_any:
        tiles += [Tile(name, shift.rows_before(episode, name)) for name in _streams(episode, "tactile")]
    return Mosaic(episode, tiles, *MOSAIC_WIDTHS) if tiles else None


def _timeline_page(episode: Episode, seconds: Array, known: Known | None, doubts: list[dict[str, Any]]) -> Page:
    series, findings = Series(), known.findings if known else []
    script_data = {
        "length": episode.frames,
        "rate": episode.row["fps"],
        "seconds": series.add(seconds, in_page=True),
        "bad": _lane_data(bad_lanes(episode)),
        "spans": _lane_data(span_lanes(episode)),
        "spoiled": [{"name": printable(f.reason), "spans": [[f.start, f.stop]]} for f in findings if f.spoils],
        "tiles": [],
        "plots": {},
        "plotly": plotly_name(),
        "listed": _listed(episode, known),
        "version": checksum(repr((episode.row["record"], known)).encode())[:16],
    }
    listed = [
        msgspec.structs.asdict(each) | {"reason": each.reason, "meaning": CHECKS[each.check].meaning}
        for each in findings
    ]
    context = {
        "episode": episode,
        "lanes": lanes_of(episode, findings),
        "standing": known and known.standing,
        "findings": sorted([*listed, *doubts], key=lambda each: (each["start"], each["stop"])),
        "cause": None,
        "script_data": script_data,
    }
    return Page(context, series)


def _listed(episode: Episode, known: Known | None) -> dict[str, object]:
    """What an edit may change of the episode's entry in the list, which the page loads only once."""
    entry = {name: printable(episode.row[name] or "none") for name in ("task", "outcome")}
    labels = entry | {"excluded": episode.row["excluded"], "fields": fields_of(episode.row)}
    if known is None:
        return labels
    counts, spoiled = Counter(each.check for each in known.findings), sum(each.spoils for each in known.findings)
    return labels | {"findings": counts, "spoiled": spoiled, "standing": known.standing}


def _doubtful_pairings(episode: Episode) -> list[dict[str, Any]]:
    """Their rows are bad already. Those that a user has marked as bad for the same reason are not listed."""
    doubtful = [span for span in episode.record.open_findings if doubted_stream(span)]
    about = {"meaning": _DOUBT, "spoils": True, "detail": None}
    return [msgspec.structs.asdict(span) | about for span in doubtful if span not in episode.record.labels.marks]


def _lane_data(lanes: list[Lane]) -> list[dict[str, object]]:
    return [{"name": printable(lane.name), "spans": lane.spans.tolist()} for lane in lanes]


def _streams(episode: Episode, kind: str) -> list[str]:
    return [name for name, key in episode.key_info.items() if key.kind == kind]


@dataclass(frozen=True)
class _TactileShift:
    """All that has moved the tactile streams since they were recorded."""

    ours: int
    producers: int
    reason: str | None
    """The converter's, if it made a decision."""
    later: dict[str, int]
    """By `epireel shift`, for every stream of the card. A camera's changes the comparison too."""
    tactile: list[str]

    @classmethod
    def of(cls, episode: Episode) -> "_TactileShift":
        tactile = _streams(episode, "tactile")
        later = {name: n for name in (*tactile, *_streams(episode, "rgb")) if (n := episode.record.shift_of(name))}
        match episode.record.decisions.get("tactile_shift"):
            case {"ours": int(ours), "producers": int(producers), "reason": str(reason)}:
                return cls(ours, producers, reason, later, tactile)
        return cls(0, 0, None, later, tactile)

    @property
    def moves_any(self) -> bool:
        return any(map(self._total, self.tactile))

    def _total(self, stream: str) -> int:
        return self.ours + self.producers + self.later.get(stream, 0)

    def explained(self) -> str:
        shares = {"epireel": self.ours, "the producer": self.producers}
        moves = " and ".join(f"{counted(frames, 'frame')} by {who}" for who, frames in shares.items() if frames)
        first = f"Shifted {moves}" if moves else "Not shifted at conversion" if self.later else "Not shifted"
        first += f": {self.reason}." if self.reason else "."
        if not self.later:
            return first
        later = ", ".join(f"{name} by {frames:+d}" for name, frames in self.later.items())
        totals = ", ".join(f"{name} {self._total(name):+d}" for name in self.tactile)
        return f"{first} Shifted afterwards: {later}. In all: {totals}."

    def rows_before(self, episode: Episode, stream: str) -> Array:
        """For each row, the row that now has the frame that was recorded with it, or NO_ROW if no row has it."""
        rows = np.arange(episode.frames)
        if not (self.ours or self.producers):
            rows -= self.later.get(stream, 0)
            return np.where((rows >= 0) & (rows < episode.frames), rows, NO_ROW)
        frames, first_rows = np.unique(_source_frames(episode, stream), return_index=True)
        wanted = rows - self.producers  # the producer's shift is in the file's own numbering already
        found = frames.searchsorted(wanted).clip(max=len(frames) - 1)
        return np.where(frames[found] == wanted, first_rows[found], NO_ROW)


def _source_frames(episode: Episode, stream: str) -> Array:
    return episode.column(columns.source_index(stream))


def _offsets_ms(episode: Episode, stream: str) -> Array:
    """The timestamp of each row's frame minus the row's time. NaN for a frame without a timestamp."""
    times, clock, frames = episode.steady_times(), episode.record.streams[stream].clock, _source_frames(episode, stream)
    of_rows = times[:0] if episode.record.mapping else times  # a mapping's rows are not those of the frames
    stamps = of_rows if clock is None else episode.signal(clock)["timestamp_ns"].to_numpy()
    offsets, stamped = np.full(episode.frames, np.nan), frames < len(stamps)
    offsets[stamped] = (stamps[frames[stamped]] - times[stamped]) / 1e6
    return offsets


def _offset_plots(offsets: dict[str, Array]) -> Plots:
    """Of the streams whose offset is not always zero."""
    apart = [Value(name, "ms", {"": values}) for name, values in offsets.items() if np.nan_to_num(values).any()]
    return Plots(grouped("offset", apart))


def _offset_summary(offsets: Array) -> list[str]:
    """The median, the largest, and the row of the largest."""
    if np.isnan(offsets).all():
        return ["no timestamps", "", ""]
    worst = int(np.nanargmax(np.abs(offsets)))
    return [f"{np.nanmedian(offsets):.1f}", f"{offsets[worst]:.1f}", str(worst) if offsets[worst] else ""]
