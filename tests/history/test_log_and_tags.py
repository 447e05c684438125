"""The log, tags, earlier versions, differences and pruning."""

import json
import os
import pickle
import shutil
import time

import numpy as np
import pyarrow.parquet as pq
import pytest

import epireel
from support.commands import command, converted, files_of
from support.edits import IDS, add, column, double, small_store
from support.history import assert_plain_tools_agree, assert_tidy, seen
from support.lerobot_cases import linked_rows
from support.recordings import karma_episode
from support.servers import prefix_server

DAY = 24 * 3600


def shift(path, frames=2, **more):
    epireel.shift(path, "front", frames, progress=False, **more)


def size_of(path):
    return sum(map(len, files_of(path).values()))


def test_each_call_is_one_entry_with_a_version_that_opens_again(small):
    states = {epireel.open(small).version: seen(small)}
    for call in (
        lambda: epireel.label(small, episodes="lab/[ab]", task="secret", bad=(20, 22), reason="blur"),
        lambda: shift(small, episodes="lab/a"),
        lambda: epireel.add_column(small, "reward", double),
        lambda: epireel.check(small, mark=True, limits={"black": 20}, workers=1),
        lambda: add(small, "lab/d", seed=5),
    ):
        call()
        states[epireel.open(small).version] = seen(small)
        assert_plain_tools_agree(small)
    assert add(small, "lab/d", seed=5).skipped and epireel.tag(small, "now") == list(states)[-1]
    log = json.loads(command("log", small, "--json"))
    assert log == epireel.log(small) and [call["version"] for call in log[:6]] == list(reversed(states))
    assert [call["kind"] for call in log] == ["convert", "check", "add-column", "shift", "label", *["convert"] * 3]
    assert (log[0]["added"], log[0]["tags"], log[4]["changed"]) == (["lab/d"], ["now"], IDS[:2])
    assert "shift (front by +2): changed lab/a" in command("log", small, "--limit", 4).splitlines()[-1]
    assert all(seen(small, version) == state for version, state in states.items())
    assert not any(b"secret" in data for data in files_of(small / "history/calls").values())


def test_the_version_survives_a_copy_a_pickle_and_a_lost_catalog_and_tells_copies_apart(small, tmp_path):
    store, copy = epireel.open(small), shutil.copytree(small, tmp_path / "copy")
    (copy / "episodes.parquet").unlink()
    assert {each.version for each in (store[1:], pickle.loads(pickle.dumps(store)), epireel.open(copy))} == {
        store.version
    }
    epireel.label(small, task="one"), epireel.label(copy, task="other")
    assert len({store.version, epireel.open(small).version, epireel.open(copy).version}) == 3
    assert seen(copy, store.version) == seen(store)
    with pytest.raises(epireel.UsageError, match="no version"):
        epireel.open(copy, at=epireel.open(small).version)
    both = epireel.open([store[:1], epireel.open(copy)[1:]])
    assert both.version == f"{store.version} + {epireel.open(copy).version}"


def test_an_open_store_reads_its_version_through_a_shift_an_overwrite_and_a_repair(tmp_path):
    folder, path = karma_episode(tmp_path / "in"), tmp_path / "store"
    converted(folder, path)
    opened = [epireel.open(path)]
    expected = [seen(path)]
    for call in (
        lambda: epireel.shift(path, "camera_top", 2),
        lambda: converted(folder, path, profile="raw", overwrite=True),
        lambda: epireel.label(path, bad=(0, 5), reason="blur"),
    ):
        call()
        opened.append(epireel.open(path)), expected.append(seen(path))
    (path / next(iter(opened[-1][0].metadata["signals"].values()))).unlink()
    assert epireel.convert(folder, path, repair=True).converted
    assert [seen(pickle.loads(pickle.dumps(store))) for store in opened] == expected


