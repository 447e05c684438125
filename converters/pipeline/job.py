"""The work on one recording: the planner's decision, a function for each decision, and the possible results.

A job runs alike in this process, in a worker and on a cluster. It writes data files, and commits nothing. The commit
also syncs them.
"""

import shlex
import time
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, assert_never

import msgspec
import pyarrow as pa

from epireel.converters.api import Recording
from epireel.converters.formats.parts import holding_clips
from epireel.converters.pipeline import fingerprint
from epireel.converters.pipeline.fingerprint import on_disk
from epireel.converters.pipeline.overwrite import Replacement, Sizes, StoredEpisode, require_no_worse_pictures
from epireel.converters.pipeline.side_files import OwnArchive, pack_own_files
from epireel.converters.writing.content import Content, motion_digests
from epireel.converters.writing.draft import UNUSUAL_VIDEO, Draft, make_draft
from epireel.converters.writing.edit_log import IncomingLabels, merge
from epireel.converters.writing.revisions import unshifted_table, write_labelled
from epireel.converters.writing.spec import Options
from epireel.converters.writing.writer import write_episode
from epireel.schema import columns, layout
from epireel.schema.errors import EpireelError, SourceError
from epireel.schema.files import read_table
from epireel.schema.migrations.conversions import NO_MOTION
from epireel.schema.record import Fingerprint, Labels, Record, Removal
from epireel.schema.snapshot import read_marker
from epireel.schema.storage import Storage

T = TypeVar("T")

_RECHECKED_FIELDS = (
    *("state", "action", "findings", "segments", "held_out", "task", "task_spans", "outcome"),
    *("embodiment", "fps", "clock", "alignment", "absent"),
)


@dataclass(frozen=True)
class Add:
    """The id is free: convert the recording."""


@dataclass(frozen=True)
class Compare:
    """The files' sizes or times have changed: skip the recording if its content is the same, and else refuse it."""

    fingerprint: str


@dataclass(frozen=True)
class Overwrite:
    """Skip the recording if its content is the same, and else replace the episode."""

    stored: StoredEpisode


@dataclass(frozen=True)
class Recheck:
    """Describe the recording even if it is unchanged, and replace the episode if the description differs."""

    stored: StoredEpisode


@dataclass(frozen=True)
class Repair:
    """The episode is damaged: write it again."""

    stored: StoredEpisode


@dataclass(frozen=True)
class CompareRemoved:
    """The id is a removed episode's, but the files look different: find out whether it is the same recording."""

    removal: Removal


@dataclass(frozen=True)
class IdentifyRemoved:
    """The id is a removed episode's, whose removal has no digests: compute them. The recording stays out."""

    removal: Removal


Decision = Add | Compare | Overwrite | Recheck | Repair | CompareRemoved | IdentifyRemoved


@dataclass(frozen=True)
class Written:
    """A recording that is new under this id. `ids.Renumbering` may still give it a stored episode's labels."""

    id: str
    record: Record
    archive: OwnArchive
    conflicts: Sequence[str]
    sizes: Sizes
    notes: Sequence[str] = ()
    seconds: float = 0.0
    """The work that is lost if it is not committed."""


@dataclass(frozen=True)
class Rewritten:
    """The stored episode's recording, written again with its labels."""

    id: str
    record: Record
    archive: OwnArchive
    conflicts: Sequence[str]
    notes: Sequence[str]
    seconds: float


@dataclass(frozen=True)
class Unchanged:
    """The content is the same. With the new `stamp`, the next run need not read the files."""

    id: str
    stamp: str


@dataclass(frozen=True)
class Rechecked:
    """The stored episode is right. Its record gets the side files as they are now, and the `fields` that it lacks."""

    id: str
    stamp: str
    record: Record
    archive: OwnArchive
    fields: Mapping[str, Any]


@dataclass(frozen=True)
class StillRemoved:
    """The recording stays out. Its removal gets the `fields`: a new stamp, or digests."""

    id: str
    fields: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class LeftOut:
    """The recording was written, but is not committed, since it matches a removal."""

    id: str
    reason: str


@dataclass(frozen=True)
class Growing:
    """The files are still being written."""

    id: str


@dataclass(frozen=True)
class Failed:
    id: str
    message: str
    traceback: str = ""


