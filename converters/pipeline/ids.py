"""Recordings in different folders that would get one id. Their ids get as many parent folders as tell them apart."""

import json
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from epireel.converters.pipeline import fingerprint
from epireel.converters.pipeline.discovery import Claim
from epireel.converters.pipeline.fingerprint import on_disk
from epireel.converters.pipeline.job import Job, Result, removed_id_error, replacing
from epireel.converters.pipeline.overwrite import Held, require_no_poorer
from epireel.converters.pipeline.planner import Plan, Planner
from epireel.converters.writing import edit_log
from epireel.converters.writing.content import Content
from epireel.converters.writing.spec import Options
from epireel.converters.writing.transaction import Transaction
from epireel.schema import layout
from epireel.schema.errors import EpireelError, SourceError
from epireel.schema.record import Record, Removal
from epireel.schema.snapshot import read_removal

# MERGED from namesakes.py: Recordings in different folders that would get one id. Their ids get as many parent
# folders as tell them apart.


def with_unique_ids(claims: list[Claim], writing: Transaction, options: Options, failed: dict[str, str]) -> list[Claim]:
    """An episode keeps the id that the store knows it by, whichever folder SRC names. `failed` gets those left over."""
    folders: dict[tuple[str, str], list[Claim]] = defaultdict(list)
    for claim in claims:
        folders[claim.id.rpartition("/")[0], claim.origin.parent.key].append(claim)
    choices = {folder: own[0].possible_parents() for folder, own in folders.items()}
    uses = Counter(
        claim.id_with(parents) for folder, own in folders.items() for claim in own for parents in choices[folder]
    )
    rivals = defaultdict(list)
    for folder, own in folders.items():
        if any(uses[claim.id] > 1 for claim in own):
            rivals[folder[0]].append(choices[folder])

    def stored_parents(claim: Claim, possible: list[str]) -> str | None:
        """An id that several could have belongs to the recording that it was made from."""
        for parents in reversed(possible):
            episode_id = claim.id_with(parents)
            if _is_known(writing, episode_id) and (
                uses[episode_id] == 1 or _made_it(claim, episode_id, writing, options)
            ):
                return parents
        return None

    by_id, new = defaultdict(list), []
    for folder, own in folders.items():
        possible = choices[folder]
        known = [stored_parents(claim, possible) for claim in own]
        # New episodes go with their folder's others, if those have parents.
        usual = max(filter(None, known), key=len, default="")
        if not usual and any(uses[claim.id] > 1 for claim in own):
            usual = possible[: _depth_that_parts(rivals[folder[0]]) + 1][-1]
        for claim, parents in zip(own, known, strict=True):
            # A namesake that is no longer under SRC may have the plain id.
            if parents is None or (usual and not parents and not _made_it(claim, claim.id, writing, options)):
                new.append((claim, usual))
            else:
                by_id[claim.id_with(parents)].append(claim.under(parents))
    # If none of them is known as the episode that was removed, any may be.
    unowned = {claim.id for claim, _ in new if claim.id not in by_id and _removal_path(writing, claim.id)}
    for claim, parents in new:
        by_id[claim.id if claim.id in unowned else claim.id_with(parents)].append(claim.under(parents))
    for episode_id, sharing in by_id.items():
        if len(sharing) > 1:
            failed[episode_id] = (
                f"{' and '.join(str(each.origin) for each in sharing)} would get this one id, so none was converted. "
                "Convert them in separate runs, with an --id-prefix."
            )
    order = {(claim.origin.key, claim.source): number for number, claim in enumerate(claims)}
    unique = [sharing[0] for sharing in by_id.values() if len(sharing) == 1]
    return sorted(unique, key=lambda claim: order[claim.origin.key, claim.source])


def _depth_that_parts(choices: list[list[str]]) -> int:
    """How many parents it takes to tell these folders apart."""
    distinct = [len({each[: depth + 1][-1] for each in choices}) for depth in range(max(map(len, choices)))]
    return distinct.index(max(distinct))


def _removal_path(writing: Transaction, episode_id: str) -> str | None:
    return writing.before.removed.get(layout.record_key(episode_id)) if writing.before.removed else None


def _is_known(writing: Transaction, episode_id: str) -> bool:
    return writing.holds(episode_id) or _removal_path(writing, episode_id) is not None


def _made_it(claim: Claim, episode_id: str, writing: Transaction, options: Options) -> bool:
    """Whether the episode that has this id, or had it, was made from this recording."""
    with suppress(EpireelError):
        if path := _removal_path(writing, episode_id):
            removal = read_removal(writing.storage, path)
            stamp, content = removal.stamp, removal.lineage[0]
        else:
            stamp, content, then, place = (
                writing.stored(episode_id, name) for name in ("stamp", "fingerprint", "options", "path_under_src")
            )
            options = Options.from_recorded(json.loads(then))
            # Where it lay counts only if that names a folder which the id lacks. It may have changed since.
            if place and place.count("/") >= episode_id.removeprefix(claim.prefix).count("/"):
                lies_there = f"/{claim.origin.key}".endswith(f"/{place}")
                if lies_there or place == claim.source_path:
                    return True
        recording = claim.prepare(options.of_sources)
        if stamp in (fingerprint.stamp(view, options) for view in fingerprint.views_of(recording)):
            return True
        with on_disk(recording) as (_, sums):
            return fingerprint.view_that_made(content, recording, options, sums) is not None
    return False


# MERGED from renumbering.py: Ids that have passed to other recordings, as when a dataset loses an episode and is
# renumbered. Labels and removals follow the recordings. An episode is replaced only once its labels are safe under
# their new id, so that a kill at any moment loses none.


