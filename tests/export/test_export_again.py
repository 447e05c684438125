"""A second export into a folder: left alone if nothing has changed, and otherwise replaced only on request."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import epireel
from epireel.export import folder
from support.commands import command
from support.lerobot_cases import VERSION_2, load, written

ROWS = "data/chunk-000/file-000.parquet"


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    root = tmp_path_factory.mktemp("again")
    written(written(root / "store"), "lab/b", 5)
    epireel.export(root / "store", root / "out", progress=False)
    return root


@pytest.fixture
def root(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "copy")


def again(root, *flags, status=0):
    return command("export", root / "store", "--lerobot", root / "out", *flags, status=status)


def state_of(out):
    return {path: (path.stat().st_ctime_ns, path.read_bytes()) for path in out.rglob("*") if path.is_file()}


def change_a_byte(path):
    status, data = path.stat(), path.read_bytes()
    path.write_bytes(data[:9] + bytes([data[9] ^ 1]) + data[10:])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_an_unchanged_export_is_left_alone_without_reading_an_episode(root):
    (root / "out/.gitattributes").write_text("*.mp4 filter=lfs")
    os.utime(root / "out" / ROWS)
    shutil.rmtree(root / "store" / epireel.open(root / "store").catalog["table"][0].as_py().partition("/")[0])
    before = state_of(root / "out")
    assert "is up to date, with 2 episodes, 17 frames at 10 fps" in again(root, "--overwrite")
    summary = epireel.export(root / "store", root / "out")
    assert summary.is_unchanged and summary.notes() + "\n" == (root / "out/meta/epireel.txt").read_text()
    assert state_of(root / "out") == before


@pytest.mark.parametrize(
    ("change", "flags", "cause"),
    [
        (lambda root: epireel.label(root / "store", task="stir"), (), "the store"),
        (lambda root: None, ("--episodes", "*b"), "the selection"),
        (lambda root: None, VERSION_2, "the options"),
        (lambda root: None, ("--decode-all",), "the options"),
        (lambda root: (root / "out" / ROWS).unlink(), (), ROWS),
    ],
)
def test_a_change_is_named_and_needs_overwrite(change, flags, cause, root):
    change(root)
    before = state_of(root / "out")
    assert cause in again(root, *flags, status=2) and state_of(root / "out") == before
    assert "Wrote" in again(root, *flags, "--overwrite")
    command("export", root / "store", "--lerobot", root / "fresh", *flags)
    new, fresh = ({p.relative_to(at): v[1] for p, v in state_of(at).items()} for at in (root / "out", root / "fresh"))
    assert new == fresh and "up to date" in again(root, *flags)


def test_an_edit_that_keeps_size_and_time_is_noticed(root):
    shutil.rmtree(root / "out")
    again(root)
    assert "up to date" in again(root)
    change_a_byte(root / "out" / ROWS)
    assert ROWS in again(root, status=2)


def test_an_edit_is_noticed_after_all_files_were_touched_and_is_never_overwritten(root):
    change_a_byte(root / "out/meta/info.json")
    for path in sorted(state_of(root / "out"), key=lambda path: path.name == "epireel-export.json"):
        os.utime(path, (now := int(time.time()), now))
    assert "meta/info.json" in again(root, status=2)
    epireel.label(root / "store", task="stir")
    before = state_of(root / "out")
    assert "selection" not in again(root, status=2)
    assert "edited: meta/info.json" in again(root, "--overwrite", status=2) and state_of(root / "out") == before
    (root / "out/meta/epireel-export.json").write_text("{")
    assert "epireel-export.json cannot be read" in again(root, "--overwrite", status=2)


def test_other_code_does_not_trust_the_export(root, monkeypatch):
    monkeypatch.setattr(folder, "_software", lambda: "the next release")
    assert "epireel or one of its libraries" in again(root, status=2)


def test_overwrite_deletes_only_what_an_export_wrote(root):
    (root / "out/README.md").write_text("mine")
    (root / "out/.git").mkdir()
    assert "README.md" in again(root, status=2) and "README.md" in again(root, "--overwrite", status=2)
    (root / "out/README.md").rename(root / "out/.git/README.md")
    again(root, "--overwrite", *VERSION_2)
    assert sorted(os.listdir(root / "out")) == [".git", "data", "meta"] and not (root / "out" / ROWS).exists()
    (root / "out/meta/epireel-export.json").unlink()
    assert "is not empty" in again(root, "--overwrite", status=2)


@pytest.mark.parametrize("renames", range(5))
def test_ctrl_c_leaves_one_whole_dataset(renames, root, monkeypatch):
    rename, left = Path.rename, iter(range(renames, -99, -1))

    def interrupted(*given):
        if not next(left):
            raise KeyboardInterrupt
        return rename(*given)

    monkeypatch.setattr(Path, "rename", interrupted)
    again(root, "--episodes", "*b", "--overwrite", status=130)
    assert sorted(os.listdir(root / "out")) == ["data", "meta"]
    assert len(load(root / "out")["index"]) == (5 if renames else 17)


KILLED = """
import os, sys, epireel
left = iter(range(int(sys.argv[1]), -99, -1))
sys.addaudithook(lambda event, _: event == "os.rename" and not next(left) and os.kill(os.getpid(), 9))
epireel.export(epireel.open("store")[1:], "out", overwrite=True)
"""


@pytest.mark.heavy
@pytest.mark.parametrize("renames", [0, 2, 4])
def test_a_kill_leaves_no_half_dataset_and_the_next_export_finishes_the_move(renames, root):
    assert subprocess.run([sys.executable, "-c", KILLED, str(renames)], cwd=root, capture_output=True).returncode == -9
    assert (root / "out/meta").exists() == (not renames)
    assert "up to date" in again(root, *(["--episodes", "*b"] if renames else []))
    assert len(load(root / "out")["index"]) == (5 if renames else 17)
