"""`epireel inspect`: its groups, what it says differs, and a draft that converts as it stands."""

import json

import numpy as np
import pyarrow as pa
import pytest
import yaml

from support import lerobot_datasets
from support.commands import command, converted, files_of
from support.mapped import two_arms, with_keys
from support.recordings import has_words
from support.servers import web_folder


def arm(root, names, factor=1.0, **info):
    """Its joint `a` is 1 + the row / 100 radians, and `b` is -2."""

    def rows(_, length):
        values = {"a": 1 + np.arange(length) / 100, "b": np.full(length, -2.0)}
        state = pa.array((factor * np.stack([values[name] for name in names], 1)).tolist(), pa.list_(pa.float32(), 2))
        return {"observation.state": state, "action": state}

    vector = {"dtype": "float32", "shape": [2], "names": list(names)}
    return lerobot_datasets.dataset(root, rows=rows, features={"observation.state": vector, "action": vector}, **info)


def facts(*sources):
    said = command("inspect", *sources, "--json")
    return json.loads(said[said.index("{") :])


def test_groups_differ_in_order_and_scale_and_the_draft_applies_no_unit(tmp_path):
    for name, (names, factor) in {"one": ("ab", 1), "two": ("ab", 1), "degrees": ("ba", 180 / np.pi)}.items():
        arm(tmp_path / "src" / name, names, factor)
    before, found = files_of(tmp_path), facts(tmp_path / "src")
    assert files_of(tmp_path) == before
    assert [(group["datasets"], group["recordings"]) for group in found["groups"]] == [
        (["degrees"], 3),
        (["one", "two"], 6),
    ]
    state = found["groups"][1]["keys"]["state"]
    assert (state["names"], state["min"], state["rate"]) == (["a", "b"], [1, -2], pytest.approx(30)) and state["max"][
        0
    ] == pytest.approx(1.11)
    said = command("inspect", tmp_path / "src", "--mapping", draft := tmp_path / "draft.yaml")
    assert "order: group 2 has the state of group 1 in another order" in said
    assert "about 57 times larger in group 1 than in group 2, as with degrees and radians" in said
    assert "# from_unit: deg" in draft.read_text() and "unit" not in json.dumps(yaml.safe_load(draft.read_text()))
    store = converted(tmp_path / "src", tmp_path / "store", mapping=draft)
    assert store[0]["state"][0] == pytest.approx(np.degrees([-2, 1])) and store[-1]["state"][0].tolist() == [-2, 1]
    draft.write_text(
        draft.read_text().replace("# from_unit", "from_unit").replace("# unit", "unit").replace("# as", "as")
    )
    assert converted(tmp_path / "src", tmp_path / "unified", mapping=draft).stats("state")["mean"][0] == pytest.approx(
        -2
    )
    assert "exists" in command("inspect", tmp_path / "src", "--mapping", draft, status=2)


def test_the_draft_of_every_source_converts_and_changes_no_value(recordings, store, tmp_path):
    said = command("inspect", recordings, "--mapping", tmp_path / "draft.yaml")
    assert has_words(said, "left_joint_state/joint_pos 200 left_gripper cameras: elements:")
    drafted = converted(recordings, tmp_path / "store", mapping=tmp_path / "draft.yaml")
    for old, new in zip(store, drafted, strict=True):
        assert old.row["keys"] == new.row["keys"] and old.table.to_pylist() == new.table.to_pylist()


def test_the_draft_joins_the_candidates_whatever_their_names_hold(tmp_path):
    keys = {"observation.state.arm #1: [x": 3, "observation.state.gripper\u2028rules: []": 1, "actions": 2}
    with_keys(tmp_path / "src/a\n- b", keys, robot_type="*odd: robot")
    with_keys(tmp_path / "src/plain", {"state": 2}, robot_type=None)
    command("inspect", tmp_path / "src", "--mapping", tmp_path / "draft.yaml")
    store = converted(tmp_path / "src", tmp_path / "store", mapping=tmp_path / "draft.yaml")
    assert (
        store[0]["state"][0].tolist() == [0, 1, 2, 0]
        and store[0]["action"].shape[1] == store[-1]["state"].shape[1] == 2
    )


def test_a_store_and_its_url_are_inspected_too(tmp_path):
    found = facts(two_arms(tmp_path / "store"))
    assert [group["fps"] for group in found["groups"]] == [30, 15] and has_words(
        " ".join(found["differences"]), "rate: cameras:"
    )
    with web_folder(tmp_path / "store") as url:
        assert facts(url) == found


def test_only_a_few_recordings_are_read_and_one_that_cannot_be_is_named(tmp_path):
    source = lerobot_datasets.dataset(tmp_path / "cubes", lengths=(3,) * 9)
    lerobot_datasets.table_path(source, 1).write_bytes(b"not read")
    (group,) = facts(source)["groups"]
    assert (group["recordings"], group["read"]) == (9, 3)
    lerobot_datasets.table_path(source, 0).write_bytes(b"damaged")
    assert has_words(command("inspect", source, status=1), "Group cannot episode_000000")
    (tmp_path / "empty").mkdir()
    assert "No recording" in command("inspect", tmp_path / "empty", status=1)
