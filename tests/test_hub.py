"""hf:// against a stand-in. Each command is a process, since the Hub's library reads its endpoint on import."""

import shutil
import subprocess

import av
import numpy as np
import pytest
from test_lerobot import assert_numbered

import epireel
from support.commands import EPIREEL, python
from support.hub import COMMIT, REPOSITORY, TOKEN, hub_serving
from support.lerobot_datasets import dataset, video_path
from support.network import NO_WAITS
from support.recordings import decode

URL = f"hf://datasets/{REPOSITORY}"
HASTY_EPIREEL = [EPIREEL[0], "-c", f"{NO_WAITS}; from epireel.cli import main; main()"]
READ_A_STORE = """
import multiprocessing, sys
import numpy as np
import epireel

def first_frames():
    return opened[1]["camera_top"][:3]

local = epireel.open(sys.argv[1])
for url in sys.argv[2:]:
    assert len(opened := epireel.open(url)) == 6
np.testing.assert_equal(*(list(each[1:2].windows(8).shuffled(1)) for each in (opened, local)))
with multiprocessing.get_context("fork").Pool(1) as pool:
    np.testing.assert_equal(pool.apply(first_frames), local[1]["camera_top"][:3])
try:
    epireel.label(url, task="x")
except epireel.UsageError as error:
    print(error)
"""
READ_RANGES = """
import sys
from epireel.schema.storage import open_storage
storage = open_storage(sys.argv[1])
print(*(storage.get("a é#", start, start + 2).decode() for start in range(6)))
"""


@pytest.fixture
def hub(tmp_path):
    with hub_serving(tmp_path / "served") as hub:
        yield hub


@pytest.fixture
def run(hub, tmp_path):
    def run(*arguments, token=TOKEN, status=0):
        environment = hub.environment(tmp_path / "home", token)
        done = subprocess.run([*HASTY_EPIREEL, *map(str, arguments)], env=environment, capture_output=True, text=True)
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


@pytest.mark.heavy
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


@pytest.mark.heavy
def test_faults_are_named_and_the_token_is_never_printed(hub, run, tmp_path):
    dataset(tmp_path / "served", lengths=(2,))
    out = ("--out", tmp_path / "store")
    assert "A token with access goes in HF_TOKEN" in run(
        "convert", URL, *out, "--workers", 1, token="hf_wrongtoken", status=1
    )
    assert "does not exist" in run("convert", f"{URL}@nowhere", *out, status=1)
    assert "hf://datasets/OWNER/NAME" in run("convert", "hf://cubes", *out, status=2)
    assert "only reads" in run("convert", tmp_path / "served", "--out", f"{URL}@nowhere", status=2)
    hub.failures = 100
    assert " tries: " in run("convert", URL, *out, status=1)


def test_a_store_opens_at_any_revision_and_reads_as_the_folder_does(hub, store_path, tmp_path):
    shutil.copytree(store_path, tmp_path / "served" / "stores" / "my store")
    urls = [f"{URL}{revision}/stores/my store" for revision in ("@refs/pr/7", "@try%2Fthis", f"@{COMMIT}", "")]
    output = python(READ_A_STORE, store_path, *urls, env=hub.environment(tmp_path / "home"), timeout=120)
    assert "which epireel only reads" in output and not hub.tokens_elsewhere
    assert hub.asked[:4] == ["refs/pr/7", "try/this", COMMIT, "main"] and any("/c." in name for name in hub.signed)


def test_a_signed_address_is_used_until_it_runs_out(hub, tmp_path):
    (tmp_path / "served").mkdir()
    (tmp_path / "served" / "a é#").write_text("0123456")
    hub.uses = 3
    assert python(READ_RANGES, URL, env=hub.environment(tmp_path / "home")).split() == [
        "01",
        "12",
        "23",
        "34",
        "45",
        "56",
    ]
    assert (len(hub.signed), hub.asked, hub.tokens_elsewhere) == (2, ["main"], [])
