"""React against its loader, and every variant of its recordings."""

import itertools
import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import epireel
from epireel.compat import ReactVideoDataset
from epireel.converters.api import VideoFile
from epireel.converters.react import sample
from support.commands import command, converted, refusal
from support.recordings import (
    DEPTH_STREAMS,
    NEW,
    OLD,
    REACT_STREAMS,
    SCALARS,
    edit_json,
    has_words,
    notes,
    number_of,
    numbered,
    react_episode,
    react_task,
)
from support.shared import reference

KEY = f"{OLD}/episode_000"
SHAPES = [(16, 1, None), (1, 1, 7), (4, 3, 5), (5, 9, 2), (8, 2, 40)]


def bad_rows(episode, reason):
    return [row for row, reasons in enumerate(episode.table["bad_reasons"].to_pylist()) if reason in reasons]


def places(windows):
    return [(item["episode"].split("/", 2)[2], item["frame_start"]) for item in windows]


def shift_of(episode):
    shift = episode.metadata["decisions"]["tactile_shift"]
    return shift["ours"], shift["producers"]


@pytest.fixture(scope="module", params=[0, 15])
def pair(request, tmp_path_factory):
    """A task folder whose faults the three corrections do not touch, its store, and the lag."""
    root, date = tmp_path_factory.mktemp("react"), OLD if request.param else NEW
    episodes = {
        f"{date}/episode_000": (
            290,
            {"ot_loss_L": [[60, 61]], "pose_teleports_R": [[150, 170]], "intensity_spikes": []},
        ),
        f"{date}/episode_001": (70, {"ot_loss_R": [[0, 4]]}),
    }
    task = react_task(root, episodes, depth=True)
    react_episode(task, f"{date}/episode_001", 70, depth=True, columns={"object_pose": [[np.nan] * 7] * 70})
    return task, converted(task, root / "store"), request.param


