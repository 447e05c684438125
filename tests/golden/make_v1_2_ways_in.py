"""How `v1.2/ways_in/` was made: a bag, RLDS with 16-bit PNGs and an HDF5 file, and what a killed recorder left."""

import sys
from pathlib import Path

import numpy as np

import epireel

sys.path.append(str(Path(__file__).parents[1]))
from support import bags, hdf5_files, rlds
from support.live import recording_process, until
from support.recordings import depth_frame

LOOP = """
with recorder.episode("lab/a") as episode:
    for number in range(33):
        episode.add(**{**row(number), "streams": {name: row(number)["streams"][name] for name in ("front", "touch")}})
    time.sleep(1)
    pause()
"""


def main():
    folder = Path(__file__).with_name("v1.2") / "ways_in"
    bags.write(folder / "in/run", bags.session(3))
    features = rlds.features_of({"depth": rlds.image("uint16", 1), "action": rlds.tensor("float32", 2)})
    steps = {"steps/depth": [rlds.encoded(depth_frame(row)) for row in range(3)], "steps/action": np.arange(6.0)}
    rlds.write(folder / "in/cubes", features, {"train": [[steps]]})
    hdf5_files.write(folder / "in/arm.h5", {"demo_0/actions": np.arange(6.0).reshape(3, 2) + 10})
    epireel.convert(folder / "in", folder / "store", recorded_fps=5, workers=1)
    with recording_process(folder / "store", LOOP) as process:
        process.stdout.readline()
        until(lambda: list(folder.glob("store/epireel.recording/*/0.chunks")))


if __name__ == "__main__":
    main()
