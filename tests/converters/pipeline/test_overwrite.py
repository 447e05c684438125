"""An overwrite: labels and removals follow their recording, or it stops."""

import shutil

import numpy as np
import pyarrow as pa
import pytest

import epireel
from epireel.converters.writing.content import Content
from epireel.converters.writing.transaction import Transaction
from support.commands import command, converted, files_of, refusal
from support.edits import ROWS, add, bad_rows, column
from support.lerobot_datasets import clip_of, dataset
from support.recordings import OLD, number_of, react_task, tag_of

LENGTH = 8
IDS = [f"lerobot/set/episode_{number:06d}" for number in range(5)]


def write(root, recordings, version="v2.1", skip=0, has_state=True):
    """Episode i is recordings[i], from its row `skip` on. The state is (recording, row, 0.5)."""

    def rows(episode, length):
        state = [[recordings[episode], row + skip, 0.5] for row in range(length)]
        values = pa.array(state, pa.list_(pa.float32(), 3)) if has_state else None
        return {"observation.state": values, "action": values}

    shutil.rmtree(root, ignore_errors=True)
    lengths, features = (
        [LENGTH - skip] * len(recordings),
        None if has_state else {"observation.state": None, "action": None},
    )
    return dataset(
        root, version, lengths, rows, lambda episode, _: clip_of(recordings[episode], LENGTH)[skip:], features
    )


def outcomes(path):
    """For each episode, the recording that its pictures show, and its outcome."""
    return [(tag_of(episode["top"][0]), episode.metadata["outcome"]) for episode in epireel.open(path)]


@pytest.fixture(scope="module")
def _four(tmp_path_factory):
    folder = tmp_path_factory.mktemp("four")
    converted(write(folder / "set", [0, 1, 2, 3]), folder / "store")
    return folder / "store"


@pytest.fixture
def path(_four, tmp_path):
    return shutil.copytree(_four, tmp_path / "store")


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_labels_follow_their_recording_to_its_new_number(path, tmp_path, version):
    epireel.label(path, episodes=IDS[1], outcome="failure", exclude=True, bad=(2, 4), reason="hand", fields={"by": "A"})
    epireel.label(path, episodes=IDS[2], outcome="success", span=(1, 3), text="reach")
    epireel.add_column(path, "reward", lambda each: each["state"][:, 0], episodes=IDS[2])
    epireel.shift(path, "top", 1, episodes=IDS[3])
    store = converted(write(tmp_path / "set", [1, 2, 3], version), path, overwrite=True)
    assert outcomes(path) == [(1, "failure"), (2, "success"), (3, None), (3, None)]
    assert column(path, "excluded") == [True, False, False, False] and column(path, "by") == ["A", None, None, None]
    assert bad_rows(path, IDS[0]) == [2, 3] and not bad_rows(path, IDS[1])
    assert store[1]["reward"].tolist() == [2] * LENGTH and store[1].table["span"].to_pylist()[:2] == [None, "reach"]
    assert number_of(store[2]["top"][0]) == 1 and number_of(store[1]["top"][0]) == 0
    assert column(path, "recording") == [IDS[1], IDS[2], IDS[3], IDS[3]]
    command("verify", path, "--deep")


@pytest.mark.pins
def test_labels_follow_to_a_new_id_and_without_a_state(tmp_path):
    converted(write(tmp_path / "set", [0, 1], has_state=False), path := tmp_path / "store")
    epireel.label(path, episodes=IDS[1], outcome="failure")
    converted(write(tmp_path / "set", [7, 0, 1], has_state=False), path, overwrite=True)
    assert outcomes(path) == [(7, None), (0, None), (1, "failure")]


def test_renumbering_compares_each_pair_of_episodes_once(path, tmp_path, monkeypatch):
    epireel.label(path, episodes=IDS[1:4], outcome="failure")
    pairs, compare = [], Content.is_recording_of

    def counted(one, other):
        pairs.append(frozenset([one.record.arrays, other.record.arrays]))
        return compare(one, other)

    monkeypatch.setattr(Content, "is_recording_of", counted)
    converted(write(tmp_path / "set", [7, 0, 1, 2, 3]), path, overwrite=True)
    assert outcomes(path) == [(7, None), (0, None), (1, "failure"), (2, "failure"), (3, "failure")]
    assert pairs and len(pairs) == len(set(pairs))


