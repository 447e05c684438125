"""An episode's Parquet file."""

from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ...schema import limits
from ...schema.errors import SourceError
from .inputs import require_content, require_rows


def parse_table(data: bytes, where: object, only: list[str] | None = None) -> Any:
    require_content(data, where)
    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
        require_rows(max(file.metadata.num_rows, sum(group.num_rows for group in groups)), where)
        values = sum(group.column(number).num_values for group in groups for number in range(group.num_columns))
        if max(8 * values, sum(group.total_byte_size for group in groups)) > limits.TABLE_BYTES:
            raise SourceError(f"{where} unpacks to over the limit of {limits.TABLE_BYTES >> 30} GiB.")
        names = file.schema_arrow.names
        if len(set(names)) < len(names):
            raise SourceError(f"{where} has two columns of one name.")
        return file.read(only and [name for name in only if name in names], use_threads=False)
    except (pa.ArrowException, OSError) as error:
        raise SourceError(f"{where} is not a readable Parquet file: {error}") from None
