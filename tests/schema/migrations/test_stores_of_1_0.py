"""The golden stores of 1.0.0. They read whole and are skipped. Where it stored wrong values, --repair fixes them."""

import json
import shutil

import numpy as np
import pytest
import zarr

import epireel
from epireel.readers.cursor import Cursor
from support.commands import command, converted
from support.recordings import NEW, decode, number_of
from support.released import digest, planes_digest
from support.servers import prefix_server
from support.shared import REPOSITORY

GOLDEN = REPOSITORY / "tests/golden"
STORES = [f"v1/{profile}" for profile in ("exact", "seek", "raw")]
MISREAD = GOLDEN / "misread"
SOURCE = MISREAD / "recordings"
DROPPED, SOUND, STEREO = (f"karma/20260602/episode_{name}" for name in ("dropped", "sound", "stereo"))
VIDEOS = MISREAD.with_name("misread_video")
MIRRORED, RESIZED, SETS = (f"karma/20260602/episode_{name}" for name in ("mirrored", "resized", "sets"))
SIDES, SPLIT = (f"react/{task}/{NEW}/episode_000" for task in ("sides", "split"))


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(MISREAD / "store", tmp_path / "store")


@pytest.mark.pins
@pytest.mark.parametrize("name", STORES)
@pytest.mark.parametrize("has_catalog", [True, False])
def test_a_released_store_reads_whole(name, has_catalog, tmp_path):
    path = shutil.copytree(GOLDEN / name, tmp_path / "store")
    if not has_catalog:
        (path / "episodes.parquet").unlink()
    store, episodes = epireel.open(path), json.loads((GOLDEN / f"{name}.json").read_text())
    for episode, row, expected in zip(store, store.catalog.to_pylist(), episodes, strict=True):
        assert expected["catalog"].items() <= row.items()
        assert (
            expected["columns"].items()
            <= {key: digest(value) for key, value in episode.table.to_pydict().items()}.items()
        )
        assert {key: digest(table.to_pydict()) for key, table in episode.signals.items()} == expected["signals"]
        for key, stream in expected["streams"].items():
            pixels, rows = episode[key][:], list(range(len(episode)))
            assert list(pixels.shape) == stream["shape"]
            np.testing.assert_allclose(pixels.mean(axis=(1, 2)).ravel(), stream["means"], atol=2.5)
            assert stream["planes"] in (None, planes_digest(map(Cursor(episode, key, [rows]).picture, rows)))
            assert np.array_equal(zarr.open_array(path / row["arrays"] / key, mode="r")[:], pixels)


@pytest.mark.parametrize("name", STORES)
def test_a_released_store_can_be_verified_labelled_added_to_and_converted(name, recordings, tmp_path):
    path = shutil.copytree(GOLDEN / name, tmp_path / "store")
    epireel.label(path, episodes="karma/*", unmark=(2, 3))
    assert len(converted(recordings / "PH2D", path)) == 5
    command("verify", path, "--deep")
    assert converted(path, tmp_path / "seek", profile="seek")[0]["bad"][:5].tolist() == [False] * 3 + [True, False]


@pytest.mark.parametrize("overwrite", [False, True])
def test_unchanged_recordings_are_still_skipped(old, overwrite):
    assert len(epireel.convert(SOURCE, old, workers=1, overwrite=overwrite, progress=False).skipped) == 5


def test_verify_finds_each_wrong_value_and_the_command_that_it_names_repairs_it(old):
    epireel.label(old, episodes=DROPPED, outcome="failure", bad=(1, 2), reason="blur")
    problems = [
        line for line in command("verify", old, "--against", SOURCE, status=1).splitlines() if "Problem:" in line
    ]
    expected = ["13 in the store", "camera_top_left", "action_valid in 2 rows", "splits.JSON differs"]
    assert all(words in line and "--repair" in line for words, line in zip(expected, problems, strict=True))
    summary = epireel.convert(SOURCE, old, repair=True, workers=1, progress=False)
    assert (summary.converted, summary.skipped) == ([DROPPED, STEREO, SIDES, SPLIT], [SOUND])
    command("verify", old, "--against", SOURCE)
    store = epireel.open(old)
    assert (
        np.flatnonzero(store[DROPPED]["bad"]).tolist() == [1, 5, 6] and store[DROPPED].metadata["outcome"] == "failure"
    )
    assert number_of(store[DROPPED]["camera_top"][7:]) == list(range(7, 15)) and "camera_top_right" in store[STEREO]
    assert np.flatnonzero(~store[SIDES]["action_valid"]).tolist() == [3, 7] and store[SPLIT].metadata["held_out"]
    assert len(epireel.convert(SOURCE, old, repair=True, workers=1, progress=False).skipped) == 5


