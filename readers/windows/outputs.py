"""What each sample holds, settled against the catalog before anything is read."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from epireel.common.text import as_list
from epireel.readers.filters import has_key, layouts, scalar_fields
from epireel.readers.windows.rows import nanoseconds
from epireel.schema import limits
from epireel.schema.columns import SPAN
from epireel.schema.errors import UnknownKeyError, UsageError, suggest, whole_number
from epireel.schema.record import Key

Keys = str | Iterable[str] | Mapping[str, str | Sequence[str]] | None

START = "frame_start"
ALWAYS = ("episode", START)
FIELD = "field"
SIGNAL = "signal"


class ClashError(UsageError):
    """Episodes hold a key in different shapes or spaces."""

    def __init__(self, message: str, finding: str = "", column: str = "") -> None:
        super().__init__(message)
        self.finding, self.column = finding, column


@dataclass(frozen=True)
class Output:
    name: str
    choices: tuple[str, ...]
    key: Key = Key(FIELD, (), "")  # noqa: RUF009 (it is frozen)
    """What one row of it holds in a sample."""
    offsets: tuple[int, ...] | None = None
    """With `offsets_ns`, rows differ from window to window, and lie between 0 and the outermost of these."""
    optional: bool = False
    width: int | None = None
    companion: bool = False
    """It follows another output, whose masks speak for it."""
    offsets_ns: tuple[int, ...] | None = None

    def chosen(self, keys: dict[str, Key]) -> str | None:
        return next((name for name in self.choices if (has_key(keys, name) if self.optional else name in keys)), None)

    @property
    def masks(self) -> dict[str, str]:
        has = {"is_pad": self.offsets, "seconds": self.offsets_ns, "present": self.optional, "mask": self.width}
        return {} if self.companion else {kind: f"{self.name}_{kind}" for kind, is_there in has.items() if is_there}


class Layouts:
    def __init__(self, table: pa.Table, size: tuple[int, int] | None) -> None:
        self._table, self._size = table, size
        self.distinct, self._which = layouts(table)
        self.names = list(dict.fromkeys(name for keys in self.distinct for name in keys))
        self._fields = {*scalar_fields(table), SPAN} - set(self.names)

    def settle(self, output: Output) -> Output:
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
        any_key = next(keys[name] for keys in self.distinct for name in output.choices if name in keys)
        return replace(output, key=next(iter(found)) if found else self._in_sample(output, any_key))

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
        return key

    def _clash(self, output: Output, found: dict[Key, int]) -> UsageError:
        held = "; ".join(
            f"{key.shape} {key.dtype}{f' in {key.space}' if key.space else ''} in {self._example(number)}"
            for key, number in list(found.items())[:3]
        )
        way = "give size=(H, W)" if next(iter(found)).is_picture else f"give pad_to={{{output.name!r}: WIDTH}}"
        column = f"{output.choices[0]}_space" if output.choices[0] in ("state", "action") else "source"
        finding = f"{output.name} differs between episodes: {held}."
        return ClashError(f"{finding} Use store.select({column}=...), or {way}.", finding, column)

    def _example(self, layout: int) -> str:
        return str(self._table["id"][int(np.argmax(self._which == layout))].as_py())


def settle_outputs(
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
    if START in asked and START in known.names:
        message = f'{START} is the first row of a window. For the column of that name: keys={{"other": "{START}"}}.'
        warnings.warn(message, stacklevel=4)
    for argument, names in (("offsets", offsets), ("seconds", seconds), ("optional", optional), ("pad_to", pad_to)):
        for name in names:
            if name not in wanted:
                raise UnknownKeyError(f"{argument} names {name!r}, which is not in keys. {suggest(name, wanted)}")
    for name, output in list(wanted.items()):
        if not output.choices:
            raise UsageError(f"keys gives {name!r} nothing to choose from.")
        output = with_offsets(output, offsets.get(name), seconds.get(name)) if name in {*offsets, *seconds} else output
        width = whole_number(f"pad_to[{name!r}]", pad_to[name]) if name in pad_to else None
        if width and width > limits.TABLE_BYTES // 4:
            raise UsageError(f"pad_to[{name!r}] would make one row larger than {limits.TABLE_BYTES >> 30} GiB.")
        wanted[name] = replace(output, optional=name in optional, width=width)
    _add_companions(wanted, {*offsets, *seconds, *optional, *pad_to})
    outputs, left_out = [], []
    for name, output in wanted.items():
        try:
            outputs.append(known.settle(output))
        except UsageError:
            if keys is not None or output.masks:
                raise
            left_out.append(name)
    require_distinct_names(outputs)
    return tuple(outputs), tuple(left_out)


def require_distinct_names(outputs: list[Output]) -> None:
    names = [name for output in outputs for name in (output.name, *output.masks.values())]
    if len(set(names)) < len(names):
        raise UsageError(f"A key has the name of another's mask: {', '.join(names)}. Rename it through keys={{...}}.")


def with_offsets(output: Output, rows: Any, seconds: Any) -> Output:
    if seconds is None:
        return replace(output, offsets=_checked_offsets(output.name, rows))
    if rows is not None:
        raise UsageError(f"{output.name} has both offsets and seconds. Give one of them.")
    times = nanoseconds(f"seconds[{output.name!r}]", seconds, "a list of seconds, such as [-0.1, 0]")
    return replace(output, offsets=(0,) * len(times), offsets_ns=times)


def _add_companions(wanted: dict[str, Output], shaped: set[str]) -> None:
    """`action` brings `action_valid`. Flags of validity follow their values' rows, and state's their width too."""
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
