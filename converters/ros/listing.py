"""What finding a bag and reading it have in common. Every conversion imports this, and only that of a bag the rest."""

import re
from dataclasses import dataclass
from typing import Any

SQLITE_START = b"SQLite format 3\0"
WRITE_AHEAD_LOG = "-wal"


@dataclass(frozen=True)
class Listing:
    """What is known of a bag before its files are read."""

    where: str
    files: tuple[str, ...]
    """The keys of its files, in the order in which they were recorded."""
    faults: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    custom_data: Any = None
    rows_from: str = ""


def natural(name: str) -> tuple[str, str]:
    """So that joint10 comes after joint9."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name), name
