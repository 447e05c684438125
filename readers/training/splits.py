"""Training and validation sets that share no recording, or no held-out row."""

import hashlib
import numbers

import numpy as np

from ...schema import catalog
from ...schema.errors import UsageError, whole_number
from ..store import Selection


def hash_split(store: Selection, validation: float, seed: int) -> tuple[Selection, Selection]:
    if not isinstance(validation, numbers.Real) or not 0 <= validation <= 1:
        raise UsageError(f"validation must be a share between 0 and 1, not {validation!r}.")
    seed = whole_number("seed", seed, 0)
    digests = (hashlib.sha256(f"{seed}/{name}".encode()).digest() for name in store.catalog["recording"].to_pylist())
    held = np.array([int.from_bytes(digest[:6]) / 2**48 < validation for digest in digests], bool)
    return store.where(~held), store.where(held)


def source_split(store: Selection) -> tuple[Selection, Selection]:
    table = store.catalog
    if store.part or table["held_out"].null_count == len(table):
        cause = "is split already" if store.part else "has no episode whose source defines a split"
        raise UsageError(f"This selection {cause}. store.split() makes one by recording.")
    episodes, rows = catalog.intervals(table, "held_out", "test")
    is_whole = rows[:, 1] - rows[:, 0] == table["frames"].to_numpy()[episodes]
    every = np.arange(len(table))
    return store.where(~np.isin(every, episodes[is_whole]), "train"), store.where(np.isin(every, episodes), "test")
