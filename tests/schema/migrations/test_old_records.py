"""Records and catalogs that are rewritten here into what an earlier release would have written."""

import hashlib
import json
import re
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import epireel
from epireel.schema import catalog
from epireel.schema.storage.local import LocalStorage
from support.commands import converted
from support.shared import REPOSITORY

GOLDEN = REPOSITORY / "tests/golden"
POSES = np.sin(np.arange(60)[:, None] / 9 + np.arange(6))


def write(out, episodes, **shared):
    with epireel.writer(out, progress=False) as writer:
        return [writer.add(name, fps=30, **shared, **given) for name, given in episodes.items()]


def rewrite_record(path, change):
    fields = json.loads(path.read_text())
    del fields["checksum"]
    body = json.dumps(change(fields)).encode()[1:]
    path.write_bytes(b'{"checksum":"%s",%s' % (hashlib.sha256(body).hexdigest().encode(), body))


def rewrite_catalog(store, change):
    path, marker = store / "episodes.parquet", store / "epireel.json"
    pq.write_table(change(pq.read_table(path)), path)
    marker.write_text(
        json.dumps(json.loads(marker.read_text()) | {"catalog": hashlib.sha256(path.read_bytes()).hexdigest()})
    )


def without_robots(value):
    return json.loads(re.sub("@(arm|leg)", "", json.dumps(value)))


def spaces(store):
    """Equal numbers for equal spaces."""
    found = store.catalog["state_space"].to_pylist()
    assert found == [episode.metadata["state"]["space"] for episode in store]
    return [list(dict.fromkeys(found)).index(space) for space in found]


@pytest.mark.pins
@pytest.mark.parametrize("names", [None, list("abcdef")])
def test_robots_are_kept_apart_in_old_episodes_too(tmp_path, names):
    old = {"lab/0": {"embodiment": "arm"}, "lab/1": {"embodiment": "leg"}, "lab/2": {}}
    shared = {"state": POSES, "action": POSES, "state_names": names}
    write(path := tmp_path / "store", old, **shared)
    for record in (path / "records").iterdir():
        rewrite_record(record, without_robots)
    rewrite_catalog(path, lambda table: pa.Table.from_pylist(without_robots(table.to_pylist()), table.schema))
    assert len(set(pq.read_table(path / "episodes.parquet")["state_space"].to_pylist())) == 1
    store = epireel.open(path)
    assert spaces(store) == [0, 1, 2] and store.catalog.select(catalog.SCHEMA.names).schema == catalog.SCHEMA
    for use in (lambda: store.stats("action"), lambda: store.windows(1, keys="state")):
        with pytest.raises(epireel.UsageError, match="@arm"):
            use()
    epireel.label(path, episodes="lab/0", task="wave")
    summaries = write(path, old | {"lab/3": {"embodiment": "arm"}}, **shared)
    assert [len(each.skipped) for each in summaries] == [1, 1, 1, 0]
    store = epireel.open(path)
    assert spaces(store) == [0, 1, 2, 0] == spaces(converted(path, tmp_path / "copy"))
    assert store.select(embodiment="arm").stats("state")["count"][0] == 120


def test_the_spaces_that_were_right_stay():
    found = epireel.open(GOLDEN / "v1.1/store").catalog["state_space"].to_pylist()
    assert set(found) == {"karma/yam", "lab/state-1", "lerobot/arm/state-3-444f31"}


def test_a_store_with_an_absurd_rate_can_still_be_copied(tmp_path):
    write(old := tmp_path / "old", {"lab/a": {"state": POSES}})
    (path,), (record,) = (old / "tables").iterdir(), (old / "records").iterdir()
    table, milliseconds = pq.read_table(path), np.arange(60) * 1000 // 30
    pq.write_table(table.set_column(2, table.field("timestamp_ns"), pa.array(milliseconds)), path)
    file = {"size": path.stat().st_size, "sha256": hashlib.sha256(path.read_bytes()).hexdigest()}
    rewrite_record(record, lambda fields: fields | {"fps": 3e7, "files": fields["files"] | {fields["table"]: file}})
    (old / "episodes.parquet").unlink()
    copy = converted(old, tmp_path / "copy")
    assert copy.catalog["fps"].to_pylist() == [3e7] and np.array_equal(copy[0]["timestamp_ns"], milliseconds)


@pytest.mark.pins
def test_edits_are_found_where_1_0_wrote_the_catalog_of_a_later_store_again(tmp_path):
    path = shutil.copytree(GOLDEN / "v1.1/store", tmp_path / "store")
    rewrite_catalog(path, lambda table: table.select(table.column_names[: table.column_names.index("excluded")]))
    (episode,) = epireel.open(path).select(operator="A")
    assert episode.table["span"][5].as_py() == "reach" and episode["reward"][1] == 0.5
    (path / "epireel.edited").unlink()  # now only `requires` says what is excluded
    assert [each.id for each in epireel.open(path).select(excluded=True)] == ["karma/20260602/episode_excluded"]


def test_only_marked_episodes_of_an_old_catalog_are_read_and_only_until_the_next_write(tmp_path, monkeypatch):
    path, get, read = shutil.copytree(GOLDEN / "v1.1/store", tmp_path / "store"), LocalStorage.get, []

    def records_read():
        read.clear()
        epireel.open(path)
        return sorted(name.partition("-")[0] for name in read if name.startswith("records/"))

    monkeypatch.setattr(LocalStorage, "get", lambda self, name, *part: read.append(name) or get(self, name, *part))
    assert records_read() == ["records/karma_20260602_episode_edited", "records/lab_checked"]
    epireel.label(path, episodes="*_sets", task="wave")
    assert records_read() == []


def test_an_outdated_row_is_not_used_when_its_record_cannot_be_fetched(monkeypatch):
    get = LocalStorage.get

    def failing(self, name, *part):
        if name.startswith("records/"):
            raise epireel.StoreError("timed out")
        return get(self, name, *part)

    monkeypatch.setattr(LocalStorage, "get", failing)
    with pytest.raises(epireel.StoreError, match="timed out"):
        epireel.open(GOLDEN / "misread_1_1/store")


def test_a_damaged_record_of_an_old_catalog_costs_only_its_episode(tmp_path):
    path = shutil.copytree(GOLDEN / "v1.1/store", tmp_path / "store")
    next((path / "records").glob("*_edited-*")).write_bytes(b"{}")
    store = epireel.open(path)
    assert len(store[1].table) == 15
    with pytest.raises(epireel.StoreError, match="checksum"):
        store[0]["state"]
