"""Chunks give back what a full decode of the source gives."""

import cv2
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

from epireel.schema.video import decoder
from epireel.schema.video.encoder import Encoder
from support.recordings import decode, depth_frame, number_of, numbered
from support.shared import shared
from support.streams import stored_video, upright_frames
from support.videos import packets_of

VIDEOS = [
    "footage/robot_wrist_640x480_av1.mp4",
    *(
        f"formats/{name}"
        for name in [
            "av1_video.mkv",
            "bt601_full_range.mp4",
            "bt709_full_range.mp4",
            "cursed-vfr.mp4",
            "discard_first_keyframe.mp4",
            "h265_video.mp4",
            "nasa_13013_rotated.mp4",
            "sample_18byte_nclx_colr.mp4",
            "sample_fragmented.mp4",
            "testsrc2_mpeg4.mp4",
            "testsrc2_odd_height_and_width_vp9.mp4",
        ]
    ),
]
ENCODERS = {
    "baseline.mp4": Encoder("libx264", "yuv420p", (("profile", "baseline"), ("g", "12"))),
    "b-frames.mp4": Encoder("libx264", "yuv444p", (("g", "20"), ("sc_threshold", "0"), ("b_strategy", "0"))),
    "open-gop.mkv": Encoder("libx264", "yuv420p", (("x264-params", "open-gop=1:keyint=10:scenecut=0:b-adapt=0"),)),
    "open-hevc.mp4": Encoder("libx265", "yuv420p", (("x265-params", "keyint=9:b-adapt=0:log-level=none"),)),
    "mpeg4.mp4": Encoder("mpeg4", "yuv420p", (("g", "9"), ("bf", "2"))),
    "depth.mkv": Encoder("ffv1", "gray16le"),
}
FRAMES = 60


def test_the_list_has_every_shared_video():
    found = [*shared("formats").iterdir(), *shared("footage").iterdir()]
    assert {f"{path.parent.name}/{path.name}" for path in found if path.suffix != ".mcap"} == set(VIDEOS)


@pytest.mark.parametrize("name", VIDEOS)
def test_shared_video_comes_back_in_order_and_at_random(name, tmp_path):
    path = shared(name)
    stream, array = stored_video(path, tmp_path / "store", chunk_rows=7 if "h265" in name or "discard" in name else 50)
    picks = np.random.default_rng(0).integers(len(stream), size=5).tolist()
    kept = {}
    for number, (ours, theirs) in enumerate(zip(stream, upright_frames(path), strict=True)):
        assert np.array_equal(ours, theirs), number
        kept |= {number: theirs} if number in picks else {}
    for number in picks:
        assert np.array_equal(stream[number], kept[number])
    assert np.array_equal(zarr.open_array(array, mode="r")[picks[0]], kept[picks[0]])


@pytest.mark.parametrize(
    "options", [{}, {"profile": "seek"}, {"profile": "raw"}, {"profile": "seek", "resize": (240, 136)}]
)
def test_rotation_is_applied_as_opencv_applies_it(options, tmp_path):
    path = shared("formats/nasa_13013_rotated.mp4")
    capture = cv2.VideoCapture(str(path))
    capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)  # OpenCV 4.11 has it off
    theirs = capture.read()[1][..., ::-1]
    capture.release()
    theirs = (
        cv2.resize(theirs, options["resize"][::-1], interpolation=cv2.INTER_AREA) if "resize" in options else theirs
    )
    ours = stored_video(path, tmp_path / "store", **options)[0][0]
    assert ours.shape == theirs.shape
    assert np.abs(ours.astype(int) - theirs).mean() < 5


@pytest.mark.parametrize(
    "name", ["bt601_full_range.mp4", "bt709_full_range.mp4", "testsrc2_odd_height_and_width_vp9.mp4"]
)
def test_seek_keeps_colour_range_and_matrix(name, tmp_path):
    path = shared(f"formats/{name}")
    ours = stored_video(path, tmp_path / "store", rows=[0, 1], profile="seek")[0][0]
    assert np.abs(ours.astype(int) - next(upright_frames(path))).mean() < 4


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    for name, encoder in ENCODERS.items():
        encoder.write(folder / name, map(depth_frame if "depth" in name else numbered, range(FRAMES)))
    return {name: (folder / name, decode(folder / name)) for name in ENCODERS}


