"""Cutting the entries of absent episodes out of a file that episodes share, such as an index.

No source is asked. An entry belongs to an episode if it has the episode's name or number, and a task does if the
episode's rows refer to it. JSON, CSV, Parquet and text are rewritten. A file of another format that mentions an absent
episode is emptied.
"""

import csv
import io
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import msgpack
import pyarrow as pa
import pyarrow.parquet as pq

from epireel.converters.formats.pandas_import import load_pandas_for
from epireel.schema import jsontext, layout
from epireel.schema.files import WRAPPER

_EPISODE_FIELD = re.compile(r"(episode|ep)(_?(index|idx|id|number))?", re.IGNORECASE)
_TASK_FIELD = re.compile(r"\w*task_index\w*")
_PATH = re.compile(r"[\w./\\-]+")
_EXTENSION = re.compile(r"(\.[A-Za-z]\w*)+$")
_LICENCES = ("LICENSE", "LICENCE", "COPYING", "NOTICE")
_SHORTEST_QUOTE = 6
"""A shorter text, such as `pick`, counts only where it is a whole value."""
_CUT = object()


def digest(text: str) -> str:
    return layout.checksum(text.encode(errors="replace"))[:16]


def strings_in(value: Any, under: str = "") -> Iterator[tuple[str, str]]:
    """Each string, with the path of keys that leads to it."""
    if isinstance(value, str):
        yield under, value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from strings_in(item, f"{under}/{key}")
    elif isinstance(value, list | tuple):
        for item in value:
            yield from strings_in(item, under)


def texts_in(value: Any) -> set[str]:
    """Tasks and sentences. Single words, such as dates and sides, belong to no episode in particular."""
    found = ((under, text) for under, text in strings_in(value) if any(map(str.isalpha, text)))
    return {text for under, text in found if "task" in under or " " in text}


class Names:
    """The names and numbers by which files may refer to some episodes."""

    def __init__(self, ids: Iterable[str]) -> None:
        paths = [name.split("/") for each in ids for name in {each, _EXTENSION.sub("", each)}]
        ends = {"/".join(path[start:]) for path in paths for start in range(len(path))}
        self.ends = {end for end in ends if not end.isdecimal()}
        self.folders = {folder for path in paths for folder in path[1:-1]}
        self.numbers: dict[str, set[float]] = {}
        """By the id's folder, since each dataset counts from 0."""
        for *folder, name in paths:
            if number := re.search(r"\d{1,15}$", _EXTENSION.sub("", name)):
                self.numbers.setdefault("/".join(folder), set()).add(int(number[0]))


@dataclass
class Absent:
    """The episodes that are to leave no trace, and the folders and texts that the staying ones still need."""

    names: Names
    texts: set[str]
    digests: set[str]
    """Of the texts of those that were removed earlier."""
    staying_folders: set[str]
    staying_texts: set[str]


class IndexFile:
    """A shared side file, parsed.

    `users` are the episodes that keep it, with `rows` rows in all. `values_of` gives their values in a column.
    """

    def __init__(
        self, name: str, data: bytes, users: Names, rows: int, values_of: Callable[[str], Collection[Any] | None]
    ) -> None:
        self.name, self.data, self.users, self.rows, self.values_of = name, data, users, rows, values_of
        self.content = _read(name, data)

    def texts_of(self, absent: Absent) -> tuple[set[str], set[str]]:
        """The texts in the absent episodes' entries, and the texts in all other episodes' entries."""
        cutter = _Cutter(self, absent)
        cutter.cut(self.content.values, self.name)
        own = texts_in(cutter.removed)
        if absent.digests:
            strings = {text for _, text in strings_in(self.content.values)}
            strings |= {part.strip(" \r\n'`*#-") for text in strings for part in re.split(r'[,:;|=\t"]', text)}
            own |= {text for text in strings if digest(text) in absent.digests}
        return own, texts_in(cutter.others)

    def without(self, absent: Absent, listed: set[str]) -> bytes:
        """Unchanged if it does not mention them, and empty if it does but cannot be cut. `listed` tasks stay."""
        base = PurePosixPath(self.name).name.upper()
        if base.startswith(_LICENCES):
            return self.data
        cutter = _Cutter(self, absent, listed)
        cutter.look_for_texts()
        if self.name.endswith(WRAPPER):
            footer = parquet_footer(self.data) if cutter.has_absent_neighbours else None
            has_their_rows = footer is not None and footer.num_rows > self.rows
            return emptied_wrapper(self.data) if has_their_rows or cutter.is_named_in_bytes() else self.data
        if cutter.is_staying(self.name) is False or (isinstance(self.content, _Bytes) and cutter.is_named_in_bytes()):
            return b""
        if isinstance(self.content, _Lines):
            # A README's examples may name any episode.
            kept = self.content.without(cutter.quotes if base.startswith("README") else cutter.mentions)
        else:
            kept = cutter.cut(self.content.values, self.name)
        return self.data if kept is self.content.values else self.content.write(kept)


