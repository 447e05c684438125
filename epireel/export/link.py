"""A link: the meta/ folder of a version 3.0 dataset, whose rows and pictures are read from the store.

meta/epireel-link.json lists the store's rows for each episode of the dataset. `LinkWriter` writes it, `linked_store`
checks it against the store each time it is opened, and `LinkedRows` reads the rows.

A link still opens after episodes were added or excluded, or other episodes were edited. It is refused, with the command
that makes it again, once one of its own episodes has changed. It is also refused while a later check has open findings
that spoil its rows. A link that is already open keeps its rows. A link that was made at a tag reads that version, so
only a removal of one of its episodes ends it.

It gives the values of a full export, with two differences. Where the export would encode frames, the link gives the
store's pixels, or those of its seek copy. And the statistics of pictures come from a sample of the rows. A link has no
side files.
"""

import os
import shlex
import warnings
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from itertools import groupby
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from msgspec import Struct

from epireel.common.text import as_lines, counted
from epireel.export import findings
from epireel.export.cameras import Camera, Declared, Form, ImageWriter
from epireel.export.dataset import ExportedEpisode, Stats, Version3
from epireel.export.features import COMPUTED, MASK_KEYS, Column, Derived, Features
from epireel.export.plan import Plan
from epireel.export.rows import Clock, Segment, times_of
from epireel.export.tasks import Subtasks
from epireel.readers import cache
from epireel.readers.cache import Cache
from epireel.readers.conditions import meeting
from epireel.readers.cursor import Cursor
from epireel.readers.episode import Episode
from epireel.readers.filters import layouts
from epireel.readers.gathering import Request, gather
from epireel.readers.store import LeftOutWarning, Store, open_store
from epireel.readers.training.splits import Split
from epireel.schema import catalog, jsontext
from epireel.schema.catalog import with_fields
from epireel.schema.conditions import parse_condition
from epireel.schema.errors import EpireelError, StoreError, UnknownKeyError, UsageError
from epireel.schema.migrations.saved_files import complete_link
from epireel.schema.record import Row
from epireel.schema.snapshot import NotAStoreError
from epireel.schema.spans import Array
from epireel.schema.video.pixels import millimetres
from epireel.seek_copy import SeekCopy

STORAGE_FORMAT = "epireel"
LINK_FILE = "meta/epireel-link.json"
_VERSION = 1
_CHANGES = {
    "arrays": "was converted again",
    "task": "has a different task",
    "outcome": "has a different outcome",
    "bad_intervals": "has different bad rows",
    "spans": "has different spans",
    "derived": "has different derived columns",
}
"""The catalog's columns that a link depends on, and what a change in each means."""
_MOST_NAMED = 5
_WHERE = "--where="
_CACHE_BYTES = 256 << 20
_NUMBERS = {"float": np.float32, "int": np.int64, "uint": np.int64, "bool": np.bool_}
"""LeRobot makes its tensors from Python numbers, so each kind of number has one dtype."""


class LinkedSegment(Struct, frozen=True):
    """An episode of the dataset."""

    start: Row
    stop: Row
    tasks: list[tuple[Row, Row]]
    """Runs of rows: each one's task index and its length."""


class LinkedEpisode(Struct, frozen=True):
    id: str
    seen: dict[str, Any]
    """Its values in the columns of `_CHANGES` when the link was made."""
    segments: list[LinkedSegment]


class Link(Struct, frozen=True):
    store: str
    relative: str | None
    """The path from the link to the store, which stays right when both are moved together."""
    selection: list[str] | None
    """The flags that chose its episodes. None if a program chose some."""
    clock: Clock
    columns: dict[str, tuple[str, tuple[int, ...] | None]]
    """By the dataset's key: the store's name, and the shape of a row unless it is not numbers."""
    cameras: dict[str, tuple[str, Form]]
    episodes: list[LinkedEpisode]
    excluded: list[str]
    """The episodes of the selection that were excluded."""
    derived: dict[str, Derived]
    subtasks: Subtasks
    split: Split
    version: int = _VERSION
    store_version: str | None = None
    at: str | None = None
    """The tag or the version that it reads. With None, it reads the store as it is when the link is opened."""
    sizes: dict[str, tuple[int, ...]] = {}
    """The shape of each camera whose pictures are scaled in some episodes."""
    seek_copy: str | None = None
    """The folder of the seek copy that its video is read from."""
    ignores_findings: bool = False
    decodes_all: bool = False


