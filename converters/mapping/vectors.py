"""The state and the action of a mapped episode: their elements, units and rate, and their place in a layout."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

import msgspec
import numpy as np

from epireel.converters.mapping import units
from epireel.converters.mapping.keys import Keys, Numbers
from epireel.converters.mapping.origins import sampled_from, units_of
from epireel.converters.mapping.resampling import Resampled, Samples, quaternions, resample, turn_of
from epireel.converters.mapping.rows import Rows
from epireel.converters.mapping.rules import VECTORS, MisfitError, Part, Rule, digest
from epireel.schema.errors import suggest
from epireel.schema.record import Vector
from epireel.schema.spaces import are_placeholders
from epireel.schema.spans import Array, finite_rows

_QUATERNION = re.compile(r"quat|(^|[_.])q[wxyz]$|orientation[_.][wxyz]$", re.IGNORECASE)


@dataclass(frozen=True)
class MappedVector:
    """For the rows of one cut."""

    values: Array
    valid: Array
    """For each element of each row. An absent one is 0, and not valid."""
    has_sample: Array
    is_finite: Array
    """Whether a row, and every sample that it lies between, has only finite values."""


@dataclass(frozen=True)
class _Run:
    """Neighbouring elements of a part that are resampled together."""

    elements: list[int]
    samples: Samples
    method: str
    turn: float
    signal: str | None
    """The signal from which the source sampled them."""


class VectorMaker:
    """Makes the state or the action for each cut of one recording."""

    def __init__(self, keys: Keys, rule: Rule, name: str, layout: Vector | None, dataset: str) -> None:
        description, given = keys.draft.description, rule.parts(name)
        own: Vector = getattr(description, name)
        parts = given or ([Part(name)] if own.space and own.names else [])
        layout = layout if not parts or parts[0].names else None
        self._parts = [_PartMaker(keys, part, (name, n), layout, rule.fps is not None) for n, part in enumerate(parts)]
        names = [each for part in self._parts for each in part.names]
        lacks = [each for part in self._parts for each in part.absent.tolist()]
        self.is_the_sources = [msgspec.structs.replace(part, resample=None) for part in parts] in ([], [Part(name)])
        if layout:
            self.vector = layout if parts or name == "state" else Vector(None, layout.names, layout.units)
        elif self.is_the_sources:
            self.vector = own
        else:
            found = [each for part in self._parts for each in part.units]
            # Names that only count say nothing, and nor do any without the robot. Then only one dataset is pooled.
            is_known = description.embodiment and all(part.is_named for part in self._parts)
            meaning = [names, found, [part.meaning for part in self._parts], None if is_known else dataset]
            self.vector = Vector(f"{description.source}/{name}-{len(names)}-{digest(meaning)}", names, found)
        self._places = [layout.names.index(each) for each in names] if layout else list(range(len(names)))
        present = {place for place, is_lacking in zip(self._places, lacks, strict=True) if not is_lacking}
        self.absent: list[int] | None = None
        """None unless it is a vector that robots share."""
        if layout or name in description.absent or (any(lacks) and (name == "action" or not self.is_the_sources)):
            self.absent = [place for place in range(len(self.vector.names)) if place not in present]

    @property
    def sums(self) -> bool:
        return any(part.part.resample == "sum" for part in self._parts)

    @property
    def decisions(self) -> dict[str, dict[str, str]]:
        """For the elements where the rule does not show it, the signal that they were taken from, and the method."""
        decided: dict[str, dict[str, str]] = {}
        for part in self._parts:
            for run in part.runs:
                is_special = run.method in ("angle", "slerp") and not part.part.resample
                how = ({"signal": run.signal} if run.signal else {}) | ({"resample": run.method} if is_special else {})
                decided |= {part.names[element]: how for element in run.elements if how}
        return decided

    def make(self, rows: Rows) -> MappedVector:
        shape = (len(rows), len(self.vector.names))
        values, valid, has_sample = np.zeros(shape), np.zeros(shape, bool), np.ones(len(rows), bool)
        if made := [part.make(rows) for part in self._parts]:
            values[:, self._places] = np.hstack([each.values for each in made])
            valid[:, self._places] = np.hstack([each.valid for each in made])
            has_sample = np.all([each.has_sample for each in made], axis=0)
        values[:, self.absent or []] = 0
        with np.errstate(over="ignore"):
            rounded = values.astype(np.float32)
        is_finite = np.all([finite_rows(rounded), *(each.is_finite for each in made)], axis=0)
        return MappedVector(rounded, valid & np.isfinite(rounded), has_sample, is_finite)


class _PartMaker:
    def __init__(self, keys: Keys, part: Part, path: tuple[str, int], layout: Vector | None, has_grid: bool) -> None:
        self.part, self._keys, self._path, self._has_grid = part, keys, path, has_grid
        numbers = keys.numbers(part.key, *path, "from")
        self._numbers = numbers = _as_action(keys, numbers) if path[0] == "action" else numbers
        self._chosen = chosen = list(self._take(numbers))
        if part.names and len(part.names) != len(chosen):
            raise MisfitError(f"{part.key} has {len(chosen)} values, and as has {len(part.names)} names.", *path, "as")
        if part.resample == "slerp" and len(chosen) % 4:
            raise MisfitError(f"slerp takes quaternions of 4 values, not {len(chosen)} values.", *path, "resample")
        self.names = part.names or [numbers.names[each] for each in chosen]
        self.absent = numbers.absent[chosen]
        known = units_of(keys, numbers)
        declared = [known[each] for each in chosen]
        wanted = [layout.units[layout.names.index(name)] if layout else part.unit or "" for name in self.names]
        self._old_units = [part.from_unit or old or new for old, new in zip(declared, wanted, strict=True)]
        self._factors = np.array(list(map(self._factor, self.names, declared, wanted))) * part.scale
        is_scaled = (part.scale, part.offset) != (1, 0)
        self.units = [new or ("" if is_scaled else old) for old, new in zip(declared, wanted, strict=True)]
        self.is_named = any(not are_placeholders(each) for each in (numbers.names, numbers.own_names))
        self.is_named &= len(numbers.names) == 1 or numbers.names[0] != f"{numbers.column.name}_0"
        self.meaning = [[numbers.own_names[each] for each in chosen], None if part.unit else [part.scale, part.offset]]
        """Without a unit to show that two parts mean the same, they must be scaled alike."""

    def _take(self, numbers: Numbers) -> Iterator[int]:
        width, key = len(numbers.names), self.part.key
        # Its own names in another order must not land on each other's values.
        is_reordered = sorted(self.part.names or ()) == sorted(numbers.names) and len(set(numbers.names)) == width
        for place, wanted in enumerate(self.part.take or (self.part.names if is_reordered else None) or range(width)):
            path = (*self._path, "take", place)
            if isinstance(wanted, int):
                if not -width <= wanted < width:
                    raise MisfitError(f"{key} has the positions 0 to {width - 1}, and not {wanted}.", *path)
                yield wanted % width
                continue
            names = numbers.names if wanted in numbers.names else numbers.own_names
            if wanted not in names:
                known = dict.fromkeys([*numbers.names, *numbers.own_names])
                raise MisfitError(f"{key} has no element {wanted!r}. {suggest(wanted, known)}", *path)
            if names.count(wanted) > 1:
                raise MisfitError(f"{key} has several elements called {wanted!r}. Give a position.", *path)
            yield names.index(wanted)

    def _factor(self, name: str, declared: str, wanted: str) -> float:
        """The source may know an element's unit itself. It is then converted too, and must not be contradicted."""
        given, is_scaled = self.part.from_unit, self.part.scale != 1
        if given and declared in units.KNOWN and declared != given:
            raise MisfitError(f"the source has {name} in {declared}, not in {given}.", *self._path, "from_unit")
        if self.part.names and not (wanted or is_scaled) and not units.is_usual(declared):
            message = f"the source has {name} in {declared}, and another robot may not. Give the layout's `unit`."
            raise MisfitError(message, *self._path, "as")
        if given or not wanted or declared not in units.KNOWN:
            return units.factor(given or wanted, wanted) or 1.0
        if (factor := units.factor(declared, wanted)) is None and not is_scaled:
            raise MisfitError(f"the source has {name} in {declared}, which is not {wanted}.", *self._path, "unit")
        return factor or 1.0

    @cached_property
    def runs(self) -> list[_Run]:
        """Empty where the rows are taken as they are."""
        samples, method = self._numbers.samples.elements(self._chosen), self.part.resample
        if not samples.is_signal and not self._has_grid:
            return []
        if samples.is_signal:
            senders = self._numbers.by_sender(self._chosen)
            return [run for elements, own in senders for run in self._by_method(elements, own, None)]
        origins: list[tuple[str, Samples] | None] = [None] * len(self._chosen)
        if self._numbers.column.signal is None and self._numbers.column.name in VECTORS and method != "sum":
            origins = sampled_from(self._keys, samples)
        if method == "slerp" and len({each and each[0] for each in origins}) > 1:
            origins = [None] * len(origins)
        runs: list[_Run] = []
        for signal, group in groupby(range(len(origins)), lambda element: (origins[element] or (None,))[0]):
            elements = list(group)
            found = [each[1] for element in elements if (each := origins[element])]
            own = samples.elements(elements)
            if found:
                values, valid = (np.hstack([getattr(each, name) for each in found]) for name in ("values", "valid"))
                own = replace(found[0], values=values, valid=valid)
            runs += self._by_method(elements, own, signal)
        return runs

    def _by_method(self, elements: list[int], samples: Samples, signal: str | None) -> Iterator[_Run]:
        """By default a line is drawn, unless it would pass through values that the robot never had."""
        given, place = self.part.resample or ("hold" if self._path[0] == "action" else None), 0
        if given and given != "angle":
            yield _Run(elements, samples, given, 0, signal)
            return
        plain, names = [], [self._numbers.names[self._chosen[each]] for each in elements]
        firsts = [] if given else quaternions(samples, [bool(_QUATERNION.search(name)) for name in names])
        while place < len(elements):
            if place in firsts:
                own, method, turn = list(range(place, place + 4)), "slerp", None
            else:
                turn = self._turn(elements[place], samples, place) if given else turn_of(samples, place)
                own, method = [place], "angle" if turn else "linear"
            if method == "linear":
                plain += own
            else:
                yield _Run([elements[each] for each in own], samples.elements(own), method, turn or 0, signal)
            place += len(own)
        if plain:
            yield _Run([elements[each] for each in plain], samples.elements(plain), "linear", 0, signal)

    def _turn(self, element: int, samples: Samples, place: int) -> float:
        if turn := units.full_turn(self._old_units[element]):
            return turn
        if np.abs(samples.values[samples.valid[:, place], place]).max(initial=0) > 2.02 * np.pi:
            message = f"{self.names[element]} is too large for radians. `angle` needs its unit, such as `unit: deg`."
            raise MisfitError(message, *self._path, "resample")
        return 2 * np.pi

    def make(self, rows: Rows) -> Resampled:
        on_rows, count = self._numbers.samples.elements(self._chosen), len(rows)
        if not self.runs:
            values, valid = self._converted(on_rows.values[rows.old], slice(None)), on_rows.valid[rows.old]
            return Resampled(values, valid, *np.ones((2, count), bool))
        shape = (count, len(self._chosen))
        values, valid, (has_sample, is_finite) = np.zeros(shape), np.zeros(shape, bool), np.ones((2, count), bool)
        for run in self.runs:
            samples = run.samples if run.samples.is_signal else _of_rows(run.samples, rows.old)
            if run.method == "sum":  # an offset belongs to each delta
                made = resample(
                    replace(samples, values=self._converted(samples.values, run.elements)), rows.edges, "sum"
                )
            else:
                made = resample(samples, rows.edges, run.method, run.turn)
                made = replace(made, values=self._converted(made.values, run.elements))
            values[:, run.elements], valid[:, run.elements] = made.values, made.valid
            if run.signal:  # the source may know more than its signal shows
                valid[:, run.elements] &= (on_rows.valid[rows.before] | on_rows.valid[rows.last])[:, run.elements]
            has_sample, is_finite = has_sample & made.has_sample, is_finite & made.is_finite
        return Resampled(values, valid, has_sample, is_finite)

    def _converted(self, values: Array, elements: list[int] | slice) -> Array:
        with np.errstate(over="ignore", invalid="ignore"):
            scaled: Array = values * self._factors[elements]
        return scaled + self.part.offset if self.part.offset else scaled


def _as_action(keys: Keys, numbers: Numbers) -> Numbers:
    """A source may name a flag for the rows whose action means nothing, whichever columns it is made of."""
    flag = keys.draft.description.decisions.get("no_action_where")
    if numbers.column.signal or not isinstance(flag, str) or not keys.has(flag):
        return numbers
    is_meant = ~keys.numbers(flag).samples.values.any(axis=1, keepdims=True)
    return replace(numbers, samples=replace(numbers.samples, valid=numbers.samples.valid & is_meant))


def _of_rows(samples: Samples, old: slice) -> Samples:
    times = np.maximum.accumulate(samples.times[old])
    return Samples(times, samples.values[old], samples.valid[old], samples.is_bad[old], False)
