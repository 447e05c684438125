"""The work on one episode, the same in this process, in a worker and on a cluster."""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import msgspec
import numpy as np

from ...schema import columns, spans
from ...schema.errors import EpireelError, SourceError
from ...schema.record import FileSum, Fingerprint, Labels, Record, bounds
from ...schema.snapshot import read_marker
from ...schema.spans import Array
from ...schema.storage import Storage
from ..api import Recording
from ..writing.draft import Draft, make_draft
from ..writing.options import Options
from ..writing.shifted_files import unshifted_table, write_shifted
from ..writing.writer import write_episode
from . import fingerprint
from .fetching import on_disk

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
    labels: Labels
    stored_content: str | None
    """The fingerprint of what the store holds under this id."""
    overwrite: bool
    damaged: bool
    to_recheck: Record | None
    """For a repair, the stored record. The episode is converted again if the source now describes it otherwise."""
    marked_times: Array | None
    """The stored times of the rows that a user marked."""
    checked_files: dict[str, FileSum] | None
    """The originals, if the checks' marks would still hold for a new conversion of the same."""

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
        known = [fingerprint.content(view, job.options, sums) for view in fingerprint.views_of(job.recording)]
        changed = job.stored_content not in (None, *known)
        is_sound = job.stored_content is not None and not changed and not job.damaged
        if is_sound and job.to_recheck is None:
            return Result(job.id, "skipped")
        if changed and not job.overwrite:
            raise SourceError(
                f"The store has this id from other files or options than {job.origin} has now, and was left alone. "
                "Use --overwrite to replace it, or --id-prefix to keep both."
            )
        spec = job.recording.describe(paths)
        spec = replace(spec, not_kept=[*spec.not_kept, *job.recording.ignored])
        draft = make_draft(spec, job.id, job.defaults)
        if is_sound and job.to_recheck and _holds_draft(job.storage, job.to_recheck, draft):
            return Result(job.id, "skipped")
        if (changed or is_sound) and job.labels.marks:
            _require_marks_fit(job, draft.table["timestamp_ns"].to_numpy())
        marks = [mark for mark in job.labels.marks if mark not in draft.description.findings]
        labels = msgspec.structs.replace(job.labels, marks=marks)
        notes = []
        if changed and labels.checked and job.checked_files != sums:
            labels = msgspec.structs.replace(labels, checked=None)
            notes.append("the checks' marks were of its earlier content, and are gone. Run `epireel check --mark`.")
        record = write_episode(job.storage, job.run, job.id, draft, job.options, current, labels)
        if labels.totals:
            record = write_shifted(job.storage, job.run, record)
            shifts = ", ".join(f"{key} {frames:+d}" for key, frames in labels.totals.items())
            notes.append(f"it keeps its shift ({shifts}). `epireel shift --total 0` takes that back.")
        return Result(job.id, "converted", record, notes=notes)


def _holds_draft(storage: Storage, record: Record, draft: Draft) -> bool:
    if any(getattr(record.as_converted(), name) != getattr(draft.description, name) for name in _VALUES):
        return False
    # As Parquet bytes, since NaN differs from itself.
    stored, fresh = (
        columns.encode_table(columns.decode_table(columns.encode_table(table.drop_columns(["bad", "bad_reasons"]))))
        for table in (unshifted_table(storage, record), draft.table)
    )
    return stored == fresh


def marked_times(times_ns: Array, labels: Labels) -> Array:
    return np.asarray(times_ns[spans.to_mask(bounds(labels.marks), len(times_ns))])


def _require_marks_fit(job: Job, times_ns: Array) -> None:
    if job.marked_times is None or not np.array_equal(job.marked_times, marked_times(times_ns, job.labels)):
        marks = ", ".join(f"{mark.start}:{mark.stop}" for mark in job.labels.marks)
        raise SourceError(
            f"The rows marked bad ({marks}) do not have the same times in {job.origin}, so the marks would fall on "
            "other moments. Take them back with `epireel label --unmark`, then convert again."
        )
