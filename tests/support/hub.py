"""A stand-in for the Hugging Face Hub: one private dataset, paged listings, and large files on another server."""

import hashlib
import json
import os
import re
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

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

    revisions: tuple = ("main", "v3.0", "refs/pr/7", "try/this", COMMIT)
    asked: list = field(default_factory=list)
    """The revisions that were looked up."""
    signed: list = field(default_factory=list)
    """The files for which an address on the other server was given."""
    uses: int = 10**6
    """How many requests a signed address is good for."""
    tokens_elsewhere: list = field(default_factory=list)

    def environment(self, home, token=TOKEN):
        """A whole one, with none of this machine's proxies or settings for the Hub."""
        ours = re.compile(r"HF_.*|HUGGING_?FACE.*|.*_PROXY", re.IGNORECASE)
        kept = {name: value for name, value in os.environ.items() if not ours.fullmatch(name)}
        quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "NETRC": os.devnull}
        return kept | quiet | {"HF_ENDPOINT": self.address, "HF_HOME": str(home), "HF_TOKEN": token}


@contextmanager
def hub_serving(root):
    hub, used = Hub(), Counter()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            path = unquote(url.path)
            if hub.failures:
                hub.failures -= 1
                return self.answer(503, json.dumps({"error": f"no luck with {TOKEN}"}).encode())
            if self.server.server_port == other_port:
                hub.tokens_elsewhere += self.headers.get_all("Authorization", [])
                used[self.path] += 1
                is_good = re.fullmatch(r"Policy=a%2Fb%3D%3D&Key=\d+", url.query) and used[self.path] <= hub.uses
                return self.send_file(path[1:]) if is_good else self.answer(403)
            if self.headers["Authorization"] != f"Bearer {TOKEN}":
                return self.answer(401, json.dumps({"error": f"Invalid {self.headers['Authorization']}"}).encode())
            if path.startswith("/api/resolve-cache/"):
                return self.send_file(path.removeprefix("/api/resolve-cache/"))
            if (revision := path.removeprefix(f"/api/datasets/{REPOSITORY}/revision/")) in hub.revisions:
                hub.asked.append(revision)
                return self.answer(200, json.dumps({"id": REPOSITORY, "sha": COMMIT}).encode())
            if (tree := re.fullmatch(f"/api/datasets/{REPOSITORY}/tree/{COMMIT}/?(.*)", path)) and (
                root / tree[1]
            ).is_dir():
                return self.send_listing(root / tree[1], url.path, int(parse_qs(url.query).get("cursor", [0])[0]))
            if (file := re.fullmatch(f"/datasets/{REPOSITORY}/resolve/{COMMIT}/(.+)", path)) and (
                root / file[1]
            ).is_file():
                return self.send_on(file[1])
            return self.answer(404, b"{}")

        def send_on(self, name):
            if ".json" in name:  # the Hub keeps text itself
                return self.answer(307, Location=f"/api/resolve-cache/{quote(name)}")
            hub.signed.append(name)
            signature = f"Policy=a%2Fb%3D%3D&Key={len(hub.signed)}"
            return self.answer(302, Location=f"http://127.0.0.1:{other_port}/{quote(name)}?{signature}")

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

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with serving(Server(("127.0.0.1", 0), Handler)) as port, serving(Server(("127.0.0.1", 0), Handler)) as other_port:
        hub.address = f"http://127.0.0.1:{port}"
        yield hub
