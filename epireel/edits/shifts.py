"""`epireel.shift`: removing a lag, or putting it back."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import msgspec

from epireel.common.progress import Progress
from epireel.common.text import as_lines, as_list, counted
from epireel.converters.writing import edit_log, revisions
from epireel.converters.writing.labels import label_episodes, label_text
from epireel.converters.writing.revisions import require_fit
from epireel.readers.episode import Episode
from epireel.readers.store import Store, as_store
from epireel.schema import columns, limits
from epireel.schema.errors import UnknownKeyError, UsageError, suggest, whole_number
from epireel.schema.record import Labels, Record, Shift
from epireel.schema.storage import Location, Storage

# MERGED from shifting.py: `epireel shift`: a change of labels like any other, and an account of what it moved.


_MOST_LISTED = 10


@dataclass
class ShiftSummary:
    """What `epireel.shift` did. Print it.

    Attributes:
        totals: for each episode that changed, how far each key is now shifted from the conversion, in all.
        columns: the numeric columns that moved with their streams.
        columns_left: those that belong to several streams, which now differ in their shifts.
        marks_left: for each episode that has any, a user's marks and spans, which stayed: (start, stop, reason).
            The rows that now show the marked frames are bad as well.
        derived_left: the columns of `add_column` that stayed too, since they are not known to come from what moved.
        derived_stale: those that do. They are left out until they are computed again, or the shift is taken back.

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
        lines += [f"These columns moved too: {', '.join(self.columns)}."] * bool(self.columns)
        if self.columns_left:
            lines.append(
                f"These belong to streams whose shifts differ, and are not shifted: {', '.join(self.columns_left)}."
            )
        if self.derived_left:
            lines.append(f"If they come from what moved, compute these columns again: {', '.join(self.derived_left)}.")
        if self.derived_stale:
            lines.append(
                "These columns come from what moved, and are left out until you compute them again or take the shift "
                f"back: {', '.join(self.derived_stale)}."
            )
        if self.marks_left:
            lines.append("Your marks and spans stayed on their rows. The frames that you marked are still bad too:")
            for episode, marks in list(self.marks_left.items())[:_MOST_LISTED]:
                lines.append(f"  {episode}: {', '.join('{}:{} ({})'.format(*mark) for mark in marks)}")
            lines += [f"  and {counted(len(self.marks_left) - _MOST_LISTED, 'more episode')}"] * (
                len(self.marks_left) > _MOST_LISTED
            )
        return as_lines(lines)

    __repr__ = __str__


def shift_episodes(
    storage: Storage, ids: Iterable[str], keys: list[str], frames: int, is_total: bool, reason: str, progress: Progress
) -> ShiftSummary:
    summary = ShiftSummary()

    def change(record: Record, at: int) -> Labels:
        labels, before = record.labels, record.labels.totals
        for key in keys:
            _require_shiftable(record, key, before)
        asked = {key: frames + (0 if is_total else before.get(key, 0)) for key in keys}
        if all(before.get(key, 0) == total for key, total in asked.items()):
            return labels
        edit = Shift(at, asked, reason)
        labels = edit_log.with_edits(msgspec.structs.replace(labels, shifts=[*labels.shifts, edit]), [])
        require_fit(record, list(record.keys), labels.totals)
        _account_for(record, labels, summary)
        return labels

    label_episodes(storage, ids, change, progress, "Shifting")
    return summary


def _require_shiftable(record: Record, key: str, totals: dict[str, int]) -> None:
    if key in columns.COMMON.names:
        raise UsageError(f"{key} is what the rest is aligned to. Shift the streams the other way.")
    if key in record.labels.columns:
        raise UsageError(f"{key} is a derived column. Compute it again with `epireel.add_column`.")
    if key not in record.keys:
        raise UnknownKeyError(f"{record.id} has no stream or numeric column {key!r}. {suggest(key, record.streams)}")
    if key not in record.streams and (streams := revisions.owners(record, key, is_column=True)):
        raise UsageError(f"{key} moves with {' and '.join(streams)}. Shift that instead.")


def _account_for(record: Record, labels: Labels, summary: ShiftSummary) -> None:
    others = {*record.streams, *map(columns.source_index, record.streams), *record.labels.columns}
    names = [name for name in record.keys if name not in others]
    before, after = (revisions.column_shifts(record, names, each.totals) for each in (record.labels, labels))
    moved = {name for name in names if (before.get(name) or 0) != (after.get(name) or 0)} - {*labels.shifts[-1].totals}
    summary.totals[record.id] = labels.totals
    summary.columns = sorted({*summary.columns, *moved})
    summary.columns_left = sorted({*summary.columns_left, *(name for name, each in after.items() if each is None)})
    summary.derived_left = sorted({*summary.derived_left, *labels.columns})
    summary.derived_stale = sorted({*summary.derived_stale, *edit_log.stale_columns(labels)})
    if labels.marks or labels.spans:
        summary.marks_left[record.id] = [(each.start, each.stop, each.reason) for each in labels.marks + labels.spans]


# MERGED from shifting.py: `epireel.shift`: removing a lag, or putting it back.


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

    Nothing is encoded again, and nothing is lost. The columns that derive from a stream move with it, and so do the
    bad rows that the converter or the checks found in it. Your marks stay, and follow their frames too. Rows with
    nothing to show are marked bad. A store that is open already must be opened again.

    Args:
        store: a path or URL, a Store, a selection or an episode.
        keys: streams, or numeric columns of the source's own.
        frames: how much further to shift them. It is the lag that `check` reports. Its negative takes it back exactly.
        total: in place of `frames`, how far they shall be from the conversion. 0 takes every shift back.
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
        raise UsageError("Say how far, with either frames or total.")
    amount = whole_number("frames" if total is None else "total", frames if total is None else total, -limits.ROWS)
    names = list(dict.fromkeys(as_list(keys)))
    if not names or not all(isinstance(name, str) for name in names):
        raise UsageError(f"Name the streams to shift, not {keys!r}.")
    why, chosen = (
        label_text("reason", reason) or "no reason was given",
        as_store(store).select(episodes=episodes),
    )
    if not len(chosen):
        raise UsageError("No episode matches, so nothing was shifted.")
    ids = chosen.catalog["id"].to_pylist()
    return shift_episodes(chosen.storage, ids, names, amount, total is not None, why, Progress(progress))
