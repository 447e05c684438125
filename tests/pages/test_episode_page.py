"""An episode's page in a real browser, by what is drawn: its layout, plots, replies, findings and list of episodes."""

import json
import shlex
import shutil

import numpy as np
import pytest

import epireel
from epireel.readers.replay.wire import pack
from epireel.schema.layout import record_key
from support.browsers import (
    HOSTILE,
    chart,
    expect,
    numbers,
    open_tab,
    readings,
    seen,
    wait_for_text,
    watched_page,
)
from support.commands import command
from support.recordings import OLD, numbered
from support.rig import camera, wandering, write
from support.servers import prefix_server
from support.viewing import viewing

pytestmark = pytest.mark.heavy
ROWS, LAPTOP = 100, {"width": 1366, "height": 768}
LIMBS = [f"{side} {limb}" for side in ("left", "right") for limb in ("arm", "hand")]
NAMES = [f"{limb.replace(' ', '_')}_{letter}" for limb in LIMBS for letter in "abcdefg"]
BLUE, ORANGE = (59, 125, 216), (238, 138, 43)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """In lab/body, the first joint is the row and the second is 50. The action is 20 more than the state."""
    with epireel.writer(out := tmp_path_factory.mktemp("page") / "store", progress=False) as writer:
        state = np.zeros((ROWS, len(NAMES)))
        state[:, 0], state[:, 1] = np.arange(ROWS), 50
        frames = (numbered(row, size=(720, 1280)) for row in range(ROWS))
        named = {"state_names": NAMES, "action_names": NAMES}
        writer.add("lab/body", fps=10, streams={"front": frames}, state=state, action=state + 20, **named)
        long = np.zeros((200_000, 4), np.float32)
        long[123_456, 3] = 7
        writer.add("lab/long", fps=100, state=long, state_names=["a", HOSTILE, "<b>c</b>", "d"], outcome="failure")
    return out


@pytest.fixture(scope="module")
def viewer(path):
    with viewing(path, "--read-only") as running:
        yield running


@pytest.fixture
def page(browser):
    with watched_page(browser, viewport=LAPTOP) as opened:
        yield opened


def reported(store, out, episode_id, *flags):
    command("report", store, "--out", out, "--workers", 1, *flags)
    return (out / "episodes" / f"{record_key(episode_id)}.html").as_uri()


def visit(page, url, row=0):
    page.goto("about:blank")
    page.goto(f"{url}#row={row}")
    wait_for_text(page, "#row", f"row {row}")


def drawn(page, title, colour, within=45):
    """Where the plot has that colour, as an array of its height and width."""
    page.mouse.move(0, 0)
    return np.abs(seen(chart(page, title).locator(".track")).astype(int) - colour).max(axis=2) < within


def cursor_of(page, title):
    """From 0 at the plot's left to 1 at its right."""
    is_dark = (seen(chart(page, title).locator(".track")).max(axis=2) < 130).mean(axis=0) > 0.7
    return (np.flatnonzero(is_dark).mean() + 0.5) / len(is_dark)


def point_at(page, title, share):
    box = chart(page, title).locator(".track").bounding_box()
    return box["x"] + box["width"] * share, box["y"] + box["height"] / 2


def test_all_fits_a_laptop_and_pictures_have_the_screens_pixels(browser, viewer):
    with watched_page(browser, viewport=LAPTOP, device_scale_factor=2) as page:
        visit(page, viewer.page("lab/body"), 30)
        assert all(chart(page, title).is_visible() for title in LIMBS)
        for each in page.locator("#frames canvas, .chart, #lanes, #side-list, #findings").all():
            box = each.bounding_box()
            assert box["y"] >= 0 and box["y"] + box["height"] <= 768 and box["x"] + box["width"] <= 1366
        assert page.locator("#values").evaluate("tab => tab.scrollHeight - tab.clientHeight") == 0
        canvas = page.locator("#frames canvas")
        assert canvas.evaluate("canvas => canvas.width") >= 2 * canvas.bounding_box()["width"] > 800
        canvas.click()
        wait_for_text(page, "#full-size output", "frame 30")
        assert page.locator("#full-size canvas").bounding_box()["width"] > canvas.bounding_box()["width"]
        page.keyboard.press("Escape")
        expect(page, "#full-size").to_be_hidden()


