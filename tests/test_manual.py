"""The manual's examples run as they are written, and its links lead somewhere."""

import json
import re
import runpy
import shutil
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.compute as pc
import pytest
from click.testing import CliRunner

import epireel
from epireel import compat
from epireel.cli import cli
from epireel.converters.karma.sample import ENCODER
from epireel.integrations import openpi
from support import lerobot_datasets, recordings
from support.commands import command, converted
from support.manual import PAGES, blocks, commands_in
from support.servers import prefix_server
from support.shared import REPOSITORY

FRAMES = np.stack([recordings.numbered(row) for row in range(100)])
# Which store an example means by `store`, where not that of all three sources.
BY_PAGE = dict.fromkeys(("replay", "trainers", "training", "distributed", "api"), "failures") | {"export": "successes"}
BY_WORDS = {
    "failures": ['"reward"'],
    "react": ["source_split()", 'episode.show(["view', "tactile_right"],
    "corrected": ["ReactVideoDataset("],
    "all": ["load_ph2d_dataset(", "epireel.check(store.select", "start=640"],
    "lab": ["episode_000028", '"touch", 15', '{"lab": 3', "discard"],
}
BEGINS_A_STORE = re.compile(r'^epireel convert (?!store)\S+ --out store|epireel\.convert\(\[?"recordings|writer[(.]')
# These run until they are stopped, or need a bucket, the Hub, a cluster or a plug-in. Their own tests run them.
ONLY_PARSED = re.compile(r"^(view|serve) |s3://|gs://|hf://|--aloha")


def test_the_reference_is_that_of_the_docstrings():
    assert PAGES["api"].read_text() == runpy.run_path(REPOSITORY / "docs/make_api.py")["page"](), "run `make docs`"


@pytest.mark.parametrize("page", [*PAGES.values(), REPOSITORY / "CHANGELOG.md"], ids=lambda path: path.stem)
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"(?s)```.*?```", "", page.read_text())
    ):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """What the examples name."""
    root = tmp_path_factory.mktemp("manual")
    recordings.mixed_tree(root / "recordings")
    split = {f"{recordings.OLD}/episode_000": {"test": [[220, 260]]}}
    (root / "recordings/React/data/motherboard/splits.json").write_text(json.dumps({"episodes": split}))
    (root / "recordings_fail").symlink_to("recordings/recordings_fail")
    (root / "data").symlink_to("recordings/React/data")
    lerobot_datasets.dataset(root / "original")
    ENCODER.write(root / "front.mp4", FRAMES)
    store = converted(root / "recordings", root / "all")
    converted(store.select(source="karma"), root / "failures", outcome="failure")
    converted(store.select(source="karma"), root / "successes", outcome="success")
    converted(store.select(date=recordings.OLD), root / "react")
    converted(store.select(date=recordings.NEW), root / "corrected")
    for episodes, outcome in {"karma/*": "failure", "*/episode_102000_*": "success"}.items():
        epireel.label(root / "all", episodes=episodes, outcome=outcome)
    with epireel.writer(root / "lab", progress=False) as writer:
        for name in ("lab/run_007", "lerobot/episode_000028"):
            writer.add(name, fps=30, streams={"cam_high": FRAMES, "touch": FRAMES}, outcome="discard")
    epireel.label(root / "lab", bad=(50, 60), reason="blur")
    epireel.save_stats(epireel.open(root / "failures").stats("state"), root / "stats.json")
    return root


@pytest.fixture
def uri():
    with prefix_server() as server:
        yield server.uri


def enter(files, folder, page, code, monkeypatch):
    """A fresh copy for each example."""
    shutil.copytree(files, folder, symlinks=True)
    kinds = [kind for kind, words in BY_WORDS.items() if any(each in code for each in words)]
    if not BEGINS_A_STORE.search(code):
        shutil.copytree(folder / [*kinds, BY_PAGE.get(page, "all")][0], folder / "store")
    for other in ("demo/store", "monday", "bucket/tuesday", "bucket/other"):
        Path(folder, other).parent.mkdir(exist_ok=True)
        Path(folder, other).symlink_to(folder / "store")
    monkeypatch.chdir(folder)


def run_command(arguments, uri):
    arguments = [uri if each.startswith("ws://") else each for each in arguments]
    if ONLY_PARSED.search(line := " ".join(arguments)):
        cli.commands[arguments[0]].make_context(arguments[0], arguments[1:], ignore_unknown_options="--aloha" in line)
    elif ">" in arguments:
        Path(arguments[-1]).write_text(command(*arguments[:-2]))
    elif arguments[0] == "check" or "--check" in arguments:  # status 1 says that it found something
        done = CliRunner().invoke(cli, arguments, catch_exceptions=False)
        assert done.exit_code in (0, 1) and "Error" not in done.output, done.output
    else:
        further = {"replay": ["--uri", uri, "--again"], "remove": ["--yes"]}.get(arguments[0], [])
        command(*arguments, *further)


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore:FigureCanvasAgg")
@pytest.mark.parametrize("page", [name for name, path in PAGES.items() if blocks(path.read_text())])
def test_the_examples_run(page, files, uri, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    text, names, faults = PAGES[page].read_text().partition("## `epireel.converters.api`")[0], {}, []
    for number, (language, code) in enumerate(blocks(text)):
        enter(files, tmp_path / str(number), page, code, monkeypatch)
        try:
            if language != "python":
                for arguments in commands_in(code):
                    run_command(arguments, uri)
            elif "from lerobot" not in code:  # make test-lerobot has those
                names = given(uri) | ({} if page == "api" else names)
                is_in_a_block = "writer.add" in code and "with " not in code
                with epireel.writer("store") if is_in_a_block else nullcontext() as names["writer"]:
                    exec(re.sub(r"ws://[\d.:]+", uri, code).replace("s3://", ""), names)
        except Exception as error:
            faults.append(f"{code}{error!r}")
    assert not faults, "\n\n".join(faults)


def given(uri):
    """The names that the examples take for granted."""
    import torch
    from torch.utils.data import DataLoader, WeightedRandomSampler

    names = {"np": np, "pc": pc, "pyarrow": pyarrow, "torch": torch, "epireel": epireel, "uri": uri}
    names |= {"DataLoader": DataLoader, "WeightedRandomSampler": WeightedRandomSampler, "model": torch.nn.Linear(1, 1)}
    names |= {name: getattr(module, name) for module in (compat, openpi) for name in module.__all__}
    values = np.zeros((len(FRAMES), 2))
    names |= {
        "frames": FRAMES,
        "imu_times": np.arange(100),
        **dict.fromkeys(("state", "action", "force", "gyro"), values),
    }
    if Path("store").exists():
        store = epireel.open("store")
        windows, karma = store.windows(1), epireel.open("failures")
        batch = karma.windows(1, keys=["state", "action"], offsets={"action": range(50)})[9]
        names |= {"store": store, "train": store, "other": store, "episode": store[0], "windows": windows}
        names |= {"shuffled": windows.shuffled(), "batch": batch, "predicted": batch["action"]}
        names["normalize"] = epireel.Normalizer({key: karma.stats(key) for key in ("state", "action")})
        torch.save({"data": names["shuffled"].state_dict()}, "checkpoint.pt")
    return names
