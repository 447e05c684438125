"""The dataset's tables of tasks and subtasks, and each row's entry in them.

LeRobot looks a text up by its position in the table. So an imported dataset keeps its original indices, and an index
that no exported row uses gets a filler. The text of a task whose rows are left out is never exported.

Subtasks come from a user's spans and from imported episodes. They are exported as a text for each row, as an index into
a table, and as entries of a language column, which is where LeRobot's recipes find `${subtask}`.
"""

import json
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct

from epireel.common.text import counted
from epireel.export.rows import TIMESTAMP, Runs, Segment, is_imported, original_numbers
from epireel.readers.episode import Episode
from epireel.readers.store import Store
from epireel.schema import columns
from epireel.schema.spans import Array

ANNOTATION = "annotation."
"""The prefix of GR00T's columns of task indices."""
MOST_TASKS = 1_000_000
_NO_TASK = "no task given"
SUBTASK, SUBTASK_INDEX = "subtask", "subtask_index"
LANGUAGE = "language_persistent"
"""Each row holds all the episode's entries. An entry lasts from its timestamp until the next of its style."""
LANGUAGE_KEYS = (LANGUAGE, "language_events")

_Entry = dict[str, Any]

_ENTRY = pa.struct(
    [
        *((name, pa.string()) for name in ("role", "content", "style")),
        ("timestamp", pa.float32()),
        ("camera", pa.string()),
        ("tool_calls", pa.list_(pa.string())),
    ]
)


class Tasks:
    """The table of tasks, which grows as segments are added. `original` is an imported dataset's table."""

    def __init__(self, original: dict[int, str]) -> None:
        self._original = original
        self._texts = [original.get(index, "") for index in range(max(original, default=-1) + 1)]
        self._used: set[int] = set()
        self._without_task: set[str] = set()
        self._indexes = {text: index for index, text in original.items()}

    @property
    def texts(self) -> list[str]:
        places = range(max(self._used) + 1)
        return [self._texts[index] if index in self._used else f"unused task {index}" for index in places]

    def notices(self) -> list[str]:
        notices = []
        if self._without_task:
            notices.append(
                f'The task is "{_NO_TASK}" for {counted(len(self._without_task), "episode")} of the store. Set a task '
                "with `epireel label --set-task`, and export again."
            )
        if fillers := max(self._used) + 1 - len(self._used):
            notices.append(f"The table of tasks has {counted(fillers, 'filler')}, to keep the original task indices.")
        return notices

    def keep_annotations(self, values: dict[str, pa.Array]) -> None:
        """GR00T's annotations point into the table too."""
        for column in [column for key, column in values.items() if key.startswith(ANNOTATION)]:
            self._used |= self._original.keys() & _numbers_in(column)

    def of_rows(self, episode: Episode, start: int, stop: int) -> Array:
        """Each row's index in the table."""
        changes = [span.start for span in episode.record.task_spans if start < span.start < stop]
        original, indexes = original_numbers(episode, "task_index"), np.empty(episode.frames, np.int64)
        for first, last in pairwise([start, *changes, stop]):
            text = episode.task_at(first) or ""
            if original is not None and all(
                self._original.get(n) == text for n in np.unique(original[first:last]).tolist()
            ):
                indexes[first:last] = original[first:last]
                continue
            if not text:
                self._without_task.add(episode.id)
            indexes[first:last] = self._index_of(text or _NO_TASK)
        return indexes[start:stop]

    def of_segment(self, segment: Segment) -> list[str]:
        """The tasks of its rows, and the other labels in an imported episode's list of tasks, such as `valid`."""
        record, indexes = segment.episode.record, segment.task_indexes
        present = dict.fromkeys(self._texts[index] for index in indexes.tolist())
        listed = record.source_metadata.get("episode", {}).get("tasks") if is_imported(segment.episode) else None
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
    """A table of tasks or subtasks. LeRobot looks texts up in a pandas index, which this metadata describes."""
    frame = {
        "index_columns": [name],
        "column_indexes": [_pandas_column(None, "unicode", "object")],
        "columns": [_pandas_column(f"{name}_index", "int64", "int64"), _pandas_column(name, "unicode", "object")],
        "pandas_version": "2.0.0",
    }
    return pa.table({f"{name}_index": np.arange(len(texts)), name: texts}, metadata={"pandas": json.dumps(frame)})


def _pandas_column(name: str | None, pandas_type: str, numpy_type: str) -> dict[str, Any]:
    return {"name": name, "field_name": name, "pandas_type": pandas_type, "numpy_type": numpy_type, "metadata": None}


class Subtasks(Struct, frozen=True):
    """Which of the three subtask features the dataset has, and their values."""

    text_key: str | None = None
    has_language: bool = False
    table: list[str] = []
    """The texts of `subtask_index`, by their position."""

    def dtypes(self) -> dict[str, str]:
        dtypes = {SUBTASK_INDEX: "int64"} if self.table else {}
        if self.text_key:
            dtypes[self.text_key] = "string"
        if self.has_language:
            dtypes[LANGUAGE] = "language"
        return dtypes

    def arrow(self, segment: Segment) -> dict[str, pa.Array]:
        values = {SUBTASK_INDEX: pa.array(self._indexes(segment))} if self.table else {}
        if self.text_key:
            values[self.text_key] = pa.array(_texts(segment.episode)[segment.rows], pa.string())
        if self.has_language:
            entries = [each | {"tool_calls": _as_json(each["tool_calls"])} for each in _entries(segment)]
            values[LANGUAGE] = pa.array([entries], pa.list_(_ENTRY)).take(np.zeros(len(segment), np.int32))
        return values

    def numpy(self, segment: Segment) -> dict[str, Array]:
        values = {SUBTASK_INDEX: self._indexes(segment)} if self.table else {}
        if self.text_key:
            values[self.text_key] = _texts(segment.episode)[segment.rows]
        if self.has_language:
            values[LANGUAGE] = np.fromiter([_entries(segment)] * len(segment), object)  # the rows share one list
        return values

    def _indexes(self, segment: Segment) -> Array:
        """A row keeps its original index if that still gives its text. A row without a subtask has -1."""
        rows = _indexed_texts(segment.episode)[segment.rows]
        places: dict[tuple[int, str | None], int] = {
            (original, text): original
            if original >= 0 and self.table[original : original + 1] == [text]
            else self.table.index(text)
            for original, text in set(rows)
            if text is not None
        }
        return np.array([places.get(row, -1) for row in rows], np.int64)


