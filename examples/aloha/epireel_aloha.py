"""A source plug-in for ALOHA's HDF5 episodes. `pip install examples/aloha`, and `epireel convert` takes them."""

from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import h5py

from epireel.converters import api

STATE, ACTION, IMAGES = "observations/qpos", "action", "observations/images"
JOINTS = ("waist", "shoulder", "elbow", "forearm_roll", "wrist_angle", "wrist_rotate", "gripper")
NAMES = [f"{side}_{joint}" for side in ("left", "right") for joint in JOINTS]


class Aloha(api.Source):
    looks_for = f"*.hdf5 files with /{STATE}"
    options = (api.Option("aloha_fps", 50.0, "The rate of the recordings, which their files do not say."),)

    def find(self, folder: api.Folder) -> Iterable[api.Candidate]:
        for name, file in folder.files.items():
            if name.endswith(".hdf5") and is_aloha(file):
                yield api.Candidate(f"{folder.path.name}/{name.removesuffix('.hdf5')}", file, partial(prepare, file))


def is_aloha(file: api.SourcePath) -> bool:
    try:
        with file.open() as opened, h5py.File(opened, "r") as content:
            return STATE in content
    except OSError:
        return False


def prepare(file: api.SourcePath, options: Mapping[str, Any]) -> api.Recording:
    fps = options["aloha_fps"]
    return api.Recording(files={"episode.hdf5": file}, shaped_by={"fps": fps}, describe=partial(describe, fps))


def describe(fps: float, paths: dict[str, Path]) -> api.EpisodeSpec:
    # The file closes with its last dataset, which the streams hold until they are written.
    file = h5py.File(paths["episode.hdf5"], "r", locking=False)
    if ACTION not in file:
        raise api.SourceError(f"{paths['episode.hdf5']} has no /{ACTION}.")
    state, action, cameras = file[STATE][()], file[ACTION][()], file.get(IMAGES, {})
    paths_inside: list[str] = []
    file.visit(paths_inside.append)
    rest = [path for path in paths_inside if isinstance(file[path], h5py.Dataset) and path not in (STATE, ACTION)]
    rest = [path for path in rest if not path.startswith(f"{IMAGES}/") and path != "compress_len"]
    columns = [path for path in rest if file[path].shape[:1] == (len(state),) and file[path].ndim <= 2]
    return api.EpisodeSpec(
        fps=fps,
        streams={api.slug(name): stream(name, dataset, fps) for name, dataset in cameras.items()},
        state=state,
        state_vector=api.Vector("aloha/joints", NAMES) if state.shape[-1] == len(NAMES) else None,
        action=action,
        action_vector=api.Vector("aloha/joint-targets", NAMES) if action.shape[-1] == len(NAMES) else None,
        columns={api.slug(path.removeprefix("observations/")): file[path][()] for path in columns},
        embodiment="aloha",
        is_robot=True,
        sim=bool(file.attrs.get("sim", False)),
        not_kept=[path for path in rest if path not in columns],
        source_metadata=dict(file.attrs),
    )


def stream(name: str, dataset: h5py.Dataset, fps: float) -> api.StreamSpec:
    if dataset.ndim == 4:
        return api.StreamSpec(api.PixelFrames(name, dataset.shape, dataset.__getitem__))
    # The recorder gives RGB arrays to OpenCV's BGR encoder, and pads each JPEG with zeros.
    return api.StreamSpec(api.ImageFrames(name, len(dataset), lambda row: dataset[row].tobytes(), fps, channels="bgr"))
