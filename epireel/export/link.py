"""meta/epireel-link.json: which rows of which store a link stands for, and whether they are still the same."""

import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from msgspec import Struct

from epireel.common.text import as_lines, counted
from epireel.export.derived import Derived
from epireel.export.features import Form
from epireel.export.rows import Split
from epireel.export.subtasks import Subtasks
from epireel.export.times import Clock
from epireel.readers.conditions import meeting, parse_condition
from epireel.readers.store import Store, open_store
from epireel.schema import catalog, jsontext
from epireel.schema.errors import StoreError, UsageError
from epireel.schema.fields import with_fields
from epireel.schema.record import Row
from epireel.schema.snapshot import NotAStoreError

STORAGE_FORMAT = "epireel"
LINK_FILE = "meta/epireel-link.json"
_VERSION = 1
_CHANGES = {
    "arrays": "was converted again",
    "task": "has another task",
    "outcome": "has another outcome",
    "bad_intervals": "has other bad rows",
    "spans": "has other spans",
    "derived": "has other derived columns",
}
"""The catalog's columns that a link depends on, and what a change in each means."""
_UNEDITED = {"spans": [], "derived": "{}"}
"""What a link saw that does not name them."""
_MOST_NAMED = 5
_WHERE = "--where="


class Segment(Struct, frozen=True):
    """An episode of the dataset."""

    start: Row
    stop: Row
    tasks: list[tuple[Row, Row]]
    """Runs of rows: each one's task index and its length."""


class LinkedEpisode(Struct, frozen=True):
    id: str
    seen: dict[str, Any]
    segments: list[Segment]


class Link(Struct, frozen=True):
    store: str
    relative: str | None
    """The way from the link to the store, which holds when both are moved together."""
    selection: list[str]
    """The flags that chose its episodes."""
    clock: Clock
    columns: dict[str, tuple[str, tuple[int, ...] | None]]
    """By the dataset's key: the store's name, and the shape of a row unless it is not numbers."""
    cameras: dict[str, tuple[str, Form]]
    episodes: list[LinkedEpisode]
    excluded: list[str] = []
    """The selection's other episodes."""
    derived: dict[str, Derived] = {}
    subtasks: Subtasks = Subtasks()
    split: Split = "train"
    version: int = _VERSION


def seen_of(row: dict[str, Any]) -> dict[str, Any]:
    return {column: row[column] for column in _CHANGES}


def read_link(root: Path) -> Link:
    anew = "Make it anew with `epireel export STORE --lerobot DIR --link`"
    try:
        values = jsontext.read_edited(root / LINK_FILE)  # its "store" may be set by hand
        if len(values) != 1:
            raise ValueError(f"it holds {len(values)} JSON values, and a link is one")
        if isinstance(fields := values[0], dict) and fields.get("version", _VERSION) != _VERSION:
            raise StoreError(f"{root} is a link of another release of epireel. {anew}, or upgrade epireel.")
        return msgspec.convert(fields, Link)
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise StoreError(f"{root / LINK_FILE} cannot be read: {error}. {anew}.") from None


def linked_store(link: Link, root: Path) -> Store:
    """The store, if it holds the link's episodes as they were. It may have gained others, and excluded some."""
    store = _find_store(link, root)
    if changes := _changes(link, store):
        more = [f"and {counted(len(changes) - _MOST_NAMED, 'other')}"] if len(changes) > _MOST_NAMED else []
        lines = [f"{store.storage.name} has changed since the link {root} was made:"]
        lines += [f"  {line}" for line in changes[:_MOST_NAMED] + more]
        raise StoreError(as_lines([*lines, "Make the link anew:", f"  {command_for(link, root, store.storage.name)}"]))
    return store


def _find_store(link: Link, root: Path) -> Store:
    """A link that was copied with its store reads that copy."""
    for place in [str((root / link.relative).resolve()), link.store] if link.relative else [link.store]:
        with suppress(NotAStoreError):
            return open_store(place)
    cause = (
        f'The link {root} reads from {link.store}, and no store is there. If it was moved, set "store" in '
        f"{root / LINK_FILE}, or make the link anew:"
    )
    raise StoreError(as_lines([cause, f"  {command_for(link, root, 'NEW_PLACE')}"]))


def _changes(link: Link, store: Store) -> list[str]:
    rows = {row["id"]: row for row in store.catalog.select(["id", "excluded", *_CHANGES]).to_pylist()}
    changes, served = [], []
    for episode in link.episodes:
        if (row := rows.get(episode.id)) is None:
            changes.append(f"{episode.id} is gone")
        elif not row["excluded"]:
            seen = _UNEDITED | episode.seen
            if what := [text for column, text in _CHANGES.items() if row[column] != seen.get(column)]:
                changes.append(f"{episode.id} {' and '.join(what)}")
            elif episode.segments:
                served.append(episode)
    changes += _no_longer_chosen(link, store, served) + _on_the_other_side(link, store, served)
    included = [name for name in link.excluded if name in rows and not rows[name]["excluded"]]
    return changes + [f"{name} is no longer excluded" for name in included]


def _no_longer_chosen(link: Link, store: Store, episodes: list[LinkedEpisode]) -> list[str]:
    flags = [flag for flag in link.selection if flag.startswith(_WHERE)]
    if not flags or not episodes:
        return []
    conditions, ids = [parse_condition(flag.removeprefix(_WHERE)) for flag in flags], [each.id for each in episodes]
    # The fields are typed by these episodes alone, so that a label on another cannot change the answer.
    table = with_fields(store.select(id=ids).catalog.select(catalog.SCHEMA.names))
    for name in {each.column for each in conditions} - set(table.column_names):
        table = table.append_column(name, pa.nulls(len(table), pa.string()))
    try:
        still = set(meeting(Store(store.opened, table), conditions).catalog["id"].to_pylist())
    except UsageError:  # none meets them
        still = set()
    return [f"{name} no longer meets {shlex.join(flags)}" for name in ids if name not in still]


def _on_the_other_side(link: Link, store: Store, episodes: list[LinkedEpisode]) -> list[str]:
    if link.split == "all" or store.catalog["held_out"].null_count == len(store):
        return []
    side, found = store.where(np.ones(len(store), bool), link.split), []
    numbers = {name: number for number, name in enumerate(side.catalog["id"].to_pylist())}
    for episode in episodes:
        withheld = side.withheld_mask(numbers[episode.id])
        if any(withheld[segment.start : segment.stop].any() for segment in episode.segments):
            found.append(f"{episode.id} has rows that are not on the {link.split} side of its source's split")
    return found


def command_for(link: Link, root: Path, store: str) -> str:
    split = [] if link.split == "train" else [f"--split={link.split}"]
    export = ["epireel", "export", store, *link.selection, *split, "--lerobot", str(root), "--link"]
    return f"{shlex.join(['rm', '-r', str(root / 'meta')])} && {shlex.join(export)}"
