"""Excluding, removing, spans, fields, derived columns and undo."""

import hashlib
import json
import shutil
import time

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import epireel
from epireel.cli import cli
from support.commands import command, converted, files_of, refusal
from support.edits import IDS, ROWS, add, bad_rows, column
from support.recordings import edit_json, karma_episode, write_camera

A = ("--episodes", "lab/a")


def plain_table(path, number=0):
    return pq.read_table(path / pq.read_table(path / "episodes.parquet")["table"][number].as_py())


def double(episode):
    return 2 * episode["state"][:, 0]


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
        (["--bad", "40:", "--reason", "x"], "has 40 rows"),
        (["--bad", "3s:9s", "--reason", "x"], "lasts 4.00 s"),
        (["--bad", "4:6s", "--reason", "x"], "mixes rows and seconds"),
        (["--bad", "1.5:3", "--reason", "x"], "is not START:STOP"),
        (["--bad", "0.11s:0.12s", "--reason", "x"], "No row"),
        (["--bad", "1:2", "--bad", "3:4", "--bad", "5:6", "--reason", "x", "--reason", "y"], "one each"),
        (["--span", "1:2"], "--text"),
        (["--span", "1:2", "--span", "30:50", "--text", "x"], "has 40 rows"),
        (["--set", "outcome=x"], "--set-outcome"),
        (["--set", "fps=3"], "own names"),
        (["--set", "front=3"], "has a key front"),
        (["--set", "a<b=3"], "cannot be a name"),
        (["--set", "a="], "--unset"),
        (["--set", "a=" + "x" * 10_001], "limit"),
        (["--set", "a=1", "--set", "a=2"], "two things"),
        (["--unset", "nothing"], "no field"),
        (["--exclude", "--include"], "two things"),
        (["--undo", "--exclude"], "go alone"),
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
        with pytest.warns(UserWarning, match="1 excluded episode, of 3"):
            assert use() == expected
    assert "lab/b (excluded)" in command("info", small) and "No problems" in command("verify", small)
    command("label", small, "--where", "excluded=true", "--include")
    assert len(epireel.open(small).windows(10)) == 12 and column(small, "requires") == [[]] * 3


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


def test_fields_are_typed_and_can_be_selected_split_and_weighted_by(small, tmp_path):
    command("label", small, "--episodes", "*", "--set", "operator=A", "--set", "rig=007", "--set", "score=3")
    epireel.label(small, episodes="lab/c", fields={"operator": "B", "score": np.float32(4.5), "ok": True})
    store = epireel.open(small)
    expected = {"operator": ["A", "A", "B"], "rig": ["007"] * 3, "score": [3, 3, 4.5], "ok": [None, None, True]}
    assert pq.read_table(small / "episodes.parquet", columns=list(expected)).to_pydict() == expected
    assert len(store.select(operator="A")) == 2 and len(store.select(pc.field("score") > 4)) == 1
    with pytest.warns(UserWarning, match="no validation episode of .*the operator 'A', 'B'"):
        store.split(1e-9, by="operator")
    windows = store.windows(1, keys=["operator", "score"])
    drawn = [sample["operator"] for sample in windows.shuffled(weights={"A": 1, "B": 3}, by="operator")]
    assert drawn.count("B") == 3 * drawn.count("A") and windows[-1]["score"] == 4.5
    add(tmp_path / "other", "lab/d")
    assert epireel.open([small, tmp_path / "other"]).catalog["operator"].to_pylist() == ["A", "A", "B", None]
    assert "reads as text" in command("label", small, *A, "--set", "score=high")
    assert column(small, "score") == ["high", "3", "4.5"] and len(epireel.open(small).select(score=3)) == 1
    command("label", small, "--episodes", "*", "--unset", "score")
    assert "score" not in epireel.open(small).catalog.column_names and "No problems" in command("verify", small)


def test_a_slip_of_the_pen_is_pointed_out(small):
    said = command("label", small, *A, "--set-outcome", "fail")
    assert "'fail' makes a new class" in said and "Did you mean 'failure'?" in said
    assert "new class" in command("label", small, *A, "--set-outcome", "discard")
    assert "new class" not in command("label", small, *A, "--set-outcome", "failure", "--set", "operator=Ann")
    assert "beside operator" in command("label", small, *A, "--set", "operater=Ann")
    with pytest.warns(UserWarning, match="beside 'Ann'"):
        epireel.label(small, episodes="lab/b", fields={"operator": "ann"})
    episode = epireel.open(small)[0]
    assert (episode.task, episode.outcome) == (None, "failure")


