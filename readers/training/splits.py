"""Training and validation sets that share no recording, or no held-out row."""

import hashlib
import numbers
from collections import Counter, defaultdict
from typing import Any

import numpy as np

from ...schema import catalog
from ...schema.errors import UsageError, whole_number
from ..filters import require_field
from ..store import Selection


def hash_split(store: Selection, validation: float, seed: int, by: str | None = None) -> tuple[Selection, Selection]:
    if not isinstance(validation, numbers.Real) or not 0 <= validation <= 1:
        raise UsageError(f"validation must be a share between 0 and 1, not {validation!r}.")
    seed = whole_number("seed", seed, 0)
    recordings = store.catalog["recording"].to_pylist()
    draws = {
        name: int.from_bytes(hashlib.sha256(f"{seed}/{name}".encode()).digest()[:6]) / 2**48 for name in recordings
    }
    if by is None:
        chosen = {name for name, draw in draws.items() if draw < validation}
    else:
        values = store.catalog[require_field(by, store.catalog)].to_pylist()
        chosen = _from_each(_strata(recordings, values, draws), validation, draws)
    held = np.array([name in chosen for name in recordings], bool)
    return store.where(~held), store.where(held)


def _strata(recordings: list[str], values: list[Any], draws: dict[str, float]) -> list[list[str]]:
    """The recordings of each value, in the order of their draws. One whose cuts differ goes by its commonest."""
    seen: dict[str, Counter[Any]] = defaultdict(Counter)
    for name, value in zip(recordings, values, strict=True):
        seen[name][value] += 1
    strata = defaultdict(list)
    for name in sorted(seen, key=draws.__getitem__):
        strata[seen[name].most_common(1)[0][0]].append(name)
    return list(strata.values())


def _from_each(strata: list[list[str]], share: float, draws: dict[str, float]) -> set[str]:
    """Each stratum gives its share rounded down, and then some give one more, so that the total is right too."""
    due = [round(share * len(names), 9) for names in strata]  # 0.29 * 100 is not 28.99...
    chosen = {name for names, count in zip(strata, due, strict=True) for name in names[: int(count)]}
    # First those that are not held out at all, and last those that would then not be trained on.
    further = sorted(
        (int(count) + 1 == len(names), count > 1, -(count % 1), draws[names[int(count)]], names[int(count)])
        for names, count in zip(strata, due, strict=True)
        if count % 1
    )
    return chosen | {name for *_, name in further[: int(round(share * len(draws), 9) + 0.5) - len(chosen)]}


def source_split(store: Selection) -> tuple[Selection, Selection]:
    table = store.catalog
    if store.part or table["held_out"].null_count == len(table):
        cause = "is split already" if store.part else "has no episode whose source defines a split"
        raise UsageError(f"This selection {cause}. store.split() makes one by recording.")
    episodes, rows = catalog.intervals(table, "held_out", "test")
    is_whole = rows[:, 1] - rows[:, 0] == table["frames"].to_numpy()[episodes]
    every = np.arange(len(table))
    return store.where(~np.isin(every, episodes[is_whole]), "train"), store.where(np.isin(every, episodes), "test")
