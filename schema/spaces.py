"""The names of a vector's values, and the name of its space. Episodes are pooled only within one space."""

import math
import re
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from epireel.schema.record import Description, Key

D = TypeVar("D", bound=Description)

_DEFAULT = re.compile(r"(?P<dataset>.+/)?(state|action)-\d+(?P<digest>[-+][0-9a-f]{6})?(?P<robot>@.*)?", re.DOTALL)
"""A default space, after the source's name and a slash."""
_GENERIC_WORDS = {
    *("observation", "obs", "state", "action", "motor", "dim", "dimension", "value", "val", "feature", "element"),
    *("item", "index", "idx", "data", "col", "column", "unknown"),
}
_WHOLE = {
    "state": re.compile(r"((observations?|obs) )?((robot )?states?|proprio(ception)?|qpos|agent pos)"),
    "action": re.compile(r"actions?"),
}
_STATE_WORDS = re.compile(r"\b(states?|proprio|qpos|joints?|gripper|eef?|tcp|end effector|(cartesian|robot) pos\w*)\b")
_ACTION_WORDS = re.compile(r"\b(actions?|commands?|cmd|target)\b")
_NEITHER = re.compile(
    r"\b(annotation|next|prev|previous|last|env|environment|object|is|valid|mask|index|idx|id|time\w*|stamp|type|seq"
    r"|layout|number)\b"
)
_NO_POSITION = re.compile(r"\b(q?vel\w*|speed|eff|efforts?|torques?|forces?|currents?|acc\w*|temp\w*)\b")


def vector_candidates(part: str, widths: Mapping[str, int]) -> list[str]:
    """The keys that may hold the "state" or the "action", by their usual spellings. `widths` has those of all vectors.

        keys = vector_candidates("action", {"state": 8, "actions": 7, "reward": 1})

    A vector that names the whole, such as `actions`, goes before those that name parts, such as `action.gripper`. A
    lone part of one number is no candidate, and a speed or a force is none for the state.
    """
    spoken = {key: " ".join(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", key).lower())) for key in widths}
    whole = [key for key, words in spoken.items() if _WHOLE[part].fullmatch(words)]
    if any(widths[key] > 1 for key in whole):
        return whole
    named = {key: words for key, words in spoken.items() if not _NEITHER.search(words)}
    parts = [key for key, words in named.items() if _ACTION_WORDS.search(words)]
    if part == "state":
        others = {key: words for key, words in named.items() if key not in parts and not _NO_POSITION.search(words)}
        parts = [key for key, words in others.items() if _STATE_WORDS.search(words)]
    return list(dict.fromkeys(whole + parts)) if sum(widths[key] for key in parts) > 1 else whole


def column_widths(description: Description, keys: Mapping[str, Key]) -> dict[str, int]:
    """Those of an episode's own columns that have a number or a vector a row, by the source's names for them."""
    ours = ("state", "state_valid", "action", "action_valid")
    vectors = {name: key for name, key in keys.items() if name not in ours and len(key.shape) < 2}
    return {description.original_keys.get(name, name): math.prod(key.shape) for name, key in vectors.items()}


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
