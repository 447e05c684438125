"""`epireel.shift`: removing a stream's lag. It is a change of labels like any other, with a summary of what moved."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from epireel.common.progress import Progress
from epireel.common.text import as_list, as_repr, counted
from epireel.converters.writing import edit_log
from epireel.converters.writing.labels import label_text
from epireel.converters.writing.revisions import column_shifts, owning_streams, require_shifts_to_fit
from epireel.edits.calls import MOST_LISTED, choose_episodes, edit_episodes
from epireel.readers.episode import Episode
from epireel.readers.store import Store
from epireel.schema import columns, limits
from epireel.schema.errors import UnknownKeyError, UsageError, suggest, whole_number
from epireel.schema.history import Kind
from epireel.schema.record import Labels, Record, Shift
from epireel.schema.storage import Location


@dataclass
class ShiftSummary:
    """What `epireel.shift` did. Print it.

    Attributes:
        totals: for each episode that changed, the total shift of each key since the conversion.
        columns: the numeric columns that moved with their streams.
        columns_left: those that belong to several streams, which now have different shifts.
        marks_left: for each episode that has any, a user's marks and spans, which stayed: (start, stop, reason).
            The rows that now show the marked frames are bad as well.
        derived_left: the columns of `add_column` that stayed too, since they are not known to use a shifted key.
        derived_stale: those that do. They are left out until they are computed again, or the shift is undone.

    print(epireel.shift("store", "touch", 15))
    """

    totals: dict[str, dict[str, int]] = field(default_factory=dict)
    columns: list[str] = field(default_factory=list)
    columns_left: list[str] = field(default_factory=list)
    marks_left: dict[str, list[tuple[int, int, str]]] = field(default_factory=dict)
    derived_left: list[str] = field(default_factory=list)
    derived_stale: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [f"Shifted {counted(len(self.totals), 'episode')}."]
        each = Counter(", ".join(f"{key} {n:+d}" for key, n in sorted(of.items())) for of in self.totals.values())
        lines += [f"  In all: {text or 'no shift'} ({counted(count, 'episode')})" for text, count in each.most_common()]
        about_columns = {
            "These columns moved too": self.columns,
            "These columns did not move, since they belong to streams with different shifts": self.columns_left,
            "If they use a shifted key, compute these columns again": self.derived_left,
            "These columns use a shifted key. They are left out until recomputed or shifted back": self.derived_stale,
        }
        lines += [f"{title}: {', '.join(names)}." for title, names in about_columns.items() if names]
        if self.marks_left:
            lines.append("Your marks and spans stayed on their rows. The frames that you marked are still bad too:")
            for episode, marks in list(self.marks_left.items())[:MOST_LISTED]:
                lines.append(f"  {episode}: {', '.join('{}:{} ({})'.format(*mark) for mark in marks)}")
            if len(self.marks_left) > MOST_LISTED:
                lines.append(f"  and {counted(len(self.marks_left) - MOST_LISTED, 'more episode')}")
        return as_repr(lines)

    __repr__ = __str__


def shift(
    store: Store | Episode | Location,
    keys: str | Iterable[str],
    frames: int | None = None,
    *,
    total: int | None = None,
    reason: str | None = None,
    episodes: str | Iterable[str] | None = None,
    progress: bool = True,
) -> ShiftSummary:
    """Move streams against the rest of their episodes: row i then shows what row i + `frames` did.

        epireel.shift("store", ["tactile_left", "tactile_right"], 15, reason="measured by epireel check")

    Nothing is encoded again, and nothing is lost, so a shift can be undone exactly. Plain Zarr readers see it too, and
    it goes into copies of the store. All files of the episodes are written again, and the old ones stay for seven days
    or until `prune`. So the store needs room for the selection twice. A store that is already open does not see it.
    A shift that fails or is killed has not happened, so it is safe to repeat.

    The columns that derive from a stream move with it. So do the bad rows that the converter or the checks found in
    it, and their dismissals. The state, the action, signals and your spans stay. Your marks stay on their rows, and
    also follow their frames: after marking 10:15 and shifting a camera by 5, rows 5:15 are bad. Rows with nothing to
    show repeat the stream's end, and are bad for `shift_padding`. A source's own segments shrink, and its held-out rows
    get a guard, so that no row shows a frame from outside its segment or its side of the split.

    Args:
        store: a path or URL, a Store, a selection or an episode.
        keys: streams, or numeric columns of the source's own.
        frames: how much further to shift them. It is the lag that `check` reports. Its negative undoes the shift.
        total: instead of `frames`, the shift to end up with. 0 undoes all shifts.
        reason: why, for the record.
        episodes: one or more globs of ids. By default, all of `store`.
        progress: show a bar on stderr.

    Returns:
        A ShiftSummary, which says what moved and what did not.

    Raises:
        UsageError: an argument is wrong, or an episode lacks a key or is too short. Nothing is changed then.
        StoreError: the store cannot be read or written.
    """
    if (frames is None) == (total is None):
        raise UsageError("Say how far to shift, with either frames or total.")
    amount = whole_number("frames" if total is None else "total", frames if total is None else total, -limits.ROWS)
    names = list(dict.fromkeys(as_list(keys)))
    if not names or not all(isinstance(name, str) for name in names):
        raise UsageError(f"keys must name the streams to shift, but is {keys!r}.")
    reason = label_text("reason", reason) or "no reason was given"
    chosen, summary = choose_episodes(store, episodes, "shifted"), ShiftSummary()

    def change(record: Record, at: int) -> Labels:
        labels, before = record.labels, record.labels.totals
        for key in names:
            _require_shiftable(record, key)
        keys = [*names, *(each for key in names for each in record.derived.get(key, ()) if each in record.streams)]
        totals = {key: amount + (before.get(key, 0) if total is None else 0) for key in keys}
        if all(before.get(key, 0) == totals[key] for key in keys):
            return labels
        labels = edit_log.with_edits(replace(labels, shifts=[*labels.shifts, Shift(at, totals, reason)]), [])
        require_shifts_to_fit(record, record.keys, labels.totals)
        _add_to_summary(summary, record, labels)
        return labels

    ids, what = chosen.catalog["id"].to_pylist(), f"{', '.join(names)} {'by' if total is None else 'to'} {amount:+d}"
    edit_episodes(chosen.storage, ids, change, Kind.SHIFT, what, Progress(progress), "Shifting")
    return summary


def _require_shiftable(record: Record, key: str) -> None:
    if key in columns.COMMON.names:
        raise UsageError(
            f"{key} cannot be shifted: it is what the rest is aligned to. Shift the streams the other way."
        )
    if key in record.labels.columns:
        raise UsageError(f"{key} is a derived column. Compute it again with `epireel.add_column`.")
    if key not in record.keys:
        raise UnknownKeyError(f"{record.id} has no stream or numeric column {key!r}. {suggest(key, record.streams)}")
    if key not in record.streams and (streams := owning_streams(record, key, is_column=True)):
        raise UsageError(f"{key} moves with {' and '.join(streams)}. Shift the stream instead.")


def _add_to_summary(summary: ShiftSummary, record: Record, labels: Labels) -> None:
    others = {*record.streams, *map(columns.source_index, record.streams), *record.labels.columns}
    names = [name for name in record.keys if name not in others]
    before, after = (column_shifts(record, names, each.totals) for each in (record.labels, labels))
    moved = {name for name in names if (before.get(name) or 0) != (after.get(name) or 0)} - {*labels.shifts[-1].totals}
    summary.totals[record.id] = labels.totals
    summary.columns = sorted({*summary.columns, *moved})
    summary.columns_left = sorted({*summary.columns_left, *(name for name, each in after.items() if each is None)})
    summary.derived_left = sorted({*summary.derived_left, *labels.columns})
    summary.derived_stale = sorted({*summary.derived_stale, *edit_log.stale_columns(labels)})
    if labels.marks or labels.spans:
        summary.marks_left[record.id] = [(each.start, each.stop, each.reason) for each in labels.marks + labels.spans]
