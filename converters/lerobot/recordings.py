"""A recording for each episode of a dataset that was downloaded."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from epireel.converters.api import Candidate, Folder, Part, Recording, SourceError, SourcePath
from epireel.converters.lerobot.clips import SharedVideo
from epireel.converters.lerobot.dataset import Dataset
from epireel.converters.lerobot.describe import Episode, EpisodeRecording, describe
from epireel.converters.lerobot.episode_list import Entry
from epireel.converters.lerobot.rows import SUBTASKS, TABLE, cut_rows, cut_subtasks, read_texts

_CACHED = "datasets--"
_MOST_FAULTS = 5


def candidates(folder: Folder, info_file: SourcePath, info: dict[str, Any]) -> Iterator[Candidate | str]:
    try:
        dataset, name = Dataset(folder, info_file, info), _name_of(folder.path)
    finally:
        for own in ("meta", "data", "videos", "images"):
            folder.folders.pop(own, None)
    present = [entry for entry in dataset.entries if dataset.is_present(entry)]
    if not present:
        raise SourceError(f"{folder.path} lists {len(dataset.entries):,} episodes, but has no files of any of them.")
    dataset.require_videos()
    if absent := len(dataset.entries) - len(present):
        yield f"{folder.path}: {absent:,} of its {len(dataset.entries):,} episodes are absent."
    texts = read_texts(dataset.tasks_file, "task")
    yield from (*texts.faults[:_MOST_FAULTS], *read_texts(dataset.subtasks_file, "subtask").faults[:_MOST_FAULTS])
    tasks = hashlib.sha256(json.dumps(texts.by_index).encode()).hexdigest()
    preparers = {entry.number: partial(_prepare, dataset, name, tasks, entry) for entry in present}
    preparers |= {number: partial(_refuse, cause) for number, cause in dataset.list.broken.items()}
    if dataset.lacks_entries:
        for number, table in dataset.unlisted.items():
            cause = (
                f"{table} has rows of episode {number}, which the episode list lacks. Add its entry. To leave it "
                'out instead, set "total_episodes" in meta/info.json to the number of entries.'
            )
            preparers[number] = partial(_refuse, cause)
    elif dataset.unlisted:
        yield (
            f"{folder.path}: its tables have rows of episodes that neither the list nor info.json counts, such as "
            f"{min(dataset.unlisted)}. Those are left out."
        )
    for number, prepare in sorted(preparers.items()):
        yield Candidate(f"{name}/episode_{number:06d}", folder.path / f"episode_{number:06d}", prepare)
    if faults := dataset.faults:
        raise SourceError(f"{' '.join(faults[:_MOST_FAULTS])} Episodes in the damaged parts are not converted.")


def _name_of(root: SourcePath) -> str:
    """The repository's name in a Hugging Face cache or URL, else the folder's."""
    repository = root.parent.parent.name
    if root.parent.name == "snapshots" and repository.startswith(_CACHED):
        return repository.rpartition("--")[2]
    return root.name.partition("@")[0] if str(root).startswith("hf://") else root.name


def _refuse(cause: str, options: Mapping[str, Any]) -> Recording:
    raise SourceError(cause)


def _prepare(dataset: Dataset, name: str, tasks: str, entry: Entry, options: Mapping[str, Any]) -> Recording:
    info, tables = dataset.info, dataset.tables_of(entry)
    rows = Part(tables, partial(cut_rows, tables, dataset.shares_tables, entry, dataset.tasks_file), tasks)
    files, parts, shared = {}, {TABLE: rows}, {}
    for key in dataset.cameras:
        video, file = dataset.video_of(entry, key), f"{key}.mp4"
        if isinstance(video, SharedVideo):
            parts[file], shared[key] = video.part(entry.number), video
        else:
            files[file] = video
    if dataset.subtasks_file:
        cut = partial(cut_subtasks, tables, dataset.shares_tables, entry.number, dataset.subtasks_file)
        parts[SUBTASKS] = Part((), cut, dataset.subtasks_file.version[1:])
    episode = Episode(name, info, entry, dataset.shares_tables, shared)
    recording = EpisodeRecording(
        episode=episode,
        files=files,
        parts=parts,
        side_files=dataset.side_files,
        shaped_by={
            "info": info.stable_fields,
            "features": info.features,
            "modality": info.modality,
            "episode": entry.stable_fields,
        },
        describe=partial(describe, episode),
        ignored=dataset.strays,
        source_folder=name,
    )
    return replace(recording, formerly=_as_listed(recording, dataset))


def _as_listed(recording: EpisodeRecording, dataset: Dataset) -> Recording | None:
    """With only the videos that LeRobot itself finds, uncorrected clips and no subtasks, or None if that is the same.

    Stored fingerprints may have been made so.
    """
    episode = recording.episode
    standard = {f"{key}.mp4": key for key, names in dataset.cameras.items() if names.is_standard}
    files = {name: file for name, file in recording.files.items() if name in standard}
    parts = {TABLE: recording.parts[TABLE]} | {
        name: episode.shared_videos[key].as_listed(episode.entry.number)
        for name, key in standard.items()
        if key in episode.shared_videos
    }
    is_same = (files, parts) == (recording.files, recording.parts)
    return None if is_same else replace(recording, files=files, parts=parts)
