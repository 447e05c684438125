"""The names of a dataset's state and action, and the space in which their values mean the same."""

import hashlib
import json

from epireel.converters.api import Vector, are_placeholders, declared_names
from epireel.converters.lerobot.info import STATE, Info, number_in


def vector(info: Info, key: str, width: int, dataset: str) -> Vector:
    """Datasets share a space only where they name the same robot and the same values."""
    part = "state" if key == STATE else "action"
    declared = declared_names(info.features.get(key, {}).get("names"), width)
    own = declared or [f"{part}_{number}" for number in range(width)]
    names = _with_modality(info, part, key, own)
    # A modality names whole slices, and would hide the order of the joints within them.
    if not (telling := next((each for each in (own, names) if not are_placeholders(each)), None)):
        return Vector(f"lerobot/{dataset}/{part}-{width}", names)
    mark = hashlib.sha256(json.dumps(telling).encode()).hexdigest()[:6]
    if info.robot:
        return Vector(f"lerobot/{info.robot}/{part}-{width}-{mark}", names)
    return Vector(f"lerobot/{dataset}/{part}-{width}+{mark}", names)


def _with_modality(info: Info, part: str, key: str, own: list[str]) -> list[str]:
    slices, names = (info.modality or {}).get(part), list(own)
    for name, piece in slices.items() if isinstance(slices, dict) else ():
        if isinstance(piece, dict) and piece.get("original_key") in (None, key):
            start, stop = number_in(piece.get("start")), number_in(piece.get("end"))
            if 0 <= start < stop <= len(own):
                names[int(start) : int(stop)] = [f"{name}_{n}" for n in range(int(stop) - int(start))]
    return names
