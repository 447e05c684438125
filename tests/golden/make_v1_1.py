"""How `v1.1/` was made: a store with every field and requirement that 1.1.0 added, and its recordings."""

import sys
from pathlib import Path

import numpy as np

import epireel

sys.path.append(str(Path(__file__).parents[1]))
from support import lerobot_datasets as made
from support.recordings import age, depth_frame, karma_episode, numbered
from support.videos import encoded, join, with_matrix

SIZE, ROWS = (24, 32), 15


def clip(numbers, settings=""):
    frames = [numbered(number, 0, SIZE) for number in numbers]
    return encoded(frames, "libx264", **{"x264-params": f"keyint=4:scenecut=0:qp=20{settings}"})


def write_recordings(root):
    names = ("edited", "excluded", "mirrored", "removed", "sets", "shifted")
    top = {
        name: karma_episode(root / "karma", f"episode_{name}", seconds=0.5, size=SIZE) / "camera_top-images-rgb.mp4"
        for name in names
    }
    top["mirrored"].write_bytes(with_matrix(clip(range(ROWS)), -1, 0, 0, 1))
    join(top["sets"], [clip(range(4)), clip(range(4, ROWS), ":chroma-qp-offset=6")])
    camera = {made.CAMERA: {"dtype": "video", "shape": [*SIZE, 3]}}

    def clips(episode, length):
        return made.clip_of(episode, length, SIZE)

    def tasks(episode, length):
        return {"task_index": (np.arange(length) >= 5) * episode}

    made.dataset(root / "shared", "v3.0", (ROWS, ROWS), tasks, clips, camera)
    images = {made.CAMERA: made.images(clips(0, 3))}
    made.dataset(root / "png", "v2.1", (3,), lambda *_: images, None, {made.CAMERA: {"dtype": "image"}})
    # Code c is c + 1000 mm.
    details = {"is_depth_map": True, "video.depth_min": 1.0, "video.depth_max": 5.095, "video.use_log": False}
    made.dataset(
        root / "depth",
        lengths=(3,),
        clips=lambda *_: [depth_frame(row, (32, 32)) % 4096 for row in range(3)],
        features={made.CAMERA: {"dtype": "video", "shape": [32, 32, 1], "info": details}},
        coding=("libx265", "gray12le", {"g": "2", "x265-params": "lossless=1:log-level=0"}),
    )
    age(root)


def main():
    (folder := Path(__file__).with_name("v1.1")).mkdir()
    write_recordings(folder / "recordings")
    epireel.convert(folder / "recordings", store := folder / "store")
    with epireel.writer(store) as writer:
        frames = [numbered(row, 0, SIZE) * (not 5 <= row < 9) for row in range(ROWS)]
        writer.add("lab/checked", fps=30, streams={"front": frames}, state=np.arange(ROWS))
    epireel.check(store, episodes="lab/*", mark=True)
    epireel.label(store, episodes="*_edited", outcome="failure", bad=(2, 4), reason="hand", fields={"operator": "A"})
    epireel.label(store, episodes="*_edited", span=(5, 8), text="reach")
    epireel.add_column(store, "reward", lambda episode: episode["frame_index"] / 2, episodes="*_edited")
    epireel.label(store, episodes="*_excluded", exclude=True)
    epireel.remove(store, episodes="*_removed")
    epireel.shift(store, "camera_top", 3, episodes="*_shifted", reason="measured")


if __name__ == "__main__":
    main()
