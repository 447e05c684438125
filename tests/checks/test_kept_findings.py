"""Findings in the store: their call, who sees them, when they are out of date, and how export stops at them."""

import hashlib
import itertools
import json
import shlex
import shutil
import time
from functools import partial

import numpy as np
import pyarrow.parquet as pq
import pytest

import epireel
from epireel.checks import cache, keeping
from epireel.checks.known import group_results, known_by_episode, known_of
from epireel.converters.pipeline.run import Run
from epireel.export import findings as refusing
from epireel.export.link import linked_store, read_link
from support.commands import command, converted, files_of
from support.history import is_killed, is_out_of_space
from support.rig import camera, later, wandering, write
from support.servers import web_folder
from support.videos import altered, encoded, grainy

DARK, SOUND, ROWS = "lab/it's [dark]", "lab/sound", 60
BLACK = ("black:front", 20, 30)
check = partial(epireel.check, workers=1, progress=False)


def episode(seed, black=slice(0), **more):
    state = wandering(seed, ROWS, is_steady=True)
    frames = camera(state)
    frames[black] = 0
    values = np.c_[state, np.ones(ROWS)]
    return {"state": values, "action": np.roll(values, -2, 0), "streams": {"front": frames}, "task": "wave"} | more


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return write(tmp_path_factory.mktemp("written") / "store", {DARK: episode(1, slice(20, 30)), SOUND: episode(2)})


@pytest.fixture
def path(written, tmp_path):
    return shutil.copytree(written, tmp_path / "a store")


def spoiled(store, episode_id=DARK, at=None):
    standing, findings = known_of(epireel.open(store, at=at)[episode_id])
    assert known_by_episode(epireel.open(store, at=at))[episode_id] == (standing, findings)
    return standing, [(each.reason, each.start, each.stop) for each in findings if each.spoils]


def on_another_machine():
    shutil.rmtree(cache.folder())


def run_advice(text, purpose):
    lines = [each for each in text.splitlines() if each.startswith(purpose)]
    assert lines, text
    for line in lines:
        command(*shlex.split(line.partition(": epireel ")[2]))


def values(seed, **more):
    """An episode without pictures, which is quick to write and to check."""
    state = wandering(seed, ROWS, is_steady=True)
    return {"state": state, "action": np.roll(state, -2, 0), "task": "wave"} | more


def spoiling(store, check_name):
    known = known_by_episode(epireel.open(store)).items()
    return [name for name, (_, found) in known if any(each.spoils and each.check == check_name for each in found)]


def exported_rows(folder):
    return json.loads((folder / "meta/info.json").read_text())["total_frames"]


@pytest.mark.pins
def test_a_check_is_one_call_that_travels_with_the_store(path, tmp_path):
    before, records = epireel.open(path).version, files_of(path / "records")
    assert spoiled(path) == ("not checked", [])
    check(path)
    call, _ = epireel.log(path)
    assert (call["kind"], call["findings"], call["changed"]) == ("check", True, [])
    assert call["version"] == epireel.open(path).version != before and files_of(path / "records") == records
    files = files_of(path)
    check(path)
    check(path, episodes=SOUND)
    assert files_of(path) == files
    on_another_machine()
    moved = shutil.copytree(path, tmp_path / "moved")
    assert spoiled(moved) == ("checked", [BLACK]) and spoiled(moved, SOUND) == ("checked", [])
    assert spoiled(moved, at=before) == ("not checked", []) and epireel.open(moved)[DARK].bad == []
    (moved / "epireel.json").unlink()
    assert spoiled(moved) == ("checked", [BLACK])
    epireel.label(moved, task="other")
    assert spoiled(moved) == ("checked", [BLACK]) and "No problems" in command("verify", moved)


