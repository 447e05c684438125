"""A stand-in for the Hugging Face Hub: one private dataset, paged listings, and large files on another server.

As on the Hub, an address that is resolved with a range is signed for that range alone, and every reply says how many
requests remain in the window of five minutes.
"""

import hashlib
import json
import os
import re
import threading
from collections import Counter
from contextlib import contextmanager, suppress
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
    limited: list = field(default_factory=list)
    """Each of these patterns gives the next request whose address it matches a 429."""
    reset_s: int = 290
    """What is left of the window."""
    stalled: list = field(default_factory=list)
    """Each of these leaves one request without an answer."""
    looping: bool = False
    """Whether every request is redirected to itself."""

    revisions: dict = field(default_factory=lambda: dict.fromkeys(("main", "v3.0", "refs/pr/7", "try/this"), COMMIT))
    commits: dict = field(default_factory=dict)
    """The folder of each."""
    asked: list = field(default_factory=list)
    """The revisions that were looked up."""
    requests: list = field(default_factory=list)
    signed: list = field(default_factory=list)
    """The files for which an address on the other server was given."""
    uses: int = 10**6
    """How many requests a signed address is good for."""
    tokens_elsewhere: list = field(default_factory=list)

    def publish(self, revision, folder):
        self.revisions[revision] = commit = hashlib.sha1(str(folder).encode()).hexdigest()
        self.commits[commit] = folder

    def environment(self, home, token=TOKEN):
        """A whole one, with none of this machine's proxies or settings for the Hub."""
        ours = re.compile(r"HF_.*|HUGGING_?FACE.*|.*_PROXY", re.IGNORECASE)
        kept = {name: value for name, value in os.environ.items() if not ours.fullmatch(name)}
        quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "NETRC": os.devnull}
        return kept | quiet | {"HF_ENDPOINT": self.address, "HF_HOME": str(home), "HF_TOKEN": token}


@contextmanager
def hub_serving(root):
    hub, used, ranges, ended = Hub(commits={COMMIT: root}), Counter(), {}, threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            path = unquote(url.path)
            hub.requests.append(unquote(self.path))
            if self.takes_one_of(hub.stalled):
                return ended.wait()
            if self.takes_one_of(hub.limited):
                return self.answer(429, b'{"error": "Too many requests"}', remaining=0)
            if hub.looping:
                return self.answer(302, b"", {"Location": self.path})
            if hub.failures:
                hub.failures -= 1
                return self.answer(503, json.dumps({"error": f"no luck with {TOKEN}"}).encode())
            if self.server.server_port == other_port:
                return self.send_signed(path, url.query)
            if self.headers["Authorization"] != f"Bearer {TOKEN}":
                return self.answer(401, json.dumps({"error": f"Invalid {self.headers['Authorization']}"}).encode())
            if path.startswith("/api/resolve-cache/"):
                return self.send_file(*path.removeprefix("/api/resolve-cache/").split("/", 1))
            if asked := re.fullmatch(f"/api/datasets/{REPOSITORY}/revision/(.+)", path):
                return self.send_commit(asked[1])
            if (tree := re.fullmatch(rf"/api/datasets/{REPOSITORY}/tree/(\w{{40}})/?(.*)", path)) and (
                hub.commits[tree[1]] / tree[2]
            ).is_dir():
                return self.send_listing(*tree.groups(), url.path, int(parse_qs(url.query).get("cursor", [0])[0]))
            if (file := re.fullmatch(rf"/datasets/{REPOSITORY}/resolve/(\w{{40}})/(.+)", path)) and (
                hub.commits[file[1]] / file[2]
            ).is_file():
                return self.send_on(*file.groups())
            return self.answer(404, b"{}", {"X-Error-Code": "EntryNotFound"})

        do_HEAD = do_GET

        def takes_one_of(self, patterns):
            found = next((each for each in patterns if re.search(each, unquote(self.path))), None)
            if found is not None:
                patterns.remove(found)
            return found is not None

        def send_commit(self, revision):
            if not (commit := revision if revision in hub.commits else hub.revisions.get(revision)):
                return self.answer(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
            hub.asked.append(revision)
            return self.answer(200, json.dumps({"id": REPOSITORY, "sha": commit}).encode())

        def send_on(self, commit, name):
            headers = {"X-Repo-Commit": commit}
            if ".json" in name:  # the Hub keeps text itself
                return self.answer(307, b"", headers | {"Location": f"/api/resolve-cache/{commit}/{quote(name)}"})
            hub.signed.append(name)
            signature = f"Policy=a%2Fb%3D%3D&Key={os.urandom(8).hex()}"
            ranges[signature] = self.headers["Range"]
            address = f"http://127.0.0.1:{other_port}/{commit}/{quote(name)}?{signature}"
            return self.answer(302, b"", headers | {"Location": address})

        def send_signed(self, path, signature):
            hub.tokens_elsewhere += self.headers.get_all("Authorization", [])
            used[signature] += 1
            if signature not in ranges or used[signature] > hub.uses:
                return self.answer(403, b"Auth failed")
            if ranges[signature] not in (None, self.headers["Range"]):
                return self.answer(403, b"Auth failed: invalid range")
            return self.send_file(*path[1:].split("/", 1))

        def send_listing(self, commit, folder, path, cursor):
            items, top = [], hub.commits[commit]
            for each in sorted((top / folder).iterdir()):
                content = each.read_bytes() if each.is_file() else b""
                kind = {"type": "file" if each.is_file() else "directory", "size": len(content)}
                items.append(kind | {"path": str(each.relative_to(top)), "oid": hashlib.sha1(content).hexdigest()})
            more = {"Link": f'<{hub.address}{path}?cursor={cursor + _PAGE}>; rel="next"'}
            page = json.dumps(items[cursor : cursor + _PAGE]).encode()
            self.answer(200, page, more if items[cursor + _PAGE :] else {})

        def send_file(self, commit, name):
            data = (hub.commits[commit] / name).read_bytes()
            wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
            if wanted and int(wanted[1]) >= len(data):
                return self.answer(416)
            data = data[int(wanted[1]) : int(wanted[2] or len(data)) + 1] if wanted else data
            if self.command == "GET":
                hub.sent[name] = hub.sent.get(name, 0) + len(data)
            return self.answer(206 if wanted else 200, data)

        def answer(self, status, body=b"", headers=None, remaining=499):
            kind = "resolvers" if "/resolve" in self.path else "api"
            limit = {
                "RateLimit": f'"{kind}";r={remaining};t={hub.reset_s}',
                "RateLimit-Policy": f'"fixed window";"{kind}";q=500;w=300',
            }
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **limit, **(headers or {})}.items():
                self.send_header(name, value)
            with suppress(ConnectionError):
                self.end_headers()
                self.wfile.write(body if self.command == "GET" else b"")

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    with serving(Server(("127.0.0.1", 0), Handler)) as port, serving(Server(("127.0.0.1", 0), Handler)) as other_port:
        hub.address = f"http://127.0.0.1:{port}"
        try:
            yield hub
        finally:
            ended.set()
