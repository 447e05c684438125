"""A call that is killed or fails happens once or not at all, and a full disk can be emptied."""

import itertools
import json
import shutil
import subprocess
import sys
import threading
from functools import partial

import numpy as np
import pytest

import epireel
from support.commands import command, files_of
from support.edits import add, double
from support.history import assert_plain_tools_agree, assert_tidy, is_killed, is_out_of_space, seen
from support.history_model import run_model

CALLS = {
    "label": partial(epireel.label, outcome="partial", bad=(2, 4), reason="blur"),
    "shift": partial(epireel.shift, keys="front", frames=2, progress=False),
    "add-column": partial(epireel.add_column, name="twice", function=double, progress=False),
    "check": partial(epireel.check, mark=True, limits={"black": 20}, workers=1, progress=False),
    "undo": partial(epireel.label, undo=True),
    "redo": partial(epireel.label, redo=True),
    "remove": partial(epireel.remove, episodes="lab/a"),
    "overwrite": partial(add, episode_id="lab/c", rows=10, seed=9, overwrite=True),
    "prune": epireel.prune,
    "tag": partial(epireel.tag, name="second"),
}
FAULTS = {"kill": is_killed, "full": is_out_of_space, "full once": partial(is_out_of_space, stays_full=False)}


@pytest.fixture(scope="module")
def edited(tmp_path_factory):
    """It has a tag, a call to undo and one to redo."""
    path = tmp_path_factory.mktemp("edited") / "store"
    for seed, name in enumerate("abc"):
        add(path, f"lab/{name}", rows=10, seed=seed)
    epireel.tag(path, "first")
    epireel.shift(path, "front", 1, episodes="lab/[ab]", progress=False)
    epireel.label(path, episodes="lab/[ab]", span=(0, 3), text="reach")
    epireel.label(path, undo=True)
    return path


@pytest.mark.heavy
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("kind", CALLS)
def test_a_call_that_was_stopped_and_its_repeat_give_what_one_call_gives(edited, tmp_path, kind, fault):
    call, before = CALLS[kind], seen(edited)
    call(once := shutil.copytree(edited, tmp_path / "once"))
    after, tagged = seen(once), seen(once, "first")
    for point in itertools.count(1, 3 if fault == "kill" else 5):  # a file takes two changes, and two syncs
        path = shutil.copytree(edited, tmp_path / str(point))
        if not FAULTS[fault](point, partial(call, path)):
            assert seen(path) == after
            if fault != "full once" or point > 30:
                break
            continue
        is_late = kind == "add-column" and not json.loads((path / "epireel.json").read_text())["call"]  # its own files
        assert seen(path) in ([before, after] if kind in ("remove", "overwrite") or is_late else [before]), point
        try:
            call(path)
        except epireel.UsageError:  # the call that failed has still finished its removal
            assert kind == "remove" and fault != "kill"
        assert (seen(path), seen(path, "first")) == (after, tagged), point
        assert len(epireel.log(path)) == len(epireel.log(once)) or is_late, point
        epireel.tag(path, "first", delete=True)
        if kind == "tag":
            epireel.tag(path, "second", delete=True)
        assert_tidy(path) if fault == "kill" else assert_plain_tools_agree(path)
    assert point > 3 or kind == "prune"


def test_another_writer_takes_a_killed_edit_back_and_finishes_a_killed_removal(edited, tmp_path):
    path, before = shutil.copytree(edited, tmp_path / "store"), seen(edited)
    version = epireel.open(path).version
    assert is_killed(30, partial(CALLS["shift"], path)) and epireel.open(path).version == version
    assert "was stopped" in command("verify", path)
    assert "taken back" in command("tag", path, "second") and files_of(path).keys() - files_of(edited).keys() == {
        "history/tags/second.parquet"
    }
    assert is_killed(4, partial(CALLS["remove"], path)) and list(path.glob("arrays.zarr/lab_a*"))
    assert list(seen(path)) == list(seen(path, "first")) == ["lab/b", "lab/c"]
    again = shutil.copytree(path, tmp_path / "again")
    epireel.label(path, episodes="lab/c", task="other")
    command("remove", again, "--episodes", "lab/a", "--yes")
    for place in (path, again):
        assert not list(place.glob("arrays.zarr/lab_a*")) and seen(place)["lab/b"] == before["lab/b"]
    assert [call["kind"] for call in epireel.log(path, limit=3)] == ["label", "remove", "undo"]