def test_undo_redo_tags_and_prune(path, monkeypatch):
    epireel.label(path, outcome="success")
    check(path)
    epireel.tag(path, "found")
    check(path, limits={"black": 0, "frozen": 9})
    with pytest.raises(epireel.UsageError, match="stays there"):
        epireel.tag(path, "found")
    assert spoiled(path)[1] == [] and spoiled(path, at="found")[1] == [BLACK]
    assert "(check: findings)." in command("label", path, "--undo") and spoiled(path)[1] == [BLACK]
    command("label", path, "--redo")
    assert spoiled(path)[1] == []
    command("label", path, "--undo", "--episodes", "*")  # it passes over the checks
    assert epireel.open(path)[DARK].outcome is None and spoiled(path) == ("checked", [])
    check(path, mark=True)
    assert len(list(path.glob("history/findings/*"))) == 3 and spoiled(path) == ("checked", [])
    epireel.prune(path)
    assert len(list(path.glob("history/findings/*"))) == 2 and spoiled(path, at="found")[1] == [BLACK]
    assert "were pruned" in command("label", path, "--undo", status=2)
    epireel.tag(path, "found", delete=True)
    check(path, limits={"black": 1})
    now = time.time()
    for days, left in ((6, 3), (8, 1)):
        monkeypatch.setattr(time, "time", lambda days=days: now + days * 86400)
        epireel.label(path, task=f"day {days}")
        assert len(list(path.glob("history/findings/*"))) == left


def test_marks_and_findings_are_one_call(path):
    check(path, mark=True)
    assert [call["kind"] for call in epireel.log(path)] == ["check", "convert"] and spoiled(path) == ("checked", [])
    command("label", path, "--undo")
    assert spoiled(path) == ("not checked", []) and not epireel.open(path)[DARK].bad


def test_a_shift_moves_them_and_another_recording_ends_them(path):
    check(path)
    epireel.shift(path, "front", 5, progress=False)
    assert spoiled(path) == ("out of date", [("black:front", 15, 25)])
    epireel.label(path, undo=True)
    assert spoiled(path) == ("checked", [BLACK])
    epireel.shift(path, "front", 5, progress=False)
    check(path)
    assert spoiled(path) == ("checked", [("black:front", 15, 25)])
    epireel.shift(path, "front", total=-2, progress=False)
    assert spoiled(path) == ("out of date", [("black:front", 22, 32)])
    with epireel.writer(path, overwrite=True, keep_labels=True, progress=False) as writer:
        writer.add(DARK, fps=30, **episode(3))
    assert spoiled(path) == ("out of date", [])


@pytest.mark.parametrize("why", ["asked", "busy", "at a tag", "no write"])
def test_a_store_that_is_not_written_is_checked_and_this_machine_remembers(path, tmp_path, why, monkeypatch, capsys):
    monkeypatch.setattr(keeping, "_PATIENCE_S", 0)
    epireel.tag(path, "then")
    if why == "no write":  # permissions do not hold for root
        (path / "epireel.lock").unlink()
        (path / "epireel.lock").mkdir()
    at, before = "then" if why == "at a tag" else None, files_of(path)
    if why == "busy":
        with epireel.writer(path, progress=False):
            summary = check(path, progress=True)
    else:
        summary = check(epireel.open(path, at=at), read_only=why == "asked", progress=True)
    assert not summary.ok and files_of(path) == before and spoiled(path, at=at) == ("checked", [BLACK])
    assert ("stay on this machine" in capsys.readouterr().err) == (why in ("busy", "no write"))
    with pytest.raises(epireel.UsageError, match="black:front"):
        epireel.export(epireel.open(path, at=at), tmp_path / "out")
    on_another_machine()
    assert spoiled(path, at=at) == ("not checked", [])


def test_a_later_check_that_writes_replaces_what_this_machine_remembers(path):
    check(path)
    check(path, read_only=True, limits={"black": 0, "frozen": 9})
    assert spoiled(path)[1] == []
    check(path)
    assert spoiled(path)[1] == [BLACK]
    assert "cannot go with" in command("check", path, "--read-only", "--mark", status=2)


@pytest.mark.parametrize("purpose", ["To accept", "To dismiss"])
@pytest.mark.parametrize("flags", [[], ["--link"]])
def test_an_export_stops_and_each_command_that_it_prints_lets_it_go_on(path, tmp_path, flags, purpose):
    check(path, limits={"black": 13})
    export = ["export", path, "--lerobot", out := tmp_path / "out", *flags]
    said = command(*export, status=2)
    assert f"{DARK} rows 20:30, black:front" in said and "--limit black=13" in said and not out.exists()
    run_advice(said, purpose)
    command(*export)
    assert exported_rows(out) == 2 * ROWS - 10 * (purpose == "To accept")


