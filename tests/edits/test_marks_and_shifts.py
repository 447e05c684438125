"""A label belongs to what a person saw, whatever is shifted afterwards."""

import hashlib
import random
import shutil
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import pytest

import epireel
from epireel.schema.record import Record
from support.commands import command, converted
from support.recordings import edit_json

ROWS = 20
CAMERAS = ("a", "b")


@pytest.fixture(scope="module")
def once(tmp_path_factory):
    """Frame i of each camera has the level 10 i."""
    frames = np.broadcast_to(10 * np.arange(ROWS, dtype=np.uint8)[:, None, None, None], (ROWS, 16, 16, 3))
    with epireel.writer(path := tmp_path_factory.mktemp("marked") / "store", profile="raw", progress=False) as writer:
        writer.add("lab/a", fps=10, streams=dict.fromkeys(CAMERAS, frames), state=np.arange(ROWS))
    return path


@pytest.fixture
def path(once, tmp_path):
    return shutil.copytree(once, tmp_path / "store")


def marked(path):
    """By the table and by the catalog."""
    store = epireel.open(path)
    rows = [row for row, reasons in enumerate(store[0].table["bad_reasons"].to_pylist()) if "hand" in reasons]
    listed = [span for span in store.catalog["bad_intervals"][0].as_py() if span["reason"] == "hand"]
    assert rows == sorted({row for span in listed for row in range(span["start"], span["stop"])})
    return rows


def mark(path, rows):
    epireel.label(path, bad=rows, reason="hand")


