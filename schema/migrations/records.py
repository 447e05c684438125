"""Records and catalogs of earlier releases, read as today's. Nothing stored is changed.

- 1.0.0 misnamed React's action spaces, and had built-in values for what a source now puts in the record. Its catalog
  has no columns for edits.
- 1.1.0 named default spaces after the width alone, and its marks did not follow a shift. Its catalog has no source
  paths, content digests or dismissals.
"""

import re
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epireel.schema import limits
from epireel.schema.errors import MissingFileError
from epireel.schema.layout import revision_of
from epireel.schema.record import Key, Record, Requirement
from epireel.schema.spaces import qualified_space, qualify_spaces
from epireel.schema.spans import PADDING, Array
from epireel.schema.storage import Storage
from epireel.schema.times import measured_rate

_DEFAULT_TASK = "stack the cubes"
_INTRINSICS = ["fx", "fy", "ppx", "ppy", "width", "height"]
_RENAMED_SPACES = {f"react/{axis}-up-motion": f"react/{axis}-up-next-poses" for axis in "yz"}
_MAY_BE_DEFAULT_SPACE = re.compile(r"/(state|action)-\d+")
_EDIT_COLUMNS = {"excluded": False, "spans": [], "fields": "{}", "derived": "{}"}
_NEWER_COLUMNS = _EDIT_COLUMNS | dict.fromkeys(
    ["path_under_src", "content_digest", "content_sketch", "dismissed_checks"]
)
"""The columns that an old catalog may lack, with the value that each row then gets."""
_EDITED = "epireel.edited"
"""1.1.0 left this file in a store with edits, in case 1.0.0 wrote the catalog again without their columns."""
_USUAL_FPS = 30.0


def upgraded(record: Record) -> Record:
    """The record with the values that its release did not write."""
    record = with_qualified_spaces(record)
    if record.plots is not None:  # every later release writes it
        return record
    scalars = [name for name, key in record.keys.items() if not key.shape and key.dtype == "float32"]
    tactile = [name for name, key in record.keys.items() if key.kind == "tactile"]
    return msgspec.structs.replace(
        record,
        request=msgspec.structs.replace(record.request, task=_DEFAULT_TASK),
        intrinsics=_INTRINSICS,
        declared_fps=30.0 if record.source == "react" else None,
        derived={stream: _derived_in_react(stream) for stream in record.streams if record.source == "react"},
        plots={stream: [name for name in scalars if name.startswith(f"{stream}_")] for stream in tactile},
    )


def with_qualified_spaces(record: Record) -> Record:
    """The record with the robot in the names of its default spaces."""
    if (renamed := qualify_spaces(record, record.id)) is record:
        return record
    return msgspec.structs.replace(renamed, keys=_keys_in(record.keys, renamed.state.space, renamed.action.space))


def has_outdated_mask(record: Record) -> bool:
    """Whether its table lacks the rows to which a shift has moved marked frames."""
    return Requirement.MOVED_MARKS not in record.requires and bool(record.moved_marks)


def same_space(space: str | None) -> str | None:
    """Today's name of a space. Episodes under its old name are pooled with later ones: the values mean the same."""
    return _RENAMED_SPACES.get(space or "", space)


def names_of_space(space: Any) -> list[Any]:
    """All the names that a selection by this action space matches."""
    return next(([old, new] for old, new in _RENAMED_SPACES.items() if space in (old, new)), [space])


def upgraded_catalog(stored: pa.Table, schema: pa.Schema) -> pa.Table | None:
    """A catalog file's table in today's schema, or None if it is not a catalog."""
    if not set(schema.names) - _NEWER_COLUMNS.keys() <= set(stored.column_names):
        return None
    table = stored
    if _lacks_edit_columns(stored):
        table = stored.select([name for name in schema.names if name not in _NEWER_COLUMNS])
        requires, is_excluded = table["requires"].combine_chunks(), np.zeros(len(table), bool)
        names = requires.flatten().to_numpy(zero_copy_only=False)
        is_excluded[requires.value_parent_indices().to_numpy()[names == Requirement.EXCLUDED.value]] = True
        table = table.append_column("excluded", pa.array(is_excluded))
    for name in _NEWER_COLUMNS.keys() - set(table.column_names):
        default = pa.array([_NEWER_COLUMNS[name]], schema.field(name).type)
        table = table.append_column(name, default.take(np.zeros(len(table), np.int32)))
    table = table.select(schema.names).cast(schema).replace_schema_metadata()
    return _with_qualified_space_columns(table.unify_dictionaries().combine_chunks())


