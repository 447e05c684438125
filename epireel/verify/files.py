"""What is under SRC and not in the store. It is listed, but is no problem, and does not change the exit status.

The store holds a file only if it has its bytes, or every part of it. It holds a side file if a compared episode has the
same bytes. It holds an MP4, Matroska, MCAP, HDF5 or Parquet file if it has the *wrapper* byte for byte, and all of the
*payload*: the packets, topics, datasets or columns. It holds a file of any other format only if the source's reference
reading says that it has compared all of it. `Coverage` checks these, and `Walk` finds the files of no recording.

Not covered are times, owners, permissions and extended attributes, and what file managers and the Hub's client leave
behind. Such a file is recognised by its place and its content, so any other file of that name is listed.
"""

import os
import posixpath
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from epireel.common.text import counted
from epireel.converters.api import PlainEpisode, Recording, SharedFile
from epireel.converters.formats.paths import SourcePath, locate
from epireel.converters.formats.wrappers import Stored, container_of, is_only_pixels, packet_key, packet_keys
from epireel.converters.pipeline.side_files import SideFile, side_files_of
from epireel.readers.episode import Episode
from epireel.schema import files as side_files
from epireel.schema import jsontext, layout, limits
from epireel.schema.errors import EpireelError, StoreError
from epireel.schema.files import read_index
from epireel.schema.spans import Array
from epireel.schema.storage import Storage
from epireel.schema.video.chunk import BLOSC

_MOST_NAMED = 10
_WRAPPER = "the headers, tags and indexes"
_TRIMMED = (
    "In the store, some side files lack the entries of episodes that were removed or not copied. So those files are "
    "listed."
)
_SMALL = 1 << 16
_HUB_LOCAL = r".*/(\.cache/huggingface|\.huggingface)"
"""The client's files in a folder that `hf download --local-dir` has filled, or `hf upload-large-folder` has sent."""
_HUB_CACHE = r".*/(datasets|models|spaces)--[^/]+"
_HASH = r"[0-9a-f]{40}"
_LFS_RULE = r"\S+ filter=lfs diff=lfs merge=lfs -text|# (Audio|Image|Video) files - (un)?compressed"
_VIEW_SETTING = (
    r"\[(\.ShellClassInfo|ViewState)\]|(LocalizedResourceName|InfoTip)=@.*"
    r"|(Icon(Resource|File|Index)|ConfirmFileOp|NoSharing|CLSID2?|Mode|Vid|FolderType|Logo)=.*"
)
# From a path to the first bytes.
_TOOL_BINARIES = {
    r".*/\.DS_Store": b"\0\0\0\1Bud1",
    r"(?i).*/(eh)?thumbs(_vista)?\.db": b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1",
}
# From a path to the whole text. A folder's comment in desktop.ini is written by a person, so it is listed.
_TOOL_TEXTS = {
    r"(?i).*/desktop\.ini": rf"(({_VIEW_SETTING})?\n)*",
    r"(?i).*/thumbs\.db(.encryptable)?": r"\n",
    r".*/\.gitattributes": rf"(({_LFS_RULE})?\n)*",
    r".*/CACHEDIR\.TAG": r"Signature: 8a477f597d28d172789f06886806bc55\n(#.*(cache director|cachedir).*\n)*",
    rf"{_HUB_LOCAL}/\.gitignore": r"\*\n",
    rf"({_HUB_LOCAL}|.*/\.locks{_HUB_CACHE[2:]})/.*\.lock": r"\n",
    rf"{_HUB_LOCAL}/download/.*\.metadata": r"[0-9a-f]+\n\S+\n[\d.]+\n",
    rf"{_HUB_LOCAL}/upload/.*\.metadata": (
        r"[\d.]+\n\d+\n[01]?\n[0-9a-f]*\n(lfs|regular)?\n([0-9a-f]*\n)?[01]\n[01]\n"
    ),
    rf"{_HUB_CACHE}/refs/.*": rf"{_HASH}\n",
    rf"{_HUB_CACHE}/\.no_exist/{_HASH}/.*": r"\n",
}
_HUB_TREE = rf"({_HUB_LOCAL}|{_HUB_CACHE})/trees/{_HASH}\.json"
_HUB_FOLDERS = (
    rf"{_HUB_LOCAL}(/(download|upload)(/.*)?|/trees)?|{_HUB_CACHE}/(refs(/.*)?|trees|\.no_exist(/.*)?)"
    rf"|.*/\.locks({_HUB_CACHE[2:]})?"
)
_APPLE_DOUBLE, _APPLE_DOUBLE_BYTES = b"\0\x05\x16\x07", 4096


