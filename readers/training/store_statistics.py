"""`Store.stats`: exact statistics of a key over a selection's good rows and valid values.

They can also be of chunks: a column at offsets from each row, perhaps relative to another column at that row.
"""

import fnmatch
import math
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from epireel.readers.episode import Episode
from epireel.readers.filters import equal_to, has_key, layouts, warn_of_mixed_rates
from epireel.readers.store import Dims, Store
from epireel.readers.stream import each_frame
from epireel.readers.training.pooling import names_in_source, require_poolable, valid_values
from epireel.readers.training.statistics import (
    STATISTICS,
    Statistics,
    add_to_histograms,
    blow_up_warning,
    of_histograms,
    of_pieces,
    of_values,
)
from epireel.readers.windows.rows import Offsets
from epireel.readers.windows.spec import FIELD, ClashError, Layouts, Output, WindowSpec, with_offsets
from epireel.readers.windows.windows import Windows
from epireel.schema.conditions import require_field
from epireel.schema.errors import UnknownKeyError, UsageError, suggest, whole_number
from epireel.schema.record import Key, Vector
from epireel.schema.spaces import are_placeholders
from epireel.schema.spans import Array

_ROLE = re.compile(r"^(next|target|action|state)[_.]")
_ROTATION = re.compile(r"quat|rot_?6d|(^|[_.])(q[wxyz]|r[0-2][0-2])$", re.IGNORECASE)
_DIMS_ADVICE = "Name the elements that are relative in dims=[...], or pair them yourself with dims={action's: state's}."


@dataclass(frozen=True)
class Chunk:
    """The arguments of `Store.stats` that ask for chunks, checked."""

    output: Output
    is_pooled: bool
    relative_to: str | None
    dims: Dims

    @classmethod
    def checked(
        cls,
        name: str,
        offsets: Iterable[int] | None,
        seconds: Iterable[float] | None,
        pooled: bool,
        relative_to: str | None,
        dims: Dims,
    ) -> "Chunk | None":
        """None for plain statistics."""
        if not isinstance(relative_to, str | None) or (dims is not None and relative_to is None):
            raise UsageError('relative_to must name a column, such as "state". dims needs relative_to.')
        output, dims = Output(name, (name,)), list(dims) if isinstance(dims, Iterator) else dims
        if offsets is None and seconds is None:
            return None if relative_to is None else cls(replace(output, offsets=(0,)), True, relative_to, dims)
        return cls(with_offsets(output, offsets, seconds), bool(pooled), relative_to, dims)

    @property
    def counts_rows(self) -> bool:
        return any(self.output.offsets or ())


def statistics_of(store: Store, name: str, by: str | None, sample: int, chunk: Chunk | None = None) -> dict[Any, Any]:
    groups = {None: store}
    if by is not None:
        values = dict.fromkeys(store.catalog[require_field(by, store.catalog)].to_pylist())
        groups = {value: store.where(equal_to(store.catalog, by, value)) for value in values}
    found = {value: Statistics(_of_group(group, name, sample, chunk), store.version) for value, group in groups.items()}
    is_float = any(name in keys and keys[name].dtype.startswith("float") for keys in layouts(store.catalog)[0])
    if is_float and (warning := next(filter(None, (blow_up_warning(name, each) for each in found.values())), None)):
        warnings.warn(warning, stacklevel=3)
    if chunk and chunk.counts_rows:
        for group in groups.values():
            if warn_of_mixed_rates(group.catalog, np.ones(len(group), bool), stacklevel=3):
                break
    return found[None] if by is None else found


def _of_group(store: Store, name: str, sample: int, chunk: Chunk | None) -> dict[str, Any]:
    if not len(store):
        raise UsageError("The selection has no episodes, so it has no statistics.")
    key = _shared_key(store, name)
    if chunk:
        return _of_chunks(store, chunk, key, _shared_key(store, chunk.relative_to) if chunk.relative_to else None)
    if key.is_picture:
        return _of_pictures(store, name, key, whole_number("sample", sample))
    values = np.concatenate([valid_values(episode, name)[store.good_mask(n)] for n, episode in enumerate(store)])
    return of_values(values)


def _shared_key(store: Store, name: str) -> Key:
    try:
        key = Layouts(store.catalog, size=(1, 1)).resolve(Output(name, (name,))).key
    except ClashError as clash:
        raise UsageError(f'{clash.difference} They cannot be pooled: give by="{clash.column}".') from None
    if key.kind == FIELD:
        raise UsageError(f"{name} is a catalog field. Statistics are for streams and numeric columns.")
    if not key.is_picture:
        require_poolable(store, name)
    return key


