"""On a large machine, batches are decoded by processes. That changes nothing of what the loop gets."""

import gc
import os
import signal
import subprocess
import sys
from itertools import chain

import numpy as np
import psutil
import pytest

import epireel
from epireel.readers.training import processes
from support.live import until
from support.orders import IMAGE

pytestmark = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="only Linux decodes in processes")


@pytest.fixture(autouse=True)
def _however_short(monkeypatch):
    monkeypatch.setattr(processes, "LEAST_FRAMES", 0)


def decoding(parent=None):
    running = psutil.Process(parent).children()
    return [child for child in running if processes.__name__ in child.as_dict(["cmdline"], ad_value=[])["cmdline"]]


def batches(windows, threads, start=0):
    shuffled = windows.shuffled(3, memory=30 << 20, batch_size=7, batched=True, threads=threads)
    shuffled.set_epoch(2, start)
    return iter(shuffled)


@pytest.mark.pins
def test_they_give_the_batches_of_one_thread_which_stay_intact_when_kept(store):
    windows = store.windows(2, step=3, keys=IMAGE | {"depth": "depth_left", "task": "task"}, optional=["depth"])
    kept = [next(running := batches(windows, 6))]
    assert len(decoding()) == 2
    kept += running
    np.testing.assert_equal(kept, list(batches(windows, 0)))
    assert len(kept[-1]["task"]) < 7 < len(kept) and not decoding()


def test_they_resume_and_a_transform_runs_in_the_loops_process(store):
    seen = set()

    def transform(sample, rng):
        seen.add(os.getpid())
        sample["image"][:, 0] = rng.integers(255)
        return {"renamed": sample["image"], "again": sample["image"], "half": sample["image"][:, ::2]}

    windows = store.windows(1, step=4, keys=IMAGE, transform=transform)
    expected = list(batches(windows, 0))[5:]
    first = next(rest := batches(windows, 6, start=35))
    assert decoding()
    for batch, wanted in zip(chain([first], rest), expected, strict=True):
        assert not np.shares_memory(batch["renamed"], batch["again"])
        np.testing.assert_equal(batch, wanted)
    assert seen == {os.getpid()}


def test_damage_is_raised_in_the_loop(own_store):
    store = epireel.open(own_store)
    windows, path = store.windows(1, keys=IMAGE), store[0].record.chunk_path("camera_left", 0)
    (own_store / path).unlink()
    with pytest.raises(epireel.StoreError, match=f"{store[0].id}.*is missing"):
        list(batches(windows, 6))
    assert not decoding()


def test_a_fork_leaves_them_alone_and_a_killed_one_is_an_error(store):
    first = next(running := batches(store.windows(1, keys=IMAGE), 6))
    before = first["image"].copy()
    if not (child := os.fork()):
        first["image"][...] = 0
        del running, first
        gc.collect()
        os._exit(0)
    os.waitpid(child, 0)
    assert len([next(running) for _ in range(5)]) == 5
    decoding()[0].kill()
    with pytest.raises(epireel.EpireelError, match="decoding process ended with status -9"):
        list(running)
    assert np.array_equal(first["image"], before) and not decoding()


def test_they_end_with_a_program_that_is_killed(store_path):
    code = (
        "import epireel, sys; from epireel.readers.training import processes; processes.LEAST_FRAMES = 0\n"
        f"windows = epireel.open(sys.argv[1]).windows(1, keys={IMAGE})\n"
        "for batch in windows.shuffled(batch_size=4, batched=True, threads=6): print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, store_path], **pipes) as program:
        program.stdout.readline()
        children = decoding(program.pid)
        program.send_signal(signal.SIGKILL)

    def is_over(child):
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert len(children) == 2
    until(lambda: all(map(is_over, children)))
