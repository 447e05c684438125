"""Real bags against the high-level reader of `rosbags`, and three demonstrations through one mapping."""

import math
import re
import shlex

import cv2
import numpy as np
import pytest
import zstandard
from rosbags.highlevel import AnyReader

from epireel.converters.ros.sample import STORE
from support import bags
from support.commands import command, converted, refusal
from support.lerobot_cases import NEEDS_LEROBOT, in_lerobot
from support.manual import example
from support.mapped import saved
from support.shared import shared

NAMES = [
    "tiny_svo.bag",
    "soccer_goal_12.mcap",
    "rosbag2_test",
    *(f"encodings/{n}.bag" for n in ("raw", "compressed", "compressedDepth")),
]


def pixels_of(message):
    if hasattr(message, "format"):
        data = message.data[12 if "Depth" in message.format else 0 :]
        image = cv2.imdecode(data, cv2.IMREAD_UNCHANGED if "16UC1" in message.format else cv2.IMREAD_COLOR)
        return image if image.ndim == 2 else image[..., ::-1]
    if message.encoding == "16UC1":
        return message.data.view("<u2").reshape(message.height, message.width)
    channels = {"mono8": [0, 0, 0], "rgb8": [0, 1, 2], "bgr8": [2, 1, 0]}[message.encoding]
    return message.data.reshape(message.height, message.width, -1)[..., channels]


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.heavy] if "encodings" not in n else []) for n in NAMES]
)
def test_a_real_bag_equals_a_plain_reading(name, tmp_path):
    (episode,) = converted(source := shared(f"real/bags/{name}"), tmp_path / "store")
    names, topics = {topic: own for own, topic in episode.metadata["original_keys"].items()}, {}
    with AnyReader([source], default_typestore=STORE) as reader:
        for connection, _, data in reader.messages():
            data = zstandard.decompress(data) if name.startswith("soccer") else data  # its messages are compressed
            kind = connection.msgtype if "/msg/" in connection.msgtype else connection.msgtype.replace("/", "/msg/")
            topics.setdefault(connection.topic, []).append(reader.deserialize(data, kind))
    assert topics.keys() == names.keys()
    for topic, messages in topics.items():
        if (own := names[topic]) in episode.record.streams:
            np.testing.assert_array_equal(episode[own][:], list(map(pixels_of, messages)))
            continue
        for column, values in episode.signals[own].to_pydict().items():
            if not column.endswith("_ns") and column != "connection_number":
                expected = messages
                for part in column.split("."):
                    expected = [getattr(each, part) for each in expected]
                np.testing.assert_equal(values, [getattr(each, "tolist", lambda own=each: own)() for each in expected])
    bags.assert_vouched(tmp_path / "store", source)


def test_stamps_ten_years_from_the_log_are_taken_and_the_calibration_is_there(tmp_path):
    (episode,) = converted(shared("real/bags/tiny_svo.bag"), tmp_path / "store")
    assert episode["timestamp_ns"][0] == 1363639135_456904576 and episode.metadata["date"] == "2023-10-12"
    assert episode.metadata["calibration"]["cameras"]["/camera/camera_info"]["intrinsics"]["width"] == 752


@pytest.mark.heavy
def test_other_mcap_files_convert_or_say_why_not(tmp_path):
    sources = [shared(f"formats/{name}.mcap") for name in ("example", "talker")]
    mouse, talker = converted(sources, tmp_path / "store")
    assert mouse.signals["mouse"]["clientX"][0].as_py() == 1511
    assert talker.signals["topic"]["data"].to_pylist() == [f"Hello, world! {n}" for n in range(10)]
    assert "No problems" in command("verify", tmp_path / "store", *(f"--against={each}" for each in sources))
    for name in ("TenMessages", "TenMessages-ch-chx-rch-rsh-st"):
        cause = refusal(path := shared(f"formats/{name}.mcap"), tmp_path / "store")
        assert path.name in cause and "encoded as 'a'" in cause


@pytest.mark.heavy
def test_three_demonstrations_go_through_one_mapping(tmp_path):
    jpegs, wrist = bags.teleoperation(tmp_path / "session")
    store = converted(tmp_path / "session", tmp_path / "store", mapping=saved(tmp_path, bags.MAPPING))
    assert [episode.id for episode in store] == [f"ros/session:cut00{n}" for n in range(3)]
    for episode, (start, stop) in zip(store, bags.DEMONSTRATIONS, strict=True):
        frames = np.arange(round(30 * start), round(30 * stop) + 1, 2)
        assert np.abs(episode["timestamp_ns"] - [bags.at(1000 * n / 30) for n in frames]).max() <= 1
        np.testing.assert_allclose(episode["state"], bags.angles(frames / 30)[:, [0, 2]], atol=1e-5)
        np.testing.assert_allclose(episode["action"], bags.angles(frames * 5 // 3 / 50 + 0.1)[:, [0, 2]], atol=1e-6)
        top = [cv2.imdecode(np.frombuffer(jpegs[n], np.uint8), cv2.IMREAD_COLOR)[..., ::-1] for n in frames]
        assert np.array_equal(episode["top"][:], top) and np.array_equal(
            episode["wrist"][:], [wrist[n] for n in frames]
        )
        assert episode["action_valid"].all() and not episode["bad"].any() and episode.task == "press the cube"
    assert "No problems" in command("verify", tmp_path / "store", "--deep", "--against", tmp_path / "session")


@NEEDS_LEROBOT[0]
@NEEDS_LEROBOT[1]
def test_lerobot_trains_on_them(tmp_path):
    bags.teleoperation(tmp_path / "session")
    converted(tmp_path / "session", tmp_path / "store", mapping=saved(tmp_path, bags.MAPPING))
    link, train = map(shlex.split, example("lerobot-train --").replace("\\\n", "").splitlines())
    assert in_lerobot(tmp_path, "-m", *link).returncode == 0
    small = {"dim_model": 32, "dim_feedforward": 64, "n_heads": 2, "n_encoder_layers": 1, "n_vae_encoder_layers": 1}
    small |= {"chunk_size": 8, "n_action_steps": 8, "pretrained_backbone_weights": "null", "device": "cpu"}
    flags = [f"--policy.{name}={value}" for name, value in small.items()]
    flags += ["--steps=4", "--log_freq=1", "--batch_size=4", "--num_workers=1", "--trackio.enable=false"]
    done = in_lerobot(tmp_path, "-m", "lerobot.scripts.lerobot_train", *train[1:], *flags, "--output_dir=run")
    assert done.returncode == 0, done.stderr[-4000:]
    losses = [float(loss) for loss in re.findall(r" loss:(\S+)", done.stderr + done.stdout)]
    assert len(losses) == 4 and all(map(math.isfinite, losses))
