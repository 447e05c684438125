"""A conversion from start to end: plan each recording, hand out the jobs, and commit their results.

Written episodes are committed in groups of about a second of work, since a drive syncs many files nearly as fast as
one. An episode is reported as converted only once its group is durable.
"""

import signal
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, assert_never

from epireel.common.progress import Progress
from epireel.common.text import byte_size, counted, glob_matcher, printable
from epireel.converters.formats.parts import clearing_remembered
from epireel.converters.pipeline.discovery import Discovery, FoundRecording, fuller_path
from epireel.converters.pipeline.executors import Executor
from epireel.converters.pipeline.fingerprint import files_of
from epireel.converters.pipeline.ids import Renumbering, former_ids, with_unique_ids
from epireel.converters.pipeline.job import (
    Failed,
    Growing,
    Job,
    LeftOut,
    Rechecked,
    Result,
    Rewritten,
    StillRemoved,
    Unchanged,
    Written,
)
from epireel.converters.pipeline.mapped_job import MappedJob, MappedResults
from epireel.converters.pipeline.matching import amend_record
from epireel.converters.pipeline.planner import MergeLabels, Planner, RunSettings, SkipRemoved, SkipUnchanged
from epireel.converters.pipeline.side_files import SideFileWriter, shared_side_files
from epireel.converters.pipeline.summary import ConvertSummary, Notes, choosing_hint
from epireel.converters.writing.copied_findings import copy_findings
from epireel.converters.writing.edit_log import IncomingLabels, merge
from epireel.converters.writing.erasure import erase
from epireel.converters.writing.labels import new_classes
from epireel.converters.writing.locking import transaction
from epireel.converters.writing.revisions import relabel
from epireel.converters.writing.transaction import NewRecord, Transaction
from epireel.schema import layout
from epireel.schema.errors import EpireelError, UsageError
from epireel.schema.record import Labels, Record, to_fields
from epireel.schema.storage import Storage

_RAW_GROWTH = 90
_GROUP_S = 1.0


class _Finished(NamedTuple):
    """A job whose line of progress waits for a commit."""

    id: str
    last_episode: str
    status: str
    episodes: int


def run_conversion(
    discovery: Discovery, storage: Storage, settings: RunSettings, execute: Executor, progress: Progress
) -> tuple[ConvertSummary, list[str]]:
    """Also returns the tracebacks of the jobs that failed."""
    summary = ConvertSummary(storage.name, failed=dict(discovery.failures))
    for notice in discovery.notices:
        progress.say(f"Note: {printable(notice)}")
    if not discovery.recordings:
        return summary, []
    with transaction(storage, progress, create=True) as writing, clearing_remembered():
        recordings = with_unique_ids(discovery.recordings, writing, settings.options, summary.failed)
        recordings = [found for found in recordings if settings.chooses(found.id)]
        if former := former_ids(recordings, writing):
            recordings = [found for found in recordings if found.id not in former]
            summary.skipped += former.values()
            progress.say(
                f"Note: a plug-in has converted {counted(len(former), 'recording')} already, such as "
                f"{printable(min(former.values()))}. Those stay as they are."
            )
        planner = Planner(writing, settings, progress)
        ids = {name for found in recordings for name in (found.id, *planner.removals.cuts_of(found.id))}
        _require_restore_to_match(settings, ids)
        for remark, _ in new_classes(writing.before.catalog, "outcome", [settings.flags.get("outcome")]):
            progress.say(f"Note: {printable(remark)}")
        for episode_id in filter(settings.chooses, planner.damaged.keys() - ids):
            summary.failed[episode_id] = f"{planner.damaged[episode_id]}, and no SRC has its recording."
        run = Run(writing, planner, summary, progress)
        run.convert(recordings, execute)
        if settings.repair:
            erase(writing, checks_all=True)
    for listed in (summary.converted, summary.skipped, summary.relabelled, summary.waiting):
        listed.sort()
    return summary, run.tracebacks


