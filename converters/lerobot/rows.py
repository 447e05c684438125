"""An episode's rows out of the dataset's tables, with the texts of their tasks."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ..api import ParquetFile, SourceError, SourcePath, hash_values, numbers, read_json_objects, remembered
from .dataset import Entry, with_sound_text
from .info import number_in

TABLE = "rows.arrow"
_TASKS = b"tasks"


def read_tasks(file: SourcePath | None) -> dict[int, str]:
    """By task_index. In tasks.parquet the text is pandas' index, whose column has either of two names."""
    if file is None:
        return {}
    is_table = file.name.lower().endswith(".parquet")
    rows = with_sound_text(ParquetFile(file).read(), file).to_pylist() if is_table else read_json_objects(file)
    tasks: dict[int, str] = {}
    for row in rows or []:
        index, text = number_in(row.get("task_index")), row.get("task", row.get("__index_level_0__"))
        if not 0 <= index < 10**12 or index % 1 or text is None:
            raise SourceError(f"{file} has an entry without a task_index and a task: {row!r:.200}.")
        if tasks.setdefault(int(index), str(text)) != str(text):
            raise SourceError(f"{file} has two different tasks with the task_index {index:.0f}.")
    return tasks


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
    tasks, indexes = remembered("tasks", tasks_file and tasks_file.version, lambda: _both_ways(read_tasks(tasks_file)))
    # GR00T's annotations point into the table of tasks too.
    pointers = (
        numbers(table[name]) for name in table.column_names if name == "task_index" or name.startswith("annotation.")
    )
    used = {index for each in pointers if each is not None for index in np.unique(each).tolist()}
    used |= set(map(indexes.get, listed_tasks(entry)))
    texts = json.dumps({index: tasks[index] for index in sorted(int(index) for index in used if index in tasks)})
    hash_of(texts.encode())
    for name in table.column_names:
        hash_of(json.dumps(name).encode())
        hash_values(table[name], hash_of)
    with pa.ipc.new_file(str(out), table.schema.with_metadata({_TASKS: texts})) as writer:
        writer.write_table(table)


def read_rows(path: Path) -> tuple[pa.Table, dict[int, str]]:
    """What `cut_rows` wrote: the rows, and the tasks that they or their entry name."""
    table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
    return table, {int(index): text for index, text in json.loads(table.schema.metadata[_TASKS]).items()}


def _rows_in(file: SourcePath, episode: int) -> pa.Table:
    return remembered("rows", file.version, lambda: ParquetFile(file)).rows_where("episode_index", episode)


def _both_ways(tasks: dict[int, str]) -> tuple[dict[int, str], dict[str, int]]:
    return tasks, {text: index for index, text in tasks.items()}


def _plain(values: pa.Array) -> pa.Array:
    """Hugging Face's array types are plain lists, unless its library happens to be imported."""
    return values.storage if isinstance(values, pa.ExtensionArray) else values
