"""What goes into `epireel.recorder` comes out, and what does not fit is refused at once."""

import errno
import itertools
import os
import shutil
import threading
import time

import cv2
import numpy as np
import pytest

import epireel
from support.commands import command, converted
from support.history import assert_tidy
from support.live import START_NS, STEP_NS, assert_rows, is_interrupted, jpeg, row, touch, until
from support.recordings import number_of, numbered

NUMBERS = itertools.count()


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("recorded") / "store"


@pytest.fixture(scope="module")
def recorder(out):
    """One for most tests, since its worker takes a second to start."""
    with epireel.recorder(out, fps=30, progress=False) as recorder:
        yield recorder
    command("verify", out, "--deep")
    assert_tidy(out)


@pytest.fixture
def name():
    return f"lab/run_{next(NUMBERS)}"


@pytest.mark.pins
@pytest.mark.parametrize("profile", ["seek", pytest.param("exact", marks=pytest.mark.heavy)])
def test_everything_that_goes_in_comes_out(tmp_path, profile):
    out, rig = tmp_path / "store", {"tactile": "touch", "state_names": ["x", "y"], "embodiment": "arm"}
    with epireel.recorder(out, fps=30, profile=profile, progress=False, **rig) as recorder:
        assert len(epireel.open(out)) == 0
        with recorder.episode("lab/a", task="open", metadata={"gain": np.float32(0.5)}, recording="monday") as episode:
            for number in range(70):
                columns = {"force": number and np.float64(number) / 3, "phase": "ab"[number % 2], "pose": np.eye(2)}
                episode.add(**row(number), action=[np.nan if number == 2 else number], columns=columns)
                for part in range(3):
                    at = START_NS + number * STEP_NS + part
                    episode.add_signal("imu", {"gyro": np.full(3, part, "i2")}, timestamp_ns=at)
            episode.outcome, episode.task = np.str_("success"), "open the jar"
        store = epireel.open(out)  # the end of the episode's block has committed it
    episode, facts = store["lab/a"], store.catalog.to_pylist()[0]
    assert_rows(episode, 70)
    expected = {"task": "open the jar", "outcome": "success", "embodiment": "arm", "recording": "monday", "fps": 30}
    assert facts.items() >= (expected | {"source": "lab", "profile": profile}).items()
    assert episode["force"].tolist() == [number / 3 for number in range(70)] and episode["phase"][3] == "b"
    assert np.array_equal(episode["pose"][69], np.eye(2)) and np.flatnonzero(~episode["action_valid"]).tolist() == [2]
    imu = episode.signals["imu"].to_pydict()
    assert imu["gyro"] == [[part] * 3 for part in range(3)] * 70 and imu["timestamp_ns"][4] == START_NS + STEP_NS + 1
    about = episode.metadata
    assert about["source_metadata"] == {"gain": 0.5} and about["state"]["names"] == ["x", "y"]
    assert not about["notes"] and not is_interrupted(episode) and episode["touch"].kind == "tactile"
    assert [key for key, stream in about["streams"].items() if stream["lossy"]] == ["front"] * (profile == "seek")
    errors = np.abs(episode["front"][:].astype(int) - list(map(numbered, range(70))))
    assert errors.mean() < 6 if profile == "seek" else not errors.any()
    chunk = next(out.glob("arrays.zarr/*/usb/c.*")).read_bytes()
    assert all(jpeg(number) in chunk for number in range(70))
    command("verify", out, "--deep")
    assert_tidy(out)
    assert_rows(converted(out, tmp_path / "copy")[0], 70)


def test_buffers_may_be_used_again_and_have_any_strides(recorder, out, name):
    picture, state, image = np.empty((48, 64, 3), "u1"), np.empty(2, "f4"), bytearray(5000)
    with recorder.episode(name) as episode:
        for number in range(40):
            picture[:], state[:] = numbered(number)[..., ::-1], number
            image[:] = jpeg(number).ljust(5000, b"\x55")  # as in a USB camera's buffer
            streams = {"bgr": picture[..., ::-1], "fortran": np.asfortranarray(numbered(number)), "usb": image}
            episode.add(streams=streams | {"plain": picture}, state=state, columns={"own": state})
            picture[:], state[:], image[:] = 0, -1, bytes(5000)
    stored = epireel.open(out)[name]
    for key in ("bgr", "fortran", "usb", "plain"):
        assert number_of(stored[key][:]) == list(range(40))
        assert stored[key][39][-1, 0].argmax() == (2 if key == "plain" else 0)
    assert stored["state"][:, 0].tolist() == stored["own"][:, 1].tolist() == list(range(40))


