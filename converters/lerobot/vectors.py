"""The names of a dataset's state and action, and the space in which their values mean the same."""

import hashlib
import json
from typing import Any

from ..api import Vector
from .info import STATE, Info, number_in


def vector(info: Info, key: str, width: int, dataset: str) -> Vector:
    """Datasets share a space only where they name the same robot and the same values."""
    part = "state" if key == STATE else "action"
    declared = _flat_names(info.features.get(key, {}).get("names"))
    names = _modality_names(info, part, key, width, declared) or (declared if len(declared) == width else None)
    if names and info.robot:
        mark = hashlib.sha256(json.dumps(names).encode()).hexdigest()[:6]
        return Vector(f"lerobot/{info.robot}/{part}-{width}-{mark}", names)
    return Vector(f"lerobot/{dataset}/{part}-{width}", names or [f"{part}_{number}" for number in range(width)])


def _modality_names(info: Info, part: str, key: str, width: int, declared: list[str]) -> list[str] | None:
    slices = (info.modality or {}).get(part)
    names, is_used = list(declared) if len(declared) == width else [f"{part}_{n}" for n in range(width)], False
    for name, piece in slices.items() if isinstance(slices, dict) else ():
        if isinstance(piece, dict) and piece.get("original_key") in (None, key):
            start, stop = number_in(piece.get("start")), number_in(piece.get("end"))
            if 0 <= start < stop <= width:
                names[int(start) : int(stop)] = [f"{name}_{n}" for n in range(int(stop) - int(start))]
                is_used = True
    return names if is_used else None


def _flat_names(names: Any) -> list[str]:
    """They come as a list, a list inside a list, a mapping of lists, or a mapping to each one's index."""
    if isinstance(names, dict) and names and all(type(index) is int for index in names.values()):
        return sorted(names, key=names.__getitem__)
    if isinstance(names, dict | list):
        return [name for item in (names.values() if isinstance(names, dict) else names) for name in _flat_names(item)]
    return [] if names is None else [str(names)]
