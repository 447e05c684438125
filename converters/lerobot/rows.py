"""An episode's rows out of the dataset's tables, with the texts of their tasks."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from epireel.converters.api import ParquetFile, SourceError, SourcePath, hash_values, numbers, remembered
from epireel.converters.lerobot.episode_list import Entry, read_texts, with_sound_text

TABLE, SUBTASKS = "rows.arrow", "subtasks.json"
_TASKS = b"tasks"


def listed_tasks(entry: Entry) -> list[str]:
    tasks = entry.fields.get("tasks")
    return [str(task) for task in (tasks if isinstance(tasks, list) else [tasks]) if task is not None]


def cut_rows(
    files: tuple[SourcePath, ...],
    are_shared: bool,
    entry: Entry,
    tasks_file: SourcePath | None,
    out: Path,
    hash_of: Callable[[Any], None],
) -> None:
    table = (
        pa.concat_tables([_rows_in(file, entry.number) for file in files])
        if are_shared
        else ParquetFile(files[0]).read()
    )
    if len(table) != entry.length:
        raise SourceError(
            f"{' and '.join(map(str, files))} has {len(table):,} rows of episode {entry.number}, and {entry.where} "
            f"gives it {entry.length:,}."
        )
    with_sound_text(table, files[0])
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
    with pa.ipc.new_file(str(out), table.schema.with_metadata({_TASKS: texts})) as writer:
        writer.write_table(table)


def cut_subtasks(
    files: tuple[SourcePath, ...],
    are_shared: bool,
    number: int,
    subtasks_file: SourcePath,
    out: Path,
    hash_of: Callable[[Any], None],
) -> None:
    """The texts that the episode's rows name, so that others may be added to the table."""
    tables = [_rows_in(file, number) if are_shared else ParquetFile(file).read(["subtask_index"]) for file in files]
    used = {index for table in tables for index in _indexes_in(table, "subtask_index")}
    listed = remembered("subtasks", subtasks_file.version, lambda: read_texts(subtasks_file, "subtask")).by_index
    texts = json.dumps({int(index): listed[index] for index in sorted(used & listed.keys())}).encode()
    hash_of(texts)
    out.write_bytes(texts)


def read_subtasks(path: Path) -> dict[int, str]:
    return {int(index): text for index, text in json.loads(path.read_bytes()).items()}


def _indexes_in(table: pa.Table, name: str) -> set[Any]:
    values = numbers(table[name]) if name in table.column_names else None
    return set() if values is None else set(np.unique(values).tolist())


def read_rows(path: Path) -> tuple[pa.Table, dict[int, str]]:
    """What `cut_rows` wrote: the rows, and the tasks that they or their entry name."""
    table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
    return table, {int(index): text for index, text in json.loads(table.schema.metadata[_TASKS]).items()}


def _rows_in(file: SourcePath, episode: int) -> pa.Table:
    return remembered("rows", file.version, lambda: ParquetFile(file)).rows_where("episode_index", episode)


def _plain(values: pa.Array) -> pa.Array:
    """Hugging Face's array types are plain lists, unless its library happens to be imported."""
    return values.storage if isinstance(values, pa.ExtensionArray) else values
