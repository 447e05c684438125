"""Writing the archives of side files. One process does it, so that each shared one is written once."""

from collections.abc import Collection

from ...schema import layout, side_files
from ...schema.errors import DamageError, MissingFileError
from .transaction import Transaction


class Archives:
    def __init__(self, writing: Transaction) -> None:
        self._writing = writing
        self._shared: dict[str, list[str]] | None = None
        self._is_sound: dict[str, bool] = {}

    def put_own(self, episode_id: str, data: bytes, earlier: Collection[str]) -> str:
        """`earlier` are the archives that the episode has, one of which may be the same."""
        checksum = layout.checksum(data)
        same = (path for path in earlier if (name := side_files.archive_at(path)) and name.owner and checksum in name)
        return next(filter(self.is_sound, same), None) or self._write(episode_id, data, checksum)

    def put_shared(self, data: bytes) -> str:
        if self._shared is None:
            self._shared = {}
            for path in sorted(self._writing.storage.names(layout.SIDE_FILES)):
                if (archive := side_files.archive_at(path)) and not archive.owner:
                    self._shared.setdefault(archive.sha256, []).append(path)
        same = self._shared.setdefault(checksum := layout.checksum(data), [])
        if not any(map(self.is_sound, same)):
            same.append(self._write(None, data, checksum))
        return next(filter(self.is_sound, same))

    def is_sound(self, path: str) -> bool:
        if path not in self._is_sound:
            try:
                self._is_sound[path] = bool(side_files.read_archive(self._writing.storage, path))
            except (MissingFileError, DamageError):
                self._is_sound[path] = False
        return self._is_sound[path]

    def _write(self, episode_id: str | None, data: bytes, checksum: str) -> str:
        path = side_files.new_path(episode_id, self._writing.run, checksum)
        self._writing.begin()
        self._writing.storage.create(path, data)
        self._is_sound[path] = True
        return path
