"""Whatever is in a recording is in the store or on verify's list."""

import contextlib
import io
import os
import random
import shutil
from functools import partial

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from mcap.writer import CompressionType

import epireel
from epireel.cli import cli
from epireel.converters.formats.wrappers import Stored, container_of, wrapper_of
from epireel.schema.video.encoder import Encoder
from support import planting as plant
from support import recordings as made
from support.commands import command, converted, files_of
from support.planting import DEPTH, EPISODE, HDF5, MARK, MCAP, META, ROWS, SHARED_VIDEO, TABLE, TASK, TEXT, VIDEO

SAFE = "The originals are safe to delete"
STILLS = [made.numbered(number, size=plant.SIZE) for number in range(2)]
DEPTHS = [made.depth_frame(number, plant.SIZE) for number in range(2)]


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    root = tmp_path_factory.mktemp("clean")
    for source, write in plant.WRITERS.items():
        write(root / source)
    return root


def report(store, source, status=0):
    return command("verify", store, "--against", source, status=status)


def listed(output):
    return output.partition("The store does not hold:\n")[2].partition("No problems")[0]


def planted(clean, tmp_path, name, change, **options):
    """Convert the recording that has this file after the change, and give the store and verify's report."""
    (source,) = [each for each in plant.WRITERS if (clean / each / name.partition("/")[0]).exists()]
    root = shutil.copytree(clean / source, tmp_path / "src")
    change(root / name)
    converted(root, store := tmp_path / "store", **options)
    return store, report(store, root)


def edited_hdf5(change):
    return partial(plant.hdf5, change=change)


KEPT = {
    "a copy of the metadata": (f"{EPISODE}/Copy of session_meta.json", plant.write),
    "a comment in the metadata": (META, plant.comment),
    "an npy header": (f"{EPISODE}/camera_top-rgb-timestamp.npy", plant.npy_header),
    "timestamps without a video": (f"{EPISODE}/gone-rgb-timestamp.npy", plant.write),
    "an MP4 tag": (VIDEO, plant.tag),
    "a tag of a fragmented MP4": (VIDEO, partial(plant.tag, movflags="frag_every_frame+empty_moov")),
    "an unknown MP4 box": (VIDEO, partial(plant.append, data=plant.box(b"uuid", MARK))),
    "bytes after an MP4": (VIDEO, plant.append),
    "user data in a packet": (VIDEO, plant.with_sei),
    "an MCAP header": (MCAP, partial(plant.mcap, library=TEXT, compression=CompressionType.LZ4)),
    "an MCAP schema": (MCAP, partial(plant.mcap, schema=MARK, each=lambda number: {"sequence": number + 1})),
    "channel metadata": (MCAP, partial(plant.mcap, metadata={"serial": TEXT})),
    "that of an unchunked file": (MCAP, partial(plant.mcap, metadata={"serial": TEXT}, use_chunking=False)),
    "an MCAP attachment": (MCAP, partial(plant.mcap, more=lambda writer: writer.add_attachment(1, 1, "a", "", MARK))),
    "MCAP metadata": (MCAP, partial(plant.mcap, more=lambda writer: writer.add_metadata("rig", {"a": TEXT}))),
    "a channel without messages": (MCAP, partial(plant.mcap, more=lambda each: each.register_channel(TEXT, "json", 0))),
    "a private MCAP record": (MCAP, partial(plant.private_record, in_chunk=False)),
    "a Matroska tag": (DEPTH, plant.tag),
    "that of a live recording": (DEPTH, partial(plant.tag, live="1")),
    "a Matroska attachment": (DEPTH, partial(plant.append, data=plant.element(b"\x19\x41\xa4\x69", MARK))),
    "Parquet field metadata": (TABLE, partial(plant.parquet, change=plant.field_metadata, write_page_index=True)),
    "a comment in the calibration": (f"{TASK}/calibration/T_mocap_to_cam_left.json", plant.comment),
    "an HDF5 attribute's field names": (
        HDF5,
        edited_hdf5(lambda file: file.attrs.create("rig", np.zeros((), [(TEXT, "f4")]))),
    ),
    "a dataset's attribute": (HDF5, edited_hdf5(lambda file: file["action"].attrs.create("unit", TEXT))),
    "a group's attribute": (HDF5, edited_hdf5(lambda file: file.create_group("a/b").attrs.create("c", TEXT))),
    "an external link": (HDF5, edited_hdf5(lambda file: file.update(more=h5py.ExternalLink(TEXT, "/")))),
    "a deleted dataset": (HDF5, edited_hdf5(plant.deleted_dataset)),
    "a user block": (HDF5, partial(plant.rewrite_hdf5, user_block=512)),
    "that before chunked datasets": (HDF5, partial(plant.rewrite_hdf5, user_block=1024, compression="gzip")),
    "a JPEG comment": (HDF5, partial(plant.rewrite_hdf5, change=plant.commented_jpegs)),
    "that in ragged rows": (HDF5, partial(plant.rewrite_hdf5, change=partial(plant.commented_jpegs, ragged=True))),
    "a comment in the index": ("ph2d_metadata.json", plant.comment),
    "a shared table's metadata": (
        ROWS,
        partial(plant.parquet, change=lambda table: table.replace_schema_metadata({"pandas": TEXT})),
    ),
    "bytes before its footer": (ROWS, plant.before_footer),
    "a shared video's tag": (SHARED_VIDEO, plant.tag),
    "a dataset's statistics": ("set/meta/stats.json", plant.write),
    "its Git attributes": ("set/.gitattributes", plant.write),
    "a PNG's text": ("set", lambda path: plant.with_images(path.parent, STILLS, plant.png_text)),
}


