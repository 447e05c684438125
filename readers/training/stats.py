"""Exact statistics of a key over a selection's good rows and valid values."""

import math
import warnings
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from epireel.readers.cursor import Cursor
from epireel.readers.episode import Episode
from epireel.readers.filters import equal_to, has_key, layouts, require_field, warn_of_mixed_rates
from epireel.readers.store import Store
from epireel.readers.training.figures import (
    FIGURES,
    add_to_histograms,
    blow_up_warning,
    of_histograms,
    of_pieces,
    of_values,
)
from epireel.readers.training.pooling import names_in_source, require_poolable, valid_values
from epireel.readers.training.relative import Dims, Elements, paired
from epireel.readers.windows.outputs import FIELD, ClashError, Layouts, Output, with_offsets
from epireel.readers.windows.spec import WindowSpec
from epireel.readers.windows.values import Offsets
from epireel.readers.windows.windows import Windows
from epireel.schema.errors import UsageError, whole_number
from epireel.schema.record import Key, Vector
from epireel.schema.spans import Array

# MERGED from chunks.py: Statistics of a column at offsets from each row, or relative to another column at that row.


@dataclass(frozen=True)
class Chunk:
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
            raise UsageError('relative_to names a column, such as "state", and dims needs it.')
        output, dims = Output(name, (name,)), list(dims) if isinstance(dims, Iterator) else dims
        if offsets is None and seconds is None:
            return None if relative_to is None else cls(replace(output, offsets=(0,)), True, relative_to, dims)
        return cls(with_offsets(output, offsets, seconds), bool(pooled), relative_to, dims)

    @property
    def counts_rows(self) -> bool:
        return any(self.output.offsets or ())


def of_chunks(store: Store, chunk: Chunk, key: Key, base: Key | None) -> dict[str, Any]:
    """Over the chunks that `windows(1)` would serve. The column is held once, and one offset of it at a time."""
    output, name = replace(chunk.output, key=key), chunk.output.name
    if key.is_picture or (base and (base.is_picture or len(key.shape) != 1 or len(base.shape) != 1)):
        raise UsageError("Offsets are for the statistics of numeric columns, and relative_to for those of vectors.")
    pairs = _pairs(store, name, chunk.relative_to, chunk.dims) if chunk.relative_to else []
    windows = Windows(store, WindowSpec(1, 1, 1, "segment", True, False, (output,), (), True), valid_actions=False)
    places = [(data, *windows.index.locate(windows.numbers_of(number))[1:]) for number, data in enumerate(store)]
    dtype = np.float32 if {key.dtype, (base or key).dtype} == {"float32"} else np.float64
    frames = store.catalog["frames"].to_numpy()
    firsts, bounds = np.cumsum(frames) - frames, windows.episode_bounds()
    values, origins = np.empty((math.prod(key.shape), frames.sum()), dtype), np.empty((len(pairs), len(windows)), dtype)
    for number, (data, starts, _) in enumerate(places):
        values[:, firsts[number] :][:, : data.frames] = valid_values(data, name).reshape(data.frames, len(values)).T
        if chunk.relative_to and pairs:
            others = valid_values(data, chunk.relative_to)[starts][:, [other for _, other in pairs]]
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
        figures = of_pieces(pieces, key.shape)
    else:
        each = [of_values(piece.T.reshape(len(windows), *key.shape)) for piece in pieces()]
        figures = {figure: np.stack([one[figure] for one in each]) for figure in FIGURES}
    asked = (
        {"seconds": [each / 1e9 for each in output.offsets_ns]}
        if output.offsets_ns
        else {"offsets": list(output.offsets or ())}
    )
    return figures | {"chunk": asked | {"pooled": chunk.is_pooled, "relative_to": chunk.relative_to, "dims": pairs}}


def _pairs(store: Store, name: str, base: str, dims: Dims) -> list[list[int]]:
    data = next((data for data in store if has_key(data.key_info, name)), None)
    if data is None:
        return []  # there is no action, so nothing counts
    if not has_key(data.key_info, base):
        raise UsageError(f"{data.id} has no {base} for its {name} to be relative to.")
    return paired(_elements(data, name), _elements(data, base), dims)


def _elements(data: Episode, name: str) -> Elements:
    named, in_source = {"state": data.record.state, "action": data.record.action}, names_in_source(data, name)
    vector = named.get(name) or Vector(
        name, in_source or [str(number) for number in range(data.key_info[name].shape[0])]
    )
    return Elements(vector.space, in_source or vector.names, vector.names, vector.units)


# MERGED from stats.py: Exact statistics of a key over a selection's good rows and valid values.


__all__ = ["add_to_histograms", "of_histograms", "of_values", "stats"]


def stats(store: Store, name: str, by: str | None, sample: int, chunk: Chunk | None = None) -> dict[Any, Any]:
    groups = {None: store}
    if by is not None:
        values = dict.fromkeys(store.catalog[require_field(by, store.catalog)].to_pylist())
        groups = {value: store.where(equal_to(store.catalog, by, value)) for value in values}
    found = {value: _of_group(group, name, sample, chunk) for value, group in groups.items()}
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
        return of_chunks(store, chunk, key, _shared_key(store, chunk.relative_to) if chunk.relative_to else None)
    if key.is_picture:
        return _of_pictures(store, name, key, whole_number("sample", sample))
    return of_values(np.concatenate([valid_values(data, name)[store.good_mask(n)] for n, data in enumerate(store)]))


def _shared_key(store: Store, name: str) -> Key:
    try:
        key = Layouts(store.catalog, size=(1, 1)).settle(Output(name, (name,))).key
    except ClashError as clash:
        raise UsageError(f'{clash.finding} They cannot be pooled: give by="{clash.column}".') from None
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
        data = store.episode(number)
        rows = np.flatnonzero(store.good_mask(number))[picks[episodes == number] - firsts[number]]
        pixels = np.empty((1, *data.key_info[name].shape), key.dtype)
        with closing(Cursor(data, name, rows[:, None].tolist(), is_long=True)) as cursor:
            for _ in rows:
                cursor.fill(pixels)
                add_to_histograms(histograms, pixels)
    if key.kind == "depth":
        histograms[0, 0] = 0  # no reading
    figures = {figure: values[0] if key.is_16_bit else values for figure, values in of_histograms(histograms).items()}
    return figures | {"sample": {"rows": taken, "of": total, "method": "evenly spaced good rows, every pixel"}}
