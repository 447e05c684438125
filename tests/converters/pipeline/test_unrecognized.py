"""Where no source finds a recording, the message says what was seen."""

import io
import os
import shutil
import sqlite3
import tarfile
import zipfile
from contextlib import closing

import pytest

import epireel
from support.commands import refusal
from support.lerobot_datasets import dataset, video_path
from support.recordings import ph2d_file

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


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


SEEN = [
    ({"d/1.0.0/features.json": b"{}", "d/1.0.0/dataset_info.json": b"{}"}, "1.0.0 is a dataset of TensorFlow Datasets"),
    ({"d-train.tfrecord-00003-of-01024": b"x"}, "01024 is a TFRecord file"),
    ({"a.tfrecords.gz": b"x"}, "gz is a TFRecord file"),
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
    *(({name: b"something else"}, f"with {name}") for name in ("a.h5", "a.tar", "a.rrd")),
    ({"a.db3": sqlite("songs(title TEXT)")}, "with a.db3"),
    ({"a.rrd": os.mkfifo, "b.zip": lambda path: path.symlink_to("nowhere")}, "with a.rrd, b.zip"),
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


@pytest.mark.parametrize("name", ["a.bag", "A.BAG", "a.mcap", "a.db3", "episode_0.hdf5"])
@pytest.mark.parametrize(("content", "words"), [(b"something else", ""), (POINTER, "git lfs pull"), (os.mkfifo, "")])
def test_a_file_that_has_only_the_name_of_a_recording_fails_by_that_name(tmp_path, name, content, words):
    said = refusal(write(tmp_path / "in", {name: content}), tmp_path / "out")
    assert name in said and words in said
