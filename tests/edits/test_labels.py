"""`epireel.label`: ranges, exclusions, spans, fields and likely typos."""

import json

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import epireel
from support.commands import command, files_of
from support.edits import ROWS, add, bad_rows, column, plain_table

A = ("--episodes", "lab/a")


@pytest.mark.parametrize(
    ("flags", "rows"),
    [
        (["--bad", "5:8", "--bad", "20:22"], [5, 6, 7, 20, 21]),
        (["--bad", "37:"], [37, 38, 39]),
        (["--bad", ":2"], [0, 1]),
        (["--bad", "0.3s:0.55s"], [3, 4, 5]),
        (["--bad", "3.8s:4s"], [38, 39]),
        (["--bad", "3.75 s:"], [38, 39]),
    ],
)
def test_ranges(small, flags, rows):
    command("label", small, *A, *flags, "--reason", "blur")
    assert bad_rows(small) == rows


def test_seconds_go_by_the_rows_own_times(tmp_path):
    with epireel.writer(tmp_path, progress=False) as writer:
        writer.add("lab/a", timestamps_ns=10**18 + np.array([0, 1, 2, 30, 31, 32]) * 10**8, state=np.zeros(6))
    epireel.label(tmp_path, bad=["0.2s:3.1s", (5, None)], reason=["a", "b"])
    assert epireel.open(tmp_path)[0].table["bad_reasons"].to_pylist() == [[], [], ["a"], ["a"], [], ["b"]]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--bad", "40:", "--reason", "x"], "40 rows"),
        (["--bad", "3s:9s", "--reason", "x"], "4.00 s"),
        (["--bad", "4:6s", "--reason", "x"], "mixes"),
        (["--bad", "1.5:3", "--reason", "x"], "START:STOP"),
        (["--bad", "0.11s:0.12s", "--reason", "x"], "No row"),
        (["--bad", "1:2", "--bad", "3:4", "--bad", "5:6", "--reason", "x", "--reason", "y"], "3 ranges"),
        (["--span", "1:2"], "--text"),
        (["--span", "1:2", "--span", "30:50", "--text", "x"], "40 rows"),
        (["--set", "outcome=x"], "--set-outcome"),
        (["--set", "fps=3"], "fps is"),
        (["--set", "front=3"], "key front"),
        (["--set", "a<b=3"], "'a<b'"),
        (["--set", "a="], "--unset"),
        (["--set", "a=" + "x" * 10_001], "10,000"),
        (["--set", "a=1", "--set", "a=2"], "different values"),
        (["--unset", "nothing"], "'nothing'"),
        (["--exclude", "--include"], "different values"),
        (["--undo", "--exclude"], "cannot be combined"),
    ],
)
def test_a_wrong_edit_changes_nothing(small, flags, cause):
    before = files_of(small)
    assert cause in command("label", small, *A, *flags, status=2)
    assert files_of(small) == before


def test_an_excluded_episode_is_listed_and_left_out(small):
    command("label", small, "--episodes", "lab/b", "--exclude")
    store = epireel.open(small)
    assert column(small, "excluded") == [False, True, False] and store["lab/b"]["front"][3].max() == 15
    for use, expected in (
        (lambda: {sample["episode"] for sample in store.windows(10)}, {"lab/a", "lab/c"}),
        (lambda: {sample["episode"] for sample in store.windows(10).shuffled()}, {"lab/a", "lab/c"}),
        (lambda: store.stats("state")["count"].tolist(), [2 * ROWS] * 2),
        (lambda: sorted(episode.id for side in store.split(1) for episode in side), ["lab/a", "lab/c"]),
    ):
        with pytest.warns(UserWarning, match="1 excluded"):
            assert use() == expected
    assert "lab/b (excluded)" in command("info", small)
    command("verify", small)
    command("label", small, "--where", "excluded=true", "--include")
    assert len(epireel.open(small).windows(10)) == 12 and column(small, "requires") == [[]] * 3


