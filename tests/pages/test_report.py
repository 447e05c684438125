"""`epireel report`, and its pages in a real browser."""

import os
import shutil

import numpy as np
import pyarrow as pa
import pytest

import epireel
from epireel.pages.listing import listing_script
from epireel.pages.report import PageJob
from epireel.schema.layout import record_key
from support.browsers import (
    HOSTILE,
    PHONE,
    chart,
    expect,
    misfits,
    numbers,
    open_tab,
    readings,
    seen,
    wait_for_list,
    wait_for_text,
    watched_page,
)
from support.commands import command, converted, files_of
from support.recordings import NEW, OLD, karma_episode, number_of, numbered, ph2d_file, react_task, tag_of
from support.rig import camera, later, wandering, write
from support.servers import web_folder
from support.sparse import sparse_store

REACT, UNSHIFTED = f"react/motherboard/{OLD}/episode_000", f"react/motherboard/{NEW}/episode_001"
KARMA = "karma/20260602/episode_101500_0a1b2c3d"
GRASP, POUR = "ph2d/001-grasp/processed_episode_0", "ph2d/002-pour/processed_episode_3"


def reported(store, out, *arguments):
    command("report", store, "--out", out, "--workers", 1, *arguments)
    return out


def page_of(report, episode_id):
    return report / "episodes" / f"{record_key(episode_id)}.html"


@pytest.fixture(scope="module")
def report(store_path, tmp_path_factory):
    """Moved after it was written, to a name that a URL must escape."""
    folder = tmp_path_factory.mktemp("report")
    command("report", store_path, "--out", folder / "first", "--workers", 2)
    return (folder / "first").rename(folder / "the report #1")


@pytest.fixture
def page(browser):
    with watched_page(browser) as opened:
        yield opened


def visit(page, report, episode_id, row=0):
    page.goto(f"{page_of(report, episode_id).as_uri()}#row={row}")
    wait_for_text(page, "#row", f"row {row}")


def scrub(page, row):
    page.locator("#scrubber").fill(str(row))
    wait_for_text(page, "#row", f"row {row}")


def listed(page):
    return page.locator("#list .open").all_inner_texts()


def cells(page, table, first):
    (line := page.locator(f"{table} tbody tr", has=page.get_by_text(first, exact=True))).wait_for()
    return [text.strip() for text in line.locator("td").all_inner_texts()]


def kinds(report):
    """Of each file of an episode, its key and its suffix."""
    return sorted((path.name.partition(".")[0], path.suffix[1:]) for path in (report / "episodes").iterdir())


def rewritten(store, out, *arguments):
    """The same of the files that a further run writes."""
    for path in (out / "episodes").iterdir():
        os.utime(path, (1, 1))
    reported(store, out, *arguments)
    paths = [path for path in (out / "episodes").iterdir() if path.stat().st_mtime > 1]
    return sorted((path.name.partition(".")[0], path.suffix[1:]) for path in paths)


def counting_store(path, rows, cameras=("front", "wrist")):
    """One episode, whose cameras and whose state say the row."""
    with epireel.writer(path, progress=False) as writer:
        streams = {name: (numbered(row) for row in range(rows)) for name in cameras}
        writer.add("test/counting", fps=30, streams=streams, state=np.arange(float(rows))[:, None])
    return path


def test_a_report_replaces_an_earlier_one_and_names_no_path(store_path, tmp_path):
    out = tmp_path / "a" / "report"
    assert f"Open {out / 'index.html'}" in command("report", store_path, "--out", out, "--episodes", GRASP)
    (out / ".DS_Store").write_text("")
    files = files_of(reported(store_path, out, "--episodes", POUR))
    assert kinds(out) == [(record_key(POUR), suffix) for suffix in ("html", "jpg", "mp4")]
    assert not any(str(store_path.parent).encode() in content for content in files.values())


