"""A real S3 server on loopback, a proxy that counts and fails its requests, and a relay that delays them."""

import http.client
import json
import os
import shutil
import socket
import socketserver
import subprocess
import threading
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from .servers import serving
from .shared import REPOSITORY

KEY, SECRET, BUCKET = "dummy-access-key", "dummy-secret-key", "lab"


def program(name):
    path = shutil.which(name, path=f"{REPOSITORY / 'build' / 'tools' / 'bin'}{os.pathsep}{os.environ['PATH']}")
    assert path, f"{name} is not installed; `make tools` gets it from conda-forge"
    return path


def environment(port):
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "*",
    }


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


def client(port):
    import s3fs

    return s3fs.S3FileSystem(
        key=KEY,
        secret=SECRET,
        endpoint_url=f"http://127.0.0.1:{port}",
        use_listings_cache=False,
        skip_instance_cache=True,
        config_kwargs={"proxies": {}},
    )


@contextmanager
def s3_server(folder):
    """SeaweedFS with one bucket. Gives its port."""
    folder.mkdir(parents=True, exist_ok=True)
    identity = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    arguments = [
        *("server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1", "-master.telemetry=false"),
        *("-dir=.", "-s3.config=s3.json", "-s3.port.iceberg=0", "-master.peers=none"),
        *("-volume.max=32", "-master.volumeSizeLimitMB=256", "-volume.minFreeSpace=100MiB"),
        *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen([program("weed"), *arguments], cwd=folder, stderr=log, stdout=log) as server,
    ):
        try:
            _wait_for_bucket(ports["s3.port"], server, folder / "log")
            yield ports["s3.port"]
        finally:
            server.kill()


def _wait_for_bucket(port, server, log):
    for _ in range(600):
        assert server.poll() is None, log.read_text()[-3000:]
        try:
            socket.create_connection(("127.0.0.1", port)).close()
        except OSError:
            time.sleep(0.1)
        else:
            files = client(port)
            files.mkdir(BUCKET)
            return files.pipe_file(f"{BUCKET}/ready", b"x" * 10_000)
    raise AssertionError(log.read_text()[-3000:])


@contextmanager
def proxy(port):
    """`state.seen` has (method, path, bytes). `state.intercept(handler)` may change a request, or give a status for it.

    Where `state.cut(handler)` is true, the server has done its work, and the reply breaks off.
    """
    state = SimpleNamespace(seen=[], intercept=lambda handler: None, cut=lambda handler: False)

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if status := state.intercept(self):
                headers, data = [("Content-Length", "0")], b""
            else:
                del self.headers["Expect"]
                with closing(http.client.HTTPConnection("127.0.0.1", port)) as upstream:
                    upstream.request(self.command, self.path, body, dict(self.headers))
                    reply = upstream.getresponse()
                    status, data = reply.status, reply.read()
                headers = [pair for pair in reply.getheaders() if pair[0] != "Transfer-Encoding"]
                headers += [] if reply.getheader("Content-Length") else [("Content-Length", str(len(data)))]
            state.seen.append((self.command, self.path, len(data)))
            self.close_connection = is_cut = state.cut(self)
            if is_cut and self.command != "GET":
                return
            self.send_response_only(status)
            for name, value in headers:
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data[: len(data) // 2] if is_cut else data)

        do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = relay

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

        def handle_error(self, request, address):
            """A client that is killed leaves its request half sent."""

    with serving(Server(("127.0.0.1", 0), Handler)) as state.port:
        yield state


@contextmanager
def delayed(port, seconds):
    """A port that holds up each request to `port`. It parses nothing, so as to leave the cores to a benchmark."""

    def forward(source, target, delay):
        buffer = memoryview(bytearray(1 << 20))
        with suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while count := source.recv_into(buffer):
                if delay:
                    time.sleep(delay)
                target.sendall(buffer[:count])
            target.shutdown(socket.SHUT_WR)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", port)) as upstream:
                (replies := threading.Thread(target=forward, args=(upstream, self.request, 0))).start()
                forward(self.request, upstream, seconds)
                replies.join()

    class Server(socketserver.ThreadingTCPServer):
        request_queue_size, daemon_threads = 128, True

    with serving(Server(("127.0.0.1", 0), Handler)) as own_port:
        yield own_port
