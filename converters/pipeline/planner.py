"""What each found recording needs, given what the store holds: nothing, new labels, or a job."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property, partial
from typing import Any

from epireel.common.progress import Progress
from epireel.converters.api import Recording
from epireel.converters.pipeline import fingerprint
from epireel.converters.pipeline.discovery import Claim, Stored
from epireel.converters.pipeline.duplicates import Duplicates
from epireel.converters.pipeline.job import Job
from epireel.converters.pipeline.overwrite import Held
from epireel.converters.writing import edit_log
from epireel.converters.writing.edit_log import Brought
from epireel.converters.writing.spec import Options
from epireel.converters.writing.transaction import Transaction
from epireel.schema import layout
from epireel.schema.errors import DamageError, MissingFileError, SourceError, StoreError
from epireel.schema.files import damage_in
from epireel.schema.record import DOUBTFUL_PAIRING, Edit, Labels, Record, Removal, Span
from epireel.schema.snapshot import read_record, read_removal
from epireel.schema.spans import PADDING

# MERGED from kinship.py: Whether an episode of another store is the very one that this store holds, so that only
# labels need to come.


def copy_of(content: str, describe: Any = None) -> Recording:
    """The episode with this fingerprint, as the recording of a copy."""
    return Recording(describe=describe, shaped_by={"episode": content})


def descends_from(source: Stored, content: str) -> bool:
    """1.0.0 kept no lineage, but the fingerprint of a copy follows from that of its original."""
    as_copied = fingerprint.content(copy_of(content), Options.from_recorded(source.options), {})
    return content in source.lineage or as_copied == source.lineage[0]


def are_kin(source: Stored, lineage: list[str]) -> bool:
    return any(descends_from(source, content) for content in lineage)


# MERGED from planner.py: What each found recording needs, given what the store holds: nothing, new labels, or a job.


@dataclass(frozen=True)
class RunSettings:
    """What a run was asked for."""

    options: Options
    flags: Mapping[str, str] = field(default_factory=dict)
    """The task and the outcome, where they are given."""
    overwrite: bool = False
    repair: bool = False
    restore: Sequence[str] = ()
    """Globs of the ids of removed episodes that may come back."""
    keep_labels: bool = False

    def restores(self, episode_id: str) -> bool:
        return any(glob == episode_id or fnmatchcase(episode_id, glob) for glob in self.restore)


@dataclass(frozen=True)
class Plan:
    job: Job | None
    brought: Brought
    claim: Claim
    source_folder: str | None = None
    """Where the recording lies now, if this is the one that the episode was made from."""


class Planner:
    def __init__(self, writing: Transaction, settings: RunSettings, progress: Progress) -> None:
        self._writing, self.settings = writing, settings
        self.duplicates = Duplicates(writing)
        self._unreadable = {
            key: writing.before.unreadable[path]
            for key, path in layout.newest_records(writing.before.unreadable).items()
        }
        self.damaged = dict(self._find_damage(progress)) if settings.repair else {}

    @cached_property
    def removals(self) -> list[Removal]:
        """Those that can be read."""
        found = []
        for path in self._writing.before.removed.values():
            with suppress(MissingFileError, DamageError):
                found.append(read_removal(self._writing.storage, path))
        return found

    def _find_damage(self, progress: Progress) -> Iterable[tuple[str, str]]:
        ids = self._writing.before.catalog["id"].to_pylist()
        with progress.counting("Checking", len(ids), "episode"):
            for episode_id in ids:
                record = self._record(episode_id)
                problems = [str(record)] if isinstance(record, StoreError) else damage_in(self._writing.storage, record)
                if problems:
                    yield episode_id, problems[0]
                progress.advance()

    def _record(self, episode_id: str) -> Record | StoreError:
        try:
            return read_record(self._writing.storage, self._writing.stored(episode_id, "record"))[0]
        except StoreError as error:
            if type(error) is StoreError:  # not damage: it is too new for us, or out of reach
                raise
            return error

    def plan(self, claim: Claim, now: int) -> Plan:
        settings, is_stored = self.settings, self._writing.holds(claim.id)
        options = settings.options
        if is_stored and settings.repair:
            options = Options.from_recorded(json.loads(self._writing.stored(claim.id, "options")))
        recording = claim.prepare(options.of_sources)
        brought, defaults = Brought(now, {**claim.flags, **settings.flags}), claim.defaults(recording)
        if claim.stored:
            brought = replace(brought, labels=claim.stored.labels, versions=claim.stored.versions)
        plan = Plan(None, brought, claim, defaults["source_folder"])
        stamps = (fingerprint.stamp(view, options) for view in fingerprint.views_of(recording))
        if is_stored and not settings.repair and self._writing.stored(claim.id, "stamp") in stamps:
            return plan
        if is_stored and claim.stored and self._brings_only_labels(claim.id, claim.stored):
            return Plan(None, replace(brought, is_from_parent=False), claim)
        if is_stored and claim.stored and self._would_lose_pictures(claim.id, claim.stored):
            raise SourceError(
                f"{claim.origin} is a lossy or resized copy, and never replaces the better pictures of this store. "
                "Convert the original recording, or keep both with --id-prefix."
            )
        job = Job(
            storage=self._writing.storage,
            run=self._writing.run,
            id=claim.id,
            origin=str(claim.origin),
            defaults=defaults,
            recording=recording,
            options=options,
            brought=brought,
            overwrite=settings.overwrite,
            repair=settings.repair,
            keep_labels=settings.keep_labels,
            damaged=claim.id in self.damaged,
        )
        if is_stored:
            return replace(plan, job=self._replacing(job))
        if not settings.restores(claim.id) and (path := self._writing.before.removed.get(layout.record_key(claim.id))):
            try:
                removal = read_removal(self._writing.storage, path)
            except (MissingFileError, DamageError):
                return plan  # the catalog still says that it was removed
            is_a_copy = claim.stored and are_kin(claim.stored, removal.lineage)
            # A repair gives a removal of an earlier release what it takes to know the recording under another id.
            is_known = removal.content_digest is not None if settings.repair else removal.stamp in stamps
            if is_a_copy or is_known:
                return plan
            return replace(plan, job=replace(job, stored_content=removal.lineage[0], removal=removal))
        error = self._unreadable.get(layout.record_key(claim.id)) if self._unreadable else None
        if error and type(error) is StoreError:
            raise error
        if error and not settings.overwrite:
            raise StoreError(
                f"{error}, and the catalog lacks it too, so its labels and options are lost. Restore the record from "
                "a copy, or give them again with --overwrite."
            )
        return replace(plan, job=job)

    def _brings_only_labels(self, episode_id: str, source: Stored) -> bool:
        """As a copy does that comes back. A run that asks for other pictures than the stored ones means more."""
        settings, record = self.settings, self._record(episode_id)
        if isinstance(record, StoreError) or episode_id in self.damaged:
            return False
        if (record.frames, record.fps) != (source.frames, source.fps) or not are_kin(source, record.lineage):
            return False
        if self._would_lose_pictures(episode_id, source):
            return True
        asked, stored = settings.options, Options.from_recorded(record.options)
        is_copy_of_source = source.lineage[0] in record.lineage[1 + len(record.former_fingerprints) :]
        fits = (asked.profile, asked.resize) == (stored.profile, stored.resize)
        fits |= asked.profile == "exact" and not is_copy_of_source
        comes_back = descends_from(source, record.fingerprint.content)
        return fits and (comes_back or not (settings.overwrite or settings.repair))

    def _would_lose_pictures(self, episode_id: str, source: Stored) -> bool:
        """A lossy episode replaces only one that is lossy too, and that it was not made from."""
        stored = partial(self._writing.stored, episode_id)
        return source.lossy and (not stored("lossy") or descends_from(source, stored("fingerprint")))

    def _replacing(self, job: Job) -> Job:
        job = replace(job, stored_content=self._writing.stored(job.id, "fingerprint"))
        # A doubt may come from its neighbours in a shared file, which can be mended while its own part stays the same.
        if any(span["reason"].startswith(DOUBTFUL_PAIRING) for span in self._writing.stored(job.id, "bad_intervals")):
            job = replace(job, repair=True)
        if not job.overwrite and not job.repair:
            return job
        record = self._record(job.id)
        held = self._from_the_catalog(job, record) if isinstance(record, StoreError) else Held.of(job.storage, record)
        return replace(job, held=held)

    def _from_the_catalog(self, job: Job, damage: StoreError) -> Held:
        """Its labels there are the latest."""
        stored, theirs = partial(self._writing.stored, job.id), job.brought.labels
        marks = [Span(**span) for span in stored("bad_intervals")]
        if any(mark.reason == PADDING for mark in marks) and not (theirs and theirs.shifts) and not job.overwrite:
            raise StoreError(
                f"{damage}. The episode was shifted, and only that record said how. Restore it from a copy, or "
                "add --overwrite and shift it again."
            )
        # Their times are lost. They must not give way to SRC's in this very run, nor outrank a copy's later on.
        at = edit_log.next_time(theirs, job.brought.now) if theirs else edit_log.UNTIMED
        edit, derived = partial(Edit, at), json.loads(stored("derived"))
        log = [edit(name, value=stored(name)) for name in (*edit_log.LABELLED, "excluded") if stored(name)]
        log += [edit("mark", mark.reason, rows=(mark.start, mark.stop)) for mark in marks if mark.reason != PADDING]
        log += [edit("span", value=span["reason"], rows=(span["start"], span["stop"])) for span in stored("spans")]
        log += [edit("field", *item) for item in json.loads(stored("fields")).items()]
        log += [edit("column", *item) for item in derived.items()]
        versions = {each: (job.storage, layout.derived_path(stored("arrays"), each)) for each in derived.values()}
        labels = edit_log.with_edits(
            Labels(from_convert=dict(job.brought.flags), shifts=theirs.shifts if theirs else []), log
        )
        return Held(job.id, None, labels, versions)
