"""Compares converted RLDS datasets with what TensorFlow Datasets reads. No make target runs it.

    python tests/support/rlds_against_tfds.py OTHER_PYTHON SCRATCH [DATASET_FOLDER | features.json]...

OTHER_PYTHON has `tensorflow` and `tensorflow-datasets`. It writes a dataset with every kind of feature, and one of
random values for each features.json. Then it reads those and the given datasets.
"""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np

STEPS = 3


def every_kind(kinds):
    def tensor(shape, dtype, encoding="none"):
        return kinds.Tensor(shape=shape, dtype=dtype, encoding=encoding)

    observation = {
        "image": kinds.Image(shape=(24, 32, 3), encoding_format="jpeg"),
        "png": kinds.Image(shape=(24, 32, 3), encoding_format="png"),
        "grey": kinds.Image(shape=(24, 32, 1), encoding_format="png"),
        "depth": kinds.Image(shape=(24, 32, 1), dtype=np.uint16),
        "float_depth": kinds.Image(shape=(24, 32, 1), dtype=np.float32),
        "tensor_depth": tensor((24, 32), np.float32, "zlib"),
        "pixels": tensor((24, 32, 3), np.uint8, "zlib"),
        "state": tensor((5,), np.float64, "bytes"),
        "rounded": tensor((2, 3), np.float64),
        "half": tensor((3,), np.float16),
        "points": tensor((None, 3), np.float32, "zlib"),
        "grid": tensor((None, None), np.int16, "bytes"),
        "words": kinds.Sequence(kinds.Text()),
        "names": tensor((2,), np.str_),
        "nested": kinds.Sequence(kinds.Sequence(tensor((2,), np.int32))),
        "label": kinds.ClassLabel(num_classes=9),
    }
    action = {"world_vector": tensor((3,), np.float32), "open": np.bool_, "count": np.int64, "large": np.uint64}
    step = {"observation": observation, "action": action, "language_instruction": kinds.Text(), "is_last": np.bool_}
    metadata = {"path": kinds.Text(), "goal": kinds.Image(shape=(8, 8, 3)), "ids": tensor((None,), np.int32)}
    return kinds.FeaturesDict(
        {"steps": kinds.Dataset(step), "episode_metadata": metadata, "tags": observation["words"]}
    )


def drawn(kinds, feature, draw):
    if isinstance(feature, kinds.FeaturesDict):
        return {name: drawn(kinds, member, draw) for name, member in feature.items()}
    if isinstance(feature, kinds.Sequence):
        count = STEPS if isinstance(feature, kinds.Dataset) else draw.integers(1, 4)
        return [drawn(kinds, feature.feature, draw) for _ in range(count)]
    is_image, dtype = isinstance(feature, kinds.Image), np.dtype(feature.np_dtype)
    shape = [n or (16 if is_image else draw.integers(1, 5)) for n in feature.shape]  # a stream has one size
    if dtype.kind in "OUS":
        return np.array([f"wörd {n}" for n in draw.integers(99, size=shape).flat], object).reshape(shape)[()]
    if dtype.kind in "iu" and not isinstance(feature, kinds.ClassLabel):
        return draw.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)
    return np.asarray(draw.uniform(0, 2, shape) // (1 if dtype.kind == "b" else 1e-9) * 1e-9).astype(dtype)


def with_tensorflow(scratch, given):
    import tensorflow as tf
    import tensorflow_datasets as tfds

    def write(name, features):
        folder = scratch / name / "1.0.0"
        identity = tfds.core.DatasetIdentity(name, tfds.core.Version("1.0.0"), str(folder), name)
        folder.mkdir(parents=True)
        writer = tfds.core.SequentialWriter(tfds.core.DatasetInfo(builder=identity, features=features), 2)
        writer.initialize_splits(["train"])
        writer.add_examples({"train": [drawn(tfds.features, features, np.random.default_rng(n)) for n in range(3)]})
        writer.close_all()
        return folder

    def flat(value, key=""):
        if isinstance(value, dict):
            return {k: v for name, each in value.items() for k, v in flat(each, f"{key}/{name}".strip("/")).items()}
        return {key: value.to_list() if isinstance(value, tf.RaggedTensor) else value.numpy()}

    folders = [write("every_kind", every_kind(tfds.features))]
    for number, path in enumerate(given):
        is_dataset = path.is_dir()
        folders.append(path if is_dataset else write(f"d{number}", tfds.features.FeaturesDict.from_config(path.parent)))
    in_order = tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)
    for number, folder in enumerate(folders):
        builder, episodes = tfds.builder_from_directory(folder), {}
        for split in builder.info.splits:
            for index, episode in enumerate(builder.as_dataset(split, read_config=in_order)):
                steps = list(map(flat, episode.pop("steps")))
                episodes[f"rlds/{builder.name}/{split}/episode_{index:06d}"] = steps, flat(episode)
        (scratch / f"{number}.pickle").write_bytes(pickle.dumps((folder, episodes)))


