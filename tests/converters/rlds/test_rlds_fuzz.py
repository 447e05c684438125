"""Each of RLDS's parsers either takes its input or refuses it with our own error, under a seeded fuzz."""

import json
import random
import zlib
from dataclasses import replace
from functools import partial

import numpy as np

from epireel.converters.api import SourceError, SourcePath
from epireel.converters.formats.parts import clearing_remembered
from epireel.converters.rlds.dataset import Dataset
from epireel.converters.rlds.describe import RECORD, Episode, describe
from epireel.converters.rlds.example import parse_example
from epireel.converters.rlds.features import parse_features
from epireel.converters.rlds.shards import Shard
from epireel.converters.writing.draft import make_draft
from support import rlds
from support.fuzzing import FACTOR, mutations, outcomes, with_odd_values
from support.rlds import image, sequence, tensor, text

BOTH = {True, False}
FEATURES = rlds.features_of(
    {
        "action": tensor("float32", -1),
        "is_last": tensor("bool"),
        "instruction": tensor("int32", 2),
        "depth": image("float32", 1),
        "packed": tensor("int16", -1, -1, encoding="zlib"),
        "words": sequence(tensor("string", 2)),
    },
    task=text(),
)
LISTS = {
    "steps/action": np.ones(6),
    "steps/is_last": np.array([0, 1]),
    "steps/instruction": np.array([97, 0, -1, 300]),
    "steps/depth": [rlds.encoded(np.ones((2, 2, 4), np.uint8))] * 2,
    "steps/packed/value": [zlib.compress(bytes(4)), zlib.compress(bytes(6))],
    "steps/packed/shape": np.array([1, 2, 3, 1]),
    "steps/words/ragged_flat_values": [b"a", b"b"],
    "steps/words/ragged_row_lengths_0": np.array([0, 1]),
    "task": [b"pick"],
}


def described(folder, features, data):
    (file := folder / "record").write_bytes(data)
    spec = describe(Episode("cubes", "train", False, parse_features(features, "features.json")), "it", {RECORD: file})
    make_draft(replace(spec, fps=5), "id", {"source": "rlds", "source_folder": "", "recording": "id"})


def test_fuzz_the_bytes_of_an_example(tmp_path):
    assert outcomes(partial(described, tmp_path, FEATURES), mutations(rlds.example(LISTS), 400), SourceError) == BOTH


def test_fuzz_the_lists_of_an_example(tmp_path):
    draw = random.Random(0)
    odd = [
        *LISTS.values(),
        [],
        [b""] * 2,
        np.zeros(0),
        np.zeros(0, int),
        np.array([2**31 - 1, 0] * 2),
        np.array([0, 0]),
    ]
    changed = (LISTS | {draw.choice(list(LISTS)): draw.choice(odd)} for _ in range(100 * FACTOR))
    assert outcomes(partial(described, tmp_path, FEATURES), map(rlds.example, changed), SourceError) == BOTH


def test_fuzz_the_features(tmp_path):
    read = partial(described, tmp_path, data=rlds.example(LISTS))
    inner = with_odd_values(FEATURES["featuresDict"]["features"]["steps"]["sequence"]["feature"]["featuresDict"], 100)
    nested = (rlds.group(steps=sequence({"featuresDict": each})) for each in inner)
    assert outcomes(read, [*with_odd_values(FEATURES, 50), *nested], SourceError) == BOTH


def test_fuzz_the_list_of_splits(tmp_path):
    rlds.write(tmp_path, FEATURES, {"train": [[LISTS], [LISTS]]})
    info = json.loads((tmp_path / "dataset_info.json").read_text())
    info["splits"][0]["filepathTemplate"] = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_INDEX}-of-{NUM_SHARDS}"
    folder = SourcePath(str(tmp_path)).listing()
    assert outcomes(partial(Dataset, folder), with_odd_values(info, 400), SourceError) == BOTH


def test_fuzz_a_shard_which_never_gives_a_wrong_record(tmp_path):
    records = [rlds.example({"number": np.full(20, number)}) for number in range(4)]
    file, out = tmp_path / "shard", tmp_path / "record"

    def cut(number):
        Shard(SourcePath(str(file)), len(records)).cut(number, out, lambda piece: None)
        assert out.read_bytes() == records[number]

    seen = set()
    for data in mutations(b"".join(map(rlds.record, records)), 100):
        file.write_bytes(data)
        with clearing_remembered():
            seen |= outcomes(cut, range(len(records)), SourceError)
    assert seen == BOTH


def test_numbers_that_are_not_packed_read_alike():
    floats = rlds.field(2, b"".join(b"\x0d" + np.float32(each).tobytes() for each in (1.5, -2)))
    integers = rlds.field(3, b"".join(b"\x08" + rlds.varint(each) for each in (-5, 300)))
    entries = (rlds.field(1, rlds.field(2, v) + rlds.field(1, k)) for k, v in ((b"f", floats), (b"i", integers)))
    lists = parse_example(rlds.field(1, b"".join(entries)))
    assert {key: values.tolist() for key, values in lists.items()} == {"f": [1.5, -2], "i": [-5, 300]}
