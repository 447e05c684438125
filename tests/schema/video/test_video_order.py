"""Intact video with intra refresh, wrong times or packets without a picture reads as a player shows it."""

import io

import av
import numpy as np
import pytest
import zarr

import epireel
from epireel.converters.api import PlainVideo, VideoFile
from epireel.schema.video.h264 import IntraRefreshes
from support.recordings import decode, number_of
from support.streams import stored_video
from support.videos import X265, encoded, grainy, packets_of, rewritten

pytestmark = pytest.mark.pins

WITH_B_FRAMES = {
    "libx264": {"x264-params": "keyint=8:bframes=3:b-adapt=0:scenecut=0:open-gop=1"},
    "libx265": {"x265-params": f"{X265}:keyint=8:bframes=3"},
    "mpeg4": {"g": "8", "bf": "2", "sc_threshold": "1000000000"},
}


def refreshed(path, b_frames):
    settings = f"intra-refresh=1:keyint=8:scenecut=0:b-adapt=0:bframes={b_frames}"
    path.write_bytes(encoded(grainy(48), "libx264", **{"x264-params": settings}))
    return decode(path)


def in_decoding_order(mp4):
    with av.open(io.BytesIO(mp4)) as container:
        return [(bytes(packet), packet.is_keyframe) for packet in container.demux(video=0) if packet.size]


def assert_reads_in_any_order(path, expected, out):
    stream, array = stored_video(path, out, chunk_rows=8)
    assert np.array_equal(stream[:], expected)
    for row in np.random.default_rng(0).permutation(len(expected)).tolist():
        assert np.array_equal(stream[row], expected[row]), row
    assert np.array_equal(zarr.open_array(array, mode="r")[9], expected[9])


@pytest.mark.parametrize("b_frames", [0, 2])
def test_every_frame_of_intra_refresh_is_read_in_any_order(b_frames, tmp_path):
    expected = refreshed(path := tmp_path / "video.mp4", b_frames)
    assert_reads_in_any_order(path, expected, tmp_path / "store")


def test_intra_refresh_that_the_index_does_not_allow_for_is_read_from_the_end_of_each_refresh(tmp_path, monkeypatch):
    expected = refreshed(path := tmp_path / "video.mp4", 0)
    monkeypatch.setattr(IntraRefreshes, "follow", lambda *_: None)
    stream = stored_video(path, tmp_path / "store")[0]
    for row in (25, 23):  # within a refresh, and after a keyframe that FFmpeg drops
        with pytest.raises(epireel.StoreError):
            stream[row]
    for row in (31, 15):
        assert np.array_equal(stream[row], expected[row]), row


@pytest.mark.parametrize("first", [0, -2])
@pytest.mark.parametrize("codec", WITH_B_FRAMES)
def test_frames_whose_times_are_in_decoding_order_are_in_a_players_order(codec, first, tmp_path):
    """As `ffmpeg -i camera.h264 -c copy` writes them, whose edit list hides the first two packets."""
    mp4 = encoded(grainy(18), codec, **WITH_B_FRAMES[codec])
    packets = [(data, time, is_key) for time, (data, is_key) in enumerate(in_decoding_order(mp4), first)]
    expected = decode(path := rewritten(tmp_path / "video.mp4", mp4, packets))
    assert len(expected) == 18 + first
    assert VideoFile(path, "video").anomalies[-1].kind == "mistimed"
    assert_reads_in_any_order(path, expected, tmp_path / "exact")
    assert np.array_equal(stored_video(path, tmp_path / "raw", profile="raw")[0][:], expected)


def test_a_packet_without_a_picture_damages_no_other(tmp_path):
    (intact := tmp_path / "intact.mp4").write_bytes(
        mp4 := encoded(grainy(6), "libx265", **{"x265-params": f"{X265}:bframes=0"})
    )
    message = bytes([39 << 1, 1, 5, 17]) + b"x" * 17 + b"\x80"
    packets = in_decoding_order(mp4)
    packets.insert(3, (len(message).to_bytes(4) + message, False))
    path = rewritten(tmp_path / "video.mp4", mp4, [(data, n, is_key) for n, (data, is_key) in enumerate(packets)])
    assert np.array_equal(stored_video(path, tmp_path / "store")[0][[0, 1, 2, 4, 5, 6]], decode(intact))


def test_vp9_may_show_a_frame_again_that_an_edit_list_hides(tmp_path):
    (intact := tmp_path / "intact.mp4").write_bytes(mp4 := encoded(grainy(1), "libvpx-vp9"))
    show_again = b"\x88"
    packets = [(in_decoding_order(mp4)[0][0], -1, True), (show_again, 0, False), (show_again, 1, False)]
    path, expected = rewritten(tmp_path / "cut.mp4", mp4, packets), decode(intact)[[0, 0]]
    assert np.array_equal(list(PlainVideo(path, "video").frames()), expected)


def test_cuts_whose_times_overlap_where_they_were_joined_are_in_a_players_order(tmp_path):
    mp4 = encoded(grainy(16), "libx264", **{"x264-params": "keyint=8:bframes=3:b-adapt=0:scenecut=0"})
    times = [2 * number - 3 * (number >= 8) for _, number in packets_of(mp4)]
    packets = [(data, time, is_key) for time, (data, is_key) in zip(times, in_decoding_order(mp4), strict=True)]
    expected = decode(path := rewritten(tmp_path / "video.mp4", mp4, packets))
    assert number_of(expected) == list(range(16))
    assert_reads_in_any_order(path, expected, tmp_path / "exact")
    assert np.array_equal(stored_video(path, tmp_path / "raw", profile="raw")[0][:], expected)
