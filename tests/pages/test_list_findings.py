"""Findings and lags on the first page of the report and the viewer, and on the viewer's Lags page."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest

import epireel
from epireel.pages.lags import lags_of
from support.browsers import PHONE, expect, misfits, seen, wait_for_list, wait_for_text, watched_page
from support.commands import command, python
from support.edits import add
from support.recordings import number_of, numbered
from support.rig import camera, wandering, write
from support.viewing import viewing

LATE = [f"lab/it's [late]/{n}" for n in range(3)]
BLACK, TWIN, OTHER_TWIN, REPEAT, REPEATED, NEW = (f"lab/x/{n}" for n in ["black", *"abcd", "new"])


def filmed(seed, late=0, rows=200):
    state = wandering(seed, rows + late)
    return {"state": np.c_[state[late:], np.ones(rows)], "streams": {"front": camera(state[:rows])}}


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    episodes = {name: filmed(n, 12) for n, name in enumerate(LATE)} | {BLACK: filmed(5, rows=90)}
    episodes[BLACK]["streams"]["front"][[*range(10, 20), *range(50, 60)]] = 0
    for name, seed, outcome in (
        (TWIN, 6, "success"),
        (OTHER_TWIN, 6, "failure"),
        (REPEAT, 7, None),
        (REPEATED, 7, None),
    ):
        episodes[name] = {"state": np.c_[wandering(seed, 90), np.ones(90)], "outcome": outcome}
    path = write(tmp_path_factory.mktemp("above") / "my store", episodes)
    command("check", path, "--workers", 1, status=1)
    with epireel.writer(path, progress=False) as writer:
        writer.add(NEW, fps=30, streams={"front": map(numbered, range(20))})
    return path


@pytest.fixture
def path(checked, tmp_path):
    return shutil.copytree(checked, tmp_path / checked.name)


@pytest.fixture
def page(browser):
    with watched_page(browser, viewport={"width": 1366, "height": 768}) as opened:
        yield opened


def reported(path, out, *flags):
    command("report", path, "--out", out, "--workers", 1, *flags)
    return (out / "index.html").as_uri()


def line(page, episode_id):
    return page.locator("#list tbody tr", has=page.get_by_text(episode_id, exact=True))


def entries(viewer):
    first = viewer.request("episodes.js").body.decode("ascii").splitlines()[0]
    return {each["id"]: each for each in json.loads(first.removeprefix("window.listedEpisodes = ")[:-1])}


def shifts_after(path, text, monkeypatch):
    monkeypatch.chdir(path.parent)
    words = subprocess.run(["bash", "-c", f"printf '%s\\0' {text}"], capture_output=True, check=True).stdout
    command(*words.decode().split("\0")[1:-1])
    return {each.id: frames for each in epireel.open(path) if (frames := each.record.shift_of("front"))}


def test_info_loads_no_checks(small):
    code = "import atexit, sys; from epireel.cli import main; atexit.register(lambda: print(*sys.modules)); main()"
    loaded = python(code, "info", small).split()
    assert "epireel.pages.overview" in loaded and "epireel.checks.known" not in loaded


@pytest.mark.heavy
def test_the_report_lists_sorts_and_filters_findings(page, path, tmp_path):
    epireel.shift(path, "front", 1, episodes=BLACK, progress=False)
    page.goto(reported(path, tmp_path / "out"))
    line(page, NEW).wait_for()
    cells = [text.strip() for text in line(page, NEW).locator("td").all_inner_texts()]
    assert cells[2:] == ["lab", "none", "none", "0.7 s\n20 rows", "0%", "not checked"]
    assert number_of(seen(line(page, NEW).locator("img"))) == 10
    assert line(page, BLACK).locator(".chips").inner_text().split("\n")[0] == "black \N{MULTIPLICATION SIGN}2"
    spoiling, harmless = (seen(line(page, each).get_by_text("duplicate")).mean((0, 1)) for each in (TWIN, REPEATED))
    assert spoiling[0] - spoiling[1] > 80 > 10 > abs(harmless[0] - harmless[1])
    for value, ids in {"spoiling": [TWIN, OTHER_TWIN, BLACK], "out of date": [BLACK], "not checked": [NEW]}.items():
        page.get_by_label("findings").select_option(value)
        wait_for_list(page, ids)
    page.get_by_role("button", name="duplicate 3").click()
    wait_for_list(page, [TWIN, OTHER_TWIN, REPEATED])
    assert page.get_by_label("findings").input_value() == "duplicate"
    page.get_by_role("button", name="duplicate 3").click()
    page.get_by_label("Filter").fill("duplicate")
    wait_for_list(page, [TWIN, OTHER_TWIN, REPEATED])
    page.get_by_label("Filter").fill("")
    page.get_by_role("button", name="findings").click()
    first, *next_two = page.locator("#list .open").all_inner_texts()[:3]
    assert (first, set(next_two)) == (BLACK, {TWIN, OTHER_TWIN})
    page.get_by_role("button", name="length", exact=True).click()
    page.get_by_label("outcome").select_option("none")
    assert page.locator("#list .open").all_inner_texts() == [NEW, BLACK, REPEAT, REPEATED, *LATE]
    assert misfits(page) == []


@pytest.mark.heavy
def test_findings_that_span_episodes_come_worst_first_and_follow_an_edit(page, path):
    with viewing(path) as viewer:
        page.goto(viewer.url)
        notes = page.locator("#spanning > div").all_inner_texts()
        assert "wrong to learn from" in notes[0] and f"{TWIN} success = {OTHER_TWIN} failure" in notes[0]
        assert f"{REPEAT} = {REPEATED}" in notes[1] and "wrong" not in notes[1]
        assert "a value never varies" in notes[2] and "Normalizer" in notes[2] and "over 8 episodes" in notes[2]
        page.locator("#conflicting").get_by_role("link", name=OTHER_TWIN).click()
        wait_for_text(page, "h1", OTHER_TWIN)
        page.go_back()
        line(page, OTHER_TWIN).get_by_role("checkbox").check()
        page.keyboard.press("x")
        expect(page, "#repeated").to_contain_text(f"{OTHER_TWIN} failure (excluded)")
        expect(page, "#conflicting").to_have_count(0)
        expect(page, "#list .spoils").to_have_count(1)
        command("label", path, "--episodes", OTHER_TWIN, "--dismiss", "duplicate")
        command("label", path, "--episodes", BLACK, "--dismiss", "black@10:20")
        command("label", path, "--episodes", REPEAT, "--set-outcome", "success")
        assert [entries(viewer)[each]["spoiled"] for each in (TWIN, BLACK, REPEAT, REPEATED)] == [0, 1, 0, 0]
        command("label", path, "--episodes", REPEATED, "--set-outcome", "failure")
        for episode, spoiled in ((REPEATED, [1, 0]), (REPEAT, [0, 0])):
            command("label", path, "--episodes", episode, "--dismiss", "duplicate")
            assert [entries(viewer)[each]["spoiled"] for each in (REPEAT, REPEATED)] == spoiled
        assert b"more than once" not in viewer.request("index.html").body


def test_the_viewer_notices_a_check_that_wrote_nothing_to_the_store(tmp_path, monkeypatch):
    add(path := tmp_path / "store", "lab/a")
    monkeypatch.setattr("epireel.checks.cache.folder", lambda: tmp_path / "epireel" / "checks")
    with viewing(path, cache=tmp_path) as viewer:
        before = entries(viewer)["lab/a"]
        found = epireel.check(path, read_only=True, workers=1, progress=False).findings.to_pylist()
        after = entries(viewer)["lab/a"]
    assert [before[name] for name in ("findings", "spoiled", "standing")] == [{}, 0, "not checked"]
    names = [each["check"] for each in found if each["episode"]]
    assert after["findings"] == {name: names.count(name) for name in names} and after["standing"] == "checked"
    assert after["spoiled"] == sum(each["spoils"] for each in found) > 0


@pytest.mark.heavy
def test_the_lags_page_leads_with_a_command_that_goes_once_it_was_run(browser, page, path, monkeypatch):
    with viewing(path) as viewer:
        page.goto(f"{viewer.url}lags.html")
        sentence, code, curve = (page.locator(f"#lags {name}").first for name in (".answer", "code", "svg"))
        assert sentence.inner_text().startswith("front shows events 12 frames later than state, in the 3 episodes")
        assert sentence.bounding_box()["y"] < code.bounding_box()["y"] < curve.bounding_box()["y"] < 500
        assert str(path.parent) not in page.content()
        picture = seen(curve).astype(int)
        down, across = np.nonzero(picture[..., 0] - picture[..., 2] > 90)
        assert across[down == down.min()].mean() / picture.shape[1] * 90 - 45 == pytest.approx(12, abs=1.5)
        with watched_page(browser, **PHONE) as phone:
            for name in ("lags.html", "index.html"):
                phone.goto(viewer.url + name, wait_until="networkidle")
                assert misfits(phone) == []
        version = epireel.open(path).version
        assert shifts_after(path, code.inner_text(), monkeypatch) == dict.fromkeys(LATE, 12)
        page.evaluate("dispatchEvent(new Event('focus'))")
        expect(page, "#lags .outdated").to_contain_text("out of date")
        assert "epireel shift" not in page.content()
    (earlier,) = lags_of(epireel.open(path, at=version)).faults
    assert earlier.command is None and "--at" in earlier.why_no_command
    epireel.check(path, workers=1, progress=False)
    assert lags_of(epireel.open(path).select(id=LATE)).verdict == "No lag is over its limit."


@pytest.mark.heavy
def test_a_selection_changes_no_lag_and_links_only_to_its_own_episodes(page, checked, tmp_path):
    page.goto(reported(checked, tmp_path / "out", "--episodes", "*/0", "--episodes", TWIN))
    (whole,) = lags_of(epireel.open(checked)).faults
    wait_for_text(page, "#lags .answer", whole.sentence)
    wait_for_text(page, "#lags .command code", whole.command)
    expect(page, "#conflicting").to_contain_text(f"{OTHER_TWIN} (not in this report)")
    wait_for_text(page, "#spanning a", [TWIN])


@pytest.mark.heavy
@pytest.mark.parametrize("by", [None, "date"])
def test_a_command_leaves_out_an_episode_that_was_not_measured(tmp_path, monkeypatch, by):
    path = write(tmp_path / "two\nlines", {name: filmed(n, 12) for n, name in enumerate(LATE)})
    epireel.check(path, by=by, workers=1, progress=False)
    write(path, {"lab/it's [late]/added": filmed(9, rows=40)})
    (fault,) = lags_of(epireel.open(path).select(id=LATE[0])).faults
    assert shifts_after(path, fault.command, monkeypatch) == dict.fromkeys(LATE, 12)


@pytest.mark.heavy
def test_a_lag_of_some_episodes_has_a_command_for_those(page, tmp_path, monkeypatch):
    path = write(tmp_path / "-store", {f"lab/[{n}]": filmed(n, 12 * (n % 2)) for n in range(6)})
    epireel.check(path, workers=1, progress=False)
    page.goto(reported(path, tmp_path / "out"))
    expect(page, "#lags .answer").to_contain_text("later than state, in 3 of the 6 episodes")
    expect(page, "#lags figure").to_contain_text("over the limit in 3 episodes")
    text = page.locator("#lags .command code").inner_text()
    assert shifts_after(path, text, monkeypatch) == {f"lab/[{n}]": 12 for n in (1, 3, 5)}


def test_the_answer_when_no_lag_was_or_could_be_measured(small):
    assert lags_of(epireel.open(small)).verdict.startswith("No lags have been measured.")
    epireel.check(small, workers=1, progress=False)
    assert lags_of(epireel.open(small)).verdict == "No lag could be measured."


def test_lost_findings_are_named_on_the_first_page(small, tmp_path):
    epireel.check(small, workers=1, progress=False)
    (file,) = (each for each in small.rglob("*.*") if "findings" in str(each.relative_to(small)))
    os.remove(file)
    with viewing(small) as viewer:
        text = viewer.request("index.html").body.decode()
    assert "The findings cannot be read" in text and str(tmp_path) not in text
