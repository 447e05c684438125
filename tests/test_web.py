"""A store in a plain web folder."""

import multiprocessing

import numpy as np
import pytest

import epireel
from epireel.schema.storage import retries
from support.commands import command, converted
from support.recordings import number_of
from support.servers import web_folder


def _first_frames(store):
    return number_of(store[1]["camera_top"][:3])


def test_it_reads_as_the_folder_does_also_after_a_fork(store, own_store, tmp_path):
    with web_folder(own_store) as url:
        opened = epireel.open(url)
        np.testing.assert_equal(*(list(each[:2].windows(8).shuffled(1)) for each in (opened, store)))
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.apply(_first_frames, (opened,)) == [0, 1, 2]
        assert len(converted(url, tmp_path / "copy")) == 6
        command("verify", url)
        assert "read-only" in command("label", url, "--episodes", "*", "--set-task", "x", status=2)


def test_passing_faults_are_retried_and_lasting_ones_named_without_the_password(store_path, monkeypatch):
    monkeypatch.setattr(retries, "_FIRST_BACKOFF_S", 0.001)
    with web_folder(store_path, [503, 500, 429]) as url:
        assert len(epireel.open(url)) == 6
    for status, cause in ((503, "after 5 tries.*503"), (403, r"epireel\.json: .*403")):
        with web_folder(store_path, [status] * 5) as url, pytest.raises(epireel.StoreError, match=cause) as caught:
            epireel.open(url.replace("//", "//user:hunter2@") + "?token=hunter3")
        assert "hunter" not in str(caught.value)


def test_a_catalog_that_cannot_be_trusted_is_not_served(own_store):
    (own_store / "episodes.parquet").write_bytes(b"x")
    with web_folder(own_store) as url, pytest.raises(epireel.StoreError, match="cannot be listed"):
        epireel.open(url)
