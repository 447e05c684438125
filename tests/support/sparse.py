"""A store whose episodes have next to nothing to show."""

import numpy as np

import epireel
from support.recordings import numbered


def sparse_store(folder):
    """Three episodes of 20 rows, of which 5:8 are bad. Where there is a state, its first value is the row."""
    with epireel.writer(out := folder / "store", progress=False) as writer:
        state = np.arange(20.0)[:, None] * [1, -1]
        writer.add("test/no_camera", fps=10, state=state, state_names=["joint_0", "joint_1"])
        writer.add("test/no_state", fps=10, streams={"camera": (numbered(row) for row in range(20))})
        writer.add("test/neither", timestamps_ns=np.arange(20) * 10**8)
    epireel.label(out, bad=(5, 8), reason="slip")
    return out
