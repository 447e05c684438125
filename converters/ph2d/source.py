"""Finds PH2D files, and their folder's entry in the metadata file."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from ...common.text import normal_name
from ...schema.errors import SourceError
from ..formats.inputs import read_json_object
from ..formats.paths import Folder, SourcePath
from ..writing.options import Options
from ..writing.spec import Candidate, EpisodeSpec, Recording

METADATA = "ph2d_metadata.json"
FILE = "episode.hdf5"
CAMERAS = {"image_left": "observation.image.left", "image_right": "observation.image.right"}


class SourceFinder:
    looks_for = "PH2D: processed_episode_*.hdf5 files"
    suffixes: tuple[str, ...] = (".hdf5", ".h5")

    def __init__(self) -> None:
        self._metadata: dict[str, dict[str, Any] | None] = {}

    def find(self, folder: Folder) -> Iterable[Candidate | str]:
        if METADATA in folder.files and not folder.partial:
            listed = (self._read_metadata(folder.place) or {}).get("per_task_attributes", {})
            if absent := [name for name in listed if name not in folder.folders]:
                yield f"{folder.files[METADATA]} lists folders that are not there: {', '.join(absent)}."
        files = [place for name, place in folder.files.items() if name.endswith(".hdf5")]
        for place in sorted(files, key=lambda place: (len(place.name), place.name)):
            if place.name.startswith("processed_episode_") or folder.partial or _may_be_episode(place):
                episode_id = f"ph2d/{folder.place.name}/{place.name.removesuffix('.hdf5')}"
                yield Candidate(episode_id, str(place), partial(self._prepare, place))

    def _read_metadata(self, root: SourcePath) -> dict[str, Any] | None:
        if str(root) not in self._metadata:
            content = read_json_object(root / METADATA)
            if content is not None:
                folders = content.get("per_task_attributes")
                if not isinstance(folders, dict) or not all(isinstance(entry, dict) for entry in folders.values()):
                    raise SourceError(f'{root / METADATA} must have "per_task_attributes", with an object a folder.')
                content["per_task_attributes"] = {normal_name(name): entry for name, entry in folders.items()}
            self._metadata[str(root)] = content
        return self._metadata[str(root)]

    def _prepare(self, place: SourcePath, options: Options) -> Recording:
        content = self._read_metadata(place.parent.parent)
        shared = content and {
            "folder": content["per_task_attributes"].get(place.parent.name),
            "metadata": content.get("metadata"),
        }
        shaped_by = {"folder": shared and shared["folder"]}
        return Recording(files={FILE: place}, shaped_by=shaped_by, describe=partial(_describe, place, shared))


def _may_be_episode(place: SourcePath) -> bool:
    """False only for a readable HDF5 file that is plainly something else."""
    if place.bucket:
        return True
    import h5py

    try:
        with h5py.File(place.path, "r", locking=False) as file:
            return any(name.startswith("observation.") for name in file)
    except OSError:
        return "episode" in place.name


def _describe(place: SourcePath, shared: dict[str, Any] | None, paths: dict[str, Path]) -> EpisodeSpec:
    from .describe import describe

    return describe(place, shared, paths[FILE])
