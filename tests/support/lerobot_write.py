"""Run by LeRobot's own Python: ROOT EPISODES. Records a dataset with a feature of each kind, or adds to it."""

import sys
from pathlib import Path

import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset

HEIGHT, WIDTH = 64, 96
AXES = ["height", "width", "channels"]
COLOUR = {"shape": (HEIGHT, WIDTH, 3), "names": AXES}
DEPTH = {"shape": (HEIGHT, WIDTH, 1), "names": AXES}
FEATURES = {
    "observation.images.front": {"dtype": "video", **COLOUR},
    "observation.images.wrist": {"dtype": "image", **COLOUR},
    "observation.images.range": {"dtype": "video", **DEPTH, "info": {"is_depth_map": True}},
    "observation.images.range_mm": {"dtype": "image", **DEPTH, "info": {"is_depth_map": True}},
    "observation.images.range_m": {"dtype": "image", **DEPTH, "info": {"is_depth_map": True}},
    "observation.state": {"dtype": "float32", "shape": (3,), "names": {"motors": ["hip", "knee", "toe"]}},
    "action": {"dtype": "float64", "shape": (2,), "names": None},
    "observation.touch": {"dtype": "int16", "shape": (2, 3), "names": None},
    "remark": {"dtype": "string", "shape": (1,), "names": None},
    "next.done": {"dtype": "bool", "shape": (1,), "names": None},
}


def frame_of(episode, row, length):
    random = np.random.default_rng([episode, row])
    down, across = np.mgrid[:HEIGHT, :WIDTH]
    millimetres = 300 + 37 * row + 500 * episode + 11 * down + 7 * across
    return {
        "observation.images.front": np.dstack([2 * across + 5 * row, 3 * down, 0 * down + 50 * episode]).astype("u1"),
        "observation.images.wrist": random.integers(256, size=(HEIGHT, WIDTH, 3), dtype="u1"),
        "observation.images.range": millimetres[..., None].astype("f4") / 1000,
        "observation.images.range_mm": millimetres[..., None].astype("u2"),
        "observation.images.range_m": (millimetres[..., None] / 1000 + random.random() / 1000).astype("f4"),
        "observation.state": random.random(3, "f4"),
        "action": random.random(2),
        "observation.touch": random.integers(-99, 99, (2, 3), "i2"),
        "remark": f"row {row} of {episode}",
        "next.done": np.array([row == length - 1]),
        "task": "put it down" if episode % 2 and row > 4 else "pick it up",
    }


root = Path(sys.argv[1])
if root.exists():
    dataset = LeRobotDataset.resume("local/recorded", root)
else:
    dataset = LeRobotDataset.create("local/recorded", 30, FEATURES, root, robot_type="leg")
for episode in range(dataset.meta.total_episodes, int(sys.argv[2])):
    length = 9 + 2 * episode
    for row in range(length):
        dataset.add_frame(frame_of(episode, row, length))
    dataset.save_episode(parallel_encoding=False)
dataset.finalize()
