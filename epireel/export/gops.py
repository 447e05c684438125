"""Whether a store suits a trainer that draws its rows uniformly at random."""

import shlex
from collections.abc import Collection

import numpy as np

from epireel.readers.store import Store


def long_gop_warning(store: Store, numbers: Collection[int], streams: Collection[str]) -> str | None:
    """Of those episodes and streams. The catalog lists keyframes only where GOPs are long."""
    lengths = [
        np.diff([*each["rows"], row["frames"]]).max()
        for row in store.catalog.select(["frames", "keyframes"]).take(sorted(numbers)).to_pylist()
        for each in row["keyframes"]
        if each["stream"] in streams
    ]
    if not lengths:
        return None
    command = shlex.join(["epireel", "convert", store.storage.name, "--out", "fast", "--profile", "seek"])
    return (
        f"The store's video has up to {max(lengths):,} rows to a keyframe, and LeRobot reads rows at random, so "
        f"training will be slow. Make a copy with short GOPs, and link that: {command}"
    )
