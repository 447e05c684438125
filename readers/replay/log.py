"""Which recordings an address has had, and of what outcome. It lies outside the store, which readers never write to."""

import fcntl
import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from epireel.common.text import counted, slug
from epireel.readers.episode import Episode
from epireel.readers.replay.plan import EpisodePlan
from epireel.readers.replay.summary import ReplaySummary
from epireel.schema import layout
from epireel.schema.errors import EpireelError, StoreError, UsageError
from epireel.schema.storage import local

# MERGED from identity.py: What tells one recording from another, whatever its store, its profile and its id.


@dataclass(frozen=True)
class Identity:
    id: str
    digests: tuple[str, ...]
    """Episodes that share any of these are one recording."""


def identity_of(data: Episode) -> Identity:
    record = data.record
    origin = record.decisions.get("from_store")
    files = origin["files"] if origin else msgspec.to_builtins(record.fingerprint.files)
    facts: list[object] = [*record.lineage]
    # Where the files are no more than the videos, the rest came from memory, and only the fingerprints cover it.
    if files.keys() - record.streams.keys():
        sums = sorted(each["sha256"] for each in files.values())
        # One file can hold many episodes, so their names or their values must agree too.
        facts.append([sums, record.recording, data.id.rpartition("/")[2]])
        with suppress(StoreError):  # damage is told when the episode's turn comes
            facts += [[sums, values] for values in _values_of(data)]
    return Identity(data.id, tuple(layout.checksum(json.dumps(each).encode())[:24] for each in facts))


def _values_of(data: Episode) -> list[str]:
    """One digest of its rows, or none if they hold no values."""
    if not data.column("state").size and not data.column("action").size:
        return []
    digest = hashlib.sha256(json.dumps(sorted(data.record.streams)).encode())
    for name in ("timestamp_ns", "state", "action"):
        digest.update(data.column(name).tobytes())
    return [digest.hexdigest()]


# MERGED from log.py: Which recordings an address has had, and of what outcome. It lies outside the store, which
# readers never write to.


BEGUN, FINISHED, DUE_AGAIN = "begun", "finished", "due again"


def default_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "epireel" / "replay"


class Entry(msgspec.Struct, frozen=True, omit_defaults=True):
    """A line of the log. Release 1.0.0 wrote only the first three fields."""

    episode: str
    event: str
    time: str = ""
    content: tuple[str, ...] = ()
    outcomes: tuple[str | None, ...] = ()
    """Those of the whole run."""


class History:
    def __init__(self, entries: list[Entry]) -> None:
        self._entries = entries
        self._ids = {entry.episode for entry in entries}
        self._by_id_alone = {entry.episode: number for number, entry in enumerate(entries) if not entry.content}
        self._by_content = {digest: number for number, entry in enumerate(entries) for digest in entry.content}

    def last_of(self, identity: Identity) -> Entry | None:
        """The recording's last event. Where a line has no content, the id decides."""
        numbers = [self._by_content.get(digest, -1) for digest in identity.digests]
        numbers.append(self._by_id_alone.get(identity.id, -1))
        return self._entries[max(numbers)] if max(numbers) >= 0 else None

    def has_id(self, episode_id: str) -> bool:
        return episode_id in self._ids

    def last_begun(self) -> Entry | None:
        return next((entry for entry in reversed(self._entries) if entry.event == BEGUN), None)


