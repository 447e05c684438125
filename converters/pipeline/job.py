"""The work on one episode, the same in this process, in a worker and on a cluster."""

import traceback
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np
import pyarrow as pa

from ...schema import columns, files, spans
from ...schema.errors import EpireelError, SourceError
from ...schema.record import Edit, FileSum, Fingerprint, Labels, Record, bounds
from ...schema.snapshot import read_marker
from ...schema.spans import Array
from ...schema.storage import Storage
from ..api import Recording
from ..writing import edits, oddities
from ..writing.draft import Draft, make_draft
from ..writing.labelled_files import Versions, write_labelled
from ..writing.merging import Brought, merged
from ..writing.options import Options
from ..writing.shifted_files import unshifted_table
from ..writing.writer import write_episode
from . import fingerprint
from .fetching import on_disk
from .keeping import Packed, is_shared, keepsakes, packed

_VALUES = ("state", "action", "findings", "segments", "held_out", "task_spans")


@dataclass(frozen=True, kw_only=True)
class Job:
    storage: Storage
    run: str
    id: str
    origin: str
    recording: Recording
    defaults: dict[str, str]
    options: Options
    brought: Brought
    overwrite: bool
    damaged: bool
    labels: Labels = field(default_factory=Labels)
    """Those of the stored episode that it may replace."""
    versions: Versions = field(default_factory=dict)
    marks_hold_findings: bool = False
    stored_content: str | None = None
    """The fingerprint of what the store holds, or held, under this id."""
    is_removed: bool = False
    to_recheck: Record | None = None
    """For a repair, the stored record. The episode is converted again if the source now describes it otherwise."""
    stored_options: Options | None = None
    former_fingerprints: Sequence[str] = ()
    stored_times: Array | None = None
    checked_files: dict[str, FileSum] | None = None
    """The originals, if the checks' marks would still hold for a new conversion of the same."""
    own_parts: Collection[str] = ()
    """The parts whose files no other job of the run uses."""

    def execute(self) -> "Result":
        return _run(self)

    def failed(self, cause: str) -> "Result":
        return Result(self.id, "failed", message=f"{self.origin} could not be converted: {cause}.")

    def probe(self) -> Callable[[], bool]:
        return partial(_has_run, self.storage, self.run)


def _has_run(storage: Storage, run: str) -> bool:
    """This run's token is in the store's marker, so a machine that reads it there sees the same store."""
    marker = read_marker(storage)
    return marker is not None and run in marker.unswept_runs


@dataclass(frozen=True)
class Result:
    id: str
    status: Literal["converted", "skipped", "waiting", "failed"]
    record: Record | None = None
    message: str = ""
    details: str = ""
    notes: Sequence[str] = ()
    conflicts: Sequence[str] = ()
    own: Packed | None = None
    """Its own side files and wrappers, if it was converted or rechecked."""
    stamp: str | None = None
    """For one that is skipped: how its files look now, so that the next run need not read them."""


def _run(job: Job) -> Result:
    try:
        before = fingerprint.stamp(job.recording, job.options)
        if job.recording.may_be_growing and fingerprint.is_growing(job.recording, job.options):
            return Result(job.id, "waiting")
        try:
            result = _convert(job, before)
        except EpireelError as error:
            result = Result(job.id, "failed", message=str(error), details=traceback.format_exc())
        return result if fingerprint.stamp(job.recording, job.options) == before else Result(job.id, "waiting")
    except Exception as error:
        cause = str(error) if isinstance(error, EpireelError) else f"{job.origin}: {type(error).__name__}: {error}"
        return Result(job.id, "failed", message=cause, details=traceback.format_exc())


