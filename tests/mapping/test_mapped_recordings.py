"""Recordings through a mapping: without a file, at a new rate, in cuts, a second time, and against the originals."""

import shlex

import numpy as np
import pytest

import epireel
from support import lerobot_datasets, recordings
from support.commands import command, converted, files_of, refusal
from support.manual import example
from support.mapped import saved, with_flag, with_keys
from support.recordings import decode, has_words, number_of, tag_of
from support.shared import shared

CUBES = "lerobot/cubes/episode_000000"
ENGAGED = {"cut": {"while": "engaged"}}
ON = [*range(3, 14), *range(19, 37)]


def ids(store):
    return store.catalog["id"].to_pylist()


def verified(store, *sources, status=0):
    return command(
        "verify", store, "--deep", *(word for each in sources for word in ("--against", each)), status=status
    )


@pytest.mark.parametrize(
    ("state", "action"), [("state", "actions"), ("observation.states.joint_position", "actions.joint_position")]
)
def test_a_lone_key_in_a_usual_spelling_is_taken(state, action, tmp_path):
    source = with_keys(tmp_path / "cubes", {state: 4, action: 3, "observation.velocity": 4})
    episode = converted(source, tmp_path / "store")[0]
    assert episode["state"][10].tolist() == [1, 2, 3, 4] and episode["action"][0].tolist() == [0, 1, 2]
    assert "safe to delete: every row" in verified(tmp_path / "store", source)
    command("export", tmp_path / "store", "--lerobot", tmp_path / "copy")
    assert {state, action} <= set(converted(tmp_path / "copy", tmp_path / "again")[0].metadata["features"])


def test_several_candidates_stay_columns_and_the_summary_has_the_flags_that_choose(tmp_path):
    keys = {"observation.state.joints": 3, "observation.state.gripper": 1, "action.joints": 3, "action.gripper": 1}
    call = ["convert", with_keys(tmp_path / "cubes", keys), "--out", tmp_path / "store"]
    said = command(*call)
    assert "no state and no action in 3 episodes of cubes" in said
    epireel.label(tmp_path / "store", episodes=CUBES, bad=(2, 4), reason="blur", outcome="failure")
    assert "3 converted" in command(*call, *shlex.split(said.partition("add: ")[2]))
    episode = epireel.open(tmp_path / "store")[0]
    assert episode["state"][10].tolist() == episode["action"][10].tolist() == [1, 2, 3, 1]
    assert np.flatnonzero(episode["bad"]).tolist() == [2, 3] and episode.row["outcome"] == "failure"


def test_only_some_episodes_of_a_dataset_convert(tmp_path):
    call = ["convert", lerobot_datasets.dataset(tmp_path / "cubes", "v3.0"), "--out", tmp_path / "store", "--episodes"]
    assert "matches the id of no recording" in command(*call, "*7", status=2) and not (tmp_path / "store").exists()
    command(*call, "*[02]")
    store = epireel.open(tmp_path / "store")
    assert ids(store) == [CUBES, CUBES[:-1] + "2"] and len(store.select(dataset="cubes")) == 2


def test_karmas_values_come_from_its_signals_and_each_camera_from_its_own_clock(tmp_path):
    folder = recordings.karma_episode(tmp_path / "src", rates=(30, 21, 30))
    episode = converted(folder, tmp_path / "store", fps=13)[0]
    seconds = np.arange(26) / 13
    assert episode.row["fps"] == 13 and (episode["timestamp_ns"] - episode["timestamp_ns"][0]) / 1e9 == pytest.approx(
        seconds
    )
    # Message n, at 200 Hz from -0.02 s, has n thousandths. A command of 10 Hz, from 0.15 s, has its number.
    assert episode["state"][:, 0] == pytest.approx((seconds + 0.02) / 5, abs=1e-6)
    assert episode["action_valid"].tolist() == (seconds > 0.15).tolist()
    assert episode["action"][2:, 0].tolist() == np.floor((seconds[2:] - 0.15) * 10).tolist()
    assert number_of(episode["camera_left"][:]) == np.rint((seconds - 0.003) * 21).clip(0).tolist()
    frames = decode(folder / "camera_top-images-rgb.mp4")
    assert np.array_equal(episode["camera_top"][:], frames[np.rint(seconds * 30).astype(int)])
    assert "safe to delete: every row" in verified(tmp_path / "store", tmp_path / "src")


