"""What else an imported dataset had: its licence and card, and the files of meta/ that an export does not write."""

import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from epireel.converters.writing.side_files import trimmed_for
from epireel.export.origin import original_numbers
from epireel.export.plan import Plan
from epireel.export.staging import leaves_folder
from epireel.readers.episode import Episode
from epireel.readers.store import Store
from epireel.schema import files, jsontext

_SOURCES = "meta/sources"
_CARD = re.compile(r"(meta/(.*/)?)?(readme|licen[cs]e|notice)[^/]*", re.IGNORECASE)
_WRITTEN_ANEW = re.compile(
    r"meta/((info|stats|modality)\.json|(tasks|episodes|episodes_stats)\.(jsonl|parquet)|episodes/.*|epireel.*)",
    re.IGNORECASE,
)
_SUBTASKS = ("meta/subtasks.parquet", "meta/subtasks.jsonl")
_SETTINGS = (".json", ".yaml", ".yml", ".toml", ".xml", ".urdf", ".ini", ".cfg", ".txt", ".md")
_OF_ROWS = re.compile(rb'episode|task|stats|frame_index|"(index|mean|q01)"', re.IGNORECASE)


class _File(NamedTuple):
    name: str
    content: bytes


def copy_side_files(store: Store, plan: Plan, root: Path) -> list[str]:
    """A file that all the episodes have keeps its place, and the others go by dataset. Gives what was left out."""
    if not plan.origin:
        return []
    store = store.where(np.isin(np.arange(len(store)), list(plan.segments)))
    holders, stale = _files_of(store), set[str]()
    is_whole = _is_whole_dataset(store, plan)
    for (name, content), folders in holders.items():
        if _WRITTEN_ANEW.fullmatch(name) or (name in _SUBTASKS and plan.features.subtasks.table):
            continue
        is_shared = len(folders) == len(store)
        if not content or not (_CARD.fullmatch(name) or (is_whole and is_shared) or _is_setting(name, content)):
            stale.add(name)
        elif is_shared:
            _write(root / name, content)
        else:
            for folder in dict.fromkeys(folders):
                plain = re.sub(r"^\.|[/\\\0]", "_", folder)
                _write(root / _SOURCES / plain / name.removeprefix("meta/"), content)
    told = [f"files that may describe other episodes or rows than these: {', '.join(sorted(stale))}"] if stale else []
    if stale.intersection(_SUBTASKS) and "subtask_index" in plan.features.columns:
        told.append("the texts of `subtask_index`. `epireel convert --repair` brings them into an older store")
    return told


def _files_of(store: Store) -> dict[_File, list[str]]:
    """For each episode that has the file, its dataset's name. What is said of the store's other episodes is cut out."""
    holders = defaultdict[_File, list[str]](list)
    for part in store.by_store():
        trimmed, read = trimmed_for(part.storage, [data.record for data in part]), dict[tuple[str, str], _File]()
        for data in part:
            for path, names in data.record.side_files.items():
                for name in filter(_may_go_out, names):
                    if (path, name) not in read:
                        own = files.unpack(trimmed[path], name, path) if path in trimmed else data.side_file(name)
                        read[path, name] = _File(name, own)
                    holders[read[path, name]].append(data.row["source_folder"])
    return holders


def _may_go_out(name: str) -> bool:
    is_needless = name.startswith("meta/episodes/") or leaves_folder(name)
    return not is_needless and (name.startswith("meta/") or bool(_CARD.fullmatch(name)))


def _is_whole_dataset(store: Store, plan: Plan) -> bool:
    """Whether every episode and row of one dataset goes out as it came, under the number that it had."""
    for number, (data, runs) in enumerate(zip(store, plan.segments.values(), strict=True)):
        own = original_numbers(data, "episode_index")
        is_edited = data.record.unshifted is not None or data.row["task"] != data.record.task
        if is_edited or runs != [(0, data.frames)] or own is None or own[0] != number:
            return False
    return _listed_episodes(store.episode(0)) == len(store)


def _listed_episodes(data: Episode) -> int:
    """How many its dataset had. A removal shortens the list that the store keeps, and leaves the total."""
    listed = total = 0
    for name in (name for names in data.record.side_files.values() for name in names):
        with suppress(ValueError, TypeError, OSError):
            if name.lower() == "meta/info.json" and isinstance(info := _parsed(data.side_file(name)), dict):
                total = int(info.get("total_episodes", 0))
            elif name.lower() == "meta/episodes.jsonl":
                listed += len(jsontext.load_edited(data.side_file(name)))
            elif name.startswith("meta/episodes/") and name.endswith(".parquet"):
                listed += pq.read_metadata(pa.BufferReader(data.side_file(name))).num_rows
    return max(listed, total)


def _is_setting(name: str, content: bytes) -> bool:
    """Such as a calibration, which holds for any choice of episodes. A list may be of episodes without saying so."""
    suffix = PurePosixPath(name).suffix.lower()
    # Without its zeros, UTF-16 reads as ASCII.
    if suffix not in _SETTINGS or _OF_ROWS.search(name.encode(errors="replace") + content.replace(b"\0", b"")):
        return False
    if suffix != ".json":
        return True
    return isinstance(members := _parsed(content), dict) and not any(key.isdigit() for key in members)


def _parsed(content: bytes) -> object:
    with suppress(ValueError):
        (value,) = jsontext.load_edited(content)
        return value
    return None


def _write(path: Path, content: bytes) -> None:
    """A dataset may have been converted with two versions of a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    while path.exists():
        path = path.with_name(f"{path.stem}_{path.suffix}")
    path.write_bytes(content)
