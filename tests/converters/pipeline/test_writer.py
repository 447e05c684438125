"""`epireel.writer` has the guarantees of `convert`."""

import itertools
import signal
import subprocess
import sys
import weakref

import cv2
import numpy as np
import pyarrow as pa
import pytest

import epireel
from epireel.converters.karma.sample import ENCODER
from support.commands import command, converted, files_of
from support.recordings import decode, depth_frame, number_of, numbered
from support.servers import prefix_server

FRAMES = np.stack([numbered(number) for number in range(8)])
STATE = np.arange(16.0).reshape(8, 2)
JPEG, SMALL_JPEG = (cv2.imencode(".jpg", FRAMES[0, :height])[1].tobytes() for height in (48, 24))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "store"


def add(out, name="lab/run_007", opened=(), **given):
    with epireel.writer(out, progress=False, **dict(opened)) as writer:
        return writer.add(name, **{"fps": 30, "streams": {"front": FRAMES}, "state": STATE} | given)


@pytest.mark.pins
def test_everything_that_goes_in_comes_out(out, tmp_path):
    ENCODER.write(video := tmp_path / "front.mp4", FRAMES)
    depth, noise = (
        np.stack([depth_frame(n) for n in range(8)]),
        np.random.default_rng(0).integers(256, size=(8, 9, 7, 3), dtype="u1"),
    )
    action = np.where(np.arange(8)[:, None] == 2, np.nan, STATE + 1)
    add(
        out,
        fps=None,
        timestamps_ns=10**18 + np.arange(8) * 10**8,
        streams={"front": video, "touch": iter(noise), "side": FRAMES[:, :, ::-1], "depth": depth},
        tactile="touch",
        action=action,
        state_names=["x", "y"],
        columns={"force": np.ones((8, 3)) / 3, "phase": list("aabbccdd"), "bad": range(8)},
        signals={
            "imu": {"timestamp_ns": np.arange(20), "gyro": np.zeros((20, 3))},
            "log": pa.table({"timestamp_ns": [1]}),
        },
        task="open the jar",
        outcome="success",
        metadata={"operator": "A", "gain": np.float32(0.5)},
    )
    store = epireel.open(out)
    episode, row = store["lab/run_007"], store.catalog.to_pylist()[0]
    assert (row["source"], row["task"], row["outcome"], row["fps"], row["lossy"]) == (
        "lab",
        "open the jar",
        "success",
        10,
        False,
    )
    for name, expected in {
        "front": decode(video),
        "touch": noise,
        "side": FRAMES[:, :, ::-1],
        "depth": depth,
        "state": STATE,
    }.items():
        assert np.array_equal(episode[name][:], expected), name
    assert [episode[name].kind for name in ("front", "touch", "depth")] == ["rgb", "tactile", "depth"]
    assert episode.metadata["streams"]["front"]["codec"] == "h264" and episode.metadata["state"]["names"] == ["x", "y"]
    assert episode["action_valid"].tolist() == [row != 2 for row in range(8)] and not episode["bad"].any()
    assert (
        episode.table["force"][0].as_py() == [1 / 3] * 3 and episode["phase"][2] == "b" and episode["raw_bad"][7] == 7
    )
    assert len(episode.signals["imu"]) == 20 and episode.metadata["source_metadata"] == {"operator": "A", "gain": 0.5}
    command("verify", out, "--deep")
    assert number_of(converted(out, tmp_path / "seek", profile="seek")[0]["front"][:]) == list(range(8))