def test_a_further_run_remakes_only_what_changed(own_store, tmp_path):
    out, some, key = tmp_path / "out", ["--where", "source=ph2d"], record_key(POUR)
    reported(own_store, out, *some)
    assert rewritten(own_store, out, *some) == []
    epireel.label(own_store, episodes=POUR, bad=(1, 3), reason="blur", fields={"operator": "A"})
    assert rewritten(own_store, out, *some) == [(key, "html")]
    epireel.shift(own_store, "image_left", 2, episodes=POUR, progress=False)
    assert rewritten(own_store, out, *some) == [(key, "html"), (key, "jpg"), (key, "mp4")]
    next(out.glob(f"episodes/{key}.*.mp4")).unlink()
    (out / "episodes" / f"{key}.html.tmp").write_text("of a run that was killed")
    assert rewritten(own_store, out, *some) == [(key, "html"), (key, "jpg"), (key, "mp4")]
    (out / "stamps.json").write_text("{")
    assert rewritten(own_store, out, *some) == [(record_key(GRASP), "html"), (key, "html")]
    assert files_of(out) == files_of(reported(own_store, tmp_path / "fresh", *some))


def test_a_check_brings_its_findings_into_an_earlier_report(tmp_path):
    pictures = camera(state := wandering(1, 60, is_steady=True))
    pictures[20:40] = 0
    out = reported(
        store := write(tmp_path / "store", {"lab/dark": {"state": state, "streams": {"front": pictures}}}),
        tmp_path / "out",
    )
    assert "found black" not in page_of(out, "lab/dark").read_text()
    command("check", store, status=1)
    assert rewritten(store, out) == [(record_key("lab/dark"), "html")]
    assert "found black" in page_of(out, "lab/dark").read_text()


def test_a_run_that_is_cut_off_keeps_what_it_finished(store_path, tmp_path, monkeypatch):
    execute = PageJob.execute

    def interrupted(job):
        if job.id == POUR:
            raise KeyboardInterrupt
        return execute(job)

    with monkeypatch.context() as patch:
        patch.setattr(PageJob, "execute", interrupted)
        command("report", store_path, "--out", tmp_path, "--where", "source=ph2d", "--workers", 1, status=130)
    assert {key for key, _ in rewritten(store_path, tmp_path, "--where", "source=ph2d")} == {record_key(POUR)}


def test_a_report_of_the_first_release_is_replaced(store_path, tmp_path):
    (tmp_path / "episodes").mkdir()
    for name in ("epireel-report.txt", "episode.js", "index.html", f"episodes/{record_key(POUR)}.mp4"):
        (tmp_path / name).write_text("old")
    assert b"old" not in files_of(reported(store_path, tmp_path, "--episodes", POUR)).values()


@pytest.mark.parametrize(
    ("has_report", "stranger"),
    [(False, "notes.txt"), (False, "index.html"), (True, "notes.txt"), (True, "episodes/mine.mp4")],
)
def test_a_folder_with_other_things_is_refused_and_left_alone(store_path, tmp_path, has_report, stranger):
    if has_report:
        reported(store_path, tmp_path, "--episodes", POUR)
    (tmp_path / stranger).write_text("mine")
    before = files_of(tmp_path)
    assert f" {stranger}," in command("report", store_path, "--out", tmp_path, status=2)
    assert files_of(tmp_path) == before


