"""Imports, and their exports, against LeRobot's own writer and loader."""

import shutil
from fractions import Fraction

import numpy as np
import pytest

import epireel
from support import recordings as made
from support.commands import command, converted
from support.lerobot_cases import NEEDS_LEROBOT, exported, info_of, load, load_with_lerobot, run_in_lerobot, written
from support.lerobot_write_plainly import CODECS, FRONT, RANGE, SIZE, depth_of, read_dataset, write_dataset, write_video
from support.shared import shared

pytestmark = NEEDS_LEROBOT


def record(root, episodes):
    run_in_lerobot(root.parent, "lerobot_write.py", root, episodes)
    return root


def compared_items(original, copy, scratch, backend="torchcodec"):
    return int(run_in_lerobot(scratch, "lerobot_load.py", "compare", original, copy, backend).split()[-1])


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """Episodes of 9, 11 and 13 rows. Not to be changed."""
    return record(tmp_path_factory.mktemp("recorded") / "leg", 3)


@pytest.fixture(scope="module")
def as_lerobot_reads_it(recorded):
    return load_with_lerobot(recorded, recorded.parent, "pyav")


def test_a_real_v3_dataset_reads_as_the_original(tmp_path):
    copy, output = exported(original := shared("real/g1-v3.0"), tmp_path)
    assert compared_items(original, copy, tmp_path) == 835 and "Note" not in output


@pytest.mark.parametrize(("name", "episode"), [("g1-v2.1", 29), ("gr00t-v2.0", 4)])
def test_a_real_v2_episode_reads_as_its_own_files(name, episode, tmp_path):
    converted(original := shared(f"real/{name}"), tmp_path / "store")
    output = command("export", tmp_path / "store", "--episodes", f"*0{episode}", "--lerobot", tmp_path / "copy")
    loaded = load_with_lerobot(tmp_path / "copy", tmp_path, "pyav")
    starts_late = name.startswith("gr00t")
    for key, values in read_dataset(original, [episode]).items():
        if key not in ("episode_index", "index", *(["timestamp"] if starts_late else [])):
            # The loader gives every float as float32.
            np.testing.assert_array_equal(loaded[key], values.astype("f4") if values.dtype == float else values, key)
    assert "re-encoded" not in output and ("timestamps" in output) == starts_late


@pytest.mark.parametrize("backend", ["torchcodec", "pyav"])
def test_a_feature_of_each_kind_reads_as_the_original(backend, recorded, tmp_path):
    copy, output = exported(recorded, tmp_path)
    assert compared_items(recorded, copy, tmp_path, backend) == 33 and "re-encoded" not in output


@pytest.mark.parametrize("backend", ["torchcodec", "pyav"])
def test_lerobot_finds_every_frame_of_each_codec_after_a_cut(backend, tmp_path):
    videos = {f"{FRONT}{number}": codec for number, codec in enumerate(CODECS)}
    original = write_dataset(tmp_path / "set", (40,), videos=videos | {RANGE: "depth"}, times=lambda r: (r + 1) / 10)
    epireel.label(converted(original, tmp_path / "store"), bad=(6, 19), reason="hand")
    command("export", tmp_path / "store", "--lerobot", tmp_path / "copy")
    loaded, expected = load_with_lerobot(tmp_path / "copy", tmp_path, backend), load(tmp_path / "copy")
    rows = [*range(6), *range(19, 40)]
    np.testing.assert_array_equal(loaded[RANGE][..., 0], [depth_of(row) for row in rows])
    for key, codec in videos.items():
        # LeRobot's FFmpeg may round colours in another way.
        np.testing.assert_allclose(loaded[key].astype(int), expected[key], atol=3, err_msg=codec)
        assert made.number_of(loaded[key]) == rows, codec


def edited_by_lerobot(dataset, scratch, keys):
    """Each result of its editing tools must hold the very rows and pixels of the episodes that it should have."""
    whole, count = load(dataset), info_of(dataset)["total_episodes"]
    run_in_lerobot(scratch, "lerobot_edit.py", dataset, scratch / "edited")
    every = list(range(count))
    results = {"deleted": every[1:], "merged": every * 2, "merged and deleted": [*every[1:], *every[:-1]]}
    results |= {"split/first": every[:1], "split/rest": every[1:], "merged and split/odd": (every * 2)[1::2]}
    for name, episodes in results.items():
        rows = np.concatenate([np.flatnonzero(whole["episode_index"] == episode) for episode in episodes])
        for backend in ("torchcodec", "pyav"):
            with np.load(scratch / f"edited/{name}/{backend}.npz") as loaded:
                np.testing.assert_array_equal(
                    loaded["observation.state"], whole["observation.state"][rows].astype("f4")
                )
                for key, leeway in keys.items():
                    where = f"{key} of {name}, through {backend}"
                    np.testing.assert_allclose(loaded[key].astype(int), whole[key][rows], atol=leeway, err_msg=where)


def test_lerobot_deletes_splits_and_merges_an_export_that_was_cut_and_started_late(tmp_path):
    videos = {f"{FRONT}_{codec}": codec for codec in ("av1", "h264", "hevc")} | {RANGE: "depth"}
    original = write_dataset(tmp_path / "set", (30, 9), videos=videos, times=lambda rows: (rows + 1) / 10)
    store = converted(original, tmp_path / "store")
    for rows in ((0, 1), (3, 5), (22, 24)):
        epireel.label(store[:1], bad=rows, reason="hand")
    command("export", tmp_path / "store", "--lerobot", tmp_path / "copy")
    edited_by_lerobot(tmp_path / "copy", tmp_path, dict.fromkeys(videos, 3) | {RANGE: 0})


