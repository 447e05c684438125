"""Run by LeRobot's own Python, with a function's name and its arguments."""

import sys
from collections import defaultdict

import numpy as np
from lerobot.datasets.compute_stats import aggregate_stats
from lerobot.datasets.lerobot_dataset import LeRobotDataset


def opened(root, backend, **options):
    return LeRobotDataset("local/exported", root=root, video_backend=backend, return_uint8=True, **options)


def shuffled(rows):
    """Training reads at random, so every row is reached by a seek."""
    return np.random.default_rng(0).permutation(rows).tolist()


def save(root, out, backend, first_row):
    """What the loader gives for each row."""
    dataset = opened(root, backend)
    rows = range(int(first_row), len(dataset))
    items, loaded = {row: dataset[row] for row in shuffled(rows)}, defaultdict(list)
    for row in rows:
        for name, value in items[row].items():
            loaded[name].append(np.asarray(value.permute(1, 2, 0) if name in dataset.meta.camera_keys else value))
    names = [name for name in ("observation.state", *dataset.meta.video_keys) if name in dataset.features]
    ahead = {name: [0, 2 / dataset.fps] for name in names}
    windows = opened(root, backend, delta_timestamps=ahead, episodes=[dataset.meta.total_episodes - 1])
    window = {f"window/{name}": np.asarray(windows[len(windows) - 3][name]) for name in ahead}
    # It refuses statistics of the wrong shape.
    stats = {f"mean/{name}": figures["mean"] for name, figures in aggregate_stats([dataset.meta.stats]).items()}
    np.savez(out, **loaded, **window, **stats)


def compare(original_root, copy_root, backend):
    """Fails unless both read alike. Prints how many items it compared."""
    original, copy = opened(original_root, backend), opened(copy_root, backend)
    for name in ("features", "fps", "robot_type", "total_frames", "total_episodes", "camera_keys", "depth_keys"):
        np.testing.assert_equal(getattr(copy.meta, name), getattr(original.meta, name), name)
    assert copy.meta.tasks["task_index"].to_dict() == original.meta.tasks["task_index"].to_dict()
    for ours, theirs in zip(copy.meta.episodes, original.meta.episodes, strict=True):
        for name in ("tasks", "length", "dataset_from_index", "dataset_to_index"):
            assert ours[name] == theirs[name], name
    assert copy.meta.stats.keys() == original.meta.stats.keys()
    # A dataset that was cut out of another may still have that one's figures for these two.
    for name in original.meta.stats.keys() - {"episode_index", "index"}:
        figures = original.meta.stats[name]
        # LeRobot takes those of pictures from a sample, before they are encoded.
        leeway = 0.02 if name in original.meta.camera_keys else 0
        np.testing.assert_allclose(copy.meta.stats[name]["mean"], figures["mean"], 1e-3, leeway + 1e-6, err_msg=name)
    for row in shuffled(len(original)):
        ours, theirs = copy[row], original[row]
        assert ours.keys() == theirs.keys()
        for name, value in theirs.items():
            np.testing.assert_array_equal(np.asarray(ours[name]), np.asarray(value), f"{name}, row {row}", strict=True)
    print(len(original))


globals()[sys.argv[1]](*sys.argv[2:])
