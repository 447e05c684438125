"""What the records of imported episodes say about the datasets that they came from."""

import json
import shlex
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec import Struct

from epireel.common.text import as_lines, counted
from epireel.readers.episode import Episode
from epireel.readers.store import Store
from epireel.schema import columns, limits
from epireel.schema.columns import SPAN
from epireel.schema.errors import UsageError
from epireel.schema.migrations.records import same_space
from epireel.schema.spans import Array

# MERGED from agreement.py: What a LeRobot dataset has only one of: a rate, a state space and an action space.


_ONE_RATE = 1.06
"""The fastest episode may be this much faster than the slowest."""
_ONE_DATASET = 1.25
"""Likewise within an imported dataset, whose recorder may have lagged in some episodes."""
_LOWEST_RATE = 0.1
_SAME_RATE, _WHOLE_RATE = 0.03, 0.01
_OTHER_UNIT = 10
"""Timestamps whose rate is this many times off the declared one are not seconds."""
_USUAL_RATES = (10, 15, 20, 25, 30, 50, 60, 90, 120)


def require_one_space(catalog: pa.Table, column: str) -> None:
    counts = Counter(same_space(space) or "none" for space in catalog[column].to_pylist())
    if len(counts) > 1:
        choices = [(counts[space], "", f"--where {shlex.quote(f'{column}={space}')}") for space in sorted(counts)]
        raise _refusal(column.replace("_", " "), choices)


def require_one(store: Store, values: Sequence[Hashable], what: str) -> None:
    """`values` has one for each episode. The choices are the folders that the episodes came from."""
    if len(set(values)) > 1:
        counts = Counter(store.catalog["source_folder"].to_pylist())
        raise _refusal(what, [(counts[name], "", _of_folder(name)) for name in sorted(counts)])


def common_rate(catalog: pa.Table) -> float:
    """The nominal rate, if the measured ones are near one."""
    _require_near(rates := catalog["fps"].to_pylist(), _ONE_RATE)
    return _named_rate(median(rates), _USUAL_RATES)


def imported_rate(store: Store, declared: float) -> float:
    """The declared rate, unless the rows' timestamps show another."""
    by_dataset = defaultdict[str, list[float]](list)
    for row in store.catalog.select(["source_folder", "fps"]).to_pylist():
        if 1 / _OTHER_UNIT < row["fps"] / declared < _OTHER_UNIT:
            by_dataset[row["source_folder"]].append(row["fps"])
    if not by_dataset:
        return declared
    usual = [median(rates) for rates in by_dataset.values()]
    if max(usual) > _ONE_RATE * min(usual):
        counts = Counter(store.catalog["source_folder"].to_pylist())
        choices = [(counts[name], f" at {rate_text(own)} fps", _of_folder(name)) for name, own in by_dataset.items()]
        raise _refusal("rate", choices)
    _require_near(rates := [rate for own in by_dataset.values() for rate in own], _ONE_DATASET)
    return _named_rate(median(rates), (declared, *_USUAL_RATES))


def _require_near(rates: list[float], most: float) -> None:
    groups = list[list[float]]()
    for rate in sorted(rates):
        if not groups or rate > groups[-1][0] * most:
            groups.append([])
        groups[-1].append(rate)
    if len(groups) > 1:
        raise _refusal("rate", [(len(g), f" at {rate_text(g)} fps", _selecting(g, rates)) for g in groups])


def _named_rate(rate: float, nominal: Sequence[float]) -> float:
    """LeRobot takes a fraction too, such as 18.5."""
    if not _LOWEST_RATE <= rate <= limits.HIGHEST_FPS:
        raise UsageError(f"A video cannot have {rate:.3g} fps. If the timestamps are wrong, run `convert --repair`.")
    if near := [each for each in nominal if abs(rate / each - 1) < _SAME_RATE]:
        return near[0]
    return round(rate) if abs(round(rate) / rate - 1) < _WHOLE_RATE else float(f"{rate:.3g}")


def _of_folder(name: str) -> str:
    return f"--where {shlex.quote(f'source_folder={name}')}"


def rate_text(rates: list[float]) -> str:
    return " to ".join(dict.fromkeys(f"{rate:.1f}" for rate in (min(rates), max(rates))))


def _selecting(group: list[float], rates: list[float]) -> str:
    """The shortest globs over the catalog's `fps` that match this group and no other."""
    others = {str(rate) for rate in rates if not group[0] <= rate <= group[-1]}
    for decimals in range(18):
        starts = {text[: text.find(".") + 1 + decimals] for text in map(str, group)}
        if not any(other.startswith(tuple(starts)) for other in others):
            break
    return " ".join(f"--where 'fps={start}*'" for start in sorted(starts))