def parquet_footer(wrapper: bytes) -> pq.FileMetaData | None:
    """Its statistics hold the least and the greatest value of each column, text too."""
    with suppress(pa.ArrowException, OSError, ValueError, TypeError, IndexError):
        return pq.read_metadata(pa.BufferReader(b"".join(piece for _, piece in msgpack.unpackb(wrapper))))
    return None


def has_episode_column(footer: pq.FileMetaData) -> bool:
    return any(map(_EPISODE_FIELD.fullmatch, footer.schema.to_arrow_schema().names))


def emptied_wrapper(wrapper: bytes) -> bytes:
    """It keeps only the file's length."""
    return bytes(msgpack.packb(msgpack.unpackb(wrapper)[-1:]))


class _Cutter:
    def __init__(self, file: IndexFile, absent: Absent, listed: set[str] | None = None) -> None:
        """Without `listed`, tasks are left alone."""
        self._file, self._absent, self._listed, folders = file, absent, listed, file.users.numbers
        self._staying_numbers = {number for numbers in folders.values() for number in numbers}
        self._absent_numbers = {
            number for each in folders for number in absent.names.numbers.get(each, ())
        } - self._staying_numbers
        self.has_absent_neighbours = bool(self._absent_numbers) or not file.users.folders.isdisjoint(
            absent.names.folders
        )
        self._texts: set[str] = set()
        self._quotes: list[str] = []
        self.removed: list[Any] = []
        self.others: list[Any] = []

    def look_for_texts(self) -> None:
        staying = self._absent.staying_texts
        self._texts = self._absent.texts - staying
        whole = "\0".join({text for _, text in strings_in(self._file.content.values)} - staying)
        present = [text for text in self._texts if len(text) >= _SHORTEST_QUOTE and text in whole]
        needed = "\0".join(staying) if present else ""
        self._quotes = [text for text in present if text not in needed]

    def quotes(self, text: str) -> bool:
        return text.strip() in self._texts or any(each in text for each in self._quotes)

    def mentions(self, line: str) -> bool:
        staying = {self.is_staying(word.strip(".")) for word in _PATH.findall(line)}
        return self.quotes(line) or (False in staying and True not in staying)

    def is_named_in_bytes(self) -> bool:
        """In a binary file, a name may begin or end with a byte that looks like a letter."""
        words = "\0".join(text for _, text in strings_in(self._file.content.values))
        names = (end for end in self._absent.names.ends - self._file.users.ends if len(end) >= _SHORTEST_QUOTE)
        return bool(self._quotes) or any(re.search(rf"{re.escape(end)}(?!\d)", words) for end in names if end in words)

    def is_staying(self, name: Any) -> bool | None:
        """True for the name of a staying episode, False for that of an absent one, and None for anything else."""
        if not isinstance(name, str):
            return None
        parts = _EXTENSION.sub("", name.replace("\\", "/")).split("/")
        # A file may be in other folders than the id has.
        ends = ["/".join(parts[start:]) for start in range(len(parts) if _EXTENSION.search(name) else 1)]
        for end in (name, *ends):
            if end in self._file.users.ends or end in self._absent.names.ends:
                return end in self._file.users.ends
        return None

    def cut(self, value: Any, under: str) -> Any:
        """The same object, where nothing is cut."""
        if isinstance(value, dict):
            keys = self._absent_keys(value, under)
            self.removed += [value[key] for key in keys]
            pairs = ((key, item) for key, item in value.items() if key not in keys and not self.quotes(key))
            members = {key: item if self.is_staying(key) else self._part(item, key, False) for key, item in pairs}
            is_same = len(members) == len(value) and all(item is value[key] for key, item in members.items())
            return value if is_same else {key: item for key, item in members.items() if item is not _CUT}
        if isinstance(value, list):
            items = [self._part(item, under, True) for item in value]
            is_same = all(item is before for item, before in zip(items, value, strict=True))
            return value if is_same else [item for item in items if item is not _CUT]
        return value

    def _part(self, value: Any, under: str, is_in_list: bool) -> Any:
        if isinstance(value, str):
            return _CUT if self.is_staying(value) is False or self.quotes(value) else value
        if isinstance(value, dict) or (isinstance(value, list) and is_in_list):
            fields = value if isinstance(value, dict) else {str(place): item for place, item in enumerate(value)}
            if (stays := self._stays(fields)) is False:
                self.removed.append(value)
                return _CUT
            if stays and is_in_list:  # elsewhere it may be a section, with others' entries inside
                return value
            quotes = any(self.quotes(item) for item in fields.values() if isinstance(item, str))
            if any(map(_EPISODE_FIELD.fullmatch, fields)):
                self.others.append(value)
            elif is_in_list and (quotes or self._is_unused_task(fields)):
                return _CUT
        return self.cut(value, under)

    def _stays(self, entry: Mapping[str, Any]) -> bool | None:
        """None if the entry belongs to no known episode. Its own name counts before any other that it mentions."""
        for value in (value for name, value in entry.items() if _EPISODE_FIELD.fullmatch(name)):
            if (number := _number(value)) in self._staying_numbers or number in self._absent_numbers:
                return number in self._staying_numbers
            if (stays := self.is_staying(value)) is not None:
                return stays
        return next((stays for stays in map(self.is_staying, entry.values()) if stays is not None), None)

    def _is_unused_task(self, entry: Mapping[str, Any]) -> bool:
        # A dataset that has lost no episode may have an identical file, and keeps its unused tasks.
        is_shared_with_whole_dataset = any(
            folder not in self._absent.names.numbers for folder in self._file.users.numbers
        )
        if self._listed is None or not self._absent_numbers or is_shared_with_whole_dataset:
            return False
        # Annotations and an episode's own list point at tasks too, and then its record has their texts.
        if any(text in self._absent.staying_texts or text in self._listed for _, text in strings_in(dict(entry))):
            return False
        columns = {name: self._file.values_of(name) for name in entry if _TASK_FIELD.fullmatch(name)}
        return any(used is not None and _number(entry[name]) not in used for name, used in columns.items())

    def _absent_keys(self, members: Mapping[str, Any], under: str) -> set[str]:
        keys = {key for key in members if self.is_staying(key) is False}
        if not self._file.users.folders.isdisjoint(members):
            folders = (key for key in members if key in self._absent.names.folders and isinstance(members[key], dict))
            keys |= {key for key in folders if key not in self._absent.staying_folders}
        # Numbers may as well be those of cameras or classes.
        if self._absent_numbers and all(key.isdecimal() for key in members) and "calib" not in self._file.name.lower():
            numbers = set(map(_number, members))
            if (
                "episode" in under.lower()
                or self._staying_numbers <= numbers <= self._staying_numbers | self._absent_numbers
            ):
                keys |= {key for key in members if _number(key) in self._absent_numbers}
        return keys