Result = Written | Rewritten | Unchanged | Rechecked | StillRemoved | LeftOut | Growing | Failed


class IfChanged(Enum):
    """What the user allows when an id comes with other content than the store has, or had, under it."""

    REFUSE = auto()
    OVERWRITE = auto()
    OVERWRITE_AND_KEEP_LABELS = auto()


@dataclass(frozen=True, kw_only=True)
class Job:
    """It is pickled and sent to a worker."""

    storage: Storage
    run: str
    id: str
    origin: str
    recording: Recording
    defaults: dict[str, str]
    """For the fields that its EpisodeSpec leaves out."""
    options: Options
    incoming: IncomingLabels
    decision: Decision
    if_changed: IfChanged
    own_parts: Collection[str] = ()
    """The parts whose files no other job of the run uses."""
    draft: Draft | None = None
    """What a mapping has made of the recording. It is set in the worker."""

    def execute(self) -> Result:
        return self.with_files(partial(carry_out, self))

    def with_files(self, work: Callable[["Files"], T]) -> T | Result:
        """Do some work on the recording's files, unless they are still being written."""

        def on_files(stamp: str) -> T:
            began = time.monotonic()
            with holding_clips(), on_disk(self.recording) as (paths, sums):
                content = fingerprint.content(self.recording, self.options, sums)
                return work(Files(paths, Fingerprint(content, stamp, sums), began))

        def watched() -> T | Result:
            stamp = fingerprint.stamp(self.recording, self.options)
            if self.recording.may_be_growing and fingerprint.is_growing(self.recording, self.options):
                return Growing(self.id)
            result = self.guarded(partial(on_files, stamp))  # a file that is still being written looks damaged
            return result if fingerprint.stamp(self.recording, self.options) == stamp else Growing(self.id)

        return self.guarded(watched)

    def guarded(self, work: Callable[[], T]) -> T | Result:
        try:
            return work()
        except Exception as error:
            cause = str(error) if isinstance(error, EpireelError) else f"{self.origin}: {type(error).__name__}: {error}"
            return self._failure(cause, traceback.format_exc())

    def failed(self, cause: str) -> Result:
        return self._failure(f"{self.origin} could not be converted: {cause}.")

    def probe(self) -> Callable[[], bool]:
        return partial(_has_run, self.storage, self.run)

    def _failure(self, message: str, details: str = "") -> Result:
        # Nobody asked for a removed recording, so it is no failure if it cannot be read.
        if isinstance(self.decision, IdentifyRemoved):
            return StillRemoved(self.id)
        return Failed(self.id, message, details)


@dataclass(frozen=True)
class Files:
    """The recording's files on this machine's disk, and their fingerprint."""

    paths: dict[str, Path]
    fingerprint: Fingerprint
    began: float = field(default_factory=time.monotonic)
    """When the work on them did."""
    archives: list[OwnArchive] = field(default_factory=list)
    """Its own archive once that is packed, since all cuts have the same."""


def carry_out(job: Job, files: Files) -> Result:
    match job.decision:
        case Add():
            return _add(job, files, _describe(job, files))
        case Compare(content):
            return _compare(job, files, content)
        case Overwrite(stored):
            return _overwrite(job, files, stored)
        case Recheck(stored):
            return _recheck(job, files, stored)
        case Repair(stored):
            return _repair(job, files, stored)
        case CompareRemoved(removal):
            return _compare_removed(job, files, removal)
        case IdentifyRemoved(removal):
            return _identify_removed(job, files, removal)
        case _:
            assert_never(job.decision)


def draft_of(
    recording: Recording, paths: dict[str, Path], episode_id: str, defaults: Mapping[str, str], fps: float | None = None
) -> Draft:
    """The only way from a source's description to the writer. `fps` stands in if the source has no rate."""
    spec = recording.describe(paths)
    needs_a_rate = spec.fps is None and spec.timestamps_ns is None
    spec = replace(spec, not_kept=[*spec.not_kept, *recording.ignored], fps=fps if needs_a_rate else spec.fps)
    return replace(make_draft(spec, episode_id, defaults), needs_a_rate=needs_a_rate)


def _describe(job: Job, files: Files) -> Draft:
    return job.draft or draft_of(job.recording, files.paths, job.id, job.defaults)


def digests_of(draft: Draft) -> dict[str, str]:
    return dict(draft.digests) or motion_digests(draft.table, draft.keys)


