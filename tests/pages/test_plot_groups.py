"""Which values share a plot, and how their numbers reach the page."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import epireel
from epireel.pages.panels import name_groups
from epireel.pages.plots import value_plots
from epireel.pages.viewer.replies import Reply, reply_plots
from support.commands import command

ARM = ["ShoulderPitch", "ShoulderRoll", "ShoulderYaw", "Elbow", "WristRoll", "WristPitch", "WristYaw"]
HAND = ["Pinky", "Ring", "Middle", "Index", "ThumbBend", "ThumbRotation"]
RAMP = np.arange(20.0)[:, None] * [1, -1]


def episode_with(folder, **parts):
    with epireel.writer(folder / "store", progress=False) as writer:
        writer.add("lab/one", fps=10, **parts)
    return epireel.open(folder / "store")[0]


def test_a_humanoids_joints_are_grouped_by_limb():
    names = [f"k{side}{joint}" for side in ("Left", "Right") for joint in ARM]
    names += [f"k{side}Hand{finger}" for side in ("Left", "Right") for finger in HAND]
    assert name_groups(names) == [
        ("Left Shoulder, Elbow, Wrist", [*range(7)], ARM),
        ("Right Shoulder, Elbow, Wrist", [*range(7, 14)], ARM),
        ("Left Hand", [*range(14, 20)], HAND),
        ("Right Hand", [*range(20, 26)], HAND),
    ]


@given(st.lists(st.text("aB_1.é手", max_size=5), max_size=40))
def test_every_value_is_in_one_group_of_at_most_eight(names):
    groups = name_groups(names)
    assert sorted(index for group in groups for index in group.indices) == [*range(len(names))]
    assert all(0 < len(group.indices) == len(group.short_names) <= 8 for group in groups)


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        (
            {"state_names": ["pan", "lift"], "action_names": ["lift", "speed"], "action": RAMP},
            [["pan state", "lift state", "lift action"], ["speed action"]],
        ),
        ({"action": RAMP + 1}, [["state_0 state", "state_0 action", "state_1 state", "state_1 action"]]),
        ({"action": RAMP * 0}, [["state_0 state", "state_1 state"], ["action_0 action", "action_1 action"]]),
    ],
    ids=["by name", "unnamed positions", "unnamed velocities"],
)
def test_a_state_and_an_action_share_a_plot_only_if_they_are_of_one_joint(tmp_path, parts, expected):
    plots = value_plots(episode_with(tmp_path, state=RAMP, **parts)).plots
    assert [[f"{line.name} {line.role}" for line in plot.lines] for plot in plots] == expected


def test_replies_keep_their_own_rows_and_another_width_is_drawn_alone(tmp_path):
    first = Reply(0, np.array([0, 1.5, 3]), np.array([[2, 2], [1, 4], [np.inf, 0]]), np.ones((3, 2)))
    second = Reply(2, np.array([2, np.nan]), np.zeros((2, 2)), np.array([[1, 5], [np.nan, np.nan]]))
    wider = Reply(4, np.array([4]), np.full((1, 3), 7), np.ones((1, 2)))
    found = reply_plots(episode_with(tmp_path, action=RAMP), {"A": [first, second, wider], "B": []})
    errors, joint, _, *alone = found.plots
    np.testing.assert_equal(errors.lines[0].values, [1, 1.5, np.inf, 3, np.nan])
    _, replies = joint.lines
    np.testing.assert_equal(replies.chunks.rows, [0, 1.5, 3, 2, np.nan])
    assert (replies.chunks.requests.tolist(), replies.chunks.lengths.tolist()) == ([0, 2], [3, 2])
    assert [line.values.tolist() for plot in alone for line in plot.lines] == [[7]] * 3
    assert found.notes[0].startswith("B has no replies") and "3 values" in found.notes[2]
    assert found.notes[1] == "A has NaN or infinity, drawn as gaps, in its replies at 1 row: 0."


def test_a_report_keeps_repairs_and_deletes_the_scripts_of_a_long_episode(tmp_path, monkeypatch):
    monkeypatch.setattr("epireel.pages.plots._VALUES_A_BLOCK", 30)
    episode_with(tmp_path, state=RAMP, action=RAMP)

    def scripts():
        said = command("report", tmp_path / "store", "--out", tmp_path / "out", "--workers", 1)
        return sorted(tmp_path.glob("out/episodes/*.js")), "had not changed" in said

    first, _ = scripts()
    assert len(first) == 2 and scripts() == (first, True)
    first[1].unlink()
    (tmp_path / "out" / "plotly-5.0.0.js").write_text("of an earlier report")
    assert scripts() == (first, False) and len(list(tmp_path.glob("out/plotly-*"))) == 1
    epireel.label(tmp_path / "store", outcome="success")
    later, _ = scripts()
    assert len(later) == 2 and set(later).isdisjoint(first)


@pytest.mark.pins
def test_plotlys_wheel_has_its_script():
    from epireel.pages.templating import plotly_script

    assert b"plotly.js v" in plotly_script()[:100] and len(plotly_script()) > 1_000_000
