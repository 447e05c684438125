"""Bags in every container, written by `rosbags` and `mcap`, with pictures that show their own numbers."""

import io
import struct
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from mcap.writer import Writer as McapWriter
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from epireel.converters.ros.sample import START_NS, STORE, header, joint_message, jpeg_message, message
from support.commands import command
from support.shared import shared

MS = 10**6
SIZE = (48, 64)
KINDS = ("bag", "bag-bz2", "bag-lz4", "db3", "db3-file", "db3-message", "mcap", "mcap-storage", "mcap-file")
VIDEO = "builtin_interfaces/Time timestamp\nstring frame_id\nuint8[] data\nstring format"
PACKET = "std_msgs/Header header\nint32 width\nint32 height\nstring encoding\nuint64 pts\nuint8 flags\nuint8[] data"


def kinds(*names, light):
    return [pytest.param(name, marks=[] if name in light else [pytest.mark.heavy]) for name in names]


def store_with(**definitions):
    """The standard types, and others by names such as `lab__Grip`."""
    store = get_typestore(Stores.ROS2_HUMBLE)
    for name, text in definitions.items():
        store.register(get_types_from_msg(text, name.replace("__", "/msg/")))
    return store


def write(path, messages, kind="mcap", store=STORE):
    """Each message is a topic, a log time and a ROS 2 message. Gives the file or the folder."""
    container, _, packing = kind.partition("-")
    path.parent.mkdir(parents=True, exist_ok=True)
    messages, connections = sorted(messages, key=lambda each: each[1]), {}
    if container == "bag":
        writer, ros1 = rosbag1.Writer(path := path.with_suffix(".bag")), get_typestore(Stores.EMPTY)
        seq = get_typestore(Stores.ROS1_NOETIC).fielddefs["std_msgs/msg/Header"]
        ros1.fielddefs |= store.fielddefs | {"std_msgs/msg/Header": seq}
        writer.chunk_threshold = 8000
        if packing:
            writer.set_compression(writer.CompressionFormat[packing.upper()])
    else:
        plugin = rosbag2.StoragePlugin.MCAP if container == "mcap" else rosbag2.StoragePlugin.SQLITE3
        writer = rosbag2.Writer(path, version=9, storage_plugin=plugin)
        if packing:
            writer.set_compression(rosbag2.CompressionMode[packing.upper()], rosbag2.CompressionFormat.ZSTD)
    with writer:
        for topic, logged, each in messages:
            name = each.__msgtype__
            if (topic, name) not in connections:
                connections[topic, name] = writer.add_connection(
                    topic, name, typestore=ros1 if container == "bag" else store
                )
            data = store.serialize_cdr(each, name)
            writer.write(
                connections[topic, name], logged, store.cdr_to_ros1(data, name) if container == "bag" else data
            )
    return path