def _add(job: Job, files: Files, draft: Draft) -> Written:
    return _with_incoming_labels(job, files, draft, _write(job, files, draft))


def _compare(job: Job, files: Files, content: str) -> Unchanged:
    if stamp := _stamp_if_same(job, files, content):
        return Unchanged(job.id, stamp)
    raise changed_error(job)


def _overwrite(job: Job, files: Files, stored: StoredEpisode) -> Result:
    if stamp := _stamp_if_same(job, files, stored.fingerprint):
        return Unchanged(job.id, stamp)
    return _replace(job, files, stored, _describe(job, files), is_unchanged=False)


def _recheck(job: Job, files: Files, stored: StoredEpisode) -> Result:
    is_unchanged = _check_for_change(job, files, stored)
    draft, record = _describe(job, files), stored.record
    # An episode that matches only `Recording.formerly` was made without some of its files.
    if record and stored.fingerprint == files.fingerprint.content and _matches_draft(job.storage, record, draft):
        fields = _missing_fields(job, record, draft)
        return Rechecked(job.id, files.fingerprint.stamp, record, _own_archive(job, files), fields)
    return _replace(job, files, stored, draft, is_unchanged)


def _repair(job: Job, files: Files, stored: StoredEpisode) -> Result:
    is_unchanged = _check_for_change(job, files, stored)
    return _replace(job, files, stored, _describe(job, files), is_unchanged)


def _compare_removed(job: Job, files: Files, removal: Removal) -> Result:
    if stamp := _stamp_if_same(job, files, removal.lineage[0]):
        return StillRemoved(job.id, {"stamp": stamp})
    draft = _describe(job, files)
    digests = digests_of(draft)
    if digests and digests["content_digest"] == removal.content_digest:
        return StillRemoved(job.id, {"stamp": files.fingerprint.stamp, **digests})
    if job.if_changed is IfChanged.REFUSE:
        raise removed_id_error(job)
    return _add(job, files, draft)


def _identify_removed(job: Job, files: Files, removal: Removal) -> StillRemoved:
    if not (stamp := _stamp_if_same(job, files, removal.lineage[0])):
        return StillRemoved(job.id)
    draft = _describe(job, files)
    return StillRemoved(job.id, {"stamp": stamp, **(digests_of(draft) or NO_MOTION)})


def _stamp_if_same(job: Job, files: Files, content: str) -> str | None:
    """The stamp to remember, if the recording has this fingerprint."""
    view = fingerprint.view_that_made(content, job.recording, job.options, files.fingerprint.files)
    return fingerprint.stamp(view, job.options) if view else None


def _check_for_change(job: Job, files: Files, stored: StoredEpisode) -> bool:
    """True if the recording is unchanged. A changed one is refused, unless the run may overwrite."""
    is_unchanged = _stamp_if_same(job, files, stored.fingerprint) is not None
    if not is_unchanged and job.if_changed is IfChanged.REFUSE:
        raise changed_error(job)
    return is_unchanged


def changed_error(job: Job) -> SourceError:
    return SourceError(
        "The store already has this id, but from other files or options. Nothing was changed. To keep both, use "
        f"another --out, or --id-prefix. To replace the stored episode and its pictures with {job.origin}, use "
        "--overwrite."
    )


def removed_id_error(job: Job) -> SourceError:
    return SourceError(
        "The store had this id before, but from other files or options, and that episode was removed. To convert "
        f"{job.origin} under the same id, add --restore {shlex.quote(job.id)}."
    )


def _write(job: Job, files: Files, draft: Draft) -> Record:
    record = write_episode(job.storage, job.run, job.id, draft, job.options, files.fingerprint)
    digests = digests_of(draft) or Content(job.storage, record).digests()
    return msgspec.structs.replace(record, **digests)


def _with_incoming_labels(job: Job, files: Files, draft: Draft, record: Record) -> Written:
    labels, conflicts = merge(Labels(), job.incoming)
    record = write_labelled(job.storage, job.run, record, labels, job.incoming.column_files)
    archive = _own_archive(job, files)
    return Written(job.id, record, archive, conflicts, _picture_sizes(draft), seconds=time.monotonic() - files.began)