class Renumbering:
    def __init__(self, writing: Transaction, planner: Planner, plans: Mapping[str, Plan]) -> None:
        self._writing, self._planner, self._plans = writing, planner, plans
        self._duplicates, self._settings = planner.duplicates, planner.settings
        self._waiting: dict[str, tuple[Result, Record]] = {}
        self._heirs: dict[str, str] = {}
        """From a stored id to the one that its recording has now."""

    def holds_back(self, result: Result) -> bool:
        """Whether it must wait until all recordings of the run are known."""
        if (record := result.record) is None:
            return False
        may_have_moved = not self._writing.holds(result.id) and (
            self._removal_of(record) or (self._settings.overwrite and any(self._duplicates.of(record)))
        )
        if result.is_other_recording or may_have_moved:
            self._waiting[result.id] = result, record
        return result.id in self._waiting

    def settled(self) -> Iterator[Result]:
        """Each must be committed before the next is asked for."""
        formers = {name: self._former(record) for name, (_, record) in sorted(self._waiting.items())}
        self._heirs = {former.id: name for name, former in formers.items() if former}
        # From the end of each chain. A ring is entered where no label is at stake.
        for first in sorted(formers, key=lambda name: (name in self._heirs, self._has_labels(name))):
            name, blocker = first, None
            while name in self._waiting:
                result = self._decided(*self._waiting.pop(name), formers[name], blocker)
                yield result
                blocker = name if result.status == "failed" else None
                name = former.id if (former := formers[name]) else ""

    def _job(self, episode_id: str) -> Job:
        job = self._plans[episode_id].job
        assert job
        return job

    def _has_labels(self, episode_id: str) -> bool:
        held = self._job(episode_id).held
        return bool(held and held.edits_to_keep())

    def _former(self, record: Record) -> Held | None:
        """The stored episode that was this recording. One that is about to be replaced comes first."""
        found = [Held.of(self._writing.storage, each) for each in self._duplicates.of(record)]
        return min(found, key=lambda held: (held.id not in self._waiting, not held.edits_to_keep()), default=None)

    def _removal_of(self, record: Record) -> Removal | None:
        """An overwrite also knows a removed recording that has been encoded again or trimmed."""
        words = set((record.content_sketch or "").split())
        for removal in () if self._settings.restores(record.id) else self._planner.removals:
            is_same = removal.content_digest == record.content_digest
            if self._settings.overwrite:
                is_same |= 2 * len(words.intersection((removal.content_sketch or "").split())) > len(words)
            elif is_same:
                is_same = removal.pictures_digest == Content(self._writing.storage, record).pictures_digest()
            if is_same and not self._settings.restores(removal.id):
                return removal
        return None

    def _decided(self, result: Result, record: Record, former: Held | None, blocker: str | None) -> Result:
        job = self._job(result.id)
        try:
            if former is None and (removal := self._removal_of(record)):
                return _left_out(job, f"it has the values of {removal.id}, which was removed")
            if former is None and job.removal:
                if job.removal.content_digest:
                    raise removed_id_error(job)
                return _left_out(job, "an episode with this id was removed from the store")
            if job.held and blocker:
                raise SourceError(f"Its recording is now {blocker}, which could not be replaced. So it was left alone.")
            # The user's word counts only where the content does not say otherwise.
            is_vouched_for = job.keep_labels and former is None and job.id not in self._heirs
            if job.held and is_vouched_for:
                former, notes = job.held, []
            else:
                notes = self._require_labels_to_be_safe(job, job.held, former) if job.held else []
            if former is None or not (job.held or job.removal or former.id in self._waiting):
                return replace(result, notes=notes)
            require_no_poorer(former, record, result.sizes, job.origin)
            replacement = replacing(job, former, record)
            record, conflicts = replacement.labelled(job.run, job.brought, is_vouched_for)
            if former.id != job.id and former.edits_to_keep():
                notes.append(f"its recording was {former.id}, and the labels have followed it.")
            return replace(result, record=record, notes=notes + replacement.notes, conflicts=conflicts)
        except EpireelError as error:
            return Result(job.id, "failed", message=str(error))

    def _require_labels_to_be_safe(self, job: Job, held: Held, former: Held | None) -> list[str]:
        """Gives notes on those that end with their recording."""
        claim = self._plans[job.id].claim
        # A writer's call says all that there is to say of its episode.
        restated = edit_log.LABELLED if claim.is_from_memory else job.brought.flags
        own = held.edits_to_keep(restated) - set(job.brought.labels.edits if job.brought.labels else ())
        heirs = (Held.of(job.storage, each) for each in self._duplicates.of(held.record)) if held.record else ()
        if own and not any(own <= {*heir.labels.edits, *edit_log.shifts_as_edits(heir.labels)} for heir in heirs):
            kinds = ", ".join(sorted({edit.kind for edit in own}))
            if job.id in self._heirs:
                raise SourceError(
                    f"It has changed places with {self._heirs[job.id]}, and both have labels ({kinds}), so they were "
                    "left alone. Convert SRC into a new store, or put the recordings back."
                )
            what = f"is now the recording of {former.id}, and not" if former else "has other values or pictures than"
            raise SourceError(
                f"{job.origin} {what} the episode that was labelled ({kinds}), so that was left alone. "
                + ("" if former else "If it is the same recording, add --keep-labels. ")
                + "Keep both with --id-prefix, or `epireel remove` the stored one and add "
                + f"--restore {shlex.quote(job.id)}."
            )
        ended = [edit.kind for edit in held.edits_to_keep(job.brought.flags) - own if edit.by_convert]
        return [
            f"it has other content now, so its earlier {name} is gone."
            for name in sorted(ended)
            if claim.is_from_memory
        ]


def _left_out(job: Job, cause: str) -> Result:
    return Result(job.id, "left out", message=f"{cause}, so it stays out. --restore ID brings it in.")
