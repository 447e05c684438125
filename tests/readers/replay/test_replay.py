"""Replay against the karma script, its guards, and servers that fail."""

import asyncio
import json
import pickle
import shutil
import signal
import subprocess
import threading

import numpy as np
import pyarrow.parquet as pq
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

import epireel
from epireel.readers.replay import plan, wire
from support.commands import EPIREEL, command, converted
from support.recordings import SIZE, karma_episode, number_of, write_camera
from support.servers import prefix_server, refusing_port
from support.shared import pack, reference, unpack

FIRST, SECOND = "karma/20260602/episode_101500_0a1b2c3d", "karma/20260602/episode_102000_0a1b2c3e"
KARMA, TOP = ("--where", "source=karma"), "top_camera-images-rgb"


def shown(requests, key=TOP):
    return [number_of(np.moveaxis(request[key], -3, -1)) for request in requests]


@pytest.fixture
def server():
    with prefix_server() as recorder:
        yield recorder


@pytest.mark.parametrize("stride", [1, 7, 30])
def test_the_requests_are_the_scripts(recordings, tmp_path, stride):
    script, root = reference("collect_fail_replay"), shutil.copytree(recordings / "recordings_fail", tmp_path / "in")
    odd = karma_episode(root, "episode_103000_0a1b2c3f", size=(96, 128))
    write_camera(odd, "camera_left", np.arange(40) / 20, frames=45, size=(96, 128))
    write_camera(odd, "camera_top", np.arange(70) / 30, frames=75, size=(96, 128))
    converted(root, tmp_path / "store", align="index")
    with prefix_server() as theirs, prefix_server() as ours:
        for folder in sorted(root.glob("*/episode_*")):
            asyncio.run(script.replay_episode(theirs.uri, str(folder), stride, "stack the cubes"))
        command(
            "replay",
            tmp_path / "store",
            "--uri",
            ours.uri,
            "--stride",
            stride,
            "--task",
            "stack the cubes",
        )

    def exactly(recorder):
        return [
            [
                {k: v if k == "task" else (v.dtype, v.shape, v.tobytes()) for k, v in request.items()}
                for request in connection
            ]
            for connection in recorder.connections
        ]

    assert [len(each) for each in ours.connections] == [-(-rows // stride) for rows in (296, 60, 45)]
    assert exactly(ours) == exactly(theirs)


@pytest.mark.parametrize("align", ["time", "index"])
def test_doubtful_rows_are_sent_only_where_pairing_is_by_number(tmp_path, server, capsys, align):
    folder = karma_episode(tmp_path / "in", seconds=0.5)
    write_camera(folder, "camera_top", np.arange(10) / 30, frames=15)
    (episode,) = converted(folder, tmp_path / "store", align=align)
    epireel.label(tmp_path / "store", episodes=episode.id, bad=(3, 4), reason="blur")
    epireel.replay(tmp_path / "store", server.uri, stride=3)
    assert episode["bad"].all() and shown(server.requests) == ([0, 6, 9] if align == "index" else [])
    assert ("doubtful_pairing:camera_top" in capsys.readouterr().err) == (align == "index")


def test_resized_pictures_are_sent_only_when_asked_and_lossy_ones_are_named(tmp_path, server, capsys):
    converted(karma_episode(tmp_path / "in", seconds=0.2), tmp_path / "exact")
    small = converted(tmp_path / "exact", tmp_path / "small", resize=(16, 16))
    copy = converted(tmp_path / "small", tmp_path / "copy", profile="raw")
    for what in (small, copy, copy[0], copy.windows(1), epireel.open([tmp_path / "copy"])):
        with pytest.raises(epireel.UsageError, match="16x16"):
            epireel.replay(what, server.uri)
    assert not server.connections
    command("replay", tmp_path / "copy", "--uri", server.uri, "--allow-resized")
    assert server.requests[0][TOP].shape == (3, 16, 16)
    epireel.replay(small.windows(1, keys=["state"]), server.uri)
    whole = converted(tmp_path / "exact", tmp_path / "raw", profile="raw", resize=SIZE)
    seek = converted(tmp_path / "exact", tmp_path / "seek", profile="seek")
    for what, is_lossy in ((whole, False), (seek, True)):
        capsys.readouterr()
        assert epireel.replay(what, server.uri).requests == 1
        assert ("lossy" in capsys.readouterr().err) == is_lossy


def test_the_encoding_is_the_protocols():
    expected = "84c40b5f5f6e6461727261795f5fc3c40464617461c4040000803fc4056474797065a33c6634c40573686170659101"
    assert wire.pack({"a": np.ones(1, np.float32)})[3:].hex() == expected


def test_bad_rows_are_skipped_and_counted_and_the_plan_is_printed(own_store, server):
    epireel.label(own_store, episodes=SECOND, bad=(25, 35), reason="blur")
    output = command("replay", own_store, *KARMA, "--uri", server.uri)
    assert [shown(each) for each in server.connections] == [list(range(0, 296, 30)), [0]]
    assert [each[0]["task"] for each in server.connections] == ["stack the cubes", "fold the towel"]
    assert f"Plan: 2 episodes, 11 requests (1 bad skipped), outcome none, alignment time, to {server.uri}" in output
    assert '1 episode without a task will get "stack the cubes"' in output and "Latency in ms: p50" in output


@pytest.mark.pins
def test_window_and_map(store, store_path, server):
    flags = ("--window", 4, "--stride", 14, "--map", "depth=depth_left", "--map", "view_left=")
    command("replay", store_path, "--episodes", "*/episode_001", "--uri", server.uri, *flags)
    assert shown(server.requests, "tactile_left") == [list(range(row, row + 4)) for row in (0, 14, 42, 56)]
    request = server.requests[1]
    assert "view_left" not in request and request["state"].shape == (4, 14)
    assert request["depth"][:, 0, 0].tolist() == [1014, 1015, 1016, 1017]


def test_windows_and_episodes_replay_too_and_inside_an_event_loop(store, server):
    async def cell():
        epireel.replay(store[1:2].windows(2, stride=3, step=25), server.uri)
        epireel.replay(store[1:2].windows(1, step=50, keys=["camera_top", "frame_index"], size=(24, 32)), server.uri)
        return epireel.replay(store["ph2d/001-grasp/processed_episode_0"], server.uri)

    assert asyncio.run(cell()).requests == 2
    default, named, ph2d = server.connections
    assert shown(default) == [[0, 3], [25, 28], [50, 53]] and len(default[0]) == 5
    assert set(named[1]) == {TOP, "frame_index", "task"} and named[1][TOP].shape == (1, 3, 24, 32)
    assert ph2d[0]["image_left"][:, -1, 0].argmax() == 0  # red, as it was drawn


def test_guards_refuse_before_any_connection(own_store, server):
    epireel.label(own_store, episodes=FIRST, outcome="failure")
    replay = ("replay", own_store, "--uri", server.uri)
    assert "spans sources" in command(*replay, status=2)
    assert "spans outcomes (failure, none)" in command(*replay, *KARMA, status=2)
    assert "ph2d/002-pour/processed_episode_3 lacks camera_top" in command(
        *replay, "--mix", "--map", "x=camera_top", status=2
    )
    assert not server.connections
    command(*replay, "--mix")
    assert len(server.connections) == 6


def test_a_damaged_episode_is_not_begun(own_store, server):
    chunk = own_store / epireel.open(own_store)[FIRST].metadata["arrays"] / "camera_right" / "c.0.0.0.0"
    data = bytearray(chunk.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 3000] = bytes(3000)
    chunk.write_bytes(data)
    assert "checksum" in command("replay", own_store, *KARMA, "--uri", server.uri, "--keep-going", status=1)
    assert [len(each) for each in server.connections] == [2]


def test_the_next_request_is_decoded_while_the_server_works(store, monkeypatch):
    made, real = threading.Semaphore(0), plan.SampleReader.take
    monkeypatch.setattr(plan.SampleReader, "take", lambda self, count: (real(self, count), made.release())[0])

    def answer(connection, request, recorder):
        is_ahead = len(recorder.requests) > 1 or (made.acquire(timeout=60) and made.acquire(timeout=60))
        return pack({} if is_ahead else {"error": "the second request was not ready"})

    with prefix_server(answer) as server:
        assert epireel.replay(store[1:2], server.uri).requests == 2


def on_the_third(reply):
    return lambda connection, request, recorder: reply(connection) if len(recorder.requests) == 3 else pack({})


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (lambda connection: pack({"error": "out of memory"}), "an error: out of memory"),
        (lambda connection: pack({b"error": None}), "an error: None"),
        (lambda connection: "Oops:\n  line 3\x1b[2J", "sent text instead of a reply:\nOops:\n  line 3\\x1b"),
        (lambda connection: None, "no reply within 1 s"),
        (lambda connection: b"\xc1", "not msgpack"),
        (lambda connection: b"\x01", "not a map"),
        (lambda connection: connection.close(1011), "the connection closed"),
    ],
)
@pytest.mark.pins
def test_a_failing_server_is_named_with_the_episode_and_the_row(store_path, reply, cause):
    with prefix_server(on_the_third(reply)) as server:
        output = command("replay", store_path, *KARMA, "--uri", server.uri, "--timeout", 1, status=1)
    assert f"{server.uri}, {FIRST}, row 60, after 2 of 10 requests" in output and cause in output
    assert [len(each) for each in server.connections] == [3]


