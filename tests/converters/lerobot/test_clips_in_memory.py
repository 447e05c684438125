"""The shortcuts of importing store the same as the long way."""

from contextlib import nullcontext

import av
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import epireel
from epireel.converters.formats import video_file
from epireel.converters.pipeline import job
from epireel.schema.video import remux
from support import lerobot_datasets as datasets
from support.commands import converted, python

CODINGS = {
    "H.264": (datasets.H264, 3),
    "AV1": (("libsvtav1", "yuv420p", {"g": "2", "preset": "12"}), 3),
    "B-frames": (("libx264", "yuv420p", {"crf": "18", "g": "6", "x264-params": "bframes=2:b-adapt=0"}), 0),
}


def checksums(store):
    return [(each.metadata["fingerprint"], [*each.metadata["files"].values()]) for each in store]


@pytest.mark.parametrize("name", CODINGS)
def test_a_clip_in_memory_gives_the_bytes_of_one_in_a_file(tmp_path, monkeypatch, name):
    coding, steady = CODINGS[name]
    root, used, chunk = datasets.dataset(tmp_path / "cubes", "v3.0", coding=coding), [], remux.SteadyClip.chunk
    with av.open(str(datasets.video_path(root))) as video:  # older releases of PyAV join clips in other ticks
        steady = steady if video.streams.video[0].time_base.denominator == 15360 else 0
    monkeypatch.setattr(remux.SteadyClip, "chunk", lambda *given: used.append(True) or chunk(*given))
    datasets.assert_numbered(quick := converted(root, tmp_path / "quick"))
    monkeypatch.setattr(job, "holding_clips", nullcontext)
    monkeypatch.setattr(video_file, "HELD_BYTES", 0)
    assert checksums(converted(root, tmp_path / "slow")) == checksums(quick) and len(used) == steady


def test_nanoseconds_in_the_episode_list_give_the_command_the_same_fingerprint(tmp_path):
    pytest.importorskip("pandas")
    root = datasets.dataset(tmp_path / "cubes", "v3.0")
    table = pq.read_table(path := root / f"meta/episodes/{datasets.FIRST}.parquet")
    datasets.write_table(path, table.append_column("began", pa.array([10**18 + 1] * 3, pa.timestamp("ns"))))
    python("from epireel.cli import main; main()", "convert", root, "--out", tmp_path / "command", "--workers", 1)
    assert checksums(epireel.open(tmp_path / "command")) == checksums(converted(root, tmp_path / "call"))


def test_the_command_trims_a_side_file_with_nanoseconds(tmp_path):
    pytest.importorskip("pandas")
    root, kind = datasets.dataset(tmp_path / "cubes", "v3.0"), pa.struct({"who": pa.string(), "at": pa.timestamp("ns")})
    notes = pa.array([{"who": f"note {number}", "at": 10**18 + 1} for number in range(3)], kind)
    pq.write_table(pa.table({"episode_index": [0, 1, 2], "note": notes}), root / "meta/notes.parquet")
    first = converted(root, tmp_path / "store")[0].id
    python(
        "from epireel.cli import main; main()",
        "convert",
        tmp_path / "store",
        "--out",
        tmp_path / "one",
        "--episodes",
        first,
    )
    kept = epireel.open(tmp_path / "one")[0].side_files["meta/notes.parquet"]
    assert pq.read_table(pa.BufferReader(kept))["episode_index"].to_pylist() == [0]
