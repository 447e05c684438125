"""A check's time beside one plain decode of the same video, and its memory against an episode's length."""

import os
from pathlib import Path

from .. import subjects
from ..measure import EPIREEL, Bench, Usage, one_core, probe, run


def cost(bench: Bench) -> None:
    def check(store: Path, is_afresh: bool = True) -> Usage:
        os.environ["XDG_CACHE_HOME"] = str(
            bench.scratch("cache") if is_afresh else bench.footage.root / "scratch/cache"
        )
        # Findings make its exit status 1.
        return run("sh", "-c", '"$@"; test $? -le 1', "sh", *EPIREEL, "check", store, "--workers", 1)

    cache = os.environ["XDG_CACHE_HOME"]
    with one_core():
        for subject in (subjects.real(bench), subjects.karma(bench)):
            store, videos = subject.store(), subject.recordings
            times = bench.medians(
                {"ours": lambda at=store: check(at).cpu, "decode": lambda at=videos: probe("bare_loop", at)}
            )
            detail = f"{times['ours']:.1f} s, {times['decode']:.1f} s; a second run {check(store, False).cpu:.1f} s"
            bench.tell(
                f"{subject.name}: check / one decode without RGB", times["ours"] / times["decode"], detail, most=1.3
            )
        for name, rows in (("karma-1min", 1800), ("karma-10min", 18000)):
            store = bench.store(bench.footage.karma(name, 1, rows), name)
            bench.tell(f"peak memory, one episode of {rows:,} rows and three cameras, MB", check(store).peak_mb)
    os.environ["XDG_CACHE_HOME"] = cache
