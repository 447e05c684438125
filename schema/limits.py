"""Sizes past which input is refused, far above real use. docs/guarantees.md lists them.

is_too_long = rows > limits.ROWS
"""

from collections.abc import Iterable
from itertools import islice
from typing import Any

from .errors import UsageError, whole_number

PICTURE_SIDE = 8192
ROWS = 10_000_000
JPEG_BYTES = 64 << 20
JSON_BYTES = 256 << 20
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


def listed(name: str, values: Any) -> Any:
    """An argument with a value for each row, as a list. One that cannot be iterated comes back as it is."""
    if not isinstance(values, Iterable):
        return values
    is_too_long = isinstance(values, range) and values[ROWS:]
    if is_too_long or len(values := list(islice(values, ROWS + 1))) > ROWS:
        raise UsageError(f"{name} has more than {ROWS:,} values, the rows of the longest episode.")
    return values


def picture_size(name: str, size: Any) -> tuple[int, int]:
    """An argument that must be (height, width)."""
    if not isinstance(size, tuple | list) or len(size) != 2:
        raise UsageError(f"{name} must be (height, width), not {size!r}.")
    height, width = (whole_number(f"Each side of {name}", side) for side in size)
    if max(height, width) > PICTURE_SIDE:
        raise UsageError(f"{name} is over the limit of {PICTURE_SIDE} pixels a side.")
    return height, width
