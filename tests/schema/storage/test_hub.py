"""hf:// against a stand-in. Each command is a process, since the Hub's library reads its endpoint on import."""

import json
import shutil
import subprocess

import av
import numpy as np
import pytest

import epireel
from support.commands import EPIREEL, python
from support.hub import COMMIT, REPOSITORY, TOKEN, hub_serving
from support.lerobot_datasets import assert_numbered, dataset, video_path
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
# Each line of its input is an expression, and gets a line back: the value or the error, and the waits that it cost.
SERVE_CALLS = """
import json, pickle, sys, types, tenacity.nap
from epireel import StoreError
from epireel.schema.storage import open_storage, web

web.READ_TIMEOUT_S = 3
for line in sys.stdin:
    tenacity.nap.time = types.SimpleNamespace(sleep=(waits := []).append)
    storage = open_storage(sys.argv[1])
    try:
        value = eval(line)
    except StoreError as error:
        value = str(error)
    print(json.dumps([value, waits]), flush=True)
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


@pytest.mark.heavy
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
    assert "HF_TOKEN" in run("convert", URL, *out, "--workers", 1, token="hf_wrongtoken", status=1)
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


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """One process for the tests below. Gives the stand-in, and what an expression comes to there."""
    served = tmp_path_factory.mktemp("served")
    for name in ("a é#", "b", "c", "d", "e.json"):
        (served / name).write_text("0123456")
    with hub_serving(served) as hub:
        options = {"env": hub.environment(tmp_path_factory.mktemp("home")), "text": True}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([EPIREEL[0], "-c", SERVE_CALLS, URL], **options, **pipes) as process:

            def call(expression):
                hub.requests.clear()
                hub.signed.clear()
                print(expression, file=process.stdin, flush=True)
                return json.loads(process.stdout.readline())

            yield hub, call


NAMES, LIST = ["a é#", "b", "c", "d", "e.json"], "storage.names('')"
PAIRS = ["01", "12", "23", "34", "45", "56", "6", ""]


@pytest.mark.pins
def test_one_signed_address_serves_every_range_and_every_job_until_it_runs_out(client):
    hub, call = client
    ranges = "[pickle.loads(pickle.dumps(storage)).get({!r}, at, at + 2).decode() for at in range(8)]".format
    assert call(ranges("a é#")) == [PAIRS, []] and hub.signed == ["a é#"]
    assert call(ranges("e.json")) == [PAIRS, []] and sum("/resolve/" in each for each in hub.requests) == 1
    hub.uses = 3
    assert call(ranges("b")) == [PAIRS, []] and hub.signed == ["b"] * 3
    hub.uses = 10**6
    assert not hub.tokens_elsewhere


@pytest.mark.parametrize(
    ("limited", "expression", "expected"),
    [
        ("/revision/", LIST, NAMES),
        ("cursor=2", LIST, NAMES),
        ("/resolve/", "storage.get('c', 1, 3).decode()", "12"),
        ("Policy=", "storage.get('d', 1, 3).decode()", "12"),
    ],
)
def test_the_rate_limit_is_waited_out_and_only_that_request_is_made_again(client, limited, expression, expected):
    hub, call = client
    hub.limited = [limited] * 2
    value, waits = call(expression)
    assert value == expected and len(waits) == 2 and all(290 < wait < 293 for wait in waits)
    others = [each for each in hub.requests if limited not in each]
    assert len(others) == len(set(others))


@pytest.mark.pins
def test_a_limit_that_never_ends_is_given_up_and_an_unspent_one_explains_no_fault(client):
    hub, call = client
    hub.limited = ["/tree/"] * 4
    error, waits = call(LIST)
    assert "wait 291 s" in error and "15 minutes" in error and len(waits) == 3
    hub.failures = 1
    names, waits = call(LIST)
    assert names == NAMES and 0 < sum(waits) < 1


@pytest.mark.pins
def test_a_redirect_loop_is_not_retried(client):
    hub, call = client
    hub.looping = True
    error, waits = call(LIST)
    hub.looping = False
    assert "TooManyRedirects" in error and not waits


@pytest.mark.heavy
def test_offline_mode_is_not_retried(hub, tmp_path):
    environment = hub.environment(tmp_path / "home") | {"HF_HUB_OFFLINE": "1"}
    error, waits = json.loads(python(SERVE_CALLS, URL, input=LIST, env=environment))
    assert "Offline" in error and not waits and not hub.requests


@pytest.mark.heavy
@pytest.mark.parametrize("stalled", ["/revision/", "/tree/", "cursor=4", "/resolve/.*missing"])
def test_a_request_that_stalls_is_made_again(client, stalled):
    hub, call = client
    hub.stalled = [stalled]
    value, waits = call(f"{LIST} + [storage.get('missing')]")
    assert value.endswith("missing is missing") and waits and not hub.stalled
