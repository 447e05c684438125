"""Parquet files of recordings, checked against the limits before they are unpacked."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from ...schema import columns, limits
from ...schema.errors import SourceError
from ...schema.spans import Array
from .checks import as_source_path, require_file, require_rows
from .paths import SourcePath


class ParquetFile:
    """Every fault of the file is a SourceError that names it. `names` are its columns.

    table = ParquetFile(paths["table.parquet"]).read()
    """

    def __init__(self, path: Path | SourcePath) -> None:
        require_file(path)
        self._path, file = path, as_source_path(path)
        self._last: tuple[list[int], pa.Table] | None = None
        with self._explaining_errors():
            self._file = pq.ParquetFile(
                file.open() if file.bucket else pa.OSFile(os.fsencode(file.key)), pre_buffer=False
            )
            self._groups = [self._file.metadata.row_group(number) for number in range(self._file.num_row_groups)]
            self.names: list[str] = self._file.schema_arrow.names
        if len(set(self.names)) < len(self.names):
            raise SourceError(f"{path} has two columns of one name.")

    def read(self, only: Sequence[str] | None = None) -> pa.Table:
        """Every row. Of `only`, the columns that it has."""
        return self._read(list(range(len(self._groups))), only)

    def _read(self, numbers: list[int], only: Sequence[str] | None = None) -> pa.Table:
        groups = [self._groups[number] for number in numbers]
        require_rows(sum(group.num_rows for group in groups), self._path)
        values = sum(group.column(number).num_values for group in groups for number in range(group.num_columns))
        if max(8 * values, sum(group.total_byte_size for group in groups)) > limits.TABLE_BYTES:
            raise SourceError(f"{self._path} unpacks to over the limit of {limits.TABLE_BYTES >> 30} GiB.")
        with self._explaining_errors():
            names = None if only is None else [name for name in only if name in self.names]
            return self._file.read_row_groups(numbers, names, use_threads=False)

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise SourceError(f"{self._path} is not a readable Parquet file: {error}") from None


def numbers(column: pa.Array | pa.ChunkedArray, dtype: str = "float64") -> Array | None:
    """An Arrow column as an array with NaN for null, or None if it is not numbers of one shape.

    poses = numbers(table["pose"], "float32")
    """
    key = columns.key_of(column)
    return None if key is None else columns.to_numpy(column, key.shape, dtype)
