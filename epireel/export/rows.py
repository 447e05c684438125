"""Which rows of a selection are exported, and their times.

Each run of usable rows becomes one episode of the dataset, however short it is. A row that is left out splits its
segment, so that no NaN in the state and no invented action reaches training. Only a mapping resamples rows.
"""

import json
from collections import Counter
from dataclasses import dataclass, field
from typing import Annotated

import numpy as np
from msgspec import Meta

from epireel.common.text import counted
from epireel.readers.episode import Episode
from epireel.readers.filters import has_key
from epireel.readers.store import Store
from epireel.schema import columns, spans
from epireel.schema.errors import UsageError
from epireel.schema.spans import Array, finite_rows

Runs = dict[int, list[tuple[int, int]]]
"""The start and stop of each run of exported rows, by the episode's number in the selection."""

TIMESTAMP = "timestamp"
_TOLERANCE_S = 1e-4
"""How far from a frame LeRobot lets a row's time be."""
_OTHER_SIDE = "on the other side of the source's split, or guard rows"


@dataclass(frozen=True)
class Segment:
    """Rows [start, stop) of an episode of the store, which are one episode of the dataset."""

    episode: Episode
    start: int
    stop: int
    number: int
    """Its `episode_index` in the dataset."""
    first_index: int
    """The `index` of its first row in the dataset."""
    seconds: Array
    task_indexes: Array

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def rows(self) -> slice:
        return slice(self.start, self.stop)


@dataclass
class ChosenRows:
    runs: Runs = field(default_factory=dict)
    with_placeholders: int = 0
    """How many of the rows have a placeholder in their state."""
    left_out: list[str] = field(default_factory=list)


def choose_rows(store: Store) -> ChosenRows:
    chosen, dropped = ChosenRows(), Counter[str]()
    for number, episode in enumerate(store):
        listed = [(span["start"], span["stop"]) for span in episode.row["segments"]]
        usable = np.ones(episode.frames, bool)
        for reason, passes in _conditions(store, number, listed).items():
            dropped[reason] += int((usable & ~passes).sum())
            usable &= passes
        if runs := [run for start, stop in listed for run in spans.as_pairs(start + spans.runs(usable[start:stop]))]:
            chosen.runs[number] = runs
        is_valid = np.delete(episode.column("state_valid")[usable], episode.key_info["state"].absent or [], axis=1)
        chosen.with_placeholders += int((~is_valid.all(axis=1)).sum())
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in dropped.items() if count)
    if not chosen.runs:
        advice = " Choose the other side with `--split`." if dropped[_OTHER_SIDE] else ""
        raise UsageError(f"No row of the selection can be exported: {reasons}.{advice}")
    if reasons:
        chosen.left_out.append(f"{counted(dropped.total(), 'row')}: {reasons}")
    if empty := [store.catalog["id"][n].as_py() for n in range(len(store)) if n not in chosen.runs]:
        chosen.left_out.append(f"episodes with no usable row: {', '.join(empty)}")
    return chosen


def _conditions(store: Store, number: int, listed: list[tuple[int, int]]) -> dict[str, Array]:
    """The masks that a row must pass, each under the words for the rows that fail it."""
    episode = store.episode(number)
    conditions = {
        _OTHER_SIDE: ~store.other_split_mask(number),
        "bad": store.good_mask(number),
        "outside the segments": spans.to_mask(listed, episode.frames),
        "whose state is not finite": finite_rows(episode.column("state")),
    }
    if has_key(episode.key_info, "action"):
        conditions["without a valid action"] = episode.column("action_valid") & finite_rows(episode.column("action"))
    return conditions


@dataclass(frozen=True)
class Clock:
    """What a dataset requires of its `timestamp` column, by which LeRobot finds each row's frame."""

    fps: Annotated[float, Meta(gt=0, le=1e9)]
    dtype: str
    must_be_even: bool
    """Evenly spaced from 0. LeRobot's editing tools and GR00T assume that an episode's frame i belongs to its row i."""


@dataclass(frozen=True)
class Times:
    seconds: Array
    replace_originals: bool = False


def times_of(episode: Episode, start: int, stop: int, clock: Clock) -> Times:
    """An imported episode's original times, if LeRobot can find frames by them. Otherwise row number / fps."""
    dtype, even = clock.dtype, np.arange(stop - start) / clock.fps
    if (original := original_numbers(episode, TIMESTAMP)) is None:
        return Times(even.astype(dtype))
    original = original[start:stop] - (original[start] if start else 0)
    if np.allclose(original, even, rtol=0, atol=_TOLERANCE_S):
        return Times((even if start else original).astype(dtype))
    if not clock.must_be_even and np.isfinite(original).all():
        return Times(original.astype(dtype))
    # After 2,048 s, the rounding of float32 alone exceeds the tolerance.
    return Times(even.astype(dtype), replace_originals=not np.array_equal(original, even.astype(dtype)))


def is_imported(episode: Episode) -> bool:
    """Whether it was converted from a LeRobot dataset, and no mapping has changed what that declared."""
    return bool(episode.record.features) and not episode.record.mapping


def original_numbers(episode: Episode, key: str) -> Array | None:
    """The column that an imported episode had under this key, as float64. None unless it has one number a row."""
    name = store_names(episode).get(key) if is_imported(episode) else None
    if name is None or name not in episode.key_info or episode.key_info[name].shape not in ((), (1,)):
        return None
    return columns.to_numpy(episode.table[name], episode.key_info[name].shape, "float64").ravel()


def store_names(episode: Episode) -> dict[str, str]:
    """The store's name for each original key. If the state or action is also a column, that one has full precision."""
    record = episode.record
    ours = {*columns.COMMON.names, *map(columns.source_index, record.streams), *edit_columns(episode)}
    kept = {record.original_keys.get(name, name): name for name in episode.table.column_names if name not in ours}
    return {key: name for name, key in record.original_keys.items()} | kept


def edit_columns(episode: Episode) -> list[str]:
    """The names of the columns that a user's edits added to the table."""
    return [*derived_columns(episode), columns.SPAN] if episode.spans else derived_columns(episode)


def derived_columns(episode: Episode) -> list[str]:
    return list(json.loads(episode.row["derived"]))
