"""Input past the limits is refused under a cap on memory and time, and our parsers survive a seeded fuzz."""

import json
import random
import resource
import struct
import subprocess
import zlib
from contextlib import suppress

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

import epireel
from epireel.converters.formats import mcap, topics
from epireel.converters.karma import sample
from epireel.converters.ph2d.sample import padded_jpegs
from epireel.readers.replay import wire
from epireel.schema import catalog, jsontext, layout
from epireel.schema.record_file import decode_fields, encode_record, parse_record
from epireel.schema.video.decoder import Decoder
from epireel.schema.video.index import box_size, decode_index
from epireel.schema.video.packets import PacketFeed, packet_ranges
from support.commands import EPIREEL
from support.recordings import NEW, age, karma_episode, numbered, ph2d_file, react_task, write_arm

RUNS = 1500


def _huge_video(root):
    path = karma_episode(root) / "camera_top-images-rgb.mp4"
    sample.ENCODER.write(path, [np.zeros((16, 8208, 3), np.uint8)])


def _huge_jpeg(root):
    rows = padded_jpegs(map(numbered, range(20)))
    place = rows[0].tobytes().index(b"\xff\xc0") + 5
    rows[:, place : place + 4] = 0xF0
    ph2d_file(root, datasets={"observation.image.left": rows})


def _endless_hdf5(root):
    (root / "folder").mkdir(parents=True)
    with h5py.File(root / "folder" / "processed_episode_0.hdf5", "w") as file:
        file.create_dataset("observation.image.left", (10**10, 5000), np.uint8, chunks=(1, 5000))


def _endless_parquet(root):
    task = react_task(root, {f"{NEW}/episode_000": (20, {})})
    pq.write_table(
        pa.table({"timestamp": pa.nulls(10_000_001, pa.int8())}), task / "meta" / NEW / "episode_000.parquet"
    )


def _mcap_bomb(root):
    data = zstandard.compress(bytes(1 << 20)) * 5000
    chunk = struct.pack("<QQQII", 0, 0, 5000 << 20, 0, 4) + b"zstd" + struct.pack("<Q", len(data)) + data
    content = mcap.MAGIC + struct.pack("<BQ", 6, len(chunk)) + chunk + struct.pack("<BQ20x", 2, 20) + mcap.MAGIC
    (karma_episode(root) / "left.mcap").write_bytes(content)


def _deep_message(root):
    path = karma_episode(root) / "left.mcap"
    write_arm(path, "left", [0], lambda *_: {"joint_pos": "x" * 200_000}, use_chunking=False, enable_crcs=False)
    path.write_bytes(path.read_bytes().replace(b'"' + b"x" * 200_000 + b'"', b"[" * 100_001 + b"]" * 100_001))


OVER_THE_LIMITS = {
    "8192 pixels a side": _huge_video,
    "61680x61680 pictures": _huge_jpeg,
    "10,000,000,000 rows": _endless_hdf5,
    "10,000,001 rows": _endless_parquet,
    "256 MiB a chunk": _mcap_bomb,
    "16 MiB a message": lambda root: write_arm(
        karma_episode(root) / "left.mcap", "left", [0], lambda *_: "x" * (17 << 20)
    ),
    "valid JSON object: it nests deeper": _deep_message,
    "valid JSON: it nests deeper": lambda root: (karma_episode(root) / "session_meta.json").write_text("[" * 10**6),
}


@pytest.mark.heavy
@pytest.mark.parametrize("cause", OVER_THE_LIMITS)
def test_past_a_limit_it_refuses_under_a_cap(tmp_path, cause):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (15, 15))

    OVER_THE_LIMITS[cause](tmp_path / "in")
    age(tmp_path / "in")
    arguments = [*EPIREEL, "convert", tmp_path / "in", "--out", tmp_path / "store"]
    done = subprocess.run(arguments, preexec_fn=cap, capture_output=True, text=True)
    assert done.returncode == 1 and cause in done.stderr and "Traceback" not in done.stderr, done.stderr


