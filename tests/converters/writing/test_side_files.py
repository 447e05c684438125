"""Small files are kept byte for byte, once, for as long as an episode has them."""

import io
import os
import shutil
import zipfile
from pathlib import Path

import av
import h5py
import msgpack
import pytest

import epireel
from epireel.converters.ph2d.sample import write_metadata
from epireel.schema import files, limits
from support import lerobot_datasets
from support import planting as plant
from support.commands import command, converted, files_of, refusal
from support.recordings import ph2d_file
from support.shared import REPOSITORY

SAFE, INDEX = "The originals are safe to delete", "ph2d_metadata.json"


@pytest.fixture
def pair(tmp_path, monkeypatch):
    """Three PH2D episodes with one index, and their store."""
    for number in range(3):
        ph2d_file(tmp_path / "in", number=number, frames=2, size=plant.SIZE)
    write_metadata(tmp_path / "in", {"001-grasp": "human_zed"})
    converted(tmp_path / "in", tmp_path / "store")
    return tmp_path / "in", tmp_path / "store"


def members(store):
    """The names in all its archives, as any ZIP reader sees them, without those of earlier versions."""
    epireel.prune(store)
    names = []
    for path in (store / "side_files").iterdir():
        with zipfile.ZipFile(path) as archive:
            names += archive.namelist()
    return sorted(names)


def grow(source):
    write_metadata(source, {"001-grasp": "human_zed", "002-later": "human_zed"})
    return (source / INDEX).read_bytes()


def test_they_come_back_as_they_were(store, recordings):
    karma, react = store[0], store[-1]
    folder, task = (
        recordings / "recordings_fail" / karma.id.removeprefix("karma/"),
        recordings / "React/data/motherboard",
    )
    for name in ("session_meta.json", "camera_left-rgb-timestamp.npy"):
        assert karma.side_files[name] == (folder / name).read_bytes()
    whole = {name: data for name, data in react.side_files.items() if not name.endswith(".wrapper")}
    assert whole == {name: data for name, data in files_of(task).items() if ".json" in name} and len(whole) == 6
    with pytest.raises(KeyError, match="Did you mean 'session_meta"):
        karma.side_files["session_meta.jsn"]


@pytest.mark.pins
def test_a_wrapper_is_read_as_the_manual_says(tmp_path):
    plant.write_karma(tmp_path / "in")
    plant.write_ph2d(tmp_path / "in")
    plant.tag(tmp_path / "in" / plant.VIDEO)
    plant.hdf5(tmp_path / "in" / plant.HDF5, lambda file: file["action"].attrs.create("unit", "m"))
    karma, ph2d = converted(tmp_path / "in", tmp_path / "store")

    def hollow(wrapper):
        file = io.BytesIO()
        for offset, data in msgpack.unpackb(wrapper):
            file.write(bytes(offset - file.tell()) + data)
        return io.BytesIO(file.getvalue())

    with av.open(hollow(karma.side_files["camera_top-images-rgb.mp4.wrapper"])) as video:
        assert video.metadata["comment"] == plant.TEXT
    with h5py.File(hollow(ph2d.side_files["episode.hdf5.wrapper"])) as file:
        assert file["action"].attrs["unit"] == "m" and not file["action"][()].any()


def test_a_shared_file_is_stored_once_and_goes_with_its_last_episode(pair, tmp_path):
    source, store = pair
    converted(ph2d_file(source, number=3, frames=2), store)
    assert members(store) == ["episode.hdf5.wrapper"] * 4 + [INDEX]
    epireel.label(store, episodes="*_0", bad=(0, 1), reason="blur")
    epireel.shift(epireel.open(store)[1], keys=["image_left"], frames=1)
    copy = converted(store, tmp_path / "copy", profile="seek")
    assert members(tmp_path / "copy") == members(store) and SAFE in command("verify", store, "--against", source)
    assert all(episode.side_files[INDEX] == (source / INDEX).read_bytes() for episode in copy)
    epireel.remove(epireel.open(store)[:3])
    assert members(store) == ["episode.hdf5.wrapper", INDEX] and "Note" not in command("verify", store)
    epireel.remove(epireel.open(store))
    assert members(store) == []


def test_an_index_that_has_grown_comes_with_a_new_episode_or_with_repair(pair, tmp_path):
    source, store = pair
    converted(store, copy := tmp_path / "copy")
    first, grown, opened = (source / INDEX).read_bytes(), grow(source), epireel.open(store)
    assert len(epireel.convert(source, store, workers=1).skipped) == 3
    output = command("verify", store, "--against", source)
    assert f"  {source / INDEX}\n" in output and "--repair" in output and SAFE not in output
    ph2d_file(source, "002-later", frames=2)
    assert [episode.side_files[INDEX] for episode in converted(source, store)] == [first] * 3 + [grown]
    assert SAFE in command("verify", store, "--against", source)
    pictures = files_of(store / "arrays.zarr")
    assert len(epireel.convert(source, store, repair=True, workers=1).skipped) == 4
    assert files_of(store / "arrays.zarr") == pictures and members(store).count(INDEX) == 1
    assert opened[0].side_files[INDEX] == grown
    assert [episode.side_files[INDEX] for episode in converted(store, copy, repair=True)] == [grown] * 4
    before = files_of(store)
    converted(source, store, repair=True)
    assert files_of(store) == before


