"""What a store, an episode, a stream and windows show in a notebook: summaries, `show()` and `plot()`.

`episode.show()` gives one embedded video with its captions drawn in, so it needs no script, kernel or file. Its size is
limited, so a long range shows only some rows, and still plays in real time. `windows.show(i)` gives the exact frames of
a window. Only `plot()` needs Matplotlib.
"""

import io
import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from fractions import Fraction
from functools import partial
from typing import Any

import cv2
import numpy as np

from epireel.common.text import as_list, byte_size, counted, printable
from epireel.pages.overview import bad_frames_by_reason, stream_counts, totals
from epireel.pages.panels import LINE_COLOURS, Lane, Panel, bad_lanes, lanes_of, panels_of, reasons_at, span_lanes
from epireel.pages.pictures import (
    BACKGROUND,
    Filmstrip,
    Mosaic,
    Tile,
    encode_movie,
    evenly_spaced,
    filmstrip,
    shown_rows,
    size_to_fit,
    small_frames,
    stream_names,
)
from epireel.pages.templating import NotebookOutput, notebook_html
from epireel.readers.episode import Episode
from epireel.readers.store import Store
from epireel.readers.windows.spec import FIELD
from epireel.readers.windows.windows import Windows
from epireel.schema import spans
from epireel.schema.errors import OutOfRangeError, StoreError, UnknownKeyError, UsageError, import_extra, suggest
from epireel.schema.spans import Array

_THUMBNAIL = (96, 128)
_STREAM_FRAMES = 6

_MOST_VIDEO_FRAMES = 1800
_MOST_VIDEO_BYTES = 8_000_000

_WIDEST, _WIDEST_CELL = 1280, 480
_CAPTION, _STATUS, _BAR = 22, 26, 10
_WHITE, _RED, _GREY = (235, 235, 235), (214, 40, 48), (84, 90, 98)

_MOST_STRIP_FRAMES = 16
_STRIP_FRAME = (84, 112)

# Names come from recordings, and a `$` in one is not mathematics.
_AS_TEXT = {"parse_math": False, "usetex": False}
_WIDTH_INCHES = 11
_MOST_HEAT_COLUMNS = 4000


def store_html(store: Store) -> str:
    """From the catalog alone, and the same size however many episodes there are."""
    table, title = store.catalog, store.name + (f" ({store.part} rows only)" if store.part else "")
    streams = Counter({(name, kind, f"{h}x{w}"): n for (name, kind, (h, w, *_)), n in stream_counts(table).items()})
    reasons = Counter({(reason,): rows for reason, rows in bad_frames_by_reason(table).items()} if len(store) else {})
    return notebook_html("store", title, "Store", catalog=table, totals=totals(table), streams=streams, reasons=reasons)


def episode_html(episode: Episode) -> str:
    streams = stream_names(episode)
    keys = [
        [name, key.kind, (episode.frames, *key.shape), key.dtype, key.space] for name, key in episode.key_info.items()
    ]
    return notebook_html(
        "episode", episode.id, "Episode", episode=episode, keys=keys, **_from_files(episode, streams, 1)
    )


def stream_html(episode: Episode, name: str) -> str:
    files = _from_files(episode, [name], _STREAM_FRAMES)
    return notebook_html("stream", f"{name} of {episode.id}", "Stream", episode=episode, stream=name, **files)


def _from_files(episode: Episode, streams: list[str], count: int) -> dict[str, Any]:
    """The parts of a summary that are not in the catalog. If the files are damaged, it shows the error."""
    rows = evenly_spaced(episode.frames, count)
    try:
        strips = {name: filmstrip(small_frames(episode, name, rows, _THUMBNAIL), rows) for name in streams}
        return {"strips": strips, "record": episode.record, "error": None}
    except StoreError as error:
        return {"error": error}


def windows_html(windows: Windows) -> str:
    spec, counts = windows.spec, np.diff(windows.episode_bounds())
    title = f"{len(windows):,} from {counted(int((counts > 0).sum()), 'episode')}"
    keys = []
    for output in spec.outputs:
        key, shape = output.key, (len(spec.rows_of(output)), *output.key.shape)
        kind_and_shape = ("catalog field", None) if key.kind == FIELD else (key.kind, shape)
        keys.append([output.name, *kind_and_shape, key.dtype, ", ".join(output.masks.values())])
    windowless = windows.store.catalog["id"].filter(counts == 0)
    return notebook_html("windows", title, "Windows", spec=spec, keys=keys, windowless=windowless)


def play(episode: Episode, keys: Sequence[str] | None, start: int, stop: int | None) -> NotebookOutput:
    streams, (start, stop) = _streams(episode, keys), _range(episode, start, stop)
    rows, step = shown_rows(episode, start, stop, _MOST_VIDEO_FRAMES)
    mosaic = Mosaic(episode, [Tile(name, rows) for name in streams], _WIDEST, _WIDEST_CELL, _CAPTION, _STATUS + _BAR)
    rate = Fraction(min(max(episode.row["fps"] / step, 1), 120)).limit_denominator(100)
    with closing(mosaic.pictures()) as pictures:
        captioned = _captioned(episode, mosaic, pictures, rows, start, stop)
        movie = encode_movie(captioned, len(rows), mosaic.size, rate, _MOST_VIDEO_BYTES, gop=60)
    notices = mosaic.notices(step)
    if step > 1:
        notices.append(f"To see every row, give start= and stop= at most {_MOST_VIDEO_FRAMES:,} apart.")
    title = f"{episode.id}, rows {start}:{stop}"
    html = notebook_html("player", title, episode=episode, mosaic=mosaic, movie=movie, notices=notices)
    text = f"<Video of {title}: {', '.join(streams)}, {byte_size(len(movie))}. It plays in a notebook."
    return NotebookOutput(html, " ".join([text, *notices]) + ">")


