"""Which rows of a selection go into the dataset. Each run of them becomes an episode."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from epireel.common.text import counted
from epireel.readers.filters import has_key
from epireel.readers.store import Store
from epireel.readers.training.splits import source_split
from epireel.schema import spans
from epireel.schema.errors import UsageError
from epireel.schema.spans import Array, finite_rows

Segments = dict[int, list[tuple[int, int]]]
"""By the episode's number in the selection."""
Split = Literal["train", "test", "all"]
"""The side of the source's own split that is exported."""
_OTHER_SIDE = "on the other side of the source's split, or guarding it"


@dataclass
class Rows:
    segments: Segments = field(default_factory=dict)
    with_placeholders: int = 0
    left_out: list[str] = field(default_factory=list)


def side_of(store: Store, split: Split) -> Store:
    """Its episodes that have rows on that side, with the other rows withheld."""
    has_split = store.catalog["held_out"].null_count < len(store)
    if split == "all" or (split == "train" and not has_split):
        return store
    if has_split and len(side := source_split(store)[split == "test"]):
        return side
    if split == "test":
        raise UsageError("The source holds no episode of the selection out for testing. Leave out `--split test`.")
    raise UsageError("The source holds every episode of the selection out for testing. `--split test` exports them.")


def choose_rows(store: Store) -> Rows:
    rows, dropped = Rows(), Counter[str]()
    for number, data in enumerate(store):
        listed = [(span["start"], span["stop"]) for span in data.row["segments"]]
        usable = np.ones(data.frames, bool)
        for reason, passes in _conditions(store, number, listed).items():
            dropped[reason] += int((usable & ~passes).sum())
            usable &= passes
        if runs := [run for start, stop in listed for run in spans.as_pairs(start + spans.runs(usable[start:stop]))]:
            rows.segments[number] = runs
        rows.with_placeholders += int((~data.column("state_valid")[usable].all(axis=1)).sum())
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in dropped.items() if count)
    if not rows.segments:
        advice = " `--split` chooses the side." if dropped[_OTHER_SIDE] else ""
        raise UsageError(f"No row of the selection can be exported: {reasons}.{advice}")
    if reasons:
        rows.left_out.append(f"{counted(dropped.total(), 'row')}: {reasons}")
    if empty := [store.catalog["id"][n].as_py() for n in range(len(store)) if n not in rows.segments]:
        rows.left_out.append(f"episodes with no usable row: {', '.join(empty)}")
    return rows


def _conditions(store: Store, number: int, listed: list[tuple[int, int]]) -> dict[str, Array]:
    """What a row must pass, by what it is called if it does not."""
    data = store.episode(number)
    conditions = {
        _OTHER_SIDE: ~store.withheld_mask(number),
        "bad": store.good_mask(number),
        "outside the segments": spans.to_mask(listed, data.frames),
        "whose state is not finite": finite_rows(data.column("state")),
    }
    if has_key(data.key_info, "action"):
        conditions["without a valid action"] = data.column("action_valid") & finite_rows(data.column("action"))
    return conditions
