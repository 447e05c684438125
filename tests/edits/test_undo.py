"""Undo takes back the newest call, of any kind, or says why not. Redo takes back an undo."""

import shutil

import pytest

import epireel
from support.commands import command, converted, files_of
from support.edits import IDS, add, bad_rows, column, double
from support.history import assert_plain_tools_agree, seen

CALLS = {
    "label": lambda path: epireel.label(path, episodes="lab/[ab]", task="pour", span=(0, 9), text="reach"),
    "shift": lambda path: epireel.shift(path, "front", 3, episodes="lab/[ab]"),
    "add-column": lambda path: epireel.add_column(path, "reward", double, episodes="lab/[ab]"),
    "check": lambda path: epireel.check(path, mark=True, limits={"black": 20}, episodes="lab/[ab]", workers=1),
    "convert": lambda path: add(path, "lab/c", seed=9, overwrite=True),
}


def undo(path, *flags, status=0):
    return command("label", path, "--undo", *flags, status=status)


def redo(path, *flags, status=0):
    return command("label", path, "--redo", *flags, status=status)


def test_every_kind_of_call_is_undone_and_redone_in_turn(small):
    states = [seen(small)]
    for call in CALLS.values():
        call(small)
        states.append(seen(small))
    arrays = files_of(small / "arrays.zarr")
    for _ in range(2):
        for kind, state in zip(reversed(CALLS), reversed(states[:-1]), strict=True):
            assert f"({kind}" in undo(small) and seen(small) == state
            assert_plain_tools_agree(small)
        assert "added 1 episode" in undo(small, status=2)
        for state in states[1:]:
            redo(small)
            assert seen(small) == state
        assert "nothing to redo" in redo(small, status=2)
    assert files_of(small / "arrays.zarr") == arrays and "Note" not in command("verify", small, "--deep")


def test_a_new_call_ends_what_could_be_redone(small):
    epireel.label(small, task="one"), epireel.label(small, undo=True), epireel.label(small, task="two")
    assert "nothing to redo" in redo(small, status=2)
    epireel.label(small, undo=True)
    assert epireel.label(small, redo=True) == IDS and column(small, "task") == ["two"] * 3
    redo(small, status=2)


@pytest.mark.parametrize(
    ("call", "cause"),
    [(lambda path: epireel.remove(path, episodes="lab/c"), "permanent"), (lambda path: add(path, "lab/d"), "added")],
)
def test_it_goes_past_a_call_that_must_stay_only_when_asked(small, call, cause):
    epireel.label(small, task="pour")
    call(small)
    before = files_of(small)
    assert cause in undo(small, status=2) and cause in undo(small, status=2) and files_of(small) == before
    undo(small, "--episodes", "*")
    assert set(column(small, "task")) == {None}
    assert "no edit" in undo(small, "--episodes", "*", status=2) and column(small, "outcome")[:2] == [
        "success",
        "failure",
    ]


def test_a_selection_is_undone_alone_and_the_rest_later(small):
    epireel.label(small, task="pour"), epireel.label(small, episodes="lab/c", outcome="partial")
    assert epireel.label(epireel.open(small)[0], undo=True) == ["lab/a"]
    assert column(small, "task") == [None, "pour", "pour"] and column(small, "outcome")[2] == "partial"
    assert [epireel.label(epireel.open(small), undo=True) for _ in range(2)] == [["lab/c"], ["lab/b", "lab/c"]]
    assert epireel.label(small, episodes="lab/a", redo=True) == ["lab/a"] and column(small, "task") == [
        "pour",
        None,
        None,
    ]


def test_a_flag_that_was_undone_is_set_by_the_same_script_again(small):
    assert add(small, "lab/c", seed=2, outcome="partial").relabelled
    undo(small)
    assert column(small, "outcome")[2] is None and add(small, "lab/c", seed=2, outcome="partial").relabelled


@pytest.mark.parametrize("kind", CALLS)
def test_after_pruning_edits_are_still_undone_and_the_rest_is_refused(small, kind):
    before = seen(small)
    CALLS[kind](small), epireel.prune(small)
    after = seen(small)
    if kind in ("check", "convert"):
        assert "pruned" in undo(small, status=2) and seen(small) == after
        return
    undo(small)
    assert seen(small) == before
    redo(small)
    assert seen(small) == after


def test_a_repair_is_not_undone_to_damaged_files(small):
    next(small.glob("arrays.zarr/lab_c*/front/c.*")).write_bytes(b"damaged")
    frames = epireel.open(small)[0]["front"][:]
    with epireel.writer(small, repair=True, progress=False) as writer:
        state = epireel.open(small)[2]["state"].astype(int)
        assert writer.add("lab/c", fps=10, streams={"front": frames}, state=state, action=state + 1).converted
    assert "damaged" in undo(small, status=2)


@pytest.mark.parametrize("kind", ["label", "shift", "add-column", "check"])
def test_an_undo_and_a_redo_reach_a_copy(small, tmp_path, kind):
    CALLS[kind](small)
    converted(small, copy := tmp_path / "copy")
    for step in (undo, redo, undo):
        step(small)
        converted(small, copy), converted(copy, small)
        assert seen(copy) == seen(small)
    assert not bad_rows(copy) and column(copy, "task") == [None] * 3


def test_a_merge_is_undone_whole(small, tmp_path):
    before, copy = seen(small), shutil.copytree(small, tmp_path / "copy")
    CALLS["label"](copy), CALLS["shift"](copy), CALLS["add-column"](copy)
    converted(copy, small), undo(small)
    assert seen(small) == before
    redo(small)
    assert seen(small) == seen(copy)


def test_an_undo_keeps_what_a_later_merge_has_brought_unnoticed(small, tmp_path):
    converted(small, copy := tmp_path / "copy")
    epireel.label(copy, task="theirs")
    epireel.label(small, fields={"operator": "A"}), epireel.label(small, task="mine")
    assert not epireel.convert(copy, small).relabelled
    undo(small), undo(small)
    converted(small, copy)
    assert column(small, "task") == column(copy, "task") == ["theirs"] * 3


@pytest.mark.parametrize("kind", ["check", "convert"])
def test_a_selection_reaches_past_a_call_whose_earlier_files_are_pruned(small, kind):
    epireel.label(small, episodes="lab/[ab]", fields={"operator": "A"})
    CALLS[kind](small), epireel.prune(small)
    masks = column(small, "bad_intervals"), column(small, "arrays")
    undo(small, status=2), undo(small, "--episodes", "*")
    assert column(small, "fields") == ["{}"] * 3 and (column(small, "bad_intervals"), column(small, "arrays")) == masks


def test_an_edit_is_undone_though_its_earlier_table_is_damaged(small):
    before = seen(small)
    CALLS["label"](small)
    next(small.glob("history/tables/*")).write_bytes(b"damaged")
    undo(small)
    assert seen(small) == before


def test_it_is_refused_where_an_episode_or_an_entry_of_the_log_cannot_be_read(small, tmp_path):
    epireel.label(small, task="pour")
    damaged = shutil.copytree(small, tmp_path / "damaged")
    (damaged / column(damaged, "record")[0]).write_text("damaged"), (damaged / "episodes.parquet").unlink()
    assert "lab_a" in undo(damaged, status=1)
    add(small, "lab/d", seed=7), (small / "history/calls/5.json").unlink()
    assert "not in the log" in undo(small, status=2) and column(small, "task")[:3] == ["pour"] * 3
