"""Recordings that would share an id, and the path at which each was found."""

import shutil

import pytest

import epireel
from support.commands import command, converted, refusal
from support.edits import column
from support.lerobot_datasets import dataset
from support.recordings import ph2d_file

PLAIN, FIRST, SECOND = (f"lerobot/{parents}id_0/episode_00000" for parents in ("", "rank_0/", "rank_1/"))


def frames_by_id(path):
    return dict(zip(column(path, "id"), column(path, "frames"), strict=True))


@pytest.fixture
def shards(tmp_path):
    dataset(tmp_path / "all/rank_0/id_0", lengths=[3])
    dataset(tmp_path / "all/rank_1/id_0", lengths=[4, 5])
    return tmp_path / "all"


def test_recordings_of_one_name_get_their_parent_folders_whichever_folder_src_names_later(shards, tmp_path):
    converted(shards, path := tmp_path / "store")
    assert frames_by_id(path) == {f"{FIRST}0": 3, f"{SECOND}0": 4, f"{SECOND}1": 5}
    assert column(path, "source_folder") == ["rank_0/id_0", "rank_1/id_0", "rank_1/id_0"]
    assert epireel.convert(shards / "rank_1/id_0", path, workers=1).skipped == [f"{SECOND}0", f"{SECOND}1"]
    assert "are safe to delete" in command("verify", path, "--against", shards)
    epireel.remove(path, episodes=f"{FIRST}0")
    assert len(converted(shards, path)) == len(converted(shards / "rank_0", path)) == 2


@pytest.mark.parametrize("is_removed", [False, True])
def test_one_that_came_first_keeps_its_id(shards, tmp_path, is_removed):
    converted(shutil.copytree(shards / "rank_1/id_0", tmp_path / "elsewhere/id_0"), path := tmp_path / "store")
    expected = {f"{PLAIN}0": 4, f"{PLAIN}1": 5, f"{FIRST}0": 3}
    if is_removed:
        del expected[epireel.remove(path, episodes=f"{PLAIN}0")[0]]
    for _ in range(2):
        converted(shards, path)
        assert frames_by_id(path) == expected


def test_a_dataset_grows_under_its_own_parents_and_further_ones_get_more(shards, tmp_path):
    converted(shards / "rank_1", path := tmp_path / "store")
    converted(shards, path)
    shutil.rmtree(shards / "rank_1")
    converted(dataset(shards / "rank_0/id_0", lengths=[3, 6, 7]), path)
    expected = {f"{PLAIN}0": 4, f"{PLAIN}1": 5, f"{FIRST}0": 3, f"{FIRST}1": 6, f"{FIRST}2": 7}
    assert frames_by_id(path) == expected
    dataset(shards / "more/rank_0/id_0", lengths=[2])
    converted(shards, path)
    assert frames_by_id(path) == expected | {"lerobot/more/rank_0/id_0/episode_000000": 2}


def test_every_source_has_that_rule_and_separate_runs_are_never_merged(tmp_path):
    name = "001-grasp/processed_episode_0"
    ph2d_file(tmp_path / "in/a", frames=5), ph2d_file(tmp_path / "in/b", frames=6)
    converted(tmp_path / "in", tmp_path / "both")
    assert frames_by_id(tmp_path / "both") == {f"ph2d/a/{name}": 5, f"ph2d/b/{name}": 6}
    converted(tmp_path / "in/a", path := tmp_path / "store")
    assert "--id-prefix" in refusal(tmp_path / "in/b", path)
    converted(tmp_path / "in/b", path, id_prefix="lab2")
    assert frames_by_id(path) == {f"ph2d/{name}": 5, f"lab2/ph2d/{name}": 6}


def test_the_path_under_src_is_kept_through_links_deeper_runs_moves_and_copies(tmp_path):
    dataset(tmp_path / "pool/run2", lengths=[3])
    (tmp_path / "rec/failure").mkdir(parents=True)
    (tmp_path / "rec/failure/bob").symlink_to(tmp_path / "pool")
    converted(tmp_path / "rec", path := tmp_path / "store")
    assert converted(tmp_path / "pool/run2", path)[0].metadata["source_path"] == "rec/failure/bob/run2/episode_000000"
    (tmp_path / "rec/failure").rename(tmp_path / "rec/success")
    assert len(epireel.convert(tmp_path / "rec", path, workers=1).skipped) == 1
    converted(path, copy := tmp_path / "copy")
    command("label", copy, "--where", "path_under_src=*/success/*", "--set-outcome", "success")
    assert column(copy, "outcome") == ["success"]
