"""Killed recorders, killed workers, and others that use the store meanwhile."""

import itertools
import os
import shutil
import signal
import time
from contextlib import suppress

import psutil
import pytest

import epireel
from epireel.schema.video import encoder
from support.commands import command, converted, files_of
from support.history import assert_tidy, is_killed, is_out_of_space
from support.live import assert_rows, is_interrupted, recording_process, row, until
from support.recordings import number_of, ph2d_file

# The second that a kill may lose has passed when it pauses.
PAUSES_AFTER_40_ROWS = """
with recorder.episode("lab/a", task="open the jar") as episode:
    for number in range(40):
        episode.add(**row(number))
    time.sleep(1)
    pause()
"""


def next_writer(store):
    with epireel.writer(store, progress=False):
        pass


def ids(store):
    return epireel.open(store).catalog["id"].to_pylist()


def own_worker(store):
    (worker,) = [child for child in psutil.Process().children() if child.is_running() and _serves(child, store)]
    return worker


def _serves(process, store):
    with suppress(psutil.Error):
        return str(store) in process.cmdline()


@pytest.fixture(scope="module")
def _left(tmp_path_factory):
    store = tmp_path_factory.mktemp("left") / "store"
    with recording_process(store, PAUSES_AFTER_40_ROWS) as process:
        assert process.stdout.readline()
        until(lambda: list(store.glob("epireel.recording/*/0.chunks")))
        (worker,) = psutil.Process(process.pid).children()
    until(lambda: not _serves(worker, store))
    return store


@pytest.fixture
def left(_left, tmp_path):
    """A store whose recorder was killed, with one segment encoded and one not."""
    return shutil.copytree(_left, tmp_path / "store")


def assert_recovered(store, rows=40):
    episode = epireel.open(store)["lab/a"]
    assert_rows(episode, rows)
    assert (episode.task, episode.outcome, is_interrupted(episode)) == ("open the jar", "interrupted", True)
    assert not (store / "epireel.recording").exists() or not os.listdir(store / "epireel.recording")


def test_the_next_writer_commits_what_a_kill_left_once(left):
    next_writer(left)
    assert_recovered(left)
    before = files_of(left)
    next_writer(left)
    assert files_of(left) == before and ids(left) == ["lab/a"]
    assert_tidy(left)


def test_convert_commits_it_too_and_other_calls_leave_it_alone(left, tmp_path):
    before = files_of(left / "epireel.recording")
    epireel.tag(left, "empty")
    epireel.prune(left)
    assert "has left 1 episode" in command("verify", left) and files_of(left / "epireel.recording") == before
    ph2d_file(tmp_path / "in", frames=5)
    assert len(converted(tmp_path / "in", left)) == 2
    assert_recovered(left)
    assert "lab/a" in epireel.diff(left, "empty")["added"] and len(epireel.open(left, at="empty")) == 0


@pytest.mark.parametrize("file", ["values", "30.frames"])
def test_a_last_write_that_was_cut_off_costs_only_its_row(left, file):
    (path,) = left.glob(f"epireel.recording/*/{file}")
    os.truncate(path, path.stat().st_size - 5)
    next_writer(left)
    if file == "values":
        assert_recovered(left, 39)
    else:  # only a power cut leaves a row without its frames
        episode = epireel.open(left)[0]
        assert number_of(episode["front"][:39]) == list(range(39)) and episode["bad"].tolist() == [False] * 39 + [True]


@pytest.mark.parametrize("file", ["episode.json", "0.chunks"])
def test_what_cannot_be_committed_stays_and_stops_no_writer(left, file, capsys):
    (path,) = left.glob(f"epireel.recording/*/{file}")
    whole = path.read_bytes()
    path.write_bytes(bytes(50) + whole[50:])
    with epireel.writer(left) as opened:
        opened.add("lab/b", fps=30, state=[[1]])
    assert f"{file} is damaged" in capsys.readouterr().err and ids(left) == ["lab/b"]
    path.write_bytes(whole)
    next_writer(left)
    assert_recovered(left)


def test_the_end_may_be_encoded_otherwise_than_the_start(left, monkeypatch):
    """As by another version of PyAV."""
    for options in ("_H264_OPTIONS", "_LOSSLESS_OPTIONS"):
        monkeypatch.setitem(getattr(encoder, options), "tune", "psnr")
    next_writer(left)
    assert_recovered(left)


def test_an_episode_that_is_removed_before_its_folder_is_deleted_stays_out(left, tmp_path):
    kept = shutil.copytree(left / "epireel.recording", tmp_path / "kept")
    next_writer(left)
    epireel.remove(left, episodes="lab/a")
    shutil.copytree(kept, left / "epireel.recording")
    next_writer(left)
    assert not ids(left) and not (left / "epireel.recording").exists()


@pytest.mark.heavy
@pytest.mark.parametrize("stops", [is_killed, is_out_of_space])
def test_a_commit_that_stops_at_any_change_to_the_disk_is_finished_once(_left, tmp_path, stops):
    def commit():
        next_writer(store)
        if not ids(store):  # it was only a note
            raise epireel.StoreError("No space left on device")

    for point in itertools.count(1, 1 if stops is is_killed else 4):
        store = shutil.copytree(_left, tmp_path / str(point))
        has_stopped = stops(point, commit)
        next_writer(store)
        assert_recovered(store)
        assert ids(store) == ["lab/a"] and len(epireel.log(store)) == len(list(store.glob("tables/*"))) == 1
        if not has_stopped:
            break
    assert point > 20


