"""The viewer in real browsers. Edits are made with the keyboard alone, and read back from the store."""

import fcntl
import shutil

import numpy as np
import pytest

import epireel
from epireel.readers.replay.wire import pack
from epireel.schema.layout import record_key
from support import objectstore
from support.browsers import (
    HOSTILE,
    PHONE,
    expect,
    misfits,
    numbers,
    seen,
    wait_for_list,
    wait_for_text,
    watched_page,
)
from support.commands import command, converted
from support.firefox import FIREFOX, firefox
from support.recordings import number_of, numbered, ph2d_file
from support.rig import camera, wandering
from support.servers import prefix_server, web_folder
from support.viewing import viewing

pytestmark = pytest.mark.heavy
A, B, C, D = IDS = [f"lab/run_{name}" for name in "abcd"]
ROWS, SIZE = 60, (96, 128)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Both cameras and the state say the row. B has an outcome, and A's wrist is black in 20:30 and 45:55."""
    with epireel.writer(path := tmp_path_factory.mktemp("app") / "store", progress=False) as writer:
        for name in IDS:
            front = np.array([numbered(row, size=SIZE) for row in range(ROWS)])
            wrist = np.array([numbered(row, 1, SIZE) for row in range(ROWS)])
            if name == A:
                wrist[20:30] = wrist[45:55] = 0
            values = np.arange(float(ROWS))[:, None] * [1, -1]
            parts = {
                "state": values,
                "action": values + 1,
                "outcome": "success" if name == B else None,
                "task": "count",
            }
            writer.add(name, fps=30, streams={"front": front, "wrist": wrist}, **parts)
    return path


@pytest.fixture
def path(written, tmp_path):
    return shutil.copytree(written, tmp_path / "store")


@pytest.fixture
def viewer(path, tmp_path, monkeypatch):
    monkeypatch.setattr("epireel.checks.cache.folder", lambda: tmp_path / "epireel" / "checks")
    with viewing(path, cache=tmp_path) as running:
        yield running


@pytest.fixture
def page(browser):
    with watched_page(browser) as opened:
        yield opened


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def answer(page, key, text):
    press(page, key)
    page.keyboard.type(text)
    press(page, "Enter")


def arrive(page, episode_id, row=0):
    wait_for_text(page, "h1", episode_id)
    wait_for_text(page, "#row", f"row {row}")


def visit(page, viewer, episode_id, row=0):
    page.goto(viewer.page(episode_id, f"#row={row}"))
    arrive(page, episode_id, row)


def outcomes(path):
    return epireel.open(path).catalog["outcome"].to_pylist()


def spans(path, episode_id, column="bad_intervals"):
    return [tuple(each.values()) for each in epireel.open(path).select(episodes=episode_id).catalog[column][0].as_py()]


def test_outcomes_move_on_through_the_filter_and_undo_comes_back(page, viewer, path):
    page.goto(f"{viewer.url}#outcome=none&descending=on")
    wait_for_list(page, [D, C, A])
    assert number_of(seen(page.locator("#list img").first)) in range(ROWS)
    press(page, "j", "Enter")
    arrive(page, D)
    press(page, "2")
    arrive(page, C)
    wait_for_text(page, "#said", f"{D}: Saved: outcome failure.")
    answer(page, "0", HOSTILE)
    arrive(page, A)
    wait_for_text(page, "button[data-outcome]", ["1success", "2failure", f"3{HOSTILE}"])
    press(page, "3")
    expect(page, "#said").to_contain_text("This is the last episode")
    assert outcomes(path) == [HOSTILE, "success", HOSTILE, "failure"]
    assert page.locator("img, [onerror]").count() == 0
    press(page, "u")
    wait_for_text(page, "#said", f"Undone: outcome {HOSTILE}.")
    press(page, "u")
    arrive(page, C)
    assert outcomes(path) == [None, "success", None, "failure"]
    press(page, "l")
    wait_for_list(page, [C, A])


