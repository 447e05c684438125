"""Each file of the recordings against what the store holds of it. What nobody vouches for is listed."""

import os
import posixpath
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from epireel.common.text import counted
from epireel.converters.api import PlainEpisode, Recording, SharedFile
from epireel.converters.formats.images import is_only_pixels
from epireel.converters.formats.paths import SourcePath, locate
from epireel.converters.formats.wrappers import Held, format_of, packet_key, packet_keys
from epireel.converters.pipeline.side_files import Keepsake, keepsakes
from epireel.readers.episode import Episode
from epireel.schema import files as side_files
from epireel.schema import jsontext, layout, limits
from epireel.schema.errors import EpireelError, StoreError
from epireel.schema.files import read_index
from epireel.schema.spans import Array
from epireel.schema.storage import Storage
from epireel.schema.video.chunk import BLOSC

# MERGED from litter.py: What file managers and the Hub's client leave among recordings. A file counts by its place
# and its content.


_SMALL = 1 << 16
_LOCAL = r".*/(\.cache/huggingface|\.huggingface)"
"""The client's notes in a folder that `hf download --local-dir` has filled, or `hf upload-large-folder` has sent."""
_CACHED = r".*/(datasets|models|spaces)--[^/]+"
_HASH = r"[0-9a-f]{40}"
_LFS_RULE = r"\S+ filter=lfs diff=lfs merge=lfs -text|# (Audio|Image|Video) files - (un)?compressed"
_VIEW_SETTING = (
    r"\[(\.ShellClassInfo|ViewState)\]|(LocalizedResourceName|InfoTip)=@.*"
    r"|(Icon(Resource|File|Index)|ConfirmFileOp|NoSharing|CLSID2?|Mode|Vid|FolderType|Logo)=.*"
)

# From a path to the first bytes.
_BINARY = {
    r".*/\.DS_Store": b"\0\0\0\1Bud1",
    r"(?i).*/(eh)?thumbs(_vista)?\.db": b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1",
}
# From a path to the whole text. A folder's comment in desktop.ini is a person's, and so is no part of these.
_TEXTS = {
    r"(?i).*/desktop\.ini": rf"(({_VIEW_SETTING})?\n)*",
    r"(?i).*/thumbs\.db(.encryptable)?": r"\n",
    r".*/\.gitattributes": rf"(({_LFS_RULE})?\n)*",
    r".*/CACHEDIR\.TAG": r"Signature: 8a477f597d28d172789f06886806bc55\n(#.*(cache director|cachedir).*\n)*",
    rf"{_LOCAL}/\.gitignore": r"\*\n",
    rf"({_LOCAL}|.*/\.locks{_CACHED[2:]})/.*\.lock": r"\n",
    rf"{_LOCAL}/download/.*\.metadata": r"[0-9a-f]+\n\S+\n[\d.]+\n",
    rf"{_LOCAL}/upload/.*\.metadata": r"[\d.]+\n\d+\n[01]?\n[0-9a-f]*\n(lfs|regular)?\n([0-9a-f]*\n)?[01]\n[01]\n",
    rf"{_CACHED}/refs/.*": rf"{_HASH}\n",
    rf"{_CACHED}/\.no_exist/{_HASH}/.*": r"\n",
}
_TREE = rf"({_LOCAL}|{_CACHED})/trees/{_HASH}\.json"
_FOLDERS = (
    rf"{_LOCAL}(/(download|upload)(/.*)?|/trees)?|{_CACHED}/(refs(/.*)?|trees|\.no_exist(/.*)?)"
    rf"|.*/\.locks({_CACHED[2:]})?"
)
_APPLE_DOUBLE, _APPLE_DOUBLE_BYTES = b"\0\x05\x16\x07", 4096


def is_litter(file: SourcePath) -> bool:
    if not file.bucket and (os.path.islink(file.key) or not os.path.isfile(file.key)):
        return False
    path = f"/{file.key}"
    try:
        if file.name.startswith("._"):  # one that has outgrown its one block holds a resource fork
            head = _head(file, _APPLE_DOUBLE_BYTES + 1)
            return head.startswith(_APPLE_DOUBLE) and len(head) <= _APPLE_DOUBLE_BYTES
        if re.fullmatch(_TREE, path):
            return _is_tree(_head(file, limits.JSON_BYTES))
        if any(_head(file, len(start)) == start for name, start in _BINARY.items() if re.fullmatch(name, path)):
            return True
        return any(_has_text(file, text) for name, text in _TEXTS.items() if re.fullmatch(name, path))
    except (OSError, EpireelError, ValueError):
        return False


def is_clients_folder(folder: SourcePath) -> bool:
    """One that the Hub's client makes for its notes, and may leave empty."""
    return re.fullmatch(_FOLDERS, f"/{folder.key}") is not None


def is_unfinished_download(file: SourcePath) -> bool:
    return re.fullmatch(rf"({_LOCAL}/download|{_CACHED}/blobs)/.*\.incomplete", f"/{file.key}") is not None


def _head(file: SourcePath, count: int) -> bytes:
    with file.open() as opened:
        return bytes(opened.read(min(count, file.status().size)))


def _has_text(file: SourcePath, pattern: str) -> bool:
    data = _head(file, _SMALL)
    text = data.decode("utf-16" if data.startswith(b"\xff\xfe") else "utf-8-sig", "replace")
    return len(data) < _SMALL and re.fullmatch(pattern, "\n".join(text.splitlines()) + "\n") is not None


def _is_tree(data: bytes) -> bool:
    """A repository's list of files."""
    content = jsontext.loads(data)
    return isinstance(content, dict) and content.keys() == {"format_version", "files"}


# MERGED from leftovers.py: The files under SRC that belong to no recording. Unlike the converter's walk, this one
# sees hidden names.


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


