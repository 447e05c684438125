"""Run by LeRobot's own Python: its editing tools on a dataset, and what each decoder reads from each result."""

import sys
from pathlib import Path

import numpy as np
from lerobot.datasets.dataset_tools import delete_episodes, merge_datasets, split_dataset
from lerobot.datasets.lerobot_dataset import LeRobotDataset

dataset, out = LeRobotDataset("local/exported", root=sys.argv[1]), Path(sys.argv[2])
count = dataset.meta.total_episodes
delete_episodes(dataset, [0], out / "deleted")
split_dataset(dataset, {"first": [0], "rest": list(range(1, count))}, out / "split")
# A merge puts episodes into one file, and only such a file is cut by the other two.
merged = merge_datasets([dataset, dataset], "local/merged", out / "merged")
delete_episodes(merged, [0, 2 * count - 1], out / "merged and deleted")
split_dataset(merged, {"odd": list(range(1, 2 * count, 2))}, out / "merged and split")

for root in [file.parents[1] for file in out.rglob("meta/info.json")]:
    for backend in ("torchcodec", "pyav"):
        result = LeRobotDataset("local/edited", root=root, video_backend=backend, return_uint8=True)
        items = {row: result[row] for row in np.random.default_rng(0).permutation(len(result)).tolist()}
        loaded = {
            key: np.stack([items[row][key] for row in sorted(items)])
            for key in ("observation.state", *result.meta.video_keys)
        }
        loaded |= {key: loaded[key].transpose(0, 2, 3, 1) for key in result.meta.video_keys}
        np.savez(root / f"{backend}.npz", **loaded)
