"""Each layout against a plain reading with h5py, and with the other features."""

import json
import shutil

import cv2
import h5py
import numpy as np
import pytest

import epireel
from epireel.converters.ph2d.sample import padded_jpegs
from epireel.converters.pipeline.sources import write_samples
from support import hdf5_files as made
from support.commands import command, converted, refusal
from support.hdf5_files import FRAMES, ROWS, values
from support.recordings import depth_frame, notes, number_of, reasons, tag_of
from support.shared import shared

DEPTH = np.stack([depth_frame(number) for number in range(ROWS)])
SAFE = "The originals are safe to delete"


def verified(store, source, status=0):
    return command("verify", store, "--deep", "--against", source, status=status)


def row_of(store, *names, number=0):
    return [store.catalog[name][number].as_py() for name in names]


def assert_same_numbers(episode, group):
    """Every dataset of the group is a column, to the last bit."""
    paths = []
    group.visititems(lambda path, item: paths.append(path) if isinstance(item, h5py.Dataset) else None)
    assert paths and all(episode.table[path].to_pylist() == group[path][()].tolist() for path in paths)


def test_the_real_robosuite_file(tmp_path):
    source = shared("real/hdf5/robosuite")
    assert "--recorded-fps" in refusal(source, tmp_path / "store")  # this file has no control_freq
    store = converted(source, tmp_path / "store", recorded_fps=20)
    assert [episode.id for episode in store] == [f"hdf5/demo/demo_{number}" for number in (1, 2, 3)]
    assert row_of(store, "embodiment", "sim", "date", "fps") == ["Panda", True, "2022-11-16", 20]
    with h5py.File(source / "demo.hdf5") as file:
        for episode, demo in zip(store, file["data"].values(), strict=True):
            assert_same_numbers(episode, demo)
            assert np.array_equal(episode["state"], demo["states"][()].astype(np.float32))
            assert np.array_equal(episode["action"], demo["actions"][()].astype(np.float32))
            assert episode.metadata["source_metadata"]["attributes"]["model_file"] == demo.attrs["model_file"]
    assert SAFE in verified(tmp_path / "store", source)


def test_the_real_droid_file(tmp_path):
    source = shared("real/hdf5/droid")
    episode = (store := converted(source, tmp_path / "store"))["hdf5/droid/trajectory"]
    with h5py.File(source / "trajectory.h5") as file:
        assert_same_numbers(episode, file)
        state = np.column_stack(
            [file[f"observation/robot_state/{each}"] for each in ("joint_positions", "gripper_position")]
        )
        assert np.array_equal(episode["state"], state.astype(np.float32))
        assert np.array_equal(episode["timestamp_ns"], file["observation/timestamp/control/step_start"][()] * 10**6)
        assert np.array_equal(episode["action_valid"], file["observation/controller_info/movement_enabled"])
        assert row_of(store, "task", "outcome", "date") == [file.attrs["current_task"], "success", "2023-11-07"]
    assert SAFE in verified(tmp_path / "store", source)


@pytest.mark.pins
@pytest.mark.parametrize("profile", ["exact", "seek"])
def test_aloha_with_pixels_jpegs_and_depth(tmp_path, profile):
    jpegs = padded_jpegs(FRAMES)
    lengths = np.float32([[len(row.tobytes().rstrip(b"\0")) for row in jpegs]] * 2)
    pngs = np.array([cv2.imencode(".png", frame)[1].tobytes() for frame in DEPTH])
    more = {
        "observations/images/cam_low": jpegs,
        "observations/images/wrist": np.array([row.tobytes() for row in jpegs]),
    }
    more |= {"observations/images_depth/cam_high": DEPTH, "observations/images_depth/cam_low": pngs}
    source = made.aloha(tmp_path / "cups/episode_0.hdf5", 0, more | {"compress_len": lengths, "calibration": np.eye(4)})
    assert "--recorded-fps" in refusal(source, tmp_path / "store")
    episode = converted(source.parent, tmp_path / "store", recorded_fps=50, profile=profile)["hdf5/cups/episode_0"]
    decoded = np.stack([cv2.imdecode(row, cv2.IMREAD_COLOR) for row in jpegs])  # as ACT's loader reads them
    assert np.array_equal(episode["cam_low"][:], decoded) and np.array_equal(episode["wrist"][:], decoded)
    assert episode["cam_low"][0][-1, 0].tolist() == pytest.approx(FRAMES[0, -1, 0].tolist(), abs=20)
    assert np.array_equal(episode["cam_high_depth"][:], DEPTH) and np.array_equal(episode["cam_low_depth"][:], DEPTH)
    assert np.array_equal(episode["state"], np.float32(values(14))) and episode["timestamp_ns"][1] == 20_000_000
    assert np.array_equal(episode["compress_len"], lengths.T) and episode["observations/qvel"].shape == (ROWS, 14)
    assert episode.metadata["state"]["names"][6] == "left_gripper" and not episode.metadata["not_kept"]
    assert episode.metadata["source_metadata"]["constants"] == {"calibration": np.eye(4).tolist()}
    output = verified(tmp_path / "store", source.parent)
    assert profile == "seek" or (SAFE in output and np.array_equal(episode["cam_high"][:], FRAMES))


