"""What a reader sees of a store, and ways to make a call fail at its nth change."""

import errno
import hashlib
import json
import os
import signal
import sys
import warnings
from unittest import mock

import pyarrow.parquet as pq

import epireel
from epireel.schema.storage import bucket, open_storage
from support.commands import files_of

SHOWN = ["task", "outcome", "excluded", "fields", "derived", "spans", "bad_intervals", "segments", "frames"]


def seen(place, at=None):
    """By id, every label, value and pixel. `place` may be an open store."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* removed since")
        store = place if isinstance(place, epireel.Store) else epireel.open(place, at=at)
    found = {}
    for episode, row in zip(store, store.catalog.select(SHOWN).to_pylist(), strict=True):
        pixels = [hashlib.sha256(episode[name][:].tobytes()).hexdigest() for name in episode.metadata["streams"]]
        found[episode.id] = row, episode.table.to_pydict(), pixels
    return found


def assert_plain_tools_agree(path):
    """The catalog's file and `tables/` have each episode once, as it is now."""
    store = epireel.open(path)
    assert pq.read_table(path / "episodes.parquet")["table"].to_pylist() == store.catalog["table"].to_pylist()
    tables = {table["episode"][0].as_py(): table for table in map(pq.read_table, path.glob("tables/*"))}
    assert len(tables) == len(list(path.glob("tables/*"))) == len(store)
    assert all(tables[episode.id].equals(episode.table) for episode in store)


def own_files(place):
    """Those that the present version needs, from its records. Without the lock, the log and removed episodes."""
    store = epireel.open(place)
    needed = {"epireel.json", "README.md", "episodes.parquet", "arrays.zarr/zarr.json"}
    needed |= {file for episode in store for kind in ("files", "side_files") for file in episode.metadata[kind]}
    return needed | set(store.catalog["record"].to_pylist())


def assert_tidy(path):
    """Pruning leaves nothing that is not needed."""
    marker = json.loads((path / "epireel.json").read_text())
    assert marker["catalog"] and not marker["unswept_runs"] and not marker["call"]
    assert_plain_tools_agree(path)
    epireel.prune(path)
    files = {
        name for name, data in files_of(path).items() if b'"requires":["removed"]' not in data or "history" in name
    }
    log = {f"history/calls/{call['number']}.json" for call in epireel.log(path)}
    findings = {f"history/findings/{marker['findings']}.json"} if marker.get("findings") else set()
    assert files == own_files(path) | log | findings | {"epireel.lock"}
    empty = [folder for folder in path.rglob("*") if folder.is_dir() and not any(folder.iterdir())]
    assert not [folder for folder in empty if folder.parent.name in ("arrays.zarr", "signals")]


def is_killed(point, call):
    """Run it in a child, which gets SIGKILL just before its nth change to the disk. False if it ends before that."""
    if not (child := os.fork()):
        left = [point]

        def hook(event, arguments):
            writes = event == "open" and "w" in str(arguments[1])
            if writes or event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir"):
                left[0] -= 1
                left[0] or os.kill(os.getpid(), signal.SIGKILL)

        try:
            sys.addaudithook(hook)
            call()
        finally:
            os._exit(0)
    return os.waitpid(child, 0)[1] == signal.SIGKILL


def is_out_of_space(point, call, stays_full=True):
    """Run it with a disk that is full at its nth sync. False if it ends without an error."""
    calls = []

    def fsync(descriptor):
        calls.append(descriptor)
        if len(calls) == point or (stays_full and len(calls) > point):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with mock.patch.object(os, "fsync", fsync):
        try:
            call()
        except epireel.EpireelError as error:
            if "No space left on device" not in str(error):
                raise
            return True
    return False


def is_cut_off(point, call, url):
    """Run it with an object store that it cannot reach from its nth change on, except to release its lease."""
    kind, count = type(open_storage(url)), [0]

    def guarded(method):
        def run(self, path, *arguments, **options):
            count[0] += not path.startswith("epireel.leases")
            if count[0] >= point and not path.startswith("epireel.leases"):
                raise epireel.StoreError("It is cut off")
            return method(self, path, *arguments, **options)

        return run

    methods = {name: guarded(getattr(kind, name)) for name in ("create", "delete")}
    assert issubclass(kind, bucket.Bucket)
    with mock.patch.multiple(kind, **methods):
        try:
            call()
        except epireel.EpireelError as error:
            if "It is cut off" not in str(error):
                raise
            return True
    return False