def test_rows_are_marked_named_and_cleared_and_the_episode_excluded(page, viewer, path):
    visit(page, viewer, B)
    answer(page, "g", "12")
    press(page, "i", "Shift+ArrowRight", "ArrowLeft", "o", "End")
    answer(page, "b", HOSTILE)
    press(page, "Home", "i", "ArrowRight", "ArrowRight")  # while that is being saved
    answer(page, "t", "reach 1 box")  # its letters are keys too
    press(page, "x")
    wait_for_text(page, "#facts .tags", "excluded")
    wait_for_text(page, ".timeline .name", ["segments", "span reach 1 box", HOSTILE])
    assert (spans(path, B), spans(path, B, "spans")) == ([(12, 22, HOSTILE)], [(0, 3, "reach 1 box")])
    assert epireel.open(path).catalog["excluded"].to_pylist() == [False, True, False, False]
    wait_for_text(page, "#span", "reach 1 box")
    assert numbers(page, "#frames") == [2, 2]
    press(page, "i", "Shift+ArrowRight", "ArrowRight", "c", "x")
    wait_for_text(page, "#said", "Saved: included.")
    assert (spans(path, B), spans(path, B, "spans")) == ([(14, 22, HOSTILE)], [(0, 3, "reach 1 box")])
    press(page, "c")
    wait_for_text(page, "#said", "Rows 13:14 have no mark.")
    press(page, "Home", "ArrowRight", "ArrowRight", "i", "End", "C")
    wait_for_text(page, "#said", "Saved: rows 2:60 without a text.")
    assert (spans(path, B), spans(path, B, "spans")) == ([(14, 22, HOSTILE)], [(0, 2, "reach 1 box")])
    press(page, "x", "n")
    arrive(page, C)
    wait_for_text(page, "#said", f"{B}: Saved: excluded.")
    assert outcomes(path)[1] == "success"


def test_a_key_keeps_its_outcome_and_the_later_tab_wins(page, viewer, path):
    visit(page, viewer, A)
    for typed, then in (("timeout", B), ("dropped", C)):
        answer(page, "0", typed)
        arrive(page, then)
    epireel.label(path, episodes=A, outcome="aborted")  # so that no episode has "timeout"
    press(page, "3")
    arrive(page, D)
    assert outcomes(path) == ["aborted", "dropped", "timeout", None]
    wait_for_text(page, "button[data-outcome]", ["1success", "2failure", "3timeout", "4dropped", "5aborted"])
    visit(other := page.context.new_page(), viewer, D)
    for tab, key, outcome in ((page, "1", "success"), (other, "2", "failure"), (page, "1", "success")):
        with tab.expect_response("**/edits"):
            press(tab, key)
        expect(tab, "#said").to_contain_text("This is the last episode")
        assert outcomes(path)[3] == outcome


