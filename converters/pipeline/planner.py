"""What each found recording needs, given what the store holds: nothing, new labels, or a job."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import msgspec

from ...common.progress import Progress
from ...schema import layout
from ...schema.errors import StoreError
from ...schema.files import damage_in, read_table
from ...schema.record import Labels, Record, Span
from ...schema.shifts import PADDING
from ...schema.snapshot import read_record
from ..writing.labels import LABELLED, with_given
from ..writing.options import Options
from ..writing.transaction import Transaction
from . import fingerprint
from .discovery import Claim
from .job import Job, marked_times


@dataclass(frozen=True)
class RunSettings:
    """What a run was asked for."""

    options: Options
    labels: Labels
    overwrite: bool = False
    repair: bool = False


@dataclass(frozen=True)
class Plan:
    job: Job | None
    given: Labels


class Planner:
    def __init__(self, writing: Transaction, settings: RunSettings, progress: Progress) -> None:
        self._writing, self._settings = writing, settings
        self._unreadable = {
            key: writing.before.unreadable[path]
            for key, path in layout.newest_records(writing.before.unreadable).items()
        }
        self.damaged = dict(self._find_damage(progress)) if settings.repair else {}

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

    def plan(self, claim: Claim) -> Plan:
        settings, is_stored = self._settings, self._writing.holds(claim.id)
        options = settings.options
        if is_stored and settings.repair:
            options = Options.from_recorded(json.loads(self._writing.stored(claim.id, "options")))
        recording = claim.prepare(options.of_sources)
        flags = {name: text for name in LABELLED if (text := getattr(settings.labels, name))}
        given = msgspec.structs.replace(claim.labels, **flags)
        damaged = claim.id in self.damaged
        stamps = (fingerprint.stamp(view, options) for view in fingerprint.views_of(recording))
        if is_stored and not settings.repair and self._writing.stored(claim.id, "stamp") in stamps:
            return Plan(None, given)
        job = Job(
            storage=self._writing.storage,
            run=self._writing.run,
            id=claim.id,
            origin=str(claim.origin),
            defaults=claim.defaults,
            recording=recording,
            options=options,
            labels=with_given(Labels(), given),
            stored_content=None,
            overwrite=settings.overwrite,
            damaged=damaged,
            to_recheck=None,
            marked_times=None,
            checked_files=None,
        )
        if is_stored:
            return Plan(self._replacing(job, given), given)
        error = self._unreadable.get(layout.record_key(claim.id)) if self._unreadable else None
        if error and type(error) is StoreError:
            raise error
        if error and not settings.overwrite:
            raise StoreError(
                f"{error}, and the catalog lacks it too, so its labels and options are lost. Restore the record from "
                "a copy, or give them again with --overwrite."
            )
        return Plan(job, given)

    def _replacing(self, job: Job, given: Labels) -> Job:
        stored = partial(self._writing.stored, job.id)
        job = replace(job, stored_content=stored("fingerprint"))
        if not job.overwrite and not self._settings.repair:
            return job
        record, times = self._record(job.id), None
        if isinstance(record, StoreError):
            # The catalog's labels are the latest. It does not tell marks from findings; the job drops the repeats.
            marks = [Span(**span) for span in stored("bad_intervals")]
            if any(mark.reason == PADDING for mark in marks) and not job.labels.shifts and not job.overwrite:
                raise StoreError(
                    f"{record}. The episode was shifted, and only that record said how. Restore it from a copy, or "
                    "add --overwrite and shift it again."
                )
            marks = [mark for mark in marks if mark.reason != PADDING]
            labels = msgspec.structs.replace(job.labels, task=stored("task"), outcome=stored("outcome"), marks=marks)
            return replace(job, labels=labels)
        labels = with_given(record.labels, given)
        if labels.marks:
            with suppress(StoreError):  # without its table, only unchanged content can keep the marks
                times = marked_times(read_table(job.storage, record, record.table)["timestamp_ns"].to_numpy(), labels)
        is_read_alike = Options.from_recorded(record.options).of_sources == job.options.of_sources
        return replace(
            job,
            labels=labels,
            marked_times=times,
            checked_files=record.fingerprint.files if is_read_alike and record.fingerprint.files else None,
            to_recheck=record if self._settings.repair else None,
        )
