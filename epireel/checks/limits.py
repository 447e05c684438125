"""The limits of the checks. Pictures have levels from 0 to 255, and a region is a 40th of their width."""

import math
import numbers
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from epireel.schema.errors import UsageError, suggest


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
