"""The `seek` profile: short GOPs of H.264, lossless for touch, and lossless FFV1 for depth."""

import io
from collections.abc import Iterator
from fractions import Fraction

import numpy as np

from epireel.converters.formats.pictures import Chunks, Pictures, rows_per_chunk, split_rows
from epireel.converters.writing.picture_pass import pictures_by_part
from epireel.schema.spans import Array
from epireel.schema.video import remux
from epireel.schema.video.encoder import encoded_coding, lossless_coding, write_video
from epireel.schema.video.pixels import millimetres
from epireel.schema.video.remux import Chunk

# Tuned for the cost of one random frame at a given size and PSNR. A fixed quantiser without psychovisual tricks keeps
# the most of each pixel, finer chroma is a cheap gain in RGB, and fewer partitions decode faster.
H264_OPTIONS = {
    "preset": "veryfast",
    "tune": "fastdecode",
    "x264-params": "keyint=3:bframes=0:scenecut=0:qp=26:ipratio=1.1:chroma-qp-offset=-4:psy=0:partitions=none:8x8dct=0",
}
# Contact is a few levels' difference from the gel at rest. A quantiser fine enough to keep 0.9 of a firm contact's mask
# saves only about a tenth of the bytes, and still blurs a light one's.
_LOSSLESS_OPTIONS = H264_OPTIONS | {"x264-params": "keyint=3:bframes=0:scenecut=0:qp=0:partitions=none:8x8dct=0"}


def encode(pictures: Pictures, rows: Array, size: tuple[int, int] | None, fps: float, is_tactile: bool) -> Chunks:
    coding = (lossless_coding if is_tactile else encoded_coding)(pictures.coding, size)
    is_lossless = is_tactile or coding.is_depth
    bytes_per_pixel = 0.8 if is_lossless else 0.04
    length = rows_per_chunk(len(rows), len(rows) * coding.height * coding.width * bytes_per_pixel)
    rate = Fraction(max(1, round(fps)))

    def chunks() -> Iterator[Chunk]:
        for part, frames, decoded in pictures_by_part(pictures, split_rows(rows, length)):
            file = io.BytesIO()
            if coding.is_depth:
                decoded = (millimetres(picture, pictures.coding) for picture in decoded)
            keys = write_video(file, decoded, coding, rate, _LOSSLESS_OPTIONS if is_tactile else H264_OPTIONS)
            starts = remux.decoding_starts(np.arange(len(keys)), keys)
            yield remux.to_chunk(file.getvalue(), coding, frames, starts, part)

    return Chunks(length, chunks(), lossy=not is_lossless or coding.shape != pictures.coding.shape)
