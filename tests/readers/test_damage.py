"""Damage is named, and never served as data."""

import re
import shutil
from unittest import mock

import numpy as np
import pytest
import zarr

import epireel
from epireel.readers.store import LeftOutWarning
from epireel.schema import snapshot
from epireel.schema.record_file import decode_fields, encode_record
from support.commands import command, converted, files_of, refusal
from support.history import assert_tidy
from support.recordings import number_of, ph2d_file

KARMA = "karma/20260602/episode_102000_0a1b2c3e"


def alter(path, place):
    data = bytearray(path.read_bytes())
    data[place] ^= 1
    path.write_bytes(data)


HARMS = {
    "missing": lambda path, other: path.unlink(),
    "empty": lambda path, other: path.write_bytes(b""),
    "cut off": lambda path, other: path.write_bytes(path.read_bytes()[:-1]),
    "zeroed": lambda path, other: path.write_bytes(bytes(path.stat().st_size)),
    "altered early": lambda path, other: alter(path, 600),
    "swapped": lambda path, other: shutil.copyfile(other, path),
}


@pytest.fixture(scope="module", params=["exact", "seek", "raw"])
def intact(request, recordings, tmp_path_factory):
    path = tmp_path_factory.mktemp("intact") / "store"
    converted(recordings / "recordings_fail", path, profile=request.param, align="index")
    return path


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("part", ["chunk", "table", "signal", "record"])
def test_damage_raises_with_the_episode_and_the_file(intact, tmp_path, harm, part):
    path = shutil.copytree(intact, tmp_path / "store")
    other, row = epireel.open(path).catalog.to_pylist()
    signals = epireel.open(path)[KARMA].metadata["signals"]
    file, twin, read = {
        "chunk": (
            f"{row['arrays']}/camera_top/c.0.0.0.0",
            f"{row['arrays']}/camera_left/c.0.0.0.0",
            lambda e: e["camera_top"][:],
        ),
        "table": (row["table"], other["table"], lambda e: e["state"]),
        "signal": (signals["left_joint_state"], signals["right_joint_state"], lambda e: e.signals["left_joint_state"]),
        "record": (row["record"], other["record"], lambda e: e["camera_top"][0]),
    }[part]
    HARMS[harm](path / file, path / twin)
    store = epireel.open(path)
    with pytest.raises(epireel.StoreError, match=f"{KARMA}: {re.escape(str(path / file))}.*--repair"):
        read(store[KARMA])
    assert number_of(store[0]["camera_top"][:60]) == list(range(60)) and len(store[0]["state"]) == 296