def test_a_lost_jpeg_is_a_bad_row_and_another_robot_is_no_aloha(tmp_path):
    (jpegs := padded_jpegs(FRAMES))[[0, 4], 600:] = 0
    other = {"observations/images/cam_high": jpegs, "observations/qpos": values(8), "action": values(8)}
    source = made.aloha(tmp_path / "in/episode_0.hdf5", datasets=other)
    episode = (store := converted(source, tmp_path / "store", recorded_fps=50))[0]
    assert number_of(episode["cam_high"][:]) == [1, 1, 2, 3, 5, 5] and np.flatnonzero(episode["bad"]).tolist() == [0, 4]
    assert row_of(store, "embodiment", "state_space") == [None, "hdf5/qpos-8"]
    assert episode.table["raw_action"].to_pylist() == values(8).tolist()
    assert "the broken images" in verified(tmp_path / "store", source)


@pytest.mark.pins
def test_robomimic_with_masks(tmp_path):
    source = made.demos(tmp_path / "in/image.hdf5", (0, 2, 10))
    made.write(source, {"mask/train": np.array([b"demo_0", b"demo_10"]), "mask/valid": np.array([b"demo_2"])})
    output = command("convert", source, "--out", tmp_path / "store", "--workers", 1, "--recorded-fps", 5)
    assert output.index("demo_2") < output.index("demo_10")
    episode = (store := epireel.open(tmp_path / "store"))["hdf5/image/demo_10"]
    assert np.array_equal(episode["state"], np.float32(np.hstack([values(width, 210) for width in (3, 4, 2)])))
    assert np.array_equal(episode["action"], np.float32(values(7, 10))) and episode["dones"].tolist()[-2:] == [0, 1]
    assert np.array_equal(episode["agentview_image"][:], FRAMES) and episode.metadata["fps"] == 20
    assert episode.metadata["source_metadata"]["masks"] == ["train"]
    assert [bool(each) for each in store.catalog["held_out"].to_pylist()] == [False, False, True]
    assert SAFE in verified(tmp_path / "store", source.parent)

    with h5py.File(source, "r+") as file:
        file["data/demo_2/obs/agentview_image"][3, 0, 0] = 7
        file["data/demo_0/states"][1, 1] = 7
    output = verified(tmp_path / "store", source.parent, status=1)
    assert "agentview_image in 1 row (3:4)" in output and "states in 1 row" in output and "2 problems" in output


def test_libero_and_isaac_lab(tmp_path):
    no_robomimic = dict.fromkeys(["obs/robot0_eef_pos", "states"])
    libero = no_robomimic | {"obs/ee_states": values(6), "obs/gripper_states": values(2)}
    libero |= {"obs/agentview_depth": np.float32(DEPTH[..., None] / 1e4), "next_obs/agentview_image": FRAMES}
    made.demos(tmp_path / "in/a.hdf5", [0], libero, problem_info=json.dumps({"language_instruction": '"open it"'}))
    metres = np.float32(DEPTH[..., None] / 1000)
    metres[0, 0, :3, 0] = np.inf, np.nan, 70
    isaac = no_robomimic | {"obs/joint_pos": values(9), "initial_state/robot/root_pose": values(7, rows=1)}
    arguments = json.dumps({"env_name": "Isaac-Lift-v0", "sim_args": {"dt": 0.01, "decimation": 5}})
    made.demos(tmp_path / "in/b.hdf5", [0], isaac | {"obs/table_depth": metres}, env_args=arguments)
    made.write(tmp_path / "in/b.hdf5", {}, {"data/demo_0": {"success": False}})
    one, other = store = converted(tmp_path / "in", tmp_path / "store")
    assert row_of(store, "task") == ["open it"] and one["state"].shape == (ROWS, 8)
    assert list(one.metadata["streams"]) == ["agentview_image"] and len(one.metadata["not_kept"]) == 2
    assert row_of(store, "fps", "outcome", "sim", number=1) == [20, "failure", True]
    assert other["table_depth"][0][0, :4].tolist() == [0, 0, 0, DEPTH[0, 0, 3]]
    assert np.array_equal(other["table_depth"][1:], DEPTH[1:])
    output = verified(tmp_path / "store", tmp_path / "in")
    assert "data/demo_0/next_obs/agentview_image" in output and "below a millimetre" in output and SAFE not in output


