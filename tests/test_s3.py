"""Stores and recordings on a real S3 server."""

import json
import os
import re
import signal
import subprocess
import tempfile
import threading
import time
import uuid

import numpy as np
import pytest
from test_lerobot import assert_numbered

import epireel
from epireel.converters.writing import sweep
from epireel.schema.storage import lease, open_storage, remote, retries
from support import objectstore
from support.commands import EPIREEL, command, converted, files_of, refusal
from support.lerobot_datasets import dataset
from support.recordings import number_of, ph2d_file
from support.servers import prefix_server

pytestmark = pytest.mark.heavy
SHORT_LEASE = (
    "import sys; from epireel.schema.storage import lease; lease.TERM_S = 2; from epireel.cli import main; main()"
)


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    with objectstore.s3_server(tmp_path_factory.mktemp("s3")) as port:
        yield port


@pytest.fixture
def proxy(port, monkeypatch):
    monkeypatch.setattr(retries, "_FIRST_BACKOFF_S", 0.01)
    with objectstore.proxy(port) as proxy:
        for name, value in objectstore.environment(proxy.port).items():
            monkeypatch.setenv(name, value)
        yield proxy


@pytest.fixture
def url(proxy):
    return f"s3://{objectstore.BUCKET}/{uuid.uuid4().hex}/my store"


def content(store):
    return [(e.id, [file["sha256"] for file in e.metadata["files"].values()]) for e in store]


def assert_tidy(port, url):
    store = epireel.open(url)
    expected = {
        "epireel.json",
        "README.md",
        "episodes.parquet",
        "arrays.zarr/zarr.json",
        *store.catalog["record"].to_pylist(),
    }
    expected |= {file for episode in store for file in episode.metadata["files"]}
    expected |= {file for episode in store for file in episode.metadata["side_files"]}
    assert {path.removeprefix(url[5:] + "/") for path in objectstore.client(port).find(url)} == expected


def test_every_command_takes_a_url(recordings, store, url, port, tmp_path):
    command("convert", recordings, "--out", url, "--workers", 2)
    assert content(epireel.open(url)) == content(store)
    assert "6 skipped" in command("convert", recordings, "--out", url)
    before = epireel.open(url)
    command("label", url, "--episodes", "karma/*", "--set-outcome", "failure", "--bad", "0:5", "--reason", "blur")
    assert (
        not before[0]["bad"].any() and json.loads(command("info", url, "--json"))["bad_frames_by_reason"]["blur"] == 10
    )
    command("verify", url, "--deep")
    command("report", url, "--out", tmp_path / "report", "--where", "source=ph2d")
    with prefix_server() as server:
        command("replay", url, "--where", "outcome=failure", "--uri", server.uri)
    assert [len(each) for each in server.connections] == [9, 1]
    assert_tidy(port, url)
    files = objectstore.client(port)
    assert not any(objectstore.SECRET.encode() in data for data in files.cat(files.find(url)).values())


def test_recordings_on_s3_are_fetched_converted_and_dropped(recordings, store, url, port, tmp_path, monkeypatch):
    objectstore.client(port).put(str(recordings), url, recursive=True)
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    assert content(converted(url, tmp_path / "store")) == content(store) and not os.listdir(scratch)
    assert len(epireel.convert(f"{url}/PH2D/001-grasp/processed_episode_0.hdf5", tmp_path / "store").skipped) == 1
    objectstore.client(port).pipe_file(f"{url}/PH2D/001-grasp/processed_episode_9.hdf5", b"not HDF5")
    assert f"{url}/PH2D/001-grasp/processed_episode_9.hdf5 is not a readable" in refusal(url, tmp_path / "store")


def test_a_store_copied_there_and_back_with_rclone_works(store, store_path, url, port, tmp_path):
    options = f":s3,provider=Other,env_auth=true,endpoint='http://127.0.0.1:{port}':{url[5:]}"
    environment = {name: value for name, value in os.environ.items() if name != "AWS_CA_BUNDLE"}
    for source, target in ((store_path, options), (options, tmp_path / "back")):
        subprocess.run(
            [objectstore.program("rclone"), "--config", os.devnull, "sync", source, target], check=True, env=environment
        )
    expected = list(store[:2].windows(4).shuffled(0))
    for place in (url, tmp_path / "back"):
        np.testing.assert_equal(list(epireel.open(place)[:2].windows(4).shuffled(0)), expected)
        assert len(epireel.label(place, task="copied")) == 6


def test_a_window_fetches_ranges_in_few_requests(store, url, proxy):
    episode = converted(store[:1], url)[0]
    size = episode.metadata["files"][f"{episode.metadata['arrays']}/camera_top/c.0.0.0.0"]["size"]

    def reads(rows):
        proxy.seen.clear()
        assert number_of(episode["camera_top"][rows]) == list(range(296))[rows]
        return [count for _, path, count in proxy.seen if "/c." in path]

    assert len(cold := reads(slice(260, 276))) == 2 and sum(cold) < size / 2
    assert len(reads(slice(10, 26))) == 1


