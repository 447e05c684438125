"""Timing, and the table of results."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .footage import Footage

EPIREEL = [sys.executable, "-m", "epireel"]
_LONG_ROUND_S = 60
# A small process in between, since a child's peak memory starts at that of the parent that forked it.
_METER = """
import json, os, subprocess, sys, time
began = time.perf_counter()
child = subprocess.Popen(sys.argv[1:])
_, status, usage = os.wait4(child.pid, 0)
print(json.dumps([usage.ru_utime + usage.ru_stime, time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e6]))
sys.exit(status != 0)
"""


@dataclass(frozen=True)
class Usage:
    cpu: float
    wall: float
    peak_mb: float
    output: str


def run(*command: object) -> Usage:
    """A whole process, start-up included."""
    done = subprocess.run([sys.executable, "-S", "-c", _METER, *map(str, command)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stderr[-3000:]}")
    *lines, figures = done.stdout.splitlines()
    cpu, wall, peak = json.loads(figures)
    return Usage(cpu, wall, peak, "\n".join(lines))


def probe(name: str, *arguments: object) -> Any:
    """The result of a function of probes.py, run in a process of its own."""
    return json.loads(run(sys.executable, "-m", "benchmarks.probes", name, *arguments).output)


def cpu_of(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


@contextmanager
def one_core() -> Iterator[None]:
    """For this thread and the processes that it starts."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@dataclass
class Bench:
    footage: Footage
    lerobot_dataset: Path
    rounds: int
    results: dict[str, dict[str, Any]] = field(default_factory=dict)

    def each_round(self) -> Iterator[int]:
        """A long round is not repeated: it evens out the machine's drift by itself."""
        for number in range(self.rounds):
            began = time.monotonic()
            yield number
            if time.monotonic() - began > _LONG_ROUND_S:
                return

    def medians(self, sides: Mapping[str, Callable[[], float]]) -> dict[str, float]:
        """The sides take turns, so that a slow spell of the machine hits them all."""
        rounds = [{name: side() for name, side in sides.items()} for _ in self.each_round()]
        return {name: statistics.median(each[name] for each in rounds) for name in sides}

    def scratch(self, name: str) -> Path:
        shutil.rmtree(path := self.footage.root / "scratch" / name, ignore_errors=True)
        return path

    def convert(self, source: Path, name: str, *flags: object) -> Usage:
        return run(*EPIREEL, "convert", source, "--out", self.scratch(name), *flags)

    def store(self, source: Path, name: str, flags: Sequence[str] = ()) -> Path:
        """Made once in each run."""
        out = self.footage.root / "stores" / name
        if not out.exists():
            run(*EPIREEL, "convert", source, "--out", out, *flags)
        return out

    def tell(
        self, what: str, value: float, detail: str = "", least: float | None = None, most: float | None = None
    ) -> None:
        is_met = (least is None or value >= least) and (most is None or value <= most)
        goal = f">= {least:g}" if least is not None else f"<= {most:g}" if most is not None else ""
        self.results[what] = {"value": value, "least": least, "most": most, "detail": detail}
        print(f"{what:<62}{value:>9.4g}  {goal:<8}{'' if is_met else 'MISSED':<7}{detail}", flush=True)
