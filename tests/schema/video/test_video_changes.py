"""Video whose parameter sets, size or colours change midway."""

from unittest import mock

import av
import numpy as np
import pytest
import zarr

import epireel
from epireel.converters.api import VideoFile
from epireel.schema.video import decoder
from support.commands import command, converted
from support.recordings import SIZE, age, decode, karma_episode
from support.streams import stored_video
from support.videos import X265, encoded, grainy, join, packets_of, with_matrix

X264 = "keyint=4:scenecut=0:b-adapt=0:bframes=1"
SETTINGS = {
    # Under the first's sets, the second decodes to other colours without any complaint.
    "h264 quietly": ("libx264", "x264-params", f"{X264}:qp=20", f"{X264}:qp=20:chroma-qp-offset=6"),
    "h264": ("libx264", "x264-params", X264, f"{X264}:cabac=0:ref=1:aud=1"),
    "hevc": ("libx265", "x265-params", f"{X265}:keyint=4:bframes=1", f"{X265}:keyint=4:bframes=1:cbqpoffs=6:sao=0"),
    "mpeg4": ("mpeg4", "mpeg_quant", "0", "1"),
}
QUICK = {"libx265": {"x265-params": X265}, "libsvtav1": {"preset": "12"}, "libvpx-vp9": {"cpu-used": "8"}}


def two_parts(name):
    codec, option, *settings = SETTINGS[name]
    return [encoded(grainy(12, first=12 * n), codec, g="4", **{option: each}) for n, each in enumerate(settings)]


def each_alone(parts, folder):
    """The frames of the parts, from their own files."""
    for number, part in enumerate(parts):
        (folder / f"{number}.mp4").write_bytes(part)
    return np.concatenate([decode(folder / f"{number}.mp4") for number in range(len(parts))])


def assert_reads_in_any_order(path, expected, out):
    stream, array = stored_video(path, out, chunk_rows=8)
    assert np.array_equal(stream[:], expected)
    for row in (23, 2, 17, 9, 13, 0):
        assert np.array_equal(stream[row], expected[row]), row
    assert np.array_equal(zarr.open_array(array, mode="r")[21], expected[21])
    assert np.array_equal(decode(array / "c.2.0.0.0")[-8:], expected[16:])


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.pins
def test_frames_are_the_same_in_any_order_when_the_parameter_sets_change_once(name, tmp_path):
    expected = each_alone(parts := two_parts(name), tmp_path)
    untouched = stored_video(tmp_path / "0.mp4", tmp_path / "untouched")[0]
    assert_reads_in_any_order(join(tmp_path / "joined.mp4", parts), expected, tmp_path / "store")
    episode = epireel.open(tmp_path / "store")[0]
    assert episode.metadata["requires"] == ["parameter_sets"]
    assert np.array_equal(episode["video"][23], expected[23])
    assert np.array_equal(untouched[:], expected[:12]), "no other video gets a decoder that holds the later sets"


@pytest.mark.skipif(av.library_versions["libavformat"] < (62, 12), reason="older FFmpeg cannot write such a file")
@pytest.mark.pins
def test_parameter_sets_may_come_as_a_second_sample_description(tmp_path):
    expected = each_alone(parts := two_parts("h264 quietly"), tmp_path)
    assert_reads_in_any_order(join(tmp_path / "joined.mp4", parts, in_band=False), expected, tmp_path / "store")


def test_a_cut_that_has_only_the_later_sets_does_not_mislead_the_next_video(tmp_path):
    parts = [encoded(grainy(4), "libx264", **{"x264-params": each}) for each in SETTINGS["h264 quietly"][2:]]
    expected, joined = each_alone(parts, tmp_path), join(tmp_path / "joined.mp4", parts)
    with av.open(str(joined)) as container, av.open(str(tmp_path / "cut.mp4"), "w") as out:
        stream = out.add_stream_from_template(container.streams.video[0])
        for packet in list(container.demux(video=0))[4:8]:
            packet.stream = stream
            out.mux(packet)
    cut, untouched = (stored_video(tmp_path / f"{name}.mp4", tmp_path / name)[0] for name in ("cut", "0"))
    assert np.array_equal(cut[:], expected[4:]) and np.array_equal(untouched[:], expected[:4])


def test_sets_that_are_only_repeated_change_nothing(tmp_path):
    path = join(tmp_path / "joined.mp4", two_parts("h264")[:1] * 2)
    array = stored_video(path, tmp_path / "store")[1]
    assert packets_of((array / "c.0.0.0.0").read_bytes()) == packets_of(path.read_bytes())
    assert epireel.open(tmp_path / "store")[0].metadata["requires"] == []