@pytest.mark.parametrize("mode", ["segment", "window"])
@pytest.mark.parametrize(("length", "stride", "step"), SHAPES)
def test_windows_equal_the_loaders(pair, mode, length, stride, step):
    task, store, lag = pair
    loader = reference("react_video_dataset").ReactVideoDataset(
        task, length, stride, step, mode, load_depth=True, tactile_latency=lag
    )
    theirs = loader.index
    ours = places(store.windows(length, stride, step, mode, keys=[]))
    assert ours == theirs and len(ours) > 3
    windows = store.windows(length, stride, step, mode)
    for number in {0, len(ours) // 2, len(ours) * 2 // 3, len(ours) - 1}:
        expected, sample = loader[number], windows[number]
        for key in expected.keys() - {"episode", "frame_start", "tactile_latency", "object_pose"}:
            assert sample[key].dtype == expected[key].dtype
            np.testing.assert_array_equal(sample[key], expected[key], key)
        assert set(DEPTH_STREAMS) < expected.keys()


@pytest.mark.parametrize(("mode", "skip_bad"), list(itertools.product(["segment", "window"], [True, False])))
def test_the_adapter_gives_the_loaders_results(pair, mode, skip_bad):
    task, store, lag = pair
    arguments = (4, 2, 9, mode, REACT_STREAMS[1:4], skip_bad, "any", True, lag)
    theirs = reference("react_video_dataset").ReactVideoDataset(task, *arguments)
    ours = ReactVideoDataset(store, *arguments)
    assert ours.index == theirs.index and len(ours) == len(theirs)
    for number in (0, 9, -1):
        np.testing.assert_equal(ours[number], theirs[number])
    assert "object_pose" in ours[-1] and "object_pose" not in ours[0]
    with pytest.raises(epireel.UsageError, match=f"stored with a shift of {lag}"):
        ReactVideoDataset(store, tactile_latency=15 - lag)


def _both(tmp_path, faults, lag, date, **options):
    task = react_task(tmp_path, {f"{date}/episode_000": (100, faults)}, **options)
    loader = reference("react_video_dataset").ReactVideoDataset(task, 1, mode="window", tactile_latency=lag)
    ours = converted(task, tmp_path / "store").windows(1, mode="window", keys=[])
    return {start for _, start in loader.index}, {start for _, start in places(ours)}


def test_correction_every_key_counts(tmp_path):
    faults = {
        "tactile_freeze_L": [[10, 11]],
        "tactile_corruption": [[20, 20]],
        "cam_corruption": [[30, 31]],
        "novel": [[40, 40]],
    }
    theirs, ours = _both(tmp_path, faults, 0, NEW)
    assert theirs - ours == {10, 11, 20, 30, 31, 40} and ours < theirs
    assert "novel" in notes(epireel.open(tmp_path / "store")[0])


def test_correction_a_tactile_fault_marks_the_rows_that_show_it(tmp_path):
    theirs, ours = _both(tmp_path, {"intensity_spikes": [[5, 16], [50, 52]]}, 15, OLD)
    assert theirs - ours == {0, 1, 35, 36, 37}
    assert ours - theirs == {*range(5, 17), 50, 51, 52}


def test_correction_the_padding_is_bad(tmp_path):
    theirs, ours = _both(tmp_path, {}, 0, OLD, corrected=True, marker=True)
    assert theirs - ours == set(range(85, 100)) and ours < theirs


def test_the_shift_moves_everything_tactile_and_loses_nothing(tmp_path):
    rows = np.arange(50)
    columns = {"force_left_normal_n": rows * 1.0, "tactile_left_is_new": rows % 2 == 0, "source_h5_frame": rows + 4}
    task = react_task(tmp_path, {KEY: (50, {"ot_loss_L": [[30, 31]]})}, columns=columns, depth=True)
    episode, shifted = converted(task, tmp_path / "store")[0], np.minimum(rows + 15, 49).tolist()
    assert number_of(episode["tactile_right"][:]) == episode["tactile_right_source_index"].tolist() == shifted
    assert episode["force_left_normal_n"].tolist() == episode["tactile_left_intensity"].tolist() == shifted
    assert episode["tactile_left_is_new"][:2].tolist() == [False, True]
    assert number_of(episode["view_left"][:]) == (episode["depth_left"][:, 0, 0] - 1000).tolist() == rows.tolist()
    assert episode["source_h5_frame"][0] == 4 and episode["timestamp"].dtype == np.float64
    assert episode.signals["tactile_before_shift"]["tactile_left_intensity"].to_pylist() == list(range(15))
    assert episode.segments == [(0, 15), (32, 35)]
    assert bad_rows(episode, "tactile_padding") == list(range(35, 50))
    assert episode.metadata["fps"] == pytest.approx(29.9)


@pytest.mark.parametrize(
    ("date", "corrected", "marker", "expected"),
    [
        (OLD, True, True, (0, 15)),
        (OLD, True, False, (0, 15)),
        (OLD, False, False, (15, 0)),
        ("2026-06-18", False, False, (15, 0)),
        ("2026-06-27", False, True, (0, 0)),
        (NEW, False, False, (0, 0)),
    ],
)
def test_auto_latency_never_shifts_twice(tmp_path, date, corrected, marker, expected):
    task = react_task(tmp_path, {f"{date}/episode_000": (40, {})}, corrected=corrected, marker=marker)
    output = command("convert", task, "--out", tmp_path / "store")
    episode = epireel.open(tmp_path / "store")[0]
    assert shift_of(episode) == expected and episode.metadata["decisions"]["tactile_shift"]["reason"] in output
    assert number_of(episode["tactile_left"][0]) == sum(expected)
    assert len(bad_rows(episode, "tactile_padding")) == sum(expected)
    if not expected[0]:
        assert "--force-latency" in refusal(task, tmp_path / "again", tactile_latency=15)
        forced = converted(task, tmp_path / "again", tactile_latency=15, force_latency=True)[0]
        assert number_of(forced["tactile_left"][0]) == len(bad_rows(forced, "tactile_padding")) == 15 + expected[1]


@pytest.mark.parametrize("case", ["marker without tail", "between the dates", "tails disagree"])
def test_conflicting_evidence_asks_for_a_number(tmp_path, case):
    key = "2026-06-22/episode_000" if case == "between the dates" else KEY
    task = react_task(
        tmp_path, {key: (40, {})}, marker=case == "marker without tail", corrected=case == "tails disagree"
    )
    if case == "tails disagree":
        react_episode(task, f"{OLD}/episode_001", 40)
    assert "--tactile-latency 0" in refusal(task / "videos" / key, tmp_path / "store")
    if case == "tails disagree":
        assert "--force-latency" in refusal(task / "videos" / key, tmp_path / "store", tactile_latency=15)
        assert shift_of(converted(task / "videos" / key, tmp_path / "store", tactile_latency=0)[0]) == (0, 15)
    else:
        assert shift_of(converted(task / "videos" / key, tmp_path / "store", tactile_latency=15)[0]) == (15, 0)


@pytest.mark.parametrize("latency", [20, 10**30])
def test_a_latency_longer_than_the_episode_is_said(tmp_path, latency):
    task, store = react_task(tmp_path, {KEY: (20, {})}), tmp_path / "store"
    output = command("convert", task, "--out", store, "--tactile-latency", latency, "--workers", 1)
    assert f"{latency:,} frames" in output and "20 rows" in output
    assert converted(task, store, tactile_latency=latency)[0]["bad"].all()
    assert "are safe to delete" in command("verify", store, "--against", task)


def test_another_length_in_episodes_jsonl_is_a_note(tmp_path):
    task = react_task(tmp_path, {KEY: (20, {})})
    edit_json(task / "episodes.jsonl", lambda line: line.update(n_frames=21))
    assert has_words(notes(converted(task, tmp_path / "store")[0]), "episodes.jsonl length")


def test_the_tail_of_a_cut_is_no_evidence_whatever_its_name(tmp_path):
    task = react_task(tmp_path, {KEY: (40, {})}, columns={"source_frame_idx": np.arange(40) + 100})
    assert "--tactile-latency 0" in refusal(task, tmp_path / "store")


def test_an_action_that_float32_would_round_is_also_kept_as_it_came(tmp_path):
    task = react_task(tmp_path, {f"{NEW}/episode_000": (20, {})}, columns={"action": [[0.1] * 14] * 20})
    assert converted(task, tmp_path / "store")[0].table["raw_action"][0].as_py() == [0.1] * 14
    command("verify", tmp_path / "store", "--against", task)


@pytest.mark.pins
def test_later_releases_columns_and_cuts(tmp_path):
    rows, key = 30, f"{NEW}/episode_004_seg01"
    columns = {
        "task": ["rope"] * rows,
        "episode": ["x"] * rows,
        "frame_index": np.arange(rows) + 7,
        "source_episode": [f"{NEW}/episode_004"] * rows,
        "action": [[float(n)] * 14 if n else None for n in range(rows)],
        "action_valid": np.arange(rows) != 5,
        "sensor_left_pose": pa.array([[1.0, 2, 3, 0, 0, 0, 0]] * rows, pa.list_(pa.float64(), 7)),
        "ragged": [[1] * (n % 3) for n in range(rows)],
    }
    task = react_task(
        tmp_path, {key: (rows, {})}, "validation", columns=columns, streams=(*REACT_STREAMS, "wrist_left")
    )
    (task / "previews").mkdir()
    (task / "meta" / NEW / "episode_004_seg01._detect.pt").write_bytes(b"never loaded")
    store = converted(tmp_path, tmp_path / "store")
    episode, row = store[0], store.catalog.to_pylist()[0]
    assert (row["id"], row["task"], row["recording"]) == (
        f"react/validation/{key}",
        "rope",
        f"react/rope/{NEW}/episode_004",
    )
    assert episode["raw_frame_index"][0] == 7 and episode["frame_index"][0] == 0 and episode["raw_episode"][0] == "x"
    assert np.isnan(episode["action"][0]).all() and episode["action"][3, 13] == 3
    assert np.flatnonzero(~episode["action_valid"]).tolist() == [0, 5]
    assert episode["state_valid"][0].tolist() == [False] * 7 + [True] * 7 and not episode["bad"].any()
    assert episode["sensor_left_pose"].dtype == np.float32 and episode.table["ragged"][2].as_py() == [1, 1]
    assert number_of(episode["wrist_left"][9]) == 9


def test_up_axis_is_recorded_and_disagreement_reported(tmp_path):
    keys = [f"{NEW}/episode_00{number}" for number in range(2)]
    task = react_task(tmp_path, dict.fromkeys(keys, (20, {})))
    (task / "episodes.jsonl").write_text(json.dumps({"episode": keys[0], "up_axis": "y"}))
    path = task / "meta" / f"{keys[0]}.parquet"
    pq.write_table(pq.read_table(path).replace_schema_metadata({"twm.world_frame": '{"up_axis": "z"}'}), path)
    store = converted(task, tmp_path / "store")
    assert store.catalog["state_space"].to_pylist() == ["react/z-up-poses", "react/y-up-poses"]
    assert "disagree" in notes(store[0])
    assert not {"state", "sensor_left_pose"} & set(store.windows(2).keys())


def test_the_calibration_of_the_episodes_epoch_is_kept(tmp_path):
    task = react_task(tmp_path, {f"{NEW}/episode_000": (20, {})})
    for date, side in (("2026-09-01", 100), ("2026-09-20", 200)):
        sample.write_calibration(task / "calibration" / f"epoch_{date}", (side, side))
    (task / "calibration" / "epoch_2026-09-20" / "calibration.json").write_text(json.dumps({"applies_to_dates": [NEW]}))
    assert (
        converted(task, tmp_path / "store")[0].metadata["calibration"]["T_mocap_to_cam_left"]["intrinsics"]["width"]
        == 200
    )


def test_an_episode_that_the_index_files_lack_is_not_left_out(tmp_path):
    task = react_task(tmp_path, {f"{NEW}/episode_000": (20, {})})
    react_episode(task, f"{NEW}/episode_001", 40)
    episode = converted(task, tmp_path / "store")[1]
    assert episode.segments == [(0, 40)] and "bad_frames.json" in notes(episode)


def _cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])


