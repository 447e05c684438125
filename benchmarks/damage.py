"""How often one changed byte in a recording's packet is an error on reading: python -m benchmarks.damage CLIP."""

import sys
import tempfile
from itertools import islice
from pathlib import Path

import av
import cv2
import numpy as np

import epireel
from epireel.converters.api import Encoder, ImageFrames, VideoFile
from epireel.converters.formats.pictures import Pictures
from epireel.schema.spans import Array
from epireel.schema.video.chunk import PacketFeed
from epireel.schema.video.decoder import Decoder

_TRIALS = 200
_ENCODERS = {
    "H.264": Encoder("libx264", "yuv420p"),
    "H.264, baseline": Encoder("libx264", "yuv420p", (("profile", "baseline"),)),
    "HEVC": Encoder("libx265", "yuv420p", (("x265-params", "log-level=none"),)),
    "HEVC with MD5": Encoder("libx265", "yuv420p", (("x265-params", "log-level=none:hash=1"),)),
    "AV1": Encoder("libsvtav1", "yuv420p"),
    "VP9": Encoder("libvpx-vp9", "yuv420p", (("cpu-used", "8"),)),
    "MPEG-4": Encoder("mpeg4", "yuv420p", (("bf", "2"),)),
    "MPEG-2": Encoder("mpeg2video", "yuv420p", (("bf", "2"),)),
    "FFV1, level 1": Encoder("ffv1", "yuv420p", (("level", "1"),)),
    "FFV1, level 3": Encoder("ffv1", "yuv420p", (("level", "3"),)),
    "Motion JPEG": Encoder("mjpeg", "yuvj420p"),
}


def _read(pictures: Pictures) -> list[bytes]:
    """As the `exact` profile stores and serves them."""
    chunks = pictures.copy(np.arange(pictures.count))
    assert chunks
    chunk = next(chunks.each)
    index, decoder = chunk.index, Decoder(chunk.index.coding)
    feed = PacketFeed(index, [(0, len(index.sizes))], lambda start, stop: chunk.data[start:stop])
    frames = (decoder.picture(index, packet, feed) for packet in index.rows.tolist())
    return [(frame.to_ndarray() if isinstance(frame, av.VideoFrame) else frame).tobytes() for frame in frames]


def _report(name: str, path: Path, places: Array) -> None:
    def read() -> list[bytes]:
        is_video = path.suffix == ".mkv"
        return _read(VideoFile(path, name) if is_video else ImageFrames(name, 1, lambda _: path.read_bytes()))

    data, sound, random = path.read_bytes(), read(), np.random.default_rng(0)
    errors = wrong = 0
    for place in random.choice(places, _TRIALS).tolist():
        path.write_bytes(data[:place] + bytes([data[place] ^ random.integers(1, 256)]) + data[place + 1 :])
        try:
            wrong += read() != sound
        except epireel.EpireelError:
            errors += 1
    print(f"{name}: {errors} errors and {wrong} wrong in silence, of {_TRIALS}: {errors / (errors + wrong):.0%}")


def main(clip: str) -> None:
    with av.open(clip) as container:
        decoded = islice(container.decode(video=0), 200, 224, 3)
        frames = [frame.to_ndarray(width=256, height=192, format="rgb24") for frame in decoded]
    with tempfile.TemporaryDirectory() as folder:
        for name, encoder in _ENCODERS.items():
            encoder.write(path := Path(folder, "clip.mkv"), frames)
            data = path.read_bytes()
            with av.open(str(path)) as container:
                packets = [bytes(packet) for packet in container.demux(video=0) if packet.size]
            _report(name, path, np.concatenate([data.index(packet) + np.arange(len(packet)) for packet in packets]))
        for name, suffix in (("JPEG", "jpg"), ("PNG", "png")):
            cv2.imwrite(str(path := Path(folder, f"image.{suffix}")), frames[0])
            _report(f"{name} images", path, np.arange(path.stat().st_size))


if __name__ == "__main__":
    main(sys.argv[1])