def _refusal(what: str, choices: list[tuple[int, str, str]]) -> UsageError:
    lines = [f"  {counted(count, 'episode')}{detail}: {flags}" for count, detail, flags in choices]
    return UsageError(as_lines([f"A LeRobot dataset has one {what}, and these episodes differ. Select one:", *lines]))


# MERGED from derived.py: A user's derived column as a feature.


def derived_names(data: Episode) -> list[str]:
    return list(json.loads(data.row["derived"]))


class Derived(Struct, frozen=True):
    name: str
    shape: tuple[int, ...]
    """Of a row as it is written."""
    dtype: str

    def numbers(self, data: Episode, start: int, stop: int) -> Array:
        """NaN for an episode that lacks it."""
        if self.name not in data.key_info:
            return np.full((stop - start, *self.shape), np.nan, self.dtype)
        return data.column(self.name)[start:stop].reshape(-1, *self.shape).astype(self.dtype)

    def values(self, data: Episode, start: int, stop: int) -> pa.Array:
        return columns.from_numpy(self.numbers(data, start, stop))


# MERGED from origin.py: What the records of imported episodes say about the datasets that they came from.


ANNOTATION = "annotation."
"""GR00T's columns of task indices begin so."""
MOST_TASKS = 1_000_000
_KEPT_OF_ENTRY = ("episode_index", "tasks", "length")


@dataclass(frozen=True)
class Origin:
    fps: float
    info: dict[str, Any]
    """The members of meta/info.json that all episodes agree on."""
    modality: dict[str, Any] | None
    tasks: dict[int, str]
    """Empty where the indices cannot be kept."""
    left_out: list[str] = field(default_factory=list)


def origin_of(store: Store) -> Origin | None:
    """None unless the episodes were imported."""
    require_one(
        store, [bool(data.record.features) for data in store], "set of keys, an imported dataset's or epireel's"
    )
    first = store.episode(0).record
    if not first.features:
        return None
    info, modality = dict(first.source_metadata.get("info", {})), first.source_metadata.get("modality")
    rates, tasks, lost = list[float](), dict[int, str](), set[str]()
    tasks_agree, has_annotations = True, False
    for record in (data.record for data in store):
        own = record.source_metadata
        rates.append(float(own.get("info", {}).get("fps", record.fps)))
        info = {name: value for name, value in info.items() if own.get("info", {}).get(name) == value}
        if own.get("modality") != modality:
            modality = None
            lost.add("meta/modality.json, which the datasets do not share")
        for index, text in own.get("tasks", {}).items():
            tasks_agree &= tasks.setdefault(int(index), text) == text and int(index) < MOST_TASKS
        has_annotations |= any(key.startswith(ANNOTATION) for key in record.features)
        extras = [name for name in own.get("episode", {}) if name not in _KEPT_OF_ENTRY]
        lost |= {f"the episodes' own {', '.join(extras)}"} if extras else set()
    require_one(store, rates, "rate")
    if not tasks_agree:
        if has_annotations:
            require_one(store, store.catalog["source_folder"].to_pylist(), "table of tasks for its annotations")
        lost.add("the original task indices, which do not fit one table")
    rate = imported_rate(store, int(rates[0]) if rates[0].is_integer() else rates[0])
    return Origin(rate, info, modality, tasks if tasks_agree else {}, sorted(lost))


def added_names(data: Episode) -> list[str]:
    """The table's columns that come from a user's edits."""
    return [*derived_names(data), SPAN] if data.spans else derived_names(data)


def store_names(data: Episode) -> dict[str, str]:
    """By original key. Where the state or action is a column too, that has all its digits."""
    record = data.record
    ours = {*columns.COMMON.names, *map(columns.source_index, record.streams), *added_names(data)}
    own = {record.original_keys.get(name, name): name for name in data.table.column_names if name not in ours}
    return {key: name for name, key in record.original_keys.items()} | own


def original_numbers(data: Episode, key: str) -> Array | None:
    """As float64, of an imported column with one number a row."""
    name = store_names(data).get(key) if data.record.features else None
    if name is None or name not in data.key_info or data.key_info[name].shape not in ((), (1,)):
        return None
    return columns.to_numpy(data.table[name], data.key_info[name].shape, "float64").ravel()
