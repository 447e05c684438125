"""A request for windows, and what a sample holds. It is checked once against the catalog, before anything is read."""

import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from types import EllipsisType
from typing import Any, Self

import msgspec
import numpy as np
import pyarrow as pa

from epireel.common.text import as_list
from epireel.readers.filters import bad_reasons, has_key, layouts
from epireel.schema import limits
from epireel.schema.columns import SPAN
from epireel.schema.conditions import scalar_fields
from epireel.schema.errors import UnknownKeyError, UsageError, suggest, whole_number
from epireel.schema.record import Key

Transform = Callable[..., Any]
Keys = str | Iterable[str] | Mapping[str, str | Sequence[str]] | None
Signals = str | Iterable[str] | Mapping[str, EllipsisType | Sequence[float]] | None
SkipBad = bool | frozenset[str]
"""All bad rows or none, or those with these reasons."""

_START = "frame_start"
ALWAYS = ("episode", _START)
FIELD = "field"
SIGNAL = "signal"
"""FIELD and SIGNAL are kinds of Key that only samples have."""
MOST_SECONDS = 3600


@dataclass(frozen=True)
class Output:
    """One entry of a sample."""

    name: str
    choices: tuple[str, ...]
    """The keys that can fill it. An episode gives the first that it has."""
    key: Key = Key(FIELD, (), "")  # noqa: RUF009 (it is frozen)
    """What one row of it holds in a sample."""
    offsets: tuple[int, ...] | None = None
    """With `offsets_ns`, the rows differ from window to window, and these only bound them."""
    optional: bool = False
    width: int | None = None
    companion: bool = False
    """It uses the masks of another output, and has none of its own."""
    offsets_ns: tuple[int, ...] | None = None
    is_shared: bool = False
    """It is a vector that robots share, so an episode may lack some of its elements."""

    def chosen(self, keys: dict[str, Key]) -> str | None:
        return next((name for name in self.choices if (has_key(keys, name) if self.optional else name in keys)), None)

    @property
    def masks(self) -> dict[str, str]:
        has = {"is_pad": self.offsets, "seconds": self.offsets_ns, "present": self.optional}
        has["mask"] = bool(self.width or self.is_shared)
        return {} if self.companion else {kind: f"{self.name}_{kind}" for kind, is_wanted in has.items() if is_wanted}


@dataclass(frozen=True)
class Signal:
    """A signal that is asked for. `count` and `columns` are known only after a scan of the episodes."""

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
        if self.optional:
            outputs.append(Output(f"{self.name}_present", (), Key(SIGNAL, (), "bool"), (0,), companion=True))
        return outputs

    def with_columns(self, count: int, found: list[dict[str, Key | None]]) -> tuple[Self, list[str]]:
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


