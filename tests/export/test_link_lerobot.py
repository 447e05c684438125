"""Links through LeRobot's own loader and trainer."""

import math
import re
import shlex

import pytest

import epireel
from support import recordings as made
from support.commands import command, converted
from support.lerobot_cases import NEEDS_LEROBOT, exported, in_lerobot, karma_case, ph2d_case, react_case, run_in_lerobot
from support.lerobot_write_plainly import CODECS, FRONT, RANGE, every_kind, write_dataset
from support.manual import blocks_of
from support.shared import shared

pytestmark = NEEDS_LEROBOT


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
    link, train = map(shlex.split, blocks_of("trainers", "sh")[0].replace("\\\n", "").splitlines())
    assert in_lerobot(tmp_path, "-m", *link).returncode == 0
    small = {"dim_model": 32, "dim_feedforward": 64, "n_heads": 2, "n_encoder_layers": 1, "n_vae_encoder_layers": 1}
    small |= {"chunk_size": 8, "n_action_steps": 8, "pretrained_backbone_weights": "null", "device": "cpu"}
    flags = [f"--policy.{name}={value}" for name, value in small.items()]
    flags += ["--steps=4", "--log_freq=1", "--batch_size=4", "--num_workers=1", "--dataset.eval_split=0.5"]
    flags += ["--trackio.enable=false"]
    assert train[0] == "lerobot-train"
    call = ["-m", "lerobot.scripts.lerobot_train", *train[1:], *flags]
    done = in_lerobot(tmp_path, *call, "--output_dir=first")
    assert done.returncode == 0, done.stderr[-4000:]
    losses = [float(loss) for loss in re.findall(r" loss:(\S+)", done.stderr + done.stdout)]
    assert len(losses) == 4 and all(map(math.isfinite, losses))
    assert list(tmp_path.glob("first/checkpoints/*4/pretrained_model/model.safetensors"))
    (tmp_path / "manual.py").write_text(blocks_of("trainers", "python")[0] + "print(dataset[0]['action'].shape)")
    assert "[2, 14]" in in_lerobot(tmp_path, "manual.py").stdout
    assert done.stderr.count("--profile seek") == 1 and not list(tmp_path.rglob("view/**/*.mp4"))
    epireel.label(store[:1], bad=(20, 22), reason="hand")
    done = in_lerobot(tmp_path, *call, "--output_dir=second")
    assert done.returncode and "episode_0 has other bad rows" in done.stderr
