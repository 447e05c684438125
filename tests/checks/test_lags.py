"""A lag is measured where the data can say, and nowhere else."""

import shlex
import shutil

import numpy as np
import pytest

import epireel
from epireel.converters.react.sample import write_samples
from support.commands import command, converted
from support.rig import DELAY, camera, gel, later, wandering, write


def lags_of(path, **options):
    return {(row["key"], row["against"]): row for row in epireel.check(path, workers=1, **options).lags.to_pylist()}


def episode(seed, late=0, moves_as=None):
    action = wandering(seed, 200)
    state = later(action, DELAY)
    return {
        "state": state,
        "action": action,
        "streams": {"front": later(camera(state if moves_as is None else moves_as), late)},
    }


@pytest.fixture(scope="module")
def rigs(tmp_path_factory):
    episodes = {
        f"lab/{rig}/{n}": episode(n, late) for rig, late in (("late", 17), ("early", -9), ("true", 0)) for n in range(5)
    }
    episodes["lab/late/black"] = episode(7) | {"streams": {"front": np.zeros((200, 72, 96, 3), np.uint8)}}
    episodes |= {f"lab/strange/{n}": episode(n, moves_as=wandering(n + 50, 200)) for n in range(5)}
    return write(tmp_path_factory.mktemp("rigs") / "store", episodes)


@pytest.mark.heavy
def test_each_rig_has_its_own_lag(rigs):
    rows = epireel.check(rigs, workers=1).lags.to_pylist()
    cameras = {row["group"]: row for row in rows if row["key"] == "front"}
    for rig, late in (("late", 17), ("early", -9), ("true", 0)):
        row = cameras[f"lab/{rig}"]
        assert abs(row["frames"] - late) < 0.5 and row["interval"][0] < late < row["interval"][1]
        assert (row["episodes"], row["wrong"], row["why"]) == (5, bool(late), None)
        assert np.argmax(row["curve"]) == 45 + late
    assert (
        cameras["lab/strange"]["frames"] is cameras["lab/strange"]["interval"] is None and cameras["lab/strange"]["why"]
    )
    delays = [row for row in rows if row["key"] == "state"]
    assert len(delays) == 4 and all(abs(row["frames"] - DELAY) < 0.5 and not row["wrong"] for row in delays)
    mixed = lags_of(rigs, by="source")["front", "state"]
    assert mixed["frames"] is None
    for part in mixed["parts"]:
        rig = {17: "late", -9: "early", 0: "true"}[round(part["frames"])]
        assert all(each.startswith(f"lab/{rig}/") for each in part["episodes"])
    assert "never changes" in lags_of(rigs, episodes="*/black")["front", "state"]["why"]


def test_the_printed_command_removes_the_lag(rigs, tmp_path):
    path = shutil.copytree(rigs, tmp_path / "my store")
    printed = command("check", path, "--episodes", "lab/[et]*", "--workers", 1, status=1)
    (line,) = [line for line in printed.splitlines() if "To remove it" in line]
    assert "Shifted 5 episodes" in command(*shlex.split(line.partition(": ")[2])[1:])
    assert "5 of them decoded now" in command("check", path, "--episodes", "lab/[et]*", "--workers", 1)
    assert abs(lags_of(path, episodes="lab/early/*")["front", "state"]["frames"]) < 0.5


@pytest.mark.heavy
@pytest.mark.parametrize(("late", "is_wrong"), [(12, True), (3, False)])
def test_half_of_a_dataset_is_shifted(tmp_path, late, is_wrong):
    path = write(tmp_path / "store", {f"lab/[{n}]": episode(n, late * (n % 2)) for n in range(6)})
    summary = epireel.check(path, workers=1)
    row = summary.lags.to_pylist()[0]
    assert (row["key"], row["frames"], row["wrong"], summary.ok) == ("front", None, is_wrong, not is_wrong)
    assert [(round(part["frames"]), part["wrong"], part["episodes"]) for part in row["parts"]] == [
        (0, False, ["lab/[0]", "lab/[2]", "lab/[4]"]),
        (late, is_wrong, ["lab/[1]", "lab/[3]", "lab/[5]"]),
    ]
    if is_wrong:
        (line,) = [line for line in str(summary).splitlines() if "To remove it" in line]
        assert "Shifted 3 episodes" in command(*shlex.split(line.partition(": ")[2])[1:])
        assert abs(lags_of(path)["front", "state"]["frames"]) < 0.5