def test_pruning_frees_what_info_says_and_keeps_tags(small):
    first, tagged = epireel.open(small), seen(small)
    command("tag", small, "run-17")
    shift(small)
    shifted = epireel.open(small)
    shift(small, 3)
    labelled, expected = epireel.open(small), seen(small)
    epireel.label(small, bad=(3, 9), reason="blur")
    facts, before = json.loads(command("info", small, "--json")), size_of(small)
    assert facts["tags"] == {"run-17": first.version} and facts["version"] == epireel.open(small).version
    assert "run-17" in (said := command("info", small)) and "would free" in said
    assert epireel.prune(small) == facts["prunable_bytes"] == before - size_of(small) > 0
    assert seen(small, "run-17") == seen(small, first.version) == seen(first) == tagged
    assert seen(labelled) == expected  # only its labels were replaced
    with pytest.raises(epireel.StoreError, match="replaced"):
        shifted[0]["front"][0]
    for call in (lambda: epireel.open(small, at=shifted.version), lambda: epireel.tag(shifted, "late")):
        with pytest.raises(epireel.StoreError, match="pruned"):
            call()
    assert "would free" not in command("info", small) and "Note" not in command("verify", small)
    command("tag", small, "run-17", "--delete")
    assert_tidy(small)


def test_replaced_files_go_after_seven_days(small, monkeypatch):
    def later(days):
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda: time.time_ns() / 1e9 + days * DAY)
            epireel.label(small, episodes="lab/c", fields={"day": days})
        return len(list(small.glob("arrays.zarr/lab_*")))

    epireel.tag(small, "first")
    shift(small, episodes="lab/a"), shift(small, episodes="lab/a")
    assert (later(6), later(8)) == (5, 4) and len(seen(small, "first")) == 3


def test_a_tag_is_not_moved_by_accident(small):
    first = epireel.open(small)
    assert epireel.tag(small, "run") == epireel.tag(small, "run") == first.version
    epireel.label(small, task="later")
    assert "--move" in command("tag", small, "run", status=2) and "case" in command("tag", small, "Run", status=2)
    assert epireel.tag(first, "as-opened") == epireel.tag(small, "same", at="run") == first.version
    assert epireel.tag(small, "run", move=True) == epireel.open(small).version
    assert command("tag", small).split()[::2] == ["as-opened", "same", "run"]
    for part in (first[:1], first[0]):
        with pytest.raises(epireel.UsageError, match="selection"):
            epireel.tag(part, "part")


@pytest.mark.parametrize("name", ["", "../up", "a/b", ".hidden", "é", "x" * 101, "3-0123456789", "a\n"])
def test_a_name_that_cannot_be_a_tag_is_refused(small, name):
    before = files_of(small)
    command("tag", small, "--", name, status=2), command("info", small, f"--at={name}", status=2)
    assert files_of(small) == before


def test_a_damaged_tag_is_an_error_and_nothing_is_pruned(small):
    epireel.tag(small, "run"), shift(small)
    table = pq.read_table(path := small / "history/tags/run.parquet")
    pq.write_table(table[1:], path)
    before = files_of(small)
    for arguments in (["info", "--at", "run"], ["prune"], ["verify"]):
        assert "run.parquet is damaged" in command(arguments[0], small, *arguments[1:], status=1)
    assert files_of(small) == before
    command("tag", small, "run", "--delete")
    assert_tidy(small)


def test_a_lost_entry_cuts_the_log_but_not_the_tags(small):
    first, expected = epireel.tag(small, "run"), seen(small)
    epireel.label(small, task="one"), epireel.label(small, task="two")
    (small / "history/calls/4.json").write_text("damaged")
    assert "lacks what happened after call 3" in command("log", small) and seen(small, "run") == expected
    with pytest.raises(epireel.StoreError, match="does not lead back"):
        epireel.open(small, at=first)


def test_an_episode_that_was_lost_and_converted_anew_does_not_enter_a_tag(small):
    epireel.tag(small, "run")
    for path in (small / "episodes.parquet", small / column(small, "record")[0]):
        path.unlink()
    assert add(small, "lab/a", seed=9).converted
    with pytest.raises(epireel.StoreError, match="lost"):
        epireel.open(small, at="run")


