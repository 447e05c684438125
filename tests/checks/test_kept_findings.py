"""Findings in the store: their call, who sees them, when they are out of date, and how export stops at them."""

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
from epireel.checks.lags import shift_flags
from epireel.export.link import linked_store, read_link
from support.commands import command, converted, files_of
from support.history import is_killed
from support.rig import camera, later, wandering, write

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
    (line,) = [each for each in text.splitlines() if each.startswith(purpose)]
    return command(*shlex.split(line.partition(": epireel ")[2]))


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
    for name, flags in {"link": [], "anyway": ["--ignore-findings"], "tagged": ["--at", "then"]}.items():
        command("export", path, "--lerobot", tmp_path / name, "--link", *flags)
    check(path)

    def opened(name):
        return len(linked_store(read_link(tmp_path / name), tmp_path / name))

    with pytest.raises(epireel.StoreError, match="black:front") as refused:
        opened("link")
    assert opened("anyway") == opened("tagged") == 2
    run_advice(str(refused.value), "To dismiss")
    assert opened("link") == 2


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
    assert spoiled(mapped, SOUND) == ("not checked", [])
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
    decisions = {"outcome": "success"}, {"exclude": True}, {"dismiss": "duplicate"}, {"bad": (0, ROWS), "reason": "x"}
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
    command("shift", path, *shift_flags(lag))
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
