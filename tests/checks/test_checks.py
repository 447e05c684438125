"""Each kind of fault is found where it was planted, and what only looks like one is not."""

import av
import cv2
import numpy as np
import pytest

import epireel
from epireel.converters.pipeline.sources import write_samples
from support import lerobot_datasets as lerobot
from support.commands import converted
from support.rig import DELAY, ROWS, SIZE, camera, gel, later, wandering, write
from support.shared import shared

ACTION = wandering(1, is_steady=True)
STATE = later(ACTION, DELAY) + np.random.default_rng(0).normal(0, 1e-4, ACTION.shape)
PRESSES = np.sin(np.arange(ROWS) / 9).clip(0)
TIMES = np.arange(ROWS) * 33_333_333
SPAN = slice(100, 130)


def changed(values, rows, new):
    values = values.copy()
    values[rows] = new
    return values


def found_in(tmp_path, limits=None, **parts):
    path = write(tmp_path / "store", {"lab/one": {"state": STATE, "action": ACTION} | parts})
    rows = epireel.check(path, limits=limits, workers=1).findings.to_pylist()
    return [row for row in rows if row["check"] != "idle" or "expects_idle" in parts.get("metadata", {})]


@pytest.fixture(scope="module")
def front():
    return camera(STATE)


def noise(frames):
    return (frames + np.random.default_rng(0).normal(0, 2, (30, *SIZE, 3))).clip(0, 255)


