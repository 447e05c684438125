"""Signals at their own rate, cut to windows and padded to one length.

A message belongs to the last row at or before it. It is left out if that row is skipped, or outside the window's edges.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from epireel.readers.episode import Episode
from epireel.readers.windows.rows import Clock, skipped_rows
from epireel.readers.windows.spec import Signal, SkipBad
from epireel.schema import columns, spans
from epireel.schema.errors import UnknownKeyError, UsageError, suggest
from epireel.schema.record import Key
from epireel.schema.spans import Array

_TIME = "timestamp_ns"
_EARLIEST, _LATEST = np.iinfo(np.int64).min, np.iinfo(np.int64).max


class SignalWindows:
    """One signal, for the windows of one episode that begin at `starts`."""

    def __init__(
        self, episode: Episode, signal: Signal, skip_bad: SkipBad, last_row: int, starts: Array, edges: Array
    ) -> None:
        self._signal, self._messages = signal, messages_of(signal, episode, skip_bad)
        if self._messages:
            self._zeros_ns = episode.steady_times()[starts]
            places = self._messages.times_ns.searchsorted(spans_ns(signal, episode, last_row, starts, edges))
            if len(starts) > 1:  # it may stay open for a long time, so it keeps only its part of the signal
                self._messages, places = self._messages.part(places.min(), places.max()), places - places.min()
            self._places = places.tolist()

    def add(self, sample: dict[str, Any], number: int) -> None:
        name, count, messages = self._signal.name, self._signal.count, self._messages
        first, stop = self._places[number] if messages else (0, 0)
        held = max(stop - first, 0)
        for column, key in self._signal.columns:
            sample[f"{name}.{column}"] = values = np.zeros((count, *key.shape), key.dtype)
            if messages and held:
                values[:held] = messages.values[column][first:stop]
        sample[f"{name}_seconds"] = seconds = np.zeros(count, np.float32)
        sample[f"{name}_mask"] = mask = np.zeros(count, bool)
        if messages and held:
            seconds[:held], mask[:held] = (messages.times_ns[first:stop] - self._zeros_ns[number]) / 1e9, True
        if self._signal.optional:
            sample[f"{name}_present"] = messages is not None


@dataclass(frozen=True)
class Messages:
    """One signal of one episode, in time order."""

    times_ns: Array
    keys: dict[str, Key | None]
    """None for a column that is not numbers of one shape."""
    values: dict[str, Array]

    @classmethod
    def read(cls, episode: Episode, name: str, skip_bad: SkipBad) -> Self:
        table = episode.signal(name)
        if _TIME not in table.column_names or not pa.types.is_integer(table[_TIME].type) or table[_TIME].null_count:
            raise UsageError(
                f"The signal {name} of {episode.id} lacks {_TIME}, so its messages cannot be put into windows."
            )
        times = table[_TIME].to_numpy().astype(np.int64)
        order = np.argsort(times, kind="stable")
        if skip_bad:
            bad = spans.merge(time_of_rows(episode, skipped_rows(episode, skip_bad)[0]))
            order = order[bad.ravel().searchsorted(times[order], side="right") % 2 == 0]
        keys = {
            column: columns.key_of(table[column], is_time="time" in column.lower() or "stamp" in column.lower())
            for column in table.column_names
            if column != _TIME
        }
        values = {each: columns.to_numpy(table[each], key.shape, key.dtype)[order] for each, key in keys.items() if key}
        return cls(times[order], keys, values)

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes + 500 for each in (self.times_ns, *self.values.values()))

    def part(self, first: int, stop: int) -> "Messages":
        values = {name: each[first:stop].copy() for name, each in self.values.items()}
        return Messages(self.times_ns[first:stop].copy(), self.keys, values)


def messages_of(signal: Signal, episode: Episode, skip_bad: SkipBad) -> Messages | None:
    def load() -> Messages | None:
        return Messages.read(episode, signal.name, skip_bad) if signal.name in episode.record.signals else None

    found = episode.cached(("signal", signal.name, skip_bad), load, lambda found: found.nbytes if found else 500)
    if found is None and not signal.optional:
        raise UnknownKeyError(
            f"{episode.id} has no signal {signal.name!r}. {suggest(signal.name, episode.record.signals)} If other "
            "episodes have it, name it in optional=."
        )
    return found


def spans_ns(signal: Signal, episode: Episode, last_row: int, starts: Array, edges: Array) -> Array:
    """The start and stop time of each window's messages, clipped to its edges."""
    times = episode.steady_times()
    if signal.span_ns is None:
        last = starts + last_row
        return np.stack([times[starts], times[last] + Clock.of(episode).durations_ns(last)], axis=1)
    limits = time_of_rows(episode, edges)
    return np.asarray(np.minimum(np.maximum(times[starts][:, None] + signal.span_ns, limits[:, :1]), limits[:, 1:]))


def time_of_rows(episode: Episode, intervals: Array) -> Array:
    """Intervals of rows as intervals of time. The first row has no start, and the last has no end."""
    times = episode.steady_times().take(intervals, mode="clip")
    times[intervals == 0], times[intervals == episode.frames] = _EARLIEST, _LATEST
    return np.asarray(times)