@pytest.mark.parametrize("place", KEPT)
def test_what_is_small_is_kept(place, clean, tmp_path):
    store, output = planted(clean, tmp_path, *KEPT[place])
    assert SAFE in output and MARK in plant.content_of(store)


LISTED = {
    "._old/notes.txt": (f"{EPISODE}/._old/notes.txt", plant.write),
    ".DS_Store": (f"{EPISODE}/.DS_Store", plant.write),
    "._left.mcap": (f"{EPISODE}/._left.mcap", partial(plant.write, data=b"\0\5\x16\7" + bytes(5000) + MARK)),
    f"{TEXT}/, an empty folder": (f"{EPISODE}/{TEXT}", os.mkdir),
    f"best, a link to {TEXT}": (f"{EPISODE}/best", lambda path: path.symlink_to(TEXT)),
    "loop, a link to loop": (f"{EPISODE}/loop", lambda path: path.symlink_to("loop")),
    "a_good_one, a link to episode_101500": ("20260602/a_good_one", lambda path: path.symlink_to(EPISODE[9:])),
    "up, a link to ../../..": (f"{EPISODE}/up", lambda path: path.symlink_to("../../..")),
    "rgb.mp4: 24 bytes among its packets": (VIDEO, plant.into_mdat),
    "rgb.mp4: its audio track": (VIDEO, plant.with_sound),
    "left.mcap: the schema s": (MCAP, partial(plant.mcap, schema=MARK, repeat_schemas=False)),
    "the channel record of /left/joint_state": (MCAP, partial(plant.mcap, metadata={"a": TEXT}, repeat_channels=False)),
    "records of kind 0x80": (MCAP, partial(plant.private_record, in_chunk=True)),
    "a message index that does not follow": (MCAP, plant.into_message_index),
    "the sequence numbers of /left": (MCAP, partial(plant.mcap, each=lambda number: {"sequence": number * number})),
    "the publish times of /left": (MCAP, partial(plant.mcap, each=lambda number: {"publish_time": number})),
    "left.mcap: the topic /left/joint-state": (MCAP, partial(plant.mcap, more=plant.other_topic("/left/joint-state"))),
    "depth_left.mkv: 33 bytes among its packets": (DEPTH, plant.into_cluster),
    "depth_left.mkv: 1 of its 4 packets": (DEPTH, plant.with_sound),
    "depth_left.mkv: the times of its frames": (DEPTH, partial(plant.remux, each=plant.late_frame)),
    "hdf5: a/b": (HDF5, edited_hdf5(lambda file: file.update({"a/b": np.frombuffer(MARK, np.uint8)}))),
    "hdf5: state": (HDF5, edited_hdf5(lambda file: file.update(state=np.arange(7)))),
    "file-000.mp4: 24 bytes among its packets": (SHARED_VIDEO, plant.into_mdat),
    "file-000.parquet: 1 rows that belong to no compared episode": (
        ROWS,
        partial(plant.parquet, change=lambda table: pa.concat_tables([table, _as_episode(table[:1], 7)])),
    ),
    "still: the paths of its images": (
        "set",
        lambda path: plant.with_images(path.parent, STILLS, lambda image: image | {"path": TEXT}),
    ),
    "still: the bytes of 2 images": ("set", lambda path: plant.with_images(path.parent, DEPTHS, plant.png_text)),
}


