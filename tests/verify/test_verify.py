"""A store against its own records, and against originals that have changed."""

import json
import os
import shutil
import subprocess

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import epireel
from epireel.converters.formats import pictures
from epireel.converters.karma import arms, cameras
from epireel.converters.karma import sample as karma
from epireel.converters.ph2d import sample as ph2d
from epireel.converters.react import sample as react
from epireel.schema import catalog, columns, layout, spans
from epireel.schema.video.encoder import Encoder
from support import recordings as made
from support.commands import EPIREEL, command, converted, files_of

SAFE, UNSAFE = "The originals are safe to delete", "The originals are not safe to delete"
KARMA, PH2D = "karma/20260602/episode_101500_0a1b2c3d", "ph2d/001-grasp/processed_episode_0"
KEY = f"{made.OLD}/episode_000"


def against(store, source, *more, status=0):
    output = command("verify", store, "--against", source, *more, status=status)
    assert not (status and SAFE in output)
    return output


def flip(path, place=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if place is None else place] ^= 0x10
    path.write_bytes(data)


def chunk_of(store, episode_id, stream):
    return store / epireel.open(store)[episode_id].metadata["arrays"] / stream / "c.0.0.0.0"


@pytest.fixture(scope="module")
def small_pair(tmp_path_factory):
    root = tmp_path_factory.mktemp("small")
    made.karma_episode(root / "src" / "karma", seconds=1.0, rates=(30, 40, 24))
    made.react_task(root / "src" / "React", {KEY: (40, {"intensity_spikes": [[20, 21]]})}, depth=True)
    made.ph2d_file(root / "src" / "PH2D", frames=8)
    ph2d.write_metadata(root / "src" / "PH2D", {"001-grasp": "human_zed"})
    converted(root / "src", root / "store")
    return root


@pytest.fixture
def pair(small_pair, tmp_path):
    """Originals of all three sources and their store, which a test may change."""
    root = shutil.copytree(small_pair, tmp_path / "pair")
    return root / "src", root / "store"


def test_an_intact_store_matches_its_originals(store_path, recordings):
    output = against(store_path, recordings, "--deep")
    karma_frames, react_frames, ph2d_frames = 296 + 301 + 300 + 3 * 60, 8 * 370, 2 * 60
    assert f"Decoded {karma_frames + react_frames + ph2d_frames:,} frames" in output
    assert f"Compared {296 + 60 + 370 + 60} rows of 6 episodes" in output
    assert SAFE in output and "Note" not in output and "does not hold" not in output


@pytest.mark.parametrize("profile", ["exact", "seek", "raw"])
def test_a_damaged_chunk_is_found_and_repaired(profile, pair):
    source, store = pair[0] / "karma", pair[1].with_name(profile)
    converted(source, store, profile=profile)
    assert "safe to delete" not in command("verify", store, "--deep")
    flip(chunk := chunk_of(store, KARMA, "camera_left"))
    output = against(store, source, "--deep", status=1)
    assert f"{KARMA}: {chunk} " in output and "checksum" in output and "--repair" in output
    command("convert", source, "--out", store, "--repair", "--workers", 1)
    against(store, source)


def test_one_episodes_damage_hides_no_others(pair):
    store = pair[1]
    rows = {row["source"]: row for row in epireel.open(store).catalog.to_pylist()}
    chunk = chunk_of(store, PH2D, "image_left")
    chunk.write_bytes(chunk.read_bytes()[:-9])
    (store / rows["ph2d"]["table"]).unlink()
    (store / rows["karma"]["record"]).unlink()
    flip(store / rows["react"]["record"])
    output = command("verify", store, status=1)
    for name in (chunk, rows["ph2d"]["table"], rows["karma"]["record"], rows["react"]["record"], "4 problems"):
        assert str(name) in output
    assert "Nothing was compared" in against(store, pair[0], status=1)
    (store / layout.CATALOG).unlink()
    output = command("verify", store, status=1)
    assert "An episode cannot be read" in output and rows["react"]["record"] in output


@pytest.mark.parametrize("name", [layout.CATALOG, layout.MARKER])
def test_a_lost_catalog_or_marker_is_a_notice(name, pair):
    store = pair[1]
    (store / name).unlink()
    (store / "tables" / "left_over-0123456789abcdef.parquet").write_bytes(b"")
    output = command("verify", store)
    assert f"Note: {store / name} is lost" in output and "No episode uses tables/left_over" in output


