"""The replay log: which recordings an address has received, and with what outcomes.

It is one file of JSON lines for each address, outside the store, since readers never write to a store. A recording is
known by the checksums of its source files. So it counts as sent in a copy of the store, under another profile or id,
and after a label or a shift. The same id from other files does not.
"""

import fcntl
import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path

import msgspec

from epireel.common.text import counted, slug
from epireel.readers.episode import Episode
from epireel.readers.replay.plan import EpisodePlan
from epireel.schema import layout
from epireel.schema.errors import EpireelError, StoreError, UsageError
from epireel.schema.migrations.saved_files import keys_of_logged, keys_to_look_up
from epireel.schema.storage import local

BEGUN, FINISHED, _UNSENT = "begun", "finished", "due again"


class _Entry(msgspec.Struct, frozen=True, omit_defaults=True):
    """A line of the log."""

    episode: str
    event: str
    time: str = ""
    content: tuple[str, ...] = ()
    """Digests. Episodes that share any of them are the same recording."""
    outcomes: tuple[str | None, ...] = ()
    """Those of the whole run."""


class ReplayLog:
    """The log of one address, as it concerns the episodes of one run. Only `outcome_warning` works without the lock."""

    def __init__(self, folder: Path, address: str, plans: list[EpisodePlan]) -> None:
        same = address.lower().replace("://localhost", "://127.0.0.1")
        self.path = folder / f"{slug(same)}-{layout.checksum(same.encode())[:8]}.jsonl"
        self._address, self._plans, self._outcomes = address, plans, _outcomes_of(plans)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Two runs at once would each find the other's episodes unsent."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self.path.open("a", encoding="utf-8")
        except OSError as error:
            raise self._error(error) from error
        with self._file:
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UsageError(
                    f"Another replay to this address is running. Wait until it ends ({self.path})."
                ) from None
            yield

    def require_unsent(self) -> None:
        if self._last_entries:
            raise UsageError(
                f"{self._address} has already received {counted(len(self._last_entries), 'episode')} of these, such as "
                f"{self._named(next(iter(self._last_entries)))}, and would store them twice. Add --resume to skip "
                f"them, or --again to send them anyway. The log is {self.path}."
            )

    def episodes_with(self, event: str) -> list[str]:
        """The ids of this run's episodes whose last event is this one."""
        return [episode_id for episode_id, entry in self._last_entries.items() if entry.event == event]

    def unsent_plans(self) -> list[EpisodePlan]:
        done = self._last_entries.keys() - self.episodes_with(_UNSENT)
        return [plan for plan in self._plans if plan.episode.id not in done]

    def notes(self, cut_off: list[str]) -> list[str]:
        notes = [
            f"Note: {self._named(episode_id)} was cut off, so the server holds part of it. It is not sent again. "
            "Remove that part from the server, then send it with --episodes and --again."
            for episode_id in cut_off
        ]
        logged = {entry.episode for entry in self._entries}
        if others := [each for each in self._digests if each in logged and each not in self._last_entries]:
            notes.append(
                f"Note: for {counted(len(others), 'episode')}, such as {others[0]}, this address has received the same "
                "id from other files. They count as not sent."
            )
        return notes

    def outcome_warning(self, plans: list[EpisodePlan]) -> str | None:
        """A warning if these episodes have an outcome that the last run to this address did not have."""
        last, now = next((each for each in reversed(self._entries) if each.event == BEGUN), None), _outcomes_of(plans)
        if last is None or not last.outcomes or set(now) <= set(last.outcomes):
            return None
        before, after = (", ".join(outcome or "none" for outcome in each) for each in (last.outcomes, now))
        return (
            f"{self._address} was last sent the outcome {before} ({last.time}), and this run has {after}. The server "
            "stores everything under one outcome, so make sure that it was restarted for this one."
        )

    def mark_unsent(self) -> None:
        """For --again. If this run is cut off, --resume must not skip what only an earlier run sent."""
        self.add(_UNSENT, self._last_entries)

    def add(self, event: str, episode_ids: Iterable[str]) -> None:
        time, outcomes = datetime.now(UTC).isoformat(timespec="seconds"), self._outcomes if event == BEGUN else ()
        try:
            for episode_id in episode_ids:
                entry = _Entry(episode_id, event, time, self._digests[episode_id], outcomes)
                self._file.write("\n" + json.dumps(msgspec.to_builtins(entry)))
            self._file.flush()
            local.sync(self._file.fileno())
        except OSError as error:
            raise self._error(error) from error

    @cached_property
    def _entries(self) -> list[_Entry]:
        """The log as it was before this run."""
        try:
            lines = self.path.read_text("utf-8-sig", "replace").split("\n")
        except FileNotFoundError:
            lines = []
        except OSError as error:
            raise self._error(error) from error
        entries = []
        for line in lines:
            with suppress(ValueError, msgspec.ValidationError):  # a kill can leave the last line incomplete
                entries.append(msgspec.convert(json.loads(line), _Entry))
        return entries

    @cached_property
    def _digests(self) -> dict[str, tuple[str, ...]]:
        return {plan.episode.id: _recording_digests(plan.episode) for plan in self._plans}

    @cached_property
    def _last_entries(self) -> dict[str, _Entry]:
        """For each episode of this run that the log has, its last entry."""
        lines = {
            key: n for n, entry in enumerate(self._entries) for key in keys_of_logged(entry.episode, entry.content)
        }
        found = {}
        for episode_id, digests in self._digests.items():
            if numbers := [lines[key] for key in keys_to_look_up(episode_id, digests) if key in lines]:
                found[episode_id] = self._entries[max(numbers)]
        return found

    def _named(self, episode_id: str) -> str:
        sent_as = self._last_entries[episode_id].episode
        return episode_id if sent_as == episode_id else f"{episode_id} (sent as {sent_as})"

    def _error(self, error: OSError) -> EpireelError:
        return EpireelError(f"Cannot use the replay log {self.path}: {error.strerror}. Give --log another folder.")


def default_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "epireel" / "replay"


def _outcomes_of(plans: list[EpisodePlan]) -> tuple[str | None, ...]:
    return tuple(sorted({plan.episode.outcome for plan in plans if len(plan.rows)}, key=lambda each: each or ""))


def _recording_digests(episode: Episode) -> tuple[str, ...]:
    """They are the same for one recording, whatever its store, profile and id."""
    record = episode.record
    origin = record.decisions.get("from_store")
    files = origin["files"] if origin else msgspec.to_builtins(record.fingerprint.files)
    facts: list[object] = [*record.lineage]
    # If the only source files are videos, the values came from memory, and only the fingerprints cover them.
    if files.keys() - record.streams.keys():
        sums = sorted(each["sha256"] for each in files.values())
        # One file can hold many episodes, so their names or their values must agree too.
        facts.append([sums, record.recording, episode.id.rpartition("/")[2]])
        with suppress(StoreError):  # damage is reported when the episode's turn comes
            facts += [[sums, values] for values in _values_of(episode)]
    return tuple(layout.checksum(json.dumps(each).encode())[:24] for each in facts)


def _values_of(episode: Episode) -> list[str]:
    """One digest of its rows, or none if they hold no values."""
    if not episode.column("state").size and not episode.column("action").size:
        return []
    digest = hashlib.sha256(json.dumps(sorted(episode.record.streams)).encode())
    for name in ("timestamp_ns", "state", "action"):
        digest.update(episode.column(name).tobytes())
    return [digest.hexdigest()]
