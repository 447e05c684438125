"""What a mapping adds to a conversion, and how long `inspect` takes."""

from functools import partial
from pathlib import Path

from .footage import EPISODE_ROWS
from .lerobot_datasets import real_dataset
from .measure import EPIREEL, Bench, one_core, run, size_of

_MAPPING = """\
fps: 15
state: [{from: state, take: [0, 1, 2, 3, 4, 5], as: &six [a, b, c, d, e, f], from_unit: rad, unit: deg}]
action: [{from: action, take: [0, 1, 2, 3, 4, 5], as: *six, from_unit: rad, unit: deg}]
"""


def mapping(bench: Bench) -> None:
    (file := bench.footage.root / "mapping.yaml").write_text(_MAPPING)
    for name, source in {
        "karma": bench.footage.karma("karma-2", 2, EPISODE_ROWS),
        "real": real_dataset(bench)[2],
    }.items():
        _against_plain(bench, name, source, file)


def _against_plain(bench: Bench, name: str, source: Path, file: Path) -> None:
    sides = {
        "plain": lambda: bench.convert(source, "plain", "--workers", 1).cpu,
        "mapped": lambda: bench.convert(source, "mapped", "--workers", 1, "--mapping", file).cpu,
    }
    with one_core():
        times = bench.medians(sides)
    detail = f"{times['mapped']:.2f} s, {times['plain']:.2f} s"
    bench.tell(f"convert with a mapping / without, CPU, {name}", times["mapped"] / times["plain"], detail, most=1.2)
    plain, mapped = (size_of(bench.footage.root / "scratch" / side) for side in sides)
    bench.tell(f"store with a mapping / without, {name}", mapped / plain, f"{mapped / 1e6:.1f} MB", most=1.05)


def inspecting(bench: Bench) -> None:
    real, made_from, _ = real_dataset(bench)
    many = bench.footage.made(f"{made_from}/v3-1000-100", partial(real.write_shared_files, count=1000, length=100))
    times = bench.medians({"inspect": lambda: run(*EPIREEL, "inspect", many).wall})
    bench.tell("inspect 1,000 episodes of v3.0, s", times["inspect"], most=5)
