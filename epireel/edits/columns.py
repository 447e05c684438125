"""Derived columns: all are computed before any is stored, and without the store's lock."""

import math
import re
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from epireel.common.progress import Progress
from epireel.common.text import plain_text
from epireel.converters.writing import edit_log, revisions
from epireel.converters.writing.labels import label_episodes
from epireel.converters.writing.revisions import digest_of
from epireel.readers.episode import Episode
from epireel.readers.filters import equal_to, layouts
from epireel.readers.store import Store
from epireel.schema import catalog, columns, limits
from epireel.schema.errors import StoreError, UsageError
from epireel.schema.record import Edit, Labels, Record, Value
from epireel.schema.snapshot import take_snapshot
from epireel.schema.spans import Array
from epireel.schema.storage import open_storage

# MERGED from derived.py: Derived columns: all are computed before any is stored, and without the store's lock.


Function = Callable[[Episode, set[str]], Any]
"""It gives an episode's values, and adds the keys that it read to the set."""


def add_column(store: Store, name: str, function: Function, progress: Progress) -> list[str]:
    storage, digests = store.storage, {}
    read: dict[str, set[str]] = {each: set() for each in store.catalog["id"].to_pylist()}
    with tempfile.TemporaryDirectory(prefix="epireel-") as folder:
        dtype = _compute_all(store, name, lambda data: function(data, read[data.id]), Path(folder), progress)
        dtype = _like_the_others(store, name, dtype)
        for number, data in enumerate(store):
            values = columns.from_numpy(np.load(Path(folder, f"{number}.npy")).astype(dtype))
            version = columns.encode_table(
                pa.table({"timestamp_ns": data.table["timestamp_ns"], columns.VALUES: values})
            )
            digests[data.id] = digest_of(version), data.row["arrays"]
            Path(folder, digests[data.id][0]).write_bytes(version)
        spool = open_storage(folder)

        def change(record: Record, at: int) -> Labels:
            digest, arrays = digests[record.id]
            if record.arrays != arrays:
                raise StoreError(f"{record.id} was replaced or shifted after it was opened. Open the store again.")
            inputs = [Edit(at, "input", name, key) for key in sorted(_shiftable(record, read[record.id]))]
            return edit_log.with_edits(record.labels, [Edit(at, "column", name, digest), *inputs])

        versions = {digest: (spool, digest) for digest, _ in digests.values()}
        return label_episodes(storage, digests, change, progress, "Storing", versions)


def _shiftable(record: Record, names: Collection[str]) -> set[str]:
    """The keys whose shift would change any of these."""
    derived, keys = edit_log.columns_of(record.labels), set[str]()
    for name in set(names) - {*columns.COMMON.names, columns.SPAN}:
        if name in derived:
            keys |= edit_log.inputs_of(record.labels, derived[name])
        elif name in record.streams:
            keys.add(name)
        else:
            keys.update(revisions.owners(record, name, is_column=True) or [name])
    return keys


def _compute_all(
    store: Store, name: str, function: Callable[[Episode], Any], folder: Path, progress: Progress
) -> np.dtype[Any]:
    """Gives the type that holds them all, so that an episode of whole zeros goes with the others."""
    shapes: dict[tuple[int, ...], str] = {}
    dtypes = set()
    with progress.counting("Computing", len(store), "episode"):
        for number, data in enumerate(store):
            if name not in data.record.labels.columns and name in {*data.key_info, *data.table.column_names}:
                raise UsageError(f"{data.id} has a key {name} from its recording. Choose another name.")
            try:
                values = _checked(data, name, function(data))
            except Exception as error:
                error.add_note(f"While {name} was computed for {data.id}. Nothing was stored.")
                raise
            shapes.setdefault(values.shape[1:], data.id)
            if len(shapes) > 1:
                held = " and ".join(f"{shape} in {episode}" for shape, episode in shapes.items())
                raise UsageError(f"A row of {name} must have one shape, and has {held}.")
            dtypes.add(values.dtype)
            np.save(folder / f"{number}.npy", values)
            progress.advance()
    return np.result_type(*dtypes, *[np.float32] * (np.dtype(np.float16) in dtypes))


def _like_the_others(store: Store, name: str, dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Windows and plain Parquet need one type in all the episodes that have the column."""
    whole = take_snapshot(store.storage).catalog
    others = whole.filter(~equal_to(whole, "id", store.catalog["id"].to_pylist()))
    for known in {keys[name].dtype for keys in layouts(others)[0] if name in keys}:
        if not np.can_cast(dtype, known, "same_kind"):
            raise UsageError(f"{name} is {known} in other episodes, and {dtype} here. Compute it for those too.")
        return np.dtype(known)
    return np.dtype(np.int64) if dtype.kind in "iu" and dtype != np.uint64 else dtype


def _checked(data: Episode, name: str, given: Any) -> Array:
    given = limits.bounded(f"{name} for {data.id}", given)
    try:
        values = np.asarray(given.astype(np.float64).filled(np.nan) if np.ma.is_masked(given) else given)
    except ValueError:
        raise UsageError(f"The rows of {name} for {data.id} differ in their shapes.") from None
    if values.dtype.kind not in "biuf" or values.dtype.itemsize > 8:
        got = "None" if given is None else values.dtype
        raise UsageError(f"{name} must be numbers, and is {got} for {data.id}. For text, use spans.")
    if not values.ndim:
        raise UsageError(f"{name} is one number for {data.id}, and needs one a row. For one an episode, set a field.")
    if len(values) != data.frames or not values.size:
        raise UsageError(f"{name} has shape {values.shape} for {data.id}, which has {data.frames} rows.")
    return values


# MERGED from names.py: The names and values that fields and derived columns may have.


_NAME = re.compile(r"[^\W\d]([\w. -]{0,62}\w)?")
_OURS = {*catalog.SCHEMA.names, catalog.STORE, *columns.COMMON.names, columns.SPAN, "frame_start", "episodes", "has"}
_FLAGS = {"task": "--set-task", "outcome": "--set-outcome", "excluded": "--exclude"}
# Only as a program would print it: 007 and 1e5 are more often names than numbers.
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,18})(\.\d+)?|-?\d(\.\d+)?[eE][+-][0-2]?\d\d", re.ASCII)


def checked_name(name: object) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name := plain_text(name)):
        raise UsageError(
            f"{name!r:.80} cannot be a name. Begin with a letter, and use up to 64 letters, digits, spaces, _, . and -."
        )
    if (ours := name.lower()) in _OURS:
        advice = f"Use {_FLAGS[ours]}." if ours in _FLAGS else "Choose another."
        raise UsageError(f"{name} is one of epireel's own names. {advice}")
    return name


def checked_value(name: str, value: object) -> Value | None:
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, str) and plain_text(value).strip():
        if len(value) > limits.FIELD_TEXT:
            raise UsageError(f"The value of {name} is over the limit of {limits.FIELD_TEXT:,} characters.")
        return plain_text(value)
    if value is None or (isinstance(value, int) and abs(value) < 1 << 63):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return value
    raise UsageError(
        f"{name} must be some text, a finite number, or a boolean, not {value!r:.60}. --unset takes it away."
    )


def typed(text: str) -> Value:
    """A value as it is typed into a terminal or a cell."""
    word = text.strip()
    if word.lower() in ("true", "false"):
        return word.lower() == "true"
    if _NUMBER.fullmatch(word):
        number = int(word) if word.lstrip("-").isdigit() else float(word)
        return text if isinstance(number, int) and abs(number) >= 1 << 63 else number
    return text
