"""Which revision of a dataset is read, in a Hugging Face cache and on a stand-in for the Hub."""

import json
import shutil

import pytest

import epireel
from support.commands import command, converted, python
from support.hub import REPOSITORY, hub_serving
from support.lerobot_datasets import dataset
from support.network import NO_WAITS
from support.recordings import ph2d_file

URL = f"hf://datasets/{REPOSITORY}"
# The lengths of its episodes tell which revision a store was made from.
LENGTHS = {"main": [4, 5], "v3.0": [3], "v2.1": [2]}
RUN_COMMANDS = f"""{NO_WAITS}
import json, sys
from click.testing import CliRunner
from epireel.cli import cli
results = [CliRunner().invoke(cli, arguments) for arguments in json.loads(sys.argv[1])]
print(json.dumps([(result.exit_code, result.output) for result in results]))
"""


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    top = tmp_path_factory.mktemp("revisions")
    return {
        name: dataset(top / name, "v2.1" if name == "v2.1" else "v3.0", tuple(each)) for name, each in LENGTHS.items()
    }


def cached(top, folders):
    """Gives the folder of each snapshot."""
    (refs := top / "hub" / "datasets--some-lab--cubes" / "refs").mkdir(parents=True, exist_ok=True)
    for name in folders:
        (refs / name).write_text(f"commit-{name}")
    return {name: shutil.copytree(each, refs.parent / f"snapshots/commit-{name}") for name, each in folders.items()}


def lengths(store):
    return [len(episode) for episode in epireel.open(store)]


@pytest.mark.parametrize("names", [("v3.0", "main", "v2.1"), ("v2.1", "main"), ("v3.0", "v2.1")])
def test_a_cache_is_read_at_the_newest_versions_tag(datasets, tmp_path, names):
    snapshots = cached(tmp_path, {name: datasets[name] for name in names})
    output = command("convert", tmp_path / "hub", "--out", tmp_path / "store", "--workers", 1)
    assert lengths(tmp_path / "store") == LENGTHS[names[0]]
    assert epireel.open(tmp_path / "store")[0].id == "lerobot/cubes/episode_000000"
    assert f"is read at {names[0]} " in output and f"give {snapshots[names[1]]}." in output


def test_a_tag_counts_only_with_recordings_of_the_source_that_reads_there(datasets, tmp_path):
    snapshots = cached(tmp_path / "a", {name: datasets[name] for name in ("main", "v3.0")})
    for name in ("data", "videos"):  # as when LeRobot has fetched the metadata alone
        shutil.rmtree(snapshots["v3.0"] / name)
    assert [len(each) for each in converted(tmp_path / "a", tmp_path / "store")] == LENGTHS["main"]
    for name, frames in (("main", 3), ("v2.0", 2)):
        ph2d_file(tmp_path / name, frames=frames)
    cached(tmp_path / "b", {name: tmp_path / name for name in ("main", "v2.0")})
    assert [len(each) for each in converted(tmp_path / "b", tmp_path / "other")] == [3]


def test_a_store_stays_with_the_revision_that_it_was_made_from(datasets, tmp_path):
    cached(tmp_path, {"main": datasets["main"]})
    converted(tmp_path / "hub", store := tmp_path / "store", id_prefix="lab", profile="raw")
    cached(tmp_path, {"v3.0": datasets["v3.0"]})
    for flags in ({}, {"repair": True}, {"overwrite": True}):
        summary = epireel.convert(tmp_path / "hub", store, id_prefix="lab", profile="raw", workers=1, **flags)
        assert len(summary.skipped) == 2 and not summary.converted
    output = command("verify", store, "--against", tmp_path / "hub")
    assert "Compared 9 rows" in output and "is read at main " in output and "not safe to delete" in output
    other = converted(datasets["v2.1"], tmp_path / "other")
    assert len(converted(tmp_path / "hub", tmp_path / "other")) == len(other) + len(LENGTHS["v3.0"])


@pytest.fixture
def hub(datasets, tmp_path):
    with hub_serving(datasets["main"]) as hub:
        for name in ("v3.0", "v2.1"):
            hub.publish(name, datasets[name])
        yield hub


def run(hub, tmp_path, *commands):
    arguments = [[*map(str, each), *(["--workers", "1"] if each[0] == "convert" else [])] for each in commands]
    environment = hub.environment(tmp_path / "home")
    results = json.loads(python(RUN_COMMANDS, json.dumps(arguments), env=environment, cwd=tmp_path))
    assert not any(status for status, _ in results), results
    return [output for _, output in results]


@pytest.mark.heavy
def test_the_hub_is_read_at_the_tag_unless_the_url_or_the_store_chooses(hub, tmp_path):
    tagged, chosen, again, verified = run(
        hub,
        tmp_path,
        ("convert", URL, "--out", "tagged"),
        ("convert", f"{URL}@main", "--out", "chosen"),
        ("convert", URL, "--out", "chosen"),
        ("verify", "tagged", "--against", URL),
    )
    assert (lengths(tmp_path / "tagged"), lengths(tmp_path / "chosen")) == (LENGTHS["v3.0"], LENGTHS["main"])
    assert {epireel.open(tmp_path / each)[0].id for each in ("tagged", "chosen")} == {"lerobot/cubes/episode_000000"}
    assert f"is read at v3.0 (commit {hub.revisions['v3.0'][:7]})" in tagged and f"give {URL}@main." in tagged
    assert "is read at" not in chosen and "is read at main " in again and "2 skipped" in again
    assert "Compared 3 rows" in verified and "is read at v3.0 " in verified and "not safe to delete" in verified


@pytest.mark.heavy
def test_an_older_tag_no_tag_an_empty_main_and_a_dataset_in_a_folder(hub, datasets, tmp_path):
    del hub.revisions["v3.0"]
    run(hub, tmp_path, ("convert", URL, "--out", "older"))
    del hub.revisions["v2.1"]
    (untagged,) = run(hub, tmp_path, ("convert", URL, "--out", "untagged"))
    assert (lengths(tmp_path / "older"), lengths(tmp_path / "untagged")) == (LENGTHS["v2.1"], LENGTHS["main"])
    assert "is read at main " in untagged
    (empty := tmp_path / "empty").mkdir()
    (empty / ".gitattributes").touch()
    hub.publish("main", empty)
    hub.publish("v3.0", shutil.copytree(datasets["v3.0"], tmp_path / "several" / "first").parent)
    run(
        hub,
        tmp_path,
        ("convert", URL, "--out", "all"),
        ("convert", f"{URL}/first", "--out", "one"),
        ("verify", "all", "--against", URL),
    )
    assert lengths(tmp_path / "all") == lengths(tmp_path / "one") == LENGTHS["v3.0"]


@pytest.mark.heavy
def test_a_store_moves_to_another_revision_when_asked(hub, tmp_path):
    run(hub, tmp_path, ("convert", URL, "--out", "store"))
    *_, verified = run(
        hub,
        tmp_path,
        ("convert", f"{URL}@main", "--out", "store", "--overwrite"),
        ("convert", URL, "--out", "store"),
        ("verify", "store", "--against", URL),
    )
    assert lengths(tmp_path / "store") == LENGTHS["main"] and "are safe to delete" in verified
    assert epireel.open(tmp_path / "store")[0].metadata["source_path"] == "cubes/episode_000000"
    assert "are safe to delete" in run(hub, tmp_path, ("verify", "store", "--against", f"{URL}@main"))[0]
