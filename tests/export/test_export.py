"""Exported datasets, read with plain pyarrow and PyAV by the rules of LeRobot's format."""

import errno
import io
import json
import os
import shlex
import subprocess

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import epireel
from epireel.export import layouts
from epireel.schema.video.encoder import Encoder
from epireel.schema.video.remux import tag_rotation
from support import recordings as made
from support.commands import EPIREEL, command, converted
from support.lerobot_cases import CASES, assert_rows, episodes_of, exported, load

NEW = f"{made.NEW}/episode_000"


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
    for part in ("5 rows: 5 without a valid action", "left_joint_state", "the real timestamps", "the masks"):
        assert part in karma.output and part in (karma.dataset / "meta/epireel.txt").read_text()
    for part in ("60 rows: 30 bad, 30 outside the segments", "no `action`", "calibration", "misread: timestamp"):
        assert part in react.output


def test_no_gap_reaches_training(tmp_path):
    nan = float("nan")
    poses = [[nan if n == 12 else n, 0, 0, 0, 0, 0, float(n != 2)] for n in range(20)]
    own = {
        "action": pa.array([None if n == 5 else [n + 0.5] * 14 for n in range(20)], pa.list_(pa.float32())),
        "sensor_left_pose": poses,
        "object_pose": [[nan] * 7] * 20,
        "remark": ["x"] * 20,
    }
    task = made.react_task(tmp_path / "src", {NEW: (20, {}), f"{made.NEW}/episode_001": (16, {})})
    made.react_episode(task, NEW, 20, columns=own, depth=True, streams=(*made.REACT_STREAMS, "wrist_left"))
    own = {"action": [[nan] * 14] * 16, "object_pose": [[0.5] * 7] * 16}
    made.react_episode(task, f"{made.NEW}/episode_001", 16, columns=own, depth=True)
    epireel.label(converted(task, tmp_path / "store")[:1], task="a\x1b[2J", bad=(16, 18), reason="hand")
    output = command("export", tmp_path / "store", "--lerobot", tmp_path / "out")
    loaded, rows = load(tmp_path / "out"), [n for n in range(20) if n not in (5, 12, 16, 17)]
    assert [episode["length"] for episode in episodes_of(tmp_path / "out")] == [5, 6, 3, 2]
    assert (loaded["action"][:, 0] - 0.5).tolist() == made.number_of(loaded["observation.images.view_left"]) == rows
    assert np.flatnonzero(~loaded["state_valid"][:, 0]).tolist() == [2] and set(loaded["task"]) == {"a\x1b[2J"}
    for part in (
        "2 bad, 1 whose state is not finite, 17 without a valid action",
        f"no usable row: react/motherboard/{made.NEW}/episode_001",
        "do not share in one shape: wrist_left",
        "depth: depth_left",
        "NaN in them: object_pose",
        "not numbers of one shape: remark",
        "In 1 row, part of the state is a placeholder",
    ):
        assert part in output
    refused = command("export", tmp_path / "store", "--episodes", "*001", "--lerobot", tmp_path / "none", status=2)
    assert "16 without a valid action" in refused


def rotated_video(path):
    with av.open(file := io.BytesIO(), "w", format="mp4") as container:
        stream = container.add_stream("libx264", 30)
        stream.codec_context.height, stream.codec_context.width = made.SIZE[::-1]
        for number in range(30):
            lying = np.ascontiguousarray(np.rot90(made.numbered(number), -1))
            container.mux(stream.encode(av.VideoFrame.from_ndarray(lying, "rgb24")))
        container.mux(stream.encode(None))
    tag_rotation(file, 90)
    path.write_bytes(file.getvalue())


def open_gop_video(path):
    settings = "open-gop=1:keyint=8:min-keyint=8:bframes=2:b-adapt=0:scenecut=0"
    Encoder("libx264", "yuv420p", (("x264-params", settings),)).write(path, map(made.numbered, range(30)))


@pytest.mark.parametrize(("write", "reason"), [(rotated_video, "rotated"), (open_gop_video, "depend on each other")])
def test_video_that_lerobot_could_misread_is_encoded_again(write, reason, tmp_path):
    folder = made.karma_episode(tmp_path / "src", seconds=1.0)
    write(folder / "camera_top-images-rgb.mp4")
    root, output = exported(folder, tmp_path)
    assert reason in output and "no task given" in output
    assert made.number_of(load(root)["observation.images.camera_top"]) == list(range(5, 30))
    command("verify", tmp_path / "store", "--deep", "--against", folder)


def test_mixed_rates_and_spaces_are_refused_with_a_selection_that_works(tmp_path):
    for number, rate in enumerate((29.6, 30.0, 12, 50)):
        made.karma_episode(tmp_path / "src", f"episode_{number}", seconds=0.5, rates=(rate,) * 3)
    (made.karma_episode(tmp_path / "src", "episode_4", seconds=0.5) / "molmoact2_policy.mcap").unlink()
    made.ph2d_file(tmp_path / "src", frames=2)
    converted(tmp_path / "src", tmp_path / "store")
    call = ["export", tmp_path / "store", "--lerobot", tmp_path / "out"]
    for what, choice in (("state space", "karma"), ("action space", "targets"), ("rate", "2 episodes at 29.6 to 30.0")):
        output = command(*call, status=2)
        assert f"has one {what}" in output and not (tmp_path / "out").exists()
        (line,) = [line for line in output.splitlines() if choice in line]
        call += shlex.split(line.partition(": ")[2])
    assert "Wrote 2 episodes, 20 frames at 30 fps" in command(*call)


def test_many_episodes_spread_over_files(case_of, tmp_path, monkeypatch):
    monkeypatch.setattr(layouts, "FILES_A_FOLDER", 1)
    monkeypatch.setattr(layouts, "_DATA_FILE_MB", 0)
    monkeypatch.setattr(layouts, "_EPISODES_A_GROUP", 1)
    case = case_of("ph2d")[0]
    command("export", case.dataset.parent / "store", "--lerobot", tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["data", "meta", "videos"]
    assert sorted(os.listdir(tmp_path / "data")) == ["chunk-000", "chunk-001"]
    assert_rows(case, load(tmp_path))
    assert "is not empty" in command("export", case.dataset.parent / "store", "--lerobot", tmp_path, status=2)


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
