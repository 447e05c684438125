"""How `v1.2/checked/` was made: a store that was checked and tagged, checked with another limit, and then shifted."""

import sys
from pathlib import Path

import epireel

sys.path.append(str(Path(__file__).parents[1]))
from support.edits import add

store = Path(__file__).with_name("v1.2") / "checked"
assert not store.exists()
for name, seed, outcome in (("a", 0, "success"), ("b", 1, "success"), ("c", 1, "failure")):
    add(store, f"lab/{name}", rows=8, seed=seed)
    epireel.label(store, episodes=f"lab/{name}", outcome=outcome)
epireel.check(store)
epireel.tag(store, "checked")
epireel.check(store, limits={"black": 22})
epireel.shift(store, "front", 1, episodes="lab/a")
