"""Pictures as an MP4 that browsers play: H.264, 4:2:0, and of a bounded size."""

import io
from collections.abc import Iterable
from fractions import Fraction

import msgspec

from epireel.common.machine import usable_cores
from epireel.display.previews import Size
from epireel.schema.spans import Array
from epireel.schema.video.encoder import write_video
from epireel.schema.video.index import Coding

# Limited-range BT.601 of sRGB pixels. Untagged, browsers would guess by the picture's size.
_COLOURS = {"color_range": 1, "colorspace": 6, "color_primaries": 1, "color_trc": 13}
_HIGHEST_BIT_RATE = 20_000_000


def encode_movie(
    pictures: Iterable[Array],
    count: int,
    size: Size,
    rate: Fraction,
    most_bytes: int,
    gop: int,
    on_threads: bool = True,
) -> bytes:
    # The encoder spends at most its rate for the whole time, and one full buffer.
    bit_rate = min(int(0.8 * 8 * most_bytes * rate / count), _HIGHEST_BIT_RATE)
    limits = {"maxrate": str(bit_rate), "bufsize": str(most_bytes)}
    options = {"crf": "24", "preset": "veryfast", "g": str(gop), "bf": "0"} | limits
    coding = msgspec.structs.replace(Coding("h264", *size, "yuv420p"), **_COLOURS)
    write_video(
        file := io.BytesIO(), pictures, coding, rate, options, threads=min(usable_cores(), 4) if on_threads else 1
    )
    return file.getvalue()
