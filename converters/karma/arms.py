"""The arms: which topics are their states and commands, and their values at each row's time.

Nodes may have any name. An arm is found by its `joint_state` topic. Its commands are found by the subscriptions in the
metadata, or else by their names. If neither gives one topic for each arm, the episode has no actions.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from epireel.converters.api import (
    McapFile,
    SourceError,
    Span,
    Topic,
    Vector,
    nearest,
    numbers,
    spans_where,
)

SIDES = ("left", "right")
STATE_GAP_NS = 50_000_000
COMMAND_HOLD_NS = 1_000_000_000
_JOINTS = 6
_WIDTH = _JOINTS + 1
_KNOWN_TOPIC = re.compile(r"/?[^/]+/(joint_state|joint_pos|left_pos|right_pos|chunk|record)")
_LEADER = re.compile(r"leader|gello")


@dataclass
class Nodes:
    """The topics that are kept, and among them each side's state and commands."""

    topics: list[Topic] = field(default_factory=list)
    arms: dict[str, Topic] = field(default_factory=dict)
    commands: dict[str, Topic] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    not_kept: list[str] = field(default_factory=list)


@dataclass
class Motion:
    """State and action for each row."""

    state: NDArray[Any]
    state_valid: NDArray[Any]
    action: NDArray[Any] | None = None
    action_valid: NDArray[Any] | None = None
    findings: list[Span] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def read_nodes(files: dict[str, Path], meta: dict[str, Any]) -> Nodes:
    subscriptions = _subscriptions(meta)
    subscribed = {topic for topics in subscriptions.values() for topic in topics}
    nodes, foreign = Nodes(), []
    for name, path in files.items():
        topics, skipped = McapFile(path).topics(
            lambda topic: bool(_KNOWN_TOPIC.fullmatch(topic)) or _bare(topic) in subscribed
        )
        nodes.topics += topics
        nodes.not_kept += sorted(f"{name}: the topic {topic}" for topic, _ in skipped)
        nodes.notes += [
            f"{topic.name} was out of time order, and was sorted." for topic in topics if topic.was_unordered
        ]
        foreign += [(path, topic, encoding) for topic, encoding in skipped if encoding != "json"]
        if skipped and not topics and side_of(name) and not _LEADER.search(name) and "camera" not in name:
            _refuse_arm(path, *min(skipped, key=lambda channel: (channel[1] == "json", channel[0])))
    for path, topic, encoding in foreign:
        if topic.endswith(("robot-state", "joint_state")) or not nodes.topics:
            _refuse_arm(path, topic, encoding)
    _assign_arms(nodes)
    for side, arm in nodes.arms.items():
        if command := _command_of(side, subscriptions.get(_node_of(arm), []), nodes):
            nodes.commands[side] = command
    return nodes


def motion_at(times_ns: NDArray[Any], nodes: Nodes) -> Motion:
    shape = (len(times_ns), len(SIDES) * _WIDTH)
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
                f"{outside} of {len(times_ns)} rows are outside the {side} arm's time range, and are bad."
            )
    motion.findings += spans_where(~np.isfinite(motion.state).all(axis=1), "state_not_finite")
    if nodes.arms and nodes.commands.keys() == nodes.arms.keys():
        motion.action, motion.action_valid = _actions(times_ns, nodes.commands)
    return motion


def vector(space: str | None) -> Vector:
    parts = [*(f"joint_{number}" for number in range(_JOINTS)), "gripper"]
    units = ["rad"] * _JOINTS + ["0 closed to 1 open"]
    return Vector(space, [f"{side}_{part}" for side in SIDES for part in parts], units * len(SIDES))


def side_of(name: str) -> str | None:
    """The side that a name has in it, if it has exactly one."""
    sides = [side for side in SIDES if side in name.lower()]
    return sides[0] if len(sides) == 1 else None


def listed_nodes(meta: dict[str, Any]) -> list[dict[str, Any]]:
    nodes = meta.get("nodes")
    return [node for node in nodes if isinstance(node, dict)] if isinstance(nodes, list) else []


def _node_of(topic: Topic) -> str:
    return _bare(topic.name).partition("/")[0]


def _bare(topic: str) -> str:
    return topic.lstrip("/")