def test_diff_speaks_in_the_users_terms(small):
    add(small, "lab/d", seed=3), add(small, "lab/e", seed=4), add(small, "lab/f", seed=5)
    epireel.label(small, episodes="lab/b", bad=(30, 35), reason="hand", exclude=True)
    epireel.tag(small, "old")
    epireel.label(small, episodes="lab/a", outcome="failure", task="pour", exclude=True, bad=(3, 9), reason="blur")
    epireel.label(small, episodes="lab/b", unmark=(30, 32), exclude=False, span=(0, 4), text="x", fields={"by": "A"})
    shift(small, episodes="lab/c"), epireel.add_column(small, "reward", double, episodes="lab/c")
    add(small, "lab/d", seed=8, overwrite=True), add(small, "lab/g", seed=9)
    epireel.label(small, episodes="lab/f", task="undone"), epireel.label(small, undo=True)
    epireel.remove(small, episodes="lab/e")
    changed = {
        "lab/a": ["excluded", "outcome", "task", "masked"],
        "lab/b": ["included", "unmasked", "spans", "fields"],
        "lab/c": ["shifted", "masked", "columns"],
        "lab/d": ["content"],
    }
    expected = {"added": ["lab/g"], "removed": ["lab/e"], "changed": changed}
    assert json.loads(command("diff", small, "old", "--json")) == epireel.diff(small, "old") == expected
    back = epireel.diff(small, epireel.open(small).version, "old")
    assert (back["added"], back["removed"], back["changed"].keys()) == (["lab/e"], ["lab/g"], changed.keys())
    assert epireel.diff(small, "old", "old") == {"added": [], "removed": [], "changed": {}}
    said = command("diff", small, "old")
    for words in ("outcome 'success' -> 'failure'", "6 rows masked for blur (3:9)", "front shifted by +2"):
        assert words in said
    assert "Did you mean 'old'" in command("diff", small, "olt", status=2)


def test_a_removal_erases_the_episode_from_every_version_and_names_the_tags(small):
    epireel.label(small, episodes="lab/a", task="SECRET task", fields={"who": "SECRET name"})
    epireel.tag(small, "one"), shift(small), epireel.tag(small, "two")
    opened, expected = epireel.open(small), {at: seen(small, at) for at in ("one", "two")}
    assert len(opened[0].table) == 40
    assert "one, two" in command("remove", small, "--episodes", "lab/a", "--yes")
    for name, data in files_of(small).items():
        assert b"SECRET" not in data and ("lab_a" not in name or (len(data) < 1500 and "records/" in name)), name
    for at, state in expected.items():
        with pytest.warns(UserWarning, match="1 more episode, removed since, such as lab/a"):
            assert seen(epireel.open(small, at=at)) == {name: state[name] for name in IDS[1:]}
    for read in (lambda: opened[0]["front"][0], lambda: pickle.loads(pickle.dumps(opened))[0].table):
        with pytest.raises(epireel.StoreError, match=r"^lab/a was removed after the store was opened\.$"):
            read()
    with epireel.writer(small, restore="*", progress=False) as writer:
        writer.add("lab/a", fps=10, state=np.zeros(5))
    assert list(seen(small, "two")) == IDS[1:]


def test_a_removal_erases_the_recording_under_its_earlier_id_too(tmp_path):
    add(path := tmp_path / "store", "lab/a", seed=1), epireel.tag(path, "run")
    add(path, "lab/a", seed=2, overwrite=True), add(path, "lab/b", seed=1)
    epireel.remove(path, episodes="lab/b")
    assert len(list(path.glob("arrays.zarr/lab_*"))) == 1 and seen(path, "run") == {}


def test_every_reading_command_takes_a_tag_and_no_edit_does(small, tmp_path):
    epireel.tag(small, "run"), shift(small)
    epireel.label(small, task="later", exclude=True), add(small, "lab/d", seed=7)
    at, then = ("--at", "run"), epireel.open(small, at="run")
    assert [each["task"] for each in json.loads(command("info", small, "--json", *at))["episodes"]] == [None] * 3
    assert "of 3 episodes" in command("verify", small, "--deep", *at)
    assert "3 episodes" in command("check", small, "--workers", 1, "--limit", "black=0", *at)
    command("convert", small, "--out", tmp_path / "copy", "--workers", 1, *at)
    assert seen(tmp_path / "copy") == seen(then)
    assert "without `at`" in command("check", small, "--mark", *at, status=2)
    for edit in (epireel.remove, lambda store: epireel.label(store, undo=True), lambda store: shift(store[0])):
        with pytest.raises(epireel.UsageError, match="without `at`"):
            edit(then)
    with pytest.raises(epireel.UsageError, match="lacks 1 episode"):
        then.select(id="lab/d")


