"""The units that a mapping converts."""

import difflib
import math

_ANGLES = {"rad": 1.0, "deg": math.pi / 180, "turn": 2 * math.pi}
_LENGTHS = {"m": 1.0, "cm": 1e-2, "mm": 1e-3, "um": 1e-6, "in": 0.0254}
_SIZES = [
    _ANGLES,
    _LENGTHS,
    {f"{name}/s": size for name, size in _ANGLES.items()} | {"rpm": 2 * math.pi / 60},
    {f"{name}/s": size for name, size in _LENGTHS.items()},
    {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9},
    {"N": 1.0, "kN": 1e3},
    {"Nm": 1.0, "Nmm": 1e-3},
    {"fraction": 1.0, "percent": 1e-2},
]
"""For each quantity, the size of each of its units."""
KNOWN = [name for sizes in _SIZES for name in sizes]
_WORDS = {
    "rad": "radian",
    "deg": "degree °",
    "turn": "rev revolution",
    "m": "metre meter",
    "cm": "centimetre centimeter",
    "mm": "millimetre millimeter",
    "um": "µm μm micrometre micrometer",
    "in": "inch inches",
    "s": "sec second",
    "N": "newton",
    "Nm": "n*m n.m n·m",
    "percent": "%",
}
_SPELLINGS = {word + end: name for name, words in _WORDS.items() for word in words.split() for end in ("", "s")}
_SPELLINGS |= {"rads": "rad", "degs": "deg", "turns": "turn"}
_SPELLINGS |= {name.lower(): name for name in KNOWN if name != "Nm"}  # nm would be nanometres


def spelled(text: str) -> str:
    """A known unit in its one spelling. Any other is only a name, and stays as it is."""
    return "/".join(_SPELLINGS.get(part.strip().lower(), part.strip()) for part in text.split("/"))


def meant(unit: str) -> str | None:
    """The known unit of which this may be a misspelling."""
    close = [] if unit in KNOWN else difflib.get_close_matches(unit.lower(), _SPELLINGS, 1, 0.8)
    return _SPELLINGS[close[0]] if close else None


def factor(old: str, new: str) -> float | None:
    """None if the one cannot be converted into the other."""
    return 1.0 if old == new else next((each[old] / each[new] for each in _SIZES if {old, new} <= each.keys()), None)


def is_usual(unit: str) -> bool:
    """False for one such as `deg` or `mm`, which values of no stated unit are not taken to be in."""
    return all(sizes.get(unit, 1) == 1 for sizes in _SIZES)


def full_turn(unit: str) -> float | None:
    return factor("turn", unit)
