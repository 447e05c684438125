"""Links, as far as they can be tried without LeRobot."""

import json
import os
import re
import shlex
import shutil
from itertools import product

import numpy as np
import pytest

import epireel
from support import recordings as made
from support.commands import command, converted, python
from support.lerobot_cases import assert_rows, linked_rows, make_link_again, react_case
from support.lerobot_write_plainly import FRONT, write_dataset


@pytest.fixture(scope="module")
def linked(tmp_path_factory):
    root = tmp_path_factory.mktemp("linked")
    converted(write_dataset(root / "set", (12, 9)), root / "the store")
    command("export", root / "the store", "--where", "id=*episode_00000[01]", "--lerobot", root / "view", "--link")
    return root


@pytest.fixture
def root(linked, tmp_path):
    """A store and its link, which were moved here together."""
    return shutil.copytree(linked, tmp_path / "it's here")


def test_a_link_is_only_meta_and_gives_the_good_rows(tmp_path):
    case = react_case(tmp_path, frames=100, flags=["--link"])
    assert os.listdir(case.dataset) == ["meta"] and "re-encoded" not in case.output
    rows, items = linked_rows(case.dataset), []
    for episode, length in enumerate(case.lengths):
        values = rows.values(episode)
        pictures = {key: rows.pixels(episode, key, [list(range(length))])[0] for key in rows.link.cameras}
        items.append(values | pictures | {"task": case.tasks[:1] * length})
    assert_rows(case, {key: np.concatenate([item[key] for item in items]) for key in items[0]})
    means = json.loads((case.dataset / "meta/stats.json").read_text())["observation.images.view_left"]["mean"]
    pixels = np.concatenate([item["observation.images.view_left"] for item in items])
    np.testing.assert_allclose(np.ravel(means), pixels.mean(axis=(0, 1, 2)) / 255, atol=0.03)


def relabel(**change):
    return lambda root: epireel.label(epireel.open(root / "the store")[1:], **change)


def overwrite(root):
    shutil.rmtree(root / "set")
    converted(write_dataset(root / "set", (12, 10)), root / "the store", overwrite=True)


def leave_one(root):
    (root / "the store").rename(root / "old")
    command("convert", root / "old", "--episodes", "*0", "--out", root / "the store", "--workers", 1)


@pytest.mark.parametrize(
    ("change", "told", "lengths"),
    [
        (relabel(task="shut"), r"episode_000001 .*task", [12, 9]),
        (relabel(outcome="failure"), r"episode_000001 .*outcome", [12, 9]),
        (relabel(bad=(2, 4), reason="hand"), r"episode_000001 .*bad rows", [12, 2, 5]),
        (overwrite, "episode_000001 was converted again", [12, 10]),
        (leave_one, "episode_000001 is no longer in", [12]),
    ],
)
def test_a_stale_link_says_what_changed_and_gives_a_command_that_mends_it(change, told, lengths, root):
    change(root)
    with pytest.raises(epireel.StoreError, match=told) as caught:
        linked_rows(root / "view")
    assert "--where=id=*episode_00000[01]" in make_link_again(caught.value)
    assert np.diff(linked_rows(root / "view").bounds).tolist() == lengths


def test_added_episodes_and_a_second_convert_leave_it_valid(root):
    converted([root / "set", write_dataset(root / "a set", (5,))], root / "the store")
    rows = linked_rows(root / "view")
    assert len(rows.store) == 3 and rows.values(1)["observation.state"].tolist() == [[1, row] for row in range(9)]


def test_an_open_link_keeps_its_rows_through_a_label(root):
    rows = linked_rows(root / "view")
    relabel(task="shut", bad=(2, 4), reason="hand")(root)
    assert rows.values(1)["observation.state"].tolist() == [[1, row] for row in range(9)]
    assert made.number_of(rows.pixels(1, FRONT, [[2, 3]])[0]) == [2, 3]


def test_another_store_in_its_place_is_not_taken_for_it(root):
    shutil.rmtree(root / "the store")
    converted(root / "set", root / "the store", profile="seek")
    with pytest.raises(epireel.StoreError, match="episode_000000 was converted again"):
        linked_rows(root / "view")


