"""A worker process: jobs in on stdin, results out on stdout."""

import os
import pickle
import queue
import sys
import threading
from typing import Any

from ....common.machine import skip_pandas_import


def main() -> None:
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a library that prints must not corrupt the results
    skip_pandas_import()
    from ..job import run_job

    jobs = queue.SimpleQueue[Any]()

    def listen() -> None:
        try:
            while True:
                jobs.put(pickle.load(sys.stdin.buffer))
        finally:
            # The parent is gone and so is its lock, so stop writing at once.
            os._exit(1)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        pickle.dump(run_job(jobs.get()), results)
        results.flush()


if __name__ == "__main__":
    main()
