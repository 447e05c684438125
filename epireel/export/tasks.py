"""The table of tasks, and each row's index in it."""

import json
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct

from epireel.export.origin import ANNOTATION, MOST_TASKS, original_numbers
from epireel.export.rows import Segments
from epireel.readers.episode import Episode
from epireel.readers.store import Store
from epireel.schema import columns
from epireel.schema.spans import Array

# MERGED from tasks.py: The table of tasks, and each row's index in it.


NO_TASK = "no task given"


class Tasks:
    """LeRobot takes a task's index for its place in the table, so the gaps between original ones are filled."""

    def __init__(self, original: dict[int, str]) -> None:
        self._original = original
        self._texts = [original.get(index, "") for index in range(max(original, default=-1) + 1)]
        self._used: set[int] = set()
        self.episodes_without: set[str] = set()
        self._indexes = {text: index for index, text in original.items()}

    @property
    def texts(self) -> list[str]:
        """The text of a task that no exported row has stays behind too."""
        places = range(max(self._used) + 1)
        return [self._texts[index] if index in self._used else f"unused task {index}" for index in places]

    @property
    def fillers(self) -> int:
        return max(self._used) + 1 - len(self._used)

    def keep_annotations(self, values: dict[str, pa.Array]) -> None:
        """GR00T's annotations point into the table too."""
        for column in [column for key, column in values.items() if key.startswith(ANNOTATION)]:
            self._used |= self._original.keys() & _numbers_in(column)

    def of_rows(self, data: Episode, start: int, stop: int) -> Array:
        changes = [span.start for span in data.record.task_spans if start < span.start < stop]
        own, indexes = original_numbers(data, "task_index"), np.empty(data.frames, np.int64)
        for first, last in pairwise([start, *changes, stop]):
            text = data.task_at(first) or ""
            if own is not None and all(self._original.get(n) == text for n in np.unique(own[first:last]).tolist()):
                indexes[first:last] = own[first:last]
                continue
            if not text:
                self.episodes_without.add(data.id)
            indexes[first:last] = self._index_of(text or NO_TASK)
        return indexes[start:stop]

    def of_episode(self, data: Episode, indexes: Array) -> list[str]:
        """Those of its rows, and the other labels of an imported episode's list, such as `valid`."""
        record = data.record
        present = dict.fromkeys(self._texts[index] for index in indexes.tolist())
        listed = record.source_metadata.get("episode", {}).get("tasks") if record.features else None
        gone = {record.task, *(span.reason for span in record.task_spans)} - present.keys()
        kept = [text for text in listed if isinstance(text, str) and text not in gone] if type(listed) is list else []
        self._used |= {*indexes.tolist(), *(self._indexes[text] for text in kept if text in self._indexes)}
        return [*(text for text in present if text not in kept), *kept]

    def _index_of(self, text: str) -> int:
        if text not in self._indexes:
            self._indexes[text] = len(self._texts)
            self._texts.append(text)
        return self._indexes[text]


def _numbers_in(column: pa.Array) -> set[float]:
    while columns.is_list(column.type):
        column = pc.list_flatten(column)
    is_number = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
    return set(column.unique().to_pylist()) if is_number else set()


def table_of_texts(name: str, texts: list[str]) -> pa.Table:
    """Of tasks or subtasks. LeRobot finds a text in the index of a pandas frame, which this metadata makes of it."""
    frame = {
        "index_columns": [name],
        "column_indexes": [_described(None, "unicode", "object")],
        "columns": [_described(f"{name}_index", "int64", "int64"), _described(name, "unicode", "object")],
        "pandas_version": "2.0.0",
    }
    return pa.table({f"{name}_index": np.arange(len(texts)), name: texts}, metadata={"pandas": json.dumps(frame)})


def _described(name: str | None, pandas_type: str, numpy_type: str) -> dict[str, Any]:
    return {"name": name, "field_name": name, "pandas_type": pandas_type, "numpy_type": numpy_type, "metadata": None}


# MERGED from subtasks.py: Spans and an import's own subtasks: a text for each row, its index in a table, and entries
# of a language column.


SUBTASK, SUBTASK_INDEX = "subtask", "subtask_index"
LANGUAGE = "language_persistent"
"""Each row holds all the episode's entries. One lasts from its timestamp until the next of its style."""
LANGUAGE_KEYS = (LANGUAGE, "language_events")

Entry = dict[str, Any]

_ENTRY = pa.struct(
    [
        *((name, pa.string()) for name in ("role", "content", "style")),
        ("timestamp", pa.float32()),
        ("camera", pa.string()),
        ("tool_calls", pa.list_(pa.string())),
    ]
)


