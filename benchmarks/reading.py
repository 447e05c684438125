"""Reading speed, beside the limit and each peer; mixing and memory."""

import itertools
import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from support.shared import SHARED, load_script

from . import mixing, peers, subjects
from .measure import Bench, cpu_of, one_core, probe, run
from .subjects import Subject

_MOST_MB = (2 << 30) / 1e6 + 500
_FRAMES_A_ROUND = 1152
_seeds = itertools.count()
_Sides = dict[str, Callable[[], float]]


def _ms(*seconds: float) -> str:
    return ", ".join(f"{1000 * each:.4g} ms" for each in seconds)


def _rows(count: int) -> str:
    return f"{count} row{'s' * (count > 1)}"


def _tell_against(bench: Bench, what: str, times: dict[str, float], goals: dict[str, float]) -> None:
    ours = times["ours"]
    bench.tell(f"{what}, ms", 1000 * ours)
    for name, theirs in times.items():
        if name != "ours":
            label = f"{what} / the limit" if name == "limit" else f"{what} vs {name}"
            bench.tell(label, theirs / ours, _ms(ours, theirs), goals.get(name))


def _limit_beside(ours: Callable[[], dict[str, Any]], key: str) -> _Sides:
    """One probe times both."""
    last: dict[str, Any] = {}
    return {"ours": lambda: last.update(ours()) or last[key], "limit": lambda: last["limit"]}


def _seeded(call: Callable[..., Any], *arguments: object) -> Callable[[], Any]:
    return lambda: call(*arguments, next(_seeds))


def _random(
    subject: Subject, what: str, store: Path, datasets: dict[str, Path], goals: dict[int, dict[str, float]]
) -> None:
    with one_core(), peers.asking() as ask:
        for rows, its_goals in goals.items():
            count = _FRAMES_A_ROUND // (subject.cameras * rows)
            sides = _limit_beside(_seeded(probe, "random_windows", store, rows, 2 * count, "with the limit"), "ours")
            sides |= {name: _seeded(ask, "random", root, rows, count) for name, root in datasets.items()}
            times = subject.bench.medians(sides)
            _tell_against(subject.bench, f"{subject.name}, {what}, {_rows(rows)}", times, its_goals)


def same_packets(bench: Bench) -> None:
    goals = {1: {"LeRobot": 1.4, "limit": 0.95}, 16: {"LeRobot": 1.2, "limit": 0.95}}
    for subject in [subjects.karma(bench), subjects.real(bench)] if peers.HAS_LEROBOT else [subjects.real(bench)]:
        _random(subject, "random, LeRobot's packets", subject.imported(), subject.peers(), goals)


def training_copy(bench: Bench) -> None:
    goals = {1: {"LeRobot": 10, "small LeRobot": 2}, 16: {"LeRobot": 12, "small LeRobot": 2}}
    for subject in (subjects.karma(bench), subjects.real(bench)):
        store, datasets = subject.store("seek", is_small=True), subject.peers() | subject.small_peers()
        _random(subject, "random, seek at 224", store, datasets, goals)


def seeking(bench: Bench) -> None:
    karma = subjects.karma(bench)
    _random(karma, "random, seek", karma.store("seek"), karma.peers(), {rows: {"LeRobot": 3} for rows in (1, 2, 16)})
    with one_core():
        times = probe("random_windows", karma.store(), 1, 24, "", 0)
    bench.tell("karma, random, exact, 1 row, ms", 1000 * times["ours"])


class _Epochs:
    """Runs shuffled epochs, and keeps the last for its order and memory."""

    def __init__(self, store: Path, rows: int, form: str = "samples", with_limit: bool = False) -> None:
        self._arguments = store, rows, form, "1" if with_limit else ""
        self.last: dict[str, Any] = {}

    def __call__(self) -> dict[str, Any]:
        store, rows, *rest = self._arguments
        usage = run(sys.executable, "-m", "benchmarks.probes", "epoch", store, rows, next(_seeds), *rest)
        self.last = json.loads(usage.output) | {"peak": usage.peak_mb}
        return self.last

    def tell_memory(self, bench: Bench, name: str) -> None:
        steady = self.last["memory"][4:32]
        detail = f"{min(steady):.0f} to {max(steady):.0f} from 10% to 80%"
        bench.tell(f"peak memory, {name}, MB", self.last["peak"], detail, most=_MOST_MB)


def shuffling(bench: Bench) -> None:
    karma = subjects.karma(bench)
    for subject, rows in ((karma, 1), (karma, 16), (subjects.real(bench), 1)):
        epochs, datasets = _Epochs(subject.store(), rows, with_limit=True), subject.peers()
        what, count = f"{subject.name}, shuffled, {_rows(rows)}", 2 * _FRAMES_A_ROUND // (subject.cameras * rows)
        with one_core(), peers.asking() as ask:
            sides = _limit_beside(epochs, "cpu")
            sides |= {name: _seeded(ask, "random", root, rows, count) for name, root in datasets.items()}
            if datasets:
                sides["LeRobot streaming"] = partial(ask, "streaming", datasets["LeRobot"], rows, count)
            _tell_against(bench, what, bench.medians(sides), {"limit": 0.9} if rows == 1 else {})
        epochs.tell_memory(bench, what)
        if rows == 1:
            mixing.tell(bench, what, subject.store(), epochs.last["order"], 64)


def batches(bench: Bench) -> None:
    """In wall time, as a training loop gets them."""
    for subject in (subjects.karma(bench), subjects.real(bench)):
        store, datasets, what = subject.store(), subject.peers(), f"{subject.name}, batches on two cores"
        epochs = _Epochs(store, 1, "batches")

        def alone(epochs: _Epochs = epochs) -> float:
            with one_core():
                return float(epochs()["wall"])

        sides: _Sides = {"one core": alone, "ours": lambda epochs=epochs: epochs()["wall"]}
        with peers.asking() as ask:
            loaders = {name: (root, False) for name, root in datasets.items()}
            loaders |= {"LeRobot streaming": (datasets["LeRobot"], True)} if datasets else {}
            for (name, loader), workers in itertools.product(loaders.items(), (0, 2)):
                sides[f"{name}, {workers} workers"] = partial(ask, "loader", *loader, workers, 20)
            times = bench.medians(sides)
        goals = dict.fromkeys(times, 4.0) if subject.name == "karma" else {}
        _tell_against(bench, what, times, goals | {"one core": 1.8})
        epochs.tell_memory(bench, what)
        mixing.tell(bench, what, store, epochs.last["order"], 64)


def collating(bench: Bench) -> None:
    """Samples, which a DataLoader stacks."""
    store = subjects.karma(bench).store()
    for workers in (0, 2):
        epoch = probe("through_loader", store, workers)
        bench.tell(f"karma, a DataLoader with {workers} workers, wall ms", 1000 * epoch["wall"])
        mixing.tell(bench, f"karma, {workers} workers", store, epoch["order"], 64)
    for form, least_gops in (("samples", None), ("batches", 40)):
        mixing.tell(bench, f"karma, {form} at 224", store, probe("small_order", store, form), 64, least_gops, 0.08)


def react(bench: Bench) -> None:
    task = bench.footage.react()
    store = bench.store(task, "react")
    epochs = _Epochs(store, 16)
    sides: _Sides = {
        "shuffled": lambda: epochs()["cpu"],
        "random": lambda: probe("random_windows", store, 16, 16, "", next(_seeds))["ours"],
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