@dataclass(frozen=True)
class WindowSpec:
    """The arguments of `Store.windows`, checked. `left_out` has the keys that the episodes do not share."""

    length: int
    stride: int
    step: int
    mode: str
    skip_bad: SkipBad
    fast_color: bool
    outputs: tuple[Output, ...]
    left_out: tuple[str, ...]
    has_named_keys: bool
    transform: Transform | None = None
    signals: tuple[Signal, ...] = ()
    """Their sizes and outputs, and the rows that seconds reach, are filled in when the index scans the tables."""
    seed: int | None = None
    seek_copy: Any = None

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
        seed: int | None = None,
    ) -> Self:
        if mode not in ("segment", "window"):
            raise UsageError(f'mode must be "segment" or "window", not {mode!r}.')
        is_by_key = isinstance(offsets or {}, Mapping) and isinstance(pad_to or {}, Mapping)
        if not is_by_key or not isinstance(seconds, Mapping | None):
            raise UsageError(
                'offsets, seconds and pad_to each take a mapping from keys, as in offsets={"action": range(16)}.'
            )
        if transform is not None and not callable(transform):
            raise UsageError(f"transform must be a function of one sample, not a {type(transform).__name__}.")
        length, stride = whole_number("length", length), whole_number("stride", stride)
        step = length if step is None else whole_number("step", step)
        if max(length * stride, step) > limits.ROWS:
            raise UsageError(f"A window's span and step must be at most {limits.ROWS:,} rows, the longest episode.")
        size = None if size is None else limits.picture_size("size", size)
        asked = _checked_signals(signals, optional := as_list(optional))
        optional = [name for name in optional if name not in {signal.name for signal in asked}]
        outputs, left_out = _resolve_outputs(table, keys, offsets or {}, seconds or {}, optional, pad_to or {}, size)
        skipped, has_keys = _checked_skip_bad(table, skip_bad), keys is not None
        spec = cls(length, stride, step, mode, skipped, bool(fast_color), outputs, left_out, has_keys, transform, asked)
        if seed is not None and not spec.takes_rng:
            raise UsageError("seed is for a transform that takes a generator, as in `def augment(sample, rng)`.")
        return spec if seed is None else replace(spec, seed=whole_number("seed", seed, 0))

    @cached_property
    def takes_rng(self) -> bool:
        with suppress(ValueError, KeyError):  # a built-in function may have no signature
            parameters = inspect.signature(self.transform).parameters if self.transform else {}
            return parameters["rng"].default is inspect.Parameter.empty and next(iter(parameters)) != "rng"
        return False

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
        """Whether it measures time in rows, so that the time which a window spans depends on the episode's rate."""
        by_rows = [each for each in self.outputs if each.key.kind not in (FIELD, SIGNAL) and not each.offsets_ns]
        own_span = self.length > 1 and any(signal.span_ns is None for signal in self.signals)
        return own_span or any(any(self.rows_of(output)) for output in by_rows)

    @cached_property
    def plans(self) -> dict[str, Any]:
        """A cache for the sample reader: its plan for each layout."""
        return {}


class ClashError(UsageError):
    """Episodes hold a key in different shapes or spaces."""

    def __init__(self, message: str, difference: str = "", column: str = "") -> None:
        super().__init__(message)
        self.difference, self.column = difference, column


class Layouts:
    """The distinct sets of keys in a catalog. `resolve` finds the one shape and type that an output has in all."""

    def __init__(self, table: pa.Table, size: tuple[int, int] | None) -> None:
        self._table, self._size = table, size
        self.distinct, self._which = layouts(table)
        self.names = list(dict.fromkeys(name for keys in self.distinct for name in keys))
        self._fields = {*scalar_fields(table), SPAN} - set(self.names)

    def resolve(self, output: Output) -> Output:
        if len(output.choices) == 1 and output.choices[0] in self._fields:
            return self._field(output)
        if not self.distinct:
            return replace(output, key=Key("column", (), "float32"))
        if not any(name in self.names for name in output.choices):
            wrong, known = output.choices[0], [*self.names, "task", "outcome", "is_robot"]
            raise UnknownKeyError(f"No chosen episode has the key {wrong!r}. {suggest(wrong, known)}")
        found: dict[Key, int] = {}
        for number, keys in enumerate(self.distinct):
            if name := output.chosen(keys):
                found.setdefault(self._in_sample(output, keys[name]), number)
            elif not output.optional:
                raise UsageError(
                    f"{self._example(number)} has no {' or '.join(output.choices)}. Choose episodes with "
                    f"store.select(has=[{output.choices[0]!r}]), or name {output.name!r} in optional=."
                )
        # An empty action column has no space, and goes with any of its shape.
        spaced = {key: number for key, number in found.items() if key.space}
        if "action" in output.choices and len({key.shape for key in found}) == 1:
            found = spaced or found
        if len(found) > 1:
            raise self._clash(output, found)
        own = [keys[name] for keys in self.distinct for name in output.choices if name in keys]
        key = next(iter(found)) if found else self._in_sample(output, own[0])
        return replace(output, key=key, is_shared=any(each.absent is not None for each in own))

    def _field(self, output: Output) -> Output:
        name = output.choices[0]
        if output.offsets or output.width:
            raise UsageError(f"{output.name} is a catalog field, so it takes no offsets or padding.")
        if name != SPAN and (column := self._table[name]).null_count and column.type != "string":
            raise UsageError(
                f"{name} is a catalog field, and must be known for every episode. Choose those that have it with "
                f"store.select(pc.field({name!r}).is_valid())."
            )
        return replace(output, optional=False)

    def _in_sample(self, output: Output, key: Key) -> Key:
        if output.width is not None:
            if key.is_picture or len(key.shape) != 1 or key.shape[0] > output.width:
                raise UsageError(f"{output.name} has shape {key.shape}, so it cannot be padded to {output.width}.")
            return Key(key.kind, (output.width,), key.dtype)
        if key.is_picture:
            kind = key.kind if key.is_16_bit else "rgb"
            return Key(kind, (*(self._size or key.shape[:2]), *key.shape[2:]), key.dtype)
        return msgspec.structs.replace(key, absent=None)

    def _clash(self, output: Output, found: dict[Key, int]) -> UsageError:
        held = "; ".join(
            f"{key.shape} {key.dtype}{f' in {key.space}' if key.space else ''} in {self._example(number)}"
            for key, number in list(found.items())[:3]
        )
        way = "give size=(H, W)" if next(iter(found)).is_picture else f"give pad_to={{{output.name!r}: WIDTH}}"
        column = f"{output.choices[0]}_space" if output.choices[0] in ("state", "action") else "source"
        unify = " A mapping can give them one layout." if column != "source" else ""
        difference = f"{output.name} differs between episodes: {held}."
        return ClashError(f"{difference} Use store.select({column}=...), or {way}.{unify}", difference, column)

    def _example(self, layout: int) -> str:
        return str(self._table["id"][int(np.argmax(self._which == layout))].as_py())


