"""Writes a ROS 2 bag as `ros2 bag record` does: a camera, its calibration, an arm's joints and their commands."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from rosbags.rosbag2 import StoragePlugin, Writer
from rosbags.typesys import Stores, get_typestore

from epireel.converters.api import scene

START_NS = 1_780_000_000 * 10**9
STORE = get_typestore(Stores.ROS2_HUMBLE)


def message(type_name: str, *values: Any, **fields: Any) -> Any:
    """`type_name` is spelled as in ROS 1."""
    kind: Any = STORE.types[type_name.replace("/", "/msg/")]
    return kind(*values, **fields)


def header(time_ns: int, frame: str = "") -> Any:
    return message("std_msgs/Header", message("builtin_interfaces/Time", *divmod(time_ns, 10**9)), frame)


def jpeg_message(time_ns: int, jpeg: bytes) -> Any:
    data = np.frombuffer(jpeg, np.uint8)
    return message("sensor_msgs/CompressedImage", header(time_ns, "camera"), "rgb8; jpeg compressed bgr8", data)


def joint_message(time_ns: int, positions: dict[str, float]) -> Any:
    values = np.array(list(positions.values()), np.float64)
    return message("sensor_msgs/JointState", header(time_ns), list(positions), values, np.zeros(0), np.zeros(0))


def camera_info(time_ns: int, height: int, width: int) -> Any:
    matrix = np.array([[width, 0, (width - 1) / 2], [0, width, (height - 1) / 2], [0, 0, 1]])
    lens = ("plumb_bob", np.zeros(5), matrix.ravel(), np.eye(3).ravel(), np.pad(matrix, ((0, 0), (0, 1))).ravel())
    region = message("sensor_msgs/RegionOfInterest", 0, 0, 0, 0, False)
    return message("sensor_msgs/CameraInfo", header(time_ns, "camera"), height, width, *lens, 0, 0, region)


def write_bag(folder: Path, messages: Iterable[tuple[str, int, Any]]) -> None:
    """Each is a topic, a log time and a message."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with Writer(folder, version=9, storage_plugin=StoragePlugin.MCAP) as writer:
        connections = {}
        for topic, logged, each in messages:
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, each.__msgtype__, typestore=STORE)
            writer.write(connections[topic], logged, STORE.serialize_cdr(each, each.__msgtype__))


def write_samples(root: Path, seconds: float, size: tuple[int, int]) -> None:
    write_bag(root / "ros" / "press_cube", sorted(_messages(seconds, size), key=lambda each: each[1]))


def _messages(seconds: float, size: tuple[int, int]) -> Iterator[tuple[str, int, Any]]:
    def joints(at: float) -> dict[str, float]:
        return {"shoulder": 0.9 - 0.4 * scene.lift(at), "elbow": 0.6 * scene.lift(at), "gripper": scene.lift(at)}

    yield "/camera/camera_info", START_NS, camera_info(START_NS, *size)
    for at in np.arange(0, seconds, 1 / 30).tolist():
        jpeg, now = cv2.imencode(".jpg", scene.view(at, size)[..., ::-1])[1], START_NS + round(at * 1e9)
        yield "/camera/image_raw/compressed", now + 20_000_000, jpeg_message(now, jpeg.tobytes())
    for at in np.arange(0, seconds, 1 / 100).tolist():
        now = START_NS + round(at * 1e9)
        yield "/joint_states", now + 1_000_000, joint_message(now, joints(at))
        targets = np.array(list(joints(at + 0.1).values()))
        layout = message("std_msgs/MultiArrayLayout", [], 0)
        yield "/arm_controller/commands", now, message("std_msgs/Float64MultiArray", layout, targets)
