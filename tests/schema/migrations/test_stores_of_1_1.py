"""The golden stores of 1.1.0. Expected values are those that their scripts put in.

`v1.1` has every field and requirement of that release. In `misread_1_1` it stored wrong values, which --repair fixes.
"""

import shutil

import numpy as np
import pytest

import epireel
from support.commands import command, converted, files_of
from support.edits import add, bad_rows
from support.history import seen
from support.lerobot_datasets import TASKS
from support.recordings import decode, depth_frame, number_of, numbered
from support.shared import REPOSITORY

GOLDEN = REPOSITORY / "tests/golden" / "v1.1"
MISREAD = GOLDEN.with_name("misread_1_1")
SOURCE = MISREAD / "recordings"
KARMA, TOP = "karma/20260602/episode_", "camera_top-images-rgb.mp4"
REQUIRES = {
    f"{KARMA}edited": [],
    f"{KARMA}excluded": ["excluded"],
    f"{KARMA}mirrored": ["mirrored"],
    f"{KARMA}sets": ["parameter_sets"],
    f"{KARMA}shifted": [],
    "lab/checked": ["check_marks"],
    "lerobot/depth/episode_000000": ["depth_table"],
    "lerobot/png/episode_000000": ["png"],
    "lerobot/shared/episode_000000": [],
    "lerobot/shared/episode_000001": ["task_spans"],
}


@pytest.fixture
def path(tmp_path):
    return shutil.copytree(GOLDEN / "store", tmp_path / "store")


def original(name, file):
    return GOLDEN / f"recordings/karma/20260602/episode_{name}" / file


@pytest.mark.pins
@pytest.mark.parametrize("has_catalog", [True, False])
def test_it_reads_whole(path, has_catalog):
    if not has_catalog:
        (path / "episodes.parquet").unlink()
    store = epireel.open(path)
    assert {episode.id: episode.metadata["requires"] for episode in store} == REQUIRES
    edited, excluded, mirrored, sets, shifted, checked, depth, png, _, two_tasks = store
    assert (edited.outcome, edited.segments) == ("failure", [(0, 2), (4, 15)])
    assert edited["reward"].tolist() == [row / 2 for row in range(15)]
    assert edited.table["span"].to_pylist() == [None] * 5 + ["reach"] * 3 + [None] * 7
    assert edited.side_files["session_meta.json"] == original("edited", "session_meta.json").read_bytes()
    assert [each.id for each in (*store.select(operator="A"), *store.select(excluded=True))] == [edited.id, excluded.id]
    assert np.array_equal(mirrored["camera_top"][:], decode(original("mirrored", TOP))[:, :, ::-1])
    assert np.array_equal(sets["camera_top"][13], decode(original("sets", TOP))[13])
    assert number_of(shifted["camera_top"][:12]) == list(range(3, 15)) and shifted.segments == [(0, 12)]
    assert checked.table["bad_reasons"].to_pylist() == [[]] * 5 + [["black:front"]] * 4 + [[]] * 6
    assert np.array_equal(depth["top"][2], depth_frame(2, (32, 32)) % 4096 + 1000)
    assert np.array_equal(png["top"][2], numbered(2, 0, (24, 32)))
    assert two_tasks["task"].tolist() == [TASKS[0]] * 5 + [TASKS[1]] * 10


def test_a_new_conversion_gives_each_episode_the_requirements_that_it_needs(tmp_path):
    store = converted(GOLDEN / "recordings", tmp_path / "store")
    epireel.label(tmp_path / "store", episodes="*_excluded", exclude=True)
    found = {episode.id: episode.metadata["requires"] for episode in epireel.open(tmp_path / "store")}
    expected = {name: requires for name, requires in REQUIRES.items() if name != "lab/checked"}  # it has no recording
    assert len(store) == 10 and found == expected | {f"{KARMA}removed": []}


def test_its_recordings_are_skipped_and_its_edits_can_be_undone(path):
    summary = epireel.convert(GOLDEN / "recordings", path, workers=1, progress=False)
    assert (len(summary.skipped), summary.converted) == (10, [])
    command("verify", path, "--deep", "--against", GOLDEN / "recordings")
    for name in ("edited", "shifted"):
        epireel.label(path, episodes=f"*_{name}", undo=True)
    store = epireel.open(path)
    assert "reward" not in store[f"{KARMA}edited"]
    assert number_of(store[f"{KARMA}shifted"]["camera_top"][:]) == list(range(15))


def first_of(name):
    return f"lerobot/{name}/episode_000000"


@pytest.fixture(scope="module")
def repaired(tmp_path_factory):
    path = shutil.copytree(MISREAD / "store", tmp_path_factory.mktemp("old") / "store")
    assert len(epireel.convert(SOURCE, path, workers=1, progress=False).skipped) == 11
    assert files_of(path / "arrays.zarr") == files_of(MISREAD / "store/arrays.zarr")
    assert len(epireel.convert(SOURCE, path, repair=True, workers=1, progress=False).converted) == 9
    return path


def test_marked_frames_are_not_served_even_before_a_repair():
    store = epireel.open(MISREAD / "store").select(id=first_of("sound"))
    assert [number_of(sample["top"][0]) for sample in store.windows(1, keys=["top"])] == [2, 3]


def test_a_sheet_of_another_recording_is_refused_before_a_repair_too(tmp_path):
    add(other := tmp_path / "other", first_of("pan"), outcome="success")
    (sheet := tmp_path / "labels.csv").write_text(command("info", other, "--csv").replace("success", "redo"))
    path = shutil.copytree(MISREAD / "store", tmp_path / "store")
    assert "is another recording" in command("label", path, "--from", sheet, status=2)


def test_the_labels_stay_and_a_second_repair_skips(repaired):
    store = epireel.open(repaired)
    assert store.catalog["outcome"].to_pylist() == ["failure"] * 10
    assert all(each.metadata["labels"]["marks"] == [{"start": 4, "stop": 6, "reason": "hand"}] for each in store)
    assert len(epireel.convert(SOURCE, repaired, repair=True, workers=1, progress=False).skipped) == 11
    command("verify", repaired, "--deep", "--against", SOURCE)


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
    for path, has_it in ((MISREAD / "store", True), (repaired, False)):
        assert (b"SECRET" in epireel.open(path)[first_of("sound")].side_files["meta/episodes.jsonl"]) == has_it


def test_and_its_recording_is_known_under_another_id(repaired, tmp_path):
    path = shutil.copytree(repaired, tmp_path / "store")
    summary = epireel.convert(SOURCE / "sound", path, id_prefix="again", overwrite=True, workers=1, progress=False)
    assert summary.converted == [f"again/{first_of('sound')}"]


def test_it_has_a_version_from_the_start_which_later_calls_and_tags_keep(path):
    version, before = epireel.open(path).version, seen(path)
    assert epireel.log(path) == [] and epireel.tag(path, "old") == version
    assert epireel.label(path, undo=True) == [f"{KARMA}shifted"]
    assert "a removal" in command("label", path, "--undo", status=2)
    epireel.label(path, task="new"), epireel.prune(path)
    assert seen(path, version) == seen(path, "old") == before and [call["number"] for call in epireel.log(path)] == [
        2,
        1,
    ]
    assert epireel.diff(path, "old")["changed"][f"{KARMA}shifted"] == ["task", "shifted", "unmasked"]
