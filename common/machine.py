"""What this machine and this process offer."""

import os
import signal
import sys
import threading
import time
from traceback import walk_stack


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
    skip_pandas_import()


class _NoPandas:
    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            packages = (
                str(frame.f_globals.get("__name__")).partition(".")[0] for frame, _ in walk_stack(sys._getframe(1))
            )
            # A plug-in that asks for it gets it.
            if (
                next(package for package in packages if package not in ("importlib", "_frozen_importlib", "pyarrow"))
                == "epireel"
            ):
                raise ModuleNotFoundError("epireel itself runs without pandas", name=name)


def skip_pandas_import() -> None:
    """For processes of our own. pyarrow imports pandas if it can, which takes longer than converting an episode."""
    sys.meta_path.insert(0, _NoPandas())
