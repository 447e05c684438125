"""What labs really record: late publishers, topics that are sent on a change, dropouts, and split ROS 1 bags."""

import numpy as np
import pytest

import epireel
from epireel.converters.ros.sample import header, joint_message, jpeg_message, message
from support import bags
from support.bags import assert_vouched, at, floats, jpeg, numbers_in, picture, session, write
from support.commands import command, converted, refusal


def episode_of(tmp_path, messages, store=bags.STORE, **options):
    return converted(write(tmp_path / "run", messages, store=store), tmp_path / "store", **options)[0]


def test_a_signals_names_go_with_its_values_and_so_do_those_of_a_layout(tmp_path):
    store = bags.store_with(lab__Motors="string[] name\nint32[] ticks")
    motors = [store.types["lab/msg/Motors"](["b", "a"][::way], np.int32([900, 100][::way])) for way in (1, -1)]
    sent = [*session(), *(("/motors", at(50 * n), motors[n % 2]) for n in range(20))]
    mapping = {"state": [{"from": "/joint_states/position", "as": ["b", "a"]}], "action": "/motors/ticks"}
    episode = episode_of(tmp_path, sent, store, mapping=mapping)
    for number, row in enumerate(episode.signals["joint_states"].to_pylist()):
        assert dict(zip(row["name"], row["position"], strict=True)) == {"a": number / 100, "b": -number / 100}
        assert row["name_as_sent"] == (["b", "a"] if number % 3 else ["a", "b"])
    assert episode["state"][5].tolist() == [-0.5, 0.5] and episode["action"].tolist() == [[100, 900]] * 10
    assert_vouched(tmp_path / "store", tmp_path / "run")


def test_a_seldom_publisher_on_another_clock_is_noticed_and_its_silence_spoils_no_other_joint(tmp_path):
    grip = [("/joint_states", at(200 * n + 3), joint_message(at(200 * n - 3000), {"grip": n})) for n in range(6)]
    episode = episode_of(tmp_path, [*session(30, latency_ms=2), *grip])
    assert episode.metadata["decisions"]["clock"]["times"] == "log" and episode["state"][4, 2] == 2
    assert episode["bad"][20:].all()
    for name, key in {"state": "state", "signal": "/joint_states/position"}.items():
        for joint, is_bad in {"a": False, "grip": True}.items():
            mapping = {"state": [{"from": key, "take": [joint]}]}
            assert converted(tmp_path / "run", tmp_path / name / joint, mapping=mapping)[0]["bad"][25] == is_bad


def test_a_trajectory_to_start_now_keeps_the_stamps_and_one_of_several_points_is_no_command(tmp_path):
    def target(n):
        soon = message("builtin_interfaces/Duration", 0, 1)
        point = message("trajectory_msgs/JointTrajectoryPoint", np.array([n], float), *np.zeros((3, 0)), soon)
        return message("trajectory_msgs/JointTrajectory", header(0), ["a"], [point] * (2 if n in (4, 5) else 1))

    sent = [*session(), *(("/arm", at(100 * n), target(n)) for n in range(10))]
    episode = episode_of(tmp_path, sent, action="/arm/positions")
    assert np.flatnonzero(~episode["action_valid"]).tolist() == [4, 5] and episode["action"][6] == 6
    assert episode.metadata["decisions"]["clock"]["times"] == "header" and "several points" in episode.record.notes[0]
    assert_vouched(tmp_path / "store", tmp_path / "run")


def test_a_topic_that_is_sent_on_a_change_gives_no_ramp_and_no_future(tmp_path):
    grip = [("/grip", at(when), floats([value])) for when, value in ((150, 0), (2050, 1))]
    episode = episode_of(
        tmp_path, [*session(35), *grip], mapping={"state": "/grip/data", "columns": {"g": "/grip/data"}}
    )
    assert episode["state"][2:, 0].tolist() == episode["g"][2:, 0].tolist() == [0] * 19 + [1] * 14
    assert np.flatnonzero(episode["bad"]).tolist() == [0, 1]


def test_the_draft_takes_only_the_data_of_a_command_and_a_cut_off_bag_can_be_inspected(tmp_path):
    source = write(tmp_path / "run", [*session(30), *(("/cmd", at(50 * n), floats([n, 1])) for n in range(60))], "bag")
    source.write_bytes(source.read_bytes()[:-9000])
    command("inspect", source, "--salvage", "--mapping", draft := tmp_path / "draft.yaml")
    assert converted(source, tmp_path / "store", salvage=True, mapping=draft)[0]["action"][3].tolist() == [6, 1]


@pytest.mark.pins
def test_the_frames_after_a_lost_gop_are_bad(tmp_path):
    sent = [("/top", at(100 * n), bags.compressed(at(100 * n), data, "h264")) for n, data in bags.packets(17)]
    episode = episode_of(tmp_path, sent[:7] + sent[12:])
    good = np.flatnonzero(~episode["bad"])
    assert numbers_in(episode["top"][:][good], 3) == [*range(7), 15, 16]


def test_another_topic_can_give_the_rows(tmp_path):
    late = [("/aux", at(100 * n), jpeg_message(at(100 * n), jpeg(picture(n)))) for n in range(15, 30)]
    assert "See --rows-from" in episode_of(tmp_path, [*session(30), *late]).record.notes[0]
    options = {"mapping": {"streams": {"top": "/top/compressed"}}, "rows_from": "/top/compressed"}
    episode = converted(tmp_path / "run", tmp_path / "top", **options)[0]
    assert numbers_in(episode["top"][:]) == list(range(30)) and not episode["bad"].any()
    assert len(converted(tmp_path / "run", tmp_path / "joints", rows_from="/joint_states")[0]) == 300
    assert_vouched(tmp_path / "joints", tmp_path / "run")
    assert "no topic /tpo" in refusal(tmp_path / "run", tmp_path / "none", rows_from="/tpo")


def test_the_files_of_a_split_ros_1_bag_are_one_episode(tmp_path):
    halves = [[each for each in session() if (each[1] >= at(500)) == is_late] for is_late in (False, True)]
    names = ["a_2026-06-02-10-00-00_0", "a_2026-06-02-10-00-01_1", "a_2026-06-02-11-00-00_0", "b_0", "b_1"]
    for number, name in enumerate(names):
        write(tmp_path / "bags" / name, halves[number % 2], "bag")
    store = converted(tmp_path / "bags", tmp_path / "store")
    assert len(store) == 4 and numbers_in(store[f"ros/{names[0]}"]["top_compressed"][:]) == list(range(10))
    assert_vouched(tmp_path / "store", tmp_path / "bags")


def test_a_shift_of_float_depth_moves_its_bits(tmp_path):
    depth = [("/depth", at(100 * n), bags.raw(at(100 * n), np.full((6, 8), n, "f4"), "32FC1")) for n in range(10)]
    episode_of(tmp_path, [*session(), *depth])
    epireel.shift(tmp_path / "store", "depth", 2, progress=False)
    episode = epireel.open(tmp_path / "store")[0]
    metres = np.stack([episode[f"depth_bits{n}"][3] for n in range(2)], axis=-1).view("<f4")
    assert (metres == 5).all() and (episode["depth"][3] == 5000).all()
