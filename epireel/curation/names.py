"""The names and values that fields and derived columns may have."""

import math
import re

import numpy as np

from epireel.common.text import plain_text
from epireel.schema import catalog, columns, edited, limits
from epireel.schema.errors import UsageError
from epireel.schema.record import Value

_NAME = re.compile(r"[^\W\d]([\w. -]{0,62}\w)?")
_OURS = {*catalog.SCHEMA.names, catalog.STORE, *columns.COMMON.names, edited.SPAN, "frame_start", "episodes", "has"}
_FLAGS = {"task": "--set-task", "outcome": "--set-outcome", "excluded": "--exclude"}
# Only as a program would print it: 007 and 1e5 are more often names than numbers.
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,18})(\.\d+)?|-?\d(\.\d+)?[eE][+-][0-2]?\d\d", re.ASCII)


def checked_name(name: object) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name := plain_text(name)):
        raise UsageError(
            f"{name!r:.80} cannot be a name. Begin with a letter, and use up to 64 letters, digits, spaces, _, . and -."
        )
    if (ours := name.lower()) in _OURS:
        advice = f"Use {_FLAGS[ours]}." if ours in _FLAGS else "Choose another."
        raise UsageError(f"{name} is one of epireel's own names. {advice}")
    return name


def checked_value(name: str, value: object) -> Value | None:
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, str) and plain_text(value).strip():
        if len(value) > limits.FIELD_TEXT:
            raise UsageError(f"The value of {name} is over the limit of {limits.FIELD_TEXT:,} characters.")
        return plain_text(value)
    if value is None or (isinstance(value, int) and abs(value) < 1 << 63):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return value
    raise UsageError(
        f"{name} must be some text, a finite number, or a boolean, not {value!r:.60}. --unset takes it away."
    )


def typed(text: str) -> Value:
    """A value as it is typed into a terminal or a cell."""
    word = text.strip()
    if word.lower() in ("true", "false"):
        return word.lower() == "true"
    if _NUMBER.fullmatch(word):
        number = int(word) if word.lstrip("-").isdigit() else float(word)
        return text if isinstance(number, int) and abs(number) >= 1 << 63 else number
    return text
