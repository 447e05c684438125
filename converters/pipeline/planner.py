"""What each recording needs, given what the store holds: nothing, new labels, or a job.

The planner reads no recording. While the sizes and times of its files are those in the store, it is skipped.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from epireel.common.progress import Progress
from epireel.common.text import as_list, glob_matcher, normal_name
from epireel.converters.mapping import rules
from epireel.converters.mapping.parsing import parse_mapping
from epireel.converters.pipeline import fingerprint
from epireel.converters.pipeline.discovery import FoundRecording, SourceEpisode
from epireel.converters.pipeline.job import (
    Add,
    Compare,
    CompareRemoved,
    Decision,
    IdentifyRemoved,
    IfChanged,
    Job,
    Overwrite,
    Recheck,
    Repair,
)
from epireel.converters.pipeline.mapped_job import MappedJob, Tried
from epireel.converters.pipeline.matching import Duplicates, Removals
from epireel.converters.pipeline.overwrite import StoredEpisode, is_lossy_copy, worse_pictures_error
from epireel.converters.writing import edit_log
from epireel.converters.writing.draft import has_no_clock
from epireel.converters.writing.edit_log import IncomingLabels
from epireel.converters.writing.labels import label_text
from epireel.converters.writing.spec import Options
from epireel.converters.writing.transaction import Transaction
from epireel.schema import layout
from epireel.schema.errors import SourceError, StoreError, UsageError
from epireel.schema.files import file_problems
from epireel.schema.migrations.conversions import needs_digests
from epireel.schema.migrations.edits import UNTIMED
from epireel.schema.record import DOUBTFUL_PAIRING, Edit, Labels, Record, Span
from epireel.schema.spans import PADDING


@dataclass(frozen=True)
class RunSettings:
    """What a run was asked for."""

    options: Options
    flags: Mapping[str, str]
    """The task and the outcome, where they are given."""
    if_changed: IfChanged
    repair: bool
    restore: Sequence[str]
    """Globs of the ids of removed episodes that may come back."""
    mapping: rules.Mapping | None = None
    episodes: Sequence[str] = ()
    """Globs of the ids of the only recordings to convert."""
    tried: Tried | None = None

    @property
    def overwrite(self) -> bool:
        return self.if_changed is not IfChanged.REFUSE

    def restores(self, episode_id: str) -> bool:
        return any(map(glob_matcher(self.restore), {episode_id, layout.uncut_id(episode_id)}))

    def chooses(self, episode_id: str) -> bool:
        return not self.episodes or glob_matcher(self.episodes)(episode_id)


def run_settings(
    *,
    profile: str | None,
    resize: tuple[int, int] | None,
    of_sources: Mapping[str, Any],
    flags: Mapping[str, str],
    overwrite: bool,
    keep_labels: bool,
    restore: str | Iterable[str],
    repair: bool,
    mapping: rules.Mapping | None = None,
    episodes: str | Iterable[str] = (),
) -> RunSettings:
    """From the arguments of `convert` or `writer`."""
    if keep_labels and not overwrite:
        raise UsageError("--keep-labels needs --overwrite.")
    if_changed = IfChanged.OVERWRITE if overwrite else IfChanged.REFUSE
    recorded = mapping.recorded() if mapping else None
    return RunSettings(
        options=Options(profile or ("seek" if resize else "exact"), resize, of_sources, recorded),
        flags=flags,
        if_changed=IfChanged.OVERWRITE_AND_KEEP_LABELS if keep_labels else if_changed,
        repair=repair,
        restore=[normal_name(label_text("restore", glob) or "") for glob in as_list(restore)],
        mapping=mapping,
        episodes=[normal_name(label_text("episodes", glob) or "") for glob in as_list(episodes)],
    )


@dataclass(frozen=True)
class SkipUnchanged:
    """The episode is up to date. It may still get labels, and the folder where its recording is now."""

    incoming: IncomingLabels
    source_folder: str


@dataclass(frozen=True)
class MergeLabels:
    """SRC is another store with a copy of the episode, or with its original. Only the labels are taken."""

    incoming: IncomingLabels


@dataclass(frozen=True)
class SkipRemoved:
    """The episode was removed, and stays out."""


Plan = SkipUnchanged | MergeLabels | SkipRemoved | Job | MappedJob


class Planner:
    """It lasts as long as its transaction, which in `epireel.writer` spans many runs."""

    def __init__(self, writing: Transaction, settings: RunSettings, progress: Progress) -> None:
        self._writing, self.settings = writing, settings
        self.duplicates, self.removals = Duplicates(writing), Removals(writing)
        unreadable = writing.before.unreadable
        self._unreadable = {key: unreadable[path] for key, path in layout.newest_records(unreadable).items()}
        self.damaged = dict(self._find_damage(progress)) if settings.repair else {}
        """In a repair, the first problem of each damaged episode."""

    def plan(self, found: FoundRecording, now: int) -> dict[str, Plan]:
        """By id. A recording that was cut may have a plan for each of its episodes."""
        cuts = self.removals.cuts_of(found.id)
        job = self._job(found, now, [name for name in (found.id, *cuts) if self._writing.holds(name)])
        if job.options.mapping or cuts:
            return self._plan_mapped(job, found.from_store, [found.id, *cuts])
        return {found.id: self._plan_plain(job, found)}

    def _plan_plain(self, job: Job, found: FoundRecording) -> Plan:
        if self._writing.holds(found.id):
            return self._plan_stored(job, found.from_store)
        if self.removals.has(found.id) and not self.settings.restores(found.id):
            return self._plan_removed(job, found.from_store)
        self._require_no_unreadable_record(found.id)
        if job.recording.lacks_a_rate:
            raise SourceError("Its recording states no rate. Give the rate that it was made at, with --recorded-fps.")
        return job

    def _job(self, found: FoundRecording, now: int, stored: list[str]) -> Job:
        """The job that adds the recording. Other jobs differ only in their decision."""
        options = self.settings.options
        if self.settings.repair and stored:
            options = self._options_of(stored[0])
        elif stored and self._keeps_its_rate(stored[0]):
            options = replace(options, mapping=self._options_of(stored[0]).mapping)
        recording = found.recording_for(options)
        incoming = IncomingLabels(now, {**found.flags, **self.settings.flags})
        if source := found.from_store:
            incoming = replace(
                incoming, labels=source.record.labels, column_files=source.column_files, findings=source.findings
            )
        return Job(
            storage=self._writing.storage.unsynced(),
            run=self._writing.run,
            id=found.id,
            origin=str(found.origin),
            recording=recording,
            defaults=found.defaults(recording),
            options=options,
            incoming=incoming,
            decision=Add(),
            if_changed=self.settings.if_changed,
        )

    def _keeps_its_rate(self, episode_id: str) -> bool:
        """A run may give `--recorded-fps` for other recordings only, or leave it out for those that are stored."""
        then, now = self._options_of(episode_id).mapping, self.settings.options.mapping
        if then == now or any(
            rule.keys() != {"recorded_fps"} for each in (then, now) if each for rule in each["rules"]
        ):
            return False
        if not now and not self.settings.overwrite:
            return True
        record = self._record(episode_id)
        return isinstance(record, Record) and not record.mapping and not has_no_clock(record)

    def _options_of(self, episode_id: str) -> Options:
        return Options.from_recorded(json.loads(self._writing.stored(episode_id, "options")))

    def _plan_mapped(self, job: Job, source: SourceEpisode | None, ids: list[str]) -> dict[str, Plan]:
        settings, stored = self.settings, [name for name in ids if self._writing.holds(name)]
        gone = [name for name in ids if name not in stored and self.removals.has(name) and not settings.restores(name)]
        removals = {name: removal for name in gone if (removal := self.removals.read(name))}
        if job.id in gone and isinstance(self._plan_removed(job, source), SkipRemoved):
            return {job.id: SkipRemoved()}
        for name in ids:
            if name not in stored:
                self._require_no_unreadable_record(name)
        for name in stored:
            self._require_same_mapping(job, name)
        first = self._record(stored[0]) if stored and stored != [job.id] else None
        count = first.mapping.cuts if isinstance(first, Record) and first.mapping else int(stored == [job.id])
        is_complete = 0 < count == len(stored) + len(removals)
        stamps = {*(self._writing.stored(name, "stamp") for name in stored), *(r.stamp for r in removals.values())}
        if (
            is_complete
            and not settings.repair
            and stamps <= set(fingerprint.possible_stamps(job.recording, job.options))
        ):
            # The stamp covers the labels of a store in SRC, so those have come already.
            skip = SkipUnchanged(IncomingLabels(job.incoming.now, job.incoming.flags), job.defaults["source_folder"])
            return {**dict.fromkeys(removals, SkipRemoved()), **dict.fromkeys(stored, skip)}
        known: dict[str, Decision] = {name: CompareRemoved(removal) for name, removal in removals.items()}
        for name in stored:
            own = replace(job, id=name)
            is_relabelled = source is not None and name not in self.damaged
            known[name] = Recheck(self._stored_episode(own)) if is_relabelled else self._decide_stored(own)
        mapping = settings.mapping
        if job.options.mapping != settings.options.mapping:  # a repair uses the recorded one
            mapping = parse_mapping(job.options.mapping) if job.options.mapping else None
        return {job.id: MappedJob(job, mapping, known, is_complete, settings.tried)}

    def _require_same_mapping(self, job: Job, episode_id: str) -> None:
        if self.settings.overwrite or (then := self._options_of(episode_id).mapping) == job.options.mapping:
            return
        how = "with another" if then and job.options.mapping else "with a" if then else "without a"
        raise SourceError(
            f"The store already has this id, but it was converted {how} mapping. Nothing was changed. To map it as "
            "this run does, use --overwrite. To keep both, use another --out, or --id-prefix."
        )

    def _plan_stored(self, job: Job, source: SourceEpisode | None) -> Plan:
        stamp = self._writing.stored(job.id, "stamp")
        if not self.settings.repair and stamp in fingerprint.possible_stamps(job.recording, job.options):
            return SkipUnchanged(job.incoming, job.defaults["source_folder"])
        if source and self._gives_only_labels(job.id, source):
            return MergeLabels(replace(job.incoming, is_from_parent=False))
        if source and is_lossy_copy(source, self._writing, job.id):
            raise worse_pictures_error(job.origin, job.id, "it is lossy or resized")
        self._require_same_mapping(job, job.id)
        return replace(job, decision=self._decide_stored(job))

    def _decide_stored(self, job: Job) -> Decision:
        if job.id in self.damaged:
            return Repair(self._stored_episode(job))
        if self.settings.repair or self._has_doubtful_pairing(job.id):
            return Recheck(self._stored_episode(job))
        if self.settings.overwrite:
            return Overwrite(self._stored_episode(job))
        return Compare(self._writing.stored(job.id, "fingerprint"))

    def _plan_removed(self, job: Job, source: SourceEpisode | None) -> Plan:
        removal = self.removals.read(job.id)
        # Even if the removal cannot be read, the catalog says that there was one.
        if removal is None or (source and source.descends_from(*removal.lineage)):
            return SkipRemoved()
        if self.settings.repair:
            return replace(job, decision=IdentifyRemoved(removal)) if needs_digests(removal) else SkipRemoved()
        if removal.stamp in fingerprint.possible_stamps(job.recording, job.options):
            return SkipRemoved()
        return replace(job, decision=CompareRemoved(removal))

    def _require_no_unreadable_record(self, episode_id: str) -> None:
        error = self._unreadable.get(layout.record_key(episode_id)) if self._unreadable else None
        if error and not _is_damage(error):
            raise error
        if error and not self.settings.overwrite:
            raise StoreError(
                f"{error}. The catalog does not have the episode either, so its labels and options are lost. Restore "
                "the record from a copy, or give them again with --overwrite."
            )

    def _has_doubtful_pairing(self, episode_id: str) -> bool:
        """The doubt may come from other episodes in a shared file, which can be fixed without changing this one."""
        spans = self._writing.stored(episode_id, "bad_intervals")
        return any(span["reason"].startswith(DOUBTFUL_PAIRING) for span in spans)

    def _gives_only_labels(self, episode_id: str, source: SourceEpisode) -> bool:
        """True for the same episode in another store, unless the run asks for other pictures than the stored ones."""
        settings, record, theirs = self.settings, self._record(episode_id), source.record
        if isinstance(record, StoreError) or episode_id in self.damaged:
            return False
        if (record.frames, record.fps) != (theirs.frames, theirs.fps) or not source.descends_from(*record.lineage):
            return False
        if (record.mapping_steps, record.mapped_digest) != (theirs.mapping_steps, theirs.mapped_digest):
            return False
        if is_lossy_copy(source, self._writing, episode_id):
            return True
        asked, stored = settings.options, Options.from_recorded(record.options)
        is_copy_of_source = theirs.fingerprint.content in record.lineage[1 + len(record.former_fingerprints) :]
        fits = (asked.profile, asked.resize) == (stored.profile, stored.resize)
        fits |= asked.profile == "exact" and not is_copy_of_source
        comes_back = source.descends_from(record.fingerprint.content)
        return fits and (comes_back or not (settings.overwrite or settings.repair))

    def _find_damage(self, progress: Progress) -> Iterator[tuple[str, str]]:
        ids = self._writing.before.catalog["id"].to_pylist()
        with progress.counting("Checking", len(ids), "episode"):
            for episode_id in ids:
                record = self._record(episode_id)
                problems = (
                    [str(record)] if isinstance(record, StoreError) else file_problems(self._writing.storage, record)
                )
                if problems:
                    yield episode_id, problems[0]
                progress.advance()

    def _record(self, episode_id: str) -> Record | StoreError:
        try:
            return self._writing.read(episode_id)[0]
        except StoreError as error:
            if not _is_damage(error):
                raise
            return error

    def _stored_episode(self, job: Job) -> StoredEpisode:
        record = self._record(job.id)
        if isinstance(record, StoreError):
            return self._from_catalog(job, record)
        return StoredEpisode.of(job.storage, record)

    def _from_catalog(self, job: Job, damage: StoreError) -> StoredEpisode:
        """For an episode whose record is damaged. The catalog has its latest labels."""
        stored, theirs = partial(self._writing.stored, job.id), job.incoming.labels
        marks = [Span(**span) for span in stored("bad_intervals")]
        shifts = theirs.shifts if theirs else []
        if any(mark.reason == PADDING for mark in marks) and not shifts and not self.settings.overwrite:
            raise StoreError(
                f"{damage}. The episode was shifted, and only that record said how far. Restore it from a copy, "
                "or add --overwrite and shift it again."
            )
        # The labels' times are lost. They must be newer than SRC's labels now, but older than a copy's later on.
        at = edit_log.next_time(theirs, job.incoming.now) if theirs else UNTIMED
        edit, derived = partial(Edit, at), json.loads(stored("derived"))
        log = [edit(name, value=stored(name)) for name in (*edit_log.TEXT_LABELS, "excluded") if stored(name)]
        log += [edit("mark", mark.reason, rows=(mark.start, mark.stop)) for mark in marks if mark.reason != PADDING]
        log += [edit("span", value=span["reason"], rows=(span["start"], span["stop"])) for span in stored("spans")]
        log += [edit("field", *item) for item in json.loads(stored("fields")).items()]
        log += [edit("column", *item) for item in derived.items()]
        column_files = {each: (job.storage, layout.derived_path(stored("arrays"), each)) for each in derived.values()}
        labels = edit_log.with_edits(Labels(from_convert=dict(job.incoming.flags), shifts=shifts), log)
        return StoredEpisode(job.id, stored("fingerprint"), None, labels, column_files)


def _is_damage(error: StoreError) -> bool:
    """A plain StoreError means that the record is too new for this version, or out of reach."""
    return type(error) is not StoreError
