"""The reader's cache makes a value once, whichever threads ask for it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from epireel.readers.cache import Cache

pytestmark = pytest.mark.pins


@pytest.mark.parametrize("first_fails", [False, True])
def test_threads_wait_for_a_value_under_way_and_outlive_its_failure(first_fails):
    cache, calls, all_here = Cache(10), [], threading.Barrier(4)

    def make():
        calls.append(None)
        threading.Event().wait(0.05)
        if first_fails and len(calls) == 1:
            raise OSError
        return "value"

    def ask():
        all_here.wait()
        return cache.get("key", make, len)

    with ThreadPoolExecutor(4) as pool:
        asked = [pool.submit(ask) for _ in range(4)]
    assert [each.result() for each in asked if not each.exception()] == ["value"] * (4 - first_fails)
    assert len(calls) == 1 + first_fails


def test_a_value_heavier_than_the_cache_is_kept_alone():
    cache = Cache(4)
    cache.get("light", lambda: "a", len)
    cache.get("heavy", lambda: "b" * 9, len)
    assert [cache.get(key, lambda: "new", len) for key in ("heavy", "light")] == ["b" * 9, "new"]