def test_faults_before_the_first_request_leave_no_trace_in_the_log(store_path):
    with refusing_port() as port:
        for _ in range(2):
            output = command("replay", store_path, *KARMA, "--uri", f"ws://127.0.0.1:{port}", status=1)
            assert f"ws://127.0.0.1:{port}, {FIRST}, row 0" in output and "refused" in output
    with prefix_server(greeting=None) as server:
        assert "no greeting within 0.5" in command(
            "replay", store_path, *KARMA, "--uri", server.uri, "--timeout", 0.5, status=1
        )


@pytest.mark.pins
def test_close_1009_explains_the_size_limit(store):
    with (
        prefix_server(max_size=1000) as server,
        pytest.raises(epireel.ServerError, match=r"28\.\d kB.*1009"),
    ):
        epireel.replay(store[:1], server.uri)


def test_a_server_that_stops_reading_ends_at_the_timeout(store):
    release = threading.Event()
    windows = store[:1].windows(200, keys=["camera_top"], size=(240, 320))

    def greet_and_stall(connection, request):
        connection.recv_flow_control.acquire()  # its socket is never read again
        threading.Thread(target=lambda: (release.wait(), connection.recv_flow_control.release())).start()

    with prefix_server(process_request=greet_and_stall) as server:
        try:
            with pytest.raises(epireel.ServerError, match="no reply within 1 s"):
                epireel.replay(windows, server.uri, timeout=1)
        finally:
            release.set()


