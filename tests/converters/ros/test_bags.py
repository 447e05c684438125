"""Finding bags, their containers, clocks, joints and types."""

import json
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
import yaml

import epireel
from epireel.converters.ros.sample import START_NS, STORE, camera_info, header, joint_message, message
from support import bags
from support import recordings as made
from support.bags import MS, assert_vouched, at, floats, numbers_in, session, write
from support.commands import command, converted, python, refusal
from support.hub import REPOSITORY, hub_serving
from support.network import NO_WAITS


def only(source, tmp_path, **options):
    (episode,) = converted(source, tmp_path / "store", **options)
    return episode


@pytest.mark.pins
@pytest.mark.parametrize("kind", bags.kinds(*bags.KINDS, light=("bag-lz4", "db3", "mcap")))
def test_every_container_gives_the_same_episode(kind, tmp_path):
    source = write(tmp_path / "src" / "run", session(), kind)
    episode = only(source, tmp_path)
    assert episode.id == "ros/run" and episode["timestamp_ns"].tolist() == [at(100 * n) for n in range(10)]
    assert numbers_in(episode["top_compressed"][:]) == list(range(10))
    assert numbers_in(episode["wrist_image_raw"][:]) == list(range(0, 20, 2))
    assert episode.metadata["state"]["names"] == ["a", "b"] and not episode["bad"].any()
    np.testing.assert_array_equal(episode["state"], np.float32([[n / 10, -n / 10] for n in range(10)]))
    assert episode.signals["joint_states"]["position"].to_pylist() == [[n / 100, -n / 100] for n in range(100)]
    assert not episode["action_valid"].any()
    if kind == "mcap-file":
        assert "the headers and metadata" in command("verify", tmp_path / "store", "--against", source)
    else:
        assert_vouched(tmp_path / "store", source)  # so the raw frames between the rows are kept too


def split_bag(folder, kind):
    """Three files of one session."""
    messages, paths = sorted(session(12), key=lambda each: each[1]), []
    folder.mkdir(parents=True)
    for number in range(3):
        part = write(folder.parent / ".parts" / str(number), messages[52 * number : 52 * (number + 1)], kind)
        paths.append(next(part.glob(f"*.{kind}")).rename(folder / f"{folder.name}_{number}.{kind}").name)
    shutil.rmtree(folder.parent / ".parts")
    about = {"relative_file_paths": [f"old/{name}" for name in paths], "custom_data": {"operator": "kim"}}
    (folder / "metadata.yaml").write_text(yaml.safe_dump({"rosbag2_bagfile_information": about}))
    return folder


@pytest.mark.parametrize("kind", bags.kinds("db3", "mcap", light=["mcap"]))
def test_a_split_bag_is_one_episode_and_a_lone_file_of_it_another(kind, tmp_path, monkeypatch):
    monkeypatch.setattr("epireel.converters.pipeline.fingerprint._RECENT_S", 0)
    folder = split_bag(tmp_path / "src" / "run", kind)
    episode = only(folder.parent, tmp_path)
    assert numbers_in(episode["top_compressed"][:]) == list(range(12)) and "metadata.yaml" in episode.side_files
    assert episode.metadata["source_metadata"]["custom_data"] == {"operator": "kim"}
    assert_vouched(tmp_path / "store", folder.parent)
    assert "1 skipped" in command("convert", folder.parent, "--out", tmp_path / "store")
    (lone,) = converted(folder / f"run_1.{kind}", tmp_path / "lone")
    assert lone.id == "ros/run_1" and numbers_in(lone["top_compressed"][:]) == [4, 5, 6, 7]
    (folder / "metadata.yaml").rename(tmp_path / "aside")
    assert [len(each) for each in converted(folder, tmp_path / "bare")] == [12]
    (tmp_path / "aside").rename(folder / "metadata.yaml")
    (folder / f"run_2.{kind}").unlink()
    assert f"lacks run_2.{kind}" in refusal(folder, tmp_path / "short")
    assert len(converted(folder, tmp_path / "short", salvage=True)[0]) == 8


@pytest.mark.parametrize("gone", ["", "*.mp4", "*.json", "*.npy", "[cs]*"])
@pytest.mark.parametrize("name", ["episode_7", "renamed"])
def test_karmas_files_are_never_claimed(gone, name, tmp_path, karma_folder):
    from epireel.converters.formats.paths import locate
    from epireel.converters.ros.source import Ros

    folder = shutil.copytree(karma_folder, tmp_path / name)
    for path in folder.glob(gone) if gone else ():
        path.unlink()
    (folder / "right.mcap").write_bytes(b"")
    assert not [*Ros().find(locate(folder)), *Ros().find(locate(folder / "left.mcap"))]


