"""Coming back to one's place in the list, and editing several episodes in it."""

import json
import shutil

import numpy as np
import pytest

import epireel
from epireel.pages.viewer.bulk import MOST_EPISODES
from epireel.schema.layout import record_key
from support.browsers import HOSTILE, expect, wait_for_list, wait_for_text, watched_page
from support.commands import command, files_of
from support.edits import IDS as SMALL_IDS
from support.edits import column
from support.viewing import viewing

IDS = [f"lab/{n:03d}" for n in range(120)]
_IN_VIEW = """(row) => {
  const { left, top, bottom } = row.getBoundingClientRect();
  return [top + 2, bottom - 2].every((y) => row.contains(document.elementFromPoint(left + 300, y)));
}"""


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    with epireel.writer(path := tmp_path_factory.mktemp("many") / "store", progress=False) as writer:
        for n, name in enumerate(IDS):
            writer.add(name, fps=10, state=np.full((2 + n % 2, 1), n))
    return path


@pytest.fixture
def path(many, tmp_path):
    return shutil.copytree(many, tmp_path / "store")


@pytest.fixture
def page(browser):
    with watched_page(browser, viewport={"width": 1366, "height": 768}) as opened:
        yield opened


def line(page, episode_id):
    return page.locator("#list tbody tr", has_text=episode_id)


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def having(path, **columns):
    return epireel.open(path).select(**columns).catalog["id"].to_pylist()


def calls(path):
    return int(epireel.open(path).version.partition("-")[0])


def post(viewer, **request):
    response = viewer.request("edits", json.dumps(request))
    return response.status, json.loads(response.body) if response.status == 200 else response.body.decode()


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["viewer", "report"])
def test_going_back_keeps_the_place(page, many, tmp_path, kind):
    with viewing(many) as viewer:
        if kind == "report":
            command("report", many, "--out", tmp_path / "out", "--workers", 1)
        page.goto(viewer.url if kind == "viewer" else (tmp_path / "out" / "index.html").as_uri())
        page.get_by_label("Filter").fill("id<lab/110")
        page.get_by_role("button", name="episode").click()
        page.get_by_role("button", name="Next").click()
        line(page, IDS[30]).evaluate("row => row.scrollIntoView({block: 'center'})")
        place = line(page, IDS[30]).bounding_box()
        for go_back in (page.go_back, page.get_by_role("link", name="All episodes").click):
            page.get_by_role("link", name=IDS[30]).click()
            wait_for_text(page, "h1", IDS[30])
            go_back()
            wait_for_text(page, "#list [aria-current] .open:focus", IDS[30])
            wait_for_list(page, IDS[59:9:-1])
            assert line(page, IDS[30]).bounding_box() == place
            assert page.get_by_label("Filter").input_value() == "id<lab/110"
        page.get_by_role("link", name=IDS[10]).click()
        wait_for_text(page, "#place", "100 of 110")
        press(page, "n")
        wait_for_text(page, "h1", IDS[9])
        page.get_by_role("link", name="All episodes").click()
        wait_for_text(page, "#list [aria-current] .open", IDS[9])
        assert line(page, IDS[9]).evaluate(_IN_VIEW)
        press(page, "k")
        wait_for_text(page, "#list .open:focus", IDS[10])
        assert line(page, IDS[10]).evaluate(_IN_VIEW)