def test_shuffled_fetches_ahead_concurrently(store, url, proxy):
    windows, waiting = converted(store[:2], url).windows(1, keys=["camera_top"]), threading.Barrier(2, timeout=30)
    proxy.spoil = lambda handler: None if "/records/" not in handler.path else (waiting.wait(), None)[1]
    assert len(list(windows.shuffled(0))) == 356 and not waiting.broken


def test_dataloader_workers_read_it_after_a_fork(store, url):
    from torch.utils.data import DataLoader

    windows = converted(store[:2], url).windows(4, keys=["camera_top"])
    windows[0]
    batches = list(DataLoader(windows.shuffled(0), 8, num_workers=2, multiprocessing_context="fork", timeout=60))
    assert sum(len(batch["episode"]) for batch in batches) == len(windows)
    assert all(number_of(batch["camera_top"][:, 0]) == batch["frame_start"].tolist() for batch in batches)


def test_passing_faults_are_retried_and_lasting_ones_named(recordings, url, port, proxy, monkeypatch):
    turns = iter(range(10**6))
    proxy.spoil = lambda handler: 503 if next(turns) % 3 == 0 else None
    assert number_of(converted(recordings / "PH2D", url)[0]["image_left"][7]) == 7
    proxy.spoil = lambda handler: 500
    assert re.search(r"Cannot read s3://.*epireel\.json after 5 tries", command("info", url, status=1))
    proxy.spoil = lambda handler: None
    assert_tidy(port, url)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "the-wrong-secret")
    output = command("info", url, status=1)
    assert "PermissionError" in output and "the-wrong-secret" not in output and objectstore.KEY not in output


def test_the_server_lets_one_of_many_racing_creates_win(url):
    storage, gate, winners = open_storage(url), threading.Barrier(3, timeout=60), []

    def race(runner):
        for number in range(4):
            gate.wait()
            try:
                storage.create(f"race/{number}", bytes([runner]))
            except epireel.StoreError:
                continue
            winners.append((number, runner))

    threads = [threading.Thread(target=race, args=(runner,)) for runner in range(3)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert sorted(winners) == [(number, storage.get(f"race/{number}")[0]) for number in range(4)]


def test_racing_writers_take_turns(recordings, store, url, port):
    arguments = [*EPIREEL, "convert", recordings, "--out", url, "--workers", "1"]
    writers = [
        subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) for _ in range(3)
    ]
    outputs = [writer.communicate()[0] for writer in writers]
    assert sorted(re.search(r"(\d) converted, (\d) skipped, 0 failed", text).groups() for text in outputs) == [
        *(("0", "6"), ("0", "6"), ("6", "0"))
    ], outputs
    assert content(epireel.open(url)) == content(store)
    assert_tidy(port, url)


def test_a_server_that_ignores_conditional_puts_is_refused(recordings, url, proxy, monkeypatch):
    real = remote.RemoteStorage.create
    monkeypatch.setattr(
        remote.RemoteStorage, "create", lambda self, path, data, replace=False: real(self, path, data, True)
    )
    assert "does not enforce conditional puts" in command("convert", recordings, "--out", url, status=1)


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lease_outlasts_its_holders_work_but_not_its_life(url, port, proxy, tmp_path, monkeypatch, fate):
    monkeypatch.setattr(lease, "TERM_S", 2)
    ph2d_file(tmp_path / "in", frames=5)
    arrived, release = threading.Event(), threading.Event()

    def stall_the_first_table(handler):
        if handler.command == "PUT" and "/tables/" in handler.path and not arrived.is_set():
            arrived.set()
            release.wait(60)

    proxy.spoil = stall_the_first_table
    arguments = [EPIREEL[0], "-c", SHORT_LEASE, "convert", tmp_path / "in", "--out", url]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as first:
        try:
            assert arrived.wait(60)
            (second := threading.Thread(target=converted, args=(tmp_path / "in", url))).start()
            time.sleep(2 * lease.TERM_S)
            assert not len(epireel.open(url))
            first.send_signal(fate)
            second.join()
            release.set()
            first.send_signal(signal.SIGCONT)
            assert ("Another writer took over" in first.communicate()[1]) == (fate == signal.SIGSTOP)
        finally:
            first.kill()
    assert number_of(epireel.open(url)[0]["image_left"][:]) == list(range(5))
    revisions = len(open_storage(url).names("arrays.zarr")) - 1
    assert revisions == 2  # the dead run's files get a day
    monkeypatch.setattr(sweep, "REMOTE_GRACE_S", -1)
    converted(tmp_path / "in", url)
    assert_tidy(port, url)


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_a_lerobot_dataset_converts_from_it(url, tmp_path, version):
    root, bucket = dataset(tmp_path / "cubes", version), open_storage(url)
    for name, data in files_of(root).items():
        bucket.create(f"cubes/{name}", data)
    assert_numbered(remote_store := converted(f"{url}/cubes", tmp_path / "store", workers=2))
    assert remote_store.catalog["fingerprint"] == converted(root, tmp_path / "local").catalog["fingerprint"]
    command("verify", tmp_path / "store", "--against", f"{url}/cubes")
