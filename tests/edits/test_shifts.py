"""A shift moves streams, with what belongs to them, and can be undone."""

import json
import shutil
from unittest import mock

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import epireel
from epireel.converters.writing import revisions
from epireel.schema.video.encoder import Encoder
from support.commands import command, converted, files_of, refusal
from support.recordings import OLD, decode, depth_frame, number_of, numbered, react_task
from support.shared import REPOSITORY, shared
from support.streams import stored_video

TOUCH = ["tactile_left", "tactile_right"]
KEYS = ["--key", TOUCH[0], "--key", TOUCH[1]]
FAULTS = {"intensity_spikes": [[40, 46]], "ot_loss_L": [[70, 75]], "tactile_freeze_R": [[90, 99]]}
ENCODERS = {
    "b-frames.mp4": Encoder("libx264", "yuv444p", (("g", "20"), ("sc_threshold", "0"), ("b_strategy", "0"))),
    "open-gop.mkv": Encoder("libx264", "yuv420p", (("x264-params", "open-gop=1:keyint=10:scenecut=0:b-adapt=0"),)),
    "mpeg4.mp4": Encoder("mpeg4", "yuv420p", (("g", "9"), ("bf", "2"))),
    "depth.mkv": Encoder("ffv1", "gray16le"),
}


def moved(values, frames):
    return [values[min(max(row + frames, 0), len(values) - 1)] for row in range(len(values))]


def marks(path):
    return sorted((each["reason"], each["start"], each["stop"]) for each in row_of(path)["bad_intervals"])


def row_of(path):
    return epireel.open(path).catalog.to_pylist()[0]


def content(path):
    """All that a reader can see, except for the paths of its files."""
    episode = epireel.open(path)[0]
    row = {name: value for name, value in row_of(path).items() if name not in ("record", "arrays", "table", "bytes")}
    streams = {name: episode[name][:].tobytes() for name in episode.metadata["streams"]}
    return row, episode.table.to_pylist(), streams, {name: each.to_pylist() for name, each in episode.signals.items()}


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    root = tmp_path_factory.mktemp("react")
    react_task(root, {f"{OLD}/episode_000": (140, FAULTS)})
    (folder,) = root.glob("data/*")
    held = {"n_frames": 140, "test": [[110, 119]], "guard": []}
    (folder / "splits.json").write_text(json.dumps({"episodes": {f"{OLD}/episode_000": held}}))
    return root


@pytest.fixture(scope="module")
def missed_once(task, tmp_path_factory):
    converted(task, path := tmp_path_factory.mktemp("missed") / "store", tactile_latency=0)
    return path


@pytest.fixture
def missed(missed_once, tmp_path):
    """The lag of 15 is still in it."""
    return shutil.copytree(missed_once, tmp_path / "store")


def test_it_gives_what_converting_with_that_latency_gives(task, missed, tmp_path):
    said = command("shift", missed, *KEYS, "--frames", 15, "--reason", "measured")
    assert "tactile_left +15, tactile_right +15 (1 episode)" in said and "tactile_right_area" in said
    ours, theirs = epireel.open(missed)[0], converted(task, tmp_path / "right")[0]
    assert number_of(ours["tactile_left"][:]) == moved(range(140), 15) and number_of(ours["view_left"][5]) == 5
    assert ours.table.drop_columns("bad_reasons").equals(theirs.table.drop_columns("bad_reasons"))
    assert ours.segments == theirs.segments and row_of(missed)["held_out"] == row_of(tmp_path / "right")["held_out"]
    assert marks(missed) == [
        ("intensity_spikes", 25, 32),
        ("ot_loss_L", 70, 76),
        ("shift_padding", 125, 140),
        ("tactile_freeze_R", 75, 85),
    ]
    (edit,) = ours.metadata["labels"]["shifts"]
    assert (edit["totals"], edit["reason"]) == (dict.fromkeys(TOUCH, 15), "measured")
    assert pq.read_table(missed / row_of(missed)["table"]).equals(ours.table)
    assert "safe to delete" in command("verify", missed, "--deep", "--against", task).lower()


