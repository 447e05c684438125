"""Writes an RLDS dataset as TensorFlow Datasets does, with a shard for each of two splits."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from epireel.converters.api import scene
from epireel.converters.rlds.dataset import FEATURES, INFO
from epireel.converters.rlds.shards import framed

_FPS = 10
_CLASSES = "tensorflow_datasets.core.features"

Steps = Mapping[str, Any]
"""By key, a value for each step: an array, texts or JPEGs."""


def write_samples(folder: Path, seconds: float, size: tuple[int, int]) -> None:
    times = np.arange(0, seconds, 1 / _FPS)
    poses = np.array([[0.35 - 0.05 * up, 0.1 * up, 0.2 * up, up] for up in map(scene.lift, times)], np.float32)

    def episode(cube: int) -> Steps:
        pictures = (scene.view(t, size, cube=cube)[..., ::-1] for t in times)
        state = poses + np.float32(0.01 * cube)
        return {
            "observation/image": [cv2.imencode(".jpg", picture)[1].tobytes() for picture in pictures],
            "observation/state": state,
            "action": np.diff(state, axis=0, append=state[-1:]),
            "language_instruction": ["press the cube"] * len(times),
            "is_first": times == times[0],
            "is_last": times == times[-1],
        }

    splits = {"train": [[episode(0), episode(1)]], "val": [[episode(2)]]}
    write_dataset(folder / "rlds" / "press_cube" / "0.1.0", "press_cube", splits)


def write_dataset(folder: Path, name: str, splits: Mapping[str, list[list[Steps]]]) -> None:
    """`splits` has the episodes of each shard."""
    folder.mkdir(parents=True)
    listed = []
    for split, shards in splits.items():
        for number, episodes in enumerate(shards):
            with (folder / f"{name}-{split}.tfrecord-{number:05d}-of-{len(shards):05d}").open("wb") as file:
                file.writelines(framed(_example(steps)) for steps in episodes)
        listed.append({"name": split, "shardLengths": [str(len(episodes)) for episodes in shards]})
    info = {"name": name, "version": folder.name, "fileFormat": "tfrecord", "splits": listed}
    sequence = {"feature": _features(episodes[0]), "length": "-1"}
    steps = {"pythonClassName": f"{_CLASSES}.dataset_feature.Dataset", "sequence": sequence}
    (folder / INFO).write_text(json.dumps(info, indent=2))
    (folder / FEATURES).write_text(json.dumps(_dictionary({"steps": steps}), indent=2))


def _dictionary(features: dict[str, Any]) -> dict[str, Any]:
    return {"pythonClassName": f"{_CLASSES}.features_dict.FeaturesDict", "featuresDict": {"features": features}}


def _features(steps: Steps) -> dict[str, Any]:
    features = {key: _feature(values[0]) for key, values in steps.items() if "/" not in key}
    for group in sorted({key.partition("/")[0] for key in steps if "/" in key}):
        own = {key.partition("/")[2]: values for key, values in steps.items() if key.startswith(f"{group}/")}
        features[group] = _features(own)
    return _dictionary(features)


def _feature(value: Any) -> dict[str, Any]:
    if isinstance(value, str):
        return {"pythonClassName": f"{_CLASSES}.text_feature.Text", "text": {}}
    is_image = isinstance(value, bytes)
    array = cv2.imdecode(np.frombuffer(value, np.uint8), cv2.IMREAD_COLOR) if is_image else value
    content = {"shape": {"dimensions": list(map(str, array.shape))}, "dtype": array.dtype.name}
    if is_image:
        return {"pythonClassName": f"{_CLASSES}.image_feature.Image", "image": content | {"encodingFormat": "jpeg"}}
    return {"pythonClassName": f"{_CLASSES}.tensor_feature.Tensor", "tensor": content | {"encoding": "none"}}


def _example(steps: Steps) -> bytes:
    entries = (_field(1, [f"steps/{key}".encode()]) + _field(2, [_list(values)]) for key, values in steps.items())
    return _field(1, [_field(1, entries)])


def _list(values: Any) -> bytes:
    if not isinstance(values, np.ndarray):
        return _field(1, [_field(1, (each.encode() if isinstance(each, str) else each for each in values))])
    # A flag is an integer of one byte.
    return _field(3 if values.dtype == bool else 2, [_field(1, [values.tobytes()])])


def _field(number: int, contents: Iterable[bytes]) -> bytes:
    return b"".join(_varint(number << 3 | 2) + _varint(len(content)) + content for content in contents)


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
