"""Exported datasets, read with plain pyarrow and PyAV by the rules of LeRobot's format."""

import errno
import json
import os
import subprocess

import numpy as np
import pyarrow.parquet as pq
import pytest

from epireel.export import dataset
from support import recordings as made
from support.commands import EPIREEL, command, converted
from support.lerobot_cases import CASES, assert_rows, episodes_of, load


@pytest.fixture(scope="module")
def case_of(tmp_path_factory):
    made_cases = {}

    def get(name):
        if name not in made_cases:
            case = CASES[name](tmp_path_factory.mktemp("export"))
            made_cases[name] = case, load(case.dataset)
        return made_cases[name]

    return get


@pytest.mark.parametrize("name", CASES)
def test_rows_and_frame_numbers(name, case_of):
    assert_rows(*case_of(name))


@pytest.mark.parametrize(
    ("name", "encoded"),
    [
        ("karma", {"camera_top": "inside a GOP", "camera_left": "repeat or skip", "camera_right": "repeat or skip"}),
        ("karma, seek", {"camera_top": "1 frame", "camera_left": "repeat or skip", "camera_right": "repeat or skip"}),
        ("karma, raw", dict.fromkeys(("camera_top", "camera_left", "camera_right"), "raw pixels")),
        ("react", dict.fromkeys(made.REACT_STREAMS, "inside a GOP")),
        ("ph2d", {"image_left": "JPEG", "image_right": "JPEG"}),
    ],
)
def test_what_was_encoded_again_is_told(name, encoded, case_of):
    told = {line.split()[1]: line for line in case_of(name)[0].output.splitlines() if "encoded" in line}
    assert told.keys() == encoded.keys()
    assert all(encoded[stream] in line for stream, line in told.items())


def test_copied_pictures_are_the_sources_bit_for_bit(case_of):
    case, loaded = case_of("react")
    videos = case.dataset.parent / "src/data/motherboard/videos" / made.OLD / "episode_000"
    for name, (_, numbers) in case.pictures.items():
        # Touch is exact at the cuts too. The first rows of colour lie before any cut.
        rows = slice(None if name.startswith("tactile") else 20)
        expected = made.decode(videos / f"{name}.mp4")[numbers]
        np.testing.assert_array_equal(loaded[f"observation.images.{name}"][rows], expected[rows])
    assert loaded["source.tactile_left_intensity"].tolist() == case.pictures["tactile_left"][1]
    assert [episode["epireel/start_row"] for episode in episodes_of(case.dataset)] == [0, 45, 71]


@pytest.mark.parametrize("name", ["react", "ph2d"])
def test_statistics_are_those_of_the_rows(name, case_of):
    case, loaded = case_of(name)

    def check(figures, key, rows):
        values = loaded[key][rows].astype(float)
        count, shape = len(values), (3, 1, 1) if "images" in key else (-1,)
        values = values.reshape(-1, 3) / 255 if "images" in key else values.reshape(count, -1)
        expected = {figure: getattr(values, figure)(axis=0) for figure in ("min", "max", "mean", "std")}
        expected |= {f"q{part:02}": np.quantile(values, part / 100, axis=0) for part in (1, 10, 50, 90, 99)}
        assert figures.pop("count") == [count] and figures.keys() == expected.keys()
        for figure, value in expected.items():
            assert np.shape(figures[figure]) == value.reshape(shape).shape
            np.testing.assert_allclose(figures[figure], value.reshape(shape), atol=1e-9)

    whole = json.loads((case.dataset / "meta/stats.json").read_text())
    assert whole.keys() == loaded.keys() - {"task"}
    for key in ("observation.state", "timestamp", f"observation.images.{[*case.pictures][-1]}"):
        check(whole[key], key, slice(None))
        for episode in episodes_of(case.dataset):
            figures = {k.rpartition("/")[2]: v for k, v in episode.items() if k.startswith(f"stats/{key}/")}
            check(figures, key, loaded["episode_index"] == episode["episode_index"])


def test_what_is_left_out_is_listed(case_of):
    karma, react = case_of("karma")[0], case_of("react")[0]
    for part in ("5 rows: 5 without a valid action", "left_joint_state", "the real timestamps", "rows are bad"):
        assert part in karma.output and part in (karma.dataset / "meta/epireel.txt").read_text()
    for part in ("60 rows: 30 bad, 30 outside the segments", "no `action`", "calibration", "misread: timestamp"):
        assert part in react.output


def test_many_episodes_spread_over_files(case_of, tmp_path, monkeypatch):
    monkeypatch.setattr(dataset, "_FILES_PER_FOLDER", 1)
    monkeypatch.setattr(dataset, "_DATA_FILE_BYTES", 0)
    monkeypatch.setattr(dataset, "_EPISODES_PER_ROW_GROUP", 1)
    case = case_of("ph2d")[0]
    command("export", case.dataset.parent / "store", "--lerobot", tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["data", "meta", "videos"]
    assert sorted(os.listdir(tmp_path / "data")) == ["chunk-000", "chunk-001"]
    assert_rows(case, load(tmp_path))
    assert "is not empty" in command("export", case.dataset.parent / "store", "--lerobot", tmp_path / "data", status=2)


@pytest.mark.parametrize("exists", [False, True])
def test_a_failure_leaves_nothing(exists, tmp_path, monkeypatch):
    store = converted(made.karma_episode(tmp_path / "src", seconds=0.5), tmp_path / "store")
    (out := tmp_path / "exports" / "out").parent.mkdir()
    if exists:
        out.mkdir()
    before = list(out.parent.rglob("*"))

    def full_disk(*_):
        raise OSError(errno.ENOSPC, "full")

    with monkeypatch.context() as patched:
        patched.setattr(pq, "write_table", full_disk)
        assert f"Cannot write {out}: No space" in command("export", tmp_path / "store", "--lerobot", out, status=1)
    chunk = tmp_path / "store" / store[0].metadata["arrays"] / "camera_right" / "c.0.0.0.0"
    chunk.write_bytes((data := chunk.read_bytes())[:900] + bytes([data[900] ^ 1]) + data[901:])
    output = command("export", tmp_path / "store", "--lerobot", out, status=1)
    assert str(chunk) in output and "--repair" in output
    assert list(out.parent.rglob("*")) == before


def test_the_command_needs_no_pandas_but_pandas_finds_the_tasks(case_of, tmp_path):
    case = case_of("ph2d")[0]
    subprocess.run(
        [*EPIREEL, "export", case.dataset.parent / "store", "--lerobot", "new/out"], cwd=tmp_path, check=True
    )
    schema = pq.read_schema(tmp_path / "new/out/meta/tasks.parquet")
    assert schema.pandas_metadata["index_columns"] == ["task"]
    assert_rows(case, load(tmp_path / "new/out"))
