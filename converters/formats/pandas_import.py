"""Keeping Arrow from importing pandas, which takes as long as converting a short episode.

Arrow looks for pandas once, when it makes its first array. If that fails it goes on without, until a call needs pandas
itself. Meanwhile it does not recognise a Series or a DataFrame. So this is for processes that run only our code.
"""

import sys
from contextlib import suppress
from typing import Any

import pyarrow as pa


class _NoPandas:
    def find_spec(self, name: str, *_: Any) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name=name)


def defer_pandas() -> None:
    sys.meta_path.insert(0, finder := _NoPandas())
    try:
        pa.array([])
    finally:
        sys.meta_path.remove(finder)


def load_pandas_for(schema: pa.Schema) -> None:
    """Arrow gives nanoseconds as pandas' values if it can, and a fingerprint may hold their text."""
    if any("[ns" in str(kind) for kind in schema.types):
        with suppress(ImportError):
            pa.array([]).to_pandas()
