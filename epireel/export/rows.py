"""Which rows of a selection go into the dataset. Each run of them becomes an episode."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from ..common.text import counted
from ..readers.filters import has_key
from ..readers.store import Selection
from ..schema import spans
from ..schema.errors import UsageError
from ..schema.spans import Array, finite_rows

Segments = dict[int, list[tuple[int, int]]]
"""By the episode's number in the selection."""


@dataclass
class Rows:
    segments: Segments = field(default_factory=dict)
    with_placeholders: int = 0
    left_out: list[str] = field(default_factory=list)


def choose_rows(store: Selection) -> Rows:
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
        raise UsageError(f"No row of the selection can be exported: {reasons}.")
    if reasons:
        rows.left_out.append(f"{counted(dropped.total(), 'row')}: {reasons}")
    if empty := [store.catalog["id"][n].as_py() for n in range(len(store)) if n not in rows.segments]:
        rows.left_out.append(f"episodes with no usable row: {', '.join(empty)}")
    return rows


def _conditions(store: Selection, number: int, listed: list[tuple[int, int]]) -> dict[str, Array]:
    """What a row must pass, by what it is called if it does not."""
    data = store.episode(number)
    conditions = {
        "on the other side of the split": ~store.withheld_mask(number),
        "bad": store.good_mask(number),
        "outside the segments": spans.to_mask(listed, data.frames),
        "whose state is not finite": finite_rows(data.column("state")),
    }
    if has_key(data.keys, "action"):
        conditions["without a valid action"] = data.column("action_valid") & finite_rows(data.column("action"))
    return conditions
