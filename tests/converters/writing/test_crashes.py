"""Kills, interrupts, full disks and concurrent writers lose nothing."""

import errno
import itertools
import math
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from types import SimpleNamespace

import psutil
import pyarrow.compute as pc
import pytest

import epireel
from epireel.common.progress import Progress
from epireel.converters.ph2d.sample import write_metadata
from epireel.converters.pipeline import executors, run
from epireel.schema.storage import open_storage
from support.commands import converted, refusal
from support.history import assert_tidy, is_killed, is_out_of_space
from support.recordings import karma_episode, number_of, ph2d_file


def lengths(path):
    """Of each episode, having read all of it."""
    found = {}
    for episode in epireel.open(path):
        for name in episode.metadata["streams"]:
            assert number_of(episode[name]) == episode[f"{name}_source_index"].tolist()
        assert episode.side_files and all(episode.side_files.values())
        found[episode.id[-1]] = len(episode.table)
    return found


@pytest.fixture
def overwrite(tmp_path):
    """A store of episodes 0 and 1, and a source in which 0 has changed, 2 is new, and the index has grown."""
    source = tmp_path / "in"
    for number in (0, 1):
        ph2d_file(source, number=number, frames=5)
    write_metadata(source, {"001-grasp": "human_zed"})
    converted(source, tmp_path / "before")
    write_metadata(source, {"001-grasp": "human_zed", "002-later": "human_zed"})
    for number in (0, 2):
        ph2d_file(source, number=number, frames=6)
    return source, tmp_path / "before"


def finish(source, store, was_there):
    if was_there or (store / "epireel.json").exists():
        found = lengths(store)
        assert not was_there or (found["0"] in (5, 6) and found["1"] == 5)
    converted(source, store, overwrite=True)
    assert lengths(store) == {"0": 6, "1": 5, "2": 6}
    assert_tidy(store)


@pytest.mark.heavy
@pytest.mark.parametrize("was_there", [True, False])
def test_sigkill_at_every_change_to_the_disk(overwrite, tmp_path, was_there):
    source, before = overwrite
    for point in itertools.count(1):
        store = shutil.copytree(before, tmp_path / str(point)) if was_there else tmp_path / str(point)
        if not is_killed(point, partial(converted, source, store, overwrite=True)):
            break
        finish(source, store, was_there)
    assert point > 50


@pytest.mark.heavy
def test_a_full_disk_at_each_write_in_turn(overwrite, tmp_path):
    source, before = overwrite
    for point in itertools.count(1):
        store, stays_full = shutil.copytree(before, tmp_path / str(point)), point % 3 != 0
        if not is_out_of_space(point, partial(converted, source, store, overwrite=True), stays_full):
            break
        finish(source, store, was_there=True)
    assert point > 40


@pytest.fixture
def events(monkeypatch):
    """Each sync, renaming and deletion, with its path."""
    events, real = [], {name: getattr(os, name) for name in ("fsync", "replace", "unlink")}
    for name in real:

        def spy(*arguments, name=name, **options):
            events.append(
                (name, os.readlink(f"/proc/self/fd/{arguments[0]}") if name == "fsync" else str(arguments[-1]))
            )
            return real[name](*arguments, **options)

        monkeypatch.setattr(os, name, spy)
    return events


def assert_durable_before_its_record(episode, store, events):
    record = store / epireel.open(store).catalog.filter(pc.field("id") == episode.id)["record"][0].as_py()
    commit = events.index(("replace", str(record)))
    assert ("fsync", f"{record}.tmp") in events[:commit]
    for path in (store / name for name in (*episode.metadata["files"], *episode.metadata["side_files"])):
        made = events.index(("replace", str(path)))
        assert ("fsync", f"{path}.tmp") in events[:made] or ("fsync", str(path)) in events[made:commit]
        folders = [folder for folder in path.parents if folder.is_relative_to(store) and folder != store]
        assert {("fsync", str(folder)) for folder in folders} <= set(events[made:commit])
    return commit