def _replace(job: Job, files: Files, stored: StoredEpisode, draft: Draft, is_unchanged: bool) -> Written | Rewritten:
    """Write the episode again. It keeps its labels if it is still the same recording."""
    former = _former_fingerprints(job, files, stored.record)
    others = [each for each in former if each != files.fingerprint.content]
    record = msgspec.structs.replace(_write(job, files, draft), former_fingerprints=others)
    is_unchanged = (is_unchanged or bool(former)) and is_same_cut(stored.record, record.source_rows)
    replacement = replacement_of(stored, record, job, is_unchanged)
    if not replacement.is_same_recording():
        return _with_incoming_labels(job, files, draft, record)
    if not is_unchanged:
        require_no_worse_pictures(stored, record, _picture_sizes(draft), job.origin)
    keep_labels = job.if_changed is IfChanged.OVERWRITE_AND_KEEP_LABELS
    record, conflicts = replacement.labelled(job.run, job.incoming, keep_labels)
    archive = _own_archive(job, files)
    return Rewritten(job.id, record, archive, conflicts, replacement.notes, time.monotonic() - files.began)


def is_same_cut(old: Record | None, rows: tuple[int, int]) -> bool:
    """The same files do not make one episode, if a mapping now takes other rows of them."""
    if old is None or layout.uncut_id(old.id) == old.id:
        return True
    (start, stop), (first, last) = old.source_rows, rows
    return 2 * (min(stop, last) - max(start, first)) > max(stop, last) - min(start, first)


def replacement_of(stored: StoredEpisode, record: Record, job: Job, is_unchanged: bool = False) -> Replacement:
    if stored.record and record.recording == job.defaults["recording"]:
        record = msgspec.structs.replace(record, recording=stored.record.recording)  # it stays on its side of a split
    return Replacement(job.storage, stored, record, job.origin, is_unchanged)


def _former_fingerprints(job: Job, files: Files, stored: Record | None) -> list[str]:
    """Those of the stored episode, if only its options differ. Copies of it can then still send labels."""
    if stored is None:
        return []
    content, options = stored.fingerprint.content, Options.from_recorded(stored.options)
    is_same = fingerprint.view_that_made(content, job.recording, options, files.fingerprint.files)
    return [content, *stored.former_fingerprints] if is_same else []


def _picture_sizes(draft: Draft) -> Sizes:
    return {name: stream.pictures.coding.shape[:2] for name, stream in draft.streams.items()}


def _own_archive(job: Job, files: Files) -> OwnArchive:
    if not files.archives:
        files.archives.append(pack_own_files(job.recording, job.own_parts, files.paths))
    return files.archives[0]


def _missing_fields(job: Job, stored: Record, draft: Draft) -> dict[str, Any]:
    """What a record can be given without writing its episode again."""
    fields: dict[str, Any] = {} if stored.content_digest else Content(job.storage, stored).digests()
    fields["not_kept"] = list(dict.fromkeys([*stored.not_kept, *draft.description.not_kept]))
    if draft.description.recording != job.defaults["recording"]:
        fields["recording"] = draft.description.recording
    return fields


def _matches_draft(storage: Storage, record: Record, draft: Draft) -> bool:
    if any(getattr(record.as_converted(), name) != getattr(draft.description, name) for name in _RECHECKED_FIELDS):
        return False
    if {name: record.keys[name].kind for name in record.streams} != {name: s.kind for name, s in draft.streams.items()}:
        return False
    if record.decisions.get(UNUSUAL_VIDEO) != draft.description.decisions.get(UNUSUAL_VIDEO):
        return False
    if record.signals.keys() != draft.signals.keys():
        return False
    tables = [each.drop_columns(["bad", "bad_reasons"]) for each in (unshifted_table(storage, record), draft.table)]
    signals = ((read_table(storage, record, path), draft.signals[name]) for name, path in record.signals.items())
    return _are_equal(*tables) and all(_are_equal(*pair) for pair in signals)


def _are_equal(one: pa.Table, other: pa.Table) -> bool:
    """As Parquet bytes, since NaN differs from itself."""
    first, second = (columns.encode_table(columns.decode_table(columns.encode_table(each))) for each in (one, other))
    return first == second


def _has_run(storage: Storage, run: str) -> bool:
    """The run's token is in the store's marker, so a machine that reads it there sees the same store."""
    marker = read_marker(storage)
    return marker is not None and run in marker.unswept_runs
