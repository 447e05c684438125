"""What a conversion keeps byte for byte: a recording's side files, and the wrappers of its containers.

A worker packs the files that belong to its episode alone. The committing process packs those that episodes share, so
that each is stored once, and writes all archives.
"""

import os
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Self

import msgspec

from epireel.converters.api import Recording, SourcePath
from epireel.converters.formats.wrappers import wrapper_of
from epireel.converters.pipeline.discovery import SourceEpisode
from epireel.converters.pipeline.matching import Removals
from epireel.converters.writing.side_files import AbsentEpisode, Archives, readable_records, trimmed
from epireel.converters.writing.transaction import Transaction
from epireel.schema import files
from epireel.schema.errors import DamageError, MissingFileError
from epireel.schema.record import Record

_Names = dict[str, list[str]]
"""A record's `side_files`: from the path of an archive to the episode's names in it."""


@dataclass(frozen=True)
class SideFile:
    name: str
    """As in `episode.side_files`."""
    file: SourcePath
    is_whole: bool
    """Otherwise only the file's wrapper is kept."""
    key: str | None = None
    """Its name in `Recording.files` or `Recording.parts`, if it is there."""

    def at(self, paths: Mapping[str, Path], recording: Recording) -> Self:
        """With the copy on this machine's disk, if `paths` has one."""
        if self.key is None or self.key not in recording.files:
            return self
        return replace(self, file=SourcePath(str(paths[self.key])))

    def content(self) -> bytes | None:
        """None if it is over the limit or cannot be read. That fails no episode, and verify lists it."""
        try:
            if not self.file.bucket and not os.path.isfile(self.file.key):  # opening a pipe would never end
                return None
            size = self.file.status().size
            if self.is_whole and size > files.MAX_BYTES:
                return None
            with self.file.open() as opened:
                return bytes(opened.read(size)) if self.is_whole else wrapper_of(opened, size)
        except Exception:  # each format's library has its own errors
            return None


@dataclass(frozen=True)
class OwnArchive:
    """The files that belong to one episode alone, packed but not yet written."""

    data: bytes
    names: list[str]
    left_out: list[str]
    """The side files that could not be kept."""


def side_files_of(recording: Recording) -> list[SideFile]:
    keys = {str(file): key for key, file in recording.files.items()}
    whole = islice(recording.side_files.items(), files.MAX_FILES)
    found = [SideFile(name, file, True, keys.pop(str(file), None)) for name, file in whole]
    found += [
        SideFile(key + files.WRAPPER, file, False, key) for key, file in recording.files.items() if str(file) in keys
    ]
    for key, part in recording.parts.items():
        stem = key.removesuffix(PurePosixPath(key).suffix)
        for number, file in enumerate(part.files):
            name = (f"{stem}.{number}" if number else stem) + PurePosixPath(file.name).suffix
            found.append(SideFile(name + files.WRAPPER, file, False, key))
    return found


def shared_side_files(recording: Recording, own_parts: Collection[str]) -> list[SideFile]:
    return [each for each in side_files_of(recording) if each.key not in (*recording.files, *own_parts)]


def pack_own_files(recording: Recording, own_parts: Collection[str], paths: Mapping[str, Path]) -> OwnArchive:
    contents, left_out = {}, []
    for each in side_files_of(recording):
        if each.key not in (*recording.files, *own_parts):
            continue
        if (content := each.at(paths, recording).content()) is not None:
            contents[each.name] = content
        elif each.is_whole:
            left_out.append(each.name)
    left_out += islice(recording.side_files, files.MAX_FILES, files.MAX_FILES + 1)  # the first that is too many
    return OwnArchive(files.pack(contents), sorted(contents), left_out)


