"""Every release of PyAV gives the same pixels, or an error. tests/test_environments.py has the released digests."""

import platform

import av
import numpy as np
import pytest

import epireel
from epireel.converters.api import PlainVideo, VideoFile, rgb_converter
from epireel.schema.video.pixels import PixelConverter
from epireel.schema.video.versions import ChromaSiting, Scaler
from support.commands import python
from support.recordings import decode
from support.same_pixels import GOLDEN, digest, read
from support.streams import stored_video
from support.videos import X265, encoded, join

pytestmark = [
    pytest.mark.pins,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="FFmpeg may round otherwise on other processors"),
]
MAJOR = int(av.__version__.partition(".")[0])
SMALL = (24, 32)
EVERY_FIELD = "sar=7/5:overscan=show:colormatrix=bt709"


def blocks():
    """Small blocks of random colours, so that any change of chroma siting shows."""
    colours = np.random.default_rng(0).integers(256, size=(22, 30, 3), dtype=np.uint8)
    return [colours.repeat(3, axis=0).repeat(3, axis=1)[:64]] * 4


def scaled_by_ffmpeg(path, siting):
    with av.open(str(path)) as container:
        frame = next(container.decode(video=0))
    graph = av.filter.Graph()
    source = f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1"
    graph.link_nodes(
        graph.add("buffer", f"{source}:colorspace={frame.colorspace}:range={frame.color_range}"),
        graph.add("scale", f"{SMALL[1]}:{SMALL[0]}:flags=bilinear:in_chroma_loc={siting}"),
        graph.add("format", "rgb24"),
        graph.add("buffersink"),
    ).configure()
    graph.vpush(frame)
    return graph.vpull().to_ndarray()


def stored(path, folder, size):
    stored_video(path, folder / "store")
    return read(epireel.open(folder / "store"), "video", size)


@pytest.mark.parametrize(
    ("codec", "options", "siting"),
    [
        ("libx264", {}, "left"),
        ("libx264", {"x264-params": f"chromaloc=1:{EVERY_FIELD}"}, "center"),
        ("libx264", {"x264-params": "chromaloc=5"}, "bottom"),
        ("libx265", {"x265-params": X265}, "left"),
        ("libx265", {"x265-params": f"{X265}:chromaloc=2:overscan=show:colormatrix=bt709"}, "topleft"),
        ("libsvtav1", {"preset": "12", "chroma_sample_location": "topleft"}, "topleft"),
        ("libvpx-vp9", {}, "center"),
        ("mpeg4", {}, "left"),
        ("mpeg2video", {}, "left"),
    ],
)
def test_scaling_obeys_the_chroma_siting(codec, options, siting, tmp_path):
    (path := tmp_path / "video.mp4").write_bytes(encoded(blocks(), codec, **options))
    expected = scaled_by_ffmpeg(path, siting)
    assert not np.array_equal(expected, scaled_by_ffmpeg(path, "top"))
    assert np.array_equal(stored(path, tmp_path, SMALL)[0], expected)
    video, from_file = VideoFile(path, "video"), np.empty_like(expected)
    PixelConverter().convert(next(video.decode(np.array([0]))), video.coding, from_file)
    assert np.array_equal(from_file, expected)


@pytest.mark.parametrize("siting", ["left", "center", "topleft", "top", "unknown"])
@pytest.mark.parametrize("codec", ["ffv1", "libvpx-vp9"])
def test_a_siting_that_only_matroska_states_is_obeyed(codec, siting, tmp_path):
    with av.open(str(path := tmp_path / "video.mkv"), "w") as container:
        stream = container.add_stream(codec, 30, {"chroma_sample_location": siting}, height=64, width=90)
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(blocks()[0], "rgb24")), *stream.encode()])
    expected, video = scaled_by_ffmpeg(path, siting), VideoFile(path, "video")
    with av.open(str(path)) as container:
        plain, _ = next(PlainVideo.decoded(container.streams.video[0], container.demux(video=0)))
    for frame in (next(video.decode(np.array([0]))), plain):
        PixelConverter().convert(frame, video.coding, pixels := np.empty_like(expected))
        assert np.array_equal(pixels, expected)


def test_a_siting_that_changes_is_obeyed_or_refused(tmp_path):
    parts = [encoded(blocks(), "libx264", **{"x264-params": f"chromaloc={each}"}) for each in (0, 2)]
    (later := tmp_path / "later.mp4").write_bytes(parts[1])
    path = join(tmp_path / "video.mp4", parts)
    assert np.array_equal(stored(path, tmp_path, None)[4:], decode(later))
    if MAJOR < 17:
        with pytest.raises(epireel.EpireelError, match="PyAV 17"):
            read(epireel.open(tmp_path / "store"), "video", SMALL)
    else:
        assert np.array_equal(
            read(epireel.open(tmp_path / "store"), "video", SMALL)[4], scaled_by_ffmpeg(later, "topleft")
        )