def test_the_log_stops_a_second_sending_and_resume_says_what_was_cut_off(store_path):
    with prefix_server(lambda c, r, recorder: pack({"error": "x"} if len(recorder.requests) == 11 else {})) as server:
        replay = ("replay", store_path, "--uri", server.uri, "--mix", "--episodes", "karma/*", "--episodes", "*pour*")
        command(*replay, status=1)
        assert "--resume" in command(*replay, status=2)
        assert f"{SECOND} was cut off" in command(*replay, "--resume")
        assert [len(each) for each in server.connections] == [10, 1, 1] and "image_left" in server.requests[-1]
        command(*replay, "--again")
        assert len(server.connections) == 6


def test_resume_after_a_cut_off_again_goes_by_that_run(store_path):
    with prefix_server(lambda c, r, recorder: pack({"error": "x"} if len(recorder.requests) == 13 else {})) as server:
        replay = ("replay", store_path, *KARMA, "--uri", server.uri)
        command(*replay)
        command(*replay, "--again", status=1)
        command(*replay, "--resume")
    assert [len(each) for each in server.connections] == [10, 2, 1, 2]


def test_a_killed_replay_is_known_to_the_next(store_path):
    arrived = threading.Event()
    with prefix_server(on_the_third(lambda connection: arrived.set())) as server:
        with subprocess.Popen([*EPIREEL, "replay", store_path, *KARMA, "--uri", server.uri]) as process:
            assert arrived.wait(60)
            assert "Another replay" in command("replay", store_path, *KARMA, "--uri", server.uri, "--resume", status=2)
            process.kill()
        assert f"{FIRST} was cut off" in command("replay", store_path, *KARMA, "--uri", server.uri, "--resume")
    assert [len(each) for each in server.connections] == [3, 2]