@pytest.mark.heavy
def test_half_of_a_dataset_is_shifted_beyond_the_search(tmp_path):
    path = write(tmp_path / "store", {f"lab/{n}": episode(n, 70 * (n % 2)) for n in range(12)})
    row = lags_of(path)["front", "state"]
    (part,) = row["parts"]
    assert (
        row["frames"] is None and abs(part["frames"]) < 1 and all(int(each[4:]) % 2 == 0 for each in part["episodes"])
    )


@pytest.mark.parametrize(
    ("rows", "rows_a_radian", "phases"), [(200, 9, [0, 1, 2]), (200, 50, [0, 1, 2]), (40, 30, [0]), (150, 80, [0, 0.5])]
)
def test_smooth_periodic_motion_gives_the_true_lag_or_none(tmp_path, rows, rows_a_radian, phases):
    waves = [np.sin(np.arange(rows + 2)[:, None] / rows_a_radian + n + phases) for n in range(5)]
    path = write(
        tmp_path / "store", {f"lab/{n}": {"state": each[:-2], "action": each[2:]} for n, each in enumerate(waves)}
    )
    row = lags_of(path)["state", "action"]
    assert row["why"] if row["frames"] is None else abs(row["frames"] - 2) < 1


@pytest.mark.heavy
def test_a_camera_on_smooth_periodic_motion_is_not_given_a_wrong_lag(tmp_path):
    waves = [np.sin(np.arange(302)[:, None] / 24 + n + np.arange(3)) for n in range(5)]
    episodes = {
        f"lab/{n}": {"state": each[2:], "streams": {"front": camera(each, n)[:-2]}} for n, each in enumerate(waves)
    }
    row = lags_of(write(tmp_path / "store", episodes))["front", "state"]
    assert row["frames"] is None and not row["wrong"]


def test_a_lag_beyond_the_search_gives_no_number(tmp_path):
    path = write(tmp_path / "store", {f"lab/{n}": episode(n, 46) for n in range(5)})
    assert lags_of(path)["front", "state"]["frames"] is None


@pytest.mark.heavy
def test_a_gel_is_measured_against_its_pose_its_force_and_a_view(tmp_path):
    episodes = {}
    for seed in range(5):
        state, other_hand = wandering(seed), wandering(seed + 9)
        depth = (state[:, 0] + 1) / 2
        episodes[f"lab/{seed}"] = {
            "state": np.hstack([state[:, :1] * [1, 0.5, 0.2, 0], other_hand]),
            "state_names": [f"{side}_{n}" for side in ("left", "right") for n in range(4)],
            "streams": {"view": camera(state), "tactile_left": later(gel(depth), 15)},
            "columns": {"force_left": 20 * depth},
            "tactile": "tactile_left",
        }
    lags = lags_of(write(tmp_path / "store", episodes))
    # The gel's own repeats make it a frame later.
    assert all(abs(lags["tactile_left", against]["frames"] - 16) <= 1 for against in ("state", "force_left", "view"))


@pytest.mark.heavy
def test_a_missed_or_a_double_shift_of_react_shows(tmp_path):
    write_samples(tmp_path / "in", 5, (48, 64))
    for latency, left in ((0, 15), (15, 0), (30, -15)):
        store = converted(
            next(tmp_path.glob("in/*/*/*")), tmp_path / str(latency), tactile_latency=latency, force_latency=True
        )
        row = lags_of(store.select(date="2026-05-10"))["tactile_left", "state"]
        assert abs(row["frames"] - left) < 2 and row["interval"][0] < left < row["interval"][1]
        assert row["wrong"] == bool(left)
