"""An episode's page in the report. Its pictures are the tiles of one video, so they always show the same row."""

from contextlib import closing
from dataclasses import astuple
from fractions import Fraction

import numpy as np

from ..common.text import printable
from ..readers.episode import EpisodeReader
from . import previews
from .alignment import offsets_ms, rows_before_shift, source_frames, tactile_shift
from .charts import Charts
from .decisions import decisions_card
from .headline import episode_facts
from .markup import Html, facts, json_script, table, tag
from .mosaic import NO_ROW, Mosaic, Tile, shown_rows
from .movie import encode_movie
from .pages import INDEX, card, page, page_name
from .panels import Panel, panels_of
from .timeline import bad_lanes, timeline

MOST_FRAMES = 3600
MOST_BYTES = 40_000_000

_VIDEO_RATE = 30
_GOP = 15
_THUMBNAIL = (120, 160)
_ACROSS = {1: 2, 2: 2, 3: 3, 4: 2, 5: 3, 6: 3, 9: 3}

Neighbours = tuple[str | None, str | None]
"""The ids of the episodes before and after."""


def episode_files(data: EpisodeReader, neighbours: Neighbours) -> dict[str, bytes]:
    """The page, its video and its thumbnail, by suffix."""
    episode = _EpisodePage(data)
    return {"html": episode.html(neighbours), "mp4": episode.movie(), "jpg": episode.thumbnail()}


def damaged_page(data: EpisodeReader, neighbours: Neighbours, cause: str) -> bytes:
    return page(data.id, "../", None, _header(data, neighbours), tag("main", tag("p.problem", cause), timeline(data)))


def _header(data: EpisodeReader, neighbours: Neighbours) -> Html:
    links = (
        tag("a.button", text, href=f"{page_name(other)}.html", title=other)
        for text, other in zip(("Previous", "Next"), neighbours, strict=True)
        if other is not None
    )
    home = tag("a", "All episodes", href=f"../{INDEX}")
    navigation = tag("nav", tag("span.brand", "epireel"), home, tag("span.spacer"), links)
    return tag("header", navigation, tag("h1", data.id), facts(episode_facts(data.row)))


