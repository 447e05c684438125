"""LeRobot datasets imported and exported again, with both ends read by plain pyarrow and PyAV."""

import json

import av
import cv2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import epireel
from epireel.converters.api import EpisodeSpec
from epireel.converters.formats import pictures
from epireel.converters.lerobot import describe
from support import recordings as made
from support.commands import command, converted
from support.lerobot_cases import assert_rows, episodes_of, exported, info_of, load, react_case
from support.lerobot_write_plainly import (
    CODECS,
    FRONT,
    NEAR,
    RANGE,
    SIZE,
    WRIST,
    depth_of,
    every_kind,
    read_dataset,
    vectors,
    write_dataset,
)

RENUMBERED = ("timestamp", "frame_index", "episode_index", "index")
MODALITY = {"annotation": {"task": {}}}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    root = write_dataset(tmp_path_factory.mktemp("all") / "set", (9, 12), every_kind, {FRONT: "av1", RANGE: "depth"})
    (root / "meta/modality.json").write_text(json.dumps(MODALITY))
    return root


def assert_same(loaded, expected, rows=slice(None), but=()):
    assert loaded.keys() == expected.keys()
    for key in expected.keys() - set(but):
        np.testing.assert_array_equal(loaded[key], expected[key][rows], key)


def packets_in(*files):
    found = []
    for file in files:
        with av.open(str(file)) as container:
            found += [bytes(packet) for packet in container.demux() if packet.size]
    return found


def decoded(images):
    return np.array([cv2.imdecode(np.frombuffer(image["bytes"], np.uint8), cv2.IMREAD_UNCHANGED) for image in images])


@pytest.mark.pins
def test_everything_comes_back_under_its_own_key(original, tmp_path):
    copy, output = exported(original, tmp_path)
    expected = read_dataset(original, (0, 1))
    assert_same(load(copy), expected)
    assert {name: info_of(copy)[name] for name in ("features", "fps", "robot_type")}.items() <= info_of(
        original
    ).items()
    types = [pq.read_schema(file) for file in (copy / "data/chunk-000/file-000.parquet", original / "data/0.parquet")]
    assert all(types[0].field(own.name).type == own.type for own in types[1] if own.name not in (WRIST, NEAR))
    for key in (FRONT, RANGE):
        ours, theirs = (packets_in(*sorted((root / "videos" / key).rglob("*.mp4"))) for root in (copy, original))
        assert ours == theirs
    assert [episode["tasks"] for episode in episodes_of(copy)] == [["open", "valid"], ["open", "close", "valid"]]
    assert json.loads((copy / "meta/modality.json").read_text()) == MODALITY
    assert "Note" not in output and output.partition("Left out:")[2].count("\n  ") == 2
    means = {key: figures["mean"] for key, figures in json.loads((copy / "meta/stats.json").read_text()).items()}
    assert means.keys() == expected.keys() - {"task", "remark"}
    np.testing.assert_allclose(means["force"], [np.nanmean(expected["force"])])
    np.testing.assert_allclose(means["observation.touch"], expected["observation.touch"].mean(axis=(0, 1)))
    np.testing.assert_allclose(means[RANGE], [[[expected[RANGE].mean() / 1000]]])
    np.testing.assert_allclose(means[NEAR], [[[decoded(expected[NEAR]).mean()]]], atol=0.0005)


def test_bad_rows_split_an_episode_and_a_label_wins(original, tmp_path):
    store = converted(original, tmp_path / "store")
    epireel.label(store[:1], task="wipe")
    epireel.label(store[1:], bad=(3, 5), reason="hand")
    output = command("export", tmp_path / "store", "--lerobot", copy := tmp_path / "copy")
    loaded, expected, rows = load(copy), read_dataset(original, (0, 1)), [*range(12), *range(14, 21)]
    assert_same(loaded, expected, rows, but=(*RENUMBERED, "task", "task_index", "annotation.task", FRONT))
    np.testing.assert_array_equal(np.delete(loaded[FRONT], 12, 0), np.delete(expected[FRONT][rows], 12, 0))
    assert made.number_of(loaded[FRONT][12:13]) == [5] and "front has 1 frame encoded again, with some loss" in output
    assert loaded["task"] == ["wipe"] * 9 + ["open"] * 4 + ["close"] * 6
    assert loaded["task_index"].tolist() == loaded["annotation.task"].tolist() == [3] * 9 + [1] * 4 + [2] * 6
    assert [episode["tasks"] for episode in episodes_of(copy)][:2] == [["wipe", "valid"], ["open", "valid"]]
    np.testing.assert_array_equal(loaded["timestamp"][12:], expected["timestamp"][:7])
    assert "2 rows: 2 bad" in output and "the original episode_index and index" in output