class LinkWriter(Version3):
    def __init__(
        self,
        root: Path,
        plan: Plan,
        cleanup: ExitStack,
        out: Path,
        selection: list[str] | None,
        copy: SeekCopy | None,
        ignores_findings: bool,
        decodes_all: bool,
    ) -> None:
        """`out` is where the link will be once it is complete."""
        super().__init__(root, plan, cleanup)
        self._out, self._selection, self._copy = out, selection, copy
        self._ignores_findings, self._decodes_all = ignores_findings, decodes_all
        # Episodes with no usable row are listed too, since a label can give them some.
        self._linked = {
            each.id: LinkedEpisode(each.id, {column: each.row[column] for column in _CHANGES}, [])
            for each in plan.store
        }

    def write_rows(self, exported: ExportedEpisode) -> dict[str, Any]:
        segment = exported.segment
        tasks = [(index, len(list(run))) for index, run in groupby(segment.task_indexes.tolist())]
        self._linked[segment.episode.id].segments.append(LinkedSegment(segment.start, segment.stop, tasks))
        return {}

    def write_meta(self, info: dict[str, Any], stats: dict[str, Stats]) -> None:
        super().write_meta(info | {"storage_format": STORAGE_FORMAT}, stats)
        plan, storage, features = self.plan, self.plan.store.storage, self.plan.features
        self._link = Link(
            store=storage.name,
            relative=None if storage.remote else os.path.relpath(os.path.realpath(storage.name), self._out.resolve()),
            selection=self._selection,
            clock=plan.clock,
            columns={key: (column.name, column.shape) for key, column in features.columns.items()},
            cameras={key: (camera.name, camera.form) for key, camera in features.cameras.items()},
            episodes=list(self._linked.values()),
            excluded=plan.excluded,
            derived=features.derived,
            subtasks=features.subtasks,
            split=plan.split,
            store_version=plan.store.version,
            at=plan.store.opened.members[0].at,
            sizes={
                key: camera.key.shape
                for key, camera in features.cameras.items()
                if any(
                    keys.get(camera.name, camera.key).shape != camera.key.shape
                    for keys in layouts(plan.store.catalog)[0]
                )
            },
            seek_copy=str(self._copy.folder) if self._copy else None,
            ignores_findings=self._ignores_findings,
            decodes_all=self._decodes_all,
        )
        self.write_json(LINK_FILE, msgspec.to_builtins(self._link))

    def finish(self) -> list[str]:
        notices, store = super().finish(), self.plan.store
        if self._copy:
            _complete(self._copy, self._link, store, self.plan.runs)
            notices.append(f"Video with long GOPs is read from the seek copy {self._copy.folder}, with some loss.")
        warning = long_gop_warning(self._link, self._out, store, self.plan.runs)
        return notices + ([warning] if warning else [])


def _videos(link: Link) -> set[str]:
    return {name for name, form in link.cameras.values() if form is Form.VIDEO}


def _complete(copy: SeekCopy, link: Link, store: Store, numbers: Collection[int]) -> None:
    episodes, videos = map(store.episode, sorted(numbers)), _videos(link)
    copy.complete((episode, videos & episode.key_info.keys()) for episode in episodes)


