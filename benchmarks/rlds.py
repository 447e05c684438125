"""The time and size of converting RLDS shards, beside Forge."""

import json
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from epireel.converters.rlds.sample import Steps, write_dataset

from .footage import Footage
from .measure import EPIREEL, Bench, Usage, one_core, run, size_of

_FORGE = Path(__file__).parents[1] / ".venv-forge" / "bin" / "forge"
# As LIBERO is published: two cameras of 256x256, in JPEGs of TensorFlow's default quality.
_SHARDS, _EPISODES, _STEPS, _SIDE, _QUALITY, _FPS = 2, 12, 150, 256, 95, 10


def rlds(bench: Bench) -> None:
    source = bench.footage.made("rlds", partial(_write, bench.footage)) / "footage" / "1.0.0"
    name = f"RLDS, {_SHARDS * _EPISODES} episodes of {_STEPS} steps"
    flags = ("--recorded-fps", _FPS, "--workers", 1)
    with one_core():
        times = bench.medians({"ours": lambda: bench.convert(source, "ours", *flags).cpu})
        out = bench.footage.root / "scratch" / "ours"
        again = run(*EPIREEL, "convert", source, "--out", out, *flags)
        theirs = _forge(source, bench.scratch("theirs")) if _FORGE.exists() else None
    ours, size = size_of(out), size_of(source)
    bench.tell(f"store / source size, {name}", ours / size, f"{ours / 1e6:.1f} of {size / 1e6:.1f} MB", most=1.05)
    bench.tell(f"convert, CPU s, {name}", times["ours"], f"{again.cpu:.2f} s for a second run")
    if theirs is None:
        print("Forge is not installed, so its row is left out. Use: make bench FORGE=1")
        return
    detail = f"{theirs.cpu:.1f} s, {times['ours']:.2f} s; Forge encodes lossy H.264, in {theirs.peak_mb:.0f} MB"
    bench.tell(f"Forge / convert, CPU, {name}", theirs.cpu / times["ours"], detail, least=10)


def _forge(source: Path, out: Path) -> Usage:
    """Once, since it takes long. It goes on after an episode fails, so its result is counted."""
    settings = ("env", "NO_GCE_CHECK=true", "HF_HUB_OFFLINE=1")
    usage = run(*settings, _FORGE, "convert", source, out, "--format", "lerobot-v3", "--fps", _FPS, "--fail-on-error")
    info = json.loads((out / "meta" / "info.json").read_text())
    cameras = sum(feature["dtype"] == "video" for feature in info["features"].values())
    assert (info["total_frames"], cameras) == (_SHARDS * _EPISODES * _STEPS, 2), usage.output
    return usage


def _write(footage: Footage, folder: Path) -> None:
    def jpegs(camera: int) -> list[bytes]:
        frames = footage.frames(camera, _SHARDS * _EPISODES * _STEPS)
        small = (cv2.resize(frame[..., ::-1], (_SIDE, _SIDE), interpolation=cv2.INTER_AREA) for frame in frames)
        return [cv2.imencode(".jpg", frame, [cv2.IMWRITE_JPEG_QUALITY, _QUALITY])[1].tobytes() for frame in small]

    front, wrist, steps = jpegs(0), jpegs(1), np.arange(_STEPS)

    def episode(number: int) -> Steps:
        own = slice(number * _STEPS, (number + 1) * _STEPS)
        action = np.random.default_rng(number).normal(0, 0.01, (_STEPS, 7)).astype(np.float32)
        return {
            "observation/image": front[own],
            "observation/wrist_image": wrist[own],
            "observation/state": action.cumsum(axis=0),
            "action": action,
            "language_instruction": ["put the cube into the bowl"] * _STEPS,
            "reward": (steps == steps[-1]).astype(np.float32),
            "is_first": steps == 0,
            "is_last": steps == steps[-1],
            "is_terminal": steps == steps[-1],
        }

    shards = [[episode(shard * _EPISODES + number) for number in range(_EPISODES)] for shard in range(_SHARDS)]
    write_dataset(folder / "footage" / "1.0.0", "footage", {"train": shards})
