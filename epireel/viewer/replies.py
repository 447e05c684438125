"""The actions that a policy answered a replay with, drawn over the recorded ones."""

import numpy as np

from epireel.display.panels import Panel, legible_parts, names_and_units, valid_values
from epireel.readers.episode import Episode
from epireel.readers.filters import has_key
from epireel.schema.spans import Array


def reply_panels(data: Episode, chunks: dict[int, Array]) -> list[Panel]:
    """`chunks` are by the row of their request, ascending."""
    recorded = valid_values(data, "action") if has_key(data.key_info, "action") else np.empty((data.frames, 0))
    widths = sorted({chunk.shape[1] for chunk in chunks.values()}, key=lambda width: width != recorded.shape[1])
    panels = []
    for width in widths:
        saved = _by_row({row: chunk for row, chunk in chunks.items() if chunk.shape[1] == width}, data.frames, width)
        panels += _over(data, recorded, saved) if width == recorded.shape[1] else _alone(saved, recorded.shape[1])
    return panels


def _by_row(chunks: dict[int, Array], frames: int, width: int) -> Array:
    """Each row has what the latest request at or before it gave for it, as a robot would have had."""
    saved = np.full((frames, width), np.nan)
    for row, chunk in chunks.items():
        saved[row : row + len(chunk)] = chunk[: max(frames - row, 0)]
    return np.where(np.isfinite(saved), saved, np.nan)


def _over(data: Episode, recorded: Array, saved: Array) -> list[Panel]:
    names, units = names_and_units(data, "action", saved.shape[1])
    apart = np.abs(saved - recorded)
    counts = (~np.isnan(apart)).sum(axis=1)
    figures = np.stack([np.fmax.reduce(apart, axis=1), np.nansum(apart, axis=1) / np.where(counts, counts, np.nan)], 1)
    panels = [Panel("disagreement", ["largest", "mean"], ["", ""], figures, "over the action's values")]
    for title, part in legible_parts("action", names, list(range(len(names)))).items():
        own_names, own_units = [names[i] for i in part], [units[i] for i in part]
        panels.append(Panel(title, own_names, own_units, recorded[:, part], "the policy's is dotted", saved[:, part]))
    return panels


def _alone(saved: Array, recorded_width: int) -> list[Panel]:
    """Which value would stand for which cannot be known."""
    width = saved.shape[1]
    names, note = [f"reply_{n}" for n in range(width)], f"{width} values, and the recorded action has {recorded_width}"
    return [
        Panel(title, [names[i] for i in part], [""] * len(part), saved[:, part], note)
        for title, part in legible_parts("reply", names, list(range(width))).items()
    ]
