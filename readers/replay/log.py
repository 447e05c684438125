"""Which recordings an address has had, and of what outcome. It lies outside the store, which readers never write to."""

import fcntl
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from epireel.common.text import slug
from epireel.readers.replay.identity import Identity
from epireel.schema import layout
from epireel.schema.errors import EpireelError, UsageError
from epireel.schema.storage import durable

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
            durable.sync(self._file.fileno())
        except OSError as error:
            raise self._fault(error) from error

    def _fault(self, error: OSError) -> EpireelError:
        return EpireelError(f"Cannot use the replay log {self.path}: {error.strerror}. Give --log another folder.")
