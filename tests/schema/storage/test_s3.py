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
from functools import partial
from urllib.parse import parse_qs, urlsplit

import numpy as np
import pytest

import epireel
from epireel.converters.writing import transaction
from epireel.schema.storage import bucket, open_storage
from support import objectstore
from support.commands import EPIREEL, command, converted, files_of, refusal
from support.history import is_cut_off, own_files
from support.history_model import run_model
from support.lerobot_datasets import assert_numbered, dataset
from support.network import skip_waits, without_proxies
from support.recordings import number_of, ph2d_file
from support.servers import prefix_server, refusing_port

pytestmark = pytest.mark.heavy
SHORT_LEASE = (
    "import sys; from epireel.schema.storage import bucket; bucket.TERM_S = 2; from epireel.cli import main; main()"
)


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    with objectstore.s3_server(tmp_path_factory.mktemp("s3")) as port:
        yield port


@pytest.fixture
def waits(monkeypatch):
    return skip_waits(monkeypatch)


@pytest.fixture
def proxy(port, waits, monkeypatch):
    without_proxies(monkeypatch)
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)  # others could name a service that gives credentials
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
    epireel.prune(url)
    expected = own_files(url) | {f"history/calls/{call['number']}.json" for call in epireel.log(url)}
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
    proxy.intercept = lambda handler: None if "/records/" not in handler.path else (waiting.wait(), None)[1]
    assert len(list(windows.shuffled(0))) == 356 and not waiting.broken


def test_dataloader_workers_read_it_after_a_fork(store, url):
    from torch.utils.data import DataLoader

    windows = converted(store[:2], url).windows(4, keys=["camera_top"])
    windows[0]
    batches = list(DataLoader(windows.shuffled(0), 8, num_workers=2, multiprocessing_context="fork", timeout=60))
    assert sum(len(batch["episode"]) for batch in batches) == len(windows)
    assert all(number_of(batch["camera_top"][:, 0]) == batch["frame_start"].tolist() for batch in batches)


def test_transient_faults_are_retried_and_permanent_ones_named(recordings, url, port, proxy, monkeypatch):
    turns = iter(range(10**6))
    proxy.intercept = lambda handler: 503 if next(turns) % 3 == 0 else None
    assert number_of(converted(recordings / "PH2D", url)[0]["image_left"][7]) == 7
    proxy.intercept = lambda handler: 500
    assert re.search(r"Cannot read s3://.*epireel\.json after \d+ tries", command("info", url, status=1))
    proxy.intercept = lambda handler: None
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
    real = bucket.Bucket.create
    monkeypatch.setattr(bucket.Bucket, "create", lambda self, path, data, replace=False: real(self, path, data, True))
    assert "does not enforce conditional puts" in command("convert", recordings, "--out", url, status=1)


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lease_outlasts_its_holders_work_but_not_its_life(url, port, proxy, tmp_path, monkeypatch, fate):
    monkeypatch.setattr(bucket, "TERM_S", 2)
    ph2d_file(tmp_path / "in", frames=5)
    arrived, release = threading.Event(), threading.Event()

    def stall_the_first_table(handler):
        if handler.command == "PUT" and "/tables/" in handler.path and not arrived.is_set():
            arrived.set()
            release.wait(60)

    proxy.intercept = stall_the_first_table
    arguments = [EPIREEL[0], "-c", SHORT_LEASE, "convert", tmp_path / "in", "--out", url]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as first:
        try:
            assert arrived.wait(60)
            (second := threading.Thread(target=converted, args=(tmp_path / "in", url))).start()
            time.sleep(2 * bucket.TERM_S)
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
    monkeypatch.setattr(transaction, "REMOTE_GRACE_S", -1)
    converted(tmp_path / "in", url)
    assert_tidy(port, url)


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_a_lerobot_dataset_converts_from_it(url, tmp_path, version):
    root, storage = dataset(tmp_path / "cubes", version), open_storage(url)
    for name, data in files_of(root).items():
        storage.create(f"cubes/{name}", data)
    assert_numbered(remote_store := converted(f"{url}/cubes", tmp_path / "store", workers=2))
    assert remote_store.catalog["fingerprint"] == converted(root, tmp_path / "local").catalog["fingerprint"]
    command("verify", tmp_path / "store", "--against", f"{url}/cubes")


