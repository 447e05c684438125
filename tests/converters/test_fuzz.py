"""Each parser either takes its input or refuses it with our own error, under a seeded fuzz."""

import json
import random
import re
import shutil
import struct
import zlib
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import epireel
from epireel.converters.formats import mcap
from epireel.edits.request import parse_range
from epireel.export.link import LINK_FILE, read_link
from epireel.readers.conditions import meeting
from epireel.readers.replay import wire
from epireel.readers.store import as_store
from epireel.schema import catalog, jsontext, layout
from epireel.schema.conditions import parse_condition, parse_date
from epireel.schema.record_file import decode_fields, encode_record, parse_record
from epireel.schema.video.chunk import PacketFeed, box_size, decode_index, packet_ranges
from epireel.schema.video.decoder import Decoder
from support import lerobot_datasets as made
from support.commands import command
from support.fuzzing import RUNS, mutations, outcomes, with_odd_values
from support.recordings import write_arm

BOTH = {True, False}
"""Some inputs were accepted, and some refused."""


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
    assert outcomes(read, inputs, epireel.StoreError) == BOTH


def test_fuzz_the_record(store, store_path):
    data = (store_path / store.catalog["record"][-1].as_py()).read_bytes()

    def signed(body):
        return b'{"checksum":"' + layout.checksum(body).encode() + b'",' + body

    def read(data):
        row = catalog.row_of(parse_record(decode_fields(data, "record"), "record"), "path")
        catalog.updated(catalog.SCHEMA.empty_table(), [row])

    inputs = [
        *mutations(data, 200),
        *map(signed, mutations(data[79:], 600)),
        *map(encode_record, with_odd_values(decode_fields(data, ""), 600)),
    ]
    assert outcomes(read, inputs, epireel.StoreError) == BOTH


def test_fuzz_wire_messages():
    message = wire.pack({"actions": np.ones((2, 3), np.float32), "n": np.int8(3), "timing": {"ms": [1.5, "x", None]}})
    assert outcomes(lambda data: wire.unpack(data, strict=True), mutations(message, 10 * RUNS), wire.WireError) == BOTH
    too_deep_or_long = [b"\x91" * 100_000, b"\x81\xa1a" * 200 + b"\x01", b"\xdd\xff\xff\xff\xff"]
    assert outcomes(wire.unpack, too_deep_or_long, wire.WireError) == {False}


def test_fuzz_mcap(tmp_path):
    write_arm(path := tmp_path / "left.mcap", "left", [0, 0.1, 0.2], use_chunking=False)

    def read(data):
        path.write_bytes(data)
        mcap.McapFile(path).topics(lambda topic: True)

    assert outcomes(read, mutations(path.read_bytes()), epireel.SourceError) == BOTH


def test_fuzz_edited_json_agrees_with_the_standard_parser():
    text = json.dumps({"a": [1, 2.5, {"b": 'x // "y", ] /*'}], "c": None}).encode()
    for data in mutations(text, 3 * RUNS):
        try:
            expected = [json.loads(data)]
        except ValueError:
            outcomes(jsontext.load_lenient, [data], ValueError)
        else:
            assert jsontext.load_lenient(data) == expected


def texts(*valid):
    pieces = ["9" * 30, "-", ".", "s", ":", "=", "<", "nan", "1e999", "[", "\u0663", "\0", "/", " "]
    draw = random.Random(0)
    for text in valid:
        for changed in mutations(text.encode(), 150):
            place = draw.randrange(len(text))
            yield from (changed.decode(errors="surrogateescape"), text[:place] + draw.choice(pieces) + text[place:])


def test_fuzz_what_people_type(store):
    record = as_store(store).episode(0).record
    parsers = {
        parse_date: ["2026-06-02", "2 June 2026", "02.06.2026", "20260602"],
        lambda text: parse_range("bad", text).rows(record, lambda: store[0]["timestamp_ns"]): ["10:50", "4.5s:6s"],
        lambda text: meeting(as_store(store), [parse_condition(text)]): ["frames>100", "date<=2026-09", "id=r*"],
    }
    for parse, valid in parsers.items():
        assert outcomes(parse, texts(*valid), epireel.UsageError) == BOTH


def test_fuzz_saved_statistics_and_links(store, store_path, tmp_path):
    epireel.save_stats({"state": store[:2].stats("state", by="task")}, stats := tmp_path / "stats.json")
    command("export", store_path, "--where", "source=karma", "--lerobot", tmp_path / "link", "--link")
    for path, read in {
        stats: epireel.load_stats,
        tmp_path / "link" / LINK_FILE: lambda f: read_link(f.parents[1]),
    }.items():
        changed = (json.dumps(each).encode() for each in with_odd_values(json.loads(path.read_text()), 100))
        inputs = [path.read_bytes(), *mutations(path.read_bytes(), 100), *changed]
        assert (
            outcomes(lambda data, f=path, read=read: (f.write_bytes(data), read(f)), inputs, epireel.EpireelError)
            == BOTH
        )


def _lerobot(root, version):
    features = {"observation.images.side": {"dtype": "image", "shape": [16, 16, 3]}}
    pictures = {"observation.images.side": made.images(made.clip_of(0, 3, (16, 16)))}
    return made.dataset(root, version, (3, 3), lambda *_: pictures, features=features)


def _in_values(path):
    if path.suffix == ".parquet":
        for rows in with_odd_values(pq.read_table(path).to_pylist(), 60):
            with suppress(pa.ArrowException, OverflowError, TypeError, AttributeError):  # no table can hold it
                pq.write_table(pa.Table.from_pylist(rows), sink := pa.BufferOutputStream())
                yield bytes(sink.getvalue())
    else:
        for lines in with_odd_values([json.loads(line) for line in path.read_text().splitlines()], 60):
            yield "\n".join(map(json.dumps, lines)).encode()


def _in_bytes(path):
    return mutations(path.read_bytes(), 60)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("version", "name", "change"),
    [
        ("v2.1", "meta/info.json", _in_values),
        ("v2.1", "meta/episodes.jsonl", _in_values),
        ("v2.1", "meta/tasks.jsonl", _in_values),
        ("v2.1", "data/chunk-000/episode_000001.parquet", _in_bytes),
        ("v3.0", "meta/info.json", _in_values),
        ("v3.0", f"meta/episodes/{made.FIRST}.parquet", _in_values),
        ("v3.0", "meta/tasks.parquet", _in_bytes),
        ("v3.0", f"data/{made.FIRST}.parquet", _in_bytes),
        ("v3.0", f"videos/{made.CAMERA}/{made.FIRST}.mp4", _in_bytes),
    ],
)
def test_fuzz_a_lerobot_dataset(tmp_path, version, name, change):
    path = _lerobot(tmp_path / "in", version) / name

    def convert(data):
        path.write_bytes(data)
        shutil.rmtree(tmp_path / "store", ignore_errors=True)
        try:
            epireel.convert(tmp_path / "in", tmp_path / "store", workers=1, progress=False)
        except epireel.EpireelError as error:
            assert not re.search(r"[a-z]Error\b|Arrow[A-Z]", str(error)), "an unexpected exception was wrapped"
            raise

    assert outcomes(convert, [path.read_bytes(), *change(path)], epireel.EpireelError) == BOTH