def test_no_digit_mask_or_disorder_is_lost_in_silence(out):
    stamps, points = 1.7e9 + np.arange(8) / 30, [{"x": 1, "y": 2}] * 8
    given = {"state": np.ma.masked_equal(STATE, 3), "timestamps_ns": np.array([0, 5, 3, 6, 7, 8, 9, 10]) * 10**7}
    add(out, columns={"stamp": stamps, "point": points}, **given)
    episode = epireel.open(out)[0]
    assert np.array_equal(episode["stamp"], stamps) and np.flatnonzero(episode["bad"]).tolist() == [1]
    assert "row 2" in episode.metadata["notes"][0]
    assert add(
        out, columns={"stamp": stamps, "point": [{"y": 1, "x": 2}] * 8}, opened={"overwrite": True}, **given
    ).converted


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_a_cameras_own_images_are_copied_and_a_broken_one_costs_its_row(out, suffix):
    encoded = [cv2.imencode(suffix, frame[..., ::-1])[1] for frame in FRAMES]
    images = [each.tobytes() for each in encoded]
    given = [encoded[0], bytearray(images[1]), memoryview(images[2]), images[3][:-40], b"", *images[5:]]
    add(out, streams={"front": iter(given)}, opened={"profile": "seek"})
    episode, good = epireel.open(out)[0], [0, 1, 2, 5, 6, 7]
    (chunk,) = out.glob("arrays.zarr/*/front/c.*")
    assert all(images[row] in chunk.read_bytes() for row in good) and np.flatnonzero(episode["bad"]).tolist() == [3, 4]
    for row in good:
        assert np.array_equal(episode["front"][row], cv2.imdecode(encoded[row], cv2.IMREAD_COLOR)[..., ::-1])
    assert add(out, streams={"front": given}, opened={"profile": "seek"}).skipped


def test_seek_encodes_arrays(out):
    add(out, opened={"profile": "seek"})
    episode = epireel.open(out)[0]
    assert episode.metadata["streams"]["front"]["lossy"] and number_of(episode["front"][:]) == list(range(8))


def test_iterators_are_never_held_whole_even_where_they_share_a_source(out):
    alive, most = weakref.WeakValueDictionary(), 0

    def frames():
        nonlocal most
        for number in range(400):
            alive[number] = frame = numbered(number)
            most = max(most, len(alive))
            yield frame

    left, right = itertools.tee(frames())
    add(out, streams={"left": left, "right": right}, state=None)
    assert most < 70  # tee itself holds a block of 57
    assert number_of(epireel.open(out)[0]["right"][:]) == list(range(400))


def test_a_buffer_that_is_used_again_gives_each_frame(out):
    buffer = np.empty_like(FRAMES[0])
    add(out, streams={"front": (np.copyto(buffer, frame) or buffer for frame in FRAMES)})
    assert np.array_equal(epireel.open(out)[0]["front"][:], FRAMES)


def test_the_same_content_is_skipped_other_content_is_refused_and_labels_last(out):
    assert add(out, outcome="success").converted == ["lab/run_007"]
    epireel.label(out, outcome="discard", bad=(1, 2), reason="blur")
    before = files_of(out)
    assert add(out, streams={"front": iter(FRAMES)}, state=STATE.tolist(), outcome="success").skipped == ["lab/run_007"]
    assert files_of(out) == before
    for change in (
        {"state": STATE + 1},
        {"streams": {"front": FRAMES[::-1]}},
        {"fps": 15},
        {"columns": {"x": range(8)}},
    ):
        with pytest.raises(epireel.SourceError, match="overwrite"):
            add(out, **change)
    assert add(out, task="new").relabelled == ["lab/run_007"]
    add(out, state=STATE + 1, opened={"overwrite": True, "keep_labels": True})
    episode = epireel.open(out)[0]
    assert episode["state"][0, 0] == 1 and episode.metadata["outcome"] == "discard" and episode["bad"].sum() == 1


def test_one_block_knows_what_it_has_added_and_readers_see_each_commit(out):
    with epireel.writer(out, progress=False) as writer:
        writer.add("lab/a", fps=30, state=STATE)
        assert len(epireel.open(out)) == 1 and writer.add("lab/a", fps=30, state=STATE).skipped
        with pytest.raises(epireel.SourceError, match="--overwrite"):
            writer.add("lab/a", fps=30, state=STATE + 1)
    with pytest.raises(epireel.UsageError, match="`with`"):
        writer.add("lab/b", fps=30, state=STATE)


def test_repair_writes_a_damaged_episode_again(out):
    add(out)
    next(out.glob("arrays.zarr/*/front/c.*")).unlink()
    assert add(out, opened={"repair": True}).converted
    assert np.array_equal(epireel.open(out)[0]["front"][:], FRAMES)


