"""Writing the archives of side files. One process does it, so that each shared one is written once."""

from collections.abc import Collection, Iterable, Mapping

from epireel.converters.writing.transaction import Transaction
from epireel.schema import layout, side_files
from epireel.schema.errors import DamageError, MissingFileError
from epireel.schema.record import Record
from epireel.schema.snapshot import read_record


class Archives:
    """`put` gives an archive its path. It is in the store only after `write`, so one that is not wanted never is."""

    def __init__(self, writing: Transaction) -> None:
        self._writing = writing
        self._shared: dict[str, list[str]] | None = None
        self._is_sound: dict[str, bool] = {}
        self.unwritten: dict[str, bytes] = {}

    def put_own(self, episode_id: str, data: bytes, earlier: Collection[str]) -> str:
        """`earlier` are the archives that the episode has, one of which may be the same."""
        checksum = layout.checksum(data)
        same = (path for path in earlier if (name := side_files.archive_at(path)) and name.owner and checksum in name)
        return next(filter(self.is_sound, same), None) or self._new(episode_id, data, checksum)

    def put_shared(self, data: bytes) -> str:
        if self._shared is None:
            self._shared = {}
            for path in sorted(self._writing.storage.names(layout.SIDE_FILES)):
                if (archive := side_files.archive_at(path)) and not archive.owner:
                    self._shared.setdefault(archive.sha256, []).append(path)
        same = self._shared.setdefault(checksum := layout.checksum(data), [])
        if not any(map(self.is_sound, same)):
            same.append(self._new(None, data, checksum))
        return next(filter(self.is_sound, same))

    def write(self, paths: Iterable[str]) -> None:
        for path in paths:
            if path in self.unwritten:
                self._writing.begin()
                self._writing.storage.create(path, self.unwritten[path])
                del self.unwritten[path]

    def commit(self, records: Iterable[Record], contents: Mapping[str, bytes]) -> None:
        """Give stored episodes these records' `side_files`, with new archives for those that `contents` has."""
        writing = self._writing
        new = {path: self.put_shared(data) for path, data in contents.items() if side_files.is_shared(path)}
        for record in records:
            fields = read_record(writing.storage, writing.stored(record.id, "record"))[1]
            before, own = fields.get("side_files", {}), (record.side_files.keys() & contents.keys()) - new.keys()
            new |= {path: self.put_own(record.id, contents[path], before) for path in own}
            if (kept := {new.get(path, path): names for path, names in record.side_files.items()}) != before:
                self.write(kept)
                writing.commit(fields | {"side_files": kept})

    def is_sound(self, path: str) -> bool:
        if path not in self._is_sound:
            try:
                self._is_sound[path] = bool(side_files.read_archive(self._writing.storage, path))
            except (MissingFileError, DamageError):
                self._is_sound[path] = False
        return self._is_sound[path]

    def _new(self, episode_id: str | None, data: bytes, checksum: str) -> str:
        path = side_files.new_path(episode_id, self._writing.run, checksum)
        self.unwritten[path], self._is_sound[path] = data, True
        return path
