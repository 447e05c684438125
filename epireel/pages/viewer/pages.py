"""The viewer's pages: the report's, with tools to edit."""

from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

import cv2
import msgspec
import numpy as np

from epireel.checks.cache import remembered_findings, remembered_lags
from epireel.checks.kinds import MEANINGS, Finding
from epireel.pages import pictures
from epireel.pages.episode import damaged_context, page_context, page_mosaic
from epireel.pages.overview import overview_context, title_of, without_paths
from epireel.pages.panels import Panel, legible_parts, names_and_units, unmasked, valid_values
from epireel.pages.pictures import Mosaic
from epireel.pages.templating import assets, with_templates_of
from epireel.pages.viewer.editing import Opened, Seen, last_edit
from epireel.readers.cache import Cache
from epireel.readers.cursor import Cursor
from epireel.readers.episode import Episode
from epireel.readers.filters import has_key
from epireel.schema.errors import OutOfRangeError, StoreError, UnknownKeyError
from epireel.schema.record import doubted_stream
from epireel.schema.spans import Array

# MERGED from replies.py: The actions that a policy answered a replay with, drawn over the recorded ones.


def reply_panels(data: Episode, chunks: dict[int, Array]) -> list[Panel]:
    """`chunks` are by the row of their request, ascending."""
    recorded = valid_values(data, "action") if has_key(data.key_info, "action") else np.empty((data.frames, 0))
    widths = sorted({chunk.shape[1] for chunk in chunks.values()}, key=lambda width: width != recorded.shape[1])
    panels = []
    for width in widths:
        saved = _by_row({row: chunk for row, chunk in chunks.items() if chunk.shape[1] == width}, data.frames, width)
        panels += _over(data, recorded, saved) if width == recorded.shape[1] else _alone(saved, recorded.shape[1])
    return panels


def _by_row(chunks: dict[int, Array], frames: int, width: int) -> Array:
    """Each row has what the latest request at or before it gave for it, as a robot would have had."""
    saved = np.full((frames, width), np.nan)
    for row, chunk in chunks.items():
        saved[row : row + len(chunk)] = chunk[: max(frames - row, 0)]
    return np.where(np.isfinite(saved), saved, np.nan)


def _over(data: Episode, recorded: Array, saved: Array) -> list[Panel]:
    names, units = names_and_units(data, "action", saved.shape[1])
    apart = np.abs(saved - recorded)
    counts = (~np.isnan(apart)).sum(axis=1)
    figures = np.stack([np.fmax.reduce(apart, axis=1), np.nansum(apart, axis=1) / np.where(counts, counts, np.nan)], 1)
    panels = [Panel("disagreement", ["largest", "mean"], ["", ""], figures, "over the action's values")]
    for title, part in legible_parts("action", names, list(range(len(names)))).items():
        own_names, own_units = [names[i] for i in part], [units[i] for i in part]
        panels.append(Panel(title, own_names, own_units, recorded[:, part], "the policy's is dotted", saved[:, part]))
    return panels


def _alone(saved: Array, recorded_width: int) -> list[Panel]:
    """Which value would stand for which cannot be known."""
    width = saved.shape[1]
    names, note = [f"reply_{n}" for n in range(width)], f"{width} values, and the recorded action has {recorded_width}"
    return [
        Panel(title, [names[i] for i in part], [""] * len(part), saved[:, part], note)
        for title, part in legible_parts("reply", names, list(range(width))).items()
    ]


# MERGED from stills.py: Pictures of single rows, made when they are asked for, and kept in a cache of bounded size.


CACHE_BYTES = 256 << 20
BLOCK_ROWS = 8
"""Made together, since a step back would otherwise decode from the keyframe each time."""
_ENTRY_BYTES = 500


class Stills:
    """They are kept by the name of the episode's arrays, which a label leaves and a shift changes."""

    def __init__(self) -> None:
        self._cache = Cache(CACHE_BYTES)

    def preview(self, data: Episode, stream: str, row: int) -> bytes:
        """A JPEG of the size of the page's tile."""
        _require(data, stream, row)
        first = row - row % BLOCK_ROWS
        try:
            return self._previews(data, stream, first, min(first + BLOCK_ROWS, data.frames))[row - first]
        except StoreError:
            return self._previews(data, stream, row, row + 1)[0]  # the damage may be in a neighbour

    def prepare_start(self, data: Episode) -> None:
        with suppress(StoreError):  # the page hears of it when it asks
            for stream in pictures.stream_names(data):
                self.preview(data, stream, 0)

    def full_size(self, data: Episode, stream: str, row: int) -> bytes:
        """A PNG, with the very pixels that a reader gets. Depth is in colour."""
        _require(data, stream, row)

        def make() -> bytes:
            height, width, *_ = data.key_info[stream].shape
            (picture,) = _pictures(data, stream, [row], (height, width))
            return bytes(cv2.imencode(".png", picture[..., ::-1], [cv2.IMWRITE_PNG_COMPRESSION, 1])[1])

        return self._cache.get((data.row["arrays"], stream, row), make, lambda png: len(png) + _ENTRY_BYTES)

    def thumbnail(self, data: Episode) -> bytes:
        """Of the keyframe nearest to the middle, so that it costs one frame."""
        if not pictures.stream_names(data):
            raise UnknownKeyError(f"{data.id} has no camera.")
        middle, stream = data.frames // 2, pictures.main_stream(data)
        keyframes = next((each["rows"] for each in data.row["keyframes"] if each["stream"] == stream), [middle])
        row = min(keyframes, key=lambda row: abs(row - middle))
        return self._cache.get(
            data.row["arrays"], lambda: pictures.thumbnail(data, row), lambda jpeg: len(jpeg) + _ENTRY_BYTES
        )

    def _previews(self, data: Episode, stream: str, start: int, stop: int) -> list[bytes]:
        def make() -> list[bytes]:
            mosaic = _mosaic(data)
            rect = mosaic.rects[pictures.stream_names(data).index(stream)]
            return list(map(pictures.jpeg, _pictures(data, stream, [*range(start, stop)], (rect.height, rect.width))))

        key = (data.row["arrays"], stream, start, stop)
        return self._cache.get(key, make, lambda jpegs: sum(map(len, jpegs)) + _ENTRY_BYTES)


