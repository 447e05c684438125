"""Statistics as strict JSON, and back."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np

from epireel.readers.training.figures import FIGURES, are_figures
from epireel.schema import jsontext
from epireel.schema.errors import UsageError


class _Node(msgspec.Struct, forbid_unknown_fields=True):
    figures: dict[str, Any] | None = None
    groups: "list[tuple[str | bool | int | float | None, _Node]] | None" = None
    """Pairs, since the keys of a JSON object can only be text."""


class _File(msgspec.Struct):
    format: Literal["epireel-stats"]
    version: Literal[1]
    stats: _Node


def save_stats(stats: Mapping[Any, Any], path: str | os.PathLike[str]) -> None:
    """Write statistics to a strict JSON file, from which `load_stats` gives them back equal.

        epireel.save_stats({"state": store.stats("state"), "action": store.stats("action")}, "stats.json")

    Args:
        stats: what `Store.stats` gave, with or without `by`, or a mapping from names to such.
        path: a local file, which is replaced.

    Raises:
        UsageError: these are not statistics, or the file cannot be written.
    """
    content = {"format": "epireel-stats", "version": 1, "stats": _encoded(stats)}
    try:
        Path(path).write_text(json.dumps(jsontext.strict(content), allow_nan=False, indent=1) + "\n", "utf-8")
    except OSError as error:
        raise UsageError(f"{path} cannot be written: {error.strerror}.") from None


def load_stats(path: str | os.PathLike[str]) -> dict[Any, Any]:
    """Read what `save_stats` wrote.

        normalizer = epireel.Normalizer(epireel.load_stats("stats.json"))

    Args:
        path: a local file.

    Returns:
        The mapping that was saved, with its arrays.

    Raises:
        UsageError: the file cannot be read, or does not hold statistics.
    """
    try:
        values = jsontext.read_edited(Path(path))
        if len(values) != 1:
            raise ValueError(f"it holds {len(values)} JSON values")
        return _decoded(msgspec.convert(values[0], _File).stats)
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, TypeError, OverflowError) as error:
        raise UsageError(f"{path} is not a file of save_stats: {error}.") from None


def _encoded(stats: Any) -> dict[str, Any]:
    if are_figures(stats) and set(FIGURES) <= set(stats):
        return {"figures": dict(stats)}
    if not isinstance(stats, Mapping) or not all(isinstance(key, str | int | float | None) for key in stats):
        raise UsageError(
            f"save_stats takes what store.stats() gave, or a mapping from names to that, not {stats!r:.80}."
        )
    return {"groups": [[key, _encoded(each)] for key, each in stats.items()]}


def _decoded(node: _Node) -> dict[Any, Any]:
    if node.figures is None and node.groups is not None:
        if len(groups := {key: _decoded(each) for key, each in node.groups}) < len(node.groups):
            raise ValueError("a group stands twice")
        return groups
    if node.figures is None or node.groups is not None or not set(FIGURES) <= set(node.figures):
        raise ValueError(f"statistics need either groups, or the figures {', '.join(FIGURES)}")
    arrays = {name: np.array(node.figures[name], np.float64) for name in FIGURES}  # this reads "NaN" too
    counts = arrays["count"]
    if len({each.shape for each in arrays.values()}) > 1 or not ((counts >= 0) & (counts < 2**63)).all():
        raise ValueError("its figures differ in shape, or a count is wrong")
    arrays["count"] = counts.astype(np.int64)
    return node.figures | {name: values[()] for name, values in arrays.items()}
