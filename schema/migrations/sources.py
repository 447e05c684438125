"""Which inputs of a recording the built-in sources of earlier releases read.

A fingerprint covers the inputs that were read. An episode of an earlier release must still count as unchanged, so its
fingerprint is also compared with that of the earlier inputs. Where those follow from today's Recording, they are
here. React and LeRobot need their own readers to find them, and set `Recording.formerly` themselves.
"""

from dataclasses import replace
from typing import Any, TypeVar

_Recording = TypeVar("_Recording")
"""`converters.api.Recording`, which the schema may not import."""

_KARMA_ENDINGS = (".mcap", "-images-rgb.mp4", "-rgb-timestamp.npy", "session_meta.json")
_PH2D_METADATA = "ph2d_metadata.json"


def with_earlier_inputs(source: str, recording: _Recording) -> _Recording:
    """The recording, with `formerly` set if an earlier release of that source read less of it."""
    today: Any = recording
    changes: dict[str, Any] = {}
    if source == "karma":
        # 1.0.0 read no stereo pair, and no metadata file in another letter case.
        files = {name: file for name, file in today.files.items() if file.name.endswith(_KARMA_ENDINGS)}
        changes = {"files": files} if len(files) < len(today.files) else {}
    elif source == "ph2d" and (metadata := today.side_files.get(_PH2D_METADATA)):
        # 1.0.0 read no metadata file in another letter case.
        changes = {"shaped_by": {"folder": None}} if metadata.name != _PH2D_METADATA else {}
    return replace(today, formerly=replace(today, **changes)) if changes else recording
