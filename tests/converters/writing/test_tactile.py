"""`seek` keeps the small differences that show contact in a tactile stream."""

import shutil

import av
import numpy as np
import pytest

import epireel
from epireel.converters.api import Encoder
from support.commands import command, converted, files_of
from support.recordings import decode
from support.shared import REPOSITORY

ROWS = 12


def pressed_gel(size=(48, 64)):
    """A grainy gel, at rest in the first frame, into which a finger presses up to 12 levels deep."""
    random, (y, x) = np.random.default_rng(0), np.indices(size)
    gel = np.stack([90 + x, 110 + y, 150 - x], axis=-1) + random.normal(0, 3, (*size, 3))
    dent = np.exp(-((x - 30) ** 2 + (y - 22) ** 2) / 200)[..., None] * [1, -0.6, 0.3]
    return np.stack([gel + row * dent + random.normal(0, 1, gel.shape) for row in range(ROWS)]).astype(np.uint8)


def contact(frames, threshold):
    return np.linalg.norm(frames[1:].astype(float) - frames[0], axis=-1) > threshold


def overlap(frames, source, threshold):
    ours, theirs = contact(frames, threshold), contact(source, threshold)
    return (ours & theirs).sum() / (ours | theirs).sum()


def stored(out, stream, **options):
    with epireel.writer(out, progress=False, **options) as writer:
        writer.add("lab/press", fps=30, streams={"touch": stream, "view": stream}, tactile="touch")
    return epireel.open(out)[0]


@pytest.mark.pins
@pytest.mark.parametrize(
    ("pixel_format", "size"),
    [
        *(("yuv420p", (48, 64)), ("yuvj420p", (48, 64)), ("yuv444p", (47, 63)), ("yuv420p10le", (48, 64))),
        (None, (47, 63)),
    ],
)
def test_seek_keeps_contact_masks(pixel_format, size, tmp_path):
    stream = source = pressed_gel(size)
    if pixel_format:
        Encoder("libx264", pixel_format, (("crf", "12"),)).write(stream := tmp_path / "gel.mp4", source)
        source = decode(stream)
    episode = stored(tmp_path / "store", stream, profile="seek")
    for threshold in (5, 8):
        assert overlap(episode["touch"][:], source, threshold) >= 0.9 > overlap(episode["view"][:], source, threshold)
    assert np.array_equal([episode["touch"][row] for row in reversed(range(ROWS))], source[::-1])
    assert {name: each["lossy"] for name, each in episode.metadata["streams"].items()} == {"touch": False, "view": True}
    command("verify", tmp_path / "store", "--deep")


def test_resized_touch_is_what_a_read_at_that_size_gives(tmp_path):
    Encoder("libx264", "yuv420p", (("crf", "12"),)).write(video := tmp_path / "gel.mp4", pressed_gel())
    stored(tmp_path / "exact", video)
    small = converted(tmp_path / "exact", tmp_path / "small", resize=(24, 32))[0]
    assert np.array_equal(small["touch"][:], epireel.open(tmp_path / "exact").windows(ROWS, size=(24, 32))[0]["touch"])
    assert small.metadata["streams"]["touch"]["lossy"]


@pytest.mark.pins
def test_touch_that_is_stored_as_rgb_exports_and_converts_again(tmp_path):
    source = pressed_gel()
    with epireel.writer(tmp_path / "store", profile="seek", progress=False) as writer:
        values = np.zeros((ROWS, 2))
        writer.add("lab/a", fps=30, streams={"touch": source}, tactile="touch", state=values, action=values, task="t")
    assert np.array_equal(converted(tmp_path / "store", tmp_path / "raw", profile="raw")[0]["touch"][:], source)
    command("export", tmp_path / "store", "--lerobot", tmp_path / "dataset")
    (video,) = (tmp_path / "dataset").rglob("*.mp4")
    with av.open(str(video)) as container:
        assert np.array_equal([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)], source)


def test_a_seek_store_of_the_first_release_keeps_its_lossy_touch_and_is_skipped(tmp_path):
    """1.0.0 made it, with `epireel convert misread/recordings/react/data/split --out lossy_touch --profile seek`."""
    golden = REPOSITORY / "tests/golden"
    source = golden / "misread/recordings/react/data/split"
    path = shutil.copytree(golden / "lossy_touch", tmp_path / "store")
    summary = epireel.convert(source, path, profile="seek", overwrite=True, workers=1, progress=False)
    assert (len(summary.skipped), summary.converted) == (1, [])
    assert files_of(path / "arrays.zarr") == files_of(golden / "lossy_touch" / "arrays.zarr")
    # A copy cannot bring back what was lost, and must not say that it has.
    assert converted(path, tmp_path / "copy", profile="seek")[0].metadata["streams"]["tactile_left"]["lossy"]
    mixed = converted(source, path, profile="seek", id_prefix="new")
    assert sorted(episode.metadata["streams"]["tactile_left"]["lossy"] for episode in mixed) == [False, True]
    command("verify", path, "--deep")
