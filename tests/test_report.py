"""`epireel report`, and its pages in a real browser."""

import os
import shutil

import cv2
import numpy as np
import pyarrow as pa
import pytest
from test_display import sparse_store

import epireel
from epireel.display import episode_page
from epireel.display.overview_page import overview_page
from epireel.public.episodes import reader_of
from epireel.schema.layout import record_key
from support.commands import command, converted, files_of
from support.recordings import NEW, OLD, karma_episode, number_of, ph2d_file, react_task, tag_of

REACT, UNSHIFTED = f"react/motherboard/{OLD}/episode_000", f"react/motherboard/{NEW}/episode_001"
KARMA = "karma/20260602/episode_101500_0a1b2c3d"
GRASP, POUR = "ph2d/001-grasp/processed_episode_0", "ph2d/002-pour/processed_episode_3"
HOSTILE = '</script><!--<img src=x onerror="document.title=1">&amp;\''
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


def reported(store, out, *arguments):
    command("report", store, "--out", out, *arguments)
    return out


def page_of(report, episode_id):
    return report / "episodes" / f"{record_key(episode_id)}.html"


@pytest.fixture(scope="module")
def report(store_path, tmp_path_factory):
    """Moved after it was written, to a name that a URL must escape."""
    folder = tmp_path_factory.mktemp("report")
    return reported(store_path, folder / "first").rename(folder / "the report #1")


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    chromium = os.environ.get("EPIREEL_CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "Install chromium, or name a browser that plays H.264 in EPIREEL_CHROMIUM."
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=chromium, args=[*QUIET, "--no-first-run"])
        yield launched
        launched.close()


@pytest.fixture
def page(browser):
    """No test may leave a console error, or ask for anything but a file."""
    opened, faults = browser.new_page(viewport={"width": 1400, "height": 1400}), []
    opened.on("console", lambda message: message.type in ("error", "warning") and faults.append(message.text))
    opened.on("pageerror", lambda error: faults.append(str(error)))
    opened.on("request", lambda request: request.url.startswith(("file:", "data:")) or faults.append(request.url))
    yield opened
    opened.close()
    assert not faults


def wait_for_text(page, selector, text):
    from playwright.sync_api import expect

    expect(page.locator(selector)).to_have_text(text)


def visit(page, report, episode_id, row=0):
    page.goto(f"{page_of(report, episode_id).as_uri()}#row={row}")
    wait_for_text(page, "#row", f"row {row}")


def scrub(page, position, row=None):
    page.locator("#scrubber").fill(str(position))
    wait_for_text(page, "#row", f"row {position if row is None else row}")


def seen(locator):
    """What is on the screen, since a page from disk may not read its own video's pixels."""
    return cv2.imdecode(np.frombuffer(locator.screenshot(), np.uint8), cv2.IMREAD_COLOR)[..., ::-1]


def numbers(page, within):
    return [number_of(seen(canvas)) for canvas in page.locator(f"{within} canvas").all()]


def listed(page):
    return page.locator("#list td:nth-child(2)").all_inner_texts()


def cells(page, table, first):
    return page.locator(f"{table} tbody tr", has=page.get_by_text(first, exact=True)).locator("td").all_inner_texts()


def test_a_report_replaces_an_earlier_one_and_names_no_path(store_path, tmp_path):
    out = tmp_path / "a" / "report"
    assert f"Open {out / 'index.html'}" in command("report", store_path, "--out", out, "--episodes", GRASP)
    (out / ".DS_Store").write_text("")
    files = files_of(reported(store_path, out, "--episodes", POUR))
    assert sorted(name for name in files if "ph2d" in name) == [
        f"episodes/{record_key(POUR)}.{suffix}" for suffix in ("html", "jpg", "mp4")
    ]
    assert not any(str(store_path.parent).encode() in content for content in files.values())


@pytest.mark.parametrize(
    ("has_report", "stranger"),
    [(False, "notes.txt"), (False, "index.html"), (True, "notes.txt"), (True, "episodes/mine.mp4")],
)
def test_a_folder_with_other_things_is_refused_and_left_alone(store_path, tmp_path, has_report, stranger):
    if has_report:
        reported(store_path, tmp_path, "--episodes", POUR)
    (tmp_path / stranger).write_text("mine")
    before = files_of(tmp_path)
    assert f"holds {stranger}, which is no part" in command("report", store_path, "--out", tmp_path, status=2)
    assert files_of(tmp_path) == before