PICTURE_FAULTS = {
    "black": (lambda f: changed(f, SPAN, noise(3)), "black", 100, 130),
    "black throughout": (lambda f: 0 * f, "black", 0, ROWS),
    "blown out": (lambda f: changed(f, SPAN, noise(254)), "blown_out", 100, 130),
    "frozen": (lambda f: changed(f, SPAN, f[99]), "frozen", 100, 130),
    "frozen under noise": (lambda f: changed(f, SPAN, noise(f[99])), "frozen", 100, 130),
    "frozen for a third of a second": (lambda f: changed(f, slice(100, 110), f[99]), "frozen", 100, 110),
    "frozen to the end": (lambda f: changed(f, slice(200, None), f[199]), "frozen", 200, ROWS),
    "frozen throughout": (lambda f: changed(f, slice(None), f[0]), "frozen", 0, ROWS),
    "held": (lambda f: changed(f, slice(96, 160), f[np.arange(96, 160) // 8 * 8]), "held", 97, 160),
    "torn": (lambda f: changed(f, (SPAN, slice(40, None)), (0, 60, 0)), "torn", 100, 130),
    "torn once": (lambda f: changed(f, (100, slice(30, None)), 200), "torn", 100, 101),
}


def is_at(row, check, key, start, stop, spoils=True):
    is_near = abs(row["start"] - start) <= 3 and abs(row["stop"] - stop) <= 3
    return is_near and (row["check"], row["key"], row["spoils"]) == (check, key, spoils)


@pytest.mark.parametrize("name", PICTURE_FAULTS)
@pytest.mark.pins
def test_a_fault_in_the_pictures(front, tmp_path, name):
    plant, check, start, stop = PICTURE_FAULTS[name]
    (row,) = found_in(tmp_path, streams={"front": plant(front)})
    assert is_at(row, check, "front", start, stop), row


def test_another_camera_is_evidence_enough_of_motion(front, tmp_path):
    streams = {"front": changed(front, SPAN, front[99]), "side": camera(STATE, 1, is_mirrored=True)}
    (row,) = found_in(tmp_path, streams=streams, state=None, action=None)
    assert is_at(row, "frozen", "front", 100, 130)


def test_two_cameras_that_are_one(front, tmp_path):
    side = changed(camera(STATE, 1, is_mirrored=True), SPAN, front[SPAN])
    (row,) = found_in(tmp_path, streams={"front": front, "side": side})
    assert is_at(row, "twin_cameras", "side", 100, 130) and row["detail"] == "front"


@pytest.mark.pins
def test_depth_that_is_mostly_empty(front, tmp_path):
    depth = 500 + 4 * front[..., 0].astype(np.uint16)
    depth[SPAN, :69], depth[180:200, :45] = 0, 0
    empty, holed = found_in(tmp_path, streams={"depth": depth})
    assert is_at(empty, "empty_depth", "depth", 100, 130) and is_at(holed, "empty_depth", "depth", 180, 200, False)


def test_frames_that_do_not_decode_are_found_and_the_rest_is_checked(front, tmp_path):
    write(tmp_path / "first", {"lab/one": {"streams": {"front": changed(front, slice(200, 220), 0)}}})
    with av.open(str(video := tmp_path / "first-front.mp4")) as container:
        packet = [each for each in container.demux(video=0) if each.size and each.is_keyframe][2]
        place, size, row = packet.pos, packet.size, round(float(packet.pts * packet.time_base) * 30)
    data = bytearray(video.read_bytes())
    data[place + size // 2 : place + size] = bytes([255] * (size - size // 2))
    video.write_bytes(data)
    broken, black = found_in(tmp_path, streams={"front": video})
    assert is_at(broken, "undecodable", "front", row, row + 40) and is_at(black, "black", "front", 200, 220)


def test_what_only_looks_like_a_fault_of_a_camera(front, tmp_path):
    resting = changed(STATE, (SPAN, slice(2)), STATE[99, :2])
    resting[130:, :2] = STATE[100:-30, :2]
    letterboxed = changed(camera(resting), (slice(None), slice(0, 12)), 0)
    at_half_rate = camera(resting, 1, is_mirrored=True)[np.arange(ROWS) // 2 * 2]
    assert not found_in(tmp_path, streams={"front": letterboxed, "side": at_half_rate}, state=resting, action=None)


def panned(speed, rows=120):
    """A camera that swings over a table's level edge, which is sharp only where the blur of motion allows."""
    scene = cv2.GaussianBlur(np.random.default_rng(0).uniform(0, 255, (1200, 96, 3)), (0, 0), 4) / 2
    scene[600:] += 110
    tops = (456 + 200 * np.sin(np.arange(rows) * speed / 200)).astype(int)
    return np.array(
        [cv2.resize(scene[top : top + 288], SIZE[::-1], interpolation=cv2.INTER_AREA) for top in tops], "u1"
    )


@pytest.mark.parametrize(
    "speed", [17, pytest.param(9, marks=pytest.mark.heavy), pytest.param(31, marks=pytest.mark.heavy)]
)
def test_a_straight_edge_under_a_moving_camera_is_no_tear(tmp_path, speed):
    frames, far = panned(speed), round(np.pi / 2 * 200 / speed)  # there the edge is out of view
    frames[far, 45:] = 60
    rows = found_in(tmp_path, streams={"front": frames}, state=None, action=None)
    assert [(row["check"], row["start"], row["stop"]) for row in rows] == [("torn", far, far + 1)]


@pytest.mark.heavy
def test_a_lamp_that_is_switched_on_ends_no_freeze(tmp_path):
    frames = camera(0 * STATE)
    frames[60:, 8:16, 8:16] = 255
    state = changed(STATE, slice(70), STATE[70] + np.arange(-70, 0)[:, None] / 500)
    frames[70:] = camera(STATE - STATE[70])[70:]
    assert not any(row["spoils"] for row in found_in(tmp_path, streams={"front": frames}, state=state, action=None))


def labels(value, dtype="u1"):
    """A thin band that rests, is gone for a while, and comes back elsewhere."""
    frames = np.zeros((60, 24, 96), dtype)
    frames[:25, 8, :40], frames[35:, 16, :40] = value, value
    return frames


def checked_as_pngs(tmp_path, name, frames):
    key = f"observation.images.{name}"
    features = {key: {"dtype": "image", "shape": [*frames.shape[1:], 1]}, lerobot.CAMERA: None}
    source = lerobot.dataset(
        tmp_path / "set", lengths=[60], rows=lambda *_: {key: lerobot.images(frames)}, features=features
    )
    summary = epireel.check(converted(source, tmp_path / "store"), workers=1)
    return [row for row in summary.findings.to_pylist() if row["key"] == name], summary.not_run.to_pylist()


@pytest.mark.parametrize(
    ("name", "frames"),
    [("ids", labels(3, "u2")), ("ids", labels(3)), ("gripper", labels(255)), ("wristMask_0", labels(0))],
)
def test_a_label_image_is_neither_depth_nor_a_camera(tmp_path, name, frames):
    found, not_run = checked_as_pngs(tmp_path, name, frames)
    assert not found and {(row["check"], row["key"]) for row in not_run} >= {("black", name), ("frozen", name)}


@pytest.mark.heavy
def test_a_mask_in_lossy_video_is_known_by_its_name(tmp_path):
    assert not found_in(tmp_path, streams={"top_seg": labels(200).repeat(4, 0)[..., None].repeat(3, 3)})


@pytest.mark.parametrize("level", [0, 3])
def test_a_dead_or_covered_camera_is_no_label_image(tmp_path, level):
    frames = np.random.default_rng(0).integers(0, level + 1, (60, 24, 96), np.uint8)
    (row,), _ = checked_as_pngs(tmp_path, "front", frames)
    assert is_at(row, "black", "front", 0, 60)


@pytest.mark.heavy
def test_a_camera_that_looks_at_labels_is_a_camera(front, tmp_path):
    (row,) = found_in(tmp_path, streams={"label_cam": changed(front, SPAN, 0)})
    assert is_at(row, "black", "label_cam", 100, 130)


@pytest.mark.parametrize(("row", "stamp"), [(0, 0), (100, 0), (100, 2**62), (ROWS - 1, 2**62)])
def test_a_stray_timestamp_spoils_no_other_row(tmp_path, row, stamp):
    assert not found_in(tmp_path, timestamps_ns=changed(TIMES + 1_760_000_000 * 10**9, row, stamp))


def test_no_row_is_held_against_the_time_of_a_bad_one(tmp_path):
    state, times = changed(STATE, 100, np.nan), changed(TIMES, 100, TIMES[125])
    assert [row["check"] for row in found_in(tmp_path, state=state, timestamps_ns=times)] == ["not_finite"]


@pytest.mark.parametrize(
    ("times", "strays"), [(TIMES // 10**6, []), (changed(TIMES + 1_760_000_000 * 10**9, 0, 0), [(0, 1)])]
)
def test_a_rate_that_an_older_release_stored_is_a_finding(front, tmp_path, monkeypatch, times, strays):
    with monkeypatch.context() as old:
        fps = (ROWS - 1) * 1e9 / np.ptp(times)
        old.setattr("epireel.converters.writing.draft._times", lambda *_: (times, fps, np.zeros(ROWS, bool)))
        parts = {"state": STATE, "action": ACTION, "streams": {"front": changed(front, SPAN, front[99])}}
        path = write(tmp_path / "store", {"lab/one": parts})
    assert epireel.open(path)[0].metadata["fps"] == fps
    rows = epireel.check(path, workers=1).findings.to_pylist()
    assert {row["check"] for row in rows} - {"stray_timestamp"} == {"rate", "frozen"}
    assert [(row["start"], row["stop"]) for row in rows if row["spoils"] and row["check"] != "frozen"] == strays


def test_the_camera_of_an_arm_at_rest_stays_valid(front, tmp_path):
    both = np.hstack([STATE, np.random.default_rng(1).normal(0, 1e-4, STATE.shape)])
    streams = {"front": front, "wrist": camera(0 * STATE, 2, is_mirrored=True)}
    assert [row["spoils"] for row in found_in(tmp_path, streams=streams, state=both, action=None)] == [False]


TOUCH_FAULTS = {
    "none": (lambda f: f, None),
    "frozen while pressed": (lambda f: changed(f, slice(119, 136), f[118]), ("frozen", "gel", 119, 136)),
    "a flash": (lambda f: changed(f, slice(90, 94), f[90:94] + 50), ("spike", "gel", 90, 94)),
    "never touched": (lambda f: gel(0 * PRESSES), ("no_contact", "gel", 0, ROWS, False)),
}


@pytest.mark.parametrize("name", TOUCH_FAULTS)
def test_a_gel_may_rest_and_repeat(tmp_path, name):
    plant, expected = TOUCH_FAULTS[name]
    rows = found_in(tmp_path, streams={"gel": plant(gel(PRESSES))}, tactile="gel")
    assert len(rows) == bool(expected) and all(is_at(row, *expected) for row in rows), rows


def test_a_press_that_pauses_and_sets_off_gently_stays_valid(tmp_path):
    depths = np.interp(np.arange(ROWS), [90, 100, 118, 120, 123, 125], [0, 1.2, 1.2, 1.0, 0.4, 0])
    rows = found_in(tmp_path, streams={"gel": gel(depths, noise=0.5)}, tactile="gel")
    assert [(row["check"], row["spoils"]) for row in rows] == [("frozen", False)]


SWITCH = (np.arange(ROWS) // 50 % 2).astype(float)
FINGER = np.where(np.arange(ROWS) < 200, 0, 0.2 + np.arange(ROWS) / 1000)
VALUE_FAULTS = {
    "NaN": ({"state": changed(STATE, (SPAN, 1), np.nan)}, ("not_finite", "state", 100, 130)),
    "infinity": ({"action": changed(ACTION, (SPAN, 1), np.inf)}, ("not_finite", "action", 100, 130)),
    "a glitch": ({"state": changed(STATE, (100, 2), 9)}, ("jump", "state", 100, 101)),
    "an offset": ({"state": changed(STATE, (SPAN, 2), STATE[SPAN, 2] + 2)}, ("jump", "state", 100, 130)),
    "a teleport": ({"state": STATE + np.outer(np.arange(ROWS) >= 100, [0, 3, 0, 0])}, ("jump", "state", 99, 101)),
    "an ignored command": ({"action": changed(ACTION, (SPAN, 0), ACTION[SPAN, 0] + 3)}, ("jump", "action", 100, 130)),
    "a stuck joint": ({"state": changed(STATE, (SPAN, 0), STATE[99, 0])}, ("stuck", "state", 100, 130)),
    "a stale state": ({"state": changed(STATE, SPAN, STATE[99])}, ("stuck", "state", 100, 130)),
    "a copy": ({"action": STATE}, ("copied_action", "action", 0, ROWS, False)),
    "a long gap": ({"timestamps_ns": TIMES + (TIMES > 3.32e9) * 10**9, "fps": 30}, ("gap", "timestamp_ns", 99, 101)),
    "a short gap": ({"timestamps_ns": TIMES + (TIMES > 3.32e9) * 10**8}, ("gap", "timestamp_ns", 99, 101, False)),
    "a step back": (
        {"timestamps_ns": TIMES - (TIMES > 3.32e9) * 10**9, "fps": 30},
        ("step_back", "timestamp_ns", 100, 130),
    ),
    "another rate": ({"timestamps_ns": TIMES * 3 // 2, "fps": 30}, ("rate", "timestamp_ns", 0, ROWS, False)),
    "a gripper that switches": ({"state": np.c_[STATE, later(SWITCH, 2)], "action": np.c_[ACTION, SWITCH]}, None),
    "a gripper that holds something": (
        {"state": changed(STATE, (slice(None), 0), STATE[:, 0].clip(-0.2)), "action": ACTION},
        None,
    ),
    "a finger that rests until its command leaps": (
        {"state": np.c_[STATE, later(FINGER, DELAY)], "action": np.c_[ACTION, FINGER]},
        None,
    ),
    "an angle that wraps": ({"state": np.c_[STATE, np.arange(ROWS) / 20 % (2 * np.pi)], "action": None}, None),
    "a quaternion that changes its sign": (
        {
            "state": (unit := STATE / np.linalg.norm(STATE, axis=1, keepdims=True)) * (1 - 2 * SWITCH[:, None]),
            "action": None,
        },
        None,
    ),
    "no action at the start": ({"action": changed(ACTION, slice(9), np.nan)}, None),
}


@pytest.mark.parametrize("name", VALUE_FAULTS)
def test_values_and_times(tmp_path, name):
    parts, expected = VALUE_FAULTS[name]
    rows = found_in(tmp_path, **parts)
    assert len(rows) == bool(expected) and all(is_at(row, *expected) for row in rows), rows


def test_idle_ends(tmp_path):
    rows = np.arange(-30, ROWS + 20).clip(0, ROWS - 1)
    first, last = found_in(tmp_path, state=ACTION[rows], action=None, metadata={"expects_idle": True})
    assert is_at(first, "idle", None, 0, 30, False) and is_at(last, "idle", None, 270, 290, False)


def test_episodes_are_compared_with_each_other(front, tmp_path):
    episodes = {f"lab/{n}": {"state": wandering(n, 40 if n == 5 else 200 + n), "task": "wave"} for n in range(6)}
    episodes |= {"lab/again": episodes["lab/2"], "lab/other task": {"state": wandering(9, 40), "task": "nod"}}
    # One file for both, since x264 does not always encode the same frames alike.
    write(tmp_path / "once", {"film/a": {"streams": {"front": front}}})
    for name, pictures in (("a", clip := tmp_path / "once-front.mp4"), ("b", clip), ("c", front[::-1])):
        episodes[f"film/{name}"] = {"streams": {"front": pictures}}
    rare = changed(np.zeros(300), 7, 0.1)
    episodes["flat/one"] = {"state": np.c_[wandering(0, 300), np.ones(300), rare], "state_names": list("abcdef")}
    rows = epireel.check(write(tmp_path / "store", episodes), workers=1).findings.to_pylist()
    assert {(row["check"], row["episode"], row["detail"][:6]) for row in rows if row["check"] != "idle"} == {
        ("duplicate", "lab/again", "lab/2"),
        ("duplicate", "film/b", "film/a"),
        ("length", "lab/5", "1.3 s,"),
        ("constant", None, "e"),
        ("narrow", None, "f"),
    }


def test_limits_are_options(front, tmp_path):
    (row,) = found_in(tmp_path, {"black": 40}, streams={"front": changed(front, SPAN, front[SPAN] // 8)})
    assert is_at(row, "black", "front", 100, 130) and row["limit"] == 40 and 12 < row["value"] < 40
    assert not [row for row in epireel.check(tmp_path / "store").findings.to_pylist() if row["check"] == "black"]


@pytest.mark.parametrize("rows", [1, 2, 3, 9])
def test_the_shortest_episodes_and_the_smallest_pictures(tmp_path, rows):
    frames = np.random.default_rng(0).integers(50, 200, (rows, 2, 4, 3), np.uint8)
    with epireel.writer(tmp_path) as writer:
        streams = {"a": frames, "gel": frames[:, :1], "depth": frames[..., 0].astype(np.uint16)}
        writer.add("lab/one", fps=30, streams=streams, tactile="gel", state=STATE[:rows], action=ACTION[:rows])
        writer.add("lab/two", fps=0.5, state=np.full((rows, 2), np.nan))
    summary = epireel.check(tmp_path, workers=1)
    assert not summary.failed and set(summary.lags["frames"].to_pylist()) == {None}


@pytest.mark.heavy
def test_the_samples_are_sound(tmp_path):
    write_samples(tmp_path / "in", seconds=3, size=(72, 96))
    summary = epireel.check(converted(tmp_path / "in", tmp_path / "store"), workers=1)
    assert summary.ok and not any(summary.findings["spoils"].to_pylist()), summary


@pytest.mark.heavy
def test_the_real_datasets_are_sound(tmp_path):
    summary = epireel.check(converted(sorted(shared("real").glob("*-v?.?")), tmp_path / "store"))
    assert summary.ok and not any(summary.findings["spoils"].to_pylist()), summary
    lags = {(row["group"], row["key"]): row for row in summary.lags.to_pylist()}
    assert 6.5 <= lags["lerobot/g1-v2.1", "state"]["frames"] <= 9.5 and not lags["lerobot/g1-v2.1", "state"]["wrong"]
    assert lags["lerobot/gr00t-v2.0", "ego_view"]["frames"] is None
