"""A labelled store that 1.1.0 got wrong: it opens and is skipped, and --repair mends it with its labels."""

import shutil

import pytest

import epireel
from support.commands import command, files_of
from support.edits import add, bad_rows
from support.recordings import number_of
from support.shared import REPOSITORY

GOLDEN = REPOSITORY / "tests/golden" / "misread_1_1"
SOURCE = GOLDEN / "recordings"


def first_of(name):
    return f"lerobot/{name}/episode_000000"


@pytest.fixture(scope="module")
def repaired(tmp_path_factory):
    path = shutil.copytree(GOLDEN / "store", tmp_path_factory.mktemp("old") / "store")
    assert len(epireel.convert(SOURCE, path, workers=1, progress=False).skipped) == 11
    assert files_of(path / "arrays.zarr") == files_of(GOLDEN / "store/arrays.zarr")
    assert len(epireel.convert(SOURCE, path, repair=True, workers=1, progress=False).converted) == 9
    return path


def test_marked_frames_are_not_served_even_before_a_repair():
    store = epireel.open(GOLDEN / "store").select(id=first_of("sound"))
    assert [number_of(sample["top"][0]) for sample in store.windows(1, keys=["top"])] == [2, 3]


def test_a_sheet_of_another_recording_is_refused_before_a_repair_too(tmp_path):
    add(other := tmp_path / "other", first_of("pan"), outcome="success")
    (sheet := tmp_path / "labels.csv").write_text(command("info", other, "--csv").replace("success", "redo"))
    path = shutil.copytree(GOLDEN / "store", tmp_path / "store")
    assert "is another recording" in command("label", path, "--from", sheet, status=2)


def test_the_labels_stay_and_a_second_repair_skips(repaired):
    store = epireel.open(repaired)
    assert store.catalog["outcome"].to_pylist() == ["failure"] * 10
    assert all(each.metadata["labels"]["marks"] == [{"start": 4, "stop": 6, "reason": "hand"}] for each in store)
    assert len(epireel.convert(SOURCE, repaired, repair=True, workers=1, progress=False).skipped) == 11
    assert "No problems" in command("verify", repaired, "--deep", "--against", SOURCE)


def test_rows_with_doubtful_pictures_and_stray_times_are_bad(repaired):
    store = epireel.open(repaired)
    assert store["lerobot/short/episode_000002"]["bad"].all() and store.select(source="karma")[0]["bad"].all()
    assert bad_rows(repaired, first_of("stamp")) == [0, 4, 5] and bad_rows(repaired, first_of("pan")) == [4, 5]
    assert store[first_of("stamp")].metadata["fps"] == pytest.approx(30, abs=0.01)


def test_kinds_spaces_recordings_and_paths_are_brought_up_to_date(repaired):
    store = epireel.open(repaired)
    rows = {row["id"]: row for row in store.catalog.to_pylist()}
    assert store[first_of("mask")]["labels"].kind == "grey16"
    assert rows[first_of("pan")]["state_space"] != rows[first_of("elbow")]["state_space"]
    assert rows[first_of("twice")]["recording"] == rows[first_of("mask")]["recording"] == first_of("mask")
    assert rows[first_of("sound")]["path_under_src"] == "recordings/sound/episode_000000"


def test_the_removed_episodes_entry_is_gone(repaired):
    for path, has_it in ((GOLDEN / "store", True), (repaired, False)):
        assert (b"SECRET" in epireel.open(path)[first_of("sound")].side_files["meta/episodes.jsonl"]) == has_it


def test_and_its_recording_is_known_under_another_id(repaired, tmp_path):
    path = shutil.copytree(repaired, tmp_path / "store")
    summary = epireel.convert(SOURCE / "sound", path, id_prefix="again", overwrite=True, workers=1, progress=False)
    assert summary.converted == [f"again/{first_of('sound')}"]
