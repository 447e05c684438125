"""What a second run skips, relabels or refuses, and which files it reads to decide."""

import os
import pickle
import shutil

import numpy as np
import pytest

import epireel
from epireel.converters.pipeline import job
from support.commands import command, converted, files_of, refusal
from support.history import assert_tidy
from support.lerobot_datasets import dataset
from support.recordings import NEW, OLD, edit_json, karma_episode, ph2d_file, write_camera

KARMA = "karma/20260602/episode_101500_0a1b2c3d"


def test_a_second_run_changes_nothing(recordings, own_store):
    before = files_of(own_store)
    assert "0 converted, 6 skipped" in command("convert", recordings, "--out", own_store, "--overwrite")
    assert files_of(own_store) == before


@pytest.fixture
def read(monkeypatch):
    """The recordings whose files are read, by any run in this process."""
    recordings, on_disk = [], job.on_disk
    monkeypatch.setattr(job, "on_disk", lambda recording: recordings.append(recording) or on_disk(recording))
    return recordings


def test_a_copied_or_touched_source_is_hashed_once(recordings, own_store, tmp_path, read):
    def data():
        return {
            name: content
            for name, content in files_of(own_store).items()
            if "/" in name and "records" not in name and "calls" not in name
        }

    epireel.label(own_store, episodes=KARMA, task="mine")
    epireel.remove(epireel.open(own_store)[2])
    before, copy = data(), shutil.copytree(recordings, tmp_path / "copy")
    for touched, count in ((None, 6), (None, 0), (next(copy.rglob("left.mcap")), 1), (None, 0)):
        if touched:
            touched.touch()
        read.clear()
        assert len(epireel.convert(copy, own_store, workers=1).skipped) == 6 and len(read) == count
    assert data() == before and len(os.listdir(own_store / "records")) == 6
    assert len(store := epireel.open(own_store)) == 5 and store[KARMA].task == "mine"


def test_an_appended_dataset_is_hashed_once(tmp_path, read):
    converted(root := dataset(tmp_path / "set", "v3.0", (4, 4)), tmp_path / "store")
    dataset(root, "v3.0", (4, 4, 6))
    for converts, count in ((1, 3), (0, 0)):
        read.clear()
        summary = epireel.convert(root, tmp_path / "store", workers=1)
        assert (len(summary.converted), len(summary.skipped), len(read)) == (converts, 3 - converts, count)
    assert "are safe to delete" in command("verify", tmp_path / "store", "--against", root)


def test_content_decides_even_where_size_and_time_are_the_same(tmp_path):
    path = ph2d_file(tmp_path / "in", description="aaaa")
    converted(path, tmp_path / "store")
    status = path.stat()
    path.write_bytes(path.read_bytes().replace(b"aaaa", b"bbbb"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    before = files_of(tmp_path / "store")
    assert "--overwrite" in refusal(path, tmp_path / "store")
    assert files_of(tmp_path / "store") == before
    assert converted(path, tmp_path / "store", overwrite=True)[0].metadata["task"] == "bbbb"
    assert_tidy(tmp_path / "store")


def test_only_an_episodes_own_entries_and_options_count(recordings, own_store, tmp_path):
    copy = shutil.copytree(recordings, tmp_path / "copy")
    path = copy / "React/data/motherboard/bad_frames.json"
    edit_json(path, lambda content: content["episodes"][f"{NEW}/episode_001"].update(ot_loss_R=[[1, 2]]))
    with pytest.raises(epireel.ConvertError) as caught:
        epireel.convert(copy, own_store, align="index", workers=1)
    summary = pickle.loads(pickle.dumps(caught.value)).summary
    assert [name.split("/")[0] for name in sorted(summary.failed)] == ["karma", "karma", "react"]
    assert len(summary.skipped) == 3 and f"react/motherboard/{OLD}/episode_000" in summary.skipped


def test_task_and_outcome_only_relabel(recordings, own_store):
    arrays = files_of(own_store / "arrays.zarr")
    summary = epireel.convert(recordings / "recordings_fail", own_store, outcome="failure", task="stack")
    assert len(summary.relabelled) == 2 and files_of(own_store / "arrays.zarr") == arrays
    assert len(epireel.open(own_store).select(outcome="failure", task="stack")) == 2


def test_labels_outlive_convert_and_overwrite_unless_the_times_changed(tmp_path):
    folder, path = karma_episode(tmp_path / "in"), tmp_path / "store"
    old = converted(folder, path, outcome="failure")
    epireel.label(path, outcome="success", task="mine", bad=(40, 45), reason="blur")
    assert "'success'" in command("convert", folder, "--out", path, "--outcome", "failure")
    write_camera(folder, "camera_top", np.arange(50) / 30)
    episode = converted(folder, path, overwrite=True, outcome="failure")[0]
    assert (len(episode), episode.metadata["outcome"], episode.metadata["task"]) == (50, "success", "mine")
    assert np.flatnonzero(episode["bad"]).tolist() == list(range(40, 45))
    epireel.prune(path)
    with pytest.raises(epireel.StoreError, match="replaced"):
        old[0]["camera_top"][0]
    for times in (np.arange(50) / 29, np.arange(42) / 30):
        write_camera(folder, "camera_top", times)
        assert "times" in refusal(folder, path, overwrite=True)
    assert len(epireel.open(path)[0]) == 50


def test_keep_labels_needs_overwrite(recordings, tmp_path):
    with pytest.raises(epireel.UsageError, match="--overwrite"):
        epireel.convert(recordings, tmp_path / "store", keep_labels=True)
    with pytest.raises(epireel.UsageError, match="--overwrite"):
        epireel.writer(tmp_path / "store", keep_labels=True)
    assert not (tmp_path / "store").exists()
