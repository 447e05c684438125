"""Numbered recordings to export, with what each row of the dataset must hold, and two ways to read a dataset."""

import json
import os
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np
import pyarrow.parquet as pq
import pytest

import epireel
from epireel.converters.formats import pictures
from epireel.export.link import LinkedRows
from support import recordings as made
from support.commands import command, converted
from support.shared import REPOSITORY

_ENVIRONMENT = REPOSITORY / ".venv-lerobot"
NEEDS_LEROBOT = [
    pytest.mark.lerobot,
    pytest.mark.skipif(not (_ENVIRONMENT / ".ready").exists(), reason="make test-lerobot"),
]
_ENVIRONMENT_V2 = REPOSITORY / ".venv-lerobot-v2"
NEEDS_LEROBOT_V2 = pytest.mark.skipif(not (_ENVIRONMENT_V2 / ".ready").exists(), reason="make test-lerobot")
VERSION_2 = ("--lerobot-version", "2.1")


@dataclass
class Case:
    dataset: Path
    output: str
    lengths: list
    tasks: list
    """For each episode."""
    state: np.ndarray
    action: np.ndarray | None
    pictures: dict
    """For each stream, its tag and the frame number of each row."""


def exported(source, root, chunk_rows=4096, flags=(), **options):
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(pictures, "_MOST_ROWS", chunk_rows)
        converted(source, root / "store", **options)
    return root / "dataset", command("export", root / "store", "--lerobot", root / "dataset", *flags)