def test_a_copy_of_the_store_is_repaired_from_the_repaired_one(old, tmp_path):
    converted(old, copy := tmp_path / "copy")
    assert "It came from another store" in command("verify", copy, "--against", SOURCE, status=1)
    converted(SOURCE, old, repair=True)
    converted(old, copy, repair=True, overwrite=True)
    command("verify", copy, "--against", SOURCE)


def test_old_and_new_react_actions_are_still_read_together(old):
    store = converted(SOURCE / "react/data/sides", old, id_prefix="new").select(has="action", source="react")
    assert sorted(store.catalog["action_space"].to_pylist()) == ["react/y-up-motion", "react/y-up-next-poses"]
    assert len(store.windows(10, keys=["action"])) == 4 and len(store.select(action_space="react/y-up-motion")) == 2


def test_what_later_records_say_is_understood_of_old_ones(old, tmp_path):
    store = epireel.open(old)
    with prefix_server() as server:
        epireel.replay(store[SOUND], server.uri, progress=False)
    assert [request["task"] for request in server.requests] == ["stack the cubes"]
    small = converted(store[SIDES], tmp_path / "small", resize=(12, 16))[0].metadata
    assert small["calibration"]["T_mocap_to_cam_left"]["intrinsics"]["fx"] == pytest.approx(0.95 * 16)
    assert small["plots"]["tactile_left"] == [f"tactile_left_{name}" for name in ("intensity", "area", "mixed")]


def test_videos_that_were_stored_wrongly_read_as_before_are_skipped_and_are_found(tmp_path):
    old, source = shutil.copytree(VIDEOS / "exact", tmp_path / "store"), VIDEOS / "recordings"
    assert len(epireel.convert(source, old, workers=1, align="index", progress=False).skipped) == 3
    expected = decode(source / "20260602/episode_sets/camera_top-images-rgb.mp4")
    assert np.array_equal(
        converted(epireel.open(old)[SETS], tmp_path / "raw", profile="raw")[0]["camera_top"], expected
    )
    problems = [
        line for line in command("verify", old, "--against", source, status=1).splitlines() if "Problem" in line
    ]
    causes = {MIRRORED: "pixels of camera_top", RESIZED: "parameter sets", SETS: "parameter sets"}
    for (episode, cause), line in zip(causes.items(), problems, strict=True):
        assert episode in line and cause in line and "--repair" in line
    assert f"{SETS}: camera_top was stored without the parameter sets" in command("verify", old, "--deep", status=1)


@pytest.mark.parametrize(("profile", "episodes"), [("exact", [MIRRORED, RESIZED, SETS]), ("raw", [MIRRORED])])
def test_repair_fixes_videos_that_were_stored_wrongly(profile, episodes, tmp_path):
    old, days = shutil.copytree(VIDEOS / profile, tmp_path / "store"), VIDEOS / "recordings/20260602"
    folders = [days / episode.rpartition("/")[2] for episode in episodes]
    assert epireel.convert(folders, old, repair=True, workers=1, progress=False).converted == episodes
    assert epireel.convert(folders, old, repair=True, workers=1, progress=False).skipped == episodes
    store, video = epireel.open(old), "camera_top-images-rgb.mp4"
    assert np.array_equal(store[MIRRORED]["camera_top"][:], decode(folders[0] / video)[:, :, ::-1])
    command("verify", old, "--deep", "--episodes", MIRRORED, "--against", folders[0])
    if profile == "exact":
        assert np.array_equal(store[SETS]["camera_top"][13], decode(folders[2] / video)[13])
        assert np.flatnonzero(store[RESIZED]["bad"]).tolist() == [12, 13, 14]