def test_any_altered_byte_of_a_chunk_raises_or_leaves_the_pixels_right(intact, tmp_path):
    path = shutil.copytree(intact, tmp_path / "store")
    expected = epireel.open(path)[KARMA]["camera_top"][:]
    chunk = path / epireel.open(path)[KARMA].metadata["arrays"] / "camera_top" / "c.0.0.0.0"
    size, raised = chunk.stat().st_size, 0
    for place in [*range(0, size, size // 60), *range(size - 1500, size, 37)]:
        alter(chunk, place)
        try:
            assert np.array_equal(epireel.open(path)[KARMA]["camera_top"][:], expected)
        except epireel.StoreError:
            raised += 1
        alter(chunk, place)
    assert raised > 50


@pytest.mark.parametrize("harm", ["missing", "cut off", "altered early"])
def test_plain_zarr_raises_too(own_store, harm):
    array = own_store / epireel.open(own_store)[KARMA].metadata["arrays"] / "camera_top"
    HARMS[harm](array / "c.0.0.0.0", None)
    with pytest.raises(epireel.StoreError, match=r"camera_top/c\.0\.0\.0\.0"):
        zarr.open_array(array, mode="r")[:]


@pytest.mark.parametrize("harm", ["missing", "cut off", "altered early", "stale", "marker lost", "marker garbled"])
def test_the_records_make_up_for_the_catalog_without_any_write(recordings, own_store, harm):
    stale = (own_store / "episodes.parquet").read_bytes()
    epireel.label(own_store, episodes=KARMA, outcome="failure")
    expected = epireel.open(own_store).catalog.to_pylist()
    if harm == "stale":
        (own_store / "episodes.parquet").write_bytes(stale)
    elif harm.startswith("marker"):
        HARMS["missing" if harm == "marker lost" else "zeroed"](own_store / "epireel.json", None)
    else:
        HARMS[harm](own_store / "episodes.parquet", None)
    before = files_of(own_store)
    assert epireel.open(own_store).catalog.to_pylist() == expected and files_of(own_store) == before
    converted(recordings, own_store)
    shutil.rmtree(own_store / "records")  # so that only a whole catalog can answer
    assert epireel.open(own_store).catalog.to_pylist() == expected


def test_opening_counting_and_adding_do_not_read_every_record(own_store, tmp_path, monkeypatch):
    reads, real = [], snapshot.decode_fields
    monkeypatch.setattr(snapshot, "decode_fields", lambda data, where: reads.append(where) or real(data, where))
    assert len(converted(ph2d_file(tmp_path / "in", "new", number=9), own_store)) == 7
    for folder in ("records", "tables", "arrays.zarr"):
        shutil.rmtree(own_store / folder)
    assert len(epireel.open(own_store).select(source="react", has="depth_left").windows(16)) == 16 and not reads


def test_repair_converts_the_damaged_with_their_recorded_options_and_labels(recordings, intact, tmp_path):
    path = shutil.copytree(intact, tmp_path / "store")
    epireel.label(path, outcome="failure", bad=(3, 6), reason="blur")
    expected = [
        (e.metadata["options"], e.metadata["labels"]["marks"], e["camera_left"][:], e["bad"])
        for e in epireel.open(path)
    ]
    first, second = epireel.open(path).catalog.to_pylist()
    alter(path / first["table"], 100)
    (path / second["record"]).write_text("{")
    assert "no SRC has its recording" in refusal(recordings / "recordings_fail" / KARMA[6:], path, repair=True)
    assert "1 converted, 1 skipped" in command(
        "convert", recordings / "recordings_fail", "--out", path, "--repair", "--overwrite"
    )
    store = epireel.open(path).select(outcome="failure")
    np.testing.assert_equal(
        [(e.metadata["options"], e.metadata["labels"]["marks"], e["camera_left"][:], e["bad"]) for e in store], expected
    )
    assert_tidy(path)


def test_an_unreadable_record_is_announced_and_its_data_is_never_swept(recordings, own_store, tmp_path):
    row = epireel.open(own_store).select(episodes=KARMA).catalog.to_pylist()[0]
    alter(own_store / row["record"], 300)
    (own_store / "episodes.parquet").unlink()
    epireel.convert(ph2d_file(tmp_path / "in", "new"), own_store)
    with pytest.warns(LeftOutWarning):
        store = epireel.open(own_store)
    with pytest.raises(epireel.StoreError, match="checksum"):
        store[KARMA]
    assert len(store) == 6 and (own_store / row["table"]).exists()
    assert "labels and options are lost" in refusal(recordings, own_store, repair=True)
    assert len(converted(recordings, own_store, overwrite=True)) == 7 and not (own_store / row["table"]).exists()


def _rewrite_record(store, **changes):
    path = store / epireel.open(store).select(episodes=KARMA).catalog["record"][0].as_py()
    path.write_bytes(encode_record(decode_fields(path.read_bytes(), "") | changes))


def test_unknown_fields_are_ignored_and_kept(own_store):
    _rewrite_record(own_store, from_the_future={"a": 1})
    epireel.label(own_store, episodes=KARMA, bad=(0, 1), reason="x")
    path = own_store / epireel.open(own_store).select(episodes=KARMA).catalog["record"][0].as_py()
    assert b'"from_the_future":{"a":1}' in path.read_bytes()


@pytest.mark.parametrize(
    ("changes", "cause"), [({"requires": ["holograms"]}, "holograms.*Upgrade"), ({"table": "../x"}, "not the name")]
)
def test_a_record_that_cannot_be_followed_refuses_that_episode_alone(own_store, changes, cause):
    _rewrite_record(own_store, **changes)
    store = epireel.open(own_store)
    with pytest.raises(epireel.StoreError, match=cause):
        store[KARMA]["state"]
    assert len(store[0]["state"]) == 296


def test_a_newer_writers_episode_is_left_out_up_front_and_survives_our_writes(own_store, tmp_path):
    _rewrite_record(own_store, requires=["holograms"])
    (own_store / "episodes.parquet").unlink()
    with mock.patch("epireel.schema.record_file.UNDERSTOOD_REQUIREMENTS", {"holograms"}):
        epireel.label(own_store, task="by a newer writer")
    epireel.convert(ph2d_file(tmp_path / "in", "new"), own_store)
    with pytest.warns(UserWarning, match="holograms"):
        assert len(epireel.open(own_store)) == 6
    with mock.patch("epireel.schema.record_file.UNDERSTOOD_REQUIREMENTS", {"holograms"}):
        assert len(epireel.open(own_store)[KARMA]["state"]) == 60


def test_repair_of_a_record_keeps_the_label_over_the_converts_own(tmp_path):
    source, path = ph2d_file(tmp_path / "in"), tmp_path / "store"
    converted(source, path, outcome="failure")
    epireel.label(path, outcome="partial")
    next((path / "records").iterdir()).write_text("{")
    for _ in range(2):
        assert converted(source, path, outcome="failure", repair=True).catalog["outcome"].to_pylist() == ["partial"]


def test_a_store_made_anew_in_the_same_place_is_not_read_under_the_old_mask(recordings, own_store):
    old = epireel.open(own_store)
    shutil.rmtree(own_store)
    converted(recordings / "recordings_fail", own_store, align="index")
    with pytest.raises(epireel.StoreError, match="replaced"):
        old[KARMA]["camera_left"][0]