def long_gop_warning(link: Link, root: Path, store: Store, numbers: Collection[int]) -> str | None:
    """A warning if the link reads long GOPs in these episodes. The catalog lists keyframes only for those."""
    streams = set() if link.seek_copy else _videos(link)
    lengths = [
        np.diff([*each["rows"], row["frames"]]).max()
        for row in store.catalog.select(["frames", "keyframes"]).take(sorted(numbers)).to_pylist()
        for each in row["keyframes"]
        if each["stream"] in streams
    ]
    if not lengths:
        return None
    command = _command_for(msgspec.structs.replace(link, seek_copy=f"{root}-seek"), root, store.storage.name)
    return (
        f"The store's video has up to {max(lengths):,} rows between keyframes. LeRobot reads rows at random, so "
        f"training will be slow. To read a seek copy instead, which has some loss, make the link again: {command}"
    )


def read_link(root: Path) -> Link:
    advice = "Make it again with `epireel export STORE --lerobot DIR --link`"
    try:
        values = jsontext.read_lenient(root / LINK_FILE)  # its "store" may be set by hand
        if len(values) != 1:
            raise ValueError(f"it holds {len(values)} JSON values, but must hold one")
        if isinstance(fields := values[0], dict) and fields.get("version", _VERSION) != _VERSION:
            raise StoreError(f"{root} was made by another release of epireel. {advice}, or upgrade epireel.")
        return msgspec.convert(complete_link(fields), Link)
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise StoreError(f"{root / LINK_FILE} cannot be read: {error}. {advice}.") from None


def linked_store(link: Link, root: Path) -> Store:
    """The link's store. Raises StoreError if the link's episodes have changed in it."""
    store = _find_store(link, root)
    if changes := _changes(link, store):
        more = [f"and {counted(len(changes) - _MOST_NAMED, 'other')}"] if len(changes) > _MOST_NAMED else []
        lines = [f"{store.storage.name} has changed since the link {root} was made:"]
        lines += [f"  {line}" for line in changes[:_MOST_NAMED] + more]
        raise StoreError(
            as_lines([*lines, "Make the link again:", f"  {_command_for(link, root, store.storage.name)}"])
        )
    if link.at is None and not link.ignores_findings:
        _require_no_open_findings(link, root, store)
    return store


def _require_no_open_findings(link: Link, root: Path, store: Store) -> None:
    runs = {each.id: [(part.start, part.stop) for part in each.segments] for each in link.episodes}
    served = [each for each in findings.open_findings(store) if not each.episode.row["excluded"]]
    if found := findings.in_rows(served, runs):
        again = _command_for(link, root, store.storage.name)
        last = f"Unless you dismiss them all, make the link again, with --ignore-findings to keep those rows: {again}"
        raise StoreError(findings.refusal(found, f"The link {root} has", last))


def _find_store(link: Link, root: Path) -> Store:
    """A link that was copied with its store reads that copy."""
    for place in [str((root / link.relative).resolve()), link.store] if link.relative else [link.store]:
        with suppress(NotAStoreError):
            return open_store(place) if link.at is None else _at_its_version(link, root, place)
    cause = (
        f'The link {root} reads from {link.store}, but there is no store there. If it was moved, set "store" in '
        f"{root / LINK_FILE}, or make the link again:"
    )
    raise StoreError(as_lines([cause, f"  {_command_for(link, root, 'NEW_PLACE')}"]))


def _at_its_version(link: Link, root: Path, place: str) -> Store:
    """The tag is the quick way there. If it was moved or deleted, the version may still be whole."""
    with warnings.catch_warnings(action="ignore", category=LeftOutWarning):  # `_changes` names those that matter
        with suppress(UnknownKeyError):
            if (store := open_store(place, link.at)).version == link.store_version:
                return store
        try:
            return open_store(place, link.store_version)
        except NotAStoreError:
            raise
        except EpireelError as error:
            raise StoreError(f"The link {root} was made at {link.at}, which no longer leads there. {error}") from None