def test_a_file_or_a_url_is_refused_as_out(store_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_text("mine")
    assert "is a file" in command("report", store_path, "--out", "file", status=2)
    assert "a folder on this machine" in command("report", store_path, "--out", "s3://bucket/report", status=2)
    assert os.listdir(tmp_path) == ["file"]


@pytest.fixture(params=["chunk", "table", "record"])
def damaged_report(own_store, tmp_path, request):
    row = (data := reader_of(epireel.open(own_store)[GRASP])).row
    path = own_store / (data.record.chunk_path("image_right", 0) if request.param == "chunk" else row[request.param])
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 0xFF
    path.write_bytes(content)
    return tmp_path / "out", command("report", own_store, "--out", tmp_path / "out", "--where", "source=ph2d", status=1)


def test_a_damaged_episode_is_named_and_costs_no_other(damaged_report):
    out, output = damaged_report
    assert "1 episode could not be read" in output
    assert f"  {GRASP}" in output
    assert "--repair" in page_of(out, GRASP).read_text()
    assert page_of(out, POUR).with_suffix(".mp4").exists()


@pytest.mark.heavy
def test_the_overview_shows_a_damaged_episode_as_such(page, damaged_report):
    page.goto((damaged_report[0] / "index.html").as_uri())
    assert cells(page, "#list", GRASP)[0] == "damaged"
    page.get_by_role("link", name=GRASP).click()
    page.get_by_role("link", name="Next").click()
    wait_for_text(page, "h1", POUR)


@pytest.mark.heavy
def test_the_overview_lists_sorts_and_filters(page, report):
    page.goto((report / "index.html").as_uri())
    assert len(listed(page)) == 6
    assert cells(page, "#list", REACT)[2:] == ["react", "motherboard", "none", "10.0 s\n300 rows", "10.7%"]
    assert number_of(seen(page.locator("#list tr", has_text=REACT).locator("img"))) == 150
    page.get_by_role("button", name="length").click()
    assert listed(page)[:2] == [POUR, GRASP]
    page.get_by_label("outcome").select_option("success")
    assert listed(page) == [POUR, GRASP]
    page.get_by_label("Filter").fill("WATER pour")
    assert listed(page) == [POUR]
    page.get_by_label("source").select_option("karma")
    wait_for_text(page, "#count", "No episode matches")


@pytest.mark.heavy
def test_the_overview_keeps_its_view_on_the_way_back(page, report):
    page.goto((report / "index.html").as_uri())
    page.get_by_label("with bad rows").check()
    page.get_by_label("source").select_option("react")
    page.get_by_role("button", name="episode").click()
    assert listed(page) == [UNSHIFTED, REACT]
    page.get_by_role("link", name=REACT).click()
    wait_for_text(page, "#row", "row 0")
    page.go_back()
    wait_for_text(page, "#list td:nth-child(2)", [UNSHIFTED, REACT])


@pytest.mark.heavy
def test_the_overview_draws_only_a_page_of_ten_thousand(page, report, store, tmp_path):
    out, order = shutil.copytree(report, tmp_path / "many"), np.arange(10_000)
    ids = [f"many/episode_{number}" for number in order]
    changes = {"id": ids, "frames": 100 + order * 7919 % 10_000, "fps": np.full(10_000, 30.0)}
    catalog = store.catalog.take(order % 6).drop_columns(list(changes))
    for name, values in changes.items():
        catalog = catalog.append_column(name, pa.array(values))
    for episode_id in ids:
        os.link(page_of(out, POUR).with_suffix(".jpg"), page_of(out, episode_id).with_suffix(".jpg"))
    (out / "index.html").write_bytes(overview_page("many", catalog, [], []))
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((out / "index.html").as_uri())
    wait_for_text(page, "#count", "1\N{EN DASH}50 of 10,000")
    assert listed(page) == ids[:50]
    assert len(requests) < 60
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
        assert page.locator(".legend li", has_text="left_x").locator("output").inner_text() == str(row)
        assert page.locator(".legend li", has_text="intensity").locator("output").first.inner_text() == str(row + 15)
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
def test_tactile_stands_beside_view_before_and_after_the_shift(page, report):
    visit(page, report, REACT, 40)
    assert "Shifted 15 frames by epireel" in page.locator("#shift").inner_text()
    assert numbers(page, "#shift") == [40, 40, 40, 40, 55, 55]
    page.get_by_label("View").select_option("view_right")
    scrub(page, 295)
    assert numbers(page, "#shift") == [295, 295, 295, 295, 299, 299]
    assert [tag_of(seen(canvas)) for canvas in page.locator("#shift canvas").all()] == [2, 3, 4] * 2
    for row, placeholders in ((14, 2), (15, 0)):
        scrub(page, row)
        assert page.locator("#shift .absent:visible").count() == placeholders
    assert cells(page, "#offsets", "tactile_left")[1:4] == ["the table's", "501.7", "501.7"]  # 15 frames at 29.9 fps
    assert cells(page, "#decisions", "tactile_shift.ours")[1] == "15"
    visit(page, report, UNSHIFTED, 9)
    assert "Not shifted" in page.locator("#shift").inner_text()
    assert numbers(page, "#shift") == [9, 9, 9]


@pytest.mark.heavy
def test_a_producers_shift_is_undone_for_the_comparison(page, tmp_path):
    react_task(tmp_path / "in", {f"{OLD}/episode_000": (60, {})}, marker=True, corrected=True)
    converted(tmp_path / "in", tmp_path / "store")
    visit(page, reported(tmp_path / "store", tmp_path / "out"), REACT, 20)
    assert "Shifted 15 frames by the producer" in page.locator("#shift").inner_text()
    assert numbers(page, "#shift") == [20, 20, 20, 20, 35, 35]


@pytest.mark.heavy
def test_each_cameras_offset_is_from_its_own_clock(page, report):
    row = 200
    frame = round((row / 29.6 - 0.003) * 30.1)
    visit(page, report, KARMA, row)
    assert numbers(page, "[data-stream=camera_left]") == [frame]
    _, clock, offset, *_ = cells(page, "#offsets", "camera_left")
    assert clock == "its own"
    assert float(offset) == pytest.approx(1000 * (0.003 + frame / 30.1 - row / 29.6), abs=0.06)
    assert cells(page, "#offsets", "camera_top")[2:5] == ["0", "0.0", "0.0"]
    assert page.locator("#shift").count() == 0


@pytest.mark.heavy
def test_a_thinned_page_says_so_and_keeps_rows_and_frames_together(page, store_path, tmp_path, monkeypatch):
    monkeypatch.setattr(episode_page, "MOST_FRAMES", 30)
    visit(page, reported(store_path, tmp_path, "--episodes", REACT), REACT)
    assert "One row in 10 is shown" in page.locator("#frames").inner_text()
    scrub(page, 8, row=85)
    assert numbers(page, "#shift") == [85, 85, 85, 85, 100, 100]


@pytest.mark.heavy
def test_a_wide_state_is_a_heat_map_and_one_row_is_an_episode(page, tmp_path):
    state = np.tile(np.arange(20, dtype=np.float32)[:, None], 128)
    ph2d_file(tmp_path / "in", datasets={"observation.state": state})
    ph2d_file(tmp_path / "in", "002-pour", 3, frames=1)
    converted(tmp_path / "in", tmp_path / "store")
    visit(page, out := reported(tmp_path / "store", tmp_path / "out"), GRASP)
    brightness = seen(page.locator(".heat .track"))[50, [20, 200, -10], 1].tolist()
    assert brightness[0] + 50 < brightness[1] < brightness[2] - 50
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
    pages = [f"{record_key(name)}.html" for name in ("test/neither", "test/no_camera")]
    with_camera = [f"{record_key('test/no_state')}.{suffix}" for suffix in ("html", "jpg", "mp4")]
    assert sorted(os.listdir(sparse_report / "episodes")) == pages + with_camera


@pytest.mark.heavy
def test_with_no_camera_the_scrubber_still_moves_the_values(page, sparse_report):
    page.goto((sparse_report / "index.html").as_uri())
    assert [cells(page, "#list", name)[0] for name in ("test/neither", "test/no_camera")] == ["no camera"] * 2
    assert page.locator("#list img").count() == 1
    visit(page, sparse_report, "test/no_camera", 3)
    assert page.locator("video, #frames, #offsets, .problem:visible").count() == 0
    scrub(page, 6)
    assert page.locator(".legend output").all_inner_texts() == ["6", "-6"]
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
