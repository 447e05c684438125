"""meta/epireel-link.json: which rows of which store a link stands for, and whether they are still the same."""

import shlex
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from msgspec import Struct

from epireel.common.text import as_lines, counted
from epireel.export.columns import Clock, counters_of, task_annotations, times_of
from epireel.export.features import Camera, Declared, Form
from epireel.export.origin import Derived
from epireel.export.rows import Split
from epireel.export.tasks import Subtasks
from epireel.export.videos import StreamImages
from epireel.readers import cache
from epireel.readers.cache import Cache
from epireel.readers.conditions import meeting, parse_condition
from epireel.readers.cursor import Cursor
from epireel.readers.episode import Episode
from epireel.readers.store import Store, open_store
from epireel.schema import catalog, jsontext
from epireel.schema.catalog import with_fields
from epireel.schema.errors import StoreError, UsageError
from epireel.schema.record import Row
from epireel.schema.snapshot import NotAStoreError
from epireel.schema.spans import Array
from epireel.schema.video.pixels import millimetres

# MERGED from link.py: meta/epireel-link.json: which rows of which store a link stands for, and whether they are still
# the same.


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


# MERGED from linked_rows.py: What a link stands for: the values and pictures that a full export would hold, read from
# the store.


_CACHE_BYTES = 256 << 20
_NUMBERS = {"float": np.float32, "int": np.int64, "uint": np.int64, "bool": np.bool_}
"""LeRobot makes its tensors from Python's numbers, so each kind has one width."""


class LinkedRows:
    """Episodes are the dataset's, and rows count from their start."""

    def __init__(self, root: Path, features: Mapping[str, Declared], lengths: list[int]) -> None:
        """`features` and `lengths` are as the rest of meta/ gives them."""
        self.link, self._features, self._root = read_link(root), features, root
        self.store = linked_store(self.link, root)
        numbers = {name: number for number, name in enumerate(self.store.catalog["id"].to_pylist())}
        self.numbers = [numbers[episode.id] for episode in self.link.episodes for _ in episode.segments]
        """Each episode's number in the store."""
        self._segments = [segment for episode in self.link.episodes for segment in episode.segments]
        if [segment.stop - segment.start for segment in self._segments] != lengths:
            raise StoreError(f"{root / LINK_FILE} does not fit the list of episodes beside it. Make the link anew.")
        self.bounds = np.cumsum([0, *lengths])
        self._cache = Cache(_CACHE_BYTES)

    def included(self, episodes: Sequence[int]) -> tuple[list[int], str | None]:
        """These less the ones that were excluded after the link was made, and a warning if there are such."""
        is_excluded = self.store.catalog["excluded"].to_numpy()
        kept = [episode for episode in episodes if not is_excluded[self.numbers[episode]]]
        if len(kept) == len(episodes):
            return kept, None
        anew = command_for(self.link, self._root, self.store.storage.name)
        if not kept:
            cause = (
                f"Every episode that was asked of the link {self._root} has been excluded since it was made. Take some "
                "back with `epireel label --include`, or make the link anew:"
            )
            raise StoreError(as_lines([cause, f"  {anew}"]))
        count = len({self.numbers[episode] for episode in episodes} - {self.numbers[episode] for episode in kept})
        return kept, (
            f"The link {self._root} leaves out {counted(count, 'episode')} of the store, excluded since it was made. "
            f"Its statistics still count them, until you make it anew: {anew}"
        )

    def values(self, episode: int) -> dict[str, Array]:
        """All but the pictures. What is not numbers is in an array of objects. Not to be changed."""
        return self._cache.get(
            episode, lambda: self._values(episode), lambda values: sum(each.nbytes + 200 for each in values.values())
        )

    def _values(self, episode: int) -> dict[str, Array]:
        data, segment = self._data(episode), self._segments[episode]
        rows, values = slice(segment.start, segment.stop), {}
        for key, (name, shape) in self.link.columns.items():
            if shape is None:
                values[key] = np.fromiter(data.table[name][rows].to_pylist(), object)
            else:
                values[key] = data.column(name)[rows].reshape(segment.stop - segment.start, *shape)
        tasks = np.repeat(*np.array(segment.tasks).T)
        times = times_of(data, segment.start, segment.stop, self.link.clock)
        values |= dict.fromkeys(task_annotations(data, values), tasks)
        values |= {key: each.numbers(data, segment.start, segment.stop) for key, each in self.link.derived.items()}
        values |= self.link.subtasks.objects(data, segment.start, times.seconds)
        values |= counters_of(data, segment.start, times, tasks, episode, int(self.bounds[episode]))
        return {key: _as_declared(column, self._features[key]) for key, column in values.items()}

    def pixels(self, episode: int, key: str, requests: list[list[int]]) -> list[Array]:
        """An array of pictures for each request. Requests in the order of their rows share their decoding."""
        data, name, start = self._data(episode), self.link.cameras[key][0], self._segments[episode].start
        shape, dtype = data.key_info[name].shape, data.key_info[name].dtype
        pictures = [cache.for_samples.empty((len(rows), *shape), dtype) for rows in requests]
        with closing(Cursor(data, name, [[start + row for row in rows] for rows in requests])) as cursor:
            for out in pictures:
                cursor.fill(out)
        return pictures

    def depth_codes(self, episode: int, key: str, rows: list[int]) -> Array:
        """Of depth video, which LeRobot turns into metres without rounding to millimetres."""
        data, name, start = self._data(episode), self.link.cameras[key][0], self._segments[episode].start
        coding, wanted = msgspec.structs.replace(data.index(name, 0).coding, depth_table=b""), sorted(set(rows))
        with closing(Cursor(data, name, [[start + row for row in wanted]])) as cursor:
            codes = {row: millimetres(cursor.picture(start + row), coding).copy() for row in wanted}
        return np.stack([codes[row] for row in rows])

    def image_files(self, episode: int, key: str, rows: list[int]) -> list[bytes]:
        """Of an image feature. Empty where the store has only its pixels."""
        data, (name, form), start = self._data(episode), self.link.cameras[key], self._segments[episode].start

        def opened() -> StreamImages:
            return StreamImages(data, Camera(name, data.key_info[name], {}, form))

        if form is Form.ORIGINAL_IMAGES:  # they lie in one file, which is read whole
            images = self._cache.get((data.id, key), opened, lambda each: int(each.originals.nbytes))
        else:
            images = opened()
        return [file for row in rows for file in images.copied(start + row, start + row + 1)]

    def _data(self, episode: int) -> Episode:
        return self.store.episode(self.numbers[episode])


def _as_declared(column: Array, declared: Declared) -> Array:
    kind: Any = _NUMBERS.get(str(declared.get("dtype")).rstrip("0123456789"))
    if kind is None or column.dtype == object:
        return column
    has_gaps = column.dtype.kind == "f" and np.isnan(column).any()
    return column.astype(np.float32 if has_gaps else kind)
