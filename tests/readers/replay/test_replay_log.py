"""The replay log: what an address has received, by content and by outcome."""

import json
import os
import pty
import shutil
import subprocess

import numpy as np
import pytest

import epireel
from epireel.readers.replay.log import ReplayLog
from support.commands import EPIREEL, command, converted
from support.recordings import age, karma_episode
from support.servers import prefix_server

FIRST, SECOND = "karma/20260602/episode_101500_0a1b2c3d", "karma/20260602/episode_102000_0a1b2c3e"


@pytest.fixture
def server():
    with prefix_server() as recorder:
        yield recorder


@pytest.fixture(scope="module")
def rollout(tmp_path_factory):
    """A folder with the recording in `in`, and its `store`."""
    root = tmp_path_factory.mktemp("rollout")
    karma_episode(root / "in", seconds=0.3)
    age(root)
    converted(root / "in", root / "store")
    return root


def renamed(rollout, out):
    shutil.copytree(rollout / "in" / "20260602" / "episode_101500_0a1b2c3d", out / "20260603" / "episode_090000_ab")
    return out


WAYS = {
    "a copy": lambda root, out: shutil.copytree(root / "store", out),
    "another profile": lambda root, out: converted(root / "in", out, profile="raw", align="index"),
    "a prefix": lambda root, out: converted(root / "in", out, id_prefix="rig2"),
    "a converted store": lambda root, out: converted(root / "store", out, profile="raw", id_prefix="rig2"),
    "a renamed folder": lambda root, out: converted(renamed(root, out.with_name("in")), out, profile="raw"),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_recording_is_known_in_another_store(rollout, server, tmp_path, way):
    WAYS[way](rollout, other := tmp_path / "other")
    command("replay", rollout / "store", "--uri", server.uri)
    refusal, name = command("replay", other, "--uri", server.uri, status=2), epireel.open(other)[0].id
    assert f"such as {name}," in refusal if name == FIRST else f"{name} (sent as {FIRST})" in refusal
    assert "skipped: 1 episode" in command("replay", other, "--uri", server.uri, "--resume")
    assert len(server.connections) == 1


def test_another_recording_under_the_same_id_is_not_taken_for_sent(rollout, server, tmp_path):
    karma_episode(tmp_path / "in", seconds=0.4)
    age(tmp_path / "in")
    converted(tmp_path / "in", tmp_path / "other")
    command("replay", rollout / "store", "--uri", server.uri)
    assert "from other files" in command("replay", tmp_path / "other", "--uri", server.uri)
    for store in (rollout / "store", tmp_path / "other"):
        command("replay", store, "--uri", server.uri, status=2)
    assert len(server.connections) == 2


def test_episodes_from_memory_go_by_their_values(server, tmp_path):
    def written(folder, name, value):
        with epireel.writer(tmp_path / folder, progress=False) as writer:
            writer.add(name, fps=30, state=np.full((3, 2), value))
        return tmp_path / folder

    command("replay", first := written("a", "lab/one", 1), "--uri", server.uri)
    assert "sent as lab/one" in command("replay", written("b", "lab/two", 1), "--uri", server.uri, status=2)
    converted(first, tmp_path / "copy", profile="raw", id_prefix="rig2")
    command("replay", tmp_path / "copy", "--uri", server.uri, status=2)
    command("replay", written("c", "lab/one", 2), "--uri", server.uri)
    assert [each[0]["state"].tolist() for each in server.connections] == [[1, 1], [2, 2]]


PLUG_IN = """
from functools import partial
import numpy as np
from epireel.converters.api import Candidate, EpisodeSpec, Recording, Source

def describe(number, paths):
    return EpisodeSpec(fps=30, state=np.full((3, 2), number))

class Bundle(Source):
    def find(self, folder):
        for number in range(2 * ("all.bin" in folder.files)):
            file = folder.files["all.bin"]
            found = Recording(describe=partial(describe, number), files={"all.bin": file}, shaped_by={"number": number})
            yield Candidate(f"demo_{number}", file, lambda options, found=found: found)
"""


def test_episodes_that_share_one_file_are_told_apart(server, tmp_path, monkeypatch):
    (tmp_path / "bundle_source.py").write_text(PLUG_IN)
    (info := tmp_path / "bundle-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: bundle\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[epireel.sources]\nbundle = bundle_source:Bundle\n")
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "all.bin").write_text("two episodes")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    subprocess.run([*EPIREEL, "convert", tmp_path / "in", "--out", tmp_path / "store", "--workers", "1"], check=True)
    command("replay", tmp_path / "store", "--uri", server.uri, "--episodes", "*demo_0")
    command("replay", tmp_path / "store", "--uri", server.uri, "--resume")
    assert [each[0]["state"].tolist() for each in server.connections] == [[0, 0], [1, 1]]


