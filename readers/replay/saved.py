"""Reads back what `replay --save` kept."""

import os
from collections import defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from epireel.schema import limits
from epireel.schema.errors import UsageError
from epireel.schema.spans import Array

SCHEMA = pa.schema(
    [
        ("episode", pa.string()),
        ("row", pa.int64()),
        ("latency_ms", pa.float64()),
        ("actions", pa.list_(pa.list_(pa.float32()))),
        ("reply", pa.string()),
        ("reply_msgpack", pa.binary()),
        ("error", pa.string()),
    ]
)
"""What the files of every release have."""


def saved_actions(path: str | os.PathLike[str]) -> dict[str, dict[int, Array]]:
    """The actions that the server answered with: by episode id, and then by the row of the request, ascending.

        for row, chunk in saved_actions("replies.parquet")[episode.id].items():
            plot(row + np.arange(len(chunk)), chunk[:, joint])

    A chunk is float32 of (steps, joints), and its step 0 is meant for the request's row. It is as the server gave it:
    it may reach past the episode's end, hold NaN, have another width than the recorded action, and differ in shape
    from the next. Requests that failed, and replies without actions, are left out, and so is an episode that has only
    such. Where a row was sent twice, the later reply counts.

    Raises:
        UsageError: the file is missing or damaged, or `--save` did not write it.
    """
    found = defaultdict[str, dict[int, Array]](dict)
    try:
        with open_saved(path) as file:
            for batch in file.iter_batches(1000, columns=["episode", "row", "actions"]):
                for episode, row, chunk in zip(*batch.drop_null().columns, strict=True):
                    if not 0 <= row.as_py() <= limits.ROWS:
                        raise ValueError(f"it has a row {row}")
                    found[episode.as_py()][row.as_py()] = _chunk(chunk.values)
    except UsageError:
        raise
    except (OSError, ValueError, pa.ArrowException) as error:
        raise unreadable(path, error) from None
    return {episode: dict(sorted(chunks.items())) for episode, chunks in found.items()}


def open_saved(path: str | os.PathLike[str]) -> pq.ParquetFile:
    try:
        file = pq.ParquetFile(pa.OSFile(os.fspath(path)))  # never taken for a URL
    except (OSError, ValueError, pa.ArrowException) as error:
        raise unreadable(path, error) from None
    kinds = dict(zip(file.schema_arrow.names, file.schema_arrow.types, strict=True))
    if wrong := [field.name for field in SCHEMA if kinds.get(field.name) != field.type]:
        raise unreadable(path, ValueError(f"its column {wrong[0]!r} is missing, or of another type"))
    return file


def unreadable(path: str | os.PathLike[str], error: Exception) -> UsageError:
    cause = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else str(error).rstrip(".")
    return UsageError(f"{os.fspath(path)} cannot be read as a file of `epireel replay --save`: {cause}.")


def _chunk(steps: pa.ListArray) -> Array:
    widths = pc.unique(steps.value_lengths()).to_pylist()
    if len(widths) != 1 or not widths[0]:
        raise ValueError("the steps of a chunk of actions are missing, or differ in length")
    return np.array(steps.flatten().to_numpy(zero_copy_only=False), np.float32).reshape(len(steps), widths[0])
