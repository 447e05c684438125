"""`episodes.js`: the list of episodes with their open findings, and the catalog's columns for the list's filter."""

import json
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from epireel.checks.known import Known, Standing, duplicate_sets, findings_stamp, known_by_episode
from epireel.common.text import printable
from epireel.pages.overview import duration, fields_of, page_name, share
from epireel.readers.episode import parse_keys
from epireel.readers.store import Store
from epireel.schema.catalog import STORE, as_text
from epireel.schema.conditions import scalar_fields
from epireel.schema.migrations.records import names_of_space

LISTING = "episodes.js"

_SHOWN = ("id", "source", "task", "outcome", "frames", "bad_frames", "fps", "keys", "record", "excluded", "fields")
_UNLISTED = ("record", "arrays", "table", "stamp", "fingerprint", "content_digest", "content_sketch", STORE)
"""Files and checksums, which would double the list's size, and the path of a store."""
_UNCHECKED = Known(Standing.UNCHECKED, [])
_as_json = json.JSONEncoder(separators=(",", ":")).encode  # in ASCII, since a plain server does not name the encoding


def listing_script(
    catalog: pa.Table, versions: Mapping[str, str], failed: Collection[str], known: Mapping[str, Known]
) -> bytes:
    """`versions` go into the addresses of the episodes' pages, so that a browser does not show a cached old page."""
    return _script(catalog, _entries(catalog, versions, failed, known))


class LiveListing:
    """For a store that changes. After an edit it looks only at the episodes that changed, and at duplicates.

    Otherwise each edit would read the record of every episode that was shifted or has a dismissal.
    """

    def __init__(self) -> None:
        self._lock, self._script = threading.Lock(), b""
        self._store: Store | None = None
        self._stamp: object = None
        self._lasting: dict[tuple[str, str], str] = {}
        """Entries, by their record and arrays."""

    def script(self, store: Store) -> bytes:
        with self._lock:
            stamp = findings_stamp(store.opened.members[0])  # a check changes it, and leaves the catalog
            if store is not self._store or stamp != self._stamp:
                self._update(store, self._lasting if stamp == self._stamp else {})
                self._store, self._stamp = store, stamp
            return self._script

    def _update(self, store: Store, earlier: dict[tuple[str, str], str]) -> None:
        ids, records, arrays = (store.catalog[name].to_pylist() for name in ("id", "record", "arrays"))
        alike = {episode.id for each in duplicate_sets(store) for episode in each.episodes}  # others' labels count
        keys = dict(zip(ids, zip(records, arrays, strict=True), strict=True))
        entries = {name: "" if name in alike else earlier.get(key, "") for name, key in keys.items()}
        changed = store.where(np.array([not entry for entry in entries.values()], bool))
        fresh = _entries(changed.catalog, {}, (), known_by_episode(changed))
        entries.update(zip(changed.catalog["id"].to_pylist(), fresh, strict=True))
        self._script = _script(store.catalog, entries.values())
        self._lasting = {keys[name]: entry for name, entry in entries.items() if name not in alike}


def _script(catalog: pa.Table, entries: Iterable[str]) -> bytes:
    names = (name for name in scalar_fields(catalog) if name in catalog.column_names)
    columns = [{"name": name} | ({} if name in _UNLISTED else _column(name, catalog[name])) for name in names]
    return f"window.listedEpisodes = [{','.join(entries)}];\nwindow.listedColumns = {_as_json(columns)};\n".encode()


def _entries(
    catalog: pa.Table, versions: Mapping[str, str], failed: Collection[str], known: Mapping[str, Known]
) -> Iterator[str]:
    for values in zip(*(_values(catalog[name]) for name in _SHOWN), strict=True):
        row = dict(zip(_SHOWN, values, strict=True))
        name = row["id"]
        yield _as_json(_entry(row, known.get(name, _UNCHECKED), versions.get(name, ""), name in failed))


def _values(column: pa.ChunkedArray) -> list[Any]:
    """A text that many episodes share is made once."""
    if not pa.types.is_dictionary(column.type):
        return list(column.to_pylist())
    whole = column.combine_chunks()
    texts = whole.dictionary.to_pylist()
    return [texts[number] for number in whole.indices.to_numpy().tolist()]


def _entry(row: dict[str, Any], known: Known, version: str, is_damaged: bool) -> dict[str, Any]:
    seconds, findings, spoiling = row["frames"] / row["fps"], dict[str, int](), dict[str, int]()
    for each in known.findings:
        findings[each.check] = findings.get(each.check, 0) + 1
        if each.spoils:
            spoiling[each.check] = spoiling.get(each.check, 0) + 1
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
        "version": version,
        "damaged": is_damaged,
        "findings": findings,
        "spoiling": spoiling,
        "spoiled": sum(spoiling.values()),
        "standing": known.standing,
    }


def _column(name: str, column: pa.ChunkedArray) -> dict[str, Any]:
    """Its distinct values as `--where` spells them, and which of them each episode has. conditions.js reads it."""
    encoded = column.combine_chunks().dictionary_encode(null_encoding="encode")
    texts = [None if value is None else as_text(value) for value in encoded.dictionary.to_pylist()]
    kinds = {"integer": pa.types.is_integer, "float": pa.types.is_floating, "boolean": pa.types.is_boolean}
    renamed = map(names_of_space, texts) if name.endswith("_space") else ()
    return {
        "kind": next((kind for kind, is_kind in kinds.items() if is_kind(column.type)), "text"),
        "texts": texts,
        "codes": encoded.indices.to_numpy().tolist() if len(texts) > 1 else [],
        "synonyms": [names for names in renamed if len(names) > 1],
    }


@lru_cache(256)
def _has_camera(keys: str) -> bool:
    return any(key.is_picture for key in parse_keys(keys).values())
