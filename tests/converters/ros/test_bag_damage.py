"""Killed recorders, damage, limits, and a seeded fuzz of each parser."""

import shutil
import signal
import subprocess
import sys
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest
import zstandard
from mcap.writer import CompressionType

from epireel.converters.api import SourceError, VideoPackets, limits
from epireel.converters.formats.paths import locate
from epireel.converters.ros import images
from epireel.converters.ros.decoders import UndecodableError, decoder_for
from epireel.converters.ros.describe import Listing, describe
from epireel.converters.ros.sample import STORE, joint_message
from epireel.converters.ros.source import Ros
from epireel.converters.ros.storage import Connection
from support import bags
from support.bags import at, numbers_in, session, write
from support.commands import command, converted, refusal
from support.fuzzing import mutations, outcomes

JOINT_STATE = "sensor_msgs/msg/JointState"
KILLED = """
import os, sqlite3, sys
database = sqlite3.connect(sys.argv[1])
database.execute("PRAGMA journal_mode = WAL")
database.execute("ATTACH ? AS whole", sys.argv[2:])
database.execute("INSERT INTO messages SELECT * FROM whole.messages WHERE id > (SELECT max(id) FROM messages)")
database.commit()
os.kill(os.getpid(), 9)
"""


def small_chunks(path, messages, **options):
    kinds = {topic: each.__msgtype__ for topic, _, each in messages}
    channels = {t: ("cdr", name, "ros2msg", STORE.generate_msgdef(name, 2)[0].encode()) for t, name in kinds.items()}
    ordered = sorted(messages, key=lambda each: each[1])
    data = [(topic, logged, STORE.serialize_cdr(each, kinds[topic])) for topic, logged, each in ordered]
    return bags.write_mcap(path.with_suffix(".mcap"), channels, data, chunk_size=4000, **options)


def lone_file(path, kind, frames):
    if kind == "mcap":
        return small_chunks(path, list(session(frames)))
    if kind == "mcap-plain":
        return small_chunks(path, list(session(frames)), compression=CompressionType.NONE, enable_crcs=False)
    written = write(path, session(frames), kind)
    return written if written.is_file() else next(written.glob("*.db3*"))


@pytest.mark.parametrize("kind", bags.kinds("bag", "bag-lz4", "db3", "mcap", light=["bag"]))
def test_a_bag_that_is_cut_off_costs_only_itself_and_salvage_keeps_its_start(kind, tmp_path):
    data, suffix = (whole := lone_file(tmp_path / "made" / "whole", kind, 30)).read_bytes(), whole.suffix
    if suffix == ".bag":  # as a recorder leaves it, which fills in the index's place last
        place = data.index(b"index_pos=") + 10
        data, suffix = data[:place] + bytes(8) + data[place + 8 :], ".bag.active"
    (source := tmp_path / "src").mkdir()
    (cut := source / f"cut{suffix}").write_bytes(data[: len(data) * 2 // 3])
    shutil.copy(whole, source)
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr("epireel.converters.pipeline.fingerprint._RECENT_S", 0)
        cause = refusal(source, tmp_path / "store")
        assert str(cut) in cause and "--salvage" in cause and "whole" not in cause
        output = command("convert", source, "--out", tmp_path / "store", "--salvage", "--workers", 1)
        store = converted(source, tmp_path / "store")
    assert "Salvaged" in output and "no effect" not in output and len(store) == 2
    shown = numbers_in(store["ros/cut"]["top_compressed"][:])
    assert 10 < len(shown) < 30 and shown == list(range(len(shown)))


@pytest.mark.heavy
def test_the_messages_in_the_log_of_a_killed_database_are_read_and_its_files_stay_as_they_are(tmp_path):
    whole, short = lone_file(tmp_path / "whole", "db3", 6), lone_file(tmp_path / "short", "db3", 2)
    assert subprocess.run([sys.executable, "-c", KILLED, short, whole]).returncode == -signal.SIGKILL
    before = {path: path.read_bytes() for path in short.parent.iterdir()}
    assert numbers_in(converted(short, tmp_path / "store")[0]["top_compressed"][:]) == list(range(6))
    assert "No problems" in command("verify", tmp_path / "store", "--against", short)
    assert before == {path: path.read_bytes() for path in short.parent.iterdir()}


def test_a_message_that_does_not_fit_its_type_is_damage(tmp_path):
    good = bytes(STORE.serialize_cdr(joint_message(0, {"a": 1}), JOINT_STATE))
    messages = [("/j", at(10 * n), good[:-9] if n == 1 else good) for n in range(3)]
    source = bags.write_mcap(tmp_path / "run.mcap", {"/j": ("cdr", JOINT_STATE, "ros2msg", b"")}, messages)
    assert f"{source} is damaged: 1 of the 3 messages of /j" in refusal(source, tmp_path / "store")
    assert len(converted(source, tmp_path / "store", salvage=True)[0]) == 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs", "LFS"),
        (b"text", "is not a ROS 1 bag"),
        (b"#ROSBAG V1.2\n", "2.0"),
    ],
)
def test_a_file_that_is_no_bag_is_named(content, cause, tmp_path):
    (path := tmp_path / "run.bag").write_bytes(content)
    assert cause in (message := refusal(path, tmp_path / "store")) and str(path) in message


@pytest.mark.parametrize("text", ["string[999999999] many", "lab/Loop again", "lab/Other other", "%"])
def test_a_definition_that_cannot_be_used_is_refused_at_once(text):
    with pytest.raises(UndecodableError, match="lab/msg/"):
        decoder_for(Connection("/t", "lab/Loop", "cdr", "ros2msg", text.encode()), b"")


