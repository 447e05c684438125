"""What this machine and this process offer."""

import os
import sys


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _NoPandas:
    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("epireel's own processes run without pandas", name=name)


def skip_pandas_import() -> None:
    """For processes of our own. pyarrow imports pandas if it can, which takes longer than converting an episode."""
    sys.meta_path.insert(0, _NoPandas())
