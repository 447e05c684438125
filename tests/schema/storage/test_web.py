"""A store in a plain web folder."""

import base64
import multiprocessing
import re
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

import epireel
from epireel.schema.storage import open_storage
from support import objectstore
from support.commands import command, converted
from support.network import skip_waits, without_proxies
from support.recordings import number_of
from support.servers import refusing_port, serving, web_folder

pytestmark = pytest.mark.pins
SIGNATURE = "Policy=a%2Fb%7Ec%3d&Key=%41+%2B"


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    without_proxies(monkeypatch)
    return skip_waits(monkeypatch)


@contextmanager
def answering(answer):
    """`answer(request)` gives a status, a body and headers, or None to hang up. Gives the address and the requests."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append((self.path, self.headers))
            if reply := answer(self):
                self.send_response_only(reply[0])
                for name, value in ({"Content-Length": len(reply[1])} | reply[2]).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(reply[1])

    with serving(ThreadingHTTPServer(("127.0.0.1", 0), Handler)) as port:
        yield f"127.0.0.1:{port}", seen


def digits(request):
    wanted = re.fullmatch(r"bytes=(\d)-(\d)", request.headers["Range"] or "")
    return (206, b"0123456789"[int(wanted[1]) : int(wanted[2]) + 1], {}) if wanted else (200, b"0123456789", {})


def _first_frames(store):
    return number_of(store[1]["camera_top"][:3])


def test_it_reads_as_the_folder_does_also_after_a_fork(store, own_store, tmp_path):
    with web_folder(own_store) as url:
        opened = epireel.open(url)
        np.testing.assert_equal(*(list(each[:2].windows(8).shuffled(1)) for each in (opened, store)))
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.apply(_first_frames, (opened,)) == [0, 1, 2]
        assert len(converted(url, tmp_path / "copy")) == 6
        command("verify", url)
        assert "read-only" in command("label", url, "--episodes", "*", "--set-task", "x", status=2)


def test_transient_faults_are_retried_and_permanent_ones_named_without_the_password(store_path, waits):
    with web_folder(store_path, [503, 500, 429, 502, 504, 408, 503, 503]) as url:
        assert len(epireel.open(url)) == 6
    for status, cause, seconds in ((503, r"after \d+ tries.*503", 60), (403, r"epireel\.json: .*403", 0)):
        waits.clear()
        with web_folder(store_path, [status] * 99) as url, pytest.raises(epireel.StoreError, match=cause) as caught:
            epireel.open(url.replace("//", "//user:hunter2@") + "?token=hunter3")
        assert "hunter" not in str(caught.value) and seconds <= sum(waits) <= 1.2 * seconds


@pytest.mark.parametrize(
    ("status", "headers", "seconds"),
    [
        (429, {"Retry-After": "200"}, 200),
        (503, {"retry-after": " 90 "}, 90),
        (503, {"Retry-After": "Wed, 21 Oct 2015 07:30:00 GMT", "Date": "Wed, 21 Oct 2015 07:28:00 GMT"}, 120),
        (429, {"RateLimit": '"burst";r=7;t=800, "window";t=70;r=0'}, 71),
        (429, {"RateLimit": '"api";r=0;t=10', "Retry-After": "30"}, 30),
        (429, {"RateLimit": '"api";r=5;t=70'}, 0),
        *((429, {"Retry-After": text}, 0) for text in ("0", "-5", "nan", "soon", "Wed, 21 Oct 2015 07:30:00 GMT")),
    ],
)
def test_a_wait_that_the_server_asks_for_is_kept_and_explained(waits, caplog, status, headers, seconds):
    with answering(lambda request: digits(request) if waits else (status, b"", headers)) as (host, _):
        assert open_storage(f"http://me:hunter2@{host}?token=hunter3").get("file") == b"0123456789"
    assert len(waits) == 1 and seconds < waits[0] <= seconds + 0.2
    assert len(caplog.messages) == (1 if seconds else 0)
    assert all(f" {seconds} s " in message and f"http://{host}/file" in message for message in caplog.messages)


def test_asked_waits_have_a_bound_and_do_not_use_up_the_minute_for_other_faults(waits):
    replies = [(429, b"", {"Retry-After": "300"}), *[(503, b"", {})] * 6]
    with answering(lambda request: replies.pop(0) if replies else digits(request)) as (host, _):
        assert open_storage(f"http://{host}").get("file") == b"0123456789"
    for asked, least, most in (("3600", 0, 0), ("9" * 400, 0, 0), ("400", 800, 801), ("1", 890, 911)):
        waits.clear()
        with answering(lambda _, asked=asked: (429, b"", {"Retry-After": asked})) as (host, _):
            storage = open_storage(f"http://{host}")
            for _ in range(2):  # the second does not wait as long again
                with pytest.raises(epireel.StoreError, match="15 minutes"):
                    storage.get("file")
        assert least <= sum(waits) <= most + 3


def test_a_catalog_that_cannot_be_trusted_is_not_served(own_store):
    (own_store / "episodes.parquet").write_bytes(b"x")
    with web_folder(own_store) as url, pytest.raises(epireel.StoreError, match="cannot be listed"):
        epireel.open(url)


def test_only_a_server_that_has_answered_is_waited_for(waits):
    with refusing_port() as port, pytest.raises(epireel.StoreError, match="Cannot connect"):
        epireel.open(f"http://127.0.0.1:{port}/store")
    assert 0 < sum(waits) < 6
    waits.clear()
    with answering(lambda request: digits(request) if len(seen) == 1 or sum(waits) > 45 else None) as (host, seen):
        storage = open_storage(f"http://{host}")
        assert storage.get("file") == storage.get("file") == b"0123456789" and sum(waits) > 45


@pytest.mark.parametrize(
    ("location", "asked"), [(f"/a%2Fb%7E?{SIGNATURE}", f"/a%2Fb%7E?{SIGNATURE}"), ("/a b?c=d e", "/a%20b?c=d%20e")]
)
def test_signed_addresses_are_sent_as_they_are_and_the_password_stays_with_its_host(location, asked):
    with (
        answering(digits) as (other, at_other),
        answering(lambda request: (302, b"", {"Location": f"http://{other}{location}"})) as (host, at_host),
    ):
        assert open_storage(f"http://me:secret@{host}/my é?{SIGNATURE}").get("a%b", 2, 5) == b"234"
    assert [(path, headers["Authorization"]) for path, headers in at_host + at_other] == [
        (f"/my%20%C3%A9/a%25b?{SIGNATURE}", f"Basic {base64.b64encode(b'me:secret').decode()}"),
        (asked, None),
    ]


def test_a_redirect_loop_is_not_retried(waits):
    with answering(lambda request: (302, b"", {"Location": request.path})) as (host, _):
        storage = open_storage(f"http://{host}")
        with pytest.raises(epireel.StoreError, match="TooManyRedirects"):
            storage.get("file")
    assert not waits


def test_a_range_is_right_where_the_server_ignores_it():
    with answering(lambda request: (200, b"0123456789", {})) as (host, _):
        storage = open_storage(f"http://{host}")
        found = [storage.get("file", *part) for part in ((2, 5), (7, 99), (7, None), (20, 99))]
    assert found == [b"234", b"789", b"789", b""]


@pytest.mark.parametrize(("variable", "scheme"), [("http_proxy", "http://"), ("HTTP_PROXY", "")])
def test_the_environments_proxy_is_used_but_for_the_hosts_it_leaves_out(monkeypatch, variable, scheme):
    with answering(digits) as (proxy, at_proxy), answering(digits) as (host, at_host):
        monkeypatch.setenv(variable, f"{scheme}me:secret@{proxy}")
        assert open_storage(f"http://{host}?{SIGNATURE}").get("first", 2, 5) == b"234"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert open_storage(f"http://{host}").get("second", 2, 5) == b"234"
    assert [(path, headers["Proxy-Authorization"]) for path, headers in at_proxy + at_host] == [
        (f"http://{host}/first?{SIGNATURE}", f"Basic {base64.b64encode(b'me:secret').decode()}"),
        ("/second", None),
    ]


@pytest.mark.heavy
@pytest.mark.parametrize(("status", "code"), [(503, "SlowDown"), (429, "TooManyRequests")])
def test_s3_waits_as_asked_too(waits, monkeypatch, status, code):
    pytest.importorskip("s3fs")
    refusal = (status, f"<Error><Code>{code}</Code></Error>".encode(), {"Retry-After": "120"})
    with answering(lambda request: digits(request) if waits else refusal) as (host, _):
        for name, value in objectstore.environment(host.rpartition(":")[2]).items():
            monkeypatch.setenv(name, value)
        assert open_storage("s3://lab").get("file") == b"0123456789"
    assert len(waits) == 1 and 120 < waits[0] < 121