def _of_pictures(store: Store, name: str, key: Key, sample: int) -> dict[str, Any]:
    counts = np.array([store.good_mask(number).sum() for number in range(len(store))])
    total, firsts = int(counts.sum()), np.cumsum(counts) - counts
    taken = min(sample, total)
    picks = (2 * np.arange(taken) + 1) * total // max(2 * taken, 1)
    episodes = np.searchsorted(firsts + counts, picks, side="right")
    histograms = np.zeros((1, 1 << 16) if key.is_16_bit else (3, 1 << 8), np.int64)
    for number in np.unique(episodes).tolist():
        episode = store.episode(number)
        rows = np.flatnonzero(store.good_mask(number))[picks[episodes == number] - firsts[number]]
        for pixels in each_frame(episode, name, rows.tolist()):
            add_to_histograms(histograms, pixels)
    if key.kind == "depth":
        histograms[0, 0] = 0  # 0 means no measurement
    stats = {
        statistic: values[0] if key.is_16_bit else values for statistic, values in of_histograms(histograms).items()
    }
    return stats | {"sample": {"rows": taken, "of": total, "method": "evenly spaced good rows, every pixel"}}


def _of_chunks(store: Store, chunk: Chunk, key: Key, base: Key | None) -> dict[str, Any]:
    """Over the chunks that `windows(1)` would serve. The column is held once, and one offset of it at a time."""
    output, name = replace(chunk.output, key=key), chunk.output.name
    if key.is_picture or (base and (base.is_picture or len(key.shape) != 1 or len(base.shape) != 1)):
        raise UsageError("offsets and seconds need a numeric column, and relative_to needs two vectors.")
    pairs = _pairs(store, name, chunk.relative_to, chunk.dims) if chunk.relative_to else []
    spec = WindowSpec(
        1, 1, 1, "segment", skip_bad=True, fast_color=False, outputs=(output,), left_out=(), has_named_keys=True
    )
    windows = Windows(store, spec, valid_actions=False)
    places = [(episode, *windows.index.locate(windows.numbers_of(number))[1:]) for number, episode in enumerate(store)]
    dtype = np.float32 if {key.dtype, (base or key).dtype} == {"float32"} else np.float64
    frames = store.catalog["frames"].to_numpy()
    firsts, bounds = np.cumsum(frames) - frames, windows.episode_bounds()
    values, origins = np.empty((math.prod(key.shape), frames.sum()), dtype), np.empty((len(pairs), len(windows)), dtype)
    for number, (episode, starts, _) in enumerate(places):
        values[:, firsts[number] :][:, : episode.frames] = (
            valid_values(episode, name).reshape(episode.frames, len(values)).T
        )
        if chunk.relative_to and pairs:
            others = valid_values(episode, chunk.relative_to)[starts][:, [other for _, other in pairs]]
            origins[:, bounds[number] : bounds[number + 1]] = others.T

    def pieces() -> Iterator[Array]:
        for offset in output.offsets_ns or output.offsets or ():
            one = Offsets(np.array([offset]), output.offsets_ns is not None, offset, offset)
            rows, is_pad = zip(*(one.taken(*place, skip_bad=True) for place in places), strict=True)
            piece = values.take(np.concatenate(rows)[:, 0] + np.repeat(firsts, np.diff(bounds)), axis=1)
            piece[:, np.concatenate(is_pad)[:, 0]] = np.nan
            with np.errstate(over="ignore", invalid="ignore"):
                for (mine, _), origin in zip(pairs, origins, strict=True):
                    piece[mine] -= origin
            yield piece

    if chunk.is_pooled:
        stats = of_pieces(pieces, key.shape)
    else:
        each = [of_values(piece.T.reshape(len(windows), *key.shape)) for piece in pieces()]
        stats = {statistic: np.stack([one[statistic] for one in each]) for statistic in STATISTICS}
    asked = (
        {"seconds": [each / 1e9 for each in output.offsets_ns]}
        if output.offsets_ns
        else {"offsets": list(output.offsets or ())}
    )
    return stats | {"chunk": asked | {"pooled": chunk.is_pooled, "relative_to": chunk.relative_to, "dims": pairs}}


@dataclass(frozen=True)
class _Elements:
    """The elements of a vector."""

    space: str | None
    names: list[str]
    """The names that are used for pairing: the source dataset's own, if it has any."""
    shown: list[str]
    """The names in the record, which may be only numbers within a part, like `arm_0`. `dims` takes either."""
    units: list[str]


def _pairs(store: Store, name: str, base: str, dims: Dims) -> list[list[int]]:
    episode = next((episode for episode in store if has_key(episode.key_info, name)), None)
    if episode is None:
        return []  # there is no action, so nothing counts
    if not has_key(episode.key_info, base):
        raise UsageError(f"{episode.id} has no {base}, so its {name} cannot be made relative.")
    pairs = _paired(own := _elements(episode, name), _elements(episode, base), dims)
    distinct, which = layouts(store.catalog)
    for number, keys in enumerate(distinct):
        for mine, other in pairs if has_key(keys, name) else ():
            if other in (keys[base].absent or ()) and mine not in (keys[name].absent or ()):
                example = store.catalog["id"][int(np.argmax(which == number))]
                raise UsageError(
                    f"{example} has {own.names[mine]} in its {name}, and not in its {base}. {_DIMS_ADVICE}"
                )
    return pairs


