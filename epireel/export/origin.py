"""What the records of imported episodes say about the datasets that they came from."""

from dataclasses import dataclass, field
from typing import Any

from epireel.export.agreement import imported_rate, require_one
from epireel.export.derived import derived_names
from epireel.readers.episode import Episode
from epireel.readers.store import Store
from epireel.schema import columns
from epireel.schema.edited import SPAN
from epireel.schema.spans import Array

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
