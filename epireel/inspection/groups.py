"""Recordings, grouped by shape: their robot, keys, element names, rate and scale.

Recordings of one dataset with the same file names are taken to be alike, and only a few of them are read. If those
differ, all are read. No picture is decoded, and no file is hashed.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from epireel.converters.formats.parts import clearing_remembered
from epireel.converters.mapping.keys import Keys
from epireel.converters.pipeline.discovery import Discovery, FoundRecording
from epireel.converters.pipeline.fingerprint import on_disk
from epireel.converters.pipeline.job import draft_of
from epireel.schema import catalog, layout
from epireel.schema.errors import EpireelError
from epireel.schema.spans import Array
from epireel.schema.times import usual_step

_READ_OF_A_KIND, _MOST_READ = 3, 48
_SAME_RATE = 1.06
"""As for an export."""
OTHER_SCALE = 10
_STAND_IN_FPS = 30.0


@dataclass(frozen=True)
class KeyFacts:
    kind: str
    """That of a stream, or "numbers", "text" or "other"."""
    shape: tuple[int, ...]
    rate: float | None
    original: str | None
    """The source's own name, if that is another."""
    names: tuple[str, ...] = ()
    units: tuple[str, ...] = ()
    low: Array = field(default_factory=lambda: np.zeros(0))
    high: Array = field(default_factory=lambda: np.zeros(0))
    """For each element. NaN if it has no valid value."""

    @property
    def sizes(self) -> dict[str, float]:
        """How far from 0 each element gets."""
        return dict(zip(self.names, np.nan_to_num(np.fmax(-self.low, self.high)).tolist(), strict=True))

    def times_larger_than(self, other: Self) -> float:
        """Over the elements of the same names, or else 1."""
        theirs = other.sizes
        ratios = [size / theirs[name] for name, size in self.sizes.items() if size and theirs.get(name)]
        return float(np.median(ratios)) if ratios else 1.0


@dataclass
class Group:
    recordings: list[FoundRecording]
    read: int
    columns: dict[str, str | None]
    """Its values in the catalog's columns that all of its recordings share."""
    fps: float | None
    """None if its source has no clock."""
    streams: dict[str, KeyFacts]
    keys: dict[str, KeyFacts]

    @property
    def datasets(self) -> list[str]:
        return list(dict.fromkeys(catalog.dataset_of(found.id, found.source) for found in self.recordings))

    def is_like(self, other: Self, by_scale: bool) -> bool:
        if self._shape != other._shape or not is_same_rate(self.fps, other.fps):
            return False
        ratios = [
            self.keys[name].times_larger_than(other.keys[name]) for name in self.keys.keys() & {"state", "action"}
        ]
        return not by_scale or all(1 / OTHER_SCALE < ratio < OTHER_SCALE for ratio in ratios)

    @property
    def _shape(self) -> object:
        keys = {name: (key.kind, key.shape, key.names) for name, key in (self.streams | self.keys).items()}
        return self.columns["source"], self.columns["embodiment"], keys

    def add(self, other: Self) -> None:
        self.recordings, self.read = self.recordings + other.recordings, self.read + other.read
        self.columns = {name: value for name, value in self.columns.items() if other.columns.get(name, "") == value}
        for name, key in other.keys.items():
            own = self.keys[name]
            self.keys[name] = replace(own, low=np.fmin(own.low, key.low), high=np.fmax(own.high, key.high))


def is_same_rate(one: float | None, other: float | None) -> bool:
    return one == other or bool(one and other and 1 / _SAME_RATE < one / other < _SAME_RATE)


def groups_of(discovery: Discovery, options: Mapping[str, Any], recorded_fps: float | None) -> list[Group]:
    """A recording that cannot be read goes into the discovery's failures."""
    kinds, groups = defaultdict[Hashable, list[FoundRecording]](list), list[Group]()

    def each_read(recordings: list[FoundRecording]) -> Iterator[Group]:
        for found in recordings:
            try:
                yield _read(found, options, recorded_fps)
            except Exception as error:  # as in `convert`, one recording must not stop the rest
                discovery.failures[found.id] = str(error) if isinstance(error, EpireelError) else repr(error)

    with clearing_remembered():
        for found in discovery.recordings:
            try:
                kinds[_kind_of(found, options)].append(found)
            except EpireelError as error:
                discovery.failures[found.id] = str(error)
        count = _READ_OF_A_KIND if _READ_OF_A_KIND * len(kinds) <= _MOST_READ else 1
        for alike in kinds.values():
            places = set(np.linspace(0, len(alike) - 1, count, dtype=int).tolist())
            others = [found for place, found in enumerate(alike) if place not in places]
            own = _joined([], each_read([alike[place] for place in sorted(places)]), by_scale=False)
            if len(own) == 1:
                own[0].recordings += others
            else:
                own = _joined(own, each_read(others), by_scale=False)
            groups = _joined(groups, iter(own), by_scale=True)
    return groups


def _joined(groups: list[Group], more: Iterator[Group], by_scale: bool) -> list[Group]:
    """Within a dataset the scale does not count, since some episodes may rest."""
    for group in more:
        if alike := next((each for each in groups if each.is_like(group, by_scale)), None):
            alike.add(group)
        else:
            groups.append(group)
    return groups


def _kind_of(found: FoundRecording, options: Mapping[str, Any]) -> Hashable:
    """What is known without reading it."""
    dataset = layout.uncut_id(found.id).rpartition("/")[0]
    if found.from_store:
        record = found.from_store.record
        return dataset, tuple(record.keys.items()), tuple(record.signals), round(record.fps)
    recording = found.prepare(options)
    return dataset, str(found.origin.parent), frozenset(recording.files), frozenset(recording.parts)


def _read(found: FoundRecording, options: Mapping[str, Any], recorded_fps: float | None) -> Group:
    recording = found.from_store.as_it_reads() if found.from_store else found.prepare(options)
    with on_disk(recording, hashes=False) as (paths, _):
        draft = draft_of(recording, paths, found.id, found.defaults(recording), recorded_fps or _STAND_IN_FPS)
    keys, described = Keys(draft), draft.description
    fps = None if draft.needs_a_rate and not recorded_fps else described.fps
    originals = {name: own for name, own in described.original_keys.items() if name != own}
    streams = {}
    for name, stream in draft.streams.items():
        clock = stream.clock and _rate(draft.signals[stream.clock]["timestamp_ns"].drop_null().to_numpy())
        streams[name] = KeyFacts(stream.kind, stream.pictures.coding.shape, clock or fps, originals.get(name))
    facts = {}
    for name, column in keys.columns.items():
        rate, numbers = _rate(column.times) if column.signal else fps, keys.numbers_if_any(name)
        facts[name] = KeyFacts("text" if column.is_text else "other", (), rate, originals.get(name))
        if numbers:
            samples = numbers.samples
            values = np.where(samples.valid & ~samples.is_bad[:, None], samples.values, np.nan)
            low, high = (each.reduce(values, axis=0, initial=np.nan) for each in (np.fmin, np.fmax))
            names, units = tuple(numbers.names), tuple(numbers.units)
            facts[name] = KeyFacts("numbers", (len(names),), rate, originals.get(name), names, units, low, high)
    columns = {"source": described.source, "embodiment": described.embodiment}
    columns |= {"state_space": described.state.space, "action_space": described.action.space}
    return Group([found], 1, columns, fps, streams, facts)


def _rate(times: Array) -> float | None:
    step = usual_step(times) if len(times) > 1 else 0
    return 1e9 / step if step > 0 else None
