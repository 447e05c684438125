"""What is plotted for an episode: its values, grouped into panels, and the lanes of its timeline.

notebook.py draws them with Matplotlib. The report and the viewer draw them as SVG, which needs no script.

A value that is not valid or not finite leaves a gap. A wide vector leaves out the values that are always zero. If too
many remain for lines, it becomes a heat map. The timeline has a lane for the segments, for each text of a span, for
each bad reason, and for each kind of finding that is not marked as bad yet.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, cycle, groupby
from typing import NamedTuple

import cv2
import numpy as np

from epireel.checks.known import known_of
from epireel.common.text import as_list
from epireel.readers.episode import Episode
from epireel.readers.filters import has_key
from epireel.schema import spans
from epireel.schema.errors import UnknownKeyError, UsageError, suggest
from epireel.schema.findings import Finding
from epireel.schema.record import Span, bounds
from epireel.schema.spans import Array

LINE_COLOURS = ("#3b7dd8", "#ee8a2b", "#2fa36b", "#d9508a", "#8d6bd8", "#1aa9bd", "#b3a01c", "#8a7568")
_MOST_LINES = 2 * len(LINE_COLOURS)
_MOST_LABELS = 30

_MOST_COLUMNS = 1000
_MOST_SVG_RUNS = 400
"""Each run gives a line two points. A browser is slow to draw many more, and a plot has no room for them."""
_MARGIN = 0.06

_SEGMENT_COLOUR = "#2f9e77"
_BAD_COLOURS = ("#e5484d", "#f08c1a", "#b05ad9", "#d6409f", "#b8960c", "#a1694a")
_SPAN_COLOURS = ("#3b7dd8", "#1aa9bd", "#6a6fdc", "#5aa0e8")
_INVALID_COLOUR, _NOTE_COLOUR = "#b3264f", "#7f8fa6"
_MOST_LISTED = 4


@dataclass(frozen=True, eq=False)
class Panel:
    title: str
    names: list[str]
    units: list[str]
    values: Array
    """(rows, names), with NaN wherever a value is not valid."""
    note: str = ""
    compared: Array | None = None
    """Values of the same shape, which are drawn dotted over `values`."""

    @property
    def is_heat_map(self) -> bool:
        """Too many values to tell apart as lines."""
        return len(self.names) > _MOST_LINES

    @property
    def is_empty(self) -> bool:
        return bool(np.isnan(self.values).all()) and (self.compared is None or bool(np.isnan(self.compared).all()))

    @property
    def subtitle(self) -> str:
        scale = "each value is scaled from its minimum (dark) to its maximum (bright)" if self.is_heat_map else ""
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
        """For a heat map: where each run of similar names begins. If labels would overlap, the longer run's is kept."""
        stems = [name.rpartition("_")[0] or name for name in self.names]
        lengths = [len(list(run)) for _, run in groupby(stems)]
        runs = sorted(zip(lengths, accumulate(lengths, initial=0), strict=False), key=lambda run: -run[0])
        kept, gap = list[int](), max(3, len(stems) // _MOST_LABELS)
        for _, start in runs:
            if all(abs(start - tick) >= gap for tick in kept):
                kept.append(start)
        return [(tick, stems[tick]) for tick in sorted(kept)]


def panels_of(episode: Episode, keys: Sequence[str] | None = None) -> list[Panel]:
    if keys is None:
        vectors = [name for name in ("state", "action") if has_key(episode.key_info, name)]
        names = [*json.loads(episode.row["derived"]), *vectors]
        return [panel for name in names for panel in _column_panels(episode, name)] + _source_panels(episode)
    known = [name for name, key in episode.key_info.items() if not key.is_picture]
    if not (names := as_list(keys)):
        raise UsageError(f"Give at least one column to plot. The columns are: {', '.join(known)}.")
    for name in names:
        if name not in known:
            hint = "Play it with show()." if name in episode.key_info else suggest(str(name), known)
            raise UnknownKeyError(f"{episode.id} has no numeric column {name!r}. {hint}")
    return [panel for name in names for panel in _column_panels(episode, name)]


def valid_values(episode: Episode, name: str) -> Array:
    values = episode.column(name).astype(np.float64).reshape(episode.frames, -1)
    valid, flags = np.isfinite(values), episode.key_info.get(f"{name}_valid")
    if flags is not None and flags.shape in ((), episode.key_info[name].shape):
        valid &= episode.column(f"{name}_valid").reshape(episode.frames, -1) > 0
    return np.where(valid, values, np.nan)


def names_and_units(episode: Episode, key: str, width: int) -> tuple[list[str], list[str]]:
    vector = {"state": episode.record.state, "action": episode.record.action}.get(key)
    if vector is not None and len(vector.names) == len(vector.units) == width:
        return vector.names, vector.units
    return [f"{key}_{number}" for number in range(width)] if episode.key_info[key].shape else [key], [""] * width


def _column_panels(episode: Episode, key: str) -> list[Panel]:
    values = valid_values(episode, key)
    width = values.shape[1]
    names, units = names_and_units(episode, key, width)
    used = [index for index in range(width) if width <= _MOST_LINES or np.nan_to_num(values[:, index]).any()]
    used = used or list(range(width))
    hidden = width - len(used)
    note = f"{hidden} of {width} values are not shown: they are always zero or invalid" if hidden else ""
    parts = {key: used} if len(used) > _MOST_LINES else legible_parts(key, names, used)
    return [
        Panel(title, [names[i] for i in part], [units[i] for i in part], values[:, part], note if not number else "")
        for number, (title, part) in enumerate(parts.items())
    ]


def legible_parts(key: str, names: list[str], indices: list[int]) -> dict[str, list[int]]:
    """Splits values into panels with no more lines than colours: by the first word of their names, or else evenly."""
    if len(indices) <= len(LINE_COLOURS):
        return {key: indices}
    by_word: dict[str, list[int]] = defaultdict(list)
    for index in indices:
        by_word[f"{key}: {names[index].partition('_')[0]}"].append(index)
    if len(by_word) <= 4 and all(len(part) <= len(LINE_COLOURS) for part in by_word.values()):
        return by_word
    runs = np.array_split(indices, math.ceil(len(indices) / len(LINE_COLOURS)))
    return {f"{key} ({number} of {len(runs)})": run.tolist() for number, run in enumerate(runs, 1)}


def _source_panels(episode: Episode) -> list[Panel]:
    panels = []
    for heading, columns in (episode.record.plots or {}).items():
        scalars = [name for name in columns if name in episode.key_info and not episode.key_info[name].shape]
        names = [name.removeprefix(f"{heading}_") for name in scalars]
        for title, part in legible_parts(heading, names, list(range(len(scalars)))).items() if scalars else ():
            values = np.concatenate([valid_values(episode, scalars[place]) for place in part], axis=1)
            panels.append(Panel(title, [names[place] for place in part], [""] * len(part), values))
    return panels


class Line(NamedTuple):
    name: str
    label: str
    colour: str
    values: Array
    path: str
    compared: Array | None
    compared_path: str


def svg_lines(panel: Panel) -> tuple[float, float, list[Line]]:
    """The ends of the y axis, and the lines."""
    both = panel.values if panel.compared is None else np.concatenate([panel.values, panel.compared])
    least, greatest = float(np.nanmin(both)), float(np.nanmax(both))

    def path(values: Array) -> str:
        levels = (values - least) / (greatest - least) if greatest > least else values - least + 0.5
        return _svg_path(1 - _MARGIN - (1 - 2 * _MARGIN) * levels)

    drawn = []
    for number, (name, label, colour) in enumerate(zip(panel.names, panel.labels, cycle(LINE_COLOURS))):
        values, other = panel.values[:, number], None if panel.compared is None else panel.compared[:, number]
        drawn.append(Line(name, label, colour, values, path(values), other, "" if other is None else path(other)))
    return least, greatest, drawn


def heat_map_png(panel: Panel) -> bytes:
    levels = panel.heat_map(_MOST_COLUMNS)
    colours = cv2.applyColorMap((255 * np.nan_to_num(levels)).astype(np.uint8), cv2.COLORMAP_VIRIDIS)
    pixels = np.dstack([colours, np.where(np.isnan(levels), 0, 255).astype(np.uint8)])
    return bytes(cv2.imencode(".png", pixels)[1])


def _svg_path(heights: Array) -> str:
    """A line that breaks where values are not valid. When it is thinned, each run of rows keeps its extremes."""
    step = -(-len(heights) // _MOST_SVG_RUNS)
    parts = []
    for start, stop in spans.runs(~np.isnan(heights)).tolist():
        runs = np.pad(heights[start:stop], (0, (start - stop) % step), "edge").reshape(-1, step)
        firsts = np.arange(start, stop, step)
        rows = np.unique(np.r_[start, stop - 1, firsts + runs.argmin(axis=1), firsts + runs.argmax(axis=1)])
        # h0 makes a dot of a single value.
        parts.append("M" + " ".join(map("{}.5 {:.3f}".format, rows.tolist(), heights[rows].tolist())) + "h0")
    return "".join(parts)


@dataclass(frozen=True, eq=False)
class Lane:
    name: str
    colour: str
    spans: Array

    @property
    def rows(self) -> int:
        return int((self.spans[:, 1] - self.spans[:, 0]).sum())

    def listed(self) -> str:
        more = f" and {len(self.spans) - _MOST_LISTED:,} more" if len(self.spans) > _MOST_LISTED else ""
        return ", ".join(f"{start}:{stop}" for start, stop in self.spans[:_MOST_LISTED].tolist()) + more


def lanes_of(episode: Episode, findings: Iterable[Finding] | None = None) -> list[Lane]:
    """By default, the findings are the open ones."""
    found = known_of(episode).findings if findings is None else findings
    named = [Lane(f"span {lane.name}", lane.colour, lane.spans) for lane in span_lanes(episode)]
    return [_segment_lane(episode), *named, *bad_lanes(episode), *_finding_lanes(list(found))]


def span_lanes(episode: Episode) -> list[Lane]:
    """In the order in which their texts first appear."""
    by_text: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for span in episode.row["spans"]:
        by_text[span["reason"]].append((span["start"], span["stop"]))
    return [
        Lane(text, colour, spans.merge(spans.as_spans(pairs)))
        for (text, pairs), colour in zip(by_text.items(), cycle(_SPAN_COLOURS))
    ]


def bad_lanes(episode: Episode) -> list[Lane]:
    by_reason: dict[str, list[Span]] = defaultdict(list)
    for span in episode.bad:
        by_reason[span.reason].append(span)
    return [
        Lane(reason, colour, spans.merge(bounds(by_reason[reason])))
        for reason, colour in zip(sorted(by_reason), cycle(_BAD_COLOURS))
    ]


def _finding_lanes(findings: list[Finding]) -> list[Lane]:
    by_name: dict[tuple[bool, str], list[tuple[int, int]]] = defaultdict(list)
    for finding in findings:
        name = f"{'found' if finding.spoils else 'note'} {finding.reason}"
        by_name[finding.spoils, name].append((finding.start, finding.stop))
    return [
        Lane(name, _INVALID_COLOUR if is_invalid else _NOTE_COLOUR, spans.merge(spans.as_spans(pairs)))
        for (is_invalid, name), pairs in sorted(by_name.items(), key=lambda item: item[0][1])
    ]


def _segment_lane(episode: Episode) -> Lane:
    pairs = [(span["start"], span["stop"]) for span in episode.row["segments"]]
    return Lane("segments", _SEGMENT_COLOUR, spans.as_spans(pairs))


def reasons_at(lanes: list[Lane], row: int) -> list[str]:
    # Merged spans have ascending edges, so a row is inside one exactly after an odd number of them.
    return [lane.name for lane in lanes if lane.spans.ravel().searchsorted(row, side="right") % 2]