def test_a_frame_from_elsewhere_is_refused_where_its_siting_matters_and_is_unknown():
    with av.open(str(GOLDEN / "pixels" / "hevc_10_bits.mp4")) as container:
        frame = next(container.decode(video=0))
    if MAJOR < 17:
        with pytest.raises(epireel.EpireelError, match="PyAV 17"):
            rgb_converter()(frame)
    else:
        assert rgb_converter()(frame).shape == (64, 64, 3)


def test_each_field_of_an_interlaced_frame_has_its_own_chroma(tmp_path):
    (path := tmp_path / "video.mp4").write_bytes(encoded(blocks(), "libx264", **{"x264-params": "interlaced=1"}))
    with av.open(str(path)) as container:
        frame = next(container.decode(video=0))
    planes = [np.frombuffer(plane, np.uint8).reshape(plane.height, -1)[:, : plane.width] for plane in frame.planes]
    picture = stored(path, tmp_path, None)[0]
    for first in (0, 1):
        field = np.concatenate([plane[first::2].ravel() for plane in planes]).reshape(-1, frame.width)
        assert np.array_equal(
            picture[first::2], av.VideoFrame.from_ndarray(field, "yuv420p").to_ndarray(format="rgb24")
        )


# The digests are of PyAV 18's own `to_ndarray` at that size.
@pytest.mark.parametrize(
    ("name", "size", "expected", "needs_16"),
    [
        ("bt709.mp4", (32, 30), "9cf9f3458f479f93", False),
        ("full_range.mp4", (32, 60), "e7071bae1fad057b", False),
        ("top_left_chroma.mp4", (32, 30), "8b33bb45925739c3", False),
        ("bt709.mp4", (32, 31), "c1acda61faae177a", True),
        ("hevc_10_bits.mp4", (64, 30), "5655a0a88a73badf", True),
    ],
)
def test_scaling_the_width_alone_is_exact_or_refused(name, size, expected, needs_16, tmp_path):
    if needs_16 and MAJOR < 16:
        with pytest.raises(epireel.EpireelError, match="PyAV 16"):
            stored(GOLDEN / "pixels" / name, tmp_path, size)
    else:
        assert digest(stored(GOLDEN / "pixels" / name, tmp_path, size)) == expected


def noise(pixel_format, height, width):
    frame, random = av.VideoFrame(width, height, pixel_format), np.random.default_rng(0)
    bits = frame.format.components[0].bits
    for plane in frame.planes:
        lines = random.integers(1 << bits, size=(plane.height, 1024)).astype("<u2" if bits > 8 else "u1")
        plane.update(lines.view(np.uint8)[:, : plane.line_size].tobytes())
    return frame


@pytest.mark.parametrize(
    ("pixel_format", "own_size", "size", "expected", "needs_16"),
    [
        ("rgb24", (65, 91), (32, 44), "a662473e5b4e707f", False),
        ("yuva420p", (64, 90), (64, 90), "319b44fda5a1f7ea", False),
        ("yuv440p", (64, 90), (64, 90), "9c7dd134414409a7", True),
        ("yuv420p10le", (65, 90), (65, 90), "a9a5b023e729f55c", True),
    ],
)
def test_odd_sides_and_rare_formats_are_exact_or_refused(pixel_format, own_size, size, expected, needs_16):
    ChromaSiting("ffv1", b"").mark(frame := noise(pixel_format, *own_size))
    if needs_16 and MAJOR < 16:
        with pytest.raises(epireel.EpireelError, match="PyAV 16"):
            Scaler().scale(frame, "rgb24", size[1], size[0])
    else:
        assert digest(Scaler().scale(frame, "rgb24", size[1], size[0]).to_ndarray()) == expected


FORKING = """
import gc, os, signal, sys, threading

def read_on_a_thread():
    (thread := threading.Thread(target=lambda: windows[1])).start()
    thread.join()

signal.alarm(60)
os.register_at_fork(before=read_on_a_thread)  # it runs after epireel's own handlers
import epireel
windows = epireel.open(sys.argv[1]).windows(1, size=(24, 32))
expected = windows[0]["video"]
if child := os.fork():
    print(os.waitpid(child, 0)[1])
else:
    signal.alarm(60)
    for width in range(2, 42, 2):  # more conversions than are cached
        epireel.open(sys.argv[1]).windows(1, size=(8, width))[0]
    assert (windows[0]["video"] == expected).all()
    del windows
    gc.collect()
"""


def test_a_fork_hangs_neither_a_reader_in_the_parent_nor_the_child(tmp_path):
    stored_video(GOLDEN / "pixels" / "bt709.mp4", tmp_path / "store")
    assert python(FORKING, tmp_path / "store").split() == ["0"]
