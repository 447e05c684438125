"""Exports of version 2.1, read with plain pyarrow and PyAV by GR00T's rule: frame i is row i."""

import json
import re

import numpy as np
import pytest

import epireel
from epireel.export import dataset
from support import recordings as made
from support.commands import command, converted
from support.lerobot_cases import VERSION_2, assert_rows, exported, info_of, karma_case, ph2d_case, react_case
from support.lerobot_write_plainly import FRONT, NEAR, RANGE, every_kind, read_dataset, write_dataset

TASK = {"human.task_description": {"original_key": "task_index"}}


def meta_of(root, name):
    text = (root / "meta" / name).read_text()
    return [json.loads(line) for line in text.splitlines()] if name.endswith("l") else json.loads(text)


def slices(**ends):
    starts = [0, *ends.values()]
    return {name: {"start": start, "end": end} for start, (name, end) in zip(starts, ends.items(), strict=False)}


@pytest.fixture(scope="module")
def karma(tmp_path_factory):
    return karma_case(tmp_path_factory.mktemp("karma"), flags=VERSION_2)


def test_a_segment_between_keyframes_starts_its_file_and_is_told(karma):
    assert_rows(karma, read_dataset(karma.dataset, [0]))
    assert re.search("camera_top .* with some loss.* inside a GOP", karma.output)


def test_the_modality_is_made_from_the_names(karma):
    arms = slices(left_joint=6, left_gripper=7, right_joint=13, right_gripper=14)
    videos = {name: {"original_key": f"observation.images.{name}"} for name in karma.pictures}
    assert meta_of(karma.dataset, "modality.json") == {
        "state": arms,
        "action": arms,
        "video": videos,
        "annotation": TASK,
    }
    for name, figure in meta_of(karma.dataset, "stats.json")["action"].items():
        assert len(figure) == 14, name


def test_parts_that_share_a_name_stay_apart(tmp_path):
    case = ph2d_case(tmp_path, flags=VERSION_2)
    assert_rows(case, read_dataset(case.dataset, [0, 1]))
    parts = meta_of(case.dataset, "modality.json")["state"]
    assert [place for part in parts.values() for place in range(part["start"], part["end"])] == list(range(128))
    assert parts["right_wrist"] == {"start": 30, "end": 39} and parts["unused_39"] == {"start": 39, "end": 40}


def test_our_own_import_reads_it_back(tmp_path):
    case = react_case(tmp_path, frames=100, flags=VERSION_2)
    store = converted(case.dataset, tmp_path / "again")
    assert [len(episode) for episode in store] == case.lengths
    np.testing.assert_array_equal(np.concatenate([episode["state"][:] for episode in store]), case.state)
    for name, (_, numbers) in case.pictures.items():
        assert made.number_of(np.concatenate([episode[name][:] for episode in store])) == numbers
    assert "No problems" in command("verify", tmp_path / "again", "--deep", "--against", case.dataset)
    assert meta_of(case.dataset, "modality.json")["action"] == {}


@pytest.mark.pins
def test_an_import_keeps_its_packets_values_and_modality(tmp_path):
    videos, modality = {FRONT: "h264", RANGE: "depth"}, {"state": slices(arm=3), "annotation": {"task": {}}}
    original = write_dataset(tmp_path / "set", (9, 12), every_kind, videos, times=lambda rows: (rows + 1) / 10)
    (original / "meta/modality.json").write_text(json.dumps(modality))
    copy, output = exported(original, tmp_path, flags=VERSION_2)
    loaded, expected = read_dataset(copy, (0, 1)), read_dataset(original, (0, 1))
    assert loaded.keys() == expected.keys() - {RANGE, NEAR} and f"version 2.1 does not have: {NEAR}, {RANGE}" in output
    for key in loaded.keys() - {"timestamp"}:
        np.testing.assert_array_equal(loaded[key], expected[key], key)
    np.testing.assert_array_equal(loaded["timestamp"], expected["frame_index"] / 10)
    assert "the timestamps of 2 episodes" in output and "re-encoded" not in output
    assert meta_of(copy, "modality.json") == modality
    declared = info_of(copy)["features"][FRONT]
    assert (declared["names"][:2], declared["info"]["video.fps"]) == (["height", "width"], 10)
    for episode, line in enumerate(meta_of(copy, "episodes_stats.jsonl")):
        actions = expected["action"][expected["episode_index"] == episode]
        np.testing.assert_allclose(line["stats"]["action"]["mean"], [actions.mean()])


def test_episodes_spread_over_chunks_and_lead_back_to_the_store(tmp_path, monkeypatch):
    monkeypatch.setattr(dataset, "_FILES_PER_FOLDER", 2)
    store = converted(write_dataset(tmp_path / "set", (12,)), tmp_path / "store")
    for rows in ((3, 4), (7, 8)):
        epireel.label(store, bad=rows, reason="hand")
    command("export", tmp_path / "store", "--lerobot", out := tmp_path / "out", *VERSION_2)
    assert {name: info_of(out)[name] for name in ("total_chunks", "total_videos")} == {
        "total_chunks": 2,
        "total_videos": 3,
    }
    assert made.number_of(made.decode(out / f"videos/chunk-001/{FRONT}/episode_000002.mp4")) == [8, 9, 10, 11]
    assert (out / "data/chunk-001/episode_000002.parquet").exists()
    assert [(each["epireel/start_row"], each["length"]) for each in meta_of(out, "episodes.jsonl")] == [
        (0, 3),
        (4, 3),
        (8, 4),
    ]
