"""Sizes past which input is refused before it is unpacked. They are far above real use.

is_too_long = rows > limits.ROWS
"""

from collections.abc import Iterable, Iterator, Sized
from itertools import islice
from typing import Any

from epireel.schema.errors import UsageError, whole_number

PICTURE_SIDE = 8192  # pixels
ROWS = 10_000_000  # of an episode; also the messages of an MCAP file, and a window's offsets
LOWEST_FPS, HIGHEST_FPS = 1e-4, 10_000
JPEG_BYTES = 64 << 20  # one image
JSON_BYTES = 256 << 20  # a file, or the writer's metadata
TIMES_BYTES = 160 << 20  # ROWS of the widest float
JSON_DEPTH = 64  # also for msgpack
MCAP_MESSAGE_BYTES = 16 << 20
MCAP_CHUNK_BYTES = 256 << 20
MCAP_CONTENT_BYTES = 32 << 30  # a whole file, unpacked
BAG_RECORDS = 200_000_000  # of one file. A bag's chunks and messages may be as large as an MCAP chunk
BAG_TOPICS = 2000
BAG_DEFINITION_BYTES = 1 << 20  # of one message type
BAG_METADATA_BYTES = 8 << 20
BAG_PACKING = 2000  # a file that is compressed as a whole may unpack to this many times its size
TABLE_BYTES = 4 << 30  # a source's table unpacked, or an array that a user gives
CHUNK_INDEX_BYTES = 64 << 20
WIRE_MESSAGE_BYTES = 512 << 20  # a server's reply
YAML_BYTES, YAML_VALUES = 512 << 10, 100_000  # of a mapping
CSV_BYTES = 32 << 20
FIELDS = 200  # of one episode
FIELD_TEXT = 10_000  # characters


def bounded(name: str, values: Any) -> Any:
    """Check the size of an argument with a value for each row, before it is copied. An iterator becomes a list."""
    if isinstance(values, Iterator):
        values = list(islice(values, ROWS + 1))
    counted = values[: ROWS + 1] if isinstance(values, range) else values  # len() has a limit of its own
    if isinstance(counted, Sized) and getattr(counted, "ndim", 1) > 0 and len(counted) > ROWS:
        raise UsageError(f"{name} has more than {ROWS:,} values, which is the limit for the rows of an episode.")
    if getattr(values, "nbytes", 0) > TABLE_BYTES:
        raise UsageError(f"{name} is over the limit of {TABLE_BYTES >> 30} GiB for a table.")
    return values


def listed(name: str, values: Any) -> Any:
    """Like `bounded`, but gives a list. A value that is not iterable is returned unchanged."""
    return list(bounded(name, values)) if isinstance(values, Iterable) else values


def picture_size(name: str, size: Any) -> tuple[int, int]:
    """An argument that must be (height, width)."""
    if not isinstance(size, tuple | list) or len(size) != 2:
        raise UsageError(f"{name} must be (height, width), not {size!r}.")
    height, width = (whole_number(f"Each side of {name}", side) for side in size)
    if max(height, width) > PICTURE_SIDE:
        raise UsageError(f"{name} is over the limit of {PICTURE_SIDE} pixels a side.")
    return height, width
