"""Which topics are arms and which their commands."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from epireel.converters.api import (
    McapFile,
    SourceError,
    Topic,
)

# MERGED from nodes.py: Which topics are arms and which their commands.


SIDES = ("left", "right")
_KNOWN_TOPIC = re.compile(r"/?[^/]+/(joint_state|joint_pos|left_pos|right_pos|chunk|record)")
_LEADER = re.compile(r"leader|gello")


@dataclass
class Nodes:
    topics: list[Topic] = field(default_factory=list)
    arms: dict[str, Topic] = field(default_factory=dict)
    commands: dict[str, Topic] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    not_kept: list[str] = field(default_factory=list)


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
        if command := _command_of(side, subscriptions.get(node_of(arm), []), nodes):
            nodes.commands[side] = command
    return nodes


def side_of(name: str) -> str | None:
    sides = [side for side in SIDES if side in name.lower()]
    return sides[0] if len(sides) == 1 else None


def node_of(topic: Topic) -> str:
    return _bare(topic.name).partition("/")[0]


def listed_nodes(meta: dict[str, Any]) -> list[dict[str, Any]]:
    nodes = meta.get("nodes")
    return [node for node in nodes if isinstance(node, dict)] if isinstance(nodes, list) else []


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
        raise SourceError(f"{path} holds {encoding} messages ({topic}), and only karma's JSON ones can be read.")
    raise SourceError(f"{path} has no /<arm>/joint_state topic. It holds {topic}.")


def _assign_arms(nodes: Nodes) -> None:
    arms = [topic for topic in nodes.topics if topic.name.endswith("/joint_state") and not _LEADER.search(topic.name)]
    for arm in arms:
        side = side_of(node_of(arm))
        if side is None and len(arms) == 1:
            side = "left"
            nodes.notes.append(f"The only arm, {node_of(arm)}, names no side. It fills the left half of the state.")
        if side is None or side in nodes.arms:
            names = ", ".join(f"{each.name} in {each.path}" for each in arms)
            raise SourceError(f"The arms' names do not tell one left from one right: {names}.")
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
            or (topic.name.endswith("/joint_pos") and (side_of(node_of(topic)) or "left") == side)
        ]
    if len(fitting) == 1:
        return fitting[0]
    cause = f"could be any of {', '.join(topic.name for topic in fitting)}" if fitting else "were not recorded"
    nodes.notes.append(f"The {side} arm's commands {cause}, so there are no actions.")
    return None


# MERGED from names.py: What the files of a karma episode are called.


META = "session_meta.json"
VIDEO_SUFFIX = "-images-rgb.mp4"
TIMES_SUFFIX = "-rgb-timestamp.npy"
_VIDEO = re.compile(r"(.*)-images-rgb(?:-(\w+)_rgb)?\.mp4", re.DOTALL)


def camera_of(file: str) -> tuple[str, str] | None:
    """For a video, its node and its camera. The two eyes of a stereo node are two cameras with one timestamp file."""
    match = _VIDEO.fullmatch(file)
    return (match[1], f"{match[1]}_{match[2]}" if match[2] else match[1]) if match else None
