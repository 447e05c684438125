"""How other recorders write HDF5: depth units, lengths that differ, several clocks, and mixed runs."""

import json

import cv2
import numpy as np
import pytest

import epireel
from support import hdf5_files
from support.commands import command, converted, refusal
from support.hdf5_files import FRAMES, ROWS, values, write

RATE = {"/": {"fps": 10}}


def vouched(source, tmp_path, **options):
    store = converted(source, tmp_path / "store", **options)
    assert "No problems" in command("verify", store.name, "--deep", "--against", source)
    return store[0]


def test_a_command_that_droid_skipped_is_invalid_under_any_action(tmp_path):
    episode = vouched(hdf5_files.droid(tmp_path / "run"), tmp_path, action="action/joint_position")
    assert np.flatnonzero(~episode["action_valid"]).tolist() == [1]


@pytest.mark.parametrize("odd", [0, 60])
def test_no_single_frame_decides_the_unit_of_depth(odd, tmp_path):
    depth = np.full((ROWS, 16, 16), 600, np.float32)
    depth[[0, ROWS // 2]] = odd
    assert np.array_equal(vouched(write(tmp_path / "a.h5", {"depth": depth}, RATE), tmp_path)["depth"][:], depth)


def test_the_order_of_a_jpegs_channels_can_be_given(tmp_path):
    jpeg = cv2.imencode(".jpg", np.full((16, 16, 3), (30, 0, 200), np.uint8))[1]
    source = hdf5_files.aloha(tmp_path / "a.h5", datasets={"observations/images/cam_high": np.tile(jpeg, (ROWS, 1))})
    red = vouched(source, tmp_path, recorded_fps=50, jpeg_channels="rgb")["cam_high"][0][0, 0]
    assert red.tolist() == pytest.approx([200, 0, 30], abs=2)


def test_absolute_and_relative_actions_of_a_composite_controller_are_two_spaces(tmp_path):
    for kind in ("absolute", "delta"):
        controller = {"type": "BASIC", "body_parts": {"right": {"type": "OSC_POSE", "input_type": kind}}}
        settings = {"robots": ["Panda"], "control_freq": 20, "controller_configs": controller}
        hdf5_files.demos(tmp_path / "in" / f"{kind}.hdf5", (0,), env_args=json.dumps({"env_kwargs": settings}))
    assert len(converted(tmp_path / "in", tmp_path / "store").catalog["action_space"].unique()) == 2


@pytest.mark.parametrize("pictures", [FRAMES, None])
def test_the_last_observation_may_have_no_action(pictures, tmp_path):
    steps = {
        "actions": values(3, rows=ROWS - 1),
        "rewards": np.arange(ROWS - 1),
        "terminated": np.zeros(ROWS - 1, bool),
    }
    episode = vouched(write(tmp_path / "a.h5", {"obs/qpos": values(2), "obs/rgb": pictures} | steps, RATE), tmp_path)
    assert episode["action"][:-1] == pytest.approx(steps["actions"]) and episode["state"] == pytest.approx(values(2))
    assert episode["action_valid"].tolist() == [True] * (ROWS - 1) + [False] and episode["rewards"][3] == 3


def test_a_short_signal_keeps_its_clock_and_one_longer_camera_does_not_set_the_rows(tmp_path):
    start, words = 1.8e9, np.array([b"reach"] * 2 + [b"lift"] * (ROWS - 2))
    content = {f"{name}/timestamps": start + np.arange(ROWS) / 8 for name in ("camera", "gripper")}
    content |= {"camera/front": FRAMES, "camera/wrist": FRAMES[[0, *range(ROWS)]], "language_instruction": words}
    content |= {"robot/timestamps": start + np.arange(24) / 32, "robot/joints": np.arange(24.0), "success": [1]}
    episode = vouched(write(tmp_path / "a.h5", content), tmp_path, state="robot_joints/values")
    assert episode["state"][:, 0].tolist() == list(range(0, 24, 4)) and (episode.record.fps, episode.outcome) == (
        pytest.approx(8),
        "success",
    )
    assert [(each.start, each.reason) for each in episode.record.task_spans] == [(0, "reach"), (2, "lift")]


def test_a_recorded_rate_touches_only_what_lacks_one(tmp_path):
    source, out = tmp_path / "in", tmp_path / "store"
    hdf5_files.demos(source / "lift.hdf5", (0,))
    hdf5_files.aloha(source / "cups.hdf5")
    assert "--recorded-fps" in refusal(source, out)
    assert len(epireel.convert(source, out, recorded_fps=50, progress=False).skipped) == 1
    assert len(epireel.convert(source, out, progress=False).skipped) == 2
    assert "another mapping" in refusal(source, out, recorded_fps=5)
    assert converted(out, tmp_path / "copy", recorded_fps=5).catalog["fps"].to_pylist() == [50, 20]
    assert converted(source, out, recorded_fps=5, overwrite=True).catalog["fps"].to_pylist() == [5, 20]