def write_mcap(path, channels, messages, **options):
    """`channels` has each topic's encoding, and its schema's name, encoding and bytes. Messages have their bytes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        writer = McapWriter(file, **options)
        writer.start()
        numbers = {
            topic: writer.register_channel(topic, encoding, writer.register_schema(*schema))
            for topic, (encoding, *schema) in channels.items()
        }
        for number, (topic, logged, data) in enumerate(messages):
            writer.add_message(numbers[topic], logged, bytes(data), logged - 5, sequence=3 * number)
        writer.finish()
    return path


def picture(number, size=SIZE):
    """Red tells the number, and blue is low, so that swapped channels show."""
    return np.full((*size, 3), (40 + 4 * number, 120, 10), np.uint8)


def numbers_in(pictures, step=1):
    pictures = np.asarray(pictures)
    assert (pictures[..., 2] < 25).all()
    return np.rint((pictures[..., 0].mean(axis=(1, 2)) - 40) / 4 / step).astype(int).tolist()


def jpeg(rgb):
    return cv2.imencode(".jpg", rgb[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 95])[1].tobytes()


def compressed(time_ns, data, text):
    return message("sensor_msgs/CompressedImage", header(time_ns), text, np.frombuffer(data, np.uint8))


def raw(time_ns, samples, encoding, padding=0, big=False, height=None):
    rows = np.ascontiguousarray(samples.astype(samples.dtype.newbyteorder(">" if big else "<")))
    rows = np.pad(rows.view(np.uint8).reshape(len(rows), -1), ((0, 0), (0, padding)), constant_values=77)
    size = height or samples.shape[0], samples.shape[1]
    return message("sensor_msgs/Image", header(time_ns), *size, encoding, int(big), rows.shape[1], rows.ravel())


def floats(values):
    return message("std_msgs/Float64MultiArray", message("std_msgs/MultiArrayLayout", [], 0), np.array(values, float))


def at(milliseconds):
    return START_NS + round(milliseconds * MS)


def session(frames=10, latency_ms=30, skew_ms=0):
    """A JPEG camera at 10 Hz, a raw one at 20 Hz, and two joints at 100 Hz whose positions tell the time."""
    for n in range(frames):
        yield "/top/compressed", at(100 * n + latency_ms), jpeg_message(at(100 * n + skew_ms), jpeg(picture(n)))
    for n in range(2 * frames):
        yield "/wrist/image_raw", at(50 * n + 2), raw(at(50 * n + skew_ms), picture(n, (6, 8)), "rgb8")
    for n in range(10 * frames):
        positions = [("b", -n / 100), ("a", n / 100)][:: 1 if n % 3 else -1]
        yield "/joint_states", at(10 * n + 1), joint_message(at(10 * n + skew_ms), dict(positions))


def packets(count, codec="libx264", **options):
    """Annex B, with a keyframe every 5 frames. Frame n shows the number 3 n."""
    parameters = "keyint=5:min-keyint=5:scenecut=0:repeat-headers=1:" + options.get("more", "bframes=0")
    own = {"x264-params": parameters} if codec == "libx264" else {"x265-params": f"{parameters}:log-level=none:pools=1"}
    encoder = av.CodecContext.create(codec, "w")
    encoder.height, encoder.width, encoder.pix_fmt = *SIZE, "yuv420p"
    encoder.time_base, encoder.options, encoder.thread_count = Fraction(1, 10), own | {"crf": "5"}, 1
    frames = [av.VideoFrame.from_ndarray(picture(3 * n), "rgb24") for n in range(count)]
    for number, frame in enumerate(frames):
        frame.pts = number
    return [(packet.pts, bytes(packet)) for frame in [*frames, None] for packet in encoder.encode(frame)]


def rvl(depth):
    """Wilson's run-length, variable-length code, a value at a time."""
    values, numbers, place, last = depth.ravel().tolist(), [], 0, 0
    while place < len(values):
        start = place
        while place < len(values) and not values[place]:
            place += 1
        filled = place
        while place < len(values) and values[place]:
            place += 1
        numbers += [filled - start, place - filled]
        for value in values[filled:place]:
            numbers.append(2 * (value - last) if value >= last else 2 * (last - value) - 1)
            last = value
    digits = io.StringIO()
    for number in numbers:
        while number > 7:
            digits.write(f"{number & 7 | 8:x}")
            number >>= 3
        digits.write(f"{number:x}")
    text = digits.getvalue()
    return b"".join(struct.pack("<I", int(text[n : n + 8].ljust(8, "0"), 16)) for n in range(0, len(text), 8))


def assert_vouched(store, source):
    output = command("verify", store, "--deep", "--against", source)
    assert "The originals are safe to delete" in output, output


DEMONSTRATIONS = [(1.0, 3.0), (6.0, 8.5), (11.5, 13.0)]
"""From which second to which there are commands."""
JOINTS = [f"joint{n}" for n in range(1, 7)]
MAPPING = """\
fps: 15
rules:
  - where: {source: ros}
    streams: {top: /camera/image_raw/compressed, wrist: /wrist/image_raw}
    state: [{from: /joint_states/position, take: [joint1, joint3], as: [pan, elbow], unit: rad}]
    action: [{from: /arm/command/data, take: [0, 2], as: [pan, elbow], unit: rad}]
    task: press the cube
    cut: {gap: 2s, in: /arm/command/data}
"""


def angles(seconds):
    return np.sin(np.multiply.outer(seconds, 0.3 * np.arange(1, 7)))


def teleoperation(path):
    """14 s of real footage in two cameras. Gives the JPEGs of the one and the pixels of the other."""
    with av.open(str(shared("footage/robot_wrist_640x480_av1.mp4"))) as clip:
        decoded = zip(clip.decode(video=0), range(420), strict=False)
        frames = [frame.to_ndarray(width=128, height=96, format="rgb24") for frame, _ in decoded]
    jpegs, wrist, draw, messages = list(map(jpeg, frames)), frames[::-1], np.random.default_rng(0), []
    for n, (top, pixels) in enumerate(zip(jpegs, wrist, strict=True)):
        now = at(1000 * n / 30)
        messages.append(("/camera/image_raw/compressed", now + int(draw.integers(20, 45)) * MS, jpeg_message(now, top)))
        messages.append(("/wrist/image_raw", now + 30 * MS, raw(now + 4 * MS, pixels[..., ::-1], "bgr8")))
    for n in range(14 * 200):
        positions = {JOINTS[joint]: angles(n / 200)[joint] for joint in draw.permutation(6)}
        messages.append(("/joint_states", at(5 * n + 1), joint_message(at(5 * n), positions)))
    for start, stop in DEMONSTRATIONS:
        moments = np.arange(round(50 * start), round(50 * stop) + 1) / 50
        messages += [("/arm/command", at(1000 * moment), floats(angles(moment + 0.1))) for moment in moments]
    write(path, messages)
    return jpegs, wrist
