"""What the records of earlier releases mean, where later ones say more. Nothing stored is changed."""

from typing import Any

import msgspec

from epireel.schema.record import Record, Requirement
from epireel.schema.spaces import described_of_robot, keys_in

_DEFAULT_TASK = "stack the cubes"
_INTRINSICS = ["fx", "fy", "ppx", "ppy", "width", "height"]
_RENAMED_SPACES = {f"react/{axis}-up-motion": f"react/{axis}-up-next-poses" for axis in "yz"}


def same_space(space: str | None) -> str | None:
    """1.0.0 misnamed a space. Its episodes are still pooled with later ones, whose values mean the same."""
    return _RENAMED_SPACES.get(space or "", space)


def names_of_space(space: Any) -> list[Any]:
    """What a selection by this action space matches."""
    return next(([old, new] for old, new in _RENAMED_SPACES.items() if space in (old, new)), [space])


def with_robots_spaces(record: Record) -> Record:
    """1.1.0 named default spaces after the width alone."""
    if (renamed := described_of_robot(record, record.id)) is record:
        return record
    return msgspec.structs.replace(renamed, keys=keys_in(record.keys, renamed.state.space, renamed.action.space))


def upgraded(record: Record) -> Record:
    record = with_robots_spaces(record)
    if record.plots is not None:  # every later release writes it
        return record
    scalars = [name for name, key in record.keys.items() if not key.shape and key.dtype == "float32"]
    tactile = [name for name, key in record.keys.items() if key.kind == "tactile"]
    return msgspec.structs.replace(
        record,
        request=msgspec.structs.replace(record.request, task=_DEFAULT_TASK),
        intrinsics=_INTRINSICS,
        declared_fps=30.0 if record.source == "react" else None,
        derived={stream: _derived_in_react(stream) for stream in record.streams if record.source == "react"},
        plots={stream: [name for name in scalars if name.startswith(f"{stream}_")] for stream in tactile},
    )


def has_outdated_mask(record: Record) -> bool:
    """Whether its table lacks the moved marks. Up to 1.1.0, marks did not follow a shift."""
    return Requirement.MOVED_MARKS not in record.requires and bool(record.moved_marks)


def _derived_in_react(stream: str) -> list[str]:
    kind, _, side = stream.partition("_")
    if kind == "tactile":
        return ["tactile_*", "force_*", "intensity_spikes", f"force_{side}_*", f"tactile_*_{side[:1].upper()}"]
    return [] if kind == "depth" else ["cam_corruption"]