def records_of_outdated_rows(stored: pa.Table, storage: Storage) -> list[str]:
    """The records from which rows of this catalog file must be made again, at each open until a writer replaces it.

    An old catalog does not show whether an episode was ever shifted: a shift that was later reverted leaves no padding,
    but still moves the marks that were made in between. So every episode that may have a user's mark is read.
    """
    if _lacks_edit_columns(stored) and _was_edited(storage):
        return list(stored["record"].to_pylist())
    if "content_digest" in stored.column_names:
        return []
    rows = stored.filter(pc.greater(pc.list_value_length(stored["bad_intervals"]), 0))
    # A user's marks come last among the bad intervals, and give the table a revision of its own.
    return [
        row["record"]
        for row in rows.select(["record", "arrays", "table", "bad_intervals"]).to_pylist()
        if row["bad_intervals"][-1]["reason"] != PADDING and revision_of(row["table"]) != revision_of(row["arrays"])
    ]


def _lacks_edit_columns(stored: pa.Table) -> bool:
    return not _EDIT_COLUMNS.keys() <= set(stored.column_names)


def _was_edited(storage: Storage) -> bool:
    try:
        storage.get(_EDITED)
    except MissingFileError:
        return False
    return True


def _derived_in_react(stream: str) -> list[str]:
    kind, _, side = stream.partition("_")
    if kind == "tactile":
        return ["tactile_*", "force_*", "intensity_spikes", f"force_{side}_*", f"tactile_*_{side[:1].upper()}"]
    return [] if kind == "depth" else ["cam_corruption"]


def _keys_in(keys: dict[str, Key], state_space: str | None, action_space: str | None) -> dict[str, Key]:
    spaces = {"state": state_space, "state_valid": state_space, "action": action_space}
    return {
        name: msgspec.structs.replace(key, space=spaces[name]) if name in spaces else key for name, key in keys.items()
    }


def _with_qualified_space_columns(catalog: pa.Table) -> pa.Table:
    names = ("state_space", "action_space")
    used = {space for name in names for space in catalog[name].unique().to_pylist() if space}
    if not any(_MAY_BE_DEFAULT_SPACE.search(space) for space in used):
        return catalog
    # The episodes of a folder are nearly always alike, so each distinct combination is computed once.
    folders = pc.replace_substring_regex(catalog["id"], "[^/]*$", "")
    parts = [catalog[name].combine_chunks() for name in (*names, "source", "embodiment", "keys")]
    codes = [pc.dictionary_encode(each).indices.fill_null(-1).to_numpy() for each in (*parts, folders.combine_chunks())]
    kinds = np.zeros(len(catalog), np.int64)
    for each in codes:
        _, firsts, kinds = np.unique(kinds * (int(each.max()) + 2) + each + 1, return_index=True, return_inverse=True)
    rows, is_changed = catalog.select(["id", *names, "source", "embodiment", "keys"]).take(firsts).to_pylist(), False
    for row in rows:
        spaces = {name: qualified_space(row[name], row["source"], row["id"], row["embodiment"]) for name in names}
        if any(spaces[name] != row[name] for name in names):
            keys = _keys_in(msgspec.json.decode(row["keys"], type=dict[str, Key]), **spaces)
            row.update(spaces, keys=msgspec.json.encode(keys).decode())
            is_changed = True
    if not is_changed:
        return catalog
    for name in (*names, "keys"):
        field = catalog.schema.field(name)
        values = pa.array([row[name] for row in rows], field.type).take(kinds)
        catalog = catalog.set_column(catalog.schema.get_field_index(name), field, values)
    return catalog


def usable_rate(stored: float, times_ns: Array, has_strays: bool) -> float:
    """Releases up to 1.1.0 took the rate from stray timestamps too, and from times in another unit."""
    measured = measured_rate(times_ns) or stored
    rates = [measured] if has_strays and stored < measured / 2 else [stored, measured]
    return next((rate for rate in rates if limits.LOWEST_FPS <= rate <= limits.HIGHEST_FPS), _USUAL_FPS)
