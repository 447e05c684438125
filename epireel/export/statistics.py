"""Exact statistics in LeRobot's shapes, for one episode and for the whole dataset."""

from itertools import islice
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
from av.video.reformatter import VideoReformatter

from ..readers.training.stats import of_histograms, of_values
from ..schema.errors import DamageError
from ..schema.spans import Array

Figures = dict[str, list[Any]]


def picture_histograms(path: Path, lead: int, count: int, title: str, first_row: int) -> Array:
    """Of every pixel that LeRobot will read from the file, which also proves that the file decodes."""
    histograms, scaler, done = np.zeros((3, 256), np.int64), VideoReformatter(), 0
    with av.open(str(path)) as container:
        container.streams.video[0].codec_context.thread_count = 1
        try:
            for number, frame in enumerate(islice(container.decode(video=0), lead + count)):
                if frame.is_corrupt:
                    break
                if number >= lead:
                    pixels = scaler.reformat(frame, format="rgb24", threads=1).to_ndarray()
                    for channel, counts in enumerate(histograms):
                        counts += cv2.calcHist([pixels], [channel], None, [256], [0, 256]).ravel().astype(np.int64)
                    done += 1
        except av.InvalidDataError:
            pass  # told below, with the row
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