def test_one_stream_takes_its_own_marks_and_shares_those_of_both(missed):
    epireel.label(missed, bad=(3, 9), reason="hand")
    summary = epireel.shift(missed, "tactile_right", -4)
    assert marks(missed) == [
        ("hand", 3, 9),
        ("hand", 7, 13),
        ("intensity_spikes", 40, 47),
        ("intensity_spikes", 44, 51),
        ("ot_loss_L", 70, 76),
        ("shift_padding", 0, 4),
        ("tactile_freeze_R", 94, 104),
    ]
    assert list(summary.marks_left.values()) == [[(3, 9, "hand")]] and "3:9 (hand)" in str(summary)
    assert summary.columns == [f"tactile_right_{name}" for name in ("area", "intensity", "mixed")]


def test_any_shifts_are_undone_exactly(missed):
    before = content(missed)
    for keys, frames in ((TOUCH, 100), ("view_left", -139), (TOUCH, -130), ("sensor_left_pose", 3), (TOUCH, 30)):
        epireel.shift(missed, keys, frames)
        assert content(missed) != before
    assert "no shift" in command("shift", missed, "--key", "view_left", "--key", "sensor_left_pose", "--total", 0)
    epireel.prune(missed)
    assert content(missed) == before and len(list((missed / "arrays.zarr").iterdir())) == 2
    assert not epireel.shift(missed, TOUCH, total=0).totals


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    for name, encoder in ENCODERS.items():
        encoder.write(folder / name, map(depth_frame if "depth" in name else numbered, range(45)))
    return folder


def packets_of(array):
    found = set()
    for chunk in array.glob("c.*"):
        with av.open(str(chunk), format="mp4", options={"ignore_editlist": "1"}) as container:
            found |= {bytes(packet) for packet in container.demux(video=0) if packet.size}
    return found


