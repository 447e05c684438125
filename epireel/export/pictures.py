"""What was written of a camera, and how meta/info.json must then declare it."""

from collections import Counter
from dataclasses import dataclass

import pyarrow as pa

from epireel.export.features import DETAILS, HAS_AUDIO, Camera, Declared, Form
from epireel.export.packets import Obstacle
from epireel.schema.spans import Array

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
    encoded_frames: int = 0
    is_lossless: bool = False
    """Whether those were encoded without loss."""
    why_encoded: Obstacle | None = None
    """If all of them were."""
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
        # LeRobot's editing tools stop at a pixel format that their encoder for the codec lacks.
        pixel_format = None if (usual.codec, usual.pixel_format) == ("h264", "gbrp") else usual.pixel_format
        facts |= {"video.fps": fps, "video.codec": usual.codec, "video.pix_fmt": pixel_format}
        stale = set() if usual.is_original else _ENCODER_SETTINGS
    facts |= dict.fromkeys(HAS_AUDIO, False)
    for member in DETAILS:
        if isinstance(details := declared.get(member), dict):
            kept = [name for name in details if name not in stale and not name.startswith("audio.")]
            declared[member] = {name: facts.get(name, details[name]) for name in kept}
    if camera.key.kind == "tactile":
        declared["info"] = (own if isinstance(own := declared.get("info"), dict) else {}) | {"is_tactile": True}
    return declared | {"dtype": "video" if camera.form is Form.VIDEO else "image"}
