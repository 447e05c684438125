"""The manual's lines for openpi."""

import json
import pickle
from types import SimpleNamespace

import numpy as np
import pytest

import epireel
from epireel.integrations.openpi import as_lerobot_item, save_norm_stats
from support import recordings as made
from support.lerobot_cases import karma_case
from support.manual import example

DATASET, STATISTICS = example("def create_torch_dataset"), example("assets/my_config/store")


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """The rows from the first command on. Its store lies beside its dataset."""
    return karma_case(tmp_path_factory.mktemp("openpi"), flags=["--link"])


def test_windows_come_as_openpi_gets_them_from_lerobot(case, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(DATASET, names := {})
    windows = names["create_torch_dataset"](SimpleNamespace(repo_id=str(case.dataset.parent / "store")), 4, None)
    windows = pickle.loads(pickle.dumps(windows))  # openpi spawns its workers
    assert len(windows) == 55
    for row in (0, 30, 53):
        item = windows[np.int64(row)]
        np.testing.assert_array_equal(item["observation.state"], case.state[row], strict=True)
        np.testing.assert_array_equal(item["action"], case.action[np.arange(row, row + 4).clip(max=54)], strict=True)
        for name, (_, numbers) in case.pictures.items():
            assert made.number_of(item[f"observation.images.{name}"].transpose(1, 2, 0)[None]) == [numbers[row]]
        assert item["prompt"] == "fold the towel"


def test_an_empty_task_leaves_room_for_the_default_prompt_and_a_history_keeps_its_axis():
    item = as_lerobot_item({"task": "", "state": np.zeros((2, 7)), "action": np.zeros((1, 7))})
    assert {name: value.shape for name, value in item.items()} == {"observation.state": (2, 7), "action": (1, 7)}


def test_norm_stats_are_those_of_chunks_with_relative_joints(case, monkeypatch):
    monkeypatch.chdir(case.dataset.parent)
    exec(STATISTICS, {})
    saved = json.loads((case.dataset.parent / "assets/my_config/store/norm_stats.json").read_text())["norm_stats"]
    state, is_joint = epireel.open("store")[0]["state"][:], np.arange(14) % 7 < 6
    chunks = [case.action[max(row - 5, 0) : row + 45] - is_joint * state[row] for row in range(60)]
    assert saved.keys() == {"state", "actions"}
    for name, values in (("state", state.astype(float)), ("actions", np.concatenate(chunks).astype(float))):
        expected = [values.mean(axis=0), values.std(axis=0), *np.quantile(values, [0.01, 0.99], axis=0)]
        assert list(saved[name]) == ["mean", "std", "q01", "q99"]
        np.testing.assert_allclose(list(saved[name].values()), expected, atol=1e-5)


def test_figures_that_openpi_could_not_use_are_refused(store, tmp_path):
    karma = store.select(source="karma")
    good = karma.stats("state")
    lacking = good | {"mean": np.where(np.arange(14) == 6, np.nan, good["mean"])}
    for bad, told in ((karma.stats("state", by="source"), "without `by`"), (lacking, "in the elements 6,")):
        with pytest.raises(epireel.UsageError, match=told):
            save_norm_stats(tmp_path, state=good, actions=bad)
    assert not list(tmp_path.iterdir())
