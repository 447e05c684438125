"""A batch from short GOPs skips the cursors, and must give what a plain decode gives, or the same errors as they do."""

import numpy as np
import pytest

import epireel
from epireel.readers import gathering
from support.recordings import decode
from support.streams import stored_video
from support.videos import altered, encoded, grainy

CODINGS = {
    "h264": ("libx264", {"x264-params": "keyint=3:bframes=0:scenecut=0"}),
    "h264 with two slices": ("libx264", {"x264-params": "keyint=4:bframes=0:scenecut=0:slices=2"}),
    "av1": ("libsvtav1", {"g": "2", "preset": "12"}),
}
FRAMES = grainy(24, (64, 64))


def windows_of(data, folder, rows=None, length=1):
    folder.mkdir(exist_ok=True)
    (folder / "video.mp4").write_bytes(data)
    stored_video(folder / "video.mp4", folder / "store", rows, chunk_rows=10)
    return epireel.open(folder / "store").windows(length, step=1, keys=["video"], mode="window", skip_bad=False)


@pytest.mark.pins
@pytest.mark.parametrize("name", CODINGS)
def test_any_batch_of_any_row_map_is_a_plain_decode(name, tmp_path, monkeypatch):
    random, (codec, options) = np.random.default_rng(0), CODINGS[name]
    rows = np.sort(random.integers(24, size=35))
    windows = windows_of(encoded(FRAMES, codec, **options), tmp_path, rows, length=3)
    expected, first = decode(tmp_path / "video.mp4")[rows], windows[4]["video"]
    with monkeypatch.context() as patch:
        patch.setattr(gathering, "Cursor", None)
        for size in (2, 3, 5, 40):
            numbers = random.integers(len(windows), size=size).tolist()
            for number, sample in zip(numbers, windows.__getitems__(numbers), strict=True):
                assert np.array_equal(sample["video"], expected[number : number + 3])
    # The decoders are shared with the cursors.
    assert np.array_equal([first, windows[5]["video"]], [expected[4:7], expected[5:8]])


def attempt(read):
    try:
        return read()["video"].tobytes()
    except epireel.StoreError as error:
        return str(error)


@pytest.mark.pins
@pytest.mark.parametrize("name", CODINGS)
def test_damage_in_the_recording_reads_the_same_in_a_batch_as_alone(name, tmp_path):
    (codec, options), errors = CODINGS[name], 0
    data = encoded(FRAMES, codec, **options)
    for frame, place in ((12, 0.3), (13, 0.5), (12, 0.9), (16, 0.6)):
        windows = windows_of(altered(data, frame, place, 3), tmp_path / f"{frame} {place}")
        for row in range(frame - 1, frame + 4):
            alone = attempt(lambda: windows[row])  # noqa: B023
            assert attempt(lambda: windows.__getitems__([5, row])[1]) == alone  # noqa: B023
            errors += isinstance(alone, str)
    assert errors


def test_an_altered_chunk_is_named(tmp_path):
    windows = windows_of(encoded(FRAMES, "libx264", **CODINGS["h264"][1]), tmp_path)
    episode = windows.store.episode(0)
    path, at = tmp_path / "store" / episode.record.chunk_path("video", 1), episode.chunk_index("video", 1).offsets[3]
    (data := bytearray(path.read_bytes()))[at + 9] ^= 1
    path.write_bytes(data)
    with pytest.raises(epireel.StoreError, match=f"{path.name}: packet 3 does not match its checksum"):
        windows.__getitems__(range(24))
