"""All that the checks need of an episode's pictures: a few numbers a row, from one decode. No limit plays a part."""

from collections import defaultdict
from itertools import combinations
from typing import Any

import numpy as np

from epireel.checks.seams import Seams
from epireel.checks.thumbnails import SIZE, Batch, batches
from epireel.readers.episode import Episode
from epireel.schema.spans import Array
from epireel.schema.video.opencv import with_opencv

Traces = dict[str, dict[str, Array]]
"""By stream, and then by name. Levels run from 0 to 255.

dark, bright: the levels of its darker and of its brightest parts.
change, drift: how much the most changed region differs from the row before, and from DRIFT_ROWS before.
change_both_ways: the lesser of how much a region gets brighter, and how much another gets darker.
motion: the root mean square of all regions' changes.
flat: the share of pixels that equal the one beside them.
undecodable, empty, signature; for a gel, glare and contact; and those of `Seams`.
"""

DRIFT_ROWS = 8

_REGION = 2
_CELLS = (12, 16)
_SAMPLED_LINES = 8
_MOST_GEL_PICTURES = 256
_SIGNATURE_ROWS = 8


def trace(data: Episode) -> Traces:
    """The streams are read in step, so that they can be compared without keeping any."""
    names = list(data.record.streams)
    tracers = {name: _Tracer(data.frames, data.key_info[name].kind == "tactile") for name in names}
    alike = [pair for pair in combinations(names, 2) if data.key_info[pair[0]].kind == data.key_info[pair[1]].kind]
    for each in zip(*(batches(data, name) for name in names), strict=True):
        cells = {name: tracers[name].add(batch) for name, batch in zip(names, each, strict=True)}
        for first, second in alike:
            tracers[second].note(apart_from(first), _largest(cells[first] - cells[second]))
    return {name: tracer.result() for name, tracer in tracers.items()}


def apart_from(stream: str) -> str:
    """The trace of how much the most different cell differs from that stream's."""
    return f"apart/{stream}"


class _Tracer:
    def __init__(self, rows: int, is_gel: bool) -> None:
        self._found: dict[str, Array] = {}
        self._sampled: dict[str, list[Array]] = defaultdict(list)
        self._rows, self._done, self._is_gel = rows, 0, is_gel
        self._before: Array | None = None
        self._gel_step = -(-rows // _MOST_GEL_PICTURES)
        self._first, self._seams = np.empty(0), Seams()
        self._signed = set(np.linspace(0, rows - 1, _SIGNATURE_ROWS, dtype=int).tolist())

    def add(self, batch: Batch) -> Array:
        """Gives the means of its cells, which are larger than regions."""
        pictures, rows = batch.pictures, self._done + np.arange(len(batch.pictures))
        regions = _means(pictures.astype(np.float32), (SIZE[0] // _REGION, SIZE[1] // _REGION))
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