def test_a_video_that_ends_within_its_index_is_said_to_be_cut_off(tmp_path):
    sample.ENCODER.write(path := tmp_path / "video.mp4", map(numbered, range(40)))
    whole = path.read_bytes()
    for size in range(whole.index(b"moov") - 20, whole.rindex(b"udta") - 4, 7):
        path.write_bytes(whole[:size])
        with pytest.raises(epireel.SourceError, match=r"video.mp4 .*cut off"):
            VideoFile(path, "video.mp4")


def _retime(task, times):
    react_episode(task, KEY, 40, columns={"timestamp": times})


FAULTS = {
    "10/05/2026 YYYY-MM-DD": lambda task: (task / "calibration" / "calibration.json").write_text(
        '{"applies_to_dates": ["10/05/2026"]}'
    ),
    "tactile_left.mp4 missing": lambda task: (task / "videos" / KEY / "tactile_left.mp4").unlink(),
    "view_left.mp4 missing": lambda task: shutil.rmtree(task / "videos"),
    "episode_000.parquet missing": lambda task: (task / "meta" / f"{KEY}.parquet").unlink(),
    "view_left.mp4 readable": lambda task: _cut(task / "videos" / KEY / "view_left.mp4"),
    "depth_left.mkv": lambda task: _cut(task / "depth" / KEY / "depth_left.mkv"),
    "view_right.mp4 39 frames": lambda task: sample.ENCODER.write(
        task / "videos" / KEY / "view_right.mp4", map(numbered, range(39))
    ),
    "view_left.mp4 LFS": lambda task: (task / "videos" / KEY / "view_left.mp4").write_text(
        "version https://git-lfs.github.com/spec/v1\n"
    ),
    "episode_000.parquet empty": lambda task: (task / "meta" / f"{KEY}.parquet").write_bytes(b""),
    "episode_000.parquet readable": lambda task: _cut(task / "meta" / f"{KEY}.parquet"),
    "timestamp seconds": lambda task: _retime(task, 1.7e12 + 33.0 * np.arange(40)),
    "timestamp precis": lambda task: _retime(task, (1.7e9 + np.arange(40) / 30).astype(np.float32)),
    "frame_idx": lambda task: react_episode(task, KEY, 40, columns={"frame_idx": np.arange(40)[::-1]}),
    "bad_frames.json 41": lambda task: edit_json(
        task / "bad_frames.json", lambda c: c["episodes"][KEY].update(n_frames=41)
    ),
    "ot_loss_L [9, 3]": lambda task: edit_json(
        task / "bad_frames.json", lambda c: c["episodes"][KEY].update(ot_loss_L=[[9, 3]])
    ),
    "segments.json JSON": lambda task: _cut(task / "segments.json"),
    "segments.json outside": lambda task: edit_json(
        task / "segments.json", lambda c: c["segments"][0].update(frame_range=[0, 40])
    ),
}


