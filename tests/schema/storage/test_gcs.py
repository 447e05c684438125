"""gs:// through the real gcsfs, against a stand-in for the few calls of Google's JSON API that it makes."""

import email
import json
import re
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

import epireel
from epireel.schema.errors import FileTakenError
from epireel.schema.storage import Entry, open_storage
from support.commands import command, converted, python
from support.network import skip_waits, without_proxies
from support.recordings import number_of
from support.servers import refusing_port, serving

pytestmark = pytest.mark.heavy
PAGE = 2
# In a process of its own, since gcsfs picks its default class as it is imported.
READ_AFTER_A_FORK = """
import gc, multiprocessing
from gcsfs.core import GCSFileSystem
from epireel.schema.storage import open_storage

def read():
    return storage.get("file", 1, 4)

storage = open_storage("gs://lab")
print(storage.get("file"), flush=True)
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.apply(read))
print(*{type(each).__module__ for each in gc.get_objects() if issubclass(type(each), GCSFileSystem)})
"""


def handler_for(state):
    objects = state.objects

    def described(name):
        times = dict.fromkeys(("updated", "timeCreated"), "2026-01-01T00:00:00.000Z")
        return {"kind": "storage#object", "bucket": "lab", "name": name, "size": str(len(objects[name])), **times}

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            url, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
            query = {key: values[0] for key, values in parse_qs(url.query).items()}
            status, reply = state.intercept(self), None
            if not status:
                status, reply = self.result(unquote(url.path.partition("/o/")[2]), query, body)
            if lost := state.lose(self):
                status, reply = lost, None
            data = (
                reply
                if isinstance(reply, bytes)
                else json.dumps(reply or {"error": {"code": status, "message": "invalid" * (status == 400)}}).encode()
            )
            self.send_response_only(status)
            self.send_header("Content-Length", str(len(data)))
            for name, value in state.headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data[:-1] if state.cut(self) else data)

        def result(self, name, query, body):
            if self.command == "POST":
                message = email.message_from_bytes(f"Content-Type: {self.headers['Content-Type']}\n\n".encode() + body)
                name = json.loads(message.get_payload(0).get_payload())["name"]
                if query.get("ifGenerationMatch") == "0" and name in objects:
                    return 412, None
                objects[name] = body.split(b"\n\n", 2)[2].rpartition(b"\n--")[0]
                return 200, described(name)
            if not name:
                prefix = query.get("prefix", "")
                rests = [key[len(prefix) :] for key in sorted(objects) if key.startswith(prefix)]
                folders = sorted({f"{prefix}{rest.partition('/')[0]}/" for rest in rests if "/" in rest})
                items = [described(prefix + rest) for rest in rests if "/" not in rest]
                start = int(query.get("pageToken", 0))
                page = {"items": items[start : start + PAGE], "prefixes": [] if start else folders}
                return 200, page | {"nextPageToken": str(start + PAGE) if items[start + PAGE :] else None}
            if name not in objects:
                return 404, None
            if self.command == "DELETE":
                return 200, {"size": len(objects.pop(name))}
            if query.get("alt") != "media":
                return 200, described(name)
            first, last = re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", "bytes=-")).groups()
            if first and int(first) >= len(objects[name]):
                return 416, None
            return 206 if first else 200, objects[name][int(first or 0) : int(last) + 1 if last else None]

        do_GET = do_POST = do_DELETE = answer

    return Handler


@pytest.fixture
def waits(monkeypatch):
    return skip_waits(monkeypatch)


@pytest.fixture
def server(waits, monkeypatch):
    """`intercept(handler)` may give a status for a request, and `lose(handler)` one for a request that took effect.

    If `cut(handler)` is true, the reply breaks off. `headers` are added to each reply.
    """
    state = SimpleNamespace(objects={}, intercept=lambda handler: None, lose=lambda handler: None)
    state.headers, state.cut = {}, lambda handler: False
    without_proxies(monkeypatch)
    monkeypatch.delenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", raising=False)
    with serving(ThreadingHTTPServer(("127.0.0.1", 0), handler_for(state))) as state.port:
        # With these set epireel connects anonymously, and nothing looks for credentials or a metadata server.
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{state.port}")
        monkeypatch.setenv("NO_GCE_CHECK", "true")
        monkeypatch.setenv("GCSFS_NO_TELEMETRY", "1")
        yield state


