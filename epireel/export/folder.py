"""The folder of an export: it gets a complete dataset or nothing, and an export that is still current is left alone.

meta/epireel-export.json has a digest of all that the dataset was made from, and each file's size and checksum. All
files get one modification time. A file that still has that, and has not been touched since, need not be read again.

A dataset is written in a hidden folder. If the export's folder exists, it may be a mount point or someone's working
folder, so its entries are replaced one by one. Once that has begun it is always finished, after a kill by the next
export. The entry `meta` leaves first and arrives last, since a folder without it is not a dataset.
"""

import json
import os
import re
import secrets
import shutil
import time
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from epireel.common.machine import usable_cores
from epireel.readers.store import Store
from epireel.schema import layout
from epireel.schema.errors import EpireelError, UsageError
from epireel.schema.storage.local import sync_path

_MANIFEST = "meta/epireel-export.json"
_STAGE = ".epireel-export-"
_MOVING = ".epireel-moving"
_MOST_NAMED = 3
_READ_BYTES = 4 << 20


class Summary(Struct, frozen=True):
    episodes: int
    frames: int
    fps: int | float
    notices: list[str]
    left_out: list[str]


class Inputs(Struct, frozen=True):
    """Digests of what decides a dataset's bytes."""

    store: str
    selection: str
    episodes: str
    options: str
    software: str


class Manifest(Struct, frozen=True):
    inputs: Inputs
    summary: Summary
    files: dict[str, tuple[int, int]]
    """Each one's size and CRC-32."""


_CHANGES = {
    "store": "the store is another, or has changed",
    "selection": "the selection differs",
    "options": "the options differ",
    "software": "epireel or one of its libraries has changed",
}


def inputs_of(store: Store, findings: list[Any], options: tuple[Any, ...]) -> Inputs:
    """Only the catalog is read. An episode's files never change under their names.

    The version does not tell the open `findings`: a check may have come after it, or may not have written.
    """
    versions = [store.version, *(member.at for member in store.opened.members), *findings]
    episodes = [store.part, store.catalog["id"].to_pylist()]
    files = store.catalog.select(["record", "arrays", "table"]).to_pydict()
    return Inputs(*(_digest(repr(each).encode()) for each in (versions, episodes, files, options, _software())))


@cache
def _software() -> str:
    """The source counts and not only its version, since a checkout changes without a release."""
    folders = os.walk(Path(__file__).parents[1], followlinks=True)
    sources = [Path(folder, name).read_bytes() for folder, _, names in folders for name in names if name[-3:] == ".py"]
    libraries = ("av", "numpy", "pyarrow", "opencv-python-headless", "opencv-python")
    versions = [each.version for name in libraries for each in distributions(name=name)]
    return _digest(b"".join([*sorted(sources), repr(versions).encode()]))


def _digest(data: bytes) -> str:
    return layout.checksum(data)[:32]


def write_manifest(root: Path, inputs: Inputs, summary: Summary) -> None:
    """Call it when all other files are closed."""
    names = _files_in(root)
    with ThreadPoolExecutor(usable_cores()) as threads:
        files = dict(zip(names, threads.map(_size_and_checksum, [root / name for name in names]), strict=True))
    stamp = int(time.time()) - 2  # in the past, so that a later write gives another time even on a coarse clock
    (root / _MANIFEST).write_bytes(msgspec.json.encode(Manifest(inputs, summary, files)) + b"\n")
    with suppress(PermissionError):  # as on some network shares, where the checksums then decide
        for name in [*names, _MANIFEST]:
            os.utime(root / name, (stamp, stamp))


def _files_in(root: Path) -> list[str]:
    """Without the Finder's files, and the hidden entries at the top, such as git's and the Hub client's."""
    found = []
    for folder, folders, names in os.walk(root):
        within = Path(folder).relative_to(root)
        links = [name for name in folders if os.path.islink(os.path.join(folder, name))]
        ignored = (".DS_Store", "._") if within.parts else (".",)
        found += [(within / name).as_posix() for name in [*names, *links] if not name.startswith(ignored)]
        folders[:] = [name for name in folders if not name.startswith(ignored)]
    return sorted(set(found) - {_MANIFEST})


def _size_and_checksum(path: Path) -> tuple[int, int]:
    crc = 0
    with path.open("rb") as file:
        while piece := file.read(_READ_BYTES):
            crc = zlib.crc32(piece, crc)
        return file.tell(), crc


