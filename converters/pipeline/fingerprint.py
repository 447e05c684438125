"""Whether an episode has changed. Sizes and times are the shortcut, and content decides."""

import hashlib
import json
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from epireel.converters.api import Part, Recording, SourcePath
from epireel.converters.writing.spec import Options
from epireel.schema import jsontext, layout
from epireel.schema.errors import SourceError
from epireel.schema.record import FileSum

# MERGED from fetching.py: A recording's files on this machine's disk, with their checksums.


_PIECE_BYTES = 32 << 20


def files_of(recording: Recording) -> list[SourcePath]:
    return [*recording.files.values(), *(file for part in recording.parts.values() for file in part.files)]


@contextmanager
def on_disk(recording: Recording) -> Iterator[tuple[dict[str, Path], dict[str, FileSum]]]:
    """Remote files are fetched and parts cut out, into files that go afterwards. An error names their originals."""
    paths: dict[str, Path] = {}
    originals: dict[str, str] = {}
    with ExitStack() as cleanup:
        try:
            for name, file in recording.files.items():
                paths[name] = Path(file.key)
                if file.bucket:
                    paths[name] = _scratch(name, cleanup)
                    originals[str(paths[name])] = str(file)
                    with file.open() as remote, paths[name].open("wb") as copy:
                        shutil.copyfileobj(remote, copy, min(_PIECE_BYTES, file.status().size + 1))
            sums = {name: _file_sum(path) for name, path in paths.items()}
            for name, part in recording.parts.items():
                paths[name] = _scratch(name, cleanup)
                originals[str(paths[name])] = f"its part of {', '.join(map(str, part.files))}"
                sums[name] = _cut(part, paths[name])
            yield paths, sums
        except SourceError as error:
            message = error.args[0]
            for copied, original in originals.items():
                message = message.replace(copied, original)
            error.args = (message,)
            raise


def _scratch(name: str, cleanup: ExitStack) -> Path:
    return Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="epireel-")), f"file{Path(name).suffix}")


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


# MERGED from fingerprint.py: Whether an episode has changed. Sizes and times are the shortcut, and content decides.


_RECENT_S = 10.0
_WATCH_S = 3.0


def stamp(recording: Recording, options: Options) -> str:
    versions: dict[str, object] = {name: file.version[1:] for name, file in recording.files.items()}
    for name, part in recording.parts.items():
        versions[name] = [[file.version[1:] for file in part.files], jsontext.strict(part.chosen_by)]
    return _digest(recording, options, versions)


def content(recording: Recording, options: Options, sums: dict[str, FileSum]) -> str:
    return _digest(recording, options, {name: sums[name].sha256 for name in (*recording.files, *recording.parts)})


def views_of(recording: Recording) -> list[Recording]:
    """As this release sees it, and as earlier ones did."""
    return [recording, *(views_of(recording.formerly) if recording.formerly else [])]


def view_that_made(
    stored: str | None, recording: Recording, options: Options, sums: dict[str, FileSum]
) -> Recording | None:
    """The view that has this fingerprint. Parts that an earlier release cut otherwise are cut again only if need be."""
    for view in views_of(recording) if stored else ():
        others = {name: part for name, part in view.parts.items() if part is not recording.parts.get(name)}
        with suppress(SourceError), on_disk(replace(view, files={}, parts=others)) as (_, their_sums):
            if content(view, options, sums | their_sums) == stored:
                return view
    return None


def is_growing(recording: Recording, options: Options) -> bool:
    """Watch files that were written a moment ago. Recorders buffer, so a short look is not enough."""
    on_disk = [location for location in recording.files.values() if not location.bucket]
    if time.time() - max((location.status().modified for location in on_disk), default=0) > _RECENT_S:
        return False
    before, deadline = stamp(recording, options), time.monotonic() + _WATCH_S
    while time.monotonic() < deadline:
        time.sleep(0.05)
        if stamp(recording, options) != before:
            return True
    return False


def _digest(recording: Recording, options: Options, files: object) -> str:
    parts = [files, jsontext.strict(dict(recording.shaped_by)), options.profile, options.resize]
    return layout.checksum(json.dumps(parts, sort_keys=True).encode())[:32]
