"""Drawings for the sample recordings: an arm that presses on a cube, seen by cameras and by a tactile pad.

    frames = (scene.view(row / 30, (240, 320)) for row in range(90))

`view`, `depth` and `tactile` give pictures, and `lift` and `pressure` the numbers that go with them.
"""

import math

import numpy as np

from epireel.schema.spans import Array

PERIOD_S = 2.4
_CUBES = ((222, 74, 60), (52, 132, 220), (238, 180, 42))


def lift(seconds: float) -> float:
    """The gripper's height over the cube, from 0 (touching) to 1."""
    return max(0.0, math.cos(2 * math.pi * seconds / PERIOD_S) * 0.65 + 0.35)


def pressure(seconds: float) -> float:
    """From 0 to 1, and above 0 exactly while the gripper touches."""
    return max(0.0, -math.cos(2 * math.pi * seconds / PERIOD_S) * 0.65 - 0.35) / 0.3


def _shapes(seconds: float, angle: float) -> tuple[Array, Array, Array]:
    """The arm's joints, the fingers and the cube, in units of the picture's size."""
    cube = np.array([0.6 + 0.1 * angle, 0.72])
    tip = cube - [0.1 * lift(seconds), 0.075 + 0.3 * lift(seconds)]
    base, wrist = np.array([0.17 - 0.05 * angle, 0.8]), tip - [0, 0.12]
    elbow = (base + wrist) / 2 - [0.12, 0.22 - 0.1 * lift(seconds)]
    spread = 0.03 + 0.025 * lift(seconds)
    offsets = np.array([[-spread, 0], [-spread, 0.03], [spread, 0.03], [spread, 0]])
    fingers = np.array([tip, wrist, wrist, tip]) + offsets
    return np.array([base, elbow, wrist]), fingers, cube + np.array([[-0.055, -0.07], [0.055, 0.07]])


def _draw(canvas: Array, seconds: float, angle: float, colours: list[tuple[int, ...]], is_smooth: bool) -> None:
    import cv2  # here, since every conversion imports this module

    line = cv2.LINE_AA if is_smooth else cv2.LINE_8
    height, width = canvas.shape[:2]
    arm, fingers, cube = (np.round(shape * [width, height]).astype(np.int32) for shape in _shapes(seconds, angle))
    cv2.rectangle(canvas, cube[0].tolist(), cube[1].tolist(), colours[0], -1)
    cv2.polylines(canvas, [arm], False, colours[1], max(2, width // 24), line)
    cv2.polylines(canvas, [fingers], False, colours[2], max(1, width // 70), line)
    for joint in arm.tolist():
        cv2.circle(canvas, joint, max(2, width // 34), colours[2], -1, line)


def view(seconds: float, size: tuple[int, int], angle: float = 0.0, cube: int = 0) -> Array:
    """RGB. `angle`, from -1 to 1, moves the camera."""
    heights = np.linspace(0, 1, size[0])[:, None, None]
    rows = np.where(heights < 0.62, [214, 222, 230] - 30 * heights, [190, 158, 118] - 50 * (heights - 0.62))
    canvas = np.repeat(rows.astype(np.uint8), size[1], axis=1)
    _draw(canvas, seconds, angle, [_CUBES[cube % len(_CUBES)], (244, 244, 240), (48, 52, 62)], is_smooth=True)
    return canvas


def depth(seconds: float, size: tuple[int, int], angle: float = 0.0) -> Array:
    """Millimetres, with a border of no reading."""
    heights = np.linspace(0, 1, size[0])[:, None]
    rows = np.where(heights < 0.62, 1500, 1500 - 2200 * (heights - 0.62))
    canvas = np.repeat(rows.astype(np.uint16), size[1], axis=1)
    _draw(canvas, seconds, angle, [(900,), (820,), (780,)], is_smooth=False)
    canvas[:, : size[1] // 40] = 0
    return canvas


def tactile(force: float, size: tuple[int, int], side: float = 0.0) -> Array:
    """A gel lit in three colours from three sides, dented by the cube's corner."""
    down = np.linspace(-1, 1, size[0], dtype=np.float32)[:, None]
    across = np.linspace(-1, 1, size[1], dtype=np.float32) - 0.15 * side
    dent = float(force) * np.exp(-((across / 0.45) ** 4)) * np.exp(-((down / 0.55) ** 4))
    lights = [
        120 + 22 * across + 230 * dent * across,
        135 + 18 * down + 230 * dent * down,
        160 - 120 * dent * (across + down),
    ]
    return np.stack(lights, axis=-1).clip(0, 255).astype(np.uint8)
