"""A mapping joins the parts of an RLDS action."""

import numpy as np

from support import rlds
from support.commands import command, converted

VECTOR = np.arange(9.0).reshape(3, 3)
JOINED = {"action": ["action/world_vector", "action/gripper"]}


def test_joined_parts_have_one_space_in_all_splits_and_no_action_in_the_last_step(tmp_path):
    action = rlds.group(world_vector=rlds.tensor("float32", 3), gripper=rlds.tensor("float32"))
    lists = {
        "steps/action/world_vector": VECTOR,
        "steps/action/gripper": np.ones(3),
        "steps/is_last": np.eye(3, dtype=int)[2],
    }
    features = rlds.features_of({"action": action, "is_last": rlds.tensor("bool")})
    source = rlds.write(tmp_path / "cubes", features, {"train": [[lists]], "val": [[lists]]})
    output = command("convert", source, "--out", tmp_path / "plain", "--recorded-fps", 5, "--workers", 1)
    assert "--action action/gripper --action action/world_vector" in output
    direct = converted(source, tmp_path / "direct", recorded_fps=5, **JOINED)
    for store in (direct, converted(tmp_path / "plain", tmp_path / "later", **JOINED)):
        assert len(store.catalog["action_space"].unique()) == 1
        assert store[0]["action"][:2].tolist() == [[0, 1, 2, 1], [3, 4, 5, 1]]
        assert store[0]["action_valid"].tolist() == [True, True, False]
    assert "originals are safe" in command("verify", tmp_path / "direct", "--against", source)
