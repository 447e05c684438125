"""Keeping a test's requests on its own servers, and its retries from taking real time."""

import os
from types import SimpleNamespace

import tenacity.nap

NO_WAITS = "import tenacity.nap, types; tenacity.nap.time = types.SimpleNamespace(sleep=lambda seconds: None)"
"""The same as `skip_waits`, for another process."""


def skip_waits(monkeypatch):
    """Gives a list of the seconds that would have been slept."""
    waits = []
    monkeypatch.setattr(tenacity.nap, "time", SimpleNamespace(sleep=waits.append))
    return waits


def without_proxies(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
