"""Input past the limits is refused under a cap on memory and time."""

import os
import re
import resource
import struct
import subprocess

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

import epireel
from epireel.converters.formats import mcap
from epireel.converters.karma import sample
from epireel.converters.ph2d.sample import padded_jpegs
from support.commands import EPIREEL
from support.lerobot_datasets import dataset, table_path
from support.recordings import NEW, age, karma_episode, numbered, ph2d_file, react_task, write_arm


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
    table = pa.table({"timestamp": pa.nulls(10_000_001, pa.int8())})
    pq.write_table(table, _react(root) / "meta" / NEW / "episode_000.parquet")


def _mcap_bomb(root):
    data = zstandard.compress(bytes(1 << 20)) * 5000
    chunk = struct.pack("<QQQII", 0, 0, 5000 << 20, 0, 4) + b"zstd" + struct.pack("<Q", len(data)) + data
    content = mcap.MAGIC + struct.pack("<BQ", 6, len(chunk)) + chunk + struct.pack("<BQ20x", 2, 20) + mcap.MAGIC
    (karma_episode(root) / "left.mcap").write_bytes(content)


def _deep_message(root):
    path = karma_episode(root) / "left.mcap"
    write_arm(path, "left", [0], lambda *_: {"joint_pos": "x" * 200_000}, use_chunking=False, enable_crcs=False)
    path.write_bytes(path.read_bytes().replace(b'"' + b"x" * 200_000 + b'"', b"[" * 100_001 + b"]" * 100_001))


def _sparse(path, size, start=b"{"):
    path.write_bytes(start)
    os.truncate(path, size)


def _react(root):
    return react_task(root, {f"{NEW}/episode_000": (20, {})})


def _endless_npy(root):
    np.lib.format.open_memmap(karma_episode(root) / "camera_top-rgb-timestamp.npy", "w+", np.float64, (10**9,))


def _repeated_text(path, nest=lambda texts: texts):
    """A small file in which 6,000 rows share one text of a megabyte."""
    texts = pa.DictionaryArray.from_arrays(np.zeros(6000, np.int32), ["x" * 10**6])
    pq.write_table(pa.table({"note": nest(texts)}), path, store_schema=False, compression="zstd")
    assert path.stat().st_size < 30_000


def _in_one_row(texts):
    return pa.ListArray.from_arrays([0, len(texts)], pa.StructArray.from_arrays([texts], ["text"]))


def _huge_message(root):
    write_arm(karma_episode(root) / "left.mcap", "left", [0], lambda *_: "x" * (17 << 20))


# The key is a pattern for the facts in the message: the file, and the limit or the size.
OVER_THE_LIMITS = {
    "segments.json.*MiB": lambda root: _sparse(_react(root) / "segments.json", 1 << 30),
    "meta.json.*limit": lambda root: _sparse(karma_episode(root) / "session_meta.json", 80 << 30),
    "info.json.*MiB": lambda root: _sparse(dataset(root) / "meta/info.json", 8 << 30),
    "episodes.jsonl.*MiB": lambda root: _sparse(dataset(root) / "meta/episodes.jsonl", 8 << 30),
    "timestamp.npy.*limit": _endless_npy,
    "episode_000.parquet.*4 GiB": lambda root: _repeated_text(_react(root) / "meta" / NEW / "episode_000.parquet"),
    "episode_000001.parquet.*4 GiB": lambda root: _repeated_text(table_path(dataset(root), 1), _in_one_row),
    "tasks.parquet.*4 GiB": lambda root: _repeated_text(dataset(root, "v3.0") / "meta/tasks.parquet"),
    "16x8208.*8192": _huge_video,
    "61680x61680": _huge_jpeg,
    "10,000,000,000 rows": _endless_hdf5,
    "10,000,001 rows": _endless_parquet,
    "left.mcap.*256 MiB": _mcap_bomb,
    "left.mcap.*16 MiB": _huge_message,
    "left.mcap.*64 levels": _deep_message,
    "meta.json.*64 levels": lambda root: (karma_episode(root) / "session_meta.json").write_text("[" * 10**6),
}


@pytest.mark.heavy
@pytest.mark.parametrize("cause", OVER_THE_LIMITS)
def test_past_a_limit_it_refuses_under_a_cap(tmp_path, cause):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (15, 15))

    OVER_THE_LIMITS[cause](tmp_path / "in")
    age(tmp_path / "in")
    arguments = [*EPIREEL, "convert", tmp_path / "in", "--out", tmp_path / "store"]
    done = subprocess.run(arguments, preexec_fn=cap, capture_output=True, text=True)
    assert done.returncode == 1 and re.search(cause, done.stderr) and "Traceback" not in done.stderr, done.stderr


def test_a_huge_range_of_rows_is_refused_before_it_is_listed(tmp_path):
    with epireel.writer(tmp_path / "store") as writer:
        writer.add("lab/run", fps=30, streams={"front": np.zeros((2, 8, 8, 3), np.uint8)}, state=np.zeros((2, 1)))
    stream = epireel.open(tmp_path / "store")[0]["front"]
    assert len(stream[range(-2, 2)]) == 4
    with pytest.raises(IndexError, match="row 2"):
        stream[range(-2, 10**15)]
