"""LeRobot datasets as a source: each version, and what real datasets do."""

import json
import math
import shutil

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

import epireel
from support import lerobot_datasets as made
from support.commands import command, converted, files_of, refusal
from support.lerobot_datasets import (
    CAMERA,
    FIRST,
    FPS,
    LENGTHS,
    TASKS,
    assert_numbered,
    clip_of,
    dataset,
    table_path,
    video_path,
)
from support.recordings import decode, depth_frame, edit_json, has_words, notes, number_of, numbered, reasons, tag_of
from support.servers import prefix_server

BOTH = pytest.mark.parametrize("version", ["v2.1", "v3.0"])


@pytest.fixture
def root(tmp_path):
    return tmp_path / "cubes"


@pytest.fixture
def convert(root, tmp_path):
    """Converts, and has verify agree by its reference reading."""

    def run(**options):
        store = converted(root, tmp_path / "store", **options)
        assert "No problems." in command("verify", tmp_path / "store", "--deep", "--against", root)
        return store

    return run


@pytest.mark.parametrize("version", ["v2.0", "v2.1", "v3.0"])
def test_each_version_gives_the_same_episodes_with_the_sources_own_pixels(root, convert, version, tmp_path):
    dataset(root, version)
    assert_numbered(store := convert())
    files = [video_path(root)] if version == "v3.0" else [video_path(root, number) for number in range(3)]
    assert np.array_equal(np.concatenate([e["top"][:] for e in store]), np.concatenate(list(map(decode, files))))
    episode, row = store[1], store.catalog.to_pylist()[1]
    assert (row["task"], row["outcome"], row["fps"], row["embodiment"], row["lossy"]) == (
        TASKS[0],
        None,
        30,
        "arm",
        False,
    )
    assert episode["index"].tolist() == list(range(12, 21)) and episode["timestamp_ns"][3] == 10**8
    assert episode.metadata["state"]["names"] == ["episode", "row", "half"] and not episode.metadata["notes"]
    assert len(epireel.convert(root, tmp_path / "store", progress=False).skipped) == 3


CODINGS = {
    "long GOPs with B-frames": ("libx264", "yuv420p", {"crf": "18", "bf": "3"}),
    "open GOPs": (
        "libx265",
        "yuv420p",
        {"crf": "15", "x265-params": "keyint=6:min-keyint=6:open-gop=1:bframes=3:b-adapt=0:log-level=0"},
    ),
    "MPEG-4": ("mpeg4", "yuv420p", {"g": "5", "qmax": "3"}),
}


@pytest.mark.parametrize("coding", CODINGS)
@pytest.mark.parametrize("begins_on_keyframes", [True, pytest.param(False, marks=pytest.mark.pins)])
def test_an_episode_takes_its_own_gops_from_a_shared_video(root, convert, coding, begins_on_keyframes):
    lengths = (11, 7, 4, 15)
    dataset(root, "v3.0", lengths, coding=CODINGS[coding])
    if not begins_on_keyframes:
        one_clip = [frame for number, length in enumerate(lengths) for frame in clip_of(number, length)]
        made.write_video(video_path(root), [one_clip], CODINGS[coding])
    assert_numbered(store := convert(), lengths)
    assert np.array_equal(np.concatenate([episode["top"][:] for episode in store]), decode(video_path(root)))
    assert [episode.metadata["streams"]["top"]["source_frames"] for episode in store] == list(lengths)


@BOTH
def test_a_tag_that_is_not_utf8_is_no_fault(root, convert, version):
    dataset(root, version)
    for path in root.rglob("*.mp4"):
        before, after = path.read_bytes().split(b"VideoHandler")
        path.write_bytes(before + "Vidéo caméra".encode("latin-1") + after)
    assert_numbered(convert())