def _resolve_outputs(
    table: pa.Table,
    keys: Keys,
    offsets: Mapping[str, Iterable[int]],
    seconds: Mapping[str, Iterable[float]],
    optional: list[str],
    pad_to: Mapping[str, int],
    size: tuple[int, int] | None,
) -> tuple[tuple[Output, ...], tuple[str, ...]]:
    """The outputs, and with `keys=None` the names that were left out."""
    known = Layouts(table, size)
    asked = (
        keys if isinstance(keys, Mapping) else {name: name for name in (known.names if keys is None else as_list(keys))}
    )
    wanted = {name: Output(name, tuple(as_list(choices))) for name, choices in asked.items() if name not in ALWAYS}
    if _START in asked and _START in known.names:
        message = f'{_START} is the first row of a window. For the column of that name: keys={{"other": "{_START}"}}.'
        warnings.warn(message, stacklevel=4)
    for argument, names in (("offsets", offsets), ("seconds", seconds), ("optional", optional), ("pad_to", pad_to)):
        for name in names:
            if name not in wanted:
                raise UnknownKeyError(f"{argument} names {name!r}, which is not in keys. {suggest(name, wanted)}")
    for name, output in list(wanted.items()):
        if not output.choices:
            raise UsageError(f"keys has an empty list for {name!r}. Give it at least one key.")
        output = with_offsets(output, offsets.get(name), seconds.get(name)) if name in {*offsets, *seconds} else output
        width = whole_number(f"pad_to[{name!r}]", pad_to[name]) if name in pad_to else None
        if width and width > limits.TABLE_BYTES // 4:
            raise UsageError(f"pad_to[{name!r}] would make one row larger than {limits.TABLE_BYTES >> 30} GiB.")
        wanted[name] = replace(output, optional=name in optional, width=width)
    _add_companions(wanted, {*offsets, *seconds, *optional, *pad_to})
    outputs, left_out = [], []
    for name, output in wanted.items():
        if output.choices == (name,) and name not in known.names and _is_mask_of(name, wanted, known):
            continue  # it comes with its vector
        try:
            outputs.append(known.resolve(output))
        except UsageError:
            if keys is not None or output.masks:
                raise
            left_out.append(name)
    require_distinct_names(outputs)
    return tuple(outputs), tuple(left_out)


def _is_mask_of(name: str, wanted: dict[str, Output], known: Layouts) -> bool:
    vector = wanted.get(name.removesuffix("_mask")) if name.endswith("_mask") else None
    return vector is not None and name in known.resolve(vector).masks.values()


