"""What was written of a camera, and how meta/info.json must then declare it."""

from collections import Counter
from dataclasses import dataclass

import pyarrow as pa

from ..schema.spans import Array
from .features import Camera, Declared, Form
from .packets import Obstacle

_ENCODER_SETTINGS = {f"video.{name}" for name in ("g", "crf", "preset", "fast_decode", "extra_options")}


@dataclass(frozen=True)
class VideoFormat:
    codec: str
    pixel_format: str
    is_original: bool
    """Whether the packets are those that the source's encoder made."""


@dataclass(frozen=True)
class Video:
    histograms: Array
    format: VideoFormat
    lead: int
    """The frames before the first row's."""
    why_encoded: Obstacle | None = None
    hides_keyframes: bool = False


@dataclass(frozen=True)
class Images:
    histograms: Array
    column: pa.Array | None
    """None for a link."""
    are_copied: bool


def declaration(camera: Camera, formats: Counter[VideoFormat], fps: float) -> Declared:
    """As it was declared, but for what is no longer so. Of several formats, it names the commonest."""
    declared, (height, width) = dict(camera.declared), camera.key.shape[:2]
    shape, names = declared.get("shape"), declared.get("names")
    first_name = names[0] if isinstance(names, list) and names else None
    channels_first = [camera.channels, height, width]
    if shape not in ([height, width, camera.channels], channels_first, list(camera.key.shape)):
        declared["shape"] = (
            channels_first if first_name in ("channel", "channels") else [height, width, camera.channels]
        )
    facts: Declared = {"video.height": height, "video.width": width, "video.channels": camera.channels}
    stale = set[str]()
    if camera.form is Form.VIDEO:
        ((usual, _),) = formats.most_common(1)
        facts |= {"video.fps": fps, "video.codec": usual.codec, "video.pix_fmt": usual.pixel_format, "has_audio": False}
        stale = set() if usual.is_original else _ENCODER_SETTINGS
    for member in ("info", "video_info"):
        if isinstance(details := declared.get(member), dict):
            declared[member] = {name: facts.get(name, value) for name, value in details.items() if name not in stale}
    return declared | {"dtype": "video" if camera.form is Form.VIDEO else "image"}
