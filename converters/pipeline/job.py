"""The work on one episode, the same in this process, in a worker and on a cluster."""

import shlex
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import msgspec
import pyarrow as pa

from epireel.converters.api import Recording
from epireel.converters.pipeline import fingerprint
from epireel.converters.pipeline.fingerprint import on_disk
from epireel.converters.pipeline.overwrite import Held, Replacement, Sizes, require_no_poorer
from epireel.converters.pipeline.side_files import Packed, is_shared, keepsakes, packed
from epireel.converters.writing import draft as oddities
from epireel.converters.writing.content import Content, motion_marks
from epireel.converters.writing.draft import Draft, make_draft
from epireel.converters.writing.edit_log import Brought, merged
from epireel.converters.writing.revisions import unshifted_table, write_labelled
from epireel.converters.writing.spec import Options
from epireel.converters.writing.writer import write_episode
from epireel.schema import columns, files
from epireel.schema.errors import EpireelError, SourceError
from epireel.schema.record import FileSum, Fingerprint, Labels, Record, Removal
from epireel.schema.snapshot import read_marker
from epireel.schema.storage import Storage

_READ_FROM_THE_SOURCE = (
    *("state", "action", "findings", "segments", "held_out", "task", "task_spans", "outcome"),
    *("embodiment", "fps", "clock", "alignment"),
)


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
    repair: bool
    """The episode is converted again if the source now describes it otherwise."""
    keep_labels: bool
    damaged: bool
    stored_content: str | None = None
    """The fingerprint of what the store holds, or held, under this id."""
    held: Held | None = None
    """The stored episode, if the run may replace it."""
    removal: Removal | None = None
    own_parts: Collection[str] = ()
    """The parts whose files no other job of the run uses."""

    @property
    def to_recheck(self) -> Record | None:
        return self.held.record if self.held and self.repair else None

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
    status: Literal["converted", "skipped", "left out", "waiting", "failed"]
    record: Record | None = None
    message: str = ""
    details: str = ""
    notes: Sequence[str] = ()
    conflicts: Sequence[str] = ()
    own: Packed | None = None
    """Its own side files and wrappers, if it was converted or rechecked."""
    stamp: str | None = None
    """For one that is skipped: how its files look now, so that the next run need not read them."""
    news: Mapping[str, Any] = field(default_factory=dict)
    """For one that is rechecked and skipped: fields that its record lacks."""
    is_other_recording: bool = False
    """Its id was another recording's, whose labels it has not been given."""
    sizes: Sizes = field(default_factory=dict)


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
        view = fingerprint.view_that_made(job.stored_content, job.recording, job.options, sums)
        skipped = Result(job.id, "skipped", stamp=fingerprint.stamp(view, job.options) if view else stamp)
        if view and not job.damaged and not job.repair:
            return skipped
        if job.removal and job.repair and not view:
            return replace(skipped, stamp=None)
        if job.stored_content and not view and not job.overwrite and not job.removal:
            raise SourceError(
                f"The store has this id from other files or options than {job.origin} has now, and was left alone. "
                "Use --overwrite to replace it, pictures and all, or --id-prefix to keep both."
            )
        spec = job.recording.describe(paths)
        spec = replace(spec, not_kept=[*spec.not_kept, *job.recording.ignored])
        draft, stored = make_draft(spec, job.id, job.defaults), job.held.record if job.held else None
        marks = motion_marks(draft.table, draft.keys)
        if job.removal and (view or job.removal.content_digest == marks.get("content_digest", "")):
            return replace(skipped, news=marks)
        if job.removal and not job.overwrite:
            raise removed_id_error(job)
        # One that matches only an earlier release's view was made without some of its files.
        is_current = job.stored_content == current.content and not job.damaged
        if is_current and job.to_recheck and _holds_draft(job.storage, job.to_recheck, draft):
            return replace(skipped, own=_own_files(job, paths), news=_lacking(job, job.to_recheck, draft))
        former = _former_fingerprints(job, stored, sums)
        record = write_episode(job.storage, job.run, job.id, draft, job.options, current)
        others = [each for each in former if each != current.content]
        marks = marks or Content(job.storage, record).marks()
        record = msgspec.structs.replace(record, former_fingerprints=others, **marks)
        result = _with_labels(job, record, draft, is_unchanged=bool(view or former))
        return replace(result, own=_own_files(job, paths))


def removed_id_error(job: Job) -> SourceError:
    return SourceError(
        f"An episode with this id was removed from the store, and was made from other files or options than "
        f"{job.origin} has now. To bring this one in, add --restore {shlex.quote(job.id)}."
    )


def _with_labels(job: Job, record: Record, draft: Draft, is_unchanged: bool) -> Result:
    sizes = {name: stream.pictures.coding.shape[:2] for name, stream in draft.streams.items()}
    if job.held:
        replacement = replacing(job, job.held, record, is_unchanged)
        if replacement.is_same_recording():
            if not is_unchanged:
                require_no_poorer(job.held, record, sizes, job.origin)
            record, conflicts = replacement.labelled(job.run, job.brought, job.keep_labels)
            return Result(job.id, "converted", record, notes=replacement.notes, conflicts=conflicts)
    labels, conflicts = merged(Labels(), job.brought)
    record = write_labelled(job.storage, job.run, record, labels, job.brought.versions, None)
    is_other = bool(job.held or job.removal)
    return Result(job.id, "converted", record, conflicts=conflicts, is_other_recording=is_other, sizes=sizes)


def replacing(job: Job, held: Held, record: Record, is_unchanged: bool = False) -> Replacement:
    if held.record and record.recording == job.defaults["recording"]:
        record = msgspec.structs.replace(record, recording=held.record.recording)  # it stays on its side of a split
    return Replacement(job.storage, held, record, job.origin, is_unchanged)


def _lacking(job: Job, stored: Record, draft: Draft) -> dict[str, Any]:
    """What this release knows of an episode whose values are right, and an earlier one did not note."""
    news: dict[str, Any] = {} if stored.content_digest else Content(job.storage, stored).marks()
    news["not_kept"] = list(dict.fromkeys([*stored.not_kept, *draft.description.not_kept]))
    if draft.description.recording != job.defaults["recording"]:
        news["recording"] = draft.description.recording
    return news


def _own_files(job: Job, paths: dict[str, Path]) -> Packed:
    own = (each for each in keepsakes(job.recording) if not is_shared(each, job.recording, job.own_parts))
    return packed(each.at(paths, job.recording) for each in own)


def _holds_draft(storage: Storage, record: Record, draft: Draft) -> bool:
    if any(getattr(record.as_converted(), name) != getattr(draft.description, name) for name in _READ_FROM_THE_SOURCE):
        return False
    if {name: record.keys[name].kind for name in record.streams} != {name: s.kind for name, s in draft.streams.items()}:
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


def _former_fingerprints(job: Job, stored: Record | None, sums: dict[str, FileSum]) -> list[str]:
    """If the stored episode is this recording but for its profile, copies of it can still bring their labels back."""
    if stored is None:
        return []
    made = fingerprint.view_that_made(
        stored.fingerprint.content, job.recording, Options.from_recorded(stored.options), sums
    )
    return [stored.fingerprint.content, *stored.former_fingerprints] if made else []
