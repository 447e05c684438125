"""Computed features, spans, subtasks, derived columns and excluded episodes in exports and links."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import epireel
from epireel.export.features import COMPUTED, Computed
from support.commands import command, converted
from support.edited import ANNOTATED_SUBTASKS, annotated_store, assert_edits, edited_store, entry
from support.lerobot_cases import VERSION_2, info_of, linked_rows, load
from support.lerobot_write_plainly import vectors, write_dataset

FORMS = {"3.0": (), "2.1": VERSION_2, "link": ("--link",)}
LANGUAGE = "language_persistent"


def exported_rows(store, out, form):
    """A list for each feature but the pictures, and what the command said."""
    output = command("export", store, "--lerobot", out, *FORMS[form])
    if form == "link":
        rows = linked_rows(out)
        parts = [rows.values(episode) for episode in range(len(rows.numbers))]
        loaded = {key: np.concatenate([part[key] for part in parts]).tolist() for key in parts[0]}
    else:
        loaded = pa.concat_tables(map(pq.read_table, sorted(out.glob("data/*/*.parquet")))).to_pydict()
    assert loaded.keys() == {key for key, each in info_of(out)["features"].items() if each["dtype"] != "video"}
    return loaded, output


@pytest.fixture(scope="module", params=[True, False], ids=["imported", "written"])
def edited(request, tmp_path_factory):
    return edited_store(tmp_path_factory.mktemp("edited"), request.param)


@pytest.mark.parametrize("form", FORMS)
def test_edits_go_out_and_an_excluded_episode_does_not(edited, form, tmp_path):
    loaded, output = exported_rows(edited, out := tmp_path / "out", form)
    assert_edits(loaded)
    notes, left_out = output.split("Left out:")
    assert "1 of 2 episodes" in notes and "`reward` is NaN for 1 episode" in notes
    assert "\n  1 excluded episode\n" in left_out and not any(
        name in left_out for name in ("span", "reward", "contacts")
    )
    features, stats = info_of(out)["features"], json.loads((out / "meta/stats.json").read_text())
    assert (features["contacts"]["shape"], features["contacts"]["dtype"]) == ([2, 2], "int64")
    assert stats["reward"]["mean"] == [17 / 8] and "subtask" not in stats
    first, second = [entry("reach", 0.1), entry("greifen, “fest”", 0.4)], [entry("greifen, “fest”", 0), entry("", 0.1)]
    assert loaded.get(LANGUAGE) == (None if form == "2.1" else [first] * 5 + [second] * 3 + [[]] * 4)


@pytest.mark.parametrize("form", FORMS)
def test_one_line_adds_a_feature(edited, form, tmp_path, monkeypatch):
    exported_rows(edited, older := tmp_path / "older", "link")
    monkeypatch.setitem(COMPUTED, "is_last", Computed("bool", lambda each: np.arange(len(each)) == len(each) - 1))
    monkeypatch.setitem(COMPUTED, "bounds", Computed("int64", lambda s: np.tile([s.start, s.stop], (len(s), 1)), (2,)))
    loaded = exported_rows(edited, out := tmp_path / "out", form)[0]
    assert np.flatnonzero(loaded["is_last"]).tolist() == [4, 7, 11] and loaded["bounds"][-1] == [0, 4]
    assert info_of(out)["features"]["bounds"] == {"dtype": "int64", "shape": [2], "names": None}
    assert json.loads((out / "meta/stats.json").read_text())["is_last"]["mean"] == [0.25]
    assert "is_last" not in linked_rows(older).values(0)


def test_an_export_with_edits_is_imported_and_exported_again(edited, tmp_path):
    first = exported_rows(edited, tmp_path / "first", "3.0")[0]
    converted(tmp_path / "first", tmp_path / "again")
    second = exported_rows(tmp_path / "again", tmp_path / "second", "3.0")[0]
    assert_edits(second)
    assert second[LANGUAGE] == first[LANGUAGE]
    epireel.label(tmp_path / "again", episodes="*_000000", span=(0, 2), text="look")
    third = exported_rows(tmp_path / "again", tmp_path / "third", "2.1")[0]
    assert third["subtask"][:4] == ["look", "look", "reach", "reach"] and LANGUAGE not in third


@pytest.mark.pins
@pytest.mark.parametrize("form", ["3.0", "link"])
def test_an_imports_own_annotations_stay_around_spans_and_move_with_a_split(form, tmp_path):
    store = annotated_store(tmp_path)
    loaded = exported_rows(store, tmp_path / "out", form)[0]
    assert loaded["subtask"] == ANNOTATED_SUBTASKS and loaded["language_events"][-1][0]["content"] == "stop"
    timed = [[(each["content"], round(each["timestamp"], 4)) for each in loaded[LANGUAGE][row]] for row in (0, -1)]
    assert timed[0] == [("a plan", 0), ("open it", 0), ("mine", 0.2), ("open it", 0.4), ("shut it", 0.6)]
    assert timed[1] == [("open it", -0.4), ("a plan", -0.4), ("shut it", 0.2)]
    epireel.label(store, episodes="*0", unspan=(0, 10))
    unspanned = exported_rows(store, tmp_path / "unspanned", form)[0]
    assert "subtask" not in unspanned and unspanned[LANGUAGE][-1] == loaded[LANGUAGE][-1]


def test_names_that_lerobot_would_misread_are_changed_and_unshared_shapes_are_listed(tmp_path):
    def columns(episode, length):
        return vectors(episode, length) | {"subtask": pa.array([7] * length)}

    store = converted(write_dataset(tmp_path / "set", (3, 2), columns, videos={}), tmp_path / "store")
    for name in ("action_norm", "image_blur"):
        epireel.add_column(store, name, lambda episode: np.ones(len(episode)), progress=False)
    for episode in store:
        epireel.add_column(episode, "ragged", lambda each: np.eye(len(each)), progress=False)
    epireel.add_column(store[1:], "done", lambda episode: [False, True], progress=False)
    epireel.label(store[:1], span=(0, 1), text="reach")
    loaded, output = exported_rows(tmp_path / "store", tmp_path / "out", "3.0")
    assert loaded["edited.action_norm"] == loaded["img_blur"] == [1] * 5 and "`img_blur`" in output
    assert (loaded["subtask"], loaded["edited.subtask"]) == ([7] * 5, ["reach", "", "", "", ""])
    assert "ragged" not in loaded and "do not share in one shape: ragged" in output
    np.testing.assert_array_equal(loaded["done"], [np.nan] * 3 + [0, 1])


@pytest.fixture(scope="module")
def linked(tmp_path_factory):
    root = tmp_path_factory.mktemp("linked")
    command("export", edited_store(root, is_imported=True), "--lerobot", root / "view", "--link")
    return root


@pytest.fixture
def root(linked, tmp_path):
    return shutil.copytree(linked, tmp_path / "copy")


def halved(store):
    epireel.add_column(store[:1], "reward", lambda episode: np.arange(len(episode)) / 4, progress=False)


@pytest.mark.parametrize(
    ("change", "told"),
    [
        (lambda store: epireel.label(store[1:2], span=(0, 1), text="x"), "episode_000001 .*spans"),
        (halved, "episode_000000 .*derived"),
        (lambda store: epireel.label(store[2:], exclude=False), "episode_000002 is no longer excluded"),
    ],
)
def test_a_link_notices_edits_and_an_open_one_keeps_its_rows(root, change, told):
    rows = linked_rows(root / "view")
    change(epireel.open(root / "store"))
    with pytest.raises(epireel.StoreError, match=told):
        linked_rows(root / "view")
    assert_edits({key: np.concatenate([rows.values(number)[key] for number in range(3)]) for key in rows.values(0)})


def test_a_link_leaves_out_what_was_excluded_since(root):
    store = epireel.open(root / "store")
    assert linked_rows(root / "view").included(range(3)) == ([0, 1, 2], None)
    epireel.label(store[:1], exclude=True, outcome="discard")
    epireel.remove(store[2:])
    kept, warning = (rows := linked_rows(root / "view")).included(range(3))
    assert kept == [2] and "leaves out 1 episode of the store" in warning
    with pytest.raises(epireel.StoreError, match="label --include"):
        rows.included([0, 1])


def test_a_selection_of_excluded_episodes_alone_is_refused(root):
    call = ("export", root / "store", "--episodes", "*2", "--lerobot", root / "out")
    assert "label --include" in command(*call, status=2) and not (root / "out").exists()


def with_subtasks(root, texts, indexes):
    def columns(episode, length):
        return vectors(episode, length) | {"subtask_index": indexes}

    write_dataset(root, (len(indexes),), columns, {})
    pq.write_table(pa.table({"subtask_index": range(len(texts)), "subtask": texts}), root / "meta/subtasks.parquet")


def subtasks_of(root, rows):
    """By place, as LeRobot looks them up."""
    table = pq.read_table(root / "meta/subtasks.parquet")["subtask"].to_pylist()
    texts = [table[index] if index >= 0 else "" for index in rows["subtask_index"]]
    assert texts == list(rows["subtask"])
    return table, texts


def test_subtasks_keep_their_indices_and_only_the_exported_texts(tmp_path):
    with_subtasks(tmp_path / "set", ["reach", "secret", "lift"], [0, 0, 1, 2, 2, -1])
    epireel.label(converted(tmp_path / "set", tmp_path / "store"), bad=(2, 3), reason="private")
    command("export", tmp_path / "store", "--lerobot", out := tmp_path / "out")
    assert (rows := load(out))["subtask_index"].tolist() == [0, 0, 2, 2, -1]
    assert subtasks_of(out, rows) == (["reach", "unused subtask 1", "lift"], ["reach", "reach", "lift", "lift", ""])


def test_the_subtasks_of_several_datasets_and_of_spans_share_one_table(tmp_path):
    with_subtasks(tmp_path / "src/a", ["reach", "lift"], [0, 1, 1])
    with_subtasks(tmp_path / "src/b", ["pour", "reach"], [0, 0, 1, 1])
    write_dataset(tmp_path / "src/c", (2,), videos={})
    epireel.label(converted(tmp_path / "src", tmp_path / "store")[:1], span=(2, 3), text="drop")
    expected = ["reach", "lift", "drop", "pour", "pour", "reach", "reach", "", ""]
    command("export", tmp_path / "store", "--lerobot", out := tmp_path / "out")
    assert subtasks_of(out, pq.read_table(out / "data/chunk-000/file-000.parquet").to_pydict())[1] == expected
    command("export", tmp_path / "store", "--lerobot", view := tmp_path / "view", "--link")
    linked = linked_rows(view)
    assert [text for episode in range(3) for text in subtasks_of(view, linked.values(episode))[1]] == expected
