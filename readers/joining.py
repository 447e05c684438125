"""Several stores, or selections of them, as one selection."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epireel.readers.episode import OpenStores
from epireel.readers.filters import Part
from epireel.readers.store import Selection
from epireel.schema import catalog
from epireel.schema.catalog import STORE
from epireel.schema.errors import UsageError
from epireel.schema.fields import with_fields
from epireel.schema.spans import Array

_OF_THE_COPY = ("stamp", "record", "arrays", "table", "bytes", STORE)
"""What may differ between two copies of one episode."""


def joined(selections: list[Selection]) -> Selection:
    if not selections:
        raise UsageError("Give at least one store to open.")
    members = [member for selection in selections for member in selection.by_store()]
    tables = [
        each.catalog.select(catalog.SCHEMA.names).append_column(STORE, pa.repeat(each.name, len(each)))
        for each in members
    ]
    table = pa.concat_tables(tables).unify_dictionaries().combine_chunks().sort_by("id")  # it is stable
    table = with_fields(table)
    opened = OpenStores([(each.storage, each.opened.unreadable) for each in members])
    return Selection(opened, table, _shared_part(selections)).where(_first_copies(table))


def _first_copies(table: pa.Table) -> Array:
    is_first = np.ones(len(table), bool)
    is_first[1:] = pc.not_equal(table["id"][1:], table["id"][:-1]).to_numpy() if len(table) else False
    for number in np.flatnonzero(~is_first).tolist():
        one, other = table.slice(number - 1, 2).to_pylist()
        if differing := [name for name in one if name not in _OF_THE_COPY and one[name] != other[name]]:
            raise UsageError(
                f"{one[STORE]} and {other[STORE]} both have {one['id']}, and differ in its {', '.join(differing)}. "
                "Open a selection of one that leaves it out, or convert one again with --id-prefix."
            )
    return is_first


def _shared_part(selections: list[Selection]) -> Part:
    """An episode without a split of its source's trains, so such ones go with a training side."""
    parts = {each.part for each in selections}
    holds_out = any(len(catalog.intervals(each.catalog, "held_out")[0]) for each in selections if not each.part)
    if parts == {None, "train"} and not holds_out:
        return "train"
    if len(parts) > 1:
        raise UsageError("These are not all on one side of source_split(). Open them as one first, and split that.")
    return parts.pop()
