"""The store of release 1.1.0, which has every later field. Expected values are those that its script put in."""

import io
import json
import os
import shutil
import subprocess
import tarfile

import numpy as np
import pytest

import epireel
from support.commands import command, python
from support.lerobot_datasets import TASKS
from support.recordings import decode, depth_frame, number_of, numbered
from support.shared import REPOSITORY

GOLDEN = REPOSITORY / "tests/golden" / "v1.1"
KARMA, TOP = "karma/20260602/episode_", "camera_top-images-rgb.mp4"
REQUIRES = {
    f"{KARMA}edited": [],
    f"{KARMA}excluded": ["excluded"],
    f"{KARMA}mirrored": ["mirrored"],
    f"{KARMA}sets": ["parameter_sets"],
    f"{KARMA}shifted": [],
    "lab/checked": ["check_marks"],
    "lerobot/depth/episode_000000": ["depth_table"],
    "lerobot/png/episode_000000": ["png"],
    "lerobot/shared/episode_000000": [],
    "lerobot/shared/episode_000001": ["task_spans"],
}


@pytest.fixture
def path(tmp_path):
    return shutil.copytree(GOLDEN / "store", tmp_path / "store")


def original(name, file):
    return GOLDEN / f"recordings/karma/20260602/episode_{name}" / file


@pytest.mark.parametrize("has_catalog", [True, False])
def test_it_reads_whole(path, has_catalog):
    if not has_catalog:
        (path / "episodes.parquet").unlink()
    store = epireel.open(path)
    assert {episode.id: episode.metadata["requires"] for episode in store} == REQUIRES
    edited, excluded, mirrored, sets, shifted, checked, depth, png, _, two_tasks = store
    assert (edited.outcome, edited.segments) == ("failure", [(0, 2), (4, 15)])
    assert edited["reward"].tolist() == [row / 2 for row in range(15)]
    assert edited.table["span"].to_pylist() == [None] * 5 + ["reach"] * 3 + [None] * 7
    assert edited.side_files["session_meta.json"] == original("edited", "session_meta.json").read_bytes()
    assert [each.id for each in (*store.select(operator="A"), *store.select(excluded=True))] == [edited.id, excluded.id]
    assert np.array_equal(mirrored["camera_top"][:], decode(original("mirrored", TOP))[:, :, ::-1])
    assert np.array_equal(sets["camera_top"][13], decode(original("sets", TOP))[13])
    assert number_of(shifted["camera_top"][:12]) == list(range(3, 15)) and shifted.segments == [(0, 12)]
    assert checked.table["bad_reasons"].to_pylist() == [[]] * 5 + [["black:front"]] * 4 + [[]] * 6
    assert np.array_equal(depth["top"][2], depth_frame(2, (32, 32)) % 4096 + 1000)
    assert np.array_equal(png["top"][2], numbered(2, 0, (24, 32)))
    assert two_tasks["task"].tolist() == [TASKS[0]] * 5 + [TASKS[1]] * 10


def test_its_recordings_are_skipped_and_its_edits_can_be_taken_back(path):
    summary = epireel.convert(GOLDEN / "recordings", path, workers=1, progress=False)
    assert (len(summary.skipped), summary.converted) == (10, [])
    assert "No problems." in command("verify", path, "--deep", "--against", GOLDEN / "recordings")
    for name in ("edited", "shifted"):
        epireel.label(path, episodes=f"*_{name}", undo=True)
    store = epireel.open(path)
    assert "reward" not in store[f"{KARMA}edited"]
    assert number_of(store[f"{KARMA}shifted"]["camera_top"][:]) == list(range(15))


READ_ALL = """
import epireel, hashlib, json, sys, warnings
warnings.simplefilter("ignore")
store, found = epireel.open(sys.argv[1]), {}
for name in json.loads(sys.argv[2]):
    try:
        episode = store[name]
        values = {key: hashlib.sha256(episode[key][:].tobytes()).hexdigest() for key in episode.keys()}
        found[name] = [values, episode.segments, episode.metadata["task"], episode.metadata["outcome"]]
    except epireel.EpireelError as error:
        found[name] = str(error)
print(json.dumps([epireel.__version__, found]))
"""


@pytest.fixture
def first_release(tmp_path):
    """A folder from which its package imports."""
    done = subprocess.run(
        ["git", "-C", REPOSITORY, "archive", "4b9f2324a6a99d0660ad875c436087be1317b687"], capture_output=True
    )
    if done.returncode:
        pytest.skip("release 1.0.0 is not in this checkout's git history")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extractall(folder := tmp_path / "released", filter="data")
    for part in ("converters", "readers", "schema"):
        (folder / part).rename(folder / "epireel" / part)
    return folder


@pytest.mark.heavy
@pytest.mark.parametrize("has_catalog", [True, False])
def test_the_first_release_reads_each_episode_rightly_or_refuses_it(path, first_release, has_catalog):
    if not has_catalog:
        (path / "episodes.parquet").unlink()
    arguments = READ_ALL, path, json.dumps([*REQUIRES, f"{KARMA}removed"])
    version, theirs = json.loads(python(*arguments, cwd=first_release, env=os.environ | {"PYTHONSAFEPATH": ""}))
    ours = json.loads(python(*arguments))[1]
    assert version == "1.0.0" and isinstance(theirs[f"{KARMA}removed"], str)
    for name, requires in REQUIRES.items():
        assert f"requires {requires[0]}" in theirs[name] if requires else theirs[name] == ours[name]
