"""A conversion from start to end: plan, hand out the jobs, commit what comes back."""

import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

from epireel.common.progress import Progress
from epireel.common.text import byte_size, counted, normal_name, printable
from epireel.converters.formats.video_part import forgetting
from epireel.converters.pipeline.discovery import Claim, Found, fuller_path
from epireel.converters.pipeline.executors import Executor
from epireel.converters.pipeline.fingerprint import files_of
from epireel.converters.pipeline.ids import Renumbering, with_unique_ids
from epireel.converters.pipeline.job import Job, Result
from epireel.converters.pipeline.keeper import Keeper, Kept
from epireel.converters.pipeline.planner import Plan, Planner, RunSettings, are_kin
from epireel.converters.pipeline.summary import ConvertSummary, new_classes
from epireel.converters.writing.edit_log import merged
from epireel.converters.writing.labels import keep_removal, relabel, remember
from epireel.converters.writing.transaction import Transaction, transaction
from epireel.schema import layout
from epireel.schema.errors import DamageError, EpireelError, MissingFileError, UsageError
from epireel.schema.record import Labels, Record, to_fields
from epireel.schema.snapshot import read_record
from epireel.schema.storage import Storage

_RAW_GROWTH = 90
_REPEATS_OF_A_NOTE = 3


def prefixed(found: Found, prefix: str | None) -> Found:
    if not prefix:
        return found
    prefix = normal_name(prefix) + ("/" if prefix[-1].isalnum() else "")
    return replace(found, claims=[replace(each, id=prefix + each.id, prefix=prefix) for each in found.claims])


def run_conversion(
    found: Found, storage: Storage, settings: RunSettings, execute: Executor, progress: Progress
) -> tuple[ConvertSummary, list[str]]:
    """Also gives the tracebacks of the jobs that failed."""
    summary = ConvertSummary(storage.name, failed=dict(found.failures))
    for notice in found.notices:
        progress.say(f"Note: {printable(notice)}")
    details: list[str] = []
    if found.claims:
        with transaction(storage, progress, create=True) as writing, forgetting():
            claims = with_unique_ids(found.claims, writing, settings.options, summary.failed)
            for glob in settings.restore:
                if not any(replace(settings, restore=[glob]).restores(claim.id) for claim in claims):
                    raise UsageError(f"--restore {glob!r} is the id of no recording under SRC.")
            planner = Planner(writing, settings, progress)
            for remark, _ in new_classes(writing.before.catalog, "outcome", [settings.flags.get("outcome")]):
                progress.say(f"Note: {printable(remark)}")
            for episode_id in planner.damaged.keys() - {claim.id for claim in claims}:
                summary.failed[episode_id] = f"{planner.damaged[episode_id]}, and no SRC has its recording."
            details = Run(writing, planner, summary, progress).convert(claims, execute)
    for ids in (summary.converted, summary.skipped, summary.relabelled, summary.waiting):
        ids.sort()
    return summary, details


def _with_own_parts(jobs: list[Job]) -> list[Job]:
    users = Counter(str(file) for job in jobs for part in job.recording.parts.values() for file in part.files)

    def own(job: Job) -> list[str]:
        return [name for name, part in job.recording.parts.items() if all(users[str(file)] == 1 for file in part.files)]

    return [replace(job, own_parts=own(job)) for job in jobs]