def test_appending_episodes_leaves_the_earlier_ones_unchanged(root, convert, tmp_path):
    dataset(root, "v3.0")
    convert()
    before = {
        name: data for name, data in files_of(tmp_path / "store").items() if "/" in name and "records/" not in name
    }
    dataset(root, "v3.0", (*LENGTHS, 7, 8))
    made.write_table(root / "meta/tasks.parquet", pa.table({"task_index": range(4), "task": [*TASKS, "a new one"]}))
    summary = epireel.convert(root, tmp_path / "store", workers=1, progress=False)
    assert (len(summary.skipped), len(summary.converted)) == (3, 2)
    assert before.items() <= files_of(tmp_path / "store").items()
    assert_numbered(epireel.open(tmp_path / "store"), (*LENGTHS, 7, 8))


@BOTH
@pytest.mark.parametrize("what", ["a frame", "a value", "a task's text"])
def test_a_change_to_one_episode_is_noticed_in_that_one(root, convert, version, what, tmp_path):
    def rows(episode, length, factor=1):
        return {
            "task_index": np.full(length, int(episode == 1)),
            "force": np.arange(length) * (factor if episode == 1 else 1),
        }

    dataset(root, version, rows=rows)
    convert()
    if what == "a frame":
        dataset(root, version, rows=rows, clips=lambda n, length: clip_of(n, length)[:: -1 if n == 1 else 1])
    elif what == "a value":
        dataset(root, version, rows=lambda episode, length: rows(episode, length, 2))
    elif version == "v3.0":
        made.write_table(
            root / "meta/tasks.parquet", pa.table({"task_index": range(3), "task": [TASKS[0], "x", "valid"]})
        )
    else:
        (path := root / "meta/tasks.jsonl").write_text(path.read_text().replace("place", "drop"))
    with pytest.raises(epireel.ConvertError, match="--overwrite") as caught:
        epireel.convert(root, tmp_path / "store", workers=1, progress=False)
    assert list(caught.value.summary.failed) == ["lerobot/cubes/episode_000001"]
    assert "episode_000001 differs" in command("verify", tmp_path / "store", "--against", root, status=1)


def test_a_partial_download_counts_the_absent_and_fails_the_incomplete(root, tmp_path):
    dataset(root, lengths=(5,) * 6)
    for number in (0, 4):
        table_path(root, number).unlink()
        video_path(root, number).unlink()
    output = command("convert", root, "--out", tmp_path / "a", "--workers", 1)
    assert "2 of its 6" in output and "4 converted" in output
    table_path(root, 1).unlink()
    video_path(root, 2).unlink()
    output = command("convert", root, "--out", tmp_path / "b", "--workers", 1, status=1)
    assert f"episode_000001: {table_path(root, 1)} is missing" in output and "2 converted" in output
    assert f"episode_000002: {video_path(root, 2)} is missing" in output


@BOTH
def test_an_absent_camera_wrong_totals_and_strays(root, convert, version, tmp_path):
    features = {"observation.images.side": {"dtype": "video", "shape": [3, 1, 1]}}
    features[CAMERA] = {"dtype": "video", "shape": [3, 480, 640], "video_info": {"video.codec": "av1"}}
    dataset(root, version, features=features, total_episodes=99, splits={"train": "0:2"})
    shutil.rmtree(video_path(root, None if version == "v3.0" else 0, "observation.images.side").parent)
    (root / "data/chunk-000/notes.txt").write_text("x")
    shutil.copytree(root / "data/chunk-000", root / "data/backup")
    assert_numbered(store := convert())
    assert "observation.images.side" in notes(store[0]) and store[0]["top"].shape[1:] == (
        48,
        64,
        3,
    )
    assert store[0].metadata["not_kept"] == ["data/backup/", "data/chunk-000/notes.txt"]
    assert "notes.txt" in command("verify", tmp_path / "store", "--against", root).partition("does not hold")[2]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ([["a", "b", "c"]], "a b c"),
        ({"motors": ["a", "b", "c"]}, "a b c"),
        ({"c": 2, "a": 0, "b": 1}, "a b c"),
        (["state"], "state_0 state_1 state_2"),
        (None, "state_0 state_1 state_2"),
    ],
)
def test_names_are_used_where_their_count_fits(root, convert, names, expected):
    dataset(
        root,
        lengths=(2,),
        features={"observation.state": {"dtype": "float32", "shape": [3], "names": names}, CAMERA: None},
    )
    assert convert()[0].metadata["state"]["names"] == expected.split()


