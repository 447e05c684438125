"""An episode's rows, cut out of the dataset's tables, with the texts of their tasks and subtasks.

A cut holds only the episode's own rows and the texts that they use. So its fingerprint stays the same when episodes or
tasks are added to the dataset.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from epireel.converters.api import ParquetFile, SourceError, SourcePath, hash_values, numbers, remembered
from epireel.converters.lerobot.episode_list import Entry, read_records, validated
from epireel.converters.lerobot.info import whole_number

TABLE, SUBTASKS = "rows.arrow", "subtasks.json"
_TASKS = b"tasks"


def cut_rows(
    files: tuple[SourcePath, ...],
    are_shared: bool,
    entry: Entry,
    tasks_file: SourcePath | None,
    out: Path,
    hash_of: Callable[[Any], None],
) -> None:
    if are_shared:
        table = pa.concat_tables([_rows_in(file, entry.number) for file in files])
    else:
        table = ParquetFile(files[0]).read()
    if len(table) != entry.length:
        raise SourceError(
            f"{' and '.join(map(str, files))} has {len(table):,} rows of episode {entry.number}, but {entry.where} "
            f"gives it {entry.length:,}."
        )
    validated(table, files[0])
    table = pa.table({name: _plain(table[name].combine_chunks()) for name in table.column_names})
    listed = remembered("tasks", tasks_file and tasks_file.version, lambda: read_texts(tasks_file, "task"))
    tasks = listed.by_index
    if listed.faults and (lost := _indexes_in(table, "task_index") - tasks.keys()):
        raise SourceError(f"The task {min(lost):g} of episode {entry.number} is unknown. {' '.join(listed.faults[:3])}")
    # GR00T's annotations point into the table of tasks too.
    pointers = [name for name in table.column_names if name == "task_index" or name.startswith("annotation.")]
    used = {index for name in pointers for index in _indexes_in(table, name)}
    used |= set(map(listed.indexes.get, listed_tasks(entry)))
    texts = json.dumps({index: tasks[index] for index in sorted(int(index) for index in used if index in tasks)})
    hash_of(texts.encode())
    for name in table.column_names:
        hash_of(json.dumps(name).encode())
        hash_values(table[name], hash_of)
    with pa.ipc.new_stream(str(out), table.schema.with_metadata({_TASKS: texts})) as writer:
        writer.write_table(table)


def read_rows(path: Path) -> tuple[pa.Table, dict[int, str]]:
    """What `cut_rows` wrote: the rows, and the tasks that they or their entry name."""
    table = pa.ipc.open_stream(pa.memory_map(str(path))).read_all()
    return table, {int(index): text for index, text in json.loads(table.schema.metadata[_TASKS]).items()}


def cut_subtasks(
    files: tuple[SourcePath, ...],
    are_shared: bool,
    number: int,
    subtasks_file: SourcePath,
    out: Path,
    hash_of: Callable[[Any], None],
) -> None:
    tables = [_rows_in(file, number) if are_shared else ParquetFile(file).read(["subtask_index"]) for file in files]
    used = {index for table in tables for index in _indexes_in(table, "subtask_index")}
    listed = remembered("subtasks", subtasks_file.version, lambda: read_texts(subtasks_file, "subtask")).by_index
    texts = json.dumps({int(index): listed[index] for index in sorted(used & listed.keys())}).encode()
    hash_of(texts)
    out.write_bytes(texts)


def read_subtasks(path: Path) -> dict[int, str]:
    return {int(index): text for index, text in json.loads(path.read_bytes()).items()}


def listed_tasks(entry: Entry) -> list[str]:
    tasks = entry.fields.get("tasks")
    return [str(task) for task in (tasks if isinstance(tasks, list) else [tasks]) if task is not None]


@dataclass(frozen=True)
class Texts:
    """The text of each task_index or subtask_index."""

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
    """LeRobot stores the text as a pandas index, under one of two names. Other writers use other names."""
    if name in row or "__index_level_0__" in row:
        text = row.get(name, row.get("__index_level_0__"))
        return None if text is None else str(text)
    others = [value for value in row.values() if isinstance(value, str)]
    return others[0] if len(others) == 1 else None


def _indexes_in(table: pa.Table, name: str) -> set[Any]:
    values = numbers(table[name]) if name in table.column_names else None
    return set() if values is None else set(np.unique(values).tolist())


def _rows_in(file: SourcePath, episode: int) -> pa.Table:
    return remembered("rows", file.version, lambda: ParquetFile(file)).rows_where("episode_index", episode)


def _plain(values: pa.Array) -> pa.Array:
    """Hugging Face's array types are plain lists, unless its library happens to be imported."""
    return values.storage if isinstance(values, pa.ExtensionArray) else values
