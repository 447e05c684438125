"""Run by the Python of a LeRobot that reads version 2.1: ROOT OUT. Saves what its loader gives for each row."""

import sys
from collections import defaultdict

import numpy as np

try:
    from lerobot.common.datasets.lerobot_dataset import LeRobotDataset  # where openpi's commit has it
except ModuleNotFoundError:
    from lerobot.datasets.lerobot_dataset import LeRobotDataset


def as_bytes(pictures):
    return (255 * pictures).round().byte().numpy()


root, out = sys.argv[1:]
dataset, loaded = LeRobotDataset("local/exported", root=root), defaultdict(list)
items = {row: dataset[row] for row in np.random.default_rng(0).permutation(len(dataset)).tolist()}
for row in range(len(dataset)):
    for name, value in items[row].items():
        loaded[name].append(
            as_bytes(value).transpose(1, 2, 0) if name in dataset.meta.camera_keys else np.asarray(value)
        )
ahead = {name: [0, 2 / dataset.fps] for name in ("observation.state", *dataset.meta.video_keys)}
window = LeRobotDataset("local/exported", root=root, delta_timestamps=ahead)[len(dataset) - 3]
loaded |= {f"window/{name}": as_bytes(window[name]) for name in dataset.meta.video_keys}
loaded["window/observation.state"] = window["observation.state"].numpy()
np.savez(out, **loaded, **{f"mean/{name}": figures["mean"] for name, figures in dataset.meta.stats.items()})