def plain(value):
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    return list(map(plain, value)) if isinstance(value, list) else value.decode() if isinstance(value, bytes) else value


def compare(episode, steps, metadata):
    """Gives the largest difference in a JPEG's pixels, which TensorFlow decodes with a coarser DCT by default."""
    import cv2

    record, largest = episode.metadata, 0
    names = {key: name for name, key in record["original_keys"].items()}
    for key in steps[0]:
        name, theirs = key if key in episode.table.column_names else names[key], [step[key] for step in steps]
        if name not in record["streams"]:
            name = f"raw_{name}" if f"raw_{name}" in episode.table.column_names else name
            rows = episode.signals["source_rows"]  # it has the action of the last step, which is not valid
            ours = (rows if name in rows.column_names else episode.table)[name].to_pylist()
            assert ours == (plain(np.reshape(theirs, (len(steps), -1))) if name == "action" else plain(theirs)), key
        elif f"{name}_originals" in record["signals"]:
            for data, wanted in zip(episode.signal(f"{name}_originals")["bytes"].to_pylist(), theirs, strict=True):
                if data.startswith(b"\x89PNG"):
                    data = cv2.imdecode(np.frombuffer(data, np.uint8), -1)[..., [2, 1, 0, 3]].tobytes()
                assert data == wanted.tobytes(), key
        else:
            ours, theirs = np.atleast_3d(*episode[name][:]), np.atleast_3d(*theirs)
            difference = np.abs(np.array(ours, int) - theirs)
            assert record["streams"][name]["codec"] == "jpeg" or not difference.any(), key
            largest = max(largest, difference.max())
    large = episode.signal("episode_metadata").to_pylist()[0] if "episode_metadata" in record["signals"] else {}
    for key, theirs in metadata.items():
        ours = large.get(key, record["source_metadata"])
        for name in key.split("/") if key not in large else ():
            ours = ours[name]
        if isinstance(ours, bytes):
            ours = cv2.imdecode(np.frombuffer(ours, np.uint8), cv2.IMREAD_COLOR)[..., ::-1].tolist()
        assert ours == plain(theirs), key
    assert not record["not_kept"]
    return largest


def main(python, scratch, *given):
    import epireel

    environment = os.environ | {"NO_GCE_CHECK": "true", "TF_CPP_MIN_LOG_LEVEL": "3"}
    subprocess.run([python, "-P", __file__, "--tensorflow", scratch, *given], check=True, env=environment)
    for file in Path(scratch).glob("*.pickle"):
        folder, episodes = pickle.loads(file.read_bytes())
        epireel.convert(folder, out := file.with_suffix(".store"), recorded_fps=5, workers=1, progress=False)
        store = epireel.open(out)
        assert store.catalog["id"].to_pylist() == sorted(episodes)
        largest = max(compare(store[name], *values) for name, values in episodes.items())
        verify = [sys.executable, "-m", "epireel", "verify", out, "--deep", "--against", folder]
        report = subprocess.run(verify, capture_output=True, text=True).stdout
        assert "originals are safe to delete" in report, report
        print(f"{folder}: {len(episodes)} episodes are equal, and JPEGs within {largest} levels")


if __name__ == "__main__":
    if sys.argv[1] == "--tensorflow":
        with_tensorflow(Path(sys.argv[2]), list(map(Path, sys.argv[3:])))
    else:
        main(*sys.argv[1:])
