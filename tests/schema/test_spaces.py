"""Equal spaces mean equal things: robots, names, their order, and units."""

import json

import numpy as np
import pytest

import epireel
from epireel.schema.spaces import are_placeholders, declared_names
from support.commands import command, converted
from support.lerobot_datasets import CAMERA, dataset

WAVES = np.sin(np.arange(60)[:, None] / 9 + np.arange(6))
POSES = WAVES + np.array([0.3, -1.2, 1.5, 0.1, 0.8, -2])
NOISE = np.random.default_rng(0).normal(size=WAVES.shape)


def write(out, episodes, **shared):
    with epireel.writer(out, progress=False) as writer:
        return [writer.add(name, fps=30, **shared, **given) for name, given in episodes.items()]


def spaces(store):
    """Equal numbers for equal spaces."""
    found = store.catalog["state_space"].to_pylist()
    assert found == [episode.metadata["state"]["space"] for episode in store]
    return [list(dict.fromkeys(found)).index(space) for space in found]


def imported(root, state, action=None, values=(1, 2, 4), modality=None, **info):
    features = {
        key: {"dtype": "float32", "shape": [3], "names": names}
        for key, names in (("observation.state", state), ("action", action or state), ("goal", action), ("at", state))
    }
    rows = {key: [np.float32(values if key in ("observation.state", "at") else [10] * 3)] * 2 for key in features}
    dataset(root, lengths=(2,), features=features | {CAMERA: None}, rows=lambda *_: rows, **info)
    if modality:
        (root / "meta/modality.json").write_text(json.dumps(dict.fromkeys(("state", "action"), modality)))
    return root


def test_imported_datasets_share_a_space_only_by_names_that_tell(tmp_path):
    arm, motors = {"arm": {"start": 0, "end": 3}}, ["motor_0", "motor_1", "motor_2"]
    for number, (names, modality) in enumerate(
        [
            (["pan", "lift", "elbow"], None),
            (["pan", "lift", "elbow"], arm),
            (["elbow", "lift", "pan"], arm),
            (motors, None),
            (motors, None),
            (motors, arm),
            (None, arm),
        ]
    ):
        imported(tmp_path / "in" / str(number), names, modality=modality)
    assert spaces(converted(tmp_path / "in", tmp_path / "store")) == [0, 0, 1, 2, 3, 4, 4]


def test_datasets_of_one_folder_name_are_not_one_space(tmp_path):
    for prefix in ("a/", "b/"):
        root = imported(tmp_path / prefix / "data", None, robot_type=None)
        store = converted(root, tmp_path / "store", id_prefix=prefix)
    assert spaces(store) == [0, 1]
    for rank in ("rank_0", "rank_1"):
        imported(tmp_path / "shards" / rank / "data", None, values=(1, 2, int(rank[-1])), robot_type=None)
    assert spaces(converted(tmp_path / "shards", tmp_path / "both")) == [0, 1]
    kinds = [(None, "arm"), (None, "leg"), (list("xyz"), None), (list("zyx"), None)]
    stores = [
        converted(imported(tmp_path / f"{number}/data", names, robot_type=robot), tmp_path / f"{number}/store")
        for number, (names, robot) in enumerate(kinds)
    ]
    assert len({each.catalog["state_space"][0].as_py() for each in stores}) == 4


def test_names_and_placeholders():
    for names in (["motor_0", "motor_1"], ["Motor 1", "Motor 2"], ["0", "1"], ["state[0]", "state[1]"], ["", ""]):
        assert are_placeholders(names)
    for names in (["joint_0", "joint_1"], ["motor_1", "motor_0"], ["motor_0", "gripper"], ["x"], ["x", "y"]):
        assert not are_placeholders(names)
    assert declared_names({"right": ["x"], "left": ["x"]}, 2) == ["right_x", "left_x"]


def test_a_relative_action_goes_by_the_datasets_own_names(tmp_path):
    root = imported(tmp_path / "set", ["a", "b", "c"], ["c", "b", "a"], modality={"arm": {"start": 0, "end": 3}})
    store = converted(root, tmp_path / "store")
    for key, base in (("action", "state"), ("goal", "at"), ("goal", "state")):
        assert store.stats(key, relative_to=base)["mean"].tolist() == [6, 8, 9]
    for dims in ("c", "arm_0"):
        assert store.stats("action", relative_to="state", dims=dims)["mean"].tolist() == [6, 10, 10]
    write(
        tmp_path / "twice",
        {"lab/0": {"state_names": list("xxyzuv"), "action_names": list("yxxzuv")}},
        state=POSES,
        action=POSES,
    )
    with pytest.raises(epireel.UsageError, match="shares its name"):
        epireel.open(tmp_path / "twice").stats("action", relative_to="state")


