"""The same jobs on a Ray cluster. Workers reach the store themselves, and send back little."""

import logging
import os
from collections.abc import Callable, Generator, Sequence
from importlib.util import find_spec
from itertools import islice
from typing import Any

from epireel.converters.pipeline.executors import Work
from epireel.schema.errors import EpireelError, UsageError, import_extra

_RETRIES = 3


def require_ray(address: str | None) -> None:
    import_extra("ray", "ray")
    if (address or os.environ.get("RAY_ADDRESS", "")).startswith("ray://") and not find_spec("grpc"):
        raise EpireelError(
            'A ray:// address needs Ray\'s client. Install it with: pip install "ray[client]"  '
            '(in a checkout: pip install ".[ray]")'
        )


def run_on_ray(jobs: Sequence[Work], workers: int | None, address: str | None) -> Generator[Any, None, None]:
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
        _require_shared(ray, jobs[0])
        # A retry writes under a fresh revision, and only the result that arrives is committed.
        task, waiting = ray.remote(num_cpus=1, max_retries=_RETRIES)(run_job), iter(jobs)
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
                yield job.failed(f"Ray says {cause}")
    finally:
        for reference in running:
            ray.cancel(reference, force=True)
        if connects:
            ray.shutdown()


def run_job(job: Work) -> Any:
    return job.execute()


def _require_shared(ray: Any, job: Work) -> None:
    pin = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    probe = ray.remote(num_cpus=0)(_why_unseen)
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


def _why_unseen(sees_store: Callable[[], bool]) -> str | None:
    try:
        return None if sees_store() else "what it finds there is not this store"
    except EpireelError as error:
        return str(error)
