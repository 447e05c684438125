"""How `misread_video/` was made: videos that 1.0.0 stored wrongly, and its stores. It takes a Python with 1.0.0."""

import subprocess
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))
from support.recordings import age, karma_episode, numbered
from support.videos import encoded, join, with_matrix

SIZE = (24, 32)


def clip(numbers, size=SIZE, settings=""):
    frames = [numbered(number, 0, size) for number in numbers]
    return encoded(frames, "libx264", **{"x264-params": f"keyint=4:scenecut=0:qp=20{settings}"})


def main(released_python):
    (folder := Path(__file__).with_name("misread_video")).mkdir()
    root = folder / "recordings"
    mirrored, resized, sets = (
        karma_episode(root, f"episode_{name}", seconds=0.5, size=SIZE) / "camera_top-images-rgb.mp4"
        for name in ("mirrored", "resized", "sets")
    )
    mirrored.write_bytes(with_matrix(clip(range(15)), -1, 0, 0, 1))
    join(resized, [clip(range(12)), clip(range(12, 15), (48, 64))])
    join(sets, [clip(range(4)), clip(range(4, 15), settings=":chroma-qp-offset=6")])
    age(root)
    for source, profile in ((root, "exact"), (mirrored.parent, "raw")):
        arguments = ["convert", source, "--out", folder / profile, "--profile", profile, "--align", "index"]
        subprocess.run([released_python, "-m", "epireel", *arguments], check=True, cwd=folder)


if __name__ == "__main__":
    main(sys.argv[1])
