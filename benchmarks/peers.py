"""Reaching LeRobot and lerobot-lancedb in their own environment."""

import json
import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from .footage import EPISODE_ROWS, EPISODES
from .measure import Bench, Usage, run

_ENVIRONMENT = Path(__file__).parents[1] / ".venv-lerobot"
_PEER = [str(_ENVIRONMENT / "bin" / "python"), str(Path(__file__).with_name("lerobot_peer.py"))]
_LANCE_CONVERT = _ENVIRONMENT / "bin" / "lerobot-lance-convert"
HAS_LEROBOT = (_ENVIRONMENT / ".ready").exists()

os.environ["HF_HUB_OFFLINE"] = "1"


def lerobot(*arguments: object) -> Usage:
    return run(*_PEER, *arguments)


def datasets(bench: Bench) -> dict[str, Path]:
    """The reading benchmark's episodes, by loader. They are all alike, so LeRobot writes two and repeats them."""

    def make(folder: Path) -> None:
        lerobot("write", bench.footage.karma("karma-2", 2, EPISODE_ROWS), folder / "two")
        lerobot("repeat", folder / "two", EPISODES // 2, folder / "all")

    if not HAS_LEROBOT:
        return {}
    found = {"lerobot": bench.footage.made("lerobot", make) / "all"}
    if _LANCE_CONVERT.exists():
        lance = bench.footage.made(
            "lance", lambda to: run(_LANCE_CONVERT, "--root", found["lerobot"], "--out", to / "all")
        )
        found["lance"] = lance / "all"
    return found


@contextmanager
def random_reader() -> Iterator[Callable[..., float]]:
    """Gives CPU seconds a window for (kind, root, rows, count, seed)."""
    process: subprocess.Popen[str] | None = None

    def read(*request: object) -> float:
        nonlocal process
        process = process or subprocess.Popen(
            [*_PEER, "serve"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        assert process.stdin and process.stdout
        print(json.dumps(request, default=str), file=process.stdin, flush=True)
        return float(process.stdout.readline())

    try:
        yield read
    finally:
        if process:
            process.communicate()
