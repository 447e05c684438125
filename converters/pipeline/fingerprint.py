"""Whether a recording has changed since it was converted.

The fingerprint covers the content of its files and parts, its `shaped_by`, the profile, the size and the mapping.
The stamp is the same over the files' sizes, modification times and change times, so it needs no reading. Where stamps
differ the content decides: a copied or touched recording is hashed once, and its record gets the new stamp.
"""

import hashlib
import json
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from epireel.converters.api import EpisodeSpec, Part, Recording, SourcePath
from epireel.converters.writing.spec import Options
from epireel.schema import jsontext, layout
from epireel.schema.errors import SourceError
from epireel.schema.record import FileSum, Record

_RECENT_S = 10.0
_WATCH_S = 3.0
_PIECE_BYTES = 32 << 20


@dataclass(frozen=True, kw_only=True)
class LabelledRecording(Recording):
    """An episode of a store, for a mapping. New labels give it a new stamp, since they can change the mapped rows."""

    labels: str
    """A digest of them."""
    record: Record
    row: dict[str, Any]
    as_converted: Callable[[], EpisodeSpec]
    """`describe` gives the episode as it reads, and this as it was before any shift."""


def stamp(recording: Recording, options: Options) -> str:
    versions: dict[str, object] = {name: file.version[1:] for name, file in recording.files.items()}
    for name, part in recording.parts.items():
        versions[name] = [[file.version[1:] for file in part.files], jsontext.strict(part.chosen_by)]
    if isinstance(recording, LabelledRecording):
        versions["labels"] = recording.labels
    return _digest(recording, options, versions)


def content(recording: Recording, options: Options, sums: dict[str, FileSum]) -> str:
    return _digest(recording, options, {name: sums[name].sha256 for name in (*recording.files, *recording.parts)})


def possible_stamps(recording: Recording, options: Options) -> Iterator[str]:
    """Its stamp, and those that earlier versions of its source gave it."""
    return (stamp(view, options) for view in _views(recording))


def view_that_made(stored: str, recording: Recording, options: Options, sums: dict[str, FileSum]) -> Recording | None:
    """The recording, or the one of its `formerly` that has this fingerprint. Their parts are cut only when needed."""
    for view in _views(recording):
        others = {name: part for name, part in view.parts.items() if part is not recording.parts.get(name)}
        with suppress(SourceError), on_disk(replace(view, files={}, parts=others)) as (_, their_sums):
            if content(view, options, sums | their_sums) == stored:
                return view
    return None


def is_growing(recording: Recording, options: Options) -> bool:
    """Watch files that were written a moment ago. Recorders buffer, so a short look is not enough."""
    local = [file for file in recording.files.values() if not file.bucket]
    if time.time() - max((file.status().modified for file in local), default=0) > _RECENT_S:
        return False
    before, deadline = stamp(recording, options), time.monotonic() + _WATCH_S
    while time.monotonic() < deadline:
        time.sleep(0.05)
        if stamp(recording, options) != before:
            return True
    return False


def files_of(recording: Recording) -> list[SourcePath]:
    return [*recording.files.values(), *(file for part in recording.parts.values() for file in part.files)]


@contextmanager
def on_disk(recording: Recording, hashes: bool = True) -> Iterator[tuple[dict[str, Path], dict[str, FileSum]]]:
    """Remote files are fetched and parts cut out, into temporary files. An error names their originals."""
    paths: dict[str, Path] = {}
    originals: dict[str, str] = {}
    with ExitStack() as cleanup:
        folder = cache(lambda: cleanup.enter_context(tempfile.TemporaryDirectory(prefix="epireel-")))

        def scratch(name: str) -> Path:
            return Path(folder(), f"{len(originals)}-file{Path(name).suffix}")

        try:
            for name, file in recording.files.items():
                paths[name] = Path(file.key)
                if file.bucket:
                    paths[name] = scratch(name)
                    originals[str(paths[name])] = str(file)
                    with file.open() as remote, paths[name].open("wb") as copy:
                        shutil.copyfileobj(remote, copy, min(_PIECE_BYTES, file.status().size + 1))
            sums = {name: _file_sum(path) for name, path in paths.items() if hashes}
            for name, part in recording.parts.items():
                paths[name] = scratch(name)
                originals[str(paths[name])] = f"its part of {', '.join(map(str, part.files))}"
                sums[name] = _cut(part, paths[name])
            yield paths, sums
        except SourceError as error:
            message = error.args[0]
            for copied, original in originals.items():
                message = message.replace(copied, original)
            error.args = (message,)
            raise


def _cut(part: Part, path: Path) -> FileSum:
    digest, size = hashlib.sha256(), 0

    def add(content: Any) -> None:
        nonlocal size
        digest.update(content)
        size += memoryview(content).nbytes

    part.cut(path, add)
    return FileSum(size, digest.hexdigest())


def _file_sum(path: Path) -> FileSum:
    if not path.is_file():
        raise SourceError(f"{path} is not a regular file.")
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
        return FileSum(file.tell(), digest.hexdigest())


def _views(recording: Recording) -> list[Recording]:
    return [recording, *(_views(recording.formerly) if recording.formerly else [])]


def _digest(recording: Recording, options: Options, files: object) -> str:
    parts = [files, jsontext.strict(dict(recording.shaped_by)), options.profile, options.resize]
    parts += [options.mapping] if options.mapping else []
    return layout.checksum(json.dumps(parts, sort_keys=True).encode())[:32]