def _as_episode(table, number):
    return table.set_column(table.column_names.index("episode_index"), "episode_index", pa.array([number]))


@pytest.mark.parametrize("words", LISTED)
def test_what_is_not_kept_is_listed(words, clean, tmp_path):
    output = planted(clean, tmp_path, *LISTED[words])[1]
    assert words in listed(output) and len(listed(output).splitlines()) <= 2 and SAFE not in output


def ten_bits(path):
    Encoder("libx264", "yuv420p10le").write(path, (made.numbered(number, size=plant.SIZE) for number in range(3)))


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        (VIDEO, ten_bits, "rgb.mp4: 3 of its 3 packets"),
        (HDF5, KEPT["a JPEG comment"][1], "left: the bytes of 3 images"),
        ("set", KEPT["a PNG's text"][1], "still: the bytes of 2 images"),
    ],
)
def test_raw_holds_only_pixels(name, change, words, clean, tmp_path):
    assert words in listed(planted(clean, tmp_path, name, change, profile="raw")[1])


def test_pixels_and_bare_pngs_are_held_as_pixels(clean, tmp_path):
    pixels = np.stack(STILLS).transpose(0, 3, 1, 2)
    made.ph2d_file(tmp_path / "a", frames=2, datasets={plant.JPEGS: pixels, "observation.image.right": None})
    converted(tmp_path / "a", tmp_path / "raw", profile="raw")
    assert SAFE in report(tmp_path / "raw", tmp_path / "a")
    assert SAFE in planted(clean, tmp_path, "set", lambda path: plant.with_images(path.parent, DEPTHS))[1]


@pytest.mark.parametrize("ending", [b"", MARK])
def test_what_lerobots_recorder_leaves_is_safe(ending, clean, tmp_path):
    def as_recorded(root):
        plant.with_images(root.parent, DEPTHS, lambda image: {"bytes": plant.depth_tiff() + ending})
        (root / "images/observation.images.still").mkdir(parents=True)

    output = planted(clean, tmp_path, "set", as_recorded)[1]
    assert (SAFE in output) == (not ending) and listed(output).count("the bytes of 2 images\n") == (2 if ending else 0)


