"""Reading a store with Zarr and Parquet alone."""

import json

from support.recordings import OLD, number_of

READ = """
import json, sys, pathlib
import pyarrow.parquet as pq, zarr
store = pathlib.Path(sys.argv[1])
row = next(row for row in pq.read_table(store / "episodes.parquet").to_pylist() if row["id"] == sys.argv[2])
arrays, table = zarr.open_group(store / row["arrays"], mode="r"), pq.read_table(store / row["table"])
assert arrays["depth_left"].metadata.dimension_names[0] == "row" and len(list(arrays.arrays())) == 8
ours = [name for name in sys.modules if name.startswith(("epireel.readers", "epireel.converters"))]
frames, depth = arrays["tactile_left"][283:287].tolist(), int(arrays["depth_left"][70, 0, 0])
print(json.dumps([frames, depth, table["bad"].to_pylist(), ours]))
"""


REACT = f"react/motherboard/{OLD}/episode_000"


def assert_aligned(output):
    frames, depth, bad, ours = json.loads(output)
    assert number_of(frames) == [298, 299, 299, 299] and depth == 1070 and not ours
    assert [row for row, is_bad in enumerate(bad) if is_bad] == [*range(85, 92), *range(200, 210), *range(285, 300)]
