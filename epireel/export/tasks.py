"""The table of tasks, and each row's index in it."""

import json
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epireel.export.origin import ANNOTATION, original_numbers
from epireel.readers.episode import Episode
from epireel.schema import columns
from epireel.schema.spans import Array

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
