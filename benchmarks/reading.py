"""Reading speed, mixing, memory and the quality of `seek`."""

import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import epireel
from epireel.schema.spans import Array
from support.shared import SHARED, load_script

from . import mixing, peers
from .footage import CAMERAS, EPISODE_ROWS, EPISODES, REACT_STREAMS
from .measure import Bench, cpu_of, one_core, probe, size_of

_PEERS = {"lerobot": "LeRobot", "lance": "Lance"}
_MOST_MB = (2 << 30) / 1e6 + 500
_seeds = itertools.count()


def karma_store(bench: Bench, profile: str) -> Path:
    return bench.store(bench.footage.karma("karma", EPISODES, EPISODE_ROWS), f"karma-{profile}", ["--profile", profile])


def _ms(*seconds: float) -> str:
    return ", ".join(f"{1000 * each:.4g} ms" for each in seconds)


class _Epochs:
    """Runs shuffled epochs, and keeps the last for its order and memory."""

    def __init__(self, store: Path, rows: int) -> None:
        self.store, self.rows = store, rows
        self.last: dict[str, Any] = {}

    def __call__(self) -> float:
        self.last = probe("epoch", self.store, self.rows, next(_seeds))
        return float(self.last["cpu"])

    def tell_memory(self, bench: Bench, name: str) -> None:
        tenths = self.last["memory"][1:9]
        bench.tell(
            f"peak memory, {name}, MB",
            self.last["peak"],
            f"{min(tenths):.0f} to {max(tenths):.0f} from 10% to 80%",
            most=_MOST_MB,
        )


def _peer_sides(read: Callable[..., float], datasets: dict[str, Path], rows: int) -> dict[str, Callable[[], float]]:
    return {kind: partial(read, root, rows, 16 if rows > 2 else 128, next(_seeds)) for kind, root in datasets.items()}


def _tell_peers(bench: Bench, what: str, times: dict[str, float], least: float | None) -> None:
    bench.tell(f"{what}, ms", 1000 * times["ours"])
    for kind, name in _PEERS.items():
        if kind in times:
            goal = least if kind == "lerobot" or least is None else 1
            bench.tell(f"{what} vs {name}", times[kind] / times["ours"], _ms(times["ours"], times[kind]), goal)


def shuffling(bench: Bench) -> None:
    datasets, store = peers.datasets(bench), karma_store(bench, "exact")
    drifting = bench.store(bench.footage.karma("karma-drift", EPISODES, EPISODE_ROWS, (29.6, 30.1, 30)), "drift")
    videos = bench.footage.karma("karma-2", 2, EPISODE_ROWS)
    single, sixteen = _Epochs(store, 1), _Epochs(store, 16)
    with one_core(), peers.random_reader() as read:
        sides = {"ours": single, "bare": lambda: probe("bare_loop", videos, "rgb") / (2 * EPISODE_ROWS)}
        times = bench.medians(sides | {"drift": _Epochs(drifting, 1)} | _peer_sides(read, datasets, 1))
        bench.tell(
            "shuffled, 1 row / bare PyAV loop", times["bare"] / times["ours"], _ms(times["ours"], times["bare"]), 0.7
        )
        bench.tell(
            "the same, with cameras at 29.6, 30.1 and 30 Hz", times["bare"] / times["drift"], _ms(times["drift"])
        )
        _tell_peers(bench, "shuffled exact, 1 row", times, 7)
        _tell_peers(
            bench, "shuffled exact, 16 rows", bench.medians({"ours": sixteen} | _peer_sides(read, datasets, 16)), 3
        )
    single.tell_memory(bench, "shuffled, 1 row")
    sixteen.tell_memory(bench, "shuffled, 16 rows")
    mixing.tell(bench, "1 row", store, single.last["order"], 64, least_gops=24, most_near=0.25)
    mixing.tell(bench, "1 row, 2 workers", store, probe("loader_order", store, 2), 64)


