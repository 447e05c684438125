"""How `v1.2/` was made: a store with every kind of call in its log, tags, and a copy of it in the middle of a shift."""

import json
import os
import shutil
import sys
from functools import partial
from pathlib import Path

import epireel

sys.path.append(str(Path(__file__).parents[1]))
from support.edits import add, double
from support.history import is_killed


def main():
    (folder := Path(__file__).with_name("v1.2")).mkdir()
    store = folder / "store"
    for seed, name in enumerate("abc"):
        add(store, f"lab/{name}", rows=8, seed=seed)
    epireel.tag(store, "converted")
    epireel.label(store, episodes="lab/a", outcome="failure", bad=(6, 7), reason="blur")
    epireel.shift(store, "front", 2, episodes="lab/a")
    epireel.add_column(store, "reward", double, episodes="lab/a")
    epireel.remove(store, episodes="lab/c")
    add(store, "lab/b", rows=8, seed=9, overwrite=True)
    epireel.tag(store, "edited")
    epireel.check(store, episodes="lab/b", mark=True, limits={"black": 12})
    epireel.label(store, undo=True), epireel.label(store, redo=True)
    epireel.label(store, episodes="lab/b", task="undone"), epireel.label(store, undo=True)
    (folder / "versions.json").write_text(json.dumps([call["version"] for call in epireel.log(store)], indent=1) + "\n")
    for point in range(1, 100):
        killed = shutil.copytree(store, folder / "killed")
        assert is_killed(point, partial(epireel.shift, killed, "front", 1, episodes="lab/b"))
        if len(os.listdir(killed / "records")) == 4 and not list(killed.rglob("*.tmp")):  # its record is written
            break
        shutil.rmtree(killed)


if __name__ == "__main__":
    main()