def test_a_catalog_that_readers_trust_must_be_true(pair):
    source, store = pair
    old = {name: (store / name).read_bytes() for name in (layout.CATALOG, layout.MARKER)}
    converted(made.ph2d_file(source / "PH2D", number=1, frames=3), store)
    for name, data in old.items():
        (store / name).write_bytes(data)
    assert "1 newer record" in command("verify", store, status=1)

    rows = epireel.open(store).catalog.to_pylist()
    rows[0]["task"] = "something else"
    (store / layout.CATALOG).write_bytes(data := columns.encode_table(pa.Table.from_pylist(rows, catalog.SCHEMA)))
    made.edit_json(store / layout.MARKER, lambda marker: marker.update(catalog=layout.checksum(data)))
    assert f"{rows[0]['record']} on task" in command("verify", store, status=1)
    (store / layout.CATALOG).unlink()
    command("convert", source, "--out", store, "--repair", "--workers", 1)
    assert "Note" not in command("verify", store)


@pytest.mark.pins
@pytest.mark.parametrize(("frame", "effect"), [(12, "18 rows (12:30)"), (38, "No row")])
def test_deep_finds_a_payload_that_was_corrupt_in_the_source(frame, effect, tmp_path):
    folder = made.karma_episode(tmp_path / "src", seconds=1.0)
    made.write_camera(folder, "camera_left", np.arange(40) / 30)
    video = folder / "camera_left-images-rgb.mp4"
    with av.open(str(video)) as container:
        start, size = [(packet.pos, packet.size) for packet in container.demux(video=0)][frame]
    data = bytearray(video.read_bytes())
    data[start + 8 : start + size] = b"\x00\x00\x03\x01" * ((size - 8) // 4) + b"\x80" * ((size - 8) % 4)
    video.write_bytes(data)
    converted(folder, store := tmp_path / "store")
    command("verify", store)
    output = command("verify", store, "--deep", status=1)
    assert effect in output and "camera_left-images-rgb.mp4" in output
    against(store, folder, status=1)


def change_column(source, name, row, value):
    path = source / "React/data/motherboard/meta" / f"{KEY}.parquet"
    table = pq.read_table(path)
    values = table[name].to_pylist()
    values[row] = value
    pq.write_table(table.set_column(table.column_names.index(name), name, pa.array(values, table[name].type)), path)


def change_depth_pixel(source):
    frames = [made.depth_frame(number) for number in range(40)]
    frames[7][5, 5] += 1
    react.DEPTH_ENCODER.write(source / "React/data/motherboard/depth" / KEY / "depth_left.mkv", frames)


def change_arm(source, key, numbers):
    def message(side, number):
        return made.arm_message(side, number) | ({key: [9.0] * 6} if number in numbers else {})

    made.write_arm(source / KARMA / "left.mcap", "left", np.arange(-0.02, 1.02, 0.005), message)


def change_hdf5(source, name, place, value):
    with h5py.File(source / "PH2D/001-grasp/processed_episode_0.hdf5", "r+") as file:
        file[name][place] = file[name][value] if isinstance(value, int) else value


def change_unshown_frame(source):
    frames = (made.numbered(number if number < 39 else 77, 1) for number in range(40))
    karma.ENCODER.write(source / KARMA / "camera_left-images-rgb.mp4", frames)


def add_column(source):
    path = source / "React/data/motherboard/meta" / f"{KEY}.parquet"
    pq.write_table(pq.read_table(path).append_column("grip", pa.array(range(40))), path)


CHANGES = {
    "the pixels of depth_left in 1 row (7:8)": change_depth_pixel,
    "the pixels of image_right in 1 row (3:4)": lambda src: change_hdf5(src, "observation.image.right", 3, 4),
    "that no row shows": change_unshown_frame,
    "state in 1 row, first in row 2[30]: 0.5 in the original, 2.0 in the store": lambda src: change_hdf5(
        src, "observation.state", (2, 30), 0.5
    ),
    "action in 1 row, first in row 5[1]": lambda src: change_hdf5(src, "action", (5, 1), 0.5),
    "state in 1 row, first in row 3[0]": lambda src: change_arm(src, "joint_pos", [24]),
    "the signal left_joint_state: joint_eff in 1 row, first in row 25": lambda src: change_arm(src, "joint_eff", [25]),
    "tactile_left_area in 1 row, first in row 5": lambda src: change_column(src, "tactile_left_area", 20, 0.0),
    "the signal tactile_before_shift: tactile_left_area": lambda src: change_column(src, "tactile_left_area", 2, 0.0),
    "timestamp_ns in 1 row, first in row 0": lambda src: change_column(src, "timestamp", 0, 1_778_400_000.24),
    "the column grip is not in the store": add_column,
    "the metadata's note": lambda src: made.edit_json(src / KARMA / "session_meta.json", lambda m: m.update(note=1)),
    "bad_frames.json differs from the store in the entry of": lambda src: made.edit_json(
        src / "React/data/motherboard/bad_frames.json", lambda bad: bad["episodes"][KEY].update(ot_loss_L=[[1, 2]])
    ),
    "right.mcap is damaged": lambda src: flip(src / KARMA / "right.mcap", 400),
    "camera_right_source_index is not in the original": lambda src: (
        src / KARMA / "camera_right-images-rgb.mp4"
    ).unlink(),
}


@pytest.mark.parametrize("finding", CHANGES)
def test_an_original_that_changed_is_a_problem(finding, pair):
    source, store = pair
    CHANGES[finding](source)
    output = against(store, source, status=1)
    assert finding in output and "1 problem." in output and UNSAFE in output


@pytest.mark.parametrize("profile", ["exact", "seek"])
def test_a_converter_that_pairs_wrongly_is_found_out(profile, tmp_path, monkeypatch):
    source = made.karma_episode(tmp_path / "src", seconds=1.0)
    nearest = spans.nearest
    with monkeypatch.context() as patched:
        for module in (arms, cameras):
            patched.setattr(module, "nearest", lambda values, wanted: np.maximum(nearest(values, wanted) - 1, 0))
        converted(source, tmp_path / "store", profile=profile)
    command("verify", tmp_path / "store", "--deep")
    output = against(tmp_path / "store", source, status=1)
    assert "state in 30 rows" in output and "the pixels of camera_left in 29 rows (1:30)" in output


def test_a_converter_that_swaps_two_cameras_is_found_out(small_pair, tmp_path, monkeypatch):
    source = small_pair / "src" / "PH2D"
    monkeypatch.setitem(ph2d.CAMERAS, "image_left", "observation.image.right")
    monkeypatch.setitem(ph2d.CAMERAS, "image_right", "observation.image.left")
    converted(source, tmp_path / "store")
    assert "the pixels of image_left in 8 rows" in against(tmp_path / "store", source, status=1)


def test_recordings_that_the_store_lacks(pair, tmp_path):
    source, store = pair
    extra = made.ph2d_file(source / "PH2D", number=9, frames=3)
    assert f"The store lacks {extra}" in against(store, source, status=1)
    assert "Nothing was compared" in against(store, extra, status=1)
    assert f"{UNSAFE}: the selection leaves out 3 recordings" in against(store, source, "--where", "source=karma")
    output = against(store, source / "karma")
    assert SAFE in output and "no original for 2 episodes" in output
    assert "No recording" in against(store, store, status=1)
    assert "does not exist" in against(store, tmp_path / "nowhere", status=2)


def test_what_the_store_does_not_hold_is_listed(tmp_path):
    source = tmp_path / "src"
    folder = made.karma_episode(source, seconds=0.5)
    karma.write_mcap(folder / "health.mcap", [("/arm/health", 1, {"ok": True})])
    task = made.react_task(source, {f"{made.NEW}/episode_000": (20, {})}, marker=True)
    made.edit_json(task / "bad_frames.json", lambda bad: bad.update(thresholds=[30]))
    made.edit_json(task / "segments.json", lambda index: index["segments"].append({"source_episode": "gone/ep"}))
    react.write_calibration(task / "calibration" / "epoch_2027-01-01", (9, 9))
    np.save(task / "calibration" / "T_mocap_to_cam_left.npy", np.eye(4))
    np.save(task / "calibration" / "T_mocap_to_cam_right.npy", 2 * np.eye(4))
    made.ph2d_file(source, frames=4, datasets={"short": np.zeros(2), "action": np.full((4, 128), 0.1)})
    for path in (folder / "notes\x1b[2J.txt", source / ".hidden", folder / "._right.mcap"):
        path.write_text("x")
    (source / ".DS_Store").write_bytes(b"\0\0\0\1Bud1" + bytes(100))
    (folder / "._left.mcap").write_bytes(b"\0\5\x16\7\0\2\0\0Mac OS X".ljust(4096, b"\0"))
    converted(source, store := source / "store")
    output = against(store, source)
    listed = output.partition("The store does not hold:\n")[2].partition("No problems")[0].splitlines()
    assert sorted(line.strip().removeprefix(f"{source}/") for line in listed) == [
        ".hidden",
        "001-grasp/processed_episode_0.hdf5: short",
        "001-grasp/processed_episode_0.hdf5: the digits of action beyond float32",
        f"20260602/{folder.name}/._right.mcap",
        f"20260602/{folder.name}/notes\\x1b[2J.txt",
        f"20260602/{folder.name}: health.mcap: the topic /arm/health",
    ]
    assert f"{UNSAFE} until you have saved" in output and f"inside {source}" in output


def test_originals_are_safe_once_the_rest_is_moved_away(tmp_path):
    folder = made.karma_episode(tmp_path / "src", seconds=0.5)
    (folder / "notes.txt").write_text("x")
    converted(folder, tmp_path / "store")
    assert UNSAFE in against(tmp_path / "store", folder)
    (folder / "notes.txt").rename(tmp_path / "notes.txt")
    assert SAFE in against(tmp_path / "store", folder)


def test_frames_that_no_row_shows_are_found_across_chunks(tmp_path, monkeypatch):
    folder = made.karma_episode(tmp_path / "src", seconds=1.0, rates=(30, 70, 30))
    with_b_frames = Encoder("libx264", "yuv420p", (("g", "12"), ("x264-params", "b-adapt=0:scenecut=0")))
    with_b_frames.write(folder / "camera_left-images-rgb.mp4", map(made.numbered, range(70)))
    monkeypatch.setattr(pictures, "_MOST_ROWS", 4)
    converted(folder, tmp_path / "store")
    assert SAFE in against(tmp_path / "store", folder, "--deep")


@pytest.mark.pins
def test_video_whose_chroma_is_interpolated_matches_its_reference_decode(tmp_path):
    folder = made.karma_episode(tmp_path / "src", seconds=0.2)
    Encoder("libx264", "yuv420p10le").write(folder / "camera_top-images-rgb.mp4", map(made.numbered, range(6)))
    converted(folder, tmp_path / "store")
    assert SAFE in against(tmp_path / "store", folder)


def test_raw_lacks_the_frames_that_no_row_shows(small_pair, tmp_path):
    converted(small_pair / "store", tmp_path / "raw", profile="raw", id_prefix="copy")
    output = against(tmp_path / "raw", small_pair / "src")
    assert "tactile_left.mp4: 15 frames that no row shows (0:15)" in output
    assert "camera_left-images-rgb.mp4: 10 frames" in output
    assert UNSAFE in output and "lossy" not in output and "Note" not in output


@pytest.mark.parametrize("options", [{"profile": "seek"}, {"profile": "raw", "resize": (30, 44)}])
def test_the_originals_of_a_lossy_store_are_never_safe(options, pair):
    source, store = pair[0], pair[1].with_name("lossy")
    converted(source, store, **options)
    assert f"{UNSAFE}: the store is lossy" in against(store, source)
    change_column(source, "tactile_left_area", 20, 20.126)
    frames = (made.numbered(number + (number == 9), 1) for number in range(40))
    react.ENCODER.write(source / "React/data/motherboard/videos" / KEY / "view_middle.mp4", frames)
    output = against(store, source, status=1)
    assert "tactile_left_area in 1 row" in output and "the pixels of view_middle in 1 row (9:10)" in output


@pytest.mark.pins
def test_a_lossy_store_that_is_one_frame_off_in_slow_motion(tmp_path):
    def write(first):
        frames = (np.full((*made.SIZE, 3), 40 + 6 * (first + number), np.uint8) for number in range(15))
        karma.ENCODER.write(folder / "camera_top-images-rgb.mp4", frames)

    folder = made.karma_episode(tmp_path / "src", seconds=0.5)
    write(0)
    converted(folder, tmp_path / "store", profile="seek")
    against(tmp_path / "store", folder)
    write(1)
    assert "the pixels of camera_top" in against(tmp_path / "store", folder, status=1)


def test_namesakes_are_told_apart_by_their_content(tmp_path):
    first, second = (made.ph2d_file(tmp_path / "src" / name, frames=n) for name, n in (("a", 4), ("b", 5)))
    converted(first, store := tmp_path / "store")
    assert f"The store lacks {second}" in against(store, tmp_path / "src", status=1)
    converted(second, store, id_prefix="lab-")
    assert "Compared 9 rows of 2 episodes" in against(store, tmp_path / "src")
    assert "Compared 5 rows of 1 episode" in against(store, second)


@pytest.mark.pins
def test_variants_and_labels_match(tmp_path):
    source = tmp_path / "src"
    folder = made.karma_episode(source, seconds=1.0, rates=(30, 20, 30))
    (folder / "right.mcap").unlink()

    def message(side, number):
        joints = [float("nan") if number == 24 else number, 1, 2, 3, 4, 5]
        return {"joint_pos": joints, "gripper_pos": [0.5] if number % 2 else 0.25, "mode": {"a": 1} if number else "x"}

    made.write_arm(folder / "left.mcap", "left", np.arange(-0.02, 1.0, 0.005)[::-1], message)
    own = {
        "action": pa.array([None, *([[0.5] * 14] * 19)], pa.list_(pa.float32())),
        "action_valid": [number != 3 for number in range(20)],
        "frame_index": range(20),
        "object_pose": [[float("nan")] * 7] * 20,
        "seen": pa.array(range(20), pa.timestamp("ns")),
    }
    made.react_task(source, {KEY: (20, {})}, marker=True, corrected=True, columns=own)
    jpegs = ph2d.padded_jpegs(made.numbered(number) for number in range(5))
    jpegs[2] = 0
    pixels = np.stack([made.numbered(number).transpose(2, 0, 1) for number in range(5)])
    datasets = {"observation.image.left": jpegs, "observation.image.right": pixels, "action": None, "state": np.ones(5)}
    made.ph2d_file(source, frames=5, embodiment="sim_aloha", datasets=datasets)
    converted(source, store := tmp_path / "store", align="index")
    epireel.label(epireel.open(store), task="other", bad=(1, 2), reason="test")
    output = against(store, source, "--deep")
    assert "Compared 55 rows of 3 episodes" in output and "the broken JPEGs" in output


@pytest.mark.pins
def test_a_salvaged_episode_matches_as_far_as_it_goes(tmp_path):
    folder = made.karma_episode(tmp_path / "src", seconds=1.0)
    made.write_arm(folder / "left.mcap", "left", np.arange(0, 1, 0.005), chunk_size=4000)
    (folder / "left.mcap").write_bytes((data := (folder / "left.mcap").read_bytes())[: len(data) // 2])
    (folder / "molmoact2_policy.mcap").write_bytes(b"")
    (folder / "camera_top-rgb-timestamp.npy").unlink()
    made.age(folder)
    store = converted(folder, tmp_path / "store", salvage=True)
    assert 0 < len(store[0].signals["left_joint_state"]) < 200
    output = against(tmp_path / "store", folder)
    assert "left.mcap: whatever follows its last whole record" in output and UNSAFE in output


def test_other_bytes_with_the_same_values_are_a_notice_and_are_listed(pair):
    source, store = pair
    meta = source / KARMA / "session_meta.json"
    meta.write_text(json.dumps(json.loads(meta.read_text())), encoding="utf-8-sig")
    output = against(store, source / "karma")
    assert "the bytes of session_meta.json" in output and "No problems" in output
    assert f"{KARMA[6:]}: session_meta.json\n" in output and SAFE not in output


@pytest.mark.heavy
def test_originals_and_store_on_an_object_store(pair, tmp_path):
    from support import objectstore

    source, store = pair
    (source / ".notes").write_text("x")
    shutil.copytree(store, source / "store")
    with objectstore.s3_server(tmp_path / "s3") as port:
        files, url = objectstore.client(port), f"s3://{objectstore.BUCKET}/all"

        def verified():
            files.pipe({f"{url}/{name}": data for name, data in files_of(source).items()})
            call = [*EPIREEL, "verify", f"{url}/store", "--deep", "--against", url]
            return subprocess.run(call, env=os.environ | objectstore.environment(port), capture_output=True, text=True)

        done = verified()
        assert done.returncode == 0, done.stdout + done.stderr
        assert f"does not hold:\n  {url}/.notes\nNo problems" in done.stdout and "store is inside" in done.stdout
        change_depth_pixel(source)
        assert "the pixels of depth_left in 1 row (7:8)" in verified().stdout