@settings(max_examples=60)
@given(data=st.data())
@pytest.mark.pins
def test_any_row_map_chunk_size_and_slice_matches_numpy(clips, tmp_path_factory, data):
    path, frames = clips[data.draw(st.sampled_from(list(ENCODERS)))]
    rows = data.draw(st.lists(st.integers(0, FRAMES - 1), min_size=1, max_size=50))
    rows = sorted(rows) if data.draw(st.integers(0, 3)) else rows
    profile = data.draw(st.sampled_from(["exact", "exact", "raw"]))
    stream, array = stored_video(
        path, tmp_path_factory.mktemp("s"), rows, data.draw(st.integers(3, 50)), profile=profile
    )
    expected, plain, row = frames[rows], zarr.open_array(array, mode="r"), st.integers(-len(rows), len(rows) - 1)
    for _ in range(4):
        selection = data.draw(row | st.slices(len(rows)) | st.lists(row, min_size=1, max_size=6))
        assert np.array_equal(stream[selection], expected[selection])
        if not isinstance(selection, list):
            assert np.array_equal(stream[selection, 3:20:2, 5], expected[selection, 3:20:2, 5])
        if not isinstance(selection, slice) or (selection.step or 1) > 0:
            assert np.array_equal(plain.oindex[selection], expected[selection])


@pytest.mark.pins
def test_plain_zarr_takes_every_kind_of_selection(clips, tmp_path):
    path, frames = clips["b-frames.mp4"]
    plain = zarr.open_array(stored_video(path, tmp_path / "store", chunk_rows=25)[1], mode="r")
    assert np.array_equal(plain[:, 10, 10], frames[:, 10, 10])
    assert np.array_equal(plain[7, ::5, 1:9, 2], frames[7, ::5, 1:9, 2])
    assert np.array_equal(plain.oindex[[41, 3, 3], [1, 7]], frames[[41, 3, 3]][:, [1, 7]])
    if not zarr.__version__.startswith("3.0."):  # which cannot mix lists and integers in any partial read
        assert np.array_equal(plain.oindex[[41, 3, 3], [1, 7], :, 0], frames[[41, 3, 3]][:, [1, 7]][..., 0])
    assert np.array_equal(plain.oindex[5:30, [1, 7]], frames[5:30, [1, 7]])
    assert np.array_equal(plain.oindex[5, [1, 7]], frames[5, [1, 7]])
    assert np.array_equal(plain.vindex[[50, 2], [3, 4], [5, 6], [0, 2]], frames[[50, 2], [3, 4], [5, 6], [0, 2]])


@pytest.mark.parametrize("name", ["baseline.mp4", "b-frames.mp4"])
@pytest.mark.pins
def test_chunks_play_as_mp4_and_keep_the_frames_that_no_row_shows(clips, name, tmp_path):
    _, array = stored_video(clips[name][0], tmp_path / "store", rows=[25, 26, 44, 45], chunk_rows=2)
    assert {number for chunk in array.glob("c.*") for number in number_of(decode(chunk))} == set(range(FRAMES))


def test_a_decoder_continues_instead_of_starting_again(clips, tmp_path, monkeypatch):
    stream, fed = stored_video(clips["b-frames.mp4"][0], tmp_path / "store")[0], []
    real = decoder.make_packet
    monkeypatch.setattr(decoder, "make_packet", lambda data, pts: fed.append(pts) or real(data, pts))
    assert [number_of(stream[row]) for row in range(FRAMES)] == list(range(FRAMES))
    assert fed == list(range(FRAMES))
    fed.clear()
    stream[45]
    assert min(fed) == 40


def test_a_read_at_random_decodes_nothing_past_its_frame_until_the_reader_comes_back(clips, tmp_path, monkeypatch):
    path, frames = clips["b-frames.mp4"]
    stream, fed, real = stored_video(path, tmp_path / "store")[0], [], decoder.make_packet
    monkeypatch.setattr(decoder, "make_packet", lambda data, pts: fed.append(pts) or real(data, pts))
    monkeypatch.setattr("epireel.readers.cursor._shared.visited", [])
    assert np.array_equal(stream[29], frames[29])
    assert fed == list(range(20, [frame for _, frame in packets_of(path.read_bytes())].index(29) + 1))
    fed.clear()
    assert np.array_equal([stream[row] for row in range(30, 40)], frames[30:40]) and fed == list(range(20, 40))
