"""Threads that decode and fetch. They last as long as the process, and a forked child gets its own."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

DECODING_THREADS = 8
_FETCHING_THREADS = 16
_DECODING = "epireel-decode"


decoding: ThreadPoolExecutor
fetching: ThreadPoolExecutor


def _make_pools() -> None:
    global decoding, fetching
    decoding = ThreadPoolExecutor(DECODING_THREADS, _DECODING)
    fetching = ThreadPoolExecutor(_FETCHING_THREADS, "epireel-fetch")


_make_pools()
os.register_at_fork(after_in_child=_make_pools)


def is_lasting() -> bool:
    """Whether the calling thread ends only with the process."""
    thread = threading.current_thread()
    return thread is threading.main_thread() or thread.name.startswith(_DECODING)
