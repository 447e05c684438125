"""What the viewer's server answers, and whom."""

import email
import fcntl
import json
import re
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

import numpy as np
import psutil
import pytest

import epireel
from epireel.pages.viewer import stills
from epireel.readers.cursor import Cursor
from epireel.schema.layout import record_key
from support.browsers import pixels
from support.commands import command, files_of
from support.recordings import OLD, number_of
from support.viewing import viewing

REACT, KARMA = f"react/motherboard/{OLD}/episode_000", "karma/20260602/episode_101500_0a1b2c3d"
GRASP, POUR = "ph2d/001-grasp/processed_episode_0", "ph2d/002-pour/processed_episode_3"


@pytest.fixture(scope="module")
def path(store_path, tmp_path_factory):
    return shutil.copytree(store_path, tmp_path_factory.mktemp("viewed") / "store")


@pytest.fixture(scope="module")
def viewer(path):
    with viewing(path) as running:
        yield running


def seen_of(viewer, episode_id):
    html = viewer.request(f"episodes/{record_key(episode_id)}.html").body.decode()
    return json.loads(re.search(r'id="episode" data-live>(.*?)</script>', html)[1])["seen"]


def edit(viewer, episode_id, kind="label", seen=None, headers=None, **parts):
    body = json.dumps({"type": kind, "seen": seen or seen_of(viewer, episode_id), **parts})
    return viewer.request(f"episodes/{record_key(episode_id)}/edits", body, **headers or {})


def ask_for_pictures(viewer, episode_id, tiles, seen=None):
    query = urlencode({"arrays": (seen or seen_of(viewer, episode_id))["arrays"], "tiles": json.dumps(tiles)})
    return viewer.request(f"episodes/{record_key(episode_id)}/pictures?{query}")


def pictures(viewer, episode_id, *tiles):
    response = ask_for_pictures(viewer, episode_id, tiles)
    form = email.message_from_bytes(
        f"Content-Type: {response.getheader('Content-Type')}\r\n\r\n".encode() + response.body
    )
    parts = [(part.get_filename(), part.get_payload(decode=True)) for part in form.get_payload()]
    return [pixels(content) if is_picture else content.decode() for is_picture, content in parts]


def test_it_listens_on_loopback_alone(viewer):
    sockets = psutil.Process(viewer.process.pid).net_connections()
    assert [tuple(each.laddr) for each in sockets if each.status == "LISTEN"] == [("127.0.0.1", viewer.port)]


@pytest.mark.pins
def test_any_row_comes_small_and_with_its_exact_pixels(viewer, store):
    tiles = [("view_left", 299, 160), ("tactile_left", 131, 160), ("view_right", 0, 160), ("view_left", 77, None)]
    *small, full = pictures(viewer, REACT, *tiles)
    assert [number_of(each) for each in small] == [299, 146, 0]
    assert np.array_equal(full, store[REACT]["view_left"][77])


@pytest.mark.parametrize(
    ("tiles", "status"),
    [([["view_left", 300, 160]], 400), ([["view_left", -1, None]], 400), ([["../state", 0, 160]], 404), ("x", 400)],
)
def test_a_wrong_request_for_pictures_is_named(viewer, tiles, status):
    assert ask_for_pictures(viewer, REACT, tiles).status == status


@pytest.mark.pins
def test_without_the_token_or_from_elsewhere_nothing_is_read_or_written(viewer, path):
    before, seen = files_of(path), seen_of(viewer, POUR)
    for headers in (
        {"Host": "viewer.example"},
        {"Origin": "http://viewer.example"},
        {"Origin": "null"},
        {"Origin": f"http://127.0.0.1:{viewer.port + 1}"},
        {"Host": "127.0.0.1.example"},
    ):
        assert viewer.request("index.html", **headers).status == 403
        assert edit(viewer, POUR, seen=seen, headers=headers, outcome="lost").status == 403
    body = json.dumps({"type": "label", "seen": seen, "outcome": "lost"})
    for root in ("/", "/wrong/", "/%C3%A9/", viewer.root[:-2] + "/"):
        assert viewer.request(f"{root}episodes/{record_key(POUR)}/edits", body).status == 403
        assert b"Open the address that" in viewer.request(root).body
    assert files_of(path) == before
    tunnelled = viewer.request("index.html", Host="localhost:9", Origin="http://localhost:9")
    assert tunnelled.status == 200
    assert "default-src 'self'; img-src 'self' data:;" in tunnelled.getheader("Content-Security-Policy")


def test_no_address_gives_a_file(viewer, path):
    (path.parent / "secret.html").write_text("private")
    names = ["epireel.json", "../secret.html", "episodes/..%2F..%2Fsecret.html", "episodes/secret.html", "..%2Fapp.py"]
    for name in [*names, f"episodes/{path.parent}/secret.html"]:
        assert viewer.request(name).status == 404


@pytest.mark.pins
@pytest.mark.parametrize(
    ("parts", "status", "words"),
    [
        ({"from_csv": "labels.csv"}, 400, "unknown field"),
        ({"bad": [5, 900], "reason": "slip"}, 400, "900"),
        ({"outcome": " "}, 400, "outcome"),
        ({"kind": "shift", "streams": ["state"], "frames": 1}, 400, "state"),
        ({"field": ["reward", None]}, 400, "no field 'reward'"),
        ({"field": ["task", "pour"]}, 400, "own names"),
        ({"outcome": "x" * 100_000}, 413, ""),
    ],
)
def test_a_wrong_edit_is_named_and_changes_nothing(viewer, path, parts, status, words):
    before, response = files_of(path), edit(viewer, POUR, **parts)
    assert response.status == status and words in response.body.decode()
    assert files_of(path) == before