def the_first(method, part):
    """A test that is true of one request only."""
    left = iter([True])
    return lambda handler: handler.command == method and part in handler.path and next(left, False)


def test_deleting_and_listing_never_list_the_parent(url, port, proxy):
    storage, names = open_storage(url), ["top/a", "top/ab", "top/b/c/d", "top/b/e", "top/bb/f"]
    for name in names:
        storage.create(name, b"x")
    proxy.seen.clear()
    for path in ("top/a", "top/b", "top/never"):
        storage.delete(path)
    assert storage.entries("top/none") == []
    listed = [query["prefix"][0] for _, path, _ in proxy.seen if (query := parse_qs(urlsplit(path).query))]
    assert [prefix.partition("/top/")[2] for prefix in listed] == ["a/", "b/", "b/c/", "never/", "none/"]
    assert objectstore.client(port).find(url) == [f"{url[5:]}/top/ab", f"{url[5:]}/top/bb/f"]


def test_a_listing_spans_pages_and_keeps_odd_names(url, port):
    names = sorted(["a b+c%2F", "é&<", *(f"{number:04}" for number in range(1000))])
    objectstore.client(port).pipe({f"{url}/many/{name}": b"" for name in [*names, "sub/x"]}, batch_size=8)
    found = [(entry.path, entry.is_folder) for entry in open_storage(url).entries("many")]
    assert found == sorted([*((f"many/{name}", False) for name in names), ("many/sub", True)])


@pytest.mark.parametrize("status", [429, 500, 503])
def test_a_busy_server_gets_a_minute_and_then_no_second_one(url, proxy, waits, status):
    (storage := open_storage(url)).create("file", b"content")
    proxy.intercept = lambda handler: status if sum(waits) < 45 else None
    assert storage.get("file", 1, 4) == b"ont" and len(set(waits)) == len(waits)
    waits.clear()
    proxy.intercept = lambda handler: status
    with pytest.raises(epireel.StoreError, match=r"Cannot write .*other after \d+ tries"):
        storage.create("other", b"")
    with pytest.raises(epireel.StoreError, match="Cannot list"):
        storage.delete("other")
    assert 60 <= sum(waits) < 85


def test_a_wrong_address_or_key_fails_soon(url, waits, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert "PermissionError" in command("info", url, status=1) and not waits
    with refusing_port() as nobody:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{nobody}")
        assert "Could not connect" in command("info", url, status=1) and 0 < sum(waits) < 6


def test_a_profile_gives_the_credentials_and_their_lack_is_not_retried(url, waits, tmp_path, monkeypatch):
    open_storage(url).create("file", b"content")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(epireel.StoreError, match="NoCredentialsError"):
        open_storage(url).get("file")
    monkeypatch.setenv("AWS_PROFILE", "lab")
    with pytest.raises(epireel.StoreError, match="ProfileNotFound"):
        open_storage(url).get("file")
    keys = f"[lab]\naws_access_key_id={objectstore.KEY}\naws_secret_access_key={objectstore.SECRET}\n"
    (path := tmp_path / "credentials").write_text(keys)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(path))
    assert open_storage(url).get("file", 1, 4) == b"ont" and not waits


def test_a_run_outlives_the_loss_of_each_first_reply(url, port, proxy, tmp_path):
    ph2d_file(tmp_path / "in", frames=5)
    before = set()

    def is_new(handler):
        request = handler.command, handler.path.partition("X-Amz")[0]
        return request not in before and not before.add(request)

    proxy.cut = is_new
    assert number_of(converted(tmp_path / "in", url)[0]["image_left"][:]) == list(range(5))
    assert_tidy(port, url)


def test_an_upload_in_parts_that_lost_its_last_reply_counts(url, proxy):
    proxy.cut = the_first("POST", "uploadId")
    (storage := open_storage(url)).create("large", bytes(100 << 20) + b"end")
    assert storage.get("large", 100 << 20) == b"end"
    assert any(method == "POST" and "uploadId" in path for method, path, _ in proxy.seen)


