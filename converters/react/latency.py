"""How far the tactile streams lag. Published data is corrected already, and a second shift would ruin it silently."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from epireel.converters.api import (
    ParquetFile,
    SourceError,
    SourcePath,
    Span,
    numbers,
    read_json_object,
    spans_where,
)
from epireel.converters.react.task_folder import Entries, TaskFolder

# MERGED from latency.py: How far the tactile streams lag. Published data is corrected already, and a second shift
# would ruin it silently.


LAG = 15
LAST_LAGGING_DATE = "2026-06-18"
RIG_FIXED = "2026-06-27"
_SCALARS = [f"tactile_{side}_{name}" for side in ("left", "right") for name in ("intensity", "area", "mixed")]
_CUT_COLUMN = "source_frame_idx"
_CUT = re.compile(r"_seg\d+$")


@dataclass(frozen=True)
class Shift:
    ours: int
    producers: int
    reason: str


@dataclass(frozen=True)
class _Evidence:
    lag: int | None
    """None where it conflicts or is missing."""
    producers: int
    reason: str
    tail_repeats: bool = False


def uncut_name(episode: str) -> str:
    return _CUT.sub("", episode)


def resolve_shift(task: TaskFolder, date: str, episode: str, options: Mapping[str, Any]) -> Shift:
    evidence, asked = _weigh(task, date, episode), options["tactile_latency"]
    where = task.table(date, episode)
    if isinstance(asked, str):
        if evidence.lag is None:
            raise SourceError(
                f"The tactile lag of {where} is unclear: {evidence.reason}. Give --tactile-latency 0 if it is "
                f"corrected already, or --tactile-latency {LAG} if not. If you do not know, give 0: "
                "`epireel check` then measures the lag that is left, and `epireel shift` removes it."
            )
        return Shift(evidence.lag, evidence.producers, evidence.reason)
    if asked and (evidence.lag == 0 or evidence.tail_repeats) and not options["force_latency"]:
        raise SourceError(
            f"--tactile-latency {asked} would misalign {where}: {evidence.reason}. Give 0, or add --force-latency. "
            "`epireel check` measures the lag that is left in a store."
        )
    producers = 0 if asked and evidence.lag is None else evidence.producers
    return Shift(asked, producers, f"--tactile-latency {asked} was given; {evidence.reason}")


def _weigh(task: TaskFolder, date: str, episode: str) -> _Evidence:
    if date >= RIG_FIXED:
        return _Evidence(0, 0, f"it was recorded after the rig was fixed on {RIG_FIXED}")
    is_old = date[:10] <= LAST_LAGGING_DATE
    marked = task.once("marker", lambda: _marked_shift(task)) if is_old else None
    repeats, is_cut = _tail(task, task.table(date, episode), marked or LAG)
    if marked:
        if repeats is False and not is_cut:
            return _Evidence(None, marked, "tasks.json says that it is corrected, but its last tactile rows differ")
        padding = 0 if repeats is False else marked  # a cut may end before the padding
        return _Evidence(0, padding, "tasks.json says that the producer has corrected it")
    if not is_old:
        reason = f"its date lies between {LAST_LAGGING_DATE} and the rig's fix"
        return _Evidence(None, LAG if repeats else 0, reason, bool(repeats))
    if repeats is None or (is_cut and not repeats):
        return _Evidence(None, 0, "no tasks.json marks it as corrected, and its last rows cannot tell")
    if not repeats:
        return _Evidence(LAG, 0, "it predates the rig's fix, has no marker, and its last tactile rows differ")
    if other := task.once("uncorrected", lambda: _an_uncorrected_table(task)):
        return _Evidence(None, LAG, f"its last {LAG + 1} tactile rows repeat, but those of {other} do not", True)
    return _Evidence(0, LAG, f"the last {LAG + 1} tactile rows of every episode repeat, so the producer corrected it")


def _marked_shift(task: TaskFolder) -> int | None:
    location = task.side_file(task.path.parent.parent / "tasks.json")
    marker = (read_json_object(location) or {}).get("tactile_latency")
    if not isinstance(marker, dict) or str(marker.get("status")).strip().upper() != "CORRECTED_IN_DATA":
        return None
    shift = marker.get("frames_shifted", LAG)
    if not isinstance(shift, int | float) or not 0 < shift < 1000 or shift % 1:
        raise SourceError(f"{location}: frames_shifted must be a whole number, not {shift!r}.")
    return int(shift)


def _tail(task: TaskFolder, location: SourcePath, shift: int) -> tuple[bool | None, bool]:
    """Whether the last tactile scalars repeat (None without any), and whether it is a cut of a longer recording."""

    def look() -> tuple[bool | None, bool]:
        table = ParquetFile(location).read([*_SCALARS, _CUT_COLUMN])
        scalars = (numbers(table[name]) for name in _SCALARS if name in table.column_names)
        tails = [values[-shift - 1 :] for values in scalars if values is not None]
        is_cut = _CUT_COLUMN in table.column_names or _CUT.search(location.name.removesuffix(".parquet")) is not None
        return all(len(np.unique(tail)) == 1 for tail in tails) if tails else None, is_cut

    return task.once(("tail", str(location), shift), look)


def _an_uncorrected_table(task: TaskFolder) -> str | None:
    """Over the whole task folder, so that the answer does not depend on which part of it SRC names."""
    for date in (task.path / "meta").listing().folders:
        for episode, location in task.tables(date).items() if date[:10] <= LAST_LAGGING_DATE else ():
            try:
                if _tail(task, location, LAG) == (False, False):
                    return f"{date}/{episode}"
            except SourceError:
                continue  # it fails in its own turn
    return None


# MERGED from intervals.py: The index files' inclusive frame intervals, as half-open rows after the shift.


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
