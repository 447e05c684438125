"""The threads of one pass. They read ahead while the program goes on, so a fork must wait for them."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any, TypeVar

# A fork runs the hook that was registered last first, and these threads may need the gate that this one closes.
from epireel.schema.video import opencv  # noqa: F401

T = TypeVar("T")

_NAME = "epireel-mix"
_MOST_WAIT_S = 30
_unfinished: set[Future[Any]] = set()


class _Threads(ThreadPoolExecutor):
    def submit(self, call: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        _unfinished.add(future := super().submit(call, *arguments, **keywords))
        future.add_done_callback(_unfinished.discard)
        return future


class _Inline(Executor):
    def submit(self, call: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        future: Future[T] = Future()
        future.set_result(call(*arguments, **keywords))
        return future


@contextmanager
def own_pool(threads: int) -> Iterator[Executor]:
    """With no threads, a task runs as it is given. Leaving drops the tasks that have not begun."""
    pool = _Threads(threads, _NAME) if threads else _Inline()
    try:
        yield pool
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _let_tasks_end() -> None:
    if not threading.current_thread().name.startswith(_NAME):
        wait(_unfinished.copy(), _MOST_WAIT_S)


os.register_at_fork(before=_let_tasks_end, after_in_child=_unfinished.clear)
