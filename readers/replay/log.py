"""Which episodes an address has had. It lives outside the store, which readers never write to."""

import json
import os
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from ...schema import layout
from ...schema.errors import EpireelError
from ...schema.text import slug

BEGUN, FINISHED = "begun", "finished"


def default_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "epireel" / "replay"


class ReplayLog:
    def __init__(self, folder: Path, address: str) -> None:
        same = address.lower().replace("://localhost", "://127.0.0.1")
        self.path = folder / f"{slug(same)}-{layout.checksum(same.encode())[:8]}.jsonl"

    def states(self) -> dict[str, str]:
        """Each episode's last event."""
        try:
            lines = self.path.read_text("utf-8-sig", errors="replace").splitlines()
        except FileNotFoundError:
            return {}
        except OSError as error:
            raise self._fault(error) from error
        states = {}
        for line in lines:
            with suppress(ValueError, KeyError, TypeError):  # a kill can tear the last line
                entry = json.loads(line)
                states[entry["episode"]] = entry["event"]
        return states

    def add(self, episode_id: str, event: str) -> None:
        entry = {"episode": episode_id, "event": event, "time": datetime.now(UTC).isoformat(timespec="seconds")}
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a") as file:
                file.write("\n" + json.dumps(entry))
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise self._fault(error) from error

    def _fault(self, error: OSError) -> EpireelError:
        return EpireelError(f"Cannot use the replay log {self.path}: {error.strerror}. Give --log another folder.")