def test_repair_from_a_copy_that_lacks_one_keeps_it(tmp_path):
    plant.write_lerobot(tmp_path)
    plant.write(licence := tmp_path / "set/LICENSE")
    converted(tmp_path / "set", tmp_path / "store")
    licence.unlink()
    assert converted(tmp_path / "set", tmp_path / "store", repair=True)[1].side_files["LICENSE"] == plant.MARK


def test_they_outlast_another_profile_but_not_another_recording(tmp_path):
    plant.write_lerobot(tmp_path)
    bare = converted(tmp_path / "set", tmp_path / "bare")
    copy = converted(bare, tmp_path / "copy", profile="raw")
    plant.write(licence := tmp_path / "set/LICENSE")
    converted(tmp_path / "set", store := tmp_path / "store")
    licence.unlink()
    for source, profile in ((tmp_path / "set", "seek"), (copy, "raw")):
        episode = converted(source, store, overwrite=True, profile=profile)[1]
        assert episode.metadata["profile"] == profile and episode.side_files["LICENSE"] == plant.MARK
    shutil.rmtree(tmp_path / "set")
    lerobot_datasets.dataset(tmp_path / "set", "v3.0", (3, 3))
    assert "LICENSE" not in converted(tmp_path / "set", store, overwrite=True)[1].side_files


def test_an_episode_of_the_first_release_is_skipped_and_gains_them_by_repair(tmp_path):
    golden = REPOSITORY / "tests/golden/misread"
    store, (source,) = shutil.copytree(golden / "store", tmp_path / "store"), golden.rglob("episode_sound")
    pictures, (name,) = files_of(store / "arrays.zarr"), epireel.convert(source, store, workers=1).skipped
    output = command("verify", store, "--against", source)
    assert not epireel.open(store)[name].side_files and "--repair" in output and SAFE not in output
    assert epireel.convert(source, store, repair=True, workers=1).skipped == [name]
    assert epireel.open(store)[name].side_files["session_meta.json"] == (source / "session_meta.json").read_bytes()
    assert SAFE in command("verify", store, "--against", source) and files_of(store / "arrays.zarr") == pictures


def test_the_first_release_has_no_cause_to_refuse_or_delete_them(pair):
    """It sweeps three folders, wants all of `files` in them, and refuses what `requires` names."""
    for episode in epireel.open(pair[1]):
        record = episode.metadata
        assert {path.partition("/")[0] for path in record["side_files"]} == {"side_files"} and not record["requires"]
        assert {path.partition("/")[0] for path in record["files"]} <= {"arrays.zarr", "tables", "signals"}


@pytest.mark.parametrize("pattern", ["shared.*", "*episode_1-*"])
@pytest.mark.parametrize("damage", [Path.unlink, plant.append])
def test_damage_is_found_and_repaired(pattern, damage, pair, tmp_path):
    source, store = pair
    damage(archive := next((store / "side_files").glob(pattern)))
    output = command("verify", store, status=1)
    assert str(archive) in output and "1 problem." in output
    with pytest.raises(epireel.StoreError, match="--repair"):
        dict(epireel.open(store)[1].side_files)
    assert str(archive) in refusal(store, tmp_path / "copy")
    converted(source, store, repair=True)
    assert SAFE in command("verify", store, "--against", source) and len(members(store)) == 4


def test_what_an_unreadable_record_may_name_stays(pair):
    store = pair[1]
    record = store / epireel.open(store).catalog["record"][2].as_py()
    sound = record.read_bytes()
    plant.append(record)
    epireel.remove(epireel.open(store)[:2])
    record.write_bytes(sound)
    assert members(store) == ["episode.hdf5.wrapper", INDEX] and "No problems" in command("verify", store)


def test_what_is_over_the_limit_converts_and_is_listed(tmp_path):
    plant.write_lerobot(tmp_path)
    with (tmp_path / "set/meta/stats.json").open("wb") as file:
        file.truncate((64 << 20) + 1)
    os.mkfifo(tmp_path / "set/meta/pipe.json")
    assert "not kept byte for byte: meta/pipe.json, meta/stats.json" in command(
        "convert", tmp_path / "set", "--out", tmp_path / "store", "--workers", 1
    )
    output = command("verify", tmp_path / "store", "--against", tmp_path / "set")
    assert "meta/stats.json\n" in output and "meta/pipe.json\n" in output and SAFE not in output


@pytest.mark.parametrize(("name", "salvage"), [("session_meta.json", True), ("gone-rgb-timestamp.npy", False)])
def test_a_file_that_need_not_be_read_is_not_refused_for_its_size(name, salvage, tmp_path, monkeypatch):
    plant.write_karma(tmp_path / "in")
    plant.write(tmp_path / "in" / plant.EPISODE / name, bytes(10_001))
    monkeypatch.setattr(limits, "JSON_BYTES", 10_000)
    monkeypatch.setattr(limits, "TIMES_BYTES", 10_000)
    assert name in converted(tmp_path / "in", tmp_path / "store", salvage=salvage)[0].metadata["not_kept"]


def test_an_episode_keeps_only_so_many(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILES", 2)
    plant.write_lerobot(tmp_path)
    assert "an episode keeps 2" in command("convert", tmp_path / "set", "--out", tmp_path / "store", "--workers", 1)
    assert "meta/episodes/chunk-000/file-000.parquet\n" in command(
        "verify", tmp_path / "store", "--against", tmp_path / "set"
    )
