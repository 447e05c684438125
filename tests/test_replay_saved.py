"""What --save keeps, and reading it back."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import epireel
from epireel.readers.replay.saved import saved_actions
from support.servers import prefix_server
from support.shared import pack

FIRST, SECOND = "karma/20260602/episode_101500_0a1b2c3d", "karma/20260602/episode_102000_0a1b2c3e"


def in_turn(*replies):
    return lambda connection, request, recorder: pack(replies[len(recorder.requests) - 1])


def as_of_release_1(path, *rows):
    kinds = {"episode": pa.string(), "row": pa.int64(), "latency_ms": pa.float64()}
    kinds |= {"actions": pa.list_(pa.list_(pa.float32())), "reply": pa.string(), "reply_msgpack": pa.binary()}
    pq.write_table(pa.Table.from_pylist(list(rows), pa.schema(kinds | {"error": pa.string()})), path)
    return path


def listed(path):
    return {name: {row: chunk.tolist() for row, chunk in rows.items()} for name, rows in saved_actions(path).items()}


def test_saved_actions_gives_each_requests_row_and_chunk(store, tmp_path):
    answer = in_turn({"actions": np.array([[1, 2], [3, 4]])}, {}, {"actions": [5.5, 6, 7]}, {"error": "x"})
    with prefix_server(answer) as server, pytest.raises(epireel.ReplayError):
        epireel.replay(store[1:2], server.uri, stride=10, save=tmp_path / "r.parquet")
    assert listed(tmp_path / "r.parquet") == {SECOND: {0: [[1, 2], [3, 4]], 20: [[5.5, 6, 7]]}}


def test_saved_actions_reads_the_files_of_release_1_and_the_later_reply_counts(tmp_path):
    rows = [{"episode": "a/b", "row": row, "actions": [[value]]} for row, value in ((9, 1), (3, 2), (9, 3))]
    assert list(listed(as_of_release_1(tmp_path / "old", *rows))["a/b"].items()) == [(3, [[2]]), (9, [[3]])]


def test_saved_actions_refuses_other_files(tmp_path):
    (tmp_path / "text").write_text("episode,row\n")
    pq.write_table(pa.table({"episode": ["a"], "row": [0.5]}), tmp_path / "other")
    as_of_release_1(tmp_path / "ragged", {"episode": "a", "row": 0, "actions": [[1], [2, 3]]})
    as_of_release_1(tmp_path / "negative", {"episode": "a", "row": -1, "actions": [[1]]})
    whole = as_of_release_1(tmp_path / "torn", {"episode": "a", "row": 0, "actions": [[1]]}).read_bytes()
    (tmp_path / "torn").write_bytes(whole[:4] + bytes(40) + whole[44:])
    causes = {"absent": "No such file", "": "directory", "text": "Parquet", "other": "'row'", "torn": ""}
    for name, cause in (causes | {"ragged": "differ in length", "negative": "row -1"}).items():
        with pytest.raises(epireel.UsageError, match=f"{name} cannot be read as a file of .*{cause}"):
            saved_actions(tmp_path / name)