def test_an_export_stops_only_at_rows_that_it_would_ship(path, tmp_path):
    store = epireel.open(path)
    export = partial(epireel.export, progress=False)
    export(store, tmp_path / "early")
    check(store)
    with pytest.raises(epireel.UsageError, match="black:front"):  # though it was opened before the check
        export(store, tmp_path / "early", overwrite=True)
    assert export(store.select(id=SOUND), tmp_path / "sound").frames == ROWS
    anyway = export(store, tmp_path / "anyway", ignore_findings=True)
    assert anyway.frames == 2 * ROWS and "found invalid" in (tmp_path / "anyway/meta/epireel.txt").read_text()
    epireel.label(path, episodes="*dark*", bad=(15, 29), reason="hand")
    with pytest.raises(epireel.UsageError, match="black:front"):
        export(path, tmp_path / "out")
    epireel.label(path, episodes="*dark*", exclude=True)
    assert export(path, tmp_path / "out").frames == ROWS


def test_a_link_is_refused_while_a_later_check_has_open_findings(path, tmp_path):
    epireel.tag(path, "then")
    for name, flags in {
        "link": [],
        "anyway": ["--ignore-findings", "--decode-all"],
        "tagged": ["--at", "then"],
    }.items():
        command("export", path, "--lerobot", tmp_path / name, "--link", *flags)
    check(path)

    def opened(name):
        return len(linked_store(read_link(tmp_path / name), tmp_path / name))

    with pytest.raises(epireel.StoreError, match="black:front") as refused:
        opened("link")
    assert opened("anyway") == opened("tagged") == 2
    run_advice(str(refused.value), "To dismiss")
    assert opened("link") == 2
    epireel.label(path, bad=(1, 2), reason="blur")
    with pytest.raises(epireel.StoreError, match="--link --ignore-findings --decode-all"):
        opened("anyway")


def test_damaged_findings_stop_an_export_until_the_next_check(path, tmp_path):
    check(path)
    (file,) = path.glob("history/findings/*")
    file.write_bytes(file.read_bytes().replace(b"true", b"false"))
    assert "epireel check" in command("export", path, "--lerobot", tmp_path / "out", status=1)
    assert "findings cannot be read" in command("verify", path, status=1)
    with pytest.warns(UserWarning, match="findings cannot be read"):
        assert spoiled(path) == ("not checked", [])
    check(path)
    assert spoiled(path) == ("checked", [BLACK])


def test_they_go_into_copies_and_come_back_from_one(path, tmp_path):
    converted(path, laptop := tmp_path / "laptop", resize=(36, 48))
    check(laptop)
    converted(laptop, path)
    assert spoiled(path) == ("checked", [BLACK])
    epireel.shift(path, "front", 5, episodes="*dark*", progress=False)
    converted(path, copy := tmp_path / "copy", id_prefix="far")
    (dark, sound) = epireel.open(copy).catalog["id"].to_pylist()
    assert spoiled(copy, dark) == ("out of date", [("black:front", 15, 25)]) and spoiled(copy, sound)[0] == "checked"
    assert len(epireel.log(copy)) == 1
    check(path)
    for _ in range(2):
        converted(path, copy, id_prefix="far")
        assert spoiled(copy, dark) == ("checked", [("black:front", 15, 25)]) and len(epireel.log(copy)) == 2


def test_a_mapping_takes_those_that_spoil_to_its_own_rows(path, tmp_path):
    check(path)
    mapping = {"fps": 15, "rules": [{"streams": {"top": "front"}}]}
    store = converted(path, mapped := tmp_path / "mapped", mapping=mapping)
    black = np.flatnonzero(store[DARK]["top"][:].max(axis=(1, 2, 3)) < 5)
    assert spoiled(mapped) == ("out of date", [("black:top", black[0], black[-1] + 1)])
    assert spoiled(mapped, SOUND) == ("out of date", [])
    assert "has changed since" in command("export", mapped, "--lerobot", tmp_path / "out", status=2)


