"""A folder on disk. Linux stands in for macOS in the test of F_FULLFSYNC."""

import errno
import fcntl
import os

import pytest

import epireel
from epireel.schema.storage import open_storage

F_FULLFSYNC = 51


@pytest.mark.parametrize(
    ("fault", "expected"),
    [(None, ["full"] * 2), (errno.ENOTSUP, ["full", "fsync"] * 2), (errno.EIO, ["full"])],
    ids=["a disk", "a network share", "a failing disk"],
)
def test_a_file_and_its_folder_get_a_full_sync_where_there_is_one(tmp_path, monkeypatch, fault, expected):
    calls = []

    def control(descriptor, command):
        calls.append({F_FULLFSYNC: "full"}[command])
        if fault:
            raise OSError(fault, os.strerror(fault))

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", F_FULLFSYNC, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", lambda descriptor: calls.append("fsync"))
    if fault == errno.EIO:
        with pytest.raises(epireel.StoreError, match="Cannot write"):
            open_storage(tmp_path).create("file", b"x")
    else:
        open_storage(tmp_path).create("file", b"x")
    assert calls == expected and (tmp_path / "file").exists() == (fault != errno.EIO)
