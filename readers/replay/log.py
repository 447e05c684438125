"""Which episodes an address has had. It lives outside the store, which readers never write to."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from ...common.text import slug
from ...schema import layout
from ...schema.errors import EpireelError, UsageError

BEGUN, FINISHED, DUE_AGAIN = "begun", "finished", "due again"


def default_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "epireel" / "replay"


class ReplayLog:
    def __init__(self, folder: Path, address: str) -> None:
        same = address.lower().replace("://localhost", "://127.0.0.1")
        self.path = folder / f"{slug(same)}-{layout.checksum(same.encode())[:8]}.jsonl"

    @contextmanager
    def held(self) -> Iterator[None]:
        """Two runs at once would each find the other's episodes unsent."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self.path.open("a+", encoding="utf-8", errors="replace")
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

    def states(self) -> dict[str, str]:
        """Each episode's last event."""
        self._file.seek(0)
        states = {}
        for line in self._file:
            with suppress(ValueError, KeyError, TypeError):  # a kill can tear the last line
                entry = json.loads(line)
                states[entry["episode"]] = entry["event"]
        return states

    def add(self, event: str, *episode_ids: str) -> None:
        time = datetime.now(UTC).isoformat(timespec="seconds")
        try:
            for episode_id in episode_ids:
                self._file.write("\n" + json.dumps({"episode": episode_id, "event": event, "time": time}))
            self._file.flush()
            os.fsync(self._file.fileno())
        except OSError as error:
            raise self._fault(error) from error

    def _fault(self, error: OSError) -> EpireelError:
        return EpireelError(f"Cannot use the replay log {self.path}: {error.strerror}. Give --log another folder.")