def test_datasets_share_a_space_only_with_the_same_robot_and_names(tmp_path):
    other_names = {"observation.state": {"dtype": "float32", "shape": [3], "names": ["x", "y", "z"]}}
    for name, options in {
        "a": {},
        "b": {},
        "c": {"robot_type": "leg"},
        "d": {"robot_type": None},
        "e": {"robot_type": None},
    }.items():
        dataset(tmp_path / "in" / name, lengths=(2,), features={CAMERA: None}, **options)
    dataset(tmp_path / "in" / "f", lengths=(2,), features={CAMERA: None} | other_names)
    spaces = converted(tmp_path / "in", tmp_path / "store").catalog["state_space"].to_pylist()
    assert spaces[0] == spaces[1] and len(set(spaces)) == 5


def test_gr00ts_habits(root, convert):
    precise = [[0.1, 1 / 3, row] for row in range(4)]
    columns = {"observation.state": precise, "action": precise, "frame_index": None, "annotation.validity": [2] * 4}
    dataset(
        root,
        "v2.0",
        (4,),
        rows=lambda *_: columns,
        data_path="data/chunk-{chunk_index:03d}/episode_{episode_index:06d}.parquet",
    )
    modality = {"state": {"arm": {"start": 0, "end": 2}, "hand": {"start": 2, "end": 3}}}
    (root / "meta/modality.json").write_text(json.dumps(modality))
    episode = convert()[0]
    assert episode["observation.state"].tolist() == precise == episode["raw_action"].tolist()
    assert episode["state"].dtype == np.float32 and episode["frame_index"].tolist() == [0, 1, 2, 3]
    assert episode.metadata["state"]["names"] == ["arm_0", "arm_1", "hand_0"]
    kept = episode.metadata["source_metadata"]
    assert kept["modality"] == modality and kept["tasks"] == {"0": TASKS[0], "2": "valid"}


@BOTH
def test_where_the_task_changes_each_row_keeps_its_own(root, convert, version, tmp_path):
    dataset(root, version, (6,), rows=lambda *_: {"task_index": [1, 1, 0, 0, 0, 1]})
    store, expected = convert(), [TASKS[number] for number in (1, 1, 0, 0, 0, 1)]
    assert store[0]["task"].tolist() == expected and store.catalog["task"].to_pylist() == [TASKS[1]]
    assert [sample["task"] for sample in store.windows(1, keys=["task"])] == expected
    assert store[0].metadata["requires"] == ["task_spans"]
    with prefix_server() as server:
        epireel.replay(store, server.uri, stride=1, progress=False)
    assert [request["task"] for request in server.requests] == expected
    assert server.requests[2].keys() == {"task", "state", "top"} and server.requests[2]["top"].shape == (3, 48, 64)
    epireel.label(store, task="one for all")
    assert {sample["task"] for sample in epireel.open(tmp_path / "store").windows(1, keys=["task"])} == {"one for all"}


def test_without_state_action_or_camera_the_columns_stay_as_they_are(root, convert, tmp_path):
    own = {
        "observation.state.arm": [[1.0, 2.0]] * 3,
        "state": [[7]] * 3,
        "note": ["a", "b", "c"],
        "grid": [[[1, 2], [3, 4]]] * 3,
    }
    dataset(
        root, lengths=(3,), rows=lambda *_: {"observation.state": None, "action": None} | own, features={CAMERA: None}
    )
    store = convert()
    assert store.catalog.select(["state_space", "action_space"]).to_pylist() == [
        {"state_space": None, "action_space": None}
    ]
    assert store[0]["grid"].shape == (3, 2, 2) and store[0]["note"].tolist() == ["a", "b", "c"]
    assert store.windows(2)[0]["raw_state"].tolist() == [[7], [7]] and not len(store.select(has="state"))
    assert store.stats("observation.state.arm")["mean"].tolist() == [1, 2]
    with prefix_server() as server:
        command("replay", tmp_path / "store", "--uri", server.uri, "--map", "state=observation.state.arm", "--check")
        command("replay", tmp_path / "store", "--uri", server.uri, "--map", "state=observation.state.arm")
    assert server.requests[0]["state"].tolist() == [1, 2]