class Run:
    def __init__(self, writing: Transaction, planner: Planner, summary: ConvertSummary, progress: Progress) -> None:
        self._writing, self._planner, self._summary, self._progress = writing, planner, summary, progress
        self._plans: dict[str, Plan] = {}
        self._now = time.time_ns()
        self._notes = Counter[str]()
        self._keeper = Keeper(writing, self._note)
        self._jobs: dict[str, Job] = {}

    def convert(self, claims: list[Claim], execute: Executor) -> list[str]:
        """Gives the tracebacks of the jobs that failed."""
        jobs = [job for claim in claims if (job := self._plan(claim))]
        try:
            with closing(self._keeper):
                details = self._execute(jobs, execute) if jobs else []
        except KeyboardInterrupt:
            self._unite_duplicates()  # the next run skips what was committed
            raise
        self._unite_duplicates()
        for note, count in self._notes.items():
            if count > _REPEATS_OF_A_NOTE:
                self._progress.say(f"Note, for {counted(count, 'episode')} in all: {note}")
        return details

    def _unite_duplicates(self) -> None:
        """Skipped episodes count where a repair has just given them their marks, or a run was killed before this."""
        summary, planner, marker = self._summary, self._planner, self._writing.before.marker
        is_due = planner.settings.repair or (marker and marker.unswept_runs)
        others = summary.skipped + summary.relabelled if is_due else []
        for duplicate, first in planner.duplicates.unite(summary.converted, others, planner.settings.repair):
            self._note(duplicate, f"it is of the same recording as {first}. A split keeps the two on one side.")

    def _execute(self, jobs: list[Job], execute: Executor) -> list[str]:
        self._announce_raw(jobs)
        jobs = _with_own_parts(jobs)
        self._jobs = {job.id: job for job in jobs}
        self._writing.begin()
        details, renumbering = [], Renumbering(self._writing, self._planner, self._plans)
        with closing(execute(jobs)) as results, self._progress.counting("Converting", len(jobs), "episode"):
            for result in results:
                details += [result.details] if result.details else []
                status = "waiting for the others:" if renumbering.holds_back(result) else self._take(result)
                self._progress.advance(f"{status} {result.id}")
        for result in renumbering.settled():
            self._take(result)
        return details

    def _plan(self, claim: Claim) -> Job | None:
        try:
            plan = self._plans[claim.id] = self._planner.plan(claim, self._now)
            if plan.job is None:
                self._skip(claim.id)
        except EpireelError as error:
            self._summary.failed[claim.id] = str(error)
            return None
        return plan.job

    def _take(self, result: Result) -> str:
        try:
            if result.record:
                keep_removal(self._writing, result.record)
                path = {} if result.is_other_recording else self._path(result.id)
                self._writing.commit(to_fields(result.record) | path | self._side_files(result))
                self._planner.duplicates.add(result.id)
                self._planner.damaged.pop(result.id, None)
                self._summary.converted.append(result.id)
                self._tell(result.record, result.notes)
                self._tell_conflicts(result.id, result.conflicts)
            elif result.status == "left out":
                self._note(result.id, result.message)
                self._summary.skipped.append(result.id)
            elif result.status == "skipped":
                self._skip(result.id)
                news = {**result.news, **self._path(result.id), **self._side_files(result)}
                remember(self._writing, result.id, result.stamp, news)
            elif result.status == "waiting":
                self._summary.waiting.append(result.id)
                return "still being recorded:"
            else:
                self._summary.failed[result.id] = result.message
        except EpireelError as error:
            self._summary.failed[result.id] = str(error)
            return "failed"
        return result.status

    def _path(self, episode_id: str) -> dict[str, str]:
        """The record's `source_path`, given what the store knew of it."""
        seen = self._plans[episode_id].claim.source_path
        known = self._writing.stored(episode_id, "path_under_src") if self._writing.holds(episode_id) else None
        return {"source_path": path} if (path := fuller_path(known, seen) if seen else known) else {}

    def _side_files(self, result: Result) -> dict[str, Kept]:
        if result.own is None:
            return {}
        source = self._plans[result.id].claim.stored
        before: Kept = {}
        if self._writing.holds(result.id):
            with suppress(MissingFileError, DamageError):
                held = read_record(self._writing.storage, self._writing.stored(result.id, "record"))[0]
                # Under another profile, or by way of a copy, it is still the recording that they came with.
                is_same = not set(held.lineage).isdisjoint((result.record or held).lineage)
                if is_same or (source and are_kin(source, held.lineage)):
                    before = held.side_files
        return {"side_files": self._keeper.keep(self._jobs[result.id], result.own, source, before, result.record)}

    def _skip(self, episode_id: str) -> None:
        plan, stored = self._plans[episode_id], partial(self._writing.stored, episode_id)
        if not self._writing.holds(episode_id):
            self._note(episode_id, "it was removed from this store, and stays out. --restore ID brings it back.")
            self._summary.skipped.append(episode_id)
            return
        brought, conflicts, folder = plan.brought, list[str](), stored("source_folder")
        moved = {"source_folder": plan.source_folder} if plan.source_folder and plan.source_folder != folder else {}
        # A record of an earlier release has no path, and is not written again for that alone.
        known, path = stored("path_under_src"), self._path(episode_id)
        news = moved | (path if plan.source_folder and (moved or (known and known != path["source_path"])) else {})

        def change(record: Record, at: int) -> Labels:
            labels, conflicts[:] = merged(record.labels, brought)
            return labels

        # A flag that agrees with a later record's label is noted too, so that its repeats are known as such.
        is_first = layout.record_number(stored("record")) == 1
        may_change = (
            news or brought.labels or any(not is_first or text != stored(name) for name, text in brought.flags.items())
        )
        # A repair also writes the marks that a shift by 1.1.0 left out of the table.
        may_change = may_change or (self._planner.settings.repair and stored("bad_frames"))
        is_relabelled = may_change and relabel(self._writing, episode_id, change, brought.versions, news)
        (self._summary.relabelled if is_relabelled else self._summary.skipped).append(episode_id)
        self._tell_conflicts(episode_id, conflicts)
        if (
            plan.claim.stored
            and plan.claim.stored.lossy
            and not plan.source_folder
            and self._planner.settings.overwrite
        ):
            self._note(episode_id, "its pictures stay. SRC is a lossy copy, from which only labels come back.")
        if moved:
            self._note(episode_id, f"its source_folder was {folder}, and is now {plan.source_folder}.")
        for name, text in brought.flags.items():
            if text != stored(name):
                self._note(episode_id, f"its {name} stays {stored(name)!r}, as `epireel label` set it.")

    def _tell_conflicts(self, episode_id: str, conflicts: Sequence[str]) -> None:
        """Every one, however often it repeats, since a person's edit gives way in each."""
        for conflict in conflicts:
            self._summary.conflicts.setdefault(episode_id, []).append(conflict)
            self._progress.say(printable(f"Note: {episode_id}: {conflict}"))

    def _tell(self, record: Record, notes: Sequence[str]) -> None:
        for note in (*record.notes, *notes):
            self._note(record.id, note)
        if record.not_kept:
            self._note(record.id, f"not carried over: {'; '.join(record.not_kept)}.")

    def _note(self, episode_id: str, note: str) -> None:
        note = printable(note)
        self._notes[note] += 1
        if self._notes[note] <= _REPEATS_OF_A_NOTE:
            self._progress.say(f"Note: {printable(episode_id)}: {note}")

    def _announce_raw(self, jobs: list[Job]) -> None:
        recordings = [job.recording for job in jobs if job.options.profile == "raw"]
        files = {file for recording in recordings for file in files_of(recording)}
        if recordings:
            most = _RAW_GROWTH * sum(file.status().size for file in files)
            estimate = f": expect up to {byte_size(most)}" if most and not jobs[0].options.resize else ""
            self._progress.say(f"The raw profile takes about {_RAW_GROWTH}x the size of compressed video{estimate}.")
