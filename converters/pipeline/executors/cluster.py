"""The same jobs on a Ray cluster. Workers write to the store themselves, and send back records alone."""

import logging
from collections.abc import Generator
from itertools import islice
from typing import Any

from ....schema.errors import EpireelError, UsageError, import_extra
from ....schema.snapshot import read_marker
from ....schema.storage import Storage
from ..job import Job, Result, run_job

_RETRIES = 3


def run_on_ray(jobs: list[Job], workers: int | None, address: str | None) -> Generator[Result, None, None]:
    ray = import_extra("ray", "ray")
    connects = not ray.is_initialized()
    if connects:
        try:
            local = {} if address else {"include_dashboard": False}
            ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR, **local)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise EpireelError(f"Cannot reach Ray at {address or 'this machine'}: {error}") from error
    running: dict[Any, Job] = {}
    try:
        _require_shared(ray, jobs[0].storage, jobs[0].run)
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
                yield Result(job.id, "failed", message=f"Ray could not convert {job.origin}: {cause}")
    finally:
        for reference in running:
            ray.cancel(reference, force=True)
        if connects:
            ray.shutdown()


def _require_shared(ray: Any, storage: Storage, run: str) -> None:
    """This run's token is in the store's marker, so a node that reads it there sees the same store."""
    pin = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    probe = ray.remote(num_cpus=0)(_why_unseen)
    asked = [probe.options(scheduling_strategy=pin(node["NodeID"], soft=False)).remote(storage, run) for node in nodes]
    for node, answer in zip(nodes, asked, strict=True):
        try:
            cause = ray.get(answer)
        except ray.exceptions.RayError as error:
            cause = str(error).strip().splitlines()[-1]
        if cause:
            raise UsageError(
                f"The Ray node {node['NodeManagerAddress']} cannot see {storage.name}: {cause}. Every node needs "
                "epireel, and --out must be a shared folder or an object store."
            )


def _why_unseen(storage: Storage, run: str) -> str | None:
    try:
        marker = read_marker(storage)
    except EpireelError as error:
        return str(error)
    return None if marker and run in marker.unswept_runs else "what it finds there is not this store"
