"""The time, size and memory of converting a ROS 2 bag, beside Forge."""

import heapq
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pyarrow.parquet as pq

from epireel.converters.ros import sample

from .footage import Footage
from .measure import Bench, Usage, one_core, run, size_of

_FORGE = Path(__file__).parents[1] / ".venv-forge" / "bin" / "python"
_SECONDS = 32  # a camera's JPEGs then fill one chunk, so both bags hold as much of them at a time
_CAMERAS = ("/top/image_raw/compressed", "/wrist/image_raw/compressed")
_JOINTS = [f"joint{number}" for number in range(1, 8)]


def bags(bench: Bench) -> None:
    short, long = (
        bench.footage.made(f"bag-{seconds}", partial(_write, bench.footage, seconds)) / "bag"
        for seconds in (_SECONDS, 10 * _SECONDS)
    )
    usage: dict[str, Usage] = {}

    def convert(source: Path, name: str) -> float:
        usage[name] = bench.convert(source, name, "--workers", 1)
        return usage[name].cpu

    def forge() -> float:
        out = bench.scratch("forge")
        usage["forge"] = run(_FORGE, Path(__file__).with_name("forge_bag.py"), short / "bag.mcap", out)
        return usage["forge"].cpu

    if not _FORGE.exists():
        print("Forge is not installed, so its row is left out. Use: make bench FORGE=1")
    with one_core():
        times = bench.medians(
            {"short": partial(convert, short, "short"), **({"forge": forge} if _FORGE.exists() else {})}
        )
        times["long"] = convert(long, "long")
    stores = {name: bench.footage.root / "scratch" / name for name in ("short", "long")}
    for name, seconds in {"short": _SECONDS, "long": 10 * _SECONDS}.items():
        bench.tell(f"convert a bag of {seconds} s, CPU s", times[name], f"{usage[name].peak_mb:.0f} MB at most")
    if "forge" in times:
        detail = f"{times['forge']:.1f} s, and {usage['forge'].peak_mb:.0f} MB at most"
        bench.tell(f"Forge / epireel, CPU, a bag of {_SECONDS} s", times["forge"] / times["short"], detail, least=10)
    ours, theirs = size_of(stores["long"]), size_of(long)
    bench.tell("store / bag of JPEGs", ours / theirs, f"{ours / 1e6:.0f} of {theirs / 1e6:.0f} MB", most=1.05)
    tables = {name: _table_mb(store) for name, store in stores.items()}
    more = usage["long"].peak_mb - usage["short"].peak_mb
    detail = f"{more:.0f} MB more, for {tables['long'] - tables['short']:.0f} MB more of tables"
    # A table is in memory up to three times: as it is read, in order, and as Parquet is made of it.
    bench.tell("more memory / more tables, ten times the bag", more / (tables["long"] - tables["short"]), detail)


def _table_mb(store: Path) -> float:
    return sum(pq.read_table(path).nbytes for path in store.rglob("*.parquet")) / 1e6


def _write(footage: Footage, seconds: int, folder: Path) -> None:
    """Two cameras of 640x480 at 30 Hz, joints at 200 Hz and commands at 50 Hz. A long bag repeats its pictures."""

    def camera(number: int) -> Iterator[tuple[str, int, Any]]:
        frames = footage.frames(number, 30 * _SECONDS)
        jpegs = [cv2.imencode(".jpg", frame[..., ::-1])[1].tobytes() for frame in frames]
        for frame in range(30 * seconds):
            now = sample.START_NS + frame * 10**9 // 30
            yield _CAMERAS[number], now + 20_000_000, sample.jpeg_message(now, jpegs[frame % len(jpegs)])

    def joints(topic: str, rate: int) -> Iterator[tuple[str, int, Any]]:
        for number in range(rate * seconds):
            now, angles = sample.START_NS + number * 10**9 // rate, np.sin(number / rate * np.arange(1, 8) / 3)
            yield topic, now, sample.joint_message(now, dict(zip(_JOINTS, angles, strict=True)))

    topics = [camera(0), camera(1), joints("/joint_states", 200), joints("/commanded_position", 50)]
    sample.write_bag(folder / "bag", heapq.merge(*topics, key=lambda each: each[1]))
