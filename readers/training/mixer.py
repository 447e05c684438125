"""One worker's epoch: it follows the schedule through one buffer, which any number of threads fill and empty.

Only the caller's thread decides anything, so the order does not depend on the threads."""

import os
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from epireel.readers.training.buffer import Budget, Keeper, OpenBlocks, Read, Ticket, schedule, stacked, with_pictures
from epireel.readers.windows.samples import empty_pictures
from epireel.readers.windows.windows import Windows
from epireel.schema.spans import Array
from epireel.schema.video import opencv  # noqa: F401

T = TypeVar("T")

# MERGED from pool.py: The threads of one pass. They read ahead while the program goes on, so a fork must wait for
# them.


# A fork runs the hook that was registered last first, and these threads may need the gate that this one closes.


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


# MERGED from mixer.py: One worker's epoch: it follows the schedule through one buffer, which any number of threads
# fill and empty. Only the caller's thread decides anything, so the order does not depend on the threads.


def mix(
    windows: Windows,
    blocks: Array,
    budget: Budget,
    seed: int,
    skip: int,
    threads: int,
    batch_size: int | None,
) -> Iterator[tuple[Any, int]]:
    """Samples or whole batches, each with its number of windows. With no threads, the caller's does all the work."""
    threads = threads if windows.spec.pictures else 0
    keeper = Keeper(windows.spec, is_batched=batch_size is not None)
    with own_pool(threads) as pool, OpenBlocks(windows, blocks, keeper, pool) as reading:
        events = schedule((blocks[:, 1] - blocks[:, 0]).tolist(), budget, seed)
        tickets = _ahead(_leaving(reading, events, skip), min(2 * threads * budget.burst, budget.ahead))
        if batch_size is None:
            yield from ((_sample(windows, ticket), 1) for ticket in tickets)
        else:
            groups = iter(lambda: list(islice(tickets, batch_size)), [])
            for batch in _ahead((_Batch(windows, group, pool, threads) for group in groups), min(threads, 1)):
                yield batch.result(), batch.size


def _leaving(reading: OpenBlocks, events: Iterator[Read | int], skip: int) -> Iterator[Ticket]:
    """The windows in their order. Each read is set going as the schedule reaches it."""
    waiting: list[Any] = []
    while skip and (event := next(events, None)) is not None:
        if isinstance(event, Read):
            waiting += [(event.block, number) for number in reading.pass_over(event)]
        else:
            _take_out(waiting, event)
            skip -= 1
    _read_waiting(reading, waiting)
    for event in events:
        if isinstance(event, Read):
            waiting += reading.read(event)
        else:
            yield _take_out(waiting, event)


def _take_out(waiting: list[Any], place: int) -> Any:
    waiting[place], waiting[-1] = waiting[-1], waiting[place]
    return waiting.pop()


def _read_waiting(reading: OpenBlocks, waiting: list[Any]) -> None:
    """After skipping, turn the numbers that wait into their tickets."""
    by_block = defaultdict(list)
    for place, (block, number) in enumerate(waiting):
        by_block[block].append((number, place))
    for pairs in by_block.values():
        numbers, places = zip(*sorted(pairs), strict=True)
        for place, ticket in zip(places, reading.read_all(np.array(numbers)), strict=True):
            waiting[place] = ticket


def _ahead(items: Iterable[T], count: int) -> Iterator[T]:
    """The same items, each made `count` turns before it is given."""
    made: deque[T] = deque()
    for item in items:
        made.append(item)
        if len(made) > count:
            yield made.popleft()
    while made:
        yield made.popleft()


class _Batch:
    """Its pictures go from the buffer straight into one array a key, unless a transform has to see each sample."""

    def __init__(self, windows: Windows, tickets: list[Ticket], pool: Executor, threads: int) -> None:
        self.size = len(tickets)
        self._pictures = {} if windows.spec.transform else empty_pictures(windows.spec, len(tickets))
        views = ({name: whole[n] for name, whole in self._pictures.items()} for n in range(len(tickets)))
        each = list(zip(tickets, views, strict=True))
        share = -(-len(each) // max(threads, 1))
        self._parts = [pool.submit(_samples, windows, each[n : n + share]) for n in range(0, len(each), share)]

    def result(self) -> Any:
        samples = [sample for part in self._parts for sample in part.result()]
        pictures, self._pictures, self._parts = self._pictures, {}, []
        if not pictures:
            return stacked(samples)
        return stacked([sample | dict.fromkeys(pictures, 0) for sample in samples]) | pictures


def _samples(windows: Windows, tickets: list[tuple[Ticket, dict[str, Array]]]) -> list[Any]:
    return [_sample(windows, ticket, pictures) for ticket, pictures in tickets]


def _sample(windows: Windows, ticket: Ticket, pictures: dict[str, Array] | None = None) -> Any:
    return windows.transformed(with_pictures(ticket.redeem(), windows.spec, pictures or {}))