@dataclass
class _Use:
    """What the episodes that use a file hold of it, together."""

    side_file: SideFile
    advice: str
    digests: set[str | None] = field(default_factory=set)
    packets: list[Array] = field(default_factory=list)
    names: set[str] | None = None
    """What every one of them has compared, or None if one has not read the file."""
    names_of_any: set[str] = field(default_factory=set)


class Coverage:
    """Finds what the store lacks of the recordings' files."""

    def __init__(self) -> None:
        self._shared: dict[tuple[str, bool], _Use] = {}
        self._digests: dict[tuple[str, str], str] = {}
        self._trimmed: set[str] = set()
        self.advice: set[str] = set()
        """How to add the listed side files and wrappers to the store."""

    def of_recording(
        self, cuts: list[Episode], recording: Recording, paths: dict[str, Path], reference: PlainEpisode, advice: str
    ) -> list[str]:
        """What the store lacks of a recording's own files. Those that it may share are noted for `of_shared`."""
        episode, packets = cuts[0], [keys for cut in cuts for keys in _packets_of(cut)]
        not_kept, without_wrapper = list[str](), list[str]()
        for each in side_files_of(recording):
            compared = None if each.key is None else reference.compared.get(each.key)
            names = None if compared is None else set(compared)
            use = _Use(each.at(paths, recording), advice, names=names)
            if each.key not in recording.files:
                use = self._shared.setdefault((identity(each.file), each.is_whole), use)
                use.names = None if use.names is None or names is None else use.names & names
            use.names_of_any |= names or set()
            use.digests.add(self._digest(episode, each.name))
            use.packets += [] if each.is_whole else packets
            if each.key in recording.files:
                items = self._lacking(use)
                if _WRAPPER in items:
                    without_wrapper.append(each.file.name)
                not_kept += [": ".join(filter(None, [each.file.name, item])) for item in items if item != _WRAPPER]
        if without_wrapper:  # in one line, since an episode may have no wrapper at all
            not_kept.append(f"{', '.join(without_wrapper)}: {_WRAPPER}")
        return not_kept + list(_lacking_images(episode, paths, reference, Stored((), packets)))

    def of_shared(self, reported: list[SharedFile], present: Collection[str]) -> Iterator[str]:
        """`reported` is what the sources say of them, and `present` are the files under SRC."""
        by_file: dict[str, list[str]] = {}
        for file in reported:
            by_file.setdefault(identity(file.path), []).extend(file.unheld)
        for (name, is_whole), use in self._shared.items():
            if name not in present and str(use.side_file.file.resolved()) not in present:
                continue
            if name not in by_file:  # its source does not confirm that the episodes' parts cover it
                use.names = None
            items = list(dict.fromkeys([*self._lacking(use), *([] if is_whole else by_file.get(name, []))]))
            more = f" and {len(items) - _MOST_NAMED} more" if len(items) > _MOST_NAMED else ""
            if items:
                yield ": ".join(filter(None, [str(use.side_file.file), "; ".join(items[:_MOST_NAMED]) + more]))

    def _digest(self, episode: Episode, name: str) -> str | None:
        """The digest of a side file or wrapper, as read back from the store."""
        storage = episode.storage
        path = next((archive for archive, names in episode.record.side_files.items() if name in names), "")
        if path and (path, name) not in self._digests:
            with suppress(StoreError):  # a damaged archive has been reported
                archive = side_files.read_archive(storage, path)
                digests = {
                    (path, each): layout.checksum(side_files.unpack(archive, each, storage.where(path)))
                    for each in episode.record.side_files[path]
                }
                self._digests |= digests
                if side_files.is_trimmed(archive):
                    self._trimmed.update(digests.values())
        return self._digests.get((path, name))

    def _lacking(self, use: _Use) -> list[str]:
        """The parts of the file that the store lacks. An empty text means the whole file."""
        content, file = use.side_file.content(), use.side_file.file
        is_kept = content is not None and layout.checksum(content) in use.digests
        if content is not None and not is_kept:
            self.advice.add(use.advice if self._trimmed.isdisjoint(use.digests) else _TRIMMED)
        if use.side_file.is_whole:
            return [] if is_kept else [""]
        try:
            size = file.status().size
            with file.open() as opened:
                if (container := container_of(opened, size)) is None:
                    return [""] if size and use.names is None else []
                names = use.names_of_any if container.is_shared_by_name and use.names is not None else use.names
                payload = list(container.not_stored(Stored(names or (), use.packets)))
                return payload if is_kept else [_WRAPPER, *payload]
        except Exception as error:  # each format's library has its own
            return [f"parts that could not be checked ({type(error).__name__}: {error})"]


