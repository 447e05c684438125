"""Kills, interrupts, full disks and concurrent writers lose nothing."""

import itertools
import os
import shutil
import signal
import subprocess
import time
from functools import partial

import psutil
import pytest

import epireel
from epireel.converters.ph2d.sample import write_metadata
from epireel.schema.storage import open_storage
from support.commands import EPIREEL, converted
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


def test_data_is_synced_before_its_record_and_the_record_before_any_deletion(overwrite, monkeypatch):
    source, store = overwrite
    events, real = [], {name: getattr(os, name) for name in ("fsync", "replace", "unlink")}
    for name in real:

        def spy(*arguments, name=name, **options):
            events.append(
                (name, os.readlink(f"/proc/self/fd/{arguments[0]}") if name == "fsync" else str(arguments[-1]))
            )
            return real[name](*arguments, **options)

        monkeypatch.setattr(os, name, spy)
    episode = converted(source / "001-grasp/processed_episode_0.hdf5", store, overwrite=True)[0]
    commit = next(number for number, (name, path) in enumerate(events) if name == "replace" and "/records/" in path)
    assert len(episode.metadata["side_files"]) == 2
    for path in (*episode.metadata["files"], *episode.metadata["side_files"]):
        assert {("fsync", f"{store / path}.tmp"), ("fsync", str((store / path).parent))} <= set(events[:commit])
    assert [name for name, _ in events].index("unlink") > events.index(("fsync", str(store / "records"))) > commit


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
    arguments = [*EPIREEL, "convert", source, "--out", store, "--workers", "2", "--profile", "seek", *flags]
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
