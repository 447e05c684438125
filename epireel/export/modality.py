"""GR00T's meta/modality.json: the named parts of the state and the action, the cameras, and where the task is."""

import re
from itertools import groupby
from typing import Any

from epireel.export.features import Form
from epireel.export.plan import Plan

_VECTORS = {"state": "observation.state", "action": "action"}
_ELEMENT = re.compile(r"[_.](\d+|q?[xyzw]|r\d\d)$")
"""The end of a name that counts a joint, or picks an axis or an entry of a rotation."""


def modality_of(plan: Plan) -> dict[str, Any]:
    """An imported dataset's own, else made from the names."""
    if plan.origin and plan.origin.modality:
        return plan.origin.modality
    columns, cameras = plan.features.columns, plan.features.cameras
    return {
        **{part: _parts(plan.value_names[part]) if key in columns else {} for part, key in _VECTORS.items()},
        "video": {camera.name: {"original_key": key} for key, camera in cameras.items() if camera.form is Form.VIDEO},
        "annotation": {"human.task_description": {"original_key": "task_index"}},
    }


def _parts(names: list[str]) -> dict[str, dict[str, int]]:
    """Neighbours whose names differ only in their end are one part. GR00T splits its keys at dots."""
    parts, start = dict[str, dict[str, int]](), 0
    for stem, run in groupby(re.sub(r"\W", "_", _ELEMENT.sub("", name)) for name in names):
        while not stem or stem in parts:
            stem += f"_{start}"
        parts[stem] = {"start": start, "end": (start := start + len(list(run)))}
    return parts
