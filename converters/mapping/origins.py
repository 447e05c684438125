"""Which signals a source took its state and its action from.

No source has to say so. A key's element counts if its nearest message, or its last one, is exactly that of the state or
the action in every good row.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from epireel.converters.mapping import units
from epireel.converters.mapping.keys import Keys, Numbers
from epireel.converters.mapping.resampling import Samples, longest_step
from epireel.converters.mapping.rules import VECTORS
from epireel.schema.spans import nearest

_PROBES = 8
_LONGEST_STEP_NS = 250_000_000
_MOST_ROWS = 0.9


def sampled_from(keys: Keys, rows: Samples) -> list[tuple[str, Samples] | None]:
    """For each element, its signal and its samples there. One that never moves goes with its neighbour."""
    every = range(rows.values.shape[1])
    still = [e for e in every if len(seen := rows.values[rows.valid[:, e], e]) and seen.min() == seen.max()]
    usable = rows.valid & ~rows.is_bad[:, None]
    moving = [e for e in every if len(seen := rows.values[usable[:, e], e]) and seen.min() < seen.max()]
    origins: list[tuple[str, Samples] | None] = [None] * len(every)
    for key, column in keys.columns.items():
        missing = [element for element in moving if not origins[element]]
        if missing and column.signal and (numbers := keys.numbers_if_any(key)):
            for element, place in _equal_elements(rows, missing, numbers.samples):
                ((_, own),) = numbers.by_sender([place])
                is_in_all = len(own.times) == len(column.times)  # a signal's elements are resampled together
                if not origins[element] and is_in_all and _is_steady(numbers.samples, rows, element):
                    origins[element] = column.signal, numbers.samples.elements([place])
    for element in still:
        beside = [each for each in moving if each < element][-1:] or [each for each in moving if each > element][:1]
        if beside and (origin := origins[beside[0]]):
            constant = np.full_like(origin[1].values, rows.values[rows.valid[:, element], element][0])
            origins[element] = origin[0], replace(origin[1], values=constant)
    return origins


def units_of(keys: Keys, numbers: Numbers) -> list[str]:
    """For a signal or a column, the units that the source gives for the same values in its state or its action."""
    found = list(numbers.units)
    for name in () if any(found) else VECTORS:
        if name in keys.columns and (vector := keys.numbers_if_any(name)):
            rows = vector.samples
            usable = (rows.valid & ~rows.is_bad[:, None] & (rows.values != 0)).sum(axis=0)  # zeros prove nothing
            known = [element for element, unit in enumerate(vector.units) if unit in units.KNOWN and usable[element]]
            for element, place in _equal_elements(rows, known, numbers.samples):
                found[place] = found[place] or vector.units[element]
    return found


def _equal_elements(rows: Samples, elements: list[int], offered: Samples) -> Iterator[tuple[int, int]]:
    """Pairs of one of these elements, which have a good row, and an offered one."""
    if not elements or not len(offered.times):
        return
    with np.errstate(over="ignore"):
        wanted, values = rows.values.astype(np.float32), offered.values.astype(np.float32)
    for messages in (nearest(offered.times, rows.times), offered.times.searchsorted(rows.times, "right") - 1):
        for element in elements:
            good = np.flatnonzero(rows.valid[:, element] & ~rows.is_bad)
            few = good[:: -(-len(good) // _PROBES)]
            for place in np.flatnonzero((values[messages[few]] == wanted[few, element, None]).all(axis=0)).tolist():
                if np.array_equal(values[messages[good], place], wanted[good, element]):
                    yield element, place


def _is_steady(signal: Samples, rows: Samples, element: int) -> bool:
    """One that is sent only when its value changes says less than the rows do: a line would turn steps into ramps."""
    good, longest = rows.times[rows.valid[:, element] & ~rows.is_bad], longest_step(rows.times, False)
    edges = np.concatenate([[good.min()], signal.times.clip(good.min(), good.max()), [good.max()]])
    steps = np.diff(edges)[signal.times.searchsorted(good, "right")]
    return bool((steps <= max(longest, _LONGEST_STEP_NS)).mean() >= _MOST_ROWS)