@pytest.mark.heavy
def test_chosen_episodes_are_edited_in_one_call_which_is_undone_and_redone(page, path):
    with viewing(path) as viewer:
        page.goto(viewer.url)
        line(page, IDS[48]).get_by_role("checkbox").click()
        page.get_by_role("button", name="Next").click()
        line(page, IDS[52]).locator("td").nth(3).click(modifiers=["Shift"])
        press(page, "k", "c")
        wait_for_text(page, "#bulk-count", "4 episodes chosen")
        before, four = calls(path), [*IDS[48:51], IDS[52]]
        press(page, "t")
        page.keyboard.type(f"fix {HOSTILE}\n")
        wait_for_text(page, "#bulk-said", f"Saved: set task to fix {HOSTILE} in 4 episodes.")
        assert having(path, task=f"fix {HOSTILE}") == four and calls(path) == before + 1
        press(page, "J", "J", "x")
        wait_for_text(page, "#undo span", "Undo: excluded 3 episodes")
        assert having(path, excluded=True) == IDS[51:54]
        page.get_by_label("Filter").fill("frames=3")
        page.locator("#choose-all").check()
        page.get_by_label("Filter").fill("lab/00")
        wait_for_text(page, "#bulk-count", "60 episodes chosen, 55 of them outside the filter")
        page.get_by_role("button", name="Field").click()
        page.get_by_label("Name").fill("score")
        page.get_by_label("Value").fill("3")
        press(page, "Enter")
        wait_for_text(page, "#bulk-said", "Saved: set score to 3 in 60 episodes.")
        assert having(path, score=3) == IDS[1::2]
        expect(page, "#list .tags span").to_have_count(5)
        page.locator("#undo").click()
        wait_for_text(page, "#bulk-said", "Undone: set score to 3 in 60 episodes.")
        assert "score" not in epireel.open(path).catalog.column_names
        press(page, "u")
        wait_for_text(page, "#bulk-said", "Undone: excluded 3 episodes.")
        assert having(path, excluded=True) == []
        press(page, "U")
        wait_for_text(page, "#bulk-said", "Redone: excluded 3 episodes.")
        epireel.label(path, episodes=IDS[53], outcome="failure")
        press(page, "u")
        expect(page, "#bulk-failed").to_contain_text("Not undone: excluded 3 episodes. A later change is in the way")
        assert having(path, excluded=True) == IDS[51:54] and having(path, outcome="failure") == [IDS[53]]
        page.get_by_role("link", name=IDS[3]).click()  # the edit before that one is next, on any page
        expect(page, "#undo").to_contain_text("in 4 episodes")
        page.get_by_role("button", name="Exclude").click()
        wait_for_text(page, "#said", "Saved: excluded.")
        page.get_by_role("link", name="All episodes").click()
        page.locator("#undo", has_text="Undo: excluded in 003").click()
        wait_for_text(page, "#bulk-said", "Undone: excluded.")
        assert having(path, excluded=True) == IDS[51:54]


def test_an_edit_says_what_it_replaced_and_its_undo_leaves_other_calls_alone(small):
    pages = list(map(record_key, SMALL_IDS))
    with viewing(small) as viewer:
        status, saved = post(viewer, type="label", pages=pages, outcome="success")
        assert (status, saved["what"]) == (200, "set outcome to success in 2 episodes")
        assert saved["remarks"] == [
            "This replaced another outcome in 1 episode.",
            "1 other chosen episode needed no change.",
        ]
        epireel.label(small, episodes="lab/a", task="later")
        assert post(viewer, type="take back", call=saved["call"])[0] == 200
        assert (column(small, "outcome"), column(small, "task")) == (
            ["success", "failure", None],
            ["later", None, None],
        )
        assert post(viewer, type="take back", call=saved["call"])[0] == 409
        assert "Did you mean" in post(viewer, type="label", pages=pages[2:], outcome="sucess")[1]["remarks"][0]
        post(viewer, type="label", pages=pages, field=["ok", "true"])
        assert post(viewer, type="label", pages=pages[:1], field=["ok", None])[1]["what"] == "removed ok from 1 episode"
        assert column(small, "ok") == [None, True, True]
        before = files_of(small)
        for request, wanted, cause in (
            ({"pages": [f"{'e' * 60}-{n:016x}" for n in range(MOST_EPISODES)], "exclude": True}, 409, "no longer has"),
            ({"pages": ["a"] * (MOST_EPISODES + 1), "exclude": True}, 400, "up to 50,000 episodes"),
            ({"pages": [], "exclude": True}, 400, "No episode"),
            ({"pages": pages, "field": ["frames", "1"]}, 400, "own names"),
            ({"pages": pages, "from_csv": "labels.csv"}, 400, "unknown field"),
        ):
            status, said = post(viewer, type="label", **request)
            assert status == wanted and cause in said
        assert post(viewer, type="take back", call=1)[0] == 400 and files_of(small) == before


@pytest.mark.parametrize("is_at", [False, True])
def test_a_viewer_that_only_reads_offers_and_takes_no_edit(small, is_at):
    with viewing(small, *(["--at", epireel.open(small).version] if is_at else ["--read-only"])) as viewer:
        assert post(viewer, type="label", pages=[record_key("lab/a")], exclude=True)[0] == 403
        assert b"bulk" not in viewer.request("index.html").body and b'id="list"' in viewer.request("index.html").body
    assert column(small, "excluded") == [False] * 3