def test_a_duplicate_with_two_outcomes_is_invalid_until_someone_decides(path, tmp_path):
    write(path, {"lab/twin": episode(2, outcome="failure")})
    epireel.label(path, episodes="*dark*", exclude=True)
    summary = check(path)
    (note,) = [row for row in summary.findings.to_pylist() if row["check"] == "duplicate"]
    assert (note["episode"], note["detail"], note["spoils"]) == ("lab/twin", SOUND, False)
    check(path, episodes="lab/twin")
    epireel.label(path, episodes=SOUND, outcome="success")
    whole = [("duplicate", 0, ROWS)]
    assert spoiled(path, SOUND)[1] == spoiled(path, "lab/twin")[1] == whole
    said = command("export", path, "--where", "outcome=success", "--lerobot", tmp_path / "out", status=2)
    assert "lab/twin has the outcome failure and this one success" in said and "wrong to learn from" in said
    assert "INVALID duplicate" in (said := str(check(path))) and "--set-outcome" in said
    decisions = {"outcome": "success"}, {"exclude": True}, {"bad": (0, ROWS), "reason": "x"}
    for decision in decisions:
        epireel.label(path, episodes="lab/twin", **decision)
        assert spoiled(path, SOUND)[1] == spoiled(path, "lab/twin")[1] == [], decision
        epireel.label(path, undo=True)
    for _ in range(2):
        check(path, mark=True)
        assert [epireel.open(path)[each].row["bad_frames"] for each in (SOUND, "lab/twin")] == [ROWS, ROWS]
    epireel.remove(path, episodes=SOUND)
    assert known_of(epireel.open(path)["lab/twin"]).findings == []


def test_results_over_many_episodes_ignore_the_selection_and_go_out_of_date(tmp_path):
    states = [np.c_[wandering(seed), np.ones(240)] for seed in range(3)]
    episodes = {
        f"lab/{n}": {"state": each, "streams": {"front": later(camera(each), 12)}} for n, each in enumerate(states)
    }
    check(path := write(tmp_path / "store", episodes))

    def results(**selection):
        found = group_results(epireel.open(path).select(**selection))
        (lags,), (values,) = ([each for each in found if getattr(each, name)] for name in ("lags", "findings"))
        assert [(each.check, each.detail) for each in values.findings] == [("constant", "state_4")]
        return lags

    whole = results()
    check(path, episodes="lab/1")
    assert results(id="lab/1") == results() == whole and len(whole.episodes) == 3 and not whole.is_outdated
    (lag,) = whole.lags
    assert lag["frames"] == pytest.approx(12, abs=0.5)
    some = str(check(path, episodes="lab/[01]", by="outcome", read_only=True))
    assert " --episodes lab/0 --episodes lab/1 --key front --frames 12" in some
    on_another_machine()
    said = str(check(path, by="outcome"))
    assert " --where outcome=none --key front" in said
    run_advice(said, "      To remove it")
    assert results().is_outdated
    check(path)
    assert not results().is_outdated and results().lags[0]["frames"] == pytest.approx(0, abs=0.5)


def test_the_file_has_no_text_of_a_user(path):
    epireel.label(path, task="secret task", outcome="secret outcome", fields={"operator": "secret name"})
    check(path, by="operator")
    assert [each.group.name for each in group_results(epireel.open(path)) if each.lags] == ["secret name"]
    assert not any(b"secret" in data for data in files_of(path / "history/findings").values())
    epireel.label(path, episodes=SOUND, fields={"operator": "other"})
    assert all(each.is_outdated for each in group_results(epireel.open(path)) if each.lags)


def test_a_dismissal_counts_under_a_catalog_that_does_not_list_it(path):
    epireel.label(path, dismiss="black")
    check(path)
    store = epireel.open(path)
    assert pq.read_table(path / "episodes.parquet")["dismissed_checks"].to_pylist() == [["black"]] * 2
    old = epireel.Episode(store.opened, store[DARK].row | {"dismissed_checks": None})
    assert not [each for each in known_of(old).findings if each.spoils]


