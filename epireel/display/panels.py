"""Which values of an episode to draw, and how they group. Matplotlib and the report draw the same panels."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

import numpy as np

from epireel.readers.episode import Episode
from epireel.readers.filters import as_list, has_key
from epireel.schema.errors import UnknownKeyError, UsageError, suggest
from epireel.schema.spans import Array

LINE_COLOURS = ("#3b7dd8", "#ee8a2b", "#2fa36b", "#d9508a", "#8d6bd8", "#1aa9bd", "#b3a01c", "#8a7568")
_MOST_LINES = 2 * len(LINE_COLOURS)
_MOST_LABELS = 30


@dataclass(frozen=True, eq=False)
class Panel:
    title: str
    names: list[str]
    units: list[str]
    values: Array
    """(rows, names), with NaN wherever a value is not valid."""
    note: str = ""
    compared: Array | None = None
    """Of the same shape: values to draw over those, dashed."""

    @property
    def is_heat_map(self) -> bool:
        """Too many values to tell apart as lines."""
        return len(self.names) > _MOST_LINES

    @property
    def is_empty(self) -> bool:
        return bool(np.isnan(self.values).all()) and (self.compared is None or bool(np.isnan(self.compared).all()))

    @property
    def subtitle(self) -> str:
        scale = "each from its least (dark) to its greatest (bright)" if self.is_heat_map else ""
        return "; ".join(filter(None, [self.note, scale]))

    @property
    def labels(self) -> list[str]:
        return [f"{name} ({unit})" if unit else name for name, unit in zip(self.names, self.units, strict=True)]

    def heat_map(self, most_columns: int) -> Array:
        """(names, columns): each value from 0 to 1 within its own range, and a constant one at 0.5."""
        least, greatest = np.fmin.reduce(self.values), np.fmax.reduce(self.values)
        varies = greatest > least
        thinned = self.values[:: math.ceil(len(self.values) / most_columns)]
        return np.asarray((thinned - least) / np.where(varies, greatest - least, 1) + 0.5 * ~varies).T

    def ticks(self) -> list[tuple[int, str]]:
        """For a heat map: where each run of like names begins. Of labels that would collide, the longer run's stays."""
        stems = [name.rpartition("_")[0] or name for name in self.names]
        lengths = [len(list(run)) for _, run in groupby(stems)]
        runs = sorted(zip(lengths, accumulate(lengths, initial=0), strict=False), key=lambda run: -run[0])
        kept, gap = list[int](), max(3, len(stems) // _MOST_LABELS)
        for _, start in runs:
            if all(abs(start - tick) >= gap for tick in kept):
                kept.append(start)
        return [(tick, stems[tick]) for tick in sorted(kept)]


def panels_of(data: Episode, keys: Sequence[str] | None = None) -> list[Panel]:
    if keys is None:
        vectors = [name for name in ("state", "action") if has_key(data.key_info, name)]
        names = [*json.loads(data.row["derived"]), *vectors]
        return [panel for name in names for panel in _column_panels(data, name)] + _source_panels(data)
    known = [name for name, key in data.key_info.items() if not key.is_picture]
    if not (names := as_list(keys)):
        raise UsageError(f"Give at least one column to plot. There is: {', '.join(known)}.")
    for name in names:
        if name not in known:
            hint = "Play it with show()." if name in data.key_info else suggest(str(name), known)
            raise UnknownKeyError(f"{data.id} has no numeric column {name!r}. {hint}")
    return [panel for name in names for panel in _column_panels(data, name)]


def valid_values(data: Episode, name: str) -> Array:
    values = data.column(name).astype(np.float64).reshape(data.frames, -1)
    valid, flags = np.isfinite(values), data.key_info.get(f"{name}_valid")
    if flags is not None and flags.shape in ((), data.key_info[name].shape):
        valid &= data.column(f"{name}_valid").reshape(data.frames, -1) > 0
    return np.where(valid, values, np.nan)


def names_and_units(data: Episode, key: str, width: int) -> tuple[list[str], list[str]]:
    vector = {"state": data.record.state, "action": data.record.action}.get(key)
    if vector is not None and len(vector.names) == len(vector.units) == width:
        return vector.names, vector.units
    return [f"{key}_{number}" for number in range(width)] if data.key_info[key].shape else [key], [""] * width


def _column_panels(data: Episode, key: str) -> list[Panel]:
    values = valid_values(data, key)
    width = values.shape[1]
    names, units = names_and_units(data, key, width)
    used = [index for index in range(width) if width <= _MOST_LINES or np.nan_to_num(values[:, index]).any()]
    used = used or list(range(width))
    note = f"{width - len(used)} of {width} values are always zero or invalid, and left out" * (len(used) < width)
    parts = {key: used} if len(used) > _MOST_LINES else legible_parts(key, names, used)
    return [
        Panel(title, [names[i] for i in part], [units[i] for i in part], values[:, part], note if not number else "")
        for number, (title, part) in enumerate(parts.items())
    ]


def legible_parts(key: str, names: list[str], indices: list[int]) -> dict[str, list[int]]:
    """No more lines than colours in a panel: by the names' first word where that does it, else in equal runs."""
    if len(indices) <= len(LINE_COLOURS):
        return {key: indices}
    by_word: dict[str, list[int]] = defaultdict(list)
    for index in indices:
        by_word[f"{key}: {names[index].partition('_')[0]}"].append(index)
    if len(by_word) <= 4 and all(len(part) <= len(LINE_COLOURS) for part in by_word.values()):
        return by_word
    runs = np.array_split(indices, math.ceil(len(indices) / len(LINE_COLOURS)))
    return {f"{key} ({number} of {len(runs)})": run.tolist() for number, run in enumerate(runs, 1)}


def _source_panels(data: Episode) -> list[Panel]:
    panels = []
    for heading, columns in (data.record.plots or {}).items():
        own = [name for name in columns if name in data.key_info and not data.key_info[name].shape]
        names = [name.removeprefix(f"{heading}_") for name in own]
        for title, part in legible_parts(heading, names, list(range(len(own)))).items() if own else ():
            values = np.concatenate([valid_values(data, own[place]) for place in part], axis=1)
            panels.append(Panel(title, [names[place] for place in part], [""] * len(part), values))
    return panels
