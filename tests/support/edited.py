"""Stores with spans, derived columns and an excluded episode, and what each row of their export must hold."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import epireel
from support.commands import converted
from support.lerobot_write_plainly import write_dataset
from support.recordings import numbered

SUBTASKS = ["", "reach", "reach", "reach", "greifen, “fest”"] + ["greifen, “fest”", "", ""] + [""] * 4
"""Of the rows 0:5 and 7:10 of the first episode, and of the second."""
REWARDS = [0, 0.5, 1, 1.5, 2, 3.5, 4, 4.5] + [np.nan] * 4
CONTACTS = [[[row, 1], [2, 3]] for row in (0, 1, 2, 3, 4, 7, 8, 9, 0, 1, 2, 3)]


def edited_store(root, is_imported):
    lengths = (10, 4, 6)
    if is_imported:
        converted(write_dataset(root / "set", lengths), root / "store")
    else:
        with epireel.writer(root / "store", progress=False) as writer:
            for number, length in enumerate(lengths):
                values = np.array([[number, row] for row in range(length)])
                streams = {"front": np.stack([numbered(row) for row in range(length)])}
                writer.add(f"lab/{number}", fps=10, streams=streams, state=values, action=values, task="open")
    store = epireel.open(root / "store")
    epireel.label(store[:1], span=(1, 4), text="reach")
    epireel.label(store[:1], span=(4, 8), text="greifen, “fest”")
    epireel.label(store[:1], bad=(5, 7), reason="hand")
    epireel.add_column(store[:1], "reward", lambda episode: np.arange(len(episode)) / 2, progress=False)
    epireel.add_column(store, "contacts", lambda e: [[[row, 1], [2, 3]] for row in range(len(e))], progress=False)
    epireel.label(store[2:], exclude=True)
    return root / "store"


def assert_edits(loaded):
    assert list(loaded["subtask"]) == SUBTASKS and np.asarray(loaded["contacts"]).tolist() == CONTACTS
    np.testing.assert_array_equal(loaded["reward"], REWARDS)
    assert np.asarray(loaded["observation.state"])[:, 0].tolist() == [0] * 8 + [1] * 4


def entry(content, timestamp, style="subtask"):
    fields = {"role": "assistant", "content": content, "style": style, "timestamp": float(np.float32(timestamp))}
    return fields | {"camera": None, "tool_calls": None}


def annotated_store(root):
    """Of two episodes of 10 rows as `lerobot-annotate` leaves them."""
    entries = [entry("open it", 0), entry("a plan", 0, "plan"), entry("shut it", 0.6)]
    event = {"role": "user", "content": "stop", "style": "interjection", "camera": None, "tool_calls": None}
    language = {"language_persistent": [entries] * 10, "language_events": [[]] * 9 + [[event]]}
    write_dataset(root / "set", (10, 10))
    info = json.loads((root / "set/meta/info.json").read_text())
    for episode in range(2):
        table = pq.read_table(path := root / f"set/data/{episode}.parquet")
        for key, values in language.items():
            table = table.append_column(key, pa.array(values))
            info["features"][key] = {"dtype": "language", "shape": [1], "names": None}
        pq.write_table(table, path)
    (root / "set/meta/info.json").write_text(json.dumps(info))
    store = converted(root / "set", root / "store")
    epireel.label(store[:1], span=(2, 4), text="mine")
    epireel.label(store[1:], bad=(0, 4), reason="hand")
    return root / "store"


ANNOTATED_SUBTASKS = (
    ["open it"] * 2 + ["mine"] * 2 + ["open it"] * 2 + ["shut it"] * 4 + ["open it"] * 2 + ["shut it"] * 4
)
