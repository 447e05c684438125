"""Signals at their own rate, cut to windows and filled up to one length."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import EllipsisType
from typing import Any, Self

import numpy as np
import pyarrow as pa

from epireel.common.text import as_list
from epireel.readers.episode import Episode
from epireel.readers.windows.outputs import SIGNAL, Output
from epireel.readers.windows.rows import Clock, SkipBad, nanoseconds, skipped_rows
from epireel.schema import columns, spans
from epireel.schema.errors import UnknownKeyError, UsageError, suggest
from epireel.schema.record import Key
from epireel.schema.spans import Array

Signals = str | Iterable[str] | Mapping[str, EllipsisType | Sequence[float]] | None

_TIME = "timestamp_ns"
_EARLIEST, _LATEST = np.iinfo(np.int64).min, np.iinfo(np.int64).max


@dataclass(frozen=True)
class Signal:
    name: str
    span_ns: tuple[int, ...] | None
    """From the window's first row, and half-open. None is the window's own span."""
    optional: bool
    count: int = 1
    """The most messages that a window holds."""
    columns: tuple[tuple[str, Key], ...] = ()

    @property
    def outputs(self) -> list[Output]:
        keys = {f"{self.name}.{name}": Key(SIGNAL, key.shape, key.dtype) for name, key in self.columns}
        keys |= {f"{self.name}_seconds": Key(SIGNAL, (), "float32"), f"{self.name}_mask": Key(SIGNAL, (), "bool")}
        outputs = [Output(name, (), key, (0,) * self.count, companion=True) for name, key in keys.items()]
        return (
            outputs
            + [Output(f"{self.name}_present", (), Key(SIGNAL, (), "bool"), (0,), companion=True)] * self.optional
        )

    def messages(self, data: Episode, skip_bad: SkipBad) -> "Messages | None":
        def load() -> Messages | None:
            return Messages.read(data, self.name, skip_bad) if self.name in data.record.signals else None

        found = data.cached(("signal", self.name, skip_bad), load, lambda found: found.nbytes if found else 500)
        if found is None and not self.optional:
            raise UnknownKeyError(
                f"{data.id} has no signal {self.name!r}. {suggest(self.name, data.record.signals)} If other episodes "
                "have it, name it in optional=."
            )
        return found

    def spans_ns(self, data: Episode, last_row: int, starts: Array, edges: Array) -> Array:
        """The time that each window takes of it, which ends at its edges."""
        times = data.steady_times()
        if self.span_ns is None:
            last = starts + last_row
            return np.stack([times[starts], times[last] + Clock.of(data).lasts_ns(last)], axis=1)
        limits = time_of_rows(data, edges)
        return np.asarray(np.minimum(np.maximum(times[starts][:, None] + self.span_ns, limits[:, :1]), limits[:, 1:]))

    def settled(self, count: int, found: list[dict[str, Key | None]]) -> tuple[Self, list[str]]:
        """With the columns that are numbers of one shape in every episode, and the names of the others."""
        shared, left_out = [], []
        for name in dict.fromkeys(name for keys in found for name in keys):
            keys = [key for each in found if (key := each.get(name))]
            if len(keys) < len(found) or len({key.shape for key in keys}) > 1:
                left_out.append(f"{self.name}.{name}")
                continue
            # JSON does not tell 0 from 0.0, so a column of floats may be whole numbers in one episode.
            dtypes = {key.dtype for key in keys}
            dtype = "float32" if "float32" in dtypes else np.result_type(*dtypes).name
            shared.append((name, Key(SIGNAL, keys[0].shape, dtype)))
        return replace(self, count=max(count, 1), columns=tuple(shared)), left_out


def checked_signals(signals: Signals, optional: list[str]) -> tuple[Signal, ...]:
    if not isinstance(signals, Iterable | None):
        raise UsageError('signals goes by name, as in signals={"left_joint_state": ...}.')
    asked = signals if isinstance(signals, Mapping) else dict.fromkeys(as_list(signals or ()), ...)
    checked = []
    for name, span in asked.items():
        what, example = f"signals[{name!r}]", "... for the window's own span, or (start, stop) such as (-0.1, 0)"
        span_ns = None if span is ... else nanoseconds(what, span, example)
        if not isinstance(name, str) or (span_ns and (len(span_ns) != 2 or span_ns[0] >= span_ns[1])):
            raise UsageError(f"{what} must be {example}, not {span!r}.")
        checked.append(Signal(name, span_ns, name in optional))
    return tuple(checked)


def time_of_rows(data: Episode, intervals: Array) -> Array:
    """A message belongs to the last row at or before it, and the earliest ones to the first row."""
    times = data.steady_times().take(intervals, mode="clip")
    times[intervals == 0], times[intervals == data.frames] = _EARLIEST, _LATEST
    return np.asarray(times)


@dataclass(frozen=True)
class Messages:
    """One signal of one episode, in time order."""

    times_ns: Array
    keys: dict[str, Key | None]
    """None for a column that is not numbers of one shape."""
    values: dict[str, Array]

    @classmethod
    def read(cls, data: Episode, name: str, skip_bad: SkipBad) -> Self:
        table = data.signal(name)
        if _TIME not in table.column_names or not pa.types.is_integer(table[_TIME].type) or table[_TIME].null_count:
            raise UsageError(f"The signal {name} of {data.id} lacks {_TIME}, so no window can place its messages.")
        times = table[_TIME].to_numpy().astype(np.int64)
        order = np.argsort(times, kind="stable")
        if skip_bad:
            bad = spans.merge(time_of_rows(data, skipped_rows(data, skip_bad)[0]))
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


class SignalWindows:
    """One signal, for the windows of one episode that begin at `starts`."""

    def __init__(
        self, data: Episode, signal: Signal, skip_bad: SkipBad, last_row: int, starts: Array, edges: Array
    ) -> None:
        self._signal, self._messages = signal, signal.messages(data, skip_bad)
        if self._messages:
            self._zeros_ns = data.steady_times()[starts]
            places = self._messages.times_ns.searchsorted(signal.spans_ns(data, last_row, starts, edges))
            if len(starts) > 1:  # it may stay open for long, and must not hold the whole signal meanwhile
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
