"""When values mean the same: the names of a vector's elements, and the space of one that its source did not name."""

import re
from typing import Any, TypeVar

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epireel.schema.record import Description, Key

D = TypeVar("D", bound=Description)

_DEFAULT = re.compile(r"(?P<dataset>.+/)?(state|action)-\d+(?P<mark>[-+][0-9a-f]{6})?(?P<robot>@.*)?", re.DOTALL)
"""After the source's name and a slash."""
_MAY_BE_DEFAULT = r"/(state|action)-\d+"
_EMPTY_WORDS = {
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
    is_one_word = len(stems) == 1 and words <= {word.removesuffix("s") for word in _EMPTY_WORDS}
    return (is_counted and is_one_word) or (len(names) > 1 and len(set(names)) == 1)


def of_robot(space: str | None, source: str, episode_id: str, embodiment: str | None) -> str | None:
    """A space that is named after a width says nothing of the robot, so it gets `@` and the embodiment.

    One that is named after a dataset takes the id's prefix and folders, which tell two datasets of one name apart.
    Applying this again changes nothing, and so it serves both new records and those of earlier releases.
    """
    if not space or not space.startswith(f"{source}/") or not (match := _DEFAULT.fullmatch(space, len(source) + 1)):
        return space
    if match["dataset"] and (match["mark"] or "").startswith("-"):
        return space  # it is named after a robot, and the mark is that of its names
    folder = episode_id.rpartition("/")[0] + "/"
    if match["dataset"] and folder.endswith(f"/{match['dataset']}"):
        space = folder + space[match.end("dataset") :]
    return f"{space}@{embodiment}" if embodiment and not match["robot"] else space


def described_of_robot(description: D, episode_id: str) -> D:
    vectors = {}
    for part, vector in (("state", description.state), ("action", description.action)):
        if (space := of_robot(vector.space, description.source, episode_id, description.embodiment)) != vector.space:
            vectors[part] = msgspec.structs.replace(vector, space=space)
    return msgspec.structs.replace(description, **vectors) if vectors else description


def keys_in(keys: dict[str, Key], state_space: str | None, action_space: str | None) -> dict[str, Key]:
    spaces = {"state": state_space, "state_valid": state_space, "action": action_space}
    return {
        name: msgspec.structs.replace(key, space=spaces[name]) if name in spaces else key for name, key in keys.items()
    }


def catalog_of_robots(catalog: pa.Table) -> pa.Table:
    """`of_robot` for a catalog that an earlier release may have written."""
    names = ("state_space", "action_space")
    used = {space for name in names for space in catalog[name].unique().to_pylist() if space}
    if not any(re.search(_MAY_BE_DEFAULT, space) for space in used):
        return catalog
    # The episodes of a folder are nearly always alike, so each kind is worked out once.
    folders = pc.replace_substring_regex(catalog["id"], "[^/]*$", "")
    parts = [catalog[name].combine_chunks() for name in (*names, "source", "embodiment", "keys")]
    codes = [pc.dictionary_encode(each).indices.fill_null(-1).to_numpy() for each in (*parts, folders.combine_chunks())]
    kinds = np.zeros(len(catalog), np.int64)
    for each in codes:
        _, firsts, kinds = np.unique(kinds * (int(each.max()) + 2) + each + 1, return_index=True, return_inverse=True)
    rows, is_changed = catalog.select(["id", *names, "source", "embodiment", "keys"]).take(firsts).to_pylist(), False
    for row in rows:
        spaces = {name: of_robot(row[name], row["source"], row["id"], row["embodiment"]) for name in names}
        if any(spaces[name] != row[name] for name in names):
            keys = keys_in(msgspec.json.decode(row["keys"], type=dict[str, Key]), **spaces)
            row.update(spaces, keys=msgspec.json.encode(keys).decode())
            is_changed = True
    for name in (*names, "keys") if is_changed else ():
        field = catalog.schema.field(name)
        values = pa.array([row[name] for row in rows], field.type).take(kinds)
        catalog = catalog.set_column(catalog.schema.get_field_index(name), field, values)
    return catalog
