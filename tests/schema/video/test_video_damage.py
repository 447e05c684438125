"""A frame that was damaged in the recording is an error in every way of reading it, and so are those that need it."""

import io
from contextlib import suppress

import av
import numpy as np
import pytest
import zarr

import epireel
from epireel.converters.api import PlainVideo, VideoFile
from epireel.schema.video.encoder import Encoder
from support.commands import command, converted, refusal
from support.recordings import age, decode, depth_frame, karma_episode
from support.streams import stored_video
from support.videos import X265, altered, encoded, grainy, packets_of

pytestmark = pytest.mark.pins

# Decoded in the order 0, 3, 1, 2, 6, 4, 5, 7, and then likewise from 8.
B_FRAMES = {"x264-params": "keyint=8:bframes=2:b-adapt=0:b-pyramid=none:scenecut=0:qp=10"}


def failing_rows(stream, order, expected):
    """Every other row must be right."""
    failed = []
    for row in order:
        try:
            assert np.array_equal(stream[row], expected[row]), row
        except epireel.StoreError:
            failed.append(row)
    return sorted(failed)


def assert_unreadable(intact, damaged, rows, folder, suffix=".mp4"):
    (folder / f"intact{suffix}").write_bytes(intact)
    (path := folder / f"damaged{suffix}").write_bytes(damaged)
    expected = decode(folder / f"intact{suffix}")
    stream, array = stored_video(path, folder / "store")
    forward = list(range(len(expected)))
    for order in (forward, forward[::-1], np.random.default_rng(0).permutation(forward).tolist()):
        assert failing_rows(stream, order, expected) == rows
    assert failing_rows(zarr.open_array(array, mode="r"), [0, rows[0], rows[-1]], expected) == [rows[0], rows[-1]]
    with pytest.raises(epireel.SourceError, match="damaged"):
        list(VideoFile(path, "video").decode(np.array(rows[:1])))
    with pytest.raises(epireel.SourceError, match=r"frame \d"):
        list(PlainVideo(path, "video").frames())


def ffv1(path, pixel_format="gray16le", **options):
    frames = map(depth_frame, range(8)) if pixel_format == "gray16le" else grainy(8)
    Encoder("ffv1", pixel_format, (("g", "4"), *options.items())).write(path, frames)
    return path.read_bytes()


@pytest.mark.parametrize("place", [0.02, 0.5, 0.999])
def test_ffv1_that_fails_its_checksum_is_an_error_up_to_the_next_keyframe(place, tmp_path):
    intact = ffv1(tmp_path / "depth.mkv", level="3")
    assert_unreadable(intact, altered(intact, 5, place), [5, 6, 7], tmp_path, ".mkv")


def test_a_zeroed_ffv1_packet_is_an_error_although_its_checksum_is_zero_too(tmp_path):
    intact = ffv1(tmp_path / "depth.mkv", level="3")
    packet = packets_of(intact)[2][0]
    assert_unreadable(intact, intact.replace(packet, bytes(len(packet))), [2, 3], tmp_path, ".mkv")


@pytest.mark.parametrize(
    "options", [{"level": "1"}, {"level": "2"}, {"level": "3", "slicecrc": "0"}, {"level": "3"}, {"level": "4"}]
)
def test_intact_ffv1_of_every_level_is_read(options, tmp_path):
    ffv1(path := tmp_path / "video.mkv", "yuv420p", strict="experimental", **options)
    assert np.array_equal(stored_video(path, tmp_path / "store")[0][:], decode(path))


def concealed(intact, frame):
    """An alteration that FFmpeg only flags on that frame, as it comes out."""
    for place in np.linspace(0.3, 0.9, 60):
        with suppress(av.FFmpegError), av.open(io.BytesIO(damaged := altered(intact, frame, place, 2))) as container:
            flags = [each.is_corrupt for each in container.decode(video=0)]
            if len(flags) == 16 and flags[frame] and not any(flags[:frame]):
                return damaged
    raise AssertionError("no alteration was concealed")


@pytest.mark.parametrize(
    ("codec", "options", "frame", "rows"),
    [
        ("libx264", B_FRAMES, 6, [4, 5, 6, 7]),
        ("libx264", B_FRAMES, 4, [4]),
        ("mpeg4", {"g": "30", "bf": "2", "qmax": "2"}, 12, [10, 11, 12, 13, 14, 15]),
    ],
)
def test_frames_that_are_shown_before_the_damaged_one_that_they_need_are_errors(codec, options, frame, rows, tmp_path):
    intact = encoded(grainy(16), codec, **options)
    assert_unreadable(intact, concealed(intact, frame), rows, tmp_path)