def karma_case(root, **options):
    """The left wrist runs fast and the right one slow. Commands begin at 0.15 s, between rows 4 and 5."""
    made.karma_episode(root / "src", seconds=2.0, rates=(30, 37, 23), instruction="fold the towel")
    times = np.arange(5, 60) / 30

    def nearest(moments):
        return np.abs(moments[None] - times[:, None]).argmin(axis=1).tolist()

    halves = []
    for side, offset in (("left", 0), ("right", 0.0021)):
        messages = [made.arm_message(side, n) for n in nearest(offset + np.arange(-0.02, 2.02, 0.005))]
        halves.append([message["joint_pos"] + message["gripper_pos"] for message in messages])
    commands = ((times - 0.15) // 0.1).tolist()
    return Case(
        *exported(root / "src", root, **options),
        lengths=[55],
        tasks=["fold the towel"],
        state=np.concatenate(halves, axis=1).astype(np.float32),
        action=np.array([[n, 1, 2, 3, 4, 5, 0.5, n, -1, 2, 3, 4, 5, 0.5] for n in commands], np.float32),
        pictures={
            "camera_top": (0, list(range(5, 60))),
            "camera_left": (1, nearest(0.003 + np.arange(74) / 37)),
            "camera_right": (2, nearest(0.006 + np.arange(46) / 23)),
        },
    )


def react_case(root, frames=330, faults=((40, 44), (61, 70)), **options):
    """Uncorrected, so each segment loses its last 15 rows. By default one is a single row, and one crosses a GOP."""
    made.react_task(root / "src", {f"{made.OLD}/episode_000": (frames, {"ot_loss_L": [list(f) for f in faults]})})
    starts, stops = [0, *(last + 1 for _, last in faults)], [*(first for first, _ in faults), frames]
    segments = [range(start, stop - 15) for start, stop in zip(starts, stops, strict=True)]
    rows = [row for segment in segments for row in segment]
    return Case(
        *exported(root / "src", root, **options),
        lengths=[len(segment) for segment in segments],
        tasks=["motherboard"] * len(segments),
        state=np.array([[n, 0.1, 0.2, 0, 0, 0, 1, 0.3, n / 7, 0.2, 0, 1, 0, 0] for n in rows], np.float32),
        action=None,
        pictures={
            name: (tag, [row + 15 * name.startswith("tactile") for row in rows])
            for tag, name in enumerate(made.REACT_STREAMS)
        },
    )


def ph2d_case(root, **options):
    made.ph2d_file(root / "src", frames=12)
    made.ph2d_file(root / "src", "002-pour", 3, frames=7, description="verse l'eau, s'il te plaît")
    rows = [*range(12), *range(7)]
    state = np.zeros((19, 128), np.float32)
    state[:, 30], state[12:, 80] = rows, 3
    return Case(
        *exported(root / "src", root, **options),
        lengths=[12, 7],
        tasks=["grasp the cup", "verse l'eau, s'il te plaît"],
        state=state,
        action=state + np.eye(128, dtype=np.float32)[30],
        pictures={"image_left": (0, rows), "image_right": (1, rows)},
    )


CASES = {
    "karma": karma_case,
    "karma, seek": lambda root: karma_case(root, profile="seek", chunk_rows=25),
    "karma, raw": lambda root: karma_case(root, profile="raw"),
    "react": lambda root: react_case(root, chunk_rows=100),
    "ph2d": ph2d_case,
}


def info_of(root):
    return json.loads((root / "meta/info.json").read_text())


def pixels_of(frame):
    """Depth as its 12-bit codes."""
    return frame.to_ndarray()[..., None] if frame.format.name == "gray12le" else frame.to_ndarray(format="rgb24")


def episodes_of(root):
    return [row for path in sorted(root.glob("meta/episodes/*/*.parquet")) for row in pq.read_table(path).to_pylist()]


def load(root):
    """With plain pyarrow and PyAV, by the rules of LeRobot's format."""
    info = info_of(root)
    tasks = {row["task_index"]: row["task"] for row in pq.read_table(root / "meta/tasks.parquet").to_pylist()}
    rows = []
    for episode in episodes_of(root):

        def path(template, prefix, episode=episode, **more):
            return root / template.format(
                **{k: episode[f"{prefix}/{k}"] for k in ("chunk_index", "file_index")}, **more
            )

        span = range(episode["dataset_from_index"], episode["dataset_to_index"])
        own = [row for row in pq.read_table(path(info["data_path"], "data")).to_pylist() if row["index"] in span]
        assert len(own) == episode["length"]
        for key in [key for key, feature in info["features"].items() if feature["dtype"] == "video"]:
            with av.open(str(path(info["video_path"], f"videos/{key}", video_key=key))) as container:
                assert container.streams.video[0].average_rate == pytest.approx(info["fps"], rel=1e-9)
                times, frames = zip(*((f.time, pixels_of(f)) for f in container.decode()), strict=True)
            for row in own:
                distances = np.abs(np.array(times) - episode[f"videos/{key}/from_timestamp"] - row["timestamp"])
                assert distances.min() < 1e-4
                row[key] = frames[distances.argmin()]
                assert list(row[key].shape) == info["features"][key]["shape"]
        rows += own
    assert (len(rows), rows[0].keys()) == (info["total_frames"], info["features"].keys())
    return {key: np.array([row[key] for row in rows]) for key in rows[0]} | {
        "task": [tasks[row["task_index"]] for row in rows]
    }


def in_lerobot(scratch, *arguments, environment=_ENVIRONMENT):
    """Python in LeRobot's own environment, offline."""
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(scratch / "hf")}
    return subprocess.run(
        [environment / "bin/python", "-P", "-s", *map(str, arguments)],
        cwd=scratch,
        # LeRobot lists an episode's tasks in the order of a set.
        env=os.environ | offline | {"OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "0", "PYTHONPATH": ""},
        capture_output=True,
        text=True,
    )


def run_in_lerobot(scratch, script, *arguments, **options):
    """A script of this folder."""
    done = in_lerobot(scratch, Path(__file__).with_name(script), *arguments, **options)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def load_with_lerobot(dataset, scratch, backend="torchcodec", first_row=0):
    run_in_lerobot(scratch, "lerobot_load.py", "save", dataset, out := scratch / "loaded.npz", backend, first_row)
    with np.load(out) as saved:
        return dict(saved)


def load_with_lerobot_v2(dataset, scratch):
    run_in_lerobot(scratch, "lerobot_load_v2.py", dataset, out := scratch / "loaded.npz", environment=_ENVIRONMENT_V2)
    with np.load(out) as saved:
        return dict(saved)


def assert_rows(case, loaded):
    """`loaded` has a value for each row of the dataset, under LeRobot's names."""
    np.testing.assert_array_equal(loaded["observation.state"], case.state)
    assert ("action" in loaded) == (case.action is not None)
    if case.action is not None:
        np.testing.assert_array_equal(loaded["action"], case.action)
    assert list(loaded["episode_index"]) == np.repeat(range(len(case.lengths)), case.lengths).tolist()
    assert list(loaded["frame_index"]) == [row for length in case.lengths for row in range(length)]
    assert list(loaded["index"]) == list(range(sum(case.lengths)))
    assert list(loaded["task"]) == np.repeat(case.tasks, case.lengths).tolist()
    assert {name for name in loaded if "images" in name} == {f"observation.images.{name}" for name in case.pictures}
    for name, (tag, numbers) in case.pictures.items():
        frames = loaded[f"observation.images.{name}"]
        assert made.number_of(frames) == numbers, name
        assert set(made.tag_of(frames)) == {tag}, name
        assert np.abs(frames[:, 24:, :, :2].mean(axis=(0, 1, 2)) - (200, 90)).max() < 5, f"the colours of {name}"


def linked_rows(view):
    return LinkedRows(view, info_of(view)["features"], [episode["length"] for episode in episodes_of(view)])


def make_link_again(error):
    """Runs the command in the last line of a link's error, and returns the arguments of its export."""
    remove, (program, *export) = map(shlex.split, str(error).splitlines()[-1].split(" && "))
    assert program == "epireel"
    subprocess.run(remove, check=True)
    command(*export)
    return export


def written(store, name="lab/a", rows=12, **more):
    state = np.arange(rows, dtype=np.float32)[:, None]
    with epireel.writer(store, progress=False) as writer:
        writer.add(name, **{"fps": 10, "state": state, "action": state, "task": "wipe"} | more)
    return store