def _packets_of(episode: Episode) -> list[Array]:
    indexes = (
        read_index(episode.storage, episode.record, name, number)
        for name, stream in episode.record.streams.items()
        for number in range(len(stream.chunks) if stream.codec != BLOSC else 0)
    )
    return [packet_keys(index.sizes, index.crcs) for index in indexes]


def _lacking_images(
    episode: Episode, paths: dict[str, Path], reference: PlainEpisode, packets: Stored
) -> Iterator[str]:
    """An image file may hold more than its pixels, such as a comment."""
    record = episode.record
    names = {original: name for name, original in record.source_streams.items()}
    for name, stream in reference.streams.items():
        if (stored := record.streams.get(names.get(name, ""))) is None:
            continue
        if stream.encoded:
            is_decoded = stored.codec == BLOSC and not stored.lossy
            keys = [packet_key(image) for image in stream.encoded() if not (is_decoded and is_only_pixels(image))]
            if lacking := int((~packets.has(keys)).sum()):
                yield f"{stored.source_file}: the bytes of {counted(lacking, 'image')}"
        elif stored.source_file not in paths and (record.profile != "exact" or "from_store" in record.decisions):
            yield f"{stored.source_file}: anything in it besides its pixels"


class Walk:
    """Finds the files under SRC that belong to no recording. Unlike the walk of `convert`, it sees hidden names."""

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
        """What is unknown, how many files that is, and whether the folder has anything else."""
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
                elif not _is_left_by_a_tool(location):
                    remark = ", of a download that did not finish" if _is_unfinished_download(location) else ""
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
                is_mixed |= _is_hub_folder(real) or (not inside and identity(location) in self._expected)
                if not inside and not is_mixed:
                    inside = [f"{location}/, an empty folder"]
                unknown += inside if is_mixed or files < 2 else [f"{location}/ ({counted(files, 'file')})"]
                count, has_known = count + files, has_known or is_mixed
        return unknown, count, has_known

    def _is_near(self, folder: SourcePath) -> bool:
        """A folder inside SRC is walked anyway. One above it leads to files that deleting SRC would not touch."""
        one, other = (key.rstrip("/") + "/" for key in (folder.key, self._root.key))
        return one.startswith(other) or other.startswith(one)


def identity(location: SourcePath) -> str:
    """Its path with links to folders resolved. A link to a file counts as a file of its own."""
    return str(location.parent.resolved() / posixpath.basename(location.key))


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


def _is_left_by_a_tool(file: SourcePath) -> bool:
    if not file.bucket and (os.path.islink(file.key) or not os.path.isfile(file.key)):
        return False
    path = f"/{file.key}"
    try:
        if file.name.startswith("._"):  # a larger one holds a resource fork
            head = _head(file, _APPLE_DOUBLE_BYTES + 1)
            return head.startswith(_APPLE_DOUBLE) and len(head) <= _APPLE_DOUBLE_BYTES
        if re.fullmatch(_HUB_TREE, path):
            return _is_tree(_head(file, limits.JSON_BYTES))
        if any(_head(file, len(start)) == start for name, start in _TOOL_BINARIES.items() if re.fullmatch(name, path)):
            return True
        return any(_has_text(file, text) for name, text in _TOOL_TEXTS.items() if re.fullmatch(name, path))
    except (OSError, EpireelError, ValueError):
        return False


def _is_hub_folder(folder: SourcePath) -> bool:
    """A folder that the Hub's client makes for its own files, and may leave empty."""
    return re.fullmatch(_HUB_FOLDERS, f"/{folder.key}") is not None


def _is_unfinished_download(file: SourcePath) -> bool:
    return re.fullmatch(rf"({_HUB_LOCAL}/download|{_HUB_CACHE}/blobs)/.*\.incomplete", f"/{file.key}") is not None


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