def test_data_is_synced_before_its_record_and_the_record_before_any_deletion(overwrite, events):
    source, store = overwrite
    episode = converted(source / "001-grasp/processed_episode_0.hdf5", store, overwrite=True)[0]
    assert len(episode.metadata["side_files"]) == 2
    commit = assert_durable_before_its_record(episode, store, events)
    assert [name for name, _ in events].index("unlink") > events.index(("fsync", str(store / "records"))) > commit


@pytest.fixture
def five(tmp_path, monkeypatch):
    """Episodes that make one group, however slow the machine is."""
    monkeypatch.setattr(run, "_GROUP_S", math.inf)
    for number in range(5):
        ph2d_file(tmp_path / "in", number=number, frames=5)
    write_metadata(tmp_path / "in", {"001-grasp": "human_zed"})
    return tmp_path / "in"


@pytest.mark.parametrize(("seconds", "groups"), [(math.inf, 1), (0, 5)])
def test_a_group_is_durable_before_it_is_reported(five, tmp_path, events, monkeypatch, seconds, groups):
    monkeypatch.setattr(run, "_GROUP_S", seconds)
    monkeypatch.setattr(Progress, "advance", lambda _, line: events.append(("reported", line)))
    records = ("fsync", str((store := tmp_path / "store") / "records"))
    for episode in converted(five, store):
        commit = assert_durable_before_its_record(episode, store, events)
        assert records in events[commit : events.index(("reported", f"converted {episode.id}"))]
    assert events.count(records) == groups and len(lengths(store)) == 5


def test_a_failed_sync_commits_none_of_its_group(five, tmp_path, monkeypatch):
    failed = []

    def fail_once(descriptor):
        if "/tables/" in os.readlink(f"/proc/self/fd/{descriptor}") and not failed:
            failed.append(descriptor)
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(os, "fsync", fail_once)
    store = tmp_path / "store"
    assert refusal(five, store).count("Input/output error") == 5
    assert not lengths(store) and len(converted(five, store)) == 5
    assert_tidy(store)


def test_a_group_whose_records_fail_midway_is_taken_back(five, tmp_path, monkeypatch):
    seen, replace = [], os.replace

    def fail_the_third(old, new):
        seen.extend([new] * ("/records/" in str(new)))
        if len(seen) == 3 and new == seen[-1]:
            seen.append(None)
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        replace(old, new)

    monkeypatch.setattr(os, "replace", fail_the_third)
    store = tmp_path / "store"
    assert refusal(five, store).count("Input/output error") == 5
    assert not lengths(store) and len(converted(five, store)) == 5
    assert_tidy(store)


@pytest.mark.parametrize(("place", "kept"), [("tables", 2), ("records", 5)])
def test_ctrl_c_keeps_the_finished_episodes_of_a_group(five, tmp_path, monkeypatch, place, kept):
    seen, replace = [], os.replace

    def interrupt_the_third(old, new):
        seen.extend([new] if f"/{place}/" in str(new) else [])
        if len(seen) == 3 and seen[-1] == new:
            signal.raise_signal(signal.SIGINT)
        replace(old, new)

    monkeypatch.setattr(os, "replace", interrupt_the_third)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            converted(five, store := tmp_path / "store")
    finally:
        signal.signal(signal.SIGINT, handler)
    assert len(lengths(store)) == kept
    assert_tidy(store)


@pytest.mark.heavy
def test_sigkill_within_a_group_of_duplicates(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "_GROUP_S", math.inf)
    first = karma_episode(source := tmp_path / "in", "episode_000000_0", seconds=1)
    for name in "12":
        shutil.copytree(first, first.with_name(f"episode_000000_{name}"))

    def convert(store, point, replace=os.replace):
        records = itertools.count(1)

        def die_at_a_record(old, new):
            if "/records/" in str(new) and next(records) == point:
                os.kill(os.getpid(), signal.SIGKILL)
            replace(old, new)

        os.replace = die_at_a_record
        converted(source, store)

    for point in range(1, 8):  # three are added, two of those amended, and two copied into the history
        store = tmp_path / str(point)
        assert is_killed(math.inf, partial(convert, store, point))
        assert len(lengths(store)) == min(point - 1, 3)
        assert len(set(converted(source, store).catalog["recording"].to_pylist())) == 1 and len(lengths(store)) == 3
        assert_tidy(store)