class SideFileWriter:
    """Gives each episode of a run its archives: its own, those that it shares, and those that it had before.

    An archive that may mention a removed episode is written only by `close`, which knows what the others need of it.
    """

    def __init__(self, writing: Transaction, removals: Removals, note: Callable[[str, str], None]) -> None:
        self._writing, self._removals, self._note = writing, removals, note
        self._archives = Archives(writing)
        self._shared: dict[Hashable, str | None] = {}
        self._is_clean: dict[str, bool] = {}
        """For a shared archive, whether it mentions no removed episode."""
        self._waiting: dict[str, _Names] = {}

    def write(
        self, record: Record, own: OwnArchive, shared: Iterable[SideFile], source: SourceEpisode | None
    ) -> _Names:
        """Returns the `side_files` to commit with this record."""
        before = self._stored_names(record, source)
        wanted = self._add_archives(record.id, own, shared, source, before)
        clean = self._clean_archives(msgspec.structs.replace(record, side_files=wanted))
        complete, lost = self._with_earlier_files(wanted, before)
        if lost:
            self._note(record.id, f"its side files {', '.join(lost)} are lost. They were damaged, and SRC lacks them.")
        if clean != wanted:
            self._waiting[record.id] = complete
        self._archives.write(clean, for_commit=True)
        return self._with_earlier_files(clean, before)[0]

    def close(self) -> None:
        """Give the waiting episodes their files, without the entries of removed episodes."""
        writing = self._writing
        waiting = [name for name in self._waiting if writing.holds(name)]
        if not waiting:
            return
        sources = {writing.stored(name, "source") for name in waiting}
        ids = dict.fromkeys([*writing.before.catalog["id"].to_pylist(), *waiting])
        paths = (writing.stored(name, "record") for name in ids if writing.stored(name, "source") in sources)
        staying = [
            msgspec.structs.replace(record, side_files=self._waiting.get(record.id, record.side_files))
            for record in readable_records(writing.storage, paths)
        ]
        absent = [each for each in self._removed if not writing.holds(each.id)]
        self._archives.commit(staying, trimmed(writing.storage, staying, absent, self._archives.unwritten))

    @cached_property
    def _removed(self) -> list[AbsentEpisode]:
        return [AbsentEpisode.of_removal(removal) for removal in self._removals.readable]

    def _stored_names(self, record: Record, source: SourceEpisode | None) -> _Names:
        """Those of the stored episode, if it is the same recording, even in another profile or by way of a copy."""
        if self._writing.holds(record.id):
            with suppress(MissingFileError, DamageError):
                stored = self._writing.read(record.id)[0]
                if set(stored.lineage) & set(record.lineage) or (source and source.descends_from(*stored.lineage)):
                    return stored.side_files
        return {}

    def _add_archives(
        self, episode_id: str, own: OwnArchive, shared: Iterable[SideFile], source: SourceEpisode | None, before: _Names
    ) -> _Names:
        kept = {self._archives.put_own(episode_id, own.data, before): own.names} if own.names else {}
        left_out = list(own.left_out)
        for each in shared:
            if path := self._once((each.name, str(each.file)), partial(self._add_shared, each)):
                kept[path] = [each.name]
            elif each.is_whole:
                left_out.append(each.name)
        if source:
            for path, names in source.record.side_files.items():
                kept[self._copy(episode_id, source, path, before)] = names
        if left_out:
            self._note(
                episode_id,
                f"not kept byte for byte: {', '.join(left_out)}. A side file must be readable and at most "
                f"{files.MAX_BYTES >> 20} MiB, and an episode keeps {files.MAX_FILES} at most.",
            )
        return kept

    def _once(self, key: Hashable, add: Callable[[], str | None]) -> str | None:
        if key not in self._shared:
            self._shared[key] = add()
        return self._shared[key]

    def _add_shared(self, side_file: SideFile) -> str | None:
        content = side_file.content()
        return None if content is None else self._archives.put_shared(files.pack({side_file.name: content}))

    def _copy(self, episode_id: str, source: SourceEpisode, path: str, before: _Names) -> str:
        def read() -> bytes:
            return source.trimmed().get(path) or files.read_archive(source.storage, path)

        if not files.is_shared(path):
            return self._archives.put_own(episode_id, read(), before)
        return str(self._once((source.trimmed, path), lambda: self._archives.put_shared(read())))

    def _clean_archives(self, record: Record) -> _Names:
        """Those of its archives that would not be trimmed, even if no other episode needed anything of them."""
        wanted, shared = record.side_files, set(filter(files.is_shared, record.side_files))
        if not shared or not self._removed:
            return wanted
        known = shared if shared <= self._is_clean.keys() else set()
        unknown = {path: names for path, names in wanted.items() if path not in known}
        record = msgspec.structs.replace(record, side_files=unknown)
        changed = trimmed(self._writing.storage, [record], self._removed, self._archives.unwritten)
        self._is_clean = {path: path not in changed for path in shared - known} | self._is_clean
        return {path: names for path, names in wanted.items() if self._is_clean.get(path, path not in changed)}

    def _with_earlier_files(self, kept: _Names, before: _Names) -> tuple[_Names, list[str]]:
        """Files that SRC no longer has stay, since the store may have the only copy. Also returns the damaged ones."""
        kept, lost = dict(kept), []
        present = {name for names in kept.values() for name in names}
        for path, names in before.items():
            if (missing := [name for name in names if name not in present]) and self._archives.is_intact(path):
                kept[path] = [*kept.get(path, []), *missing]
            else:
                lost += missing
        return kept, lost
