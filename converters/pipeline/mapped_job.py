"""The work on one recording under a mapping, which may cut it into several episodes.

Their ids are known only once the recording is described. So one job describes it, and then does for each episode what
a job does for a recording. If a new mapping cuts it otherwise, the episodes that it no longer gives are superseded:
they leave the store, and stay in its history.
"""

import json
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from epireel.converters.api import Recording
from epireel.converters.formats.parts import clearing_remembered
from epireel.converters.mapping.rules import Mapping, MisfitError, Rule
from epireel.converters.pipeline import fingerprint
from epireel.converters.pipeline.discovery import FoundRecording
from epireel.converters.pipeline.fingerprint import LabelledRecording, on_disk
from epireel.converters.pipeline.job import (
    Add,
    Compare,
    CompareRemoved,
    Decision,
    Files,
    IfChanged,
    Job,
    Overwrite,
    Recheck,
    Repair,
    Result,
    StillRemoved,
    carry_out,
    changed_error,
    digests_of,
    draft_of,
    is_same_cut,
)
from epireel.converters.pipeline.overwrite import StoredEpisode
from epireel.converters.writing import edit_log
from epireel.converters.writing.draft import Draft, make_draft
from epireel.converters.writing.edit_log import IncomingLabels
from epireel.converters.writing.spec import Options
from epireel.schema import catalog
from epireel.schema.errors import EpireelError, SourceError, UsageError
from epireel.schema.record import Removal
from epireel.schema.snapshot import is_store, take_snapshot
from epireel.schema.storage import Storage

if TYPE_CHECKING:  # a run without a mapping does not load the code that maps
    from epireel.converters.mapping.episode import EpisodeMapper

_MOST_TRIED = 20
_TRIED_OF_A_DATASET = 3


class RuleError(SourceError):
    """A rule does not fit an episode. The message has the rule's line."""

    def __init__(self, message: str, rule: int = 0) -> None:
        super().__init__(message)
        self.rule = rule


@dataclass(frozen=True)
class MappedResults:
    id: str
    """The recording's."""
    results: Sequence[tuple[Result, IncomingLabels]]
    """For each episode, with the labels that are on its rows."""
    superseded: Sequence[str] = ()


@dataclass(frozen=True)
class Tried:
    """A recording that was described to try the rules, so that a job in this process need not read it again."""

    id: str
    stamp: str
    draft: Draft

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # its pictures may not pickle, so a worker describes it itself


