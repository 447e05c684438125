"""The table of tasks, and each row's index in it."""

import json
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from ..readers.episode import EpisodeReader
from ..schema.spans import Array
from .origin import original_numbers

NO_TASK = "no task given"


class Tasks:
    """LeRobot takes a task's index for its place in the table, so the gaps between original ones are filled."""

    def __init__(self, original: dict[int, str]) -> None:
        self._original = original
        self.texts = [original.get(index, f"unused task {index}") for index in range(max(original, default=-1) + 1)]
        self.fillers = len(self.texts) - len(original)
        self.episodes_without: set[str] = set()
        self._indexes = {text: index for index, text in original.items()}

    def of_rows(self, data: EpisodeReader, start: int, stop: int) -> Array:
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

    def of_episode(self, data: EpisodeReader, indexes: Array) -> list[str]:
        """Those of its rows, and the other labels of an imported episode's list, such as `valid`."""
        record = data.record
        present = dict.fromkeys(self.texts[index] for index in indexes.tolist())
        listed = record.source_metadata.get("episode", {}).get("tasks") if record.features else None
        gone = {record.task, *(span.reason for span in record.task_spans)} - present.keys()
        kept = [text for text in listed if isinstance(text, str) and text not in gone] if type(listed) is list else []
        return [*(text for text in present if text not in kept), *kept]

    def _index_of(self, text: str) -> int:
        if text not in self._indexes:
            self._indexes[text] = len(self.texts)
            self.texts.append(text)
        return self._indexes[text]

    def table(self) -> pa.Table:
        """LeRobot finds a task's text in the index of a pandas frame, which this metadata makes of the column."""
        frame = {
            "index_columns": ["task"],
            "column_indexes": [_described(None, "unicode", "object")],
            "columns": [_described("task_index", "int64", "int64"), _described("task", "unicode", "object")],
            "pandas_version": "2.0.0",
        }
        values = {"task_index": np.arange(len(self.texts)), "task": self.texts}
        return pa.table(values, metadata={"pandas": json.dumps(frame)})


def _described(name: str | None, pandas_type: str, numpy_type: str) -> dict[str, Any]:
    return {"name": name, "field_name": name, "pandas_type": pandas_type, "numpy_type": numpy_type, "metadata": None}