def test_a_labelled_recording_that_src_lost_stops_all_that_would_lose_one(path, tmp_path):
    epireel.label(path, episodes=IDS[1], outcome="failure")
    before, root = outcomes(path), write(tmp_path / "set", [0, 2, 3])
    with pytest.raises(epireel.ConvertError) as caught:
        converted(root, path, overwrite=True)
    assert sorted(caught.value.summary.failed) == IDS[1:3] and outcomes(path) == before
    epireel.remove(path, episodes=IDS[1])
    converted(root, path, overwrite=True)
    assert outcomes(path) == [(0, None), (2, None), (3, None), (3, None)]


def test_two_episodes_change_places_unless_both_are_labelled(path, tmp_path):
    epireel.label(path, episodes=IDS[1], outcome="failure")
    converted(write(tmp_path / "set", [1, 0, 2, 3]), path, overwrite=True)
    assert outcomes(path)[:2] == [(1, "failure"), (0, None)]
    epireel.label(path, episodes=IDS[1], outcome="success")
    assert IDS[0] in refusal(write(tmp_path / "set", [0, 1, 2, 3]), path, overwrite=True, keep_labels=True)
    assert outcomes(path)[:2] == [(1, "failure"), (0, "success")]


@pytest.mark.parametrize("commits", [1, 2])
def test_an_overwrite_that_ends_early_loses_no_label(path, tmp_path, monkeypatch, commits):
    for number in (1, 2):
        epireel.label(path, episodes=IDS[number], outcome=f"of {number}")
    root, commit, done = write(tmp_path / "set", [1, 2, 3]), Transaction.commit_all, []

    def interrupted(writing, group, **more):
        if len(done) == commits:
            raise KeyboardInterrupt
        done.append(commit(writing, group, **more))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Transaction, "commit_all", interrupted)
        converted(root, path, overwrite=True)
    assert set(outcomes(path)) == {(1, "of 1"), (2, "of 2"), (3, None)}
    converted(root, path, overwrite=True)
    assert outcomes(path) == [(1, "of 1"), (2, "of 2"), (3, None), (3, None)]


def test_a_trimmed_recording_keeps_its_outcome_but_its_marks_stop_it(path, tmp_path):
    epireel.label(path, episodes=IDS[0], outcome="failure")
    epireel.label(path, episodes=IDS[1], bad=(2, 4), reason="hand")
    with pytest.raises(epireel.ConvertError) as caught:
        converted(write(tmp_path / "set", [0, 1], skip=2), path, overwrite=True)
    assert list(caught.value.summary.failed) == [IDS[1]] and bad_rows(path, IDS[1]) == [2, 3]
    assert column(path, "frames")[:2] == [LENGTH - 2, LENGTH] and column(path, "outcome")[0] == "failure"


@pytest.mark.parametrize(
    "label",
    [
        lambda path: epireel.label(path, episodes="lab/a", exclude=True),
        lambda path: epireel.add_column(path, "reward", lambda each: np.arange(ROWS), episodes="lab/a"),
        lambda path: epireel.shift(path, "front", 2, episodes="lab/a"),
    ],
)
def test_other_values_under_a_label_need_keep_labels(small, label):
    label(small)
    labels = epireel.open(small)[0].metadata["labels"]
    with pytest.raises(epireel.ConvertError, match="--keep-labels"):
        add(small, "lab/a", seed=7, overwrite=True)
    assert epireel.open(small)[0]["state"][0, 1] == 0
    add(other := small.with_name("other"), "lab/a", seed=7)
    episode = converted(other, small, overwrite=True, keep_labels=True)[0]
    assert episode["state"][0, 1] == 7 and episode.metadata["labels"] == labels


def test_a_writers_own_outcome_ends_with_its_content(small):
    add(small, "lab/a", seed=7, overwrite=True)
    add(small, "lab/b", seed=8, overwrite=True, outcome="partial")
    assert column(small, "outcome") == [None, "partial", None]


def test_a_converts_outcome_is_a_label_unless_the_run_gives_one(tmp_path):
    converted(write(tmp_path / "set", [0]), path := tmp_path / "store", outcome="failure")
    refusal(write(tmp_path / "set", [5]), path, overwrite=True)
    converted(tmp_path / "set", path, overwrite=True, outcome="failure")
    assert outcomes(path) == [(5, "failure")]