def mutations(data, runs=RUNS):
    draw = random.Random(0)
    for _ in range(runs):
        changed = bytearray(data)
        for _ in range(draw.choice([1, 1, 2, 8])):
            place, length = draw.randrange(len(changed) + 1), draw.choice([0, 1, 1, 1, 4, 8, 200])
            new = draw.choice([draw.randbytes(length), b"\xff" * length, bytes(length), b"", draw.randbytes(1)])
            changed[place : place + length] = new
        yield bytes(changed)


def outcomes(parse, inputs, error):
    """Whether each input was taken. Any other exception than `error` fails the test."""
    taken = []
    for data in inputs:
        taken.append(False)
        with suppress(error):
            parse(data)
            taken[-1] = True
    return set(taken)


def test_fuzz_the_chunk_index(store, store_path):
    chunk = (store_path / store[-1].metadata["arrays"] / "view_left" / "c.0.0.0.0").read_bytes()
    box = chunk[-box_size(chunk) :]

    def boxed(content):  # with a right checksum, so that the fuzz gets past it
        payload = zlib.compress(content)
        size = len(payload) + 24
        return struct.pack(">I", size) + box[4:8] + payload + struct.pack("<II", size, zlib.crc32(payload)) + box[-8:]

    def read(data):
        index = decode_index(data)
        feed = PacketFeed(index, packet_ranges(index, index.rows[[0, -1]]), lambda start, stop: chunk[start:stop])
        Decoder(index.coding).picture(index, int(index.rows[0]), feed)

    inputs = [*mutations(box, 300), *map(boxed, mutations(zlib.decompress(box[8:-16])))]
    assert outcomes(read, inputs, epireel.StoreError) == {True, False}


def test_fuzz_the_record(store, store_path):
    data = (store_path / store.catalog["record"][-1].as_py()).read_bytes()
    draw, oddities = random.Random(0), [None, -1, 2**70, 1.5, "", "../x", [], {}, [[5, 1]], {"a": []}, True]

    def signed(body):
        return b'{"checksum":"' + layout.checksum(body).encode() + b'",' + body

    def with_an_odd_value():
        fields = place = decode_fields(data, "")
        while True:
            key = draw.choice(list(place) if isinstance(place, dict) else range(len(place)))
            if not place[key] or not isinstance(place[key], dict | list) or draw.random() < 0.3:
                place[key] = draw.choice(oddities)
                return encode_record(fields)
            place = place[key]

    def read(data):
        row = catalog.row_of(parse_record(decode_fields(data, "record"), "record"), "path")
        catalog.updated(catalog.SCHEMA.empty_table(), [row])

    inputs = [
        *mutations(data, 200),
        *map(signed, mutations(data[79:], 600)),
        *(with_an_odd_value() for _ in range(600)),
    ]
    assert outcomes(read, inputs, epireel.StoreError) == {True, False}


def test_fuzz_wire_messages():
    message = wire.pack({"actions": np.ones((2, 3), np.float32), "n": np.int8(3), "timing": {"ms": [1.5, "x", None]}})
    assert outcomes(lambda data: wire.unpack(data, strict=True), mutations(message, 10 * RUNS), wire.WireError) == {
        True,
        False,
    }
    assert outcomes(
        wire.unpack, [b"\x91" * 100_000, b"\x81\xa1a" * 200 + b"\x01", b"\xdd\xff\xff\xff\xff"], wire.WireError
    ) == {False}


def test_fuzz_mcap(tmp_path):
    write_arm(path := tmp_path / "left.mcap", "left", [0, 0.1, 0.2], use_chunking=False)

    def read(data):
        path.write_bytes(data)
        topics.McapFile(path).topics(lambda topic: True)

    assert outcomes(read, mutations(path.read_bytes()), epireel.SourceError) == {True, False}


def test_fuzz_edited_json_agrees_with_the_standard_parser():
    text = json.dumps({"a": [1, 2.5, {"b": 'x // "y", ] /*'}], "c": None}).encode()
    for data in mutations(text, 3 * RUNS):
        try:
            expected = [json.loads(data)]
        except ValueError:
            outcomes(jsontext.load_edited, [data], ValueError)
        else:
            assert jsontext.load_edited(data) == expected
