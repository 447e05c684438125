"""What --save keeps, and reading it back."""

import json
import subprocess
import threading
from contextlib import closing

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import epireel
from epireel.readers.replay.saved import SavedReplies
from epireel.readers.replay.steps import StepOptions
from support.commands import EPIREEL, command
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
    with closing(SavedReplies(path, StepOptions())) as saved:
        chunks = {name: {row: saved.chunk(each) for row, each in own.items()} for name, own in saved.requests.items()}
    return {
        name: {row: chunk.tolist() for row, chunk in own.items() if isinstance(chunk, np.ndarray)}
        for name, own in chunks.items()
    }


@pytest.mark.pins
def test_the_file_gives_each_requests_row_and_chunk(store, tmp_path):
    answer = in_turn({"actions": np.array([[1, 2], [3, 4]])}, {}, {"actions": [5.5, 6, 7]}, {"error": "x"})
    with prefix_server(answer) as server, pytest.raises(epireel.ReplayError):
        epireel.replay(store[1:2], server.uri, stride=10, save=tmp_path / "r.parquet")
    assert listed(tmp_path / "r.parquet") == {SECOND: {0: [[1, 2], [3, 4]], 20: [[5.5, 6, 7]]}}


def test_the_files_of_release_1_are_read_and_the_later_reply_counts(tmp_path):
    rows = [{"episode": "a/b", "row": row, "actions": [[value]]} for row, value in ((9, 1), (3, 2), (9, 3))]
    assert list(listed(as_of_release_1(tmp_path / "old", *rows))["a/b"].items()) == [(3, [[2]]), (9, [[3]])]


def test_other_files_are_refused(tmp_path):
    (tmp_path / "text").write_text("episode,row\n")
    pq.write_table(pa.table({"episode": ["a"], "row": [0.5]}), tmp_path / "other")
    as_of_release_1(tmp_path / "ragged", {"episode": "a", "row": 0, "actions": [[1], [2, 3]]})
    as_of_release_1(tmp_path / "negative", {"episode": "a", "row": -1, "actions": [[1]]})
    whole = as_of_release_1(tmp_path / "torn", {"episode": "a", "row": 0, "actions": [[1]]}).read_bytes()
    (tmp_path / "torn").write_bytes(whole[:4] + bytes(40) + whole[44:])
    causes = {"absent": "No such file", "": "directory", "text": "Parquet", "other": "'row'", "torn": ""}
    for name, cause in (causes | {"ragged": "differ in length", "negative": "row -1"}).items():
        with pytest.raises(epireel.UsageError, match=f"{name} cannot be read as a file of .*{cause}"):
            listed(tmp_path / name)


@pytest.mark.pins
def test_a_replys_arrays_numbers_and_texts_get_typed_columns(store, tmp_path):
    first = {"actions": np.ones((2, 1, 3)), "tokens": np.array([7, 300], ">i2"), "server_timing": {"infer_ms": 7}}
    first |= {"half": np.float16(0.5), "done": np.array([True]), "ragged": [[1], [2, 3]], "none": np.zeros((2, 0))}
    later = {"tokens": np.array([[1]]), "server_timing": {"infer_ms": 7.5}, "half": "n/a", "subtask": "reach"}
    with prefix_server(in_turn(first, later, {"tokens": np.array([-1, 2, 3], np.int8)})) as server:
        epireel.replay(store[1:2], server.uri, stride=20, save=tmp_path / "r.parquet")
    table = pq.read_table(tmp_path / "r.parquet")
    typed = {name: (table[name].type, table[name].to_pylist()) for name in table.column_names if "/" in name}
    assert typed == {
        "reply/actions": (pa.list_(pa.list_(pa.list_(pa.float64()))), [[[[1, 1, 1]], [[1, 1, 1]]], None, None]),
        "reply/tokens": (pa.list_(pa.int16()), [[7, 300], None, [-1, 2, 3]]),
        "reply/server_timing/infer_ms": (pa.float64(), [7, 7.5, None]),
        "reply/half": (pa.float32(), [0.5, None, None]),
        "reply/done": (pa.list_(pa.bool_()), [[True], None, None]),
        "reply/subtask": (pa.string(), [None, "reach", None]),
    }
    assert json.loads(table["reply"][1].as_py())["tokens"] == [[1]]
    assert [path.name for path in tmp_path.iterdir()] == ["r.parquet"]


