"""What is plotted for an episode: its values, grouped into panels, and the lanes of its timeline.

notebook.py draws the panels with Matplotlib. plots.py groups values in the same way for the report and the viewer.

A value that is not valid or not finite leaves a gap. A wide vector leaves out the values that are always zero. If too
many remain for one figure, its panel is a heat map. The timeline has a lane for the segments, for each text of a span,
for each bad reason, and for each kind of finding that is not marked as bad yet.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, cycle, groupby
from typing import NamedTuple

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
MOST_LINES = 4 * len(LINE_COLOURS)
_MOST_LABELS = 30
_MOST_WORDS_IN_TITLE = 3
# Of kLeftElbow, left_joint_0 or arm.IMUPitch2.
_WORD = re.compile(r"\d+|[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+")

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

    @property
    def is_heat_map(self) -> bool:
        """Too many values to tell apart as lines."""
        return len(self.names) > MOST_LINES

    @property
    def is_empty(self) -> bool:
        return bool(np.isnan(self.values).all())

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
    used = [index for index in range(width) if width <= MOST_LINES or np.nan_to_num(values[:, index]).any()]
    used = used or list(range(width))
    note = hidden_note(len(used), width) if len(used) < width else ""
    return _panels(key, [names[i] for i in used], [units[i] for i in used], values[:, used], note)


def hidden_note(shown: int, width: int) -> str:
    return f"{width - shown} of {width} values are not shown: they are always zero or invalid"


def _panels(heading: str, names: list[str], units: list[str], values: Array, note: str = "") -> list[Panel]:
    if not 0 < len(names) <= MOST_LINES:
        return [Panel(heading, names, units, values, note)]
    parts = [(group.titled(heading), group.indices) for group in name_groups(names)]
    return [
        Panel(title, [names[i] for i in part], [units[i] for i in part], values[:, part], "" if number else note)
        for number, (title, part) in enumerate(parts)
    ]


def source_columns(episode: Episode) -> dict[str, dict[str, str]]:
    """The scalar columns that the source asks to plot: by heading, and then by their names in a legend."""
    scalars = {name for name, key in episode.key_info.items() if not key.shape}
    return {
        heading: {name.removeprefix(f"{heading}_"): name for name in columns if name in scalars}
        for heading, columns in (episode.record.plots or {}).items()
        if scalars.intersection(columns)
    }


def _source_panels(episode: Episode) -> list[Panel]:
    panels = []
    for heading, columns in source_columns(episode).items():
        values = np.concatenate([valid_values(episode, name) for name in columns.values()], axis=1)
        panels += _panels(heading, list(columns), [""] * len(columns), values)
    return panels


class Group(NamedTuple):
    title: str
    """Empty if it is the only one."""
    indices: list[int]
    short_names: list[str]
    """Without the words that the title says of them all."""

    def titled(self, heading: str) -> str:
        if not heading or self.title.startswith(f"{heading} "):
            return self.title
        return f"{heading}: {self.title}" if self.title else heading


def name_groups(names: list[str]) -> list[Group]:
    """Groups with no more values than there are colours.

    Names are split at the first word in which they differ, again and again, and small neighbours are joined. So a
    humanoid gets "Left Shoulder, Elbow, Wrist" and "Left Hand".
    """
    if len(names) <= len(LINE_COLOURS):
        return [Group("", list(range(len(names))), names)] if names else []
    words = [list(_WORD.finditer(name)) for name in names]

    def group(parts: list[tuple[str, list[int]]], depth: int) -> Group:
        indices, own = sorted(index for _, part in parts for index in part), [word for word, _ in parts]
        stem = [match[0] for match in words[indices[0]][:depth]]
        if stem[:1] == ["k"]:  # as in the constants of a C++ SDK
            del stem[0]
        listed = ", ".join(own) if len(own) <= _MOST_WORDS_IN_TITLE else f"{own[0]} … {own[-1]}"
        first = depth + (len(parts) == 1)
        rests = [names[i][words[i][first].start() :] if first < len(words[i]) else "" for i in indices]
        is_clear = len(set(rests)) == len(rests) and not any(not rest or rest.isdigit() for rest in rests)
        return Group(" ".join([*stem, listed]), indices, rests if is_clear else [names[i] for i in indices])

    groups, waiting = [], [(list(range(len(names))), 0)]
    while waiting:
        indices, depth = waiting.pop()
        by_word: dict[str, list[int]] = defaultdict(list)
        for index in indices:
            by_word[words[index][depth][0] if depth < len(words[index]) else f"#{index}"].append(index)
        joined: list[list[tuple[str, list[int]]]] = []
        for word, part in by_word.items():
            if len(part) > len(LINE_COLOURS):
                waiting.append((part, depth + 1))
            elif joined and len(part) + sum(len(each) for _, each in joined[-1]) <= len(LINE_COLOURS):
                joined[-1].append((word, part))
            else:
                joined.append([(word, part)])
        groups += [group(parts, depth) for parts in joined]
    return sorted(groups, key=lambda each: each.indices[0])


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
