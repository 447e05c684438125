"""Whether an episode has changed. Sizes and times are the shortcut, and content decides."""

import hashlib
import json
import time
from pathlib import Path

from ...schema import jsontext, layout
from ...schema.errors import SourceError
from ...schema.record import FileSum, Fingerprint
from ..writing.options import Options
from ..writing.spec import Recording

_RECENT_S = 10.0
_WATCH_S = 3.0


def stamp(recording: Recording, options: Options) -> str:
    statuses = {name: place.status() for name, place in recording.files.items()}
    return _digest(recording, options, {name: (entry.size, entry.version) for name, entry in statuses.items()})


def take(recording: Recording, options: Options, paths: dict[str, Path]) -> Fingerprint:
    before = stamp(recording, options)
    files = {name: file_sum(path) for name, path in paths.items()}
    return Fingerprint(_digest(recording, options, {name: file.sha256 for name, file in files.items()}), before, files)


def file_sum(path: Path) -> FileSum:
    if not path.is_file():
        raise SourceError(f"{path} is not a regular file.")
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
        return FileSum(file.tell(), digest.hexdigest())


def is_growing(recording: Recording, options: Options) -> bool:
    """Watch files that were written a moment ago. Recorders buffer, so a short look is not enough."""
    on_disk = [place for place in recording.files.values() if not place.bucket]
    if time.time() - max((place.status().modified for place in on_disk), default=0) > _RECENT_S:
        return False
    before, deadline = stamp(recording, options), time.monotonic() + _WATCH_S
    while time.monotonic() < deadline:
        time.sleep(0.05)
        if stamp(recording, options) != before:
            return True
    return False


def _digest(recording: Recording, options: Options, files: object) -> str:
    parts = [files, jsontext.strict(recording.shaped_by), options.profile, options.resize]
    return layout.checksum(json.dumps(parts, sort_keys=True).encode())[:32]
