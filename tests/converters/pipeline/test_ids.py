"""Recordings that would share an id, one recording under two ids, and the path that each was found at."""

import shutil

import numpy as np
import pytest

import epireel
from epireel.converters.writing.transaction import Transaction
from support.commands import command, converted, refusal
from support.edits import add, column
from support.lerobot_datasets import dataset
from support.recordings import ph2d_file
from support.shared import shared

PLAIN, FIRST, SECOND = (f"lerobot/{parents}id_0/episode_00000" for parents in ("", "rank_0/", "rank_1/"))


def frames_by_id(path):
    return dict(zip(column(path, "id"), column(path, "frames"), strict=True))


@pytest.fixture
def shards(tmp_path):
    dataset(tmp_path / "all/rank_0/id_0", lengths=[3])
    dataset(tmp_path / "all/rank_1/id_0", lengths=[4, 5])
    return tmp_path / "all"


def test_namesakes_get_their_parent_folders_whichever_folder_src_names_later(shards, tmp_path):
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


def test_a_namesake_grows_under_its_own_parents_and_further_ones_get_more(shards, tmp_path):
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


def test_a_recording_that_comes_twice_is_one_recording_and_the_first_stays_as_it_is(small):
    add(small, "lab/0 again", seed=1)
    with epireel.writer(small, progress=False) as writer:
        episode = epireel.open(small)["lab/b"]
        values = {"fps": 10, "state": episode["state"], "action": episode["action"]}
        writer.add("lab/other pictures", streams={"front": 255 - episode["front"][:]}, **values)
    assert column(small, "recording") == ["lab/b", "lab/a", "lab/b", "lab/c", "lab/other pictures"]


@pytest.mark.parametrize("is_killed", [False, True])
def test_also_where_the_run_ended_early(tmp_path, monkeypatch, is_killed):
    converted(dataset(tmp_path / "first", lengths=[4]), path := tmp_path / "store")
    again, commit = dataset(tmp_path / "second", lengths=[4, 5]), Transaction.commit

    def end_early(writing, fields):
        if fields["id"].endswith("1"):
            raise SystemExit if is_killed else KeyboardInterrupt
        commit(writing, fields)

    with monkeypatch.context() as patch, pytest.raises((SystemExit, KeyboardInterrupt)):
        patch.setattr(Transaction, "commit", end_early)
        if is_killed:
            patch.setattr(Transaction, "finish", lambda writing: None)
        converted(again, path)
    converted(again, path)
    assert column(path, "recording") == [*["lerobot/first/episode_000000"] * 2, "lerobot/second/episode_000001"]


def test_so_are_its_pieces_whichever_comes_first(tmp_path):
    one, other = np.random.default_rng(0).normal(size=(2, 90, 3))
    pieces = {
        "c": one[:40],
        "b": one,
        "a": one[35:],
        "d": other,
        "e": other[20:70],
        "f": np.r_[one[:5], other[::-1] * 2],
    }
    with epireel.writer(path := tmp_path / "store", progress=False) as writer:
        for name, state in pieces.items():
            writer.add(f"lab/{name}", fps=30, state=state)
    assert column(path, "recording") == ["lab/c", "lab/c", "lab/c", "lab/d", "lab/d", "lab/f"]


def test_runs_of_one_script_are_told_apart_by_their_times(tmp_path):
    state = np.random.default_rng(0).normal(size=(20, 3))
    with epireel.writer(path := tmp_path / "store", progress=False) as writer:
        for name, hour in {"a": 0, "b": 1, "c": 0}.items():
            writer.add(
                f"lab/{name}", timestamps_ns=(1_780_000_000 + 3600 * hour) * 10**9 + np.arange(20) * 10**8, state=state
            )
    assert column(path, "recording") == ["lab/a", "lab/b", "lab/a"]


def test_counters_that_overlap_are_no_pieces(tmp_path):
    with epireel.writer(path := tmp_path / "store", progress=False) as writer:
        for start in range(3):
            writer.add(
                f"lab/{start}",
                fps=30,
                state=np.arange(start, 40),
                streams={"cam": np.zeros((40 - start, 8, 8, 3), "u1")},
            )
    assert column(path, "recording") == column(path, "id")


@pytest.mark.heavy
def test_so_is_a_real_one_under_another_name_and_size_or_in_pieces(tmp_path):
    source, path = shared("real/g1-v3.0"), tmp_path / "store"
    ids = converted(source, path).catalog["id"].to_pylist()
    epireel.label(path, episodes=ids[0], bad=(100, 110), reason="hand")
    command("export", path, "--episodes", ids[0], "--lerobot", tmp_path / "pieces")
    converted(shutil.copytree(source, tmp_path / "renamed"), path, resize=(60, 80))
    converted(tmp_path / "pieces", path)
    assert column(path, "recording") == [*ids, ids[0], ids[0], *ids]
