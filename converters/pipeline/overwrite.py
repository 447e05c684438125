"""What happens to an episode's labels when it is converted again.

Labels follow their recording. Where they cannot, the episode is not replaced, and fails with what to do. So it fails
when marked rows, spans or the rows of a derived column get other times, values or pictures, and when a shifted stream
is paired differently. `--keep-labels` lifts that for values and pictures, as after a correction of units, but never for
times. Under a new mapping of the same files, marks and spans keep their times on the new rows. A lossy or resized copy
never replaces better pictures.
"""

import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
from msgspec.structs import replace

from epireel.converters.mapping.labels import of_whole_episode, on_new_rows
from epireel.converters.mapping.resampling import SAME_TIME_NS
from epireel.converters.mapping.rows import Rows
from epireel.converters.pipeline.discovery import SourceEpisode
from epireel.converters.writing import edit_log
from epireel.converters.writing.content import Content, spread
from epireel.converters.writing.edit_log import ColumnFiles, IncomingLabels, merge
from epireel.converters.writing.revisions import column_files_of, write_labelled
from epireel.converters.writing.spec import Options
from epireel.converters.writing.transaction import Transaction
from epireel.schema import spans
from epireel.schema.errors import SourceError, StoreError
from epireel.schema.files import read_table
from epireel.schema.record import LOSSY_SOURCE, Edit, Labels, Record, bounds
from epireel.schema.spans import Array
from epireel.schema.storage import Storage
from epireel.schema.times import without_strays

_IF_THE_SAME = "If it is the same recording and the labels are still right, add --keep-labels."

Sizes = Mapping[str, tuple[int, ...]]
"""The height and width of each stream in its source, before any --resize."""


@dataclass(frozen=True)
class StoredEpisode:
    """A stored episode that a conversion may replace."""

    id: str
    fingerprint: str
    record: Record | None
    """None where it is damaged. The labels are then the catalog's, which cannot tell marks from findings."""
    labels: Labels
    column_files: ColumnFiles = field(default_factory=dict)

    @classmethod
    def of(cls, storage: Storage, record: Record) -> Self:
        return cls(
            record.id, record.fingerprint.content, record, edit_log.labels_of(record), column_files_of(storage, record)
        )

    def edits_to_keep(self, restated: Collection[str] = ()) -> set[Edit]:
        """The edits that a user would miss. An earlier run's task or outcome counts, unless it is `restated`."""
        active, labels = edit_log.active_edits(self.labels), self.labels
        values = [edit for edit in edit_log.latest(active).values() if edit.value is not None]
        kept = {edit for edit in values if edit.kind != "excluded" or edit.value}
        kept -= {edit for edit in kept if edit.by_convert and edit.kind in restated}
        kept |= {edit for edit, _ in edit_log.spans_of(active)}
        kept |= {edit for key in (None, *labels.shifted_keys) for edit, _ in labels.marks_in(key)}
        return kept | {edit for edit in edit_log.shifts_as_edits(labels) if labels.totals.get(edit.name or "")}


