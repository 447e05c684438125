"""What the files of a karma episode are called."""

import re

META = "session_meta.json"
VIDEO_SUFFIX = "-images-rgb.mp4"
TIMES_SUFFIX = "-rgb-timestamp.npy"
_VIDEO = re.compile(r"(.*)-images-rgb(?:-(\w+)_rgb)?\.mp4", re.DOTALL)


def camera_of(file: str) -> tuple[str, str] | None:
    """For a video, its node and its camera. The two eyes of a stereo node are two cameras with one timestamp file."""
    match = _VIDEO.fullmatch(file)
    return (match[1], f"{match[1]}_{match[2]}" if match[2] else match[1]) if match else None