def test_a_file_or_a_url_is_refused_as_out(store_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_text("mine")
    assert "is a file" in command("report", store_path, "--out", "file", status=2)
    assert "a folder on this machine" in command("report", store_path, "--out", "s3://bucket/report", status=2)
    assert os.listdir(tmp_path) == ["file"]


@pytest.fixture(params=["chunk", "table", "record"])
def damaged_report(own_store, tmp_path, request):
    row = (episode := epireel.open(own_store)[GRASP]).row
    path = own_store / (episode.record.chunk_path("image_right", 0) if request.param == "chunk" else row[request.param])
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 0xFF
    path.write_bytes(content)
    return tmp_path / "out", command(
        "report", own_store, "--out", tmp_path / "out", "--where", "source=ph2d", "--workers", 1, status=1
    )


def test_a_damaged_episode_is_named_and_costs_no_other(damaged_report):
    out, output = damaged_report
    assert "1 episode could not be read" in output
    assert f"  {GRASP}" in output
    assert "--repair" in page_of(out, GRASP).read_text()
    assert (record_key(POUR), "mp4") in kinds(out)
    assert str(out.parent) in output
    assert not any(str(out.parent).encode() in content for content in files_of(out).values())


@pytest.mark.heavy
def test_the_overview_shows_a_damaged_episode_as_such(page, damaged_report):
    page.goto((damaged_report[0] / "index.html").as_uri())
    assert cells(page, "#list", GRASP)[0] == "damaged"
    page.get_by_role("link", name=GRASP).click()
    page.locator("#next[href]").click()
    wait_for_text(page, "h1", POUR)


@pytest.mark.heavy
def test_every_way_between_pages_keeps_the_filter_and_the_order(page, report):
    page.goto((report / "index.html").as_uri())
    page.get_by_label("with bad rows").check()
    page.get_by_label("source").select_option("react")
    page.get_by_role("button", name="episode").click()
    assert listed(page) == [UNSHIFTED, REACT]
    page.get_by_role("link", name=UNSHIFTED).click()
    wait_for_text(page, "#place", "1 of 2")
    places = [page.locator(name).bounding_box() for name in ("#previous", "#next")]
    expect(page, "#previous").to_be_disabled()
    page.locator("#next").click()
    wait_for_text(page, "#place", "2 of 2")
    wait_for_text(page, "h1", REACT)
    expect(page, "#next").to_be_disabled()
    assert [page.locator(name).bounding_box() for name in ("#previous", "#next")] == places
    page.get_by_role("link", name="All episodes").click()
    wait_for_list(page, [UNSHIFTED, REACT])
    page.go_back()
    wait_for_text(page, "#place", "2 of 2")
    page.keyboard.press("p")
    wait_for_text(page, "h1", UNSHIFTED)


@pytest.mark.heavy
def test_an_address_pasted_into_an_open_overview_is_followed(page, report):
    page.goto(index := (report / "index.html").as_uri())
    page.get_by_label("Filter").fill("karma")
    page.goto(f"{index}#outcome=success&sort=seconds&descending=on")
    wait_for_list(page, [GRASP, POUR])
    assert [page.get_by_label(name).input_value() for name in ("Filter", "outcome")] == ["", "success"]
    page.goto(f"{index}#outcome=unheard+of&sort=nonsense&page=-3")
    wait_for_text(page, "#count", "No episode matches")
    assert page.get_by_label("outcome").input_value() == "unheard of"


@pytest.mark.heavy
def test_the_address_follows_the_row_and_the_view_and_back_agrees_with_it(page, report):
    visit(page, report, REACT)
    open_tab(page, "Tactile")
    page.get_by_label("View").focus()
    page.get_by_label("View").select_option("view_middle")
    scrub(page, 40)
    page.get_by_label("View").focus()
    page.keyboard.press("ArrowRight")
    page.wait_for_url("**#*row=41*")
    page.get_by_role("link", name="All episodes").click()
    expect(page, "#list .open").to_have_count(6)
    page.go_back()
    wait_for_text(page, "#row", "row 41")
    assert [page.locator(name).input_value() for name in ("#scrubber", "#view")] == ["41", "view_middle"]
    picture = seen(page.locator("#shift canvas").first)
    assert (number_of(picture), tag_of(picture)) == (41, 1)


@pytest.mark.heavy
def test_pictures_follow_the_row_on_a_server_without_ranges_and_after_a_new_report(page, tmp_path):
    out = reported(store := counting_store(tmp_path / "store", 60), tmp_path / "out")
    for path in out.rglob("*"):
        os.utime(path, (1e9, 1e9))  # a browser keeps old files for long, without asking
    with web_folder(out) as url:
        page.goto(f"{url}/index.html")
        page.get_by_role("link", name="test/counting").click()
        wait_for_text(page, "#row", "row 0")
        for row in (37, 5):
            scrub(page, row)
            assert numbers(page, "#frames") == [row, row]
        page.wait_for_url("**#row=5")
        epireel.shift(store, "wrist", 9, progress=False)
        reported(store, out)
        page.reload()
        wait_for_text(page, "#frames figcaption output", ["frame 5", "frame 14"])
        assert numbers(page, "#frames") == [5, 14]
        epireel.label(store, task="count")
        reported(store, out)
        page.get_by_role("link", name="All episodes").click()
        page.get_by_role("link", name="test/counting").click()
        expect(page, "#facts").to_contain_text("taskcount")


@pytest.mark.heavy
def test_a_page_says_that_its_video_loads_or_is_missing(page, store_path, tmp_path):
    out, held = reported(store_path, tmp_path, "--episodes", POUR), []
    with web_folder(out) as url:
        page.route("**/*.mp4", lambda route: held.append(route))
        page.goto(f"{url}/episodes/{record_key(POUR)}.html#row=3")
        wait_for_text(page, "#loading:visible", "Loading row 3…")
        wait_for_text(page, "#frames .absent:visible", ["Loading…"] * 2)
        (video,) = out.glob("episodes/*.mp4")
        video.unlink()
        held[0].continue_()
        expect(page, "#no-pictures").to_contain_text(f"The video {video.name} is missing.")
    page.unroute_all()
    visit(page, out, POUR, 4)
    expect(page, "#no-pictures").to_contain_text("is missing or damaged")
    assert page.locator("#frames figcaption output").all_inner_texts() == ["", ""]


@pytest.fixture(scope="module")
def edited_report(store_path, tmp_path_factory):
    store = shutil.copytree(store_path, tmp_path_factory.mktemp("edited") / "store")
    epireel.label(
        store, episodes=REACT, bad=[(n, n + 2) for n in range(0, 60, 10)], reason="the left hand hides the gel"
    )
    epireel.label(store, episodes=REACT, span=[(10, 50), (50, 90)], text=["reach", "press the connector home"])
    epireel.add_column(store, "reward", lambda episode: np.arange(len(episode)) / 4, episodes=REACT, progress=False)
    epireel.label(store, episodes=GRASP, exclude=True, fields={"operator": HOSTILE, "score": 2})
    epireel.label(store, episodes=POUR, fields={"operator": "B", "score": 10})
    return reported(store, store.with_name("report"), "--episodes", REACT, "--episodes", "ph2d/*")


@pytest.mark.heavy
def test_spans_and_derived_columns_show_on_the_page(page, edited_report):
    visit(page, edited_report, REACT, 50)
    assert page.locator(".timeline .name").all_inner_texts()[1:3] == ["span reach", "span press the connector home"]
    assert page.locator("#span").inner_text() == "press the connector home"
    assert readings(page, "reward", "reward") == ["12.5"]
    for title in ("reward", "state: left"):
        picture = seen(chart(page, title).locator(".track")).astype(int)
        red, _, blue = picture[-2, [picture.shape[1] * row // 300 for row in (5, 35, 75, 150)]].T
        assert (blue - red > 100).tolist() == [False, True, True, False]
        assert (picture[len(picture) * 3 // 4, :, 2] - picture[len(picture) * 3 // 4, :, 0] > 100).mean() < 0.1
    scrub(page, 90)
    expect(page, "#span").to_be_hidden()


@pytest.mark.heavy
def test_a_lags_curve_peaks_over_its_number_and_a_finding_has_a_lane_over_its_rows(page, tmp_path):
    pictures = camera(later(state := wandering(3, 600), 9))
    pictures[300:330] = 0
    store = write(tmp_path / "store", {"lab/late": {"state": state, "streams": {"front": pictures}}})
    command("check", store, status=1)
    page.goto((reported(store, tmp_path / "out") / "index.html").as_uri())
    figure = page.locator("#lags figure", has_text="front against state")
    assert "over the limit" in figure.inner_text()
    picture = seen(figure.locator("svg")).astype(int)
    down, across = np.nonzero(picture[..., 0] - picture[..., 2] > 90)
    assert across[down == down.min()].mean() / picture.shape[1] * 90 - 45 == pytest.approx(9, abs=1.5)
    visit(page, tmp_path / "out", "lab/late")
    lane = seen(page.locator('[title="found black:front"] + .track'))[5].astype(int)
    rows = np.flatnonzero(lane[:, 0] - lane[:, 1] > 90) / len(lane) * 600
    assert [rows[0], rows[-1]] == pytest.approx([300, 330], abs=2)


@pytest.mark.heavy
@pytest.mark.parametrize("screen", [{}, PHONE], ids=["desktop", "phone"])
def test_nothing_is_cut_off_or_broken(browser, edited_report, screen):
    with watched_page(browser, **screen) as page:
        visit(page, edited_report, REACT, 10)
        assert misfits(page) == []
        page.goto((edited_report / "index.html").as_uri())
        expect(page, "#list .open").to_have_count(3)
        assert misfits(page) == []


@pytest.mark.heavy
def test_a_finger_scrolls_over_a_plot_and_moves_the_row_only_by_a_tap_or_sideways(browser, report):
    with watched_page(browser, **PHONE) as page:
        visit(page, report, REACT, 7)
        session, plot = page.context.new_cdp_session(page), page.locator("#values .track").first

        def swipe(across, down):
            plot.evaluate("plot => plot.scrollIntoView({block: 'center'})")
            box, before = plot.bounding_box(), page.evaluate("scrollY")
            for step, kind in enumerate(["touchStart", *["touchMove"] * 10]):
                x = box["x"] + box["width"] * (100.5 + across * step / 10) / 300
                points = [{"x": x, "y": box["y"] + 50 + down * step / 10}]
                session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
            moved = page.evaluate("scrollY") - before
            session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
            return moved

        swipe(0, 0)
        wait_for_text(page, "#row", "row 100")
        swipe(100, 0)
        wait_for_text(page, "#row", "row 200")
        assert swipe(3, -150) > 50
        assert page.locator("#scrubber").input_value() == "200"


@pytest.mark.heavy
def test_the_overview_draws_only_a_page_of_ten_thousand(page, report, store, tmp_path):
    out, order = shutil.copytree(report, tmp_path / "many"), np.arange(10_000)
    ids = [f"many/episode_{number}" for number in order]
    changes = {"id": ids, "frames": 100 + order * 7919 % 10_000, "fps": np.full(10_000, 30.0)}
    catalog = store.catalog.take(order % 6).drop_columns(list(changes))
    for name, values in changes.items():
        catalog = catalog.append_column(name, pa.array(values))
    (out / "episodes.js").write_bytes(listing_script(catalog, {}, [], {}))
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((out / "index.html").as_uri())
    wait_for_text(page, "#count", "1\N{EN DASH}50 of 10,000")
    assert listed(page) == ids[:50]
    assert len(requests) < 70
    assert page.locator("*").count() < 1500
    page.get_by_role("button", name="Next").click()
    assert listed(page) == ids[50:100]
    page.get_by_role("button", name="length").dblclick()
    assert listed(page) == [ids[number] for number in np.argsort(-changes["frames"])[:50]]
    page.get_by_label("Filter").fill("episode_9876")
    assert listed(page) == ["many/episode_9876"]


@pytest.mark.heavy
def test_one_scrubber_moves_frames_values_and_the_verdict(page, report):
    visit(page, report, REACT)
    for row, verdict in ((201, "bad: ot_loss_L"), (84, "good"), (85, "bad: intensity_spikes")):
        scrub(page, row)
        assert numbers(page, "#frames figure:not([data-stream^=depth])") == [row] * 3 + [row + 15] * 2
        assert page.locator("#verdict").inner_text() == verdict
        assert readings(page, "state: left", "x") == [str(row)]
        assert readings(page, "tactile_left", "intensity") == [str(row + 15)]
    wait_for_text(page, ".timeline .name", ["segments", "intensity_spikes", "ot_loss_L", "tactile_padding"])
    page.keyboard.press("ArrowRight")
    wait_for_text(page, "#row", "row 86")
    plot = page.locator("#values .track").first
    plot.click(position={"x": plot.bounding_box()["width"] * 150.5 / 300, "y": 20})
    wait_for_text(page, "#row", "row 150")
    scrub(page, 290)
    page.get_by_role("button", name="Play").click()
    wait_for_text(page, "#row", "row 299")
    wait_for_text(page, "#play", "Play")


@pytest.mark.heavy
def test_tactile_is_beside_view_before_and_after_the_shift(page, report):
    visit(page, report, REACT, 40)
    open_tab(page, "Tactile")
    assert "Shifted 15 frames by epireel" in page.locator("#shift").inner_text()
    assert numbers(page, "#shift") == [40, 40, 40, 40, 55, 55]
    page.get_by_label("View").select_option("view_right")
    scrub(page, 295)
    assert numbers(page, "#shift") == [295, 295, 295, 295, 299, 299]
    assert [tag_of(seen(canvas)) for canvas in page.locator("#shift canvas").all()] == [2, 3, 4] * 2
    for row, placeholders in ((14, 2), (15, 0)):
        scrub(page, row)
        assert page.locator("#shift .absent:visible").count() == placeholders
    open_tab(page, "Offsets")
    assert cells(page, "#offsets", "tactile_left")[1:4] == ["the table's", "501.7", "501.7"]  # 15 frames at 29.9 fps
    open_tab(page, "Decisions")
    assert cells(page, "#decisions", "tactile_shift.ours")[1] == "15"
    visit(page, report, UNSHIFTED, 9)
    open_tab(page, "Tactile")
    assert "Not shifted" in page.locator("#shift").inner_text()
    assert numbers(page, "#shift") == [9, 9, 9]


@pytest.mark.heavy
def test_a_producers_shift_is_undone_for_the_comparison(page, tmp_path):
    react_task(tmp_path / "in", {f"{OLD}/episode_000": (60, {})}, marker=True, corrected=True)
    converted(tmp_path / "in", tmp_path / "store")
    visit(page, reported(tmp_path / "store", tmp_path / "out"), REACT, 20)
    open_tab(page, "Tactile")
    assert "Shifted 15 frames by the producer" in page.locator("#shift").inner_text()
    assert numbers(page, "#shift") == [20, 20, 20, 20, 35, 35]


@pytest.mark.heavy
def test_each_cameras_offset_is_from_its_own_clock(page, report):
    row = 200
    frame = round((row / 29.6 - 0.003) * 30.1)
    visit(page, report, KARMA, row)
    assert numbers(page, "[data-stream=camera_left]") == [frame]
    open_tab(page, "Offsets")
    _, clock, offset, *_ = cells(page, "#offsets", "camera_left")
    assert clock == "its own"
    assert float(offset) == pytest.approx(1000 * (0.003 + frame / 30.1 - row / 29.6), abs=0.06)
    assert cells(page, "#offsets", "camera_top")[2:5] == ["0", "0.0", "0.0"]
    assert page.locator("#shift").count() == 0


# As on a busy machine: a seek is reported before its frame is there.
LATE_FRAMES = """
const real = Object.getOwnPropertyDescriptor(HTMLMediaElement.prototype, "currentTime");
Object.defineProperty(HTMLMediaElement.prototype, "currentTime", {
  get() { return this.asked; },
  set(time) {
    this.asked = time;
    setTimeout(() => this.dispatchEvent(new Event("seeked")));
    setTimeout(() => real.set.call(this, time), 300);
  },
});
"""


@pytest.mark.heavy
def test_a_row_is_not_shown_with_the_frame_from_before_the_seek(page, tmp_path):
    page.add_init_script(LATE_FRAMES)
    visit(page, reported(counting_store(tmp_path / "store", 60, ["front"]), tmp_path / "out"), "test/counting", 0)
    page.wait_for_timeout(500)
    for row in (40, 7):
        scrub(page, row)
        assert numbers(page, "#frames") == [row]


@pytest.mark.heavy
def test_a_long_episode_shows_every_row_with_its_own_reason(page, tmp_path):
    epireel.label(store := counting_store(tmp_path / "store", 3700, ["front"]), bad=(1002, 1003), reason="blink")
    visit(page, reported(store, tmp_path / "out"), "test/counting", 1003)
    for row in (1003, 1002, 1799, 1800, 3699, 1):
        scrub(page, row)
        assert numbers(page, "#frames") == [row]
        wait_for_text(page, ".legend output", str(row))
        assert page.locator("#verdict").inner_text() == ("bad: blink" if row == 1002 else "good")


@pytest.mark.heavy
def test_a_wide_state_is_drawn_as_lines_and_one_row_is_an_episode(page, tmp_path):
    state = np.arange(20, dtype=np.float32)[:, None] * np.arange(128, dtype=np.float32)
    ph2d_file(tmp_path / "in", datasets={"observation.state": state})
    ph2d_file(tmp_path / "in", "002-pour", 3, frames=1)
    converted(tmp_path / "in", tmp_path / "store")
    visit(page, out := reported(tmp_path / "store", tmp_path / "out"), GRASP, 3)
    assert readings(page, "right hand (rad)", "joint_5")[0] == str(3 * 125)
    visit(page, out, POUR)
    assert numbers(page, "#frames") == [0, 0]


@pytest.mark.heavy
def test_text_from_recordings_stays_text(page, tmp_path):
    karma_episode(tmp_path / "in", 'episode_1_<img src=x onerror="document.title=1">#?%', seconds=0.5)
    episode_id = converted(tmp_path / "in", tmp_path / "store", id_prefix="<b>", task=HOSTILE, outcome=HOSTILE)[0].id
    epireel.label(tmp_path / "store", bad=(0, 3), reason=HOSTILE)
    page.goto((reported(tmp_path / "store", tmp_path / "out") / "index.html").as_uri())
    page.get_by_label("outcome").select_option(HOSTILE)
    assert cells(page, "#list", episode_id)[1:5] == [episode_id, "karma", HOSTILE, HOSTILE]
    assert page.locator("[onerror]").count() == 0
    page.get_by_role("link", name=episode_id).click()
    wait_for_text(page, "#verdict", f"bad: {HOSTILE}")
    assert "<img" in episode_id
    assert page.title() == f"{episode_id} · epireel"
    assert page.locator("header dd").first.inner_text() == HOSTILE
    assert page.locator("img, [onerror]").count() == 0


@pytest.fixture(scope="module")
def sparse_report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sparse")
    return reported(sparse_store(folder), folder / "report")


def test_only_an_episode_with_a_camera_has_a_video_and_a_thumbnail(sparse_report):
    pages = [(record_key(name), "html") for name in ("test/neither", "test/no_camera")]
    assert kinds(sparse_report) == pages + [(record_key("test/no_state"), suffix) for suffix in ("html", "jpg", "mp4")]


@pytest.mark.heavy
def test_with_no_camera_the_scrubber_still_moves_the_values(page, sparse_report):
    page.goto((sparse_report / "index.html").as_uri())
    assert [cells(page, "#list", name)[0] for name in ("test/neither", "test/no_camera")] == ["no camera"] * 2
    assert page.locator("#list img").count() == 1
    visit(page, sparse_report, "test/no_camera", 3)
    assert page.locator("video, #frames, #offsets, .problem:visible").count() == 0
    scrub(page, 6)
    wait_for_text(page, ".legend output", ["6", "-6"])
    assert page.locator("#verdict").inner_text() == "bad: slip"
    page.get_by_role("button", name="Play").click()
    wait_for_text(page, ".legend output", ["19", "-19"])


@pytest.mark.heavy
@pytest.mark.parametrize(("name", "frames"), [("test/no_state", [7]), ("test/neither", [])])
def test_with_no_state_the_page_says_so(page, sparse_report, name, frames):
    visit(page, sparse_report, name)
    scrub(page, 7)
    assert numbers(page, "#frames") == frames
    assert page.locator("#verdict").inner_text() == "bad: slip"
    assert page.locator("#values p").inner_text() == "No state or action."