def test_a_bare_scalar_is_a_vector_of_one(root, convert):
    scalars = np.arange(4, dtype=np.float32)
    dataset(
        root, lengths=(4,), rows=lambda *_: {"observation.state": scalars, "action": scalars, "task_index": [[1]] * 4}
    )
    episode = convert()[0]
    assert episode["state"].tolist() == episode["action"].tolist() == [[0], [1], [2], [3]]
    assert episode.metadata["task"] == TASKS[1]


def test_the_outcome_comes_from_next_success_alone(root, convert):
    def rows(episode, length):
        last = np.arange(length) == length - 1
        return {
            "next.reward": last * 1.0,
            "next.done": last,
            "next.success": last & (episode == 0) if episode < 2 else None,
        }

    dataset(root, rows=rows, features={CAMERA: None})
    store = convert()
    assert store.catalog["outcome"].to_pylist() == ["success", "failure", None] and store[2]["next.reward"][-1] == 1


@BOTH
def test_more_frames_than_rows_are_a_note_and_fewer_make_bad_rows(root, convert, version):
    dataset(root, version, clips=lambda episode, length: clip_of(episode, length + (2, -2, 0)[episode]))
    more, fewer, after = convert()
    assert (
        number_of(more["top"][:]) == list(range(12))
        and not more["bad"].any()
        and "14 frames for 12 rows" in notes(more)
    )
    assert reasons(fewer) == {("top_ended", 7, 9)} and set(tag_of(fewer["top"][:])) == {1}
    assert number_of(after["top"][:]) == list(range(10)) and set(tag_of(after["top"][:])) == {2}


@pytest.mark.pins
def test_a_hole_in_a_video_or_in_the_rows_is_paired_by_time(root, convert):
    dataset(root, lengths=(10, 10), rows=lambda n, _: {"timestamp": np.r_[0:4, 4 + 2 * n : 10 + 2 * n] / FPS})
    kept = [0, 1, 2, 5, 6, 7, 8, 9]
    made.write_video(video_path(root, 0), [[numbered(number) for number in kept]], times=kept)
    made.write_video(video_path(root, 1), [clip_of(1, 12)])
    holed, skipping = convert()
    assert reasons(holed) == {("top_gap", 3, 5)} and number_of(holed["top"][kept]) == kept
    assert (
        number_of(skipping["top"][:]) == [0, 1, 2, 3, 6, 7, 8, 9, 10, 11] and skipping.metadata["clock"] == "recorded"
    )


@pytest.mark.parametrize(("version", "episode"), [("v2.1", 0), ("v3.0", 0), ("v3.0", 1)])
def test_frames_missing_at_an_episodes_start_shift_no_picture(root, convert, version, episode):
    dataset(root, version)
    made.drop_frames(video_path(root, None if version == "v3.0" else 0), {12 * episode, 12 * episode + 1})
    for number, each in enumerate(convert()):
        first = 2 * (number == episode)
        assert reasons(each) == ({("top_gap", 0, 2)} if first else set()) and set(tag_of(each["top"][:])) == {number}
        assert number_of(each["top"][first:]) == list(range(first, len(each)))


def test_a_shared_video_whose_times_all_start_late_counts_from_its_first_frame(root, convert):
    dataset(root, "v3.0")
    one_clip = [frame for number, length in enumerate(LENGTHS) for frame in clip_of(number, length)]
    made.write_video(video_path(root), [one_clip], times=list(range(5, 36)))
    assert_numbered(convert())


def test_a_short_video_does_not_end_in_the_next_episodes_frames(root, convert):
    dataset(root, "v3.0", clips=lambda episode, length: clip_of(episode, length - 2 * (episode == 0)))
    made.edit_entries(root, lambda entries: entries[0].update({f"videos/{CAMERA}/to_timestamp": 12 / FPS}))
    assert reasons(episode := convert()[0]) == {("top_ended", 10, 12)} and set(tag_of(episode["top"][:])) == {0}