def test_marked_frames_and_rows_stay_bad_and_the_first_mask_comes_back(path):
    mark(path, (10, 12))
    before = epireel.open(path)[0].table
    epireel.shift(path, "a", 5), epireel.shift(path, "b", -3)
    assert marked(path) == [5, 6, 10, 11, 13, 14] and epireel.open(path)[0].metadata["requires"] == ["moved_marks"]
    served = [window[name].max() // 10 for window in epireel.open(path).windows(1) for name in CAMERAS]
    assert served and not {10, 11} & set(served)
    epireel.shift(path, CAMERAS, total=0)
    assert epireel.open(path)[0].table.equals(before) and not epireel.open(path)[0].metadata["requires"]


def test_a_mark_after_a_shift_is_about_what_was_shown_then(path):
    epireel.shift(path, "a", 5)
    mark(path, (2, 4))
    assert marked(path) == [2, 3]
    epireel.shift(path, "a", total=0)
    assert marked(path) == [2, 3, 7, 8]


def test_an_unmark_frees_what_its_rows_show_and_no_more(path):
    mark(path, (1, 6))
    epireel.shift(path, "a", 3)
    epireel.label(path, unmark=(3, 6))
    assert marked(path) == [0, 1, 2]
    epireel.shift(path, "a", total=0)
    assert marked(path) == [1, 2, 3, 4, 5]  # camera a's frames
    epireel.label(path, undo=True)
    epireel.label(path, unmark=(0, 3))
    epireel.shift(path, "a", total=0)
    assert marked(path) == []  # frames 1 and 2 too, which no row showed


def test_a_mark_from_a_copy_is_about_what_the_copy_showed(path, tmp_path):
    converted(path, early := tmp_path / "early")
    epireel.shift(path, "a", 5)
    converted(path, late := tmp_path / "late")
    mark(early, (10, 11)), mark(late, (2, 3))
    epireel.convert(early, path)
    assert marked(path) == [5, 10]
    epireel.label(path, undo=True), epireel.label(path, undo=True)
    epireel.convert(late, path), epireel.convert(path, late)
    assert marked(path) == marked(late) == [2, 7]


def test_a_mark_and_a_shift_of_1_1_are_right_on_reading_and_in_the_table_after_a_repair(once, tmp_path):
    converted(once, path := tmp_path / "old")
    with mock.patch.object(Record, "moved_marks", []):
        mark(path, (10, 12)), epireel.shift(path, "a", 5)
    catalog = path / "episodes.parquet"
    pq.write_table(pq.read_table(catalog).drop_columns("content_digest"), catalog)
    digest = hashlib.sha256(catalog.read_bytes()).hexdigest()
    edit_json(path / "epireel.json", lambda marker: marker.update(catalog=digest))
    assert marked(path) == [5, 6, 10, 11] and not pq.read_table(path / "tables")["bad"][5].as_py()
    assert epireel.convert(once, path, repair=True).relabelled and pq.read_table(path / "tables")["bad"][5].as_py()


def test_a_column_is_left_out_while_what_it_was_computed_from_is_shifted(path, tmp_path):
    def level(episode):
        return episode["a"][:][:, 0, 0, 0] // 10

    def derived(place):
        episode = epireel.open(place)[0]
        assert all((name in episode) == (name in episode.table.column_names) for name in ("level", "twice", "row"))
        return {name: episode[name][:3].tolist() for name in ("level", "twice", "row") if name in episode}

    converted(path, copy := tmp_path / "copy")
    epireel.add_column(path, "level", level)
    epireel.add_column(path, "twice", lambda episode: 2 * episode["level"])
    epireel.add_column(path, "row", lambda episode: episode["frame_index"])
    before = derived(path)
    assert not epireel.shift(path, "b", 1).derived_stale and derived(path) == before
    assert epireel.shift(path, "a", 2).derived_stale == ["level", "twice"] and derived(path) == {"row": [0, 1, 2]}
    epireel.label(path, undo=True)
    assert derived(path) == before
    epireel.shift(copy, "a", 2), epireel.convert(path, copy)
    epireel.add_column(copy, "level", level), epireel.label(copy, fields={"twice": None})
    assert derived(copy) == {"level": [2, 3, 4], "row": [0, 1, 2]}
    epireel.shift(copy, "a", total=0)
    assert derived(copy) == {"row": [0, 1, 2]}
    command("verify", copy)


@pytest.mark.heavy
@pytest.mark.parametrize("seed", [0, 3, 11])
def test_no_sequence_serves_a_marked_frame_or_masks_another(path, tmp_path, seed):
    """The model knows only pictures: each store's marks, as the frames and the states that were on the screen."""

    def shown(place):
        episode = epireel.open(place)[0]
        totals = (episode.metadata["unshifted"] or {"totals": {}})["totals"]
        levels = {name: episode[name][:][:, 0, 0, 0] // 10 for name in CAMERAS}
        return [
            {("state", row), *((name, levels[name][row]) for name in CAMERAS if 0 <= row + totals.get(name, 0) < ROWS)}
            for row in range(ROWS)
        ]

    def left(place):
        return made[place] - freed[place]

    converted(path, copy := tmp_path / "copy")
    chance, made, freed = random.Random(seed), {path: set(), copy: set()}, {path: set(), copy: set()}
    for step in range(25):
        place, other = chance.sample([path, copy], 2)
        start = chance.randrange(ROWS - 3)
        rows = start, start + chance.randint(1, 3)
        screen = set().union(*shown(place)[slice(*rows)])
        action = chance.choice(["mark", "unmark", "shift", "shift", "merge"])
        if action == "mark":
            mark(place, rows)
            made[place] |= {(step, each) for each in screen}
        elif action == "shift":
            epireel.shift(place, chance.choice(CAMERAS), total=chance.randint(-4, 4))
        elif action == "merge":
            epireel.convert(other, place)
            made[place], freed[place] = made[place] | made[other], freed[place] | freed[other]
        elif hit := {(at, each) for at, each in left(place) if each in screen}:
            epireel.label(place, unmark=rows)
            visible = {at for at, each in left(place) - hit if each in set().union(*shown(place))}
            gone = {at for at, _ in hit} - visible
            freed[place] |= hit | {(at, each) for at, each in made[place] if at in gone}
        bad = {each for _, each in left(place)}
        assert marked(place) == [row for row, things in enumerate(shown(place)) if things & bad], (step, action)