def test_a_derived_column_is_a_key_like_any_other(small):
    arrays = files_of(small / "arrays.zarr")
    assert epireel.add_column(small, "reward", double) == IDS and epireel.add_column(small, "reward", double) == []
    first = epireel.open(small)
    assert plain_table(small)["reward"].to_pylist() == list(range(0, 2 * ROWS, 2))
    assert first.windows(2, keys=["reward"])[1]["reward"].tolist() == [4, 6] and first.stats("reward")["max"] == 78
    epireel.add_column(small, "reward", lambda each: np.full((ROWS, 2), 0.5 if each.outcome else 0))
    assert epireel.open(small).windows(1)[-1]["reward"].tolist() == [[0, 0]]
    assert first[2]["reward"][3] == 6  # it was open before
    assert files_of(small / "arrays.zarr") == arrays and "No problems" in command("verify", small)
    epireel.label(small, undo=True)
    assert epireel.open(small)[1]["reward"][3] == 6
    command("label", small, "--episodes", "*", "--unset", "reward")
    assert "reward" not in epireel.open(small)[0] and "reward" not in plain_table(small).column_names


@pytest.mark.parametrize(
    ("name", "function", "cause"),
    [
        ("front", double, "from its recording"),
        ("action", double, "own names"),
        ("r", lambda each: np.zeros(ROWS - 1), "has 40 rows"),
        ("r", lambda each: 1.0, "set a field"),
        ("r", lambda each: None, "is None"),
        ("r", lambda each: ["a"] * ROWS, "use spans"),
        ("r", lambda each: np.zeros((ROWS, 1 + (each.id == "lab/c"))), "one shape"),
    ],
)
def test_a_column_that_does_not_fit_changes_nothing(small, name, function, cause):
    before = files_of(small)
    with pytest.raises(epireel.UsageError, match=cause):
        epireel.add_column(small, name, function)
    assert files_of(small) == before


def test_add_column_from_the_command_line(small, tmp_path):
    (script := tmp_path / "rewards.py").write_text("def last(episode):\n    return episode['frame_index'] == 39\n")
    assert "Changed 1 of 1" in command("add-column", small, "done", f"{script}:last", *A)
    assert np.flatnonzero(epireel.open(small)[0]["done"]).tolist() == [39]
    assert "is no function" in command("add-column", small, "done", f"{script}:first", status=2)


def test_undo_takes_back_one_call_at_a_time(tmp_path):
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
        assert "Took back" in command("label", path, "--undo")
        assert seen() == expected
    assert "no edit to take back" in command("label", path, "--undo", status=2)


@pytest.mark.heavy
def test_every_edit_outlives_overwrite_repair_a_shift_and_a_copy(tmp_path):
    def edits_in(place):
        (episode,) = store = epireel.open(place)
        assert "No problems" in command("verify", place, "--against", folder)
        texts = episode.table.select(["span", "reward"]).to_pydict()
        return texts, episode["bad"][:40].tolist(), store.catalog.select(["operator", "excluded"]).to_pylist()

    folder, path = karma_episode(tmp_path / "in"), tmp_path / "store"
    converted(folder, path)
    epireel.label(path, span=(3, 9), text="reach", fields={"operator": "A"}, exclude=True, bad=(1, 2), reason="blur")
    epireel.add_column(path, "reward", lambda each: np.ones(len(each)))
    epireel.add_column(path, "reward", double)
    expected = edits_in(path)
    assert "compute these columns again: reward" in str(epireel.shift(path, "camera_top", 2))
    assert edits_in(path) == expected
    converted(folder, path, profile="raw", overwrite=True)
    assert edits_in(path) == expected
    converted(path, tmp_path / "copy")
    assert edits_in(tmp_path / "copy") == expected
    epireel.shift(path, "camera_top", total=0)
    next((path / "records").iterdir()).write_text("damaged")
    converted(folder, path, repair=True)
    assert edits_in(path) == expected
    epireel.label(tmp_path / "copy", undo=True), epireel.label(tmp_path / "copy", undo=True)
    assert epireel.open(tmp_path / "copy")[0]["reward"].tolist() == [1] * 60


@pytest.mark.parametrize("kind", ["span", "column"])
def test_edits_of_rows_never_land_on_other_moments(tmp_path, kind):
    folder, path = karma_episode(tmp_path / "in"), tmp_path / "store"
    converted(folder, path)
    epireel.label(path, span=(3, 9), text="x") if kind == "span" else epireel.add_column(path, "reward", double)
    write_camera(folder, "camera_top", np.arange(50) / 29)
    assert ("--unspan" if kind == "span" else "--unset reward") in refusal(folder, path, overwrite=True)
    epireel.label(path, **{"unspan": ":"} if kind == "span" else {"fields": {"reward": None}})
    assert len(converted(folder, path, overwrite=True)[0]) == 50
    assert "other" in command("label", path, "--undo", status=2)