def test_a_table_of_another_episode_is_told_and_fields_of_tasks_are_kept(root, convert, tmp_path):
    dataset(root, lengths=(4, 4))
    shutil.copyfile(table_path(root, 1), table_path(root, 0))
    made.write_lines(root / "meta/tasks.jsonl", [{"task_index": 0, "task": TASKS[0], "steps": ["reach"]}])
    assert "episode_index 1" in notes(convert()[0])
    assert b'"steps": ["reach"]' in epireel.open(tmp_path / "store")[0].side_files["meta/tasks.jsonl"]


def test_a_huge_depth_png_is_refused_by_its_header(root, tmp_path):
    def rows(episode, length):
        (image,) = made.images([np.zeros((4, 4), np.uint16)]).to_pylist()
        image["bytes"] = image["bytes"][:16] + (30_000).to_bytes(4) * 2 + image["bytes"][24:]
        return {"depth": pa.array([image])}

    dataset(root, lengths=(1,), rows=rows, features={"depth": {"dtype": "image", "shape": [4, 4, 1]}})
    assert "8192 pixels" in refusal(root, tmp_path / "store")


def test_a_drifting_from_timestamp_finds_the_nearest_frame(root, convert):
    def drift(entries):
        for entry, seconds in zip(entries, (0.001, -0.012, 0.014), strict=True):
            for end in ("from", "to"):
                entry[f"videos/{CAMERA}/{end}_timestamp"] += seconds

    made.edit_entries(dataset(root, "v3.0"), drift)
    assert_numbered(convert())


@pytest.mark.pins
def test_rows_are_found_by_their_episode_index_across_a_rollover(root, convert, tmp_path):
    dataset(root, "v3.0")
    table = pq.read_table(first := root / f"data/{FIRST}.parquet")
    made.write_table(first, table[:21].take(np.r_[12:21, 11:-1:-1]), row_group_size=5)
    made.write_table(first.with_name("file-001.parquet"), table[21:])
    made.edit_entries(root, lambda entries: [entry.update(dataset_from_index=999) for entry in entries])
    assert_numbered(store := convert())
    assert "sorted" in notes(store[0])
    made.write_table(first, table[:20])
    first.with_name("file-001.parquet").unlink()
    causes = refusal(root, tmp_path / "other")
    assert "8 rows of episode 1" in causes and "gives it 9" in causes and "0 rows of episode 2" in causes
    assert len(epireel.open(tmp_path / "other")) == 1


@BOTH
@pytest.mark.parametrize("suffix", [".png", ".jpg", ".bmp"])
def test_image_features(root, convert, version, suffix, tmp_path):
    columns = [made.images(clip_of(episode, 5), suffix) for episode in range(2)]
    features = {CAMERA: None, "observation.image": {"dtype": "image", "shape": [3, 48, 64]}}
    dataset(root, version, (5, 5), rows=lambda episode, _: {"observation.image": columns[episode]}, features=features)
    episode, files = convert()[1], [image["bytes"] for image in columns[1].to_pylist()]
    expected = np.stack([cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)[..., ::-1] for data in files])
    array = tmp_path / "store" / episode.metadata["arrays"] / "image"
    assert np.array_equal(episode["image"][:], expected) and np.array_equal(
        zarr.open_array(array, mode="r")[:], expected
    )
    assert all(data in (array / "c.0.0.0.0").read_bytes() for data in files) == (suffix != ".bmp")
    assert "observation.image" not in episode.table.column_names
    assert episode.metadata["requires"] == (["png"] if suffix == ".png" else [])


def test_a_broken_image_is_a_bad_row(root, convert):
    column = made.images(clip_of(0, 5)).to_pylist()
    column[2]["bytes"] = column[2]["bytes"][:-40]
    dataset(root, lengths=(5,), rows=lambda *_: {CAMERA: column}, features={CAMERA: {"dtype": "image"}})
    assert reasons(episode := convert()[0]) == {("top_lost", 2, 3)} and number_of(episode["top"][:]) == [0, 1, 3, 3, 4]