def test_every_source_is_vouched_for_after_a_mapping_and_what_was_left_out_is_listed(recordings, tmp_path):
    rules = [
        {"where": {"source": "react"}, "streams": {"view": "view_left", "touch": "tactile_left", "d": "depth_left"}}
    ]
    rules += [{"where": {"source": "ph2d"}, "streams": {"view": "image_left"}}, {"streams": {"view": "camera_left"}}]
    store = converted(recordings, tmp_path / "store", mapping={"fps": 12, "rules": rules})
    assert set(store.catalog["fps"].to_pylist()) == {12} and len(store.windows(2, keys="view")) > 100
    said = verified(tmp_path / "store", recordings)
    assert "No problems" in said and "until you have saved" in said
    for name in ("camera_top", "depth_right", "image_right"):
        assert f"the stream {name}, which the mapping leaves out" in said
    assert "camera_left" not in said and "view_left" not in said


@pytest.mark.parametrize(
    ("version", "profile"), [("v2.1", "exact"), ("v3.0", "exact"), ("v3.0", "seek"), ("v2.1", "raw")]
)
def test_cuts_have_their_own_rows_and_pictures_and_share_their_recording(version, profile, tmp_path):
    source = with_flag(tmp_path / "cubes", ON, version)
    store = converted(source, tmp_path / "store", mapping=ENGAGED, profile=profile)
    assert (
        ids(store) == [f"{CUBES}:cut000", f"{CUBES}:cut001"] and len(set(store.catalog["recording"].to_pylist())) == 1
    )
    frames = decode(lerobot_datasets.video_path(source, 0 if version == "v2.1" else None))
    for episode, rows in zip(store, (ON[:11], ON[11:]), strict=True):
        assert episode["state"][:, 1].tolist() == number_of(episode["top"][:]) == rows
        assert profile == "seek" or np.array_equal(episode["top"][:], frames[rows])
    said = verified(tmp_path / "store", source)
    assert "No problems" in said and "11 rows in none of the mapping's cuts (0:3, 14:19, 37:40)" in said
    assert len(epireel.convert(source, tmp_path / "store", mapping=ENGAGED, profile=profile).skipped) == 2


def test_verify_finds_a_changed_original_in_its_cut(tmp_path):
    source = with_flag(tmp_path / "cubes", ON)
    converted(source, tmp_path / "store", mapping=ENGAGED | {"fps": 10})
    clip = lerobot_datasets.clip_of(0, 40)
    lerobot_datasets.write_video(lerobot_datasets.video_path(source, 0), [clip[:20] + clip[:20]])
    with_flag(tmp_path / "other", [*ON, 15])
    lerobot_datasets.table_path(tmp_path / "other", 0).replace(lerobot_datasets.table_path(source, 0))
    assert f"in {CUBES}:cut001, the pixels of top" in verified(tmp_path / "store", source, status=1)
    with_flag(source, ON[1:])
    assert f"in {CUBES}:cut000, the source's engaged in 1 row" in verified(tmp_path / "store", source, status=1)


def test_the_same_mapping_skips_and_another_is_said_to_be_so_and_keeps_the_labels_times(tmp_path):
    source, store = lerobot_datasets.dataset(tmp_path / "cubes", lengths=(30,)), tmp_path / "store"
    converted(source, store, mapping=saved(tmp_path, "fps: 15"))
    epireel.label(store, episodes=CUBES, bad=(6, 9), reason="blur")
    before = files_of(store)
    assert epireel.convert(source, store, mapping=saved(tmp_path, "# slower\nrules: [{FPS: 15.0}]")).skipped == [CUBES]
    assert "converted with another mapping" in refusal(source, store, fps=10)
    assert "converted with a mapping" in refusal(source, store)
    assert files_of(store) == before
    episode = converted(source, store, fps=5, overwrite=True)[0]
    assert episode.frames == 5 and np.flatnonzero(episode["bad"]).tolist() == [2]
    epireel.label(store, undo=True)
    assert epireel.open(store)[0].frames == 15


