"""A recording's files on this machine's disk, with their checksums."""

import hashlib
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from epireel.converters.api import Part, Recording, SourcePath
from epireel.schema.errors import SourceError
from epireel.schema.record import FileSum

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
