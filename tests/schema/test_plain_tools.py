"""A store is plain Zarr and Parquet."""

import pyarrow.dataset as ds
import pytest

from support.commands import converted, python
from support.plain_zarr import REACT, READ, assert_aligned


@pytest.mark.pins
@pytest.mark.parametrize("profile", ["exact", "seek", "raw"])
def test_zarr_and_pyarrow_alone_see_the_shift_and_the_mask(store, tmp_path, profile):
    converted(store.select(episodes=REACT), tmp_path / "store", profile=profile)
    unimportable = "import sys; sys.modules['epireel'] = None\n" if profile == "raw" else ""
    assert_aligned(python(unimportable + READ, tmp_path / "store", REACT, cwd=tmp_path))


@pytest.mark.pins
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
