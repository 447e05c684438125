"""Run by LeRobot's own Python: DATASET OUT.npz BACKEND [FIRST_ROW]. Saves what its loader gives for each row."""

import sys
from collections import defaultdict

import numpy as np
from lerobot.datasets.compute_stats import aggregate_stats
from lerobot.datasets.lerobot_dataset import LeRobotDataset

root, out, backend = sys.argv[1:4]
dataset = LeRobotDataset("local/exported", root=root, video_backend=backend, return_uint8=True)
rows = np.arange(int(sys.argv[4]) if sys.argv[4:] else 0, len(dataset))
# Training reads at random, so every row is reached by a seek.
items = {row: dataset[row] for row in np.random.default_rng(0).permutation(rows).tolist()}
loaded = defaultdict(list)
for row in rows.tolist():
    for name, value in items[row].items():
        loaded[name].append(np.asarray(value.permute(1, 2, 0) if name in dataset.meta.video_keys else value))

ahead = {name: [0, 2 / dataset.fps] for name in ("observation.state", *dataset.meta.video_keys)}
last_episode = dataset.meta.total_episodes - 1
windows = LeRobotDataset(
    "local/exported",
    root=root,
    video_backend=backend,
    return_uint8=True,
    delta_timestamps=ahead,
    episodes=[last_episode],
)
window = {f"window/{name}": np.asarray(windows[len(windows) - 3][name]) for name in ahead}
# It refuses statistics of the wrong shape.
stats = {f"mean/{name}": figures["mean"] for name, figures in aggregate_stats([dataset.meta.stats]).items()}
np.savez(out, **loaded, **window, **stats)
