"""One episode's websocket. The server sends a greeting, then a reply to each request. Any failure is a ServerError."""

import json
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.sync.client import connect

from epireel.common.text import byte_size, printable
from epireel.readers.replay.wire import WireError, unpack
from epireel.schema import limits
from epireel.schema.errors import ServerError, UsageError
from epireel.schema.jsontext import strict

API_KEY_VARIABLE = "EPIREEL_API_KEY"
_TOO_BIG = 1009


def public_address(uri: str) -> str:
    """The address without its user, password and query, which may be secret."""
    try:
        parts = urlsplit(uri)
        if parts.scheme in ("ws", "wss") and parts.hostname and parts.port != 0:
            return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"
    except ValueError:
        pass
    raise UsageError("The server's address must look like ws://HOST:PORT or wss://HOST:PORT.")


class Connection:
    def __init__(self, uri: str, timeout: float) -> None:
        self._uri, self._timeout = uri, timeout
        self._key = os.environ.get(API_KEY_VARIABLE, "").strip()
        self._exits, self._size, self._has_expired = ExitStack(), 0, False
        self.greeting: str | None = None
        """As JSON, without the key."""

    def open(self) -> None:
        if not (self._key.isascii() and self._key.isprintable()):
            raise ServerError(f"{API_KEY_VARIABLE} has characters that are not allowed in a header")
        with self._explained("no greeting"):
            # No pings: a server that runs its model on its event loop cannot answer them.
            opening = connect(
                self._uri,
                additional_headers={"Authorization": f"Api-Key {self._key}"} if self._key else None,
                compression=None,
                max_size=limits.WIRE_MESSAGE_BYTES,
                ping_interval=None,
                proxy=None,
                open_timeout=self._timeout,
                close_timeout=2,
            )
            self._socket = self._exits.enter_context(opening)
            greeting = json.dumps(strict(self._read(self._socket.recv(self._timeout))[1]))
            self.greeting = greeting.replace(json.dumps(self._key)[1:-1], "***") if self._key else greeting

    def exchange(self, request: bytes) -> tuple[bytes, dict[str, Any]]:
        """The reply, as it came and decoded."""
        self._size = len(request)
        # A send to a server that has stopped reading would block for ever, and takes no timeout.
        watchdog = threading.Timer(self._timeout, self._expire)
        watchdog.start()
        try:
            with self._explained("no reply"):
                with suppress(ConnectionClosed):  # what the server said before it closed is the better error
                    self._socket.send(request)
                return self._read(self._socket.recv())
        finally:
            watchdog.cancel()

    def close(self) -> None:
        self._exits.close()

    def _expire(self) -> None:
        self._has_expired = True
        with suppress(OSError):
            self._socket.socket.shutdown(socket.SHUT_RDWR)

    def _read(self, frame: str | bytes) -> tuple[bytes, dict[str, Any]]:
        if isinstance(frame, str):
            raise self._error(f"the server sent text instead of a reply:\n{frame[-4000:]}")
        try:
            message = unpack(frame)
        except WireError as error:
            raise self._error(f"the server's message cannot be read: {error}") from None
        if "error" in message:
            raise self._error(f"the server answered with an error: {str(strict(message['error']))[:4000]}")
        return frame, message

    @contextmanager
    def _explained(self, on_timeout: str) -> Iterator[None]:
        try:
            yield
        except (OSError, WebSocketException, ValueError) as error:
            if self._has_expired or isinstance(error, TimeoutError):
                raise self._error(
                    f"{on_timeout} within {self._timeout:g} s. For a slow server, raise --timeout"
                ) from None
            if isinstance(error, ConnectionRefusedError):
                raise self._error(
                    "the connection was refused. Is the server running? `epireel serve` is a stand-in"
                ) from None
            if isinstance(error, ConnectionClosed) and error.rcvd and error.rcvd.code == _TOO_BIG:
                raise self._error(
                    f"the request of {byte_size(self._size)} is over the server's size limit (close 1009). Start the "
                    "server with max_size=None, or send less with --map or a resized store (--allow-resized)"
                ) from None
            is_denied = isinstance(error, InvalidStatus) and error.response.status_code in (401, 403)
            hint = f". The key comes from {API_KEY_VARIABLE}" if is_denied else ""
            raise self._error(
                f"the connection {'closed' if isinstance(error, ConnectionClosed) else 'failed'}: {error}{hint}"
            ) from None

    def _error(self, cause: str) -> ServerError:
        cause = cause.replace(self._uri, public_address(self._uri))
        return ServerError(printable(cause.replace(self._key, "***") if self._key else cause, keep_lines=True))
