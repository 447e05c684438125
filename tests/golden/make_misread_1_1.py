"""How `misread_1_1/` was made: recordings that 1.1.0 got wrong, and its store. It takes a Python with 1.1.0."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parents[1]))
from support.lerobot_datasets import CAMERA, clip_of, dataset, images, video_path, write_lines, write_video
from support.recordings import age, karma_episode

SIZE, ROWS = (24, 32), 8
NO_CAMERA = {CAMERA: None}


def clips(episode, length):
    return clip_of(episode, length, SIZE)


def moving(by):
    """So that the datasets are no copies of one another."""
    keys = ["observation.state", "action"]
    return lambda episode, length: {key: [[by, episode, row] for row in range(length)] for key in keys}


def main(released_python):
    (folder := Path(__file__).with_name("misread_1_1")).mkdir()
    root = folder / "recordings"
    short = dataset(root / "short", "v3.0", [ROWS] * 3, clips=clips)
    write_video(video_path(short), [clips(0, ROWS), clips(1, ROWS - 3), clips(2, ROWS)])
    stamps = {"timestamp": np.r_[0, 1.76e9 + np.arange(1, ROWS) / 30]}
    dataset(root / "stamp", lengths=[ROWS], rows=lambda *of: moving(1)(*of) | stamps, clips=clips)
    labels = {"observation.images.labels": images([np.eye(*SIZE, dtype=np.uint16) * 300] * ROWS)}
    declared = NO_CAMERA | {"observation.images.labels": {"dtype": "image", "shape": [*SIZE, 1]}}
    dataset(root / "mask", lengths=[ROWS], rows=lambda *of: moving(2)(*of) | labels, features=declared)
    for by, names in ((3, ["pan", "lift", "elbow"]), (4, ["elbow", "lift", "pan"])):
        vector = {"dtype": "float32", "shape": [3], "names": names}
        declared = NO_CAMERA | {"observation.state": vector, "action": vector}
        order = dataset(root / names[0], lengths=[ROWS], rows=moving(by), features=declared, robot_type="arm")
        part = {"arm": {"start": 0, "end": 3}}
        (order / "meta/modality.json").write_text(json.dumps({"state": part, "action": part}))
    sound = dataset(root / "sound", lengths=[ROWS] * 2, rows=moving(5), clips=clips)
    entries = [{"episode_index": number, "tasks": ["pick the cube"], "length": ROWS} for number in range(2)]
    write_lines(sound / "meta/episodes.jsonl", [entries[0], entries[1] | {"patient": "SECRET"}])
    shutil.copytree(root / "mask", root / "twice")
    times = karma_episode(root / "karma", seconds=0.5, size=SIZE) / "camera_top-rgb-timestamp.npy"
    np.save(times, np.load(times)[5:])
    age(root)
    for words in (
        ["convert", root, "--out", "store"],
        ["label", "store", "--episodes", "*", "--set-outcome", "failure", "--bad", "4:6", "--reason", "hand"],
        ["shift", "store", "--episodes", "*/sound/*0", "--key", "top", "--total", "2"],
        ["remove", "store", "--episodes", "*/sound/*1", "--yes"],
    ):
        subprocess.run([released_python, "-m", "epireel", *words], check=True, cwd=folder)


if __name__ == "__main__":
    main(sys.argv[1])