def test_a_shift_is_not_put_on_another_pairing_and_marks_follow_their_frames(tmp_path):
    react_task(source := tmp_path / "in", {f"{OLD}/episode_000": (40, {})})
    converted(source, path := tmp_path / "store", tactile_latency=0)
    epireel.label(path, bad=(20, 22), reason="dust")
    epireel.shift(path, ["tactile_left", "tactile_right"], total=15)
    assert "--total 0" in refusal(source, path, overwrite=True)
    assert number_of(epireel.open(path)[0]["tactile_left"][0]) == 15
    epireel.shift(path, ["tactile_left", "tactile_right"], total=0)
    (episode,) = converted(source, path, overwrite=True)
    assert number_of(episode["tactile_left"][0]) == 15
    assert [row for row, why in enumerate(episode.table["bad_reasons"].to_pylist()) if "dust" in why] == [5, 6, 20, 21]


@pytest.mark.parametrize("flags", [{"overwrite": True}, {"overwrite": True, "repair": True}])
def test_a_resized_copy_brings_its_labels_and_never_its_pictures(small, tmp_path, flags):
    converted(small, copy := tmp_path / "copy", resize=(8, 8))
    converted(copy, second := tmp_path / "second", profile="raw")
    epireel.label(second, episodes="lab/c", outcome="kept")
    arrays = files_of(small / "arrays.zarr")
    converted(second, small, resize=(8, 8), **flags)
    assert files_of(small / "arrays.zarr") == arrays and column(small, "outcome")[2] == "kept"
    next((small / column(small, "arrays")[0]).rglob("c.0*")).write_bytes(b"damaged")
    assert "worse" in refusal(second, small, repair=True, overwrite=True)


@pytest.mark.parametrize(("copying", "chosen"), [({"resize": (24, 32)}, "*[123]"), ({"profile": "seek"}, "*")])
def test_the_export_of_a_worse_copy_never_replaces_pictures(path, tmp_path, copying, chosen):
    converted(path, tmp_path / "copy", **copying)
    command("export", tmp_path / "copy", "--episodes", chosen, "--lerobot", tmp_path / "set")
    arrays = files_of(path / "arrays.zarr")
    assert "worse" in refusal(tmp_path / "set", path, overwrite=True)
    assert files_of(path / "arrays.zarr") == arrays


def test_keep_labels_does_not_outweigh_the_content(path, tmp_path):
    for number in (0, 1):
        epireel.label(path, episodes=IDS[number], outcome=f"of {number}")
    before = outcomes(path)
    assert "--keep-labels" not in refusal(write(tmp_path / "set", [1, 2, 3]), path, overwrite=True, keep_labels=True)
    assert outcomes(path) == before


def test_removed_episodes_come_back_only_by_name(path, tmp_path):
    epireel.remove(path, episodes=IDS[:2])
    root = write(tmp_path / "set", [0, 1, 2, 3])
    assert len(converted(root, path, overwrite=True)) == len(converted(root, path, overwrite=True, profile="raw")) == 2
    with pytest.raises(epireel.UsageError, match="--restore"):
        converted(root, path, restore="nothing")
    command("convert", root, "--out", path, "--profile", "raw", "--restore", "*1", "--workers", 1)
    assert column(path, "id") == IDS[1:4]


def test_a_removed_recording_stays_out_under_another_number(path, tmp_path):
    epireel.remove(path, episodes=IDS[1])
    converted(write(tmp_path / "set", [1, 2, 3, 4, 1]), path, overwrite=True)
    assert [recording for recording, _ in outcomes(path)] == [0, 2, 3, 4]


def test_a_removed_recording_stays_out_trimmed_and_after_another_took_its_id(path, tmp_path):
    epireel.remove(path, episodes=IDS[1])
    converted(write(tmp_path / "set", [0, 2, 3]), path, overwrite=True)
    converted(write(tmp_path / "set", [0, 2, 3, 1], skip=1), path, overwrite=True)
    assert [recording for recording, _ in outcomes(path)] == [0, 2, 3, 3]


def test_a_removed_recording_stays_out_in_a_renamed_folder_but_not_with_other_pictures(path, tmp_path):
    epireel.remove(path, episodes=IDS[1])
    assert len(converted(write(tmp_path / "renamed", [1]), path)) == 3
    other = dataset(tmp_path / "rendered again", lengths=[LENGTH] * 2, clips=lambda episode, length: clip_of(9, length))
    assert len(converted(other, path)) == 5
    assert len(converted(tmp_path / "renamed", path, restore="*/renamed/*")) == 6