@pytest.mark.parametrize("goes_on", [True, False])
@pytest.mark.parametrize("reply_arrives", [True, False])
def test_a_renewal_that_the_holder_never_heard_of_is_its_own(url, proxy, monkeypatch, reply_arrives, goes_on):
    monkeypatch.setattr(bucket, "TERM_S", 600)  # so that only the test renews
    storage, real_time = open_storage(url), time.time

    def go_down(handler):
        if handler.command == "PUT":
            proxy.intercept = lambda handler: 503
        return handler.command == "PUT" and not reply_arrives

    with storage.lock(pytest.fail) as check:
        monkeypatch.setattr(time, "time", lambda: real_time() + bucket.TERM_S / 2)  # a renewal is due
        proxy.cut = go_down
        with pytest.raises(epireel.StoreError, match="tries"):
            check()
        proxy.intercept, proxy.cut = lambda handler: None, lambda handler: False
        if goes_on:
            check()
    assert storage.names("epireel.leases") == []


def test_a_release_that_lost_its_reply_spares_the_next_writers_lease(url, port, proxy):
    is_release = the_first("DELETE", "leases")

    def next_writer_comes(handler):
        if not is_release(handler):
            return None
        objectstore.client(port).pipe_file(f"{url}/epireel.leases/0", b"the next writer's")
        return 504

    with open_storage(url).lock(pytest.fail):
        proxy.intercept = next_writer_comes
    assert objectstore.client(port).cat_file(f"{url}/epireel.leases/0") == b"the next writer's"


@pytest.mark.parametrize("method", ["PUT", "DELETE"])
def test_tries_end_once_another_writer_has_taken_over(url, port, proxy, monkeypatch, method):
    monkeypatch.setattr(bucket, "TERM_S", 600)
    storage, files, real_time = open_storage(url), objectstore.client(port), time.time
    is_first = the_first(method, "/marker")

    def fail_and_take_over(handler):
        if not is_first(handler):
            return None
        files.pipe({f"{url}/epireel.leases/1": b"theirs", f"{url}/marker": b"theirs"})
        monkeypatch.setattr(time, "time", lambda: real_time() + bucket.TERM_S)
        return 503

    proxy.intercept = fail_and_take_over
    with storage.lock(pytest.fail), pytest.raises(epireel.StoreError, match="Another writer took over"):
        storage.create("marker", b"ours", replace=True) if method == "PUT" else storage.delete("marker")
    assert files.cat_file(f"{url}/marker") == b"theirs"


def test_ranges_come_by_a_signed_address_and_without_one_where_that_is_refused(url, proxy):
    data, name = bytes(range(256)), "é +%41"
    open_storage(url).create(name, data)

    def signed_and_not(storage):
        proxy.seen.clear()
        assert [storage.get(name, n, n + 250) for n in range(20)] == [data[n : n + 250] for n in range(20)]
        signed = sum("X-Amz-Algorithm=AWS4-HMAC-SHA256" in path for _, path, _ in proxy.seen)
        return signed, len(proxy.seen) - signed

    assert signed_and_not(storage := open_storage(url)) == (20, 0) and storage.get(name, 300, 310) == b""
    proxy.cut = the_first("GET", "X-Amz-Signature")
    assert signed_and_not(storage) == (20, 1)
    proxy.intercept = lambda handler: 403 if "X-Amz-Signature" in handler.path else None
    signed, others = signed_and_not(open_storage(url))
    assert signed < 10 and others == 20


def test_requests_go_through_the_environments_proxy(url, port, proxy, monkeypatch):
    open_storage(url).create("file", b"content")
    proxy.seen.clear()
    proxy.intercept = lambda handler: setattr(handler, "path", "/" + handler.path.split("/", 3)[3])
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.port}")
    monkeypatch.delenv("no_proxy")
    with refusing_port() as nobody:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{nobody}")
        storage = open_storage(url)
        assert (storage.get("file"), storage.get("file", 1, 4), len(proxy.seen)) == (b"content", b"ont", 2)


def test_random_calls_that_are_cut_off_against_a_model(url, port, tmp_path):
    def assert_one_dataset():
        tables = [path.removeprefix(url[5:] + "/") for path in objectstore.client(port).find(f"{url}/tables")]
        assert sorted(tables) == sorted(epireel.open(url).catalog["table"].to_pylist())

    assert run_model(url, tmp_path / "twin", 5, 9, [partial(is_cut_off, url=url)], assert_one_dataset) > 1
    for arguments in (["log"], ["tag"], ["info"], ["verify", "--deep"], ["prune"]):
        command(arguments[0], url, *arguments[1:])