def test_two_tabs_keep_each_others_edits_and_hear_of_them(viewer, path):
    seen = seen_of(viewer, KARMA)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda row: edit(viewer, KARMA, seen=seen, bad=[row, row + 2], reason="slip"), (10, 20, 30, 40)))
    assert np.flatnonzero(epireel.open(path)[KARMA]["bad"]).tolist() == [10, 11, 20, 21, 30, 31, 40, 41]
    first = json.loads(edit(viewer, KARMA, outcome="success").body)
    second = json.loads(edit(viewer, KARMA, seen=seen, outcome="failure").body)
    assert len(second["remarks"]) == 1 and "outcome success" in second["remarks"][0]
    undone = [
        viewer.request("edits", json.dumps({"type": "take back", "call": each["call"]})) for each in (first, second)
    ]
    assert [each.status for each in undone] == [409, 200]
    assert epireel.open(path)[KARMA].outcome == "success"
    assert "Did you mean 'success'" in json.loads(edit(viewer, KARMA, outcome="sucess").body)["remarks"][0]


def test_a_page_from_before_a_shift_gets_no_picture_of_after_it_and_cannot_shift_again(viewer, path):
    seen = seen_of(viewer, GRASP)
    epireel.shift(path, "image_left", 3, episodes=GRASP, progress=False)
    assert ask_for_pictures(viewer, GRASP, [("image_left", 20, 160)], seen).status == 409
    assert edit(viewer, GRASP, "shift", seen, streams=["image_left"], frames=3).status == 409
    assert edit(viewer, GRASP, "label", seen, bad=[1, 2], reason="blur").status == 409
    assert number_of(pictures(viewer, GRASP, ("image_left", 20, 160))) == [23]


def test_damage_costs_one_tile_or_one_page_and_names_no_path(own_store):
    store = epireel.open(own_store)
    (own_store / store[GRASP].record.chunk_path("image_left", 0)).unlink()
    (own_store / store[POUR].row["table"]).unlink()
    with viewing(own_store, "--read-only") as viewer:
        problem, picture = pictures(viewer, GRASP, ("image_left", 5, 160), ("image_right", 5, 160))
        html = viewer.request(f"episodes/{record_key(POUR)}.html").body.decode()
        assert number_of(picture) == 5
        for text in (problem, html):
            assert "--repair" in text and str(own_store) not in text
        assert 'id="tools"' not in html and b"/edits" not in viewer.request("episode.js").body
        refusal = edit(viewer, REACT, outcome="failure")
        assert refusal.status == 403 and b"--read-only" in refusal.body
    assert epireel.open(own_store)[REACT].outcome is None


def test_an_edit_waits_for_a_writer_and_outlasts_its_tab_and_a_stop(own_store):
    with viewing(own_store) as viewer, (own_store / "epireel.lock").open() as lock:
        body = json.dumps({"type": "label", "seen": seen_of(viewer, POUR), "exclude": True})
        fcntl.flock(lock, fcntl.LOCK_EX)
        with socket.create_connection(("127.0.0.1", viewer.port)) as tab:
            head = f"POST {viewer.root}episodes/{record_key(POUR)}/edits HTTP/1.1\r\nHost: localhost\r\n"
            tab.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
            assert any("Waiting for another run" in line for line in viewer.process.stdout)
        assert number_of(pictures(viewer, POUR, ("image_left", 2, 160))) == [2]
        viewer.process.send_signal(signal.SIGINT)
        assert "Still saving 1 edit" in viewer.process.stdout.readline()
        fcntl.flock(lock, fcntl.LOCK_UN)
        viewer.process.wait(60)
    assert epireel.open(own_store).select(excluded=True).catalog["id"].to_pylist() == [POUR]


def test_a_wrong_start_is_named(viewer, store_path, tmp_path):
    assert "not an epireel store" in command("view", tmp_path, status=1)
    assert "replay --save" in command("view", store_path, "--replies", tmp_path / "none.parquet", status=2)
    assert "once or twice" in command("view", store_path, *["--replies", "a.parquet"] * 3, status=2)
    assert "Give another --port" in command("view", store_path, "--port", viewer.port, status=1)


def test_previews_are_made_once_until_the_cache_is_full(store, monkeypatch):
    monkeypatch.setattr(stills, "_CACHE_BYTES", 100_000)
    decoded, picture = [], Cursor.picture
    monkeypatch.setattr(Cursor, "picture", lambda cursor, row: decoded.append(row) or picture(cursor, row))
    cache, episode = stills.Stills(), store[KARMA]
    for row in (3, 2, 3):
        cache.preview(episode, "camera_top", row, 160)
    assert decoded.count(3) == 1 and max(decoded) < 10
    assert sum(len(cache.preview(episode, "camera_top", row, 160)) for row in range(290)) > 100_000
    cache.preview(episode, "camera_top", 3, 160)
    assert decoded.count(3) == 2
