"""The index files' inclusive frame intervals, as half-open rows after the shift."""

from typing import Any

import numpy as np

from epireel.converters.api import (
    SourceError,
    SourcePath,
    Span,
    spans_where,
)
from epireel.converters.react.latency import Shift
from epireel.converters.react.task_folder import Entries

_TACTILE_KEYS = {"intensity_spikes", "tactile_freeze_L", "tactile_freeze_R", "tactile_corruption"}
_CAMERA_KEYS = {"pose_teleports_L", "pose_teleports_R", "ot_loss_L", "ot_loss_R", "cam_corruption"}
_SHORTEST_SEGMENT = 16


def good_runs(bad: list[tuple[int, int]], rows: int) -> list[tuple[int, int]]:
    is_good = np.ones(rows, bool)
    for start, stop in bad:
        is_good[start:stop] = False
    return [(run.start, run.stop) for run in spans_where(is_good, "good")]


class Intervals:
    def __init__(self, task: SourcePath, entries: Entries, shift: Shift, rows: int) -> None:
        self._task, self._entries, self._lag, self._rows = task, entries, shift.ours, rows
        self.notes: list[str] = []
        for name, entry in (("bad_frames.json", entries.bad_frames), ("splits.json", entries.split)):
            if entry and entry.get("n_frames", rows) not in (rows, str(rows)):
                raise SourceError(f"{task / name} gives this episode {entry['n_frames']!r} frames, but it has {rows}.")
        padding = self._clipped(rows - shift.ours - shift.producers, rows, "tactile_padding")
        self.bad = self._faults() + padding

    def _faults(self) -> list[Span]:
        if self._entries.bad_frames is None:
            self.notes.append("bad_frames.json is missing or does not list it, so none of its faults are masked.")
        faults = []
        for key, value in (self._entries.bad_frames or {}).items():
            is_known = key in _TACTILE_KEYS | _CAMERA_KEYS
            if value is None or not (is_known or (isinstance(value, list) and any(type(v) is list for v in value))):
                continue
            is_tactile = key in _TACTILE_KEYS or (not is_known and key.startswith("tactile"))
            if not is_known:
                numbering = "tactile" if is_tactile else "camera"
                self.notes.append(f"The unknown key {key} of bad_frames.json counts as bad, in {numbering} frames.")
            lag = self._lag if is_tactile else 0
            for start, stop in self._pairs(value, "bad_frames.json", key):
                faults += self._clipped(start - lag, stop - lag, key)
        return faults

    def segments(self) -> list[tuple[int, int]]:
        if self._entries.segments is None:
            good = good_runs([(span.start, span.stop) for span in self.bad], self._rows)
            if found := [(start, stop) for start, stop in good if stop - start >= _SHORTEST_SEGMENT]:
                self.notes.append("segments.json does not list it, so its segments are its runs of good rows.")
            return found
        pairs = self._pairs(self._entries.segments, "segments.json", "frame_range")
        if any(start < 0 or stop > self._rows for start, stop in pairs):
            raise SourceError(f"{self._task / 'segments.json'} has a segment outside the {self._rows} frames.")
        return sorted({(start, stop - self._lag) for start, stop in pairs if start < stop - self._lag})

    def held_out(self) -> list[Span] | None:
        split = self._entries.split
        if split is None:
            return None
        if split.get("whole") not in (None, "train", "test"):
            raise SourceError(f'{self._task / "splits.json"}: "whole" is {split["whole"]!r}, not "test" or null.')
        if split.get("whole") == "test":
            return [Span(0, self._rows, "test")]
        held = []
        for role in ("test", "guard"):
            for start, stop in self._pairs(split.get(role) or [], "splits.json", role):
                held += self._clipped(start, stop, role)
                # After our shift, the rows just before show tactile frames from inside it.
                held += self._clipped(start - self._lag, start, "guard")
        return held

    def _clipped(self, start: int, stop: int, reason: str) -> list[Span]:
        start, stop = max(start, 0), min(stop, self._rows)
        return [Span(start, stop, reason)] if start < stop else []

    def _pairs(self, value: Any, file: str, key: str) -> list[tuple[int, int]]:
        for pair in value if isinstance(value, list) else [value]:
            is_pair = isinstance(pair, list) and len(pair) == 2 and all(type(end) in (int, float) for end in pair)
            if not is_pair or not pair[0] <= pair[1] or pair[0] % 1 or pair[1] % 1:
                raise SourceError(f"{self._task / file}: {key} has {pair!r}, which is not [first, last] in frames.")
        return [(int(first), int(last) + 1) for first, last in value]
