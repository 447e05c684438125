"""The files under SRC that belong to no recording. Unlike the converter's walk, this one sees hidden names."""

import os
import posixpath

from epireel.common.text import counted
from epireel.converters.formats.paths import SourcePath, locate
from epireel.schema.storage import Storage
from epireel.verify.litter import is_clients_folder, is_litter, is_unfinished_download


def identity(location: SourcePath) -> str:
    """The same for every way to a file, but for a link to the file itself, which is a thing of its own."""
    return str(location.parent.resolved() / posixpath.basename(location.key))


class Leftovers:
    def __init__(self, source: str, known: set[str], expected: set[str], store: Storage) -> None:
        """`expected` are the folders that may be empty."""
        self._expected = expected
        self._known, self._store = known, store.name if store.remote else os.path.realpath(store.name)
        root = locate(source)
        self._root, self._seen = root.path, {root.path.key}
        self.files: set[str] = set()
        self.has_store = False
        if root.partial:
            self.files = {identity(location) for location in root.files.values()}
            self.unknown = sorted(self.files - known)
        else:
            self.unknown = self._walk(root.path)[0]

    def _walk(self, folder: SourcePath) -> tuple[list[str], int, bool]:
        """What is unknown, how many files that is, and whether anything else lies there."""
        unknown, count, has_known = [], 0, False
        try:
            entries = _entries(folder)
        except OSError as error:
            return [f"{folder}/, which cannot be listed ({error.strerror})"], 1, True
        for location, is_folder in entries:
            real = location.resolved()
            if not is_folder:
                self.files.add(name := identity(location))
                if name in self._known:
                    has_known = True
                elif not is_litter(location):
                    remark = ", of a download that did not finish" if is_unfinished_download(location) else ""
                    unknown.append(str(location) + (_target(location) or remark))
                    count += 1
            elif str(real).rstrip("/") == self._store.rstrip("/"):
                self.has_store = has_known = True
            elif real.key in self._seen or (_target(location) and self._is_near(real)):
                unknown.append(str(location) + _target(location))
                count += 1
            else:
                self._seen.add(real.key)
                inside, files, is_mixed = self._walk(real)
                is_mixed |= is_clients_folder(real) or (not inside and identity(location) in self._expected)
                if not inside and not is_mixed:
                    inside = [f"{location}/, an empty folder"]
                unknown += inside if is_mixed or files < 2 else [f"{location}/ ({counted(files, 'file')})"]
                count, has_known = count + files, has_known or is_mixed
        return unknown, count, has_known

    def _is_near(self, folder: SourcePath) -> bool:
        """One inside SRC is walked in its own turn. One above leads to what deleting SRC would not touch."""
        one, other = (key.rstrip("/") + "/" for key in (folder.key, self._root.key))
        return one.startswith(other) or other.startswith(one)


def _target(location: SourcePath) -> str:
    return f", a link to {os.readlink(location.key)}" if not location.bucket and os.path.islink(location.key) else ""


def _entries(folder: SourcePath) -> list[tuple[SourcePath, bool]]:
    if folder.bucket:
        found = [
            (SourcePath(entry.path, folder.bucket, entry), entry.is_folder)
            for entry in folder.bucket.entries(folder.key)
        ]
    else:
        found = [(SourcePath(entry.path), os.path.isdir(entry.path)) for entry in os.scandir(folder.key)]
    return sorted(found, key=lambda entry: entry[0].key)