@BOTH
@pytest.mark.parametrize("use_log", [pytest.param(True, marks=pytest.mark.pins), False])
def test_quantised_depth_keeps_its_packets_and_reads_as_millimetres(root, convert, version, use_log, tmp_path):
    codes = [(depth_frame(9 * row) % 4096).astype(np.uint16) for row in range(4)]
    details = {
        "is_depth_map": True,
        "video.depth_min": 0.1,
        "video.depth_max": 5.0,
        "video.shift": 2.0,
        "video.use_log": use_log,
    }
    coding = ("libx265", "gray12le", {"g": "2", "x265-params": "lossless=1:log-level=0"})
    dataset(
        root,
        version,
        (4, 4),
        clips=lambda *_: codes,
        features={CAMERA: {"dtype": "video", "info": details}},
        coding=coding,
    )
    store, share = convert(), np.stack(codes) / 4095
    metres = np.exp(math.log(2.1) + share * math.log(7 / 2.1)) - 2 if use_log else 0.1 + 4.9 * share
    depth = store[1]["top"]
    assert (depth.kind, depth.dtype) == ("depth", np.uint16) and np.abs(depth[:] - 1000 * metres).max() < 0.51
    assert store[1].metadata["streams"]["top"]["codec"] == "hevc" and store[1].metadata["requires"] == ["depth_table"]
    for name, options in {
        "seek": {"profile": "seek"},
        "raw": {"profile": "raw"},
        "small": {"resize": (24, 32)},
    }.items():
        expected = depth[:, 1::2, 1::2] if name == "small" else depth[:]
        assert np.array_equal(converted(store, tmp_path / name, **options)[1]["top"][:], expected)


@pytest.mark.pins
@pytest.mark.parametrize(("suffix", "in_metres"), [(".tiff", False), (".png", False), (".tiff", True)])
def test_depth_images(root, convert, suffix, in_metres):
    millimetres = [depth_frame(row) for row in range(3)]
    column = made.images(
        [(each / 1000 + 1e-4).astype(np.float32) for each in millimetres] if in_metres else millimetres, suffix
    )
    features = {CAMERA: {"dtype": "image", "info": {"is_depth_map": True}}}
    dataset(root, lengths=(3,), rows=lambda *_: {CAMERA: column}, features=features)
    episode = convert()[0]
    assert np.array_equal(episode["top"][:], millimetres) and ("top_originals" in episode.signals) == in_metres
    assert not in_metres or episode.signals["top_originals"]["bytes"].to_pylist() == column.field("bytes").to_pylist()


def _info(**members):
    return lambda root: edit_json(root / "meta/info.json", lambda info: info.update(members))


def _cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