class Replacement:
    """A newly written episode, beside the stored one whose labels it may get."""

    def __init__(
        self, storage: Storage, stored: StoredEpisode, record: Record, origin: str, is_unchanged: bool = False
    ) -> None:
        """`is_unchanged` says that the recording is the same, and only its profile or its description differs."""
        self._storage, self._stored, self._origin = storage, stored, origin
        self._new, self._is_unchanged = Content(storage, record), is_unchanged
        self.notes: list[str] = []

    @cached_property
    def _old(self) -> Content | None:
        """None where it is too damaged to compare."""
        try:
            old = self._stored.record and Content(self._storage, self._stored.record)
            return old if old and len(old.table) else None
        except StoreError:
            return None

    @cached_property
    def _has_same_files(self) -> bool:
        """If so, a frame's number means the same in both, however it is paired with the rows."""
        old, new = self._stored.record, self._new.record
        if self._is_unchanged or old is None:
            return self._is_unchanged
        then, now = (Options.from_recorded(each.options).of_sources for each in (old, new))
        has_other_options = any(then[name] != now[name] for name in then.keys() & now.keys())
        return has_other_options and bool(old.fingerprint.files) and old.fingerprint.files == new.fingerprint.files

    def is_same_recording(self) -> bool:
        try:
            return self._has_same_files or bool(self._old and self._old.is_recording_of(self._new))
        except StoreError:
            return False

    def labelled(self, run: str, incoming: IncomingLabels, keep_labels: bool) -> tuple[Record, list[str]]:
        """The new record with the labels, and the conflicts. With `keep_labels`, values and pictures may differ."""
        is_remapped = self._follow_the_mapping(incoming.replaces)
        stored, record = self._stored, self._new.record
        labels, conflicts = merge(self._own_labels(), incoming)
        labels = labels if is_remapped else self._on_new_rows(labels, incoming.now, keep_labels)
        if not self._is_unchanged:
            labels = self._without_check_results(labels, incoming.labels)
        if stored.labels.columns and not (self._old and self._has_same_rows(self._old)):
            self.notes.append(f"it keeps columns derived from its earlier content: {', '.join(stored.labels.columns)}.")
        if stored.labels.totals and labels.totals:
            shifts = ", ".join(f"{key} {frames:+d}" for key, frames in labels.totals.items())
            self.notes.append(f"it keeps its shift ({shifts}). `epireel shift --total 0` removes it.")
        column_files = {**stored.column_files, **incoming.column_files}
        return write_labelled(self._storage, run, record, labels, column_files), conflicts

    def _on_new_rows(self, labels: Labels, now: int, keep_labels: bool) -> Labels:
        labels = self._on_new_times(labels, now)
        if self._old and self._has_same_files:
            self._require_shifts_to_hold(self._old, labels)
            labels = self._with_marks_on_their_frames(self._old, labels, now)
        elif self._old and not keep_labels:
            self._require_shifts_to_hold(self._old, labels)
            self._require_same_moments(self._old, labels)
        return labels

    def _follow_the_mapping(self, replaced: frozenset[int]) -> bool:
        """Under another mapping of the same files, move the stored labels to the new rows. True if that is done.

        It cannot be with this store's own shift, another cut, or a new recorded rate. The usual checks then decide.
        """
        stored, old, new = self._stored, self._old, self._new
        own = edit_log.without_replaced(stored.labels, replaced)
        own = _without_restated(own, stored.record, new.record)
        self._stored = dataclasses.replace(stored, labels=own)
        if not old or not self._has_same_files or own.totals or old.record.source_rows != new.record.source_rows:
            return False
        if old.record.mapping_steps == new.record.mapping_steps or _source_rate(old.record) != _source_rate(new.record):
            return False
        before, after = (
            np.maximum.accumulate(without_strays(each.table["timestamp_ns"].to_numpy())) for each in (old, new)
        )
        sums = any(
            part.get("resample") == "sum"
            for step in new.record.mapping_steps
            for part in step["rule"].get("action", [])
        )
        rows = Rows.at(before, slice(0, len(before)), np.append(after, before[-1] + SAME_TIME_NS + 1), sums)
        if np.array_equal(before, after):
            rows = Rows.unchanged(before, slice(0, len(before)))
        elif not sums and any("fps" in step["rule"] for step in old.record.mapping_steps):
            # The new rows are made from the source's, so a marked row reaches back by only one of those.
            reached = before.searchsorted(after + round(1e9 / _source_rate(old.record)) - SAME_TIME_NS) - 1
            rows = dataclasses.replace(rows, last=reached.clip(rows.before, rows.last))
        new_names = {own: name for name, own in new.record.source_streams.items()}
        names = {name: new_names.get(own) for name, own in old.record.source_streams.items()}
        record = replace(old.record, labels=replace(own, shifts=stored.labels.shifts))
        table = read_table(self._storage, record, record.table)
        whole = IncomingLabels(0, {}, of_whole_episode(own))
        moved = on_new_rows(whole, record, table, rows, new.table["timestamp_ns"], names)
        self._stored = dataclasses.replace(stored, labels=moved.labels or own, column_files=moved.column_files)
        return True

    def _own_labels(self) -> Labels:
        labels = self._stored.labels
        if self._stored.record:
            return labels
        self.notes.append(
            "its record was damaged, so its labels come from the catalog. Their times and any dismissals are lost, "
            "and the checks' marks now count as yours."
        )
        found = {("mark", span.reason, (span.start, span.stop)) for span in self._new.record.as_converted().findings}
        log = [edit for edit in labels.edits if (edit.kind, edit.name, edit.rows) not in found]
        return edit_log.with_edits(replace(labels, edits=[]), log)

    def _marked(self, labels: Labels) -> Array:
        """The stored episode's marks and spans, as far as they are still there."""
        own, now = (
            bounds([*each.spans, *(mark for key in (None, *each.shifted_keys) for _, mark in each.marks_in(key))])
            for each in (self._stored.labels, labels)
        )
        own = own.clip(0, self._stored.record.frames) if self._stored.record else own
        return spans.merge(spans.overlaps(own, spans.merge(now))[1])

    def _on_new_times(self, labels: Labels, now: int) -> Labels:
        if not any(edit.kind in edit_log.ROW_KINDS for edit in self._stored.labels.edits):
            return labels
        if self._old is None and self._is_unchanged:
            return labels
        times = self._new.table["timestamp_ns"].to_numpy()
        before = self._old.table["timestamp_ns"].to_numpy() if self._old else times[:0]
        if np.array_equal(before, times):
            return labels
        for start, stop in self._marked(labels).tolist():
            if stop > len(before) or not np.array_equal(before[start:stop], times[start:stop]):
                raise self._marks_would_move(labels, "do not have the same times")
        return edit_log.with_edits(labels, [Edit(edit_log.next_time(labels, now), "retimed")])

    def _require_same_moments(self, old: Content, labels: Labels) -> None:
        for start, stop in self._marked(labels).tolist():
            if not self._shows_the_same(old, np.arange(start, stop)):
                raise self._marks_would_move(labels, "show other values or pictures", _IF_THE_SAME)
        derived = [name for name in self._stored.labels.columns if name in labels.columns]
        if derived and not self._shows_the_same(old, np.arange(min(old.record.frames, self._new.record.frames))):
            raise SourceError(
                f"The derived column {derived[0]} was computed for other values or pictures than {self._origin} has. "
                f"Remove it with `epireel label --unset {derived[0]}`, and compute it again afterwards. " + _IF_THE_SAME
            )

    def _shows_the_same(self, old: Content, rows: Array) -> bool:
        new, few = self._new, spread(rows)
        streams = [name for name in old.record.streams if name in new.record.streams]
        return old.has_motion_of(new, rows) and all(
            old.has_frames_of(new, name, rows) or all(old.looks_like(new, name, few, few)) for name in streams
        )

    def _marks_would_move(self, labels: Labels, cause: str, advice: str = "") -> SourceError:
        rows = ", ".join(f"{start}:{stop}" for start, stop in self._marked(labels).tolist())
        return SourceError(
            f"The rows that you marked in {self._stored.id} ({rows}) {cause} in {self._origin}, so the marks would "
            "be on other moments. Remove them with `epireel label --unmark` or `--unspan`, then convert again."
            + (f" {advice}" if advice else "")
        )

    def _require_shifts_to_hold(self, old: Content, labels: Labels) -> None:
        """A shift corrects one pairing. On another, such as one that is corrected already, it does harm."""
        new, rows = self._new, np.arange(min(old.record.frames, self._new.record.frames))
        for key in sorted(self._stored.labels.totals.keys() & labels.totals.keys()):
            if key not in old.record.keys or key not in new.record.keys:
                continue  # writing the shift refuses it
            if key not in old.record.streams:
                then, now = (each.table.select([key])[: len(rows)].to_pydict() for each in (old, new))
                is_same = repr(then) == repr(now)
            elif self._has_same_files:
                is_same = old.record.source_streams[key] == new.record.source_streams.get(key)
                is_same &= np.array_equal(old.frames(key)[rows], new.frames(key)[rows])
            else:
                is_same = old.has_frames_of(new, key, rows)
            if not is_same or not (self._is_unchanged or old.has_motion_of(new, rows)):
                raise SourceError(
                    f"You shifted {key} of {self._stored.id} by {labels.totals[key]:+d}, and {self._origin} now pairs "
                    "it differently with the rows, so the shift would be wrong. Give the options that it was converted "
                    "with, or remove the shift with `epireel shift --total 0` and convert again."
                    + ("" if self._has_same_files else f" {_IF_THE_SAME}")
                )

    def _with_marks_on_their_frames(self, old: Content, labels: Labels, now: int) -> Labels:
        """A mark does not say which stream it is about, so it stays on its rows and also follows each one's frames."""
        new, at, added = self._new, edit_log.next_time(labels, now), []
        for name in sorted(old.record.streams.keys() & new.record.streams.keys()):
            before, after = old.frames(name), new.frames(name)
            if np.array_equal(before[: len(after)], after[: len(before)]):
                continue
            marks = [mark for _, mark in self._stored.labels.marks_in(name)]
            for mark in marks:
                follows = np.isin(after, before[max(mark.start, 0) : max(mark.stop, 0)])
                follows &= ~spans.to_mask(bounds(marks), len(follows))
                added += [Edit(at, "mark", mark.reason, rows=rows) for rows in spans.as_pairs(spans.runs(follows))]
        if added:
            self.notes.append("frames that you marked are now on other rows, which are marked too.")
        return edit_log.with_edits(labels, added)

    def _has_same_rows(self, old: Content) -> bool:
        new, rows = self._new, np.arange(old.record.frames)
        if (old.record.frames, old.record.streams.keys()) != (new.record.frames, new.record.streams.keys()):
            return False
        if self._has_same_files:
            same = [np.array_equal(old.frames(name), new.frames(name)) for name in old.record.streams]
        else:
            same = [old.has_frames_of(new, name, rows) for name in old.record.streams]
        return all(same) and old.has_motion_of(new, rows)

    def _without_check_results(self, labels: Labels, incoming: Labels | None) -> Labels:
        """The checks' marks, and the dismissals of findings, are about the earlier content."""
        own = {edit for edit in labels.edits if edit.kind == "dismiss"} - set(incoming.edits if incoming else ())
        checked = incoming.checked if incoming else None
        if (not own and labels.checked == checked) or (self._old and self._has_same_rows(self._old)):
            return labels
        self.notes.append(
            "the checks' marks were of its earlier content, so they and your dismissals were removed. "
            "Run `epireel check --mark`."
        )
        log = [edit for edit in labels.edits if edit not in own]
        return edit_log.with_edits(replace(labels, checked=checked, edits=[]), log)