def test_a_dismissal_of_a_duplicate_is_only_about_that_episode(tmp_path):
    for right, wrong in (("lab/a", "lab/b"), ("lab/b", "lab/a")):
        episodes = {"lab/a": values(1, outcome="success"), "lab/b": values(1, outcome="failure")}
        check(path := write(tmp_path / right[-1], episodes), mark=True)
        epireel.label(path, episodes=right, unmark=(0, ROWS))
        check(path, mark=True)
        assert [epireel.open(path)[each].row["bad_frames"] for each in (right, wrong)] == [0, ROWS]


def test_duplicates_are_found_day_by_day_and_stay_marked(tmp_path):
    path = tmp_path / "store"
    for seed, day, outcome in ((2, "tue", "success"), (3, "mon", "failure")):
        source = write(tmp_path / day, {f"lab/{day}/same": values(1), f"lab/{day}/own": values(seed)})
        said = command("convert", source, "--out", path, "--outcome", outcome, "--check", "--workers", 1)
    assert "lab/mon/same is a duplicate: lab/tue/same has the outcome success" in said
    assert epireel.open(path)["lab/mon/same"].row["bad_frames"] == ROWS
    assert spoiling(path, "duplicate") == ["lab/tue/same"] and not check(path, episodes="*/tue/*").ok
    run_advice(command("export", path, "--lerobot", tmp_path / "out", status=2), "To accept")
    files = files_of(path)
    converted(source, path, outcome=outcome, check=True)
    assert files_of(path) == files and epireel.export(path, tmp_path / "out", progress=False).frames == 2 * ROWS


@pytest.mark.heavy
def test_a_family_outlasts_selections_shifts_and_a_member_that_is_replaced(tmp_path):
    a, b, c = ids = ["lab/a", "lab/b", "lab/c"]
    path = write(tmp_path / "store", dict.fromkeys(ids, episode(1)))
    check(path, episodes=[b, c])
    check(path, episodes=[a, b])
    for name, outcome in {a: "success", c: "failure"}.items():
        epireel.label(path, episodes=name, outcome=outcome)
    assert spoiling(path, "duplicate") == [a, c]
    epireel.shift(path, "front", 9, episodes=c, progress=False)
    for selection in (c, None):
        assert not check(path, episodes=selection).ok and spoiling(path, "duplicate") == [a, c]
    epireel.label(path, episodes=b, outcome="success")
    with epireel.writer(path, overwrite=True, keep_labels=True, progress=False) as writer:
        writer.add(a, fps=30, **episode(2))
    check(path, episodes=a)
    assert spoiling(path, "duplicate") == [b, c]
    run_advice(command("export", path, "--lerobot", tmp_path / "out", status=2), f"If the outcome of {b}")
    assert spoiling(path, "duplicate") == []


def test_duplicates_in_two_stores_stop_an_export_of_both(tmp_path):
    paths = [write(tmp_path / each, {f"lab/{each}": values(1, outcome=each)}) for each in ("failure", "success")]
    assert not check(epireel.open(paths)).ok
    with pytest.raises(epireel.UsageError, match="wrong to learn from") as refused:
        epireel.export(epireel.open(paths), tmp_path / "out")
    assert "To accept" not in str(refused.value)  # a check of one store would not see them
    run_advice(str(refused.value), "If the outcome of lab/failure")
    assert epireel.export(epireel.open(paths), tmp_path / "out", progress=False).frames == ROWS


def test_a_mapping_takes_duplicates_cut_by_cut(tmp_path):
    path = write(tmp_path / "store", {f"lab/{name}": values(1, outcome=name) for name in ("failure", "success")})
    for rows, text in (((0, 25), "reach"), ((30, 60), "lift")):
        epireel.label(path, span=rows, text=text)
    check(path)
    cuts = converted(path, tmp_path / "cuts", id_prefix="far", mapping={"rules": [{"cut": {"by": "span"}}]})
    (found,) = known_of(cuts["far/lab/success:cut001"]).findings
    assert (found.spoils, found.start, found.stop) == (True, 0, 30) and "far/lab/failure:cut001 has" in found.detail
    assert len(spoiling(tmp_path / "cuts", "duplicate")) == 4


