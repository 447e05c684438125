"""The checks, worst first, and what each finding means."""

from typing import NamedTuple

import msgspec

from ..schema.errors import UsageError, suggest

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
    "step_back": "time steps back",
    "gap": "rows lie far apart in time",
    "rate": "the true rate is not the declared one",
    "no_contact": "the gel never makes contact",
    "copied_action": "the action is a copy of the state",
    "narrow": "a value varies, though its q01 equals its q99",
    "constant": "a value never varies",
    "duplicate": "the episode repeats another",
    "length": "the length is far from the rest of its task",
    "idle": "nothing moves at the start or the end",
}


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


def parse_reason(text: object) -> Reason:
    """As a user types it: CHECK, or CHECK:KEY."""
    check, _, key = str(text).partition(":")
    if check not in MEANINGS:
        raise UsageError(f"There is no check {check!r}. {suggest(check, MEANINGS)}")
    return Reason(check, key or None)