def _streams(episode: Episode, keys: Sequence[str] | None) -> list[str]:
    known = stream_names(episode)
    if not known:
        raise UsageError(f"{episode.id} has no camera, so there is nothing to play. Draw its values with plot().")
    streams = known if keys is None else list(dict.fromkeys(as_list(keys)))
    for name in streams:
        if name not in known:
            hint = "Draw it with plot()." if name in episode.key_info else suggest(str(name), known)
            raise UnknownKeyError(f"{episode.id} has no picture stream {name!r}. {hint}")
    if not streams:
        raise UsageError(f"Give at least one stream to show. The streams are: {', '.join(known)}.")
    return streams


def _range(episode: Episode, start: int, stop: int | None) -> tuple[int, int]:
    try:
        first, last, _ = slice(operator.index(start), stop).indices(episode.frames)
    except TypeError:
        raise UsageError(
            f"start and stop are rows, so they must be whole numbers, not {start!r} and {stop!r}."
        ) from None
    if first >= last:
        raise OutOfRangeError(f"{episode.id} has {episode.frames} rows, so start={start}, stop={stop} selects no row.")
    return first, last


def _captioned(
    episode: Episode, mosaic: Mosaic, pictures: Iterator[Array], rows: Array, start: int, stop: int
) -> Iterator[Array]:
    lanes, times, width = bad_lanes(episode), episode.steady_times(), mosaic.size[1]
    bar = np.full((width, 3), _GREY, np.uint8)
    scaled = (episode.bad_rows - start) * width / (stop - start)
    bar[spans.to_mask(np.stack([np.floor(scaled[:, 0]), np.ceil(scaled[:, 1])], axis=1), width)] = _RED
    for row, picture in zip(rows.tolist(), pictures, strict=True):
        for tile, rect in zip(mosaic.tiles, mosaic.rects, strict=True):
            _draw_text(picture[rect.top - _CAPTION : rect.top, rect.left : rect.left + mosaic.cell_width], tile.stream)
            rect.crop(picture)[:, -2:] = BACKGROUND  # to separate similar views
        # On top, since a browser's controls cover the bottom of a paused video.
        reasons, status = reasons_at(lanes, row), picture[_BAR : _BAR + _STATUS]
        if reasons:
            status[...] = _RED
        bad_text = f"   BAD: {', '.join(reasons)}" if reasons else ""
        _draw_text(status, f"row {row}   {(times[row] - times[0]) / 1e9:.2f} s{bad_text}")
        head = int((row + 0.5 - start) * width / (stop - start))
        picture[:_BAR] = bar
        picture[:_BAR, max(head - 1, 0) : head + 2] = _WHITE
        yield picture


def _draw_text(area: Array, text: str) -> None:
    plain = printable(text[:200]).encode("ascii", "backslashreplace").decode()  # OpenCV 4 draws only ASCII
    cv2.putText(area, plain, (6, len(area) // 2 + 5), cv2.FONT_HERSHEY_SIMPLEX, 0.5, _WHITE, 1, cv2.LINE_AA)


def show_window(windows: Windows, number: int) -> NotebookOutput:
    number = windows.checked_number(number)
    if not windows.spec.pictures:
        raise UsageError(f"These windows have no pictures to show. Their keys are: {', '.join(windows.keys())}.")
    # Not windows[number]: that warns about slow random access, which does not matter here.
    with closing(windows.reader(np.array([number]))) as reader:
        (sample,) = reader.take(1)
    strips = {
        output.name: _filmstrip(sample[output.name], reader.rows[output.name][0])
        for output in windows.spec.pictures
        if output.chosen(reader.episode.key_info)
    }
    title = f"Window {number:,}: {sample['episode']}, from row {sample['frame_start']}"
    html = notebook_html("window", title, episode=reader.episode, spec=windows.spec, strips=strips)
    return NotebookOutput(html, f"<{title}. Display it in a notebook.>")


def _filmstrip(frames: Array, rows: Array) -> Filmstrip:
    chosen = evenly_spaced(len(frames), _MOST_STRIP_FRAMES)
    height, width = size_to_fit(frames.shape[1:], _STRIP_FRAME)
    # Averaging depth would make up distances at the edges of objects.
    method = cv2.INTER_AREA if frames.ndim == 4 else cv2.INTER_NEAREST
    small = np.stack([cv2.resize(frames[index], (width, height), interpolation=method) for index in chosen])
    return filmstrip(small, rows[chosen].tolist())


def plot_episode(episode: Episode, keys: Sequence[str] | None) -> Any:
    figures = import_extra("matplotlib.figure", "notebook")
    panels, bad, lanes = panels_of(episode, keys), bad_lanes(episode), lanes_of(episode)
    heights = [0.2 * len(lanes), *map(_height, panels)]
    figure = figures.Figure((_WIDTH_INCHES, sum(heights) + 0.4 * len(heights) + 0.5), layout="constrained")
    top, *rest = axes = figure.subplots(len(heights), sharex=True, height_ratios=heights, squeeze=False)[:, 0]
    _draw_lanes(top, lanes)
    task = f": {episode.row['task']}" if episode.row["task"] else ""
    top.set_title(_short(episode.id + task, 110), loc="left", fontsize=11, fontweight="bold", **_AS_TEXT)
    for each, panel in zip(rest, panels, strict=True):
        _draw_panel(each, panel, bad, span_lanes(episode))
    axes[-1].set(xlim=(-0.5, episode.frames - 0.5), xlabel=f"row ({episode.row['fps']:.1f} per second)")
    # pyplot does not know this figure, so a notebook shows it only as the cell's value. IPython learns how to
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
