"""The columns that an export works out, where the others are the store's."""

from collections.abc import Iterable

import numpy as np

from epireel.export.features import TIMESTAMP
from epireel.export.origin import ANNOTATION, original_numbers
from epireel.export.times import Times
from epireel.readers.episode import Episode
from epireel.schema.spans import Array


def counters_of(
    data: Episode, start: int, times: Times, tasks: Array, episode: int, first_index: int
) -> dict[str, Array]:
    rows, own_rows = np.arange(len(tasks)), original_numbers(data, "frame_index")
    keeps_own_rows = own_rows is not None and not start and np.isfinite(own_rows).all()
    return {
        TIMESTAMP: times.seconds,
        "frame_index": own_rows[: len(rows)].astype(np.int64) if own_rows is not None and keeps_own_rows else rows,
        "episode_index": np.full_like(rows, episode),
        "index": first_index + rows,
        "task_index": tasks,
    }


def task_annotations(data: Episode, keys: Iterable[str]) -> list[str]:
    """GR00T reads the task from an annotation, so one that gave the rows' task follows a label."""
    if (tasks := original_numbers(data, "task_index")) is None:
        return []
    annotations = {key: original_numbers(data, key) for key in keys if key.startswith(ANNOTATION)}
    return [key for key, own in annotations.items() if own is not None and np.array_equal(own, tasks)]
