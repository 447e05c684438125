"""`epireel.add_column`."""

import numpy as np
import pytest

import epireel
from support.commands import command, files_of
from support.edits import IDS, ROWS, double, plain_table

A = ("--episodes", "lab/a")


def test_a_derived_column_is_a_key_like_any_other(small):
    arrays = files_of(small / "arrays.zarr")
    assert epireel.add_column(small, "reward", double) == IDS and epireel.add_column(small, "reward", double) == []
    first = epireel.open(small)
    assert plain_table(small)["reward"].to_pylist() == list(range(0, 2 * ROWS, 2))
    assert first.windows(2, keys=["reward"])[1]["reward"].tolist() == [4, 6] and first.stats("reward")["max"] == 78
    epireel.add_column(small, "reward", lambda each: np.full((ROWS, 2), 0.5 if each.outcome else 0))
    assert epireel.open(small).windows(1)[-1]["reward"].tolist() == [[0, 0]]
    assert first[2]["reward"][3] == 6  # it was open before
    assert files_of(small / "arrays.zarr") == arrays
    command("verify", small)
    epireel.label(small, undo=True)
    assert epireel.open(small)[1]["reward"][3] == 6
    command("label", small, "--episodes", "*", "--unset", "reward")
    assert "reward" not in epireel.open(small)[0] and "reward" not in plain_table(small).column_names


@pytest.mark.parametrize(
    ("name", "function", "cause"),
    [
        ("front", double, "key front"),
        ("action", double, "action is"),
        ("r", lambda each: np.zeros(ROWS - 1), "40 rows"),
        ("r", lambda each: 1.0, "field"),
        ("r", lambda each: None, "None"),
        ("r", lambda each: ["a"] * ROWS, "spans"),
        ("r", lambda each: np.zeros((ROWS, 1 + (each.id == "lab/c"))), r"\(2,\) in lab/c"),
    ],
)
def test_a_column_that_does_not_fit_changes_nothing(small, name, function, cause):
    before = files_of(small)
    with pytest.raises(epireel.UsageError, match=cause):
        epireel.add_column(small, name, function)
    assert files_of(small) == before


@pytest.mark.pins
def test_a_derived_column_keeps_its_precision_and_has_one_type(small):
    epireel.add_column(small, "when", lambda each: 1780000000 + np.arange(ROWS) / 30, episodes="lab/a")
    epireel.add_column(small, "when", lambda each: np.arange(ROWS), episodes="lab/[bc]")
    assert len({sample["when"].item() for sample in epireel.open(small).windows(1, keys=["when"])}) == 2 * ROWS
    epireel.add_column(small, "count", lambda each: np.arange(ROWS), episodes="lab/a")
    with pytest.raises(epireel.UsageError, match="int64"):
        epireel.add_column(small, "count", lambda each: np.arange(ROWS) / 2, episodes="lab/b")


def test_add_column_from_the_command_line(small, tmp_path):
    (script := tmp_path / "rewards.py").write_text("def last(episode):\n    return episode['frame_index'] == 39\n")
    assert "1 of 1" in command("add-column", small, "done", f"{script}:last", *A)
    assert np.flatnonzero(epireel.open(small)[0]["done"]).tolist() == [39]
    assert "rewards.py:first" in command("add-column", small, "done", f"{script}:first", status=2)
