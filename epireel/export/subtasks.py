"""A user's spans as LeRobot's subtasks: a text for each row, and entries of its language column."""

import json
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec import Struct

from ..readers.episode import EpisodeReader
from ..schema.spans import Array
from .origin import original_numbers

SUBTASK = "subtask"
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

    def declared(self) -> dict[str, dict[str, Any]]:
        dtypes = ({self.text_key: "string"} if self.text_key else {}) | (
            {LANGUAGE: "language"} if self.has_language else {}
        )
        return {key: {"dtype": dtype, "shape": [1], "names": None} for key, dtype in dtypes.items()}

    def values(self, data: EpisodeReader, start: int, seconds: Array) -> dict[str, pa.Array]:
        """For the rows from `start` on, which have these times in the dataset."""
        values = {}
        if self.text_key:
            values[self.text_key] = pa.array(_texts(data)[start : start + len(seconds)], pa.string())
        if self.has_language:
            entries = [each | {"tool_calls": _as_json(each["tool_calls"])} for each in _entries(data, start, seconds)]
            values[LANGUAGE] = pa.array([entries], pa.list_(_ENTRY)).take(np.zeros(len(seconds), np.int32))
        return values

    def objects(self, data: EpisodeReader, start: int, seconds: Array) -> dict[str, Array]:
        """The same as Python's values. The rows share one list of entries."""
        values = {self.text_key: _texts(data)[start : start + len(seconds)]} if self.text_key else {}
        if self.has_language:
            values[LANGUAGE] = np.fromiter([_entries(data, start, seconds)] * len(seconds), object)
        return values


def has_own_texts(data: EpisodeReader) -> bool:
    schema = data.table().schema
    return SUBTASK in schema.names and schema.field(SUBTASK).type in (pa.string(), pa.large_string())


def _texts(data: EpisodeReader) -> Array:
    """For each row its span's text, else the subtask that the recording has there, else an empty one."""
    texts = np.full(data.frames, "", object)
    if has_own_texts(data):
        texts[:] = data.table()[SUBTASK].fill_null("").to_pylist()
    else:
        times = _own_times(data)
        for entry in _own_entries(data):
            if entry["style"] == SUBTASK:
                texts[times >= entry["timestamp"]] = entry["content"] or ""
    for span in data.spans:
        texts[span.start : span.stop] = span.reason
    return texts


def _entries(data: EpisodeReader, start: int, seconds: Array) -> list[Entry]:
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


def _own_entries(data: EpisodeReader) -> list[Entry]:
    listed = data.table()[LANGUAGE][0].as_py() if LANGUAGE in data.table().column_names else None
    entries = [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []
    timed = [each for each in entries if isinstance(each.get("timestamp"), int | float)]
    return _in_order([{name: each.get(name) for name in _ENTRY.names} | _as_float32(each) for each in timed])


def _as_float32(entry: Entry) -> Entry:
    """As LeRobot compares times."""
    return {"timestamp": float(np.float32(entry["timestamp"]))}


def _own_times(data: EpisodeReader) -> Array:
    own = original_numbers(data, "timestamp")
    return (np.arange(data.frames) / data.row["fps"] if own is None else own).astype(np.float32).astype(np.float64)


def _in_order(entries: list[Entry]) -> list[Entry]:
    return sorted(entries, key=lambda entry: entry["timestamp"])


def _as_json(calls: list[Any] | None) -> list[str] | None:
    return calls and [call if isinstance(call, str) else json.dumps(call) for call in calls]
