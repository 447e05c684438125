"""A store is plain Zarr and Parquet."""

import json

import pyarrow.dataset as ds
import pytest

from support.commands import converted, python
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


@pytest.mark.parametrize("profile", ["exact", "seek", "raw"])
def test_zarr_and_pyarrow_alone_see_the_shift_and_the_mask(store, tmp_path, profile):
    converted(store.select(episodes=REACT), tmp_path / "store", profile=profile)
    unimportable = "import sys; sys.modules['epireel'] = None\n" * (profile == "raw")
    assert_aligned(python(unimportable + READ, tmp_path / "store", REACT, cwd=tmp_path))


def test_the_tables_are_one_dataset(store, store_path):
    table = ds.dataset(store_path / "tables").to_table(["episode", "state", "action", "bad_reasons"])
    assert len(table) == sum(map(len, store)) and {len(state) for state in table["state"].to_pylist()} == {14, 128}


@pytest.mark.heavy
def test_duckdb_reads_the_tables_and_the_catalog(store_path):
    import duckdb

    query = f"""
        select source, count(*) from read_parquet('{store_path}/tables/*.parquet', union_by_name = true) as rows
        join '{store_path}/episodes.parquet' as catalog on rows.episode = catalog.id where bad group by source
    """
    assert duckdb.sql(query).fetchall() == [("react", 36)]
