"""Every kind of picture that a message can hold."""

import base64
import json
import struct

import cv2
import numpy as np
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, timestamp_pb2
from rosbags import rosbag1
from rosbags.typesys import Stores, get_typestore

from epireel.converters.ros.sample import STORE, header, message
from support import bags
from support.bags import assert_vouched, at, compressed, jpeg, numbers_in, picture, raw, write
from support.commands import command, converted, refusal

pytestmark = pytest.mark.pins
DRAW = np.random.default_rng(0)
RGB, DEEP = DRAW.integers(0, 256, (6, 8, 3), np.uint8), DRAW.integers(0, 1 << 16, (6, 8, 3), np.uint16)
DEPTH = DEEP[..., 0] * (DRAW.random((6, 8)) < 0.7)
METRES = np.float32([[0.4004, 1.2346, np.nan, np.inf, 70, -1, 0, 65.535]] * 6)


def episode_of(tmp_path, messages, **options):
    """Each is sent twice, on a topic of its name."""
    source = write(
        tmp_path / "run", [(f"/{name}", at(n), make(at(n))) for name, make in messages.items() for n in (0, 50)]
    )
    (episode,) = converted(source, tmp_path / "store", **options)
    return episode


def sent(*arguments, **options):
    return lambda time: raw(time, *arguments, **options)


def bits_of(episode, name, count, dtype):
    return np.stack([episode[f"{name}_bits{n}"][1] for n in range(count)], axis=-1).view(dtype)


@pytest.mark.parametrize(("padding", "big"), [(0, False), (5, True)])
def test_raw_pictures_keep_every_bit(padding, big, tmp_path):
    alpha, yuv = np.dstack([RGB, RGB[..., 0]]), np.tile(np.uint8([[90, 81], [240, 81]]), (6, 4, 1))  # red
    nv12 = np.vstack([np.full((6, 8), 81, np.uint8), np.tile(np.uint8([90, 240]), (3, 4))])
    given = {"rgb8": RGB, "bgr8": RGB[..., ::-1], "8UC3": RGB[..., ::-1], "mono8": RGB[..., 0], "rgba8": alpha}
    given |= {"bgra8": np.dstack([RGB[..., ::-1], np.full((6, 8), 255, np.uint8)]), "bgr16": DEEP[..., ::-1]}
    given |= {"mono16": DEPTH, "16UC1": DEPTH, "32FC1": METRES, "yuv422": yuv, "yuv422_yuy2": yuv[..., ::-1]}
    messages = {name: sent(samples, name, padding, big) for name, samples in given.items()}
    episode = episode_of(tmp_path, messages | {"nv12": sent(nv12, "nv12", padding, height=6)})
    shown = dict.fromkeys(("rgb8", "bgr8", "8UC3", "rgba8", "bgra8"), RGB) | {"mono16": DEPTH, "16UC1": DEPTH}
    shown |= {"mono8": RGB[..., [0, 0, 0]], "bgr16": DEEP >> 8, "32FC1": [[400, 1235, 0, 0, 0, 0, 0, 65535]] * 6}
    for name, pixels in shown.items():
        np.testing.assert_array_equal(episode[name][1], pixels, name)
    for name in ("yuv422", "yuv422_yuy2", "nv12"):
        assert np.abs(episode[name][1] - np.array([255, 0, 0])).max() < 3
    assert bits_of(episode, "32FC1", 2, "<f4").tobytes() == METRES.tobytes() and "bgra8_bits0" not in episode
    assert np.array_equal(bits_of(episode, "rgba8", 2, "u1"), alpha)
    assert np.array_equal(bits_of(episode, "yuv422", 1, "u1"), yuv) and np.array_equal(episode["nv12_bits0"][0], nv12)
    assert [episode.record.keys[name].kind for name in ("mono16", "16UC1", "32FC1")] == ["grey16", "depth", "depth"]
    assert_vouched(tmp_path / "store", tmp_path / "run")


