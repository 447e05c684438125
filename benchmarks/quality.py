"""What `seek` keeps of the pictures, and in how many bytes."""

from pathlib import Path

import numpy as np

import epireel
from epireel.schema.spans import Array

from . import peers, subjects
from .footage import CAMERAS, EPISODE_ROWS, REACT_STREAMS
from .measure import Bench, size_of


def karma_quality(bench: Bench) -> None:
    karma, streams = subjects.karma(bench), [f"camera_{name}" for name in CAMERAS]
    original = _sampled(karma.store(), streams)
    bench.tell("seek PSNR, karma, dB", ours := _psnr(_sampled(karma.store("seek"), streams), original))
    if peers.HAS_LEROBOT:
        dumped = bench.footage.root / "lerobot-frames.npy"
        peers.lerobot("dump", karma.lerobot(), 23, EPISODE_ROWS, dumped)
        theirs = _psnr(np.load(dumped), original)
        bench.tell("seek PSNR less LeRobot's, dB", ours - theirs, f"LeRobot {theirs:.2f} dB", 0)
        sizes = size_of(karma.store("seek")), size_of(karma.lerobot())
        detail = f"{sizes[0] / 1e6:.0f} of {sizes[1] / 1e6:.0f} MB"
        bench.tell("seek size / LeRobot's", sizes[0] / sizes[1], detail, most=1)


def react_quality(bench: Bench) -> None:
    """Of its views. touch.py measures tactile streams."""
    source, views = bench.footage.react(), list(REACT_STREAMS[:3])
    exact, seek = bench.store(source, "react"), bench.store(source, "react-seek", ["--profile", "seek"])
    bench.tell("seek PSNR, 4:4:4 views, dB", _psnr(_sampled(seek, views), _sampled(exact, views)))


def _sampled(store: Path, streams: list[str]) -> Array:
    episode = epireel.open(store)[0]
    return np.stack([episode[name][:EPISODE_ROWS:23] for name in streams], axis=1)


def _psnr(frames: Array, original: Array) -> float:
    error = np.mean(
        [np.mean((one.astype(np.float32) - other) ** 2) for one, other in zip(frames, original, strict=True)]
    )
    return float(10 * np.log10(255**2 / error))