def test_broken_images_cost_their_rows_even_for_a_whole_second(recorder, out, name):
    broken = [5, *range(28, 62)]
    with recorder.episode(name) as episode:
        for number in range(65):
            episode.add(streams={"usb": jpeg(number)[: number % 3 * 300] if number in broken else jpeg(number)})
    stored = epireel.open(out)[name]
    assert np.flatnonzero(stored["bad"]).tolist() == broken
    assert number_of(stored["usb"][:][~stored["bad"]]) == [number for number in range(65) if number not in broken]


def test_rows_get_the_real_time_and_a_pause_is_noted(recorder, out, name):
    bounds = []
    with recorder.episode(name) as episode:
        for number in range(4):
            time.sleep(0.03)
            bounds.append(time.time_ns())
            episode.add(state=number)
            episode.add_signal("force", {"newtons": 1.5})
    stored = epireel.open(out)[name]
    times, signal = stored["timestamp_ns"], stored.signals["force"]["timestamp_ns"].to_numpy()
    assert (times > np.array(bounds) - 10**6).all() and (times <= signal).all() and (signal[:-1] < times[1:]).all()
    assert stored.metadata["clock"] == "recorded"
    with recorder.episode(f"{name}b") as episode:
        for number in range(40):
            episode.add(state=number, timestamp_ns=number * 2 * STEP_NS + (number > 20) * 5 * 10**8)
    slow, pause = epireel.open(out)[f"{name}b"].metadata["notes"]
    assert "12.6 a second" in slow and "0.57 s before row 21" in pause


def test_a_loop_far_faster_than_its_fps_gets_times_from_that_and_keeps_the_real_ones(recorder, out, name):
    with recorder.episode(name) as episode:
        for number in range(500):
            episode.add(state=[number])
            episode.add_signal("force", {"row": number})
    stored = epireel.open(out)[name]
    times, signal = stored["timestamp_ns"], stored.signals["force"]["timestamp_ns"].to_numpy()
    assert times.tolist() == [round(number * 1e9 / 30) for number in range(500)]
    assert (times <= signal).all() and (signal[:-1] <= times[1:]).all()
    assert abs(stored["recorded_timestamp_ns"][0] - time.time_ns()) < 10**12 and stored.metadata["notes"]


def test_a_signal_in_another_unit_does_not_cost_the_episode(recorder, out, name):
    with recorder.episode(name) as episode:
        for number in range(40):
            episode.add(state=[number], timestamp_ns=number * STEP_NS)
            episode.add_signal("imu", {"x": 1}, timestamp_ns=number * 33)
    stored = epireel.open(out)[name]
    assert "milliseconds" in stored.metadata["notes"][0]
    assert stored.signals["imu"]["recorded_timestamp_ns"].to_pylist() == list(range(0, 40 * 33, 33))


def test_threads_add_signals_beside_the_loop(recorder, out, name):
    def sense(key):
        for number in range(2000):
            episode.add_signal(key, {"number": number})

    with recorder.episode(name) as episode:
        threads = [threading.Thread(target=sense, args=(key,)) for key in ("left", "right")]
        for thread in threads:
            thread.start()
        for number in range(35):
            episode.add(streams={"front": numbered(number)})
        for thread in threads:
            thread.join()
    stored = epireel.open(out)[name]
    assert [stored.signals[key]["number"].to_pylist() for key in ("left", "right")] == [list(range(2000))] * 2
    assert number_of(stored["front"][:]) == list(range(35))


def _with(**streams):
    return {"streams": {key: each for key, each in (row(3)["streams"] | streams).items() if each is not ...}}


# Each with the fact that its message must give.
WRONG = {
    r"Frame 3 of front is uint8 \(24, 64, 3\).*48, 64, 3": _with(front=numbered(3)[:24]),
    "front is float64": _with(front=numbered(3) / 255),
    "front is None": _with(front=None),
    "front is a JPEG": _with(front=jpeg(3)),
    "usb is a JPEG of 9x7": _with(usb=cv2.imencode(".jpg", touch(3))[1]),
    "lacks the stream depth": _with(depth=...),
    "has the stream more": _with(more=numbered(3)),
    "3 numbers as the state.*2 numbers": {"state": [1, 2, 3]},
    "lacks the state": {"state": None},
    "one vector": {"state": np.zeros((2, 2))},
    "not numbers": {"state": ["a", "b"]},
    "has the action": {"action": [1]},
    "x must be a number": {"columns": {"x": None}},
    "back in time": {"timestamp_ns": START_NS},
    "integer nanoseconds": {"timestamp_ns": 1.8e9},
    "another clock": {"timestamp_ns": 2 * START_NS},
    "lacks timestamp_ns": {"timestamp_ns": None},
}