# Each with the fact that its message must give.
WRONG = [
    (epireel.SourceError, "state has 7", {"state": STATE[:7], "columns": {"x": range(8)}}),
    (epireel.SourceError, "front has 5", {"streams": {"front": iter(FRAMES[:5])}}),
    (epireel.SourceError, "8 rows", {"streams": {"front": itertools.repeat(FRAMES[0])}}),
    (epireel.SourceError, "float64", {"streams": {"front": FRAMES / 255}}),
    (epireel.SourceError, "3, 48, 64", {"streams": {"front": FRAMES.transpose(0, 3, 1, 2)}}),
    (epireel.SourceError, "Frame 1 .*24, 64, 3", {"streams": {"front": [FRAMES[0], FRAMES[1, :24]]}}),
    (epireel.SourceError, "Frame 0 .*no JPEG", {"streams": {"front": [FRAMES[0].tobytes()] * 8}}),
    (epireel.SourceError, "Frame 1 .*JPEG of 24x64.*48x64", {"streams": {"front": [JPEG, SMALL_JPEG]}}),
    (epireel.SourceError, "Frame 1 .*uint8.*must be a JPEG", {"streams": {"front": [JPEG, FRAMES[1]]}}),
    (epireel.UsageError, "front must be a video", {"streams": {"front": JPEG}}),
    (epireel.SourceError, "no frames", {"streams": {"front": iter(())}}),
    (epireel.UsageError, "nowhere.mp4", {"streams": {"front": "nowhere.mp4"}}),
    (epireel.SourceError, r"\.\./x", {"streams": {"../x": FRAMES}}),
    (epireel.SourceError, "fps or timestamps_ns", {"fps": None}),
    (epireel.SourceError, "fps.*positive", {"fps": float("nan")}),
    (epireel.SourceError, "timestamps_ns.*integer", {"timestamps_ns": np.arange(8) / 30}),
    (epireel.SourceError, "timestamps_ns", {"timestamps_ns": 5}),
    (epireel.SourceError, "imu.*integer", {"signals": {"imu": {"timestamp_ns": [0.5]}}}),
    (epireel.SourceError, "vector", {"state": np.zeros((8, 2, 2))}),
    (epireel.SourceError, "shape", {"state": [[1], [1, 2]]}),
    (epireel.SourceError, "2 values.*1 name", {"state_names": ["x"]}),
    (epireel.SourceError, "imu.*timestamp_ns", {"signals": {"imu": {"gyro": [1]}}}),
    (epireel.SourceError, "column x.*type", {"columns": {"x": [1, "a"] * 4}}),
    (epireel.UsageError, "touch", {"tactile": ["touch"]}),
    (epireel.SourceError, "no stream", {"streams": None, "state": None}),
]


@pytest.mark.parametrize(("error", "fact", "given"), WRONG, ids=[fact for _, fact, _ in WRONG])
def test_what_does_not_fit_is_refused_and_costs_nothing(out, error, fact, given):
    with epireel.writer(out, progress=False) as writer:
        with pytest.raises(error, match=fact):
            writer.add("lab/wrong", **{"fps": 30, "streams": {"front": FRAMES}, "state": STATE} | given)
        writer.add("lab/right", fps=30, state=STATE)
    assert epireel.open(out).catalog["id"].to_pylist() == ["lab/right"]
    assert len(list(out.glob("arrays.zarr/*/"))) == len(list(out.glob("tables/*"))) == 1


def _zeros(*shape):
    return np.broadcast_to(np.uint8(0), shape)


