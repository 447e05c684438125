"""Which id belongs to which recording, when several recordings want one id or a recording has changed its id.

Recordings in different folders that would get one id get as many parent folders as tell them apart. And when ids have
passed to other recordings, as in a dataset that lost an episode and was renumbered, labels and removals follow the
recordings.
"""

import json
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from epireel.converters.pipeline import fingerprint
from epireel.converters.pipeline.discovery import FoundRecording
from epireel.converters.pipeline.fingerprint import on_disk
from epireel.converters.pipeline.job import (
    Add,
    CompareRemoved,
    Failed,
    IfChanged,
    Job,
    LeftOut,
    Overwrite,
    Recheck,
    Repair,
    Result,
    Written,
    removed_id_error,
    replacement_of,
)
from epireel.converters.pipeline.matching import Removals
from epireel.converters.pipeline.overwrite import StoredEpisode, require_no_worse_pictures
from epireel.converters.pipeline.planner import Planner
from epireel.converters.writing import edit_log
from epireel.converters.writing.spec import Options
from epireel.converters.writing.transaction import Transaction
from epireel.schema.errors import EpireelError, SourceError
from epireel.schema.record import Edit, Record, Removal


def with_unique_ids(
    recordings: list[FoundRecording], writing: Transaction, options: Options, failed: dict[str, str]
) -> list[FoundRecording]:
    """An episode keeps the id that it has in the store, whichever folder SRC names. Ids that still clash fail."""
    by_id = _recordings_by_id(recordings, _KnownIds(writing, options))
    for episode_id, sharing in by_id.items():
        if len(sharing) > 1:
            failed[episode_id] = (
                f"{' and '.join(str(each.origin) for each in sharing)} would get the same id, so none of them was "
                "converted. Convert them in separate runs, with an --id-prefix."
            )
    order = {(found.origin.key, found.source): number for number, found in enumerate(recordings)}
    unique = [sharing[0] for sharing in by_id.values() if len(sharing) == 1]
    return sorted(unique, key=lambda found: order[found.origin.key, found.source])


class _KnownIds:
    """The ids of stored and of removed episodes."""

    def __init__(self, writing: Transaction, options: Options) -> None:
        self._writing, self._options, self.removals = writing, options, Removals(writing)

    def parents_of(self, found: FoundRecording, possible: list[str], uses: Mapping[str, int]) -> str | None:
        """The parent folders in its known id. An id that several could have belongs to the one it was made from."""
        for parents in reversed(possible):
            episode_id = found.id_with(parents)
            is_known = self._writing.holds(episode_id) or self.removals.has(episode_id)
            is_known = is_known or bool(self.removals.cuts_of(episode_id))
            if is_known and (uses[episode_id] == 1 or self.was_made_from(episode_id, found)):
                return parents
        return None

    def was_made_from(self, episode_id: str, found: FoundRecording) -> bool:
        episode_id = next(iter(self.removals.cuts_of(episode_id)), episode_id)
        with suppress(EpireelError):
            if not self._writing.holds(episode_id):
                removal = self.removals.read(episode_id)
                return removal is not None and _matches(found, self._options, removal.stamp, removal.lineage[0])
            stamp, content, options, path = (
                self._writing.stored(episode_id, name) for name in ("stamp", "fingerprint", "options", "path_under_src")
            )
            # The path counts only if it has a folder that the id lacks. Then the content may have changed since.
            has_more_folders = path and path.count("/") >= episode_id.removeprefix(found.prefix).count("/")
            if has_more_folders and (f"/{found.origin.key}".endswith(f"/{path}") or path == found.source_path):
                return True
            return _matches(found, Options.from_recorded(json.loads(options)), stamp, content)
        return False


