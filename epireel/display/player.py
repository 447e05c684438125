"""`ep.show()`: one video with its captions drawn in, so that it needs no script, kernel or file."""

import operator
from collections.abc import Iterator, Sequence
from contextlib import closing
from fractions import Fraction

import cv2
import numpy as np

from epireel.common.text import byte_size, printable
from epireel.display import previews
from epireel.display.mosaic import BACKGROUND, Mosaic, Tile, shown_rows
from epireel.display.movie import encode_movie
from epireel.display.templating import NotebookOutput, notebook_html
from epireel.display.timeline import bad_lanes, reasons_at
from epireel.readers.episode import Episode
from epireel.readers.filters import as_list
from epireel.schema import spans
from epireel.schema.errors import OutOfRangeError, UnknownKeyError, UsageError, suggest
from epireel.schema.spans import Array

MOST_FRAMES = 1800
MOST_BYTES = 8_000_000

_CAPTION, _STATUS, _BAR = 22, 26, 10
_WHITE, _RED, _GREY = (235, 235, 235), (214, 40, 48), (84, 90, 98)


def play(data: Episode, keys: Sequence[str] | None, start: int, stop: int | None) -> NotebookOutput:
    streams, (start, stop) = _streams(data, keys), _range(data, start, stop)
    rows, step = shown_rows(data, start, stop, MOST_FRAMES)
    mosaic = Mosaic(data, [Tile(name, rows) for name in streams], _CAPTION, _STATUS + _BAR)
    rate = Fraction(min(max(data.row["fps"] / step, 1), 120)).limit_denominator(100)
    with closing(mosaic.pictures()) as pictures:
        captioned = _captioned(data, mosaic, pictures, rows, start, stop)
        movie = encode_movie(captioned, len(rows), mosaic.size, rate, MOST_BYTES, gop=60)
    notices = mosaic.notices(step)
    if step > 1:
        notices.append(f"For every row, give start= and stop= at most {MOST_FRAMES:,} apart.")
    title = f"{data.id}, rows {start}:{stop}"
    html = notebook_html("player", title, data=data, mosaic=mosaic, movie=movie, notices=notices)
    text = f"<Video of {title}: {', '.join(streams)}, {byte_size(len(movie))}. It plays in a notebook."
    return NotebookOutput(html, " ".join([text, *notices]) + ">")


def _streams(data: Episode, keys: Sequence[str] | None) -> list[str]:
    known = previews.stream_names(data)
    if not known:
        raise UsageError(f"{data.id} has no camera, so there is nothing to play. Draw its values with plot().")
    streams = known if keys is None else list(dict.fromkeys(as_list(keys)))
    for name in streams:
        if name not in known:
            hint = "Draw it with plot()." if name in data.key_info else suggest(str(name), known)
            raise UnknownKeyError(f"{data.id} has no picture stream {name!r}. {hint}")
    if not streams:
        raise UsageError(f"Give at least one stream to show. There is: {', '.join(known)}.")
    return streams


def _range(data: Episode, start: int, stop: int | None) -> tuple[int, int]:
    try:
        first, last, _ = slice(operator.index(start), stop).indices(data.frames)
    except TypeError:
        raise UsageError(f"start and stop are rows, so whole numbers, not {start!r} and {stop!r}.") from None
    if first >= last:
        raise OutOfRangeError(f"{data.id} has {data.frames} rows, so start={start}, stop={stop} leaves none to show.")
    return first, last


def _captioned(
    data: Episode, mosaic: Mosaic, pictures: Iterator[Array], rows: Array, start: int, stop: int
) -> Iterator[Array]:
    lanes, times, width = bad_lanes(data), data.steady_times(), mosaic.size[1]
    bar = np.full((width, 3), _GREY, np.uint8)
    scaled = (data.bad_rows - start) * width / (stop - start)
    bar[spans.to_mask(np.stack([np.floor(scaled[:, 0]), np.ceil(scaled[:, 1])], axis=1), width)] = _RED
    for row, picture in zip(rows.tolist(), pictures, strict=True):
        for tile, rect in zip(mosaic.tiles, mosaic.rects, strict=True):
            _write(picture[rect.top - _CAPTION : rect.top, rect.left : rect.left + mosaic.cell_width], tile.stream)
            rect.crop(picture)[:, -2:] = BACKGROUND  # or like views would run into each other
        # On top, since a browser's controls cover the bottom of a paused video.
        reasons, status = reasons_at(lanes, row), picture[_BAR : _BAR + _STATUS]
        if reasons:
            status[...] = _RED
        verdict = f"   BAD: {', '.join(reasons)}" if reasons else ""
        _write(status, f"row {row}   {(times[row] - times[0]) / 1e9:.2f} s{verdict}")
        head = int((row + 0.5 - start) * width / (stop - start))
        picture[:_BAR] = bar
        picture[:_BAR, max(head - 1, 0) : head + 2] = _WHITE
        yield picture


def _write(area: Array, text: str) -> None:
    plain = printable(text[:200]).encode("ascii", "backslashreplace").decode()  # OpenCV 4 draws only ASCII
    cv2.putText(area, plain, (6, len(area) // 2 + 5), cv2.FONT_HERSHEY_SIMPLEX, 0.5, _WHITE, 1, cv2.LINE_AA)
