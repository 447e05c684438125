"""The list of episodes, as data for the pages' scripts. It is made from the catalog alone."""

import json
from collections.abc import Collection, Mapping
from functools import lru_cache
from pathlib import PurePosixPath
from typing import Any

import msgspec
import pyarrow as pa

from epireel.common.text import printable
from epireel.readers.episode import parse_keys
from epireel.readers.store import Store
from epireel.schema.record import Value

LISTING = "episodes.js"
_NEEDED = ("id", "source", "task", "outcome", "frames", "bad_frames", "fps", "keys", "record", "excluded", "fields")
_EXACT_IN_A_SCRIPT = 1 << 53


def title_of(store: Store) -> str:
    """Pages get handed on, so they leave out the folders above the store."""
    return " + ".join(PurePosixPath(each.storage.name).name or "store" for each in store.by_store())


def without_paths(text: str, store: Store) -> str:
    for name in sorted((each.storage.name for each in store.by_store()), key=len, reverse=True):
        text = text.replace(printable(name), PurePosixPath(name).name)
    return text


def page_name(record_path: str) -> str:
    """It is the record's key, which stays when the episode is edited."""
    return record_path.rpartition("/")[2].partition(".")[0]


def listing_script(catalog: pa.Table, versions: Mapping[str, str], failed: Collection[str]) -> bytes:
    """`versions` go into the addresses of the episodes' pages, so that a browser keeps no old one."""
    columns = [catalog[name].cast(pa.string()) if name in ("keys", "fields") else catalog[name] for name in _NEEDED]
    rows = (dict(zip(_NEEDED, row, strict=True)) for row in zip(*(each.to_pylist() for each in columns), strict=True))
    entries = [_entry(row) | {"version": versions.get(row["id"], ""), "damaged": row["id"] in failed} for row in rows]
    # In ASCII, since a plain server does not name the encoding.
    return f"window.listedEpisodes = {json.dumps(entries, separators=(',', ':'))};\n".encode()


def _entry(row: dict[str, Any]) -> dict[str, Any]:
    seconds = row["frames"] / row["fps"]
    return {
        **{name: printable(row[name] or "none") for name in ("id", "source", "task", "outcome")},
        "page": page_name(row["record"]),
        "rows": row["frames"],
        "seconds": round(seconds, 3),
        "length": duration(seconds),
        "bad": row["bad_frames"] / row["frames"],
        "share": share(row["bad_frames"], row["frames"]),
        "hasCamera": _has_camera(row["keys"]),
        "excluded": row["excluded"],
        "fields": fields_of(row),
    }


@lru_cache(256)
def _has_camera(keys: str) -> bool:
    return any(key.is_picture for key in parse_keys(keys).values())


def fields_of(row: Mapping[str, Any]) -> dict[str, Value]:
    """The user's own, fit to show."""
    return {printable(name): _shown(value) for name, value in msgspec.json.decode(row["fields"]).items()}


def _shown(value: Value) -> Value:
    if isinstance(value, bool):
        return str(value).lower()
    return printable(str(value)) if isinstance(value, str) or abs(value) > _EXACT_IN_A_SCRIPT else value


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60:,} h {minutes % 60} min"


def share(part: int, whole: int) -> str:
    """One bad row in a long episode must not read as none."""
    if not part:
        return "0%"
    return f"{part / whole:.1%}" if part / whole >= 0.001 else "<0.1%"