def _endless_nest():
    nest = {}
    nest["again"] = nest
    return nest


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"state": range(10**9)}, "state.*10,000,000"),
        ({"action": _zeros(8, 10**12)}, "action.*4 GiB"),
        ({"columns": {"x": itertools.repeat(0)}}, "column x.*10,000,000"),
        ({"timestamps_ns": range(10**20)}, "timestamps_ns.*10,000,000"),
        ({"timestamps_ns": np.arange(8, dtype="u8") + np.uint64(2**63)}, "2262"),
        ({"signals": {"arm": {"timestamp_ns": range(10**9)}}}, "signal arm.*10,000,000"),
        ({"streams": {"front": _zeros(10**9, 8, 8, 3)}, "state": None}, "front.*1,000,000,000"),
        ({"streams": {"front": _zeros(8, 10**6, 10**6, 3)}}, "8192"),
        ({"metadata": _endless_nest()}, "levels"),
        ({"metadata": {"map": _zeros(10**12)}}, "256 MiB"),
        ({"fps": 1e-300}, "nanoseconds"),
        ({"fps": 1e300}, "nanoseconds"),
    ],
)
def test_what_is_past_a_limit_is_refused_before_it_is_copied(out, given, cause):
    with pytest.raises(epireel.EpireelError, match=cause):
        add(out, **given)


def test_a_derived_column_has_those_limits_too(out):
    add(out)
    with pytest.raises(epireel.UsageError, match=r"reward.*lab/run_007.*limit"):
        epireel.add_column(out, "reward", lambda episode: _zeros(8, 10**12), progress=False)


@pytest.mark.parametrize("name", ["run_007", "lab/", "/x", 7])
def test_an_id_has_a_source_and_a_name(out, name):
    with pytest.raises(epireel.UsageError, match="source/name"):
        add(out, name)


def test_a_kill_keeps_what_was_added_and_the_same_script_finishes(out):
    script = """
import os, signal, sys, numpy as np, epireel
from epireel.converters.writing.transaction import Transaction
commit = Transaction.commit_all
def die_before_the_record(self, group, **more):
    if sys.argv[2] in [new.record.id for new in group]:
        os.kill(os.getpid(), signal.SIGKILL)
    commit(self, group, **more)
Transaction.commit_all = die_before_the_record
with epireel.writer(sys.argv[1]) as writer:
    for name in "abc":
        print(*writer.add(f"lab/{name}", fps=30, streams={"front": np.zeros((4, 8, 8, 3), "u1")}).skipped)
"""
    assert (
        subprocess.run([sys.executable, "-c", script, out, "lab/b"], capture_output=True).returncode == -signal.SIGKILL
    )
    assert epireel.open(out).catalog["id"].to_pylist() == ["lab/a"]
    assert subprocess.run([sys.executable, "-c", script, out, ""], capture_output=True, text=True).stdout.split() == [
        "lab/a"
    ]
    assert len(epireel.open(out)) == len(list(out.glob("arrays.zarr/*/"))) == len(list(out.glob("tables/*"))) == 3
    command("verify", out)


def test_an_episode_with_no_camera_and_no_task_works_everywhere(out, tmp_path):
    add(out, streams=None, action=STATE)
    store = epireel.open(out)
    assert [sample["state"][0, 0] for sample in store.windows(4).shuffled()] in ([0, 8], [8, 0])
    for arguments in (
        ["info"],
        ["verify", "--deep"],
        ["report", "--out", tmp_path / "report"],
        ["export", "--lerobot", tmp_path / "set"],
        ["convert", "--out", tmp_path / "copy", "--resize", "8x8"],
    ):
        command(arguments[0], out, *arguments[1:])
    with prefix_server() as server:
        assert "task" in command("replay", out, "--uri", server.uri)
    assert [list(request) for request in server.requests] == [["state"]]


def test_labels_stay_on_other_content_and_removed_episodes_come_back_only_when_asked(out):
    add(out)
    epireel.label(out, episodes="lab/*", outcome="failure")
    with pytest.raises(epireel.SourceError):
        add(out, opened={"overwrite": True}, state=STATE + 1)
    assert add(out, opened={"overwrite": True, "keep_labels": True}, state=STATE + 1).converted
    assert epireel.open(out)[0].outcome == "failure"
    epireel.remove(out, episodes="lab/*")
    assert not add(out, opened={"overwrite": True}, state=STATE + 1).converted
    assert add(out, opened={"restore": "lab/run_*"}, state=STATE + 1).converted