def test_a_log_of_release_1_goes_by_id_and_knows_no_outcome(store_path, server, tmp_path):
    lines = [{"episode": FIRST, "event": event, "time": "2026-06-02T10:00:00+00:00"} for event in ("begun", "finished")]
    path = ReplayLog(tmp_path, server.uri, []).path
    path.write_text("".join("\n" + json.dumps(line) for line in lines) + '\n[1]\n{"episode": "karma/2026')
    replay = ("replay", store_path, "--where", "source=karma", "--uri", server.uri, "--log", tmp_path)
    assert f"1 episode of these, such as {FIRST}," in command(*replay, status=2)
    assert "Warning" not in command(*replay, "--resume") and [len(each) for each in server.connections] == [2]
    added = [json.loads(line) for line in path.read_text().splitlines()[-2:]]
    assert [(line["episode"], line["event"]) for line in added] == [(SECOND, "begun"), (SECOND, "finished")]


@pytest.fixture
def after_a_success(own_store, server):
    """The arguments that send a failure to where a success has just gone."""
    epireel.label(own_store, episodes=SECOND, outcome="success")
    epireel.label(own_store, episodes="*pour*", outcome="failure")
    assert "Warning" not in command("replay", own_store, "--episodes", SECOND, "--uri", server.uri)
    return ["replay", own_store, "--episodes", "*pour*", "--uri", server.uri]


def test_another_outcome_than_the_last_is_warned_of_once(after_a_success, server):
    warning = f"Warning: {server.uri} was last sent the outcome success"
    assert warning in command(*after_a_success, "--check")
    with prefix_server() as elsewhere:
        assert "Warning" not in command(*after_a_success[:-1], elsewhere.uri)
    assert warning in (output := command(*after_a_success)) and "this run has failure" in output
    assert "Warning" not in command(*after_a_success, "--again") and len(server.connections) == 3


def test_a_run_that_is_not_confirmed_leaves_no_trace(own_store, server, tmp_path):
    def replay(**options):
        chosen = epireel.open(own_store).select(episodes=SECOND)
        return epireel.replay(chosen, server.uri, log=tmp_path / "log", progress=False, **options)

    replay()
    epireel.label(own_store, episodes=SECOND, outcome="failure")
    with pytest.warns(UserWarning, match="outcome none"), pytest.raises(epireel.UsageError, match="Nothing was sent"):
        replay(again=True, save=tmp_path / "r.parquet", confirm=lambda warning: "failure" not in warning)
    assert replay(resume=True).skipped == [SECOND] and not (tmp_path / "r.parquet").exists()
    with pytest.warns(UserWarning, match="this run has failure"):
        assert replay(again=True).finished == [SECOND]


@pytest.mark.parametrize(("typed", "flags", "status"), [(b"\n", [], 2), (b"y\n", [], 0), (b"", ["--yes"], 0)])
def test_a_terminal_is_asked(after_a_success, server, typed, flags, status):
    ours, theirs = pty.openpty()
    with open(ours, "r+b", buffering=0) as terminal, open(theirs, "r+b", buffering=0) as other_end:
        terminal.write(typed)
        done = subprocess.run([*EPIREEL, *after_a_success, *flags], stdin=other_end, stderr=other_end, timeout=60)
        os.set_blocking(ours, False)
        shown = b"".join(iter(terminal.read, None)).decode()
    assert "was last sent the outcome success" in shown and ("Send them there? [y/N]" in shown) == (not flags)
    assert (done.returncode, len(server.connections)) == (status, 1 if status else 2)
