import os
import shutil

import pytest
from hypothesis import HealthCheck, settings

from support.commands import converted
from support.recordings import mixed_tree

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# No test may look for a cloud's metadata server, or report anywhere.
os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true", "RAY_USAGE_STATS_ENABLED": "0"}
os.environ["GCSFS_NO_TELEMETRY"] = "1"
os.environ["HF_ENDPOINT"] = "no-hub:"  # no address at all, until a test starts its own stand-in
os.environ["no_proxy"] = ",".join(filter(None, [os.environ.get("no_proxy"), "127.0.0.1", "localhost"]))
# Only a power cut could show what a sync does, and it takes much of the time. test_crashes.py checks their order.
os.fsync = lambda descriptor: None

_SLOWEST_FILES = {
    "test_install",
    "test_ray_executor",
    "test_s3",
    "test_report",
    "test_viewer_app",
    "test_replay",
    "test_whole_calls",
}


def pytest_collection_modifyitems(items):
    """The slowest files go first, so that all workers end together."""
    items.sort(key=lambda item: item.path.stem not in _SLOWEST_FILES)


@pytest.fixture(autouse=True)
def _own_replay_log_and_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(folder := tmp_path_factory.mktemp("state")))
    monkeypatch.setattr("epireel.checks.cache.folder", lambda: folder / "checks")


@pytest.fixture(scope="session")
def recordings(tmp_path_factory):
    """All three sources, as support.recordings.mixed_tree describes. Not to be changed."""
    return mixed_tree(tmp_path_factory.mktemp("recordings"))


@pytest.fixture(scope="session")
def store_path(recordings, tmp_path_factory):
    """Their `exact` store. Not to be changed."""
    converted(recordings, path := tmp_path_factory.mktemp("stores") / "exact")
    yield path
    assert os.listdir(path / "history" / "calls") == ["1.json"], "A test has written to the store that all share."


@pytest.fixture(scope="module")
def browser():
    from support.browsers import chromium

    with chromium() as launched:
        yield launched


@pytest.fixture
def store(store_path):
    import epireel

    return epireel.open(store_path)


@pytest.fixture
def own_store(store_path, tmp_path):
    """A copy that a test may change."""
    return shutil.copytree(store_path, tmp_path / "own store")


@pytest.fixture(scope="session")
def timed_path(tmp_path_factory):
    """The store of support.timed. Not to be changed."""
    from support.timed import write

    return write(tmp_path_factory.mktemp("stores") / "timed")


@pytest.fixture
def timed(timed_path):
    import epireel

    return epireel.open(timed_path)


@pytest.fixture(scope="session")
def _small_store(tmp_path_factory):
    from support.edits import small_store

    return small_store(tmp_path_factory.mktemp("stores") / "small")


@pytest.fixture
def small(_small_store, tmp_path):
    """The store of support.edits, which a test may change."""
    return shutil.copytree(_small_store, tmp_path / "A")