def require_distinct_names(outputs: list[Output]) -> None:
    names = [name for output in outputs for name in (output.name, *output.masks.values())]
    if len(set(names)) < len(names):
        raise UsageError(
            f"A key has the same name as the mask of another key: {', '.join(names)}. Rename it through keys={{...}}."
        )


def with_offsets(output: Output, rows: Any, seconds: Any) -> Output:
    if seconds is None:
        return replace(output, offsets=_checked_offsets(output.name, rows))
    if rows is not None:
        raise UsageError(f"{output.name} has both offsets and seconds. Give one of them.")
    times = _nanoseconds(f"seconds[{output.name!r}]", seconds, "a list of seconds, such as [-0.1, 0]")
    return replace(output, offsets=(0,) * len(times), offsets_ns=times)


def _add_companions(wanted: dict[str, Output], shaped: set[str]) -> None:
    """Add `action_valid` to `action`. Validity flags take the rows of their values, and `state_valid` the width too."""
    for name, output in list(wanted.items()):
        flags = f"{name}_valid"
        if output.choices == ("action",) or (output.choices == ("state",) and flags in wanted):
            choices = (f"{output.choices[0]}_valid",)
            if flags not in shaped and (flags not in wanted or wanted[flags].choices == choices):
                width = output.width if output.choices == ("state",) else None
                wanted[flags] = replace(
                    output, name=flags, choices=choices, optional=False, width=width, companion=True
                )


def _checked_offsets(name: str, offsets: Iterable[int]) -> tuple[int, ...]:
    values = np.asarray(limits.listed(f"offsets[{name!r}]", offsets))
    if values.ndim != 1 or not len(values) or values.dtype.kind not in "iu" or np.abs(values).max() > limits.ROWS:
        raise UsageError(f"offsets[{name!r}] must be a list of whole numbers of rows, such as [-1, 0] or range(16).")
    return tuple(values.tolist())


def _nanoseconds(name: str, seconds: Any, example: str) -> tuple[int, ...]:
    """An argument that must be a list of seconds."""
    values = np.asarray(limits.listed(name, seconds), object)
    are_numbers = all(isinstance(each, int | float | np.integer | np.floating) for each in values.flat)
    if values.ndim != 1 or not len(values) or not are_numbers or not all(abs(each) <= MOST_SECONDS for each in values):
        raise UsageError(f"{name} must be {example}, and at most {MOST_SECONDS} seconds from the window's first row.")
    return tuple(round(float(each) * 1e9) for each in values)


def _checked_signals(signals: Signals, optional: list[str]) -> tuple[Signal, ...]:
    if not isinstance(signals, Iterable | None):
        raise UsageError('signals takes names, or a mapping such as signals={"left_joint_state": ...}.')
    asked = signals if isinstance(signals, Mapping) else dict.fromkeys(as_list(signals or ()), ...)
    checked = []
    for name, span in asked.items():
        what, example = f"signals[{name!r}]", "... for the window's own span, or (start, stop) such as (-0.1, 0)"
        span_ns = None if span is ... else _nanoseconds(what, span, example)
        if not isinstance(name, str) or (span_ns and (len(span_ns) != 2 or span_ns[0] >= span_ns[1])):
            raise UsageError(f"{what} must be {example}, not {span!r}.")
        checked.append(Signal(name, span_ns, name in optional))
    return tuple(checked)


def _checked_skip_bad(table: pa.Table, asked: Any) -> SkipBad:
    """A check's name means its reasons on every key, so `black` includes `black:camera_top`."""
    if not isinstance(asked, Iterable) or getattr(asked, "ndim", 1) == 0:
        return bool(asked)
    names = as_list(asked)
    if not all(isinstance(name, str) for name in names):
        raise UsageError(f'skip_bad must be True, False or a list of reasons, such as ["black"], not {asked!r:.200}.')
    known, reasons = sorted(set(bad_reasons(table))), set()
    for name in names:
        reasons |= (found := {reason for reason in known if name in (reason, reason.partition(":")[0])})
        if not found:  # no error, since a reason may well be absent from one side of a split
            warnings.warn(f"No chosen episode has bad rows for {name!r}. {suggest(name, known)}", stacklevel=4)
    return frozenset(reasons)