def _changes(link: Link, store: Store) -> list[str]:
    rows = {row["id"]: row for row in store.catalog.select(["id", "excluded", *_CHANGES]).to_pylist()}
    changes, served = [], []
    for episode in link.episodes:
        if (row := rows.get(episode.id)) is None:
            changes.append(f"{episode.id} is no longer in the store")
        elif not row["excluded"]:
            if what := [text for column, text in _CHANGES.items() if row[column] != episode.seen.get(column)]:
                changes.append(f"{episode.id} {' and '.join(what)}")
            elif episode.segments:
                served.append(episode)
    changes += _no_longer_chosen(link, store, served) + _on_other_side(link, store, served)
    included = [name for name in link.excluded if name in rows and not rows[name]["excluded"]]
    return changes + [f"{name} is no longer excluded" for name in included]


def _no_longer_chosen(link: Link, store: Store, episodes: list[LinkedEpisode]) -> list[str]:
    flags = [flag for flag in link.selection or () if flag.startswith(_WHERE)]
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


def _on_other_side(link: Link, store: Store, episodes: list[LinkedEpisode]) -> list[str]:
    if link.split == "all" or store.catalog["held_out"].null_count == len(store):
        return []
    side, found = store.where(np.ones(len(store), bool), link.split), []
    numbers = {name: number for number, name in enumerate(side.catalog["id"].to_pylist())}
    for episode in episodes:
        withheld = side.other_split_mask(numbers[episode.id])
        if any(withheld[segment.start : segment.stop].any() for segment in episode.segments):
            found.append(f"{episode.id} has rows that are not on the {link.split} side of its source's split")
    return found


def _command_for(link: Link, root: Path, store: str) -> str:
    remove = shlex.join(["rm", "-r", str(root / "meta")])
    if link.selection is None:
        more = f", and seek_copy={link.seek_copy!r}" if link.seek_copy else ""
        return f"{remove}  # and then call epireel.export with the same selection{more}"
    split = [] if link.split == "train" else [f"--split={link.split}"]
    at = [] if link.at is None else [f"--at={link.at}"]
    export = ["epireel", "export", store, *link.selection, *split, *at, "--lerobot", str(root), "--link"]
    export += [f"--seek-copy={link.seek_copy}"] if link.seek_copy else []
    export += ["--ignore-findings"] if link.ignores_findings else []
    export += ["--decode-all"] if link.decodes_all else []
    return f"{remove} && {shlex.join(export)}"