def test_limits(tmp_path, monkeypatch):
    source = write(tmp_path / "run", session(2))
    for name, most in {"BAG_TOPICS": 2, "BAG_RECORDS": 9, "ROWS": 9}.items():
        with monkeypatch.context() as patched:
            patched.setattr(limits, name, most)
            assert "limit" in refusal(source, tmp_path / "store")
    (bomb := tmp_path / "bomb.db3.zstd").write_bytes(zstandard.compress(bytes(9 << 20)))
    monkeypatch.setattr(limits, "MCAP_CHUNK_BYTES", 1 << 20)
    assert "times its size" in refusal(bomb, tmp_path / "store")


@pytest.mark.parametrize("kind", ["bag-lz4", "db3", "mcap"])
@pytest.mark.heavy
def test_pictures_are_never_all_in_memory(kind, tmp_path):
    frames = [("/top", at(n), bags.raw(at(n), bags.picture(n % 50, (240, 320)), "rgb8")) for n in range(100)]
    path = small_chunks(tmp_path / "run", frames) if kind == "mcap" else write(tmp_path / "run", frames, kind)
    tracemalloc.start()
    try:
        spec = describe(Listing("run", ("0",)), False, {"0": path if path.is_file() else path / "run.db3"})
        assert sum(1 for _ in spec.streams["top"].pictures.decode(np.arange(100))) == 100
        assert tracemalloc.get_traced_memory()[1] < 100 * 240 * 320 * 3 / 4
    finally:
        tracemalloc.stop()


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["bag", "bag-bz2", "db3", "db3-file", "mcap", "mcap-plain"])
def test_fuzzed_bags(kind, tmp_path):
    path, salvage = lone_file(tmp_path / "run", kind, 3), False
    original = path.read_bytes()

    def parse(data):
        nonlocal salvage
        path.write_bytes(data)
        try:
            spec = describe(Listing(str(path), ("0",)), salvage := not salvage, {"0": path})
            for stream in spec.streams.values():
                list(stream.pictures.decode(np.unique(stream.rows)))
        except SourceError as error:
            assert str(path) in str(error)
            raise

    assert outcomes(parse, mutations(original, 100), SourceError) == {True, False}


@pytest.mark.heavy
def test_fuzzed_metadata(tmp_path):
    folder = write(tmp_path / "run", [("/t", at(0), bags.floats([1]))])
    path = folder / "metadata.yaml"

    def parse(data):
        path.write_bytes(data)
        (found,) = Ros().find(locate(folder))
        if faults := found.prepare({"salvage": False, "rows_from": ""}).describe.args[0].faults:
            raise SourceError(faults[0])

    assert outcomes(parse, mutations(path.read_bytes(), 100), SourceError) == {True, False}


def test_fuzzed_rvl():
    depth = np.random.default_rng(0).integers(0, 3, (9, 9), np.uint16) * 30_000
    assert np.array_equal(images.decode_rvl(memoryview(bags.rvl(depth)), 81), depth.ravel())
    inputs = map(memoryview, mutations(bags.rvl(depth), 500))
    assert outcomes(lambda data: images.decode_rvl(data, 81).reshape(9, 9), inputs, ValueError) == {True, False}


def test_fuzzed_picture_messages():
    def parse(name, data):
        decoder = decoder_for(Connection("/t", name, "cdr", "ros2msg", definitions[name]), data)
        with suppress(Exception):  # that of the library, which counts as damage
            decoded.append(decoder.decode(data))
        form = decoded and images.form_of(name in images.RAW_TYPES, decoder, message := decoded.pop())
        if form and form.packing in ("raw", "rvl"):
            shown = images.picture_of(form.encoding, images.samples_of(form, decoder, message))
            assert shown.shape[:2] == (form.height, form.width)

    depth, decoded = np.arange(16, dtype=np.uint16).reshape(4, 4), []
    packed = bytes(12) + np.uint32([4, 4]).tobytes() + bags.rvl(depth)
    valid = [bags.raw(0, depth, "bayer_rggb16", 3), bags.compressed(0, packed, "32FC1; compressedDepth rvl")]
    definitions = {each.__msgtype__: STORE.generate_msgdef(each.__msgtype__, 2)[0].encode() for each in valid}
    for each in valid:
        inputs = mutations(bytes(STORE.serialize_cdr(each, name := each.__msgtype__)), 300)
        assert True in outcomes(lambda data, name=name: parse(name, data), inputs, ValueError)


@pytest.mark.heavy
def test_fuzzed_video():
    packets = [data for _, data in bags.packets(7)]

    def parse(data):
        parts = data.split(b"CUT")
        VideoPackets("/video", "h264", len(parts), parts.__getitem__)

    assert outcomes(parse, mutations(b"CUT".join(packets[3:]), 200), SourceError) == {True, False}


def test_depth_that_does_not_decode_is_refused_and_with_salvage_spoils_its_row(tmp_path):
    whole = bytes(12) + np.uint32([4, 4]).tobytes() + bags.rvl(np.arange(1, 17, dtype=np.uint16))
    sent = [bags.compressed(at(n), whole[: -4 if n == 1 else None], "16UC1; compressedDepth rvl") for n in range(3)]
    source = write(tmp_path / "run", [("/depth", at(n), each) for n, each in enumerate(sent)])
    assert f"{source} is damaged at picture 1 of /depth" in refusal(source, tmp_path / "store")
    assert converted(source, tmp_path / "store", salvage=True)[0]["bad"].tolist() == [False, True, False]
    assert "No problems" in command("verify", tmp_path / "store", "--against", source)