def test_keep_going_ends_with_the_list(store):
    with (
        prefix_server(on_the_third(lambda c: pack({"error": "x"}))) as server,
        pytest.raises(epireel.ReplayError) as caught,
    ):
        epireel.replay(store.select(source="karma"), server.uri, keep_going=True)
    summary = pickle.loads(pickle.dumps(caught.value)).summary
    assert (list(summary.failed), summary.finished, summary.requests) == ([FIRST], [SECOND], 4)


def test_the_api_key_is_sent_and_never_printed(store_path, monkeypatch, tmp_path):
    monkeypatch.setenv("EPIREEL_API_KEY", "s3cr3t-key")
    with prefix_server(lambda c, r, recorder: pack({"error": f"bad {recorder.headers[0]['Authorization']}"})) as server:
        output = command("replay", store_path, *KARMA, "--uri", server.uri, "--save", tmp_path / "r.parquet", status=1)
    assert server.headers[0]["Authorization"] == "Api-Key s3cr3t-key" and "bad Api-Key ***" in output
    assert "s3cr3t" not in output + str(pq.read_table(tmp_path / "r.parquet").to_pylist())


def test_a_reply_is_never_unpickled(store, tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "sprung").mkdir, ()

    objects = {b"nd": True, b"type": "|O", b"kind": b"O", b"shape": [1], b"data": pickle.dumps(Trap())}
    reply = pack({"actions": objects, "more": {b"__ndarray__": True, b"dtype": "|O", b"shape": [1], b"data": bytes(8)}})
    with prefix_server(lambda *_: reply) as server:
        assert epireel.replay(store[1:2], server.uri, save=tmp_path / "replies.parquet").requests == 2
    assert not (tmp_path / "sprung").exists()


@pytest.mark.pins
def test_save_keeps_each_reply_and_the_summary_compares_actions(store, tmp_path):
    actions = np.tile(np.array([0, 1, 2, 3, 4, 5, 0.25] * 2, np.float32), (3, 1))
    with prefix_server(lambda *_: pack({"actions": actions, "server_timing": {"infer_ms": 7}})) as server:
        summary = epireel.replay(store[1:2], server.uri, stride=20, save=tmp_path / "replies.parquet")
        with pytest.raises(epireel.UsageError, match="new file"):
            epireel.replay(store[1:2], server.uri, save=tmp_path / "replies.parquet")
    rows = pq.read_table(tmp_path / "replies.parquet").to_pylist()
    assert [(row["episode"], row["row"], row["actions"]) for row in rows] == [
        (SECOND, n, actions.tolist()) for n in (0, 20, 40)
    ]
    assert json.loads(rows[0]["reply"])["server_timing"] == {"infer_ms": 7}
    assert summary.latency_ms["max"] == max(row["latency_ms"] for row in rows)
    # Rows 20 and 40 hold commands 5 and 11, and row 0 has none.
    errors = [summary.action_error[name] for name in ("left_joint_0", "left_joint_1", "right_joint_1", "right_gripper")]
    assert errors == [8, 0, 2, 0.25]


