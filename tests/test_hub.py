"""hf:// against a stand-in. Each command is a process, since the Hub's library reads its endpoint on import."""

import os
import subprocess

import av
import numpy as np
import pytest
from test_lerobot import assert_numbered

import epireel
from support.commands import EPIREEL
from support.hub import REPOSITORY, TOKEN, hub_serving
from support.lerobot_datasets import dataset, video_path
from support.recordings import decode

URL = f"hf://datasets/{REPOSITORY}"


@pytest.fixture
def hub(tmp_path):
    with hub_serving(tmp_path / "served") as hub:
        yield hub


@pytest.fixture
def run(hub, tmp_path):
    def run(*arguments, token=TOKEN, status=0):
        environment = os.environ | hub.environment(tmp_path / "home", token)
        done = subprocess.run([*EPIREEL, *map(str, arguments)], env=environment, capture_output=True, text=True)
        output = done.stdout + done.stderr
        assert done.returncode == status and token not in output, output
        return output

    return run


def test_a_private_dataset_converts_verifies_and_is_skipped(hub, run, tmp_path):
    dataset(tmp_path / "served")
    hub.failures = 2
    run("convert", URL, "--out", store := tmp_path / "store", "--workers", 2)
    assert_numbered(epireel.open(store))
    assert not any(TOKEN.encode() in path.read_bytes() for path in store.rglob("*") if path.is_file())
    assert "Compared 31 rows" in run("verify", store, "--against", URL)
    hub.sent.clear()
    assert "3 skipped" in run("convert", f"{URL}@v3.0", "--out", store)
    assert all(name.startswith("meta/") for name in hub.sent)


def test_a_shared_file_is_fetched_about_once(hub, run, tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(8, 240, 320, 3), dtype=np.uint8)
    root = dataset(
        tmp_path / "served", "v3.0", (8,) * 12, clips=lambda episode, _: list(np.roll(noise, episode, axis=0))
    )
    run("convert", URL, "--out", tmp_path / "store", "--workers", 1)
    # PyAV 15 does not show the index, so a packet is read to find where each of these tiny episodes ends.
    most = 1.2 if hasattr(av.stream.Stream, "index_entries") else 1.4
    assert 1 <= hub.sent[str(video_path(root).relative_to(root))] / video_path(root).stat().st_size < most
    assert np.array_equal(epireel.open(tmp_path / "store")[5]["top"][:], decode(video_path(root))[40:48])


def test_faults_are_named_and_the_token_is_never_printed(hub, run, tmp_path):
    dataset(tmp_path / "served", lengths=(2,))
    out = ("--out", tmp_path / "store")
    assert "A token with access goes in HF_TOKEN" in run(
        "convert", URL, *out, "--workers", 1, token="hf_wrongtoken", status=1
    )
    assert "does not exist" in run("convert", f"{URL}@nowhere", *out, status=1)
    assert "hf://datasets/OWNER/NAME" in run("convert", "hf://cubes", *out, status=2)
    hub.failures = 100
    assert "after 5 tries" in run("convert", URL, *out, status=1)
