"""How `replies_1_1.parquet` was made, with 1.1.0 on the path: a plain run, one of windows, and one that failed.

Step k of a reply is the state of the request's last row plus 1 + 1.5 k, so its two values are off by 0.5 k and 1.5 k.
"""

import shutil
import sys
import tempfile
from contextlib import chdir, suppress
from pathlib import Path

import numpy as np

import epireel

GOLDEN = Path(__file__).resolve().parent
sys.path.append(str(GOLDEN.parent))
from support.servers import prefix_server  # noqa: E402
from support.shared import pack  # noqa: E402


def answer(connection, request, recorder):
    state = request["state"].reshape(-1, 2)[-1]
    return pack({"error": "busy"} if state[1] == 2 else {"actions": state + 1 + 1.5 * np.arange(4)[:, None]})


assert epireel.__version__ == "1.1.0"
with tempfile.TemporaryDirectory() as folder, chdir(folder), prefix_server(answer) as server:
    with epireel.writer("store", progress=False) as writer:
        for number, name in enumerate("abc"):
            state = np.c_[np.arange(40), np.full(40, number)]
            writer.add(f"lab/{name}", fps=10, state=state, action=state + 1)
    for episode, window in zip(epireel.open("store"), (None, 3, None), strict=True):
        with suppress(epireel.ReplayError):
            epireel.replay(episode, server.uri, stride=10, window=window, save="r.parquet", log="log", resume=True)
    shutil.copy("r.parquet", GOLDEN / "replies_1_1.parquet")
