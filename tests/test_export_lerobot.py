"""Exported datasets through LeRobot's own loader, which lives in an environment of its own."""

import numpy as np
import pytest

from support import recordings as made
from support.commands import command, converted
from support.lerobot_cases import CASES, NEEDS_LEROBOT, assert_rows, load_with_lerobot, react_case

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
    assert "re-encoded" not in case.output
    check(case, load_with_lerobot(case.dataset, tmp_path))


@pytest.mark.parametrize(("seconds", "is_copied"), [(1020, True), (1100, False)])
def test_float32_times_find_their_frames_at_the_end_of_a_long_segment(seconds, is_copied, tmp_path):
    """At 3 fps, since the seconds count and not the frames. One arm and one camera keep it quick."""
    folder, frames = tmp_path / "src" / "20260602" / "episode_101500_0a1b2c3d", 3 * seconds
    folder.mkdir(parents=True)
    made.write_camera(folder, "camera_top", np.arange(frames) / 3)
    made.write_arm(folder / "left.mcap", "left", np.arange(7, frames) / 3)
    converted(folder, tmp_path / "store")
    output = command("export", tmp_path / "store", "--lerobot", tmp_path / "dataset")
    assert ("too long for LeRobot's times" not in output) == is_copied
    loaded = load_with_lerobot(tmp_path / "dataset", tmp_path, first_row=frames - 7 - 240)
    assert made.number_of(loaded["observation.images.camera_top"]) == list(range(frames - 240, frames))
