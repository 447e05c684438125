"""Parquet files of recordings, checked against the limits before they are unpacked."""

import math
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from epireel.converters.formats.pandas_import import load_pandas_for
from epireel.converters.formats.paths import SourcePath, as_source_path, require_file, require_rows
from epireel.schema import columns, limits, spans
from epireel.schema.errors import SourceError
from epireel.schema.spans import Array

_ROWS_AT_ONCE = 256


class ParquetFile:
    """Any problem with the file is a SourceError that names it. `names` are its columns.

    table = ParquetFile(paths["table.parquet"]).read()
    """

    def __init__(self, path: Path | SourcePath) -> None:
        require_file(path)
        self._path, file = path, as_source_path(path)
        self._cached_groups: dict[int, tuple[pa.Table, Array]] = {}
        self._known_ranges: dict[str, list[tuple[float, float]]] = {}
        with self._explaining_errors():
            self._source = file.open() if file.bucket else pa.OSFile(os.fsencode(file.key))
            self._file = pq.ParquetFile(self._source, pre_buffer=False)
            self._groups = [self._file.metadata.row_group(number) for number in range(self._file.num_row_groups)]
            self.names: list[str] = self._file.schema_arrow.names
            load_pandas_for(self._file.schema_arrow)
        if len(set(self.names)) < len(self.names):
            raise SourceError(f"{path} has two columns with the same name.")

    def read(self, only: Sequence[str] | None = None) -> pa.Table:
        """Every row. With `only`, just those of these columns that the file has."""
        return self._read(list(range(len(self._groups))), only)

    def counts(self, name: str) -> Counter[int]:
        """How many rows have each value of a column of integers. It uses the footer where that is enough."""
        counts = Counter[int]()
        for number, (least, greatest) in enumerate(self._ranges(name)):
            if least == greatest:
                counts[int(least)] += self._groups[number].num_rows
            else:
                values, found = np.unique(self._integers(self._read([number], [name]), name), return_counts=True)
                counts.update(dict(zip(values.tolist(), found.tolist(), strict=True)))
        return +counts

    def rows_where(self, name: str, value: int) -> pa.Table:
        """The rows with that value in a column of integers. Row groups are kept until others are asked for."""
        groups = [number for number, (least, greatest) in enumerate(self._ranges(name)) if least <= value <= greatest]
        self._cached_groups = {
            number: self._cached_groups[number] for number in groups if number in self._cached_groups
        }
        tables = []
        for number in groups:
            if number not in self._cached_groups:
                self._cached_groups[number] = (table := self._read([number])), self._integers(table, name)
            table, values = self._cached_groups[number]
            tables += [table.slice(start, stop - start) for start, stop in spans.runs(values == value).tolist()]
        return pa.concat_tables(tables or [self._file.schema_arrow.empty_table()])

    def _ranges(self, name: str) -> list[tuple[float, float]]:
        """For each row group the least and greatest value, as far as the footer knows them."""
        if name not in self.names:
            raise SourceError(f"{self._path} has no column {name}.")
        if name not in self._known_ranges:
            paths = [self._file.schema.column(number).path for number in range(len(self._file.schema))]
            self._known_ranges[name] = [_range_in(group, paths, name) for group in self._groups]
        return self._known_ranges[name]

    def _integers(self, table: pa.Table, name: str) -> Array:
        values = numbers(table[name])
        if values is None or values.size != len(table) or not np.isfinite(values).all():
            raise SourceError(f"{self._path}: {name} must be one whole number in each row.")
        return values.ravel().astype(np.int64)

    def _read(self, row_groups: list[int], only: Sequence[str] | None = None) -> pa.Table:
        require_rows(sum(self._groups[number].num_rows for number in row_groups), self._path)
        names = None if only is None else [name for name in only if name in self.names]
        with self._explaining_errors():
            if _unpacks_past(limits.TABLE_BYTES, self._source, self._file.metadata, row_groups, names):
                raise SourceError(f"{self._path} unpacks to over the limit of {limits.TABLE_BYTES >> 30} GiB.")
            return self._file.read_row_groups(row_groups, names, use_threads=False)

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise SourceError(f"{self._path} is not a readable Parquet file: {error}") from None


def _range_in(group: Any, paths: list[str], name: str) -> tuple[float, float]:
    if not group.num_rows:
        return 0.5, 0.5  # a range without any whole number
    statistics = group.column(paths.index(name)).statistics if name in paths else None
    is_known = (
        statistics is not None
        and statistics.has_min_max
        and isinstance(statistics.min, int)
        and not statistics.null_count
    )
    return (statistics.min, statistics.max) if is_known and statistics else (-math.inf, math.inf)


def numbers(column: pa.Array | pa.ChunkedArray, dtype: str = "float64") -> Array | None:
    """An Arrow column as an array with NaN for null, or None if it is not numbers of one shape.

    poses = numbers(table["pose"], "float32")
    """
    key = columns.key_of(column)
    return None if key is None else columns.to_numpy(column, key.shape, dtype)


def _unpacks_past(limit: int, source: Any, metadata: Any, row_groups: list[int], names: list[str] | None) -> bool:
    """Whether these row groups and columns take more bytes than the limit, found without unpacking them."""
    groups = [metadata.row_group(number) for number in row_groups]
    fixed, texts = 0, {}
    for place in range(metadata.num_columns):
        column, chunks = metadata.schema.column(place), [group.column(place) for group in groups]
        fixed += max(8, column.length) * sum(chunk.num_values for chunk in chunks)
        is_read = names is None or any(f"{column.path}.".startswith(f"{name}.") for name in names)
        if column.physical_type == "BYTE_ARRAY" and is_read:
            texts[column.path] = chunks
    if max(fixed, sum(group.total_byte_size for group in groups)) > limit:
        return True
    # The footer counts a text once, however many rows repeat it. At worst each value is its whole chunk.
    at_worst = sum(each.num_values * each.total_uncompressed_size for chunks in texts.values() for each in chunks)
    if fixed + at_worst <= limit:
        return False
    # Arrow cannot read the delta encodings as dictionaries, so those are unpacked, a few rows at a time.
    packed = [path for path, chunks in texts.items() if not any("DELTA" in str(each.encodings) for each in chunks)]
    file, size = pq.ParquetFile(source, metadata=metadata, read_dictionary=packed, pre_buffer=False), fixed
    for batch in file.iter_batches(_ROWS_AT_ONCE, row_groups, list(texts), use_threads=False):
        if (size := size + sum(map(_text_bytes, batch.columns))) > limit:
            return True
    return False


def _text_bytes(values: pa.Array) -> int:
    if isinstance(values, pa.ExtensionArray):
        return _text_bytes(values.storage)
    if isinstance(values, pa.DictionaryArray):
        return int(pc.sum(pc.binary_length(values.dictionary).take(values.indices)).as_py() or 0)
    if isinstance(values, pa.StructArray):
        return sum(map(_text_bytes, values.flatten()))
    return _text_bytes(values.values) if values.type.num_fields else int(values.nbytes)
