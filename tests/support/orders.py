"""Programs that pass `rank` and call `set_epoch`, and the order that each gets."""

import hashlib
import json
from itertools import islice, product, zip_longest
from types import SimpleNamespace
from unittest import mock

from epireel.readers.training import shuffled as module

IMAGE = {"image": ["camera_left", "tactile_left", "image_left"], "frame_index": "frame_index"}
WINDOWS = {
    "rows": {"length": 1, "keys": ["frame_index"]},
    "pictures": {"length": 2, "step": 3, "keys": IMAGE},
    "small pictures": {"length": 1, "step": 4, "keys": IMAGE, "offsets": {"image": [-3, 0]}, "size": (8, 8)},
}
# seed, memory, world_size, workers, batch_size, weights, epoch, start
PROGRAMS = [
    (0, 2 << 30, 1, 1, None, None, 0, 0),
    (1, 2 << 20, 1, 1, None, None, 3, 13),
    (2, 3 << 20, 2, 2, None, None, 1, 0),
    (3, 3 << 20, 3, 2, 8, None, 2, 24),
    (2**40, 20 << 20, 2, 3, 5, None, 7, 20),
    (4, 3 << 20, 1, 1, None, {"react": 1, "karma": 2, "ph2d": 0.5}, 0, 0),
    (5, 3 << 20, 2, 2, 4, {"karma": 1, "react": 0, "ph2d": 3}, 4, 12),
]


def place(sample):
    return sample["episode"], sample["frame_start"]


def as_worker(worker, workers, seed=0):
    info = SimpleNamespace(id=worker, num_workers=workers, seed=seed + worker)
    return mock.patch.object(module, "loader_worker", return_value=info)


def loaded(shuffled, workers=1, batch_size=1):
    """The batches in the order in which a DataLoader takes them from its workers. test_torch.py uses a real one."""
    batches = []
    for worker in range(workers):
        with as_worker(worker, workers):
            samples = iter(shuffled)
        batches.append(list(iter(lambda samples=samples: list(islice(samples, batch_size)), [])))
    return [batch for turn in zip_longest(*batches) for batch in turn if batch]


def orders(store):
    found = {}
    for (name, options), program in product(WINDOWS.items(), PROGRAMS):
        seed, memory, world_size, workers, batch_size, weights, epoch, start = program
        for rank in range(world_size):
            shuffled = store.windows(**options).shuffled(
                seed, memory=memory, rank=rank, world_size=world_size, batch_size=batch_size, weights=weights
            )
            shuffled.set_epoch(epoch, start)
            length = len(shuffled)
            order = [place(sample) for batch in loaded(shuffled, workers, batch_size or 1) for sample in batch]
            found[f"{name}, seed {seed}, rank {rank}"] = [
                length,
                hashlib.sha256(json.dumps(order).encode()).hexdigest(),
            ]
    return found
