"""Pictures are turned and mirrored as their display matrix asks, which is how FFmpeg shows them."""

import shutil
import subprocess

import numpy as np
import pytest
import zarr

import epireel
from epireel.converters.api import PlainVideo, VideoFile
from epireel.pages.pictures import small_frames
from support.commands import command, converted
from support.lerobot_datasets import dataset, video_path
from support.recordings import SIZE, age, decode, karma_episode
from support.streams import stored_video
from support.videos import encoded, with_matrix

# The picture is coded with its quarters as "ab/cd".
SHOWN = {
    (1, 0, 0, 1): "ab/cd",
    (0, -1, 1, 0): "bd/ac",
    (-1, 0, 0, -1): "dc/ba",
    (0, 1, -1, 0): "ca/db",
    (-1, 0, 0, 1): "ba/dc",
    (1, 0, 0, -1): "cd/ab",
    (0, 1, 1, 0): "ac/bd",
    (0, -1, -1, 0): "db/ca",
}
MIRRORS = list(SHOWN)[4:]


def quarters(picture):
    height, width = picture.shape[:2]
    levels = picture[height // 4 :: height // 2, width // 4 :: width // 2, 1]
    return "/".join("".join("abcd"[level // 64] for level in line) for line in levels)


@pytest.fixture(scope="module")
def mp4():
    picture = np.kron([[32, 96], [160, 224]], np.ones((SIZE[0] // 2, SIZE[1] // 2))).astype(np.uint8)
    return encoded([np.dstack([picture] * 3)] * 15, "libx264", "yuv444p")


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs the ffmpeg program")
@pytest.mark.heavy
@pytest.mark.parametrize("matrix", SHOWN)
def test_the_table_is_what_ffmpeg_shows(matrix, mp4, tmp_path):
    (path := tmp_path / "video.mp4").write_bytes(with_matrix(mp4, *matrix))
    subprocess.run(["ffmpeg", "-v", "error", "-i", path, "-frames:v", "1", tmp_path / "shown.png"], check=True)
    assert quarters(decode(tmp_path / "shown.png")[0]) == SHOWN[matrix]


@pytest.mark.parametrize("matrix", SHOWN)
@pytest.mark.pins
def test_each_orientation_in_each_way_of_reading(matrix, mp4, tmp_path):
    (path := tmp_path / "video.mp4").write_bytes(with_matrix(mp4, *matrix))
    shape = SIZE if matrix[0] else SIZE[::-1]
    assert quarters(plain := next(PlainVideo(path, "video").frames())) == SHOWN[matrix] and plain.shape[:2] == shape
    for number, (profile, resize) in enumerate(
        [("exact", None), ("seek", None), ("seek", (16, 24)), ("raw", (16, 24))]
    ):
        stream, array = stored_video(path, out := tmp_path / str(number), [0, 1], profile=profile, resize=resize)
        store = epireel.open(out)
        assert stream[1].shape[:2] == (resize or shape)
        pictures = [
            stream[1],
            zarr.open_array(array, mode="r")[1],
            small_frames(store[0], "video", [1], (8, 8))[0],
        ]
        pictures.append(store.windows(1, fast_color=True)[1]["video"][0])
        if profile != "raw":  # a player shows the chunk the same way
            pictures.append(next(PlainVideo(array / "c.0.0.0.0", "chunk").frames()))
        assert set(map(quarters, pictures)) == {SHOWN[matrix]}
        assert store[0].metadata["requires"] == (["mirrored"] if matrix in MIRRORS and profile != "raw" else [])


@pytest.mark.heavy
def test_a_mirrored_video_is_verified_shuffled_and_exported_upright(mp4, tmp_path):
    folder = karma_episode(tmp_path / "src", seconds=0.5)
    (folder / "camera_top-images-rgb.mp4").write_bytes(with_matrix(mp4, -1, 0, 0, 1))
    age(folder)
    store = converted(folder, path := tmp_path / "store", align="index")
    command("verify", path, "--deep", "--against", folder)
    assert {quarters(sample["camera_top"][0]) for sample in store.windows(1).shuffled()} == {"ba/dc"}
    assert "mirrored" in command("export", path, "--lerobot", tmp_path / "dataset")
    (video,) = (tmp_path / "dataset/videos").glob("*camera_top/*/*.mp4")
    assert quarters(decode(video)[0]) == quarters(next(PlainVideo(video, "video").frames())) == "ba/dc"


@pytest.mark.parametrize(
    ("matrix", "shown", "is_oblique"),
    [
        ((0.866, -0.5, 0.5, 0.866), "ab/cd", True),
        ((0.5, 0.866, 0.866, -0.5), "ac/bd", True),
        ((1, 0, 0.3, 1), "ab/cd", True),
        ((0, 0, 0, 0), "ab/cd", True),
        ((0, -2, 1.5, 0), "bd/ac", False),
    ],
)
def test_any_other_matrix_gives_the_nearest_orientation(matrix, shown, is_oblique, mp4, tmp_path):
    (path := tmp_path / "video.mp4").write_bytes(with_matrix(mp4, *matrix))
    assert quarters(stored_video(path, tmp_path / "store")[0][0]) == shown
    assert quarters(next(PlainVideo(path, "video").frames())) == shown
    assert any(each.kind == "oblique" for each in VideoFile(path, "video").anomalies) == is_oblique


def test_a_lerobot_dataset_is_mirrored_and_verified_and_an_oblique_matrix_is_reported(mp4, tmp_path):
    dataset(root := tmp_path / "dataset", lengths=(15,))
    video_path(root, 0).write_bytes(with_matrix(mp4, -0.966, 0.259, 0.259, 0.966))
    age(root)
    assert "90 degrees" in command("convert", root, "--out", tmp_path / "store", "--workers", 1)
    assert quarters(epireel.open(tmp_path / "store")[0]["top"][3]) == "ba/dc"
    command("verify", tmp_path / "store", "--against", root)
