"""How `pixels/` was made: on x86-64, with PyAV 18.1 and release 1.0.0 installed.

The clips' digests are of a plain decode. Those of the stores are of what that release reads.
"""

import json
import sys
from pathlib import Path

import av
import numpy as np

GOLDEN = Path(__file__).parent
sys.path.append(str(GOLDEN.parent))
from support.same_pixels import SIZES, digest, store_digests  # noqa: E402

BT709 = {"colorspace": 1, "color_primaries": 1, "color_trc": 1, "color_range": 1}
BT2020 = {"colorspace": 9, "color_primaries": 9, "color_trc": 18, "color_range": 1}
CLIPS = {
    "untagged": ("libx264", "yuv420p", (32, 48), {}),
    "bt709": ("libx264", "yuv420p", (32, 48), BT709),
    "full_range": ("libx264", "yuv420p", (32, 48), BT709 | {"color_range": 2}),
    "top_left_chroma": ("libx264", "yuv420p", (32, 48), {"options": {"x264-params": "chromaloc=2"}}),
    "odd_444": ("libx264", "yuv444p", (31, 47), {}),
    "hevc_10_bits": ("libx265", "yuv420p10le", (64, 64), BT2020),
    "av1": ("libsvtav1", "yuv420p", (64, 64), {}),
    "mjpeg": ("mjpeg", "yuvj422p", (32, 48), {}),
}


def write_clip(path, codec, pixel_format, size, settings):
    """Small blocks of random colours, so that any change of matrix, range or chroma siting shows."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 30, height=size[0], width=size[1], pix_fmt=pixel_format)
        for name, value in settings.items():
            setattr(stream.codec_context, name, value)
        for blocks in np.random.default_rng(0).integers(256, size=(3, 16, 16, 3), dtype=np.uint8):
            pixels = blocks.repeat(5, axis=0).repeat(5, axis=1)[: size[0], : size[1]]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")))
        container.mux(stream.encode(None))


def decoded(path, size):
    height, width = size or (None, None)
    with av.open(str(path)) as container:
        return np.stack([f.to_ndarray(height=height, width=width, format="rgb24") for f in container.decode(video=0)])


if __name__ == "__main__":
    (folder := GOLDEN / "pixels").mkdir()
    clips = {}
    for name, settings in CLIPS.items():
        write_clip(path := folder / f"{name}.mp4", *settings)
        clips |= {f"{name} {size}": digest(decoded(path, size)) for size in SIZES}
    write_clip(path := folder / "odd_420.mkv", "libvpx-vp9", "yuv420p", (31, 47), {})
    np.savez_compressed(folder / "odd_420.npz", own=decoded(path, None), narrow=decoded(path, (31, 22)))
    (folder / "digests.json").write_text(json.dumps({"clips": clips, "stores": store_digests()}, indent=1) + "\n")