def test_droid_with_its_videos(tmp_path):
    source = made.droid(folder := tmp_path / "in/success/Fri_Jul_14")
    episode = (store := converted(tmp_path / "in", tmp_path / "store"))["hdf5/Fri_Jul_14/trajectory"]
    assert [tag_of(episode[name][0]) for name in ("wrist", "ext1", "ext2")] == [0, 1, 2]
    assert number_of(episode["ext1"][:]) == [0, 1, 2, 3, 4, 4] and np.flatnonzero(episode["bad"]).tolist() == [5]
    assert np.flatnonzero(~episode["action_valid"]).tolist() == [1]
    assert row_of(store, "task", "outcome", "date") == ["wipe", "failure", "2023-07-14"]
    assert episode.side_files["metadata_lab.json"] == b'{"lab": "A"}'
    assert SAFE in verified(tmp_path / "store", tmp_path / "in")

    shutil.copy(source, folder / "trajectory_im128.h5")
    assert epireel.convert(source, tmp_path / "store").skipped == [episode.id]
    assert epireel.convert(folder, tmp_path / "store").skipped == [episode.id]
    other = converted(made.droid(tmp_path / "other", (ROWS, 3, ROWS)), tmp_path / "doubtful")[0]
    assert ("doubtful_pairing:ext1", 0, 3) in reasons(other) and "3 frames for 6 rows" in notes(other)


def test_any_other_layout_gets_its_meaning_from_a_mapping(tmp_path):
    start, ragged = 1_700_000_000_000, np.empty(ROWS, h5py.vlen_dtype(np.uint8))
    ragged[:] = [cv2.imencode(".png", frame[..., ::-1])[1].ravel() for frame in FRAMES]
    datasets = {"left/joints": values(3), "right/joints": values(3, 1).astype(">f4"), "cloud": np.ones((ROWS, 5000))}
    datasets |= {"cameras/top": FRAMES.transpose(0, 3, 1, 2), "cameras/ir": FRAMES[..., 1], "cameras/side": ragged}
    datasets |= {"timestamp": start + 100 * np.arange(ROWS), "instruction": ["fold it"] * ROWS}
    datasets |= {"force/values": np.arange(300.0), "force/timestamp": start + 2 * np.arange(300), "other": np.ones(999)}
    source = made.write(tmp_path / "in/run_a.h5", datasets)
    assert "--state left/joints --state right/joints" in command("convert", source, "--out", tmp_path / "plain")
    assert "force/values/values" in command("inspect", source, "--mapping", tmp_path / "draft.yaml")
    assert len(converted(source, tmp_path / "drafted", mapping=tmp_path / "draft.yaml")) == 1
    store = converted(source, tmp_path / "store", state=["right/joints", "force/values/values"], action="left/joints")
    episode = store["hdf5/run_a"]
    assert np.array_equal(episode["state"], np.column_stack([np.float32(values(3, 1)), 50 * np.arange(ROWS)]))
    assert np.array_equal(episode["top"][:], FRAMES) and np.array_equal(episode["side"][:], FRAMES)
    assert np.array_equal(episode["ir"][:], FRAMES[..., [1, 1, 1]]) and row_of(store, "task", "fps") == ["fold it", 10]
    assert episode.metadata["not_kept"] == ["cloud: float64 (6, 5000)"]
    assert f"does not hold:\n  {source}: cloud\nNo problems" in verified(tmp_path / "store", source.parent)


@pytest.mark.parametrize(
    ("name", "times", "fps"),
    [
        ("time", np.arange(ROWS) / 25, 25),
        ("timestamps", 1.7e9 + np.arange(ROWS) / 8, 8),
        ("stamp_us", np.arange(ROWS) * 20_000, 50),
        ("time", np.arange(ROWS), None),
        ("timestamp", np.float32(1.7e9 + np.arange(ROWS) / 30), None),
        ("timestamp", 2 * 10**15 + np.arange(ROWS) * 33_000_000, None),  # nanoseconds since the machine started
    ],
)
def test_times_count_only_if_their_unit_is_plain(tmp_path, name, times, fps):
    source = made.write(
        tmp_path / "run.h5", {f"traj_{n}/{k}": v for n in (0, 1) for k, v in [(name, times), ("qpos", values(2, n))]}
    )
    store = converted(source, tmp_path / "store", recorded_fps=3)
    assert row_of(store, "id", "fps") == ["hdf5/run/traj_0", pytest.approx(fps or 3)]
    assert np.array_equal(store[1]["state"], np.float32(values(2, 1))) and SAFE in verified(tmp_path / "store", source)


def test_the_samples_convert_and_export(tmp_path):
    write_samples(tmp_path / "in", 0.5, (48, 64), ["hdf5"])
    store = converted(tmp_path / "in", tmp_path / "store", fps=10, check=True)
    assert row_of(store, "task", "frames") == ["press the cube", 5]
    command("export", tmp_path / "store", "--lerobot", tmp_path / "out")
    features = json.loads((tmp_path / "out/meta/info.json").read_text())["features"]
    assert features["observation.state"]["shape"] == [8] and "observation.images.agentview_rgb" in features