REFUSED = {
    "v1.6": _info(codebase_version="v1.6"),
    "lance": _info(storage_format="lance"),
    "data_path inside": _info(data_path="../other/data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"),
    "video_path inside": _info(video_path="/etc/{video_key}.mp4"),
    "video_path fields": _info(video_path="{video_key.__class__}.mp4"),
    "data_path fields": _info(data_path="data/{file_index:0999999999d}.parquet"),
    "info.json fps": _info(fps=0),
    "info.json JSON": lambda root: _cut(root / "meta/info.json", 50),
    "meta/episodes missing": lambda root: shutil.rmtree(root / "meta/episodes"),
    "file-000.parquet LFS": lambda root: (root / f"data/{FIRST}.parquet").write_text(
        "version https://git-lfs.github.com"
    ),
    "file-000.mp4 LFS": lambda root: video_path(root).write_text("version https://git-lfs.github.com"),
    "file-000.mp4 cut": lambda root: _cut(video_path(root), -700),
    "file-000.mp4 50.000": lambda root: made.edit_entries(
        root,
        lambda entries: entries[2].update(
            {f"videos/{CAMERA}/from_timestamp": 50.0, f"videos/{CAMERA}/to_timestamp": 51.0}
        ),
    ),
    "episode_000001 entries": lambda root: made.edit_entries(root, lambda entries: entries[2].update(episode_index=1)),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_converted_is_refused_by_name(root, tmp_path, cause):
    REFUSED[cause](dataset(root, "v3.0"))
    assert has_words(command("convert", root, "--out", tmp_path / "store", "--workers", 1, status=1), cause)


def test_a_hugging_face_cache_gives_the_repositorys_name_and_its_current_revision(tmp_path):
    cache = tmp_path / "hub" / "datasets--some-lab--cubes"
    for revision, lengths in (("0ld", (3,)), ("c0ffee", LENGTHS)):
        for number, path in enumerate(
            [p for p in dataset(cache / "snapshots" / revision, "v3.0", lengths).rglob("*") if p.is_file()]
        ):
            (cache / "blobs").mkdir(exist_ok=True)
            path.symlink_to(path.rename(cache / "blobs" / f"{revision}{number}"))
    (cache / "refs").mkdir()
    (cache / "refs" / "main").write_text("c0ffee")
    assert_numbered(converted(tmp_path / "hub", tmp_path / "a"))
    assert_numbered(converted(cache / "snapshots" / "0ld", tmp_path / "b"), (3,))


def test_workers_and_every_profile(root, tmp_path):
    dataset(root, "v3.0")
    for profile in ("exact", "seek", "raw"):
        assert_numbered(converted(root, tmp_path / profile, profile=profile, workers=2 if profile == "exact" else 1))


def test_the_sample_is_written_only_when_asked_for(tmp_path):
    command("sample", tmp_path / "in", "--source", "lerobot")
    assert converted(tmp_path / "in", tmp_path / "store").catalog["source"].to_pylist() == ["lerobot"] * 2
    assert "are safe to delete" in command("verify", tmp_path / "store", "--against", tmp_path / "in")
    assert "'lerobot'" in command("sample", tmp_path / "other", "--source", "lerobo", status=2)


@pytest.mark.pins
def test_the_kind_of_a_stream_comes_from_its_declaration_and_its_name(root, convert):
    deep, colour = made.images([depth_frame(0)] * 2), made.images(clip_of(0, 2))
    cases = {
        "labels": (deep, {"is_depth_map": False}, "grey16"),
        "depth_mask": (deep, {}, "grey16"),
        "wrist_Depth": (deep, {"is_depth_map": False}, "depth"),
        "tof": (deep, {"is_depth_map": True}, "depth"),
        "depth_preview": (colour, {}, "rgb"),
        "gel": (colour, {"is_tactile": True}, "tactile"),
    }
    features = {key: {"dtype": "image", "info": info} for key, (_, info, _) in cases.items()}
    features[CAMERA] = {"dtype": "video", "info": {"is_tactile": True}}
    dataset(root, lengths=(2,), rows=lambda *_: {key: case[0] for key, case in cases.items()}, features=features)
    episode = convert()[0]
    assert {key: episode[key].kind for key in cases} == {key: case[2] for key, case in cases.items()}
    assert episode["top"].kind == "tactile" and np.array_equal(episode["labels"][0], depth_frame(0))


def test_an_exported_episode_names_its_recording(root, convert):
    dataset(root, features={CAMERA: None})
    ours = [{"epireel/recording": "karma/a", "epireel/episode": "karma/a_1"}, {"epireel/episode": "karma/b"}, {}]
    lines = [{"episode_index": n, "length": LENGTHS[n]} | ours[n] for n in range(3)]
    made.write_lines(root / "meta/episodes.jsonl", lines)
    assert [each.metadata["recording"] for each in convert()] == ["karma/a", "karma/b", "lerobot/cubes/episode_000002"]


@BOTH
def test_subtasks_get_their_texts_and_a_changed_text_is_noticed(root, convert, version, tmp_path):
    def write(*texts):
        table = pa.table({"subtask_index": range(len(texts)), "__index_level_0__": texts})
        made.write_table(root / "meta/subtasks.parquet", table)

    dataset(root, version, (3, 3), rows=lambda n, _: {"subtask_index": [-1, 0, 2 * n]}, features={CAMERA: None})
    write("reach", "unused", "lift")
    episode = convert()[1]
    assert episode["subtask"].tolist() == ["", "reach", "lift"]
    assert episode.metadata["source_metadata"]["subtasks"] == {"0": "reach", "2": "lift"}
    write("reach", "unused", "pour", "new")
    with pytest.raises(epireel.ConvertError) as caught:
        converted(root, tmp_path / "store")
    assert list(caught.value.summary.failed) == ["lerobot/cubes/episode_000001"]
