"""Which windows exist. They are computed from the catalog's intervals, and kept as runs of evenly spaced starts.

The catalog is not enough for `seconds`, `signals` and `where`. For those, every episode's table is scanned once.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epireel.common import machine
from epireel.readers.episode import Episode
from epireel.readers.filters import Part, other_split_rows
from epireel.readers.windows.rows import Clock, Offsets, segments, skipped_in_catalog
from epireel.readers.windows.signals import messages_of, spans_ns, time_of_rows
from epireel.readers.windows.spec import Output, SkipBad, WindowSpec, require_distinct_names
from epireel.schema import catalog, spans
from epireel.schema.columns import SPAN
from epireel.schema.errors import UnknownKeyError, UsageError, suggest
from epireel.schema.record import Key
from epireel.schema.spans import Array

if TYPE_CHECKING:
    from epireel.readers.store import Store


_ROWS_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class WindowIndex:
    """One entry for each run. `edges` are those of its segment or episode."""

    episodes: Array
    firsts: Array
    edges: Array
    before: Array
    """How many windows precede each run, and then their total."""
    step: int

    def __len__(self) -> int:
        return int(self.before[-1])

    def locate(self, numbers: Array) -> tuple[Array, Array, Array]:
        """Each window's episode, first row and edges."""
        runs = self.before.searchsorted(numbers, side="right") - 1
        return self.episodes[runs], self.firsts[runs] + (numbers - self.before[runs]) * self.step, self.edges[runs]

    def episode_bounds(self, episodes: int) -> Array:
        """Episode e has the windows from [e] up to [e + 1]."""
        return np.asarray(self.before[np.searchsorted(self.episodes, np.arange(episodes + 1))])

    def only(self, kept: Array) -> "WindowIndex":
        """The windows whose numbers are in these sorted intervals."""
        runs, kept = spans.overlaps(np.stack([self.before[:-1], self.before[1:]], axis=1), kept)
        firsts = self.firsts[runs] + (kept[:, 0] - self.before[runs]) * self.step
        before = np.concatenate([[0], np.cumsum(kept[:, 1] - kept[:, 0])])
        return WindowIndex(self.episodes[runs], firsts, self.edges[runs], before, self.step)


