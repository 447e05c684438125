"""Exact statistics in LeRobot's shapes, for one episode and for the whole dataset."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from ..converters.formats.video_file import VideoFile
from ..readers.training.stats import of_histograms, of_values
from ..schema.errors import DamageError, SourceError
from ..schema.spans import Array
from ..schema.video.pixels import PixelConverter

Figures = dict[str, list[Any]]


def picture_histograms(path: Path, lead: int, count: int, title: str, first_row: int) -> Array:
    """Of every pixel that LeRobot will read from the file, which also proves that the file decodes."""
    histograms, converter, done = np.zeros((3, 256), np.int64), PixelConverter(), 0
    with suppress(SourceError):  # told below, with the row
        video = VideoFile(path, path.name)
        pixels = np.empty(video.coding.shape, np.uint8)
        for picture in video.decode(np.arange(lead, lead + count)):
            converter.convert(picture, video.coding, pixels)
            for channel, counts in enumerate(histograms):
                counts += cv2.calcHist([pixels], [channel], None, [256], [0, 256]).ravel().astype(np.int64)
            done += 1
    if done < count:
        raise DamageError(
            f"{title} does not decode at row {first_row + done}. Run `epireel verify --deep`, which names the rows, "
            "and mark them with `epireel label --bad`."
        )
    return histograms


def picture_figures(histograms: Array, frames: int) -> Figures:
    """From 0 to 1, shaped to broadcast over a channel-first picture."""
    figures = {name: (values / 255).reshape(3, 1, 1).tolist() for name, values in of_histograms(histograms).items()}
    return figures | {"count": [frames]}


def value_figures(values: Array) -> Figures:
    figures = of_values(values.reshape(len(values), -1))
    return {name: each.tolist() for name, each in figures.items()} | {"count": [len(values)]}


class PooledValues:
    """A column of the whole dataset. Quantiles need every value, so the values wait in a file."""

    def __init__(self, path: Path) -> None:
        self._path, self._rows = path, 0

    def add(self, values: Array) -> None:
        self._dtype = values.dtype
        self._rows += len(values)
        with self._path.open("ab") as file:
            file.write(values.tobytes())

    def figures(self) -> Figures:
        return value_figures(np.memmap(self._path, self._dtype, "r").reshape(self._rows, -1))
