"""Rows that are bad, or that the source holds out, stay out of exports and links."""

import json
import shutil
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import epireel
from epireel.converters.api import EpisodeSpec, Span
from epireel.export.link import linked_store, read_link
from support import recordings as made
from support.commands import command, converted, files_of
from support.lerobot_cases import VERSION_2, episodes_of, info_of, load, make_link_again, written
from support.lerobot_write_plainly import FRONT, write_dataset


@pytest.fixture(scope="module")
def with_a_split(tmp_path_factory):
    """Each episode's state is its row, plus 0, 100 or 200."""
    store = tmp_path_factory.mktemp("split") / "store"
    parts = {"a": [], "b": [Span(0, 12, "test")], "c": [Span(3, 5, "guard"), Span(5, 8, "test"), Span(8, 9, "guard")]}
    for number, (name, held_out) in enumerate(parts.items()):
        state = np.arange(12, dtype=np.float32)[:, None] + 100 * number
        with pytest.MonkeyPatch.context() as patched:  # the writer has no argument for it
            patched.setattr("epireel.converters.pipeline.writer.EpisodeSpec", partial(EpisodeSpec, held_out=held_out))
            written(store, f"lab/{name}", state=state, task=f"task of {name}")
    return store


@pytest.mark.parametrize(
    ("flags", "states"),
    [
        ((), [*range(12), 200, 201, 202, 209, 210, 211]),
        (("--split", "test"), [*range(100, 112), 205, 206, 207]),
        (("--split", "all"), [*range(12), *range(100, 112), *range(200, 212)]),
    ],
)
def test_the_held_out_side_goes_out_only_when_asked_for(flags, states, with_a_split, tmp_path):
    command("export", with_a_split, "--lerobot", out := tmp_path / "out", *flags)
    assert load(out)["observation.state"].tolist() == states
    assert json.loads((out / "meta/stats.json").read_text())["observation.state"]["mean"] == [np.mean(states)]
    assert ("task of b" in pq.read_table(out / "meta/tasks.parquet")["task"].to_pylist()) == bool(flags)
    assert list(info_of(out)["splits"]) == ["test" if "test" in flags else "train"]
    command("export", with_a_split, "--lerobot", view := tmp_path / "view", "--link", *flags)
    assert places_of(view) == places_of(out) and len(opened(view)) == 3


def places_of(root):
    return [(each["epireel/episode"], each["epireel/start_row"], each["length"]) for each in episodes_of(root)]


def opened(view):
    return linked_store(read_link(view), view)


def test_a_side_without_episodes_is_refused(with_a_split, tmp_path):
    call = ["export", with_a_split, "--lerobot", tmp_path / "out"]
    assert "`--split test` takes them" in command(*call, "--episodes", "lab/b", status=2)
    assert "Leave out `--split test`" in command(*call, "--episodes", "lab/a", "--split", "test", status=2)


def test_an_older_link_that_serves_held_out_rows_is_refused(with_a_split, tmp_path):
    command("export", with_a_split, "--lerobot", view := tmp_path / "view", "--link", "--split", "all")
    fields = json.loads((file := view / "meta/epireel-link.json").read_text())
    del fields["split"]
    file.write_text(json.dumps(fields | {"clock": fields["clock"] | {"may_start_late": True}}))
    with pytest.raises(epireel.StoreError, match=r"lab/b has rows that are not on the train side.*\n.*lab/c") as caught:
        opened(view)
    make_link_again(caught.value)
    assert places_of(view) == [("lab/a", 0, 12), ("lab/c", 0, 3), ("lab/c", 9, 3)]


