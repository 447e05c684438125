"""What a long history costs: a store of 10,000 episodes and 10,000 calls, beside the same episodes with one call."""

import json
import os
import shutil
import statistics
import sys
from pathlib import Path

import numpy as np

import epireel

from .measure import Bench, run, size_of

EPISODES, CALLS, _FIRST = 10_000, 10_000, 100
_TIMED = """
import json, statistics, sys, time, epireel
def seconds(call, count):
    times = []
    for number in range(count + 1):
        began = time.perf_counter()
        call(number)
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])  # the first has the imports
store = sys.argv[1]
opening = seconds(lambda _: epireel.open(store), 21)
label = seconds(lambda n: epireel.label(store, episodes=f"bench/{5000 + n}", fields={"at": time.time()}), 7)
print(json.dumps({"open": opening, "label": label}))
"""


def _add(store: Path, numbers: range) -> None:
    """Episodes of one second and 16x16 pixels, so that a tag's share of the bytes is at its largest."""
    with epireel.writer(store, progress=False) as writer:
        for number in numbers:
            random = np.random.default_rng(number)
            frames = np.broadcast_to(random.integers(0, 255, (16, 16, 3), np.uint8), (30, 16, 16, 3))
            writer.add(f"bench/{number:04d}", fps=30, streams={"front": frames}, state=random.random((30, 6)))


def _make(root: Path) -> None:
    """The calls are made while the store is small, which is quicker and leaves the same files."""
    _add(store := root / "long", range(_FIRST))
    for number in range(CALLS - 2):
        epireel.label(store, episodes=f"bench/{number % _FIRST:04d}", fields={"grade": number})
    _add(store, range(_FIRST, EPISODES))


def history(bench: Bench) -> None:
    made = bench.footage.made("history", _make) / "long"
    long = shutil.copytree(made, bench.scratch("long"), copy_function=os.link)
    short = shutil.copytree(
        made, bench.scratch("short"), copy_function=os.link, ignore=shutil.ignore_patterns("history")
    )
    rounds = [
        {store: json.loads(run(sys.executable, "-c", _TIMED, store).output) for store in (long, short)}
        for _ in bench.each_round()
    ]
    for what, most in {"open": 1.2, "label": None}.items():
        ours, without = (statistics.median(each[store][what] for each in rounds) for store in (long, short))
        detail = f"{1000 * ours:.0f} ms, {1000 * without:.0f} ms"
        bench.tell(f"10,000 episodes, {what}: after 10,000 calls / with no log", ours / without, detail, most=most)
    first, size = epireel.log(long)[-2]["version"], size_of(long)
    for what, arguments, most in (
        ("tag", ["tag", long, "run"], 1),
        ("log", ["log", long], None),
        ("info", ["info", long], None),
        ("diff, 10,000 calls back", ["diff", long, first], None),
    ):
        bench.tell(f"the command {what}, s", run(sys.executable, "-m", "epireel", *arguments).wall, most=most)
    tag = size_of(long) - size
    bench.tell("a tag / the store's bytes", tag / size_of(short), f"{tag / 1e3:.0f} kB", most=0.01)
    bench.tell("the command prune, s", run(sys.executable, "-m", "epireel", "prune", long).wall)
