"""A dataset's list of episodes. An entry that is broken costs only its own episode."""

import math
import re
import string
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import Any

import pyarrow as pa

from epireel.converters.api import ParquetFile, SourceError, SourcePath, limits, read_json_objects, strict_json
from epireel.converters.lerobot.info import Info, number_in, short_name, whole_number

# MERGED from texts.py: The tables that give a text for each task_index and subtask_index.


@dataclass(frozen=True)
class Texts:
    by_index: dict[int, str] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)
    """A sentence for each entry that was left out."""

    @cached_property
    def indexes(self) -> dict[str, int]:
        return {text: index for index, text in self.by_index.items()}


def read_texts(file: SourcePath | None, name: str) -> Texts:
    """`name` is "task" or "subtask". An index with two different texts has none."""
    if file is None:
        return Texts()
    faults, texts, repeated = list[str](), dict[int, str](), set[int]()
    try:
        rows = read_records(file, faults)
    except SourceError as error:
        return Texts(faults=[str(error)])
    for row in rows:
        index, text = whole_number(row.get(f"{name}_index")), _text_in(row, name)
        if index is None or text is None:
            faults.append(f"{file} has an entry without a {name}_index and a {name}: {row!r:.200}.")
        elif texts.setdefault(index, text) != text:
            faults.append(f"{file} has two different {name}s with the {name}_index {index}.")
            repeated.add(index)
    return Texts({index: text for index, text in texts.items() if index not in repeated}, faults)


def _text_in(row: dict[str, Any], name: str) -> str | None:
    """LeRobot makes the text pandas' index, whose column has either of two names. Other writers have their own."""
    if name in row or "__index_level_0__" in row:
        text = row.get(name, row.get("__index_level_0__"))
        return None if text is None else str(text)
    others = [value for value in row.values() if isinstance(value, str)]
    return others[0] if len(others) == 1 else None


def read_records(file: SourcePath, faults: list[str]) -> list[dict[str, Any]]:
    """The rows of a Parquet file without their statistics, or the lines of a JSON Lines file that can be read."""
    if not file.name.lower().endswith(".parquet"):
        return read_json_objects(file, broken_lines=faults) or []
    table = ParquetFile(file)
    rows = table.read([name for name in table.names if not name.startswith("stats/")])
    return list(with_sound_text(rows, file).to_pylist())


def with_sound_text(table: pa.Table, file: SourcePath) -> pa.Table:
    """Arrow reads text without looking at it."""
    try:
        table.validate(full=True)
    except pa.ArrowInvalid as error:
        raise SourceError(f"{file} is damaged: {error}.") from None
    return table


# MERGED from entries.py: A dataset's list of episodes. An entry that is broken costs only its own episode.


WHEREABOUTS = ("data/", "videos/", "meta/episodes/", "dataset_from_index", "dataset_to_index")
_LENGTHS = ("length", "num_frames", "episode_length")


@dataclass(frozen=True)
class Entry:
    number: int
    length: int
    fields: dict[str, Any]
    where: SourcePath

    @property
    def lasting(self) -> dict[str, Any]:
        """Without where it lies, which changes when a dataset's files are joined or split."""
        return {name: value for name, value in self.fields.items() if not name.startswith(WHEREABOUTS)}


@dataclass
class EpisodeList:
    entries: list[Entry] = field(default_factory=list)
    """The sound ones, by number."""
    broken: dict[int, str] = field(default_factory=dict)
    """What is wrong with each of the others."""
    faults: list[str] = field(default_factory=list)
    """Files, lines and entries that do not say which episode they are of."""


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


def _differ(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Apart from where the entries themselves lie. As strict JSON, since NaN differs from itself."""
    if first is second:
        return False
    names = [name for name in first | second if not name.startswith("meta/episodes/")]
    return any(strict_json(first.get(name)) != strict_json(second.get(name)) for name in names)


# MERGED from places.py: Which table or video each episode names. Writers have their own words for the chunk and the
# file.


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
_OWN_FIELDS = {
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

Number = Callable[[Entry], int | None]


@dataclass(frozen=True)
class Template:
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
class Places:
    template: Template
    names: dict[int, str]
    """By episode. One whose entry names no file has none."""
    is_lerobots: bool
    """LeRobot itself reads the list so."""


class Columns:
    """Finds the list's columns for the tables, or for one camera."""

    def __init__(self, entries: list[Entry]) -> None:
        names = dict.fromkeys(name for entry in entries for name in entry.fields)
        self._words = {name: _words(name) for name in names}

    def find(self, what: str, key: str | None) -> str | None:
        if (own := self.lerobots(what, key)) in self._words:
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
    def lerobots(what: str, key: str | None) -> str:
        return f"{'data' if key is None else f'videos/{key}'}/{_COLUMNS[what][0]}"


def find_places(
    info: Info, entries: list[Entry], columns: Columns, key: str | None, exists: Callable[[str], object]
) -> Places:
    """Of a camera's videos, or without a key of the tables. The usual paths count where info.json's fits no file."""
    member = "data_path" if key is None else "video_path"
    declared, usual = info.content.get(member), _USUAL_PATHS[member][:: 1 if info.shares_files else -1]
    unfitting = []
    for text in dict.fromkeys([_text_of(info, member, declared), *usual] if declared else usual):
        template = _parse(info, member, text, key)
        readings = [_names(template, entries, key, reading) for reading in _readings(info, template, columns, key)]
        has_columns = all(columns.find(what, key) == columns.lerobots(what, key) for what in ("chunk", "file"))
        is_lerobots = text == declared and template.fields <= _OWN_FIELDS[info.shares_files]
        if is_lerobots and (has_columns or not info.shares_files) and any(map(exists, readings[0].values())):
            return Places(template, readings[0], True)
        if best := _best_fit(readings, exists, f'{info.path}: "{member}" is {text!r}'):
            return Places(template, best, False)
        unfitting.append(Places(template, readings[0], False))
    return unfitting[0]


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


def _readings(info: Info, template: Template, columns: Columns, key: str | None) -> list[dict[str, Number]]:
    """Each way in which an entry may give the template's numbers. LeRobot's own comes first."""
    given = number_in(info.content.get("chunks_size"))
    size = int(given if 1 <= given < math.inf else 1000)
    chunks: list[Number] = [lambda entry: entry.number // size]
    numbers: list[Number] = [lambda entry: entry.number, lambda entry: entry.number % size]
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


def _from_column(name: str | None) -> list[Number]:
    return [] if name is None else [lambda entry: whole_number(entry.fields.get(name))]


def _names(template: Template, entries: list[Entry], key: str | None, reading: dict[str, Number]) -> dict[int, str]:
    values = {entry.number: {role: read(entry) for role, read in reading.items()} for entry in entries}
    return {number: template.name({"key": key, **own}) for number, own in values.items() if None not in own.values()}


def _text_of(info: Info, member: str, declared: Any) -> str:
    if not isinstance(declared, str):
        raise SourceError(f'{info.path}: "{member}" is {declared!r}: it must be a path inside the dataset.')
    return declared


def _parse(info: Info, member: str, text: str, key: str | None) -> Template:
    """The template comes from a stranger, so it gets known fields in plain formats, and stays in the dataset."""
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
            fields |= set() if part is None else {part}
        template = Template(text, pieces, fields)
        if {"", ".."} & set(template.name(dict.fromkeys(_ROLES, 0) | {"key": key}).split("/")):
            raise ValueError("it must be a path inside the dataset")
    except ValueError as error:
        raise SourceError(f'{info.path}: "{member}" is {text!r}: {error}.') from None
    return template


def _words(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name.lower())