def test_ever_new_keys_do_not_get_ever_more_columns(store, tmp_path):
    with prefix_server(lambda *_: pack({str(number): number for number in range(1000)})) as server:
        epireel.replay(store[1:2], server.uri, save=tmp_path / "r.parquet")
    table = pq.read_table(tmp_path / "r.parquet")
    assert table.column_names[-1] == "reply/255" and json.loads(table["reply"][0].as_py())["999"] == 999


def test_each_row_names_its_run(store_path, tmp_path, monkeypatch):
    monkeypatch.setenv("EPIREEL_API_KEY", 's3"cr3t')
    with prefix_server(greeting=pack({"action_horizon": 30, "key": 's3"cr3t'})) as server:
        flags = ("--stride", 150, "--map", "s=state", "--save", tmp_path / "r.parquet", "--where", "source=karma")
        command("replay", store_path, "--uri", server.uri + "?token=s3cr3t", *flags)
    rows = pq.read_table(tmp_path / "r.parquet").to_pylist()
    assert [row["task"] for row in rows] == ["stack the cubes", "stack the cubes", "fold the towel"]
    assert {(row["run"], row["address"]) for row in rows} == {(1, server.uri)} and "cr3t" not in str(rows)
    assert json.loads(rows[2]["greeting"]) == {"action_horizon": 30, "key": "***"}
    options = {"store": str(store_path), "stride": 150, "map": {"s": "state"}, "task": None, "include_bad": False}
    assert options.items() <= json.loads(rows[0]["options"]).items()


def test_resume_goes_on_in_the_same_file_and_a_kill_loses_no_reply(store_path, tmp_path):
    arrived, path = threading.Event(), tmp_path / "saved" / "r.parquet"

    def answer(connection, request, recorder):
        return arrived.set() if len(recorder.requests) == 3 else pack({"actions": np.array([len(recorder.requests)])})

    with prefix_server(answer) as server, prefix_server() as elsewhere:
        replay = ("replay", store_path, "--where", "source=karma", "--save", path, "--uri")
        with subprocess.Popen([*EPIREEL, *replay, server.uri]) as process:
            try:
                assert arrived.wait(60)
                assert "Another replay" in command(*replay, elsewhere.uri, "--resume", status=2)
            finally:
                process.kill()
        (spool,) = path.parent.glob(".*")
        spool.write_bytes(left := spool.read_bytes() + spool.read_bytes()[:30])  # and a row is torn
        assert "add --resume" in command(*replay, server.uri, "--again", status=2)
        command(*replay, server.uri, "--resume")
        spool.write_bytes(left)  # as after a kill between the swap and the spool's removal
        command(*replay, server.uri, "--resume")
    assert listed(path) == {FIRST: {0: [[1]], 30: [[2]]}, SECOND: {0: [[4]], 30: [[5]]}}
    assert pq.read_table(path)["run"].to_pylist() == [1, 1, 2, 2] and list(path.parent.iterdir()) == [path]


def test_resume_goes_on_in_a_file_of_release_1_and_leaves_other_files_alone(store, tmp_path):
    old = as_of_release_1(tmp_path / "old", {"episode": "a/b", "row": 4, "reply_msgpack": pack({"actions": [[2.5]]})})
    pq.write_table(pq.read_table(old).append_column("mine", pa.array([1])), tmp_path / "annotated")
    (tmp_path / "text").write_text("notes")
    with prefix_server(lambda *_: pack({"actions": np.ones((1, 1), np.float32)})) as server:
        options = {"log": tmp_path / "log", "resume": True}
        for name, cause in {"annotated": "'mine'", "text": "cannot be read"}.items():
            before = (tmp_path / name).read_bytes()
            with pytest.raises(epireel.UsageError, match=cause):
                epireel.replay(store[1:2], server.uri, save=tmp_path / name, **options)
            assert (tmp_path / name).read_bytes() == before and not server.connections
        epireel.replay(store[1:2], server.uri, save=old, **options)
    table = pq.read_table(old)
    assert table["reply/actions"].to_pylist() == [[[2.5]], [[1]], [[1]]] and table["run"].to_pylist() == [None, 1, 1]
    assert not list(tmp_path.glob(".*"))