def test_check_sends_nothing_and_flags_what_leaves_a_datasets_range(store_path, server, tmp_path):
    stats = {"observation.state": {"min": [-1] * 8 + [0] + [-1] * 5, "max": [3] * 14}}
    (tmp_path / "stats.json").write_text(json.dumps(stats))
    output = command("replay", store_path, *KARMA, "--uri", server.uri, "--check", "--stats", tmp_path / "stats.json")
    assert [line.split() for line in output.splitlines() if "OUTSIDE" in line] == [
        ["right_joint_1", "-0.900", "-0.900", "0.000", "3.000", "OUTSIDE"]
    ]
    assert "uint8 (3, 48, 64)" in output and "Request of 28." in output and not server.connections


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_serve_records_survives_bad_messages_and_stops_cleanly(store, tmp_path, stop):
    arguments = [*EPIREEL, "serve", "--port", "0", "--out", tmp_path / "got", "--max-mib", "1"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            greeting = process.stdout.readline()
            uri = greeting.split()[2]
            assert uri.startswith("ws://127.0.0.1:") and "no model" in greeting
            with connect(uri, proxy=None) as client, pytest.raises(ConnectionClosed, match="1009"):
                client.recv()
                for frame in ("text", b"\xc1", b"\x01", pack({"a": {b"__ndarray__": True, b"dtype": "<f4"}})):
                    client.send(frame)
                    assert "error" in unpack(client.recv())
                client.send(bytes((1 << 20) + 1))
                client.recv()
            assert epireel.replay(store[1:2], uri).requests == 2
            with connect(uri, proxy=None) as idle:
                idle.recv()
                process.send_signal(stop)
                assert process.communicate()[1] == "" and process.returncode == 0
        finally:
            process.kill()
    assert shown(unpack(path.read_bytes()) for path in sorted(tmp_path.glob("got/*/*.msgpack"))) == [0, 30]


@pytest.mark.heavy
def test_a_server_that_takes_a_minute_and_answers_no_pings_works(store):
    def slow(connection, request, recorder):
        if len(recorder.requests) == 1:
            with connection.protocol_mutex:  # as when a model runs on the server's event loop
                threading.Event().wait(61)
        return pack({})

    with prefix_server(slow, ping_interval=None) as server:
        assert epireel.replay(store[1:2], server.uri).requests == 2


def test_excluded_episodes_are_left_out_before_the_guards_and_counted(own_store, server):
    epireel.label(own_store, episodes=FIRST, outcome="failure", exclude=True)
    output = command("replay", own_store, *KARMA, "--uri", server.uri)
    assert "Replay: left out 1 excluded episode" in output and [len(each) for each in server.connections] == [2]
    with pytest.warns(UserWarning, match="1 excluded episode"), pytest.raises(epireel.UsageError, match="no episodes"):
        epireel.replay(epireel.open(own_store)[FIRST], server.uri)


def test_spans_fields_and_derived_columns_can_be_sent(own_store, server):
    epireel.label(own_store, episodes=SECOND, span=(20, 40), text="reach", fields={"operator": "A", "grade": 3})
    epireel.add_column(own_store, "reward", lambda each: np.arange(len(each)) / 2, episodes=SECOND, progress=False)
    renames = {"subtask": "span", "who": "operator", "grade": "grade", "r": "reward"}
    epireel.replay(epireel.open(own_store)[SECOND], server.uri, map=renames)
    sent = [[request[name] for name in renames] for request in server.requests]
    assert [row[:2] for row in sent] == [["", "A"], ["reach", "A"]] and sent[1][2] == 3 and sent[1][3] == 15


def test_a_long_name_stays_apart_from_its_number():
    summary = epireel.ReplaySummary("ws://server", action_error={"x" * 30: 0.5, "y": 2})
    assert [line.split() for line in repr(summary).splitlines()[-2:]] == [["x" * 30, "0.5000"], ["y", "2.0000"]]