def test_a_part_of_a_dataset_keeps_its_task_indices(tmp_path):
    def last_task(episode, length):
        return {"task_index": [2] * length}

    copy, output = exported(write_dataset(tmp_path / "set", columns=last_task, videos={}), tmp_path)
    assert_same(load(copy), read_dataset(tmp_path / "set", [0]))
    assert pq.read_table(copy / "meta/tasks.parquet")["task"].to_pylist()[::2] == ["valid", "close"]
    assert "1 filler" in output and info_of(copy)["video_path"] is None


@pytest.mark.parametrize("codec", CODECS)
def test_packets_are_copied_across_cuts_and_chunks(codec, tmp_path, monkeypatch):
    original = write_dataset(tmp_path / "set", (40,), videos={FRONT: codec})
    monkeypatch.setattr(pictures, "_MOST_ROWS", 14)
    epireel.label(converted(original, tmp_path / "store"), bad=(6, 19), reason="hand")
    output = command("export", tmp_path / "store", "--lerobot", copy := tmp_path / "copy")
    loaded, expected, rows = load(copy), read_dataset(original, [0]), [*range(6), *range(19, 40)]
    assert_same(loaded, expected, rows, but=(*RENUMBERED, FRONT))
    assert made.number_of(loaded[FRONT]) == rows
    if "open" in codec:  # no keyframe after the cut can follow another encoder's frames
        assert "re-encoded, with some loss, in 1 of 2 episodes: its GOPs depend on each other" in output
    else:
        np.testing.assert_array_equal(loaded[FRONT][-16:], expected[FRONT][-16:])
        assert "re-encoded" not in output
    assert info_of(copy)["features"] == info_of(original)["features"]
    again, output = exported(copy, tmp_path / "again", chunk_rows=3)
    assert_same(load(again), loaded)
    assert "encoded" not in output and "No problems" in command("verify", tmp_path / "again/store", "--against", copy)


def test_our_own_export_comes_back_with_its_packets(tmp_path):
    case = react_case(tmp_path, frames=100)
    again, output = exported(case.dataset, tmp_path / "again")
    assert_rows(case, loaded := load(again))
    assert_same(loaded, load(case.dataset))
    assert packets_in(*sorted(again.rglob("*.mp4"))) == packets_in(*sorted(case.dataset.rglob("*.mp4")))
    assert info_of(again) == info_of(case.dataset) and "epireel/episode" in output


@pytest.mark.parametrize(
    ("times", "videos", "are_kept"),
    [
        (lambda rows: rows / 10 + 2e-5, None, True),
        (lambda rows: (rows + 1) / 10, None, False),
        (lambda rows: (rows + 1) / 10, {}, True),
        (lambda rows: rows / 10 + rows % 2 / 100, {}, True),
        (lambda rows: rows / 10 + rows % 2 / 100, None, False),
        (lambda rows: rows / 10 + 1.7e9, None, False),
    ],
)
def test_timestamps_stay_where_they_find_their_frames(times, videos, are_kept, tmp_path):
    copy, output = exported(write_dataset(tmp_path / "set", videos=videos, times=times), tmp_path)
    expected = read_dataset(tmp_path / "set", [0]) | ({} if are_kept else {"timestamp": np.arange(12) / 10})
    assert_same(load(copy), expected)
    assert ("the timestamps of 1 episode" in output) != are_kept and "re-encoded" not in output
    assert_same(load(exported(copy, tmp_path / "again")[0]), expected)