@pytest.mark.heavy
def test_a_kill_in_a_running_loop_loses_under_a_second_even_with_a_stopped_encoder_and_a_forked_child(tmp_path):
    body = """
with recorder.episode("lab/a", task="open the jar") as episode:
    if not os.fork():
        sys.stdin.readline()
        os._exit(0)
    for number in range(4000):
        episode.add(**row(number))
        print(number, flush=True)
        time.sleep(1 / 30)
"""
    with recording_process(store := tmp_path / "store", body) as process:
        process.stdout.readline()
        (worker,) = [child for child in psutil.Process(process.pid).children() if "serve" in child.cmdline()[2]]
        worker.suspend()
        while int(process.stdout.readline()) < 65:
            pass
        process.kill()
        process.wait()
        worker.resume()
        with epireel.recorder(store, fps=30, progress=False) as recorder:
            assert len(epireel.open(store)["lab/a"]) > 35
            with pytest.raises(epireel.UsageError, match="taken"):
                recorder.episode("lab/a")
    assert_recovered(store, None)
    command("verify", store, "--deep")


@pytest.mark.heavy
def test_ctrl_c_loses_no_row(tmp_path):
    body = PAUSES_AFTER_40_ROWS.replace("time.sleep(1)", "import signal; signal.signal(2, signal.default_int_handler)")
    with recording_process(store := tmp_path / "store", body) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert process.wait() == -signal.SIGINT
    assert_recovered(store)


@pytest.mark.heavy
def test_two_recorders_share_a_store_while_others_use_it(tmp_path):
    store = tmp_path / "store"
    with recording_process(store, PAUSES_AFTER_40_ROWS) as process:
        with epireel.recorder(store, fps=30, tactile="touch", progress=False) as recorder:
            process.stdout.readline()
            with pytest.raises(epireel.UsageError, match="being recorded"):
                recorder.episode("lab/a")
            with recorder.episode("lab/b") as episode:
                episode.add(**row(0))
            with recorder.episode("lab/c") as episode:
                for number in range(35):
                    episode.add(**row(number))
                next_writer(store)
                epireel.label(store, outcome="failure")
                epireel.prune(store)
                assert "at work on 2 episodes" in command("verify", store) and ids(store) == ["lab/b"]
                print(file=process.stdin, flush=True)  # so both commit at once
        assert process.wait() == 0
    for episode, rows in zip(epireel.open(store), (40, 1, 35), strict=True):
        assert_rows(episode, rows)
        assert not is_interrupted(episode)
    assert_tidy(store)


@pytest.mark.heavy
def test_a_run_that_holds_the_lock_holds_up_no_episode_and_a_kill_meanwhile_interrupts_none(tmp_path):
    body = """
for name in ("lab/a", "lab/b"):
    with recorder.episode(name) as episode:
        for number in range(35):
            episode.add(**row(number))
        episode.outcome = "success"
pause()
"""
    store = tmp_path / "store"
    with epireel.writer(store, progress=False) as opened:
        opened.add("lab/first", fps=30, state=[[1]])
        with recording_process(store, body) as process:
            assert process.stdout.readline() and ids(store) == ["lab/first"]
            (worker,) = psutil.Process(process.pid).children()
        until(lambda: not _serves(worker, store))
    holder = epireel.writer(store, progress=False)
    with epireel.recorder(store, fps=30, tactile="touch", wait=False, progress=False) as recorder, holder:
        with recorder.episode("lab/c") as episode:
            for number in range(35):
                episode.add(**row(number))
            episode.outcome = "success"
        assert "lab/c" not in ids(store)
    for name in ("lab/a", "lab/b", "lab/c"):
        assert_rows(episode := epireel.open(store)[name], 35)
        assert episode.outcome == "success" and not is_interrupted(episode)


@pytest.mark.heavy
def test_a_loop_keeps_to_the_encoder_before_its_frames_fill_the_disk(tmp_path, monkeypatch):
    store, usage = tmp_path / "store", shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    with epireel.recorder(store, fps=30, tactile="touch", progress=False) as recorder:
        with recorder.episode("lab/a") as episode:
            (worker := own_worker(store)).suspend()
            for number in range(100):
                episode.add(**row(number))
            until(lambda: list(store.glob("epireel.recording/*/30.frames")))
            time.sleep(0.3)
            waiting = sorted(path.name for path in store.glob("epireel.recording/*/*.frames"))
            worker.resume()
        assert waiting == ["0.frames", "30.frames"]
        assert_rows(epireel.open(store)["lab/a"], 100)


@pytest.mark.heavy
def test_a_worker_that_falls_behind_and_then_dies_loses_nothing(tmp_path):
    store = tmp_path / "store"
    with epireel.recorder(store, fps=30, tactile="touch", progress=False) as recorder:
        with recorder.episode("lab/a") as episode:
            (worker := own_worker(store)).suspend()
            for number in range(100):
                episode.add(**row(number))
            until(lambda: list(store.glob("epireel.recording/*/90.frames")))
            worker.kill()
            until(lambda: not worker.is_running())
            episode.add(**row(100))
        assert_rows(epireel.open(store)["lab/a"], 101)
    assert not is_interrupted(epireel.open(store)[0])


def test_a_copy_says_what_it_lacks_and_a_removal_erases_what_a_killed_commit_left(left, tmp_path):
    shutil.copytree(left / "epireel.recording", tmp_path / "kept")
    next_writer(left)
    shutil.copytree(tmp_path / "kept", left / "epireel.recording")
    assert "has left 1 episode" in command("convert", left, "--out", tmp_path / "copy")
    epireel.remove(left, episodes="lab/a")
    assert not ids(left) and not any(b"open the jar" in data for data in files_of(left).values())
