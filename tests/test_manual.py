"""The manual's examples run as they are written, its generated pages are current, and its links lead somewhere."""

import json
import re
import shutil
from contextlib import nullcontext
from pathlib import Path

import msgspec
import numpy as np
import pyarrow.compute as pc
import pytest
from click.testing import CliRunner

import epireel
from epireel import compat
from epireel.cli import cli
from epireel.converters.karma.sample import ENCODER
from epireel.integrations import openpi
from epireel.schema import record
from support import lerobot_datasets, recordings
from support.commands import command, converted, python
from support.manual import PAGES, blocks, commands_in
from support.servers import prefix_server
from support.shared import REPOSITORY, pack

FRAMES = np.stack([recordings.numbered(row) for row in range(100)])
# Which store an example means by `store`: the first whose words it has, else its page's, else "all".
STORE_BY_WORDS = {
    "failures": ['"reward"', "assets/my_config"],
    "react": ["store.source_split()", 'episode.show(["view', "tactile_right"],
    "corrected": ["ReactVideoDataset("],
    "all": ["load_ph2d_dataset(", "epireel.check(store.select", "start=640", "outcome=success --uri"],
    "lab": ["episode_000028", '"touch", 15', '{"lab": 3', "discard"],
    "successes": ["--lerobot"],
}
STORE_BY_PAGE = {"replay": "failures", "api": "failures"}
MAKES_THE_STORE = re.compile(r'^epireel convert (?!store)\S+ --out store|epireel\.convert\(\[?"recordings|writer[(.]')
# These run until they are stopped, or need a bucket, the Hub, a cluster or a plug-in. Their own tests run them.
ONLY_PARSED = re.compile(r"^(view|serve) |s3://|gs://|hf://|--arm-log")
# test_tutorial.py runs the tutorial. The commands' page has only the examples of --help.
RUN_HERE = [name for name, path in PAGES.items() if name not in ("tutorial", "commands") and blocks(path.read_text())]


def test_the_generated_pages_are_current():
    """In a process of its own, since the options of `convert` depend on the plug-ins that other tests register."""
    code = "import runpy, sys; pages = runpy.run_path(sys.argv[1])['pages']()\n"
    code += "print(len(pages), *[path.name for path, text in pages.items() if path.read_text() != text])"
    assert python(code, REPOSITORY / "docs/make_reference.py").split() == ["4"], "run `make docs`"


@pytest.mark.parametrize("page", sorted({*PAGES.values(), *REPOSITORY.glob("*.md")}), ids=lambda path: path.stem)
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", prose_of(target))
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], file