def same_slug(folder):
    for suffix in ("-images-rgb.mp4", "-rgb-timestamp.npy"):
        shutil.copy(folder / f"camera_top{suffix}", folder / f"camera top{suffix}")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda folder: plant.mcap(folder / "a_left.mcap"), "a_left.mcap"),
        (same_slug, "stream camera_top"),
        (lambda folder: plant.write(folder / "Copy of session_meta.json"), "3d: Copy of session_meta.json\n"),
        (lambda folder: plant.tag(folder / "camera_top-images-rgb.mp4"), "rgb.mp4: the headers, tags and indexes"),
        (lambda folder: plant.with_sei(folder / "camera_top-images-rgb.mp4"), "rgb.mp4: 1 of its 3 packets"),
    ],
)
def test_what_came_after_the_conversion_is_not_held(change, words, clean, tmp_path):
    store, output = planted(clean, tmp_path, EPISODE, lambda path: None)
    change(tmp_path / "src" / EPISODE)
    later = report(store, tmp_path / "src", status=int("rgb.mp4" not in words and "Copy" not in words))
    assert SAFE in output and words in later and SAFE not in later


@pytest.mark.parametrize("source", plant.WRITERS)
def test_every_file_of_a_removed_episode_is_listed(source, clean, tmp_path):
    """Whoever saves what is listed must have the whole recording."""
    root = shutil.copytree(clean / source, tmp_path / "src")
    made.ph2d_file(root / "data/other", "002-other", frames=2, size=plant.SIZE)
    store = converted(root, tmp_path / "store")
    epireel.remove(store.select(episodes=[each.id for each in store if "002-other" not in each.id]))
    items = listed(report(tmp_path / "store", root))
    paths = [line.strip().partition(" (")[0] for line in items.splitlines() if "was removed" not in line]
    for file in filter(os.path.isfile, (clean / source).rglob("*")):
        assert str(root / file.relative_to(clean / source)).startswith(tuple(paths))
    assert "002-other" not in items


def test_the_advice_on_side_files_works_for_a_changed_recording_and_for_a_copy(clean, tmp_path):
    root, store, copy = shutil.copytree(clean / "ph2d", tmp_path / "src"), tmp_path / "store", tmp_path / "copy"
    converted(converted(root, store), copy)
    plant.comment(root / "ph2d_metadata.json")
    assert "another store" in report(copy, root)
    converted(converted(root, store, repair=True), copy, repair=True)
    assert SAFE in report(copy, root)
    plant.append(root / HDF5)
    output = report(store, root)
    assert "--overwrite" in output and "--repair" not in output
    converted(root, store, overwrite=True)
    assert SAFE in report(store, root)


def test_repair_brings_in_an_index_whose_name_is_in_another_letter_case(clean, tmp_path):
    root, store = shutil.copytree(clean / "ph2d", tmp_path / "src"), tmp_path / "store"
    index = (root / "ph2d_metadata.json").rename(tmp_path / "index")
    converted(root, store)
    index.rename(root / "PH2D_metadata.json")
    assert "the entry of 001-grasp" in report(store, root, status=1)
    converted(root, store, repair=True)
    assert SAFE in report(store, root)


def test_a_calibration_that_has_changed_is_told(clean, tmp_path):
    store, before = planted(clean, tmp_path, TASK, lambda path: None)
    calibration = tmp_path / "src" / TASK / "calibration/T_mocap_to_cam_left.json"
    made.edit_json(calibration, lambda content: content.update(T_mocap_to_cam=(2 * np.eye(4)).tolist()))
    assert "Note" not in before and "calibration than" in report(store, tmp_path / "src")


def test_reacts_files_as_its_producer_writes_them_are_safe(clean, tmp_path):
    def as_published(task):
        made.edit_json(task / "bad_frames.json", lambda index: index.update(task="motherboard", tau_intensity=30))
        made.edit_json(task / "segments.json", lambda index: index.update(task="motherboard", total_frames=3))
        made.edit_json(task.parent.parent / "tasks.json", lambda index: index.update(tasks={"motherboard": {}}))
        np.save(task / "calibration/T_mocap_to_cam_left.npy", np.eye(4))

    assert SAFE in planted(clean, tmp_path, TASK, as_published)[1]


