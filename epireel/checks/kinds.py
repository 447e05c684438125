"""The checks, worst first, and what each finding means."""

import math
import numbers
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

import msgspec

from epireel.schema.errors import UsageError, suggest

# MERGED from kinds.py: The checks, worst first, and what each finding means.


MEANINGS = {
    "undecodable": "frames do not decode",
    "black": "the picture is black",
    "blown_out": "the picture is blown out",
    "frozen": "the picture stands still while something moves",
    "held": "pictures are held again and again while something moves",
    "torn": "frames are torn",
    "twin_cameras": "two cameras show the same picture",
    "empty_depth": "depth is mostly empty",
    "spike": "the whole gel flashes",
    "not_finite": "values are not finite",
    "stuck": "a value stays the same while its command moves",
    "jump": "a value jumps",
    "stray_timestamp": "a timestamp is not on the clock of the others",
    "step_back": "time steps back",
    "gap": "rows lie far apart in time",
    "rate": "the true rate is not the declared or the stored one",
    "no_contact": "the gel never makes contact",
    "copied_action": "the action is a copy of the state",
    "narrow": "a value varies, though its q01 equals its q99",
    "constant": "a value never varies",
    "duplicate": "the episode repeats another",
    "length": "the length is far from the rest of its task",
    "idle": "nothing moves at the start or the end",
}
UNITS = {
    **dict.fromkeys(("black", "blown_out", "twin_cameras", "spike", "no_contact", "duplicate"), "levels of 255"),
    **dict.fromkeys(("frozen", "held", "stuck", "stray_timestamp", "step_back", "idle"), "seconds"),
    **dict.fromkeys(("undecodable", "copied_action"), "rows"),
    **dict.fromkeys(("narrow", "constant"), "in the value's own unit"),
    "torn": "of the width",
    "empty_depth": "of the pixels",
    "not_finite": "values",
    "jump": "times the steps around it",
    "gap": "periods",
    "rate": "of the expected rate",
    "length": "times as long or as short",
}
"""Of a finding's value and limit, as they read after the number."""


class Finding(msgspec.Struct, frozen=True):
    """In one episode. Only one that `spoils` makes its rows wrong to learn from."""

    check: str
    key: str | None
    start: int
    stop: int
    spoils: bool
    value: float
    limit: float
    detail: str | None = None
    """The elements of a vector, or the other stream or episode."""


class Reason(NamedTuple):
    check: str
    key: str | None


# MERGED from limits.py: The limits of the checks. Pictures have levels from 0 to 255, and a region is a 40th of their
# width.


class Limits(msgspec.Struct, frozen=True):
    black: Annotated[float, "The level that the brightest parts stay under."] = 12
    blown_out: Annotated[float, "The level that nine tenths of the picture pass."] = 245
    frozen: Annotated[float, "Seconds for which a picture stands still."] = 0.3
    held: Annotated[float, "Seconds for which each of several pictures is held."] = 0.12
    torn: Annotated[float, "The share of the width that a new seam crosses."] = 0.4
    twin_cameras: Annotated[float, "The levels by which no part of two cameras differs."] = 5
    empty_depth: Annotated[float, "The share of pixels without a reading."] = 0.5
    spike: Annotated[float, "The levels by which a whole gel leaves its usual brightness."] = 12
    no_contact: Annotated[float, "The levels by which no region of a gel ever changes."] = 6
    jump: Annotated[float, "How many times as large a step is as those around it."] = 6
    stuck: Annotated[float, "Seconds for which a value stays the same while its command moves."] = 0.3
    gap: Annotated[float, "Periods between two rows."] = 2.5
    rate: Annotated[float, "The share by which the true rate differs from the declared one."] = 0.05
    idle: Annotated[float, "Seconds without motion at an end."] = 0.3
    length: Annotated[float, "How many times as long or as short an episode is as the median of its task."] = 2
    lag: Annotated[float, "Seconds by which a stream surely lags or leads."] = 0.2

    @classmethod
    def of(cls, given: Mapping[str, Any] | None) -> "Limits":
        if not isinstance(given := given or {}, Mapping):
            raise UsageError(f'limits must be a mapping, such as {{"black": 20}}, not {given!r}.')
        for name, value in given.items():
            if name not in cls.__struct_fields__:
                raise UsageError(f"There is no limit {name!r}. {suggest(str(name), cls.__struct_fields__)}")
            if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
                raise UsageError(f"The limit {name} must be a number of at least 0, not {value!r}.")
        return cls(**{name: float(value) for name, value in given.items()})


def described() -> list[tuple[str, str]]:
    return [
        (f"{name}={getattr(Limits(), name):g}", kind.__metadata__[0]) for name, kind in Limits.__annotations__.items()
    ]
