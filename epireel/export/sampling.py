"""The pictures that a camera's statistics come from.

A small dataset is read whole. A larger one is sampled, as LeRobot samples its own. But evenly spaced rows of long GOPs
would need every frame decoded, so each of those rows moves to the nearest one that comes soon after a keyframe. A
picture then counts for the rows that are nearest to it. The choice depends only on the rows and their packets.
"""

import cv2
import numpy as np

from epireel.export.packets import places_of_rows
from epireel.readers.episode import Episode
from epireel.readers.training.statistics import add_to_histograms
from epireel.schema.spans import Array

Sample = dict[int, int]
"""Rows of an episode of the store, in order, each with the number of rows that it stands for."""

_FEWEST_ROWS_TO_SAMPLE = 1000
_FEWEST_PICTURES = 250
_LONGEST_STEP = 16
_LARGEST_GOP_SHARE = 0.3


def sampling_step(rows: int) -> int:
    """Of a dataset with this many rows, about one frame in how many is decoded."""
    return 1 if rows < _FEWEST_ROWS_TO_SAMPLE else min(rows // _FEWEST_PICTURES, _LONGEST_STEP)


def choose_sample(episode: Episode, stream: str, rows: range, step: int, stored: range) -> Sample:
    """`stored` are those of the rows that would be decoded from the store. The others are decoded in any case."""
    is_cheap = np.ones(len(rows), bool)
    if stored:
        is_cheap[stored.start - rows.start : stored.stop - rows.start] = _is_cheap(episode, stream, stored, step)
    count = -(-len(rows) // step)
    evenly = (2 * np.arange(count) + 1) * len(rows) // (2 * count)
    cheap = np.flatnonzero(is_cheap)
    chosen = np.unique(cheap[_nearest(cheap, evenly)])
    weights = np.bincount(_nearest(chosen, np.arange(len(rows))))
    return dict(zip((rows.start + chosen).tolist(), weights.tolist(), strict=True))


def _is_cheap(episode: Episode, stream: str, rows: range, step: int) -> Array:
    """For each row, whether it is among the first 1/step of its GOP's rows to be decoded."""
    chunks, shown = places_of_rows(episode, stream, rows.start, rows.stop).T
    parts, longest = [], 0
    for chunk in np.unique(chunks).tolist():
        index, packets = episode.chunk_index(stream, chunk), shown[chunks == chunk]
        _, gops, sizes = np.unique(index.starts[packets], return_inverse=True, return_counts=True)
        ranks = np.argsort(np.lexsort((packets, gops))) - (np.cumsum(sizes) - sizes)[gops]
        parts.append(ranks * step < sizes[gops])
        longest = max(longest, sizes.max())
    # Where one GOP is much of a segment, its first rows would miss what happens late, in every episode alike.
    return np.concatenate(parts) if longest <= _LARGEST_GOP_SHARE * len(rows) else np.ones(len(rows), bool)


def _nearest(ordered: Array, values: Array) -> Array:
    """For each value, the place of the nearest of `ordered`."""
    return np.asarray(np.searchsorted(ordered[:-1] + ordered[1:], 2 * values))


def count_pixels(histograms: Array, pixels: Array, weight: int) -> None:
    if pixels.ndim == 2:
        add_to_histograms(own := np.zeros_like(histograms), pixels)
        histograms += weight * own
        return
    for channel, counts in enumerate(histograms):
        counts += weight * cv2.calcHist([pixels], [channel], None, [256], [0, 256]).ravel().astype(np.int64)