def test_a_store_that_moved_alone_is_missed_until_the_link_names_it(root):
    command("export", root / "the store", "--lerobot", view := root / "other", "--link")
    (root / "the store").rename(root / "moved")
    with pytest.raises(epireel.StoreError, match=r"(?s)no store.*epireel export NEW_PLACE"):
        linked_rows(view)
    file = view / "meta/epireel-link.json"
    edited = json.dumps(json.loads(file.read_text()) | {"store": str(root / "moved")})
    file.write_text("// moved on Monday\r\n" + edited, encoding="utf-8-sig")
    assert linked_rows(view).store.storage.name == str(root / "moved")


def test_a_link_that_moved_alone_finds_its_store(linked, tmp_path):
    assert len(linked_rows(shutil.copytree(linked / "view", tmp_path / "far/view")).store) == 2


@pytest.mark.parametrize(
    ("old", "new", "told"),
    [
        ('"version": 1', '"version": 2', "another release"),
        ('"stop": 12', '"stop": 11', "meta/episodes"),
        ('"clock"', '"watch"', "cannot be read"),
        ('"seen": {', '"seen": 1, "x": {', "seen"),
        ("{", "", "cannot be read"),
        ("{", "{} {", "holds 2 JSON values"),
        ('"fps": 10', '"fps": NaN', "clock.fps"),
    ],
)
def test_a_damaged_link_is_refused(old, new, told, root):
    file = root / "view/meta/epireel-link.json"
    file.write_text(file.read_text().replace(old, new, 1))
    with pytest.raises(epireel.StoreError, match=told):
        linked_rows(root / "view")


def test_a_link_from_before_spans_and_derived_columns_opens_and_notices_them(root):
    fields = json.loads((file := root / "view/meta/epireel-link.json").read_text())
    for name in ("excluded", "derived", "subtasks", "split"):
        del fields[name]
    for episode in fields["episodes"]:
        del episode["seen"]["spans"], episode["seen"]["derived"]
    file.write_text(json.dumps(fields))
    assert linked_rows(root / "view").values(1)["observation.state"].tolist() == [[1, row] for row in range(9)]
    relabel(span=(0, 2), text="reach")(root)
    with pytest.raises(epireel.StoreError, match=r"episode_000001 .*spans"):
        linked_rows(root / "view")


def test_long_gops_get_one_note_whose_command_mends_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    converted(made.karma_episode(tmp_path / "src", seconds=2.0), "store")
    converted("store", "seek", profile="seek")
    (again,) = re.findall(r"rm -r .* --seek-copy=\S*", command("export", "store", "--lerobot", "a", "--link"))
    shutil.rmtree("a/meta")
    assert "will be slow" not in command(*shlex.split(again.partition("&& epireel ")[2]))
    assert "seek" not in command("export", "seek", "--lerobot", "b", "--link")
    for _ in range(2):
        assert len(list(tmp_path.glob("a-seek/*/*.mp4"))) == 3
        shutil.rmtree("a-seek")  # it is made again when the link is opened
        copied, expected = (linked_rows(tmp_path / name) for name in "ab")
        for key, requests in product(copied.link.cameras, ([[7]], [[3, 4], [40, 41]])):
            np.testing.assert_equal(copied.pixels(0, key, requests), expected.pixels(0, key, requests))
    assert "needs --link" in command("export", "store", "--lerobot", "c", "--seek-copy", "d", status=2)
    assert "of its own" in command("export", "store", "--lerobot", "c", "--link", "--seek-copy", "c/d", status=2)


def test_what_a_link_cannot_be(root):
    call = ["export", root / "the store", "--lerobot", root / "out", "--link", "--lerobot-version", "2.1"]
    assert "--link cannot go with --lerobot-version 2.1" in command(*call, status=2) and not (root / "out").exists()
    assert "Convert the store that" in command("convert", root / "view", "--out", root / "out", status=1)


def test_without_lerobot_the_import_says_what_to_install():
    code = "import sys; sys.modules['datasets'] = None\ntry: import epireel.integrations.lerobot\n"
    assert "pip install 'lerobot[dataset]" in python(code + "except ImportError as error: print(error)")
