"""Selecting episodes as the commands do, with an error that says why none matches."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from epireel.common.text import counted
from epireel.readers.store import Store
from epireel.schema.catalog import as_text
from epireel.schema.conditions import Condition, masks_of
from epireel.schema.errors import UsageError

_EXAMPLES = 5


def meeting(store: Store, conditions: Sequence[Condition]) -> Store:
    """The episodes that meet the conditions."""
    groups = masks_of(store.catalog, conditions)
    masks, named = list(groups.values()), [" or ".join(map(str, group)) for group in groups]
    none = f"None of the {counted(len(store), 'episode')} matches"
    for group, mask, name in zip(groups, masks, named, strict=True):
        if not mask.any():
            raise UsageError(f"{none} {name}. {_values_of(store.catalog, group[0].column)}")
    if masks and not np.all(masks, axis=0).any():
        counts = ", ".join(f"{mask.sum():,} for {name}" for name, mask in zip(named, masks, strict=True))
        raise UsageError(f"{none} all the conditions at once. The matches for each are: {counts}.")
    return store.where(np.all(masks, axis=0)) if masks else store


def _values_of(table: pa.Table, name: str) -> str:
    values = sorted(table[name].unique().to_pylist(), key=lambda value: (value is None, value))
    shown = values if len(values) <= _EXAMPLES else [*values[: _EXAMPLES - 2], "...", *values[-2:]]
    return f"Values of {name} include: {', '.join('none' if each is None else as_text(each) for each in shown)}."
