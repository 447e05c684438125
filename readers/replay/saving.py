"""Writes the file of `--save`.

Parquet cannot be added to, and a killed writer leaves it without a footer. So a run's rows go to a spool beside the
file, and the file is written anew and swapped in when the run ends, or when the next one takes up a killed run's spool.
"""

import fcntl
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import msgpack
import pyarrow as pa
import pyarrow.parquet as pq

from epireel.readers.replay.reply_columns import PREFIX, ReplyColumns
from epireel.readers.replay.saved import SCHEMA, open_saved, unreadable
from epireel.readers.replay.wire import actions_of, unpack
from epireel.schema import jsontext
from epireel.schema.errors import EpireelError, UsageError
from epireel.schema.storage import durable

Row = dict[str, Any]

_OF_THE_RUN = [("run", pa.int64()), *((name, pa.string()) for name in ("address", "greeting", "task", "options"))]
_FIXED = pa.schema([*SCHEMA, *_OF_THE_RUN])
_FROM_THE_REPLY = ("actions", "reply")
_ROWS_A_GROUP, _BYTES_A_GROUP = 1000, 8 << 20


@contextmanager
def saving(path: Path, resume: bool, address: str, options: dict[str, Any]) -> Iterator["SaveFile"]:
    with ExitStack() as exits:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if is_new := not (resume and path.exists()):
                path.touch(exist_ok=False)
            real = path.resolve()
            spool = exits.enter_context(real.with_name(f".{real.name}.epireel-spool").open("a+b"))
        except OSError as error:
            advice = "Give --save a new file" + ", or add --resume to go on in it" * isinstance(error, FileExistsError)
            raise UsageError(f"Cannot save to {path}: {error.strerror}. {advice}.") from None
        _lock(spool, path)
        exits.callback(_remove_if_empty, spool)
        if is_new:  # what is in the spool belongs to a file that was deleted
            spool.truncate(0)
        file = SaveFile(real, spool, {"address": address, "options": json.dumps(jsontext.strict(options))})
        try:
            yield file
        finally:
            file.take_up_spool()


def _lock(spool: BinaryIO, path: Path) -> None:
    try:
        fcntl.flock(spool, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.fstat(spool.fileno()).st_nlink:
            return
    except BlockingIOError:
        pass
    raise UsageError(f"Another replay is saving to {path}. Let it end first, or give --save another file.")


def _remove_if_empty(spool: BinaryIO) -> None:
    if not os.fstat(spool.fileno()).st_size:
        os.unlink(spool.name)


class SaveFile:
    def __init__(self, path: Path, spool: BinaryIO, facts: Row) -> None:
        """Whatever is wrong with the file shows here, before anything is sent."""
        self._path, self._spool = path, spool
        self._facts = facts | {"run": self.take_up_spool() + 1}

    def add(self, row: Row) -> None:
        self._spool.write(msgpack.packb(row | self._facts))
        self._spool.flush()

    def take_up_spool(self) -> int:
        """Gives the number of the file's last run."""
        columns, last_run = ReplyColumns(), 0
        try:
            for row in self._rows():
                columns.see(_reply_of(row))
                last_run = max(last_run, row.get("run") or 0)
        except UsageError:
            raise
        except (OSError, ValueError, TypeError, KeyError, pa.ArrowException, msgpack.UnpackException) as error:
            raise unreadable(self._path, error) from None
        new = Path(self._spool.name).with_suffix(".epireel-new")
        try:
            with new.open("wb") as file:
                with pq.ParquetWriter(file, _table([], columns).schema, compression="zstd") as writer:
                    for rows in _groups(self._rows()):
                        writer.write_table(_table(rows, columns))
                file.flush()
                durable.sync(file.fileno())
            new.replace(self._path)
        except OSError as error:
            raise EpireelError(
                f"Cannot write {self._path}: {error.strerror or error}. The replies wait beside it, and the same "
                "command with --resume takes them up."
            ) from None
        finally:
            new.unlink(missing_ok=True)
        self._spool.truncate(0)
        return last_run

    def _rows(self) -> Iterator[Row]:
        last_run = 0
        for row in self._kept_rows():
            last_run = max(last_run, row.get("run") or 0)
            yield row
        self._spool.seek(0)
        # It stops before a row that a kill has torn. A kill after the swap leaves rows that the file has already.
        yield from (row for row in msgpack.Unpacker(self._spool, max_buffer_size=0) if row["run"] > last_run)

    def _kept_rows(self) -> Iterator[Row]:
        if not self._path.stat().st_size:
            return
        with open_saved(self._path) as file:
            names = file.schema_arrow.names
            if foreign := [name for name in names if name not in _FIXED.names and not name.startswith(PREFIX)]:
                raise UsageError(
                    f"{self._path} has a column of its own, {foreign[0]!r}, which would be lost. Save to a new file."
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


def _table(rows: list[Row], columns: ReplyColumns) -> pa.Table:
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
