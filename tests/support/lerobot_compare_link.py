"""Run by LeRobot's own Python: EXPORT LINK HOW [KEY...]. Fails unless both give the same items.

The KEYs were encoded again for the export, so their pictures need only be near. Prints how many items it compared.
"""

import sys
import warnings

import numpy as np
import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from torchvision.transforms import v2

import epireel.integrations.lerobot  # noqa: F401


def assert_same(ours, theirs, near):
    assert ours.keys() == theirs.keys(), ours.keys() ^ theirs.keys()
    for key, value in theirs.items():
        if not isinstance(value, torch.Tensor):
            assert ours[key] == value, key
        elif key in near:
            assert (ours[key].dtype, ours[key].shape) == (value.dtype, value.shape), key
            levels = (ours[key].float() - value.float()).abs() * (255 if value.is_floating_point() else 1)
            # A neighbouring frame differs by 170 levels in a block of its number.
            assert levels.mean() < 4 and torch.nn.functional.avg_pool2d(levels.flatten(0, -3), 4).max() < 60, key
        else:
            np.testing.assert_array_equal(ours[key].numpy(), value.numpy(), key, strict=True)


def choices(meta):
    """Windows run past both ends, and one has a single row."""
    numeric = [key for key, feature in meta.features.items() if feature["dtype"] != "string"]
    rows = [[-2, 0, 3], [0], [1, -1, 1], [0, 1, 2, 40]]
    keys = [key for key in numeric if key not in ("timestamp", "index", "episode_index", "task_index")]

    def windows(turn):
        return {key: [row / meta.fps for row in rows[(n + turn) % len(rows)]] for n, key in enumerate(keys)}

    return [
        {},
        {"delta_timestamps": windows(0), "return_uint8": True, "image_transforms": v2.RandomHorizontalFlip(1.0)},
        {"delta_timestamps": windows(1), "depth_output_unit": "m", "episodes": [*range(meta.total_episodes)][::-2]},
    ]


def main(export, link, how, *near):
    warnings.filterwarnings("ignore", "The store's video")
    compared, meta = 0, LeRobotDataset("local/export", root=export).meta
    for number, options in enumerate(choices(meta)):
        # PyAV turns colours into RGB as epireel does. torchcodec's FFmpeg may round them in another way.
        ours, theirs = (LeRobotDataset("local/any", root, video_backend="pyav", **options) for root in (link, export))
        for name in ("num_frames", "num_episodes", "episodes", "fps", "absolute_to_relative_idx"):
            assert getattr(ours, name) == getattr(theirs, name), name
        order = np.random.default_rng(number).permutation(len(theirs))[:120].tolist()
        expected = theirs.__getitems__(order)
        assert_same(ours[-1], theirs[len(theirs) - 1], near)
        for item, wanted in zip(ours.__getitems__(order), expected, strict=True):
            assert_same(item, wanted, near)
        for context in ("fork", "spawn") if how == "workers" and number == 1 else ():
            workers = {"num_workers": 2 if context == "fork" else 1, "multiprocessing_context": context}
            batches = torch.utils.data.DataLoader(ours, 8, sampler=order, **workers)
            for batch, wanted in zip(batches, torch.utils.data.DataLoader(expected, 8), strict=True):
                assert_same(batch, wanted, near)
        compared += len(order)
    link_meta = LeRobotDataset("local/link", root=link).meta
    assert link_meta.shapes == meta.shapes
    assert all(link_meta.features[key].get("names") == each.get("names") for key, each in meta.features.items())
    for key in meta.stats.keys() - set(meta.camera_keys):
        np.testing.assert_equal(link_meta.stats[key], meta.stats[key], key)
    print(compared)


if __name__ == "__main__":
    main(*sys.argv[1:])
