"""Reaching LeRobot and its Lance converter in their own environment."""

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
HAS_LANCE_CONVERTER = HAS_LEROBOT and _LANCE_CONVERT.exists()

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HOME": str(_ENVIRONMENT.with_name("build") / "bench" / "huggingface")}


def lerobot(*arguments: object) -> Usage:
    return run(*_PEER, *arguments)


def upgrade(dataset: Path) -> Usage:
    """From v2.1 to v3.0, in place."""
    flags = ["--repo-id", "local/bench", "--root", dataset, "--push-to-hub", "false"]
    return run(_PEER[0], "-m", "lerobot.scripts.convert_dataset_v21_to_v30", *flags)


def to_lance(dataset: Path, out: Path) -> Usage:
    return run(_LANCE_CONVERT, "--root", dataset, "--out", out)


def datasets(bench: Bench) -> dict[str, Path]:
    """The reading benchmark's episodes, by loader. They are all alike, so LeRobot writes two and repeats them."""

    def make(folder: Path) -> None:
        lerobot("write", bench.footage.karma("karma-2", 2, EPISODE_ROWS), folder / "two")
        lerobot("repeat", folder / "two", EPISODES // 2, folder / "all")

    if not HAS_LEROBOT:
        return {}
    found = {"lerobot": bench.footage.made("lerobot", make) / "all"}
    if HAS_LANCE_CONVERTER:
        found["lance"] = bench.footage.made("lance", lambda to: to_lance(found["lerobot"], to / "all")) / "all"
    return found


@contextmanager
def random_reader() -> Iterator[Callable[..., float]]:
    """Gives CPU seconds a window for (root, rows, count, seed)."""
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
