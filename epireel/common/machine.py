"""What this machine and this process offer."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

# MERGED from machine.py: What this machine and this process offer.


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def become_worker(parent: int) -> None:
    """Leave Ctrl-C to the parent, which decides what happens, and end with it, since its lock does."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.05)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


# MERGED from threads.py: Threads that decode and fetch. They last as long as the process, and a forked child gets its
# own.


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
