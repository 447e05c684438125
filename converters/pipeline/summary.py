"""What a conversion reports: its summary, its error, and the notes that it prints."""

import shlex
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from epireel.common.progress import Progress
from epireel.common.text import Lines, as_lines, as_repr, counted, printable
from epireel.schema import catalog
from epireel.schema.errors import SourceError
from epireel.schema.record import Record
from epireel.schema.spaces import column_widths, vector_candidates

_REPEATS_OF_A_NOTE = 3


@dataclass
class ConvertSummary:
    """What a conversion did, as episode ids.

        new = epireel.convert("recordings", "store").converted

    Attributes:
        store: where they went.
        converted: written in this run.
        skipped: there already, unchanged; or removed, and left out.
        relabelled: there already, and given this run's task or outcome, or another store's edits.
        waiting: still being recorded, and left for the next run.
        failed: from an id, or a path, to the cause.
        checked: with `check=True`, the CheckSummary. Otherwise None.
        conflicts: from an id to a sentence for each label that two edits disagreed on.
        hints: for episodes in which several keys may be the state or the action, the flags that would choose.
    """

    store: str
    converted: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    relabelled: list[str] = field(default_factory=list)
    waiting: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    checked: Any = None
    conflicts: dict[str, list[str]] = field(default_factory=dict)
    hints: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        rare = {"relabelled": self.relabelled, "still being recorded, left for the next run": self.waiting}
        rare["with conflicting labels"] = list(self.conflicts)
        counts = [f"{len(self.converted)} converted", f"{len(self.skipped)} skipped"]
        counts += [f"{len(ids)} {what}" for what, ids in rare.items() if ids]
        return as_repr([f"{self.store}: {', '.join(counts)}, {len(self.failed)} failed", *self.hints])


def choosing_hint(record: Record) -> str | None:
    """A sentence with `{}` for a number of episodes, if its columns may hold a state or an action that it lacks."""
    lacking, flags = [], []
    for part, vector in {"state": record.state, "action": record.action}.items():
        if not vector.space and (keys := vector_candidates(part, column_widths(record, record.keys))):
            lacking.append(f"no {part}")
            flags += [word for key in keys for word in (f"--{part}", key)]
    if not lacking or any(step["rule"].keys() - {"recorded_fps"} for step in record.mapping_steps):
        return None
    return (
        f"There is {' and '.join(lacking)} in {{}} of {catalog.dataset_of(record.id, record.source)}. To join these "
        f"columns, or some of them, add: {shlex.join(flags)} --overwrite"
    )


def failure_lines(failed: dict[str, str]) -> list[Lines]:
    return [Lines(f"  {printable(name)}: {printable(cause)}".replace("\n", "\n    ")) for name, cause in failed.items()]


class ConvertError(SourceError):
    """Some episodes failed. The others are in the store, and `summary`, a ConvertSummary, says which.

    try:
        epireel.convert("recordings", "store")
    except epireel.ConvertError as error:
        causes = error.summary.failed
    """

    def __init__(self, summary: ConvertSummary) -> None:
        super().__init__(as_lines([*repr(summary).split("\n"), *failure_lines(summary.failed)]))
        self.summary = summary

    def __reduce__(self) -> tuple[type["ConvertError"], tuple[ConvertSummary]]:
        return ConvertError, (self.summary,)


class Notes:
    """Prints notes about episodes. A note that many episodes have is printed a few times, and then counted."""

    def __init__(self, progress: Progress) -> None:
        self._progress, self._counts = progress, Counter[str]()

    def add(self, episode_id: str, note: str) -> None:
        note = printable(note)
        self._counts[note] += 1
        if self._counts[note] <= _REPEATS_OF_A_NOTE:
            self._progress.say(f"Note: {printable(episode_id)}: {note}")

    def count_repeats(self) -> None:
        for note, count in self._counts.items():
            if count > _REPEATS_OF_A_NOTE:
                self._progress.say(f"Note, for {counted(count, 'episode')} in all: {note}")