def _recordings_by_id(recordings: list[FoundRecording], known: _KnownIds) -> dict[str, list[FoundRecording]]:
    folders: dict[tuple[str, str], list[FoundRecording]] = defaultdict(list)
    for found in recordings:
        folders[found.id.rpartition("/")[0], found.origin.parent.key].append(found)
    choices = {folder: members[0].possible_parents() for folder, members in folders.items()}
    uses = Counter(
        found.id_with(parents)
        for folder, members in folders.items()
        for found in members
        for parents in choices[folder]
    )
    clashing = defaultdict(list)
    for folder, members in folders.items():
        if any(uses[found.id] > 1 for found in members):
            clashing[folder[0]].append(choices[folder])

    by_id, new = defaultdict(list), []
    for folder, members in folders.items():
        stored_parents = [known.parents_of(found, choices[folder], uses) for found in members]
        # New episodes get the same parents as the stored ones of their folder.
        usual = max(filter(None, stored_parents), key=len, default="")
        if not usual and any(uses[found.id] > 1 for found in members):
            usual = choices[folder][: _distinguishing_depth(clashing[folder[0]]) + 1][-1]
        for found, parents in zip(members, stored_parents, strict=True):
            # The id without parents may belong to a recording that is no longer under SRC.
            if parents is None or (usual and not parents and not known.was_made_from(found.id, found)):
                new.append((found, usual))
            else:
                by_id[found.id_with(parents)].append(found.with_parents(parents))
    # If none of them is known to be the removed episode, any of them may be.
    unowned = {found.id for found, _ in new if found.id not in by_id and known.removals.has(found.id)}
    for found, parents in new:
        by_id[found.id if found.id in unowned else found.id_with(parents)].append(found.with_parents(parents))
    return by_id


def _distinguishing_depth(choices: list[list[str]]) -> int:
    """How many parents it takes to tell these folders apart."""
    distinct = [len({each[: depth + 1][-1] for each in choices}) for depth in range(max(map(len, choices)))]
    return distinct.index(max(distinct))


def _matches(found: FoundRecording, options: Options, stamp: str, content: str) -> bool:
    recording = found.recording_for(options)
    if stamp in fingerprint.possible_stamps(recording, options):
        return True
    with on_disk(recording) as (_, sums):
        return fingerprint.view_that_made(content, recording, options, sums) is not None