def test_a_mapped_store_follows_the_checks_of_its_source(path, tmp_path):
    again = partial(converted, path, mapped := tmp_path / "mapped")
    again(fps=15)
    check(path)
    for name, fps in (("front", 15), ("top", 15), ("top", 10)):
        rules = [{"streams": {name: "front"}}]
        store = again(fps=fps) if name == "front" else again(mapping={"fps": fps, "rules": rules}, overwrite=True)
        black = np.flatnonzero(store[DARK][name][:].max(axis=(1, 2, 3)) < 5)
        ((reason, start, stop),) = spoiled(mapped)[1]
        assert reason == f"black:{name}" and 0 <= black[0] - start <= 1 and 0 < stop - black[-1] <= 2
    check(path, limits={"black": 0, "frozen": 9})
    for _ in range(2):
        again(mapping={"fps": fps, "rules": rules})
        assert spoiled(mapped) == ("out of date", []) and len(epireel.log(mapped)) == 5


def test_findings_outlast_a_conversion_under_another_mapping(path, tmp_path):
    converted(path, other := tmp_path / "other")
    check(other)
    store = converted(path, other, overwrite=True, mapping={"fps": 10, "rules": [{"streams": {"top": "front"}}]})
    black = np.flatnonzero(store[DARK]["top"][:].max(axis=(1, 2, 3)) < 5)
    ((_, start, stop),) = spoiled(other)[1]
    assert black[0] - 1 <= start <= black[0] and black[-1] < stop <= black[-1] + 2
    said = command("export", other, "--lerobot", tmp_path / "out", status=2)
    run_advice(said, "To dismiss")
    assert spoiled(other)[1] == []


def test_a_copy_keeps_its_current_findings_against_later_ones_for_another_shift(path, tmp_path):
    converted(path, copy := tmp_path / "copy")
    epireel.shift(copy, "front", 5, episodes="*dark*", progress=False)
    check(copy)
    check(path)
    converted(path, copy)
    assert spoiled(copy) == ("checked", [("black:front", 15, 25)])


def test_many_episodes_are_accepted_with_the_whole_store(path, tmp_path, monkeypatch):
    monkeypatch.setattr(refusing, "_MOST_IN_A_COMMAND", 0)
    check(path)
    run_advice(command("export", path, "--lerobot", tmp_path / "out", status=2), "To accept all that the store has")
    assert spoiled(path) == ("checked", [])


