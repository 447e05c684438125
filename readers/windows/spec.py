"""A request for windows, checked once."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import pyarrow as pa

from epireel.common.text import as_list
from epireel.readers.windows.outputs import FIELD, SIGNAL, Keys, Output, settle_outputs
from epireel.readers.windows.rows import SkipBad, checked_skip_bad
from epireel.readers.windows.signals import Signal, Signals, checked_signals
from epireel.schema import limits
from epireel.schema.errors import UsageError, whole_number

Transform = Callable[[dict[str, Any]], Any]


@dataclass(frozen=True)
class WindowSpec:
    length: int
    stride: int
    step: int
    mode: str
    skip_bad: SkipBad
    fast_color: bool
    outputs: tuple[Output, ...]
    left_out: tuple[str, ...]
    names_keys: bool
    transform: Transform | None = None
    signals: tuple[Signal, ...] = ()
    """Their sizes and outputs, and the reach of seconds, are known once a Windows has surveyed the episodes."""

    @classmethod
    def checked(
        cls,
        table: pa.Table,
        length: int,
        stride: int,
        step: int | None,
        mode: str,
        skip_bad: bool | str | Iterable[str],
        keys: Keys,
        *,
        offsets: Mapping[str, Iterable[int]] | None = None,
        optional: str | Sequence[str] = (),
        pad_to: Mapping[str, int] | None = None,
        size: tuple[int, int] | None = None,
        fast_color: bool = False,
        seconds: Mapping[str, Iterable[float]] | None = None,
        signals: Signals = None,
        transform: Transform | None = None,
    ) -> Self:
        if mode not in ("segment", "window"):
            raise UsageError(f'mode must be "segment" or "window", not {mode!r}.')
        is_by_key = isinstance(offsets or {}, Mapping) and isinstance(pad_to or {}, Mapping)
        if not is_by_key or not isinstance(seconds, Mapping | None):
            raise UsageError('offsets, seconds and pad_to go by key, as in offsets={"action": range(16)}.')
        if transform is not None and not callable(transform):
            raise UsageError(f"transform must be a function of one sample, not a {type(transform).__name__}.")
        length, stride = whole_number("length", length), whole_number("stride", stride)
        step = length if step is None else whole_number("step", step)
        if max(length * stride, step) > limits.ROWS:
            raise UsageError(f"A window's span and step must be at most {limits.ROWS:,} rows, the longest episode.")
        size = None if size is None else limits.picture_size("size", size)
        asked = checked_signals(signals, optional := as_list(optional))
        optional = [name for name in optional if name not in {signal.name for signal in asked}]
        outputs, left_out = settle_outputs(table, keys, offsets or {}, seconds or {}, optional, pad_to or {}, size)
        flags = checked_skip_bad(table, skip_bad), bool(fast_color)
        return cls(length, stride, step, mode, *flags, outputs, left_out, keys is not None, transform, asked)

    @cached_property
    def rows(self) -> tuple[int, ...]:
        """The window's own rows, counted from its first."""
        return tuple(range(0, self.length * self.stride, self.stride))

    def rows_of(self, output: Output) -> tuple[int, ...]:
        return output.offsets or self.rows

    @cached_property
    def reach(self) -> tuple[int, int]:
        """The first and the last row that any key takes."""
        rows = [row for output in self.outputs for row in output.offsets or ()]
        return min([0, *rows]), max([self.rows[-1], *rows])

    @cached_property
    def pictures(self) -> tuple[Output, ...]:
        return tuple(output for output in self.outputs if output.key.is_picture)

    @cached_property
    def timed(self) -> tuple[Output, ...]:
        return tuple(output for output in self.outputs if output.offsets_ns)

    @property
    def counts_rows(self) -> bool:
        """Whether a number of rows stands for a stretch of time, which then depends on an episode's rate."""
        by_rows = [each for each in self.outputs if each.key.kind not in (FIELD, SIGNAL) and not each.offsets_ns]
        own_span = self.length > 1 and any(signal.span_ns is None for signal in self.signals)
        return own_span or any(any(self.rows_of(output)) for output in by_rows)

    @cached_property
    def plans(self) -> dict[str, Any]:
        """What WindowValues has decided, for each layout."""
        return {}
