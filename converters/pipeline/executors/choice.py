"""The executor that a call asks for."""

from functools import partial

from epireel.common.machine import usable_cores
from epireel.converters.pipeline.executors import Executor
from epireel.converters.pipeline.executors.cluster import require_ray, run_on_ray
from epireel.converters.pipeline.executors.processes import run_in_processes
from epireel.schema.errors import UsageError, whole_number


def executor_named(name: str, workers: int | None, ray_address: str | None) -> Executor:
    workers = None if workers is None else whole_number("workers", workers)
    if name == "ray":
        require_ray(ray_address)
        return partial(run_on_ray, workers=workers, address=ray_address)
    if name != "processes":
        raise UsageError(f"executor must be processes or ray, not {name!r}.")
    if ray_address:
        raise UsageError("--ray-address needs --executor ray.")
    return partial(run_in_processes, workers=workers or usable_cores())