def _number(value: Any) -> float | None:
    try:
        return float(value[0] if isinstance(value, list) and len(value) == 1 else value)
    except (TypeError, ValueError, OverflowError):
        return None


@dataclass
class _Bytes:
    """A format that cannot be rewritten. `values` are its runs of text."""

    values: list[Any]

    def write(self, kept: list[Any]) -> bytes:
        return b""


@dataclass
class _Json:
    values: list[Any]
    is_lines: bool

    def write(self, kept: list[Any]) -> bytes:
        lines = (json.dumps(each, ensure_ascii=False) + "\n" for each in (kept if self.is_lines else [kept]))
        return "".join(lines).encode(errors="backslashreplace")


@dataclass
class _Rows:
    """A table, whose rows stay whole or go. `values` has the cells that can identify a row's episode."""

    values: list[Any]
    with_rows: Callable[[list[int]], bytes]

    def write(self, kept: list[Any]) -> bytes:
        unchanged = set(map(id, kept))
        return self.with_rows([number for number, row in enumerate(self.values) if id(row) in unchanged])


@dataclass
class _Lines:
    values: list[Any]
    encoding: str

    def without(self, is_absent: Callable[[str], bool]) -> list[str]:
        """A line takes along what is indented under it, and the item of a list that it is in."""
        lines, cut = self.values, set[int]()
        depths = [len(line) - len(line.lstrip()) for line in lines]
        for number in (number for number, line in enumerate(lines) if is_absent(line)):
            above = next((other for other in range(number, -1, -1) if depths[other] < depths[number]), number)
            first = above if lines[above].lstrip().startswith("- ") else number
            after = (other for other in range(number + 1, len(lines)) if depths[other] <= depths[first])
            cut.update(range(first, next(after, len(lines))))
        return [line for number, line in enumerate(lines) if number not in cut] if cut else lines

    def write(self, kept: list[Any]) -> bytes:
        return "".join(kept).encode(self.encoding, "surrogateescape")


