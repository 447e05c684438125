"""Training and validation sets that share no recording, or no held-out row."""

import hashlib
import numbers
from typing import TYPE_CHECKING

import numpy as np

from ...schema import catalog
from ...schema.errors import UsageError, whole_number

if TYPE_CHECKING:
    from ..store import Store


def hash_split(store: "Store", validation: float, seed: int) -> tuple["Store", "Store"]:
    if not isinstance(validation, numbers.Real) or not 0 <= validation <= 1:
        raise UsageError(f"validation must be a share between 0 and 1, not {validation!r}.")
    seed = whole_number("seed", seed, 0)
    digests = (hashlib.sha256(f"{seed}/{name}".encode()).digest() for name in store.catalog["recording"].to_pylist())
    held = np.array([int.from_bytes(digest[:6]) / 2**48 < validation for digest in digests], bool)
    return store._where(~held), store._where(held)


def source_split(store: "Store") -> tuple["Store", "Store"]:
    table = store.catalog
    if store._part or table["held_out"].null_count == len(table):
        cause = (
            "is split already" if store._part else "has no episode whose source defines a split (React's splits.json)"
        )
        raise UsageError(f"This selection {cause}. store.split() makes one by recording.")
    episodes, rows = catalog.intervals(table, "held_out", "test")
    is_whole = rows[:, 1] - rows[:, 0] == table["frames"].to_numpy()[episodes]
    every = np.arange(len(table))
    return store._where(~np.isin(every, episodes[is_whole]), "train"), store._where(np.isin(every, episodes), "test")