def relative_pairs(episode: Episode, dims: Dims) -> dict[int, int]:
    """From each relative element of the action to its element of the state, as `Store.stats` pairs them."""
    if not has_key(episode.key_info, "state"):
        raise UsageError(f"{episode.id} has no state, so its action cannot be relative to it.")
    pairs = _paired(_elements(episode, "action"), _elements(episode, "state"), dims)
    return {pair[0]: pair[1] for pair in pairs}


def state_counterparts(episode: Episode) -> dict[int, int]:
    """For each element of the action that the state has too, by name and unit, its number there."""
    if not has_key(episode.key_info, "state"):
        return {}
    own, base, pairs = _elements(episode, "action"), _elements(episode, "state"), {}
    for number, name in enumerate(own.names):
        with suppress(UsageError):  # a rotation cannot be subtracted, but it can be held
            pairs[number] = _counterpart(own, base, number, is_chosen=bool(_ROTATION.search(name)))
    return pairs


def _elements(episode: Episode, name: str) -> _Elements:
    named, in_source = {"state": episode.record.state, "action": episode.record.action}, names_in_source(episode, name)
    vector = named.get(name) or Vector(
        name, in_source or [str(number) for number in range(episode.key_info[name].shape[0])]
    )
    return _Elements(vector.space, in_source or vector.names, vector.names, vector.units)


def _paired(own: _Elements, base: _Elements, dims: Dims) -> list[list[int]]:
    """Pairs of an element's number and that of its base. A mapping is used unchecked."""
    if isinstance(dims, Mapping):
        pairs = {_only(own, mine): _only(base, other) for mine, other in dims.items()}
    else:
        chosen = range(len(own.names)) if dims is None else _chosen(own, dims)
        pairs = {number: _counterpart(own, base, number, dims is not None) for number in chosen}
    if not pairs:
        raise UsageError("dims names no element, so nothing would be relative.")
    return [list(pair) for pair in sorted(pairs.items())]


def _counterpart(own: _Elements, base: _Elements, number: int, is_chosen: bool) -> int:
    name, others = _ROLE.sub("", own.names[number]), [_ROLE.sub("", each) for each in base.names]
    subject = f"{own.names[number]} of {own.space}"
    if (name.isdigit() or are_placeholders(own.names)) and not is_chosen and len(own.names) != len(others):
        raise UsageError(f"{own.space} and {base.space} differ in width, and have no element names. {_DIMS_ADVICE}")
    if name not in others:
        raise UsageError(f"{subject} has no counterpart in {base.space}. {_DIMS_ADVICE} {suggest(name, base.names)}")
    if not is_chosen and _ROTATION.search(name):
        raise UsageError(f"{subject} is part of a rotation. Subtracting does not make that relative. {_DIMS_ADVICE}")
    mine = [_ROLE.sub("", each) for each in own.names]
    if mine != others and max(mine.count(name), others.count(name)) > 1:
        raise UsageError(f"{subject} shares its name with another, so it cannot be paired. {_DIMS_ADVICE}")
    other = number if others[number : number + 1] == [name] else others.index(name)
    if len(units := {*own.units[number : number + 1], *base.units[other : other + 1]} - {""}) > 1:
        raise UsageError(
            f"{subject} and its counterpart differ in units: {' and '.join(sorted(units))}. {_DIMS_ADVICE}"
        )
    return other


def _chosen(vector: _Elements, dims: Any) -> list[int]:
    items = list(dims) if isinstance(dims, Iterable) and not isinstance(dims, str) else [dims]
    if items and all(isinstance(item, bool | np.bool_) for item in items):
        items = np.flatnonzero(items).tolist()
    return [number for item in items for number in _numbers(vector, item)]


def _only(vector: _Elements, item: Any) -> int:
    number, *more = _numbers(vector, item)
    if more:
        raise UsageError(f"dims pairs single elements, and {item!r} matches {len(more) + 1} of {vector.space}.")
    return number


def _numbers(vector: _Elements, item: Any) -> list[int]:
    width = len(vector.names)
    if isinstance(item, str):
        found = [
            number
            for number, names in enumerate(zip(vector.names, vector.shown, strict=True))
            if any(name == item or fnmatch.fnmatchcase(name, item) for name in names)
        ]
        if not found:
            raise UnknownKeyError(f"{vector.space} has no element {item!r}. {suggest(item, vector.names)}")
        return found
    if isinstance(item, bool) or not isinstance(item, int | np.integer) or not -width <= item < width:
        raise UsageError(f"dims takes names, or numbers below {width} for {vector.space}, not {item!r}.")
    return [int(item) % width]
