"""The one place where JSON is parsed, and where values are made strict for writing."""

import json
import math
import re
from typing import Any

import numpy as np

from ..common.text import valid_text
from . import limits

_STRINGS = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
# Strings come first in each pattern, so that nothing inside one is touched.
_COMMENTS = re.compile(rf"({_STRINGS.pattern})|//[^\n]*+|/\*.*?(?:\*/|\Z)", re.DOTALL)
_TRAILING_COMMAS = re.compile(rf"({_STRINGS.pattern})|,(?=\s*+[\]}}])", re.DOTALL)


def decode_text(data: bytes) -> str:
    """UTF-8, -16 or -32, with or without a BOM, with any line ending. Raises ValueError."""
    if len(data) > limits.JSON_BYTES:
        raise ValueError(f"it is over the limit of {limits.JSON_BYTES >> 20} MiB for JSON")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ValueError(f"byte {error.start} is not Unicode text; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff").rstrip("\x1a")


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
            raise ValueError(f"the key {key!r} stands twice, with different values")
        result[key] = value
    return result


def loads(text: str) -> Any:
    """One JSON value; NaN is allowed, as Python's writers emit it. Raises ValueError."""
    check_depth(text)
    return json.loads(text, object_pairs_hook=_unique_keys)


def load_edited(data: bytes) -> list[Any]:
    """Every value in a JSON or JSON Lines file that an editor may have saved. Raises ValueError."""
    text = decode_text(data)
    try:
        return _values(text)
    except json.JSONDecodeError:
        # Blanks keep the line numbers of a later error true.
        text = _COMMENTS.sub(lambda match: match[1] or re.sub(r"[^\n]", " ", match[0]), text)
        return _values(_TRAILING_COMMAS.sub(lambda match: match[1] or " ", text))


def _values(text: str) -> list[Any]:
    check_depth(text)
    decoder, blanks = json.JSONDecoder(object_pairs_hook=_unique_keys), re.compile(r"\s*")
    values, position = [], 0
    while (gap := blanks.match(text, position)) and gap.end() < len(text):
        value, position = decoder.raw_decode(text, gap.end())
        values.append(value)
    return values


def strict(value: Any) -> Any:
    """`value` as strict JSON can hold it: NaN and infinities become text, NumPy values plain ones."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {valid_text(str(key)): strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    if isinstance(value, bytes):
        return value.decode("utf-8", "backslashreplace")
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value if value is None or isinstance(value, bool | int | float) else valid_text(str(value))
