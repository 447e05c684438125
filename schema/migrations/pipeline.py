"""What a conversion needs to know of older stores: copies without a lineage, and records without digests."""

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from epireel.schema import layout
from epireel.schema.record import Removal

NO_MOTION = {"content_sketch": ""}
"""Given to a removal without digests once its recording has been read, if nothing in it moves."""


def fingerprint_of_copy(original: str, options: Mapping[str, Any]) -> str:
    """1.0.0 kept no lineage, but the fingerprint of a copy follows from its original's and from its own options."""
    parts = [{}, {"episode": original}, options.get("profile", "exact"), options.get("resize")]
    return layout.checksum(json.dumps(parts, sort_keys=True).encode())[:32]


def needs_digests(removal: Removal) -> bool:
    """Removals of 1.1.0 have none, so the recording is not known under another id until a repair has read it."""
    return removal.content_digest is None and removal.content_sketch is None


def ids_without_digests(catalog: pa.Table) -> dict[int, list[str]]:
    """By their number of rows, the episodes that 1.0.0 or 1.1.0 wrote."""
    ids = defaultdict(list)
    for row in catalog.select(["id", "frames", "content_digest"]).to_pylist():
        if not row["content_digest"]:
            ids[row["frames"]].append(row["id"])
    return ids
