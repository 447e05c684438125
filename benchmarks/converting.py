"""Start-up, and the size, time and memory of conversion."""

import sys
from pathlib import Path

from . import peers
from .footage import EPISODE_ROWS
from .measure import EPIREEL, Bench, one_core, probe, run, size_of


def startup(bench: Bench) -> None:
    times = bench.medians(
        {
            "import": lambda: run(sys.executable, "-c", "import epireel").wall,
            "help": lambda: run(*EPIREEL, "--help").wall,
        }
    )
    bench.tell("import epireel, s", times["import"], most=0.3)
    bench.tell("epireel --help, s", times["help"], most=0.5)


def copying(bench: Bench) -> None:
    long = {"karma": bench.footage.karma("karma-10min", 1, 18000), "React": bench.footage.react()}
    for name, source in (long | {"PH2D": bench.footage.ph2d()}).items():
        usage = bench.convert(source, "sized")
        ours, theirs = size_of(bench.footage.root / "scratch" / "sized"), size_of(source)
        bench.tell(
            f"store / source size, {name}", ours / theirs, f"{ours / 1e6:.1f} of {theirs / 1e6:.1f} MB", most=1.1
        )
        if name in long:
            bench.tell(f"peak memory of convert, {name}, MB", usage.peak_mb, most=500)
            _against_decoding(bench, name, source)
    tenth = bench.footage.karma("karma-1min", 1, 1800)
    times = bench.medians(
        {name: lambda s=source: bench.convert(s, "ours").cpu for name, source in (("1", tenth), ("10", long["karma"]))}
    )  # type: ignore[misc]
    bench.tell(
        "convert 10 minutes / 1 minute of karma, CPU",
        times["10"] / times["1"],
        f"{times['10']:.2f} s, {times['1']:.2f} s",
        most=11,
    )


def _against_decoding(bench: Bench, name: str, source: Path) -> None:
    with one_core():
        times = bench.medians(
            {"ours": lambda: bench.convert(source, "ours").cpu, "decode": lambda: probe("bare_loop", source)}
        )
    detail = f"{times['ours']:.2f} s, {times['decode']:.1f} s"
    bench.tell(f"convert / one decode, CPU, {name}", times["ours"] / times["decode"], detail, most=0.25)


def against_lerobot(bench: Bench) -> None:
    if not peers.HAS_LEROBOT:
        print("LeRobot is not installed, so its rows are left out. Use: make bench LEROBOT=1")
        return
    two, short = bench.footage.karma("karma-2", 2, EPISODE_ROWS), bench.footage.karma("karma-30s", 1, 900)
    sides = {
        "exact": lambda: bench.convert(two, "ours", "--workers", 1).cpu,
        "seek": lambda: bench.convert(two, "ours", "--workers", 1, "--profile", "seek").cpu,
        "lerobot": lambda: peers.lerobot("write", two, bench.scratch("theirs")).cpu,
        "exact, one 30 s episode": lambda: bench.convert(short, "ours").cpu,
        "lerobot, one": lambda: peers.lerobot("write", short, bench.scratch("theirs")).cpu,
        "lerobot, one, H.264": lambda: peers.lerobot("write", short, bench.scratch("theirs"), "h264").cpu,
    }
    with one_core():
        times = bench.medians(sides)
    for ours, theirs, least in (
        ("exact", "lerobot", 100),
        ("exact, one 30 s episode", "lerobot, one", 100),
        ("exact, one 30 s episode", "lerobot, one, H.264", None),
        ("seek", "lerobot", 4),
    ):
        bench.tell(
            f"convert {ours} vs LeRobot{' with H.264' if 'H.264' in theirs else ''}",
            times[theirs] / times[ours],
            f"{times[ours]:.2f} s, {times[theirs]:.1f} s",
            least,
        )
