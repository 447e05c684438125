"""Which rows of a recording become an episode each."""

import numpy as np

from epireel.converters.mapping.keys import Keys
from epireel.converters.mapping.resampling import SAME_TIME_NS
from epireel.converters.mapping.rules import Cut, MisfitError
from epireel.schema.record import text_spans
from epireel.schema.spans import Array

_SUBTASK = "subtask"
_FALSE = ("", "0", "false", "no", "none", "off")


def cut_rows(keys: Keys, cut: Cut | None) -> list[slice]:
    """In order. Rows that are in none of them are left out."""
    times = keys.steady_times
    if cut is None:
        return [slice(0, len(times))]
    if cut.gap is not None:
        is_kept, groups = np.ones(len(times), bool), np.zeros(len(times), np.int64)
        if cut.gap_in:
            is_kept, groups = _between_gaps(keys, cut.gap_in, cut.gap * 1e9)
        is_new = np.abs(np.diff(times)) > cut.gap * 1e9 + SAME_TIME_NS
        groups = groups + np.concatenate([[0], np.cumsum(is_new)])
    elif cut.flag:
        is_kept, groups = _while_true(keys, cut.flag), np.zeros(len(times), np.int64)
    else:
        groups = _spans(keys)
        is_kept = groups >= 0
    starts = np.flatnonzero(np.diff(groups, prepend=groups[0] - 1) | np.diff(is_kept, prepend=False)).tolist()
    pieces = [
        slice(start, stop) for start, stop in zip(starts, [*starts[1:], len(times)], strict=True) if is_kept[start]
    ]
    if not pieces:
        cause = (
            f"{cut.flag} is never true" if cut.flag else "it has no spans" if cut.by else f"{cut.gap_in} has no values"
        )
        raise MisfitError(f"the cut leaves no row, since {cause}.", "cut")
    return pieces


def _between_gaps(keys: Keys, key: str, gap_ns: float) -> tuple[Array, Array]:
    """Which rows lie between the first and the last sample of a run without a gap, and the number of that run."""
    column = keys.column(key, "cut", "in")
    samples = None if column.is_text else keys.numbers(key, "cut", "in").samples
    times, rows = (
        column.times if samples is None else np.sort(samples.times[samples.valid.any(axis=1)]),
        keys.steady_times,
    )
    if not len(times):
        return np.zeros(len(rows), bool), np.zeros(len(rows), np.int64)
    is_gap = np.diff(times) > gap_ns + SAME_TIME_NS
    firsts, lasts = times[np.append(True, is_gap)], times[np.append(is_gap, True)]
    runs = firsts.searchsorted(rows + SAME_TIME_NS, side="right") - 1
    return (runs >= 0) & (rows <= lasts[runs] + SAME_TIME_NS), runs


def _while_true(keys: Keys, key: str) -> Array:
    """A signal's last message counts, however old, since a flag is often sent only when it changes."""
    column = keys.column(key, "cut", "while")
    if column.is_text:
        is_true = np.array([(text or "").strip().lower() not in _FALSE for text in column.values.to_pylist()], bool)
    elif (samples := keys.numbers(key, "cut", "while").samples).values.shape[1] == 1:
        is_true = samples.valid[:, 0] & (samples.values[:, 0] != 0)
    else:
        raise MisfitError(f"{key} has {samples.values.shape[1]} values a row, and `while` needs one.", "cut", "while")
    if column.signal is None:
        return is_true
    return np.asarray(np.append(False, is_true)[column.times.searchsorted(keys.steady_times + SAME_TIME_NS, "right")])


def _spans(keys: Keys) -> Array:
    """For each row the number of its span, or -1. They are the user's, or else the source's subtasks or tasks."""
    numbers, given = np.full(len(keys.steady_times), -1), keys.spans
    if not given and (column := keys.columns.get(_SUBTASK)) and column.is_text:
        given = text_spans(column.values.to_pylist())
    for number, span in enumerate(given or keys.draft.description.task_spans):
        numbers[span.start : span.stop] = number
    return numbers
