"""Reading speed, beside the limit and each peer; mixing and memory."""

import itertools
import json
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from support.shared import SHARED, load_script

from . import mixing, peers, subjects
from .footage import EPISODE_ROWS, EPISODES
from .measure import EPIREEL, Bench, cpu_of, one_core, probe, run, size_of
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
    goals = {1: {"LeRobot": 12, "small LeRobot": 2}, 16: {"small LeRobot": 2}}
    for subject in (subjects.karma(bench), subjects.real(bench)):
        store, datasets = subject.store("seek", is_small=True), subject.peers() | subject.small_peers()
        _random(subject, "random, seek at 224", store, datasets, goals)


def seeking(bench: Bench) -> None:
    karma = subjects.karma(bench)
    _random(karma, "random, seek", karma.store("seek"), karma.peers(), {rows: {"LeRobot": 3} for rows in (1, 2, 16)})


def long_gops(bench: Bench) -> None:
    """Random rows from an `exact` store, as it is and through a seek copy, and from LeRobot's own dataset."""
    karma, copy = subjects.karma(bench), bench.scratch("seek-copy")
    store, link, count = karma.store(), bench.scratch("link"), _FRAMES_A_ROUND // karma.cameras
    making = run(*EPIREEL, "export", store, "--lerobot", link, "--link", "--seek-copy", copy)
    bench.tell(
        "karma, making a seek copy, ms a row",
        1000 * making.cpu / (EPISODES * EPISODE_ROWS),
        f"{making.wall:.0f} s by the clock",
    )
    bench.tell("karma, seek copy / store size", size_of(copy) / size_of(store))
    with one_core(), peers.asking() as ask:
        sides: _Sides = {
            "as it is": lambda: probe("random_windows", store, 1, 24, "", next(_seeds))["ours"],
            "with a seek copy": lambda: probe("random_windows", store, 1, count, "", next(_seeds), copy)["ours"],
        }
        if peers.HAS_LEROBOT:
            sides["a link with a seek copy"] = _seeded(ask, "random", link, 1, count)
            sides["LeRobot"] = _seeded(ask, "random", karma.lerobot(), 1, count)
        times = bench.medians(sides)
    theirs = times.pop("LeRobot", None)
    for name, ours in times.items():
        bench.tell(f"karma, random, exact, {name}, ms", 1000 * ours)
        if theirs:
            bench.tell(f"karma, random, exact, {name} vs LeRobot", theirs / ours, _ms(ours, theirs), 1)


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
    """In wall time on all cores, as a training loop gets them from `loader()`."""
    cores = len(os.sched_getaffinity(0))
    for subject, least in ((subjects.karma(bench), 5), (subjects.real(bench), 3.5)):
        store, datasets, what = subject.store(), subject.peers(), f"{subject.name}, batches on {cores} cores"
        epochs, small = _Epochs(store, 1, "loader"), _Epochs(subject.store("seek", is_small=True), 1, "loader")
        sides: _Sides = {
            "ours": lambda epochs=epochs: epochs()["wall"],
            "small": lambda small=small: small()["wall"],
            "bare": partial(probe, "bare_decoders", store, cores),
        }
        with peers.asking() as ask:
            loaders = {name: (root, False) for name, root in datasets.items()}
            loaders |= {"LeRobot streaming": (datasets["LeRobot"], True)} if datasets else {}
            for (name, loader), workers in itertools.product(loaders.items(), (0, cores)):
                sides[f"{name}, {workers} workers"] = partial(ask, "loader", *loader, workers, max(20, 4 * workers))
            times = bench.medians(sides)
        ours, small_time, bare = times.pop("ours"), times.pop("small"), times.pop("bare")
        _tell_against(bench, what, {"ours": ours} | times, dict.fromkeys(times, least))
        bench.tell(f"{what} / as many bare decoders", bare / ours, _ms(ours, bare), 0.8)
        bench.tell(f"{what}, from a copy at 224, ms", 1000 * small_time)
        if times:
            best = min(times.values())
            bench.tell(f"{what}, from a copy at 224 vs the best", best / small_time, _ms(small_time, best), 15)
        epochs.tell_memory(bench, what)
        mixing.tell(bench, what, store, epochs.last["order"], 64)


def many_threads(bench: Bench) -> None:
    """With 16 threads, processes decode. The loop's process collates, and copies the pictures on several threads."""
    karma = subjects.karma(bench)
    for name, store in {"karma": karma.store(), "karma at 224": karma.store("seek", is_small=True)}.items():
        used = probe("in_processes", store, 16)
        detail = f"{_ms(used['own'], used['all'])} a row; {used['processes']} processes, {used['peak']:.0f} MB in all"
        bench.tell(f"{name}, 16 threads: all CPU time / the loop's process", used["all"] / used["own"], detail)


def training(bench: Bench, device: str) -> None:
    """On the CPU it takes only a few small steps, which shows that it runs."""
    if not peers.HAS_LEROBOT or not (device == "cpu" or peers.has_gpu()):
        print("It needs a GPU, and LeRobot's environment: make bench LEROBOT=1")
        return
    karma, (size, steps) = subjects.karma(bench), (2, 3) if device == "cpu" else (64, 200)
    stores = {"epireel": karma.store(), "epireel, from a copy at 224": karma.store("seek", is_small=True)}
    for name, root in (stores | karma.peers()).items():
        used = peers.training_loop("epireel" if name in stores else "LeRobot", root, size, steps, device)
        bench.tell(f"ResNet-18 on {device}, {name}: share waited", used["waiting"], f"{_ms(used['step'])} a step")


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
        "random, seek copy": lambda: probe("random_windows", store, 16, 16, "", next(_seeds), copy)["ours"],
    }
    probe("random_windows", store, 16, 1, "", 0, copy := bench.footage.root / "stores" / "react-seek-copy")
    if (script := SHARED / "reference" / "react_video_dataset.py").exists():
        loader = load_script(script).ReactVideoDataset(task, tactile_latency=15)
        # Its cost grows in line with the window's place, so the middle one costs what a random one does on average.
        sides["loader"] = lambda: cpu_of(lambda: loader[len(loader) // 2])
    with one_core():
        times = bench.medians(sides)
    for name, least in (("random", 50), ("random, seek copy", 50), ("shuffled", 50)):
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
