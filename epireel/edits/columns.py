"""`epireel.add_column`: derived columns. All values are computed before any is stored, and without the store's lock."""

import tempfile
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from epireel.common.progress import Progress
from epireel.converters.writing import edit_log
from epireel.converters.writing.revisions import column_digest, owning_streams
from epireel.edits.calls import choose_episodes, edit_episodes
from epireel.edits.request import checked_name
from epireel.readers.episode import Episode
from epireel.readers.filters import equal_to, layouts
from epireel.readers.store import Store
from epireel.schema import columns, limits
from epireel.schema.catalog import field_names
from epireel.schema.errors import StoreError, UsageError
from epireel.schema.history import Kind
from epireel.schema.record import Edit, Labels, Record
from epireel.schema.snapshot import take_snapshot
from epireel.schema.spans import Array
from epireel.schema.storage import Location, open_storage


def add_column(
    store: Store | Episode | Location,
    name: str,
    function: Callable[[Episode], Any],
    *,
    episodes: str | Iterable[str] | None = None,
    progress: bool = True,
) -> list[str]:
    """Store a column that you compute from each episode, such as a reward. It is then a key like any other.

        epireel.add_column("store", "speed", lambda episode: np.abs(np.gradient(episode["state"], axis=0)).sum(axis=1))

    The values are stored, not the function. Calling it again replaces them, `label(..., undo=True)` brings back the
    earlier ones, and `label(..., fields={name: None})` removes the column. Open the store again to see it.

    After a shift of a key that the function read, the column is left out until you compute it again or undo the shift.
    Reading `episode.table` counts as reading every column.

    Args:
        store: a path or URL, a Store, a selection or an episode.
        name: the column's name.
        function: gets an Episode, and gives a number or an array of numbers for each of its rows.
        episodes: one or more globs of ids. By default, all of `store`, excluded ones too.
        progress: show a bar on stderr.

    Returns:
        The ids of the episodes that changed.

    Raises:
        UsageError: the name is taken, or the values do not fit. Nothing is changed then, or if the function raises.
        StoreError: the store cannot be read or written.
    """
    name, chosen = checked_name(name), choose_episodes(store, episodes, "added")
    if not callable(function):
        raise UsageError(f"function must be a function of one episode, not a {type(function).__name__}.")
    if name in field_names(chosen.catalog):
        raise UsageError(f"{name} is a field of this store, so a column cannot have that name.")
    bar, digests, arrays = Progress(progress), dict[str, str](), dict[str, str]()
    with tempfile.TemporaryDirectory(prefix="epireel-") as folder:
        dtype, keys_read = _compute_all(chosen, name, function, Path(folder), bar)
        dtype = _dtype_for_store(chosen, name, dtype)
        for number, episode in enumerate(chosen):
            values = columns.from_numpy(np.load(Path(folder, f"{number}.npy")).astype(dtype))
            data = columns.encode_table(
                pa.table({"timestamp_ns": episode.table["timestamp_ns"], columns.VALUES: values})
            )
            digests[episode.id], arrays[episode.id] = column_digest(data), episode.row["arrays"]
            Path(folder, digests[episode.id]).write_bytes(data)

        def change(record: Record, at: int) -> Labels:
            if record.arrays != arrays[record.id]:
                raise StoreError(f"{record.id} was replaced or shifted after it was opened. Open the store again.")
            inputs = [Edit(at, "input", name, key) for key in sorted(_shiftable_inputs(record, keys_read[record.id]))]
            return edit_log.with_edits(record.labels, [Edit(at, "column", name, digests[record.id]), *inputs])

        temporary = open_storage(folder)
        column_files = {digest: (temporary, digest) for digest in digests.values()}
        return edit_episodes(chosen.storage, digests, change, Kind.ADD_COLUMN, name, bar, "Storing", column_files)