def _subscriptions(meta: dict[str, Any]) -> dict[str, list[str]]:
    return {
        str(node.get("name")): [_bare(str(topic)) for topic in node["subscribed_topics"]]
        for node in listed_nodes(meta)
        if isinstance(node.get("subscribed_topics"), list) and "joint_state" in str(node.get("published_topics"))
    }


def _refuse_arm(path: Path, topic: str, encoding: str) -> None:
    if encoding != "json":
        raise SourceError(f"{path} holds {encoding} messages ({topic}). Only karma's JSON messages can be read.")
    raise SourceError(f"{path} has no /<arm>/joint_state topic. It holds {topic}.")


def _assign_arms(nodes: Nodes) -> None:
    arms = [topic for topic in nodes.topics if topic.name.endswith("/joint_state") and not _LEADER.search(topic.name)]
    for arm in arms:
        side = side_of(_node_of(arm))
        if side is None and len(arms) == 1:
            side = "left"
            nodes.notes.append(f"The only arm, {_node_of(arm)}, has no side in its name. It is stored as the left arm.")
        if side is None or side in nodes.arms:
            names = ", ".join(f"{each.name} in {each.path}" for each in arms)
            raise SourceError(f"The names must show one left arm and one right arm, but the arms are {names}.")
        nodes.arms[side] = arm


def _command_of(side: str, subscribed: list[str], nodes: Nodes) -> Topic | None:
    commands = [topic for topic in nodes.topics if "joint_pos" in topic.values.column_names]
    if subscribed:
        fitting = [topic for topic in commands if _bare(topic.name) in subscribed]
    else:
        fitting = [
            topic
            for topic in commands
            if topic.name.endswith(f"/{side}_pos")
            or (topic.name.endswith("/joint_pos") and (side_of(_node_of(topic)) or "left") == side)
        ]
    if len(fitting) == 1:
        return fitting[0]
    cause = f"could be any of {', '.join(topic.name for topic in fitting)}" if fitting else "were not recorded"
    nodes.notes.append(f"The {side} arm's commands {cause}, so there are no actions.")
    return None


def _half(side: str) -> slice:
    return slice(SIDES.index(side) * _WIDTH, (SIDES.index(side) + 1) * _WIDTH)


def _actions(times_ns: NDArray[Any], commands: dict[str, Topic]) -> tuple[NDArray[Any], NDArray[Any]]:
    action, valid = np.zeros((len(times_ns), len(SIDES) * _WIDTH), np.float32), np.ones(len(times_ns), bool)
    for side, topic in commands.items():
        _require_nanoseconds(topic)
        targets = _numbers(topic, "joint_pos", (_JOINTS, _WIDTH))
        last = np.searchsorted(topic.times_ns, times_ns, side="right") - 1
        if targets.shape[1] == _JOINTS:
            raise SourceError(f"{topic.path}: the commands of {topic.name} have no gripper value.")
        action[:, _half(side)] = targets[last]
        valid &= (last >= 0) & (times_ns - topic.times_ns[last] <= COMMAND_HOLD_NS)
    valid &= np.isfinite(action).all(axis=1)
    action[~valid] = np.nan
    return action, valid


def _positions(arm: Topic) -> tuple[NDArray[Any], NDArray[Any]]:
    """Six joints and the gripper for each message, and whether it has a gripper."""
    joints = _numbers(arm, "joint_pos", (_JOINTS, _WIDTH))
    gripper = _gripper(arm)
    has_gripper = gripper.is_valid().to_numpy(zero_copy_only=False)
    fallback = joints[:, _JOINTS] if joints.shape[1] == _WIDTH else 0
    with np.errstate(over="ignore"):
        values = np.where(has_gripper, gripper.to_numpy(zero_copy_only=False), fallback).astype(np.float32)
    return np.column_stack([joints[:, :_JOINTS], values]), has_gripper | (joints.shape[1] == _WIDTH)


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
        raise SourceError(f"{topic.path}: {name} of {topic.name} must be {expected} numbers, the same in all messages.")
    return values


def _require_nanoseconds(topic: Topic) -> None:
    # Unix time in seconds, milliseconds or microseconds, read as nanoseconds, falls in January 1970.
    is_too_dense = len(topic.times_ns) > 1 and np.diff(topic.times_ns).mean() < 200_000
    if topic.times_ns[0] < 0 or (is_too_dense and topic.times_ns[-1] < 10**16):
        raise SourceError(f"{topic.path}: the log times of {topic.name} are not nanoseconds ({topic.times_ns[0]}...).")
