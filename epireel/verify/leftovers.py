"""The files under SRC that belong to no recording. Unlike the converter's walk, this one sees hidden names."""

import os
import posixpath

from ..common.text import counted
from ..converters.formats.paths import SourcePath, locate
from ..schema.storage import Storage


def identity(place: SourcePath) -> str:
    """The same for every way to a file, but for a link to the file itself, which is a thing of its own."""
    return str(place.parent.resolved() / posixpath.basename(place.path))


class Leftovers:
    def __init__(self, source: str, known: set[str], store: Storage) -> None:
        self._known, self._store = known, store.name if store.remote else os.path.realpath(store.name)
        root = locate(source)
        self._root, self._seen = root.place, {root.place.path}
        self.files: set[str] = set()
        self.has_store = False
        if root.partial:
            self.files = {identity(place) for place in root.files.values()}
            self.unknown = sorted(self.files - known)
        else:
            self.unknown = self._walk(root.place)[0]

    def _walk(self, folder: SourcePath) -> tuple[list[str], int, bool]:
        """What is unknown, how many files that is, and whether anything else lies there."""
        unknown, count, has_known = [], 0, False
        try:
            entries = _entries(folder)
        except OSError as error:
            return [f"{folder}/, which cannot be listed ({error.strerror})"], 1, True
        for place, is_folder in entries:
            if place.name.startswith("._") or place.name == ".DS_Store":
                continue
            real = place.resolved()
            if not is_folder:
                self.files.add(name := identity(place))
                if name in self._known:
                    has_known = True
                else:
                    unknown.append(str(place))
                    count += 1
            elif str(real).rstrip("/") == self._store.rstrip("/"):
                self.has_store = has_known = True
            # A link back up leads to what lies beside SRC, which deleting SRC would not touch.
            elif real.path not in self._seen and not self._root.path.startswith(real.path.rstrip("/") + "/"):
                self._seen.add(real.path)
                inside, files, is_mixed = self._walk(real)
                unknown += inside if is_mixed or files < 2 else [f"{place}/ ({counted(files, 'file')})"]
                count, has_known = count + files, has_known or is_mixed
        return unknown, count, has_known


def _entries(folder: SourcePath) -> list[tuple[SourcePath, bool]]:
    if folder.bucket:
        found = [
            (SourcePath(entry.path, folder.bucket), entry.is_folder) for entry in folder.bucket.entries(folder.path)
        ]
    else:
        found = [(SourcePath(entry.path), entry.is_dir()) for entry in os.scandir(folder.path)]
    return sorted(found, key=lambda entry: entry[0].path)