def test_what_is_typed_for_a_question_never_runs_as_commands(page, viewer, path):
    visit(page, viewer, C, 5)
    press(page, "b")
    page.locator("#facts").click()
    page.keyboard.type("1 box\n")
    wait_for_text(page, "#said", "Saved: rows 5:6 bad for 1 box.")
    with (path / "epireel.lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # the next episode cannot open yet
        page.keyboard.type("2bblu")
        expect(page, "#remarks").to_contain_text("ignored")
        page.evaluate("kept.set('ignores until', Date.now() + 600_000)")  # however long the next page takes
    arrive(page, D)
    page.keyboard.type("x1\n")
    answer(page, "t", "after")
    wait_for_text(page, "#said", "Saved: rows 0:1 labelled after.")
    assert (outcomes(path)[2:], spans(path, C), spans(path, D)) == (["failure", None], [(5, 6, "1 box")], [])
    assert not any(epireel.open(path).catalog["excluded"].to_pylist())


def test_undo_names_its_edit_stops_at_the_tabs_first_and_is_redone(page, viewer, path):
    def labels():
        row = epireel.open(path).select(episodes=C).catalog.to_pylist()[0]
        return row["task"], row.get("score"), row["excluded"]

    epireel.label(path, episodes=C, exclude=True)
    visit(page, viewer, C)
    press(page, "T", "End")
    page.keyboard.type(" to 3\n")
    answer(page, "e", "score")
    expect(page, "#asking label").to_contain_text("That has no =")
    page.keyboard.type("score = 4\n")
    wait_for_text(page, "#undo span", "Undo: score 4")
    assert labels() == ("count to 3", 4, True)
    press(page, "n")
    arrive(page, D)
    answer(page, "b", "slip")
    wait_for_text(page, "#undo span", "Undo: rows 0:1 bad for slip")
    epireel.label(path, episodes=D, outcome="failure")
    press(page, "u")
    expect(page, "#remarks").to_contain_text("Not undone: rows 0:1 bad for slip.")
    wait_for_text(page, "#undo span", "Undo: score 4 in run_c")
    press(page, "u")
    arrive(page, C)
    press(page, "u", "u", "u")
    wait_for_text(page, "#said", "This tab has no edit to undo.")
    assert (labels(), outcomes(path)[3], spans(path, D)) == (("count", None, True), "failure", [(0, 1, "slip")])
    wait_for_text(page, "#redo span", "Redo: task count to 3")
    press(page, "U", "U")
    wait_for_text(page, "#said", "Redone: score 4.")
    assert labels() == ("count to 3", 4, True)
    answer(page, "e", "score=")
    wait_for_text(page, "#said", "Saved: score removed.")
    assert labels() == ("count to 3", None, True)


@pytest.mark.parametrize("kind", ["viewer", "report"])
def test_all_open_findings_of_the_store_are_reached_by_keyboard(page, tmp_path, kind):
    dark = {A: [(10, 25), (35, 50)], B: [], C: [(20, 40)], D: []}
    with epireel.writer(path := tmp_path / "store", progress=False) as writer:
        for number, (name, ranges) in enumerate(dark.items()):
            pictures = camera(state := wandering(number, ROWS, is_steady=True))
            for start, stop in ranges:
                pictures[start:stop] = 0
            writer.add(name, fps=30, state=state, streams={"front": pictures})
    command("check", path, status=1)

    def go(key, episode_id, start, stop):
        press(page, key)
        arrive(page, episode_id, start)
        wait_for_text(page, ".finding.is-chosen .where", f"black:front {start}:{stop}")

    with viewing(path) as viewer:
        if kind == "report":
            command("report", path, "--out", tmp_path / "out", "--workers", 1)
        page.goto((viewer.url if kind == "viewer" else (tmp_path / "out/index.html").as_uri()) + "#findings=black")
        wait_for_list(page, [A, C])
        for step in (("f", A, 10, 25), ("f", A, 35, 50), ("f", C, 20, 40), ("F", A, 35, 50)):
            go(*step)
        if kind == "viewer":
            press(page, "a")
        go("f", C, 20, 40)
        press(page, "f")
        wait_for_text(page, "#no-finding", "The list has no further open finding.")
    assert spans(path, A) == ([(35, 50, "black:front")] if kind == "viewer" else [])


def test_a_finding_is_accepted_and_another_dismissed(page, viewer, path):
    command("check", path, "--episodes", A, status=1)
    visit(page, viewer, A)

    def choose(rows):
        for _ in page.locator(".finding").all():
            press(page, "f")
            if page.locator("#chosen").inner_text() == f"black:wrist, rows {rows}":
                return
        raise AssertionError(page.locator("#findings").inner_text())

    choose("20:30")
    wait_for_text(page, "#row", "row 20")
    press(page, "a")
    wait_for_text(page, "#verdict", "bad: black:wrist")
    choose("45:55")
    press(page, "d")
    wait_for_text(page, "#said", "Saved: black dismissed in rows 45:55.")
    assert "black" not in "".join(page.locator(".finding").all_inner_texts())
    command("check", path, "--episodes", A, "--mark")
    assert {each[:2] for each in spans(path, A) if each[2] == "black:wrist"} == {(20, 30)}


def test_a_shift_is_tried_by_eye_applied_and_undone(page, viewer, path):
    captions = "#frames figcaption output"
    visit(page, viewer, C, 10)
    press(page, "s", "s", "s", ".", ".", ".", ".", ",")
    wait_for_text(page, captions, ["frame 10", "frame 13 (+3)"])
    assert numbers(page, "#frames") == [10, 13]
    assert number_of(epireel.open(path)[C]["wrist"][10]) == 10
    answer(page, "b", "x,s")
    expect(page, "#said").to_contain_text("cancel the shift")
    press(page, "Enter")
    wait_for_text(page, "#said", "Saved: wrist shifted to +3.")
    wait_for_text(page, captions, ["frame 10", "frame 13"])
    assert numbers(page, "#frames") == [10, 13]
    assert number_of(epireel.open(path)[C]["wrist"][10]) == 13
    press(page, "u")
    wait_for_text(page, captions, ["frame 10", "frame 10"])
    assert numbers(page, "#frames") == [10, 10]
    epireel.shift(path, "front", -4, episodes=C, progress=False)  # under the open page
    press(page, "Shift+ArrowRight", "Shift+ArrowRight")
    wait_for_text(page, captions, ["frame 26", "frame 30"])
    assert numbers(page, "#frames") == [26, 30]


def test_it_plays_and_shows_a_row_at_full_size(page, viewer):
    visit(page, viewer, D, 40)
    press(page, " ")
    wait_for_text(page, "#row", "row 59")
    press(page, "?")
    expect(page, "#help:visible").to_contain_text("at full size")
    press(page, "Escape", "z", "z", "ArrowLeft")
    expect(page, "#help").to_be_hidden()
    wait_for_text(page, "#full-size figcaption", "wristframe 58")
    canvas = page.locator("#full-size canvas")
    drawn = canvas.evaluate("canvas => [...canvas.getContext('2d').getImageData(0, 0, 128, 96).data]")
    assert np.array_equal(np.reshape(drawn, (*SIZE, 4))[..., :3], numbered(58, 1, SIZE))
    assert canvas.bounding_box()["width"] > page.locator("#frames canvas").last.bounding_box()["width"] > SIZE[1]


def test_a_failure_to_save_is_shown_until_it_is_saved(page, viewer, path):
    visit(page, viewer, C)
    (path / "epireel.lock").unlink()
    (path / "epireel.lock").mkdir()
    press(page, "1")
    expect(page, "#unsaved").to_contain_text("Not saved: the outcome success. Cannot write store/epireel.lock")
    (path / "epireel.lock").rmdir()
    press(page, "x")
    wait_for_text(page, "#said", "Saved: excluded.")
    expect(page, "#unsaved").to_be_visible()
    assert outcomes(path)[2] is None
    press(page, "r")
    arrive(page, D)
    assert outcomes(path)[2] == "success"
    viewer.process.terminate()
    viewer.process.wait()
    press(page, "x")
    expect(page, "#unsaved").to_contain_text("Not saved: excluding. The viewer does not answer.")
    press(page, "w")
    expect(page, "#unsaved").to_be_hidden()


def test_a_retry_saves_the_edits_that_failed_after_an_outcome(page, viewer, path):
    visit(page, viewer, C)
    (path / "epireel.lock").unlink()
    (path / "epireel.lock").mkdir()
    for key, what in (("1", "the outcome success"), ("x", "excluding")):
        press(page, key)
        expect(page, "#unsaved").to_contain_text(f"Not saved: {what}.")
    (path / "epireel.lock").rmdir()
    press(page, "r")
    expect(page, "#said").to_contain_text("Saved")
    wait_for_text(page, "#undo span", "Undo: excluded")
    assert (outcomes(path)[2], epireel.open(path).catalog["excluded"][2].as_py()) == ("success", True)


def test_keys_that_come_before_the_page_has_changed_neither_edit_it_nor_leave_early(page, viewer, path):
    dialogs = []
    page.on("dialog", lambda dialog: (dialogs.append(dialog.type), dialog.dismiss()))
    visit(page, viewer, B)
    page.wait_for_selector("#next[href]")
    for keys, then, said in (("2n", C, f"{B}: Saved: outcome failure."), ("u1", B, "Undone: outcome failure.")):
        with (path / "epireel.lock").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            press(page, *keys)
            expect(page, "#said").to_contain_text("Still saving")
        assert dialogs == []
        arrive(page, then)
        wait_for_text(page, "#said", said)
    assert outcomes(path) == [None, "success", None, None]


def test_a_retry_does_not_mark_rows_whose_frames_have_moved(page, viewer, path):
    visit(page, viewer, C, 7)
    page.wait_for_selector("#frames figcaption output:not(:empty)")
    epireel.shift(path, "front", 4, episodes=C, progress=False)
    answer(page, "b", "blur")
    expect(page, "#unsaved").to_contain_text("Choose them again")
    with page.expect_response("**/edits") as retried:
        press(page, "r")
    assert retried.value.status == 409 and "blur" not in str(spans(path, C))


def test_an_edit_that_waits_behind_an_undo_of_another_episode_is_dropped(page, viewer, path):
    visit(page, viewer, C)
    press(page, "2")
    arrive(page, D)
    press(page, "x")
    wait_for_text(page, "#said", "Saved: excluded.")
    with (path / "epireel.lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        press(page, "u", "u", "1")
    arrive(page, C)
    expect(page, "#remarks").to_contain_text("Ignored, because the page was changing: the outcome success.")
    assert outcomes(path) == [None, "success", None, None]


def test_a_finding_that_an_undo_opens_again_is_the_next(page, viewer, path):
    command("check", path, "--episodes", A, status=1)
    page.goto(viewer.page(A, "#findings=black"))
    arrive(page, A)
    press(page, "f", "d")
    wait_for_text(page, "#said", "Saved: black dismissed in rows 20:30.")
    press(page, "u")
    expect(page, "#said").to_contain_text("Undone")
    for rows in ("20:30", "45:55"):
        press(page, "f")
        wait_for_text(page, "#chosen", f"black:wrist, rows {rows}")


def test_two_tabs_and_a_convert_lose_nothing(page, viewer, path, tmp_path):
    other = page.context.new_page()
    for tab, row in ((page, 5), (other, 9)):
        visit(tab, viewer, C, row)
    with (path / "epireel.lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # as a convert does
        answer(page, "b", "first")
        answer(other, "b", "second")
        expect(other, "#said").to_contain_text("another run writes to the store")
        press(other, "ArrowRight")
        wait_for_text(other, "#row", "row 10")
    ph2d_file(tmp_path / "in")
    converted(tmp_path / "in", path)
    wait_for_text(other, ".timeline .name", ["segments", "first", "second"])
    assert spans(path, C) == [(5, 6, "first"), (9, 10, "second")]
    expect(page, "#said").to_contain_text("Saved")
    press(page, "u")
    expect(page, "#remarks").to_contain_text("Not undone: rows 5:6 bad for first. A later change is in the way")
    assert len(spans(path, C)) == 2
    press(page, "l")
    wait_for_list(page, [*IDS, "ph2d/001-grasp/processed_episode_0"])


def test_saved_actions_are_drawn_over_the_recorded_ones_and_read_only_offers_no_edit(page, path, tmp_path):
    def policy(connection, request, recorder):
        return pack({"actions": np.float32(request["state"] + np.arange(1, 11)[:, None] * [1, -1] + [0, 7])})

    with prefix_server(policy) as server:
        flags = ["--episodes", C, "--stride", 10, "--save", tmp_path / "replies.parquet"]
        command("replay", path, "--uri", server.uri, *flags)
    with viewing(path, "--replies", tmp_path / "replies.parquet", "--read-only") as viewer:
        page.goto(viewer.url)
        wait_for_text(page, "#replied summary", "Saved replies for 1 episode")
        visit(page, viewer, C, 23)
        # the mean error; then each value's state, recorded action and reply
        wait_for_text(page, "#replies output", ["2.5", "23", "24", "24", "-23", "-22", "-17"])
        press(page, "1", "x", "n")
        arrive(page, D)
        expect(page, "#replies p").to_contain_text("no replies")
        assert page.locator("#tools, [data-action]").count() == 0
    assert outcomes(path) == [None, "success", None, None]


def test_it_fits_a_phone_and_buttons_do_what_keys_do(browser, viewer, path):
    command("check", path, status=1)
    with watched_page(browser, **PHONE) as page:
        visit(page, viewer, A)
        page.locator(".finding", has_text="black:wrist 45:55").get_by_role("button", name="Mark bad").tap()
        wait_for_text(page, "#said", "Saved: rows 45:55 bad for black:wrist.")
        page.get_by_role("button", name="Shift").tap()
        assert misfits(page) == []
        page.goto(f"{viewer.url}lags.html")
        expect(page, "#lags").to_contain_text("front against state")
        assert misfits(page) == []


def test_a_store_on_s3_is_viewed_and_edited(page, written, tmp_path, monkeypatch):
    with objectstore.s3_server(tmp_path / "s3") as port:
        for name, value in objectstore.environment(port).items():
            monkeypatch.setenv(name, value)
        objectstore.client(port).put(str(written), f"{objectstore.BUCKET}/store", recursive=True)
        with viewing(url := f"s3://{objectstore.BUCKET}/store") as viewer:
            visit(page, viewer, C, 33)
            assert numbers(page, "#frames") == [33, 33]
            press(page, "2")
            arrive(page, D)
        assert outcomes(url) == [None, "success", "failure", None]


@pytest.mark.skipif(not FIREFOX, reason="Firefox is not installed")
def test_the_viewer_and_the_report_work_in_firefox(viewer, path, tmp_path):
    wrist = "#frames [data-stream=wrist]"
    with firefox(tmp_path / "profile") as tab:
        tab.goto(f"{viewer.url}#outcome=none&descending=on")
        tab.wait_for_text("#list .open", D)
        tab.press("j", "Enter")
        tab.wait_for_text("#row", "row 0")
        tab.press("g", *"17", "Enter", "i", "ArrowRight", "b", *"slip", "Enter")
        tab.wait_for_text("#verdict", "bad: slip")
        tab.press(*"sss..", "Enter")
        tab.wait_for_text("#said", "Saved: wrist shifted to +2.")
        tab.wait_for_text(f"{wrist} output", "frame 20")
        assert number_of(tab.seen(f"{wrist} canvas")) == 20
        tab.press("2")
        tab.wait_for_text("#said", f"{D}: Saved: outcome failure.")
        assert (tab.text("h1"), outcomes(path)[3]) == (C, "failure") and (17, 19, "slip") in spans(path, D)
        command("report", path, "--out", tmp_path / "report", "--episodes", D)
        with web_folder(tmp_path / "report") as url:
            for root in (url, (tmp_path / "report").as_uri()):
                tab.goto(f"{root}/episodes/{record_key(D)}.html#row=41")
                for row in (41, 40):
                    tab.wait_for_text("#row", f"row {row}")
                    assert (tab.text("#no-pictures"), number_of(tab.seen(f"{wrist} canvas"))) == ("", row + 2)
                    tab.press("ArrowLeft")
