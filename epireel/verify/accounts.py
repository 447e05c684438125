"""Each file of the recordings against what the store holds of it. What nobody vouches for is listed."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from epireel.common.text import counted
from epireel.converters.api import PlainEpisode, Recording, SharedFile
from epireel.converters.formats.bare_images import is_only_pixels
from epireel.converters.formats.payload import Held, packet_key, packet_keys
from epireel.converters.formats.wrapper import format_of
from epireel.converters.pipeline.keeping import Keepsake, keepsakes
from epireel.readers.episode import Episode
from epireel.schema import layout, side_files
from epireel.schema.errors import StoreError
from epireel.schema.files import read_index
from epireel.schema.spans import Array
from epireel.schema.video.index import BLOSC
from epireel.verify.leftovers import identity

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
