"""Cores, worker processes, and the threads that decode and fetch.

The thread pools last as long as the process. A forked child gets its own.
"""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

DECODING_THREADS = 32
"""The most in one process. More would only queue for the interpreter's lock."""
_FETCHING_THREADS = 16
_DECODING_PREFIX = "epireel-decode"

decoding: ThreadPoolExecutor
fetching: ThreadPoolExecutor


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def become_worker(parent: int) -> None:
    """Ignore Ctrl-C, which the parent handles. Exit when the parent dies, since the store's lock dies with it."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.05)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


def is_permanent_thread() -> bool:
    """Whether the calling thread ends only with the process."""
    thread = threading.current_thread()
    return thread is threading.main_thread() or thread.name.startswith(_DECODING_PREFIX)


def _make_pools() -> None:
    global decoding, fetching
    decoding = ThreadPoolExecutor(DECODING_THREADS, _DECODING_PREFIX)
    fetching = ThreadPoolExecutor(_FETCHING_THREADS, "epireel-fetch")


_make_pools()
os.register_at_fork(after_in_child=_make_pools)
