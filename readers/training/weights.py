"""Giving each source a share of training that its size does not set."""

import math
import numbers
from collections.abc import Mapping

import numpy as np

from ...schema.errors import UsageError
from ...schema.spans import Array
from ..windows.window_set import WindowSet
from .blocks import cut_out


def _sources_and_counts(windows: WindowSet) -> tuple[Array, Array]:
    return np.array(windows.store.catalog["source"].to_pylist()), np.diff(windows.episode_bounds())


def shares_of(windows: WindowSet, weights: Mapping[str, float]) -> dict[str, float]:
    sources, counts = _sources_and_counts(windows)
    present = sorted(set(sources[counts > 0].tolist()))
    are_numbers = all(isinstance(weight, numbers.Real) and 0 <= weight < math.inf for weight in weights.values())
    if not are_numbers or not any(weights.values()):
        raise UsageError(f"weights must be numbers of at least 0, and not all 0: {dict(weights)}.")
    if not set(present) <= set(weights) or any(weight and name not in present for name, weight in weights.items()):
        raise UsageError(f"weights must name the sources that have windows, {present}, and names {sorted(weights)}.")
    return {source: weights[source] / sum(weights.values()) for source in present}


def sample_weights(windows: WindowSet, weights: Mapping[str, float]) -> Array:
    sources, counts = _sources_and_counts(windows)
    per_episode = np.zeros(len(sources))
    for source, share in shares_of(windows, weights).items():
        per_episode[sources == source] = share / counts[sources == source].sum()
    return np.repeat(per_episode, counts)


def weighted_blocks(
    windows: WindowSet, blocks: Array, shares: dict[str, float], total: int, random: np.random.Generator
) -> Array:
    """`total` windows. A source goes through all of its own before any comes again."""
    sources = _sources_and_counts(windows)[0][windows.index.locate(blocks[:, 0])[0]]
    counts = np.diff(np.round(np.cumsum([0, *shares.values()]) * total)).astype(int)
    chosen = []
    for source, count in zip(shares, counts.tolist(), strict=True):
        own = blocks[sources == source]
        rounds, rest = divmod(count, int((own[:, 1] - own[:, 0]).sum()))
        chosen += [*[own] * rounds, cut_out(own[random.permutation(len(own))], 0, rest)]
    return np.concatenate(chosen)
