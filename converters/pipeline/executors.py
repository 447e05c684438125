"""Where jobs run: in worker processes on this machine, or on a Ray cluster.

An executor turns a list of jobs into results, in any order. Workers read the recordings and write the store themselves,
and send back little more than a record, which the caller commits.

Processes come from loky, which neither forks a threaded parent nor runs the caller's script again. A job whose worker
dies is retried once more. On Ray each job is a task of one CPU, and is retried up to three times. Every node needs the
same epireel, its own credentials, and the same view of SRC and of the store.
"""

import logging
import math
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from functools import partial
from importlib.util import find_spec
from itertools import islice
from multiprocessing import resource_tracker
from typing import Any, Protocol

from epireel.common.machine import become_worker, usable_cores
from epireel.converters.pipeline.process import tune_process
from epireel.converters.pipeline.sources import has_plug_ins
from epireel.schema.errors import EpireelError, UsageError, import_extra, whole_number
from epireel.schema.storage import Storage

_RAY_RETRIES = 3
_AHEAD_S, _MOST_AHEAD = 0.5, 16


class Work(Protocol):
    """A job on one episode. It and its result must pickle."""

    @property
    def id(self) -> str: ...

    @property
    def storage(self) -> Storage: ...

    def execute(self) -> Any: ...

    def failed(self, cause: str) -> Any:
        """The result for a job that its worker could not finish."""

    def probe(self) -> Callable[[], bool]:
        """A call that is true only on a machine that sees this very store."""


Executor = Callable[[Sequence[Work]], Generator[Any, None, None]]


def executor_named(name: str, workers: int | None, ray_address: str | None) -> Executor:
    """`workers` caps the jobs in flight. By default it is the cores, or on Ray twice the cluster's CPUs."""
    workers = None if workers is None else whole_number("workers", workers)
    if name == "ray":
        _require_ray(ray_address)
        return partial(_run_on_ray, workers=workers, address=ray_address)
    if name != "processes":
        raise UsageError(f"executor must be processes or ray, not {name!r}.")
    if ray_address:
        raise UsageError("--ray-address needs --executor ray.")
    return partial(run_in_processes, workers=workers or usable_cores())


