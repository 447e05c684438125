"""Faults in a real episode's pictures. They are planted before encoding, in frames that have sensor noise."""

from collections.abc import Callable, Iterator
from pathlib import Path

import av
import cv2
import numpy as np

from epireel.schema.spans import Array

from .episodes import Episode, Planted, encode, video_path

CAMERA = "front"
_KINDS = ("frozen", "black", "held", "torn", "frozen, with fresh noise", "blown_out", "torn", "frozen")
_A_VIDEO = 3
_NOISE_LEVELS = 2.0
Random = np.random.Generator


def noise_maker(shape: tuple[int, ...], random: Random) -> Callable[[Array], Array]:
    bank = random.normal(0, _NOISE_LEVELS, (shape[0] + 200, shape[1])).round().astype(np.int16)
    return lambda frame: cv2.add(frame, bank[(top := random.integers(200)) : top + shape[0]], dtype=cv2.CV_8U)


def length_of(random: Random, fps: float, most_s: float) -> int:
    """From a third of a second up, and short ones most often."""
    return int(np.ceil(fps * np.exp(random.uniform(np.log(1 / 3), np.log(most_s)))))


def plant(episode: Episode, number: int, root: Path, random: Random) -> None:
    """Most episodes get three faults. Of each twelve, others get one throughout, a twin camera, or a damaged packet."""
    clean, encoder = list(episode.frames()), "av1" if number % 5 == 4 else "h264"
    noisy = noise_maker(clean[0].shape, random)
    frames = [noisy(frame) for frame in clean]
    count, turn = len(frames), number % 12
    if turn in (3, 9):
        kind = ("frozen", "black", "frozen, with fresh noise")[number // 6 % 3]
        _apply(kind, frames, 0, count, random, noisy)
        episode.planted.append(Planted(f"{kind}, throughout", (kind.partition(",")[0],), CAMERA, 0, count))
    for slot in range(0 if turn in (3, 9) else _A_VIDEO - (turn in (1, 5, 7, 11))):
        kind = _KINDS[(number * _A_VIDEO + slot) % len(_KINDS)]
        if rows := next(_places(kind, episode, clean, slot, random), None):
            _apply(kind, frames, *rows, random, noisy)
            checks = ("held", "frozen") if kind == "held" else (kind.partition(",")[0],)
            episode.planted.append(Planted(kind, checks, CAMERA, *rows))
    start, stop = next(_places("black", episode, clean, _A_VIDEO - 1, random))
    if turn in (1, 7):
        other = (frames[row] if start <= row < stop else noisy(clean[row][:, ::-1].copy()) for row in range(count))
        encode(video_path(root, "side"), other, episode.fps, encoder)
        episode.planted.append(Planted("twin_cameras", ("twin_cameras",), None, start, stop))
    encode(video_path(root, CAMERA), frames, episode.fps, "h264" if turn in (5, 11) else encoder)
    if turn in (5, 11):
        episode.planted.append(
            Planted("undecodable", ("undecodable",), CAMERA, *_damage(video_path(root, CAMERA), start))
        )


def _places(kind: str, episode: Episode, clean: list[Array], slot: int, random: Random) -> Iterator[tuple[int, int]]:
    """A freeze goes where it loses something: the state moves, and so does a 200th of the picture, by 30 levels."""
    first, last = (len(clean) * each // _A_VIDEO for each in (slot, slot + 1))
    for _ in range(50):
        length = min(length_of(random, episode.fps, 2.5), last - first - 30)
        length = max(length, 32) if kind == "held" else length
        start = int(random.integers(first + 10, last - length - 10))
        moved = np.ptp(episode.state[start : start + length], axis=0).max() / np.ptp(episode.state, axis=0).max()
        changed = np.mean(cv2.absdiff(clean[start - 1], clean[start + length - 1]) > 30)
        if not kind.startswith(("frozen", "held")) or (moved > 0.03 and changed > 0.005):
            yield start, start + length


def _apply(
    kind: str, frames: list[Array], start: int, stop: int, random: Random, noisy: Callable[[Array], Array]
) -> None:
    height, before, hold = len(frames[0]) * 2 // 3, frames[max(start - 1, 0)], int(random.integers(5, 11))
    level, tear, line = random.integers(16, 20), random.integers(3), random.integers(height // 4, height * 3 // 4)
    wanders, own = random.random() < 0.5, frames[start - 1 : stop]
    for row in range(start, stop):
        frame = frames[row].copy()
        if kind.startswith("frozen"):
            frame = noisy(before) if "fresh" in kind else before
        elif kind == "held":
            frame = own[(row - start + 1) // hold * hold]
        elif kind == "black":
            frame[:height], frame[height:] = level, 128
            frame = noisy(frame)
        elif kind == "blown_out":
            frame[:height], frame[height:] = (frame[:height] * 6.0 + 140).clip(max=235), 128
        else:
            below = frame[random.integers(height // 4, height * 3 // 4) if wanders else line : height]
            below[:] = (np.roll(below, below.shape[1] // 3, axis=1), 128, before[: len(below)])[tear]
        frames[row] = frame


def _damage(path: Path, near: int) -> tuple[int, int]:
    """Overwrites most of a packet. Gives the rows from its frame to the next keyframe, which all lean on it."""
    with av.open(str(path)) as container:
        packets = [(each.pts, each.pos, each.size, each.is_keyframe) for each in container.demux(video=0) if each.size]
    order = sorted(each[0] for each in packets)
    number = next(n for n in range(near, len(packets)) if packets[n][0] == max(each[0] for each in packets[: n + 1]))
    with path.open("r+b") as file:
        file.seek(packets[number][1] + 12)
        file.write(b"\xff" * (packets[number][2] - 12))
    stop = next((order.index(each[0]) for each in packets[number + 1 :] if each[3]), len(order))
    return order.index(min(each[0] for each in packets[number:])), stop
