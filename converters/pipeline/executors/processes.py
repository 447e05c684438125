"""Worker processes on this machine.

They are plain subprocesses: multiprocessing would either fork a threaded parent or run the caller's script again, and
its pools cannot tell which job killed a worker.
"""

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Generator
from contextlib import suppress

from ..job import Job, Result, run_job

_ATTEMPTS = 2


def run_in_processes(jobs: list[Job], workers: int) -> Generator[Result, None, None]:
    if min(workers, len(jobs)) == 1:
        yield from map(run_job, jobs)
        return
    waiting, results = queue.SimpleQueue[Job](), queue.SimpleQueue[Result]()
    for job in jobs:
        waiting.put(job)
    pool = [_Worker(waiting, results) for _ in range(min(workers, len(jobs)))]
    try:
        for worker in pool:
            worker.start()
        for _ in jobs:
            yield results.get()
    finally:
        # No worker may write once the sweep begins.
        for worker in pool:
            worker.stop()


class _Worker(threading.Thread):
    def __init__(self, waiting: queue.SimpleQueue[Job], results: queue.SimpleQueue[Result]) -> None:
        super().__init__(daemon=True)
        self._waiting, self._results = waiting, results
        self._process: subprocess.Popen[bytes] | None = None
        self._guard, self._stopping = threading.Lock(), False

    def run(self) -> None:
        with suppress(queue.Empty):
            while not self._stopping:
                job = self._waiting.get_nowait()
                self._results.put(self._attempt(job))

    def stop(self) -> None:
        with self._guard:
            self._stopping = True
            if self._process:
                self._process.kill()
        if self.is_alive():
            self.join()
        self._bury()

    def _attempt(self, job: Job) -> Result:
        for _ in range(_ATTEMPTS):
            try:
                with self._guard:
                    if self._stopping:
                        return Result(job.id, "failed", message="Interrupted.")
                    process = self._process = self._process or _start()
                assert process.stdin and process.stdout
                pickle.dump(job, process.stdin)
                process.stdin.flush()
                result: Result = pickle.load(process.stdout)
                return result
            except Exception as error:
                cause = self._bury() or str(error)
        return Result(job.id, "failed", message=f"The worker that converted {job.origin} died twice ({cause}).")

    def _bury(self) -> str | None:
        with self._guard:
            process, self._process = self._process, None
        if process is None:
            return None
        with suppress(OSError), process, suppress(subprocess.TimeoutExpired):
            process.wait(0.5)
        code = process.wait()
        return signal.strsignal(-code) if code < 0 else f"exit status {code}"


def _start() -> subprocess.Popen[bytes]:
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    # A session of its own keeps Ctrl-C for the parent, which decides what happens.
    return subprocess.Popen(
        [sys.executable, "-P", "-m", f"{__package__}.worker"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=environment,
        start_new_session=True,
    )