def test_what_is_made_from_a_store_records_its_version(small, tmp_path):
    epireel.label(small, task="pour", outcome="success")
    version = epireel.tag(small, "run")
    epireel.label(small, bad=(0, 9), reason="blur")
    then = epireel.open(small, at="run")
    epireel.save_stats({"then": then.stats("state"), "now": epireel.open(small).stats("state")}, tmp_path / "stats")
    loaded = epireel.load_stats(tmp_path / "stats")
    assert [each.version for each in loaded.values()] == [version, epireel.open(small).version]
    assert [each["count"][0] for each in loaded.values()] == [120, 93]
    command("export", small, "--at", "run", "--lerobot", tmp_path / "set")
    assert json.loads((tmp_path / "set/meta/epireel-store.json").read_text()) == {"version": version, "at": "run"}
    with prefix_server() as server:
        command("replay", small, "--at", "run", "--uri", server.uri, "--save", tmp_path / "replies.parquet")
    assert set(pq.read_table(tmp_path / "replies.parquet")["store_version"].to_pylist()) == {version}


def test_a_link_at_a_tag_never_goes_stale(small, tmp_path):
    def first_rows():
        rows = linked_rows(link)
        return rows.bounds.tolist(), rows.pixels(0, next(iter(rows.link.cameras)), [[0, 1]])[0][:, 0, 0, 0].tolist()

    epireel.label(small, task="pour"), epireel.tag(small, "run")
    command("export", small, "--at", "run", "--lerobot", link := tmp_path / "link", "--link")
    shift(small), epireel.label(small, bad=(0, 9), reason="blur", task="other", exclude=True), epireel.prune(small)
    assert first_rows() == ([0, 40, 80, 120], [0, 5])
    epireel.tag(small, "run", move=True)
    assert first_rows() == ([0, 40, 80, 120], [0, 5])
    epireel.prune(small)
    with pytest.raises(epireel.StoreError, match="was made at run"):
        linked_rows(link)


def test_reading_the_history_writes_nothing(small):
    epireel.tag(small, "run"), shift(small)
    before = {path: os.stat(path).st_mtime_ns for path in small.rglob("*")}
    for arguments in (["log"], ["tag"], ["diff", "run"], ["info"], ["info", "--at", "run"]):
        command(arguments[0], small, *arguments[1:])
    assert {path: os.stat(path).st_mtime_ns for path in small.rglob("*")} == before


def test_tagging_an_expired_version_saves_it(small, monkeypatch):
    opened, expected = epireel.open(small), seen(small)
    shift(small)
    monkeypatch.setattr(time, "time", lambda: time.time_ns() / 1e9 + 8 * DAY)
    epireel.tag(opened, "run"), epireel.label(small, task="later")
    assert seen(small, "run") == expected


def test_a_version_that_was_pruned_in_part_is_not_tagged(small):
    opened = epireel.open(small)
    shift(small), shutil.rmtree(small / opened.catalog["arrays"][0].as_py() / "front")
    assert "pruned" in command("tag", small, "run", "--at", opened.version, status=1)


def test_an_earlier_version_never_makes_the_originals_safe_to_delete(tmp_path):
    version = converted(karma_episode(tmp_path / "in"), path := tmp_path / "store").version
    assert "are safe to delete" in command("verify", path, "--against", tmp_path / "in")
    assert "not safe to delete" in command("verify", path, "--against", tmp_path / "in", "--at", version)


def test_the_files_of_an_episode_whose_record_is_lost_are_not_pruned(small):
    epireel.label(small, task="pour")
    for path in (small / "episodes.parquet", small / column(small, "record")[0]):
        path.unlink()
    epireel.prune(small)
    assert list(small.glob("arrays.zarr/lab_a*")) and "record is lost" in command("verify", small, status=1)


def test_stores_without_a_log_differ_in_their_versions(small, tmp_path):
    other = small_store(tmp_path / "other")
    for path in (small, other):
        shutil.rmtree(path / "history"), (path / "episodes.parquet").unlink()
    assert (
        column(small, "record") == column(other, "record")
        and epireel.open(small).version != epireel.open(other).version
    )