def mosaic_of(data: Episode) -> Mosaic | None:
    """For the tiles' sizes and the colours of depth."""
    return data.cached(("mosaic",), lambda: page_mosaic(data), lambda _: 10_000 + 24 * data.frames)


def _mosaic(data: Episode) -> Mosaic:
    mosaic = mosaic_of(data)
    assert mosaic is not None
    return mosaic


def _pictures(data: Episode, stream: str, rows: list[int], size: pictures.Size) -> list[Array]:
    with closing(Cursor(data, stream, [rows])) as cursor:
        cursor.fill(frames := pictures.empty_frames(data, stream, len(rows), size))
    limits = _mosaic(data).depth_ranges.get(stream)
    return [pictures.depth_in_colour(frame, limits) if limits else frame for frame in frames]


def _require(data: Episode, stream: str, row: int) -> None:
    if stream not in pictures.stream_names(data):
        raise UnknownKeyError(f"{data.id} has no picture stream {stream!r}.")
    if not 0 <= row < data.frames:
        raise OutOfRangeError(f"{data.id} has {data.frames} rows, and no row {row}.")


# MERGED from pages.py: The viewer's pages: the report's, with tools to edit.


_JINJA = with_templates_of(__package__)
_PLAYING = ("neighbours.js", "stills.js", "player.js", "tracks.js", "refresh.js", "full_size.js")
_EDITING = ("saving.js", "editing.js", "shifting.js")


@dataclass(frozen=True)
class Pages:
    is_read_only: bool
    replies: dict[str, dict[int, Array]] | None

    def static_files(self) -> dict[str, bytes]:
        """An episode's scripts go as one, since each request delays the first picture."""
        files, scripts = assets() | assets(__package__), _PLAYING if self.is_read_only else _PLAYING + _EDITING
        return files | {"episode.js": b"\n".join(files[name] for name in scripts)}

    def overview(self, store: Opened) -> bytes:
        """The lags have a page of their own, since finding them takes a look at every episode."""
        context = overview_context(store.selection, [], [])
        return _render("overview", **context, is_read_only=self.is_read_only, replied=self._replied(store))

    def lags(self, store: Opened) -> bytes:
        return _render("lags", title=title_of(store.selection), lags=remembered_lags(store.selection))

    def episode(self, store: Opened, page: str) -> bytes:
        data = store.episode(page)
        try:
            findings, doubts, last = unmasked(data, remembered_findings(data)), _doubts(data), last_edit(data)
            context = page_context(data, mosaic_of(data), findings)
            context["replies"] = None if self.replies is None else reply_panels(data, self.replies.get(data.id, {}))
        except StoreError as error:
            context = damaged_context(data, without_paths(str(error), store.selection))
            findings, doubts, last = [], [], None
        context["script_data"] |= {"seen": msgspec.to_builtins(Seen.of(data)), "blockRows": BLOCK_ROWS}
        context["script_data"] |= {"excluded": data.row["excluded"], "lastEdit": last and last.at}
        listed = [*map(_finding, findings), *doubts]
        context |= {"findings": sorted(listed, key=lambda each: (each["start"], each["stop"]))}
        context |= {"outcomes": store.outcomes, "shiftable": _shiftable(data), "last_edit": last}
        return _render("episode", **context, is_read_only=self.is_read_only)

    def _replied(self, store: Opened) -> list[str] | None:
        return None if self.replies is None else [e for e in self.replies if store.selection.number_of(e) is not None]


def compile_templates() -> None:
    """So that the first click does not wait for it."""
    for name in ("viewer/overview", "viewer/episode", "parts"):
        _JINJA.get_template(f"{name}.html")
    for name in ("base", "overview", "episode", "chart", "frames", "offsets", "decisions"):
        _JINJA.get_template(f"report/{name}.html")


def _render(name: str, **context: object) -> bytes:
    return _JINJA.get_template(f"viewer/{name}.html").render(context).encode()


def _finding(finding: Finding) -> dict[str, Any]:
    reason = finding.check + f":{finding.key}" * bool(finding.key)
    return msgspec.structs.asdict(finding) | {"reason": reason, "meaning": MEANINGS[finding.check]}


def _doubts(data: Episode) -> list[dict[str, Any]]:
    """Their rows are bad already. One that a user has marked for the same reason is settled."""
    meaning = {"meaning": "these rows may show another row's picture, and are bad until that is dismissed"}
    doubts = [span for span in data.record.open_findings if doubted_stream(span)]
    return [msgspec.structs.asdict(span) | meaning for span in doubts if span not in data.record.labels.marks]


def _shiftable(data: Episode) -> list[list[str]]:
    """The streams of one kind share a lag more often than not, so they are offered together too."""
    kinds = [
        [name for name, key in data.key_info.items() if key.kind == kind]
        for kind in ("tactile", "rgb", "depth", "grey16")
    ]
    return [choice for names in kinds for choice in [names] * (len(names) > 1) + [[name] for name in names]]
