"""Exact statistics in LeRobot's shapes, for one episode and for the whole dataset."""

from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from epireel.converters.formats.video_file import VideoFile
from epireel.export.features import Camera
from epireel.readers.episode import Episode
from epireel.readers.stream import each_frame
from epireel.readers.training.stats import add_to_histograms, of_histograms, of_values
from epireel.schema.errors import DamageError, EpireelError, SourceError
from epireel.schema.spans import Array
from epireel.schema.video.pixels import PixelConverter

Figures = dict[str, list[Any]]


class InexactError(EpireelError):
    """A frame that was encoded without loss does not decode as the store has it."""


def new_histograms(camera: Camera) -> Array:
    return np.zeros((1, 1 << 16) if camera.key.is_16_bit else (min(camera.channels, 3), 1 << 8), np.int64)


def add_picture(histograms: Array, pixels: Array) -> None:
    if pixels.ndim == 2:
        add_to_histograms(histograms, pixels)
        return
    for channel, counts in enumerate(histograms):
        counts += cv2.calcHist([pixels], [channel], None, [256], [0, 256]).ravel().astype(np.int64)


def video_histograms(path: Path, data: Episode, camera: Camera, rows: range, to_prove: list[int]) -> Array:
    """Of every pixel that LeRobot will read from the file.

    That also proves that the file decodes, and that the rows in `to_prove` have the store's very pixels.
    """
    stored, exact = each_frame(data, camera.name, to_prove), set(to_prove)
    histograms, converter, done = new_histograms(camera), PixelConverter(), 0
    table = data.index(camera.name, 0).coding.depth_table
    with closing(stored), suppress(SourceError):  # told below, with the row
        video = VideoFile(path, path.name, depth_table=np.frombuffer(table, "<u2") if table else None)
        pixels = np.empty(video.coding.shape, video.coding.dtype)
        for picture in video.decode(np.arange(len(rows))):
            converter.convert(picture, video.coding, pixels)
            if rows[done] in exact and not np.array_equal(pixels, next(stored)):
                raise InexactError(
                    f"The lossless encoder changed row {rows[done]} of {camera.name} of {data.id}, so nothing was "
                    "exported. Try another version of PyAV, or use --link."
                )
            add_picture(histograms, pixels)
            done += 1
    if done < len(rows):
        raise DamageError(
            f"{camera.name} of {data.id} does not decode at row {rows[done]}. Run `epireel verify --deep`, which names "
            "the rows, and mark them with `epireel label --bad`."
        )
    return histograms


def picture_figures(histograms: Array, camera: Camera, frames: int) -> Figures:
    """Shaped to broadcast over a channel-first picture."""
    figures = {name: values / camera.full_scale for name, values in of_histograms(histograms).items()}
    return {name: values.reshape(-1, 1, 1).tolist() for name, values in figures.items()} | {"count": [frames]}


def value_figures(values: Array) -> Figures:
    """For each place along the last axis, as LeRobot pools the others."""
    figures = of_values(values.reshape(-1, values.shape[-1] if values.ndim > 1 else 1))
    return {name: each.tolist() for name, each in figures.items()} | {"count": [len(values)]}


class PooledValues:
    """A column of the whole dataset. Quantiles need every value, so the values wait in a file."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def add(self, values: Array) -> None:
        self._dtype, self._row_shape = values.dtype, values.shape[1:]
        with self._path.open("ab") as file:
            file.write(values.tobytes())

    def figures(self) -> Figures:
        return value_figures(np.memmap(self._path, self._dtype, "r").reshape(-1, *self._row_shape))
