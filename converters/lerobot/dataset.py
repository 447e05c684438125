"""A dataset's files, matched with its list of episodes.

The list and the files decide. The totals, the splits and `dataset_from_index` are often wrong, so rows are found by
their `episode_index`. Rows of an episode that the list lacks are a failure, unless `total_episodes` leaves it out too.
"""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from contextlib import suppress
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from epireel.converters.api import Folder, ParquetFile, SourceError, SourcePath, read_json_object
from epireel.converters.lerobot.clips import SharedVideo
from epireel.converters.lerobot.episode_list import Columns, Entry, FileNames, find_file_names, read_list
from epireel.converters.lerobot.info import Info, number_in

_MOST_STRAYS = 20
_FEW_NAMES = 50
_CARDS = ("README", "LICENSE", "LICENCE", "NOTICE")
_META_DEPTH = 2
_MOST_SECONDS = 1e10


class Dataset:
    def __init__(self, root: Folder, info_file: SourcePath, content: dict[str, Any]) -> None:
        self.root, self._listings = root.path, {"": Folder(root.path, dict(root.folders), root.files)}
        modality, lists = self.file("meta/modality.json"), self._list_files()
        version = content.get("codebase_version") or self._version_by_list(info_file, lists)
        self.info = Info(info_file, content, read_json_object(modality) if modality else None, version)
        forms = ("parquet", "jsonl") if self.info.shares_files else ("jsonl", "parquet")
        self.tasks_file, self.subtasks_file = (
            self.file(f"meta/{name}.{forms[0]}") or self.file(f"meta/{name}.{forms[1]}")
            for name in ("tasks", "subtasks")
        )
        self.list = read_list(lists[forms[0]] or lists[forms[1]])
        self.entries = self.list.entries
        if not self.entries:
            name = "meta/episodes/" if self.info.shares_files else "meta/episodes.jsonl"
            causes = [
                *self.list.faults,
                *self.list.broken.values(),
                f"{self.root / name} is missing, or lists no episode.",
            ]
            raise SourceError(causes[0])
        self._columns = Columns(self.entries)
        self._tables = self._file_names(None)
        self.shares_tables = self.info.shares_files or _has_repeats(self._tables)
        self._videos = {key: self._file_names(key) for key in self.info.keys_of("video")}
        self.cameras = {key: each for key, each in self._videos.items() if any(map(self.file, each.names.values()))}

    def _list_files(self) -> dict[str, list[SourcePath]]:
        """The files of the episode list, by their format."""
        top = self._listing("meta/episodes") or Folder(self.root, {}, {})
        in_chunks = [file for chunk in top.folders.values() for file in _tables_in(chunk.listing())]
        table, lines = self.file("meta/episodes.parquet"), self.file("meta/episodes.jsonl")
        return {
            "parquet": in_chunks or _tables_in(top) or ([table] if table else []),
            "jsonl": [lines] if lines else [],
        }

    @staticmethod
    def _version_by_list(info_file: SourcePath, lists: dict[str, list[SourcePath]]) -> str:
        if bool(lists["parquet"]) == bool(lists["jsonl"]):
            seen = "both v2's episodes.jsonl and" if lists["jsonl"] else "neither v2's episodes.jsonl nor"
            raise SourceError(
                f'{info_file} has no "codebase_version", and its folder has {seen} v3\'s episodes/. If this is a '
                'LeRobot dataset, add its version, such as "v2.1" or "v3.0".'
            )
        return "v3.0" if lists["parquet"] else "v2.1"

    def _file_names(self, key: str | None) -> FileNames:
        return find_file_names(self.info, self.entries, self._columns, key, self.file)

    def file(self, name: str) -> SourcePath | None:
        """Uses only listings, so no name can lead outside. Letter case matters only if two files differ in it."""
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

    @cached_property
    def _table_names(self) -> list[str]:
        """Every file that fits the template, whether or not an entry names it."""
        *folder_patterns, last = self._tables.template.patterns
        folders = [""]
        for pattern in folder_patterns:
            listings = {folder: self._listing(folder.removesuffix("/")) for folder in folders}
            folders = [
                f"{folder}{name}/"
                for folder, listing in listings.items()
                for name in (listing.folders if listing else ())
                if re.fullmatch(pattern, name, re.IGNORECASE)
            ]
        named = {name.lower(): name for name in self._tables.names.values()}
        found = (
            folder + name
            for folder in folders
            if (listing := self._listing(folder.removesuffix("/")))
            for name in listing.files
            if re.fullmatch(last, name)
        )
        return sorted({*named.values(), *(name for name in found if name.lower() not in named)})

    @cached_property
    def _rows_by_episode(self) -> tuple[dict[int, dict[str, int]], dict[str, SourceError]]:
        """For each episode, how many of its rows each file has. And the files that cannot be read.

        If each episode has its own table, only tables that no entry names are read, and only if entries are missing.
        """
        found_in: dict[int, dict[str, int]] = {}
        unreadable, names = {}, self._table_names
        if not self.shares_tables:
            names = sorted(set(names) - set(self._tables.names.values())) if self.lacks_entries else []
        for name in names:
            try:
                counts = ParquetFile(file).counts("episode_index") if (file := self.file(name)) else Counter[int]()
            except SourceError as error:
                unreadable[name], counts = error, Counter()
            for number, count in counts.items():
                found_in.setdefault(number, {})[name] = count
        return found_in, unreadable

    @property
    def lacks_entries(self) -> bool:
        """If not, info.json agrees with the list, so unlisted episodes were deleted on purpose."""
        count = len(self.entries) + len(self.list.broken)
        return bool(self.list.faults) or not number_in(self.info.content.get("total_episodes")) <= count

    @cached_property
    def unlisted(self) -> dict[int, SourcePath]:
        """The episodes that have rows and no entry, each with its table."""
        listed = {entry.number for entry in self.entries} | self.list.broken.keys()
        found_in = sorted(self._rows_by_episode[0].items())
        return {number: self.required(min(names)) for number, names in found_in if number not in listed and number >= 0}

    @property
    def faults(self) -> list[str]:
        """Damage of which it is unknown which episodes it affects."""
        named = set(self._tables.names.values())
        unnamed = [str(error) for name, error in self._rows_by_episode[1].items() if name not in named]
        return [*self.list.faults, *(unnamed if self.lacks_entries else [])]

    def is_present(self, entry: Entry) -> bool:
        names = [files.names.get(entry.number) for files in (self._tables, *self.cameras.values())]
        has_rows = self.shares_tables and entry.number in self._rows_by_episode[0]
        return has_rows or any(self.file(name) for name in names if name)

    def require_videos(self) -> None:
        """One camera may be absent, unless its videos seem to be there under another name."""
        for key in [key for key in self._videos if key not in self.cameras]:
            if found := self._under_another_name(key):
                raise SourceError(
                    f"{self.root} has no videos of {key}, but has videos of no feature, such as {found}. If those are "
                    f'the same camera, rename their folder. Otherwise remove {key} from "features" in {self.info.path}.'
                )
        if self.cameras or not self._videos:
            return
        files = next(iter(self._videos.values()))
        example = next(iter(files.names.values()), files.template.text)
        folders = ", ".join(f"{name}/" for name in list(self._listings[""].folders)[:_MOST_STRAYS])
        raise SourceError(
            f"{self.root} has none of its videos, such as {example}. Its folders are {folders}. Download the videos, "
            f'or correct "video_path" in {self.info.path}. To convert it without pictures, remove '
            f'{", ".join(self._videos)} from "features".'
        )

    def _under_another_name(self, key: str) -> str | None:
        for name in dict.fromkeys(self._videos[key].names.values()):
            above, is_folder, below = name.partition(f"/{key}/")
            listing = self._listing(above) if is_folder else None
            for other in listing.folders if listing else ():
                if other not in self.info.features and self.file(found := f"{above}/{other}/{below}"):
                    return found
        return None

    def tables_of(self, entry: Entry) -> tuple[SourcePath, ...]:
        """The tables that have its rows. The one that its entry names may be the wrong one."""
        named = self._tables.names.get(entry.number)
        found_in, unreadable = self._rows_by_episode if self.shares_tables else ({}, {})
        if counts := found_in.get(entry.number):
            return tuple(map(self.required, [named] if named and counts.get(named) == entry.length else counts))
        if named is None:
            raise SourceError(f"{entry.where} names no table for episode {entry.number}, and no table has its rows.")
        if named in unreadable:
            raise SourceError(*unreadable[named].args)
        return (self.required(named),)

    def video_of(self, entry: Entry, key: str) -> SourcePath | SharedVideo:
        """Its own file, or the one that it has a clip in."""
        if (name := self.cameras[key].names.get(entry.number)) is None:
            raise SourceError(
                f"{entry.where} names no video of {key} for episode {entry.number}. It was never encoded."
            )
        file = self.required(name)
        if key not in self._times:
            return file
        if entry.number not in self._times[key]:
            given = [entry.fields.get(self._columns.find(end, key) or "") for end in ("from", "to")]
            raise SourceError(
                f"{entry.where}: {key} of episode {entry.number} has invalid times: {given[0]!r} to {given[1]!r} s."
            )
        return self._shared_videos[key, name]

    @cached_property
    def _times(self) -> dict[str, dict[int, tuple[float, float]]]:
        """For each camera whose files are shared, the start and stop of the episodes whose times are valid."""
        times = {}
        for key, files in self.cameras.items():
            start, stop = (self._columns.find(end, key) for end in ("from", "to"))
            if _has_repeats(files) or (self.info.shares_files and start):
                times[key] = {
                    entry.number: span
                    for entries in self._by_file(files).values()
                    for entry, span in zip(entries, _spans(entries, start, stop, self.info.fps), strict=True)
                    if 0 <= span[0] <= span[1] < _MOST_SECONDS and (span[0] < span[1] or entry.length == 1)
                }
        return times

    def _by_file(self, files: FileNames) -> dict[str, list[Entry]]:
        entries = defaultdict(list)
        for entry in self.entries:
            if entry.number in files.names:
                entries[files.names[entry.number]].append(entry)
        return entries

    @cached_property
    def _shared_videos(self) -> dict[tuple[str, str], SharedVideo]:
        videos, lengths = {}, {entry.number: entry.length for entry in self.entries}
        lengths = {number: sum(counts.values()) for number, counts in self._rows_by_episode[0].items()} | lengths
        total = number_in(self.info.content.get("total_episodes"))
        highest = max([*lengths, *self.list.broken, -1 if math.isnan(total) else total - 1])
        for key, times in self._times.items():
            for name, entries in self._by_file(self.cameras[key]).items():
                rows = [(each.number, *times[each.number], each.length) for each in entries if each.number in times]
                unplaced: dict[int, float] = {}
                for number, _, stop, _ in rows:
                    # If the next episode starts where this one stops, but names another file, that may be wrong.
                    is_elsewhere = self.cameras[key].names.get(number + 1) != name and number + 1 in times
                    if is_elsewhere and abs(times[number + 1][0] - stop) * self.info.fps < 0.5:
                        unplaced[number + 1] = lengths[number + 1]
                    while (number := number + 1) not in times and number <= highest:
                        unplaced[number] = lengths.get(number, math.nan)
                        if number not in lengths:
                            break
                if rows and (file := self.file(name)):
                    listed = np.array(sorted(rows, key=lambda row: row[1:3]), np.float64)
                    videos[key, name] = SharedVideo(file, name, key, self.info.fps, listed, unplaced)
        return videos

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
        """Files and folders among the tables and videos that belong to no listed episode."""
        named = {name for files in (self._tables, *self._videos.values()) for name in files.names.values()}
        if self.shares_tables:
            named |= {name for entry in self.entries for name in self._rows_by_episode[0].get(entry.number, ())}
        expected = {name.lower() for name in named}
        folders = {name[:end] for name in named for end, letter in enumerate(name) if letter == "/"}
        known, strays = expected | {folder.lower() for folder in folders}, []
        for folder in sorted(folders):
            if listing := self._listing(folder):
                names = [
                    *(f"{folder}/{name}" for name in listing.files),
                    *(f"{folder}/{name}/" for name in listing.folders),
                ]
                strays += [name for name in names if name.lower().removesuffix("/") not in known]
        more = [f"{len(strays) - _MOST_STRAYS:,} more stray files"] if len(strays) > _MOST_STRAYS else []
        return (*strays[:_MOST_STRAYS], *more)


def _tables_in(folder: Folder) -> list[SourcePath]:
    return [file for name, file in folder.files.items() if name.endswith(".parquet")]


def _has_repeats(files: FileNames) -> bool:
    return len(set(files.names.values())) < len(files.names)


def _spans(entries: list[Entry], start: str | None, stop: str | None, fps: float) -> list[tuple[float, float]]:
    """From the columns of these names. Where the list has none, the episodes of a file follow each other."""
    starts = [rows / fps for rows in accumulate((entry.length for entry in entries[:-1]), initial=0)]
    if start:
        starts = [number_in(entry.fields.get(start)) for entry in entries]
    return [
        (first, number_in(entry.fields.get(stop)) if start and stop else first + entry.length / fps)
        for first, entry in zip(starts, entries, strict=True)
    ]


def _named(paths: dict[str, SourcePath], name: str) -> SourcePath | None:
    if name in paths or len(paths) > _FEW_NAMES:  # large folders have generated names, in the right case
        return paths.get(name)
    alike = [path for other, path in paths.items() if other.lower() == name.lower()]
    return alike[0] if len(alike) == 1 else None
