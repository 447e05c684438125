"""A store's windows and statistics, in the forms that openpi takes. Neither needs openpi or LeRobot."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from epireel.schema.errors import UsageError

__all__ = ["as_lerobot_item", "save_norm_stats"]

_NAMES = ("mean", "std", "q01", "q99")


def as_lerobot_item(sample: Mapping[str, Any]) -> dict[str, Any]:
    """A `transform` that gives a window the keys and shapes that openpi's data configs expect from LeRobot.

        windows = store.windows(1, offsets={"action": range(50)}, transform=as_lerobot_item)

    Return such windows from openpi's `create_torch_dataset`. Keep the config's `repo_id` a relative path, since openpi
    joins it to its folders of assets and checkpoints. openpi reads at random, so use a store with the `seek` profile.

    Args:
        sample: a window.

    Returns:
        A new mapping. `state` becomes `observation.state`, and a colour stream `observation.images.<name>`, as uint8
        with its channels first. Both lose their time axis if it has one row. `task` becomes `prompt`, unless it is
        empty. The rest, `action` among it, is as it was.
    """
    item: dict[str, Any] = {}
    for name, value in sample.items():
        if name == "task":
            item |= {"prompt": value} if value else {}
        elif name == "state":
            item["observation.state"] = _without_time(value)
        elif isinstance(value, np.ndarray) and value.ndim == 4 and value.dtype == np.uint8:
            item[f"observation.images.{name}"] = _without_time(value.transpose(0, 3, 1, 2))
        else:
            item[name] = value
    return item


def _without_time(rows: Any) -> Any:
    return rows[0] if len(rows) == 1 else rows


def save_norm_stats(folder: str | os.PathLike[str], *, state: Mapping[str, Any], actions: Mapping[str, Any]) -> Path:
    """Write openpi's `norm_stats.json`, in place of its `compute_norm_stats.py`.

        save_norm_stats("assets/my_config/my_data", state=store.stats("state"), actions=store.stats("action"))

    openpi normalises after the config's data transforms. For `DeltaActions`, give `stats` the arguments `offsets`,
    `pooled=True`, `relative_to` and `dims`. If a transform changes the values in another way, run openpi's script. That
    script estimates its quantiles and counts the padding of chunks, so its results differ a little.

    Args:
        folder: where openpi looks, which is `assets/<config>/<repo_id>`. It is made, and a file there is replaced.
        state: what `store.stats` gave for the state.
        actions: what it gave for the actions, as they are after the config's data transforms.

    Returns:
        The file's path.

    Raises:
        UsageError: the statistics are not those of one vector, or an element has no valid value.
    """
    stats = {name: _checked(name, given) for name, given in (("state", state), ("actions", actions))}
    path = Path(folder).expanduser() / "norm_stats.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"norm_stats": stats}, indent=2) + "\n")
    return path


def _checked(name: str, given: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(given, Mapping) or not all(np.ndim(given.get(each, 0)) for each in _NAMES):
        raise UsageError(f"{name} must be what store.stats gives for a vector, without `by`.")
    values = np.array([given[each] for each in _NAMES], float)
    if lacking := np.unique(np.nonzero(~np.isfinite(values))[-1]).tolist():
        raise UsageError(
            f"{name} has no valid value in the elements {', '.join(map(str, lacking))}, so openpi would train on NaN. "
            "Select episodes that have them, or fill in your own values."
        )
    return dict(zip(_NAMES, values.tolist(), strict=True))
