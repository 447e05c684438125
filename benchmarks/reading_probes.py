"""Measurements of reading that need a fresh process. Ours and the limit take short turns in it."""

import multiprocessing
import os
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

import epireel

from . import limit

BATCH = 64
REACT_COLUMNS = ["sensor_left_pose", "sensor_right_pose"]
_TURNS = 40
_LIMIT_FRAMES_A_TURN = 250


def windows_of(path: str, rows: str, **options: Any) -> tuple[Any, list[str]]:
    """Of every camera and tactile stream, and two vectors. Also gives those streams."""
    store = epireel.open(path)
    streams = [name for name, key in store[0].metadata["keys"].items() if key["kind"] in ("rgb", "tactile")]
    columns = REACT_COLUMNS if len(store.select(source="react")) else ["state", "action"]
    return store.windows(int(rows), keys=[*streams, *columns], **options), streams


def _arrays(path: str, streams: list[str]) -> dict[str, list[Path]]:
    rows = epireel.open(path).catalog.to_pylist()
    return {row["id"]: [Path(path, row["arrays"], stream) for stream in streams] for row in rows}


def random_windows(
    path: str, rows: str, count: str, with_limit: str, seed: str, seek_copy: str | None = None
) -> dict[str, float]:
    """CPU seconds a window, in batches as a DataLoader asks for them, after a warm-up that meets every episode."""
    warnings.simplefilter("ignore")
    windows, streams = windows_of(path, rows, step=1, seek_copy=seek_copy)
    arrays, random = _arrays(path, streams), np.random.default_rng(int(seed))
    bare = limit.RandomFrames([array for each in arrays.values() for array in each]) if with_limit else None
    size = min(max(1, BATCH // int(rows)), int(count))
    warm_up = np.linspace(0, len(windows) - 1, max(2 * len(arrays), size), dtype=int).tolist()
    for first in range(0, len(warm_up), size):
        windows.__getitems__(warm_up[first : first + size])
    times, batches = {"ours": 0.0, "limit": 0.0}, int(count) // size
    for _ in range(batches):
        numbers, began = random.integers(len(windows), size=size).tolist(), time.process_time()
        places = [(sample["episode"], sample["frame_start"]) for sample in windows.__getitems__(numbers)]
        times["ours"] += (middle := time.process_time()) - began
        for episode, start in places if bare else ():
            for array in arrays[episode]:
                bare.read(array, start, int(rows))
        times["limit"] += time.process_time() - middle
    return {name: seconds / (batches * size) for name, seconds in times.items()}


def epoch(path: str, rows: str, seed: str, form: str = "samples", with_limit: str = "") -> dict[str, Any]:
    """A whole shuffled epoch, the filling of its buffer included. Times are seconds a window.

    The limit shares the process, so it is for one core, where no thread of ours runs meanwhile.
    """
    import psutil

    windows, streams = windows_of(path, rows)
    shuffled = windows.loader(BATCH, int(seed)) if form == "loader" else windows.shuffled(int(seed))
    arrays = _arrays(path, streams).values() if with_limit else ()
    files = [file for each in arrays for array in each for file in limit.chunk_files(array)]
    bare, bare_cpu, bare_wall, turns = limit.in_order(files), 0.0, 0.0, 0
    order, memory, process = [], [], psutil.Process()
    cpu, wall = time.process_time(), time.perf_counter()
    for item in shuffled:
        places = item["episode"], item["frame_start"]
        order += zip(places[0], places[1].tolist(), strict=True) if form == "loader" else [places]
        if len(order) * _TURNS > turns * len(windows):
            turns += 1
            memory.append(process.memory_info().rss / 1e6)
            began = time.process_time(), time.perf_counter()
            for _ in islice(bare, _LIMIT_FRAMES_A_TURN if with_limit else 0):
                pass
            bare_cpu, bare_wall = bare_cpu + time.process_time() - began[0], bare_wall + time.perf_counter() - began[1]
    return {
        "cpu": (time.process_time() - cpu - bare_cpu) / len(order),
        "wall": (time.perf_counter() - wall - bare_wall) / len(order),
        "limit": bare_cpu / (turns * _LIMIT_FRAMES_A_TURN) * len(streams) * int(rows),
        "order": order,
        "memory": memory,
    }


def bare_decoders(path: str, count: str) -> float:
    """Wall seconds a row, when that many processes each decode in order and keep nothing."""
    streams = windows_of(path, "1")[1]
    files = [file for each in _arrays(path, streams).values() for array in each for file in limit.chunk_files(array)]
    starts = np.linspace(0, len(files), int(count), endpoint=False, dtype=int)
    with ProcessPoolExecutor(int(count), multiprocessing.get_context("fork")) as pool:
        return len(streams) / sum(pool.map(limit.frames_a_second, [files[n:] + files[:n] for n in starts]))


def in_processes(path: str, threads: str) -> dict[str, float]:
    """CPU seconds a row in this process and in all, and the most memory of all, with shared pages counted once."""
    import psutil

    windows, own = windows_of(path, "1")[0], psutil.Process()
    batches = windows.shuffled(0, batch_size=BATCH, batched=True, threads=int(threads))
    began, peak, processes = time.process_time(), 0.0, 0
    for number, _ in enumerate(batches):
        if number % 40 == 20:
            paused, family = time.process_time(), [own, *own.children()]
            peak, processes = max(peak, sum(each.memory_full_info().pss for each in family) / 1e6), len(family) - 1
            began += time.process_time() - paused
    here, theirs = time.process_time() - began, sum(os.times()[2:4])
    return {"own": here / len(windows), "all": (here + theirs) / len(windows), "peak": peak, "processes": processes}


def small_order(path: str, form: str) -> list[tuple[str, int]]:
    """At size=(224, 224)."""
    windows = windows_of(path, "1", size=(224, 224))[0]
    if form == "samples":
        return [(sample["episode"], sample["frame_start"]) for sample in windows.shuffled(0)]
    batches = windows.shuffled(0, batch_size=BATCH, batched=True)
    return [place for batch in batches for place in zip(batch["episode"], batch["frame_start"].tolist(), strict=True)]


def through_loader(path: str, workers: str) -> dict[str, Any]:
    """An epoch of single rows through torch's DataLoader and its collation."""
    from torch.utils.data import DataLoader

    loader = DataLoader(windows_of(path, "1")[0].shuffled(0, batch_size=BATCH), BATCH, num_workers=int(workers))
    began = time.perf_counter()
    order = [place for batch in loader for place in zip(batch["episode"], batch["frame_start"].tolist(), strict=True)]
    return {"wall": (time.perf_counter() - began) / len(order), "order": order}
