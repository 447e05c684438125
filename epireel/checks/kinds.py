"""The table of checks, and their limits.

To add a check, give it a row in `CHECKS`, and a field in `Limits` if it has a limit:

    "too_fast": Check("the state moves too fast", "of its range in a row", "yes", "a vector"),

Then write its rule in values.py or pictures.py, and list it in `RULES` at the end of that file:

    def too_fast(evidence: Evidence, limits: Limits) -> Iterator[Finding]:
        speed = evidence.state.speed
        for start, stop in runs(speed > 0.5):
            yield Finding("too_fast", "state", start, stop, True, float(speed[start:stop].max()), 0.5)

`evidence` is one episode. It has `fps` and `times_ns`. Its `state` and `action` have `names`, and `values` and `steps`
with a line for each row. `evidence.streams("rgb")` names the cameras, and `evidence.traces[name]` has a few numbers for
each of their frames, such as "bright" and "change". traces.py lists those, and is the place for a new one.
"""

import math
import numbers
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from epireel.schema.errors import UsageError, suggest

_LEVELS, _SECONDS, _OWN_UNIT = "levels of 255", "seconds", "in the value's own unit"


class Check(NamedTuple):
    meaning: str
    unit: str
    """Of a finding's value and limit, as it reads after the number."""
    spoils: str
    """When a finding makes its rows invalid. It is for the manual: the rule decides."""
    needs: Literal["pictures", "a vector", "both vectors"] | None = None
    """An episode without this is reported as not checked. None for what few robots have, such as depth or a gel."""
    advice: str = "To look: epireel report {store} --episodes {episode} --out report"
    """Printed under findings that leave their rows valid."""


# The summary lists them in this order, so the worst come first.
CHECKS = {
    "undecodable": Check("frames do not decode", "rows", "yes", "pictures"),
    "black": Check("the picture is black", _LEVELS, "yes", "pictures"),
    "blown_out": Check(
        "the picture is overexposed", _LEVELS, "unless it lasts and things still move in it", "pictures"
    ),
    "frozen": Check(
        "the picture does not change while something moves",
        _SECONDS,
        "unless it may be a camera or a tactile sensor at rest",
        "pictures",
    ),
    "held": Check("pictures are repeated again and again while something moves", _SECONDS, "yes", "pictures"),
    "torn": Check("frames are torn", "of the width", "yes", "pictures"),
    "twin_cameras": Check("two cameras show the same picture", _LEVELS, "yes"),
    "empty_depth": Check("depth is mostly empty", "of the pixels", "from 0.9 of the pixels"),
    "spike": Check("the whole tactile picture flashes", _LEVELS, "yes"),
    "not_finite": Check("values are NaN or infinite", "values", "unless the rows have no action at all", "a vector"),
    "stuck": Check(
        "a value stays the same while its command moves",
        _SECONDS,
        "unless the value is read less often than the rows",
        "both vectors",
    ),
    "jump": Check(
        "a value jumps",
        "times the steps around it",
        "in the state, unless it was commanded; in the action, if it comes back and the state ignored it",
        "a vector",
    ),
    "stray_timestamp": Check("a timestamp is far from all the others", _SECONDS, "yes"),
    "step_back": Check("time goes backward", _SECONDS, "yes"),
    "gap": Check("two rows are far apart in time", "periods", "if over 0.3 s are lost"),
    "rate": Check(
        "the true rate is not the declared or the stored one",
        "of the expected rate",
        "no",
        advice="Choose rows by time, with windows(seconds=...). If the stored rate is wrong, run convert --repair, or "
        "write the episode again with times in nanoseconds.",
    ),
    "no_contact": Check("the tactile sensor never makes contact", _LEVELS, "no"),
    "copied_action": Check(
        "the action is a copy of the state",
        "rows",
        "no",
        "both vectors",
        "If it copies the same row, a policy learns not to move. Take the action with offsets that start at 1.",
    ),
    "narrow": Check(
        "a value varies, but its q01 equals its q99",
        _OWN_UNIT,
        "no",
        "a vector",
        'Scale it with epireel.Normalizer, or by "min_max". Other scaling by quantiles divides by 0.',
    ),
    "constant": Check(
        "a value never varies",
        _OWN_UNIT,
        "no",
        "a vector",
        "epireel.Normalizer leaves it unscaled. Other scaling may divide by 0.",
    ),
    "duplicate": Check(
        "the episode repeats another",
        _LEVELS,
        "if the two have different outcomes",
        advice="To mark one as bad: epireel label {store} --episodes {episode} --bad 0:{stop} --reason duplicate",
    ),
    "length": Check("the episode is much longer or shorter than others of its task", "times as long or as short", "no"),
    "idle": Check(
        "nothing moves at the start or the end",
        _SECONDS,
        "no",
        advice="To mark them as bad: epireel check {store} --trim-idle",
    ),
}


class Limits(msgspec.Struct, frozen=True):
    """Pictures have levels from 0 to 255, and a region is a 40th of their width."""

    black: Annotated[float, "The level that the brightest parts stay under."] = 12
    blown_out: Annotated[float, "The level that nine tenths of the picture exceed."] = 245
    frozen: Annotated[float, "Seconds for which a picture does not change."] = 0.3
    held: Annotated[float, "Seconds for which each of three or more pictures in a row is repeated."] = 0.12
    torn: Annotated[float, "The share of the width that a new seam crosses."] = 0.4
    twin_cameras: Annotated[float, "Two cameras are twins if no part of them differs by so many levels."] = 5
    empty_depth: Annotated[float, "The share of pixels without a reading."] = 0.5
    spike: Annotated[float, "The levels by which a whole tactile picture leaves its usual brightness."] = 12
    no_contact: Annotated[float, "A tactile sensor has no contact if no region ever changes by so many levels."] = 6
    jump: Annotated[float, "How many times as large a step is as those around it."] = 6
    stuck: Annotated[float, "Seconds for which a value stays the same while its command moves."] = 0.3
    gap: Annotated[float, "Periods between two rows."] = 2.5
    rate: Annotated[float, "The share by which the true rate differs from the declared one."] = 0.05
    idle: Annotated[float, "Seconds without motion at an end."] = 0.3
    length: Annotated[float, "How many times as long or as short an episode is as the median of its task."] = 2
    lag: Annotated[float, "Seconds by which a stream lags or leads, over its whole confidence interval."] = 0.2

    def changed(self) -> dict[str, float]:
        """Those that differ from the defaults."""
        usual = msgspec.structs.asdict(Limits())
        return {name: value for name, value in msgspec.structs.asdict(self).items() if value != usual[name]}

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


def limit_flags(limits: Mapping[str, float]) -> list[str]:
    return [word for name, value in limits.items() for word in ("--limit", f"{name}={value}".removesuffix(".0"))]


def described() -> list[tuple[str, str]]:
    """Each limit with its default and its meaning, for --help."""
    return [
        (f"{name}={getattr(Limits(), name):g}", kind.__metadata__[0]) for name, kind in Limits.__annotations__.items()
    ]


class Reason(NamedTuple):
    check: str
    key: str | None
