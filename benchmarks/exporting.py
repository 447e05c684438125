"""Exporting copied video beside a bare decode, a small selection from a large store, and an export that is current."""

import json
import shutil
from functools import partial
from pathlib import Path

import epireel

from .lerobot_datasets import real_dataset
from .measure import EPIREEL, Bench, Usage, probe, run
from .subjects import Subject, karma, real

_MANY, _SHORT_ROWS = 1000, 100
_DECODED_FILES = 6


def exporting(bench: Bench) -> None:
    for subject in (karma(bench), real(bench)):
        _whole_store(bench, subject)
    _small_selection(bench)


def _export(bench: Bench, store: Path, name: str, *flags: str) -> Usage:
    return run(*EPIREEL, "export", store, "--lerobot", bench.scratch(name), *flags)


def _decode_s(bench: Bench, dataset: Path) -> float:
    """For all of a version 2.1 dataset's videos, from the time that a few of them take."""
    videos, few = sorted(dataset.rglob("*.mp4")), bench.scratch("few")
    lengths = [json.loads(line)["length"] for line in (dataset / "meta/episodes.jsonl").read_text().splitlines()]
    frames = [lengths[int(path.stem.removeprefix("episode_"))] for path in videos]
    chosen = range(0, len(videos), max(1, len(videos) // _DECODED_FILES))
    few.mkdir(parents=True)
    for number in chosen:
        shutil.copy(videos[number], few / f"{number}.mp4")
    return float(probe("bare_loop", few)) * sum(frames) / sum(frames[number] for number in chosen)


def _whole_store(bench: Bench, subject: Subject) -> None:
    store, out, rounds = subject.store(), bench.scratch("exported"), []
    for _ in bench.each_round():
        old = _export(bench, store, out.name, "--lerobot-version", "2.1")
        decode, new = _decode_s(bench, out), _export(bench, store, out.name)
        rounds.append((old, decode, new, run(*EPIREEL, "export", store, "--lerobot", out)))
    old, decode, new, again = sorted(rounds, key=lambda each: each[2].cpu / each[1])[len(rounds) // 2]
    for version, usage in (("v3.0", new), ("v2.1", old)):
        what, detail = (
            f"export / one decode, {subject.name}, {version}",
            f"{decode:.1f} s, {usage.peak_mb:.0f} MB at most",
        )
        bench.tell(f"{what}, CPU", usage.cpu / decode, f"{usage.cpu:.1f} s, {detail}", most=0.4)
        bench.tell(f"{what}, wall", usage.wall / decode, f"{usage.wall:.1f} s", most=0.4)
    if "up to date" not in again.output:
        raise RuntimeError(f"The second export was not left alone: {again.output}")
    bench.tell(f"export with nothing changed, {subject.name}, wall s", again.wall, most=1)
    shutil.rmtree(out)


def _small_selection(bench: Bench) -> None:
    """Beside the same rows from a store that holds nothing else."""
    dataset, made_from, _ = real_dataset(bench)
    make = partial(dataset.write_shared_files, count=_MANY, length=_SHORT_ROWS)
    large = bench.store(bench.footage.made(f"{made_from}/v3-{_MANY}-{_SHORT_ROWS}", make), f"{made_from}-many")
    one = ("--episodes", epireel.open(large)[_MANY // 2].id)
    _export(bench, large, "one", *one)
    small = bench.store(bench.footage.root / "scratch" / "one", f"{made_from}-one")
    times = bench.medians(
        {"large": lambda: _export(bench, large, "one", *one).cpu, "small": lambda: _export(bench, small, "one").cpu}
    )
    bench.tell(
        f"export of {_SHORT_ROWS} rows, from {_MANY:,} episodes / from one, CPU",
        times["large"] / times["small"],
        f"{times['large']:.2f} s, {times['small']:.2f} s",
        most=1.25,
    )
