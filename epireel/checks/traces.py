"""All that the checks need of an episode's pictures: a few numbers a row, from one decode. No limit affects them."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from epireel.readers.cursor import Cursor
from epireel.readers.episode import Episode
from epireel.schema.errors import UndecodableError
from epireel.schema.spans import Array
from epireel.schema.video.decoder import Picture
from epireel.schema.video.opencv import with_opencv
from epireel.schema.video.pixels import GreyConverter, millimetres

_BATCH_ROWS = 32
_SIZE = (60, 80)
_STRIP = (240, 160)
_MM_A_LEVEL = 10
_LEVELS = 6
_SEAMS_A_FRAME = 4
_LINES_AT_ONCE = 960
"""So many stay in the CPU's cache through all the steps."""
_LEAST_WIDTH = 0.1
_REACH, _BORDER = 0.2, 0.12
"""Shares of the height: how far an edge is looked for, and where one may have come from outside the picture."""
_PIECES = 8
_MOST_BLURRED_LINES = 4
_SAME_EDGE = 0.5
Traces = dict[str, dict[str, Array]]
"""By stream, and then by name. Levels run from 0 to 255.

dark, bright: the levels of its darker and of its brightest parts.
change, drift: how much the most changed region differs from the row before, and from DRIFT_ROWS before.
change_both_ways: the lesser of how much a region gets brighter, and how much another gets darker.
motion: the root mean square of all regions' changes.
flat: the share of pixels that equal the one beside them.
undecodable, empty, signature; for a gel, glare and contact; and those of `_Seams`.
"""
DRIFT_ROWS = 8
_REGION = 2
_CELLS = (12, 16)
_SAMPLED_LINES = 8
_MOST_GEL_PICTURES = 256
_SIGNATURE_ROWS = 8


def trace(episode: Episode) -> Traces:
    """The streams are read in step, so that they can be compared without keeping any."""
    names = list(episode.record.streams)
    tracers = {name: _Tracer(episode.frames, episode.key_info[name].kind == "tactile") for name in names}
    alike = [
        pair for pair in combinations(names, 2) if episode.key_info[pair[0]].kind == episode.key_info[pair[1]].kind
    ]
    for each in zip(*(_batches(episode, name) for name in names), strict=True):
        cells = {name: tracers[name].add(batch) for name, batch in zip(names, each, strict=True)}
        for first, second in alike:
            tracers[second].note(apart_from(first), _largest(cells[first] - cells[second]))
    return {name: tracer.result() for name, tracer in tracers.items()}


def apart_from(stream: str) -> str:
    """The trace of how much the most different cell differs from that stream's."""
    return f"apart/{stream}"


class _Batch(NamedTuple):
    strips: Array
    """Whole lines of each frame, some apart and none blended, so that a seam stays sharp. In the frame's own levels."""
    pictures: Array
    """Of _SIZE, from 0 for black to 255 for white."""
    undecodable: Array
    """Such a row repeats the one before."""
    empty: Array
    """For depth, the share of pixels without a reading."""


def _batches(episode: Episode, stream: str) -> Iterator[_Batch]:
    """A stream as small grey pictures. No frame is converted to RGB. Each batch overwrites the last one's strips."""
    with closing(Cursor(episode, stream, [list(range(episode.frames))], is_streaming=True)) as cursor:
        shrinker = _Shrinker(episode, cursor)
        for first in range(0, episode.frames, _BATCH_ROWS):
            yield with_opencv(partial(shrinker.batch, range(first, min(first + _BATCH_ROWS, episode.frames))))