class Folder:
    def __init__(self, path: Path) -> None:
        if re.match(r"(s3|gs|https?):/", str(path)):
            raise UsageError(f"{path} is not a folder on this machine. Export to a local folder, and upload that.")
        if os.path.lexists(path) and not path.is_dir():
            raise UsageError(f"{path} is not a folder. Give a new or empty folder.")
        self.path = path
        if (path / _MOVING).exists():
            _finish_moving(path)
        self.earlier = _read_manifest(path)
        """That of the export which is in it."""

    def changes(self, inputs: Inputs) -> list[str]:
        """Why the earlier export is not what these inputs would give. Empty if it is."""
        assert self.earlier
        old, files = self.earlier.inputs, self.earlier.files
        changes = [text for name, text in _CHANGES.items() if getattr(old, name) != getattr(inputs, name)]
        if changes or old != inputs:
            return changes or [_CHANGES["store"]]
        changed = self._not_ours() or [name for name in files if not (self.path / name).exists()]
        return [f"some files are not as it wrote them: {_some(changed)}"] if changed else []

    def _is_intact(self, name: str, expected: tuple[int, int], sealed: os.stat_result) -> bool:
        try:
            status = (self.path / name).stat()
            is_untouched = status.st_mtime_ns == sealed.st_mtime_ns and status.st_ctime_ns <= sealed.st_ctime_ns
            is_untouched &= sealed.st_mtime + 1 < sealed.st_ctime  # or `touch` has given them all a new time
            return status.st_size == expected[0] and (is_untouched or _size_and_checksum(self.path / name) == expected)
        except OSError:
            return False

    def _not_ours(self) -> list[str]:
        """The files that were added or edited."""
        assert self.earlier
        files, sealed = self.earlier.files, (self.path / _MANIFEST).stat()
        return [
            name for name in _files_in(self.path) if name not in files or not self._is_intact(name, files[name], sealed)
        ]

    def entries_to_replace(self, may_replace: bool) -> list[str]:
        """Raises UsageError if the folder holds anything that is not ours to delete."""
        names = sorted(os.listdir(self.path)) if self.path.is_dir() else []
        if not (may_replace and self.earlier):
            if names := [name for name in names if not name.startswith(_STAGE)]:
                is_unreadable = not self.earlier and (self.path / _MANIFEST).exists()
                cause = f"its {_MANIFEST} cannot be read" if is_unreadable else f"it contains {_some(names)}"
                raise UsageError(f"{self.path} is not empty: {cause}. Give a new or empty folder.")
            return []
        if others := self._not_ours():
            raise UsageError(
                f"{self.path} has files that were added or edited: {_some(others)}. Move them away, or give another "
                "folder."
            )
        return [name for name in names if not name.startswith(".")]

    @contextmanager
    def staged(self, may_replace: bool) -> Iterator[Path]:
        """An empty folder to write the dataset in. A killed export leaves it behind."""
        out, existed = self.path, self.path.is_dir()
        stage = (out if existed else out.parent) / f"{_STAGE}{secrets.token_hex(4)}"
        try:
            (stage / "new").mkdir(parents=True)
            yield stage / "new"
            if existed:
                _move_in(stage, out, self.entries_to_replace(may_replace))  # something may have been added meanwhile
            else:
                (stage / "new").rename(out)
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else error
            raise EpireelError(f"Cannot write {out}: {cause}. Free some space, or give another folder.") from error
        finally:
            shutil.rmtree(stage, ignore_errors=True)


def _read_manifest(folder: Path) -> Manifest | None:
    try:
        return msgspec.json.decode((folder / _MANIFEST).read_bytes(), type=Manifest)
    except (OSError, ValueError, msgspec.DecodeError):
        return None


def _some(names: list[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + (", ..." if len(names) > _MOST_NAMED else "")


def _move_in(stage: Path, out: Path, replaced: list[str]) -> None:
    (stage / "old").mkdir()
    (stage / "leaving.json").write_text(json.dumps(replaced))
    for path in [*stage.rglob("*"), stage] if replaced else []:  # or a power cut could lose both datasets
        sync_path(str(path))
    try:
        stage.rename(out / _MOVING)
        _finish_moving(out)
    except KeyboardInterrupt:
        if (out / _MOVING).exists():
            _finish_moving(out)
        raise


def _finish_moving(out: Path) -> None:
    """It continues wherever an earlier call stopped."""
    moving = out / _MOVING
    if (leaving := moving / "leaving.json").exists():
        replaced = json.loads(leaving.read_text())
        for name in sorted(os.listdir(out), key=lambda name: name != "meta"):
            if name in replaced:
                (out / name).rename(moving / "old" / name)
        leaving.unlink()
    if (new := moving / "new").exists():
        for name in sorted(os.listdir(new), key=lambda name: name == "meta"):
            (new / name).rename(out / name)
    shutil.rmtree(moving)
