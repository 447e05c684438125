"""gs:// through the real gcsfs, against a stand-in for the few calls of Google's JSON API that it makes."""

import email
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

import epireel
from support.commands import command, converted
from support.recordings import number_of
from support.servers import serving

pytestmark = pytest.mark.heavy


def handler_for(objects):
    def described(name):
        times = dict.fromkeys(("updated", "timeCreated"), "2026-01-01T00:00:00.000Z")
        return {"kind": "storage#object", "bucket": "lab", "name": name, "size": str(len(objects[name])), **times}

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            url, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
            query = {key: values[0] for key, values in parse_qs(url.query).items()}
            status, reply = self.result(unquote(url.path.partition("/o/")[2]), query, body)
            data = (
                reply
                if isinstance(reply, bytes)
                else json.dumps(reply or {"error": {"code": status, "message": ""}}).encode()
            )
            self.send_response_only(status)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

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
                return 200, {"kind": "storage#objects", "items": items, "prefixes": folders}
            if name not in objects:
                return 404, None
            if self.command == "DELETE":
                return 200, {"size": len(objects.pop(name))}
            if query.get("alt") != "media":
                return 200, described(name)
            first, last = re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", "bytes=-")).groups()
            return 200, objects[name][int(first or 0) : int(last) + 1 if last else None]

        do_GET = do_POST = do_DELETE = answer

    return Handler


def test_a_store_is_written_labelled_and_read(recordings, monkeypatch):
    objects = {}
    with serving(ThreadingHTTPServer(("127.0.0.1", 0), handler_for(objects))) as port:
        # With this set epireel connects anonymously, so nothing looks for credentials or a metadata server.
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
        converted(recordings / "PH2D", "gs://lab/store")
        epireel.label("gs://lab/store", bad=(0, 2), reason="blur")
        episode = epireel.open("gs://lab/store")[0]
        assert number_of(episode["image_left"][5:8]) == [5, 6, 7] and episode["bad"].sum() == 2
        command("verify", "gs://lab/store")
    assert len([name for name in objects if "/tables/" in name or "/records/" in name or "lease" in name]) == 4