class _Shrinker:
    def __init__(self, episode: Episode, cursor: Cursor) -> None:
        self._cursor, self._greys, self._coding = cursor, GreyConverter(), episode.chunk_index(cursor.stream, 0).coding
        self._step = -(-self._coding.height // _STRIP[0])
        shape = -(-self._coding.height // self._step), min(self._coding.width, _STRIP[1])
        self._strips = np.zeros((_BATCH_ROWS, *shape), np.uint8)

    def batch(self, rows: range, cv2: Any) -> _Batch:
        coding, strips, pictures = self._coding, self._strips, np.empty((len(rows), *_SIZE), np.uint8)
        undecodable, empty = np.zeros(len(rows), bool), np.zeros(len(rows), np.float32)
        for place, row in enumerate(rows):
            if (picture := self._picture(row)) is None:
                lines, undecodable[place] = strips[place - 1], True
            elif coding.is_depth:
                depth = millimetres(picture, coding)[:: self._step, :: -(-coding.width // _STRIP[1])]
                lines, empty[place] = (depth // _MM_A_LEVEL).clip(max=255).astype(np.uint8), (depth == 0).mean()
            else:
                lines = self._greys.lines(picture, self._step)
            _shrink(cv2, lines, strips[place], pictures[place])
        levels = pictures if coding.is_depth else self._greys.to_full_range(pictures)
        return _Batch(strips[: len(rows)], levels, undecodable, empty)

    def _picture(self, row: int) -> Picture | None:
        try:
            return self._cursor.picture(row)
        except UndecodableError:
            return None


def _shrink(cv2: Any, lines: Array, strip: Array, picture: Array) -> None:
    cv2.resize(lines, strip.shape[::-1], strip, interpolation=cv2.INTER_LINEAR)
    # Halving twice is many times faster than OpenCV's general mean over areas.
    half = cv2.resize(strip, (_SIZE[1], 2 * _SIZE[0]), interpolation=cv2.INTER_LINEAR)
    cv2.resize(half, _SIZE[::-1], picture, interpolation=cv2.INTER_LINEAR)


class _Tracer:
    def __init__(self, rows: int, is_gel: bool) -> None:
        self._found: dict[str, Array] = {}
        self._sampled: dict[str, list[Array]] = defaultdict(list)
        self._rows, self._done, self._is_gel = rows, 0, is_gel
        self._before: Array | None = None
        self._gel_step = -(-rows // _MOST_GEL_PICTURES)
        self._first, self._seams = np.empty(0), _Seams()
        self._signed = set(np.linspace(0, rows - 1, _SIGNATURE_ROWS, dtype=int).tolist())

    def add(self, batch: _Batch) -> Array:
        """Gives the means of its cells, which are larger than regions."""
        pictures, rows = batch.pictures, self._done + np.arange(len(batch.pictures))
        regions = _means(pictures.astype(np.float32), (_SIZE[0] // _REGION, _SIZE[1] // _REGION))
        before = regions[:1].repeat(DRIFT_ROWS, axis=0) if self._before is None else self._before
        joined = np.concatenate([before, regions])
        self._before, self._done = joined[-DRIFT_ROWS:], rows[-1] + 1
        cells = _means(regions, _CELLS).reshape(len(rows), -1)
        ordered, steps = np.sort(cells), (regions - joined[DRIFT_ROWS - 1 : -1]).reshape(len(rows), -1)
        brighter, darker, lines = steps.max(axis=1), -steps.min(axis=1), batch.strips[:, ::_SAMPLED_LINES]
        found = {
            "dark": ordered[:, cells.shape[1] // 10],
            "bright": ordered[:, -1 - cells.shape[1] // 50],
            "change": np.maximum(brighter, darker),
            "change_both_ways": np.minimum(brighter, darker),
            "drift": _largest(regions - joined[:-DRIFT_ROWS]),
            "motion": np.sqrt(np.einsum("ij,ij->i", steps, steps) / steps.shape[1]),
            **self._seams.add(batch.strips),
            "flat": (lines[..., 1:] == lines[..., :-1]).mean(axis=(1, 2), dtype=np.float32),
            "undecodable": batch.undecodable,
            "empty": batch.empty,
        }
        self._sampled["signature"] += [
            cells[place].copy() for place, row in enumerate(rows.tolist()) if row in self._signed
        ]
        if self._is_gel:
            self._first = self._first if len(self._first) else cells[0]
            found["glare"] = np.median(cells - self._first, axis=1)
            self._sampled["gel"] += list(regions[rows % self._gel_step == 0])
        for name, values in found.items():
            self.note(name, values)
        return cells

    def note(self, name: str, values: Array) -> None:
        """For the last batch. Small arrays that stayed would keep the heap between them from being used again."""
        if name not in self._found:
            self._found[name] = np.empty((self._rows, *values.shape[1:]), values.dtype)
        self._found[name][self._done - len(values) : self._done] = values

    def result(self) -> dict[str, Array]:
        found = self._found | {name: np.stack(parts) for name, parts in self._sampled.items()}
        if self._is_gel:
            contact = _contact(found.pop("gel"))
            found["contact"] = np.interp(np.arange(self._rows), np.arange(len(contact)) * self._gel_step, contact)
        return found


def _means(pictures: Array, size: tuple[int, int]) -> Array:
    """As one tall picture, since a call costs more than its work."""

    def shrink(cv2: Any) -> Array:
        tall = pictures.reshape(-1, pictures.shape[2])
        return np.asarray(cv2.resize(tall, (size[1], len(pictures) * size[0]), interpolation=cv2.INTER_AREA))

    return with_opencv(shrink).reshape(-1, *size)


def _largest(differences: Array) -> Array:
    return np.asarray(np.abs(differences).reshape(len(differences), -1).max(axis=1))


def _contact(pictures: Array) -> Array:
    """How far the most dented region is from the gel at rest, which is the smoothest of its pictures."""
    roughness = sum(np.square(np.diff(pictures, axis=axis)).sum(axis=(1, 2)) for axis in (1, 2))
    away = pictures - pictures[np.argsort(roughness)[len(pictures) // 20]]
    return _largest(away - np.median(away, axis=(1, 2), keepdims=True))


class _Seams:
    """Finds sharp horizontal lines. A tear makes one, and so does a level edge in the scene. But that edge is in the
    neighbouring frames too, only higher or lower, tilted or blurred.

    It takes a stream's frames in batches, and gives these traces. Widths are shares of the picture's.

    seam, seam_line: the width and the line of each frame's widest seams.
    seam_comes: the width of a seam that the frame before does not show.
    seam_goes: the width of a seam of the frame before that this one does not show.
    """

    def __init__(self) -> None:
        self._before: tuple[Array, Array] | None = None

    def add(self, strips: Array) -> dict[str, Array]:
        changes = {name: np.zeros(len(strips), np.float16) for name in ("seam_comes", "seam_goes")}
        if strips.shape[1] < _SEAMS_A_FRAME + 3:
            return changes | dict.fromkeys(("seam", "seam_line"), np.zeros((len(strips), 1), np.uint8))
        widths = with_opencv(partial(_widths, strips))
        last, last_widths = self._before or (strips[0], widths[0])
        self._before, earlier = (strips[-1].copy(), widths[-1]), np.concatenate([last_widths[None], widths[:-1]])
        frames = [last, *strips]
        for name, gains, own, other in (
            ("seam_comes", widths - earlier, frames[1:], frames),
            ("seam_goes", earlier - widths, frames, frames[1:]),
        ):
            for row in np.flatnonzero(gains.max(axis=1) > _LEAST_WIDTH).tolist():
                changes[name][row] = _unmatched(own[row], int(gains[row].argmax()) + 1, other[row])
        lines = np.argpartition(widths, -_SEAMS_A_FRAME)[:, -_SEAMS_A_FRAME:]
        widest = np.take_along_axis(widths, lines, axis=1).astype(np.float16)
        return changes | {"seam": widest, "seam_line": lines.astype(np.uint8)}


def _widths(strips: Array, cv2: Any) -> Array:
    """For each line but the first and the last two: where it differs from the next, as those beside it do not."""
    tall = strips.reshape(-1, strips.shape[2])
    counts = np.zeros(len(tall), np.int32)
    for first in range(0, len(tall) - 3, _LINES_AT_ONCE):
        lines = tall[first : first + _LINES_AT_ONCE + 3]
        steps = cv2.absdiff(lines[1:], lines[:-1])
        work = cv2.max(steps[:-2], steps[2:])
        cv2.subtract(steps[1:-1], cv2.add(work, work, work), work)
        cv2.compare(work, _LEVELS, cv2.CMP_GT, work)
        counts[first : first + len(work)] = cv2.reduce(work, 1, cv2.REDUCE_SUM, dtype=cv2.CV_32S)[:, 0]
    return np.asarray(counts.reshape(strips.shape[:2])[:, :-3] / (255 * strips.shape[2]))


def _unmatched(frame: Array, line: int, other: Array) -> float:
    """The width of the seam below this line, less the pieces of it whose two sides meet in the other frame too."""
    height, width = frame.shape
    if not _BORDER < (line + 1) / height < 1 - _BORDER:
        return 0.0
    steps = np.abs(np.diff(frame[line - 1 : line + 3].astype(np.int16), axis=0))
    is_seam = steps[1] > 2 * np.maximum(steps[0], steps[2]) + _LEVELS
    starts, reach = np.arange(0, width, -(-width // _PIECES)), round(_REACH * height)
    near = other[max(line - reach, 0) : line + reach + 2].astype(np.int16)
    above, below = (np.add.reduceat(np.abs(near - frame[line + side]) * is_seam, starts, axis=1) for side in (0, 1))
    misfits = np.concatenate([above[:-apart] + below[apart:] for apart in range(1, _MOST_BLURRED_LINES + 1)])
    is_unmatched = misfits.min(axis=0) > _SAME_EDGE * np.add.reduceat(steps[1] * is_seam, starts)
    return float(np.add.reduceat(is_seam.astype(int), starts)[is_unmatched].sum() / width)