def prose_of(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def test_the_format_names_every_stored_field(store):
    named = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", prose_of(PAGES["format"])))))
    structs = [each for each in vars(record).values() if isinstance(each, type) and issubclass(each, msgspec.Struct)]
    fields = {name for struct in structs for name in struct.__struct_encode_fields__}
    assert "fingerprint" in fields
    assert {*fields, *record.Requirement, *store.catalog.column_names} - named == set()


def test_the_examples_of_the_help_have_valid_flags():
    examples = [each for _, code in blocks(PAGES["commands"].read_text()) for each in commands_in(code)]
    assert {arguments[0] for arguments in examples} == set(cli.commands)
    for name, *arguments in examples:
        parser = cli.commands[name].make_parser(cli.commands[name].context_class(cli.commands[name]))
        assert not parser.parse_args(arguments)[1], arguments


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The files and stores that the examples name."""
    root = tmp_path_factory.mktemp("manual")
    recordings.mixed_tree(root / "recordings")
    split = {f"{recordings.OLD}/episode_000": {"test": [[220, 260]]}}
    (root / "recordings/React/data/motherboard/splits.json").write_text(json.dumps({"episodes": split}))
    (root / "recordings_fail").symlink_to("recordings/recordings_fail")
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
    def hold(connection, request, recorder):
        return pack({"actions": np.atleast_2d(request["state"])[-1:]} if "state" in request else {})

    with prefix_server(hold) as server:
        yield server.uri


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore:FigureCanvasAgg")
@pytest.mark.parametrize("page", RUN_HERE)
def test_the_examples_run(page, files, uri, tmp_path, monkeypatch):
    """Each has a folder of its own. A guide's examples share their names, so it must import what it uses."""
    monkeypatch.setenv("HOME", str(tmp_path))
    # The examples of the plug-in interface are fragments of a plug-in.
    text = PAGES[page].read_text().partition("## `epireel.converters.api`")[0]
    names, failures = readers_data(files), []
    for number, (language, code) in enumerate(blocks(text)):
        monkeypatch.chdir(prepared(tmp_path / str(number), files, page, code))
        try:
            if language != "python":
                for arguments in commands_in(code):
                    run_command(arguments, uri)
            elif page == "api":
                run_docstring_example(code, names | docstring_names(files), uri)
            elif page != "sources" and "from lerobot" not in code:  # make test-lerobot has those
                run_python(code, names, uri)
        except Exception as error:
            failures.append(f"{code}{error!r}")
    assert not failures, "\n\n".join(failures)


def prepared(folder, files, page, code):
    """It has copies of what an example may change, and links to the rest."""
    (folder / "demo").mkdir(parents=True)
    (folder / "bucket").mkdir()
    for name in ("recordings", "recordings_fail", "original", "front.mp4"):
        (folder / name).symlink_to(files / name)
    for name in ("demo/store", "monday", "bucket/tuesday", "bucket/other"):
        (folder / name).symlink_to(folder / "store")
    shutil.copy(files / "stats.json", folder)
    if not MAKES_THE_STORE.search(code):
        named = (name for name, words in STORE_BY_WORDS.items() if any(each in code for each in words))
        shutil.copytree(files / next(named, STORE_BY_PAGE.get(page, "all")), folder / "store")
    return folder


def run_command(arguments, uri):
    name, line = arguments[0], " ".join(arguments)
    if ONLY_PARSED.search(line):
        cli.commands[name].make_context(name, arguments[1:], ignore_unknown_options="--arm-log" in line)
    elif ">" in arguments:
        Path(arguments[-1]).write_text(command(*arguments[:-2]))
    elif name == "replay":
        command(*(uri if each.startswith("ws://") else each for each in arguments), "--uri", uri, "--again")
    elif name == "check":  # status 1 says that it found something
        done = CliRunner().invoke(cli, arguments, catch_exceptions=False)
        assert done.exit_code in (0, 1) and "Error" not in done.output, done.output
    else:
        command(*arguments, *(["--yes"] if name == "remove" else []))


def run_python(code, names, uri):
    assert "replay(" not in code or re.search(r"ws://|\buri\b", code), "it would send to the default address"
    if "store" in names and Path("store").exists():
        names["store"] = epireel.open("store")  # that of this example's folder
    exec(re.sub(r"ws://[\d.:]+", uri, code).replace("s3://", ""), names)


def run_docstring_example(code, names, uri):
    needs_a_writer = "writer.add" in code and "with " not in code
    with epireel.writer("store") if needs_a_writer else nullcontext() as writer:
        run_python(code, names | {"writer": writer, "uri": uri}, uri)


def readers_data(files):
    """The values that a reader would have: data to write, a batch and a policy's output."""
    batch = epireel.open(files / "failures").windows(1, keys=["state", "action"], offsets={"action": range(50)})[9]
    names = dict.fromkeys(("state", "action", "force", "gyro"), np.zeros((len(FRAMES), 2)))
    return names | {"frames": FRAMES, "imu_times": np.arange(100), "batch": batch, "predicted": batch["action"]}


def docstring_names(files):
    """The names that the docstrings' examples take for granted."""
    import torch
    from torch.utils.data import DataLoader, WeightedRandomSampler

    names = {"np": np, "pc": pc, "torch": torch, "epireel": epireel, "model": torch.nn.Linear(1, 1)}
    names |= {"DataLoader": DataLoader, "WeightedRandomSampler": WeightedRandomSampler}
    names |= {name: getattr(module, name) for module in (compat, openpi) for name in module.__all__}
    if Path("store").exists():
        store, karma = epireel.open("store"), epireel.open(files / "failures")
        windows = store.windows(1)
        names |= {"store": store, "train": store, "episode": store[0], "windows": windows}
        names["normalize"] = epireel.Normalizer({key: karma.stats(key) for key in ("state", "action")})
        names["shuffled"] = windows.shuffled()
        torch.save({"data": names["shuffled"].state_dict()}, "checkpoint.pt")
    return names