def test_a_row_that_does_not_fit_is_refused_at_once_and_costs_nothing(recorder, out, name):
    with recorder.episode(name) as episode:
        for first, fact in [
            ({}, "needs a stream"),
            (_with(usb=jpeg(0)[:-9]), "decodes"),
            (_with(state=jpeg(0)), "name"),
        ]:
            with pytest.raises(epireel.SourceError, match=fact):
                episode.add(**first)
        for number in range(3):
            episode.add(**row(number))
        for fact, given in WRONG.items():
            with pytest.raises(epireel.SourceError, match=fact):
                episode.add(**row(3) | given)
        episode.add_signal("imu", {"x": [1, 2]}, timestamp_ns=START_NS)
        for fact, (key, values, at) in {
            "shape": ("imu", {"x": [1]}, START_NS),
            "back in time": ("imu", {"x": [1, 2]}, START_NS - 1),
            "another clock": ("other", {"x": 1}, 5),
            "name": ("../x", {"x": 1}, START_NS),
        }.items():
            with pytest.raises(epireel.SourceError, match=fact):
                episode.add_signal(key, values, timestamp_ns=at)
        episode.add(**row(3))
    stored = epireel.open(out)[name]
    assert number_of(stored["front"][:]) == stored["state"][:, 0].tolist() == [0, 1, 2, 3]
    assert {key: len(stored.signals[key]) for key in stored.signals} == {"imu": 1}
    for late in (lambda: episode.add(**row(4)), episode.discard, lambda: setattr(episode, "outcome", "success")):
        with pytest.raises(epireel.UsageError, match="has ended"):
            late()


def test_times_in_milliseconds_are_refused_within_a_few_rows_and_those_rows_stay(recorder, out, name):
    with pytest.raises(epireel.SourceError, match="must be nanoseconds"), recorder.episode(name) as episode:
        for number in range(30):
            episode.add(state=[number], timestamp_ns=1_800_000_000_000 + 33 * number)
    until(lambda: name in epireel.open(out).catalog["id"].to_pylist())
    assert epireel.open(out)[name]["recorded_timestamp_ns"].tolist() == [1_800_000_000_000 + 33 * n for n in range(5)]


@pytest.mark.parametrize(("error", "outcome"), [(KeyboardInterrupt, None), (ZeroDivisionError, "failure")])
def test_an_exception_loses_no_row(recorder, out, name, error, outcome):
    with pytest.raises(error), recorder.episode(name) as episode:
        for number in range(33):
            episode.add(streams={"front": numbered(number)})
        episode.outcome = outcome
        raise error
    until(lambda: name in epireel.open(out).catalog["id"].to_pylist())
    stored = epireel.open(out)[name]
    assert number_of(stored["front"][:]) == list(range(33))
    assert is_interrupted(stored) and stored.outcome == (outcome or "interrupted")


def test_an_id_is_taken_unless_it_was_discarded_empty_or_removed(recorder, out, name):
    with recorder.episode(name):
        pass
    with recorder.episode(name) as episode:
        for number in range(40):
            episode.add(**row(number))
        with pytest.raises(epireel.UsageError, match="taken"):
            recorder.episode(name)
        episode.discard()
        episode.add(**row(40))
    for _ in range(2):  # the second has the same values as the removed one, and is still a new recording
        with recorder.episode(name) as episode:
            episode.add(state=[7])
            episode.add(state=[8])
        assert epireel.open(out)[name]["state"].tolist() == [[7], [8]]
        with pytest.raises(epireel.UsageError, match="taken"):
            recorder.episode(name)
        epireel.remove(out, episodes=name)


def test_an_id_that_a_writer_takes_meanwhile_costs_neither_episode(recorder, out, name):
    with recorder.episode(name) as episode:
        episode.add(state=[1])
        with epireel.writer(out, progress=False) as writer:
            writer.add(name, fps=30, state=[[2]])
    found = {each.id: each["state"].item() for each in epireel.open(out) if each.id.partition("-")[0] == name}
    assert found.pop(name) == 2 and list(found.values()) == [1]


def test_a_full_disk_is_an_error_and_the_rows_before_it_stay(recorder, out, name, monkeypatch):
    def cut_short(descriptor, pieces):
        return write(descriptor, bytes(pieces[0]))

    def full(descriptor, data):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write = os.write
    with pytest.raises(epireel.StoreError, match=r"No space left.*first 34 rows"), recorder.episode(name) as episode:
        for number in range(34):
            episode.add(streams={"front": numbered(number)}, columns={"mark": f"row {number}."})
        (values,) = out.glob(f"epireel.recording/{name.replace('/', '_')}-*/values")
        until(lambda: b"row 33." in values.read_bytes())
        with monkeypatch.context() as patch:
            patch.setattr(os, "writev", cut_short)
            patch.setattr(os, "write", full)
            until(lambda: episode.add(streams={"front": numbered(34)}, columns={"mark": ""}))
    until(lambda: name in epireel.open(out).catalog["id"].to_pylist())
    stored = epireel.open(out)[name]
    assert number_of(stored["front"][:]) == list(range(34)) and is_interrupted(stored)