# MERGED from accounts.py: Each file of the recordings against what the store holds of it. What nobody vouches for is
# listed.


_MOST_NAMED = 10
_WRAPPER = "the headers, tags and indexes"
_TRIMMED = (
    "The store has some side files without the entries of episodes that were removed or not copied. It does not hold "
    "those files whole, so they are listed."
)


@dataclass
class _Use:
    """What the episodes that draw on a file hold of it, together."""

    keepsake: Keepsake
    advice: str
    digests: set[str | None] = field(default_factory=set)
    packets: list[Array] = field(default_factory=list)
    names: set[str] | None = None
    """What every one of them has compared, or None if one has not read the file."""


class Accounts:
    def __init__(self) -> None:
        self._shared: dict[tuple[str, bool], _Use] = {}
        self._digests: dict[tuple[str, str], str] = {}
        self._trimmed: set[str] = set()
        self.advice: set[str] = set()
        """How the store gets the side files and wrappers that were listed."""

    def of_episode(
        self, data: Episode, recording: Recording, paths: dict[str, Path], plain: PlainEpisode, advice: str
    ) -> list[str]:
        """What the store lacks of its own files. Those that it may share are noted for `of_shared`."""
        packets, unheld, bare = _packets_of(data), list[str](), list[str]()
        for each in keepsakes(recording):
            names = set(plain.compared[each.key]) if each.key is not None and each.key in plain.compared else None
            use = _Use(each.at(paths, recording), advice, names=names)
            if each.key not in recording.files:
                use = self._shared.setdefault((identity(each.file), each.is_whole), use)
                use.names = None if use.names is None or names is None else use.names & names
            use.digests.add(self._digest(data, each.name))
            use.packets += [] if each.is_whole else packets
            if each.key in recording.files:
                items = self._lacking(use)
                bare += [each.file.name] * (_WRAPPER in items)
                unheld += [": ".join(filter(None, [each.file.name, item])) for item in items if item != _WRAPPER]
        # One line, since an episode of 1.0.0 has no wrapper at all.
        unheld += [f"{', '.join(bare)}: {_WRAPPER}"] * bool(bare)
        return unheld + list(_lacking_images(data, paths, plain, Held((), packets)))

    def of_shared(self, told: list[SharedFile], present: Collection[str]) -> Iterator[str]:
        """`told` is what the sources say of them, and `present` are the files under SRC."""
        by_file: dict[str, list[str]] = {}
        for file in told:
            by_file.setdefault(identity(file.path), []).extend(file.unheld)
        for (name, is_whole), use in self._shared.items():
            if name not in present and str(use.keepsake.file.resolved()) not in present:
                continue
            if name not in by_file:  # nobody says that the episodes' parts are all that is in it
                use.names = None
            items = list(dict.fromkeys([*self._lacking(use), *([] if is_whole else by_file.get(name, []))]))
            more = f" and {len(items) - _MOST_NAMED} more" if len(items) > _MOST_NAMED else ""
            if items:
                yield ": ".join(filter(None, [str(use.keepsake.file), "; ".join(items[:_MOST_NAMED]) + more]))

    def _digest(self, data: Episode, name: str) -> str | None:
        """Of the bytes as they come out of the store."""
        storage, path = (
            data.store.storage,
            next((at for at, names in data.record.side_files.items() if name in names), ""),
        )
        if path and (path, name) not in self._digests:
            with suppress(StoreError):  # it is among the problems
                archive = side_files.read_archive(storage, path)
                digests = {
                    (path, each): layout.checksum(side_files.unpack(archive, each, storage.where(path)))
                    for each in data.record.side_files[path]
                }
                self._digests |= digests
                if side_files.is_trimmed(archive):
                    self._trimmed.update(digests.values())
        return self._digests.get((path, name))

    def _lacking(self, use: _Use) -> list[str]:
        """An empty text stands for the whole file."""
        content, file = use.keepsake.content(), use.keepsake.file
        is_kept = content is not None and layout.checksum(content) in use.digests
        if content is not None and not is_kept:
            self.advice.add(use.advice if self._trimmed.isdisjoint(use.digests) else _TRIMMED)
        if use.keepsake.is_whole:
            return [] if is_kept else [""]
        try:
            size = file.status().size
            with file.open() as opened:
                if (kind := format_of(opened, size)) is None:
                    return [""] if size and use.names is None else []
                return [_WRAPPER] * (not is_kept) + list(kind.unheld(opened, size, Held(use.names or (), use.packets)))
        except Exception as error:  # each format's library has its own
            return [f"what could not be accounted for ({type(error).__name__}: {error})"]


def _packets_of(data: Episode) -> list[Array]:
    indexes = (
        read_index(data.store.storage, data.record, name, number)
        for name, stream in data.record.streams.items()
        for number in range(len(stream.chunks) if stream.codec != BLOSC else 0)
    )
    return [packet_keys(index.sizes, index.crcs) for index in indexes]


def _lacking_images(data: Episode, paths: dict[str, Path], plain: PlainEpisode, held: Held) -> Iterator[str]:
    """An image file may hold more than its pixels, such as a comment."""
    record = data.record
    for name, stream in plain.streams.items():
        if (stored := record.streams.get(name)) is None:
            continue
        if stream.encoded:
            is_decoded = stored.codec == BLOSC and not stored.lossy
            keys = [packet_key(image) for image in stream.encoded() if not (is_decoded and is_only_pixels(image))]
            if lacking := int((~held.has(keys)).sum()):
                yield f"{stored.source_file}: the bytes of {counted(lacking, 'image')}"
        elif stored.source_file not in paths and (record.profile != "exact" or "from_store" in record.decisions):
            yield f"{stored.source_file}: whatever it holds beside its pixels"