def test_a_copy_that_is_interrupted_has_the_findings_of_its_episodes(path, tmp_path, monkeypatch):
    check(path)
    execute = Run._execute

    def interrupted(*arguments):
        execute(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(Run, "_execute", interrupted)
    with pytest.raises(KeyboardInterrupt):
        converted(path, tmp_path / "copy")
    assert spoiled(tmp_path / "copy") == ("checked", [BLACK])


def test_a_check_of_a_store_that_was_opened_before_a_shift_changes_nothing(path):
    old = epireel.open(path)
    epireel.shift(path, "front", 5, episodes="*dark*", progress=False)
    check(path)
    files = files_of(path)
    check(old)
    assert files_of(path) == files


def test_accepting_repeats_each_check_as_it_was_made(tmp_path):
    episodes = {name: episode(n, slice(20, 30)) for n, name in enumerate(("lab/dim", "lab/dimmer"))}
    for level, each in zip((40, 20), episodes.values(), strict=True):
        each["streams"]["front"][20:30] = level
    path = write(tmp_path / "store", episodes)
    check(path, episodes="lab/dimmer", limits={"black": 25.00000001})
    assert "--mark --limit black=45 --by task" in str(check(path, episodes="lab/dim", limits={"black": 45}, by="task"))
    findings = files_of(path / "history/findings")
    run_advice(command("export", path, "--lerobot", tmp_path / "out", status=2), "To accept")
    assert [each.row["bad_frames"] for each in epireel.open(path)] == [10, 10]
    assert files_of(path / "history/findings") == findings


def test_a_check_that_finds_the_same_leaves_an_export_current(path, tmp_path):
    for is_first in (True, False):
        check(path, episodes=SOUND, read_only=True)
        assert epireel.export(path, tmp_path / "out", progress=False).is_unchanged != is_first


def test_a_web_store_is_refused_without_commands_that_cannot_work(path, tmp_path):
    check(path := shutil.copytree(path, tmp_path / "served"))
    with web_folder(path) as url:
        said = command("export", url, "--lerobot", tmp_path / "out", status=2)
        assert "black:front" in said and "cannot be written" in said and "--mark" not in said
        next(path.glob("history/findings/*")).unlink()
        assert "Run `epireel check` again" in command("export", url, "--lerobot", tmp_path / "out", status=1)
        check(url)
        assert spoiled(url) == ("checked", [BLACK])
    with pytest.warns(UserWarning, match="Check the other episodes"):
        check(path, episodes=SOUND)


def test_a_version_that_an_earlier_release_made_has_the_findings_of_its_time(path):
    def as_1_1_leaves_it():
        marker = json.loads((path / "epireel.json").read_text())
        table = pq.read_table(path / "episodes.parquet")
        metadata = {name: text for name, text in table.schema.metadata.items() if b"version" not in name}
        pq.write_table(table.replace_schema_metadata(metadata), path / "episodes.parquet")
        marker["catalog"] = hashlib.sha256((path / "episodes.parquet").read_bytes()).hexdigest()
        del marker["findings"]
        (path / "epireel.json").write_text(json.dumps(marker))

    as_1_1_leaves_it()
    assert epireel.tag(path, "before").startswith("0-")
    check(path)
    assert "findings of `epireel check` have changed" in command("diff", path, "before")
    epireel.label(path, task="other")
    as_1_1_leaves_it()
    assert epireel.tag(path, "after").startswith("0-") and spoiled(path, at="after")[1] == [BLACK]
    assert "findings" not in command("diff", path, "after")
    check(path, limits={"black": 0, "frozen": 9})
    epireel.prune(path)
    assert spoiled(path, at="before") == ("not checked", []) and spoiled(path, at="after")[1] == [BLACK]
    min(path.glob("history/findings/*")).unlink()
    assert "The tag after is not whole" in command("verify", path, status=1)


def test_an_image_that_was_damaged_in_the_recording_is_a_finding(tmp_path):
    (video := tmp_path / "front.mov").write_bytes(altered(encoded(grainy(ROWS), "png", "rgb24"), 7, length=4))
    check(path := write(tmp_path / "store", {DARK: values(1, streams={"front": video})}))
    assert ("undecodable:front", 7, 8) in spoiled(path)[1]


@pytest.mark.heavy
def test_a_copy_that_is_killed_or_fills_the_disk_gets_its_findings_from_the_same_command(path, tmp_path):
    check(path)
    for fails in (is_killed, is_out_of_space):
        for point in itertools.count(1):
            copy = tmp_path / f"{fails.__name__}-{point}"
            has_failed = fails(point, partial(converted, path, copy))
            converted(path, copy)
            assert spoiled(copy) == ("checked", [BLACK]) and "No problems" in command("verify", copy), point
            assert spoiled(copy, at=epireel.open(copy).version) == ("checked", [BLACK]), point
            if not has_failed:
                break
        assert point > 5


@pytest.mark.heavy
def test_a_check_on_a_full_disk_ends_well_and_leaves_the_store_whole(written, tmp_path):
    for point in itertools.count(1):
        path = shutil.copytree(written, tmp_path / str(point))
        assert not is_out_of_space(point, partial(check, path)) and spoiled(path) == ("checked", [BLACK])
        is_kept = len(epireel.log(path)) == 2
        epireel.label(path, task="later")
        assert len(list(path.glob("history/findings/*"))) == is_kept and "No problems" in command("verify", path)
        if is_kept:
            break
    assert point > 3


@pytest.mark.heavy
def test_a_check_that_is_killed_has_not_happened(written, tmp_path):
    check(written, read_only=True)  # so that each run only writes
    for point in itertools.count(1):
        path = shutil.copytree(written, tmp_path / str(point))
        if not is_killed(point, partial(check, path)):
            break
        assert spoiled(path) == ("not checked", []) and len(epireel.log(path)) == 1, point
        epireel.label(path, task="later")
        assert spoiled(path) == ("not checked", []) and not list(path.glob("history/findings/*")), point
    assert point > 5 and spoiled(path) == ("checked", [BLACK])