def seeking(bench: Bench) -> None:
    datasets, store = peers.datasets(bench), karma_store(bench, "seek")
    with one_core(), peers.random_reader() as read:
        for rows in (1, 2, 16):

            def ours(store: Path = store, rows: int = rows, count: int = 1200 // (rows + 2)) -> float:
                return float(probe("random_windows", store, rows, count, next(_seeds)))

            sides: dict[str, Callable[[], float]] = {"ours": ours}
            if rows == 1:
                sides["exact"] = partial(ours, karma_store(bench, "exact"), 1, 12)
            times = bench.medians(sides | _peer_sides(read, datasets, rows), times=2)
            _tell_peers(bench, f"random seek, {rows} row{'s' * (rows > 1)}", times, 3.5)
            if rows == 1:
                _tell_peers(bench, "random exact, 1 row", times | {"ours": times["exact"]}, None)
    original, ours_decoded = (
        _sampled(path, [f"camera_{name}" for name in CAMERAS]) for path in (karma_store(bench, "exact"), store)
    )
    bench.tell("seek PSNR, karma, dB", _psnr(ours_decoded, original))
    if datasets:
        dumped = bench.footage.root / "lerobot-frames.npy"
        peers.lerobot("dump", datasets["lerobot"], 23, EPISODE_ROWS, dumped)
        theirs = _psnr(np.load(dumped), original)
        bench.tell(
            "seek PSNR less LeRobot's, dB", _psnr(ours_decoded, original) - theirs, f"LeRobot {theirs:.2f} dB", 0
        )
        sizes = size_of(store), size_of(datasets["lerobot"])
        bench.tell(
            "seek size / LeRobot's", sizes[0] / sizes[1], f"{sizes[0] / 1e6:.0f} of {sizes[1] / 1e6:.0f} MB", most=1
        )


def react(bench: Bench) -> None:
    task = bench.footage.react()
    store = bench.store(task, "react")
    epochs = _Epochs(store, 16)
    sides: dict[str, Callable[[], float]] = {
        "shuffled": epochs,
        "random": lambda: probe("random_windows", store, 16, 16, next(_seeds)),
    }
    if (script := SHARED / "reference" / "react_video_dataset.py").exists():
        loader = load_script(script).ReactVideoDataset(task, tactile_latency=15)
        # Its cost grows in line with the window's place, so the middle one costs what a random one does on average.
        sides["loader"] = lambda: cpu_of(lambda: loader[len(loader) // 2])
    with one_core():
        times = bench.medians(sides)
    for name, least in (("random", 15), ("shuffled", 50)):
        bench.tell(f"React {name}, 16 rows, ms", 1000 * times[name])
        if "loader" in times:
            bench.tell(
                f"React {name}, 16 rows vs its loader",
                times["loader"] / times[name],
                _ms(times[name], times["loader"]),
                least,
            )
    epochs.tell_memory(bench, "shuffled React")
    mixing.tell(bench, "React, 16 rows", store, epochs.last["order"], 8, least_gops=6)


def react_quality(bench: Bench) -> None:
    """Real tactile footage is not at hand, so the samples' drawn gel stands in beside the clip."""
    from epireel.converters.react.sample import write_samples

    drawn = bench.footage.made("drawn", lambda folder: write_samples(folder, 5.0, (480, 640)))
    for name, source, streams in (
        ("4:4:4 views", bench.footage.react(), REACT_STREAMS[:3]),
        ("tactile streams holding the clip", bench.footage.react(), REACT_STREAMS[3:]),
        ("drawn tactile streams", drawn, REACT_STREAMS[3:]),
    ):
        exact = bench.store(source, "react" if source != drawn else "drawn")
        seek = bench.store(source, f"{exact.name}-seek", ["--profile", "seek"])
        bench.tell(f"seek PSNR, {name}, dB", _psnr(_sampled(seek, list(streams)), _sampled(exact, list(streams))))


def _sampled(store: Path, streams: list[str]) -> Array:
    episode = epireel.open(store)[0]
    return np.stack([episode[name][:EPISODE_ROWS:23] for name in streams], axis=1)


def _psnr(frames: Array, original: Array) -> float:
    error = np.mean(
        [np.mean((one.astype(np.float32) - other) ** 2) for one, other in zip(frames, original, strict=True)]
    )
    return float(10 * np.log10(255**2 / error))
