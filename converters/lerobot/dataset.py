"""A dataset's list of episodes, and where each one's rows and videos lie. Totals and splits are never trusted."""

import math
import unicodedata
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

from ..api import Folder, ParquetFile, SourceError, SourcePath, limits, read_json_object, read_json_objects
from .info import Info, number_in
from .texts import with_sound_text

WHEREABOUTS = ("data/", "videos/", "meta/episodes/", "dataset_from_index", "dataset_to_index")
_MOST_STRAYS = 20
_FEW_NAMES = 50
_CARDS = ("README", "LICENSE", "LICENCE", "NOTICE")
_META_DEPTH = 2
_SLIGHT_OVERLAP_S = 0.2


@dataclass(frozen=True)
class Entry:
    number: int
    length: int
    fields: dict[str, Any]
    where: SourcePath

    def value(self, name: str) -> float:
        if not 0 <= (value := number_in(self.fields.get(name))) < math.inf:
            raise SourceError(f"{self.where}: {name} of episode {self.number} is {self.fields.get(name)!r}.")
        return value

    @property
    def lasting(self) -> dict[str, Any]:
        """Without where it lies, which changes when a dataset's files are joined or split."""
        return {name: value for name, value in self.fields.items() if not name.startswith(WHEREABOUTS)}


class Dataset:
    def __init__(self, root: Folder, info_file: SourcePath, content: dict[str, Any]) -> None:
        self.root, self._listings = root.path, {"": Folder(root.path, dict(root.folders), root.files)}
        modality = self.file("meta/modality.json")
        self.info = Info(info_file, content, read_json_object(modality) if modality else None)
        self.tasks_file = self.file("meta/tasks.parquet" if self.info.shares_files else "meta/tasks.jsonl")
        self.subtasks_file = self.file("meta/subtasks.parquet") or self.file("meta/subtasks.jsonl")
        self.entries = self._read_entries()
        named = {key: {self.video_name(entry, key) for entry in self.entries} for key in self.info.keys_of("video")}
        self.cameras = [key for key, names in named.items() if any(map(self.file, names))]
        self._expected = {name for names in named.values() for name in names} | self._table_names()

    def file(self, name: str) -> SourcePath | None:
        """From listings alone, so that no name leads outside. Letter case counts only where it tells files apart."""
        folder, _, last = unicodedata.normalize("NFC", name).rpartition("/")
        listing = self._listing(folder)
        return _named(listing.files, last) if listing else None

    def _listing(self, folder: str) -> Folder | None:
        if folder not in self._listings:
            above, _, last = folder.rpartition("/")
            parent = self._listing(above)
            if parent is None or (path := _named(parent.folders, last)) is None:
                return None
            self._listings[folder] = path.listing()
        return self._listings[folder]

    def _read_entries(self) -> list[Entry]:
        entries: dict[int, Entry] = {}
        for where, fields in self._listed():
            number, length = (number_in(fields.get(name)) for name in ("episode_index", "length"))
            if not (0 <= number < 10**12 and 0 <= length <= limits.ROWS) or number % 1 or length % 1:
                raise SourceError(
                    f"{where} has an episode with the episode_index {fields.get('episode_index')!r} and the length "
                    f"{fields.get('length')!r}. Both must be whole numbers, and the length at most {limits.ROWS:,}."
                )
            entry = Entry(int(number), int(length), fields, where)
            if entries.setdefault(entry.number, entry).fields != fields:
                raise SourceError(f"{where} has two different entries for episode {entry.number}.")
        if not entries:
            name = "meta/episodes/" if self.info.shares_files else "meta/episodes.jsonl"
            raise SourceError(f"{self.root / name} is missing, or lists no episode.")
        return [entries[number] for number in sorted(entries)]

    def _listed(self) -> Iterator[tuple[SourcePath, dict[str, Any]]]:
        if not self.info.shares_files:
            if file := self.file("meta/episodes.jsonl"):
                yield from ((file, fields) for fields in read_json_objects(file) or [])
            return
        top = self._listing("meta/episodes")
        for chunk in top.folders.values() if top else ():
            for file in [file for name, file in chunk.listing().files.items() if name.endswith(".parquet")]:
                table = ParquetFile(file)
                rows = table.read([name for name in table.names if not name.startswith("stats/")])
                yield from ((file, fields) for fields in with_sound_text(rows, file).to_pylist())

    def table_name(self, entry: Entry) -> str:
        return self.info.file_name("data_path", **self._numbers(entry, "data"))

    def video_name(self, entry: Entry, key: str) -> str:
        # A camera that no episode has may have no columns in the list either.
        if self.info.shares_files and entry.fields.get(f"videos/{key}/file_index") is None:
            return f"videos/{key}"
        return self.info.file_name("video_path", video_key=key, **self._numbers(entry, f"videos/{key}"))

    def _numbers(self, entry: Entry, prefix: str) -> dict[str, int]:
        if self.info.shares_files:
            return {name: int(entry.value(f"{prefix}/{name}")) for name in ("chunk_index", "file_index")}
        size = number_in(self.info.content.get("chunks_size"))
        chunk = entry.number // int(size if 1 <= size < math.inf else 1000)
        return {"episode_index": entry.number, "episode_chunk": chunk, "chunk_index": chunk}

    def _table_names(self) -> set[str]:
        """With shared files also those that follow them, since an episode at a rollover may name the one before."""
        if not self.info.shares_files:
            return set(map(self.table_name, self.entries))
        named = {tuple(self._numbers(entry, "data").values()) for entry in self.entries}
        around = {pair for chunk, file in named for pair in ((chunk, file), (chunk, file + 1), (chunk + 1, 0))}
        return {self.info.file_name("data_path", chunk_index=chunk, file_index=file) for chunk, file in around}

    @cached_property
    def _holders(self) -> tuple[dict[int, dict[str, int]], dict[str, SourceError]]:
        """For each episode, how many of its rows each shared file has. And the files that cannot be read."""
        holders: dict[int, dict[str, int]] = {}
        unreadable = {}
        for name in sorted(self._table_names()):
            try:
                counts = ParquetFile(file).counts("episode_index") if (file := self.file(name)) else Counter[int]()
            except SourceError as error:
                unreadable[name], counts = error, Counter()
            for number, count in counts.items():
                holders.setdefault(number, {})[name] = count
        return holders, unreadable

    def is_present(self, entry: Entry) -> bool:
        names = [self.table_name(entry), *(self.video_name(entry, key) for key in self.cameras)]
        return any(map(self.file, names)) or (self.info.shares_files and entry.number in self._holders[0])

    def tables_of(self, entry: Entry) -> tuple[SourcePath, ...]:
        """Rows are found by their episode_index, since the list's own pointers can be wrong."""
        named = self.table_name(entry)
        holders, unreadable = self._holders if self.info.shares_files else ({}, {})
        counts = holders.get(entry.number, {})
        names = [named] if counts.get(named) == entry.length or not counts else list(counts)
        if not counts and named in unreadable:
            raise SourceError(*unreadable[named].args)
        return tuple(map(self.required, names))

    def times_of(self, entry: Entry, key: str) -> tuple[float, float, float]:
        """In its shared video: where the episode starts and stops, and where the file's last one stops."""
        start, stop = (entry.value(f"videos/{key}/{end}_timestamp") for end in ("from", "to"))
        starts, last = self._neighbours[self.video_name(entry, key)]
        following = starts[min(bisect_right(starts, start), len(starts) - 1)]
        # A video that is a few frames short must not end in the next episode's.
        return start, following if max(start, stop - _SLIGHT_OVERLAP_S) < following < stop else stop, last

    @cached_property
    def _neighbours(self) -> dict[str, tuple[list[float], float]]:
        ends = defaultdict(list)
        for entry, key in product(self.entries, self.cameras):
            with suppress(SourceError):  # it fails in its own turn
                ends[self.video_name(entry, key)].append(
                    [entry.value(f"videos/{key}/{end}_timestamp") for end in ("from", "to")]
                )
        return {
            name: (sorted(start for start, _ in pairs), max(stop for _, stop in pairs)) for name, pairs in ends.items()
        }

    def required(self, name: str) -> SourcePath:
        if (file := self.file(name)) is None:
            raise SourceError(f"{self.root / name} is missing.")
        return file

    @cached_property
    def side_files(self) -> dict[str, SourcePath]:
        """Its card and licence, and all of meta/, with the upper folders first."""
        files = self._listings[""].files
        found = {name: file for name, file in files.items() if name.upper().startswith(_CARDS)}
        with suppress(SourceError):  # listings leave it out, as they do all hidden names
            if (attributes := self.root / ".gitattributes").version:
                found[attributes.name] = attributes
        folders = ["meta"]
        for folder in folders:
            with suppress(SourceError):  # one that cannot be listed is not kept, and verify lists it
                if listing := self._listing(folder):
                    found |= {f"{folder}/{name}": file for name, file in listing.files.items()}
                    folders += [f"{folder}/{name}" for name in listing.folders if folder.count("/") < _META_DEPTH]
        return found

    @cached_property
    def strays(self) -> tuple[str, ...]:
        """What lies among the tables and videos, and belongs to no listed episode."""
        expected = {name.lower() for name in self._expected}
        folders = {name[:end] for name in self._expected for end, letter in enumerate(name) if letter == "/"}
        known, strays = expected | {folder.lower() for folder in folders}, []
        for folder in sorted(folders):
            if listing := self._listing(folder):
                names = [
                    *(f"{folder}/{name}" for name in listing.files),
                    *(f"{folder}/{name}/" for name in listing.folders),
                ]
                strays += [name for name in names if name.lower().removesuffix("/") not in known]
        more = [f"{len(strays) - _MOST_STRAYS:,} more stray files"] * (len(strays) > _MOST_STRAYS)
        return (*strays[:_MOST_STRAYS], *more)


def _named(paths: dict[str, SourcePath], name: str) -> SourcePath | None:
    if name in paths or len(paths) > _FEW_NAMES:  # folders of tables and videos are large, and no one types their names
        return paths.get(name)
    alike = [path for other, path in paths.items() if other.lower() == name.lower()]
    return alike[0] if len(alike) == 1 else None