def test_a_stalled_disk_makes_add_wait_and_drops_nothing(recorder, out, name, monkeypatch):
    def stalled(descriptor, pieces):
        is_free.wait()
        return writev(descriptor, pieces)

    writev, is_free = os.writev, threading.Event()
    with recorder.episode(name) as episode:
        monkeypatch.setattr(os, "writev", stalled)
        episode.add(state=[0])
        time.sleep(0.55)
        threading.Timer(0.1, is_free.set).start()
        episode.add(state=[1])
        assert is_free.is_set()
    assert epireel.open(out)[name]["state"].tolist() == [[0], [1]]


def test_a_folder_that_is_deleted_meanwhile_is_an_error(recorder, out, name):
    with pytest.raises(epireel.StoreError, match="was deleted"), recorder.episode(name) as episode:
        episode.add(state=[0])
        shutil.rmtree(next(out.glob(f"epireel.recording/{name.replace('/', '_')}-*")))


@pytest.mark.parametrize(
    ("given", "fact"),
    [
        ({"out": "s3://bucket/store"}, "folder.*epireel convert"),
        ({"fps": 0}, "fps"),
        ({"fps": float("nan")}, "fps"),
        ({"profile": "raw"}, "seek or exact"),
        ({"state_names": "xy"}, "state_names"),
    ],
)
def test_wrong_arguments_are_refused_before_anything_starts(tmp_path, given, fact):
    with pytest.raises(epireel.UsageError, match=fact):
        epireel.recorder(**{"out": tmp_path / "store", "fps": 30} | given)
    assert not list(tmp_path.iterdir())


@pytest.mark.heavy
def test_a_folder_with_other_files_is_refused_at_the_start(tmp_path):
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(epireel.UsageError, match="not an epireel store"), epireel.recorder(tmp_path, fps=30):
        pytest.fail("it has started")
    assert os.listdir(tmp_path) == ["thesis.tex"]


@pytest.mark.pins
def test_a_torn_jpeg_is_bad_and_exif_turns_none(recorder, out, name, tmp_path):
    pixels = cv2.resize(np.random.default_rng(0).integers(256, size=(24, 32, 3), dtype="u1"), (160, 120))
    good = cv2.imencode(".jpg", pixels)[1].tobytes()
    exif = b"Exif\0\0MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0"
    turned = good[:2] + b"\xff\xe1" + (len(exif) + 2).to_bytes(2) + exif + good[2:]
    images = [good, good[: len(good) // 3] + good[-2:], good, good[:2000] + good[5072:], turned]
    with recorder.episode(name) as episode:
        for image in images:
            episode.add(streams={"usb": image})
    with epireel.writer(tmp_path / "store", progress=False) as writer:
        writer.add("lab/a", fps=30, streams={"usb": images})
    assert cv2.imdecode(np.frombuffer(turned, "u1"), cv2.IMREAD_COLOR).shape == (160, 120, 3)
    until(lambda: name in epireel.open(out).catalog["id"].to_pylist())
    for stored in (epireel.open(out)[name], epireel.open(tmp_path / "store")[0]):
        assert np.flatnonzero(stored["bad"]).tolist() == [1, 3]
        assert np.array_equal(stored["usb"][4], cv2.imdecode(np.frombuffer(good, "u1"), cv2.IMREAD_COLOR)[..., ::-1])


def test_a_burst_at_the_start_is_taken_and_a_nan_rounds_no_integer(recorder, out, name):
    now, values = time.time_ns(), [START_NS + 1, float("nan"), 0, *[np.uint64(START_NS + 3)] * 9]
    times = [now + (50_000 * number if number < 6 else STEP_NS * number) for number in range(12)]
    with recorder.episode(name) as episode:
        for at, value in zip(times, values, strict=True):
            episode.add(columns={"hardware_ns": value}, timestamp_ns=at)
            time.sleep(0.008)
    until(lambda: name in epireel.open(out).catalog["id"].to_pylist())
    assert epireel.open(out)[name].table["hardware_ns"].to_pylist() == [START_NS + 1, None, 0, *[START_NS + 3] * 9]


@pytest.mark.parametrize("names", [["front", "front_source_index"], ["f" * 300]])
def test_a_name_that_no_commit_could_store_is_refused_at_once(names, recorder, name):
    with recorder.episode(name) as episode, pytest.raises(epireel.SourceError, match="cannot be the name of a stream"):
        episode.add(streams=dict.fromkeys(names, numbered(0)))