def test_plots_tell_values_seek_zoom_together_and_have_switches(page, viewer):
    visit(page, viewer.page("lab/body"), 20)
    assert readings(page, "left arm", "a") == ["20", "40"]
    assert cursor_of(page, "left arm") == pytest.approx(0.205, abs=0.006)
    tick = chart(page, "left arm").get_by_text("4 s", exact=True).bounding_box()
    assert tick["x"] + tick["width"] / 2 == pytest.approx(point_at(page, "left arm", 0.405)[0], abs=2)
    page.mouse.move(*point_at(page, "left arm", 0.635))
    expect(page, "#tip").to_contain_text("row 63 · 6.30 sstateactiona6383b5070")
    page.keyboard.down("Shift")
    page.mouse.move(*point_at(page, "left arm", 0.105))
    page.mouse.down()
    page.mouse.move(*point_at(page, "left arm", 0.295))
    page.mouse.up()
    page.keyboard.up("Shift")
    wait_for_text(page, "#zoomed", "rows 10:30")
    assert cursor_of(page, "right hand") == pytest.approx(10.5 / 20, abs=0.006)
    page.mouse.click(*point_at(page, "right hand", 2.5 / 20))
    wait_for_text(page, "#row", "row 12")
    page.keyboard.press("End")
    wait_for_text(page, "#zoomed", "rows 80:100")
    page.get_by_role("button", name="All rows").click()
    both = drawn(page, "left arm", BLUE).sum()
    chart(page, "left arm").get_by_role("button", name="a state", exact=True).click()
    assert drawn(page, "left arm", BLUE, 90).sum() > 0 and drawn(page, "left arm", BLUE).sum() < both / 2
    chart(page, "left arm").get_by_role("button", name="b", exact=True).click(modifiers=["Shift"])
    page.reload()
    assert not drawn(page, "left arm", BLUE).any() and drawn(page, "left arm", ORANGE).any()


