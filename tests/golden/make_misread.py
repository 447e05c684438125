"""How `misread/` was made: recordings that 1.0.0 read wrongly, and its store of them. It takes a Python with 1.0.0."""

import subprocess
import sys
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parents[1]))
from epireel.converters.karma.sample import ENCODER
from support.lerobot_datasets import write_video
from support.recordings import NEW, age, karma_episode, numbered, react_task

SIZE = (24, 32)


def main(released_python):
    (folder := Path(__file__).with_name("misread")).mkdir()
    root = folder / "recordings"
    dropped, stereo, _ = (
        karma_episode(root / "karma", f"episode_{name}", seconds=0.5, size=SIZE)
        for name in ("dropped", "stereo", "sound")
    )
    kept = [*range(5), *range(7, 15)]
    write_video(dropped / "camera_top-images-rgb.mp4", [[numbered(number, 0, SIZE) for number in kept]], times=kept)
    (stereo / "camera_top-images-rgb.mp4").unlink()
    for eye in ("left_rgb", "right_rgb"):
        ENCODER.write(stereo / f"camera_top-images-rgb-{eye}.mp4", (numbered(number, 0, SIZE) for number in range(15)))
    rows, episodes = np.arange(20), {f"{NEW}/episode_000": (20, {})}
    sides = {"action": [[0.5] * 14] * 20, "action_valid_left": rows != 3, "action_valid_right": rows != 7}
    react_task(root / "react", episodes, "sides", size=SIZE, columns=sides)
    split = react_task(root / "react", episodes, "split", size=SIZE) / "splits.JSON"
    split.write_text(f'{{"episodes": {{"{NEW}/episode_000": {{"test": [[10, 19]]}}}}}}')
    age(root)
    subprocess.run(
        [released_python, "-m", "epireel", "convert", root, "--out", folder / "store"], check=True, cwd=folder
    )


if __name__ == "__main__":
    main(sys.argv[1])