@dataclass(frozen=True)
class MappedJob:
    """It is pickled and sent to a worker."""

    whole: Job
    """The job that would add the recording as it is."""
    mapping: Mapping | None
    """None if only the stored episodes are mapped."""
    known: dict[str, Decision] = field(default_factory=dict)
    """For each stored or removed episode of the recording, what its id calls for."""
    is_complete: bool = False
    """They are all that their mapping gave."""
    tried: Tried | None = None

    @property
    def id(self) -> str:
        return self.whole.id

    @property
    def storage(self) -> Storage:
        return self.whole.storage

    def execute(self) -> MappedResults | Result:
        return self.whole.with_files(self._carry_out)

    def failed(self, cause: str) -> Result:
        return self.whole.failed(cause)

    def probe(self) -> Callable[[], bool]:
        return self.whole.probe()

    def job_of(self, episode_id: str, incoming: IncomingLabels) -> Job:
        return replace(self.whole, id=episode_id, incoming=incoming, decision=self.known.get(episode_id, Add()))

    def _carry_out(self, files: Files) -> MappedResults:
        whole, decisions = self.whole, self.known.values()
        changed = [name for name, decision in self.known.items() if not _is_unchanged(decision, whole, files)]
        if whole.if_changed is IfChanged.REFUSE and any(not self._removal(name) for name in changed):
            raise changed_error(whole)
        if self.is_complete and not changed and not any(isinstance(each, Recheck | Repair) for each in decisions):
            incoming = replace(whole.incoming, labels=None, column_files={}, findings=None)
            return MappedResults(
                self.id, [(carry_out(self.job_of(name, incoming), files), incoming) for name in self.known]
            )
        if self.tried and (self.tried.id, self.tried.stamp) == (self.id, files.fingerprint.stamp):
            draft = self.tried.draft
        else:
            rate = self.mapping.recorded_fps if self.mapping else None
            draft = draft_of(whole.recording, files.paths, self.id, whole.defaults, rate)
        if (removal := self._removal(self.id)) and (self.id not in changed or _is_of(removal, draft)):
            return MappedResults(self.id, [(StillRemoved(self.id, {"stamp": files.fingerprint.stamp}), whole.incoming)])
        jobs = {job.id: job for job in self._jobs(draft)}
        cuts = {name: _source_rows(job.draft) for name, job in jobs.items() if job.draft}
        for name in self.known:
            if removal := self._removal(name):
                self._require_to_stay_removed(removal, jobs, cuts, name in changed)
            else:
                self._require_no_labels(name, cuts.get(name))
        superseded = [name for name in self.known if name not in jobs and not self._removal(name)]
        results = [(job.guarded(partial(carry_out, job, files)), job.incoming) for job in jobs.values()]
        return MappedResults(self.id, results, superseded)

    def _jobs(self, draft: Draft) -> Iterator[Job]:
        from epireel.converters.mapping import labels

        whole = self.whole
        found = self.mapping and mapper_of(self.mapping, whole.recording, self.id, draft, dict(whole.incoming.flags))
        if not found:
            yield replace(self.job_of(self.id, whole.incoming), draft=draft)
            return
        mapper, rule = found.mapper, found.rule
        for episode in mapper.episodes():
            incoming = whole.incoming
            if isinstance(whole.recording, LabelledRecording):
                record, times = whole.recording.record, episode.draft.table["timestamp_ns"]
                given = [name for name in edit_log.TEXT_LABELS if getattr(rule, name)]
                incoming = replace(incoming, labels=labels.of_whole_episode(record.labels, given))
                incoming = labels.on_new_rows(incoming, record, mapper.table, episode.rows, times, mapper.names)
            yield replace(self.job_of(episode.id, incoming), draft=episode.draft)

    def _removal(self, episode_id: str) -> Removal | None:
        decision = self.known.get(episode_id)
        return decision.removal if isinstance(decision, CompareRemoved) else None

    def _require_to_stay_removed(
        self, removal: Removal, jobs: dict[str, Job], cuts: dict[str, tuple[int, int]], is_changed: bool
    ) -> None:
        """Under other cuts, its rows would come back as part of another episode, or others would stay out for it.

        A store in SRC is cut otherwise when its labels change, although it counts as unchanged.
        """
        episode_id, rows = removal.id, removal.source_rows
        draft = jobs[episode_id].draft if episode_id in jobs else None
        if is_changed or not rows:
            stays_out = bool(draft and (episode_id == self.id or _is_of(removal, draft)))
        elif draft:
            stays_out = cuts[episode_id] == rows
        else:
            stays_out = all(stop <= rows[0] or rows[1] <= start for start, stop in cuts.values())
        if not stays_out:
            raise SourceError(
                f"{episode_id} was removed from the store, and {self.whole.origin} is now cut otherwise, so its rows "
                f"may come back. Nothing was changed. To allow that, add --restore {shlex.quote(episode_id)}."
            )

    def _require_no_labels(self, episode_id: str, rows: tuple[int, int] | None) -> None:
        """For all cuts before any is written, since old cuts beside new ones would have some rows twice.

        `rows` are those of the recording that now get this id. If only its ends move, labels of the whole cut stay.
        """
        stored, incoming = _stored(self.known[episode_id]), self.whole.incoming
        if stored is None or (
            rows and (episode_id == self.id or not stored.record or rows == stored.record.source_rows)
        ):
            return
        theirs = edit_log.times_of(incoming.labels) if incoming.labels else frozenset()
        edits = [edit for edit in stored.edits_to_keep(incoming.flags) if edit.at not in theirs]
        if rows and is_same_cut(stored.record, rows):
            edits = [edit for edit in edits if edit.kind in (*edit_log.ROW_KINDS, "shift")]
        if edits:
            raise SourceError(
                f"{episode_id} has labels ({', '.join(sorted({edit.kind for edit in edits}))}), and the recording is "
                "now cut otherwise, so nothing was changed. To keep them, map this store into a new one: give it as "
                "SRC. Or convert the recordings into a new store."
            )


def _stored(decision: Decision) -> StoredEpisode | None:
    return decision.stored if isinstance(decision, Overwrite | Recheck | Repair) else None


def _is_unchanged(decision: Decision, job: Job, files: Files) -> bool:
    match decision:
        case Compare(content):
            pass
        case CompareRemoved(removal):
            content = removal.lineage[0]
        case _:
            content = stored.fingerprint if (stored := _stored(decision)) else ""
    return fingerprint.view_that_made(content, job.recording, job.options, files.fingerprint.files) is not None


