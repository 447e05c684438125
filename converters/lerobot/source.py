"""Finds LeRobot datasets, and makes a recording of each episode that was downloaded."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from epireel.converters.api import (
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
)
from epireel.converters.lerobot.clips import SharedVideo
from epireel.converters.lerobot.dataset import Dataset
from epireel.converters.lerobot.describe import Episode, EpisodeRecording, describe
from epireel.converters.lerobot.episode_list import Entry
from epireel.converters.lerobot.rows import SUBTASKS, TABLE, cut_rows, cut_subtasks, read_texts

_CACHED = "datasets--"
_MOST_FAULTS = 5
_OWN_MEMBERS = {"codebase_version", "data_path", "video_path"}


class LeRobot(Source):
    """LeRobot datasets of versions 2.0, 2.1 and 3.0, including GR00T's.

    It finds folders with `meta/info.json`. Ids are `lerobot/<dataset>/episode_000028`, where `<dataset>` is the name
    of the folder or Hub repository. On the Hub, a dataset is read at its version's tag. Export restores the original
    keys.

    - Streams: `observation.images.cam_high` becomes `cam_high`. Video packets, JPEGs and PNGs are copied.
      `"is_tactile": true` makes a tactile stream.
    - Depth, in millimetres: 16-bit pictures with `is_depth_map`, a `depth_unit`, or `depth` or `distance` in the key.
      Others have the kind `grey16`. In 12-bit video, no reading gives `depth_min`, not 0. Float images are rounded,
      and kept in the signal `<stream>_originals`.
    - `state` and `action`: from `observation.state` and `action`, named by `meta/modality.json` or `names`. If they
      are not float32, the columns `observation.state` and `raw_action` keep the exact values. Without those keys, a
      lone one in a usual spelling is taken, such as `state` or `actions`, and stays a column too. If there are several,
      the summary has the flags that choose. Datasets share a state space only if they name the same `robot_type` and
      the same values.
    - Columns: every other feature, with `raw_` in front if the store uses that name. `subtask_index` also gives the
      text column `subtask`.
    - Task: from each row's `task_index`. The catalog has the first.
    - Outcome: from `next.success`, if it exists.
    - Side files: `meta/`, the README and the licence. The dataset's statistics are kept, and never used.

    Row i shows frame i if an episode has as many frames as rows. Otherwise they are paired by time. For a shared
    video, the times in the episode list are checked against the file's length and keyframes. A row is marked bad for
    these reasons:

    - `<stream>_gap`, `<stream>_ended`: it has no frame.
    - `<stream>_lost`: its image is broken.
    - `doubtful_pairing:<stream>`: the picture may belong to another row. Frames and rows differ in number by over
      two, a shared video is longer or shorter than the list says, or two episodes claim the same frames. A note gives
      the cause. If the pictures fit, use `epireel label --dismiss`.

    Of a partial download, the episodes that are there convert. An episode with a missing file, a broken entry or a
    wrong length fails by name, and the others convert. When episodes are appended, the earlier ones are skipped.
    Wrong totals, splits and camera shapes are ignored. Sound and stray files are listed in the record's `not_kept`.

    Refused are version 1, Lance storage, a dataset without any of its videos, images that are only paths, colour
    images of over 8 bits, and path templates that leave the dataset or fit its files in two ways.

    This source is tested with four public datasets, and with image and depth features from generated ones only.
    """

    looks_for = "a dataset's own folder, with meta/info.json of version 2.0, 2.1 or 3.0"
    revisions = ("v3.0", "v2.1", "v2.0")  # LeRobot reads a dataset at its version's tag, not at main

    def find(self, folder: Folder) -> Iterable[Candidate | str]:
        if folder.partial or (found := _read_info(folder)) is None:
            return
        try:
            dataset, name = Dataset(folder, *found), _name_of(folder.path)
        finally:
            for own in ("meta", "data", "videos", "images"):
                folder.folders.pop(own, None)
        present = [entry for entry in dataset.entries if dataset.is_present(entry)]
        if not present:
            raise SourceError(
                f"{folder.path} lists {len(dataset.entries):,} episodes, but has no files of any of them."
            )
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

    def read_plainly(self, original: Original, paths: dict[str, Path]) -> PlainEpisode:
        from epireel.converters.lerobot import reference

        return reference.read(original, paths)

    def shared_files(self, originals: list[Original]) -> Iterable[SharedFile]:
        from epireel.converters.lerobot import reference

        return reference.shared_files(originals)

    def write_samples(self, folder: Path, seconds: float, size: tuple[int, int]) -> None:
        from epireel.converters.lerobot import sample

        sample.write_samples(folder, seconds, size)


def _read_info(folder: Folder) -> tuple[SourcePath, dict[str, Any]] | None:
    """Other programs have a meta/info.json too. One that cannot be read is reported if the layout is LeRobot's."""
    meta = folder.folders["meta"].listing() if "meta" in folder.folders else Folder(folder.path, {}, {})
    any_case = (file for name, file in meta.files.items() if name.lower() == "info.json")
    file = meta.files.get("info.json") or next(any_case, None)
    has_list = "episodes" in meta.folders or "episodes.jsonl" in meta.files
    try:
        content = read_json_object(file) if file else None
    except SourceError:
        if has_list:
            raise
        return None
    members = set(content or ())
    if file and content is not None and (has_list or _OWN_MEMBERS & members or {"features", "fps"} <= members):
        return file, content
    if "meta_data" in folder.folders and "info.json" in folder.folders["meta_data"].listing().files:
        raise SourceError(f"{folder.path} has LeRobot's format v1. epireel reads v2.0, v2.1 and v3.0.")
    return None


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
