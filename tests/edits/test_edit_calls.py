"""What all kinds of edit share: one call is undone whole, and edits survive later conversions."""

import time

import numpy as np
import pytest

import epireel
from support.commands import command, converted, refusal
from support.edits import add, column, double
from support.recordings import karma_episode, write_camera


def test_undo_goes_back_one_call_at_a_time(tmp_path):
    def seen():
        episodes = epireel.open(path)
        return [(each.table.to_pydict(), each["front"][:].tobytes(), each.outcome) for each in episodes], [
            (row["excluded"], row["fields"]) for row in episodes.catalog.to_pylist()
        ]

    began, path, states = time.time_ns(), tmp_path / "store", []
    add(path, "lab/a"), add(path, "lab/b")
    for edit in (
        lambda: epireel.label(path, outcome="failure", bad=(2, 9), reason="blur"),
        lambda: epireel.label(path, episodes="lab/b", span=(0, 20), text="reach", fields={"operator": "A"}),
        lambda: epireel.add_column(path, "reward", double),
        lambda: epireel.shift(path, "front", 3, episodes="lab/b"),
        lambda: epireel.label(path, unmark=(4, 6), exclude=True),
    ):
        states.append(seen())
        edit()
    epireel.label(path, outcome="failure")  # it changes nothing, so undo passes over it
    log = epireel.open(path)[1].metadata["labels"]["edits"]
    assert len(log) == 8 and all(began < edit["at"] < time.time_ns() for edit in log)
    for expected in reversed(states):
        command("label", path, "--undo")
        assert seen() == expected
    assert "no edit" in command("label", path, "--undo", "--episodes", "*", status=2)


def test_one_call_is_undone_whole_though_a_clock_was_ahead(small, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(time, "time_ns", lambda: int((time.time() + 600) * 1e9))
        epireel.label(small, episodes="lab/b", task="early")
    epireel.label(small, exclude=True)
    assert "lab/c: excluded True" in command("label", small, "--undo")
    assert column(small, "excluded") == [False] * 3 and column(small, "task")[1] == "early"


@pytest.mark.heavy
def test_every_edit_survives_overwrite_repair_a_shift_and_a_copy(tmp_path):
    def edits_in(place):
        (episode,) = store = epireel.open(place)
        command("verify", place, "--against", folder)
        texts = episode.table.select(["span", "reward"]).to_pydict()
        return texts, episode["bad"][:40].tolist(), store.catalog.select(["operator", "excluded"]).to_pylist()

    folder, path = karma_episode(tmp_path / "in"), tmp_path / "store"
    converted(folder, path)
    epireel.label(path, span=(3, 9), text="reach", fields={"operator": "A"}, exclude=True, bad=(1, 2), reason="blur")
    epireel.add_column(path, "reward", lambda each: np.ones(len(each)))
    epireel.add_column(path, "reward", double)
    expected = edits_in(path)
    summary = epireel.shift(path, "camera_top", 2)
    assert summary.derived_left == ["reward"] and "reward" in str(summary)
    assert edits_in(path) == expected
    converted(folder, path, profile="raw", overwrite=True)
    assert edits_in(path) == expected
    converted(path, tmp_path / "copy")
    assert edits_in(tmp_path / "copy") == expected
    epireel.shift(path, "camera_top", total=0)
    next((path / "records").iterdir()).write_text("damaged")
    converted(folder, path, repair=True)
    assert edits_in(path) == expected
    for _ in range(2):
        epireel.label(tmp_path / "copy", episodes="*", undo=True)
    assert epireel.open(tmp_path / "copy")[0]["reward"].tolist() == [1] * 60


@pytest.mark.parametrize("kind", ["span", "column"])
def test_edits_of_rows_never_move_to_other_moments(tmp_path, kind):
    folder, path = karma_episode(tmp_path / "in"), tmp_path / "store"
    converted(folder, path)
    epireel.label(path, span=(3, 9), text="x") if kind == "span" else epireel.add_column(path, "reward", double)
    write_camera(folder, "camera_top", np.arange(50) / 29)
    assert ("--unspan" if kind == "span" else "--unset reward") in refusal(folder, path, overwrite=True)
    epireel.label(path, **{"unspan": ":"} if kind == "span" else {"fields": {"reward": None}})
    assert len(converted(folder, path, overwrite=True)[0]) == 50
    epireel.prune(path)
    assert "pruned" in command("label", path, "--undo", status=2)
    assert "other" in command("label", path, "--undo", "--episodes", "*", status=2)