@pytest.mark.heavy
@settings(max_examples=40)
@given(data=st.data())
def test_any_stream_under_any_profile_keeps_its_packets(clips, tmp_path_factory, data):
    rows = data.draw(st.lists(st.integers(0, 44), min_size=8, max_size=40))
    rows, path = sorted(rows) if data.draw(st.integers(0, 3)) else rows, tmp_path_factory.mktemp("s")
    profile, name = (
        data.draw(st.sampled_from(["exact", "exact", "seek", "raw"])),
        data.draw(st.sampled_from(list(ENCODERS))),
    )
    stream, array = stored_video(clips / name, path, rows, data.draw(st.integers(3, 30)), profile=profile)
    before = stream[:] if profile == "seek" else decode(clips / name)[rows]
    packets = None if profile == "raw" else packets_of(array)
    for total in [*data.draw(st.lists(st.integers(1 - len(rows), len(rows) - 1), min_size=2, max_size=2)), 0]:
        epireel.shift(path, "video", total=total)
        array, expected = path / row_of(path)["arrays"] / "video", np.stack(moved(before, total))
        assert np.array_equal(epireel.open(path)[0]["video"][:], expected)
        assert np.array_equal(zarr.open_array(array, mode="r")[len(rows) // 2], expected[len(rows) // 2])
        assert profile == "raw" or packets_of(array) == packets


@pytest.mark.parametrize(
    "name", [pytest.param("discard_first_keyframe.mp4", marks=pytest.mark.pins), "h265_video.mp4", "av1_video.mkv"]
)
def test_hidden_frames_and_open_gops_come_through(name, tmp_path):
    frames = decode(shared(f"formats/{name}"))[:12]
    stored_video(shared(f"formats/{name}"), tmp_path, np.arange(len(frames)), 4)
    for total in (3, -5, 0):
        epireel.shift(tmp_path, "video", total=total)
        assert np.array_equal(epireel.open(tmp_path)[0]["video"][:], moved(frames, total))
    command("verify", tmp_path, "--deep")


@pytest.mark.pins
def test_jpegs_and_a_store_of_the_first_release_shift_too(tmp_path):
    path = shutil.copytree(REPOSITORY / "tests/golden/v1/exact", tmp_path / "store")
    for source, key in (("ph2d", "image_left"), ("react", "tactile_left")):
        before = epireel.open(path).select(source=source)[0]
        pixels, table = before[key][:], before.table
        summary = epireel.shift(before, key, 2)
        after = epireel.open(path)[before.id]
        assert np.array_equal(after[key][:], moved(pixels, 2)) and bool(summary.columns) == (source == "react")
        assert all(after.table[name].to_pylist() == moved(table[name].to_pylist(), 2) for name in summary.columns)


def test_it_survives_converting_and_goes_into_copies(task, missed, tmp_path):
    converted(missed, copy := tmp_path / "copy", profile="raw")
    epireel.shift(missed, TOUCH, 15)
    shifted = content(missed)
    assert epireel.convert(task, missed, tactile_latency=0, repair=True).skipped and content(missed) == shifted
    assert epireel.convert(missed, copy, profile="raw").relabelled
    converted(missed, tmp_path / "exact copy")
    converted(missed, tmp_path / "seek copy", profile="seek")
    said = command("convert", task, "--out", missed, "--tactile-latency", 0, "--profile", "seek", "--overwrite")
    assert "tactile_left +15" in said
    for path in (missed, copy, tmp_path / "exact copy", tmp_path / "seek copy"):
        assert number_of(epireel.open(path)[0]["tactile_left"][:]) == moved(range(140), 15)
        command("verify", path, "--against", task)
        epireel.shift(path, TOUCH, -15)
        assert number_of(epireel.open(path)[0]["tactile_left"][:]) == list(range(140))


def test_a_real_dataset_is_shifted_verified_and_exported(tmp_path):
    source = shared("real/g1-v3.0")
    before = converted(source, path := tmp_path / "store")[1]["cam_high"][40:44]
    epireel.shift(path, "cam_high", 2, episodes="*1")
    assert np.array_equal(epireel.open(path)[1]["cam_high"][38:42], before)
    command("verify", path, "--episodes", "*1", "--against", source)
    command("export", path, "--episodes", "*1", "--lerobot", tmp_path / "out")
    again = converted(tmp_path / "out", tmp_path / "again")[0]
    assert np.array_equal(again["cam_high"][38:42], before) and len(again) == len(epireel.open(path)[1]) - 2


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--key", "tactile", "--frames", 1], "'tactile'"),
        (["--key", "state", "--frames", 1], "state cannot"),
        (["--key", "tactile_left_area", "--frames", 1], "with tactile_left"),
        ([*KEYS, "--frames", 140], "140 rows"),
        ([*KEYS, "--frames", 1, "--total", 1], "either"),
        (KEYS, "either"),
    ],
)
def test_a_wrong_call_changes_nothing(missed, arguments, words):
    before = files_of(missed)
    assert words in command("shift", missed, *arguments, status=2) and files_of(missed) == before


def test_a_run_that_ends_early_shifts_no_episode(own_store):
    real, calls = revisions.write_labelled, []

    def second_fails(*arguments):
        calls.append(1)
        return real(*arguments) if len(calls) == 1 else 1 / 0

    before = files_of(own_store / "arrays.zarr")
    with mock.patch.object(revisions, "write_labelled", second_fails), pytest.raises(ZeroDivisionError):
        epireel.shift(own_store, "camera_top", 3, episodes="karma/*")
    assert files_of(own_store / "arrays.zarr") == before
    assert not any(episode.metadata["unshifted"] for episode in epireel.open(own_store))


def test_repair_does_not_drop_a_shift_whose_record_is_lost(task, missed):
    epireel.shift(missed, TOUCH, 15)
    (missed / row_of(missed)["record"]).write_text("{")
    assert "shifted" in refusal(task, missed, repair=True)


def test_a_column_of_ones_own_is_shifted_by_name(tmp_path):
    with epireel.writer(tmp_path) as writer:
        writer.add(
            "lab/one", fps=30, state=np.arange(9), columns={"force": pa.array(np.arange(9.0)), "x": np.arange(9)}
        )
    epireel.shift(tmp_path, "force", 2)
    episode = epireel.open(tmp_path)[0]
    assert episode["force"].tolist() == moved(range(9), 2) and episode["x"].tolist() == list(range(9))
    assert episode.segments == [(0, 7)]