class Renumbering:
    """Moves labels to the new ids of their recordings, and keeps removed recordings out under any id.

    An episode is replaced only once its labels are committed under their new id, so a kill at any moment loses none.
    """

    def __init__(
        self, writing: Transaction, planner: Planner, found: Mapping[str, FoundRecording], jobs: Mapping[str, Job]
    ) -> None:
        self._storage, self._found, self._jobs = writing.storage, found, jobs
        self._duplicates, self._removals, self._settings = planner.duplicates, planner.removals, planner.settings
        self._waiting: dict[str, tuple[Written, Removal | None]] = {}
        self._new_ids: dict[str, str] = {}
        """From a stored episode's id to the id that its recording has now."""

    def holds_back(self, result: Written) -> bool:
        """True if the result must wait until all recordings of the run are known."""
        settings, record = self._settings, result.record
        removal = self._removals.of(record, settings.overwrite, settings.restores)
        is_id_taken = not isinstance(self._jobs[result.id].decision, Add)
        if is_id_taken or removal or (settings.overwrite and any(self._duplicates.of(record))):
            self._waiting[result.id] = result, removal
        return result.id in self._waiting

    def results(self) -> Iterator[Result]:
        """Of those that were held back. Each must be committed before the next is asked for."""
        formers = {name: self._former(self._waiting[name][0].record) for name in sorted(self._waiting)}
        self._new_ids = {former.id: name for name, former in formers.items() if former}
        # Each chain of moves starts at its end. A ring starts at an episode without labels.
        for first in sorted(formers, key=lambda name: (name in self._new_ids, self._has_labels(name))):
            name, blocker = first, None
            while name in self._waiting:
                result = self._resolve(*self._waiting.pop(name), formers[name], blocker)
                yield result
                blocker = name if isinstance(result, Failed) else None
                name = former.id if (former := formers[name]) else ""

    def _stored(self, episode_id: str) -> StoredEpisode | None:
        decision = self._jobs[episode_id].decision
        return decision.stored if isinstance(decision, Overwrite | Recheck | Repair) else None

    def _has_labels(self, episode_id: str) -> bool:
        stored = self._stored(episode_id)
        return bool(stored and stored.edits_to_keep())

    def _former(self, record: Record) -> StoredEpisode | None:
        """The stored episode that is this recording. One that is about to be replaced is preferred."""
        found = [StoredEpisode.of(self._storage, each) for each in self._duplicates.of(record)]
        return min(found, key=lambda each: (each.id not in self._waiting, not each.edits_to_keep()), default=None)

    def _resolve(
        self, result: Written, removal: Removal | None, former: StoredEpisode | None, blocker: str | None
    ) -> Result:
        """`removal` and `former` are of the same recording. `blocker` was to take this id's labels, and has failed."""
        job = self._jobs[result.id]
        try:
            if former is None and removal:
                return LeftOut(job.id, f"it has the values of {removal.id}, which was removed")
            if former is None and isinstance(job.decision, CompareRemoved):
                if job.decision.removal.content_digest:
                    raise removed_id_error(job)
                return LeftOut(job.id, "an episode with this id was removed from the store")
            if stored := self._stored(job.id):
                return self._replace(result, stored, former, blocker)
            if former and (isinstance(job.decision, CompareRemoved) or former.id in self._waiting):
                return self._with_labels_of(former, result)
            return result
        except EpireelError as error:
            return Failed(job.id, str(error))

    def _replace(
        self, result: Written, stored: StoredEpisode, former: StoredEpisode | None, blocker: str | None
    ) -> Written:
        """Another recording takes the id of `stored`."""
        job = self._jobs[result.id]
        if blocker:
            raise SourceError(f"Its recording is now {blocker}, which could not be replaced. So it was not changed.")
        # --keep-labels counts only if neither recording is known under another id.
        if job.if_changed is IfChanged.OVERWRITE_AND_KEEP_LABELS and former is None and job.id not in self._new_ids:
            return self._with_labels_of(stored, result, keep_labels=True)
        is_from_memory = self._found[job.id].is_from_memory
        # A call of Writer.add gives the task and the outcome anew, even where it leaves them out.
        edits = stored.edits_to_keep(edit_log.TEXT_LABELS if is_from_memory else job.incoming.flags)
        edits -= set(job.incoming.labels.edits if job.incoming.labels else ())
        edits = {edit for edit in edits if edit.at not in job.incoming.replaces}
        self._require_labels_to_have_moved(job, stored, edits, former)
        if is_from_memory:
            ended = sorted(edit.kind for edit in stored.edits_to_keep(job.incoming.flags) - edits if edit.by_convert)
            notes = [f"it has other content now, so its earlier {name} is gone." for name in ended]
            result = replace(result, notes=notes)
        return self._with_labels_of(former, result) if former else result

    def _with_labels_of(self, former: StoredEpisode, result: Written, keep_labels: bool = False) -> Written:
        job, notes = self._jobs[result.id], list(result.notes)
        require_no_worse_pictures(former, result.record, result.sizes, job.origin)
        replacement = replacement_of(former, result.record, job)
        record, conflicts = replacement.labelled(job.run, job.incoming, keep_labels)
        if former.id != job.id and former.edits_to_keep():
            notes.append(f"its recording was {former.id}, and the labels have followed it.")
        return replace(result, record=record, notes=notes + replacement.notes, conflicts=conflicts)

    def _require_labels_to_have_moved(
        self, job: Job, stored: StoredEpisode, edits: set[Edit], former: StoredEpisode | None
    ) -> None:
        if not edits:
            return
        for duplicate in self._duplicates.of(stored.record) if stored.record else ():
            labels = edit_log.labels_of(duplicate)
            if edits <= {*labels.edits, *edit_log.shifts_as_edits(labels)}:
                return
        kinds = ", ".join(sorted({edit.kind for edit in edits}))
        if job.id in self._new_ids:
            raise SourceError(
                f"It has changed places with {self._new_ids[job.id]}, and both have labels ({kinds}), so neither was "
                "replaced. Convert SRC into a new store, or put the recordings back."
            )
        if former:
            cause = f"{job.origin} is now the recording of {former.id}."
        else:
            cause = f"{job.origin} has other values or pictures. If it is the same recording, add --keep-labels."
        raise SourceError(
            f"The stored episode has labels ({kinds}), and was not replaced: {cause} Keep both with --id-prefix, or "
            f"`epireel remove` the stored one and add --restore {shlex.quote(job.id)}."
        )
