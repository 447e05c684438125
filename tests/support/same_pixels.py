"""Digests of the RGB that epireel gives. As a script it needs epireel alone, so it runs in any environment.

python same_pixels.py NEW_STORE
"""

import hashlib
import json
import sys
from pathlib import Path

import numpy as np

import epireel

GOLDEN = Path(__file__).parents[1] / "golden"
SIZES = (None, (14, 22))


def digest(pixels):
    return hashlib.sha256(repr(pixels.shape).encode() + np.ascontiguousarray(pixels).tobytes()).hexdigest()[:16]


def read(store, name, size):
    """A stream of a store's only episode."""
    return np.concatenate([each[name] for each in store.windows(1, keys=[name], size=size, skip_bad=False)])


def write_clips(out, is_tactile=False, **options):
    clips = {path.stem: path for path in sorted((GOLDEN / "pixels").glob("*.mp4"))}
    with epireel.writer(out, progress=False, **options) as writer:
        writer.add("lab/clips", fps=30, streams=clips, tactile=list(clips) if is_tactile else ())
    return epireel.open(out)


def clip_digests(store, sizes=SIZES):
    names = store[0].metadata["streams"]
    return {f"{name} {size}": digest(read(store, name, size)) for name in names for size in sizes}


def store_digests():
    found = {}
    for profile in ("exact", "seek", "raw"):
        for number, episode in enumerate(store := epireel.open(GOLDEN / "v1" / profile)):
            for name in episode.metadata["streams"]:
                found |= {
                    f"{profile} {name} {size}": digest(read(store[number : number + 1], name, size)) for size in SIZES
                }
    return found


if __name__ == "__main__":
    print(json.dumps({"clips": clip_digests(write_clips(sys.argv[1])), "stores": store_digests()}))
