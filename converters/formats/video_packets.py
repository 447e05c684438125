"""H.264 or HEVC that comes as messages with start codes, as a stream's pictures. It is put into a temporary MP4."""

import re
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Literal

import numpy as np

from epireel.converters.formats.video_file import VideoFile, explaining_errors
from epireel.schema.errors import SourceError
from epireel.schema.video import remux
from epireel.schema.video.bitstream import is_slice, nal_type

_UNIT = re.compile(rb"\0\0\x01(?=(...))", re.DOTALL)
_KEYFRAMES = {"h264": range(5, 6), "hevc": range(16, 22)}
_PARAMETER_SETS = {"h264": {7, 8}, "hevc": {32, 33, 34}}
_H264_RECOVERY_POINT = b"\6\6"
_HEVC_SKIPPED_LEADING = (8, 9)


class VideoPackets(VideoFile):
    """Video whose packets are in messages, and are copied. A problem with it is a SourceError that names it.

        video = VideoPackets("/top/video", "h264", len(messages), lambda number: messages[number].data)

    It may begin between keyframes. A frame may be spread over messages, and parameter sets may have their own. It has
    the attributes of a VideoFile, and these:

    Attributes:
        messages: for each frame, in decoding order, the number of the message in which it begins.
        is_key: likewise, whether it is a keyframe.
        skipped: the numbers of the messages with frames that cannot be decoded, since their keyframe came earlier.

    Args:
        name: what the record calls it.
        codec: "h264" or "hevc", with start codes.
        count: the number of messages.
        read: gives the bytes of a message.
        fps: for players of the stored chunks.
    """

    def __init__(
        self, name: str, codec: Literal["h264", "hevc"], count: int, read: Callable[[int], bytes], fps: float = 30
    ) -> None:
        frames, self.skipped = _frames(name, codec, map(read, range(count)))
        self.messages = [frame.message for frame in frames]
        folder = tempfile.mkdtemp(prefix="epireel-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        path, self.is_key = Path(folder, "video.mp4"), np.array([frame.is_key for frame in frames])
        packets = (b"".join(map(read, frame.pieces)) for frame in frames)
        rate = Fraction(min(max(fps, 1e-2), 1e4)).limit_denominator(100)
        try:
            with explaining_errors(path):
                first = next(packets)
                remux.mux_bare(str(path), codec, first, rate, chain([first], packets), self.is_key)
            super().__init__(path, name)
        except SourceError as error:
            cause = str(error).replace(str(path), "it").rstrip(".")
            raise SourceError(f"{name} is damaged {codec} video: {cause}.") from None


@dataclass
class _Frame:
    message: int
    is_key: bool
    pieces: list[int] = field(default_factory=list)


def _frames(name: str, codec: str, messages: Iterator[bytes]) -> tuple[list[_Frame], list[int]]:
    """Those from the first keyframe on, and the messages in which the others begin."""
    frames, skipped, waiting, seen = list[_Frame](), list[int](), list[int](), set[int]()
    current, keyframes = None, 0
    for number, message in enumerate(messages):
        heads = _UNIT.findall(message)
        kinds = [nal_type(codec, head) for head in heads]
        slices = [(kind, head) for kind, head in zip(kinds, heads, strict=True) if is_slice(codec, kind)]
        # In both codecs, the first bit of a slice's header is set where a picture begins.
        begun = [kind for kind, head in slices if head[1 if codec == "h264" else 2] & 128]
        if len(begun) > 1:
            raise SourceError(f"Message {number} of {name} holds {len(begun)} frames, so their times are unknown.")
        if not slices:
            waiting += [number] if heads else []
            seen.update(kinds)
        elif not begun:
            if current:
                current.pieces.append(number)
        else:
            recovers = codec == "h264" and any(head.startswith(_H264_RECOVERY_POINT) for head in heads)
            is_key = begun[0] in _KEYFRAMES[codec] or recovers
            has_begun = bool(frames) or (is_key and _PARAMETER_SETS[codec] <= {*seen, *kinds})
            keyframes += is_key and has_begun
            if has_begun and not (codec == "hevc" and keyframes == 1 and begun[0] in _HEVC_SKIPPED_LEADING):
                frames.append(current := _Frame(number, is_key, [*waiting, number]))
                waiting = []
            else:
                current = None
                skipped.append(number)
    if not frames:
        raise SourceError(f"{name} has no {codec} keyframe with its parameter sets, so none of it can be decoded.")
    return frames, skipped
