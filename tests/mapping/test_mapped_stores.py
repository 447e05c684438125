"""A store through a mapping: one layout, its masks in every tool, labels that come along, and the way out again."""

import json
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import epireel
from support import lerobot_datasets
from support.commands import command, converted
from support.lerobot_cases import info_of, linked_rows
from support.mapped import TWO_ARMS, pan, saved, two_arms
from support.recordings import number_of, numbered, tag_of
from support.servers import prefix_server

SECONDS = np.arange(20) / 10


@pytest.fixture(scope="module")
def arms(tmp_path_factory):
    return two_arms(tmp_path_factory.mktemp("arms") / "store")


@pytest.fixture(scope="module")
def unified(arms):
    """Its state is pan, elbow, grip and wrist, and its action pan, elbow and wrist. Not to be changed."""
    return converted(arms, arms.with_name("unified"), mapping=saved(arms.parent, TWO_ARMS))


def test_two_robots_get_one_layout_unit_and_rate(unified):
    one, two = unified
    assert one.row["state_space"] == two.row["state_space"] and one.metadata["state"]["names"] == [
        "pan",
        "elbow",
        "grip",
        "wrist",
    ]
    zeros = 0 * SECONDS
    assert one["state"] == pytest.approx(np.stack([pan(SECONDS), 1 - SECONDS / 4, SECONDS / 2, zeros], 1), abs=1e-6)
    assert two["state"] == pytest.approx(np.stack([pan(SECONDS), zeros, zeros, SECONDS - 1], 1), abs=1e-6)
    assert two["action"][:, 0] == pytest.approx(pan(np.arange(20) * 3 // 2 / 15) + 0.1)
    assert number_of(one["top"][:]) == list(range(0, 60, 3)) and tag_of(two["top"][0]) == 2
    assert one.signal("source_rows").num_rows == 60 and "cam1" not in one.keys()  # noqa: SIM118


def test_windows_statistics_and_the_normaliser_leave_out_what_a_robot_lacks(unified):
    stats = {key: unified.stats(key) for key in ("state", "action")}
    assert stats["state"]["count"].tolist() == [40, 20, 20, 20] and stats["action"]["count"].tolist() == [40, 20, 20]
    assert stats["state"]["mean"] == pytest.approx([0.675, 0.7625, 0.475, -0.05])
    assert list(unified.stats("state", by="dataset")) == ["one", "two"]
    normalize = epireel.Normalizer(stats)
    windows = unified.windows(4, keys=["state", "state_mask", "action"], transform=normalize)
    first, last = windows[0], windows[-1]
    assert first["state_mask"].tolist() == [True, True, True, False] and last["action_mask"].tolist() == [
        True,
        False,
        True,
    ]
    assert not last["state"][:, 1:3].any() and last["state"][:, [0, 3]].all()
    (batch,) = windows.shuffled(batch_size=10, batched=True)
    assert (normalize.inverse(batch)["action"] != 0).all(axis=1).tolist() == batch["action_mask"].tolist()
    padded = unified.windows(1, keys="state", pad_to={"state": 6})[-1]
    assert padded["state_mask"].tolist() == [True, False, False, True, False, False]
    relative = unified.stats("action", relative_to="state", dims=["elbow"])
    assert relative["count"][1] == 20 and relative["mean"][1] == pytest.approx(np.radians(1), abs=1e-6)


def test_the_checks_judge_only_what_a_robot_has(tmp_path):
    t = np.arange(90) / 30
    state = np.stack([np.sin(3 * t), np.cos(2 * t), 0 * t + 1], axis=1)
    with epireel.writer(tmp_path / "store", progress=False) as writer:
        writer.add("lab/a", fps=30, state=state, action=state)
    parts = [{"from": name, "as": ["x", "y", "z"]} for name in ("state", "action")]
    rules = [
        {
            "where": "id=other",
            "state": {"from": "state", "as": ["w"]},
            "action": {"from": "action", "as": ["z", "v", "u"]},
        }
    ]
    rules.append({"state": parts[0], "action": parts[1]})
    converted(tmp_path / "store", tmp_path / "mapped", mapping={"rules": rules})
    found = json.loads(command("check", tmp_path / "mapped", "--json").splitlines()[-1])["findings"]
    assert {(each["check"], each["detail"]) for each in found} == {
        ("copied_action", "of the same row"),
        ("constant", "z"),
    }


def test_replay_sends_the_mask(unified):
    with prefix_server() as server:
        epireel.replay(unified[1], uri=server.uri, stride=10, progress=False)
    request = server.connections[0][1]
    assert request["state_mask"].tolist() == [True, False, False, True] and request["top"].shape == (3, 36, 48)
    assert request["state"] == pytest.approx([0.7, 0, 0, 0], abs=1e-6) and request["task"] == "wave"


def test_renaming_shares_the_files_and_nothing_is_ever_decoded(arms, tmp_path, monkeypatch):
    monkeypatch.setattr("epireel.schema.video.decoder.Decoder.picture", None)
    source = epireel.open(arms)[0]
    renamed = converted(source, tmp_path / "renamed", mapping={"streams": {"wrist": "cam1"}})[0]
    slower = converted(source, tmp_path / "slower", fps=7)[0]
    monkeypatch.undo()
    own, theirs = (
        Path(each.storage.where(each.record.chunk_path(name, 0)))
        for each, name in ((renamed, "wrist"), (source, "cam1"))
    )
    assert own.samefile(theirs)
    assert (
        np.array_equal(renamed["wrist"][:], source["cam1"][:])
        and renamed.row["state_space"] == source.row["state_space"]
    )
    assert np.array_equal(slower["cam0"][:], np.stack([numbered(round(row * 30 / 7)) for row in range(14)]))


def test_labels_come_along_at_their_times_and_newer_ones_follow(tmp_path):
    source, out = two_arms(tmp_path / "store"), tmp_path / "out"
    one = {"episodes": "lab/one/a"}
    epireel.shift(source, "cam1", 6, **one)
    epireel.label(source, **one, bad=(10, 11), reason="blur", outcome="failure", fields={"who": "left"})
    epireel.label(source, **one, span=(30, 45), text="lift")
    epireel.add_column(source, "reward", lambda episode: np.arange(episode.frames, dtype=np.float32), **one)
    episode = converted(source, out, fps=10)[0]
    assert (episode.row["outcome"], episode.row["who"], episode["reward"].tolist()) == (
        "failure",
        "left",
        list(range(0, 60, 3)),
    )
    assert np.flatnonzero(episode["bad"]).tolist() == [3, 18, 19]
    assert [(s.start, s.stop, s.reason) for s in episode.spans] == [(10, 15, "lift")]
    assert number_of(episode["cam1"][:18]) == list(range(6, 60, 3))
    assert len(epireel.convert(source, out, fps=10).skipped) == 2
    epireel.label(out, **one, bad=(0, 1), reason="mine")
    epireel.label(source, **one, bad=(21, 25), reason="hand")
    assert np.flatnonzero(converted(source, out, fps=10)[0]["bad"]).tolist() == [0, 3, 7, 8, 18, 19]


def test_spans_become_episodes_and_a_mapped_store_can_be_mapped_again(tmp_path):
    source = lerobot_datasets.dataset(tmp_path / "cubes", lengths=(40,))
    store = converted(source, tmp_path / "store")
    for rows, text in {(0, 12): "reach", (12, 40): "lift"}.items():
        epireel.label(tmp_path / "store", episodes="*", span=rows, text=text)
    cuts = converted(tmp_path / "store", tmp_path / "cuts", mapping={"cut": {"by": "span"}})
    assert [[(s.start, s.stop, s.reason) for s in each.spans] for each in cuts] == [
        [(0, 12, "reach")],
        [(0, 28, "lift")],
    ]
    again = converted(cuts, tmp_path / "again", mapping={"fps": 15, "streams": {"view": "top"}})
    assert number_of(again[1]["view"][:]) == again[1]["state"][:, 1].tolist() == list(range(12, 40, 2))
    assert set(again.catalog["recording"].to_pylist()) == {store[0].row["recording"]}
    copy = converted(again, tmp_path / "copy")
    for each in (again, copy):
        said = command("verify", each.name, "--deep", "--against", source)
        assert "safe to delete: every row" in said and "not computed again" in said


@pytest.mark.parametrize("version", ["3.0", "2.1"])
def test_two_robots_go_out_as_one_dataset_and_come_back_with_their_masks(version, unified, tmp_path):
    summary = epireel.export(unified, tmp_path / "set", version=version, progress=False)
    assert (summary.episodes, summary.frames, summary.fps) == (2, 40, 10)
    assert "top is scaled to 48x64 in 1 episode" in str(summary) and "`mask.state` says which" in str(summary)
    stats = json.loads((tmp_path / "set/meta/stats.json").read_text())["observation.state"]
    assert stats["mean"] == pytest.approx([0.675, 0.7625, 0.475, -0.05]) and stats["min"][1] == pytest.approx(0.525)
    again = converted(tmp_path / "set", tmp_path / "again")
    assert again.stats("state")["count"].tolist() == [40, 20, 20, 20]
    for old, new in zip(unified, again, strict=True):
        assert np.array_equal(old["action"], new["action"]) and number_of(old["top"][:]) == number_of(new["top"][:])
    assert (
        again[1]["mask.action"][0].tolist()
        == again.windows(1, keys="action")[-1]["action_mask"].tolist()
        == [True, False, True]
    )
    if version == "2.1":  # its loader pools these
        lines = (tmp_path / "set/meta/episodes_stats.jsonl").read_text().splitlines()
        means = [json.loads(line)["stats"]["observation.state"]["mean"] for line in lines]
        assert np.mean(means, axis=0) == pytest.approx(stats["mean"])


def test_a_link_serves_the_masks_and_one_size(unified, tmp_path):
    epireel.export(unified, tmp_path / "view", link=True, progress=False)
    rows = linked_rows(tmp_path / "view")
    assert rows.values(1)["mask.state"][3].tolist() == [True, False, False, True]
    (pixels,) = rows.pixels(1, "observation.images.top", [[2, 4]])
    assert pixels.shape == (2, 48, 64, 3) and number_of(pixels) == [3, 6]


def test_a_camera_that_an_episode_lacks_is_refused_by_name(arms, tmp_path):
    converted(
        arms, tmp_path / "store", mapping=saved(tmp_path, TWO_ARMS.replace("top: cam0", "top: cam0, wrist: cam1"))
    )
    said = command("export", tmp_path / "store", "--lerobot", tmp_path / "set", status=2)
    assert "wrist is missing in 1 episode, such as lab/two/b" in said and not (tmp_path / "set").exists()


def test_a_mapped_import_goes_out_at_its_exact_rate_with_its_licence(tmp_path):
    (lerobot_datasets.dataset(tmp_path / "cubes") / "LICENSE").write_text("MIT")
    epireel.export(converted(tmp_path / "cubes", tmp_path / "store", fps=14.7), tmp_path / "set", progress=False)
    assert info_of(tmp_path / "set")["fps"] == 14.7 and (tmp_path / "set/LICENSE").read_text() == "MIT"


def test_a_side_of_a_split_is_exported_and_replayed(tmp_path):
    store = converted(lerobot_datasets.dataset(tmp_path / "cubes", lengths=(4,) * 8), tmp_path / "store")
    for name, side in zip(("train", "validation"), store.split(0.4, seed=3), strict=True):
        flags = [store.name, "--validation", 0.4, "--seed", 3, "--split", name]
        command("export", *flags, "--lerobot", tmp_path / name)
        listed = pq.read_table(tmp_path / name / "meta/episodes")["epireel/episode"].to_pylist()
        assert 0 < len(side) < 8 and listed == side.catalog["id"].to_pylist()
        with prefix_server() as server:
            command("replay", *flags, "--uri", server.uri)
        assert len(server.connections) == len(side)
    assert "--validation 0.1" in command(
        "export", store.name, "--lerobot", tmp_path / "x", "--split", "validation", status=2
    )


def noisy(sample, rng):
    return sample["episode"], sample["frame_start"], rng.random()


def test_a_transforms_random_numbers_depend_only_on_the_seed_the_epoch_and_the_window(unified):
    def numbers(samples):
        return {(episode, start): number for episode, start, number in samples}

    def windows(**seed):
        return unified.windows(2, keys="state", transform=noisy, **seed)

    first = numbers(windows(seed=1))
    assert len(set(first.values())) == 20 and numbers([windows(seed=1)[7]]).items() <= first.items()
    assert first != numbers(windows(seed=2)) and numbers(windows()) != numbers(windows())
    shuffled = windows().shuffled(seed=5)
    epoch = numbers(shuffled)
    assert epoch == numbers(each for rank in (0, 1) for each in windows().shuffled(seed=5, rank=rank, world_size=2))
    assert set(epoch.values()).isdisjoint(numbers(shuffled).values())
    with pytest.raises(epireel.UsageError, match="rng"):
        unified.windows(1, transform=dict, seed=1)
