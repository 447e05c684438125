"""What tells one recording from another, whatever its store, its profile and its id."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from epireel.readers.episode import Episode
from epireel.schema import layout
from epireel.schema.errors import StoreError


@dataclass(frozen=True)
class Identity:
    id: str
    digests: tuple[str, ...]
    """Episodes that share any of these are one recording."""


def identity_of(data: Episode) -> Identity:
    record = data.record
    origin = record.decisions.get("from_store")
    files = origin["files"] if origin else msgspec.to_builtins(record.fingerprint.files)
    facts: list[object] = [*record.lineage]
    # Where the files are no more than the videos, the rest came from memory, and only the fingerprints cover it.
    if files.keys() - record.streams.keys():
        sums = sorted(each["sha256"] for each in files.values())
        # One file can hold many episodes, so their names or their values must agree too.
        facts.append([sums, record.recording, data.id.rpartition("/")[2]])
        with suppress(StoreError):  # damage is told when the episode's turn comes
            facts += [[sums, values] for values in _values_of(data)]
    return Identity(data.id, tuple(layout.checksum(json.dumps(each).encode())[:24] for each in facts))


def _values_of(data: Episode) -> list[str]:
    """One digest of its rows, or none if they hold no values."""
    if not data.column("state").size and not data.column("action").size:
        return []
    digest = hashlib.sha256(json.dumps(sorted(data.record.streams)).encode())
    for name in ("timestamp_ns", "state", "action"):
        digest.update(data.column(name).tobytes())
    return [digest.hexdigest()]
