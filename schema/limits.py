"""Sizes past which input is refused, far above real use. docs/guarantees.md lists them.

is_too_long = rows > limits.ROWS
"""

from collections.abc import Iterable, Iterator, Sized
from itertools import islice
from typing import Any

from epireel.schema.errors import UsageError, whole_number

PICTURE_SIDE = 8192
ROWS = 10_000_000
LOWEST_FPS, HIGHEST_FPS = 1e-4, 10_000
JPEG_BYTES = 64 << 20
JSON_BYTES = 256 << 20
TIMES_BYTES = 160 << 20  # ROWS of the widest float
JSON_DEPTH = 64
MCAP_MESSAGE_BYTES = 16 << 20
MCAP_CHUNK_BYTES = 256 << 20
MCAP_CONTENT_BYTES = 32 << 30
TABLE_BYTES = 4 << 30
CHUNK_INDEX_BYTES = 64 << 20
WIRE_MESSAGE_BYTES = 512 << 20
CSV_BYTES = 32 << 20
FIELDS = 200
FIELD_TEXT = 10_000


def bounded(name: str, values: Any) -> Any:
    """An argument that has a value for each row, measured before anything copies it. An iterator becomes a list."""
    if isinstance(values, Iterator):
        values = list(islice(values, ROWS + 1))
    counted = values[: ROWS + 1] if isinstance(values, range) else values  # len() has a limit of its own
    if isinstance(counted, Sized) and getattr(counted, "ndim", 1) > 0 and len(counted) > ROWS:
        raise UsageError(f"{name} has more than {ROWS:,} values, the rows of the longest episode.")
    if getattr(values, "nbytes", 0) > TABLE_BYTES:
        raise UsageError(f"{name} is over the limit of {TABLE_BYTES >> 30} GiB for a table.")
    return values


def listed(name: str, values: Any) -> Any:
    """Likewise, as a list. What cannot be iterated comes back as it is."""
    return list(bounded(name, values)) if isinstance(values, Iterable) else values


def picture_size(name: str, size: Any) -> tuple[int, int]:
    """An argument that must be (height, width)."""
    if not isinstance(size, tuple | list) or len(size) != 2:
        raise UsageError(f"{name} must be (height, width), not {size!r}.")
    height, width = (whole_number(f"Each side of {name}", side) for side in size)
    if max(height, width) > PICTURE_SIDE:
        raise UsageError(f"{name} is over the limit of {PICTURE_SIDE} pixels a side.")
    return height, width