def _without_restated(labels: Labels, old: Record | None, new: Record) -> Labels:
    """A task or an outcome that a rule newly gives ends that of an earlier run's flag."""
    steps = (each.mapping_steps if each else [] for each in (old, new))
    then, now = (dict(each[-1]["rule"] if each else {}) for each in steps)
    if not (names := [name for name in edit_log.TEXT_LABELS if now.get(name) not in (None, then.get(name))]):
        return labels
    edits = [edit for edit in labels.edits if not (edit.by_convert and edit.kind in names)]
    flags = {name: text for name, text in labels.from_convert.items() if name not in names}
    return edit_log.with_edits(replace(labels, edits=[], from_convert=flags), edits)


def _source_rate(record: Record) -> float:
    return float(record.mapping.source["fps"]) if record.mapping else record.fps


def is_lossy_copy(source: SourceEpisode, writing: Transaction, episode_id: str) -> bool:
    """Known before any work: a lossy episode of a store may replace only a lossy one that it was not made from."""
    is_lossy, content = (writing.stored(episode_id, name) for name in ("lossy", "fingerprint"))
    return source.record.lossy and (not is_lossy or source.descends_from(content))


def require_no_worse_pictures(stored: StoredEpisode, new: Record, sizes: Sizes, origin: str) -> None:
    """For a copy that comes back by way of an export. That has no lineage, so only its description shows it."""
    if (old := stored.record) is None or old.decisions.get(LOSSY_SOURCE):
        return
    for name in sorted(sizes.keys() & old.streams.keys()):
        (height, width), (old_height, old_width) = sizes[name], old.keys[name].shape[:2]
        if old.streams[name].lossy:
            continue
        if height * width < old_height * old_width:
            raise worse_pictures_error(origin, old.id, f"its {name} is {height}x{width}, not {old_height}x{old_width}")
        if new.decisions.get(LOSSY_SOURCE):
            raise worse_pictures_error(origin, old.id, f"its {name} is lossy")


def worse_pictures_error(origin: str, episode_id: str, cause: str) -> SourceError:
    return SourceError(
        f"{origin} has worse pictures than {episode_id}: {cause}. Such a copy never replaces better pictures. "
        "Convert the original recording, or keep both with --id-prefix."
    )
