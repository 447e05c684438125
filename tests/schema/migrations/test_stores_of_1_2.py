"""The golden stores of 1.2.0, whose history must stay readable. Expected values are those that make_v1_2.py put in."""

import json
import os
import runpy
import shutil

import pytest

import epireel
from epireel.checks.known import known_of
from support.commands import command
from support.edits import add, bad_rows, column
from support.history import seen
from support.recordings import depth_frame, number_of
from support.shared import REPOSITORY

GOLDEN = REPOSITORY / "tests/golden/v1.2"
VERSIONS = json.loads((GOLDEN / "versions.json").read_text())
pytestmark = pytest.mark.filterwarnings("ignore:.* removed since")


@pytest.fixture(params=["store", "killed"])
def path(request, tmp_path):
    """With new times, since its replaced files would have expired long ago."""
    path = shutil.copytree(GOLDEN / request.param, tmp_path / "store")
    for file in path.rglob("*"):
        os.utime(file)
    return path


def facts(store):
    """For each episode: its outcome, its seed, and the frame that its first row shows."""
    return {each.id: (each.outcome, each["state"][0, 1], each["front"][0][0, 0, 0] // 5) for each in store}


@pytest.mark.pins
def test_every_version_reads(path):
    now = epireel.open(path)
    assert now.version == VERSIONS[0] and [call["version"] for call in epireel.log(path)] == VERSIONS
    assert facts(now) == facts(epireel.open(path, at="edited")) == {"lab/a": ("failure", 0, 2), "lab/b": (None, 9, 0)}
    assert facts(epireel.open(path, at="converted")) == {"lab/a": (None, 0, 0), "lab/b": (None, 1, 0)}
    assert now[0]["reward"].tolist() == list(range(0, 16, 2)) and bad_rows(path, "lab/b") == [0, 1, 2]
    assert [len(seen(path, version)) for version in VERSIONS] == [2] * (len(VERSIONS) - 1) + [1]
    assert epireel.diff(path, "converted", "edited") == {
        "added": [],
        "removed": ["lab/c"],
        "changed": {"lab/a": ["outcome", "shifted", "masked", "columns"], "lab/b": ["content"]},
    }


def test_its_recordings_are_skipped_and_its_calls_are_undone_and_redone(path):
    assert add(path, "lab/b", rows=8, seed=9).skipped and add(path, "lab/c", rows=8, seed=2).skipped
    assert epireel.open(path).version == VERSIONS[0] and "Note" not in command("verify", path, "--deep")
    epireel.label(path, redo=True)
    assert column(path, "task") == [None, "undone"]
    for _ in range(3):
        epireel.label(path, undo=True)
    assert facts(epireel.open(path))["lab/b"] == (None, 1, 0) and not bad_rows(path, "lab/b")
    assert "permanent" in command("label", path, "--undo", status=2)


def test_a_mapped_store_reads_is_vouched_for_and_is_still_skipped(tmp_path):
    folder = shutil.copytree(GOLDEN / "mapped", tmp_path / "mapped")
    store = epireel.open(folder / "store")
    assert [number_of(episode["view"][:]) for episode in store] == [[2, 4, 6, 8], [12, 14, 16]]
    sample = store.windows(3, keys="state")[-1]
    assert sample["state"].tolist() == [[0, 24], [0, 28], [0, 32]] and sample["state_mask"].tolist() == [False, True]
    assert "No problems" in command("verify", store.name, "--deep", "--against", folder / "cubes")
    mapping = runpy.run_path(GOLDEN.with_name("make_v1_2_mapped.py"))["MAPPING"]
    assert len(epireel.convert(folder / "cubes", store.name, mapping=mapping, progress=False).skipped) == 2


@pytest.mark.pins
def test_the_newer_sources_are_still_skipped_and_what_a_recorder_left_is_committed(tmp_path):
    folder = shutil.copytree(GOLDEN / "ways_in", tmp_path / "ways_in")
    assert len(epireel.convert(folder / "in", folder / "store", recorded_fps=5, workers=1, progress=False).skipped) == 3
    arm, live, cubes, bag = epireel.open(folder / "store")
    assert arm["action"].tolist() == [[10, 11], [12, 13], [14, 15]] and bag["state"][2].tolist() == pytest.approx(
        [0.2, -0.2]
    )
    assert (cubes["depth"][2] == depth_frame(2)).all() and "png16" in cubes.metadata["requires"]
    assert number_of(live["front"][:]) == live["state"][:, 0].tolist() == list(range(33))
    assert "No problems" in command(
        "verify", folder / "store", "--deep", "--where", "source!=lab", "--against", folder / "in"
    )


def test_a_checked_store_has_its_findings_at_each_version(tmp_path):
    """Frame n has the level 5n, so a limit of 12 finds three black rows, and one of 22 five."""
    path = shutil.copytree(GOLDEN / "checked", tmp_path / "checked")

    def found(at, name):
        standing, findings = known_of(epireel.open(path, at=at)[name])
        return standing, {
            (each.check, each.start, each.stop) for each in findings if each.check in ("black", "duplicate")
        }

    assert found("checked", "lab/a") == ("checked", {("black", 0, 3)})
    assert found(None, "lab/a") == ("out of date", {("black", 0, 4)})
    assert found(None, "lab/b") == found(None, "lab/c") == ("checked", {("black", 0, 5), ("duplicate", 0, 8)})
    assert "wrong to learn from" in command("export", path, "--lerobot", tmp_path / "out", status=2)
    assert "No problems" in command("verify", path)
