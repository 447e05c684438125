"""Parsing JSON within limits, and making values valid for strict JSON.

Files that people edit may have comments and trailing commas. json-with-comments reads those over the standard parser:
`json5` is some 200 times slower, and `pyjson5` silently keeps the last of two equal keys.
"""

import json
import math
import re
from pathlib import Path
from typing import Any

import jsonc
import numpy as np

from epireel.common.text import valid_text
from epireel.schema import limits

_STRINGS = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_NOT_BLANK = re.compile(r"\S")
_PLAIN = {int, bool, type(None)}
_NUMPY = (np.ndarray, np.generic)


def check_size(size: int) -> None:
    if size > limits.JSON_BYTES:
        raise ValueError(f"it is over the limit of {limits.JSON_BYTES >> 20} MiB for JSON")


def check_depth(text: str) -> None:
    if text.count("[") + text.count("{") <= limits.JSON_DEPTH:
        return
    codes = np.frombuffer(_STRINGS.sub("", text).encode("utf-8", "replace"), np.uint8) | 0x20  # folds [ ] into { }
    brackets = codes[(codes == ord("{")) | (codes == ord("}"))]
    if np.cumsum(np.where(brackets == ord("{"), 1, -1)).max(initial=0) > limits.JSON_DEPTH:
        raise ValueError(f"it nests deeper than the limit of {limits.JSON_DEPTH} levels")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result and result[key] != value:
            raise ValueError(f"the key {key!r} appears twice, with different values")
        result[key] = value
    return result


def loads(data: bytes) -> Any:
    """One JSON value; NaN is allowed, as Python's writers emit it. Raises ValueError."""
    check_depth(text := data.decode(json.detect_encoding(data)))
    return json.loads(text, object_pairs_hook=_unique_keys)


def load_lenient(data: bytes) -> list[Any]:
    """Every value in a JSON or JSON Lines file, which may have comments and trailing commas. Raises ValueError."""
    check_size(len(data))
    try:
        text = data.decode(json.detect_encoding(data)).strip("\ufeff\x1a")
        values: list[Any] = jsonc.loads(text, cls=_EveryValue, object_pairs_hook=_unique_keys)
    except UnicodeDecodeError as error:
        raise ValueError(f"byte {error.start} is not Unicode text; save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        # Its line numbers leave out the comments, so they are given only where there are none.
        line = f" in line {error.lineno}" if error.doc.startswith(text) else ""
        raise ValueError(f"{error.msg}{line}, at {error.doc[max(error.pos - 30, 0) : error.pos + 30]!r}") from None
    return values


def read_lenient(path: Path) -> list[Any]:
    """`load_lenient` of a file, whose size is checked first."""
    check_size(path.stat().st_size)
    return load_lenient(path.read_bytes())


class _EveryValue(json.JSONDecoder):
    def decode(self, s: str, _w: Any = None) -> list[Any]:
        check_depth(s)
        values, position = [], 0
        while start := _NOT_BLANK.search(s, position):
            value, position = self.raw_decode(s, start.start())
            values.append(value)
        return values


def strict(value: Any) -> Any:
    """`value` as strict JSON can hold it: NaN and infinities become text, NumPy values plain ones.

    attributes = strict_json(dict(file.attrs))
    """
    if (kind := type(value)) in _PLAIN or (kind is str and value.isascii()):
        return value
    if isinstance(value, _NUMPY):
        value = value.tolist()
    if isinstance(value, dict):
        return {valid_text(str(key)): strict(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [strict(item) for item in value]
    if isinstance(value, bytes):
        return value.decode("utf-8", "backslashreplace")
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value if value is None or isinstance(value, bool | int | float) else valid_text(str(value))
