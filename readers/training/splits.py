"""Training and validation sets that share no recording, or no held-out row."""

import hashlib
import numbers
import warnings
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from epireel.readers.opened import OpenStore
from epireel.readers.store import Store
from epireel.readers.training.pooling import datasets_of
from epireel.schema import catalog
from epireel.schema.conditions import require_field
from epireel.schema.errors import UsageError, whole_number
from epireel.schema.spans import Array

Split = Literal["train", "test", "all"]
"""A side of the source's own split."""

_MOST_NAMED = 5


def hash_split(store: Store, validation: float, seed: int, by: str | None = None) -> tuple[Store, Store]:
    """A recording's side depends only on its name and the seed, so no other episode can move it."""
    if not isinstance(validation, numbers.Real) or not 0 <= validation <= 1:
        raise UsageError(f"validation must be a share between 0 and 1, not {validation!r}.")
    seed = whole_number("seed", seed, 0)
    names = _names_across(store.opened.members) if len(store.opened.members) > 1 else {}
    recordings = [names.get(name, name) for name in store.catalog["recording"].to_pylist()]
    draws = {
        name: int.from_bytes(hashlib.sha256(f"{seed}/{name}".encode()).digest()[:6]) / 2**48 for name in recordings
    }
    held = np.array([draws[name] < validation for name in recordings], bool)
    if (lacking := _without_validation(store.catalog, held, by)) and validation:
        warnings.warn(
            f"Split: there is no validation episode of {'; nor of '.join(lacking)}. Before you train, choose a larger "
            "share or another seed.",
            stacklevel=3,
        )
    return store.where(~held), store.where(held)


def _names_across(stores: list[OpenStore]) -> dict[str, str]:
    """Each recording's name in the first store with its content. Whole stores count, so selecting changes nothing."""
    names: dict[str, str] = {}
    by_content: dict[str, str] = {}
    for store in stores:
        table = store.whole_catalog()
        episodes = list(zip(table["recording"].to_pylist(), table["content_digest"].to_pylist(), strict=True))
        for name, content in episodes:
            if content in by_content:
                names.setdefault(name, by_content[content])
        for name, content in episodes:
            names.setdefault(name, name)
            if content:
                by_content.setdefault(content, names[name])
    return names


def _without_validation(table: pa.Table, held: Array, by: str | None) -> list[str]:
    """In words: the robots, the datasets and the values of `by` that have no validation episode."""

    def values_of(column: str) -> list[Any]:
        found = set(table[column].filter(pa.array(held)).to_pylist())
        return [value for value in table[column].unique().to_pylist() if value not in found]

    groups = {
        "embodiment": [robot for robot in values_of("embodiment") if robot is not None],
        "dataset": [name for name, numbers in datasets_of(table).items() if not held[numbers].any()],
    }
    if by is not None:
        groups[by] = values_of(require_field(by, table))
    return [
        f"the {title} {', '.join(map(repr, values[:_MOST_NAMED]))}"
        + (f" and {len(values) - _MOST_NAMED:,} more" if len(values) > _MOST_NAMED else "")
        for title, values in groups.items()
        if values
    ]


def source_split(store: Store) -> tuple[Store, Store]:
    table = store.catalog
    if store.part or table["held_out"].null_count == len(table):
        cause = "is split already" if store.part else "has no episode whose source defines a split"
        raise UsageError(f"This selection {cause}. store.split() makes one by recording.")
    episodes, rows = catalog.intervals(table, "held_out", "test")
    is_whole = rows[:, 1] - rows[:, 0] == table["frames"].to_numpy()[episodes]
    every = np.arange(len(table))
    return store.where(~np.isin(every, episodes[is_whole]), "train"), store.where(np.isin(every, episodes), "test")


def side_of(store: Store, split: Split) -> Store:
    """The episodes that have rows on that side of the source's split, with their other rows withheld."""
    has_split = store.catalog["held_out"].null_count < len(store)
    if split in ("all", store.part) or (split == "train" and not has_split):
        return store
    if has_split and len(side := source_split(store)[split == "test"]):
        return side
    if split == "test":
        raise UsageError("The selection has no test rows in the source's split. Leave out `--split test`.")
    raise UsageError("The selection has only test rows in the source's split. `--split test` takes them.")
