"""Exported datasets through LeRobot's own loader, which lives in an environment of its own."""

import numpy as np
import pytest

import epireel
from support import recordings as made
from support.commands import command, converted
from support.lerobot_cases import (
    CASES,
    NEEDS_LEROBOT,
    NEEDS_LEROBOT_V2,
    VERSION_2,
    assert_rows,
    exported,
    karma_case,
    load_with_lerobot,
    load_with_lerobot_v2,
    ph2d_case,
    react_case,
)
from support.lerobot_write_plainly import CODECS, FRONT, NEAR, RANGE, WRIST, every_kind, read_dataset, write_dataset
from support.shared import shared

pytestmark = NEEDS_LEROBOT


def check(case, loaded):
    assert_rows(case, {name: values for name, values in loaded.items() if "/" not in name})
    np.testing.assert_array_equal(loaded["window/observation.state"], case.state[[-3, -1]])
    np.testing.assert_allclose(loaded["mean/observation.state"], case.state.mean(axis=0, dtype=float))
    for name, (_, numbers) in case.pictures.items():
        key = f"observation.images.{name}"
        assert made.number_of(loaded[f"window/{key}"].transpose(0, 2, 3, 1)) == [numbers[-3], numbers[-1]]
        # LeRobot's FFmpeg may round colours in another way.
        np.testing.assert_allclose(255 * loaded[f"mean/{key}"].ravel(), loaded[key].mean(axis=(0, 1, 2)), atol=1.5)


@pytest.mark.parametrize("name", ["karma", "karma, seek", "ph2d"])
def test_lerobot_reads_the_same_rows(name, tmp_path):
    case = CASES[name](tmp_path)
    check(case, load_with_lerobot(case.dataset, tmp_path))


def test_lerobots_other_backend_reads_them_too(tmp_path):
    case = react_case(tmp_path, frames=100)
    check(case, load_with_lerobot(case.dataset, tmp_path, "pyav"))


def test_lerobot_reads_copied_react_across_chunks_and_gops(tmp_path):
    case = react_case(tmp_path, frames=620, faults=((40, 44), (61, 70), (255, 261)), chunk_rows=220)
    assert "encoded again" in case.output
    check(case, load_with_lerobot(case.dataset, tmp_path))


def test_float32_times_find_their_frames_at_the_end_of_a_long_segment(tmp_path):
    """At 3 fps, since the seconds count and not the frames. One arm and one camera keep it quick."""
    folder, frames = tmp_path / "src" / "20260602" / "episode_101500_0a1b2c3d", 3 * 1100
    folder.mkdir(parents=True)
    made.write_camera(folder, "camera_top", np.arange(frames) / 3)
    made.write_arm(folder / "left.mcap", "left", np.arange(7, frames) / 3)
    converted(folder, tmp_path / "store")
    command("export", tmp_path / "store", "--lerobot", tmp_path / "dataset")
    loaded = load_with_lerobot(tmp_path / "dataset", tmp_path, first_row=frames - 7 - 240)
    assert made.number_of(loaded["observation.images.camera_top"]) == list(range(frames - 240, frames))


@NEEDS_LEROBOT_V2
@pytest.mark.parametrize("make", [karma_case, react_case, ph2d_case])
def test_version_2_reads_the_same_rows(make, tmp_path):
    case = make(tmp_path, flags=VERSION_2)
    check(case, load_with_lerobot_v2(case.dataset, tmp_path))


@NEEDS_LEROBOT_V2
def test_version_2_gives_each_codec_and_kind_of_feature_after_a_cut(tmp_path):
    videos = {f"{FRONT}{number}": codec for number, codec in enumerate(CODECS)}
    original = write_dataset(tmp_path / "set", (40,), every_kind, videos | {RANGE: "depth"})
    epireel.label(converted(original, tmp_path / "store"), bad=(14, 19), reason="hand")
    command("export", tmp_path / "store", "--lerobot", tmp_path / "copy", *VERSION_2)
    loaded, expected = load_with_lerobot_v2(tmp_path / "copy", tmp_path), read_dataset(original, [0])
    rows = [*range(14), *range(19, 40)]
    for key, codec in videos.items():
        assert made.number_of(loaded[key]) == rows, codec
        np.testing.assert_allclose(loaded[key][:5].astype(int), expected[key][:5], atol=3, err_msg=codec)
    assert made.number_of(loaded[WRIST]) == rows and not {RANGE, NEAR} & loaded.keys()
    for key in ("observation.state", "action", "observation.touch", "force", "bad", "remark", "task"):
        wanted = expected[key][rows]
        np.testing.assert_array_equal(loaded[key], wanted.astype("f4") if wanted.dtype == float else wanted, key)


@NEEDS_LEROBOT_V2
def test_version_2_gives_touch_exactly_at_an_odd_rate(tmp_path):
    gel, state = np.random.default_rng(0).integers(100, 140, (9, 32, 48, 3), np.uint8), np.ones((9, 2))
    with epireel.writer(tmp_path / "store", progress=False) as writer:
        writer.add("lab/a", fps=18.5, streams={"gel": gel}, tactile="gel", state=state, action=state)
    assert "at 18.5 fps" in command("export", tmp_path / "store", "--lerobot", tmp_path / "copy", *VERSION_2)
    np.testing.assert_array_equal(load_with_lerobot_v2(tmp_path / "copy", tmp_path)["observation.images.gel"], gel)


@NEEDS_LEROBOT_V2
@pytest.mark.parametrize("name", ["g1-v3.0", "gr00t-v2.0"])
def test_version_2_of_a_real_episode_reads_as_the_store(name, tmp_path):
    copy, output = exported(shared(f"real/{name}"), tmp_path, flags=(*VERSION_2, "--episodes", "*01"))
    loaded, episode = load_with_lerobot_v2(copy, tmp_path), epireel.open(tmp_path / "store")[1]
    np.testing.assert_array_equal(loaded["observation.state"], episode["state"][:])
    np.testing.assert_array_equal(loaded["action"], episode["action"][:])
    (key,) = [key for key in loaded if key.startswith("observation.images")]
    for row, pixels in enumerate(episode[key.rpartition(".")[2]][:]):
        assert np.abs(loaded[key][row].astype(int) - pixels).max() <= 3
    assert set(loaded["task"]) == {episode.metadata["task"]} and "re-encoded" not in output