class ReplayLog:
    def __init__(self, folder: Path, address: str) -> None:
        same = address.lower().replace("://localhost", "://127.0.0.1")
        self.path = folder / f"{slug(same)}-{layout.checksum(same.encode())[:8]}.jsonl"

    @contextmanager
    def held(self) -> Iterator[None]:
        """Two runs at once would each find the other's episodes unsent."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self.path.open("a", encoding="utf-8")
        except OSError as error:
            raise self._fault(error) from error
        with self._file:
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UsageError(
                    f"Another replay to this address is running. Let it end first ({self.path})."
                ) from None
            yield

    def history(self) -> History:
        try:
            lines = self.path.read_text("utf-8-sig", "replace").split("\n")
        except FileNotFoundError:
            lines = []
        except OSError as error:
            raise self._fault(error) from error
        entries = []
        for line in lines:
            with suppress(ValueError, msgspec.ValidationError):  # a kill can tear the last line
                entries.append(msgspec.convert(json.loads(line), Entry))
        return History(entries)

    def add(self, event: str, identities: Iterable[Identity], outcomes: tuple[str | None, ...] = ()) -> None:
        time = datetime.now(UTC).isoformat(timespec="seconds")
        try:
            for identity in identities:
                entry = Entry(identity.id, event, time, identity.digests, outcomes)
                self._file.write("\n" + json.dumps(msgspec.to_builtins(entry)))
            self._file.flush()
            local.sync(self._file.fileno())
        except OSError as error:
            raise self._fault(error) from error

    def _fault(self, error: OSError) -> EpireelError:
        return EpireelError(f"Cannot use the replay log {self.path}: {error.strerror}. Give --log another folder.")


# MERGED from memory.py: What the log of an address means for a run: which episodes are still due, and whether the
# outcome has changed.


class Memory:
    """The log must be held for as long as this is used."""

    def __init__(self, log: ReplayLog, plans: list[EpisodePlan]) -> None:
        self._log, self._plans, self.history = log, plans, log.history()
        self._outcomes = outcomes_of(plans)
        self._identities = {plan.data.id: identity_of(plan.data) for plan in plans}
        found = {episode: self.history.last_of(identity) for episode, identity in self._identities.items()}
        self._known = {episode: entry for episode, entry in found.items() if entry}

    def still_due(self, resume: bool, summary: ReplaySummary) -> list[EpisodePlan]:
        """The others are listed in `summary`."""
        if self._known and not resume:
            raise UsageError(
                f"{summary.address} has had {counted(len(self._known), 'episode')} of these, such as "
                f"{self._named(next(iter(self._known)))}, and would file them twice. Add --resume to skip them, or "
                f"--again to send them anyway. The log is {self._log.path}."
            )
        events = {episode: entry.event for episode, entry in self._known.items()}
        summary.skipped = [episode for episode, event in events.items() if event == FINISHED]
        summary.cut_off = [episode for episode, event in events.items() if event == BEGUN]
        return [plan for plan in self._plans if events.get(plan.data.id, DUE_AGAIN) == DUE_AGAIN]

    def notes(self, summary: ReplaySummary) -> list[str]:
        notes = [
            f"Note: {self._named(episode)} was cut off, so the server holds part of it, and it is not sent again. "
            "Remove that part from the server, then send it with --episodes and --again."
            for episode in summary.cut_off
        ]
        if others := [name for name in self._identities if name not in self._known and self.history.has_id(name)]:
            notes.append(
                f"Note: for {counted(len(others), 'episode')}, such as {others[0]}, this address has had the id, but "
                "from other files. They count as not sent."
            )
        return notes

    def make_due_again(self) -> None:
        """So that --resume, should this run be cut off, does not go by the run before."""
        self._log.add(DUE_AGAIN, [self._identities[episode] for episode in self._known])

    def add(self, event: str, episode_id: str) -> None:
        self._log.add(event, [self._identities[episode_id]], self._outcomes if event == BEGUN else ())

    def _named(self, episode_id: str) -> str:
        sent_as = self._known[episode_id].episode
        return episode_id if sent_as == episode_id else f"{episode_id} (sent as {sent_as})"


def outcomes_of(plans: list[EpisodePlan]) -> tuple[str | None, ...]:
    return tuple(sorted({plan.data.row["outcome"] for plan in plans if len(plan.rows)}, key=lambda each: each or ""))


def outcome_warning(history: History, plans: list[EpisodePlan], address: str) -> str | None:
    """If these bring an outcome that the address's last run did not have."""
    last, now = history.last_begun(), outcomes_of(plans)
    if last is None or not last.outcomes or set(now) <= set(last.outcomes):
        return None
    before, after = (", ".join(outcome or "none" for outcome in each) for each in (last.outcomes, now))
    return (
        f"{address} was last sent the outcome {before} ({last.time}), and this run has {after}. The server files all "
        "that it gets as one, so it must have been started anew for this outcome."
    )