def _convert(job: Job, stamp: str) -> Result:
    with on_disk(job.recording) as (paths, sums):
        current = Fingerprint(fingerprint.content(job.recording, job.options, sums), stamp, sums)
        views = reversed(fingerprint.views_of(job.recording))
        known = {fingerprint.content(view, job.options, sums): fingerprint.stamp(view, job.options) for view in views}
        skipped = Result(job.id, "skipped", stamp=known.get(job.stored_content or ""))
        changed = job.stored_content not in (None, *known)
        is_sound = job.stored_content is not None and not changed and not job.damaged
        if is_sound and job.to_recheck is None:
            return skipped
        if changed and job.is_removed:
            raise SourceError(
                f"An episode with this id was removed from the store, and was made from other files or options than "
                f"{job.origin} has now. Use --overwrite to bring this one in."
            )
        if changed and not job.overwrite:
            raise SourceError(
                f"The store has this id from other files or options than {job.origin} has now, and was left alone. "
                "Use --overwrite to replace it, pictures and all, or --id-prefix to keep both."
            )
        spec = job.recording.describe(paths)
        spec = replace(spec, not_kept=[*spec.not_kept, *job.recording.ignored])
        draft = make_draft(spec, job.id, job.defaults)
        # One that matches only an earlier release's view was made without some of its files.
        is_current = is_sound and job.stored_content == current.content
        if is_current and job.to_recheck and _holds_draft(job.storage, job.to_recheck, draft):
            return replace(skipped, own=_own_files(job, paths))
        labels, conflicts = merged(_own_labels(job, draft), job.brought)
        if changed or is_sound:
            labels = _on_new_times(job, labels, draft.table["timestamp_ns"].to_numpy())
        former, notes = _former_fingerprints(job, sums), []
        if job.marks_hold_findings:
            notes.append(
                "its record was damaged, so its labels come from the catalog. Their times and any dismissals are lost, "
                "and the checks' marks now count as yours."
            )
        if job.labels.columns and (is_sound or not former):
            notes.append(f"it keeps columns derived from its earlier content: {', '.join(job.labels.columns)}.")
        if changed and labels.checked and job.checked_files != sums:
            labels = msgspec.structs.replace(labels, checked=None)
            notes.append("the checks' marks were of its earlier content, and are gone. Run `epireel check --mark`.")
        record = write_episode(job.storage, job.run, job.id, draft, job.options, current)
        others = [each for each in former if each != current.content]
        record = msgspec.structs.replace(record, former_fingerprints=others)
        record = write_labelled(job.storage, job.run, record, labels, {**job.versions, **job.brought.versions}, None)
        if labels.totals:
            shifts = ", ".join(f"{key} {frames:+d}" for key, frames in labels.totals.items())
            notes.append(f"it keeps its shift ({shifts}). `epireel shift --total 0` takes that back.")
        return Result(job.id, "converted", record, notes=notes, conflicts=conflicts, own=_own_files(job, paths))


def _own_files(job: Job, paths: dict[str, Path]) -> Packed:
    own = (each for each in keepsakes(job.recording) if not is_shared(each, job.recording, job.own_parts))
    return packed(each.at(paths, job.recording) for each in own)


def _holds_draft(storage: Storage, record: Record, draft: Draft) -> bool:
    if any(getattr(record.as_converted(), name) != getattr(draft.description, name) for name in _VALUES):
        return False
    if record.decisions.get(oddities.DECISION) != draft.description.decisions.get(oddities.DECISION):
        return False
    if record.signals.keys() != draft.signals.keys():
        return False
    tables = [each.drop_columns(["bad", "bad_reasons"]) for each in (unshifted_table(storage, record), draft.table)]
    signals = ((files.read_table(storage, record, path), draft.signals[name]) for name, path in record.signals.items())
    return _are_equal(*tables) and all(_are_equal(*pair) for pair in signals)


def _are_equal(one: pa.Table, other: pa.Table) -> bool:
    """As Parquet bytes, since NaN differs from itself."""
    first, second = (columns.encode_table(columns.decode_table(columns.encode_table(each))) for each in (one, other))
    return first == second


def _former_fingerprints(job: Job, sums: dict[str, FileSum]) -> list[str]:
    """If the stored episode is this recording but for its profile, copies of it can still bring their labels back."""
    if job.stored_options is None or job.stored_content is None:
        return []
    as_stored = [fingerprint.content(view, job.stored_options, sums) for view in fingerprint.views_of(job.recording)]
    return [job.stored_content, *job.former_fingerprints] if job.stored_content in as_stored else []


def _own_labels(job: Job, draft: Draft) -> Labels:
    if not job.marks_hold_findings:
        return job.labels
    found = {("mark", span.reason, (span.start, span.stop)) for span in draft.description.findings}
    log = [edit for edit in job.labels.edits if (edit.kind, edit.name, edit.rows) not in found]
    return edits.with_edits(msgspec.structs.replace(job.labels, edits=[]), log)


def _on_new_times(job: Job, labels: Labels, times_ns: Array) -> Labels:
    """The marks and spans that were made on the stored rows must keep their moments."""
    before, own = job.stored_times, job.labels.marks + job.labels.spans
    has_edits_of_rows = any(edit.kind in edits.OF_ROWS for edit in job.labels.edits)
    if not has_edits_of_rows or (before is not None and np.array_equal(before, times_ns)):
        return labels
    _, kept = spans.overlaps(bounds(own), spans.merge(bounds(labels.marks + labels.spans)))
    for start, stop in kept.tolist():
        if before is None or not np.array_equal(before[start:stop], times_ns[start:stop]):
            rows = ", ".join(f"{start}:{stop}" for start, stop in spans.merge(kept).tolist())
            raise SourceError(
                f"The rows that you marked ({rows}) do not have the same times in {job.origin}, so the marks would "
                "fall on other moments. Take them back with `epireel label --unmark` or `--unspan`, then convert again."
            )
    return edits.with_edits(labels, [Edit(edits.next_time(labels, job.brought.now), "retimed")])
