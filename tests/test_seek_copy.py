"""A seek copy stands in for a store's slow video, and for nothing else."""

import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import epireel
from epireel import seek_copy
from support.commands import converted
from support.orders import place
from support.recordings import decode, karma_episode, number_of, react_task
from support.streams import stored_video
from support.videos import altered, encoded, grainy, with_matrix

pytestmark = pytest.mark.filterwarnings("error:Random access")


@pytest.fixture
def karma(tmp_path):
    karma_episode(tmp_path / "src", seconds=3.0)
    converted(tmp_path / "src", tmp_path / "store")
    return tmp_path / "store"


def windows_of(store, folder, **options):
    return epireel.open(store).windows(1, keys=["camera_top", "state"], seek_copy=folder, **options)


def files_in(folder):
    return {path: path.stat().st_ino for path in folder.rglob("*") if path.is_file()}


def test_every_way_of_reading_gives_the_pixels_of_the_seek_profile(karma, tmp_path):
    converted(karma, tmp_path / "seek", profile="seek")
    expected = list(epireel.open(tmp_path / "seek").windows(1, keys=["camera_top", "state"]))
    windows = pickle.loads(pickle.dumps(windows_of(karma, tmp_path / "fast")))
    numbers = np.random.default_rng(0).permutation(len(windows)).tolist()
    np.testing.assert_equal([windows[number] for number in numbers], [expected[number] for number in numbers])
    np.testing.assert_equal(windows.__getitems__(numbers), [expected[number] for number in numbers])
    np.testing.assert_equal([list(windows), sorted(windows.shuffled(), key=place)], [expected] * 2)
    assert len(files_in(tmp_path / "fast")) == 1
    with pytest.warns(UserWarning, match="seek_copy="):
        epireel.open(karma).windows(1).__getitems__([80, 60])


def test_it_is_kept_and_follows_labels_shifts_and_versions(karma, tmp_path):
    before = windows_of(karma, fast := tmp_path / "fast")
    made, version = files_in(fast), epireel.open(karma).version
    epireel.label(karma, bad=(10, 20), reason="blur")
    assert len(windows_of(karma, fast)) == len(before) - 10 and files_in(fast) == made
    epireel.shift(karma, "camera_top", 5)
    for store in (epireel.open(karma), epireel.open(karma, at=version)):
        copied, plain = (store.windows(1, keys=["camera_top"], seek_copy=each) for each in (fast, None))
        assert [number_of(each["camera_top"]) for each in copied] == [number_of(each["camera_top"]) for each in plain]
    assert len(files_in(fast)) == 2


def test_touch_and_depth_lose_nothing_also_at_another_size(tmp_path):
    react_task(tmp_path / "src", {"2026-05-10/episode_000": (60, {})}, depth=True)
    converted(tmp_path / "src", tmp_path / "store")
    store, keys = epireel.open(tmp_path / "store"), ["tactile_left", "depth_left"]
    for size in (None, (12, 16)):
        copied, plain = (store.windows(4, keys=keys, size=size, seek_copy=each) for each in (tmp_path / "fast", None))
        np.testing.assert_equal(copied.__getitems__(range(len(plain))), list(plain))
    assert len(files_in(tmp_path / "fast")) == 2


def test_a_turned_video_with_b_frames_and_repeated_rows_is_copied_at_the_size_asked_for(tmp_path):
    (tmp_path / "a.mp4").write_bytes(with_matrix(encoded(grainy(50, (96, 128)), "libx264", crf="10"), 0, 1, -1, 0))
    stored_video(tmp_path / "a.mp4", tmp_path / "store", np.arange(70) * 5 // 7, chunk_rows=30)
    store = epireel.open(tmp_path / "store")
    copied, plain = (store.windows(70, keys="video", size=(64, 48), seek_copy=to) for to in (tmp_path / "fast", None))
    assert number_of(np.rot90(copied[0]["video"], axes=(1, 2))) == (np.arange(70) * 5 // 7).tolist()
    assert np.abs(copied[0]["video"].astype(int) - plain[0]["video"]).mean() < 6
    assert {decode(path).shape[1:3] for path in files_in(tmp_path / "fast")} == {(48, 64)}


def test_a_frame_that_does_not_decode_stays_an_error(tmp_path):
    intact = encoded(grainy(60), "libx264", **{"x264-params": "keyint=40:bframes=0:scenecut=0:qp=10"})
    (tmp_path / "a.mp4").write_bytes(altered(intact, 50, 0.2, 9))
    stream, _ = stored_video(tmp_path / "a.mp4", tmp_path / "store")
    windows = epireel.open(tmp_path / "store").windows(1, keys="video", seek_copy=tmp_path / "fast")
    assert np.array_equal(windows[3]["video"][0], stream[3])
    with warnings.catch_warnings(action="ignore"), pytest.raises(epireel.StoreError, match="damaged in the recording"):
        windows[50]


def test_programs_that_start_at_once_encode_each_chunk_once_even_after_a_kill(karma, tmp_path, monkeypatch):
    epireel.open(karma).windows(1, seek_copy=tmp_path / "first")
    for path in files_in(tmp_path / "first"):
        (left := tmp_path / "fast" / path.parent.name / f"{path.stem}.tmp").parent.mkdir(parents=True, exist_ok=True)
        left.write_bytes(path.read_bytes()[:99])
    calls, real = [], seek_copy.seek_chunk
    monkeypatch.setattr(seek_copy, "seek_chunk", lambda *arguments: calls.append(1) or real(*arguments))
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: epireel.open(karma).windows(1, seek_copy=tmp_path / "fast"), range(3)))
    first, fast = ({path.name: path.read_bytes() for path in files_in(tmp_path / name)} for name in ("first", "fast"))
    assert first == fast and len(calls) == 3


@pytest.mark.parametrize("at", [2000, -30])
def test_a_damaged_or_deleted_file_is_named_and_made_again(karma, tmp_path, at):
    expected = list(windows_of(karma, fast := tmp_path / "fast"))
    (path,) = files_in(fast)
    (data := bytearray(path.read_bytes()))[at] ^= 1
    path.write_bytes(data)
    with pytest.raises(epireel.StoreError, match=f"{path.name} of the seek copy is damaged"):
        list(windows_of(karma, fast))
    windows = windows_of(karma, fast)
    path.unlink()
    with pytest.raises(epireel.StoreError, match=f"{path.name} of the seek copy cannot be read"):
        windows[0]
    np.testing.assert_equal(list(windows_of(karma, fast)), expected)


def test_it_needs_a_folder_of_its_own(karma, tmp_path):
    for place_of_copy in (True, "", "s3://bucket/fast", karma, karma / "fast"):
        with pytest.raises(epireel.UsageError, match="A seek copy"):
            windows_of(karma, place_of_copy)
    (tmp_path / "file").touch()
    with pytest.raises(epireel.StoreError, match="cannot be written"):
        windows_of(karma, tmp_path / "file")


@pytest.mark.parametrize(("gop", "files"), [(4, 0), (5, 1), (30, 1)])
def test_only_the_shortest_gops_are_left_as_they_are(gop, files, tmp_path):
    (tmp_path / "a.mp4").write_bytes(encoded(grainy(40), "libx264", g=str(gop), bf="0", sc_threshold="0"))
    stored_video(tmp_path / "a.mp4", tmp_path / "store")
    epireel.open(tmp_path / "store").windows(1, seek_copy=tmp_path / "fast")
    assert [path.parent.name[:5] for path in files_in(tmp_path / "fast")] == ["test-"] * files