def run_in_processes(jobs: Sequence[Work], workers: int) -> Generator[Any, None, None]:
    if min(workers, len(jobs)) == 1 or multiprocessing.current_process().daemon:  # a daemon may have no children
        yield from (job.execute() for job in jobs)
        return
    scratch = tempfile.TemporaryDirectory(prefix="epireel-")  # for the files of workers that are killed
    threads_before = set(threading.enumerate())
    # A pool for each worker, since a death breaks its whole pool, and would not tell which job caused it.
    pools = [_new_pool(scratch.name) for _ in range(min(workers, len(jobs)))]
    waiting, retried, queues = deque(jobs), set(), [deque[tuple[Future[Any], Work]]() for _ in pools]
    began, finished = time.monotonic(), 0
    try:
        while waiting or any(queues):
            # Short jobs are sent ahead, so that no worker idles while the caller commits.
            each_s = (time.monotonic() - began) * len(pools) / finished if finished else math.inf
            depth = max(1, min(int(_AHEAD_S / each_s), _MOST_AHEAD, len(waiting) // len(pools)))
            for pool, queue in zip(pools, queues, strict=True):
                while waiting and len(queue) < depth:
                    queue.append((_submit(pool, waiting[0]), waiting.popleft()))
            oldest = {queue[0][0]: number for number, queue in enumerate(queues) if queue}
            number = oldest[wait(oldest, return_when=FIRST_COMPLETED).done.pop()]
            done, job = queues[number].popleft()
            if (error := done.exception()) is None:
                finished += 1
                yield done.result()
                continue
            pools[number].shutdown(kill_workers=True)
            pools[number] = _new_pool(scratch.name)
            while queues[number]:
                waiting.appendleft(queues[number].pop()[1])
            if job.id in retried:
                cause = " ".join(str(error).split())
                yield job.failed(f"its worker died twice ({cause})")
            else:
                retried.add(job.id)
                waiting.appendleft(job)
    finally:
        for pool in pools:  # no worker may write once the sweep begins
            pool.shutdown(kill_workers=any(queues))  # a killed worker leaks the semaphore of Blosc's lock
        # loky leaves these behind. One that is still freeing its semaphores at exit is reported as a leak.
        for thread in set(threading.enumerate()) - threads_before:
            if thread.name == "QueueFeederThread":
                thread.join(1)
        scratch.cleanup()


def _new_pool(scratch: str) -> Any:
    import loky

    path = os.pathsep.join(filter(None, sys.path))
    environment = {"OPENBLAS_NUM_THREADS": "1", "PYTHONSAFEPATH": "1", "PYTHONPATH": path, "TMPDIR": scratch}
    resource_tracker.ensure_running()  # loky starts it anyway, and that would reset the signal mask in _submit
    return loky.ProcessPoolExecutor(
        1, initializer=_start_worker, initargs=(os.getpid(), has_plug_ins()), env=environment
    )


def _start_worker(parent: int, with_plug_ins: bool) -> None:
    become_worker(parent)
    tune_process(with_plug_ins)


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


def _require_ray(address: str | None) -> None:
    import_extra("ray", "ray")
    if (address or os.environ.get("RAY_ADDRESS", "")).startswith("ray://") and not find_spec("grpc"):
        raise EpireelError(
            'A ray:// address needs Ray\'s client. Install it with: pip install "ray[client]"  '
            '(in a checkout: pip install ".[ray]")'
        )


def _run_on_ray(jobs: Sequence[Work], workers: int | None, address: str | None) -> Generator[Any, None, None]:
    ray = import_extra("ray", "ray")
    connects = not ray.is_initialized()
    if connects:
        try:
            local = {} if address else {"include_dashboard": False}
            ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR, **local)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise EpireelError(f"Cannot reach Ray at {address or 'this machine'}: {error}") from error
    running: dict[Any, Work] = {}
    try:
        _require_store_on_every_node(ray, jobs[0])
        # A retry writes under a fresh revision, and only the result that arrives is committed.
        task, waiting = ray.remote(num_cpus=1, max_retries=_RAY_RETRIES)(run_job), iter(jobs)
        while True:
            room = (workers or 2 * max(1, int(ray.cluster_resources().get("CPU", 1)))) - len(running)
            running |= {task.remote(job): job for job in islice(waiting, max(room, 0))}
            if not running:
                return
            (done,), _ = ray.wait(list(running))
            job = running.pop(done)
            try:
                yield ray.get(done)
            except ray.exceptions.RayError as error:
                cause = str(error).strip().splitlines()[-1]
                yield job.failed(f"Ray reports: {cause}")
    finally:
        for reference in running:
            ray.cancel(reference, force=True)
        if connects:
            ray.shutdown()


def run_job(job: Work) -> Any:
    """Ray shows this name for the task."""
    return job.execute()


def _require_store_on_every_node(ray: Any, job: Work) -> None:
    pin = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    probe = ray.remote(num_cpus=0)(_why_store_is_not_visible)
    asked = [probe.options(scheduling_strategy=pin(node["NodeID"], soft=False)).remote(job.probe()) for node in nodes]
    for node, answer in zip(nodes, asked, strict=True):
        try:
            cause = ray.get(answer)
        except ray.exceptions.RayError as error:
            cause = str(error).strip().splitlines()[-1]
        if cause:
            raise UsageError(
                f"The Ray node {node['NodeManagerAddress']} cannot see {job.storage.name}: {cause}. Every node needs "
                "epireel, and the store must be in a shared folder or on an object store."
            )


def _why_store_is_not_visible(sees_store: Callable[[], bool]) -> str | None:
    try:
        return None if sees_store() else "it finds another store there, or none"
    except EpireelError as error:
        return str(error)