@pytest.fixture(scope="module")
def small_task(tmp_path_factory):
    return react_task(tmp_path_factory.mktemp("small"), {KEY: (40, {"ot_loss_L": [[20, 21]]})}, depth=True)


@pytest.mark.parametrize("cause", FAULTS)
def test_a_faulty_episode_is_refused_with_its_file_and_cause(small_task, tmp_path, cause):
    task = shutil.copytree(small_task, tmp_path / "data" / "task")
    FAULTS[cause](task)
    assert has_words(refusal(task, tmp_path / "store"), cause)
    assert not len(epireel.open(tmp_path / "store"))


def test_timestamps_out_of_order_are_kept_and_reported(small_task, tmp_path):
    task = shutil.copytree(small_task, tmp_path / "data" / "task")
    _retime(task, 1.7e9 + np.r_[0:20, 18:38] / 30)
    assert "row 20" in notes(episode := converted(task, tmp_path / "store")[0])
    assert episode["timestamp_ns"][20] < episode["timestamp_ns"][19]


SAVED_AS = {
    "BOM and CRLF": lambda text: b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: b"\n" + text.replace("\n", "\n\n  \n").encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 BE without a BOM": lambda text: text.encode("utf-16-be"),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "comments and trailing commas": lambda text: ("// checked\n" + text.replace("]", ", /* end */ ]")).encode(),
    "pretty-printed": lambda text: text.replace(",", ",\n").encode(),
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_json_as_editors_save_it_reads_as_clean_files_do(small_task, tmp_path, way):
    task = shutil.copytree(small_task, tmp_path / "data" / small_task.name)
    clean = converted(task, tmp_path / "clean")[0].metadata
    for path in [*task.rglob("*.json"), task / "episodes.jsonl"]:
        path.write_bytes(SAVED_AS[way](path.read_text()))
    saved = converted(task, tmp_path / "saved")[0].metadata
    assert saved["fingerprint"] == clean["fingerprint"] and saved["findings"] == clean["findings"] != []


def test_drifted_types_read_alike(tmp_path):
    task = react_task(tmp_path, {f"{NEW}/episode_000": (20, {}), f"{NEW}/episode_001": (20, {})})
    drifted = {name: np.arange(20.0) for name in SCALARS} | {"frame_idx": np.arange(20)}
    react_episode(task, f"{NEW}/episode_001", 20, columns=drifted)
    windows = converted(task, tmp_path / "store").windows(16, keys=["frame_idx", *SCALARS])
    assert [item[SCALARS[0]].dtype for item in windows] == [np.float32] * 2


@pytest.mark.parametrize("flags", [["action_valid_left", "action_valid_right"], ["action_valid", "action_valid_right"]])
def test_an_action_is_the_next_poses_and_is_valid_only_where_every_flag_says_so(tmp_path, flags):
    rows = np.arange(20)
    columns = {"action": [[0.5] * 14] * 20, flags[0]: rows != 3, flags[1]: rows != 7}
    task = react_task(tmp_path / "in", {f"{NEW}/episode_000": (20, {})}, columns=columns)
    episode = converted(task, tmp_path / "store")[0]
    assert np.flatnonzero(~episode["action_valid"]).tolist() == [3, 7]
    action = episode.metadata["action"]
    assert (action["space"], action["names"][7], action["units"][7]) == ("react/y-up-next-poses", "next_right_x", "m")
    command("verify", tmp_path / "store", "--against", task)


@pytest.mark.parametrize(("cameras_say", "is_noted"), [({}, True), ({"up_axis": "y"}, True), ({"up_axis": "z"}, False)])
def test_y_up_calibration_beside_z_up_poses_gets_a_note(tmp_path, cameras_say, is_noted):
    task = react_task(tmp_path / "in", {f"{NEW}/episode_000": (20, {})})
    edit_json(task / "episodes.jsonl", lambda line: line.update(up_axis="z"))
    for path in task.glob("calibration/*.json"):
        edit_json(path, lambda camera: camera.update(cameras_say))
    assert has_words(notes(converted(task, tmp_path / "store")[0]), "Z-up T_mocap_to_cam_left") == is_noted
