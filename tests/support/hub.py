"""A stand-in for the Hugging Face Hub: one private dataset, paged listings, and files behind a redirect."""

import hashlib
import json
import re
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from .servers import serving

REPOSITORY, COMMIT, TOKEN = "some-lab/cubes", "c0ffee" * 6 + "0000", "hf_averysecrettoken"
_PAGE = 2


@dataclass
class Hub:
    address: str = ""
    sent: dict = field(default_factory=dict)
    """Bytes, by file."""
    failures: int = 0
    """How many requests are still to get a 503 that quotes the token."""

    def environment(self, home, token=TOKEN):
        quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "0", "NO_PROXY": "*", "no_proxy": "*"}
        return {"HF_ENDPOINT": self.address, "HF_HOME": str(home), "HF_TOKEN": token, **quiet}


@contextmanager
def hub_serving(root):
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            path = unquote(url.path)
            if hub.failures:
                hub.failures -= 1
                return self.answer(503, json.dumps({"error": f"no luck with {TOKEN}"}).encode())
            if path.startswith("/blobs/"):
                return self.send_file(path.removeprefix("/blobs/"))
            if self.headers["Authorization"] != f"Bearer {TOKEN}":
                return self.answer(401, json.dumps({"error": f"Invalid {self.headers['Authorization']}"}).encode())
            if re.fullmatch(f"/api/datasets/{REPOSITORY}/revision/(main|v3.0)", path):
                return self.answer(200, json.dumps({"id": REPOSITORY, "sha": COMMIT}).encode())
            if (tree := re.fullmatch(f"/api/datasets/{REPOSITORY}/tree/{COMMIT}/?(.*)", path)) and (
                root / tree[1]
            ).is_dir():
                return self.send_listing(root / tree[1], url.path, int(parse_qs(url.query).get("cursor", [0])[0]))
            if (file := re.fullmatch(f"/datasets/{REPOSITORY}/resolve/{COMMIT}/(.+)", path)) and (
                root / file[1]
            ).is_file():
                return self.answer(302, Location=f"/blobs/{file[1]}?signature=a%2Fb")
            return self.answer(404, b"{}")

        def send_listing(self, folder, path, cursor):
            items = []
            for each in sorted(folder.iterdir()):
                content = each.read_bytes() if each.is_file() else b""
                kind = {"type": "file" if each.is_file() else "directory", "size": len(content)}
                items.append(kind | {"path": str(each.relative_to(root)), "oid": hashlib.sha1(content).hexdigest()})
            more = (
                {"Link": f'<{hub.address}{path}?cursor={cursor + _PAGE}>; rel="next"'}
                if items[cursor + _PAGE :]
                else {}
            )
            self.answer(200, json.dumps(items[cursor : cursor + _PAGE]).encode(), **more)

        def send_file(self, name):
            data, wanted = (root / name).read_bytes(), re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
            data = data[int(wanted[1]) : int(wanted[2] or len(data)) + 1] if wanted else data
            hub.sent[name] = hub.sent.get(name, 0) + len(data)
            self.answer(206 if wanted else 200, data)

        def answer(self, status, body=b"", **headers):
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with serving(ThreadingHTTPServer(("127.0.0.1", 0), Handler)) as port:
        hub.address = f"http://127.0.0.1:{port}"
        yield hub
