"""Where no source finds a recording, the message says what was seen."""

import io
import os
import shutil
import sqlite3
import tarfile
import zipfile
from contextlib import closing

import h5py
import pytest
from mcap.writer import Writer

import epireel
from support.commands import refusal
from support.lerobot_datasets import dataset, video_path
from support.recordings import ph2d_file
from support.shared import SHARED

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


def hdf5(*names):
    def write(path):
        with h5py.File(path, "w") as file:
            for name in names:
                file[name] = [1]

    return write


def mcap(profile):
    (writer := Writer(file := io.BytesIO())).start(profile=profile)
    writer.finish()
    return file.getvalue()


def sqlite(table):
    def write(path):
        with closing(sqlite3.connect(path)) as database:
            database.execute(f"CREATE TABLE {table}")

    return write


def tar(*names, mode="w"):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode=mode) as archive:
        for name in names:
            archive.addfile(tarfile.TarInfo(name))
    return file.getvalue()


def zipped(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("meta/info.json", "{}")


TOPICS = sqlite("topics(id INTEGER PRIMARY KEY, name TEXT, type TEXT, serialization_format TEXT)")
SEEN = [
    ({"a.bag": b"#ROSBAG V2.0\n"}, "a.bag is a ROS 1 bag."),
    ({"A.BAG": b"#ROSBAG V2.0\n"}, "A.BAG is a ROS 1 bag."),
    ({"a.bag.active": b"#ROSBAG V2.0\n"}, "a.bag.active is a ROS 1 bag that its recorder has not closed"),
    ({"a.mcap": mcap("ros1")}, "a.mcap is a ROS 1 bag"),
    ({"a.mcap": mcap("")}, "a.mcap is an MCAP file"),
    ({"a.db3": TOPICS}, "a.db3 is a ROS 2 bag"),
    ({"b/metadata.yaml": b"x", "b/b_0.db3": TOPICS, "b/b_1.db3": TOPICS}, "b is a ROS 2 bag, split"),
    ({"b/metadata.yaml": b"x", "b/b_0.mcap.zstd": b"x"}, "b is a ROS 2 bag."),
    ({"d/1.0.0/features.json": b"{}", "d/1.0.0/dataset_info.json": b"{}"}, "1.0.0 is an RLDS dataset"),
    ({"d-train.tfrecord-00003-of-01024": b"x"}, "01024 is a TFRecord file"),
    ({"a.tfrecords.gz": b"x"}, "gz is a TFRecord file"),
    ({"a.h5": hdf5("observations/qpos")}, "a.h5 is an ALOHA file"),
    ({"a.hdf5": hdf5("data/demo_12/actions")}, "a.hdf5 is an HDF5 file in the layout of robomimic"),
    ({"a.h5": hdf5("observation/robot_state/joint_positions")}, "a.h5 is a DROID trajectory"),
    ({"a.h5": hdf5("data", "observations/images")}, "a.h5 is an HDF5 file of a layout that"),
    ({"a.hdf5": b"\x89HDF\r\n\x1a\n"}, "a.hdf5 is an HDF5 file that does not open"),
    ({"meta/info.json": b'{"fps": 30}'}, "info.json, which does not describe a LeRobot dataset"),
    ({"b/data/action/0.0": b"x", "b/meta/episode_ends/0": b"x"}, "b is a Zarr replay buffer"),
    ({"b/zarr.json": b"{}", "b/c/zarr.json": b"{}"}, "b is a Zarr store"),
    ({"b.zarr.zip": zipped}, "b.zarr.zip is a Zarr store in a zip archive"),
    ({"t/_versions/1.manifest": b"x", "t/data/0.lance": b"x"}, "t is a Lance dataset"),
    ({"0.tar": tar("0.jpg", "0.json", "1.jpg", "1.json")}, "0.tar is a WebDataset shard"),
    ({"0.tar": tar("d.1/meta/info.json", "d.1/meta/tasks.jsonl")}, "0.tar is a tar archive. Unpack it"),
    ({"a.tar.gz": tar("a", mode="w:gz")}, "a.tar.gz is a tar archive. Unpack it"),
    ({"a.zip": zipped}, "a.zip is a zip archive. Unpack it"),
    ({"a.rrd": b"RRF2\0"}, "a.rrd is a Rerun recording"),
    *(({name: POINTER}, f"{name} is a Git LFS pointer") for name in ("a.mp4", "a.zip", "a.h5", "a.tfrecord")),
    # Only the name fits.
    *(({name: b"something else"}, f"with {name}") for name in ("a.bag", "a.mcap", "a.h5", "a.tar", "a.rrd")),
    ({"a.db3": sqlite("songs(title TEXT)")}, "with a.db3"),
    ({"a.bag": os.mkfifo, "b.zip": lambda path: path.symlink_to("nowhere")}, "with a.bag, b.zip"),
]


def write(folder, files):
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        content(path) if callable(content) else path.write_bytes(content)
    return folder


def seen_in(source, tmp_path):
    """The lines between the first and the list of what epireel takes."""
    return refusal(source, tmp_path / "out").partition("\nepireel takes:")[0].splitlines()[1:]


@pytest.mark.pins
@pytest.mark.parametrize(("files", "words"), SEEN, ids=[words for _, words in SEEN])
def test_each_format_is_named_once(tmp_path, files, words):
    (line,) = seen_in(write(tmp_path / "in", files), tmp_path)
    assert words in line


def test_a_part_of_a_dataset_leads_to_the_whole(tmp_path):
    root = dataset(tmp_path / "cubes", "v3.0", (2,))
    for part in (root / "data", root / "meta", root / "meta/info.json", video_path(root)):
        (line,) = seen_in(part, tmp_path)
        assert f"inside {root}," in line and "LeRobot" in line
    for name in ("data", "videos"):
        shutil.rmtree(root / name)
    assert f"inside {root}," in seen_in(root / "meta", tmp_path)[0]


def test_a_store_is_named_only_where_there_is_nothing_else(tmp_path, capsys):
    ph2d_file(tmp_path / "first", frames=2)
    epireel.convert(tmp_path / "first", store := tmp_path / "in" / "my store", workers=1, progress=False)
    for source in (store.parent, store / "tables", store / "epireel.json"):
        (line,) = seen_in(source, tmp_path)
        assert str(store) in line and "is an epireel store" in line
    ph2d_file(write(tmp_path / "in", {"more.zip": zipped}), frames=2)
    assert len(epireel.convert(tmp_path / "in", tmp_path / "out", workers=1).converted) == 1
    said = capsys.readouterr().err
    assert "more.zip is a zip archive" in said and "my store" not in said


@pytest.mark.skipif(not (SHARED / "real").is_dir(), reason="the shared folder's real data is not here")
@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("real/bags/tiny_svo.bag", "a ROS 1 bag"),
        ("real/bags/soccer_goal_12.mcap", "a ROS 2 bag"),
        ("real/bags/rosbag2_test/rosbag2_test_0.db3", "a ROS 2 bag"),
        ("real/rlds", "an RLDS dataset"),
        ("real/hdf5/droid", "a DROID trajectory"),
        ("real/hdf5/robosuite", "robosuite"),
        ("formats/example.mcap", "an MCAP file"),
    ],
)
def test_real_files_are_named(tmp_path, path, words):
    (line,) = seen_in(SHARED / path, tmp_path)
    assert words in line.partition(" is ")[2]