def build_index(table: pa.Table, spec: WindowSpec, part: Part, valid_actions: bool) -> WindowIndex:
    frames = table["frames"].to_numpy()
    if spec.mode == "segment":
        episodes, edges = segments(table, spec.skip_bad)
    else:
        episodes, edges = np.arange(len(frames)), np.stack([np.zeros_like(frames), frames], axis=1)
    line = _Timeline(frames, episodes, edges, margin=spec.reach[1] - spec.reach[0] + 1)
    blocked = [
        line.starts_touching(other_split_rows(table, part), range(spec.reach[0], spec.reach[1] + 1), beyond_edges=True)
    ]
    if spec.skip_bad:
        blocked.append(line.starts_touching(skipped_in_catalog(table, spec.skip_bad), spec.rows))
    if valid_actions:
        actions = [output for output in spec.outputs if "action" in output.choices]
        taken = {row for output in actions if not output.offsets_ns for row in spec.rows_of(output)}
        if taken or not actions:  # scan_tables handles the actions that are asked for in seconds
            blocked.append(line.starts_touching(catalog.intervals(table, "no_action"), sorted(taken or spec.rows)))
    lengths = edges[:, 1] - edges[:, 0]
    possible = np.stack([line.slots, line.slots + lengths - spec.rows[-1]], axis=1)
    owner, free = spans.overlaps(possible, spans.gaps(np.concatenate(blocked), 0, int(lengths.sum())))
    # Starts stay on the grid that begins at the segment's first row.
    first, stop = (-(-(free - line.slots[owner, None]) // spec.step)).T
    owner, first, counts = owner[stop > first], first[stop > first], (stop - first)[stop > first]
    before = np.concatenate([[0], np.cumsum(counts)])
    return WindowIndex(episodes[owner], edges[owner, 0] + first * spec.step, edges[owner], before, spec.step)


class _Timeline:
    """All episodes end to end, and all segments end to end, so that no step needs a loop over either."""

    def __init__(self, frames: Array, episodes: Array, edges: Array, margin: int) -> None:
        self._margin = margin
        self._bases = np.cumsum(frames + margin) - frames
        self._edges = edges + self._bases[episodes, None]
        lengths = edges[:, 1] - edges[:, 0]
        self.slots = np.cumsum(lengths) - lengths

    def starts_touching(self, intervals: tuple[Array, Array], rows: Sequence[int], beyond_edges: bool = False) -> Array:
        """The starts, as positions among the segments, from which one of `rows` falls in an interval."""
        merged = spans.merge(intervals[1] + self._bases[intervals[0], None])
        owner, hits = spans.overlaps(self._edges + np.array([-1, 1]) * self._margin * beyond_edges, merged)
        if not beyond_edges:
            # A row past an edge repeats the edge's.
            hits = hits + np.array([-1, 1]) * self._margin * (hits == self._edges[owner])
        offsets = np.asarray(rows)
        is_short = hits[:, 1] - hits[:, 0] < np.diff(offsets).max(initial=1)  # a stride can step over these
        starts = np.concatenate(
            [hits[~is_short] - offsets[[-1, 0]], (hits[is_short, None, :] - offsets[None, :, None]).reshape(-1, 2)]
        )
        owner = np.concatenate([owner[~is_short], np.repeat(owner[is_short], len(offsets))])
        edges = self._edges[owner]
        return np.asarray(starts.clip(edges[:, :1], edges[:, 1:]) - edges[:, :1] + self.slots[owner, None])


@dataclass
class _Scan:
    """What the scan found in one episode."""

    kept: Array
    """Intervals of window numbers."""
    reaches: dict[str, tuple[int, int]] = field(default_factory=dict)
    """For a key in seconds, the first and the last row that it takes, counted from a window's first."""
    counts: dict[str, int] = field(default_factory=dict)
    """For a signal, the most messages in a window."""
    columns: dict[str, dict[str, Key | None]] = field(default_factory=dict)


def scan_tables(
    store: "Store", spec: WindowSpec, index: WindowIndex, valid_actions: bool, where: pc.Expression | None
) -> tuple[WindowSpec, WindowIndex]:
    """The spec with its sizes filled in, and the windows that remain."""
    if not isinstance(where, pc.Expression | None):
        raise UsageError(f'where must be a pyarrow expression, such as pc.field("force") > 1, not {where!r}.')
    if where is None and not spec.signals and not spec.timed:
        return spec, index
    scan = partial(_scan_episode, store, spec, index, index.episode_bounds(len(store)), valid_actions, where)
    found = list((machine.fetching.map if store.is_remote else map)(scan, range(len(store))))
    outputs = [_with_reach(output, found) if output.offsets_ns else output for output in spec.outputs]
    signals, left_out = [], list(spec.left_out)
    for asked in spec.signals:
        counts = [each.counts[asked.name] for each in found if asked.name in each.counts]
        if found and not counts:
            known = store.episode(0).record.signals
            raise UnknownKeyError(f"No chosen episode has the signal {asked.name!r}. {suggest(asked.name, known)}")
        columns = [each.columns[asked.name] for each in found if asked.name in each.columns]
        signal, unshared = asked.with_columns(max(counts, default=0), columns)
        signals.append(signal)
        outputs += signal.outputs
        left_out += unshared
    require_distinct_names(outputs)
    spec = replace(spec, outputs=tuple(outputs), signals=tuple(signals), left_out=tuple(left_out))
    return spec, index.only(np.concatenate([spans.as_spans([]), *(each.kept for each in found)]))


def _with_reach(output: Output, found: list[_Scan]) -> Output:
    """The outermost offsets get the furthest rows that they ever take, and the others their share of those."""
    reaches = [each.reaches[output.name] for each in found if output.name in each.reaches]
    least, most = min((each[0] for each in reaches), default=0), max((each[1] for each in reaches), default=0)
    asked = np.array(output.offsets_ns)
    shares = np.where(asked < 0, least * asked / min(asked.min(), -1), most * asked / max(asked.max(), 1))
    return replace(output, offsets=tuple(np.rint(shares).astype(int).tolist()))


def _scan_episode(
    store: "Store",
    spec: WindowSpec,
    index: WindowIndex,
    bounds: Array,
    valid_actions: bool,
    where: pc.Expression | None,
    number: int,
) -> _Scan:
    episode = store.episode(number)
    other_split = spans.runs(store.other_split_mask(number)) if store.part else None
    _, starts, edges = index.locate(np.arange(bounds[number], bounds[number + 1]))
    is_kept = np.ones(len(starts), bool) if where is None else _rows_where(episode, where)[starts]
    outermost = {
        output.name: Clock.of(episode).rows_at(starts, np.array([min(0, *asked), max(0, *asked)]))[0]
        for output in spec.outputs
        if (asked := output.offsets_ns)
    }
    times = {signal.name: spans_ns(signal, episode, spec.rows[-1], starts, edges) for signal in spec.signals}
    if other_split is not None:
        for rows in outermost.values():
            is_kept &= ~_touching(rows + np.array([0, 1]), other_split)
        for span in times.values():
            is_kept &= ~_touching(span, spans.merge(time_of_rows(episode, other_split)))
    for output in spec.timed:
        if valid_actions and "action" in output.choices and episode.row["no_action"]:
            is_kept &= _has_actions(episode, Offsets.of(output), starts, edges, spec.skip_bad)
    found = _Scan(spans.runs(is_kept) + bounds[number])
    for name, rows in outermost.items():
        steps = (rows - starts[:, None])[is_kept]
        found.reaches[name] = int(steps.min(initial=0)), int(steps.max(initial=0))
    for signal in spec.signals:
        if messages := messages_of(signal, episode, spec.skip_bad):
            found.counts[signal.name] = int(
                np.diff(messages.times_ns.searchsorted(times[signal.name][is_kept])).max(initial=0)
            )
            if len(messages.times_ns):  # an empty table says nothing of its columns' shapes
                found.columns[signal.name] = messages.keys
    return found


def _rows_where(episode: Episode, where: pc.Expression) -> Array:
    table, mask = episode.table, np.zeros(episode.frames, bool)
    if SPAN not in table.column_names:
        table = table.append_column(SPAN, pa.nulls(episode.frames, pa.string()))
    try:
        mask[table.filter(where)["frame_index"].to_numpy()] = True
    except (pa.ArrowException, TypeError) as error:
        cause = str(error).splitlines()[0].partition(" in episode: ")[0][:200]
        raise UsageError(
            f"where does not fit the table of {episode.id}: {cause}. Its columns are {', '.join(table.column_names)}. "
            "To choose episodes by their keys or by the catalog's columns, use store.select()."
        ) from None
    return mask


def _touching(intervals: Array, merged: Array) -> Array:
    return np.asarray(merged[:, 1].searchsorted(intervals[:, 0], "right") < merged[:, 0].searchsorted(intervals[:, 1]))


def _has_actions(episode: Episode, offsets: Offsets, starts: Array, edges: Array, skip_bad: SkipBad) -> Array:
    has_actions, is_valid = np.ones(len(starts), bool), episode.column("action_valid")
    size = max(1, _ROWS_AT_ONCE // len(offsets.values))
    for first in range(0, len(starts), size):
        part = slice(first, first + size)
        has_actions[part] = is_valid[offsets.taken(episode, starts[part], edges[part], skip_bad)[0]].all(axis=1)
    return has_actions