def _source_rows(draft: Draft) -> tuple[int, int]:
    return draft.description.mapping.rows if draft.description.mapping else (0, len(draft.table))


def _is_of(removal: Removal, draft: Draft) -> bool:
    return removal.content_digest is not None and digests_of(draft).get("content_digest") == removal.content_digest


@dataclass(frozen=True)
class RuleInUse:
    number: int
    rule: Rule
    mapper: "EpisodeMapper"


def mapper_of(
    mapping: Mapping, recording: Recording, episode_id: str, draft: Draft, flags: dict[str, str]
) -> RuleInUse | None:
    """None if the rule only gives a rate that the recording does not need. `draft` is from `draft_of`."""
    from epireel.converters.mapping import source_rows
    from epireel.converters.mapping.episode import EpisodeMapper, catalog_row

    stored, row = None, catalog_row(draft, episode_id, flags)
    if isinstance(recording, LabelledRecording):
        stored = recording.record
        row = catalog.with_fields(pa.Table.from_pylist([recording.row | flags], catalog.SCHEMA))
        unshifted = make_draft(recording.as_converted(), episode_id, {"source": stored.source, "source_folder": ""})
        draft = source_rows.with_source_rows(draft, unshifted)
    rule = mapping.rules[number := mapping.number_for(row)]
    if draft.needs_a_rate and not rule.recorded_fps:
        raise RuleError(f"{mapping.place(('rules', number))}: {episode_id} has no clock. Give recorded_fps.", number)
    if not stored and rule.recorded_fps and rule == Rule(recorded_fps=rule.recorded_fps) and not draft.has_no_clock:
        return None
    try:
        return RuleInUse(number, rule, EpisodeMapper(mapping, rule, episode_id, draft, stored, row))
    except MisfitError as error:
        place = mapping.place(("rules", number, *error.path))
        raise RuleError(f"{place}: in {episode_id}, {error.args[0]}", number) from None


def try_rules(
    mapping: Mapping, recordings: list[FoundRecording], options: Options, flags: dict[str, str], out: Storage
) -> Tried | None:
    """Try the rules on a few recordings, so that a wrong name stops the run before anything is written.

    A rule that fits one episode is no mistake. Those that it does not fit then fail alone.
    """
    if _has_used(out, mapping):
        return None
    errors: dict[int, RuleError | None] = {}
    settled, last = set[str](), None
    with clearing_remembered():
        for found in islice((each for each in _in_turns(recordings) if _dataset(each) not in settled), _MOST_TRIED):
            try:
                recording = found.recording_for(options)
                stamp = fingerprint.stamp(recording, options)
                with on_disk(recording, hashes=False) as (paths, _):
                    draft = draft_of(recording, paths, found.id, found.defaults(recording), mapping.recorded_fps)
                    in_use = mapper_of(mapping, recording, found.id, draft, flags)
                settled.add(_dataset(found))
                errors |= {in_use.number: None} if in_use else {}
                last = Tried(found.id, stamp, draft) if all(map(Path.exists, paths.values())) else None
            except RuleError as error:
                errors.setdefault(error.rule, error)
            except Exception:  # its own job reports that
                continue
            if len(errors) == len(mapping.rules) and not any(errors.values()):
                break
    if mistakes := [error for _, error in sorted(errors.items()) if error]:
        raise UsageError(f"{mistakes[0].args[0]} Nothing was converted.")
    return last


def _dataset(found: FoundRecording) -> str:
    return found.id.rpartition("/")[0]


def _in_turns(recordings: list[FoundRecording]) -> Iterator[FoundRecording]:
    """One of each source, then of each dataset, and then a few more of each."""
    sources: dict[str, dict[str, list[FoundRecording]]] = defaultdict(lambda: defaultdict(list))
    for found in recordings:
        sources[found.source][_dataset(found)].append(found)
    datasets = filter(None, chain(*zip_longest(*(each.values() for each in sources.values()))))
    few = (each[:: -(-len(each) // _TRIED_OF_A_DATASET)] for each in datasets)
    return filter(None, chain(*zip_longest(*few)))


def _has_used(out: Storage, mapping: Mapping) -> bool:
    """If so it has been tried, and a second run should read nothing."""
    with suppress(EpireelError):
        used: list[Any] = take_snapshot(out).catalog["options"].unique().to_pylist() if is_store(out) else []
        return any(json.loads(each).get("mapping") == mapping.recorded() for each in used)
    return False
