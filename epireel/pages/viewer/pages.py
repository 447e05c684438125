"""What the viewer shows: the report's pages with editing tools, pictures of single rows, and a policy's replies.

Pictures are made when they are requested, and kept in a cache of limited size.
"""

from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

import cv2
import msgspec
import numpy as np

from epireel.checks.kinds import CHECKS
from epireel.checks.known import known_of
from epireel.pages import pictures
from epireel.pages.episode import damaged_context, page_context, page_mosaic
from epireel.pages.overview import without_paths
from epireel.pages.panels import Panel, legible_parts, names_and_units, valid_values
from epireel.pages.pictures import Mosaic
from epireel.pages.templating import assets, with_templates_of
from epireel.pages.viewer.editing import Seen, StoreSnapshot, last_edit
from epireel.readers.cache import Cache
from epireel.readers.cursor import Cursor
from epireel.readers.episode import Episode
from epireel.readers.filters import has_key
from epireel.schema.errors import OutOfRangeError, StoreError, UnknownKeyError
from epireel.schema.findings import Finding
from epireel.schema.record import doubted_stream
from epireel.schema.spans import Array

_CACHE_BYTES = 256 << 20
_BLOCK_ROWS = 8
"""Previews are made in blocks, since a step back would otherwise decode from the keyframe each time."""
_ENTRY_BYTES = 500

_JINJA = with_templates_of(__package__)
_PLAYING = ("neighbours.js", "stills.js", "player.js", "tracks.js", "refresh.js", "full_size.js")
_EDITING = ("saving.js", "editing.js", "shifting.js")


@dataclass(frozen=True)
class Pages:
    is_read_only: bool
    replies: dict[str, dict[int, Array]] | None

    def static_files(self) -> dict[str, bytes]:
        """An episode's scripts are joined, since each request delays the first picture."""
        files, scripts = assets() | assets(__package__), _PLAYING if self.is_read_only else _PLAYING + _EDITING
        return files | {"episode.js": b"\n".join(files[name] for name in scripts)}

    def episode(self, store: StoreSnapshot, page: str) -> bytes:
        episode = store.episode(page)
        try:
            findings, doubtful, last = (
                known_of(episode).findings,
                _doubtful_pairings(episode),
                last_edit(episode),
            )
            context = page_context(episode, _cached_mosaic(episode), findings)
            context["replies"] = (
                None if self.replies is None else reply_panels(episode, self.replies.get(episode.id, {}))
            )
        except StoreError as error:
            context = damaged_context(episode, without_paths(str(error), store.selection))
            findings, doubtful, last = [], [], None
        context["script_data"] |= {"seen": msgspec.to_builtins(Seen.of(episode)), "blockRows": _BLOCK_ROWS}
        context["script_data"] |= {"excluded": episode.row["excluded"], "lastEdit": last and last.at}
        listed = [*map(_finding, findings), *doubtful]
        context |= {"findings": sorted(listed, key=lambda each: (each["start"], each["stop"]))}
        context |= {"outcomes": store.outcomes, "shiftable": _shiftable(episode), "last_edit": last}
        return render("episode", **context, is_read_only=self.is_read_only)


def compile_templates() -> None:
    """Called at the start, so that the first click does not wait for it."""
    for name in ("viewer/overview", "viewer/episode", "parts"):
        _JINJA.get_template(f"{name}.html")
    for name in ("base", "overview", "episode", "chart", "frames", "offsets", "decisions"):
        _JINJA.get_template(f"report/{name}.html")


def render(name: str, **context: object) -> bytes:
    return _JINJA.get_template(f"viewer/{name}.html").render(context).encode()


def _finding(finding: Finding) -> dict[str, Any]:
    return msgspec.structs.asdict(finding) | {"reason": finding.reason, "meaning": CHECKS[finding.check].meaning}


def _doubtful_pairings(episode: Episode) -> list[dict[str, Any]]:
    """Their rows are bad already. Those that a user has marked as bad for the same reason are not listed."""
    meaning = {"meaning": "these rows may have the wrong picture, so they are bad until you dismiss this finding"}
    doubtful = [span for span in episode.record.open_findings if doubted_stream(span)]
    return [msgspec.structs.asdict(span) | meaning for span in doubtful if span not in episode.record.labels.marks]


def _shiftable(episode: Episode) -> list[list[str]]:
    """The choices of streams to shift. Streams of one kind usually share a lag, so they are also offered together."""
    choices = []
    for kind in ("tactile", "rgb", "depth", "grey16"):
        names = [name for name, key in episode.key_info.items() if key.kind == kind]
        if len(names) > 1:
            choices.append(names)
        choices += [[name] for name in names]
    return choices


