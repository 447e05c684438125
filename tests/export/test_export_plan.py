"""The rate and the times of an export, and the selections that do not fit one dataset."""

import json
import shlex

import numpy as np
import pyarrow as pa
import pytest

import epireel
from support import recordings as made
from support.commands import command, converted
from support.lerobot_cases import episodes_of, exported, info_of, load
from support.lerobot_write_plainly import (
    FRONT,
    vectors,
    write_dataset,
)


def declare(root, key, **members):
    info = info_of(root)
    info["features"][key] |= members
    (root / "meta/info.json").write_text(json.dumps(info))


@pytest.mark.parametrize(("rate", "fps"), [(18.5, 18.5), (19.8, 20), (15.1, 15), (0.02, 20)])
def test_the_rate_is_that_at_which_the_rows_came(rate, fps, tmp_path):
    root = write_dataset(tmp_path / "set", fps=20, times=lambda rows: rows / rate)
    declare(root, "action", fps=20)
    declare(root, FRONT, info={"video.fps": 20})
    loaded, info = load(copy := exported(root, tmp_path)[0]), info_of(copy)
    assert info["fps"] == info["features"]["action"]["fps"] == info["features"][FRONT]["info"]["video.fps"] == fps
    np.testing.assert_allclose(loaded["timestamp"], np.arange(12) / fps)
    assert made.number_of(loaded[FRONT]) == list(range(12))


def test_datasets_that_declare_one_rate_and_have_two_are_refused(tmp_path):
    write_dataset(tmp_path / "src/a", fps=20, videos={})
    write_dataset(tmp_path / "src/b", (9,), fps=20, videos={}, times=lambda rows: rows / 18.5)
    converted(tmp_path / "src", tmp_path / "store")
    output = command("export", tmp_path / "store", "--lerobot", tmp_path / "out", status=2)
    assert "1 episode at 18.5 fps: --where source_folder=b" in output


def test_datasets_in_degrees_and_in_radians_are_refused(tmp_path):
    for name, scale in (("sim", 1), ("real", 57.3)):
        poses = pa.array((scale * np.sin(np.arange(60)[:, None] / 9 + np.arange(3))).tolist(), pa.list_(pa.float32()))
        columns = {"observation.state": poses, "action": poses}
        write_dataset(tmp_path / "src" / name, (60,), lambda *_, columns=columns: columns, {})
    converted(tmp_path / "src", tmp_path / "store")
    for flags in ((), ["--link"]):
        output = command("export", tmp_path / "store", "--lerobot", tmp_path / "out", *flags, status=2)
        assert "lerobot/sim" in output and "lerobot/real" in output


@pytest.mark.heavy
@pytest.mark.parametrize("stray", [0, 5, 11])
def test_a_stray_timestamp_costs_its_row_alone(stray, tmp_path):
    root = write_dataset(tmp_path / "set", times=lambda rows: np.where(rows == stray, 0, 1.76e9 + rows / 10))
    loaded = load(copy := exported(root, tmp_path)[0])
    assert made.number_of(loaded[FRONT]) == [row for row in range(12) if row != stray] and info_of(copy)["fps"] == 10
    np.testing.assert_allclose(loaded["timestamp"], loaded["frame_index"] / 10)


def test_a_late_start_gives_a_span_of_the_episodes_length(tmp_path):
    copy, _ = exported(write_dataset(tmp_path / "set", times=lambda rows: (rows + 1) / 10), tmp_path)
    (episode,) = episodes_of(copy)
    assert [episode[f"videos/{FRONT}/{end}_timestamp"] for end in ("from", "to")] == [0, 1.2]
    assert made.number_of(made.decode(next(copy.rglob("*.mp4")))) == list(range(12))
    assert episode["epireel/recording"] == epireel.open(tmp_path / "store").catalog["recording"][0].as_py()


def test_sound_that_is_not_kept_is_not_declared(tmp_path):
    declare(root := write_dataset(tmp_path / "set"), FRONT, info={"has_audio": True, "audio.codec": "aac"})
    copy, output = exported(root, tmp_path)
    assert info_of(copy)["features"][FRONT]["info"] == {"has_audio": False} and f"the sound of {FRONT}" in output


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


@pytest.mark.parametrize(("other", "what"), [({"fps": 20}, "rate"), ({"tasks": ["valid", "stir"]}, "table of tasks")])
def test_datasets_that_do_not_fit_are_refused_with_a_selection_that_works(other, what, tmp_path):
    def annotated(episode, length):
        return vectors(episode, length) | {"annotation.task": [1] * length}

    write_dataset(tmp_path / "src/a", columns=annotated, videos={})
    write_dataset(tmp_path / "src/b", (7,), annotated, {}, **other)
    converted(tmp_path / "src", tmp_path / "store")
    output = command(*(call := ["export", tmp_path / "store", "--lerobot", tmp_path / "out"]), status=2)
    assert f"has one {what}" in output
    assert "7 frames" in command(*call, *shlex.split(output.splitlines()[-1].partition(": ")[2]))