@pytest.mark.parametrize("kind", ["viewer", "report"])
def test_one_row_of_200_000_shows_and_names_stay_text(page, viewer, path, tmp_path, kind):
    url = viewer.page("lab/long") if kind == "viewer" else reported(path, tmp_path, "lab/long", "--episodes", "*long")
    visit(page, url, 100)
    pink = drawn(page, "state", (217, 80, 138), 70)
    top = pink[: len(pink) // 2].any(axis=0)
    assert np.flatnonzero(top).mean() / len(top) == pytest.approx(123_456 / 200_000, abs=0.003)
    page.locator("#scrubber").fill("123456")
    wait_for_text(page, ".legend .named", ["a0", f"{HOSTILE}0", "<b>c</b>0", "d7"])
    assert page.locator("[onerror], .named b").count() == 0


def test_a_speed_is_kept_and_sets_the_rows_of_a_second(page, viewer):
    page.clock.install(time=0)
    visit(page, viewer.page("lab/long"))
    page.clock.pause_at(3600)
    for key in "]]][ ":
        page.keyboard.press(key)
    page.clock.fast_forward(1000)
    wait_for_text(page, "#row", "row 400")
    page.get_by_label("Speed").select_option("0.5")
    page.clock.fast_forward(1000)
    wait_for_text(page, "#row", "row 450")
    page.clock.resume()
    page.keyboard.press("p")
    wait_for_text(page, "h1", "lab/body")
    expect(page, "#speed").to_have_value("0.5")


def test_each_reply_of_two_runs_is_drawn_as_its_chunk(page, path, tmp_path):
    flags = []
    for name, level in (("high", 300), ("low", -200)):
        with prefix_server(lambda *_, at=level: pack({"actions": np.full((10, len(NAMES)), at, "f4")})) as server:
            command("replay", path, "--uri", server.uri, "--episodes", "lab/body", "--save", tmp_path / name)
        flags += ["--replies", tmp_path / name]
    with viewing(path, *flags) as viewer:
        visit(page, viewer.page("lab/body"), 35)
        shown = ["state35", "recorded action55", "A: high300", "B: low-200"]
        assert chart(page, NAMES[0]).locator(".named").all_text_contents() == shown
        for colour, is_above in (((47, 123, 240), True), ((240, 125, 20), False)):
            is_line = drawn(page, NAMES[0], colour, 70)
            assert (np.nonzero(is_line)[0].mean() < len(is_line) / 2) == is_above
            at_rows = is_line.any(axis=0)[((np.arange(4, ROWS, 10) + 0.5) * is_line.shape[1] / ROWS).astype(int)]
            assert at_rows.tolist() == [row % 30 < 10 for row in range(4, ROWS, 10)]
    said = command("score", path, tmp_path / "high", "--relative-to", "state", "--policy-fps", 5)
    _, _, _, *flags = shlex.split(said.splitlines()[-1].partition("prints: ")[2])
    with viewing(path, *flags) as viewer:
        visit(page, viewer.page("lab/body"), 44)  # step 7 of the reply to row 30, whose state is 30
        assert chart(page, NAMES[0]).locator(".named").all_text_contents()[-1] == "A: high330"


def test_findings_spoil_the_badge_and_pages_say_how_recent_they_are(page, tmp_path):
    pictures = camera(state := wandering(1, 60, is_steady=True))
    pictures[20:40] = 0
    store = write(tmp_path / "store", {"lab/dark": {"state": state, "streams": {"front": pictures}}})
    with viewing(store) as viewer:
        visit(page, viewer.page("lab/dark"), 25)
        expect(page, "#standing").to_contain_text("never checked")
        command("check", store, status=1)
        page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")  # the tab comes to the front
        wait_for_text(page, "#verdict", "found: black:front")
        expect(page, "#side-list [aria-current] .spoils").to_contain_text("black")
        in_viewer = page.locator(".finding > div").all_inner_texts()
    visit(page, url := reported(store, tmp_path / "out", "lab/dark"), 40)
    assert page.locator(".finding > div").all_inner_texts() == in_viewer
    assert (page.locator("#verdict").inner_text(), page.locator("#standing").count()) == ("good", 0)
    page.get_by_role("button", name="black:front 20:40").click()
    wait_for_text(page, "#verdict", "found: black:front")
    epireel.shift(store, "front", 5, progress=False)
    reported(store, tmp_path / "out", "lab/dark")
    visit(page, url, 15)
    expect(page, "#standing").to_contain_text("Out of date")
    wait_for_text(page, "#verdict", "found: black:front")


@pytest.mark.parametrize(
    ("episode_id", "frames", "after", "words"),
    [
        (f"react/motherboard/{OLD}/episode_000", 3, [58, 55], "tactile_left +18, tactile_right +15"),
        ("react/motherboard/*/episode_001", -4, [36, 40], "tactile_left -4, tactile_right +0"),
    ],
)
def test_the_tactile_card_has_a_later_shift(page, own_store, tmp_path, episode_id, frames, after, words):
    (episode_id,) = epireel.shift(own_store, "tactile_left", frames, episodes=episode_id, progress=False).totals
    visit(page, reported(own_store, tmp_path / "out", episode_id, "--episodes", episode_id), 40)
    open_tab(page, "Tactile")
    assert words in page.locator("#shift").inner_text()
    assert numbers(page, "#shift") == [40, 40, 40, 40, *after]


def test_the_reports_last_row_has_its_picture_however_often_it_is_asked_for(page, tmp_path):
    with epireel.writer(tmp_path / "store", progress=False) as writer:
        writer.add("lab/one", fps=30, streams={"front": map(numbered, range(43))})
    visit(page, reported(tmp_path / "store", tmp_path / "out", "lab/one"))
    for _ in range(4):
        page.locator("#row").evaluate("row => row.replaceChildren()")
        page.keyboard.press("End")
        wait_for_text(page, "#row", "row 42")
        assert (page.locator("#no-pictures").text_content(), numbers(page, "#frames")) == ("", [42])


def test_the_side_list_follows_the_filter_and_draws_a_few_of_100_000(page, path, tmp_path):
    url = reported(shutil.copytree(path, tmp_path / "store"), tmp_path / "out", "lab/long", "--episodes", "lab/long")
    more = {"findings": {"black": 2}, "spoiled": 2, "standing": "out of date"}
    with (tmp_path / "out" / "episodes.js").open("a") as script:
        script.write(
            f"""for (let n = 0; n < 100000; n++) listedEpisodes.push({{...listedEpisodes[0], ...{json.dumps(more)},
                id: `lab/${{n < 50000 ? "a" : "z"}}${{n}}`, page: `p${{n}}`, outcome: n % 2 ? "failure" : "none"}});"""
        )
    page.goto(f"{url}#outcome=failure&descending=on")
    wait_for_text(page, "#place", "25001 of 50001")
    expect(page, "#side-list [aria-current]").to_be_in_viewport()
    wait_for_text(page, "#side-list [aria-current]", "longfailurenot checked")
    wait_for_text(page, "#side-list [aria-current] + a", "a49999failureblack \N{MULTIPLICATION SIGN}2, out of date")
    assert page.locator("#side-list a").count() < 30
    page.locator("#side-list").evaluate("list => list.scrollTo(0, 1e9)")
    expect(page, "#side-list a[href*='/p1.html'][href$='#outcome=failure&descending=on']").to_be_in_viewport(ratio=0.9)