class _TrackedEpisode(Episode):
    """An episode that notes which of its keys are read."""

    def __init__(self, episode: Episode) -> None:
        super().__init__(episode.opened, episode.row)
        self._episode, self._stream_names = episode, episode.record.streams
        self.keys_read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        values = self._episode[key]
        self.keys_read.add(key)
        return values

    @property
    def table(self) -> pa.Table:
        """The caller may use any of its columns. A stream's frame numbers do not count as reading its pictures."""
        table = super().table
        self.keys_read.update(set(table.column_names) - set(map(columns.source_index, self._stream_names)))
        return table


def _compute_all(
    store: Store, name: str, function: Callable[[Episode], Any], folder: Path, progress: Progress
) -> tuple[np.dtype[Any], dict[str, set[str]]]:
    """Save each episode's values in `folder`. Gives one type that holds them all, and the keys read of each episode."""
    shapes: dict[tuple[int, ...], str] = {}
    dtypes, keys_read = set(), {}
    with progress.counting("Computing", len(store), "episode"):
        for number, episode in enumerate(store):
            if name not in episode.record.labels.columns and name in {*episode.key_info, *episode.table.column_names}:
                raise UsageError(f"{episode.id} has a key {name} from its recording. Choose another name.")
            tracked = _TrackedEpisode(episode)
            try:
                values = _checked_values(episode, name, function(tracked))
            except Exception as error:
                error.add_note(f"This happened while computing {name} for {episode.id}. Nothing was stored.")
                raise
            shapes.setdefault(values.shape[1:], episode.id)
            if len(shapes) > 1:
                found = " and ".join(f"{shape} in {episode_id}" for shape, episode_id in shapes.items())
                raise UsageError(f"All rows of {name} must have one shape, but the shape is {found}.")
            dtypes.add(values.dtype)
            keys_read[episode.id] = tracked.keys_read
            np.save(folder / f"{number}.npy", values)
            progress.advance()
    if np.dtype(np.float16) in dtypes:  # not every Parquet reader has it
        dtypes.add(np.dtype(np.float32))
    return np.result_type(*dtypes), keys_read


def _dtype_for_store(store: Store, name: str, dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Windows and plain Parquet need one type in all the episodes that have the column."""
    whole = take_snapshot(store.storage).catalog
    others = whole.filter(~equal_to(whole, "id", store.catalog["id"].to_pylist()))
    for known in {keys[name].dtype for keys in layouts(others)[0] if name in keys}:
        if not np.can_cast(dtype, known, "same_kind"):
            raise UsageError(f"{name} is {known} in other episodes, and {dtype} here. Compute it for all of them.")
        return np.dtype(known)
    return np.dtype(np.int64) if dtype.kind in "iu" and dtype != np.uint64 else dtype


def _checked_values(episode: Episode, name: str, given: Any) -> Array:
    given = limits.bounded(f"{name} for {episode.id}", given)
    try:
        values = np.asarray(given.astype(np.float64).filled(np.nan) if np.ma.is_masked(given) else given)
    except ValueError:
        raise UsageError(f"The rows of {name} for {episode.id} differ in their shapes.") from None
    if values.dtype.kind not in "biuf" or values.dtype.itemsize > 8:
        got = "None" if given is None else values.dtype
        raise UsageError(f"{name} must be numbers, but is {got} for {episode.id}. For text, use spans.")
    if not values.ndim:
        raise UsageError(
            f"{name} is one number for {episode.id}, but needs one for each row. For a single number, set a field."
        )
    if len(values) != episode.frames or not values.size:
        raise UsageError(f"{name} has shape {values.shape} for {episode.id}, which has {episode.frames} rows.")
    return values


def _shiftable_inputs(record: Record, names: Collection[str]) -> set[str]:
    """The keys whose shift would change any of these keys."""
    derived, keys = edit_log.columns_of(record.labels), set[str]()
    for name in set(names) - {*columns.COMMON.names, columns.SPAN}:
        if name in derived:
            keys |= edit_log.inputs_of(record.labels, derived[name])
        elif name in record.streams:
            keys.add(name)
        else:
            keys.update(owning_streams(record, name, is_column=True) or [name])
    return keys
