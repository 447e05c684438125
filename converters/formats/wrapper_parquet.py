"""A Parquet file's payload is its column chunks."""

from collections.abc import Iterator
from typing import BinaryIO

import pyarrow.parquet as pq

from epireel.converters.formats.payload import Held, Range, read_at


def fits(file: BinaryIO, size: int) -> bool:
    return size > 8 and read_at(file, 0, 4) == read_at(file, size - 4, 4) == b"PAR1"


def payload(file: BinaryIO, size: int) -> Iterator[Range]:
    footer = pq.ParquetFile(file).metadata
    for group in map(footer.row_group, range(footer.num_row_groups)):
        for chunk in map(group.column, range(group.num_columns)):
            # Writers give 0 for a kind of page that a chunk does not have.
            if start := min(filter(None, [chunk.dictionary_page_offset, chunk.data_page_offset]), default=0):
                yield start, start + chunk.total_compressed_size


def unheld(file: BinaryIO, size: int, held: Held) -> Iterator[str]:
    yield from (f"the column {name}" for name in pq.ParquetFile(file).schema_arrow.names if name not in held.names)