@pytest.mark.heavy
def test_remove_lists_asks_and_is_not_undone_by_a_convert(recordings, own_store, tmp_path):
    ids, before = column(own_store, "id"), epireel.open(own_store)
    files, gone = files_of(own_store), ("remove", str(own_store), "--episodes", ids[0])
    for answer in ("", "n\n"):
        result = CliRunner().invoke(cli, gone, input=answer)
        assert result.exit_code == 2 and f"{ids[0]}  (296 rows" in result.output and files_of(own_store) == files
    assert CliRunner().invoke(cli, gone, input="yes\n").exit_code == 0
    assert epireel.remove(before[1]) == ids[1:2] and column(own_store, "id") == ids[2:]
    left = [name for name in files_of(own_store) if "karma" in name]
    assert len(left) == 2 and all(name.startswith("records/") for name in left)
    with pytest.raises(epireel.StoreError, match="was removed after"):
        before[0]["state"]
    for source in (recordings, shutil.copytree(recordings, tmp_path / "copy")):
        said = command("convert", source, "--out", own_store, "--repair")
        assert "0 converted, 6 skipped" in said and "--restore ID brings it back" in said
    said = command("verify", own_store, "--against", recordings)
    assert "No problems" in said and "was removed from the store" in said and "not safe to delete" in said
    (own_store / "episodes.parquet").unlink()
    assert column(own_store, "id") == ids[2:]
    assert converted(recordings, own_store, restore="*").catalog["id"].to_pylist() == ids
    assert len(files_of(own_store)) == len(files)


def test_remove_needs_a_selection_and_another_recording_is_not_dropped_in_silence(small):
    with pytest.raises(epireel.UsageError, match="Say which"):
        epireel.remove(small)
    for change in (lambda: add(small, "lab/a", seed=7, overwrite=True), lambda: epireel.label(small, task="keep")):
        stale = epireel.open(small)
        change()
        with pytest.raises(epireel.UsageError, match="has changed since"):
            epireel.remove(stale)
    assert "Removed 3 episodes" in command("remove", small, "--episodes", "*", "--yes")
    assert not len(epireel.open(small)) and add(small, "lab/b", seed=1).skipped == ["lab/b"]
    with pytest.raises(epireel.ConvertError, match="was removed"):
        add(small, "lab/b", seed=9)


def test_info_explains_good_rows_outside_the_segments(store, store_path):
    outside = 0
    for episode in store:
        inside = {row for start, stop in episode.segments for row in range(start, stop)}
        outside += len(set(np.flatnonzero(~episode["bad"]).tolist()) - inside)
    assert outside and f"No segment holds {outside} good rows" in command("info", store_path)
    assert not json.loads(command("info", store_path, "--json", "--where", "source=karma"))["good_frames_in_no_segment"]


def test_a_removed_episode_hinders_no_repair_and_no_check(tmp_path):
    folder, path = karma_episode(tmp_path / "in"), tmp_path / "store"
    epireel.remove(converted(folder, path, profile="raw"))
    assert not len(converted(folder, path, repair=True)) and not len(converted(folder, path, profile="raw", check=True))


def test_one_call_is_undone_whole_though_a_clock_was_ahead(small, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(time, "time_ns", lambda: int((time.time() + 600) * 1e9))
        epireel.label(small, episodes="lab/b", task="early")
    epireel.label(small, exclude=True)
    assert "Undone in lab/c: excluded True" in command("label", small, "--undo")
    assert column(small, "excluded") == [False] * 3 and column(small, "task")[1] == "early"


def test_a_derived_column_keeps_its_precision_and_has_one_type(small):
    epireel.add_column(small, "when", lambda each: 1780000000 + np.arange(ROWS) / 30, episodes="lab/a")
    epireel.add_column(small, "when", lambda each: np.arange(ROWS), episodes="lab/[bc]")
    assert len({sample["when"].item() for sample in epireel.open(small).windows(1, keys=["when"])}) == 2 * ROWS
    epireel.add_column(small, "count", lambda each: np.arange(ROWS), episodes="lab/a")
    with pytest.raises(epireel.UsageError, match="int64 in other episodes"):
        epireel.add_column(small, "count", lambda each: np.arange(ROWS) / 2, episodes="lab/b")


def test_numbers_in_fields_are_not_bent(small):
    assert "is the number 1.1" in command("label", small, *A, "--set", "a=1.10", "--set", 'b="1.10"', "--set", "c=0")
    store = epireel.open(small)
    assert column(small, "b")[0] == "1.10" and not len(store.select(c=0.5)) and len(store.select(c=0.0)) == 1


def test_edits_survive_a_catalog_that_the_first_release_wrote_again(small):
    epireel.label(small, episodes="lab/a", span=(0, 5), text="reach", fields={"operator": "A"})
    table = pq.read_table(small / "episodes.parquet")
    pq.write_table(table.select(table.column_names[: table.column_names.index("excluded")]), small / "episodes.parquet")
    digest = hashlib.sha256((small / "episodes.parquet").read_bytes()).hexdigest()
    edit_json(small / "epireel.json", lambda marker: marker.update(catalog=digest))
    assert epireel.open(small).select(operator="A").windows(5, keys=["span"])[0]["span"] == "reach"
