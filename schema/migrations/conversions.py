"""What a conversion needs to know of older stores, so that it still skips unchanged recordings."""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

import pyarrow as pa

from epireel.schema import layout
from epireel.schema.record import Removal

NO_MOTION = {"content_sketch": ""}
"""Given to a removal without digests once its recording has been read, if nothing in it moves."""
_Recording = TypeVar("_Recording")
"""`converters.api.Recording`, which the schema may not import."""
_KARMA_ENDINGS = (".mcap", "-images-rgb.mp4", "-rgb-timestamp.npy", "session_meta.json")
_PH2D_METADATA = "ph2d_metadata.json"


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


def id_from_plug_in(source: str, folder: str, file: str) -> str | None:
    """The id that the example plug-in of earlier releases gave to this file, if a built-in source now takes it."""
    return f"aloha/{folder}/{file.removesuffix('.hdf5')}" if source == "hdf5" and file.endswith(".hdf5") else None


def shaped_by_of_plug_in(options: Mapping[str, Any]) -> dict[str, Any]:
    """What that plug-in added to the fingerprint. Its option has had two names."""
    return {"fps": options.get("aloha_fps", options.get("fps"))}


def with_earlier_inputs(source: str, recording: _Recording) -> _Recording:
    """The recording, with `formerly` set if an earlier release of that source read less of it.

    A fingerprint covers the inputs that were read, so an older episode is also compared with the earlier inputs. React
    and LeRobot need their own readers to find those, and set `Recording.formerly` themselves.
    """
    today: Any = recording
    changes: dict[str, Any] = {}
    if source == "karma":
        # 1.0.0 read no stereo pair, and no metadata file in another letter case.
        files = {name: file for name, file in today.files.items() if file.name.endswith(_KARMA_ENDINGS)}
        changes = {"files": files} if len(files) < len(today.files) else {}
    elif source == "ph2d" and (metadata := today.side_files.get(_PH2D_METADATA)):
        # 1.0.0 read no metadata file in another letter case.
        changes = {"shaped_by": {"folder": None}} if metadata.name != _PH2D_METADATA else {}
    return replace(today, formerly=replace(today, **changes)) if changes else recording
