"""Threads that decode and fetch. The shared ones last as long as the process, and a forked child gets its own."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")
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


class _Inline(Executor):
    def submit(self, call: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        future: Future[T] = Future()
        future.set_result(call(*arguments, **keywords))
        return future


@contextmanager
def own_pool(threads: int, name: str) -> Iterator[Executor]:
    """With no threads, a task runs as it is given. Leaving drops the tasks that have not begun."""
    pool = ThreadPoolExecutor(threads, name) if threads else _Inline()
    try:
        yield pool
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