@pytest.mark.pins
def test_spans_are_in_tables_and_windows(small):
    before = epireel.open(small)
    command("label", small, *A, "--span", "10:30", "--text", "reach", "--span", "20:", "--text", "grasp")
    command("label", small, *A, "--unspan", "35:")
    expected = [None] * 10 + ["reach"] * 10 + ["grasp"] * 15 + [None] * 5
    store = epireel.open(small)
    assert plain_table(small)["span"].to_pylist() == store[0]["span"].tolist() == expected
    assert [sample["span"] for sample in store.windows(10, keys=["span"])][:6] == [
        "",
        "reach",
        "grasp",
        "grasp",
        "",
        "",
    ]
    reaching = store.windows(1, keys=[], where=pc.field("span") == "reach")
    assert [sample["frame_start"] for sample in reaching] == list(range(10, 20))
    assert "span" not in before[0].table.column_names and not bad_rows(small)
    assert "grasp  15" in command("info", small)


@pytest.mark.pins
def test_fields_are_typed_and_can_be_selected_split_and_weighted_by(small, tmp_path):
    command("label", small, "--episodes", "*", "--set", "operator=A", "--set", "rig=007", "--set", "score=3")
    epireel.label(small, episodes="lab/c", fields={"operator": "B", "score": np.float32(4.5), "ok": True})
    store = epireel.open(small)
    expected = {"operator": ["A", "A", "B"], "rig": ["007"] * 3, "score": [3, 3, 4.5], "ok": [None, None, True]}
    assert pq.read_table(small / "episodes.parquet", columns=list(expected)).to_pydict() == expected
    assert len(store.select(operator="A")) == 2 and len(store.select(pc.field("score") > 4)) == 1
    with pytest.warns(UserWarning, match="operator 'A', 'B'"):
        store.split(1e-9, by="operator")
    windows = store.windows(1, keys=["operator", "score"])
    drawn = [sample["operator"] for sample in windows.shuffled(weights={"A": 1, "B": 3}, by="operator")]
    assert drawn.count("B") == 3 * drawn.count("A") and windows[-1]["score"] == 4.5
    add(tmp_path / "other", "lab/d")
    assert epireel.open([small, tmp_path / "other"]).catalog["operator"].to_pylist() == ["A", "A", "B", None]
    assert "reads as text" in command("label", small, *A, "--set", "score=high")
    assert column(small, "score") == ["high", "3", "4.5"] and len(epireel.open(small).select(score=3)) == 1
    command("label", small, "--episodes", "*", "--unset", "score")
    assert "score" not in epireel.open(small).catalog.column_names
    command("verify", small)


def test_a_likely_typo_is_pointed_out(small):
    said = command("label", small, *A, "--set-outcome", "fail")
    assert "'fail'" in said and "Did you mean 'failure'?" in said
    assert "new class" in command("label", small, *A, "--set-outcome", "discard")
    assert "new class" not in command("label", small, *A, "--set-outcome", "failure", "--set", "operator=Ann")
    assert "similar to operator" in command("label", small, *A, "--set", "operater=Ann")
    with pytest.warns(UserWarning, match="'Ann'"):
        epireel.label(small, episodes="lab/b", fields={"operator": "ann"})
    episode = epireel.open(small)[0]
    assert (episode.task, episode.outcome) == (None, "failure")


def test_info_explains_good_rows_outside_the_segments(store, store_path):
    outside = 0
    for episode in store:
        inside = {row for start, stop in episode.segments for row in range(start, stop)}
        outside += len(set(np.flatnonzero(~episode["bad"]).tolist()) - inside)
    assert outside and f"{outside} good rows" in command("info", store_path)
    assert not json.loads(command("info", store_path, "--json", "--where", "source=karma"))["good_frames_in_no_segment"]


def test_numbers_in_fields_keep_their_value(small):
    assert "number 1.1" in command("label", small, *A, "--set", "a=1.10", "--set", 'b="1.10"', "--set", "c=0")
    store = epireel.open(small)
    assert column(small, "b")[0] == "1.10" and not len(store.select(c=0.5)) and len(store.select(c=0.0)) == 1