def test_columns_whose_names_differ_are_not_pooled(tmp_path):
    imported(tmp_path / "in/one", list("abc"), list("abc"))
    imported(tmp_path / "in/other", list("abc"), list("cba"))
    store = converted(tmp_path / "in", tmp_path / "store")
    assert store.stats("at")["count"].tolist() == [4] * 3
    with pytest.raises(epireel.UsageError, match=r"lerobot/one: a, b, c\n  lerobot/other: c, b, a"):
        store.stats("goal")


def two_datasets(out, one, other):
    write(out, {"lab/one/0": {"state": one, "action": one}, "lab/other/0": {"state": other, "action": other}})
    return epireel.open(out)


@pytest.mark.parametrize(
    ("small", "large"),
    [
        (POSES, POSES * 57.3),
        (POSES, POSES * 1000),
        (WAVES / 1000, WAVES),
        (WAVES / 57.3, WAVES),
        (NOISE, NOISE[::-1] * 57.3),
        (POSES, (POSES[:, ::-1] - 0.7 * WAVES[:, ::-1]) * 57.3),  # other poses, and less motion
        (POSES, POSES * [57.3, 57.3, 57.3, 57.3, 57.3, 1]),  # a gripper
        (POSES, POSES * [1000, 1000, 1000, 1, 1, 1]),  # a position and a rotation
        (POSES * [1, 1, 1, 0, 0, 0], POSES * 57.3),
    ],
)
def test_another_unit_is_refused(tmp_path, small, large):
    store = two_datasets(tmp_path, small, large)
    for key, options in (("state", {}), ("action", {"offsets": [0, 1]}), ("state", {"by": "source"})):
        with pytest.raises(epireel.UsageError, match="larger in lab/other than in lab/one"):
            store.stats(key, **options)
    assert list(store.stats("state", by="source_folder")) == ["lab/one", "lab/other"]


@pytest.mark.filterwarnings("ignore:Scaling by quantiles")
@pytest.mark.parametrize(
    ("one", "other"),
    [
        (POSES, POSES - WAVES * (1 - 1 / 57.3)),
        (POSES, POSES - WAVES * 0.999),
        (WAVES, WAVES / 30),
        (WAVES, NOISE / 1000),  # at rest about 0
        (WAVES * 57.3, np.hstack([WAVES[:, :3] * 57.3, NOISE[:, 3:] / 20])),  # one arm is
        (WAVES, WAVES * [1, 1, 1, 0.001, 0.001, 0.001]),
        (POSES, POSES * 0),
        (POSES, POSES + 200),  # another origin
        (POSES, np.where(np.arange(60)[:, None] == 7, 1e6, POSES)),  # a spike
    ],
)
def test_less_motion_is_no_other_unit(tmp_path, one, other):
    assert two_datasets(tmp_path, one, other).stats("state")["count"].tolist() == [120] * 6


def one_dataset(out, small, large):
    write(out, {f"lab/{name}_{n}": {"state": v[n:]} for name, v in (("sim", small), ("real", large)) for n in range(2)})
    return epireel.open(out)


@pytest.mark.parametrize(("small", "factor"), [(WAVES, 57.3), (POSES, [1000, 1000, 1000, 1, 1, 1])])
def test_two_units_in_one_dataset_are_refused(tmp_path, small, factor):
    store = one_dataset(tmp_path, small, small * factor)
    with pytest.raises(epireel.UsageError, match="lab/real_0, lab/real_1 than in lab/sim_0, lab/sim_1"):
        store.stats("state")
    assert store.select(episodes="lab/sim*").stats("state")["count"].tolist() == [119] * 6


@pytest.mark.filterwarnings("ignore:Scaling by quantiles")
@pytest.mark.parametrize(
    ("rest", "moving"),
    [
        (NOISE / 3, WAVES * 57.3),
        (WAVES / 57.3, WAVES),
        (POSES - WAVES * 0.999, POSES * 57.3),
        (WAVES * 0, WAVES * 57.3),
    ],
)
def test_episodes_at_rest_are_no_other_unit(tmp_path, rest, moving):
    assert one_dataset(tmp_path, rest, moving).stats("state")["count"].tolist() == [238] * 6


@pytest.mark.parametrize("flags", [[], ["--link"]])
def test_export_refuses_another_unit(tmp_path, flags):
    two_datasets(tmp_path / "store", POSES, POSES * 57.3)
    export = ["export", tmp_path / "store", "--lerobot", tmp_path / "out", *flags]
    assert "larger in lab/other than in lab/one" in command(*export, status=2) and not (tmp_path / "out").exists()
    command(*export, "--episodes", "lab/one/*")
