"""How many frames the tactile streams lag, from the date, the dataset's tasks.json and the last tactile rows.

The published data is already corrected, and a second shift would misalign it without any sign. The producer's shift
leaves one: it pads the end with the last tactile frame, so the last rows repeat. Where the evidence conflicts or is
missing, the user is asked for a number.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from epireel.converters.api import (
    ParquetFile,
    SourceError,
    SourcePath,
    numbers,
    read_json_object,
)
from epireel.converters.react.task_folder import TaskFolder

LAG = 15
_LAST_LAGGING_DATE = "2026-06-18"
_RIG_FIXED = "2026-06-27"
_SCALARS = [f"tactile_{side}_{name}" for side in ("left", "right") for name in ("intensity", "area", "mixed")]
_CUT_COLUMN = "source_frame_idx"
_CUT = re.compile(r"_seg\d+$")


@dataclass(frozen=True)
class Shift:
    """The frames by which this conversion shifts touch, and by which the producer has shifted it already."""

    ours: int
    producers: int
    reason: str


@dataclass(frozen=True)
class _Evidence:
    lag: int | None
    """None if the evidence conflicts or is missing."""
    producers: int
    reason: str
    tail_repeats: bool = False


def resolve_shift(task: TaskFolder, date: str, episode: str, options: Mapping[str, Any]) -> Shift:
    evidence, asked = _evidence_of(task, date, episode), options["tactile_latency"]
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


def uncut_name(episode: str) -> str:
    return _CUT.sub("", episode)


def _evidence_of(task: TaskFolder, date: str, episode: str) -> _Evidence:
    if date >= _RIG_FIXED:
        return _Evidence(0, 0, f"it was recorded after the rig was fixed on {_RIG_FIXED}")
    is_old = date[:10] <= _LAST_LAGGING_DATE
    marked = task.once("marker", lambda: _marked_shift(task)) if is_old else None
    repeats, is_cut = _tail(task, task.table(date, episode), marked or LAG)
    if marked:
        if repeats is False and not is_cut:
            return _Evidence(None, marked, "tasks.json says that it is corrected, but its last tactile rows differ")
        padding = 0 if repeats is False else marked  # a cut may end before the padding
        return _Evidence(0, padding, "tasks.json says that the producer has corrected it")
    if not is_old:
        reason = f"its date is between {_LAST_LAGGING_DATE} and the rig's fix"
        return _Evidence(None, LAG if repeats else 0, reason, bool(repeats))
    if repeats is None or (is_cut and not repeats):
        return _Evidence(None, 0, "no tasks.json marks it as corrected, and its last rows cannot tell")
    if not repeats:
        return _Evidence(LAG, 0, "it predates the rig's fix, has no marker, and its last tactile rows differ")
    if other := task.once("uncorrected", lambda: _an_uncorrected_table(task)):
        return _Evidence(None, LAG, f"its last {LAG + 1} tactile rows repeat, but those of {other} do not", True)
    return _Evidence(0, LAG, f"the last {LAG + 1} tactile rows of every episode repeat, so the producer corrected it")


def _marked_shift(task: TaskFolder) -> int | None:
    location = task.index_file(task.path.parent.parent / "tasks.json")
    marker = (read_json_object(location) or {}).get("tactile_latency")
    if not isinstance(marker, dict) or str(marker.get("status")).strip().upper() != "CORRECTED_IN_DATA":
        return None
    shift = marker.get("frames_shifted", LAG)
    if not isinstance(shift, int | float) or not 0 < shift < 1000 or shift % 1:
        raise SourceError(f"{location}: frames_shifted must be a whole number, not {shift!r}.")
    return int(shift)


def _tail(task: TaskFolder, location: SourcePath, shift: int) -> tuple[bool | None, bool]:
    """Whether the last tactile scalars repeat (None without any), and whether it is a cut of a longer recording."""

    def read() -> tuple[bool | None, bool]:
        table = ParquetFile(location).read([*_SCALARS, _CUT_COLUMN])
        scalars = (numbers(table[name]) for name in _SCALARS if name in table.column_names)
        tails = [values[-shift - 1 :] for values in scalars if values is not None]
        is_cut = _CUT_COLUMN in table.column_names or _CUT.search(location.name.removesuffix(".parquet")) is not None
        return all(len(np.unique(tail)) == 1 for tail in tails) if tails else None, is_cut

    return task.once(("tail", str(location), shift), read)


def _an_uncorrected_table(task: TaskFolder) -> str | None:
    """Looks in the whole task folder, so that the answer does not depend on which part of it SRC names."""
    for date in (task.path / "meta").listing().folders:
        for episode, location in task.tables(date).items() if date[:10] <= _LAST_LAGGING_DATE else ():
            try:
                if _tail(task, location, LAG) == (False, False):
                    return f"{date}/{episode}"
            except SourceError:
                continue  # that episode reports it
    return None