def test_a_mosaic_gets_its_colours_and_each_pixel_keeps_its_sample(tmp_path):
    def channels(pattern):
        return np.tile(np.reshape(["rgb".index(colour) for colour in pattern], (2, 2, 1)), (3, 4, 1))

    patterns, flat = ("rggb", "bggr", "gbrg", "grbg"), picture(9, (6, 8))
    messages = {
        f"{name}_{pattern}": sent(np.take_along_axis(scene, channels(pattern), 2), f"bayer_{pattern}8")
        for pattern in patterns
        for name, scene in {"flat": flat, "noise": RGB}.items()
    }
    episode = episode_of(tmp_path, messages)
    for pattern in patterns:
        assert np.array_equal(episode[f"flat_{pattern}"][0], flat)
        assert not np.take_along_axis(episode[f"noise_{pattern}"][0] != RGB, channels(pattern), 2).any()
    assert_vouched(tmp_path / "store", tmp_path / "run")


def test_compressed_pictures_are_copied_in_their_channel_order_and_depth_is_exact(tmp_path):
    def png(pixels):
        return cv2.imencode(".png", pixels)[1].tobytes()

    usual, swapped, start = jpeg(picture(3)), jpeg(picture(3)[..., ::-1]), struct.pack("<iff", 0, 10100, -1009)
    sized = struct.pack("<II", 8, 6) + bags.rvl(DEPTH)
    given = {
        "a": (usual, "jpeg"),
        "b": (usual + bytes(7), "rgb8; jpeg compressed bgr8"),
        "c": (swapped, "bgr8; jpeg compressed rgb8"),
        "d": (swapped, "rgb8; jpeg compressed "),
        "e": (png(picture(3)[..., ::-1]), "png"),
        "png16": (png(DEPTH), "16UC1; png compressed "),
        "depth": (start + png(DEPTH), "16UC1; compressedDepth"),
        "rvl": (start + sized, "16UC1; compressedDepth rvl"),
        "inverse": (start + png(DEPTH), "32FC1; compressedDepth png"),
        "inverse_rvl": (start + sized, "32FC1; compressedDepth rvl"),
    }
    episode = episode_of(tmp_path, {name: lambda time, own=own: compressed(time, *own) for name, own in given.items()})
    assert numbers_in([episode[name][0] for name in "abcde"]) == [3] * 5
    assert [episode.record.streams[name].codec for name in "ae"] == ["jpeg", "png"]
    assert all(np.array_equal(episode[name][1], DEPTH) for name in ("png16", "depth", "rvl"))
    metres = np.where(DEPTH > 0, 10100 / (DEPTH + 1009.0), np.nan)
    for name in ("inverse", "inverse_rvl"):
        assert np.abs(episode[name][1] - np.nan_to_num(metres) * 1000).max() < 0.501
        np.testing.assert_allclose(bits_of(episode, name, 2, "<f4")[..., 0], metres, rtol=1e-6)
    assert_vouched(tmp_path / "store", tmp_path / "run")


def test_broken_pictures_and_pauses_spoil_only_their_rows(tmp_path):
    images = {n: jpeg(picture(n)) for n in range(12)} | {2: b"", 4: jpeg(picture(4))[:300], 6: jpeg(picture(6, (8, 8)))}
    messages = [("/a", at(100 * n), compressed(at(100 * n), data, "jpeg")) for n, data in images.items()]
    messages[0] = ("/a", at(0), compressed(at(0), images[0] + b"rest of the buffer", "jpeg"))
    messages += [("/b", at(100 * n), raw(at(100 * n), picture(n, (4, 4 + (n == 1))), "rgb8")) for n in range(8)]
    messages += [("/c", at(0), raw(at(0), METRES, "32SC1"))]
    (episode,) = converted(write(tmp_path / "run", messages), tmp_path / "store")
    reasons = {row: each for row, each in enumerate(episode.table["bad_reasons"].to_pylist()) if each}
    assert reasons == {1: ["b_lost"], 2: ["a_lost"], 4: ["a_lost"], 6: ["a_lost"], 10: ["b_gap"], 11: ["b_gap"]}
    assert numbers_in(episode["a"][:]) == [0, 1, 3, 3, 5, 5, 7, 7, 8, 9, 10, 11]
    assert "32SC1" in episode.metadata["not_kept"][0]
    assert "not safe to delete" in command("verify", tmp_path / "store", "--deep", "--against", tmp_path / "run")


