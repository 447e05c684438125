"""Episodes that share a file. Each takes its own part, and the file's index is read once in each process."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from cachetools import LRUCache

from epireel.converters.formats.paths import SourcePath
from epireel.schema.columns import is_list

T = TypeVar("T")
Hash = Callable[[Any], None]
_MOST_SLOTS = 32
_local = threading.local()


@dataclass(frozen=True)
class Part:
    """One episode's share of files that hold several. Others may be added to those files, and it stays the same.

        Recording(parts={"top.mp4": video_part(file, 12.5, 30.0)}, describe=describe)

    Args:
        files: those that it is cut from.
        cut: writes the share to the path that it is given, which `describe` then gets. It passes the share's content
            to its second argument as bytes, in a form that no library's version changes, for the fingerprint.
        chosen_by: JSON values that say where the share lies. While they and the files stand, nothing is read again.
    """

    files: tuple[SourcePath, ...]
    cut: Callable[[Path, Hash], None]
    chosen_by: Any = None


def hash_values(column: pa.Array | pa.ChunkedArray, hash_of: Hash) -> None:
    """Pass on a column's values, for a Part's `cut`. Arrow's own buffers differ with its version.

    hash_values(table["action"], hash_of)
    """
    values = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    values = values.storage if isinstance(values, pa.ExtensionArray) else values
    hash_of(np.flatnonzero(values.is_null().to_numpy(zero_copy_only=False)).astype("<i8").tobytes() + b";")
    if pa.types.is_struct(values.type):
        for field, member in zip(values.type, values.flatten(), strict=True):
            hash_of(repr(field.name).encode())
            hash_values(member, hash_of)
    elif is_list(values.type):
        hash_of(values.value_lengths().drop_null().to_numpy().astype("<i8").tobytes())
        hash_values(values.flatten(), hash_of)
    elif pa.types.is_primitive(values.type) and not pa.types.is_null(values.type) and not pa.types.is_time(values.type):
        plain = values.drop_null().to_numpy(zero_copy_only=False)
        hash_of(plain.dtype.str.encode() + plain.tobytes())
    else:
        for item in values:
            content = value if isinstance(value := item.as_py(), bytes) else str(value).encode()
            hash_of(len(content).to_bytes(8, "little") + content)


def remembered(slot: str, key: Hashable, make: Callable[[], T]) -> T:
    """What `make` gave the last time that this worker asked for the slot, if the key was the same. It lasts a run.

    file = remembered("rows", path.version, lambda: ParquetFile(path))
    """
    slots = _local.__dict__.setdefault("slots", LRUCache(_MOST_SLOTS))
    if slot not in slots or slots[slot][0] != key:
        slots.pop(slot, None)  # first, so that two large values are never held
        slots[slot] = key, make()
    value: T = slots[slot][1]
    return value


@contextmanager
def forgetting() -> Iterator[None]:
    """Around a run, so that no shared file stays open in the caller's process."""
    try:
        yield
    finally:
        _local.__dict__.clear()
