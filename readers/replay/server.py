"""A stand-in for the prefix server. It speaks the protocol, saves requests and runs no model.

It answers with the request's state as the only action, and a malformed request with `error`.
"""

import itertools
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import ServerConnection, serve

from epireel.common.text import counted
from epireel.readers.replay.wire import WireError, pack, unpack
from epireel.schema.errors import EpireelError

_GREETING = {"server_protocol": "molmoact2", "stand_in": True, "note": "epireel serve runs no model"}
_QUIET = logging.getLogger(__name__)
_QUIET.addHandler(logging.NullHandler())


@contextmanager
def stand_in(host: str, port: int, out: Path | None, max_bytes: int, say: Callable[[str], None]) -> Iterator[str]:
    """Serve on a thread, and give the address. Port 0 takes a free one."""
    numbers, live = itertools.count(), set[ServerConnection]()

    def handle(connection: ServerConnection) -> None:
        number, count, folder = next(numbers), 0, None
        live.add(connection)
        with suppress(ConnectionClosed):
            connection.send(pack(_GREETING))
            for frame in connection:
                try:
                    reply = _answer(frame)
                    if out and isinstance(frame, bytes):
                        folder = folder or _new_folder(out, number)
                        (folder / f"request_{count:06d}.msgpack").write_bytes(frame)
                    count += 1
                except (WireError, OSError) as error:
                    reply = {"error": f"The request was refused: {error}"}
                connection.send(pack(reply))
        live.discard(connection)
        say(f"Connection {number}: {counted(count, 'request')}" + (f", kept in {folder}" if folder else ""))

    try:
        if out:
            out.mkdir(parents=True, exist_ok=True)
        # Only clients without an Origin header, so that no web page can write to this machine's disk.
        server = serve(
            handle, host, port, compression=None, max_size=max_bytes, origins=[None], close_timeout=2, logger=_QUIET
        )
    except OSError as error:
        raise EpireelError(f"Cannot serve on {host}:{port}: {error}") from None
    thread = threading.Thread(target=server.serve_forever)
    address = f"ws://{host}:{server.socket.getsockname()[1]}"
    thread.start()
    try:
        yield address
    finally:
        for connection in list(live):
            connection.close(1001)
        server.shutdown()
        thread.join()


def _answer(frame: str | bytes) -> dict[str, Any]:
    if isinstance(frame, str):
        raise WireError("it is a text frame")
    state = unpack(frame, strict=True).get("state")
    if not isinstance(state, np.ndarray) or not state.ndim or not state.size or state.dtype.kind != "f":
        return {"stand_in": True}
    # "Stay where you are" is the one answer that is harmless, should a robot be listening.
    return {"stand_in": True, "actions": state.reshape(-1, state.shape[-1])[-1:]}


def _new_folder(out: Path, number: int) -> Path:
    while True:
        try:
            (folder := out / f"connection_{number:05d}").mkdir()
        except FileExistsError:
            number += 1  # from an earlier run
        else:
            return folder
