"""Writes two demonstrations in LIBERO's layout, which states its rate and its task."""

import json
from pathlib import Path

import h5py
import numpy as np

from epireel.converters.api import scene

_FPS = 20


def write_samples(root: Path, seconds: float, size: tuple[int, int]) -> None:
    (root / "hdf5").mkdir(parents=True)
    times = np.arange(0, seconds, 1 / _FPS)
    settings = {"robots": ["Panda"], "controller_configs": {"type": "OSC_POSE"}, "control_freq": _FPS}
    with h5py.File(root / "hdf5" / "press_the_cube_demo.hdf5", "w") as file:
        data = file.create_group("data")
        data.attrs["env_args"] = json.dumps({"env_name": "PressCube", "env_kwargs": settings})
        data.attrs["problem_info"] = json.dumps({"language_instruction": "press the cube"})
        for number in range(2):
            demo = data.create_group(f"demo_{number}")
            pose = np.array([[0.1 * number - 0.05 * scene.lift(t), 0, 0.2 * scene.lift(t), np.pi, 0, 0] for t in times])
            demo["obs/ee_states"], demo["obs/gripper_states"] = pose, np.tile([0.02, -0.02], (len(times), 1))
            demo["actions"] = np.pad(np.diff(pose, axis=0), ((0, 1), (0, 1)))
            for name, angle in {"agentview_rgb": -0.3, "eye_in_hand_rgb": 0.3}.items():
                camera = demo.create_dataset(f"obs/{name}", (len(times), *size, 3), np.uint8)
                for row, time in enumerate(times):
                    camera[row] = scene.view(time, size, angle, number)
        file["mask/train"], file["mask/valid"] = np.array([b"demo_0"]), np.array([b"demo_1"])