def test_a_killed_conversion_is_logged_and_each_of_its_states_has_a_name(tmp_path):
    path, versions = tmp_path / "store", {}
    add(path, "lab/a")
    with epireel.writer(path, progress=False) as writer:
        for name in "bcd":
            writer.add(f"lab/{name}", fps=10, state=np.full(5, ord(name)))
            versions[epireel.open(path).version] = seen(path)
            assert all(seen(path, version) == state for version, state in versions.items())
        killed = shutil.copytree(path, tmp_path / "killed")
    assert epireel.open(path).version == list(versions)[-1] and len(versions) == 3
    for place in (path, killed):
        epireel.label(place, task="later")
        assert all(seen(place, version) == state for version, state in versions.items())
        call = epireel.log(place)[1]
        assert (call["added"], call["stopped"]) == (["lab/b", "lab/c", "lab/d"], place == killed)


def test_a_reader_sees_all_of_an_edit_or_none(small):
    writing = threading.Thread(target=lambda: [epireel.label(small, bad=(n, n + 1), reason="x") for n in range(30)])
    counts = set()
    writing.start()
    while writing.is_alive():
        store = epireel.open(small)
        counts.add(tuple(int(episode["bad"].sum()) for episode in store))
        assert len(set(store.catalog["bad_frames"].to_pylist())) == 1
    assert len(counts) > 2 and all(len(set(each)) == 1 for each in counts)


ON_A_SMALL_DISK = """
import os, shutil, subprocess, sys
import numpy as np, epireel
disk = sys.argv[1]
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk], check=True)
store, random = f"{disk}/store", np.random.default_rng(0)

def free():
    return shutil.disk_usage(disk).free

def fill():
    with open(f"{disk}/other", "ab", buffering=0) as file:
        while free():
            file.write(b"x" * 4096)

def fails(call):
    try:
        call()
    except epireel.EpireelError as error:
        return "No space left" in str(error)

def convert(count):
    with epireel.writer(store, progress=False) as writer:
        for number in range(count):
            frames = random.integers(0, 255, (20, 16, 16, 3), np.uint8)
            writer.add(f"lab/{number}", fps=30, streams={"cam": frames}, state=np.full(20, number))

convert(16)
before = free()
assert fails(lambda: epireel.shift(store, "cam", 2, progress=False)) and free() == before
assert {each["cam_source_index"][0] for each in epireel.open(store)} == {0}
epireel.shift(store, "cam", 2, episodes="lab/[2-4]", progress=False)
fill()
assert fails(lambda: epireel.label(store, task="no room"))
assert epireel.prune(store) > 45_000 and free() > 45_000
fill()
assert epireel.remove(store, episodes="lab/1*") and free() > 6 * 15_000 and len(epireel.open(store)) == 9

# A first conversion fills the disk, and leaves no room for its catalog or its entry in the log.
shutil.rmtree(store), os.remove(f"{disk}/other")
try:
    with epireel.writer(store, progress=False) as writer:
        for number in range(8):
            frames = random.integers(0, 255, (20, 16, 16, 3), np.uint8)
            writer.add(f"lab/{number}", fps=30, streams={"cam": frames}, state=np.full(20, number))
        fill()
except epireel.StoreError:
    assert epireel.remove(store, episodes="lab/[0-2]") and len(epireel.open(store)) == 5
    print([call["kind"] for call in epireel.log(store)])
"""


def test_a_failed_call_gives_its_space_back_and_remove_and_prune_work_on_a_full_disk(tmp_path):
    private = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*private, "true"], capture_output=True).returncode:
        pytest.skip("a small disk cannot be mounted here")
    done = subprocess.run([*private, sys.executable, "-c", ON_A_SMALL_DISK, tmp_path], capture_output=True, text=True)
    assert done.stdout == "['remove', 'convert']\n", done.stderr


@pytest.mark.heavy
@pytest.mark.parametrize("seed", range(3))
def test_random_calls_with_faults_against_a_model(tmp_path, seed):
    path = tmp_path / "store"
    assert (
        run_model(path, tmp_path / "twin", seed, 40, list(FAULTS.values()), partial(assert_plain_tools_agree, path)) > 5
    )
