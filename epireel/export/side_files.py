"""The other files of an imported dataset: its licence, its README, and what an export does not write in meta/.

A licence, notice or README is always copied, and so are settings such as a calibration. Any other file may describe
episodes or rows, so it is copied only if the whole dataset is exported unchanged. After a mapping, only the licence,
notice and README are still true.

A file keeps its path if all exported episodes have it, with the same content. Otherwise it goes to
meta/sources/<dataset>/, so that one dataset's licence is not mistaken for another's.
"""

import re
from collections import defaultdict
from contextlib import suppress
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from epireel.converters.writing.side_files import trimmed_for
from epireel.export.features import is_unsafe_path
from epireel.export.plan import Plan
from epireel.export.rows import original_numbers
from epireel.export.tasks import SUBTASK_INDEX
from epireel.readers.episode import Episode
from epireel.readers.store import Store
from epireel.schema import files, jsontext

_SOURCES = "meta/sources"
_LICENCE_OR_README = re.compile(r"(meta/(.*/)?)?(readme|licen[cs]e|notice)[^/]*", re.IGNORECASE)
_WRITTEN_BY_EXPORT = re.compile(
    r"meta/((info|stats|modality)\.json|(tasks|episodes|episodes_stats)\.(jsonl|parquet)|episodes/.*|epireel.*)",
    re.IGNORECASE,
)
_SUBTASKS = ("meta/subtasks.parquet", "meta/subtasks.jsonl")
_SETTINGS = (".json", ".yaml", ".yml", ".toml", ".xml", ".urdf", ".ini", ".cfg", ".txt", ".md")
_ABOUT_EPISODES = re.compile(rb'episode|task|stats|frame_index|"(index|mean|q01)"', re.IGNORECASE)


class _File(NamedTuple):
    name: str
    content: bytes


def copy_side_files(plan: Plan, root: Path) -> list[str]:
    """Returns what was left out."""
    imported = [number for number in plan.runs if plan.store.episode(number).record.features]
    if not imported:
        return []
    store = plan.store.where(np.isin(np.arange(len(plan.store)), imported))
    datasets, stale = _files_of(store), set[str]()
    is_whole = bool(plan.origin) and _is_whole_dataset(store, plan)
    for (name, content), folders in datasets.items():
        if name in _SUBTASKS and plan.features.subtasks.table:
            continue
        is_shared, is_setting = len(folders) == len(plan.runs), bool(plan.origin) and _is_setting(name, content)
        is_current = _LICENCE_OR_README.fullmatch(name) or (is_whole and is_shared) or is_setting
        if not content or not is_current:
            stale.add(name)
        elif is_shared:
            _write(root / name, content)
        else:
            for folder in dict.fromkeys(folders):
                plain = re.sub(r"^\.|[/\\\0]", "_", folder)
                _write(root / _SOURCES / plain / name.removeprefix("meta/"), content)
    left_out = (
        [f"files that may describe episodes or rows that are not exported: {', '.join(sorted(stale))}"] if stale else []
    )
    if stale.intersection(_SUBTASKS) and SUBTASK_INDEX in plan.features.columns:
        left_out.append("the texts of `subtask_index`. Run `epireel convert --repair` to add them to the store")
    return left_out


def _files_of(store: Store) -> dict[_File, list[str]]:
    """For each file, the dataset's name of each episode that has it. Text about other episodes is removed."""
    datasets = defaultdict[_File, list[str]](list)
    for part in store.by_store():
        # It reads the records of a dataset's other episodes, so it waits until a file needs it.
        trimmed = cache(partial(trimmed_for, part.storage, [episode.record for episode in part], own_folders=True))
        read = dict[tuple[str, str], _File]()
        for episode in part:
            for path, names in episode.record.side_files.items():
                for name in filter(_is_candidate, names):
                    if (path, name) not in read:
                        archive = trimmed().get(path)
                        content = files.unpack(archive, name, path) if archive else episode.side_file(name)
                        read[path, name] = _File(name, content)
                    datasets[read[path, name]].append(episode.row["source_folder"])
    return datasets


def _is_candidate(name: str) -> bool:
    is_needless = _WRITTEN_BY_EXPORT.fullmatch(name) or is_unsafe_path(name)
    return not is_needless and (name.startswith("meta/") or bool(_LICENCE_OR_README.fullmatch(name)))


def _is_whole_dataset(store: Store, plan: Plan) -> bool:
    """Whether every episode and row of one dataset is exported unchanged, with its original number."""
    for number, (episode, runs) in enumerate(zip(store, plan.runs.values(), strict=True)):
        original = original_numbers(episode, "episode_index")
        is_edited = episode.record.unshifted is not None or episode.row["task"] != episode.record.task
        if is_edited or runs != [(0, episode.frames)] or original is None or original[0] != number:
            return False
    return _listed_episodes(store.episode(0)) == len(store)


def _listed_episodes(episode: Episode) -> int:
    """How many episodes its dataset had. A removal shortens the stored list, but does not change the total."""
    listed = total = 0
    for name in (name for names in episode.record.side_files.values() for name in names):
        with suppress(ValueError, TypeError, OSError):
            if name.lower() == "meta/info.json" and isinstance(info := _parsed(episode.side_file(name)), dict):
                total = int(info.get("total_episodes", 0))
            elif name.lower() == "meta/episodes.jsonl":
                listed += len(jsontext.load_lenient(episode.side_file(name)))
            elif name.startswith("meta/episodes/") and name.endswith(".parquet"):
                listed += pq.read_metadata(pa.BufferReader(episode.side_file(name))).num_rows
    return max(listed, total)


def _is_setting(name: str, content: bytes) -> bool:
    """Whether the file is true for any choice of episodes. A JSON list is not, since it may have an item for each."""
    suffix = PurePosixPath(name).suffix.lower()
    # Without its zeros, UTF-16 reads as ASCII.
    if suffix not in _SETTINGS or _ABOUT_EPISODES.search(name.encode(errors="replace") + content.replace(b"\0", b"")):
        return False
    if suffix != ".json":
        return True
    return isinstance(members := _parsed(content), dict) and not any(key.isdigit() for key in members)


def _parsed(content: bytes) -> object:
    with suppress(ValueError):
        (value,) = jsontext.load_lenient(content)
        return value
    return None


def _write(path: Path, content: bytes) -> None:
    """Never overwrites, since a dataset may have been converted with two versions of a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    while path.exists():
        path = path.with_name(f"{path.stem}_{path.suffix}")
    path.write_bytes(content)
