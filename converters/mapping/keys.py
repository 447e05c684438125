"""The keys that an episode offers to a mapping, under the names that `epireel inspect` prints.

A key is a stream, the state, the action, a column, or `<signal>/<column>`. The source's own name for it works too.
A signal's columns that start alike, such as `pose.position.x`, `.y` and `.z`, are also one key: `pose.position`.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa

from epireel.converters.mapping.resampling import Samples
from epireel.converters.mapping.rules import VECTORS, MisfitError
from epireel.converters.writing.draft import Draft, is_timed
from epireel.schema import columns, spans
from epireel.schema.errors import suggest
from epireel.schema.record import SOURCE_ROWS, Span, bounds, doubted_stream
from epireel.schema.spaces import declared_names
from epireel.schema.spans import Array
from epireel.schema.times import without_strays

NOT_FINITE, STATE_GAP = "state_not_finite", "state_gap"
_TIME = "timestamp_ns"


@dataclass(frozen=True)
class Column:
    """A value for each row, or for each message of a signal."""

    name: str
    """In its table."""
    values: pa.ChunkedArray
    times: Array
    signal: str | None = None
    names: list[str] | None = None
    """Those of its elements, where a signal gives them. An element is then null in a message that is not about it."""

    @property
    def is_text(self) -> bool:
        kind = self.values.type.value_type if pa.types.is_dictionary(self.values.type) else self.values.type
        return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


@dataclass(frozen=True)
class Numbers:
    """A key as vectors."""

    column: Column
    samples: Samples
    names: list[str]
    own_names: list[str]
    """Those that its dataset declares, where `names` are others."""
    units: list[str]
    absent: Array
    """For each element, whether the episode lacks it."""

    def by_sender(self, chosen: list[int]) -> Iterator[tuple[list[int], Samples]]:
        """Places among `chosen`, with the messages that have those elements. An arm and its gripper may take turns."""
        samples = self.samples.elements(chosen)
        if self.column.names is None:
            yield list(range(len(chosen))), samples
            return
        lists = self.column.values.combine_chunks()
        is_sent = np.zeros(self.samples.values.shape, bool)
        has_list = lists.is_valid().to_numpy(zero_copy_only=False)
        is_sent[has_list] = lists.flatten().is_valid().to_numpy(zero_copy_only=False).reshape(-1, len(self.names))
        for _, group in groupby(range(len(chosen)), lambda place: is_sent[:, chosen[place]].tobytes()):
            places = list(group)
            own, sent = samples.elements(places), is_sent[:, chosen[places[0]]]
            yield places, Samples(own.times[sent], own.values[sent], own.valid[sent], own.is_bad[sent], True)


class Keys:
    def __init__(self, draft: Draft, marks: Sequence[Span] = (), texts: Sequence[Span] = ()) -> None:
        """For an episode of a store, `marks` are its further bad rows, and `texts` the user's spans."""
        self.draft, self._marks, self.spans = draft, marks, list(texts)
        self._numbers: dict[str, Numbers | None] = {}

    @cached_property
    def steady_times(self) -> Array:
        return without_strays(self.draft.table[_TIME].to_numpy())

    @cached_property
    def is_bad(self) -> Array:
        """But for a doubtful pairing, which is about pictures alone, and for what spoils only some elements."""
        findings = [s for s in self.draft.description.findings if s.reason not in (NOT_FINITE, STATE_GAP)]
        findings = [s for s in findings if not doubted_stream(s)]
        return spans.to_mask(bounds([*findings, *self._marks]), len(self.draft.table))

    @cached_property
    def columns(self) -> dict[str, Column]:
        draft, original = self.draft, self.draft.description.original_keys
        ours = {*columns.COMMON.names, *map(columns.source_index, draft.streams)}
        names = [name for name in VECTORS if draft.keys[name].shape != (0,)]
        names += [name for name in draft.table.column_names if name not in ours]
        found = {name: Column(name, draft.table[name], self.steady_times) for name in names}
        clocks = {SOURCE_ROWS, *(stream.clock for stream in draft.streams.values())}
        for signal, table in draft.signals.items():
            if signal not in clocks and is_timed(table):
                table = table.filter(table[_TIME].is_valid()) if table[_TIME].null_count else table
                table = table if (np.diff(table[_TIME].to_numpy()) >= 0).all() else table.sort_by(_TIME)
                times = table[_TIME].to_numpy().astype(np.int64)
                leaves = _flattened(table.drop_columns(_TIME))
                for field, values in zip(leaves.schema, leaves.columns, strict=True):
                    column = Column(field.name, values, times, signal, _element_names(field))
                    found.setdefault(f"{original.get(signal, signal)}/{field.name}", column)
        return found

    @cached_property
    def _aliases(self) -> dict[str, str]:
        aliases = {old: new for new, old in self.draft.description.original_keys.items() if new in self.columns}
        for key, column in self.columns.items():
            for prefix in (f"{column.signal}/", f"{column.signal}.", f"/{column.signal}/") if column.signal else ():
                aliases[prefix + column.name] = key
        return aliases | {key: key for key in self.columns}

    def stream(self, key: str, *path: str | int) -> str:
        """Its name in the episode. `path` is where the rule names it."""
        streams, original = self.draft.streams, self.draft.description.original_keys
        if (name := key if key in streams else next((s for s in streams if original.get(s) == key), None)) is None:
            raise MisfitError(f"there is no stream {key!r}. {suggest(key, streams)}", *path)
        return name

    def has(self, key: str) -> bool:
        return key in self._aliases or len(self._members(key)) > 1

    def _members(self, key: str) -> dict[str, Column]:
        """The single numbers of a signal whose keys continue this one, by the rest of their keys."""
        start = f"{key}."
        found = {name: self.columns[own] for name, own in self._aliases.items() if name.startswith(start)}
        return {
            name.removeprefix(start): column
            for name, column in found.items()
            if column.signal and column.name != name.removeprefix(start) and _is_number(column.values.type)
        }

    def _joined(self, key: str) -> Column:
        first, *_ = (members := self._members(key)).values()
        values = np.stack([columns.to_numpy(each.values, (), "float64") for each in members.values()], axis=1)
        name = first.name.removesuffix(f".{next(iter(members))}")
        return Column(name, pa.chunked_array([columns.from_numpy(values)]), first.times, first.signal, list(members))

    def column(self, key: str, *path: str | int) -> Column:
        if not self.has(key):
            raise MisfitError(f"there is no key {key!r}. {suggest(key, self.columns)}", *path)
        return self.columns[self._aliases[key]] if key in self._aliases else self._joined(key)

    def numbers(self, key: str, *path: str | int) -> Numbers:
        column = self.column(key, *path)
        numbers = self.numbers_if_any(self._aliases[key]) if key in self._aliases else self._as_numbers(key, column)
        if numbers is None:
            raise MisfitError(f"{key} is not numbers of one shape, but {column.values.type}.", *path)
        return numbers

    def numbers_if_any(self, key: str) -> Numbers | None:
        """For one of `columns`."""
        if key not in self._numbers:
            self._numbers[key] = self._as_numbers(key, self.columns[key])
        return self._numbers[key]

    def _as_numbers(self, key: str, column: Column) -> Numbers | None:
        description, is_signal = self.draft.description, column.signal is not None
        kind = columns.key_of(column.values) if is_signal else self.draft.keys.get(key)
        if kind is None or not (width := int(np.prod(kind.shape))):
            return None
        values = columns.to_numpy(column.values, kind.shape, "float64").reshape(-1, width)
        valid, absent = np.isfinite(values), np.zeros(width, bool)
        original = description.original_keys.get(key, None if key in VECTORS else key)
        feature: Any = description.features.get(original or "")
        declared = declared_names(feature.get("names"), width) if isinstance(feature, dict) else None
        declared = declared or declared_names(column.names, width)
        stem = (original or key).lstrip("/")
        names, units = declared or ([stem] if width == 1 else [f"{stem}_{n}" for n in range(width)]), [""] * width
        if key in VECTORS:
            vector = getattr(description, key)
            names, units, absent = vector.names, vector.units or units, self._absent(key, values)
            valid &= self._valid(key).reshape(len(values), -1) & ~absent
        is_bad = np.zeros(len(values), bool) if is_signal else self.is_bad
        samples = Samples(column.times, values, valid, is_bad, is_signal)
        return Numbers(column, samples, names, declared or names, units, absent)

    def _valid(self, vector: str) -> Array:
        name = f"{vector}_valid"
        return columns.to_numpy(self.draft.table[name], self.draft.keys[name].shape, "bool")

    def _absent(self, vector: str, values: Array) -> Array:
        """A source gives a missing arm as a state that is never valid, and as zeros in the action of the same name."""
        description = self.draft.description
        absent = np.isin(np.arange(values.shape[1]), description.absent.get(vector, []))
        never_valid = np.asarray(~self._valid("state").any(axis=0))
        if vector == "state":
            return np.asarray(absent | never_valid)
        lacking = {name for name, lacks in zip(description.state.names, never_valid, strict=True) if lacks}
        is_zero = np.asarray(~np.nan_to_num(values).any(axis=0))
        return np.asarray(absent | (is_zero & np.isin(description.action.names, list(lacking))))


def _is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_floating(kind) or pa.types.is_integer(kind))


def _element_names(field: pa.Field) -> list[str] | None:
    names = (field.metadata or {}).get(b"element_names")
    return json.loads(names) if names and columns.is_list(field.type) else None


def _flattened(table: pa.Table) -> pa.Table:
    """With a struct's members as `pose.position.x`."""
    while any(pa.types.is_struct(field.type) and field.type.num_fields for field in table.schema):
        table = table.flatten()
    return table