class Stills:
    """Pictures of single rows. They are cached by the name of the episode's arrays, which only a shift changes."""

    def __init__(self) -> None:
        self._cache = Cache(_CACHE_BYTES)

    def preview(self, episode: Episode, stream: str, row: int) -> bytes:
        """A JPEG of the size of the page's tile."""
        _require_row(episode, stream, row)
        first = row - row % _BLOCK_ROWS
        try:
            return self._previews(episode, stream, first, min(first + _BLOCK_ROWS, episode.frames))[row - first]
        except StoreError:
            return self._previews(episode, stream, row, row + 1)[0]  # the damage may be in a neighbour

    def prepare_start(self, episode: Episode) -> None:
        with suppress(StoreError):  # the page gets the error when it asks for the picture
            for stream in pictures.stream_names(episode):
                self.preview(episode, stream, 0)

    def full_size(self, episode: Episode, stream: str, row: int) -> bytes:
        """A PNG, with exactly the pixels that a reader gets. Depth is in colour."""
        _require_row(episode, stream, row)

        def make() -> bytes:
            height, width, *_ = episode.key_info[stream].shape
            (picture,) = _pictures(episode, stream, [row], (height, width))
            return bytes(cv2.imencode(".png", picture[..., ::-1], [cv2.IMWRITE_PNG_COMPRESSION, 1])[1])

        return self._cache.get((episode.row["arrays"], stream, row), make, lambda png: len(png) + _ENTRY_BYTES)

    def thumbnail(self, episode: Episode) -> bytes:
        """The keyframe nearest to the middle, so that only one frame is decoded."""
        if not pictures.stream_names(episode):
            raise UnknownKeyError(f"{episode.id} has no camera.")
        middle, stream = episode.frames // 2, pictures.main_stream(episode)
        keyframes = next((each["rows"] for each in episode.row["keyframes"] if each["stream"] == stream), [middle])
        row = min(keyframes, key=lambda row: abs(row - middle))
        return self._cache.get(
            episode.row["arrays"], lambda: pictures.thumbnail(episode, row), lambda jpeg: len(jpeg) + _ENTRY_BYTES
        )

    def _previews(self, episode: Episode, stream: str, start: int, stop: int) -> list[bytes]:
        def make() -> list[bytes]:
            mosaic = _mosaic(episode)
            rect = mosaic.rects[pictures.stream_names(episode).index(stream)]
            return list(
                map(pictures.jpeg, _pictures(episode, stream, [*range(start, stop)], (rect.height, rect.width)))
            )

        key = (episode.row["arrays"], stream, start, stop)
        return self._cache.get(key, make, lambda jpegs: sum(map(len, jpegs)) + _ENTRY_BYTES)


def _cached_mosaic(episode: Episode) -> Mosaic | None:
    """For the tiles' sizes and the colours of depth."""
    return episode.cached(("mosaic",), lambda: page_mosaic(episode), lambda _: 10_000 + 24 * episode.frames)


def _mosaic(episode: Episode) -> Mosaic:
    mosaic = _cached_mosaic(episode)
    assert mosaic is not None
    return mosaic


def _pictures(episode: Episode, stream: str, rows: list[int], size: pictures.Size) -> list[Array]:
    with closing(Cursor(episode, stream, [rows])) as cursor:
        cursor.fill(frames := pictures.empty_frames(episode, stream, len(rows), size))
    limits = _mosaic(episode).depth_ranges.get(stream)
    return [pictures.depth_in_colour(frame, limits) if limits else frame for frame in frames]


def _require_row(episode: Episode, stream: str, row: int) -> None:
    if stream not in pictures.stream_names(episode):
        raise UnknownKeyError(f"{episode.id} has no picture stream {stream!r}.")
    if not 0 <= row < episode.frames:
        raise OutOfRangeError(f"{episode.id} has {episode.frames} rows, so there is no row {row}.")


def reply_panels(episode: Episode, chunks: dict[int, Array]) -> list[Panel]:
    """A policy's actions, plotted over the recorded ones. `chunks` are keyed by the row of their request, ascending."""
    recorded = valid_values(episode, "action") if has_key(episode.key_info, "action") else np.empty((episode.frames, 0))
    widths = sorted({chunk.shape[1] for chunk in chunks.values()}, key=lambda width: width != recorded.shape[1])
    panels = []
    for width in widths:
        saved = _by_row({row: chunk for row, chunk in chunks.items() if chunk.shape[1] == width}, episode.frames, width)
        panels += (
            _compared_panels(episode, recorded, saved)
            if width == recorded.shape[1]
            else _separate_panels(saved, recorded.shape[1])
        )
    return panels


def _by_row(chunks: dict[int, Array], frames: int, width: int) -> Array:
    """Each row has what the latest request at or before it gave for it, as a robot would have had."""
    saved = np.full((frames, width), np.nan)
    for row, chunk in chunks.items():
        saved[row : row + len(chunk)] = chunk[: max(frames - row, 0)]
    return np.where(np.isfinite(saved), saved, np.nan)


def _compared_panels(episode: Episode, recorded: Array, saved: Array) -> list[Panel]:
    names, units = names_and_units(episode, "action", saved.shape[1])
    difference = np.abs(saved - recorded)
    counts = (~np.isnan(difference)).sum(axis=1)
    summary = np.stack(
        [np.fmax.reduce(difference, axis=1), np.nansum(difference, axis=1) / np.where(counts, counts, np.nan)], 1
    )
    panels = [Panel("absolute difference", ["largest", "mean"], ["", ""], summary, "over the action's values")]
    for title, part in legible_parts("action", names, list(range(len(names)))).items():
        part_names, part_units = [names[i] for i in part], [units[i] for i in part]
        panels.append(
            Panel(title, part_names, part_units, recorded[:, part], "the policy's action is dotted", saved[:, part])
        )
    return panels


def _separate_panels(saved: Array, recorded_width: int) -> list[Panel]:
    """For replies of another width, whose values cannot be matched to the recorded ones."""
    width = saved.shape[1]
    names, note = [f"reply_{n}" for n in range(width)], f"{width} values, but the recorded action has {recorded_width}"
    return [
        Panel(title, [names[i] for i in part], [""] * len(part), saved[:, part], note)
        for title, part in legible_parts("reply", names, list(range(width))).items()
    ]