@pytest.fixture(scope="module")
def karma_folder(tmp_path_factory):
    made.karma_episode(root := tmp_path_factory.mktemp("karma"), seconds=0.2)
    return next(root.rglob("left.mcap")).parent


def test_a_bag_that_is_named_like_a_karma_episode_is_a_bag(tmp_path):
    assert only(write(tmp_path / "src" / "episode_left", session(2)), tmp_path).id == "ros/episode_left"


def test_stamps_on_another_clock_are_taken_and_other_topics_move_to_it(tmp_path):
    skew, log = -(10**11), message("std_msgs/String", "hello")
    source = write(tmp_path / "run", [*session(skew_ms=skew), ("/said", at(501), log)])
    episode = only(source, tmp_path)
    assert episode["timestamp_ns"].tolist() == [at(100 * n + skew) for n in range(10)]
    assert episode.signals["said"]["timestamp_ns"].to_pylist() == [at(500 + skew)]
    assert episode.metadata["decisions"]["clock"]["times"] == "header" and episode.metadata["date"] == "2026-05-28"
    assert_vouched(tmp_path / "store", source)


@pytest.mark.parametrize("stamp", [lambda ns: 0, lambda ns: ns - 2000 * MS, lambda ns: START_NS, lambda ns: ns // 2])
def test_stamps_that_disagree_give_way_to_the_logs_times(stamp, tmp_path):
    messages = list(session())
    for topic, logged, each in messages:
        each.header = header(stamp(logged)) if topic == "/joint_states" else each.header
    episode = only(write(tmp_path / "run", messages), tmp_path)
    assert episode["timestamp_ns"].tolist() == [at(100 * n + 30) for n in range(10)]
    assert episode["state"][:, 0].tolist() == pytest.approx([n / 10 + 0.03 for n in range(10)])
    assert "/joint_states" in episode.metadata["decisions"]["clock"]["because"]


def test_a_log_clock_that_steps_back_spoils_the_rows_that_overlap(tmp_path):
    times = [*range(0, 4000, 100), *range(2050, 6000, 100)]
    channels = {"speed": ("json", "Speed", "jsonschema", b"{}")}
    source = bags.write_mcap(tmp_path / "run.mcap", channels, [("speed", at(ms), b'{"v": 1}') for ms in times])
    episode = only(source, tmp_path)
    assert episode["timestamp_ns"][episode["bad"]][[0, -1]].tolist() == [at(2100), at(3850)]


def two_publishers():
    for n in range(300):
        arm = [("joint10", n / 100), ("joint9", 1 + n / 100)][:: 1 if n % 2 else -1]
        yield "/joint_states", at(10 * n), joint_message(at(10 * n), dict(arm))
    for n in range(40):
        yield "/joint_states", at(50 * n + 3), joint_message(at(50 * n + 3), {"finger": n / 20})


def test_two_publishers_on_one_topic_are_told_apart_by_name(tmp_path):
    source = write(tmp_path / "run", two_publishers(), "db3")
    episode = only(source, tmp_path)
    assert episode.metadata["state"]["names"] == ["finger", "joint9", "joint10"] and len(episode) == 300
    assert episode["state"][101].tolist() == pytest.approx([1.0, 2.01, 1.01])
    assert episode["state_valid"][250].tolist() == [False, True, True]
    assert np.flatnonzero(episode["bad"]).tolist() == list(range(206, 300))
    assert_vouched(tmp_path / "store", source)
    part = {"from": "/joint_states/position", "take": ["joint10", "finger"]}
    (mapped,) = converted(source, tmp_path / "mapped", mapping={"fps": 40, "state": [part]})
    moments = np.arange(1, 78) / 40
    np.testing.assert_allclose(mapped["state"][1:78], np.stack([moments, moments - 0.003], axis=1), atol=1e-6)
    assert not mapped["bad"][:78].any() and mapped["bad"][82:].all()
    (slower,) = converted(source, tmp_path / "slower", fps=24)
    np.testing.assert_allclose(slower["state"][:48, 2], np.arange(48) / 24, atol=1e-6)
    assert slower["state_valid"][:48].all()


def test_positions_without_names_keep_their_order_and_those_with_too_few_are_set_aside(tmp_path):
    def joints(n, names, values):
        return message("sensor_msgs/JointState", header(at(n)), names, np.array(values, float), *np.zeros((2, 0)))

    write(tmp_path / "src" / "bare", [("/j", at(n), joints(n, [], [n, 2])) for n in (0, 10)])
    write(
        tmp_path / "src" / "odd",
        [("/j", at(n), joints(n, ["b", "a"], [1, 2][:k])) for n, k in [(0, 2), (10, 1), (20, 2)]],
    )
    bare, odd = converted(tmp_path / "src", tmp_path / "store")
    assert bare["state"].tolist() == [[0, 2], [10, 2]] and odd["state"].tolist() == [[2, 1], [2, 1]]
    assert odd.signals["j"]["position_unnamed"].to_pylist() == [None, [1], None]
    assert_vouched(tmp_path / "store", tmp_path / "src")


@pytest.mark.heavy
def test_commands_that_pause_give_no_valid_action(tmp_path):
    def target(n):
        names, values = (["a", "b"], [n, -n]) if n % 2 else (["b", "a"], [-n, n])
        lists, soon = np.zeros((3, 0)), message("builtin_interfaces/Duration", 0, 0)
        point = message("trajectory_msgs/JointTrajectoryPoint", np.array(values, float), *lists, soon)
        return message("trajectory_msgs/JointTrajectory", header(at(100 * n)), names, [point])

    commands = [("/action", at(100 * n), target(n)) for n in [*range(3, 8), *range(25, 30)]]
    source = write(tmp_path / "run", [*session(30), *commands])
    episode = only(source, tmp_path, action="/action/positions")
    assert np.flatnonzero(episode["action_valid"]).tolist() == [*range(3, 18), *range(25, 30)]
    assert episode["action"][[4, 7, 17, 25]].tolist() == [[4, -4], [7, -7], [7, -7], [25, -25]]
    assert_vouched(tmp_path / "store", source)


def pose(n):
    place = message("geometry_msgs/Point", n, 2.0, 3.0)
    return message("geometry_msgs/Pose", place, message("geometry_msgs/Quaternion", 0.0, 0.0, 0.0, 1.0))


@pytest.mark.parametrize("kind", ["bag", "db3", "mcap"])
def test_custom_types_are_signals_whose_nested_numbers_a_mapping_can_take_together(kind, tmp_path):
    store = bags.store_with(lab__Grip="uint8 OPEN=1\ngeometry_msgs/Pose tool\nint16[2] taxels\nint64 timestamp_ns")
    grips = [("/grip", at(10 * n), store.types["lab/msg/Grip"](pose(n), np.int16([n, -1]), 7)) for n in range(5)]
    source = write(tmp_path / "run", grips, kind, store)
    episode = only(source, tmp_path, state=["/grip/tool.position", "/grip/taxels"])
    assert episode["state"].tolist() == [[n, 2, 3, n, -1] for n in range(5)]
    assert episode.metadata["state"]["names"][:3] == ["x", "y", "z"]
    assert episode.signals["grip"]["raw_timestamp_ns"].to_pylist() == [7] * 5
    assert_vouched(tmp_path / "store", source)


def test_a_bag_without_definitions_takes_the_standard_ones_and_names_the_one_that_is_missing(tmp_path):
    store = bags.store_with(lab__Grip="float32 width")
    folder = write(tmp_path / "run", [*session(2), ("/grip", at(5), store.types["lab/msg/Grip"](0.5))], "db3", store)
    with closing(sqlite3.connect(folder / "run.db3")) as database:
        database.execute("DROP TABLE message_definitions")
    output = command("convert", folder, "--out", tmp_path / "store")
    assert "/grip is left out" in output and "lab/msg/Grip" in output
    assert epireel.open(tmp_path / "store")[0]["state"].shape == (2, 2)
    output = command("verify", tmp_path / "store", "--against", folder)
    assert "the topic /grip" in output and "not safe to delete" in output


def test_definitions_in_idl_in_either_spelling_and_with_odd_constants(tmp_path):
    idl = "=" * 80 + "\nIDL: lab/msg/Grip\nmodule lab { module msg { struct Grip { double width; }; }; };\n"
    channels = {
        "/idl": ("cdr", "lab/msg/Grip", "ros2idl", idl.encode()),
        "/old": ("cdr", "lab/Level", "ros2msg", b"uint8 idle = 0  # at rest\r\nstring NAME=a#b\r\nbyte level 3\r\n"),
    }
    messages = [("/idl", at(0), b"\0\0\0\0" + np.array(0.25, ">f8").tobytes()), ("/old", at(9), b"\0\1\0\0\xc8")]
    episode = only(source := bags.write_mcap(tmp_path / "run.mcap", channels, messages), tmp_path)
    assert episode.signals["idl"]["width"].to_pylist() == [0.25] and episode.signals["old"]["level"].to_pylist() == [
        200
    ]
    assert_vouched(tmp_path / "store", source)


def test_calibration_is_kept_and_scaled_and_point_clouds_are_listed(tmp_path):
    shift, turn = message("geometry_msgs/Vector3", 1.0, 2.0, 3.0), pose(0).orientation
    mount = message(
        "geometry_msgs/TransformStamped", header(0, "base"), "camera", message("geometry_msgs/Transform", shift, turn)
    )
    cloud = message("sensor_msgs/PointCloud2", header(0), 1, 1, [], False, 4, 4, np.zeros(4, np.uint8), True)
    others = [("/tf_static", at(-900), message("tf2_msgs/TFMessage", [mount])), ("/points", at(3), cloud)]
    others += [("/top/camera_info", at(n), camera_info(0, *bags.SIZE)) for n in (0, 100)]
    record = only(write(tmp_path / "run", [*session(2), *others]), tmp_path, profile="raw", resize=(24, 32)).metadata
    camera = record["calibration"]["cameras"]["/top/camera_info"]
    assert [camera["intrinsics"][key] for key in ("fx", "cx", "width")] == [32, 15.5, 32] and camera["rectified"][
        "fx"
    ] == 32
    assert record["calibration"]["transforms"] == [
        {"parent": "base", "child": "camera", "translation": [1, 2, 3], "rotation_xyzw": [0, 0, 0, 1]}
    ]
    assert record["decisions"]["clock"]["times"] == "header" and "/points" in record["not_kept"][0]


def test_a_burst_of_messages_is_not_taken_for_times_in_another_unit(tmp_path):
    burst = [("/said", at(-5000) + 100 * n, floats([n])) for n in range(10_000)[::1000]]
    assert len(only(write(tmp_path / "run", [*session(), *burst]), tmp_path).signals["said"]) == 10


def test_topics_whose_names_would_clash_get_names_of_their_own(tmp_path):
    topics = ["/a/b", "/a_b", "/A/b", "/state"]
    source = write(tmp_path / "run", [(topic, at(n), floats([n])) for n, topic in enumerate(topics)])
    episode = only(source, tmp_path, state="/a_b/data")
    assert {"A_b", "a_b_2", "a_b_3", "raw_state"} < set(episode.signals) and episode["state"].tolist() == [[1]]


@pytest.mark.heavy
def test_json_messages_may_nest_and_change_their_keys_and_types(tmp_path):
    values = [{"tool": {"x": n}, "mode": n} for n in range(1100)] + [{"tool": {"x": 0.5, "y": 1}, "mode": "idle"}]
    messages = [("robot", at(n), json.dumps(value).encode()) for n, value in enumerate(values)]
    source = bags.write_mcap(tmp_path / "run.mcap", {"robot": ("json", "Robot", "jsonschema", b"{}")}, messages)
    signal = only(source, tmp_path).signals["robot"]
    assert signal["tool.x"].to_pylist()[-2:] == [1099, 0.5] and signal["tool.y"].to_pylist()[-2:] == [None, 1]
    assert_vouched(tmp_path / "store", source)


@pytest.mark.heavy
def test_the_sample_is_inspected_and_its_draft_converts(tmp_path):
    command("sample", tmp_path / "src", "--source", "ros")
    output = command("inspect", tmp_path / "src", "--mapping", tmp_path / "draft.yaml")
    assert "/joint_states/position" in output and "/camera/image_raw/compressed" in output and "shoulder" in output
    assert only(tmp_path / "src", tmp_path, mapping=tmp_path / "draft.yaml")["state"].shape == (150, 3)


def test_verify_notices_a_changed_value(tmp_path):
    converted(folder := write(tmp_path / "run", session(3), "db3"), tmp_path / "store")
    changed = STORE.serialize_cdr(joint_message(at(10), {"a": 5, "b": 6}), "sensor_msgs/msg/JointState")
    with closing(sqlite3.connect(folder / "run.db3")) as database, database:
        database.execute("UPDATE messages SET data = ? WHERE timestamp = ?", (changed, at(11)))
    assert "joint_states: position in 1 row" in command("verify", tmp_path / "store", "--against", folder, status=1)


@pytest.mark.heavy
def test_bags_at_a_url_are_mapped_by_workers_and_then_skipped(tmp_path):
    split_bag(tmp_path / "src" / "split", "db3")
    write(tmp_path / "src" / "lone", session(), "bag-lz4")
    code = f"{NO_WAITS}\nimport epireel, sys\nfor _ in 'ab': print(epireel.convert(*sys.argv[1:], fps=5, workers=2))"
    with hub_serving(tmp_path / "src") as hub:
        output = python(code, f"hf://datasets/{REPOSITORY}", tmp_path / "store", env=hub.environment(tmp_path / "home"))
    assert "2 converted" in output and "2 skipped" in output
    shown = [numbers_in(episode["top_compressed"][:]) for episode in epireel.open(tmp_path / "store")]
    assert shown == [[0, 2, 4, 6, 8], [0, 2, 4, 6, 8, 10]]
