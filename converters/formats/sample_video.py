"""Writes the videos of sample recordings."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import av

from ...schema.spans import Array


@dataclass(frozen=True)
class Encoder:
    codec: str
    pixel_format: str
    options: tuple[tuple[str, str], ...] = ()

    def write(self, path: Path, frames: Iterable[Array], fps: int = 30) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        first = next(rest := iter(frames))
        with av.open(str(path), "w") as container:
            stream = container.add_stream(self.codec, fps, options=dict(self.options))
            assert isinstance(stream, av.VideoStream)
            stream.codec_context.height, stream.codec_context.width = first.shape[:2]
            stream.codec_context.pix_fmt = self.pixel_format
            for pixels in chain([first], rest):
                container.mux(
                    stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24" if pixels.ndim == 3 else "gray16le"))
                )
            container.mux(stream.encode(None))
