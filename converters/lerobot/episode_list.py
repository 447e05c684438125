"""A dataset's list of episodes, and which table and videos each entry names.

A broken entry fails only its own episode. Equal entries count once.

Other writers than LeRobot have their own names for the chunk and the file, in the path templates (`{episode_chunk}`,
`{file}`) and in the list's columns (`data_chunk_index`), or have no such columns. Each way to fill in a template is a
*reading*. The reading that finds the most files is used, and two that fit equally well are refused. If a template fits
no file, LeRobot's usual ones are tried.
"""

import math
import re
import string
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import pyarrow as pa

from epireel.converters.api import (
    ParquetFile,
    SourceError,
    SourcePath,
    limits,
    read_json_objects,
    strict_json,
)
from epireel.converters.lerobot.info import Info, number_in, short_name, whole_number

_LOCATION_FIELDS = ("data/", "videos/", "meta/episodes/", "dataset_from_index", "dataset_to_index")
_LENGTHS = ("length", "num_frames", "episode_length")
_USUAL_PATHS = {
    "data_path": (
        "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
    ),
    "video_path": (
        "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
        "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    ),
}
_ROLES = {"key": "key|cam", "chunk": "chunk", "file": "file|shard|part", "episode": "^(episode|ep|index)"}
"""What a template's field stands for, by the first of these that its name has."""
_STANDARD_FIELDS = {
    True: {"video_key", "chunk_index", "file_index"},
    False: {"video_key", "chunk_index", "episode_chunk", "episode_index"},
}
"""Those that LeRobot fills in, by whether the version shares files."""
_COLUMNS = {
    "chunk": ("chunk_index", "chunk(_index|_idx|_id)?"),
    "file": ("file_index", "(file|shard)(_index|_idx|_id)?"),
    "from": ("from_timestamp", "(from|start)_time(stamp)?"),
    "to": ("to_timestamp", "(to|end)_time(stamp)?"),
}
"""LeRobot's name for each, and those of other writers."""


@dataclass(frozen=True)
class Entry:
    number: int
    length: int
    fields: dict[str, Any]
    where: SourcePath

    @property
    def stable_fields(self) -> dict[str, Any]:
        """Without its location, which changes when a dataset's files are joined or split."""
        return {name: value for name, value in self.fields.items() if not name.startswith(_LOCATION_FIELDS)}


@dataclass
class EpisodeList:
    entries: list[Entry] = field(default_factory=list)
    """The valid ones, in order."""
    broken: dict[int, str] = field(default_factory=dict)
    """What is wrong with each of the others."""
    faults: list[str] = field(default_factory=list)
    """What is wrong with files, lines and entries whose episode is unknown."""


def read_list(files: Iterable[SourcePath]) -> EpisodeList:
    listed, entries = EpisodeList(), dict[int, Entry]()
    for file in files:
        try:
            records = read_records(file, listed.faults)
        except SourceError as error:
            listed.faults.append(str(error))
            continue
        for fields in records:
            given = next((fields[name] for name in _LENGTHS if name in fields), None)
            number, length = whole_number(fields.get("episode_index")), whole_number(given)
            if number is None:
                listed.faults.append(f"{file} has an entry whose episode_index is {fields.get('episode_index')!r:.50}.")
            elif length is None or length > limits.ROWS:
                listed.broken[number] = (
                    f"{file} gives episode {number} the length {given!r:.50}. It must be a whole number, and at most "
                    f"{limits.ROWS:,}."
                )
            elif _differ(entries.setdefault(number, Entry(number, length, fields, file)).fields, fields):
                listed.broken[number] = f"{file} has two different entries for episode {number}. Remove the wrong one."
    listed.entries = [entries[number] for number in sorted(entries.keys() - listed.broken.keys())]
    return listed


def read_records(file: SourcePath, faults: list[str]) -> list[dict[str, Any]]:
    """The rows of a Parquet file without their statistics, or the lines of a JSON Lines file that can be read."""
    if not file.name.lower().endswith(".parquet"):
        return read_json_objects(file, broken_lines=faults) or []
    table = ParquetFile(file)
    rows = table.read([name for name in table.names if not name.startswith("stats/")])
    return list(validated(rows, file).to_pylist())


def validated(table: pa.Table, file: SourcePath) -> pa.Table:
    """Arrow does not check that text is UTF-8 when it reads it."""
    try:
        table.validate(full=True)
    except pa.ArrowInvalid as error:
        raise SourceError(f"{file} is damaged: {error}.") from None
    return table


def _differ(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Ignores the location of the entries themselves. Compares strict JSON, since NaN differs from itself."""
    if first is second:
        return False
    names = [name for name in first | second if not name.startswith("meta/episodes/")]
    return any(strict_json(first.get(name)) != strict_json(second.get(name)) for name in names)


_Number = Callable[[Entry], int | None]


@dataclass(frozen=True)
class PathTemplate:
    text: str
    pieces: list[tuple[str, str | None, str]]
    """Each is some text, then the role of a field and its format."""
    fields: set[str]

    def name(self, values: dict[str, Any]) -> str:
        name = "".join(text + (format(values[role], form) if role else "") for text, role, form in self.pieces)
        return name.replace("\\", "/").removeprefix("./")

    @property
    def patterns(self) -> list[str]:
        """For each folder and the file, what its name may be."""
        name = "".join(text + ("\0" if role else "") for text, role, _ in self.pieces)
        parts = name.replace("\\", "/").removeprefix("./").split("/")
        return [r" *\d++".join(map(re.escape, part.split("\0"))) for part in parts]


@dataclass(frozen=True)
class FileNames:
    """Each episode's table, or its video of one camera."""

    template: PathTemplate
    names: dict[int, str]
    """By episode. One whose entry names no file has none."""
    is_standard: bool
    """LeRobot itself would find the same files."""


class Columns:
    """Finds the list's columns for the tables, or for one camera."""

    def __init__(self, entries: list[Entry]) -> None:
        names = dict.fromkeys(name for entry in entries for name in entry.fields)
        self._words = {name: _words(name) for name in names}

    def find(self, what: str, key: str | None) -> str | None:
        if (own := self.standard_name(what, key)) in self._words:
            return own
        prefixes = ["data_", "episode_", ""]
        if key is not None:
            prefixes = [f"(videos?_)?{re.escape(_words(name))}_" for name in (key, short_name(key))] + ["videos?_", ""]
        for prefix in prefixes:
            for name, words in self._words.items():
                if re.fullmatch(prefix + _COLUMNS[what][1], words):
                    return name
        return None

    @staticmethod
    def standard_name(what: str, key: str | None) -> str:
        return f"{'data' if key is None else f'videos/{key}'}/{_COLUMNS[what][0]}"


def find_file_names(
    info: Info, entries: list[Entry], columns: Columns, key: str | None, exists: Callable[[str], object]
) -> FileNames:
    """The videos of the camera `key`, or the tables if `key` is None."""
    member = "data_path" if key is None else "video_path"
    declared, usual = info.content.get(member), _USUAL_PATHS[member][:: 1 if info.shares_files else -1]
    if declared and not isinstance(declared, str):
        raise SourceError(f'{info.path}: "{member}" is {declared!r}: it must be a path inside the dataset.')
    without_files = []
    for text in dict.fromkeys([declared, *usual] if declared else usual):
        template = _parse(info, member, text, key)
        readings = [_names(template, entries, key, reading) for reading in _readings(info, template, columns, key)]
        has_columns = all(columns.find(what, key) == columns.standard_name(what, key) for what in ("chunk", "file"))
        is_standard = text == declared and template.fields <= _STANDARD_FIELDS[info.shares_files]
        if is_standard and (has_columns or not info.shares_files) and any(map(exists, readings[0].values())):
            return FileNames(template, readings[0], True)
        if best := _best_fit(readings, exists, f'{info.path}: "{member}" is {text!r}'):
            return FileNames(template, best, False)
        without_files.append(FileNames(template, readings[0], False))
    return without_files[0]


def _best_fit(readings: list[dict[int, str]], exists: Callable[[str], object], title: str) -> dict[int, str] | None:
    """The reading that accounts for the most files, and then for the most episodes."""
    found = [{number: name for number, name in names.items() if exists(name)} for names in readings]
    scores = [(len(set(each.values())), len(each)) for each in found]
    best = scores.index(max(scores))
    for other in (each for each, score in zip(found, scores, strict=True) if score == scores[best]):
        if differing := [number for number in other if other[number] != found[best].get(number)]:
            number = differing[0]
            raise SourceError(
                f"{title}, which fits the files in two ways: episode {number} may be in {readings[best].get(number)} "
                f"or in {other[number]}. Use {{chunk_index}} and {{file_index}}, with their columns in the list."
            )
    return readings[best] if found[best] else None


def _readings(info: Info, template: PathTemplate, columns: Columns, key: str | None) -> list[dict[str, _Number]]:
    """Each way in which an entry may give the template's numbers. LeRobot's own comes first."""
    given = number_in(info.content.get("chunks_size"))
    size = int(given if 1 <= given < math.inf else 1000)
    chunks: list[_Number] = [lambda entry: entry.number // size]
    numbers: list[_Number] = [lambda entry: entry.number, lambda entry: entry.number % size]
    own_chunk, own_file = (_from_column(columns.find(what, key)) for what in ("chunk", "file"))
    table_chunk, table_file = (_from_column(columns.find(what, None)) for what in ("chunk", "file"))
    listed_chunks = own_chunk or table_chunk
    ways = {
        "chunk": [*listed_chunks, *chunks] if info.shares_files else [*chunks, *listed_chunks],
        "file": own_file or [*table_file, *numbers, lambda _: 0],
        "episode": [*numbers, *(own_file or table_file)],
    }
    roles = [role for role in ways if any(role == used for _, used, _ in template.pieces)]
    return [dict(zip(roles, chosen, strict=True)) for chosen in product(*(ways[role] for role in roles))]


def _from_column(name: str | None) -> list[_Number]:
    return [] if name is None else [lambda entry: whole_number(entry.fields.get(name))]


def _names(
    template: PathTemplate, entries: list[Entry], key: str | None, reading: dict[str, _Number]
) -> dict[int, str]:
    values = {entry.number: {role: read(entry) for role, read in reading.items()} for entry in entries}
    return {number: template.name({"key": key, **own}) for number, own in values.items() if None not in own.values()}


def _parse(info: Info, member: str, text: str, key: str | None) -> PathTemplate:
    """The template is untrusted input. It may have only known, plain fields, and must stay in the dataset."""
    pieces, fields = list[tuple[str, str | None, str]](), set[str]()
    try:
        for before, part, form, conversion in string.Formatter().parse(text):
            role = next((role for role, words in _ROLES.items() if re.search(words, part or "")), None)
            is_known = role and (part or "").isidentifier() and (role != "key" or key is not None)
            if part is not None and not (is_known and not conversion and re.fullmatch(r"0?\d{0,2}d?|s", form or "")):
                raise ValueError(
                    "it may have only the fields of a chunk, a file, an episode and a video's key, as plain numbers "
                    "or text"
                )
            pieces.append((before, role, form or ""))
            if part is not None:
                fields.add(part)
        template = PathTemplate(text, pieces, fields)
        if {"", ".."} & set(template.name(dict.fromkeys(_ROLES, 0) | {"key": key}).split("/")):
            raise ValueError("it must be a path inside the dataset")
    except ValueError as error:
        raise SourceError(f'{info.path}: "{member}" is {text!r}: {error}.') from None
    return template


def _words(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name.lower())
