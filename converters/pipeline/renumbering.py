"""An overwrite in which ids have passed to other recordings, as when a dataset loses an episode and is renumbered.

Labels and removals follow the recordings. An episode is replaced only once its labels are safe under their new id, so
that a kill at any moment loses none.
"""

import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import msgspec

from ...schema.errors import EpireelError, SourceError, StoreError
from ...schema.record import Record
from ...schema.snapshot import read_removal
from ..writing import edits
from ..writing.transaction import Transaction
from .duplicates import Duplicates
from .job import Job, Result, removed_id_error
from .planner import Plan, RunSettings
from .replacing import Held, Replacement


class Renumbering:
    def __init__(
        self, writing: Transaction, duplicates: Duplicates, settings: RunSettings, plans: Mapping[str, Plan]
    ) -> None:
        self._writing, self._duplicates, self._settings, self._plans = writing, duplicates, settings, plans
        self._waiting: dict[str, tuple[Result, Record]] = {}

    def holds_back(self, result: Result) -> bool:
        """Whether it must wait until all recordings of the run are known."""
        if (record := result.record) is None or not self._settings.overwrite:
            return False
        is_new = not self._writing.holds(result.id)
        if result.is_other_recording or (is_new and (self._was_removed(record) or any(self._duplicates.of(record)))):
            self._waiting[result.id] = result, record
        return result.id in self._waiting

    def settled(self) -> Iterator[Result]:
        """Each must be committed before the next is asked for."""
        formers = {name: self._former(record) for name, (_, record) in sorted(self._waiting.items())}
        heirs = {former.id: name for name, former in formers.items() if former}
        # From the end of each chain. A ring is entered where no label is at stake.
        for first in sorted(formers, key=lambda name: (name in heirs, self._has_labels(name))):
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

    @cached_property
    def _removed(self) -> dict[str | None, str]:
        """From a content digest to the id that had it."""
        ids = {}
        for path in self._writing.before.removed.values():
            with suppress(StoreError):
                removal = read_removal(self._writing.storage, path)
                ids[removal.content_digest] = removal.id
        return ids

    def _was_removed(self, record: Record) -> bool:
        former = self._removed.get(record.content_digest)
        return former is not None and not self._settings.restores(former) and not self._settings.restores(record.id)

    def _decided(self, result: Result, record: Record, former: Held | None, blocker: str | None) -> Result:
        job = self._job(result.id)
        try:
            if former is None and self._was_removed(record):
                return _left_out(job, f"it is the recording that was removed as {self._removed[record.content_digest]}")
            if former is None and job.removal:
                if job.removal.content_digest:
                    raise removed_id_error(job)
                return _left_out(job, "an episode with this id was removed from the store")
            if job.held and blocker:
                raise SourceError(f"Its recording is now {blocker}, which could not be replaced. So it was left alone.")
            notes = self._require_labels_to_be_safe(job, job.held) if job.held else []
            if former is None or not (job.held or job.removal or former.id in self._plans):
                return replace(result, notes=notes)
            same = msgspec.structs.replace(record, recording=former.record.recording) if former.record else record
            replacement = Replacement(job.storage, former, same, job.origin)
            record, conflicts = replacement.labelled(job.run, job.brought, is_vouched_for=False)
            if former.edits_to_keep():
                notes.append(f"its recording was {former.id}, and the labels have followed it.")
            return replace(result, record=record, notes=notes + replacement.notes, conflicts=conflicts)
        except EpireelError as error:
            return Result(job.id, "failed", message=str(error))

    def _require_labels_to_be_safe(self, job: Job, held: Held) -> list[str]:
        """Gives notes on those that end with their recording."""
        claim = self._plans[job.id].claim
        # A writer's call says all that there is to say of its episode.
        restated = edits.LABELLED if claim.is_from_memory else job.brought.flags
        own = held.edits_to_keep(restated) - set(job.brought.labels.edits if job.brought.labels else ())
        heirs = (Held.of(job.storage, each) for each in self._duplicates.of(held.record)) if held.record else ()
        if own and not any(own <= {*heir.labels.edits, *edits.shifts_as_edits(heir.labels)} for heir in heirs):
            kinds = ", ".join(sorted({edit.kind for edit in own}))
            raise SourceError(
                f"{job.origin} has other values or pictures than the episode that was labelled ({kinds}), so that was "
                "left alone. If it is the same recording, add --keep-labels. If not, keep both with --id-prefix, or "
                f"`epireel remove` the stored one and add --restore {shlex.quote(job.id)}."
            )
        ended = [edit.kind for edit in held.edits_to_keep(job.brought.flags) - own if edit.by_convert]
        return [
            f"it has other content now, so its earlier {name} is gone."
            for name in sorted(ended)
            if claim.is_from_memory
        ]


def _left_out(job: Job, cause: str) -> Result:
    return Result(job.id, "left out", message=f"{cause}, so it stays out. --restore ID brings it in.")