class Subtasks(Struct, frozen=True):
    text_key: str | None = None
    has_language: bool = False
    table: list[str] = []
    """The texts of `subtask_index`, by their place."""

    @property
    def numeric(self) -> list[str]:
        return [SUBTASK_INDEX] if self.table else []

    def declared(self) -> dict[str, dict[str, Any]]:
        dtypes = dict.fromkeys(self.numeric, "int64")
        if self.text_key:
            dtypes[self.text_key] = "string"
        if self.has_language:
            dtypes[LANGUAGE] = "language"
        return {key: {"dtype": dtype, "shape": [1], "names": None} for key, dtype in dtypes.items()}

    def values(self, data: Episode, start: int, seconds: Array) -> dict[str, pa.Array]:
        """For the rows from `start` on, which have these times in the dataset."""
        values = {key: pa.array(self._indexes(data, start, start + len(seconds))) for key in self.numeric}
        if self.text_key:
            values[self.text_key] = pa.array(_texts(data)[start : start + len(seconds)], pa.string())
        if self.has_language:
            entries = [each | {"tool_calls": _as_json(each["tool_calls"])} for each in _entries(data, start, seconds)]
            values[LANGUAGE] = pa.array([entries], pa.list_(_ENTRY)).take(np.zeros(len(seconds), np.int32))
        return values

    def objects(self, data: Episode, start: int, seconds: Array) -> dict[str, Array]:
        """The same as Python's values. The rows share one list of entries."""
        values = {self.text_key: _texts(data)[start : start + len(seconds)]} if self.text_key else {}
        values |= {key: self._indexes(data, start, start + len(seconds)) for key in self.numeric}
        if self.has_language:
            values[LANGUAGE] = np.fromiter([_entries(data, start, seconds)] * len(seconds), object)
        return values

    def _indexes(self, data: Episode, start: int, stop: int) -> Array:
        """A row keeps its own where that still names its text. One without a subtask has -1."""
        rows = _indexed_texts(data)[start:stop]
        places: dict[tuple[int, str | None], int] = {
            (own, text): own if own >= 0 and self.table[own : own + 1] == [text] else self.table.index(text)
            for own, text in set(rows)
            if text is not None
        }
        return np.array([places.get(row, -1) for row in rows], np.int64)


def subtask_table(store: Store, segments: Segments) -> list[str]:
    """The exported rows' texts, at their original indices if those fit one table. Empty unless an import has such."""
    if not any(_own_table(store.episode(number)) for number in segments):
        return []
    found: dict[tuple[int, str | None], None] = {}
    for number, runs in segments.items():
        rows = _indexed_texts(store.episode(number))
        found |= dict.fromkeys(row for start, stop in runs for row in rows[start:stop])
    pairs = [(index, text) for index, text in found if text is not None]
    original = {index: text for index, text in pairs if index >= 0}
    if any(index >= MOST_TASKS or original.get(index, text) != text for index, text in pairs):
        original = {}
    table = [original.get(index, f"unused subtask {index}") for index in range(max(original, default=-1) + 1)]
    listed = set(table)
    return table + list(dict.fromkeys(text for _, text in pairs if text not in listed))


def _own_table(data: Episode) -> dict[int, str]:
    listed = data.record.source_metadata.get("subtasks", {}) if data.record.features else {}
    return {int(index): text for index, text in listed.items()}


def _indexed_texts(data: Episode) -> list[tuple[int, str | None]]:
    """Each row's original index and its text. A span's has the index -1."""
    table, own = _own_table(data), original_numbers(data, SUBTASK_INDEX)
    indexes = [-1] * data.frames if own is None else own.tolist()
    rows: list[tuple[int, str | None]]
    rows = [(int(index), table[index]) if index in table else (-1, None) for index in indexes]
    for span in data.spans:
        rows[span.start : span.stop] = [(-1, span.reason)] * (span.stop - span.start)
    return rows


def has_own_texts(data: Episode) -> bool:
    schema = data.table.schema
    return SUBTASK in schema.names and schema.field(SUBTASK).type in (pa.string(), pa.large_string())


def _texts(data: Episode) -> Array:
    """For each row its span's text, else the subtask that the recording has there, else an empty one."""
    texts = np.full(data.frames, "", object)
    if has_own_texts(data):
        texts[:] = data.table[SUBTASK].fill_null("").to_pylist()
    else:
        times = _own_times(data)
        for entry in _own_entries(data):
            if entry["style"] == SUBTASK:
                texts[times >= entry["timestamp"]] = entry["content"] or ""
    for span in data.spans:
        texts[span.start : span.stop] = span.reason
    return texts


def _entries(data: Episode, start: int, seconds: Array) -> list[Entry]:
    """An imported episode's own move with its rows, whose times count anew after a split."""
    entries, stop = _own_entries(data), start + len(seconds)
    before = _own_times(data)[start:stop]
    for entry in entries:
        beyond = entry["timestamp"] - np.clip(entry["timestamp"], before[0], before[-1])
        entry["timestamp"] = np.interp(entry["timestamp"], before, seconds) + beyond
    if data.spans or not any(entry["style"] == SUBTASK for entry in entries):
        entries, texts = [entry for entry in entries if entry["style"] != SUBTASK], _texts(data)[start:stop]
        # An entry has no end, so where a span ends with none after it, an empty one begins.
        for row in np.flatnonzero(texts != np.concatenate([[""], texts[:-1]])):
            own = {"role": "assistant", "content": texts[row], "style": SUBTASK, "timestamp": seconds[row]}
            entries.append(dict.fromkeys(_ENTRY.names) | own)
    return _in_order([entry | _as_float32(entry) for entry in entries])


def _own_entries(data: Episode) -> list[Entry]:
    listed = data.table[LANGUAGE][0].as_py() if LANGUAGE in data.table.column_names else None
    entries = [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []
    timed = [each for each in entries if isinstance(each.get("timestamp"), int | float)]
    return _in_order([{name: each.get(name) for name in _ENTRY.names} | _as_float32(each) for each in timed])


def _as_float32(entry: Entry) -> Entry:
    """As LeRobot compares times."""
    return {"timestamp": float(np.float32(entry["timestamp"]))}


def _own_times(data: Episode) -> Array:
    own = original_numbers(data, "timestamp")
    return (np.arange(data.frames) / data.row["fps"] if own is None else own).astype(np.float32).astype(np.float64)


def _in_order(entries: list[Entry]) -> list[Entry]:
    return sorted(entries, key=lambda entry: entry["timestamp"])


def _as_json(calls: list[Any] | None) -> list[str] | None:
    return calls and [call if isinstance(call, str) else json.dumps(call) for call in calls]
