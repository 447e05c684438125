"""karma's rules, and every variant of its recordings."""

import json
import shutil
import threading

import av
import numpy as np
import pytest
from mcap.reader import NonSeekingReader, make_reader
from mcap.writer import CompressionType, Writer

import epireel
from epireel.converters.formats import mcap
from epireel.converters.karma import sample
from support.commands import command, converted, refusal
from support.lerobot_datasets import write_video
from support.recordings import (
    START,
    age,
    arm_message,
    edit_json,
    has_words,
    karma_episode,
    notes,
    number_of,
    numbered,
    reasons,
    tag_of,
    write_arm,
    write_camera,
)
from support.servers import prefix_server
from support.shared import shared

TIMES = np.arange(0, 2.02, 0.005)
TOP_TIMES = "camera_top-rgb-timestamp.npy"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return karma_episode(tmp_path_factory.mktemp("karma"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "rollouts" / "20260602" / original.name)


@pytest.fixture
def convert(folder, tmp_path):
    return lambda **options: converted(folder, tmp_path / "store", **options)[0]


@pytest.mark.pins
def test_each_row_takes_the_frame_nearest_in_time(recordings, store):
    folder = min(recordings.glob("recordings_fail/*/episode_*"))
    episode, top = store[f"karma/20260602/{folder.name}"], np.load(folder / TOP_TIMES)
    for tag, camera in enumerate(("top", "left", "right")):
        own = np.load(folder / f"camera_{camera}-rgb-timestamp.npy")
        expected = np.abs(own[None, :] - top[:, None]).argmin(axis=1).tolist()
        frames = episode[f"camera_{camera}"][:]
        assert number_of(frames) == episode[f"camera_{camera}_source_index"].tolist() == expected
        assert set(tag_of(frames)) == {tag} and (tag == 0) == (expected == list(range(len(top))))
    assert episode["timestamp_ns"].tolist() == [int(time * 1e9) for time in top]
    assert (
        episode.metadata["fps"] == pytest.approx(29.6)
        and episode.metadata["source_folder"] == "recordings_fail/20260602"
    )


def test_a_tie_takes_the_later_message(folder, convert):
    row = int(np.load(folder / TOP_TIMES)[10] * 1e9)
    sample.write_mcap(
        folder / "left.mcap", [("/left/joint_state", row + 1000 * n, arm_message("left", 5 + n)) for n in (-1, 1)]
    )
    assert convert()["state"][10, 0] == np.float32(0.006)


@pytest.mark.pins
def test_actions_hold_the_last_command_for_a_second(folder, convert):
    commands = [
        (f"/molmoact2_policy/{side}_pos", int((START + t) * 1e9), {"joint_pos": [t] * 7})
        for t in (0.25, 1.75)
        for side in ("left", "right")
    ]
    chunks = [
        ("/molmoact2_policy/chunk", int(START * 1e9) + k, {"left": [[0.5] * 7] * k, "right": []}) for k in (1, 30)
    ]
    sample.write_mcap(folder / "molmoact2_policy.mcap", commands + chunks)
    episode, times = convert(), np.arange(60) / 30
    expected = np.select([times >= 1.75, (times >= 0.25) & (times <= 1.25)], [1.75, 0.25], np.nan)
    np.testing.assert_array_equal(episode["action"], np.tile(expected[:, None], 14))
    assert episode["action_valid"].tolist() == np.isfinite(expected).tolist() and not episode["bad"].any()
    assert episode.table["action"].null_count == np.isnan(expected).sum()
    assert [len(targets) for targets in episode.signals["molmoact2_policy_chunk"]["left"].to_pylist()] == [1, 30]


def test_rows_are_bad_for_gaps_and_values_that_are_not_finite(folder, convert):
    write_arm(folder / "left.mcap", "left", TIMES[(TIMES < 0.501) | (TIMES > 0.799)])
    nan = {"joint_pos": [float("nan")] * 6}
    write_arm(folder / "right.mcap", "right", TIMES, lambda side, n: arm_message(side, n) | (nan if n == 200 else {}))
    write_camera(folder, "camera_left", np.r_[0:41, 52:60] / 30 + 0.001)
    episode = convert()
    assert reasons(episode) == {("left_arm_gap", 17, 23), ("state_not_finite", 30, 31), ("camera_left_gap", 43, 51)}
    assert episode.segments == [(0, 17), (23, 30), (31, 43), (51, 60)]


@pytest.mark.parametrize(
    "options", [{}, {"chunk_size": 900}, {"compression": CompressionType.LZ4}, {"use_chunking": False}]
)
@pytest.mark.parametrize("mixed_types", [False, True])
def test_the_fast_path_gives_what_the_mcap_reader_gives(folder, convert, monkeypatch, options, mixed_types):
    monkeypatch.setattr(mcap, "_BATCH_BYTES", 5000)
    random = np.random.default_rng(0)

    def message(side, n):
        extra = {"temp_mos": [n, 2]} if n > 300 else {}
        values = {
            "joint_vel": (random.normal(size=6) * 10.0 ** random.integers(-20, 20)).tolist() if n > 50 else [0] * 6
        }
        return arm_message(side, n) | extra | values | ({"gripper_pos": 0.5} if mixed_types and n == 7 else {})

    write_arm(folder / "left.mcap", "left", random.permutation(TIMES), message, **options)
    with (folder / "left.mcap").open("rb") as file:
        theirs = [{"timestamp_ns": m.log_time, **json.loads(m.data)} for _, _, m in make_reader(file).iter_messages()]
    episode = convert()
    ours = [
        {key: value for key, value in row.items() if value is not None}
        for row in episode.signals["left_joint_state"].to_pylist()
    ]
    assert ours == [row | ({"gripper_pos": [0.5]} if row["gripper_pos"] == 0.5 else {}) for row in theirs]
    assert "sorted" in notes(episode) and not episode["bad"].any()


@pytest.mark.parametrize(
    "name", ["TenMessages.mcap", "TenMessages-ch-chx-rch-rsh-st.mcap", "example.mcap", "talker.mcap"]
)
def test_the_walk_gives_the_messages_of_public_files(name):
    with shared(f"formats/{name}").open("rb") as file:
        theirs = [(c.topic, m.log_time, m.data) for _, c, m in NonSeekingReader(file).iter_messages()]
    ours = [(channel.topic, time, data) for channel, time, data in mcap.messages(shared(f"formats/{name}"))]
    assert sorted(ours) == sorted(theirs) and ours


GRIPPERS = {
    "older driver": lambda m: {
        "joint_pos": m["joint_pos"],
        "gripper_pos": [0.25],
        "joint_vel": [0.0] * 7,
        "joint_eff": [0.0] * 7,
    },
    "seventh joint": lambda m: {"joint_pos": [*m["joint_pos"], 0.25]},
    "scalar": lambda m: m | {"gripper_pos": 0.25, "unknown": {"nested": {}}},
}


@pytest.mark.parametrize("form", GRIPPERS)
def test_every_form_of_the_gripper(folder, convert, form):
    write_arm(folder / "left.mcap", "left", TIMES, lambda side, n: GRIPPERS[form](arm_message(side, n)))
    episode = convert()
    assert (
        episode["state"].shape == (60, 14) and (episode["state"][:, 6] == 0.25).all() and episode["state_valid"].all()
    )


@pytest.mark.pins
def test_an_absent_gripper_is_reported(folder, convert):
    write_arm(folder / "right.mcap", "right", TIMES, lambda side, n: {"joint_pos": [1] * 6})
    episode = convert()
    assert episode["state_valid"][0].tolist() == [True] * 13 + [False] and episode["state"][0, 13] == 0
    assert has_words(notes(episode), "right gripper")


@pytest.mark.parametrize("metadata", ["subscriptions", "empty subscriptions", "none"])
def test_other_names_teleoperation_and_extras(folder, convert, metadata):
    for name in ("left.mcap", "right.mcap", "molmoact2_policy.mcap", "session_meta.json"):
        (folder / name).unlink()
    for side, value in (("left", 1), ("right", 2)):
        write_arm(folder / f"yam_{side}.mcap", side, TIMES, node=f"yam_{side}")
        sample.write_mcap(
            folder / f"gello_{side}.mcap",
            [(f"/gello_{side}/joint_pos", int((START - 0.1) * 1e9), {"joint_pos": [value] * 7})],
        )
    crossed = {"left": "right", "right": "left"}
    nodes = [
        {
            "name": f"yam_{side}",
            "published_topics": ["joint_state"],
            "subscribed_topics": [f"gello_{other}/joint_pos"] * (metadata == "subscriptions"),
        }
        for side, other in crossed.items()
    ]
    if metadata != "none":
        (folder / "session_meta.json").write_text(json.dumps({"nodes": nodes, "instruction": "", "prompt": "wipe"}))
    sample.write_mcap(folder / "monitor.mcap", [("/monitor/health", 1, {"ok": True})])
    sample.write_mcap(folder / "viz.mcap", [])
    write_camera(folder, "exo_cam", np.arange(30) / 15, tag=5)
    (folder / "notes.txt").write_text("x")
    episode = convert()
    assert episode["action"][0, [0, 7]].tolist() == ([2, 1] if metadata == "subscriptions" else [1, 2])
    assert (
        episode["state"][0, [1, 8]].tolist() == pytest.approx([0.9, -0.9]) and number_of(episode["exo_cam"][20]) == 10
    )
    assert episode.metadata["task"] == (None if metadata == "none" else "wipe")
    assert episode.metadata["not_kept"] == ["monitor.mcap: the topic /monitor/health", "notes.txt"]


def test_without_commands_there_are_no_actions(folder, convert, tmp_path):
    (folder / "molmoact2_policy.mcap").unlink()
    episode = convert()
    assert (
        np.isnan(episode["action"]).all() and episode["action"].shape == (60, 14) and not episode["action_valid"].any()
    )
    assert not len(epireel.open(tmp_path / "store").select(has="action"))


def test_one_arm_and_a_missing_wrist_convert_and_replay_says_what_is_missing(folder, convert, tmp_path):
    for path in [*folder.glob("camera_left*"), folder / "right.mcap"]:
        path.unlink()
    episode = convert()
    assert episode["state_valid"][0].tolist() == [True] * 7 + [False] * 7 and "camera_left" not in episode
    assert episode.metadata["state"]["space"] != "karma/yam" and "camera_left" in notes(episode)
    with prefix_server() as server:
        output = command("replay", tmp_path / "store", "--check", "--uri", server.uri, status=2)
    assert "right arm" in output and "camera_left" in output


@pytest.mark.parametrize(("frames", "stamps"), [(60, 55), (50, 60)])
def test_the_shorter_of_frames_and_timestamps_is_kept(folder, convert, frames, stamps):
    write_camera(folder, "camera_top", np.arange(stamps) / 30, frames=frames)
    episode = convert()
    assert len(episode) == min(frames, stamps) and f"{frames} frames and {stamps} timestamps" in notes(episode)
    assert len(episode.signals["camera_top_timestamps"]) == stamps


def test_camera_times_outside_the_arms_range_are_reported(folder, convert):
    for camera in ("top", "left", "right"):
        np.save(folder / f"camera_{camera}-rgb-timestamp.npy", 5000 + np.arange(60) / 30)
    episode = convert()
    assert episode["bad"].all() and "60 of 60" in notes(episode)


@pytest.fixture
def verified(convert, folder, tmp_path):
    def run(**options):
        age(folder)
        episode = convert(**options)
        command("verify", tmp_path / "store", "--against", folder)
        return episode

    return run


@pytest.mark.parametrize("align", ["time", "index"])
@pytest.mark.parametrize("camera", ["top", "left"])
@pytest.mark.parametrize("hole", [(20, 22), (0, 2), (30, 37)])
def test_frames_dropped_from_a_video_are_paired_by_its_own_times(folder, verified, camera, align, hole):
    kept = [number for number in range(60) if number not in range(*hole)]
    write_video(folder / f"camera_{camera}-images-rgb.mp4", [[numbered(number) for number in kept]], times=kept)
    episode = verified(align=align)
    assert len(episode) == 60 and number_of(episode[f"camera_{camera}"][kept]) == kept
    assert f"{len(kept)} frames" in notes(episode) and "doubt" not in notes(episode)
    assert len(episode.signals[f"camera_{camera}_frame_times"]) == len(kept)
    # By time, a wrist's row is bad only where the nearest frame is over two periods away.
    marked = (
        [hole] if camera == "top" or align == "index" else {(20, 22): [], (0, 2): [(0, 1)], (30, 37): [(32, 36)]}[hole]
    )
    assert reasons(episode) == {(f"camera_{camera}_gap", *rows) for rows in marked}


@pytest.mark.parametrize("stamps_lack_them_too", [True, False])
def test_a_hole_counts_even_where_frames_and_timestamps_are_as_many(folder, verified, stamps_lack_them_too):
    kept = [*range(20), *range(22, 60)]
    write_video(folder / "camera_left-images-rgb.mp4", [[numbered(number) for number in kept]], times=kept)
    np.save(
        folder / "camera_left-rgb-timestamp.npy", START + np.array(kept if stamps_lack_them_too else range(58)) / 30
    )
    episode = verified()
    assert number_of(episode["camera_left"][22:58]) == list(range(22, 58))
    assert ("doubt" in notes(episode)) != stamps_lack_them_too


def test_where_nothing_says_which_frames_are_missing_the_pairing_is_in_doubt(folder, verified):
    write_camera(folder, "camera_left", np.arange(60) / 30, frames=58)
    assert has_words(notes(verified()), "camera_left 58 60 doubt")


def doubted(episode):
    return {(reason.partition(":")[2], *rows) for reason, *rows in reasons(episode) if "doubtful_pairing" in reason}


@pytest.mark.parametrize(
    ("camera", "align", "stamps", "rows"),
    [
        ("top", "time", np.r_[30:60], (0, 30)),
        ("top", "index", np.r_[0:63], (0, 60)),
        ("left", "time", np.r_[0:57], (0, 60)),
        ("left", "index", np.r_[0:63], (0, 60)),
        ("top", "time", np.r_[0:20, 25:60], (20, 55)),  # the hole in the stamps says where
        ("top", "time", np.r_[0:58], None),
        ("left", "time", np.r_[0:62], None),
    ],
)
def test_over_two_unexplained_frames_make_the_rows_bad(folder, convert, camera, align, stamps, rows):
    np.save(folder / f"camera_{camera}-rgb-timestamp.npy", START + stamps / 30)
    episode = convert(align=align)
    assert doubted(episode) == ({(f"camera_{camera}", *rows)} if rows else set())
    assert np.flatnonzero(episode["bad"]).tolist() == list(range(*rows or [0]))


@pytest.mark.parametrize(
    ("frames", "is_doubted"),
    [
        (np.r_[0:55, 45:50], True),
        (np.r_[10:15, 5:60], True),
        (np.r_[0:30, 29:59] - 0.5 * (np.arange(60) >= 30), False),  # too small a step
        (np.r_[0:30, 10:15, 35:60], False),  # it comes right again
        (np.r_[0:55, -900:-895], False),  # only one side fits the other clocks
    ],
)
def test_a_clock_that_steps_back_for_good_leaves_either_side_in_doubt(folder, convert, frames, is_doubted):
    np.save(folder / "camera_left-rgb-timestamp.npy", START + frames / 30)
    assert doubted(convert()) == ({("camera_left", 0, 60)} if is_doubted else set())


@pytest.mark.parametrize("cameras_step_too", [True, False])
def test_a_step_of_the_arms_clock_is_explained_if_the_cameras_share_it(folder, convert, cameras_step_too):
    for side in ("left", "right"):
        write_arm(folder / f"{side}.mcap", side, TIMES - 0.3 * (TIMES >= 1))
    for camera in ("top", "left", "right") if cameras_step_too else ():
        np.save(folder / f"camera_{camera}-rgb-timestamp.npy", START + np.r_[0:30, 21:51] / 30)
    episode = convert()
    assert len(doubted(episode)) == (0 if cameras_step_too else 3)
    assert episode["bad"][21:39].all() and episode["bad"][[0, -1]].tolist() == [not cameras_step_too] * 2


@pytest.mark.parametrize("align", ["time", "index"])
@pytest.mark.parametrize("camera", ["top", "left"])
@pytest.mark.parametrize(("frame", "neighbour", "seconds"), [(20, 19, -0.002), (20, 21, 0.002)])
def test_one_timestamp_just_out_of_order_makes_no_row_bad(folder, verified, camera, align, frame, neighbour, seconds):
    times = np.load(path := folder / f"camera_{camera}-rgb-timestamp.npy")
    times[frame] = times[neighbour] + seconds
    np.save(path, times)
    episode = verified(align=align)
    assert "frame 20" in notes(episode) and not episode["bad"].any()
    assert list(episode.metadata["decisions"]["untrusted_timestamps"]) == [f"camera_{camera}"]
    assert "doubt" not in notes(episode)
    assert number_of(episode["camera_left"][:]) == list(range(60)) and (np.diff(episode["timestamp_ns"]) > 0).all()
    assert episode.signals[f"camera_{camera}_timestamps"]["timestamp_ns"].to_pylist() == [int(t * 1e9) for t in times]


@pytest.mark.parametrize("align", ["time", "index"])
def test_where_a_clock_steps_back_the_rows_of_the_time_that_came_twice_are_bad(folder, verified, tmp_path, align):
    write_camera(folder, "camera_left", 0.003 + np.r_[0:40, 30:60] / 30)
    episode = verified(align=align)
    assert "lost" in notes(episode) and episode["bad"].all() == (align == "time")
    if align == "time":
        epireel.label(tmp_path / "store", episodes=episode.id, dismiss="doubtful_pairing:camera_left")
    bad = np.flatnonzero(epireel.open(tmp_path / "store")[0]["bad"]).tolist()
    assert not bad if align == "index" else set(range(31, 39)) <= set(bad) <= set(range(29, 41))


def test_a_camera_on_a_monotonic_clock_is_named_with_the_way_out(folder, tmp_path):
    np.save(folder / "camera_left-rgb-timestamp.npy", 5123 + np.arange(60) / 30)
    output = command("convert", folder, "--out", tmp_path / "store")
    assert has_words(output, "camera_left monotonic") and "--align index" in output
    assert "clock" not in command("convert", folder, "--out", tmp_path / "store", "--align", "index", "--overwrite")
    assert not epireel.open(tmp_path / "store")[0]["bad"].any()


def test_a_stereo_pair_with_one_timestamp_file_is_two_streams(folder, verified):
    (folder / "camera_top-images-rgb.mp4").unlink()
    for tag, eye in enumerate(("left_rgb", "right_rgb"), 5):
        sample.ENCODER.write(folder / f"camera_top-images-rgb-{eye}.mp4", (numbered(n, tag) for n in range(60)))
    episode = verified()
    assert [set(tag_of(episode[name][:])) for name in ("camera_top_left", "camera_top_right")] == [{5}, {6}]
    assert number_of(episode["camera_top_right"][:]) == list(range(60)) and not episode.metadata["not_kept"]
    assert episode.metadata["decisions"]["alignment"]["rows_from"] == "camera_top_left"


def _protobuf(folder):
    with (folder / "left.mcap").open("wb") as file:
        writer = Writer(file)
        writer.start()
        writer.add_message(writer.register_channel("/left-robot-state", "protobuf", 0), 1, b"\x08\x01", 1)
        writer.finish()


def _flip_a_byte(path, place):
    data = bytearray(path.read_bytes())
    data[place] ^= 0x55
    path.write_bytes(data)


def _cut_after_moving_the_header_first(folder):
    path = folder / "camera_left-images-rgb.mp4"
    with av.open(str(path)) as source, av.open(str(folder / "x.mp4"), "w", options={"movflags": "faststart"}) as out:
        stream = out.add_stream_from_template(source.streams.video[0])
        for packet in (packet for packet in source.demux() if packet.size):
            packet.stream = stream
            out.mux(packet)
    path.write_bytes((folder / "x.mp4").read_bytes()[:-1500])
    (folder / "x.mp4").unlink()


def _zero_the_middle(path):
    data = path.read_bytes()
    path.write_bytes(data[:2000] + bytes(1500) + data[3500:])


FAULTS = {
    "left.mcap protobuf": _protobuf,
    "left.mcap cdr": lambda f: shutil.copyfile(shared("formats/talker.mcap"), f / "left.mcap"),
    "XDOF": lambda f: ((f / "write_complete.flag").touch(), (f / TOP_TIMES).rename(f / "camera_top-timestamp.npy")),
    "left.mcap empty": lambda f: (f / "left.mcap").write_bytes(b""),
    "left.mcap MCAP": lambda f: (f / "left.mcap").write_text("hello, this is text"),
    "left.mcap damaged": lambda f: _flip_a_byte(f / "left.mcap", 900),
    "left.mcap LFS": lambda f: (f / "left.mcap").write_text("version https://git-lfs.github.com/spec/v1"),
    "left.mcap nanoseconds": lambda f: sample.write_mcap(
        f / "left.mcap", [("/left/joint_state", int((START + t) * 1e6), arm_message("left", 0)) for t in TIMES]
    ),
    "left.mcap joint_pos numbers": lambda f: write_arm(
        f / "left.mcap", "left", TIMES, lambda side, n: {"joint_pos": [0] * 5}
    ),
    "left.mcap JSON": lambda f: write_arm(f / "left.mcap", "left", TIMES, lambda side, n: [1]),
    "top-images-rgb.mp4 readable": lambda f: (p := f / "camera_top-images-rgb.mp4").write_bytes(p.read_bytes()[:3000]),
    "left-images-rgb.mp4 cut": _cut_after_moving_the_header_first,
    "top-images-rgb.mp4 packet": lambda f: _zero_the_middle(f / "camera_top-images-rgb.mp4"),
    "top-images-rgb.mp4 empty": lambda f: (f / "camera_top-images-rgb.mp4").write_bytes(b""),
    "timestamp.npy seconds": lambda f: np.save(f / TOP_TIMES, np.load(f / TOP_TIMES) * 1000),
    "timestamp.npy number": lambda f: np.save(f / TOP_TIMES, np.full(60, np.nan)),
    "timestamp.npy NumPy": lambda f: np.save(f / TOP_TIMES, np.array([print], object)),
    "session_meta.json JSON": lambda f: (f / "session_meta.json").write_text('{"nodes": ['),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_faulty_episode_is_refused_and_costs_no_other(original, folder, tmp_path, cause):
    FAULTS[cause](folder)
    age(folder)
    shutil.copytree(original, folder.with_name("episode_235959_ffffffff"))
    assert has_words(command("convert", folder.parent, "--out", tmp_path / "store", "--workers", 1, status=1), cause)
    assert [episode.id for episode in epireel.open(tmp_path / "store")] == ["karma/20260602/episode_235959_ffffffff"]


def test_salvage_converts_what_a_killed_recorder_left(folder, convert, tmp_path):
    write_arm(folder / "left.mcap", "left", TIMES, chunk_size=5000)
    whole = (folder / "left.mcap").read_bytes()
    (folder / "left.mcap").write_bytes(whole[: len(whole) // 2])
    (folder / "molmoact2_policy.mcap").write_bytes(b"")
    for path in folder.glob("*.npy"):
        path.unlink()
    edit_json(folder / "session_meta.json", lambda meta: meta.update(episode_start_time=START + 0.1))
    age(folder)
    assert "--salvage" in refusal(folder, tmp_path / "store")
    episode = convert(salvage=True)
    assert (
        episode.metadata["clock"] == "estimated"
        and len(episode.metadata["decisions"]["salvage"]["estimated_times"]) == 3
    )
    assert number_of(episode["camera_left"][:]) == list(range(60)) and episode["state"][3, 0] == np.float32(0.04)
    assert doubted(episode) == {(f"camera_{camera}", 0, 60) for camera in ("top", "left", "right")}
    epireel.label(tmp_path / "store", episodes=episode.id, dismiss="doubtful_pairing")
    bad = epireel.open(tmp_path / "store")[0]["bad"]
    assert not bad[:15].any() and bad[45:].all()
    assert epireel.convert(folder, tmp_path / "store").skipped == [episode.id]


@pytest.mark.pins
def test_salvage_keeps_the_start_of_a_cut_off_video(folder, convert):
    _cut_after_moving_the_header_first(folder)
    episode = convert(salvage=True)
    count = episode.metadata["streams"]["camera_left"]["source_frames"]
    assert 10 < count < 57 and number_of(episode["camera_left"][:count]) == list(range(count))
    assert episode["bad"][-1] and "cut off" in notes(episode) and not doubted(episode)


def test_an_episode_that_is_being_recorded_is_left_for_the_next_run(folder, tmp_path):
    (folder / TOP_TIMES).rename(tmp_path / TOP_TIMES)
    whole, stop = (folder / "left.mcap").read_bytes(), threading.Event()

    def record():
        for size in range(100, len(whole)):
            (folder / "left.mcap").write_bytes(whole[:size])
            if stop.wait(0.02):
                return

    (folder / "left.mcap").write_bytes(whole[:50])
    (recorder := threading.Thread(target=record)).start()
    try:
        assert "1 still being recorded" in command("convert", folder, "--out", tmp_path / "store", "--salvage")
    finally:
        stop.set()
        recorder.join()
    (folder / "left.mcap").write_bytes(whole)
    (tmp_path / TOP_TIMES).rename(folder / TOP_TIMES)
    assert len(epireel.convert(folder, tmp_path / "store").converted) == 1
