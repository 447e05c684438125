"""Exported video holds the rows of its segment and no other frame, and touch and depth are exact."""

import io
import json

import av
import numpy as np
import pytest

import epireel
from epireel.schema.video import encoder
from epireel.schema.video.encoder import Encoder
from epireel.schema.video.remux import tag_rotation
from support import lerobot_datasets as datasets
from support import recordings as made
from support.commands import command, converted
from support.lerobot_cases import (
    VERSION_2,
    episodes_of,
    exported,
    info_of,
    load,
    written,
)
from support.lerobot_write_plainly import CODECS, RANGE, SIZE, depth_of, write_dataset, write_video

LOOKING_AHEAD = {
    "av1": ("libsvtav1", {"g": "32", "preset": "8"}),
    "vp9": (
        "libvpx-vp9",
        {"g": "32", "b": "200k", "lag-in-frames": "25", "deadline": "realtime", "cpu-used": "5", "auto-alt-ref": "1"},
    ),
}


def every_frame(path):
    """Also those that an edit list hides."""
    with av.open(str(path), options={"ignore_editlist": "1"}) as container:
        return np.array([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def shipped(root, key=""):
    return [made.number_of(every_frame(path)) for path in sorted(root.rglob("*.mp4")) if key in str(path)]


@pytest.mark.pins
@pytest.mark.parametrize(
    ("codec", "flags"),
    [("h264", ()), *(pytest.param(name, VERSION_2, marks=pytest.mark.heavy) for name in CODECS)],
)
def test_a_file_holds_its_rows_and_no_other_frame(codec, flags, tmp_path):
    write_video(video := tmp_path / "top.mp4", CODECS[codec], [made.numbered(n, 0, SIZE) for n in range(40)], 10)
    store = written(tmp_path / "store", rows=40, streams={"top": video})
    for rows in ((0, 1), (3, 5), (18, 21), (22, 24), (38, 40)):
        epireel.label(store, bad=rows, reason="face in view")
    command("export", store, "--lerobot", out := tmp_path / "out", *flags)
    assert shipped(out) == [[1, 2], list(range(5, 18)), [21], list(range(24, 38))]
    if "open" not in codec:
        (_, across_a_gop, _, from_a_keyframe), source = map(every_frame, sorted(out.rglob("*.mp4"))), every_frame(video)
        np.testing.assert_array_equal(across_a_gop[3:11], source[8:16])
        np.testing.assert_array_equal(from_a_keyframe[:8], source[24:32])


@pytest.mark.pins
def test_a_neighbour_in_a_shared_gop_stays_out(tmp_path):
    root = datasets.dataset(tmp_path / "set", "v3.0", (11, 19, 10))
    frames = [frame for episode, rows in enumerate((11, 19, 10)) for frame in datasets.clip_of(episode, rows)]
    coding = ("libx264", "yuv420p", {"g": "8", "bf": "3", "b_strategy": "0", "sc_threshold": "0"})
    datasets.write_video(datasets.video_path(root), [frames], coding)
    converted(root, tmp_path / "store")
    command("export", tmp_path / "store", "--episodes", "*1", "--lerobot", out := tmp_path / "out")
    (frames,) = map(every_frame, out.rglob("*.mp4"))
    assert made.number_of(frames) == list(range(19)) and set(made.tag_of(frames)) == {1}
    np.testing.assert_array_equal(frames[5:13], every_frame(datasets.video_path(root))[16:24])


def coded_pictures(path):
    """FFmpeg's own filter takes packets apart. A header that only shows an earlier picture has a few bytes."""
    with av.open(str(path)) as container:
        stream = container.streams.video[0]
        name = "vp9_superframe_split" if stream.codec_context.name == "vp9" else "av1_frame_split"
        split = av.BitStreamFilterContext(name, stream)
        return sum(part.size > 5 for packet in container.demux(stream) if packet.size for part in split.filter(packet))


@pytest.mark.heavy
@pytest.mark.parametrize("codec", LOOKING_AHEAD)
def test_a_later_frame_that_is_hidden_in_an_earlier_packet_stays_out(codec, tmp_path):
    write_video(video := tmp_path / "top.mp4", LOOKING_AHEAD[codec], [made.numbered(n, 0, SIZE) for n in range(48)], 10)
    store = written(tmp_path / "store", rows=48, streams={"top": video})
    assert "encoded" not in command("export", store, "--lerobot", tmp_path / "whole")
    epireel.label(store, bad=(23, 48), reason="face in view")
    output = command("export", store, "--lerobot", out := tmp_path / "out")
    assert "encoded again" in output
    assert shipped(out) == [list(range(23))] and coded_pictures(next(out.rglob("*.mp4"))) == 23


@pytest.mark.pins
def test_depth_is_cut_as_video_with_its_own_codes(tmp_path):
    store = converted(write_dataset(tmp_path / "set", videos={RANGE: "depth"}), tmp_path / "store")
    epireel.label(store, bad=(3, 5), reason="hand")
    command("export", tmp_path / "store", "--lerobot", out := tmp_path / "out")
    np.testing.assert_array_equal(load(out)[RANGE][..., 0], [depth_of(row) for row in (0, 1, 2, *range(5, 12))])
    assert [len(each) for each in map(every_frame, sorted(out.rglob("*.mp4")))] == [3, 7]


@pytest.mark.pins
@pytest.mark.parametrize(
    ("codec", "profile"),
    [
        (None, "exact"),
        ("h264", "exact"),
        *(pytest.param(*each, marks=pytest.mark.heavy) for each in [(None, "seek"), ("h264", "seek"), ("h264", "raw")]),
        *(pytest.param(name, "exact", marks=pytest.mark.heavy) for name in CODECS if name != "h264"),
    ],
)
def test_touch_is_exact_and_comes_back_as_touch(codec, profile, tmp_path):
    gel = (120 + np.random.default_rng(0).integers(-20, 21, (20, *SIZE, 3))).astype(np.uint8)
    if codec:
        write_video(video := tmp_path / "gel.mp4", CODECS[codec], gel, 10)
        gel = every_frame(video)
    store = written(tmp_path / "store", rows=20, streams={"gel": video if codec else gel}, tactile="gel")
    if profile != "exact":
        converted(store, store := tmp_path / "copy", profile=profile)
    epireel.label(store, bad=(3, 5), reason="hand")
    output = command("export", store, "--lerobot", out := tmp_path / "out")
    assert "some loss" not in output
    np.testing.assert_array_equal(load(out)["observation.images.gel"], np.delete(gel, [3, 4], 0))
    back = converted(out, tmp_path / "back")
    assert back[1].metadata["keys"]["gel"]["kind"] == "tactile"
    np.testing.assert_array_equal(back[1]["gel"][:], gel[5:])


@pytest.mark.parametrize("slips", [1, 2])
def test_touch_that_an_encoder_changed_is_encoded_again_or_refused(tmp_path, monkeypatch, slips):
    gel = np.random.default_rng(0).integers(100, 140, (4, 16, 16, 3), np.uint8)
    with epireel.writer(tmp_path / "store", progress=False) as writer:
        writer.add("lab/a", fps=30, streams={"gel": gel}, tactile="gel", task="t")
    write, lossy = encoder.write_video, [{"qp": "30"}] * slips
    monkeypatch.setattr(encoder, "write_video", lambda *given: write(*given[:4], lossy.pop() if lossy else given[4]))
    said = command("export", tmp_path / "store", "--lerobot", tmp_path / "out", status=slips - 1)
    if slips == 1:
        assert np.array_equal(load(tmp_path / "out")["observation.images.gel"], gel)
    else:
        assert "changed row 0 of gel" in said and not (tmp_path / "out").exists()


def rotated_video(path):
    with av.open(file := io.BytesIO(), "w", format="mp4") as container:
        stream = container.add_stream("libx264", 30)
        stream.codec_context.height, stream.codec_context.width = made.SIZE[::-1]
        for number in range(30):
            lying = np.ascontiguousarray(np.rot90(made.numbered(number), -1))
            container.mux(stream.encode(av.VideoFrame.from_ndarray(lying, "rgb24")))
        container.mux(stream.encode(None))
    tag_rotation(file, 90)
    path.write_bytes(file.getvalue())


def open_gop_video(path):
    settings = "open-gop=1:keyint=8:min-keyint=8:bframes=2:b-adapt=0:scenecut=0"
    Encoder("libx264", "yuv420p", (("x264-params", settings),)).write(path, map(made.numbered, range(30)))


@pytest.mark.parametrize(("write", "reason"), [(rotated_video, "rotated"), (open_gop_video, "depend on each other")])
def test_video_that_lerobot_could_misread_is_encoded_again(write, reason, tmp_path):
    folder = made.karma_episode(tmp_path / "src", seconds=1.0)
    write(folder / "camera_top-images-rgb.mp4")
    root, output = exported(folder, tmp_path)
    assert reason in output and "no task given" in output
    assert made.number_of(load(root)["observation.images.camera_top"]) == list(range(5, 30))
    command("verify", tmp_path / "store", "--deep", "--against", folder)


@pytest.mark.heavy
@pytest.mark.parametrize("profile", ["exact", "seek"])
def test_an_export_of_lossy_pictures_says_so_through_every_copy(profile, tmp_path):
    source, is_lossy = write_dataset(tmp_path / "set"), profile == "seek"
    converted(source, store := tmp_path / "store", profile=profile)
    for name in ("first", "second"):
        command("export", store, "--lerobot", copy := tmp_path / name)
        assert [each["epireel/lossy"] for each in episodes_of(copy)] == [is_lossy]
        (episode,) = converted(copy, store := tmp_path / f"{name}_store")
        assert episode.metadata["decisions"].get("lossy_source", False) == is_lossy


@pytest.mark.parametrize("profile", ["exact", pytest.param("seek", marks=pytest.mark.heavy)])
def test_labels_of_16_bits_stay_labels(profile, tmp_path):
    key, labels = "observation.images.mask", np.arange(3 * 32 * 48, dtype=np.uint16).reshape(3, 32, 48) * 9
    features = {datasets.CAMERA: None, key: {"dtype": "image", "shape": [32, 48, 1]}}
    root = datasets.dataset(tmp_path / "set", "v2.1", (3,), lambda *_: {key: datasets.images(labels)}, None, features)
    copy, _ = exported(root, tmp_path, profile=profile)
    assert info_of(copy)["features"][key] == features[key]
    assert json.loads((copy / "meta/stats.json").read_text())[key]["max"] == [[[labels.max()]]]
    (back,) = converted(copy, tmp_path / "back")
    assert back.metadata["keys"]["mask"]["kind"] == "grey16"
    np.testing.assert_array_equal(back["mask"][:], labels)
    assert "16-bit grey, which" in command("export", tmp_path / "store", "--lerobot", tmp_path / "old", *VERSION_2)
