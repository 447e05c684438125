"""An episode's page in the report. Its pictures are the tiles of one video, so they always show the same row."""

from contextlib import closing
from dataclasses import astuple
from fractions import Fraction

import numpy as np

from ..common.text import printable
from ..readers.episode import EpisodeReader
from ..schema.spans import Array
from . import charts, previews
from .alignment import offset_figures, offsets_ms, offsets_panel, rows_before_shift, source_frames, tactile_shift
from .mosaic import NO_ROW, Mosaic, Tile, shown_rows
from .movie import encode_movie
from .panels import panels_of
from .templating import report_page
from .timeline import bad_lanes

MOST_FRAMES = 3600
MOST_BYTES = 40_000_000

_VIDEO_RATE = 30
_GOP = 15
_THUMBNAIL = (120, 160)


def episode_files(data: EpisodeReader, neighbours: tuple[str | None, str | None]) -> dict[str, bytes]:
    """The page, and any video and thumbnail, by suffix. `neighbours` are the ids of the episodes before and after."""
    streams, shift = previews.stream_names(data), tactile_shift(data)
    views, tactile = ([name for name in streams if data.keys[name].kind == kind] for kind in ("rgb", "tactile"))
    rows, step = shown_rows(data, 0, data.frames, MOST_FRAMES)
    tiles = [Tile(name, rows) for name in streams]
    if shift and shift.total:
        tiles += [Tile(name, rows_before_shift(data, name, shift, rows)) for name in tactile]
    mosaic = Mosaic(data, tiles) if tiles else None
    offsets = {name: offsets_ms(data, name) for name in streams}
    context = {"data": data, "neighbours": neighbours, "rows": rows, "step": step, "panels": panels_of(data)}
    context |= {"mosaic": mosaic, "streams": streams, "views": views, "tactile": tactile, "shift": shift}
    context |= {"offsets": offsets, "offsets_panel": offsets_panel(offsets), "offset_figures": offset_figures}
    html = report_page("episode", **context, charts=charts, script_data=_script_data(data, rows, step, mosaic))
    if mosaic is None:
        return {"html": html}
    with closing(mosaic.pictures()) as pictures:
        movie = encode_movie(pictures, len(rows), mosaic.size, Fraction(_VIDEO_RATE), MOST_BYTES, _GOP)
    middle = [data.frames // 2]
    thumbnail = previews.filmstrip(previews.small_frames(data, (views or streams)[0], middle, _THUMBNAIL), middle)
    return {"html": html, "mp4": movie, "jpg": thumbnail.jpegs[0]}


def _script_data(data: EpisodeReader, rows: Array, step: int, mosaic: Mosaic | None) -> dict[str, object]:
    times, tiles = data.column("timestamp_ns"), []
    for tile, rect in zip(mosaic.tiles, mosaic.rects, strict=True) if mosaic else ():
        frames = np.where(tile.rows == NO_ROW, NO_ROW, source_frames(data, tile.stream)[tile.rows])
        tiles.append({"rect": astuple(rect), "frames": frames.tolist()})
    return {
        "length": data.frames,
        "rows": rows.tolist(),
        "seconds": ((times[rows] - times[0]) / 1e9).round(3).tolist(),
        "playRate": data.row["fps"] / step,
        "videoRate": _VIDEO_RATE,
        "tiles": tiles,
        "bad": [{"reason": printable(lane.name), "spans": lane.spans.tolist()} for lane in bad_lanes(data)],
        "readings": [],  # the template adds a series for each value that it prints
    }
