"""What MCAP and JSON allow, and karma's own files do not show."""

import json
import struct
import zlib

import lz4.frame
import pytest
import zstandard

import epireel
from epireel.converters.api import McapFile
from epireel.converters.formats.mcap import MAGIC
from epireel.converters.karma.sample import write_mcap
from support.commands import command, converted
from support.recordings import arm_message, karma_episode, write_arm


def values_in(path):
    (topic,), _ = McapFile(path).topics(lambda topic: True)
    return topic.values.to_pylist()


def record(opcode, content):
    return struct.pack("<BQ", opcode, len(content)) + content


def text(value):
    return struct.pack("<I", len(value)) + value


@pytest.mark.parametrize("compression", [b"", b"zstd", b"lz4"])
@pytest.mark.pins
def test_fields_that_a_later_version_appends_are_skipped(tmp_path, compression):
    later = b"a later field"
    channel = record(4, struct.pack("<HH", 1, 0) + text(b"/arm") + text(b"json") + text(b"") + later)
    records = channel + b"".join(record(5, struct.pack("<HIQQ", 1, n, n, n) + b'{"n": %d}' % n) for n in range(3))
    packed = {b"": bytes, b"zstd": zstandard.compress, b"lz4": lz4.frame.compress}[compression](records)
    header = struct.pack("<QQQI", 0, 2, len(records), zlib.crc32(records)) + text(compression)
    chunk = record(6, header + struct.pack("<Q", len(packed)) + packed + later)
    ends = record(15, bytes(4) + later) + record(2, bytes(20))
    (path := tmp_path / "a.mcap").write_bytes(MAGIC + record(1, text(b"") + text(b"") + later) + chunk + ends + MAGIC)
    assert values_in(path) == [{"n": 0}, {"n": 1}, {"n": 2}]


@pytest.mark.parametrize(
    ("values", "is_text"),
    [
        ([1, 2**63 + 1, 2**64 - 1, None], False),
        ([[1, 2], [2**63 + 1, 0]], False),
        ([2**63 - 1, -(2**63)], False),
        ([1e300, 0.5, 1.78e18], False),
        ([-1, 2**63 + 1], True),
        ([0, 2**64 + 1], True),
        ([0, -(2**63) - 1], True),
        ([0.5, 2**53 + 1], True),
        ([[[0.5]], [[2**53 + 1]]], True),
    ],
)
@pytest.mark.pins
def test_no_integer_is_rounded(tmp_path, values, is_text):
    write_mcap(path := tmp_path / "a.mcap", (("/arm", n, {"id": value}) for n, value in enumerate(values)))
    assert [json.loads(row["id"]) if is_text else row["id"] for row in values_in(path)] == values


def test_a_time_that_int64_cannot_hold_is_refused(tmp_path):
    write_mcap(path := tmp_path / "a.mcap", [("/arm", 5, {"n": 0}), ("/arm", 2**63 + 5, {"n": 1})])
    with pytest.raises(epireel.SourceError, match="2262"):
        values_in(path)


def test_repair_fixes_a_signal_that_was_rounded(tmp_path, monkeypatch):
    folder = karma_episode(tmp_path / "in", seconds=0.5)
    write_arm(folder / "left.mcap", "left", [0, 0.5], lambda *place: arm_message(*place) | {"serial": 2**63 + 1})
    with monkeypatch.context() as rounding:
        rounding.setattr("epireel.converters.formats.mcap._may_be_rounded", lambda _: False)
        converted(folder, store := tmp_path / "store")
    assert "--repair" in command("verify", store, "--against", folder, status=1)
    assert converted(folder, store, repair=True)[0].signals["left_joint_state"]["serial"][0].as_py() == 2**63 + 1
    command("verify", store, "--against", folder)


def test_a_messages_own_times_get_names_that_are_free(tmp_path):
    folder, times = karma_episode(tmp_path / "in", seconds=0.5), {"timestamp_ns": 1, "raw_timestamp_ns": 2}
    write_arm(folder / "left.mcap", "left", [0, 0.5], lambda *place: arm_message(*place) | times)
    row = converted(folder, tmp_path / "store")[0].signals["left_joint_state"].to_pylist()[0]
    assert (row["raw_raw_timestamp_ns"], row["raw_timestamp_ns"]) == (1, 2)
    command("verify", tmp_path / "store", "--against", folder)