def _read(name: str, data: bytes) -> _Bytes | _Json | _Rows | _Lines:
    suffix = PurePosixPath(name).suffix.lower()
    with suppress(pa.ArrowException, OSError, ValueError, csv.Error):  # it is then tried as the next format
        if data.startswith(b"PAR1"):
            return _parquet(data)
        if suffix in (".json", ".jsonl", ".ndjson"):
            values = jsontext.load_lenient(data)
            is_lines = suffix != ".json" or len(values) != 1
            return _Json(values if is_lines else values[0], is_lines)
    with suppress(ValueError, csv.Error):
        encoding = json.detect_encoding(data)
        if suffix != WRAPPER and "\0" not in (text := data.decode(encoding, "surrogateescape")):
            return _csv(text, encoding) if suffix in (".csv", ".tsv") else _Lines(text.splitlines(True), encoding)
    return _Bytes([run.decode(errors="ignore") for run in re.findall(rb"[^\0-\x1f]{6,}", data)])


def _parquet(data: bytes) -> _Rows:
    table = pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False)
    load_pandas_for(table.schema)
    identifying = [
        column.name
        for column in table.schema
        if "string" in str(column.type) or _EPISODE_FIELD.fullmatch(column.name) or _TASK_FIELD.fullmatch(column.name)
    ]

    def with_rows(numbers: list[int]) -> bytes:
        # By way of Python's values, since a column's dictionary would keep the texts of the other rows.
        rows = table.take(pa.array(numbers, pa.int64()))
        columns = [pa.array(each.to_pylist(), each.type) if "dictionary" in str(each.type) else each for each in rows]
        pq.write_table(pa.table(columns, schema=table.schema), out := io.BytesIO())
        return out.getvalue()

    return _Rows(table.select(identifying).to_pylist(), with_rows)


def _csv(text: str, encoding: str) -> _Rows:
    delimiter = max(",;\t", key=text.partition("\n")[0].count)
    rows = list(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter))

    def with_rows(numbers: list[int]) -> bytes:
        csv.writer(out := io.StringIO(), delimiter=delimiter).writerows(rows[number] for number in numbers)
        return out.getvalue().encode(encoding, "surrogateescape")

    # The first row is one like the others, since a file may have no header.
    header = [name.strip() for name in rows[0]] if rows else []
    return _Rows([dict(zip(header, row, strict=False)) for row in rows], with_rows)
