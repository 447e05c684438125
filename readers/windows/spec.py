"""A request for windows, checked once."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import pyarrow as pa

from ...schema import limits
from ...schema.errors import UsageError, whole_number
from ..filters import as_list
from .outputs import Keys, Output, settle_outputs

Transform = Callable[[dict[str, Any]], Any]


@dataclass(frozen=True)
class WindowSpec:
    length: int
    stride: int
    step: int
    mode: str
    skip_bad: bool
    fast_color: bool
    outputs: tuple[Output, ...]
    left_out: tuple[str, ...]
    names_keys: bool
    transform: Transform | None = None

    @classmethod
    def checked(
        cls,
        table: pa.Table,
        length: int,
        stride: int,
        step: int | None,
        mode: str,
        skip_bad: bool,
        keys: Keys,
        *,
        offsets: Mapping[str, Iterable[int]] | None = None,
        optional: str | Sequence[str] = (),
        pad_to: Mapping[str, int] | None = None,
        size: tuple[int, int] | None = None,
        fast_color: bool = False,
        transform: Transform | None = None,
    ) -> Self:
        if mode not in ("segment", "window"):
            raise UsageError(f'mode must be "segment" or "window", not {mode!r}.')
        if not isinstance(offsets or {}, Mapping) or not isinstance(pad_to or {}, Mapping):
            raise UsageError('offsets and pad_to go by key, as in offsets={"action": range(16)}.')
        if transform is not None and not callable(transform):
            raise UsageError(f"transform must be a function of one sample, not a {type(transform).__name__}.")
        length, stride = whole_number("length", length), whole_number("stride", stride)
        step = length if step is None else whole_number("step", step)
        if max(length * stride, step) > limits.ROWS:
            raise UsageError(f"A window's span and step must be at most {limits.ROWS:,} rows, the longest episode.")
        size = None if size is None else limits.picture_size("size", size)
        outputs, left_out = settle_outputs(table, keys, offsets or {}, as_list(optional), pad_to or {}, size)
        return cls(
            length, stride, step, mode, bool(skip_bad), bool(fast_color), outputs, left_out, keys is not None, transform
        )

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
