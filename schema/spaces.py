"""The names of a vector's values, and the name of its space. Episodes are pooled only within one space."""

import re
from typing import Any, TypeVar

import msgspec

from epireel.schema.record import Description

D = TypeVar("D", bound=Description)

_DEFAULT = re.compile(r"(?P<dataset>.+/)?(state|action)-\d+(?P<digest>[-+][0-9a-f]{6})?(?P<robot>@.*)?", re.DOTALL)
"""A default space, after the source's name and a slash."""
_GENERIC_WORDS = {
    *("observation", "obs", "state", "action", "motor", "dim", "dimension", "value", "val", "feature", "element"),
    *("item", "index", "idx", "data", "col", "column", "unknown"),
}


def declared_names(names: Any, width: int) -> list[str] | None:
    """The `names` of a LeRobot feature as a plain list, or None if their count does not fit.

        names = declared_names({"motors": ["pan", "lift"]}, 2)

    They come as a list, a list inside a list, a mapping of lists, or a mapping to each one's index.
    """
    flat = _flat(names)
    if isinstance(names, dict) and len(set(flat)) < len(flat):  # only the groups tell left from right
        flat = [f"{group}_{name}" for group, own in names.items() for name in _flat(own)]
    return flat if len(flat) == width else None


def _flat(names: Any) -> list[str]:
    if isinstance(names, dict) and names and all(type(index) is int for index in names.values()):
        return sorted(names, key=names.__getitem__)
    if isinstance(names, dict | list):
        return [name for item in (names.values() if isinstance(names, dict) else names) for name in _flat(item)]
    return [] if names is None else [str(names)]


def are_placeholders(names: list[str]) -> bool:
    """Whether the names only count the values, and say nothing of what they are.

    is_unnamed = are_placeholders(["motor_0", "motor_1"])
    """
    stems = {re.sub(r"\d+", "", name.lower()) for name in names}
    words = {word.removesuffix("s") for stem in stems for word in re.findall(r"[^\W_]+", stem)}
    numbers = ["".join(re.findall(r"\d+", name)).lstrip("0") or "0" for name in names]
    is_counted = any(numbers == [str(first + n) for n in range(len(names))] for first in (0, 1))
    is_one_word = len(stems) == 1 and words <= {word.removesuffix("s") for word in _GENERIC_WORDS}
    return (is_counted and is_one_word) or (len(names) > 1 and len(set(names)) == 1)


def qualified_space(space: str | None, source: str, episode_id: str, embodiment: str | None) -> str | None:
    """A default space is named after a width, which says nothing of the robot. So this adds `@` and the embodiment.

    One that is named after a dataset takes the id's prefix and folders, which tell two datasets of one name apart.
    Applying this again changes nothing.
    """
    if not space or not space.startswith(f"{source}/") or not (match := _DEFAULT.fullmatch(space, len(source) + 1)):
        return space
    if match["dataset"] and (match["digest"] or "").startswith("-"):
        return space  # it is named after a robot, and the suffix is a digest of its names
    folder = episode_id.rpartition("/")[0] + "/"
    if match["dataset"] and folder.endswith(f"/{match['dataset']}"):
        space = folder + space[match.end("dataset") :]
    return f"{space}@{embodiment}" if embodiment and not match["robot"] else space


def qualify_spaces(description: D, episode_id: str) -> D:
    """Apply `qualified_space` to the state and the action. Gives the same object if nothing changes."""
    vectors = {}
    for part, vector in (("state", description.state), ("action", description.action)):
        space = qualified_space(vector.space, description.source, episode_id, description.embodiment)
        if space != vector.space:
            vectors[part] = msgspec.structs.replace(vector, space=space)
    return msgspec.structs.replace(description, **vectors) if vectors else description
