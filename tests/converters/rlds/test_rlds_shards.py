"""Which episodes an RLDS folder gives, under which ids, when shards are absent, damaged or far away."""

import gzip
import json
from contextlib import suppress

import numpy as np
import pytest

import epireel
from support import rlds
from support.commands import command, python, refusal
from support.hub import REPOSITORY, hub_serving

FEATURES = rlds.features_of({"action": rlds.tensor("float32", 1), "padding": rlds.text()})


def episode(number, size=30):
    """Its action is its number."""
    return {"steps/action": np.array([number, number], float), "steps/padding": [bytes([number]) * size] * 2}


RECORD_BYTES = len(rlds.record(rlds.example(episode(0))))


def dataset(tmp_path, *lengths, size=30, version="1.0.0"):
    numbers = iter(range(sum(lengths)))
    shards = [[episode(next(numbers), size) for _ in range(length)] for length in lengths]
    folder = rlds.write(tmp_path / "cubes" / version, FEATURES, {"train": shards})
    return folder, sorted(folder.glob("*.tfrecord*"))


def convert(source, out):
    """The numbers of the episodes in the store, which must be those of their ids, and the causes of failures."""
    try:
        summary = epireel.convert(source, out, recorded_fps=5, workers=1, progress=False)
    except epireel.ConvertError as error:
        summary = error.summary
    numbers = []
    with suppress(epireel.StoreError):
        numbers = [int(each["action"][0, 0]) for each in epireel.open(out)]
        assert epireel.open(out).catalog["id"].to_pylist() == [f"rlds/cubes/train/episode_{n:06d}" for n in numbers]
    return numbers, list(summary.failed.values())


def change_info(folder, **members):
    info = json.loads((folder / "dataset_info.json").read_text())
    info["splits"][0] |= members
    (folder / "dataset_info.json").write_text(json.dumps(info))


def test_ids_stay_as_more_shards_arrive_and_a_second_run_opens_none(tmp_path, monkeypatch):
    folder, shards = dataset(tmp_path, 2, 1, 2, size=600)
    first = shards[0].rename(folder / f"{shards[0].name}_.gstmp")
    output = command("convert", folder, "--out", tmp_path / "store", "--recorded-fps", 5, "--workers", 1)
    assert "1 of the 3 shards of train are absent, with 2 of its 5 episodes" in output
    assert f"{first.name} is no shard" in output
    assert convert(shards[2], tmp_path / "one") == ([3, 4], [])
    assert "its record" not in command("verify", tmp_path / "one", "--against", shards[2])
    first.rename(shards[0])
    assert convert(folder.parent, tmp_path / "store") == ([0, 1, 2, 3, 4], [])
    monkeypatch.delattr("epireel.converters.api.SourcePath.open")
    assert len(epireel.convert(folder, tmp_path / "store", recorded_fps=5, workers=1, progress=False).skipped) == 5


@pytest.mark.parametrize(
    ("places", "length", "kept", "cause"),
    [
        ([RECORD_BYTES + 60], 1, [0, 2, 3, 4], "its checksum is wrong"),
        ([RECORD_BYTES], 1, [0, 2, 3, 4], "is lost"),
        ([0, 3 * RECORD_BYTES], 12, [1, 2, 4], "is lost"),
        ([RECORD_BYTES + 60], 2 * RECORD_BYTES - 20, [0, 4], ""),
        ([0, 3 * RECORD_BYTES], RECORD_BYTES + 1, [], "is lost"),  # record 2 is intact, but its number is unknown
        ([4 * RECORD_BYTES], 1, [0, 1, 2, 3], "is lost"),
    ],
)
def test_damage_costs_only_the_records_that_it_touches(tmp_path, places, length, kept, cause):
    folder, (shard,) = dataset(tmp_path, 5)
    intact, data = shard.read_bytes(), bytearray(shard.read_bytes())
    for place in places:
        data[place : place + length] = b"\xff" * length
    shard.write_bytes(data)
    numbers, causes = convert(folder, tmp_path / "store")
    assert numbers == kept and len(causes) == 5 - len(kept) and all(cause in e and shard.name in e for e in causes)
    shard.write_bytes(intact)
    assert convert(folder, tmp_path / "store") == ([0, 1, 2, 3, 4], [])