class LinkedRows:
    """Reads the rows of a link. An `episode` is a number in the dataset, and its rows count from its start."""

    def __init__(self, root: Path, features: Mapping[str, Declared], lengths: list[int]) -> None:
        """`features` comes from meta/info.json, and `lengths` from meta/episodes."""
        self.link, self._declared, self._root = read_link(root), features, root
        self.store = linked_store(self.link, root)
        numbers = {name: number for number, name in enumerate(self.store.catalog["id"].to_pylist())}
        self.numbers = [numbers[episode.id] for episode in self.link.episodes for _ in episode.segments]
        """Each episode's number in the store."""
        self._segments = [segment for episode in self.link.episodes for segment in episode.segments]
        if [segment.stop - segment.start for segment in self._segments] != lengths:
            raise StoreError(f"{root / LINK_FILE} does not match meta/episodes. Make the link again.")
        self.bounds = np.cumsum([0, *lengths])
        self._cache, self._stand_ins = Cache(_CACHE_BYTES), dict[str, SeekCopy]()
        if self.link.seek_copy:
            _complete(copy := SeekCopy(self.link.seek_copy), self.link, self.store, set(self.numbers))
            self._stand_ins = dict.fromkeys(_videos(self.link), copy)
        columns = {
            key: Column(name, {}, shape, is_mask=MASK_KEYS.get(key) == name)
            for key, (name, shape) in self.link.columns.items()
        }
        # A link that was made before a computed feature was added does not declare it, or has a column of that name.
        computed = {key: features[key] for key in COMPUTED if key in features and key not in columns}
        self._features = Features(computed, columns, self.link.derived, self.link.subtasks)

    def included(self, episodes: Sequence[int]) -> tuple[list[int], str | None]:
        """These episodes without those that were excluded after the link was made, and a warning if there are any."""
        is_excluded = self.store.catalog["excluded"].to_numpy()
        kept = [episode for episode in episodes if not is_excluded[self.numbers[episode]]]
        if len(kept) == len(episodes):
            return kept, None
        command = _command_for(self.link, self._root, self.store.storage.name)
        if not kept:
            cause = (
                f"All requested episodes of the link {self._root} were excluded after it was made. Include some "
                "with `epireel label --include`, or make the link again:"
            )
            raise StoreError(as_lines([cause, f"  {command}"]))
        count = len({self.numbers[episode] for episode in episodes} - {self.numbers[episode] for episode in kept})
        return kept, (
            f"The link {self._root} leaves out {counted(count, 'episode')} of the store, excluded after it was made. "
            f"Its statistics still include them, until you make it again: {command}"
        )

    def values(self, episode: int) -> dict[str, Array]:
        """The values of all but the cameras. They are cached, so do not change them."""
        return self._cache.get(
            episode, lambda: self._values(episode), lambda values: sum(each.nbytes + 200 for each in values.values())
        )

    def _values(self, episode: int) -> dict[str, Array]:
        stored, linked = self._stored(episode), self._segments[episode]
        seconds = times_of(stored, linked.start, linked.stop, self.link.clock).seconds
        task_indexes = np.repeat(*np.array(linked.tasks).T)
        segment = Segment(stored, linked.start, linked.stop, episode, int(self.bounds[episode]), seconds, task_indexes)
        return {key: _as_declared(column, self._declared[key]) for key, column in self._features.numpy(segment).items()}

    def pixels(self, episode: int, key: str, requests: list[list[int]]) -> list[Array]:
        """An array of pictures for each request. Requests that are sorted by row share their decoding."""
        stored, name, start = self._stored(episode), self.link.cameras[key][0], self._segments[episode].start
        shape, dtype = self.link.sizes.get(key, stored.key_info[name].shape), stored.key_info[name].dtype
        pictures = [cache.for_samples.empty((len(rows), *shape), dtype) for rows in requests]
        request = Request(stored, name, [[start + row for row in rows] for rows in requests], pictures)
        gather([request], is_batch=len(requests) > 1, stand_in=self._stand_ins.get(name))
        return pictures

    def depth_codes(self, episode: int, key: str, rows: list[int]) -> Array:
        """The codes of a depth video, which LeRobot converts to metres without rounding to millimetres."""
        stored, name, start = self._stored(episode), self.link.cameras[key][0], self._segments[episode].start
        coding, wanted = msgspec.structs.replace(stored.chunk_index(name, 0).coding, depth_table=b""), sorted(set(rows))
        with closing(Cursor(stored, name, [[start + row for row in wanted]])) as cursor:
            codes = {row: millimetres(cursor.picture(start + row), coding).copy() for row in wanted}
        return np.stack([codes[row] for row in rows])

    def image_files(self, episode: int, key: str, rows: list[int]) -> list[bytes]:
        """The files of an image feature. Empty if the store has only its pixels."""
        stored, (name, form), start = self._stored(episode), self.link.cameras[key], self._segments[episode].start

        def opened() -> ImageWriter:
            return ImageWriter(stored, Camera(name, stored.key_info[name], {}, form))

        if form is Form.ORIGINAL_IMAGES:  # they are in one file, which is read whole
            images = self._cache.get((stored.id, key), opened, lambda each: int(each.originals.nbytes))
        else:
            images = opened()
        return [file for row in rows for file in images.stored_files(start + row, start + row + 1)]

    def _stored(self, episode: int) -> Episode:
        return self.store.episode(self.numbers[episode])


def _as_declared(column: Array, declared: Declared) -> Array:
    kind: Any = _NUMBERS.get(str(declared.get("dtype")).rstrip("0123456789"))
    if kind is None or column.dtype == object:
        return column
    has_gaps = column.dtype.kind == "f" and np.isnan(column).any()
    return column.astype(np.float32 if has_gaps else kind)
