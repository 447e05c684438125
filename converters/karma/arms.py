"""State and action at each row's time."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from epireel.converters.api import (
    SourceError,
    Span,
    Topic,
    Vector,
    nearest,
    numbers,
    spans_where,
)
from epireel.converters.karma.nodes import SIDES, Nodes

JOINTS = 6
WIDTH = JOINTS + 1
STATE_GAP_NS = 50_000_000
COMMAND_HOLD_NS = 1_000_000_000


@dataclass
class Motion:
    state: NDArray[Any]
    state_valid: NDArray[Any]
    action: NDArray[Any] | None = None
    action_valid: NDArray[Any] | None = None
    findings: list[Span] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def vector(space: str | None) -> Vector:
    parts = [*(f"joint_{number}" for number in range(JOINTS)), "gripper"]
    units = ["rad"] * JOINTS + ["0 closed to 1 open"]
    return Vector(space, [f"{side}_{part}" for side in SIDES for part in parts], units * len(SIDES))


def motion_at(times_ns: NDArray[Any], nodes: Nodes) -> Motion:
    shape = (len(times_ns), len(SIDES) * WIDTH)
    motion = Motion(np.zeros(shape, np.float32), np.zeros(shape, bool))
    for side, arm in nodes.arms.items():
        _require_nanoseconds(arm)
        values, has_gripper = _positions(arm)
        chosen = nearest(arm.times_ns, times_ns)
        half = _half(side)
        motion.state[:, half], motion.state_valid[:, half] = values[chosen], np.isfinite(values[chosen])
        motion.state_valid[:, half.stop - 1] &= has_gripper[chosen]
        is_far = np.abs(arm.times_ns[chosen] - times_ns) > STATE_GAP_NS
        motion.findings += spans_where(is_far, f"{side}_arm_gap")
        if not has_gripper.all():
            motion.notes.append(f"The {side} arm has no gripper value. It reads 0.0, with state_valid false.")
        if outside := int((is_far & ((times_ns < arm.times_ns[0]) | (times_ns > arm.times_ns[-1]))).sum()):
            motion.notes.append(
                f"{outside} of {len(times_ns)} rows lie outside the {side} arm's time range, and are bad."
            )
    motion.findings += spans_where(~np.isfinite(motion.state).all(axis=1), "state_not_finite")
    if nodes.arms and nodes.commands.keys() == nodes.arms.keys():
        motion.action, motion.action_valid = _actions(times_ns, nodes.commands)
    return motion


def _half(side: str) -> slice:
    return slice(SIDES.index(side) * WIDTH, (SIDES.index(side) + 1) * WIDTH)


def _actions(times_ns: NDArray[Any], commands: dict[str, Topic]) -> tuple[NDArray[Any], NDArray[Any]]:
    action, valid = np.zeros((len(times_ns), len(SIDES) * WIDTH), np.float32), np.ones(len(times_ns), bool)
    for side, topic in commands.items():
        _require_nanoseconds(topic)
        targets = _numbers(topic, "joint_pos", (JOINTS, WIDTH))
        last = np.searchsorted(topic.times_ns, times_ns, side="right") - 1
        if targets.shape[1] == JOINTS:
            raise SourceError(f"{topic.path}: the commands of {topic.name} have no gripper value.")
        action[:, _half(side)] = targets[last]
        valid &= (last >= 0) & (times_ns - topic.times_ns[last] <= COMMAND_HOLD_NS)
    valid &= np.isfinite(action).all(axis=1)
    action[~valid] = np.nan
    return action, valid


def _positions(arm: Topic) -> tuple[NDArray[Any], NDArray[Any]]:
    """Six joints and the gripper for each message, and whether it has a gripper."""
    joints = _numbers(arm, "joint_pos", (JOINTS, WIDTH))
    gripper = _gripper(arm)
    has_gripper = gripper.is_valid().to_numpy(zero_copy_only=False)
    stand_in = joints[:, JOINTS] if joints.shape[1] == WIDTH else 0
    with np.errstate(over="ignore"):
        values = np.where(has_gripper, gripper.to_numpy(zero_copy_only=False), stand_in).astype(np.float32)
    return np.column_stack([joints[:, :JOINTS], values]), has_gripper | (joints.shape[1] == WIDTH)


def _gripper(arm: Topic) -> pa.Array:
    if "gripper_pos" not in arm.values.column_names:
        return pa.nulls(len(arm.times_ns), pa.float64())
    values = arm.values["gripper_pos"].combine_chunks()
    if pa.types.is_list(values.type):
        offsets = values.offsets.to_numpy()
        values = values.values.take(pa.array(offsets[:-1], mask=np.diff(offsets) == 0))
    if not (pa.types.is_floating(values.type) or pa.types.is_integer(values.type) or pa.types.is_null(values.type)):
        raise SourceError(f"{arm.path}: gripper_pos of {arm.name} is not a number or a list of numbers.")
    return values.cast(pa.float64(), safe=False)


def _numbers(topic: Topic, name: str, widths: tuple[int, ...]) -> NDArray[Any]:
    values = numbers(topic.values[name], "float32") if name in topic.values.column_names else None
    if values is None or values.shape[1:] not in [(width,) for width in widths]:
        expected = " or ".join(map(str, widths))
        raise SourceError(f"{topic.path}: {name} of {topic.name} must be {expected} numbers, alike in every message.")
    return values


def _require_nanoseconds(topic: Topic) -> None:
    # Unix time in seconds, milliseconds or microseconds, read as nanoseconds, falls in January 1970.
    is_too_dense = len(topic.times_ns) > 1 and np.diff(topic.times_ns).mean() < 200_000
    if topic.times_ns[0] < 0 or (is_too_dense and topic.times_ns[-1] < 10**16):
        raise SourceError(f"{topic.path}: the log times of {topic.name} are not nanoseconds ({topic.times_ns[0]}...).")
