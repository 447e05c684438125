"""The file of `replay --save`: a Parquet row for each request, with the server's reply.

Parquet cannot be appended to, and a killed writer leaves it without a footer. So a run's rows go to a spool file beside
it. When the run ends, or when the next one finds a killed run's spool, the file is written again and swapped in. It is
readable at all times.

Beside the fixed columns, each array, number and text in the replies gets a column `reply/<key>` of its own type.
"""

import fcntl
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO

import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from epireel.common.text import valid_text
from epireel.readers.replay.wire import actions_of, unpack
from epireel.schema import jsontext
from epireel.schema.errors import EpireelError, UsageError
from epireel.schema.migrations.saved_files import ALWAYS_SAVED, run_of
from epireel.schema.spans import Array
from epireel.schema.storage import local

Row = dict[str, Any]

_PREFIX = "reply/"
_MOST_COLUMNS = 256
"""A server might use new keys in every reply."""
_TEXT = np.dtype(object)
_FIXED = pa.schema(
    [
        ("episode", pa.string()),
        ("row", pa.int64()),
        ("latency_ms", pa.float64()),
        ("actions", pa.list_(pa.list_(pa.float32()))),
        ("reply", pa.string()),
        ("reply_msgpack", pa.binary()),
        ("error", pa.string()),
        ("run", pa.int64()),
        *((name, pa.string()) for name in ("address", "greeting", "task", "options", "store_version", "outcome")),
        ("present_row", pa.int64()),
        ("recorded_actions", pa.list_(pa.list_(pa.float32()))),
        ("values_digest", pa.string()),
    ]
)
_FROM_THE_REPLY = ("actions", "reply")
_ROWS_A_GROUP, _BYTES_A_GROUP = 1000, 8 << 20


def open_saved(path: str | os.PathLike[str]) -> pq.ParquetFile:
    with reading(path):
        file = pq.ParquetFile(pa.OSFile(os.fspath(path)))  # never taken for a URL
        kinds = dict(zip(file.schema_arrow.names, file.schema_arrow.types, strict=True))
        if wrong := [name for name in ALWAYS_SAVED if kinds.get(name) != _FIXED.field(name).type]:
            raise ValueError(f"its column {wrong[0]!r} is missing, or of another type")
    return file


@contextmanager
def reading(path: str | os.PathLike[str]) -> Iterator[None]:
    """Turns what a damaged or foreign file raises into a UsageError."""
    try:
        yield
    except UsageError:
        raise
    except (OSError, ValueError, TypeError, LookupError, pa.ArrowException, msgpack.UnpackException) as error:
        cause = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else str(error).rstrip(".")
        raise UsageError(f"{os.fspath(path)} cannot be read as a file of `epireel replay --save`: {cause}.") from None


def chunks_in(actions: pa.ListArray) -> Iterator[Array | None]:
    """Each row of the column as (steps, values). Arrow's own functions are slow for one row at a time."""
    edges, values = actions.values.offsets.to_numpy(), np.array(actions.values.values, np.float32)
    widths = np.diff(edges)
    for (start, stop), is_null in zip(
        pairwise(actions.offsets.to_pylist()), actions.is_null().to_pylist(), strict=True
    ):
        if is_null:
            yield None
        elif start == stop or not widths[start] or (widths[start:stop] != widths[start]).any():
            raise ValueError("the steps of a chunk of actions are missing, or differ in length")
        else:
            yield values[edges[start] : edges[stop]].reshape(stop - start, -1)


@contextmanager
def saving(path: Path, resume: bool, address: str, options: dict[str, Any], version: str) -> Iterator["SaveFile"]:
    with ExitStack() as exits:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if is_new := not (resume and path.exists()):
                path.touch(exist_ok=False)
            real = path.resolve()
            spool = exits.enter_context(real.with_name(f".{real.name}.epireel-spool").open("a+b"))
        except OSError as error:
            advice = ", or add --resume to continue this one" if isinstance(error, FileExistsError) else ""
            raise UsageError(f"Cannot save to {path}: {error.strerror}. Give --save a new file{advice}.") from None
        _lock(spool, path)
        exits.callback(_remove_if_empty, spool)
        if is_new:  # what is in the spool belongs to a file that was deleted
            spool.truncate(0)
        of_run = {"address": address, "options": json.dumps(jsontext.strict(options)), "store_version": version}
        file = SaveFile(real, spool, of_run)
        try:
            yield file
        finally:
            file.merge_spool()


