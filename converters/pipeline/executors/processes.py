"""Worker processes on this machine. loky neither forks a threaded parent nor runs the caller's script again."""

import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from multiprocessing import resource_tracker
from typing import Any

from epireel.common.machine import become_worker
from epireel.converters.pipeline.executors import Work


def run_in_processes(jobs: Sequence[Work], workers: int) -> Generator[Any, None, None]:
    if min(workers, len(jobs)) == 1 or multiprocessing.current_process().daemon:  # a daemon may have no children
        yield from (job.execute() for job in jobs)
        return
    scratch = tempfile.TemporaryDirectory(prefix="epireel-")  # for the files of workers that are killed
    threads_before = set(threading.enumerate())
    # A pool for each worker, since a death breaks its whole pool, and would not tell which job caused it.
    pools = [_new_pool(scratch.name) for _ in range(min(workers, len(jobs)))]
    waiting, idle, tried = deque(jobs), list(range(len(pools))), set()
    running: dict[Future[Any], tuple[int, Work]] = {}
    try:
        while waiting or running:
            while waiting and idle:
                number, job = idle.pop(), waiting.popleft()
                running[_submit(pools[number], job)] = number, job
            done = wait(running, return_when=FIRST_COMPLETED).done.pop()
            number, job = running.pop(done)
            idle.append(number)
            if (error := done.exception()) is None:
                yield done.result()
                continue
            pools[number].shutdown(kill_workers=True)
            pools[number] = _new_pool(scratch.name)
            if job.id in tried:
                cause = " ".join(str(error).split())
                yield job.failed(f"its worker died twice ({cause})")
            else:
                tried.add(job.id)
                waiting.appendleft(job)
    finally:
        for pool in pools:  # no worker may write once the sweep begins
            pool.shutdown(kill_workers=True)
        # loky leaves these behind. One that is still freeing its semaphores at exit is reported as a leak.
        for thread in set(threading.enumerate()) - threads_before:
            if thread.name == "QueueFeederThread":
                thread.join(1)
        scratch.cleanup()


def _new_pool(scratch: str) -> Any:
    import loky

    path = os.pathsep.join(filter(None, sys.path))
    environment = {"OPENBLAS_NUM_THREADS": "1", "PYTHONSAFEPATH": "1", "PYTHONPATH": path, "TMPDIR": scratch}
    resource_tracker.ensure_running()  # loky starts it anyway, and that would lift the mask in _submit
    return loky.ProcessPoolExecutor(1, initializer=become_worker, initargs=(os.getpid(),), env=environment)


def _submit(pool: Any, job: Work) -> Future[Any]:
    future: Future[Any] = Future()
    # A worker starts here, and inherits the mask, so that Ctrl-C cannot reach it before it is ready.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        future = pool.submit(job.execute)
    except BrokenExecutor as error:  # it died while it was idle
        future.set_exception(error)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return future
