"""Links, and the spans and derived columns of exports, through LeRobot's own loaders and trainer."""

import json
import math
import re
import shlex

import numpy as np
import pytest

import epireel
from support import recordings as made
from support.commands import command, converted
from support.edited import ANNOTATED_SUBTASKS, SUBTASKS, annotated_store, assert_edits, edited_store
from support.lerobot_cases import (
    NEEDS_LEROBOT,
    NEEDS_LEROBOT_V2,
    VERSION_2,
    exported,
    in_lerobot,
    karma_case,
    load_with_lerobot_v2,
    ph2d_case,
    react_case,
    run_in_lerobot,
)
from support.lerobot_write_plainly import CODECS, FRONT, RANGE, every_kind, write_dataset
from support.manual import example
from support.mapped import saved
from support.shared import shared

pytestmark = NEEDS_LEROBOT
_SMALL = {"dim_model": 32, "dim_feedforward": 64, "n_heads": 2, "n_encoder_layers": 1, "n_vae_encoder_layers": 1}
_SMALL |= {"chunk_size": 8, "n_action_steps": 8, "pretrained_backbone_weights": "null", "device": "cpu"}
SMALL_ACT = [f"--policy.{name}={value}" for name, value in _SMALL.items()]
SMALL_ACT += ["--steps=4", "--log_freq=1", "--batch_size=4", "--num_workers=1", "--trackio.enable=false"]


def compared_items(root, output, how="alone"):
    """Of the export and the store in `root`, with a link to that store."""
    command("export", root / "store", "--lerobot", root / "view", "--link")
    near = [f"observation.images.{name}" for name in re.findall(r"Note: (\w+) .*with some loss", output)]
    return int(run_in_lerobot(root, "lerobot_compare_link.py", root / "dataset", root / "view", how, *near).split()[-1])


@pytest.mark.parametrize(("make", "items"), [(karma_case, 165), (react_case, 360), (ph2d_case, 45)])
def test_recordings_give_the_items_of_a_full_export(make, items, tmp_path):
    assert compared_items(tmp_path, make(tmp_path).output) == items


@pytest.mark.parametrize("options", [{}, {"profile": "seek", "resize": (32, 48)}])
def test_each_kind_of_feature_that_lerobot_records_does_too(options, tmp_path):
    run_in_lerobot(tmp_path, "lerobot_write.py", tmp_path / "leg", 3)
    assert compared_items(tmp_path, exported(tmp_path / "leg", tmp_path, **options)[1]) == 33 + 33 + 22


def test_so_does_a_labelled_import_of_each_codec_in_forked_and_spawned_workers(tmp_path):
    videos = {f"{FRONT}{number}": codec for number, codec in enumerate(CODECS)} | {RANGE: "depth"}
    original = write_dataset(tmp_path / "set", (30, 12), every_kind, videos, times=lambda rows: (rows + 1) / 10)
    epireel.label(converted(original, tmp_path / "store")[:1], task="shut", bad=(6, 19), reason="hand")
    output = command("export", tmp_path / "store", "--lerobot", tmp_path / "dataset")
    assert compared_items(tmp_path, output, "workers") == 29 + 29 + 18


@pytest.mark.parametrize("name", ["g1-v3.0", "gr00t-v2.0"])
def test_so_does_a_real_dataset(name, tmp_path):
    output = exported(shared(f"real/{name}"), tmp_path)[1]
    assert "re-encoded" not in output and compared_items(tmp_path, output) == 360


def test_the_manuals_commands_train_act_until_the_store_changes(tmp_path):
    for name in ("episode_0", "episode_1"):
        made.karma_episode(tmp_path / "src", name, seconds=2.0, instruction="fold the towel")
    store = converted(tmp_path / "src", tmp_path / "store")
    link, train = map(shlex.split, example("lerobot-train --").replace("\\\n", "").splitlines())
    assert in_lerobot(tmp_path, "-m", *link).returncode == 0
    flags = [*SMALL_ACT, "--dataset.eval_split=0.5"]
    assert train[0] == "lerobot-train"
    call = ["-m", "lerobot.scripts.lerobot_train", *train[1:], *flags]
    done = in_lerobot(tmp_path, *call, "--output_dir=first")
    assert done.returncode == 0, done.stderr[-4000:]
    losses = [float(loss) for loss in re.findall(r" loss:(\S+)", done.stderr + done.stdout)]
    assert len(losses) == 4 and all(map(math.isfinite, losses))
    assert list(tmp_path.glob("first/checkpoints/*4/pretrained_model/model.safetensors"))
    (tmp_path / "manual.py").write_text(
        example("import epireel.integrations.lerobot") + "print(dataset[0]['action'].shape)"
    )
    assert "[2, 14]" in in_lerobot(tmp_path, "manual.py").stdout
    assert "will be slow" not in done.stderr and not list(tmp_path.rglob("view/**/*.mp4"))
    assert len(list(tmp_path.glob("fast/*/*.mp4"))) == 6
    epireel.export(store, tmp_path / "exact", link=True, progress=False)
    (tmp_path / "twice.py").write_text(2 * example("import epireel.integrations.lerobot").replace('"view"', '"exact"'))
    assert in_lerobot(tmp_path, "twice.py").stderr.count("--seek-copy=") == 1
    epireel.label(store[:1], bad=(20, 22), reason="hand")
    done = in_lerobot(tmp_path, *call, "--output_dir=second")
    assert done.returncode and "episode_0 has different bad rows" in done.stderr


def test_four_robots_train_act_through_one_mapping_on_its_link_and_on_its_export(tmp_path):
    sources = [shared(f"real/{name}") for name in ("g1-v3.0", "cr5-v2.1", "gr00t-v2.0")]
    command("sample", tmp_path / "samples", "--source", "karma")
    converted([*sources, tmp_path / "samples"], tmp_path / "store", mapping=saved(tmp_path, example("GR1ArmsOnly")))
    assert compared_items(tmp_path, command("export", tmp_path / "store", "--lerobot", tmp_path / "dataset")) == 360
    _, train = map(shlex.split, example("lerobot-train --").replace("\\\n", "").splitlines())
    for root in ("view", "dataset"):
        flags = [*train[1:], *SMALL_ACT, f"--dataset.root={root}", f"--output_dir={root}_run"]
        done = in_lerobot(tmp_path, "-m", "lerobot.scripts.lerobot_train", *flags)
        assert done.returncode == 0, done.stderr[-4000:]
        losses = [float(loss) for loss in re.findall(r" loss:(\S+)", done.stderr + done.stdout)]
        assert len(losses) == 4 and max(losses) < 1000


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