def test_a_seek_store_is_declared_as_what_it_holds(original, tmp_path):
    copy, _ = exported(original, tmp_path, profile="seek")
    loaded, expected = load(copy), read_dataset(original, (0, 1))
    assert_same(loaded, expected, but=[FRONT])
    assert made.number_of(loaded[FRONT]) == [*range(9), *range(12)]
    assert info_of(copy)["features"][FRONT]["info"] == {"video.height": SIZE[0], "video.codec": "h264"}


@pytest.mark.parametrize("profile", ["raw", "seek"])
def test_a_resized_store_is_declared_as_what_it_holds(profile, original, tmp_path):
    copy, output = exported(original, tmp_path, profile=profile, resize=(32, 48))
    loaded, features, rows = load(copy), info_of(copy)["features"], [*range(9), *range(12)]
    assert made.number_of(loaded[FRONT]) == made.number_of(decoded(loaded[WRIST])) == rows
    assert (features[FRONT]["info"]["video.height"], features[WRIST]["shape"]) == (32, [32, 48, 3])
    assert np.abs(decoded(loaded[WRIST])[:, 16:, :, 2].mean() - 200) < 5
    for key in (RANGE, NEAR):
        np.testing.assert_array_equal(decoded(loaded[key]), [depth_of(row)[1::2, 1::2] for row in rows])
        assert (features[key]["dtype"], features[key]["shape"]) == ("image", [32, 48, 1])
        assert features[key]["info"] == {"is_depth_map": True, "depth_unit": "mm"}
    assert "range was written as PNG" in output


@pytest.mark.parametrize("has_camera", [True, False])
def test_another_sources_episode_with_no_state_is_exported(has_camera, tmp_path, monkeypatch):
    def of_another_source(**fields):
        return EpisodeSpec(**fields | {"features": {}, "columns": {"force": np.arange(12)}})

    monkeypatch.setattr(describe, "EpisodeSpec", of_another_source)
    root = write_dataset(tmp_path / "set", columns=lambda *_: {}, videos={FRONT: "vp9"} if has_camera else {})
    copy, output = exported(root, tmp_path)
    loaded = load(copy)
    assert loaded.keys() == {"source.force", "task", "task_index", *RENUMBERED, *[FRONT] * has_camera}
    assert loaded["source.force"].tolist() == list(range(12)) and "no `observation.state`" in output
    if has_camera:
        np.testing.assert_array_equal(loaded[FRONT], read_dataset(root, [0])[FRONT])


def test_datasets_of_one_robot_are_joined(tmp_path):
    def with_more(episode, length):
        return vectors(episode, length) | {"force": pa.array([0.5] * length)}

    first = write_dataset(tmp_path / "src/a")
    second = write_dataset(tmp_path / "src/b", (7,), with_more, {FRONT: "mpeg4"}, tasks=["valid", "stir"])
    copy, output = exported(tmp_path / "src", tmp_path)
    parts = [read_dataset(root, [0]) for root in (first, second)]
    expected = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
    assert_same(load(copy), expected, but=("episode_index", "index", "task_index"))
    for part in ("share in one shape: force", "the original task indices", "h264 yuv420p and mpeg4 yuv420p"):
        assert part in output


def test_what_is_not_both_declared_and_there_is_listed(tmp_path):
    info = info_of(root := write_dataset(tmp_path / "set"))
    expected = {key: values for key, values in read_dataset(root, [0]).items() if key not in (FRONT, "action")}
    info["features"] |= {"../../../out": info["features"].pop(FRONT), "gone": info["features"].pop("action")}
    info["video_path"] = info["video_path"].replace("{video_key}", FRONT)
    (root / "meta/info.json").write_text(json.dumps(info))
    copy, output = exported(root, tmp_path / "deep")
    assert_same(load(copy), expected)
    assert not list(tmp_path.rglob("file-*.mp4"))
    for part in ("no episode has: gone", "did not declare: action", "folder's name: ../../../out"):
        assert part in output
