"""A stream's rows as a column of image files, which LeRobot keeps in its tables."""

from functools import cached_property

import cv2
import numpy as np
import pyarrow as pa

from epireel.export.features import Camera, Form
from epireel.export.packets import places_of_rows, read_packets
from epireel.export.pictures import Images
from epireel.export.statistics import add_picture, new_histograms
from epireel.readers.episode import Episode
from epireel.readers.stream import each_frame
from epireel.schema.spans import Array
from epireel.schema.video.index import JPEG, PNG

_IMAGE = pa.struct({"bytes": pa.binary(), "path": pa.string()})


class StreamImages:
    def __init__(self, data: Episode, camera: Camera) -> None:
        self._data, self._camera = data, camera

    def collect(self, start: int, stop: int) -> Images:
        """The files that came, where the store has them. Otherwise PNGs of its pixels."""
        copied, encoded, histograms = self.copied(start, stop), [], new_histograms(self._camera)
        for pixels in each_frame(self._data, self._camera.name, range(start, stop)):
            add_picture(histograms, pixels)
            encoded += [] if copied else [_png(pixels)]
        column = pa.array([{"bytes": file, "path": None} for file in copied or encoded], _IMAGE)
        return Images(histograms, column, are_copied=bool(copied))

    def copied(self, start: int, stop: int) -> list[bytes]:
        """Empty where the store has only pixels."""
        data, name = self._data, self._camera.name
        if self._camera.form is Form.ORIGINAL_IMAGES:
            return list(self.originals[start:stop].to_pylist())
        if data.record.streams[name].codec in (JPEG, PNG):
            return list(map(bytes, read_packets(data, name, places_of_rows(data, name, start, stop))))
        return []

    @cached_property
    def originals(self) -> pa.ChunkedArray:
        return self._data.signal(self._camera.originals)["bytes"]


def _png(pixels: Array) -> bytes:
    as_opencv = pixels if pixels.ndim == 2 else np.ascontiguousarray(pixels[..., ::-1])
    return bytes(cv2.imencode(".png", as_opencv)[1].tobytes())
