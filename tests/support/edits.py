"""Small stores to edit."""

import numpy as np
import pyarrow.parquet as pq

import epireel

ROWS = 40
IDS = ["lab/a", "lab/b", "lab/c"]


def add(path, episode_id, rows=ROWS, fps=10, seed=0, overwrite=False, **labels):
    """Row i of the state is (i, seed), and of the pictures has the level 5 i."""
    frames = np.broadcast_to(5 * np.arange(rows, dtype=np.uint8)[:, None, None, None], (rows, 16, 16, 3))
    state = np.c_[np.arange(rows), np.full(rows, seed)]
    with epireel.writer(path, overwrite=overwrite, progress=False) as writer:
        return writer.add(episode_id, fps=fps, streams={"front": frames}, state=state, action=state + 1, **labels)


def small_store(path):
    for seed, (episode_id, outcome) in enumerate(zip(IDS, ["success", "failure", None], strict=True)):
        add(path, episode_id, seed=seed, outcome=outcome)
    return path


def column(path, name):
    return epireel.open(path).catalog[name].to_pylist()


def bad_rows(path, episode_id="lab/a"):
    return np.flatnonzero(epireel.open(path)[episode_id]["bad"]).tolist()


def plain_table(path, number=0):
    return pq.read_table(path / pq.read_table(path / "episodes.parquet")["table"][number].as_py())


def double(episode):
    return 2 * episode["state"][:, 0]