def _lock(spool: BinaryIO, path: Path) -> None:
    try:
        fcntl.flock(spool, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.fstat(spool.fileno()).st_nlink:
            return
    except BlockingIOError:
        pass
    raise UsageError(f"Another replay is saving to {path}. Wait until it ends, or give --save another file.")


def _remove_if_empty(spool: BinaryIO) -> None:
    if not os.fstat(spool.fileno()).st_size:
        os.unlink(spool.name)


class SaveFile:
    def __init__(self, path: Path, spool: BinaryIO, of_run: Row) -> None:
        """A damaged or unwritable file raises here, before anything is sent."""
        self._path, self._spool = path, spool
        self._of_run = of_run | {"run": self.merge_spool() + 1}

    def add(self, row: Row) -> None:
        self._spool.write(msgpack.packb(row | self._of_run))
        self._spool.flush()

    def merge_spool(self) -> int:
        """Move the spool's rows into the file. Returns the number of the file's last run."""
        columns, last_run = _ReplyColumns(), 0
        with reading(self._path):
            for row in self._rows():
                columns.observe(_reply_of(row))
                last_run = max(last_run, run_of(row))
        new = Path(self._spool.name).with_suffix(".epireel-new")
        try:
            with new.open("wb") as file:
                with pq.ParquetWriter(file, _table([], columns).schema, compression="zstd") as writer:
                    for rows in _groups(self._rows()):
                        writer.write_table(_table(rows, columns))
                file.flush()
                local.sync(file.fileno())
            new.replace(self._path)
        except OSError as error:
            raise EpireelError(
                f"Cannot write {self._path}: {error.strerror or error}. The replies are kept beside it. Run the same "
                "command with --resume to save them."
            ) from None
        finally:
            new.unlink(missing_ok=True)
        self._spool.truncate(0)
        return last_run

    def _rows(self) -> Iterator[Row]:
        last_run = 0
        for row in self._saved_rows():
            last_run = max(last_run, run_of(row))
            yield row
        self._spool.seek(0)
        # This stops before an incomplete row. A kill after the swap leaves rows that the file already has.
        yield from (row for row in msgpack.Unpacker(self._spool, max_buffer_size=0) if row["run"] > last_run)

    def _saved_rows(self) -> Iterator[Row]:
        if not self._path.stat().st_size:
            return
        with open_saved(self._path) as file:
            names = file.schema_arrow.names
            if foreign := [name for name in names if name not in _FIXED.names and not name.startswith(_PREFIX)]:
                raise UsageError(
                    f"{self._path} has an extra column, {foreign[0]!r}, which would be lost. Save to a new file."
                )
            wanted = [name for name in names if name in _FIXED.names and name not in _FROM_THE_REPLY]
            for batch in file.iter_batches(64, columns=wanted):
                yield from batch.to_pylist()


def _reply_of(row: Row) -> dict[str, Any]:
    return unpack(row["reply_msgpack"]) if row.get("reply_msgpack") else {}


def _groups(rows: Iterable[Row]) -> Iterator[list[Row]]:
    group, size = list[Row](), 0
    for row in rows:
        group.append(row)
        if (size := size + len(row.get("reply_msgpack") or b"")) >= _BYTES_A_GROUP or len(group) == _ROWS_A_GROUP:
            yield group
            group, size = [], 0
    if group:
        yield group


def _table(rows: list[Row], columns: "_ReplyColumns") -> pa.Table:
    replies = [_reply_of(row) for row in rows]
    for row, reply in zip(rows, replies, strict=True):
        if row.get("reply_msgpack"):
            actions = actions_of(reply)
            row |= {
                "actions": None if actions is None else actions.tolist(),
                "reply": json.dumps(jsontext.strict(reply)),
            }
    fixed = pa.Table.from_pylist(rows, _FIXED)
    return pa.table(dict(zip(fixed.column_names, fixed.columns, strict=True)) | columns.of(replies))


class _ReplyColumns:
    """It must observe every reply first, since a key can appear late or change its type."""

    def __init__(self) -> None:
        self._kinds: dict[str, tuple[np.dtype[Any], int]] = {}

    def observe(self, reply: dict[str, Any]) -> None:
        for name, value in _leaves(reply, _PREFIX):
            if name not in self._kinds and len(self._kinds) < _MOST_COLUMNS:
                self._kinds[name] = value.dtype, value.ndim
            if self._fits(name, value):
                dtype = np.result_type(self._kinds[name][0], value.dtype)
                self._kinds[name] = np.dtype(np.float32) if dtype == np.float16 else dtype, value.ndim

    def of(self, replies: list[dict[str, Any]]) -> dict[str, pa.Array]:
        """A value is null where the reply lacks it, or has another rank than the column's first."""
        leaves = [dict(_leaves(reply, _PREFIX)) for reply in replies]
        columns = {}
        for name, (dtype, rank) in self._kinds.items():
            absent = pa.nulls(1, pa.string() if dtype == _TEXT else _nested(np.zeros([1] * rank, dtype)).type)
            values = [
                _nested(own[name].astype(dtype)) if name in own and self._fits(name, own[name]) else absent
                for own in leaves
            ]
            columns[name] = pa.concat_arrays([absent[:0], *values])
        return columns

    def _fits(self, name: str, value: Array) -> bool:
        if name not in self._kinds:
            return False
        dtype, rank = self._kinds[name]
        return rank == value.ndim and (dtype == _TEXT) == (value.dtype == _TEXT)


def _leaves(values: dict[str, Any], prefix: str) -> Iterator[tuple[str, Array]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}/")
        elif isinstance(value, str):
            yield prefix + key, np.array(valid_text(str(value)), _TEXT)
        else:
            try:
                array = np.asarray(value)
            except ValueError:  # ragged lists
                continue
            if array.dtype.kind in "biuf" and array.size:
                yield prefix + key, array


def _nested(value: Array) -> pa.Array:
    """One row, with a level of lists for each axis."""
    array = pa.array(value.ravel())
    for side in reversed(value.shape):
        array = pa.ListArray.from_arrays(np.arange(0, len(array) + 1, side, dtype=np.int32), array)
    return array
