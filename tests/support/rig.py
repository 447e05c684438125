"""A drawn robot that moves at random, with cameras and a gel, for tests to plant faults and lags in."""

import cv2
import numpy as np

import epireel
from epireel.schema.video.encoder import Encoder

ROWS, SIZE, DELAY = 240, (72, 96), 4
_ENCODER = Encoder("libx264", "yuv420p", (("crf", "20"), ("preset", "veryfast"), ("g", "40")))
_GROUND = cv2.GaussianBlur(np.random.default_rng(0).uniform(40, 200, (*SIZE, 3)), (0, 0), 3).astype(np.uint8)


def wandering(seed, rows=ROWS, is_steady=False):
    """Four joints. Their speed comes and goes at random, unless it is steady."""
    random = np.random.default_rng(seed)
    pace = np.convolve(random.uniform(0, 1, rows + 8) ** 4, np.hanning(9), "valid") * 0.12
    phase = np.cumsum(np.full(rows, 0.13) if is_steady else pace)[:, None] + random.uniform(0, 6)
    return np.sin(phase * [1, 1, 0.6, 0.45] + [0, np.pi / 2, 1, 2]) + random.normal(0, 1e-4, (rows, 4))


def camera(state, seed=0, is_mirrored=False):
    frames, random = [], np.random.default_rng(seed)
    for x, y, *_ in state:
        centre = (round(16 * (48 + 30 * x)), round(16 * (36 + 22 * y)))
        frame = cv2.circle(_GROUND.copy(), centre, 16 * 11, (240, 230, 20), -1, cv2.LINE_AA, 4)
        frames.append((frame[:, :: -1 if is_mirrored else 1] + random.normal(0, 1, frame.shape)).clip(0, 255))
    return np.array(frames, np.uint8)


def gel(depths, seed=0, noise=1):
    """Three rows in five repeat the one before, as React's do."""
    down, across = np.mgrid[-1 : 1 : SIZE[0] * 1j, -1 : 1 : SIZE[1] * 1j]
    dent, random = (np.exp(-(down**2 + across**2) * 9) * across)[..., None], np.random.default_rng(seed)
    fresh = 120 + 20 * down[..., None] + depths[:, None, None, None] * dent * [500, 400, 100]
    frames = (fresh + random.normal(0, noise, fresh.shape)).clip(0, 255).astype(np.uint8)
    return frames[(np.arange(len(depths)) * 2 // 5 * 5 + 1) // 2]


def later(values, frames):
    """Shows each event so many rows later."""
    return values[(np.arange(len(values)) - frames).clip(0, len(values) - 1)]


def write(path, episodes):
    """`episodes` has the arguments of `add` by id. Pictures go through a lossy encoder, but for depth."""
    with epireel.writer(path, progress=False) as writer:
        for name, parts in episodes.items():
            streams = dict(parts.get("streams", {}))
            for stream, frames in streams.items():
                if getattr(frames, "ndim", 0) == 4:
                    streams[stream] = path.with_name(f"{path.name}-{stream}.mp4")
                    _ENCODER.write(streams[stream], frames)
            timing = {} if "timestamps_ns" in parts and "fps" not in parts else {"fps": 30}
            writer.add(name, **timing | parts | {"streams": streams})
    return path