def test_a_hugging_face_cache_is_held_through_its_links(clean, tmp_path):
    cache = tmp_path / "datasets--lab--set"
    snapshot = shutil.copytree(clean / "lerobot/set", cache / "snapshots/abc")
    (cache / "blobs").mkdir()
    for number, path in enumerate(list(filter(os.path.isfile, snapshot.rglob("*")))):
        path.symlink_to(path.rename(cache / "blobs" / str(number)))
    converted(cache, tmp_path / "store")
    assert SAFE in report(tmp_path / "store", cache)


def _places(path):
    """Where a marker may go. The statistics in a Parquet page are structure, so only its footer is drawn from."""
    size = path.stat().st_size
    return range(size - 8 - pq.read_metadata(path).serialized_size if path.suffix == ".parquet" else 0, size + 1)


@pytest.mark.parametrize(
    ("seed", "count"), [(0, 24), *(pytest.param(seed, 200, marks=pytest.mark.heavy) for seed in (1, 2))]
)
def test_a_marker_anywhere_is_in_the_store_or_on_the_list(seed, count, clean, tmp_path):
    draw, fates = random.Random(seed), set()
    files = sorted(path.relative_to(clean) for path in clean.rglob("*") if path.is_file())
    suffixes = sorted({path.suffix for path in files})
    for number in range(count):
        name = draw.choice([path for path in files if path.suffix == suffixes[number % len(suffixes)]])
        root = shutil.copytree(clean / name.parts[0], tmp_path / str(number) / name.parts[0])
        path, store = root.parent / name, root.parent / "store"
        data, place, is_late = path.read_bytes(), draw.choice(_places(path)), draw.random() < 0.25
        if is_late:
            converted(root, store)
        path.write_bytes(data[:place] + MARK + data[place + draw.choice([0, len(MARK), len(MARK)]) :])
        if not is_late:
            with contextlib.suppress(epireel.ConvertError):
                converted(root, store)
        if not store.exists():
            continue
        output = CliRunner().invoke(cli, ["verify", str(store), "--against", str(root)], catch_exceptions=False).output
        assert "The originals are" in output, output
        fates.add(SAFE in output)
        # It may lie across the end of a packet or a row, which parts one of its thirds.
        content = plant.content_of(store)
        thirds = sum(MARK[start : start + 8] in content for start in (0, 8, 16))
        assert thirds >= 2 or SAFE not in output, f"{name} at {place}"
    assert fates == {True, False}


@pytest.mark.parametrize("name", [f"karma/{VIDEO}", f"karma/{MCAP}", f"react/{DEPTH}"])
def test_a_mangled_container_is_never_read_past_its_end(name, clean):
    """Our own walks of it end, and keep no more than the file has."""
    draw, sound = random.Random(name), (clean / name).read_bytes()
    for _ in range(300):
        data = bytearray(sound[: draw.choice([len(sound), draw.randrange(12, len(sound))])])
        for _ in range(draw.randrange(1, 6)):
            place = draw.randrange(8, len(data))
            data[place : place + 4] = draw.choice([bytes(4), b"\xff" * 4, b"\0\0\0\1", draw.randbytes(4)])
        container = container_of(file := io.BytesIO(data), len(data))
        assert all(0 <= start <= stop <= len(data) for start, stop in container.payload())
        assert len(wrapper_of(file, len(data))) < 2 * len(data) + 50
        with contextlib.suppress(Exception):  # verify lists such a file
            list(container.not_stored(Stored((), [])))