def video_bag(tmp_path, packets, kind="foxglove", codec="h264"):
    """`packets` are pairs of a frame's number and bytes, in the order of their arrival."""
    store = bags.store_with(
        foxglove_msgs__CompressedVideo=bags.VIDEO, ffmpeg_image_transport_msgs__FFMPEGPacket=bags.PACKET
    )
    messages = []
    for place, (number, data) in enumerate(packets):
        head, data = header(at(20 * number)), np.frombuffer(data, np.uint8)
        if kind == "ffmpeg":
            each = store.types["ffmpeg_image_transport_msgs/msg/FFMPEGPacket"](head, 64, 48, codec, number, 0, data)
        elif kind == "foxglove":
            each = store.types["foxglove_msgs/msg/CompressedVideo"](head.stamp, "", data, codec)
        else:
            each = message("sensor_msgs/CompressedImage", head, codec, data)
        messages.append(("/video", at(20 * (place + packets[0][0])), each))
    return write(tmp_path / "run", messages, store=store)


@pytest.mark.parametrize(
    ("kind", "encoder", "codec", "more"),
    [
        ("foxglove", "libx264", "h264", "bframes=0"),
        ("image", "libx264", "h264", "bframes=0:slices=2"),
        ("ffmpeg", "libx264", "libx264", "bframes=2:b-adapt=0"),
        ("ffmpeg", "libx265", "hevc_nvenc", "bframes=0"),
    ],
)
def test_video_that_begins_between_keyframes_is_copied_and_its_first_rows_are_bad(kind, encoder, codec, more, tmp_path):
    source = video_bag(tmp_path, bags.packets(15, encoder, more=more)[2:], kind, codec)
    (episode,) = converted(source, tmp_path / "store")
    assert episode["bad"].tolist() == [True] * 3 + [False] * 10 and not episode.record.lossy
    assert numbers_in(episode["video"][3:], 3) == list(range(5, 15))
    assert episode["timestamp_ns"][3:].tolist() == [at(20 * n) for n in range(5, 15)]
    assert "3 of the messages of /video" in command("verify", tmp_path / "store", "--deep", "--against", source)


def test_parameter_sets_may_come_alone_and_a_cut_copies_packets(tmp_path):
    (_, first), *rest = bags.packets(10)
    slices = first.index(b"\0\0\1\x65")
    source = video_bag(tmp_path, [(0, first[:slices]), (0, first[slices:]), *rest])
    (episode,) = converted(source, tmp_path / "store", fps=25)
    assert numbers_in(episode["video"][:], 3) == [0, 2, 4, 6, 8] and episode.record.streams["video"].codec == "h264"
    assert "No problems" in command("verify", tmp_path / "store", "--deep", "--against", source)


def test_a_lost_packet_spoils_the_rows_up_to_the_next_keyframe(tmp_path):
    packets = [each for each in bags.packets(10) if each[0] != 2]
    (episode,) = converted(video_bag(tmp_path, packets), tmp_path / "store")
    assert episode["bad"].tolist() == [False] * 2 + [True] * 2 + [False] * 5


def test_video_without_a_keyframe_is_refused(tmp_path):
    cause = refusal(source := video_bag(tmp_path, bags.packets(5)[1:]), tmp_path / "store")
    assert str(source) in cause and "no h264 keyframe" in cause


