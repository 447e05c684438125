"""How large a Parquet file's rows are once they are unpacked, found without unpacking them."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

_ROWS_AT_ONCE = 256


def unpacks_past(limit: int, source: Any, metadata: Any, numbers: list[int], names: list[str] | None) -> bool:
    """For these row groups and columns of an open file."""
    groups = [metadata.row_group(number) for number in numbers]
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
    for batch in file.iter_batches(_ROWS_AT_ONCE, numbers, list(texts), use_threads=False):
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