def test_a_reference_frame_that_is_lost_whole_damages_the_rest_of_its_gop(tmp_path):
    intact = encoded(grainy(16), "libx264", **B_FRAMES)
    at = intact.index(next(packet for packet, frame in packets_of(intact) if frame == 11)) + 5
    assert_unreadable(intact, intact[:at] + bytes([1, 1, 1]) + intact[at + 3 :], list(range(9, 16)), tmp_path)


def test_hevc_is_checked_against_its_picture_hashes(tmp_path):
    intact = encoded(grainy(8), "libx265", **{"x265-params": f"{X265}:keyint=4:bframes=0:qp=10:hash=1"})
    assert_unreadable(intact, altered(intact, 2), [2, 3], tmp_path)


def test_png_in_a_video_is_checked_against_its_checksums(tmp_path):
    intact = encoded(grainy(3), "png", "rgb24")
    assert_unreadable(intact, altered(intact, 1), [1], tmp_path, ".mov")


def test_a_packet_that_the_muxer_empties_is_refused(tmp_path):
    intact = encoded(grainy(36, (64, 64)), "libsvtav1", g="12")
    (path := tmp_path / "damaged.mp4").write_bytes(altered(intact, 20, 0.3, 2))
    with (
        pytest.raises(epireel.ConvertError, match=r"Frame \d+ is so damaged|holds only 35"),  # PyAV 15 drops it
        epireel.writer(tmp_path / "store") as writer,
    ):
        writer.add("lab/a", fps=30, streams={"front": path})


def test_motion_jpeg_that_ends_early_is_an_error(tmp_path):
    intact = encoded(grainy(3), "mjpeg", "yuvj420p")
    packet = packets_of(intact)[1][0]
    cut = packet[:-200] + b"\xff\xd9" + bytes(198)
    assert_unreadable(intact, intact.replace(packet, cut), [1], tmp_path)


@pytest.mark.heavy
def test_every_tool_reports_a_damaged_frame(tmp_path):
    folder = karma_episode(tmp_path / "src", seconds=0.5)
    Encoder("ffv1", "yuv420p", (("level", "3"), ("g", "4"))).write(clip := tmp_path / "clip.mkv", grainy(15))
    (folder / "camera_top-images-rgb.mp4").write_bytes(altered(clip.read_bytes(), 9))
    age(folder)
    store = converted(folder, path := tmp_path / "store", align="index")
    assert "frame 9" in (said := command("verify", path, "--deep", status=1)) and "9:12" in said
    assert "frame 9" in command("verify", path, "--against", folder, status=1)
    assert "undecodable" in command("check", path, status=1)
    export = ["export", path, "--lerobot", tmp_path / "dataset"]
    assert "rows 9:12, undecodable" in command(*export, status=2)
    assert "frame 9" in command(*export, "--ignore-findings", status=1)
    with pytest.raises(epireel.StoreError, match="frame 9"):
        list(store.windows(1).shuffled())
    assert "frame 9" in refusal(folder, tmp_path / "raw", profile="raw", align="index")
    assert "frame 9" in refusal(path, tmp_path / "seek", profile="seek")
    command("check", path, "--mark")
    assert np.flatnonzero(epireel.open(path)[0]["bad"]).tolist() == [9, 10, 11]


def test_a_damaged_frame_that_an_edit_list_hides_damages_those_that_are_shown(tmp_path):
    intact = encoded(grainy(16), "libx264", **B_FRAMES)
    for name, data in (("intact", intact), ("damaged", concealed(intact, 3))):
        with av.open(io.BytesIO(data)) as container, av.open(str(tmp_path / f"{name}.mp4"), "w") as out:
            stream = out.add_stream_from_template(container.streams.video[0])
            for packet in filter(lambda packet: packet.size, container.demux(video=0)):
                hidden = round(5 / 30 / packet.time_base)
                packet.pts, packet.dts, packet.stream = packet.pts - hidden, packet.dts - hidden, stream
                out.mux(packet)
    expected = decode(tmp_path / "intact.mp4")
    assert len(expected) == 11
    assert np.array_equal(stored_video(tmp_path / "intact.mp4", tmp_path / "raw", profile="raw")[0][:], expected)
    assert failing_rows(stored_video(tmp_path / "damaged.mp4", tmp_path / "exact")[0], range(11), expected) == [0, 1, 2]
    with pytest.raises(epireel.SourceError, match="frame 0"):
        stored_video(tmp_path / "damaged.mp4", tmp_path / "seek", profile="seek")
