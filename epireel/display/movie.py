"""Pictures as an MP4 that browsers play: H.264, 4:2:0, and of a bounded size."""

import io
from collections.abc import Iterable
from fractions import Fraction

import av
import cv2

from ..common.machine import usable_cores
from ..schema.spans import Array
from .previews import Size

# What OpenCV's conversion gives. Untagged, browsers would guess by the picture's size.
_COLOURS = "colormatrix=smpte170m:colorprim=bt709:transfer=iec61966-2-1"
_HIGHEST_BIT_RATE = 20_000_000


def encode_movie(pictures: Iterable[Array], count: int, size: Size, rate: Fraction, most_bytes: int, gop: int) -> bytes:
    # The encoder spends at most its rate for the whole time, and one full buffer.
    bit_rate = min(int(0.8 * 8 * most_bytes * rate / count), _HIGHEST_BIT_RATE)
    limits = {"maxrate": str(bit_rate), "bufsize": str(most_bytes)}
    options = {"crf": "24", "preset": "veryfast", "g": str(gop), "bf": "0", "x264-params": _COLOURS} | limits
    with av.open(file := io.BytesIO(), "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate, options)
        stream.codec_context.height, stream.codec_context.width = size
        stream.codec_context.pix_fmt, stream.codec_context.thread_count = "yuv420p", min(usable_cores(), 4)
        for number, picture in enumerate(pictures):
            frame = av.VideoFrame.from_ndarray(cv2.cvtColor(picture, cv2.COLOR_RGB2YUV_I420), "yuv420p")
            frame.pts = number
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()