def subtask_table(store: Store, runs: Runs) -> list[str]:
    """The exported rows' texts, at their original indices if those fit one table. Empty if no episode had a table."""
    if not any(_original_table(store.episode(number)) for number in runs):
        return []
    found: dict[tuple[int, str | None], None] = {}
    for number, pairs_of_rows in runs.items():
        rows = _indexed_texts(store.episode(number))
        found |= dict.fromkeys(row for start, stop in pairs_of_rows for row in rows[start:stop])
    pairs = [(index, text) for index, text in found if text is not None]
    original = {index: text for index, text in pairs if index >= 0}
    if any(index >= MOST_TASKS or original.get(index, text) != text for index, text in pairs):
        original = {}
    table = [original.get(index, f"unused subtask {index}") for index in range(max(original, default=-1) + 1)]
    listed = set(table)
    return table + list(dict.fromkeys(text for _, text in pairs if text not in listed))


def _original_table(episode: Episode) -> dict[int, str]:
    listed = episode.record.source_metadata.get("subtasks", {}) if is_imported(episode) else {}
    return {int(index): text for index, text in listed.items()}


def _indexed_texts(episode: Episode) -> list[tuple[int, str | None]]:
    """Each row's original index and its text. The text of a span has the index -1."""
    table, original = _original_table(episode), original_numbers(episode, SUBTASK_INDEX)
    indexes = [-1] * episode.frames if original is None else original.tolist()
    rows: list[tuple[int, str | None]]
    rows = [(int(index), table[index]) if index in table else (-1, None) for index in indexes]
    for span in episode.spans:
        rows[span.start : span.stop] = [(-1, span.reason)] * (span.stop - span.start)
    return rows


def has_subtask_column(episode: Episode) -> bool:
    schema = episode.table.schema
    return SUBTASK in schema.names and schema.field(SUBTASK).type in (pa.string(), pa.large_string())


def _texts(episode: Episode) -> Array:
    """For each row its span's text, else the subtask that the recording has there, else an empty one."""
    texts = np.full(episode.frames, "", object)
    if has_subtask_column(episode):
        texts[:] = episode.table[SUBTASK].fill_null("").to_pylist()
    else:
        times = _original_times(episode)
        for entry in _original_entries(episode):
            if entry["style"] == SUBTASK:
                texts[times >= entry["timestamp"]] = entry["content"] or ""
    for span in episode.spans:
        texts[span.start : span.stop] = span.reason
    return texts


def _entries(segment: Segment) -> list[_Entry]:
    """An imported episode's entries move with its rows, whose times start from 0 again after a split."""
    episode, seconds = segment.episode, segment.seconds
    entries, before = _original_entries(episode), _original_times(episode)[segment.rows]
    for entry in entries:
        beyond = entry["timestamp"] - np.clip(entry["timestamp"], before[0], before[-1])
        entry["timestamp"] = np.interp(entry["timestamp"], before, seconds) + beyond
    if episode.spans or not any(entry["style"] == SUBTASK for entry in entries):
        entries, texts = [entry for entry in entries if entry["style"] != SUBTASK], _texts(episode)[segment.rows]
        # An entry has no end, so where a span ends with none after it, an empty one begins.
        for row in np.flatnonzero(texts != np.concatenate([[""], texts[:-1]])):
            added = {"role": "assistant", "content": texts[row], "style": SUBTASK, "timestamp": seconds[row]}
            entries.append(dict.fromkeys(_ENTRY.names) | added)
    return _in_order([entry | _as_float32(entry) for entry in entries])


def _original_entries(episode: Episode) -> list[_Entry]:
    listed = episode.table[LANGUAGE][0].as_py() if LANGUAGE in episode.table.column_names else None
    entries = [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []
    timed = [each for each in entries if isinstance(each.get("timestamp"), int | float)]
    return _in_order([{name: each.get(name) for name in _ENTRY.names} | _as_float32(each) for each in timed])


def _as_float32(entry: _Entry) -> _Entry:
    """LeRobot compares times as float32."""
    return {"timestamp": float(np.float32(entry["timestamp"]))}


def _original_times(episode: Episode) -> Array:
    original = original_numbers(episode, TIMESTAMP)
    return (
        (np.arange(episode.frames) / episode.row["fps"] if original is None else original)
        .astype(np.float32)
        .astype(np.float64)
    )


def _in_order(entries: list[_Entry]) -> list[_Entry]:
    return sorted(entries, key=lambda entry: entry["timestamp"])


def _as_json(calls: list[Any] | None) -> list[str] | None:
    return calls and [call if isinstance(call, str) else json.dumps(call) for call in calls]