def test_lerobot_edits_touch_at_an_odd_rate_and_reads_it_exactly(tmp_path):
    gel = np.random.default_rng(0).integers(100, 140, (3, 9, 32, 48, 3), np.uint8)
    with epireel.writer(tmp_path / "store", progress=False) as writer:
        for number, frames in enumerate(gel):
            state = np.arange(18, dtype=np.float32).reshape(9, 2) + 100 * number
            writer.add(f"lab/{number}", fps=18.5, streams={"gel": frames}, tactile="gel", state=state, action=state)
    command("export", tmp_path / "store", "--lerobot", copy := tmp_path / "copy")
    assert info_of(copy)["fps"] == 18.5
    np.testing.assert_array_equal(load(copy)["observation.images.gel"], np.concatenate(gel))
    edited_by_lerobot(copy, tmp_path, {"observation.images.gel": 0})


def test_the_import_holds_what_lerobot_reads(recorded, as_lerobot_reads_it, tmp_path):
    store, expected = converted(recorded, tmp_path / "store"), as_lerobot_reads_it

    def stored(name):
        return np.concatenate([episode[name][:] for episode in store])

    np.testing.assert_array_equal(stored("front"), expected[FRONT])
    np.testing.assert_array_equal(stored("wrist"), np.rint(255 * expected["observation.images.wrist"]))
    for name, leeway in (("range", 0), ("range_mm", 0), ("range_m", 0.501)):
        np.testing.assert_allclose(stored(name), expected[f"observation.images.{name}"][..., 0], rtol=0, atol=leeway)
    for name, key in (("state", "observation.state"), ("action",) * 2, ("observation.touch",) * 2, ("next.done",) * 2):
        np.testing.assert_array_equal(stored(name), expected[key])
    assert "No problems" in command("verify", tmp_path / "store", "--deep", "--against", recorded)


def test_lerobot_reads_a_resized_store_in_the_same_units(recorded, as_lerobot_reads_it, tmp_path):
    copy, _ = exported(recorded, tmp_path, profile="seek", resize=(32, 48))
    loaded = load_with_lerobot(copy, tmp_path)
    assert loaded[FRONT].shape == loaded["observation.images.wrist"].shape == (33, 32, 48, 3)
    for key in (RANGE, f"{RANGE}_mm", f"{RANGE}_m"):
        np.testing.assert_allclose(loaded[key], as_lerobot_reads_it[key][:, 1::2, 1::2], rtol=0, atol=0.501)
        np.testing.assert_allclose(loaded[f"mean/{key}"].item(), loaded[key].mean(dtype=float))


@pytest.mark.parametrize("resumes", [True, False])
def test_only_the_episodes_that_lerobot_added_are_converted(resumes, recorded, tmp_path):
    """Without resuming, one longer session stands for the same one a little later: its files hold all five."""
    root = shutil.copytree(recorded, tmp_path / "leg")
    converted(root, tmp_path / "store")
    if not resumes:
        shutil.rmtree(root)
    record(root, 5)
    assert len(list(root.glob(f"videos/{FRONT}/*/*.mp4"))) == 1 + resumes
    assert "2 converted, 3 skipped, 0 failed" in command("convert", root, "--out", tmp_path / "store", "--workers", 1)
    assert "No problems" in command("verify", tmp_path / "store", "--against", root)
    command("export", tmp_path / "store", "--lerobot", tmp_path / "copy")
    assert compared_items(root, tmp_path / "copy", tmp_path) == 65


def test_lerobot_reads_and_edits_shared_files_to_their_end(tmp_path):
    """At 0.1 fps, so that a file is nearly as long as it may be. The cuts mix copied and encoded frames."""
    rng = np.random.default_rng(0)
    for number in range(4):
        numbered, gel = [made.numbered(n, number, SIZE) for n in range(34)], rng.integers(99, 140, (34, *SIZE, 3), "u1")
        streams = {name: tmp_path / f"{name}{number}.mp4" for name in ("h264", "av1", "gel")}
        for name, path in streams.items():
            write_video(path, CODECS.get(name, CODECS["h264"]), gel if name == "gel" else numbered, Fraction(1, 10))
        state = np.arange(68, dtype=np.float32).reshape(34, 2) + 100 * number
        written(tmp_path / "store", f"lab/{number}", 34, fps=0.1, streams=streams, tactile="gel", state=state)
    for rows in ((3, 5), (30, 34)):
        epireel.label(epireel.open(tmp_path / "store")[1:2], bad=rows, reason="hand")
    command("export", tmp_path / "store", "--lerobot", copy := tmp_path / "copy")
    assert len(list(copy.rglob("*.mp4"))) == 2 * len(streams)
    gel = np.concatenate([episode["gel"][:] for episode in epireel.open(tmp_path / "store")])
    np.testing.assert_array_equal(load(copy)["observation.images.gel"], np.delete(gel, [37, 38, 64, 65, 66, 67], 0))
    edited_by_lerobot(copy, tmp_path, {f"observation.images.{name}": 3 for name in streams})
