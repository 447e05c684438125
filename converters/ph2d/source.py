"""Finds PH2D files, and their folder's entry in the metadata file."""

import unicodedata
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from epireel.converters.api import (
    Candidate,
    Folder,
    Original,
    PlainEpisode,
    Recording,
    SharedFile,
    Source,
    SourceError,
    SourcePath,
    hdf5,
    read_json_object,
)
from epireel.converters.ph2d.describe import FILE, METADATA, describe

_FILE_PREFIX = "processed_episode_"


class PH2D(Source):
    """Head-camera demonstrations by people and humanoid robots, as in `RogerQi/PH2D` (MIT).

    It finds `processed_episode_*.hdf5`, and any other `*.hdf5` with `observation.*` datasets. Each file is one
    episode, with the id `ph2d/<folder>/<file stem>`. Row i of every dataset is the same moment, so datasets of
    pictures, state and action that differ in length are refused. The files have no clock: the rate is 30 fps, or 50
    for `sim_aloha`.

    - Streams: `image_left` and `image_right`, whichever exist. The record's `decisions["duplicate_cameras"]` says
      whether they are the same. JPEGs are copied without their padding. They have red and blue swapped, so a chunk
      looks wrong in a video player, and right in epireel. Raw `(T, 3, H, W)` pixels are taken too.
    - `state` and `action`: 128 values each, with their names in the record. People and robots share one state space,
      and `sim_aloha` has its own. A person's state is only the action of the row before.
    - Columns: the other numeric datasets at the root that have a value for each row, up to 4,096 numbers a row and
      4 GiB in all. The rest is listed in the record's `not_kept`. Links to other files are not followed.
    - Task: the attribute `description`. The outcome is always `success`.
    - `is_robot`: false if the embodiment contains `human`. The embodiment in `ph2d_metadata.json` counts before the
      file's own. A missing or different entry there gives a note.
    - Side file: `ph2d_metadata.json`, from the folder above the episode's.

    A row is marked bad for these reasons:

    - `<stream>_lost`: its JPEG is empty, cut off, damaged or of another size. The row shows the nearest good frame.
    - `state_not_finite`, `action_not_finite`: a value is NaN or infinite.

    This source has no options. It follows the producer's code, and is tested with generated recordings only.
    """

    looks_for = "processed_episode_*.hdf5 files"
    is_sampled_unasked = True

    def __init__(self) -> None:
        self._metadata: dict[str, tuple[SourcePath, dict[str, Any] | None]] = {}

    def find(self, folder: Folder) -> Iterable[Candidate | str]:
        if METADATA in map(str.lower, folder.files) and not folder.partial:
            _, content = self._read_metadata(folder.path)
            listed = content["per_task_attributes"] if content else {}
            if absent := [name for name in listed if name not in folder.folders]:
                yield f"{folder.path / METADATA} lists folders that are not there: {', '.join(absent)}."
        files = [location for name, location in folder.files.items() if name.lower().endswith(".hdf5")]
        found = {each: _is_episode(each) for each in sorted(files, key=lambda each: (len(each.name), each.name))}
        # An unreadable file is claimed if it is among episodes, so that it is reported.
        takes_unreadable = None in found.values() and (any(found.values()) or _is_in_dataset(folder.path))
        for location, is_episode in found.items():
            if is_episode or (is_episode is None and takes_unreadable):
                name = f"{folder.path.name}/{location.name[: -len('.hdf5')]}"
                yield Candidate(name, location, partial(self._prepare, location))

    def read_plainly(self, original: Original, paths: dict[str, Path]) -> PlainEpisode:
        from epireel.converters.ph2d import reference

        return reference.read(original, paths)

    def shared_files(self, originals: list[Original]) -> list[SharedFile]:
        from epireel.converters.ph2d import reference

        return reference.shared_files(originals)

    def write_samples(self, folder: Path, seconds: float, size: tuple[int, int]) -> None:
        from epireel.converters.ph2d import sample

        sample.write_samples(folder, seconds, size)

    def _read_metadata(self, root: SourcePath) -> tuple[SourcePath, dict[str, Any] | None]:
        """The metadata file, and its content if it exists."""
        if str(root) not in self._metadata:
            content = read_json_object(file := (root / METADATA).in_any_case())
            if content is not None:
                folders = content.get("per_task_attributes")
                if not isinstance(folders, dict) or not all(isinstance(entry, dict) for entry in folders.values()):
                    raise SourceError(f'{file} must have "per_task_attributes", with an object for each folder.')
                content["per_task_attributes"] = {
                    unicodedata.normalize("NFC", name): entry for name, entry in folders.items()
                }
            self._metadata[str(root)] = file, content
        return self._metadata[str(root)]

    def _prepare(self, location: SourcePath, options: Mapping[str, Any]) -> Recording:
        file, content = self._read_metadata(location.parent.parent)
        entry = content and content["per_task_attributes"].get(location.parent.name)
        metadata = content and {"folder": entry, "metadata": content.get("metadata")}
        return Recording(
            files={FILE: location},
            side_files={METADATA: file} if content else {},
            shaped_by={"folder": entry},
            describe=partial(describe, location, metadata),
        )


def _is_episode(file: SourcePath) -> bool | None:
    """None if it cannot be read."""
    if file.name.startswith(_FILE_PREFIX):
        return True
    with suppress(SourceError), hdf5.opened(file) as content:
        return any(str(name).startswith("observation.") for name in content)
    return None


def _is_in_dataset(folder: SourcePath) -> bool:
    with suppress(SourceError):  # a folder above SRC may be closed to us
        if any(name.startswith(_FILE_PREFIX) for name in folder.listing().files):
            return True
        return METADATA in map(str.lower, folder.parent.listing().files)
    return False
