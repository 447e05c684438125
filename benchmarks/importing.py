"""The size, time, memory and reads of importing LeRobot datasets, beside LeRobot's own converters."""

import json
import os
import shutil
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from . import peers
from .lerobot_datasets import real_dataset
from .measure import Bench, Usage, one_core, probe, size_of

_FEW, _MANY = 100, 1000
_SHORT_ROWS = 100
_Sides = dict[str, Callable[[], tuple[Usage, Path]]]


@dataclass(frozen=True)
class _Cost:
    cpu: float
    wall: float
    peak_mb: float
    size: float


def importing(bench: Bench) -> None:
    real, made_from, whole = real_dataset(bench)
    if not peers.HAS_LANCE_CONVERTER:
        print("LeRobot or its Lance converter is not installed, so rows are left out. Use: make bench LEROBOT=1")
    few, many, short = (
        bench.footage.made(
            f"{made_from}/v3-{count}-{length}", partial(real.write_shared_files, count=count, length=length)
        )
        for count, length in ((_FEW, None), (_MANY, None), (_MANY, _SHORT_ROWS))
    )
    with one_core():
        # The other datasets repeat these very packets, so one decode gives the cost of a frame in all.
        frame_s = probe("bare_loop", whole) / _frames(whole)
        _one_file_an_episode(bench, f"v2.1, {len(list(whole.rglob('*.parquet')))} episodes", whole, frame_s)
        _shared_files(bench, f"v3.0, {_MANY:,} episodes", few, many, frame_s)
        costs = _costs(bench, {"epireel": partial(_convert, bench, short)})
        _tell(bench, f"v3.0, {_MANY:,} episodes of {_SHORT_ROWS} rows", short, costs, frame_s)
    _on_all_cores(bench, f"v3.0, {_MANY:,} episodes", many)


def _frames(dataset: Path) -> int:
    info = json.loads((dataset / "meta/info.json").read_text())
    return int(info["total_frames"]) * sum(feature["dtype"] == "video" for feature in info["features"].values())


def _one_file_an_episode(bench: Bench, name: str, source: Path, frame_s: float) -> None:
    def upgrade() -> tuple[Usage, Path]:
        # It works in place, and leaves the original beside the result.
        copy = shutil.copytree(source, bench.scratch("upgraded") / "dataset", copy_function=os.link)
        return peers.upgrade(copy), copy

    sides: _Sides = {"epireel": partial(_convert, bench, source)}
    if peers.HAS_LEROBOT:
        sides["LeRobot's script to v3.0"] = upgrade
    if peers.HAS_LANCE_CONVERTER:
        sides["Lance, from that v3.0"] = partial(_to_lance, bench, bench.scratch("upgraded") / "dataset")
    _tell(bench, name, source, _costs(bench, sides), frame_s)


def _shared_files(bench: Bench, name: str, few: Path, many: Path, frame_s: float) -> None:
    sides: _Sides = {"few": partial(_convert, bench, few), "epireel": partial(_convert, bench, many)}
    if peers.HAS_LANCE_CONVERTER:
        sides["Lance"] = partial(_to_lance, bench, many)
    costs = _costs(bench, sides)
    low, high = costs.pop("few").peak_mb, costs["epireel"].peak_mb
    _tell(bench, name, many, costs, frame_s)
    bench.tell(f"peak memory of import, {_MANY:,} / {_FEW} episodes", high / low, f"{high:.0f}, {low:.0f} MB", most=1.1)
    if lance := costs.get("Lance"):
        ours = costs["epireel"]
        bench.tell(f"import / Lance, CPU, {name}", ours.cpu / lance.cpu, f"{ours.cpu:.1f}, {lance.cpu:.1f} s", most=1)
        peaks = f"{ours.peak_mb:.0f}, {lance.peak_mb:.0f} MB"
        bench.tell(f"import / Lance, peak memory, {name}", ours.peak_mb / lance.peak_mb, peaks, most=0.1)
    read = probe("bytes_read", many, bench.scratch("ours"))
    size = size_of(many / "data") + size_of(many / "videos")
    bench.tell(f"bytes read / shared files, {name}", read / size, f"{read / 1e6:.0f} of {size / 1e6:.0f} MB", most=1.1)


def _on_all_cores(bench: Bench, name: str, source: Path) -> None:
    """Both with their default settings. Only epireel waits until its files are on the drive."""

    def after_a_sync(side: Callable[[], Usage]) -> float:
        for folder in ("ours", "theirs"):
            bench.scratch(folder)
        os.sync()  # or it would wait for the writes of the side before
        return side().wall

    sides = {"epireel": partial(after_a_sync, lambda: bench.convert(source, "ours"))}
    if peers.HAS_LANCE_CONVERTER:
        sides["Lance"] = partial(after_a_sync, lambda: _to_lance(bench, source)[0])
    walls, cores = bench.medians(sides), len(os.sched_getaffinity(0))
    for side, wall in walls.items():
        bench.tell(f"{side}, s by the clock, {cores} cores, {name}", wall)
    if "Lance" in walls:
        bench.tell(f"import / Lance, by the clock, {cores} cores, {name}", walls["epireel"] / walls["Lance"], most=1)


def _convert(bench: Bench, source: Path) -> tuple[Usage, Path]:
    out = bench.scratch("ours")
    return bench.convert(source, out.name, "--workers", 1), out


def _to_lance(bench: Bench, source: Path) -> tuple[Usage, Path]:
    return peers.to_lance(source, out := bench.scratch("theirs")), out


def _costs(bench: Bench, sides: _Sides) -> dict[str, _Cost]:
    """Medians. A side gives its usage and the folder that it wrote, and the sides take turns."""
    rounds: dict[str, list[tuple[float, ...]]] = {name: [] for name in sides}
    for _ in bench.each_round():
        for name, side in sides.items():
            usage, out = side()
            rounds[name].append((usage.cpu, usage.wall, usage.peak_mb, size_of(out)))
    return {name: _Cost(*map(statistics.median, zip(*each, strict=True))) for name, each in rounds.items()}


def _tell(bench: Bench, name: str, source: Path, costs: dict[str, _Cost], frame_s: float) -> None:
    ours, size = costs["epireel"], size_of(source)
    bench.tell(
        f"store / source size, {name}", ours.size / size, f"{ours.size / 1e6:.1f} of {size / 1e6:.1f} MB", most=1.03
    )
    decode = frame_s * _frames(source)
    bench.tell(f"import / one decode, CPU, {name}", ours.cpu / decode, f"{ours.cpu:.2f} s, {decode:.1f} s", most=0.1)
    for side, cost in costs.items():
        detail = f"{cost.wall:.1f} s by the clock, {cost.peak_mb:.0f} MB at most, {cost.size / size:.3f} of the size"
        bench.tell(f"{side}, CPU s, {name}", cost.cpu, detail)