def foxglove_types():
    """As in Foxglove's schemas, but only the fields that are used here."""
    field, own = (
        descriptor_pb2.FieldDescriptorProto,
        descriptor_pb2.FileDescriptorProto(name="f.proto", syntax="proto3"),
    )
    stamp = ("timestamp", "message", ".google.protobuf.Timestamp")
    kinds = {
        "CompressedImage": [stamp, ("data", "bytes"), ("format", "string")],
        "RawImage": [
            stamp,
            *((name, "fixed32") for name in ("width", "height", "step")),
            ("encoding", "string"),
            ("data", "bytes"),
        ],
        "CameraCalibration": [stamp, ("width", "fixed32"), ("height", "fixed32"), ("K", "doubles")],
        "Arm": [stamp, ("names", "strings"), ("q", "doubles"), ("mode", "int32"), ("next", "message", ".foxglove.Arm")],
    }
    own.package, own.dependency[:] = "foxglove", ["google/protobuf/timestamp.proto"]
    for name, members in kinds.items():
        kind = own.message_type.add(name=name)
        for number, (key, of, *target) in enumerate(members, 1):
            is_list = of in ("doubles", "strings")
            how = {
                "type": getattr(field, f"TYPE_{of[: -1 if is_list else None].upper()}"),
                "label": 3 if is_list else 1,
            }
            kind.field.add(name=key, number=number, **how, **({"type_name": target[0]} if target else {}))
    files, pool = descriptor_pb2.FileDescriptorSet(), descriptor_pool.DescriptorPool()
    timestamp_pb2.DESCRIPTOR.CopyToProto(files.file.add())
    files.file.append(own)
    for file in files.file:
        pool.Add(file)
    classes = {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"foxglove.{name}")) for name in kinds}
    return classes, files.SerializeToString()


@pytest.mark.parametrize("encoding", ["protobuf", "json"])
def test_foxgloves_messages(encoding, tmp_path):
    (classes, descriptors), messages = foxglove_types(), []
    for n in range(4):
        values = {
            "CompressedImage": {"data": jpeg(picture(n)), "format": "jpeg"},
            "RawImage": {"width": 8, "height": 6, "step": 16, "encoding": "16UC1", "data": (DEPTH + n).tobytes()},
            "CameraCalibration": {"width": 64, "height": 48, "K": [50.0, 0, 32, 0, 51, 24, 0, 0, 1]},
            "Arm": {"names": ["y", "x"], "q": [n + 0.5, 0.0], "mode": n, **({"next": {"mode": 1}} if n else {})},
        }
        for name, fields in values.items():
            seconds, rest = divmod(at(100 * n), 10**9)
            if encoding == "json":
                fields["timestamp"] = {"sec": seconds, "nsec": rest}
                data = json.dumps(fields, default=lambda data: base64.b64encode(data).decode()).encode()
            else:
                data = classes[name](timestamp={"seconds": seconds, "nanos": rest}, **fields).SerializeToString()
            messages.append((name, at(100 * n + 9), data))
    schema = ("protobuf", descriptors) if encoding == "protobuf" else ("jsonschema", b"{}")
    source = bags.write_mcap(
        tmp_path / "run.mcap", {n: (encoding, f"foxglove.{n}", *schema) for n in classes}, messages
    )
    (episode,) = converted(source, tmp_path / "store", mapping={"state": [{"from": "Arm/q", "take": ["y"]}]})
    assert episode["timestamp_ns"].tolist() == [at(100 * n) for n in range(4)]
    assert numbers_in(episode["CompressedImage"][:]) == [0, 1, 2, 3] and np.array_equal(
        episode["RawImage"][3], DEPTH + 3
    )
    assert episode["state"].ravel().tolist() == [0.5, 1.5, 2.5, 3.5]
    assert episode.metadata["calibration"]["cameras"]["CameraCalibration"]["intrinsics"]["fy"] == 51
    assert_vouched(tmp_path / "store", source)


@pytest.mark.parametrize(("unit", "kind"), [(0.001, "depth"), (0.0001, "grey16")])
def test_realsense_appends_its_unit_to_each_picture(unit, kind, tmp_path):
    ros1, name = get_typestore(Stores.ROS1_NOETIC), "sensor_msgs/msg/Image"
    data = bytes(STORE.cdr_to_ros1(STORE.serialize_cdr(raw(at(0), DEPTH, "mono16"), name), name))
    with rosbag1.Writer(source := tmp_path / "run.bag") as writer:
        writer.write(writer.add_connection("/Depth_0/data", name, typestore=ros1), 1, data + struct.pack("<f", unit))
    (episode,) = converted(source, tmp_path / "store")
    assert np.array_equal(episode["Depth_0_data"][0], DEPTH) and episode.record.keys["Depth_0_data"].kind == kind
    assert_vouched(tmp_path / "store", source)