@pytest.mark.parametrize(
    ("change", "kept", "cause"),
    [
        (lambda data: data[:-3], [0, 2], "is cut off in record 1"),
        (lambda data: data[:RECORD_BYTES], [0, 2], "ends before record 1"),
        (lambda data: data + data, [0, 2], "has 4 records, but dataset_info.json lists 2"),
        (lambda data: b"", [2], "is empty"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", [2], "Git LFS pointer"),
        (gzip.compress, [2], "gzip"),
    ],
)
def test_a_shard_that_is_not_as_listed_fails_by_name(tmp_path, change, kept, cause):
    folder, shards = dataset(tmp_path, 2, 1)
    shards[0].write_bytes(change(shards[0].read_bytes()))
    numbers, causes = convert(folder, tmp_path / "store")
    assert numbers == kept and cause in causes[0] and shards[0].name in causes[0]


def test_verify_lists_what_else_a_shard_holds(tmp_path):
    folder, (shard,) = dataset(tmp_path, 2)
    shard.write_bytes(shard.read_bytes() + b"stray")
    assert convert(folder, tmp_path / "store") == ([0, 1], [])
    command("remove", tmp_path / "store", "--episodes", "*0", "--yes")
    assert f"{shard}: its record 0; its last 5 bytes" in command("verify", tmp_path / "store", "--against", folder)
    assert convert(folder, tmp_path / "store") == ([1], [])


@pytest.mark.parametrize("lengths", [None, ["3"], "no file"])
def test_records_are_counted_where_no_list_fits_the_shards(tmp_path, lengths):
    folder, shards = dataset(tmp_path, 1, 2)
    change_info(folder, shardLengths=lengths)
    if lengths == "no file":
        (folder / "dataset_info.json").unlink()
    assert convert(folder, tmp_path / "store") == ([0, 1, 2], [])
    shards[0].unlink()
    assert "shard 0 is absent" in refusal(folder, tmp_path / "other", recorded_fps=5)


def test_shards_are_found_by_their_template_and_not_mixed_with_an_earlier_build(tmp_path):
    folder, shards = dataset(tmp_path, 1, 1)
    (folder / "cubes-train.tfrecord-00000-of-00001").write_bytes(shards[1].read_bytes())
    assert convert(folder, tmp_path / "store") == ([0, 1], [])
    (folder / "train").mkdir()
    for number, shard in enumerate(shards):
        shard.rename(folder / "train" / f"data.tfrecord-{number:05d}")
    change_info(folder, filepathTemplate="{SPLIT}/data.{FILEFORMAT}-{SHARD_INDEX}")
    assert convert(folder, tmp_path / "other") == ([0, 1], [])


def test_the_newest_version_is_read(tmp_path):
    dataset(tmp_path, 1, version="0.9.0")
    dataset(tmp_path, 2, version="0.10.0")
    output = command("convert", tmp_path / "cubes", "--out", tmp_path / "store", "--recorded-fps", 5, "--workers", 1)
    assert "is read at version 0.10.0" in output and "2 converted" in output


def test_other_folders_are_left_alone_or_refused_with_the_cause(tmp_path):
    folder, (shard,) = dataset(tmp_path, 1)
    shard.rename(other := folder / shard.name.replace("tfrecord", "array_record"))
    assert f"{other.name} is in another format" in refusal(folder, tmp_path / "store")
    other.rename(shard)
    (folder / "features.json").write_text(json.dumps(rlds.group(label=rlds.tensor("int64"))))
    assert "No recording at or under" in refusal(folder, tmp_path / "store")
    (folder / "features.json").write_text(json.dumps(FEATURES).replace("float32", "Float32"))
    assert "steps/action has the dtype 'Float32'" in refusal(folder, tmp_path / "store")
    (folder / "features.json").unlink()
    assert "lacks features.json" in refusal(folder, tmp_path / "store")


@pytest.mark.heavy
def test_from_a_url_each_record_is_fetched_about_once(tmp_path):
    _, (shard,) = dataset(tmp_path / "hub", 16, size=500_000)
    code = "import epireel, sys; epireel.convert(*sys.argv[1:3], recorded_fps=5, workers=2, episodes=sys.argv[3])"
    with hub_serving(tmp_path / "hub") as hub:

        def fetched(episodes):
            hub.sent.clear()
            python(code, f"hf://datasets/{REPOSITORY}", tmp_path / "store", episodes, env=hub.environment(tmp_path))
            return hub.sent.get(f"cubes/1.0.0/{shard.name}", 0) / shard.stat().st_size

        assert 1 / 16 < fetched("*05") < 0.3
        assert 15 / 16 < fetched("*") < 1.25
        assert fetched("*") == 0
    assert convert(tmp_path / "hub", tmp_path / "store") == (list(range(16)), [])
