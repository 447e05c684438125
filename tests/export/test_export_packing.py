"""Episodes share the files of version 3.0, and read from them as from files of their own."""

import av
import numpy as np
import pyarrow.parquet as pq
import pytest

import epireel
from epireel.export import dataset, run
from support import recordings as made
from support.commands import command, converted
from support.lerobot_cases import VERSION_2, episodes_of, load, written
from support.lerobot_write_plainly import CODECS, FRONT, SIZE, write_dataset, write_video

TOP = "observation.images.top"


def files_of(root, key):
    return [episode[f"videos/{key}/file_index"] for episode in episodes_of(root)]


def after_a_seek(root, key):
    """Each row as LeRobot's PyAV backend finds it. For an episode's first, it decodes the end of the one before."""
    frames = []
    for episode in episodes_of(root):
        with av.open(str(root / f"videos/{key}/chunk-000/file-{episode[f'videos/{key}/file_index']:03d}.mp4")) as file:
            stream = file.streams.video[0]
            for row in range(episode["length"]):
                time = episode[f"videos/{key}/from_timestamp"] + row / 10
                file.seek(round(time / stream.time_base) - 1, stream=stream)
                frame = next(frame for frame in file.decode(stream) if frame.time > time - 1e-4)
                assert frame.time < time + 1e-4
                frames.append(frame.to_ndarray(format="rgb24"))
    return np.array(frames)


@pytest.mark.pins
@pytest.mark.parametrize("codec", [c if c == "h264" else pytest.param(c, marks=pytest.mark.heavy) for c in CODECS])
def test_cut_and_whole_episodes_give_the_pixels_of_their_own_files(codec, tmp_path):
    store = converted(write_dataset(tmp_path / "set", (21, 9, 12), videos={FRONT: codec}), tmp_path / "store")
    for rows in ((3, 5), (19, 21)):
        epireel.label(store[:1], bad=rows, reason="hand")
    command("export", tmp_path / "store", "--lerobot", packed := tmp_path / "packed")
    command("export", tmp_path / "store", "--lerobot", tmp_path / "apart", *VERSION_2)
    expected = np.concatenate([made.decode(path) for path in sorted((tmp_path / "apart").rglob("*.mp4"))])
    assert made.number_of(expected) == [0, 1, 2, *range(5, 19), *range(9), *range(12)]
    assert files_of(packed, FRONT) == ([0, 1, 2, 2] if "open" in codec else [0, 0, 0, 0])
    np.testing.assert_array_equal(load(packed)[FRONT], expected)
    np.testing.assert_array_equal(after_a_seek(packed, FRONT), expected)
    back = converted(packed, tmp_path / "back")
    np.testing.assert_array_equal(np.concatenate([episode["front"][:] for episode in back]), expected)


@pytest.mark.pins
def test_touch_is_exact_where_lossless_frames_follow_lossy_ones(tmp_path):
    gel = np.random.default_rng(0).integers(100, 140, (20, *SIZE, 3), np.uint8)
    write_video(video := tmp_path / "gel.mp4", CODECS["h264"], gel, 10)
    store = written(tmp_path / "store", rows=20, streams={"gel": video}, tactile="gel")
    for rows in ((3, 5), (14, 16)):
        epireel.label(store, bad=rows, reason="hand")
    command("export", store, "--lerobot", out := tmp_path / "out")
    assert files_of(out, "observation.images.gel")[:2] == [0, 0]
    expected = np.delete(made.decode(video), [3, 4, 14, 15], 0)
    np.testing.assert_array_equal(after_a_seek(out, "observation.images.gel"), expected)


def test_episodes_of_other_codings_get_other_files(tmp_path):
    name, options = CODECS["h264"]
    plain, other_sets, other_colours = options, options | {"coder": "0"}, options | {"colorspace": "bt709"}
    codecs = [(name, each) for each in (plain, plain, other_sets, other_colours, plain)] + [CODECS["mpeg4"]]
    for number, codec in enumerate(codecs):
        write_video(tmp_path / f"{number}.mp4", codec, [made.numbered(n, number, SIZE) for n in range(5)], 10)
        written(tmp_path / "store", f"lab/{number}", 5, streams={"top": tmp_path / f"{number}.mp4"})
    command("export", tmp_path / "store", "--lerobot", out := tmp_path / "out")
    assert files_of(out, TOP) == [0, 0, 1, 2, 3, 4]
    np.testing.assert_array_equal(
        load(out)[TOP], np.concatenate([made.decode(tmp_path / f"{n}.mp4") for n in range(6)])
    )


@pytest.fixture(scope="module")
def slow_store(tmp_path_factory):
    """Five episodes of 400 s."""
    root = tmp_path_factory.mktemp("slow")
    for number in range(5):
        write_video(video := root / f"{number}.mp4", CODECS["h264"], [made.numbered(0, number, SIZE)] * 40, 10)
        written(root / "store", f"lab/{number}", 40, fps=0.1, streams={"top": video})
    return root / "store"


def test_no_time_in_a_file_is_too_coarse_as_float32(slow_store, tmp_path):
    command("export", slow_store, "--lerobot", tmp_path)
    assert files_of(tmp_path, TOP) == [0, 0, 1, 1, 2]
    times = [[each[f"videos/{TOP}/{end}_timestamp"] for end in ("from", "to")] for each in episodes_of(tmp_path)]
    assert times == [[0, 400], [400, 800], [0, 400], [400, 800], [0, 400]]


def test_files_keep_to_their_sizes_and_the_list_says_where_each_entry_is(slow_store, tmp_path, monkeypatch):
    monkeypatch.setattr(dataset, "_DATA_FILE_BYTES", 5000)
    monkeypatch.setattr(dataset, "_VIDEO_FILE_BYTES", 100)
    monkeypatch.setattr(dataset, "_EPISODES_PER_ROW_GROUP", 2)
    command("export", slow_store, "--lerobot", tmp_path)
    assert files_of(tmp_path, TOP) == [0, 1, 2, 3, 4]
    assert 1 < len(list(tmp_path.glob("data/*/*.parquet"))) < 5
    lists = [pq.read_table(path) for path in sorted(tmp_path.glob("meta/episodes/*/*.parquet"))]
    assert [each["meta/episodes/file_index"].to_pylist() for each in lists] == [[0, 0], [1, 1], [2]]
    back = converted(tmp_path, tmp_path.with_name("back"))
    assert [made.tag_of(episode["top"][39]) for episode in back] == [0, 1, 2, 3, 4]


def test_the_number_of_cores_changes_no_byte(slow_store, tmp_path, monkeypatch):
    contents = []
    for cores in (1, 7):
        monkeypatch.setattr(run, "usable_cores", lambda cores=cores: cores)
        command("export", slow_store, "--lerobot", out := tmp_path / str(cores))
        contents.append({path.relative_to(out): path.read_bytes() for path in out.rglob("*.*") if path.is_file()})
    assert contents[0] == contents[1]


def test_mpeg4_with_b_frames_may_be_cut_inside_a_gop(tmp_path):
    codec, frames = ("mpeg4", {"g": "9", "bf": "2", "qmax": "2"}), [made.numbered(n, 0, SIZE) for n in range(60)]
    write_video(tmp_path / "top.mp4", codec, frames, 10)
    written(store := tmp_path / "store", "lab/a", 60, streams={"top": tmp_path / "top.mp4"})
    epireel.label(store, bad=(22, 32), reason="blur")
    command("export", store, "--lerobot", tmp_path / "out")
    assert made.number_of(load(tmp_path / "out")[TOP]) == [*range(22), *range(32, 60)]