NOTES, COMMIT = "set/.cache/huggingface", "c0ffee" * 6 + "0000"
LEFT_BY_TOOLS = {
    f"{NOTES}/.gitignore": b"*",
    f"{NOTES}/CACHEDIR.TAG": b"Signature: 8a477f597d28d172789f06886806bc55\n# This file is a cache directory tag.\n",
    f"{NOTES}/download/meta/info.json.lock": b"",
    f"{NOTES}/download/meta/info.json.metadata": f"{COMMIT}\r\n{COMMIT}\r\n1767000000.5\r\n".encode(),
    f"{NOTES}/trees/{COMMIT}.json": b'{"format_version": 1, "files": {}}',
    "datasets--lab--set/refs/main": COMMIT.encode(),
    f"datasets--lab--set/.no_exist/{COMMIT}/README.md": b"",
    ".gitattributes": b"*.7z filter=lfs diff=lfs merge=lfs -text\n# Video files - compressed\n",
    "set/videos/Thumbs.db": bytes.fromhex("d0cf11e0a1b11ae1") + bytes(504),
    "set/ehthumbs.db": bytes.fromhex("d0cf11e0a1b11ae1") + bytes(504),
    "Desktop.ini": "\r\n[ViewState]\r\nMode=\r\nVid=\r\nFolderType=Videos\r\n".encode("utf-16"),
}


def test_what_tools_leave_is_known_by_its_content_and_a_persons_files_there_are_listed(clean, tmp_path):
    def leave(dataset):
        for name, data in LEFT_BY_TOOLS.items():
            plant.write(dataset.parent / name, data)
        (dataset.parent / NOTES / "download/videos").mkdir()

    store, output = planted(clean, tmp_path, "set", leave)
    assert SAFE in output
    others = [f"{NOTES}/notes.txt", f"{NOTES}/download/a.1f.incomplete", "set/.git/HEAD"]
    for name in [*LEFT_BY_TOOLS, *others]:
        plant.write(tmp_path / "src" / name)
    (tmp_path / "src/Desktop.ini").write_text(f"[.ShellClassInfo]\nInfoTip={TEXT}\n")
    items = listed(report(store, tmp_path / "src"))
    assert [
        name for name in [*LEFT_BY_TOOLS, *others] if f"src/{name}" not in items
    ] == [] and "did not finish" in items


def test_it_is_not_safe_until_the_store_has_each_folders_name(clean, tmp_path):
    root, store, copy = tmp_path / "rec", tmp_path / "store", tmp_path / "copy"
    converted(converted(shutil.copytree(clean / "lerobot/set", root / "success/alice/set"), store), copy)
    assert SAFE in report(store, root / "success/alice/set")
    output = report(store, root)
    assert "names of 2 recordings, such as rec/success/alice/set/episode_000000." in output and SAFE not in output
    pictures = files_of(store / "arrays.zarr")
    converted(converted(root, store, repair=True), copy, repair=True)
    assert SAFE in report(store, root) and SAFE in report(copy, root)
    (root / "success").rename(root / "failure")
    assert SAFE not in report(store, root)
    converted(root, store)
    assert report(store, root.rename(tmp_path / "backup")).endswith("own name (backup), which --repair adds.\n")
    assert files_of(store / "arrays.zarr") == pictures


def test_datasets_of_one_name_are_each_compared_with_their_own_episodes(tmp_path):
    root, store = tmp_path / "rec", tmp_path / "store"
    for name, length in (("alice", 2), ("bob", 3)):
        plant.lerobot.dataset(root / name / "set", lengths=(length,), features={plant.lerobot.CAMERA: None})
        converted(root, store)
    assert "Compared 5 rows of 2 episodes" in (output := report(store, root)) and SAFE in output
    assert "Compared 3 rows of 1 episode" in report(store, root / "bob")
    epireel.remove(epireel.open(store).select(frames=3))
    assert "bob/set/episode_000000, whose episode was removed" in report(store, root)


def test_a_link_that_sorts_recordings_has_a_name_too(clean, tmp_path):
    (tmp_path / "rec/failure").mkdir(parents=True)
    (tmp_path / "rec/failure/run").symlink_to(shutil.copytree(clean / "lerobot/set", tmp_path / "pool/set"))
    converted(tmp_path / "pool", store := tmp_path / "store")
    assert SAFE not in report(store, tmp_path / "rec")
    path = converted(tmp_path / "rec", store)[0].metadata["source_path"]
    assert path == "rec/failure/run/episode_000000" and SAFE in report(store, tmp_path / "rec")
