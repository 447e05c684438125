"""Replay, beside the karma script, to one stand-in server."""

import asyncio
import subprocess
from functools import partial

import epireel
from support.shared import SHARED, load_script

from .footage import EPISODE_ROWS
from .measure import EPIREEL, Bench, cpu_of, one_core
from .subjects import karma


def replay(bench: Bench) -> None:
    script = SHARED / "reference" / "collect_fail_replay.py"
    if not script.exists():
        print(f"{script} is missing, so replay is left out.")
        return
    theirs = load_script(script).replay_episode
    episodes = sorted(bench.footage.karma("karma-2", 2, EPISODE_ROWS).glob("*/episode_*"))
    stores = {profile: karma(bench).store(profile) for profile in ("exact", "seek")}
    with subprocess.Popen([*EPIREEL, "serve", "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            uri = server.stdout.readline().split()[2]

            def send(profile: str) -> float:
                return cpu_of(lambda: epireel.replay(epireel.open(stores[profile])[:2], uri, progress=False))

            sides = {profile: partial(send, profile) for profile in stores}
            sides["script"] = partial(cpu_of, lambda: [asyncio.run(theirs(uri, each, 30, "task")) for each in episodes])
            with one_core():
                send("seek")
                times = bench.medians(sides)
        finally:
            server.terminate()
    for profile, least in (("exact", 1.3), ("seek", 6)):
        detail = f"{times[profile]:.2f} s, {times['script']:.2f} s"
        bench.tell(f"replay {profile} vs the karma script", times["script"] / times[profile], detail, least)