@pytest.mark.heavy
def test_changed_sets_survive_a_shift_and_an_export(tmp_path):
    folder = karma_episode(tmp_path / "src", seconds=0.8)
    expected = each_alone(parts := two_parts("h264 quietly"), tmp_path)
    join(folder / "camera_top-images-rgb.mp4", parts)
    age(folder)
    converted(folder, path := tmp_path / "store", align="index")
    command("verify", path, "--deep", "--against", folder)
    epireel.label(path, bad=(0, 16), reason="blur")
    command("export", path, "--lerobot", tmp_path / "dataset")
    (video,) = (tmp_path / "dataset/videos").glob("*camera_top/*/*.mp4")
    assert np.array_equal(decode(video), expected[16:])
    command("shift", path, "--key", "camera_top", "--frames", 2)
    assert np.array_equal(epireel.open(path)[0]["camera_top"][20], expected[22])


@pytest.mark.parametrize("requirement", ["mirrored", "parameter_sets"])
def test_an_older_release_refuses_what_it_would_misread(requirement, tmp_path):
    path = join(tmp_path / "video.mp4", two_parts("mpeg4")[: 1 + (requirement == "parameter_sets")])
    path.write_bytes(with_matrix(path.read_bytes(), -1 if requirement == "mirrored" else 1, 0, 0, 1))
    stored_video(path, tmp_path / "store")
    with (
        mock.patch("epireel.schema.record_file.UNDERSTOOD_REQUIREMENTS", frozenset()),
        pytest.warns(UserWarning, match=requirement),
    ):
        assert len(epireel.open(tmp_path / "store")) == 0


@pytest.mark.parametrize("codec", ["libx264", "libx265", "libsvtav1", "libvpx-vp9", "mpeg4", "mjpeg", "png"])
@pytest.mark.pins
def test_a_change_of_size_is_found_from_one_frame_of_each(codec, tmp_path, monkeypatch):
    layout = {"mjpeg": "yuvj420p", "png": "rgb24"}.get(codec, "yuv420p")
    small, large = (encoded(grainy(3, (64, width)), codec, layout, **QUICK.get(codec, {})) for width in (64, 96))
    path = join(tmp_path / ("video.mov" if codec == "png" else "video.mp4"), [small, large, large, small])
    fed, real = [], decoder.make_packet
    monkeypatch.setattr(decoder, "make_packet", lambda data, pts: fed.append(pts) or real(data, pts))
    anomaly = VideoFile(path, "video").anomalies[-1]
    assert anomaly.kind == "size_varies" and all(fact in anomaly.note for fact in ("64x64", "64x96", "frame 3"))
    assert sorted(anomaly.unreadable) == list(range(3, 9)) and len(fed) == 2
    stream = stored_video(path, tmp_path / "store")[0]
    assert np.array_equal(stream[9:], stream[:3])
    with pytest.raises(epireel.StoreError):
        stream[4]
    with pytest.raises(epireel.SourceError, match=r"64x96.*frame 3"):
        stored_video(path, tmp_path / "raw", profile="raw")


@pytest.mark.parametrize(
    ("layout", "tags", "fact"),
    [("yuv444p", {}, "yuv444p"), ("yuv420p", {"colorspace": "bt709"}, "matrix")],
)
@pytest.mark.pins
def test_each_frame_keeps_its_own_colours(layout, tags, fact, tmp_path):
    red = [np.full((*SIZE, 3), (220, 40, 30), np.uint8)] * 4
    expected = each_alone(parts := [encoded(red, "libx264"), encoded(red, "libx264", layout, **tags)], tmp_path)
    path = join(tmp_path / "video.mp4", parts)
    anomaly = VideoFile(path, "video").anomalies[-1]
    assert anomaly.kind == "colours_vary" and fact in anomaly.note and "frame 4" in anomaly.note
    for profile, most in [("exact", 0), ("raw", 0), ("seek", 7)]:
        stream = stored_video(path, tmp_path / profile, profile=profile)[0]
        assert max(np.abs(stream[row].astype(int) - expected[row]).max() for row in (7, 0)) <= most


@pytest.mark.pins
def test_a_codec_that_an_mp4_cannot_hold_is_sent_to_another_profile(tmp_path):
    (path := tmp_path / "video.mov").write_bytes(encoded(grainy(2), "prores", "yuv422p10le"))
    with pytest.raises(epireel.SourceError, match=r"prores.*--profile"):
        stored_video(path, tmp_path / "exact")
    assert np.array_equal(stored_video(path, tmp_path / "raw", profile="raw")[0][:], decode(path))


def test_conversion_says_that_the_size_changes_and_no_window_shows_those_rows(tmp_path):
    folder = karma_episode(tmp_path / "src", seconds=0.5)
    parts = [encoded(grainy(12), "libx264"), encoded(grainy(3, (24, 32)), "libx264")]
    join(folder / "camera_top-images-rgb.mp4", parts)
    age(folder)
    said = command("convert", folder, "--out", tmp_path / "store", "--align", "index", "--workers", 1)
    assert all(fact in said for fact in ("camera_top-images-rgb.mp4", "48x64", "24x32", "frame 12"))
    store = epireel.open(tmp_path / "store")
    assert store[0].table["bad_reasons"].to_pylist() == [[]] * 12 + [["camera_top_unreadable"]] * 3
    assert len(list(store.windows(1))) == 12
