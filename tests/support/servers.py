"""Servers on free loopback ports."""

import socket
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

from .shared import pack, unpack


@dataclass
class Recorder:
    uri: str = ""
    connections: list = field(default_factory=list)
    """For each connection, its decoded requests."""
    headers: list = field(default_factory=list)

    @property
    def requests(self):
        return [request for connection in self.connections for request in connection]


@contextmanager
def prefix_server(answer=lambda connection, request, recorder: pack({}), greeting=b"\x80", **options):
    """`answer` gives the reply's frame, or None for silence."""
    recorder = Recorder()

    def handle(connection):
        recorder.connections.append(requests := [])
        recorder.headers.append(connection.request.headers)
        with suppress(ConnectionClosed):
            if greeting is not None:
                connection.send(greeting)
            for frame in connection:
                requests.append(unpack(frame))
                if (reply := answer(connection, requests[-1], recorder)) is not None:
                    connection.send(reply)

    with serve(handle, "127.0.0.1", 0, **{"max_size": None, "compression": None} | options) as server:
        recorder.uri = f"ws://127.0.0.1:{server.socket.getsockname()[1]}"
        thread = threading.Thread(target=server.serve_forever)
        thread.start()
        try:
            yield recorder
        finally:
            server.shutdown()
            thread.join()


@contextmanager
def refusing_port():
    """A port of ours that is bound and not listening, so that nothing else can be behind it."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@contextmanager
def serving(server):
    """Run a socketserver on a thread, and give its port."""
    thread = threading.Thread(target=server.serve_forever, args=(0.02,))
    thread.start()
    try:
        yield server.server_address[1]
    finally:
        server.shutdown()
        server.server_close()
        thread.join()


@contextmanager
def web_folder(folder, failures=()):
    """Python's own server, which knows no ranges. It answers with `failures` first."""
    statuses = iter(failures)

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            self.send_error(status) if (status := next(statuses, None)) else super().do_GET()

        def log_message(self, *arguments):
            pass

    with serving(ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder.parent))) as port:
        yield f"http://127.0.0.1:{port}/{folder.name}"
