"""Finds LeRobot datasets, and makes a recording of each episode that was downloaded."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..api import (
    Candidate,
    Folder,
    Original,
    Part,
    PlainEpisode,
    Recording,
    SharedFile,
    Source,
    SourceError,
    SourcePath,
    read_json_object,
    video_part,
)
from .dataset import Dataset, Entry
from .describe import Episode, describe
from .rows import SUBTASKS, TABLE, cut_rows, cut_subtasks
from .texts import read_texts

_CACHED = "datasets--"
_LONGEST_NAME = 256
_MOST_FAULTS = 5


class LeRobot(Source):
    looks_for = "a dataset's own folder, with meta/info.json of version 2.0, 2.1 or 3.0"

    def find(self, folder: Folder) -> Iterable[Candidate | str]:
        _leave_older_snapshots(folder)
        if folder.partial or (found := _read_info(folder)) is None:
            return
        try:
            dataset, name = Dataset(folder, *found), _name_of(folder.path)
        finally:
            for own in ("meta", "data", "videos", "images"):
                folder.folders.pop(own, None)
        present = [entry for entry in dataset.entries if dataset.is_present(entry)]
        if not present:
            raise SourceError(f"{folder.path} lists {len(dataset.entries):,} episodes, and has the files of none.")
        if absent := len(dataset.entries) - len(present):
            yield f"{folder.path}: {absent:,} of its {len(dataset.entries):,} episodes are absent."
        texts = read_texts(dataset.tasks_file, "task")
        yield from (*texts.faults[:_MOST_FAULTS], *read_texts(dataset.subtasks_file, "subtask").faults[:_MOST_FAULTS])
        tasks = hashlib.sha256(json.dumps(texts.by_index).encode()).hexdigest()
        for entry in present:
            episode = f"episode_{entry.number:06d}"
            yield Candidate(f"{name}/{episode}", folder.path / episode, partial(_prepare, dataset, name, tasks, entry))

    def read_plainly(self, original: Original, paths: dict[str, Path]) -> PlainEpisode:
        from . import plain

        return plain.read(original, paths)

    def shared_files(self, originals: list[Original]) -> Iterable[SharedFile]:
        from . import plain_meta

        return plain_meta.shared_files(originals)

    def write_samples(self, folder: Path, seconds: float, size: tuple[int, int]) -> None:
        from . import sample

        sample.write_samples(folder, seconds, size)


def _read_info(folder: Folder) -> tuple[SourcePath, dict[str, Any]] | None:
    """Other programs have a meta/info.json too. One that cannot be read is reported if the layout is LeRobot's."""
    meta = folder.folders["meta"].listing() if "meta" in folder.folders else Folder(folder.path, {}, {})
    file = meta.files.get("info.json") or next(
        (f for name, f in meta.files.items() if name.lower() == "info.json"), None
    )
    try:
        content = file and read_json_object(file)
    except SourceError:
        if "episodes" in meta.folders or "episodes.jsonl" in meta.files:
            raise
        return None
    if file and content and "codebase_version" in content:
        return file, content
    if "meta_data" in folder.folders and "info.json" in folder.folders["meta_data"].listing().files:
        raise SourceError(f"{folder.path} is of LeRobot's format v1, and epireel takes v2.0, v2.1 and v3.0.")
    return None


def _name_of(root: SourcePath) -> str:
    """The repository's name in a Hugging Face cache or URL, else the folder's."""
    repository = root.parent.parent.name
    if root.parent.name == "snapshots" and repository.startswith(_CACHED):
        return repository.rpartition("--")[2]
    return root.name.partition("@")[0] if str(root).startswith("hf://") else root.name


def _leave_older_snapshots(folder: Folder) -> None:
    """A cache may hold several revisions of a dataset, which would get the same ids. That of `main` counts."""
    if folder.path.name == "snapshots" and folder.path.parent.name.startswith(_CACHED):
        current = ""
        if main := (folder.path.parent / "refs").listing().files.get("main"):
            with suppress(OSError), main.open() as opened:
                current = opened.read(_LONGEST_NAME).decode(errors="replace").strip()
        for name in [name for name in folder.folders if name != current] if current in folder.folders else []:
            del folder.folders[name]


def _prepare(dataset: Dataset, name: str, tasks: str, entry: Entry, options: Mapping[str, Any]) -> Recording:
    info, tables = dataset.info, dataset.tables_of(entry)
    cut = partial(cut_rows, tables, info.shares_files, entry, dataset.tasks_file)
    files, parts, lengths_s = {}, {TABLE: Part(tables, cut, tasks)}, {}
    for key in dataset.cameras:
        file = dataset.required(dataset.video_name(entry, key))
        if info.shares_files:
            start, stop, last = dataset.times_of(entry, key)
            parts[f"{key}.mp4"], lengths_s[key] = video_part(file, start, stop, key, last), stop - start
        else:
            files[f"{key}.mp4"] = file
    recording = Recording(
        files=files,
        parts=parts,
        side_files=dataset.side_files,
        shaped_by={
            "info": info.lasting,
            "features": info.features,
            "modality": info.modality,
            "episode": entry.lasting,
        },
        describe=partial(describe, Episode(name, info, entry, lengths_s)),
        ignored=dataset.strays,
        source_folder=name,
    )
    if dataset.subtasks_file is None:
        return recording
    cut = partial(cut_subtasks, tables, info.shares_files, entry.number, dataset.subtasks_file)
    subtasks = Part((), cut, dataset.subtasks_file.version[1:])
    return replace(recording, parts=parts | {SUBTASKS: subtasks}, formerly=recording)