@pytest.mark.filterwarnings("ignore:x has been given")
@pytest.mark.parametrize(
    ("where", "before", "after"),
    [
        ("x=true", True, False),
        *(
            pytest.param(*each, marks=pytest.mark.heavy)
            for each in [("x=true", True, None), ("x>=3", 4, 2.5), ("x!=no*", "yes", "no more")]
        ),
    ],
)
def test_a_link_stops_at_an_episode_that_no_longer_meets_its_where(where, before, after, with_a_split, tmp_path):
    store = shutil.copytree(with_a_split, tmp_path / "store")
    epireel.label(store, fields={"x": before})
    command("export", store, "--where", where, "--lerobot", view := tmp_path / "view", "--link")
    epireel.label(store, episodes="lab/c", fields={"other": 1})
    epireel.label(store, episodes="lab/b", fields={"x": "of another type"})
    assert len(opened(view)) == 3
    epireel.label(store, episodes="lab/b", fields={"x": before})
    epireel.label(store, episodes="lab/c", fields={"x": after})
    with pytest.raises(epireel.StoreError, match="made:\n  lab/c no longer meets") as caught:
        opened(view)
    make_link_again(caught.value)
    assert places_of(view) == [("lab/a", 0, 12)]
    epireel.label(store, fields={"x": after})
    with pytest.raises(epireel.StoreError, match="lab/a no longer meets"):
        opened(view)


def test_the_task_of_rows_that_were_left_out_is_not_in_the_table(tmp_path):
    def tasks(episode, length):
        return {"task_index": [1] * 4 + [2] * 8, "action": np.zeros(12, np.float32)}

    root = write_dataset(tmp_path / "set", columns=tasks, videos={FRONT: "h264"}, tasks=["valid", "secret", "close"])
    epireel.label(converted(root, tmp_path / "store"), bad=(0, 4), reason="private")
    command("export", tmp_path / "store", "--lerobot", out := tmp_path / "out", *VERSION_2)
    assert not [name for name, content in files_of(out).items() if b"secret" in content]
    assert json.loads((out / "meta/tasks.jsonl").read_text().splitlines()[2]) == {"task_index": 2, "task": "close"}


NEW = f"{made.NEW}/episode_000"


def test_no_gap_reaches_training(tmp_path):
    nan = float("nan")
    poses = [[nan if n == 12 else n, 0, 0, 0, 0, 0, float(n != 2)] for n in range(20)]
    own = {
        "action": pa.array([None if n == 5 else [n + 0.5] * 14 for n in range(20)], pa.list_(pa.float32())),
        "sensor_left_pose": poses,
        "object_pose": [[nan] * 7] * 20,
        "remark": ["x"] * 20,
    }
    task = made.react_task(tmp_path / "src", {NEW: (20, {}), f"{made.NEW}/episode_001": (16, {})})
    made.react_episode(task, NEW, 20, columns=own, depth=True, streams=(*made.REACT_STREAMS, "wrist_left"))
    own = {"action": [[nan] * 14] * 16, "object_pose": [[0.5] * 7] * 16}
    made.react_episode(task, f"{made.NEW}/episode_001", 16, columns=own, depth=True)
    epireel.label(converted(task, tmp_path / "store")[:1], task="a\x1b[2J", bad=(16, 18), reason="hand")
    output = command("export", tmp_path / "store", "--lerobot", tmp_path / "out")
    loaded, rows = load(tmp_path / "out"), [n for n in range(20) if n not in (5, 12, 16, 17)]
    assert [episode["length"] for episode in episodes_of(tmp_path / "out")] == [5, 6, 3, 2]
    assert (loaded["action"][:, 0] - 0.5).tolist() == made.number_of(loaded["observation.images.view_left"]) == rows
    assert np.flatnonzero(~loaded["state_valid"][:, 0]).tolist() == [2] and set(loaded["task"]) == {"a\x1b[2J"}
    for part in (
        "2 bad, 1 whose state is not finite, 17 without a valid action",
        f"no usable row: react/motherboard/{made.NEW}/episode_001",
        "do not share in one shape: wrist_left",
        "depth: depth_left",
        "NaN in them: object_pose",
        "not numbers of one shape: remark",
        "In 1 row, part of the state is a placeholder",
    ):
        assert part in output
    refused = command("export", tmp_path / "store", "--episodes", "*001", "--lerobot", tmp_path / "none", status=2)
    assert "16 without a valid action" in refused
