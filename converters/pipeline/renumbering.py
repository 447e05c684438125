"""Ids that have passed to other recordings, as when a dataset loses an episode and is renumbered.

Labels and removals follow the recordings. An episode is replaced only once its labels are safe under their new id, so
that a kill at any moment loses none.
"""

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace

from epireel.converters.pipeline.job import Job, Result, removed_id_error, replacing
from epireel.converters.pipeline.planner import Plan, Planner
from epireel.converters.pipeline.replacing import Held, require_no_poorer
from epireel.converters.writing import edits
from epireel.converters.writing.content import Content
from epireel.converters.writing.transaction import Transaction
from epireel.schema.errors import EpireelError, SourceError
from epireel.schema.record import Record, Removal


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
        restated = edits.LABELLED if claim.is_from_memory else job.brought.flags
        own = held.edits_to_keep(restated) - set(job.brought.labels.edits if job.brought.labels else ())
        heirs = (Held.of(job.storage, each) for each in self._duplicates.of(held.record)) if held.record else ()
        if own and not any(own <= {*heir.labels.edits, *edits.shifts_as_edits(heir.labels)} for heir in heirs):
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