def test_a_repair_uses_the_recorded_mapping(tmp_path):
    source, path = with_flag(tmp_path / "cubes", ON), tmp_path / "store"
    store = converted(source, path, mapping=ENGAGED)
    epireel.label(store[1], bad=(1, 2), reason="blur")
    (path / epireel.open(path)[1].row["table"]).write_bytes(b"damaged")
    assert epireel.convert(source, path, repair=True).converted == [f"{CUBES}:cut001"]
    episode = epireel.open(path)[1]
    assert episode["state"][:, 1].tolist() == ON[11:] and np.flatnonzero(episode["bad"]).tolist() == [1]


def test_other_cuts_replace_the_episodes_and_a_tag_keeps_those(tmp_path):
    source, path = with_flag(tmp_path / "cubes", ON), tmp_path / "store"
    converted(source, path)
    epireel.tag(path, "whole")
    assert len(converted(source, path, mapping=ENGAGED, overwrite=True)) == 2
    assert number_of(epireel.open(path, at="whole")[0]["top"][:]) == list(range(40))
    assert "No problems" in verified(path, source)
    assert ids(converted(source, path, overwrite=True)) == [CUBES]
    epireel.label(path, episodes=CUBES, bad=(1, 2), reason="blur")
    assert has_words(refusal(source, path, mapping=ENGAGED, overwrite=True), "has labels (mark) new one")
    assert ids(epireel.open(path)) == [CUBES] and "safe to delete: every row" in verified(path, source)


def test_a_removed_cut_stays_out_until_it_is_restored(tmp_path):
    source, path = with_flag(tmp_path / "cubes", ON), tmp_path / "store"
    epireel.remove(converted(source, path, mapping=ENGAGED)[0])
    assert ids(converted(source, path, mapping=ENGAGED, overwrite=True)) == [f"{CUBES}:cut001"]
    assert "22 rows in none of the mapping's cuts" in verified(path, source)
    assert "--restore" in refusal(source, path, overwrite=True)
    assert len(converted(source, path, mapping=ENGAGED, restore=f"{CUBES}:cut000")) == 2


def test_only_a_recording_without_a_clock_takes_the_recorded_rate(tmp_path):
    recordings.ph2d_file(tmp_path / "src")
    lerobot_datasets.dataset(tmp_path / "src/cubes", lengths=(12,))
    store = converted(tmp_path / "src", tmp_path / "store", recorded_fps=20)
    assert store.catalog["fps"].to_pylist() == pytest.approx([30, 20])
    assert store[1]["timestamp_ns"][3] == 150_000_000 and "No problems" in verified(
        tmp_path / "store", tmp_path / "src"
    )


def test_a_task_and_an_outcome_come_from_a_text_or_a_key_and_a_stream_can_feel(tmp_path):
    mapping = {
        "task": {"from": "dataset"},
        "outcome": {"from": "engaged"},
        "tactile": "top",
        "columns": {"on": "engaged"},
    }
    episode = converted(with_flag(tmp_path / "cubes", [7]), tmp_path / "store", mapping=mapping, profile="seek")[0]
    assert (episode.task, episode.row["outcome"], episode.row["lossy"]) == ("cubes", "success", False)
    assert np.flatnonzero(episode["on"]).tolist() == [7] and set(tag_of(episode["top"][:])) == {0}


@pytest.mark.heavy
def test_the_guides_mapping_unifies_the_real_robots(tmp_path):
    sources = [shared(f"real/{name}") for name in ("g1-v3.0", "cr5-v2.1", "gr00t-v2.0")]
    sources.append(recordings.karma_episode(tmp_path / "karma").parents[1])
    store = converted(sources, tmp_path / "store", mapping=saved(tmp_path, example("GR1ArmsOnly")))
    assert len(store) == 10 and not any(episode["bad"].any() for episode in store)
    for column in ("fps", "state_space", "action_space"):
        assert len(store.catalog[column].unique()) == 1
    plain, g1 = converted(sources[0], tmp_path / "plain")[0], store.select(dataset="g1-v3.0")[0]
    assert np.array_equal(g1["state"][:, :7], plain["state"][::3, 7:14]) and np.array_equal(
        g1["top"][:], plain["cam_high"][::3]
    )
    assert "No problems" in verified(tmp_path / "store", *sources)
