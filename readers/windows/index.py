"""Which windows exist, worked out from the catalog's intervals and kept as runs of evenly spaced starts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from epireel.readers.filters import Part, withheld
from epireel.readers.windows.skipping import segments, skipped_in_catalog
from epireel.readers.windows.spec import WindowSpec
from epireel.schema import catalog, spans
from epireel.schema.spans import Array


@dataclass(frozen=True)
class WindowIndex:
    """One entry for each run. `edges` are those of the segment or episode that it lies in."""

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
        """The windows whose numbers lie in these sorted intervals."""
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
    line = _Line(frames, episodes, edges, margin=spec.reach[1] - spec.reach[0] + 1)
    barred = [line.starts_touching(withheld(table, part), range(spec.reach[0], spec.reach[1] + 1), beyond_edges=True)]
    if spec.skip_bad:
        barred.append(line.starts_touching(skipped_in_catalog(table, spec.skip_bad), spec.rows))
    if valid_actions:
        actions = [output for output in spec.outputs if "action" in output.choices]
        taken = {row for output in actions if not output.offsets_ns for row in spec.rows_of(output)}
        if taken or not actions:  # the survey sees to those in seconds
            barred.append(line.starts_touching(catalog.intervals(table, "no_action"), sorted(taken or spec.rows)))
    lengths = edges[:, 1] - edges[:, 0]
    possible = np.stack([line.slots, line.slots + lengths - spec.rows[-1]], axis=1)
    owner, free = spans.overlaps(possible, spans.gaps(np.concatenate(barred), 0, int(lengths.sum())))
    # Starts stay on the grid that begins at the segment's first row.
    first, stop = (-(-(free - line.slots[owner, None]) // spec.step)).T
    owner, first, counts = owner[stop > first], first[stop > first], (stop - first)[stop > first]
    before = np.concatenate([[0], np.cumsum(counts)])
    return WindowIndex(episodes[owner], edges[owner, 0] + first * spec.step, edges[owner], before, spec.step)


class _Line:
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