def test_a_store_is_written_labelled_and_read(recordings, server):
    converted(recordings / "PH2D", "gs://lab/store")
    epireel.label("gs://lab/store", bad=(0, 2), reason="blur")
    episode = epireel.open("gs://lab/store")[0]
    assert number_of(episode["image_left"][5:8]) == [5, 6, 7] and episode["bad"].sum() == 2
    command("verify", "gs://lab/store"), epireel.prune("gs://lab/store")
    assert len([name for name in server.objects if "/tables/" in name or "/records/" in name or "lease" in name]) == 4


def test_a_forked_worker_reads_and_the_class_that_runs_is_the_one_without_grpc(server):
    server.objects["file"] = b"content"
    assert python(READ_AFTER_A_FORK, timeout=120).split() == ["b'content'", "b'ont'", "gcsfs.core"]


@pytest.mark.parametrize(("status", "seconds"), [(503, 60), (502, 60), (429, 60), (403, 0), (401, 0), (400, 0)])
def test_a_busy_server_gets_a_minute_and_a_refusing_one_none(server, waits, status, seconds):
    server.intercept = lambda handler: status
    with pytest.raises(epireel.StoreError, match="Cannot read gs://lab/file"):
        open_storage("gs://lab").get("file")
    assert seconds <= sum(waits) <= 1.2 * seconds


def test_a_wait_that_the_server_asks_for_is_kept(server, waits):
    server.objects["file"], server.headers = b"content", {"Retry-After": "120"}
    server.intercept = lambda handler: None if waits else 429
    assert open_storage("gs://lab").get("file") == b"content" and len(waits) == 1 and 120 < waits[0] < 121


def test_a_reply_that_breaks_off_is_retried_by_us_and_not_by_gcsfs(server, waits):
    server.objects["file"], cuts = b"content", iter([True, True])
    server.cut = lambda handler: next(cuts, False)
    assert open_storage("gs://lab").get("file") == b"content" and len(waits) == 2


def test_a_refused_token_is_tried_again_briefly(server, waits):
    from google.oauth2.credentials import Credentials

    storage, tokens = open_storage("gs://lab"), []
    storage.client.credentials.credentials = Credentials("dummy-token", expiry=datetime(2200, 1, 1))
    server.intercept = lambda handler: tokens.append(handler.headers["Authorization"]) or 401
    with pytest.raises(epireel.StoreError, match="401") as caught:
        storage.get("file")
    assert set(tokens) == {"Bearer dummy-token"} and "dummy" not in str(caught.value) and 0 < sum(waits) < 6


def test_listings_span_pages_and_ranges_end_with_the_file(server):
    names = ["a b+c%2F", "b", "c", "d", "é&<"]
    server.objects |= dict.fromkeys([*(f"my é/top/{name}" for name in [*names, "", "sub/x"]), "my é/topmost"], b"012")
    storage = open_storage("gs://lab/my é")
    files = [Entry(f"top/{name}", False, 3, 1767225600.0) for name in names]
    assert storage.entries("top") == [*files[:4], Entry("top/sub", True), files[4]] and storage.entries("none") == []
    assert [storage.get("top/b", start, 9) for start in (1, 3)] == [b"12", b""]


def test_a_create_that_lost_its_reply_is_told_from_anothers(server):
    statuses, storage = iter([503]), open_storage("gs://lab")
    server.lose = lambda handler: next(statuses, None)
    storage.create("file", b"ours")
    with pytest.raises(FileTakenError):
        storage.create("file", b"theirs")
    assert server.objects == {"file": b"ours"}


def test_a_wrong_address_fails_soon_unless_the_environments_proxy_knows_it(server, waits, monkeypatch):
    server.objects["file"] = b"content"
    with refusing_port() as nobody:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{nobody}")
        assert "Cannot connect" in command("info", "gs://lab", status=1) and 0 < sum(waits) < 6
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{server.port}")
        assert open_storage("gs://lab").get("file") == b"content"
