"""The checks, worst first, and what each finding means."""

from typing import NamedTuple

import msgspec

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
