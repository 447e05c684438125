"""What an export says of itself: its rate, its subtasks, its features' facts, and the files that came with it."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import epireel
from epireel.export.link import LinkedRows
from support import lerobot_datasets as datasets
from support import recordings as made
from support.commands import command, converted, files_of
from support.lerobot_cases import VERSION_2, episodes_of, exported, info_of, load
from support.lerobot_write_plainly import FRONT, vectors, write_dataset


def declare(root, key, **members):
    info = info_of(root)
    info["features"][key] |= members
    (root / "meta/info.json").write_text(json.dumps(info))


@pytest.mark.parametrize(("rate", "fps"), [(18.5, 18.5), (19.8, 20), (15.1, 15), (0.02, 20)])
def test_the_rate_is_that_at_which_the_rows_came(rate, fps, tmp_path):
    root = write_dataset(tmp_path / "set", fps=20, times=lambda rows: rows / rate)
    declare(root, "action", fps=20)
    declare(root, FRONT, info={"video.fps": 20})
    loaded, info = load(copy := exported(root, tmp_path)[0]), info_of(copy)
    assert info["fps"] == info["features"]["action"]["fps"] == info["features"][FRONT]["info"]["video.fps"] == fps
    np.testing.assert_allclose(loaded["timestamp"], np.arange(12) / fps)
    assert made.number_of(loaded[FRONT]) == list(range(12))


def test_datasets_that_declare_one_rate_and_have_two_are_refused(tmp_path):
    write_dataset(tmp_path / "src/a", fps=20, videos={})
    write_dataset(tmp_path / "src/b", (9,), fps=20, videos={}, times=lambda rows: rows / 18.5)
    converted(tmp_path / "src", tmp_path / "store")
    output = command("export", tmp_path / "store", "--lerobot", tmp_path / "out", status=2)
    assert "1 episode at 18.5 fps: --where source_folder=b" in output


def test_datasets_in_degrees_and_in_radians_are_refused(tmp_path):
    for name, scale in (("sim", 1), ("real", 57.3)):
        poses = pa.array((scale * np.sin(np.arange(60)[:, None] / 9 + np.arange(3))).tolist(), pa.list_(pa.float32()))
        columns = {"observation.state": poses, "action": poses}
        write_dataset(tmp_path / "src" / name, (60,), lambda *_, columns=columns: columns, {})
    converted(tmp_path / "src", tmp_path / "store")
    for flags in ((), ["--link"]):
        output = command("export", tmp_path / "store", "--lerobot", tmp_path / "out", *flags, status=2)
        assert "lerobot/sim" in output and "lerobot/real" in output


@pytest.mark.heavy
@pytest.mark.parametrize("stray", [0, 5, 11])
def test_a_stray_timestamp_costs_its_row_alone(stray, tmp_path):
    root = write_dataset(tmp_path / "set", times=lambda rows: np.where(rows == stray, 0, 1.76e9 + rows / 10))
    loaded = load(copy := exported(root, tmp_path)[0])
    assert made.number_of(loaded[FRONT]) == [row for row in range(12) if row != stray] and info_of(copy)["fps"] == 10
    np.testing.assert_allclose(loaded["timestamp"], loaded["frame_index"] / 10)


def test_a_late_start_gives_a_span_of_the_episodes_length(tmp_path):
    copy, _ = exported(write_dataset(tmp_path / "set", times=lambda rows: (rows + 1) / 10), tmp_path)
    (episode,) = episodes_of(copy)
    assert [episode[f"videos/{FRONT}/{end}_timestamp"] for end in ("from", "to")] == [0, 1.2]
    assert made.number_of(made.decode(next(copy.rglob("*.mp4")))) == list(range(12))
    assert episode["epireel/recording"] == epireel.open(tmp_path / "store").catalog["recording"][0].as_py()


@pytest.mark.heavy
@pytest.mark.parametrize("profile", ["exact", "seek"])
def test_an_export_of_lossy_pictures_says_so_through_every_copy(profile, tmp_path):
    source, is_lossy = write_dataset(tmp_path / "set"), profile == "seek"
    converted(source, store := tmp_path / "store", profile=profile)
    for name in ("first", "second"):
        command("export", store, "--lerobot", copy := tmp_path / name)
        assert [each["epireel/lossy"] for each in episodes_of(copy)] == [is_lossy]
        (episode,) = converted(copy, store := tmp_path / f"{name}_store")
        assert episode.metadata["decisions"].get("lossy_source", False) == is_lossy


def test_sound_that_is_not_kept_is_not_declared(tmp_path):
    declare(root := write_dataset(tmp_path / "set"), FRONT, info={"has_audio": True, "audio.codec": "aac"})
    copy, output = exported(root, tmp_path)
    assert info_of(copy)["features"][FRONT]["info"] == {"has_audio": False} and f"the sound of {FRONT}" in output


@pytest.mark.parametrize("profile", ["exact", pytest.param("seek", marks=pytest.mark.heavy)])
def test_labels_of_16_bits_stay_labels(profile, tmp_path):
    key, labels = "observation.images.mask", np.arange(3 * 32 * 48, dtype=np.uint16).reshape(3, 32, 48) * 9
    features = {datasets.CAMERA: None, key: {"dtype": "image", "shape": [32, 48, 1]}}
    root = datasets.dataset(tmp_path / "set", "v2.1", (3,), lambda *_: {key: datasets.images(labels)}, None, features)
    copy, _ = exported(root, tmp_path, profile=profile)
    assert info_of(copy)["features"][key] == features[key]
    assert json.loads((copy / "meta/stats.json").read_text())[key]["max"] == [[[labels.max()]]]
    (back,) = converted(copy, tmp_path / "back")
    assert back.metadata["keys"]["mask"]["kind"] == "grey16"
    np.testing.assert_array_equal(back["mask"][:], labels)
    assert "16-bit grey, which" in command("export", tmp_path / "store", "--lerobot", tmp_path / "old", *VERSION_2)


def with_subtasks(root, texts, indexes):
    def columns(episode, length):
        return vectors(episode, length) | {"subtask_index": indexes}

    write_dataset(root, (len(indexes),), columns, {})
    pq.write_table(pa.table({"subtask_index": range(len(texts)), "subtask": texts}), root / "meta/subtasks.parquet")


def subtasks_of(root, rows):
    """By place, as LeRobot looks them up."""
    table = pq.read_table(root / "meta/subtasks.parquet")["subtask"].to_pylist()
    texts = [table[index] if index >= 0 else "" for index in rows["subtask_index"]]
    assert texts == list(rows["subtask"])
    return table, texts


def test_subtasks_keep_their_indices_and_only_the_exported_texts(tmp_path):
    with_subtasks(tmp_path / "set", ["reach", "secret", "lift"], [0, 0, 1, 2, 2, -1])
    epireel.label(converted(tmp_path / "set", tmp_path / "store"), bad=(2, 3), reason="private")
    command("export", tmp_path / "store", "--lerobot", out := tmp_path / "out")
    assert (rows := load(out))["subtask_index"].tolist() == [0, 0, 2, 2, -1]
    assert subtasks_of(out, rows) == (["reach", "unused subtask 1", "lift"], ["reach", "reach", "lift", "lift", ""])


def test_the_subtasks_of_several_datasets_and_of_spans_share_one_table(tmp_path):
    with_subtasks(tmp_path / "src/a", ["reach", "lift"], [0, 1, 1])
    with_subtasks(tmp_path / "src/b", ["pour", "reach"], [0, 0, 1, 1])
    write_dataset(tmp_path / "src/c", (2,), videos={})
    epireel.label(converted(tmp_path / "src", tmp_path / "store")[:1], span=(2, 3), text="drop")
    expected = ["reach", "lift", "drop", "pour", "pour", "reach", "reach", "", ""]
    command("export", tmp_path / "store", "--lerobot", out := tmp_path / "out")
    assert subtasks_of(out, pq.read_table(out / "data/chunk-000/file-000.parquet").to_pydict())[1] == expected
    command("export", tmp_path / "store", "--lerobot", view := tmp_path / "view", "--link")
    linked = LinkedRows(view, info_of(view)["features"], [3, 4, 2])
    assert [text for episode in range(3) for text in subtasks_of(view, linked.values(episode))[1]] == expected


SETTINGS = {"LICENSE": b"MIT", "README.md": b"# Cups", "meta/cameras/top.json": b'{"fx": 500}'}
INDEXES = {
    "meta/remarks.jsonl": b'{"episode_index": 0, "text": "fine"}\n{"episode_index": 1, "text": "Bob in view"}\n',
    "meta/scores.json": b'{"0": 0.5, "1": 0.1}',
    "meta/relative_stats.json": b'{"arm": {"mean": [0.2]}}',
    "meta/embeddings.npy": bytes(9),
}


def with_files(root, files, lengths=(4, 5)):
    write_dataset(root, lengths, videos={})
    for name, content in files.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_bytes(content)
    return root


def carried(root):
    own = (
        "data/",
        "meta/episodes",
        "meta/tasks.",
        "meta/info.json",
        "meta/stats.json",
        "meta/modality",
        "meta/epireel",
    )
    return {name: content for name, content in files_of(root).items() if not name.startswith(own)}


@pytest.mark.parametrize("flags", [(), VERSION_2])
def test_a_whole_dataset_keeps_all_its_files(flags, tmp_path):
    copy, _ = exported(with_files(tmp_path / "set", SETTINGS | INDEXES), tmp_path, flags=flags)
    assert carried(copy) == SETTINGS | INDEXES and (copy / "meta/episodes.jsonl").exists() == bool(flags)


@pytest.mark.parametrize("edit", [{"exclude": True}, {"bad": (4, 5), "reason": "hand"}, {"task": "wipe"}])
def test_a_changed_dataset_keeps_no_file_about_its_episodes(edit, tmp_path):
    epireel.label(converted(with_files(tmp_path / "set", SETTINGS | INDEXES), tmp_path / "store")[1:], **edit)
    output = command("export", tmp_path / "store", "--lerobot", out := tmp_path / "out")
    assert carried(out) == SETTINGS and ", ".join(sorted(INDEXES)) in output


@pytest.mark.heavy
def test_a_file_that_datasets_do_not_share_goes_under_its_datasets_name(tmp_path):
    with_files(tmp_path / "src/a", SETTINGS | INDEXES)
    with_files(tmp_path / "src/b", {"LICENSE": b"CC-BY", "meta/cameras/top.json": b'{"fx": 500}'}, (6,))
    copy, _ = exported(tmp_path / "src", tmp_path)
    expected = {"meta/sources/a/LICENSE": b"MIT", "meta/sources/a/README.md": b"# Cups"}
    expected |= {"meta/sources/b/LICENSE": b"CC-BY", "meta/cameras/top.json": b'{"fx": 500}'}
    assert carried(copy) == expected
    assert carried(exported(copy, tmp_path / "again", flags=("--episodes", "*1"))[0]) == expected
