"""Four public LeRobot datasets, read in place."""

import av
import numpy as np
import pyarrow.parquet as pq
import pytest

import epireel
from support.commands import command
from support.servers import prefix_server
from support.shared import shared

DATASETS = ("cr5-v2.1", "g1-v2.1", "g1-v3.0", "gr00t-v2.0")
G1 = "Pick up the yellow bottle on the table."


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    out = tmp_path_factory.mktemp("real") / "store"
    output = command("convert", *(shared("real") / name for name in DATASETS), "--out", out, "--workers", 1)
    assert "15 converted" in output and "94 of its 100" in output and "egoview" in output
    return out


@pytest.mark.parametrize(
    ("name", "table", "video", "first", "task"),
    [
        ("g1-v2.1/episode_000029", "episode_000029", "episode_000029", 0, G1),
        ("g1-v3.0/episode_000001", "file-000", "file-000", 290, G1),
        (
            "gr00t-v2.0/episode_000004",
            "episode_000004",
            "episode_000004",
            0,
            "pick the spray from the counter and place it in the plate",
        ),
    ],
)
def test_rows_and_pixels_are_those_that_pyarrow_and_pyav_read(real, name, table, video, first, task):
    episode, root = epireel.open(real)[f"lerobot/{name}"], shared("real") / name.partition("/")[0]
    rows = pq.read_table(root / f"data/chunk-000/{table}.parquet")[first : first + len(episode)]
    for key, feature in (("state", "observation.state"), ("action", "action")):
        assert np.array_equal(episode[key], np.array(rows[feature].to_pylist(), np.float32))
    assert episode.metadata["task"] == task and not episode["bad"].any() and "<img" in episode._repr_html_()
    (stream,), picked = episode.metadata["streams"], [0, 1, len(episode) // 2, len(episode) - 1]
    with av.open(str(next(root.rglob(f"{video}.mp4")))) as container:
        frames = enumerate(container.decode(video=0), -first)
        expected = [frame.to_ndarray(format="rgb24") for number, frame in frames if number in picked]
    assert np.array_equal(episode[stream][picked], expected)


def test_they_replay(real):
    with prefix_server() as server:
        assert "15 episodes finished" in command("replay", real, "--uri", server.uri, "--stride", 200)
    assert next(each for each in server.requests if each["task"] == G1)["cam_high"].shape == (3, 480, 640)


@pytest.mark.heavy
def test_they_verify_against_the_originals(real):
    output = command("verify", real, *(word for name in DATASETS for word in ("--against", shared("real") / name)))
    assert "Compared 4,731 rows of 15 episodes" in output and "The originals are safe to delete" in output