def test_a_node_of_a_cluster_syncs_its_own_files(tmp_path, events, monkeypatch):
    storage = open_storage(tmp_path).unsynced()
    storage.create("here", b"x")
    monkeypatch.setattr(os, "uname", lambda: SimpleNamespace(nodename="another machine"))
    pickle.loads(pickle.dumps(storage)).create("there", b"x")
    assert [path for name, path in events if name == "fsync"] == [str(tmp_path / "there.tmp"), f"{tmp_path}"]


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    root = tmp_path_factory.mktemp("many")
    first = karma_episode(root, "episode_000000_0", seconds=8)
    for name in "123456789abcdef":
        shutil.copytree(first, first.with_name(f"episode_000000_{name}"))
    return root


def hear_ctrl_c():
    """A test run in the background of a shell passes on an ignored SIGINT."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def start(source, store, *flags):
    """With short groups, so that a quick machine makes several too."""
    code = "from epireel import cli; from epireel.converters.pipeline import run; run._GROUP_S = 0.1; cli.main()"
    arguments = [
        sys.executable,
        "-c",
        code,
        "convert",
        source,
        "--out",
        store,
        "--workers",
        "2",
        "--profile",
        "seek",
        *flags,
    ]
    return subprocess.Popen(
        arguments, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True, preexec_fn=hear_ctrl_c
    )


def wait_for_an_episode(process):
    assert "converted" in process.stderr.readline()
    return [child for child in psutil.Process(process.pid).children() if "LokyProcess" in " ".join(child.cmdline())]


@pytest.mark.heavy
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_stopping_a_run_with_workers(many, tmp_path, number):
    with start(many, store := tmp_path / "store") as process:
        workers = wait_for_an_episode(process)
        process.send_signal(number)
        rest = process.stderr.read()  # it ends when the workers, which share it, have ended too
    assert len(workers) == 2 and "Traceback" not in rest and 0 < len(lengths(store)) < 16
    if number == signal.SIGINT:
        assert process.returncode == 130 and "Interrupted" in rest
        assert_tidy(store)
    assert len(converted(many, store, profile="seek")) == 16
    assert_tidy(store)


@pytest.mark.heavy
def test_a_dead_workers_episode_is_done_again(many, tmp_path):
    with start(many, store := tmp_path / "store") as process:
        wait_for_an_episode(process)[0].kill()
        process.stderr.read()
    assert process.returncode == 0 and len(lengths(store)) == 16
    assert_tidy(store)


@pytest.mark.heavy
def test_a_dead_worker_fails_none_of_the_jobs_that_were_sent_ahead(monkeypatch):
    class Short:
        def __init__(self, number):
            self.id = number

        def execute(self):
            return os._exit(1) if self.id == 20 else self.id

        def failed(self, cause):
            return -self.id

    monkeypatch.setattr(executors, "_AHEAD_S", 1e6)
    results = executors.run_in_processes([Short(number) for number in range(60)], 2)
    assert sorted(results) == [-20, *range(20), *range(21, 60)]


@pytest.mark.heavy
def test_two_writers_take_turns_while_a_reader_reads(many, recordings, tmp_path):
    converted(recordings / "PH2D", store := tmp_path / "store")
    with open_storage(store).lock(print):
        writers = [start(many, store), start(many, store)]
        assert all("Waiting" in writer.stderr.readline() for writer in writers)
    counts = set()
    while any(writer.poll() is None for writer in writers):
        opened = epireel.open(store)
        counts.add(len(opened))
        assert all(len(episode.table) == len(episode) for episode in opened)
        time.sleep(0.02)
    assert sorted(writer.communicate()[1].count("converted") for writer in writers) == [0, 16]
    assert [writer.returncode for writer in writers] == [0, 0] and min(counts) >= 2 and len(counts) > 2
    assert_tidy(store)