class _EpisodePage:
    def __init__(self, data: EpisodeReader) -> None:
        self._data, self._bad, self._shift = data, bad_lanes(data), tactile_shift(data)
        self._rows, self._step = shown_rows(data, 0, data.frames, MOST_FRAMES)
        self._streams = previews.stream_names(data)
        self._views, self._tactile = (
            [name for name in self._streams if data.keys[name].kind == kind] for kind in ("rgb", "tactile")
        )
        tiles = [Tile(name, self._rows) for name in self._streams]
        if self._shift and self._shift.total:
            tiles += [Tile(name, rows_before_shift(data, name, self._shift, self._rows)) for name in self._tactile]
        self._mosaic = Mosaic(data, tiles)
        self._charts = Charts(data.frames, self._rows, self._bad)

    def movie(self) -> bytes:
        with closing(self._mosaic.pictures()) as pictures:
            return encode_movie(pictures, len(self._rows), self._mosaic.size, Fraction(_VIDEO_RATE), MOST_BYTES, _GOP)

    def thumbnail(self) -> bytes:
        middle = previews.small_frames(
            self._data, (self._views or self._streams)[0], [self._data.frames // 2], _THUMBNAIL
        )
        (frame,), _ = previews.in_colour(middle)
        return previews.jpeg(frame)

    def html(self, neighbours: Neighbours) -> bytes:
        data = self._data
        values = card("Values", [self._charts.chart(panel) for panel in panels_of(data)], name="values")
        shift, decisions = self._shift_card(), decisions_card(data)
        left, right = [self._frames_card(), shift, self._offsets_card()], [values]
        (right if shift else left).append(decisions)  # into the shorter column
        main = tag(
            "main",
            self._transport(),
            tag("p.problem", "This browser cannot play the H.264 video with the frames.", id="no-video", hidden=True),
            tag("div.columns", tag("div.stack", left), tag("div.stack", right)),
        )
        video = tag("video", src=f"{page_name(data.id)}.mp4", preload="auto", muted=True, playsinline=True, hidden=True)
        # The script's data comes last, when every chart has added its readings.
        return page(data.id, "../", "episode.js", _header(data, neighbours), main, video, self._script_data())

    def _transport(self) -> Html:
        scrubber = tag("input", type="range", id="scrubber", max=len(self._rows) - 1, value=0, aria_label="Row")
        status = [tag("button", "Play", id="play"), tag("output", id="row"), tag("output.muted", id="time")]
        return tag(
            "section.card.transport",
            tag("div.status", status, tag("output", id="verdict")),
            tag("div.lanes", tag("div.scrub", scrubber), timeline(self._data)),
        )

    def _tile(self, number: int, role: str | None = None) -> Html:
        stream, rect = self._mosaic.tiles[number].stream, self._mosaic.rects[number]
        limits = self._mosaic.depth_ranges.get(stream)
        return tag(
            "figure",
            tag("canvas", width=rect.width, height=rect.height),
            tag("div.absent", "No row shows this frame: the shift pushed it out.", hidden=True),
            tag("figcaption", tag("b", stream), tag("output.muted")),
            tag("div.scale.muted", previews.depth_legend(limits)) if limits else None,
            data_tile=number,
            data_stream=stream,
            data_role=role,
        )

    def _frames_card(self) -> Html:
        count = len(self._streams)
        tiles = tag("div.tiles", map(self._tile, range(count)), style=f"--across:{_ACROSS.get(count, 4)}")
        return card("Frames", tiles, (tag("p.muted", text) for text in self._mosaic.notices(self._step)), name="frames")

    def _shift_card(self) -> Html | None:
        shift = self._shift
        if shift is None or not self._tactile:
            return None
        view = [self._streams.index(name) for name in self._views[:1]]
        after = [*view, *map(self._streams.index, self._tactile)]
        before = [*view, *range(len(self._streams), len(self._mosaic.tiles))]
        lines = {"Before the shift": before, "After the shift": after} if shift.total else {"As recorded": after}
        views = [tag("option", name, value=self._streams.index(name)) for name in self._views]
        return card(
            "Tactile beside view",
            tag("select.corner", views, id="view", aria_label="View") if len(views) > 1 else None,
            tag("p.muted", shift.explained()),
            (
                tag(
                    "div.compared",
                    tag("h3", title),
                    tag(
                        "div.tiles",
                        (self._tile(number, "view" if number in view else None) for number in numbers),
                        style=f"--across:{max(3, len(numbers))}",
                    ),
                )
                for title, numbers in lines.items()
            ),
            name="shift",
        )

    def _offsets_card(self) -> Html:
        offsets = {name: offsets_ms(self._data, name) for name in self._streams}
        rows = []
        for name, values in offsets.items():
            figures = ["no stamps", "", ""]
            if not np.isnan(values).all():
                worst = int(np.nanargmax(np.abs(values)))
                figures = [f"{np.nanmedian(values):.1f}", f"{values[worst]:.1f}", str(worst) if values[worst] else ""]
            clock = "its own" if self._data.record.streams[name].clock else "the table's"
            rows.append([name, clock, self._charts.reading(values.round(1)), *figures])
        apart = {name: values for name, values in offsets.items() if np.nan_to_num(values).any()}
        panel = Panel("offset", list(apart), ["ms"] * len(apart), np.array(list(apart.values())).T)
        return card(
            "Offset from the row's time",
            tag("p.muted", "The time stamped on a row's frame, less the row's own, in milliseconds."),
            table(["stream", "clock", "this row", "median", "largest", "at row"], rows, numbers=range(2, 6)),
            self._charts.chart(panel) if apart else None,
            name="offsets",
        )

    def _script_data(self) -> Html:
        data, times = self._data, self._data.column("timestamp_ns")
        tiles = [
            {
                "rect": astuple(rect),
                "frames": np.where(tile.rows == NO_ROW, NO_ROW, source_frames(data, tile.stream)[tile.rows]).tolist(),
            }
            for tile, rect in zip(self._mosaic.tiles, self._mosaic.rects, strict=True)
        ]
        content = {
            "length": data.frames,
            "rows": self._rows.tolist(),
            "seconds": ((times[self._rows] - times[0]) / 1e9).round(3).tolist(),
            "playRate": data.row["fps"] / self._step,
            "videoRate": _VIDEO_RATE,
            "tiles": tiles,
            "bad": [{"reason": printable(lane.name), "spans": lane.spans.tolist()} for lane in self._bad],
            "readings": self._charts.readings,
        }
        return json_script("episode", content)