class Run:
    """Fills in the summary. A recording that fails does not stop the others."""

    def __init__(self, writing: Transaction, planner: Planner, summary: ConvertSummary, progress: Progress) -> None:
        self._writing, self._planner, self._summary, self._progress = writing, planner, summary, progress
        self._notes = Notes(progress)
        self._side_files = SideFileWriter(writing, planner.removals, self._notes.add)
        self._found: dict[str, FoundRecording] = {}
        self._jobs: dict[str, Job] = {}
        self._hints = Counter[str]()
        self._group: list[tuple[Written | Rewritten, NewRecord]] = []
        self._finished: list[_Finished] = []
        self._with_findings: dict[str, IncomingLabels] = {}
        self.tracebacks: list[str] = []

    def convert(self, recordings: list[FoundRecording], execute: Executor) -> None:
        self._found, now = {found.id: found for found in recordings}, time.time_ns()
        jobs = [job for found in recordings for job in self._plan(found, now)]
        try:
            with closing(self._side_files):
                if jobs:
                    self._execute(_with_own_parts(jobs), execute)
        except KeyboardInterrupt:
            self._complete_episodes()  # what was committed is read from now on, and the next run skips it
            raise
        self._complete_episodes()
        self._notes.count_repeats()
        self._summary.hints += [hint.replace("{}", counted(count, "episode"), 1) for hint, count in self._hints.items()]

    def _complete_episodes(self) -> None:
        self._unite_duplicates()
        copy_findings(self._writing, self._with_findings)

    def _plan(self, found: FoundRecording, now: int) -> list[Job | MappedJob]:
        """A plan that needs no job is carried out at once."""
        jobs: list[Job | MappedJob] = []
        try:
            for episode_id, plan in self._planner.plan(found, now).items():
                self._found[episode_id] = found
                match plan:
                    case Job() | MappedJob():
                        jobs.append(plan)
                    case SkipUnchanged(incoming, source_folder):
                        self._skip_unchanged(episode_id, incoming, source_folder)
                    case MergeLabels(incoming):
                        self._merge_labels(found, incoming)
                    case SkipRemoved():
                        self._skip_removed(episode_id)
                    case _:
                        assert_never(plan)
        except EpireelError as error:
            self._summary.failed[found.id] = str(error)
        return jobs

    def _execute(self, jobs: list[Job | MappedJob], execute: Executor) -> None:
        self._announce_raw_size(list(map(_whole, jobs)))
        self._jobs = {job.id: _whole(job) for job in jobs}
        mapped, cut_anew = {job.id: job for job in jobs if isinstance(job, MappedJob)}, list[MappedResults]()
        self._writing.begin()
        renumbering = Renumbering(self._writing, self._planner, self._found, self._jobs)
        with self._progress.counting("Converting", len(jobs), "episode"), closing(execute(jobs)) as results:
            try:
                for each in results:
                    own = self._of_episodes(mapped[each.id], each) if isinstance(each, MappedResults) else [each]
                    for result in own:
                        is_held_back = isinstance(result, Written) and renumbering.holds_back(result)
                        status = "waiting for the others:" if is_held_back else self._accept(result)
                    self._finished.append(_Finished(each.id, own[-1].id, status, len(own)))
                    cut_anew += [each] if isinstance(each, MappedResults) and each.superseded else []
                    if status != "converted" or sum(result.seconds for result, _ in self._group) >= _GROUP_S:
                        self._commit_group()
            finally:
                self._commit_group()
        for result in renumbering.results():
            self._accept(result)
            self._commit_group()
        for each in cut_anew:
            self._supersede(each)

    def _of_episodes(self, job: MappedJob, mapped: MappedResults) -> list[Result]:
        """From here on, each episode is treated as a recording of its own."""
        for result, incoming in mapped.results:
            self._jobs[result.id], self._found[result.id] = job.job_of(result.id, incoming), self._found[job.id]
        return [result for result, _ in mapped.results]

    def _supersede(self, mapped: MappedResults) -> None:
        """Only once all of the new episodes are there, so that no row is ever missing."""
        if any(result.id in self._summary.failed for result, _ in mapped.results):
            return
        for episode_id in mapped.superseded:
            self._notes.add(episode_id, "its recording is now cut otherwise, so it stays only in the history.")
            self._planner.removals.supersede(episode_id)

    def _accept(self, result: Result) -> str:
        """Put a result into the store and the summary, or into the group. Returns the words for the progress line."""
        try:
            match result:
                case Written():
                    self._add_to_group(result, {})
                    return "converted"
                case Rewritten():
                    self._add_to_group(result, self._source_path(result.id))
                    return "converted"
                case Unchanged() | Rechecked():
                    self._keep(result)
                    return "skipped"
                case StillRemoved():
                    self._skip_removed(result.id)
                    self._planner.removals.amend(result.id, result.fields)
                    return "skipped"
                case LeftOut():
                    self._notes.add(result.id, f"{result.reason}, so it stays out. To convert it, add --restore ID.")
                    self._summary.skipped.append(result.id)
                    return "left out"
                case Growing():
                    self._summary.waiting.append(result.id)
                    return "still being recorded:"
                case Failed():
                    self._summary.failed[result.id] = result.message
                    self.tracebacks += [result.traceback] if result.traceback else []
                case _:
                    assert_never(result)
        except EpireelError as error:
            self._summary.failed[result.id] = str(error)
        return "failed"

    def _add_to_group(self, result: Written | Rewritten, fields: Mapping[str, str]) -> None:
        record, writing = result.record, self._writing
        self._planner.removals.make_room_for(record)
        writing.unsynced.update(record.files)
        self._group.append((result, writing.checked({**to_fields(record), **fields, **self._write_side_files(result)})))
        if writing.storage.remote:  # nothing is synced there, so waiting would gain nothing
            self._commit_episodes()

    def _commit_group(self) -> None:
        self._commit_episodes()
        finished, self._finished = self._finished, []
        for each in finished:
            status = "failed" if each.last_episode in self._summary.failed else each.status
            self._progress.advance(f"{status} {each.id}" + (f", in {each.episodes} cuts" if each.episodes > 1 else ""))

    def _commit_episodes(self) -> None:
        """If that fails, all of them do."""
        if not self._group:
            return
        # An episode that is committed but not counted would never be compared with its duplicates.
        with nullcontext() if self._writing.storage.remote else _delaying_ctrl_c():
            group, self._group = self._group, []
            try:
                self._writing.commit_all([new for _, new in group])
            except EpireelError as error:
                self._summary.failed |= {result.id: str(error) for result, _ in group}
                return
            for result, _ in group:
                self._count_as_converted(result)

    def _count_as_converted(self, result: Written | Rewritten) -> None:
        record = result.record
        self._planner.duplicates.add(record.id)
        self._planner.damaged.pop(record.id, None)
        self._summary.converted.append(record.id)
        self._note_findings(record.id, self._jobs[record.id].incoming)
        for note in (*record.notes, *result.notes):
            self._notes.add(record.id, note)
        if record.not_kept:
            self._notes.add(record.id, f"not carried over: {'; '.join(record.not_kept)}.")
        self._report_conflicts(record.id, result.conflicts)
        if not self._found[record.id].is_from_memory and (hint := choosing_hint(record)):
            self._hints[hint] += 1

    def _keep(self, result: Unchanged | Rechecked) -> None:
        job = self._jobs[result.id]
        self._skip_unchanged(job.id, job.incoming, job.defaults["source_folder"])
        fields: dict[str, Any] = self._source_path(job.id)
        if isinstance(result, Rechecked):
            fields = {**result.fields, **fields, **self._write_side_files(result)}
        amend_record(self._writing, job.id, fields, result.stamp)

    def _write_side_files(self, result: Written | Rewritten | Rechecked) -> dict[str, Any]:
        job, source = self._jobs[result.id], self._found[result.id].from_store
        shared = shared_side_files(job.recording, job.own_parts)
        return {"side_files": self._side_files.write(result.record, result.archive, shared, source)}

    def _source_path(self, episode_id: str) -> dict[str, str]:
        """That field of a stored episode's record, as it should be now."""
        seen, known = self._found[episode_id].source_path, self._writing.stored(episode_id, "path_under_src")
        path = fuller_path(known, seen) if seen else known
        return {"source_path": path} if path else {}

    def _skip_removed(self, episode_id: str) -> None:
        self._notes.add(episode_id, "it was removed from this store, and stays out. --restore ID brings it back.")
        self._summary.skipped.append(episode_id)

    def _skip_unchanged(self, episode_id: str, incoming: IncomingLabels, source_folder: str) -> None:
        old_folder, old_path = (self._writing.stored(episode_id, name) for name in ("source_folder", "path_under_src"))
        path = self._source_path(episode_id)
        if source_folder and source_folder != old_folder:
            self._relabel(episode_id, incoming, {"source_folder": source_folder, **path})
            self._notes.add(episode_id, f"its source_folder was {old_folder}, and is now {source_folder}.")
        elif source_folder and old_path and old_path != path["source_path"]:  # one without a path is not rewritten
            self._relabel(episode_id, incoming, path)
        else:
            self._relabel(episode_id, incoming, {})

    def _merge_labels(self, found: FoundRecording, incoming: IncomingLabels) -> None:
        self._relabel(found.id, incoming, {})
        if self._planner.settings.overwrite and found.from_store and found.from_store.record.lossy:
            self._notes.add(found.id, "its pictures stay. SRC is a lossy copy, so only its labels are taken.")

    def _relabel(self, episode_id: str, incoming: IncomingLabels, fields: Mapping[str, str]) -> None:
        """Give a stored episode the incoming labels and these fields, and count it as relabelled or skipped."""
        conflicts: list[str] = []

        def change(record: Record, at: int) -> Labels:
            labels, conflicts[:] = merge(record.labels, incoming)
            return labels

        may_change = fields or self._labels_may_change(episode_id, incoming)
        if may_change and relabel(self._writing, episode_id, change, incoming.column_files, fields):
            self._summary.relabelled.append(episode_id)
        else:
            self._summary.skipped.append(episode_id)
        self._report_conflicts(episode_id, conflicts)
        self._note_findings(episode_id, incoming)
        for name, text in incoming.flags.items():
            if text != (stored := self._writing.stored(episode_id, name)):
                self._notes.add(episode_id, f"its {name} stays {stored!r}, as `epireel label` set it.")

    def _note_findings(self, episode_id: str, incoming: IncomingLabels) -> None:
        if incoming.findings:
            self._with_findings[episode_id] = incoming

    def _labels_may_change(self, episode_id: str, incoming: IncomingLabels) -> bool:
        """From the catalog alone, so that a second run reads no record."""
        stored = partial(self._writing.stored, episode_id)
        if incoming.labels or any(text != stored(name) for name, text in incoming.flags.items()):
            return True
        # A flag that equals a label set later is recorded too, so that the next run knows it as a repeat.
        if incoming.flags and layout.record_number(stored("record")) != 1:
            return True
        return self._planner.settings.repair and bool(stored("bad_frames"))  # its table's mask may be out of date

    def _unite_duplicates(self) -> None:
        """Skipped episodes count too after a repair, which may give them digests, and after a run that was killed."""
        summary, is_repair = self._summary, self._planner.settings.repair
        others = summary.skipped + summary.relabelled if is_repair or self._writing.follows_a_stop else []
        for duplicate, first in self._planner.duplicates.unite(summary.converted, others, is_repair):
            self._notes.add(duplicate, f"it is the same recording as {first}. A split keeps the two together.")

    def _report_conflicts(self, episode_id: str, conflicts: Iterable[str]) -> None:
        """Each one is printed, however often it repeats, since it means that someone's edit was replaced."""
        for conflict in conflicts:
            self._summary.conflicts.setdefault(episode_id, []).append(conflict)
            self._progress.say(printable(f"Note: {episode_id}: {conflict}"))

    def _announce_raw_size(self, jobs: list[Job]) -> None:
        if raw := [job for job in jobs if job.options.profile == "raw"]:
            files = {file for job in raw for file in files_of(job.recording)}
            most = _RAW_GROWTH * sum(file.status().size for file in files)
            estimate = f": expect up to {byte_size(most)}" if most and not jobs[0].options.resize else ""
            self._progress.say(f"The raw profile takes about {_RAW_GROWTH}x the size of compressed video{estimate}.")


@contextmanager
def _delaying_ctrl_c() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread() or not callable(signal.getsignal(signal.SIGINT)):
        yield
        return
    heard: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, _: heard.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if heard:
            signal.raise_signal(signal.SIGINT)


def _require_restore_to_match(settings: RunSettings, ids: set[str]) -> None:
    for glob in settings.restore:
        if not any(map(glob_matcher([glob]), ids)):
            raise UsageError(f"--restore {glob!r} matches the id of no recording under SRC.")


def _whole(job: Job | MappedJob) -> Job:
    return job.whole if isinstance(job, MappedJob) else job


def _with_own_parts(jobs: list[Job | MappedJob]) -> list[Job | MappedJob]:
    parts = (part for job in jobs for part in _whole(job).recording.parts.values())
    users = Counter(str(file) for part in parts for file in part.files)

    def with_own(job: Job) -> Job:
        own = [name for name, part in job.recording.parts.items() if all(users[str(file)] == 1 for file in part.files)]
        return replace(job, own_parts=own)

    return [replace(job, whole=with_own(job.whole)) if isinstance(job, MappedJob) else with_own(job) for job in jobs]
