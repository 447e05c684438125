"""The tables that give a text for each task_index and subtask_index."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pyarrow as pa

from epireel.converters.api import ParquetFile, SourceError, SourcePath, read_json_objects
from epireel.converters.lerobot.info import whole_number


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
