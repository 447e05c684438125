"""What of a recording is kept byte for byte: its side files, and the wrappers of its containers."""

import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path, PurePosixPath

from epireel.converters.api import Recording, SourcePath
from epireel.converters.formats.wrappers import wrapper_of
from epireel.schema import files as side_files


@dataclass(frozen=True)
class Keepsake:
    name: str
    """As the episode has it."""
    file: SourcePath
    is_whole: bool
    key: str | None = None
    """The name of its file or its part in the Recording. A file that is only a side file has none."""

    def at(self, paths: Mapping[str, Path], recording: Recording) -> "Keepsake":
        """With the copy on this machine's disk, where there is one."""
        if self.key is None or self.key not in recording.files:
            return self
        return replace(self, file=SourcePath(str(paths[self.key])))

    def content(self) -> bytes | None:
        """None where it is over the limit or cannot be read. That fails no episode, and verify lists it."""
        try:
            if not self.file.bucket and not os.path.isfile(self.file.key):  # opening a pipe would never end
                return None
            size = self.file.status().size
            if self.is_whole and size > side_files.MOST_BYTES:
                return None
            with self.file.open() as opened:
                return bytes(opened.read(size)) if self.is_whole else wrapper_of(opened, size)
        except Exception:  # each format's library has its own
            return None


@dataclass(frozen=True)
class Packed:
    """An archive that is still to be written."""

    data: bytes = b""
    names: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    """The side files that could not be kept."""


def keepsakes(recording: Recording) -> list[Keepsake]:
    keys = {str(file): key for key, file in recording.files.items()}
    small = dict(islice(recording.side_files.items(), side_files.MOST_FILES))
    found = [Keepsake(name, file, True, keys.pop(str(file), None)) for name, file in small.items()]
    found += [
        Keepsake(key + side_files.WRAPPER, file, False, key)
        for key, file in recording.files.items()
        if str(file) in keys
    ]
    for key, part in recording.parts.items():
        for number, file in enumerate(part.files):
            name = (
                key.removesuffix(PurePosixPath(key).suffix)
                + f".{number}" * bool(number)
                + PurePosixPath(file.name).suffix
            )
            found.append(Keepsake(name + side_files.WRAPPER, file, False, key))
    return found


def is_shared(keepsake: Keepsake, recording: Recording, own_parts: Collection[str]) -> bool:
    return keepsake.key not in recording.files and keepsake.key not in own_parts


def packed(chosen: Iterable[Keepsake]) -> Packed:
    contents = [(each, each.content()) for each in chosen]
    files = {each.name: content for each, content in contents if content is not None}
    left_out = [each.name for each, content in contents if content is None and each.is_whole]
    return Packed(side_files.pack(files), sorted(files), left_out)
