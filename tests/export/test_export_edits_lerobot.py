"""Spans, derived columns and excluded episodes through LeRobot's own loaders and its trainer."""

import json
import re

import numpy as np
import pytest

import epireel
from support.commands import command
from support.edited import ANNOTATED_SUBTASKS, SUBTASKS, annotated_store, assert_edits, edited_store
from support.lerobot_cases import (
    NEEDS_LEROBOT,
    NEEDS_LEROBOT_V2,
    VERSION_2,
    in_lerobot,
    load_with_lerobot_v2,
    run_in_lerobot,
)

pytestmark = NEEDS_LEROBOT


def loaded_from(scratch, *datasets):
    lines = run_in_lerobot(scratch, "lerobot_load_edits.py", *datasets).splitlines()[-len(datasets) :]
    return [json.loads(line) for line in lines]


def export_and_link(store):
    for name, flags in {"dataset": [], "view": ["--link"]}.items():
        command("export", store, "--lerobot", store.with_name(name), *flags)
    return [store.with_name("dataset"), store.with_name("view")]


def test_lerobot_finds_the_subtasks_and_columns_in_exports_and_links(tmp_path):
    stores = [edited_store(tmp_path / "a", True), edited_store(tmp_path / "b", False), annotated_store(tmp_path / "c")]
    loaded = loaded_from(tmp_path, *(dataset for store in stores for dataset in export_and_link(store)))
    for each in loaded[:4]:
        assert_edits(each)
    for export, link, texts in zip(loaded[::2], loaded[1::2], [SUBTASKS, SUBTASKS, ANNOTATED_SUBTASKS], strict=True):
        assert export["active"] == export["rendered"] == export["subtask"] == texts
        np.testing.assert_equal(link, export)


@NEEDS_LEROBOT_V2
@pytest.mark.parametrize("is_imported", [True, False])
def test_the_loader_of_version_2_does_too(is_imported, tmp_path):
    command("export", edited_store(tmp_path, is_imported), "--lerobot", tmp_path / "dataset", *VERSION_2)
    loaded = load_with_lerobot_v2(tmp_path / "dataset", tmp_path)
    assert_edits(loaded)
    assert loaded["mean/reward"].tolist() == [17 / 8]


def test_lerobot_trains_through_a_link_without_what_was_excluded_since(tmp_path):
    view = export_and_link(store := edited_store(tmp_path, is_imported=False))[1]
    epireel.label(store, episodes="lab/0", exclude=True)
    (loaded,) = loaded_from(tmp_path, view)
    assert loaded["episodes"] == [2] and loaded["observation.state"] == [[1, row] for row in range(4)]
    small = {"dim_model": 32, "dim_feedforward": 64, "n_heads": 2, "n_encoder_layers": 1, "n_vae_encoder_layers": 1}
    small |= {"chunk_size": 2, "n_action_steps": 2, "pretrained_backbone_weights": "null", "device": "cpu"}
    flags = [f"--policy.{name}={value}" for name, value in (small | {"type": "act", "push_to_hub": "false"}).items()]
    flags += ["--dataset.repo_id=local/view", f"--dataset.root={view}", "--trackio.enable=false", "--output_dir=out"]
    flags += ["--dataset.discover_packages_path=epireel.integrations.lerobot", "--save_checkpoint=false"]
    flags += ["--steps=3", "--log_freq=1", "--batch_size=2", "--num_workers=0"]
    done = in_lerobot(tmp_path, "-m", "lerobot.scripts.lerobot_train", *flags)
    assert done.returncode == 0, done.stderr[-4000:]
    losses = [float(loss) for loss in re.findall(r" loss:(\S+)", done.stderr + done.stdout)]
    assert len(losses) == 3 and np.isfinite(losses).all() and done.stderr.count("leaves out 1 episode") == 1
