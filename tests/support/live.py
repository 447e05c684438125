"""Rows for a recorder, and recorders in processes of their own."""

import subprocess
import sys
import time
from contextlib import contextmanager

import cv2
import numpy as np

from support.recordings import depth_frame, number_of, numbered
from support.shared import REPOSITORY

START_NS, STEP_NS = 1_800_000_000 * 10**9, 33_333_333


def touch(number):
    return np.random.default_rng(number).integers(256, size=(9, 7, 3), dtype="u1")


def jpeg(number):
    return cv2.imencode(".jpg", numbered(number)[..., ::-1])[1].tobytes()


def row(number):
    streams = {"front": numbered(number), "usb": jpeg(number), "touch": touch(number), "depth": depth_frame(number)}
    return {"streams": streams, "state": [number, -number], "timestamp_ns": START_NS + number * STEP_NS}


def assert_rows(episode, count=None):
    """It has the first rows of `row`, each once and whole."""
    numbers = list(range(len(episode) if count is None else count))
    assert number_of(episode["front"][:]) == number_of(episode["usb"][:]) == episode["state"][:, 0].tolist() == numbers
    assert np.array_equal(episode["touch"][:], list(map(touch, numbers)))
    assert np.array_equal(episode["depth"][:], list(map(depth_frame, numbers)))
    assert episode["timestamp_ns"].tolist() == [START_NS + number * STEP_NS for number in numbers]
    assert not episode["bad"].any()


def is_interrupted(episode):
    return episode.metadata["decisions"].get("interrupted", False)


def until(is_true):
    deadline = time.monotonic() + 120
    while not is_true():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def recording_process(store, body):
    """`body` has `recorder`, `row`, and `pause`, which prints a line and waits for one."""
    lines = [
        f"import os, sys, time; sys.path.append({str(REPOSITORY / 'tests')!r})",
        "import epireel; from support.live import row",
        "def pause(): print('paused', flush=True); sys.stdin.readline()",
        "with epireel.recorder(sys.argv[1], fps=30, tactile='touch') as recorder:",
        *(f"    {line}" for line in body.strip().splitlines()),
    ]
    command = [sys.executable, "-c", "\n".join(lines), store]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()
