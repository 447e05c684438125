"""OpenCV, called so that a later fork cannot hang.

OpenCV has one lock, which a thread takes on its first call and again as it exits, after `join` has returned. A child
that is forked at such a moment inherits the lock taken, and blocks on its own first call. So the reader calls OpenCV
only on long-lived threads, and a fork waits for the running calls.
"""

import os
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from epireel.common import machine

T = TypeVar("T")
_callers: set[int] = set()
_gate = threading.Condition(threading.Lock())


def with_opencv(call: Callable[[Any], T]) -> T:
    """`call` gets the module."""
    if threading.get_ident() in _callers:
        return call(sys.modules["cv2"])
    if not machine.is_permanent_thread():
        return machine.decoding.submit(lambda: with_opencv(call)).result()
    with _gate:
        _callers.add(threading.get_ident())
    try:
        import cv2

        return call(cv2)
    finally:
        with _gate:
            _callers.remove(threading.get_ident())
            _gate.notify_all()


def _close_gate() -> None:
    _gate.acquire()
    _gate.wait_for(lambda: _callers <= {threading.get_ident()})


def _renew_gate() -> None:
    global _gate
    _gate = threading.Condition(threading.Lock())


os.register_at_fork(before=_close_gate, after_in_parent=lambda: _gate.release(), after_in_child=_renew_gate)
