"""A second run after the source's labels or the mapping have changed."""

import numpy as np
import pytest

import epireel
from support import recordings
from support.commands import command, converted, refusal
from support.mapped import SECOND, two_arms, with_flag
from support.recordings import number_of

BY_SPAN = {"mapping": {"cut": {"by": "span"}}}


def with_spans(path, *spans):
    times = np.arange(300) * SECOND // 100 + 3_000_000
    with epireel.writer(path, progress=False) as writer:
        signals = {"imu": {"timestamp_ns": times, "x": np.arange(300)}}
        writer.add("lab/a", fps=30, state=np.arange(90.0)[:, None], signals=signals)
    epireel.label(path, span=list(spans), text=[f"from {start}" for start, _ in spans])
    return path


def rows_of(path):
    return [(int(each["state"][0, 0]), int(each["state"][-1, 0]) + 1) for each in epireel.open(path)]


def test_cuts_follow_the_spans_and_have_their_share_of_a_signal(tmp_path):
    source, out = with_spans(tmp_path / "store", (0, 30), (30, 60), (60, 90)), tmp_path / "out"
    assert converted(source, out, **BY_SPAN)[1].signal("imu")["x"].to_pylist() == list(range(99, 200))
    epireel.label(source, unspan=(0, 30))
    converted(source, out, **BY_SPAN)
    assert rows_of(out) == [(30, 60), (60, 90)]


@pytest.mark.parametrize("edit", [{"span": (0, 32)}, {"span": (0, 10)}, {"unspan": (10, 30)}, {"span": (55, 70)}])
def test_new_spans_neither_bring_a_removed_cut_back_nor_keep_another_out(edit, tmp_path):
    source, out = with_spans(tmp_path / "store", (10, 30), (30, 60), (60, 90)), tmp_path / "out"
    converted(source, out, **BY_SPAN)
    epireel.remove(out, episodes="*cut001")
    epireel.label(source, bad=(70, 72), reason="blur")
    assert np.flatnonzero(converted(source, out, **BY_SPAN)[1]["bad"]).tolist() == [10, 11]
    epireel.label(source, **edit, **({"text": "new"} if "span" in edit else {}))
    assert "cut001 was removed from the store" in refusal(source, out, **BY_SPAN)
    assert rows_of(out) == [(10, 30), (60, 90)]


def test_a_removed_cut_whose_span_is_deleted_is_in_nobodys_way(tmp_path):
    source, out = with_spans(tmp_path / "store", (0, 30), (30, 60)), tmp_path / "out"
    converted(source, out, **BY_SPAN)
    epireel.remove(out, episodes="*cut001")
    epireel.label(source, unspan=(30, 60))
    converted(source, out, **BY_SPAN)
    assert rows_of(out) == [(0, 30)]


def test_no_cut_moves_while_one_of_them_has_marks_of_its_own(tmp_path):
    source, out = with_spans(tmp_path / "store", (0, 30), (30, 60)), tmp_path / "out"
    converted(source, out, **BY_SPAN)
    epireel.label(out, episodes="*cut001", outcome="failure")
    epireel.label(source, span=(28, 60), text="earlier")
    assert converted(source, out, **BY_SPAN)[1].row["outcome"] == "failure" and rows_of(out) == [(0, 28), (28, 60)]
    epireel.label(out, episodes="*cut001", bad=(0, 2), reason="mine")
    epireel.label(source, span=(25, 60), text="earlier")
    assert "has labels (mark)" in refusal(source, out, **BY_SPAN) and rows_of(out) == [(0, 28), (28, 60)]


def test_a_copy_of_a_mapped_store_notices_that_its_rows_have_changed(tmp_path):
    source, mapped = two_arms(tmp_path / "store"), tmp_path / "mapped"
    converted(source, mapped, fps=10)
    converted(mapped, tmp_path / "copy")
    converted(mapped, tmp_path / "again", fps=5)
    epireel.shift(source, "cam0", 3, episodes="lab/one/a")
    converted(source, mapped, fps=10)
    assert "--overwrite" in refusal(mapped, tmp_path / "copy")
    assert number_of(converted(mapped, tmp_path / "copy", overwrite=True)[0]["cam0"][:3]) == [3, 6, 9]
    assert number_of(converted(mapped, tmp_path / "again", fps=5)[0]["cam0"][:3]) == [3, 9, 15]


def test_a_mark_grows_only_to_the_period_of_a_slower_row_and_a_rules_task_ends_a_flags(tmp_path):
    source, out = with_flag(tmp_path / "cubes", []), tmp_path / "out"
    converted(source, out, task="by a flag")
    epireel.label(out, bad=(10, 12), reason="blur")
    assert converted(source, out, mapping={"fps": 5, "task": "by a rule"}, overwrite=True)[0].task == "by a rule"
    assert np.flatnonzero(converted(source, out, overwrite=True)[0]["bad"]).tolist() == list(range(6, 12))


def test_a_shift_does_not_pass_to_another_camera_with_its_name(tmp_path):
    source, out = epireel.open(two_arms(tmp_path / "store"))[0], tmp_path / "out"
    converted(source, out, mapping={"streams": {"top": "cam0", "wrist": "cam1"}})
    epireel.shift(out, "top", 3)
    assert "You shifted top" in refusal(
        source, out, mapping={"streams": {"top": "cam1", "wrist": "cam0"}}, overwrite=True
    )


def test_a_unit_that_the_source_knows_counts_for_its_signal_and_for_a_layout(tmp_path):
    source = recordings.karma_episode(tmp_path / "rollouts")
    state = converted(source, tmp_path / "store")[0]["state"]
    part = {"from": "left_joint_state/joint_pos", "take": [0], "unit": "deg", "resample": "nearest"}
    degrees = converted(tmp_path / "store", tmp_path / "degrees", mapping={"state": [part]})
    assert degrees[0]["state"][:, 0] == pytest.approx(np.degrees(state[:, 0]), abs=1e-4) and state[:, 0].any()
    with pytest.raises(epireel.UsageError, match="in deg, and another robot may not"):
        epireel.convert(degrees, tmp_path / "layout", mapping={"state": [{"from": "state", "as": ["pan"]}]})


def test_inspect_lists_a_stores_derived_columns(tmp_path):
    epireel.add_column(source := with_spans(tmp_path / "store", (0, 9)), "twice", lambda episode: 2 * episode["state"])
    assert "twice" in command("inspect", source)
