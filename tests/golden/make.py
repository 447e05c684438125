"""How the stores beside this file were made. It writes only a folder that does not exist, for a new format version.

Expected values come from the originals and from plain tools, never from epireel's reader.
"""

import json
import sys
import tempfile
from pathlib import Path

import av
import cv2
import h5py
import numpy as np
import pyarrow.parquet as pq
import zarr

import epireel
from epireel.converters.pipeline.sources import write_samples
from epireel.schema import FORMAT_VERSION

sys.path.append(str(Path(__file__).parents[1]))
from support.released import digest, planes_digest

ORIGINALS = {
    "karma": "recordings_fail/20260602/episode_101000_5a3b1c01",
    "react": "react/data/press_cube/videos/2026-05-10/episode_000",
    "ph2d": "ph2d/001-press-cube-human/processed_episode_0.hdf5",
}


def decoded(path):
    with av.open(str(path)) as container:
        return list(container.decode(video=0))


def stream_values(store, row, stream, name, shown, original):
    """A digest of what is exact everywhere, and each row's mean pixel."""
    array = store / row["arrays"] / name
    if stream["codec"] == "blosc":
        frames = list(zarr.open_array(array, mode="r")[:])
    elif stream["codec"] == "jpeg":
        with h5py.File(original) as file:
            frames = [cv2.imdecode(file[stream["source_file"]][number], cv2.IMREAD_COLOR) for number in shown]
    elif stream["lossy"]:
        (chunk,) = array.glob("c.*")
        frames = [dict(zip(sorted(set(shown)), decoded(chunk), strict=True))[number] for number in shown]
    else:
        folder = Path(str(original).replace("/videos/", "/depth/")) if name.startswith("depth") else original
        frames = [decoded(folder / stream["source_file"])[number] for number in shown]
    as_rgb = {} if name.startswith("depth") else {"format": "rgb24"}
    pixels = np.stack([frame if isinstance(frame, np.ndarray) else frame.to_ndarray(**as_rgb) for frame in frames])
    planes = None if stream["codec"] == "jpeg" else planes_digest(frames)
    return {"shape": pixels.shape, "planes": planes, "means": pixels.mean(axis=(1, 2)).round(1).ravel().tolist()}


def episode_values(store, row, recordings):
    record, table = json.loads((store / row["record"]).read_text()), pq.read_table(store / row["table"])
    original = recordings / ORIGINALS[row["source"]]
    return {
        "catalog": row,
        "columns": {name: digest(values) for name, values in table.to_pydict().items()},
        "signals": {name: digest(pq.read_table(store / path).to_pydict()) for name, path in record["signals"].items()},
        "streams": {
            name: stream_values(store, row, stream, name, table[f"{name}_source_index"].to_pylist(), original)
            for name, stream in record["streams"].items()
        },
    }


def main():
    (folder := Path(__file__).with_name(f"v{FORMAT_VERSION}")).mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        write_samples(recordings := Path(scratch, "recordings"), seconds=1.5, size=(24, 32))
        for profile in ("exact", "seek", "raw"):
            epireel.convert(
                [recordings / path for path in ORIGINALS.values()], store := folder / profile, profile=profile
            )
            epireel.label(store, episodes="karma/*", outcome="failure", bad=(2, 4), reason="hand in view")
            values = [
                episode_values(store, row, recordings) for row in pq.read_table(store / "episodes.parquet").to_pylist()
            ]
            (folder / f"{profile}.json").write_text(json.dumps(values))


if __name__ == "__main__":
    main()
