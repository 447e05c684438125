"""HDF5 files as each layout's recorder writes them. Every frame carries its own number."""

import json

import h5py
import numpy as np

from epireel.converters.karma.sample import ENCODER
from support.recordings import numbered, record

ROWS = 6
FRAMES = np.stack([numbered(number) for number in range(ROWS)])
WRIST, LEFT, RIGHT = "13263313", "23804457", "28834630"
START_MS = 1_699_403_375_928


def values(width, seed=0, rows=ROWS):
    return np.random.default_rng(seed).normal(size=(rows, width))


def write(path, datasets, attributes=None):
    """`attributes` are by the path of their group. A dataset given as None is left out."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "a") as file:
        file.update({name: each for name, each in datasets.items() if each is not None})
        for name, own in (attributes or {}).items():
            file.require_group(name).attrs.update(own)
    return path


def aloha(path, seed=0, datasets=None):
    content = {
        "observations/qpos": values(14, seed),
        "observations/qvel": values(14, 99),
        "action": values(14, seed + 1),
    }
    content = {name: each.astype(np.float32) for name, each in content.items()}
    return write(path, content | {"observations/images/cam_high": FRAMES} | (datasets or {}), {"/": {"sim": False}})


def demos(path, numbers=(0, 1), more=None, **attributes):
    """In robomimic's layout. `more` are further datasets for each."""
    settings = {"robots": ["Panda"], "control_freq": 20, "controller_configs": {"type": "OSC_POSE"}}
    for number in numbers:
        content = {"actions": values(7, number), "states": values(9, 100 + number), "dones": np.arange(ROWS) // 5}
        for part, width in {"eef_pos": 3, "eef_quat": 4, "gripper_qpos": 2}.items():
            content[f"obs/robot0_{part}"] = values(width, 200 + number)
        content |= {"obs/agentview_image": FRAMES} | (more or {})
        own = {f"data/demo_{number}": {"num_samples": ROWS, "model_file": "<mujoco/>"}}
        write(path, {f"data/demo_{number}/{name}": each for name, each in content.items()}, own)
    shared = {"env_args": json.dumps({"env_name": "Lift", "env_kwargs": settings}), "total": ROWS * (max(numbers) + 1)}
    return write(path, {}, {"data": shared | attributes})


def droid(folder, frames=(ROWS, ROWS - 1, ROWS - 1), seed=0):
    """The cameras have the tags 0, 1 and 2."""
    content = {
        "observation/robot_state/joint_positions": values(7, seed),
        "observation/robot_state/gripper_position": np.linspace(0, 1, ROWS),
        "action/joint_position": values(7, seed + 1),
        "action/gripper_position": np.linspace(1, 0, ROWS),
        "observation/timestamp/control/step_start": START_MS + 70 * np.arange(ROWS),
        "observation/timestamp/skip_action": np.arange(ROWS) == 1,
    }
    for tag, (serial, count) in enumerate(zip((WRIST, LEFT, RIGHT), frames, strict=True)):
        content[f"observation/camera_type/{serial}"] = np.full(ROWS, min(tag, 1))
        record(ENCODER, folder / f"recordings/MP4/{serial}.mp4", [numbered(row, tag) for row in range(count)])
    (folder / "metadata_lab.json").write_text('{"lab": "A"}')
    attributes = {"current_task": "wipe", "success": False, "failure": True, "time": "Fri_Jul_14_09:42:23_2023"}
    return write(folder / "trajectory.h5", content, {"/": attributes})
