"""`epireel.convert` as a whole: workers, profiles, a store as SRC, and labels on the result."""

import json
import os

import numpy as np
import pyarrow.parquet as pq
import pytest

import epireel
from support.commands import command, converted, files_of
from support.recordings import NEW, edit_json, number_of, react_task

KARMA = "karma/20260602/episode_101500_0a1b2c3d"


def test_workers_make_the_same_store_as_one_process(recordings, store, tmp_path):
    for ours, expected in zip(converted(recordings, tmp_path / "store", workers=2), store, strict=True):
        sums = [[file["sha256"] for file in episode.metadata["files"].values()] for episode in (ours, expected)]
        assert sums[0] == sums[1]


def test_marks_reach_windows_and_plain_parquet_and_can_be_taken_back(own_store):
    arrays, before = files_of(own_store / "arrays.zarr"), epireel.open(own_store)
    flags = ["--bad", "10:20", "--reason", "hand in view", "--set-outcome", "success"]
    command("label", own_store, "--episodes", KARMA, *flags)
    store = epireel.open(own_store).select(outcome="success", source="karma")
    table = pq.read_table(own_store / store.catalog["table"][0].as_py())
    assert np.flatnonzero(table["bad"]).tolist() == list(range(10, 20)) and table["bad_reasons"][10].as_py() == [
        "hand in view"
    ]
    assert [item["frame_start"] for item in store.windows(8, keys=[])][:3] == [0, 20, 28]
    assert len(list((own_store / "tables").iterdir())) == 6 and files_of(own_store / "arrays.zarr") == arrays
    # The store that was open before is a snapshot, and outlives the relabel.
    assert not before[KARMA]["bad"].any() and before[KARMA].metadata["outcome"] is None
    assert number_of(before[KARMA]["camera_top"][12]) == 12
    command("label", own_store, "--episodes", KARMA, "--unmark", "12:30")
    assert np.flatnonzero(epireel.open(own_store)[KARMA]["bad"]).tolist() == [10, 11]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--episodes", "karma/*", "--bad", "50:70", "--reason", "x"], "has 60 rows"),
        (["--episodes", "*", "--bad", "5:5", "--reason", "x"], "at least 6"),
        (["--episodes", "*", "--bad", "1:5"], "--reason"),
        (["--episodes", "react/*", "--unmark", "200:210"], "cannot be taken back"),
        (["--episodes", "nothing", "--set-task", "x"], "None of the 6"),
        (["--set-task", "x"], "Say which episodes"),
        (["--episodes", "*"], "Say what to change"),
    ],
)
def test_a_wrong_label_changes_nothing(own_store, flags, cause):
    before = files_of(own_store)
    assert cause in command("label", own_store, *flags, status=2)
    assert files_of(own_store) == before


def test_out_must_be_a_store_or_empty(recordings, tmp_path):
    (tmp_path / "thesis.tex").touch()
    assert "thesis.tex" in command("convert", recordings, "--out", tmp_path, status=2)
    assert os.listdir(tmp_path) == ["thesis.tex"]
    assert str(tmp_path) in command("info", tmp_path, status=1)


def test_a_newer_format_is_refused_by_readers_and_writers(recordings, own_store):
    edit_json(own_store / "epireel.json", lambda marker: marker.update(version=2))
    for arguments in (["info", own_store], ["convert", recordings, "--out", own_store]):
        assert "version 2" in command(*arguments, status=1)


@pytest.mark.heavy
@pytest.mark.parametrize("profile", ["seek", "raw"])
def test_a_store_converts_to_another_profile_as_its_originals_do(recordings, own_store, tmp_path, profile):
    epireel.label(own_store, episodes=KARMA, outcome="failure", bad=(3, 5), reason="blur")
    source = epireel.open(own_store)
    direct = converted(recordings, tmp_path / "direct", profile=profile)
    second = converted(own_store, tmp_path / "second", profile=profile)
    for exact, first, ours in zip(source, direct, second, strict=True):
        assert ours.table.to_pylist() == exact.table.to_pylist() and ours.segments == exact.segments
        assert ours.keys() == exact.keys() and list(ours.signals) == list(exact.signals)
        for name, stream in ours.metadata["streams"].items():
            assert np.array_equal(ours[name], first[name])
            is_lossless = profile == "raw" or name.startswith(("depth", "image", "tactile"))
            assert stream["lossy"] != is_lossless and np.array_equal(ours[name], exact[name]) == is_lossless
            assert is_lossless or (number_of(ours[name]) == number_of(exact[name]) and not stream["keyframes"])
    assert (
        second[KARMA].metadata["outcome"] == "failure"
        and second[KARMA].metadata["labels"]["marks"][0]["reason"] == "blur"
    )
    formats = {
        key["pixel_format"] for episode in second for key in episode.metadata["keys"].values() if "pixel_format" in key
    }
    assert profile == "raw" or {"yuv420p", "yuv444p"} < formats


def test_a_selection_is_a_source_and_a_lossy_store_stays_lossy(store_path, tmp_path):
    selection = ["--where", "source=karma", "--episodes", "*3e"]
    command("convert", store_path, *selection, "--out", tmp_path / "a", "--profile", "seek")
    copy = converted(epireel.open(tmp_path / "a")[0], tmp_path / "b")
    assert copy.catalog.select(["profile", "lossy"]).to_pylist() == [{"profile": "seek", "lossy": True}]
    assert "originals" in command("convert", store_path, "--out", tmp_path / "c", "--align", "index", status=2)
    assert "select from a store" in command("convert", tmp_path, "--out", tmp_path / "c", "--where", "a=b", status=2)
    assert "--out" in command("convert", tmp_path / "a", "--out", tmp_path / "a", status=2)


@pytest.mark.parametrize(("profile", "size"), [(None, (24, 32)), ("raw", (24, 32)), ("seek", (25, 33))])
def test_resize_scales_pictures_depth_and_intrinsics(store, tmp_path, profile, size):
    small = converted(store[1:5], tmp_path / "small", resize=size, profile=profile, workers=1)
    for exact, ours in zip(store[1:5], small, strict=True):
        for name in ours.metadata["streams"]:
            assert ours[name].shape[1:3] == size
            if name.startswith("depth") and size == (24, 32):
                assert np.array_equal(ours[name], exact[name][:, 1::2, 1::2])
            elif not name.startswith("depth"):
                assert number_of(ours[name]) == number_of(exact[name])
                assert np.abs(ours[name][:].mean(axis=(0, 1, 2)) - exact[name][:].mean(axis=(0, 1, 2))).max() < 3
    intrinsics = small[-1].metadata["calibration"]["T_mocap_to_cam_left"]["intrinsics"]
    if size == (24, 32):
        assert intrinsics == pytest.approx(
            {"fx": 30.4, "fy": 30.4, "ppx": 15.75, "ppy": 11.75, "width": 32, "height": 24}
        )
    assert all(small.catalog["lossy"].to_pylist())


def test_raw_says_its_size_first_and_resize_is_never_exact(tmp_path):
    task = react_task(tmp_path, {f"{NEW}/episode_000": (20, {})})
    assert "90x" in command("convert", task, "--out", tmp_path / "raw", "--profile", "raw").splitlines()[0]
    with pytest.raises(epireel.UsageError, match="exact"):
        epireel.convert(task, tmp_path / "x", profile="exact", resize=(24, 32))


def test_info(store_path):
    facts = json.loads(command("info", store_path, "--json", "--where", "source=react"))
    assert facts["bad_frames_by_reason"] == {
        "intensity_spikes": 7,
        "ot_loss_L": 10,
        "pose_teleports_R": 4,
        "tactile_padding": 15,
    }
    assert (facts["frames"], len(facts["episodes"]), len(facts["streams"])) == (370, 2, 8)
    assert "tactile_padding   15" in command("info", store_path)
    robots = json.loads(command("info", store_path, "--json", "--where", "is_robot=true", "--where", "outcome=none"))
    assert len(robots["episodes"]) == 2


def test_a_derived_store_follows_its_sources_marks_and_keeps_its_own(own_store, tmp_path):
    def bad_rows_after(store, **change):
        epireel.label(store, episodes=KARMA, **change)
        return np.flatnonzero(converted(epireel.open(own_store)[:1], tmp_path / "copy")[0]["bad"]).tolist()

    assert bad_rows_after(own_store, bad=(1, 3), reason="a") == [1, 2]
    assert bad_rows_after(tmp_path / "copy", bad=(9, 10), reason="b") == [1, 2, 9]
    assert bad_rows_after(own_store, bad=(5, 6), reason="c") == [1, 2, 5, 9]
    assert bad_rows_after(own_store, unmark=(1, 3)) == [5, 9]
    assert bad_rows_after(tmp_path / "copy", unmark=(5, 6)) == [9]
