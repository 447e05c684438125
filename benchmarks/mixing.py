"""How well an order mixes, beside a uniform shuffle of the same windows."""

import random
from bisect import bisect_right
from itertools import pairwise
from pathlib import Path

import numpy as np

import epireel

from .measure import Bench

Order = list[tuple[str, int]]


def tell(
    bench: Bench,
    name: str,
    store: Path,
    order: Order,
    batch: int,
    least_gops: int | None = None,
    most_near: float | None = None,
) -> None:
    # The catalog lists only long GOPs. Otherwise an episode counts as one.
    rows = epireel.open(store).catalog.to_pylist()
    keyframes = {row["id"]: row["keyframes"][0]["rows"] if row["keyframes"] else [] for row in rows}
    ours = [(episode, row) for episode, row in order]
    uniform = random.Random(0).sample(ours, len(ours))
    gops = [_gops_a_batch(each, batch, keyframes) for each in (ours, uniform)]
    unit = "GOPs" if any(keyframes.values()) else "episodes"
    bench.tell(f"{unit} in a batch of {batch}, {name}", gops[0], f"uniform {gops[1]:.1f}", least_gops)
    near = [_share_near_neighbour(each, batch) for each in (ours, uniform)]
    bench.tell(
        f"share within 2 batches of the window before, {name}", near[0], f"uniform {near[1]:.3f}", most=most_near
    )


def _gops_a_batch(order: Order, batch: int, keyframes: dict[str, list[int]]) -> float:
    gops = [(episode, bisect_right(keyframes[episode], row)) for episode, row in order]
    return float(np.mean([len(set(gops[first : first + batch])) for first in range(0, len(gops) - batch + 1, batch)]))


def _share_near_neighbour(order: Order, batch: int) -> float:
    places = {window: place for place, window in enumerate(order)}
    return float(np.mean([abs(places[a] - places[b]) <= 2 * batch for a, b in pairwise(sorted(order)) if a[0] == b[0]]))
