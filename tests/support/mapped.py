"""Small robots to map, whose values are plain functions of the time."""

import numpy as np
import pyarrow as pa

import epireel
from support import lerobot_datasets
from support.recordings import numbered

SECOND = 10**9
TWO_ARMS = """\
fps: 10
rules:
  - where: {embodiment: in_degrees}
    streams: {top: cam0}
    state:
      - {from: state, take: [pan.pos, elbow.pos], as: [pan, elbow], from_unit: deg, unit: rad}
      - {from: state, take: [gripper.pos], as: [grip], scale: 0.01}
    action:
      - {from: action, take: [2, 0], as: [pan, elbow], from_unit: deg, unit: rad}
  - where: {embodiment: in_radians}
    streams: {top: front}
    state:
      - {from: state, as: [pan, wrist], unit: rad}
    action:
      - {from: action, as: [pan, wrist], unit: rad}
"""


def pan(seconds):
    return 0.2 + 0.5 * np.asarray(seconds)


def two_arms(path):
    """One arm at 30 Hz in degrees, and another at 15 Hz in radians, with smaller pictures. Both pan alike."""
    with epireel.writer(path, progress=False) as writer:
        t = np.arange(60) / 30
        state = np.stack([np.degrees(1 - t / 4), 50 * t, np.degrees(pan(t))], axis=1)
        names = ["elbow.pos", "gripper.pos", "pan.pos"]
        frames = {name: [numbered(n, tag) for n in range(60)] for tag, name in enumerate(["cam0", "cam1"])}
        vectors = {"state": state, "action": state + 1, "state_names": names, "action_names": names}
        writer.add("lab/one/a", fps=30, streams=frames, embodiment="in_degrees", task="reach", **vectors)
        t = np.arange(30) / 15
        state, names = np.stack([pan(t), t - 1], axis=1), ["j1", "j2"]
        frames = {"front": [numbered(n, 2, (36, 48)) for n in range(30)]}
        vectors = {"state": state, "action": state + 0.1, "state_names": names, "action_names": names}
        writer.add("lab/two/b", fps=15, streams=frames, embodiment="in_radians", task="wave", **vectors)
    return path


def saved(folder, text, name="robot.yaml"):
    (path := folder / name).write_text(text)
    return path


def with_keys(root, keys, version="v2.1", **options):
    """A LeRobot dataset whose vectors are these: from a key to its width. Element n is n + the row / 10."""
    values = {key: {"dtype": "float32", "shape": [width], "names": None} for key, width in keys.items()}

    def rows(_, length):
        own = {key: np.arange(width) + np.arange(length)[:, None] / 10 for key, width in keys.items()}
        own = {key: pa.array(each.tolist(), pa.list_(pa.float32(), each.shape[1])) for key, each in own.items()}
        return {"observation.state": None, "action": None} | own

    features = {"observation.state": None, "action": None} | values
    return lerobot_datasets.dataset(root, version, rows=rows, features=features, **options)


def with_flag(root, is_on, version="v2.1", length=40, **options):
    """A LeRobot dataset of one episode, with the flag `engaged` in these rows, and keyframes 8 frames apart."""
    flags = {"engaged": np.isin(np.arange(length), list(is_on))}
    coding = ("libx264", "yuv420p", {"crf": "18", "g": "8", "bf": "2", "sc_threshold": "0"})
    features = {"engaged": {"dtype": "bool", "shape": [1]}}
    return lerobot_datasets.dataset(root, version, (length,), lambda *_: flags, None, features, coding, **options)
