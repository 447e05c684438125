"""Writes PH2D files as their producer does."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import cv2
import h5py
import numpy as np
from numpy.typing import NDArray

from epireel.converters.api import scene
from epireel.converters.ph2d.describe import CAMERAS, METADATA


def write_samples(root: Path, seconds: float, size: tuple[int, int]) -> None:
    folders = {"001-press-cube-human": "human_zed", "002-press-cube-h1": "h1_inspire"}
    times = np.arange(0, seconds, 1 / 30)
    action = np.zeros((len(times), 128), np.float32)
    action[:, [3, 7, 33, 37, 83, 87]] = 1
    action[:, 30:33] = [[0.35 - 0.05 * scene.lift(t), -0.15, -0.3 + 0.2 * scene.lift(t)] for t in times]
    action[:, 80:83] = [0.3, 0.2, -0.3]
    for number, (folder, embodiment) in enumerate(folders.items()):
        datasets = {
            name: padded_jpegs(scene.view(t, size, angle, number) for t in times)
            for name, angle in zip(CAMERAS.values(), (-0.15, 0.15), strict=True)
        }
        datasets |= {"observation.state": np.concatenate([action[:1], action[:-1]]), "action": action}
        attributes = {"description": "press the cube", "embodiment": embodiment, "sim": False}
        write_file(root / "ph2d" / folder / "processed_episode_0.hdf5", datasets, attributes)
    write_metadata(root / "ph2d", folders)


def padded_jpegs(frames: Iterable[NDArray[Any]]) -> NDArray[Any]:
    # RGB goes to a BGR encoder on purpose: that is the producer's swap.
    jpegs = [cv2.imencode(".jpg", frame, [cv2.IMWRITE_JPEG_QUALITY, 50])[1].ravel() for frame in frames]
    longest = max(map(len, jpegs))
    return np.stack([np.pad(jpeg, (0, longest - len(jpeg))) for jpeg in jpegs])


def write_file(path: Path, datasets: dict[str, NDArray[Any]], attributes: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.attrs.update(attributes)
        for name, values in datasets.items():
            file[name] = values


def write_metadata(root: Path, embodiments: dict[str, str]) -> None:
    folders = {name: {"task_type": "pressing", "embodiment_type": kind} for name, kind in embodiments.items()}
    content = {"metadata": {"task_types": ["pressing"], "cameras": {}}, "per_task_attributes": folders}
    (root / METADATA).write_text(json.dumps(content, indent=1))
