"""What a removed episode said is in no file of the store, and in no copy."""

import io
import json
import pickle
import shutil
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import epireel
from epireel.converters import api
from epireel.converters.ph2d.sample import write_metadata
from epireel.converters.writing import erasure
from epireel.schema.storage.local import LocalStorage
from support import lerobot_datasets as lerobot
from support import planting as plant
from support import recordings as made
from support.commands import command, converted, files_of
from support.history import seen

SECRET, SAFE = b"SECRET", "The originals are safe to delete"
TASKS = ["wipe the table", "zz SECRET patient Jones", "fold the towel", "stack the cups"]
STEPS = ["reach for the cloth", "zz SECRET second step", "smooth it", "lift one"]


def dataset(root, version, count=3):
    """Episode k has task k and subtask k, and a note in its rows. Those of episode 1 are secret."""

    def rows(episode, length):
        numbers = np.full(length, episode)
        return {"task_index": numbers, "subtask_index": numbers, "note": [f"{TASKS[episode]}!"] * length}

    lerobot.dataset(root, version, (2,) * count, rows=rows, features={lerobot.CAMERA: None})
    meta, numbers = root / "meta", range(count)
    if version == "v3.0":
        lerobot.edit_entries(root, lambda found: [found[k].update(tasks=[TASKS[k]]) for k in numbers])
        pq.write_table(pa.table({"task_index": numbers, "__index_level_0__": TASKS[:count]}), meta / "tasks.parquet")
    else:
        entries = [{"episode_index": k, "tasks": [TASKS[k]], "length": 2} for k in numbers]
        lerobot.write_lines(meta / "episodes.jsonl", entries)
        lerobot.write_lines(meta / "tasks.jsonl", [{"task_index": k, "task": TASKS[k]} for k in numbers])
    stats = [{"episode_index": k, "stats": {"by": "SECRET" if k == 1 else "anyone"}} for k in numbers]
    lerobot.write_lines(meta / "episodes_stats.jsonl", stats)
    steps = pa.array(STEPS[:count]).dictionary_encode()
    pq.write_table(pa.table({"subtask_index": numbers, "subtask": steps}), meta / "subtasks.parquet")
    (root / "LICENSE").write_text("MIT")
    (root / "README.md").write_text(f"# Set\nSee episode_000001.\n* {TASKS[0]}\n* {TASKS[1]}\n")
    return root


def everything_in(store):
    """With the values of the tables inside its archives, which are compressed."""
    found = [plant.content_of(store)]
    for path in (store / "side_files").glob("*.zip"):
        with zipfile.ZipFile(path) as archive:
            for data in filter(lambda data: data.startswith(b"PAR1"), map(archive.read, archive.namelist())):
                for column in pq.read_table(io.BytesIO(data)).columns:
                    found.append(str([getattr(chunk, "dictionary", chunk) for chunk in column.chunks]).encode())
    return b"".join(found)


def listed(episode, name, column):
    data = episode.side_files[name]
    if name.endswith(".parquet"):
        return pq.read_table(io.BytesIO(data))[column].to_pylist()
    return [json.loads(line)[column] for line in data.splitlines()]


@pytest.mark.parametrize(
    "version", [pytest.param("v2.1", marks=pytest.mark.heavy), pytest.param("v3.0", marks=pytest.mark.pins)]
)
def test_a_removed_episode_leaves_no_text_and_none_comes_back(version, tmp_path):
    source, store = dataset(tmp_path / "set", version), tmp_path / "store"
    epireel.label(converted(source, store)[1], fields={"patient": "SECRET"})
    converted(store, older := tmp_path / "older")
    assert SECRET in everything_in(store)
    epireel.remove(store, episodes="*1")
    assert SECRET not in everything_in(store)
    first, suffix = epireel.open(store)[0], "parquet" if version == "v3.0" else "jsonl"
    episodes = f"meta/episodes/{lerobot.FIRST}.parquet" if version == "v3.0" else "meta/episodes.jsonl"
    assert listed(first, episodes, "episode_index") == listed(first, f"meta/tasks.{suffix}", "task_index") == [0, 2]
    assert listed(first, "meta/subtasks.parquet", "subtask") == [STEPS[0], STEPS[2]]
    assert first.side_files["README.md"] == f"# Set\nSee episode_000001.\n* {TASKS[0]}\n".encode()
    assert all(first.side_files[name] == (source / name).read_bytes() for name in ("LICENSE", "meta/info.json"))
    said = command("verify", store, "--against", source)
    assert "No problems" in said and SAFE not in said and "--repair" not in said and "--finish" not in said
    before = files_of(store / "side_files")
    for again in (source, older):
        converted(again, store, repair=True)
        assert files_of(store / "side_files") == before
    shutil.rmtree(source)
    last = converted(dataset(source, version, count=4), store)[-1]
    assert SECRET not in everything_in(store) and listed(last, f"meta/tasks.{suffix}", "task_index") == [0, 2, 3]


def test_episodes_are_removed_one_by_one_and_the_last_has_no_footer_of_the_others(tmp_path):
    source, store = dataset(tmp_path / "set", "v3.0"), tmp_path / "store"
    for episode in converted(source, store)[1:]:
        epireel.remove(episode)
    converted(source, store, repair=True)
    assert SECRET not in everything_in(store) and TASKS[2].encode() not in everything_in(store)


def test_a_copy_of_a_selection_has_only_its_own_texts_and_another_dataset_stays_whole(tmp_path):
    dataset(tmp_path / "in/set", "v3.0")
    plant.write_lerobot(tmp_path / "in/other")
    other = (tmp_path / "in/other/set").rename(tmp_path / "in/more")
    whole = converted(tmp_path / "in", store := tmp_path / "store")
    before = files_of(store)
    converted(whole.select(episodes=["*more*", "*0", "*2"]), copy := tmp_path / "copy")
    assert SECRET not in everything_in(copy) and files_of(store) == before
    epireel.remove(store, episodes="*set*1")
    assert all(SAFE in command("verify", each, "--against", other) for each in (store, copy))


@pytest.mark.parametrize("mend", ["finish", "repair", "copy"])
def test_a_removal_of_an_earlier_release_is_mended(mend, tmp_path, monkeypatch):
    source, store = dataset(tmp_path / "set", "v3.0"), tmp_path / "store"
    with monkeypatch.context() as earlier:
        earlier.setattr(erasure, "_trim_the_others", lambda *arguments: None)
        earlier.setattr(erasure, "digest", lambda text: "")
        epireel.remove(converted(source, store)[1])
    assert SECRET in everything_in(store) and "--finish" in command("verify", store)
    if mend == "finish":
        command("remove", store, "--finish")
    elif mend == "repair":
        converted(source, store, repair=True)
    else:
        converted(store, store := tmp_path / "copy")
    assert SECRET not in everything_in(store) and "Note" not in command("verify", store)


@pytest.mark.heavy
def test_a_removal_that_stops_at_any_write_is_done_by_the_next(tmp_path, monkeypatch):
    converted(dataset(tmp_path / "set", "v3.0"), tmp_path / "whole")

    def dying(real, calls, most):
        def call(*arguments, **options):
            calls.append(real)
            if len(calls) > most:
                raise KeyboardInterrupt
            return real(*arguments, **options)

        return call

    for most in range(100):
        store, calls = shutil.copytree(tmp_path / "whole", tmp_path / str(most)), []
        with monkeypatch.context() as patch:
            for name in ("create_all", "delete"):
                patch.setattr(LocalStorage, name, dying(getattr(LocalStorage, name), calls, most))
            try:
                epireel.remove(store, episodes="*1")
                break
            except KeyboardInterrupt:
                pass
        assert "No problems" in command("verify", store)
        command("remove", store, *(["--episodes", "*1", "--yes"] if len(epireel.open(store)) == 3 else ["--finish"]))
        assert SECRET not in everything_in(store) and len(epireel.open(store)) == 2
    assert 10 < most < 99


def test_reacts_and_ph2ds_indexes_lose_the_entries_and_keep_the_calibration(tmp_path):
    kept, gone, source = f"{made.NEW}/episode_000", f"{made.NEW}/episode_001", tmp_path / "in"
    made.react_task(source, {kept: (20, {}), gone: (20, {"SECRET": [[0, 1]]})}, size=plant.SIZE)
    for folder in ("001-grasp", "002-SECRET"):
        made.ph2d_file(source, folder, frames=2, size=plant.SIZE)
    write_metadata(source, {"001-grasp": "human_zed", "002-SECRET": "human_zed", "003-absent": "human_zed"})
    epireel.remove(converted(source, tmp_path / "store").select(episodes=["*SECRET*", f"*{gone}"]))
    ph2d, react = epireel.open(tmp_path / "store")
    assert list(json.loads(ph2d.side_files["ph2d_metadata.json"])["per_task_attributes"]) == ["001-grasp", "003-absent"]
    for name in ("bad_frames.json", "segments.json", "episodes.jsonl"):
        assert kept.encode() in react.side_files[name] and gone.encode() not in react.side_files[name]
    name = "calibration/T_mocap_to_cam_left.json"
    assert react.side_files[name] == (source / plant.TASK / name).read_bytes()


INDEXES = {
    "by_name.json": ('{"take_0": {"a": 1}, "take_1": {"a": "SECRET"}}', '{"take_0": {"a": 1}}\n'),
    "by_file.json": ('[{"file": "x/take_1.npy", "a": "SECRET"}, {"file": "take_10"}]', '[{"file": "take_10"}]\n'),
    "by_number.json": ('{"episodes": {"0": "a", "1": "SECRET"}}', '{"episodes": {"0": "a"}}\n'),
    "tasks.json": (json.dumps(TASKS[:2]), json.dumps(TASKS[:1]) + "\n"),
    "sheet.csv": ('episode;note\n0;a\n1;"SECRET\nmore"\n', "episode;note\r\n0;a\r\n"),
    "notes.txt": (f"take_0: a\ntake_1: SECRET\n  and SECRET\nlater: {TASKS[1]}\nend\n", "take_0: a\nend\n"),
    "list.yaml": ("all:\n- a: SECRET\n  name: take_1\n- name: take_0\n", "all:\n- name: take_0\n"),
    "take_1.txt": ("SECRET", ""),
    "calibration.json": ('{"0": [1], "1": [2]}', '{"0": [1], "1": [2]}'),
}


class Takes(api.Source):
    """A plug-in that says nothing of what is in its side files."""

    def find(self, folder):
        shared = {name: file for name, file in folder.files.items() if not name.endswith(".npy")}
        for number in range(2):
            recording = api.Recording(
                files={"take.npy": (file := folder.files[f"take_{number}.npy"])},
                side_files=shared,
                describe=lambda paths, task=TASKS[number]: api.EpisodeSpec(
                    fps=30, state=np.load(paths["take.npy"]), task=task
                ),
            )
            yield api.Candidate(f"day/take_{number}", file, lambda options, found=recording: found)


def test_a_plug_ins_files_are_cut_whatever_their_form(tmp_path, monkeypatch):
    monkeypatch.setitem(api.installed_sources(), "takes", Takes)
    source, store = tmp_path / "day", tmp_path / "store"
    for name, (text, _) in INDEXES.items():
        plant.write(source / name, text.encode())
    plant.write(source / "index.pkl", pickle.dumps({"take_1": "SECRET"}))
    for number in range(2):
        np.save(source / f"take_{number}.npy", np.full((2, 2), number))
    epireel.remove(converted(source, store)[1])
    expected = {name: text.encode() for name, (_, text) in INDEXES.items()} | {"index.pkl": b""}
    assert dict(epireel.open(store)[0].side_files) == expected
    assert dict(converted(source, store, repair=True)[0].side_files) == expected and SECRET not in everything_in(store)


def test_an_unset_value_goes_into_no_copy_until_it_is_brought_back(tmp_path):
    plant.write_ph2d(tmp_path / "in")
    converted(tmp_path / "in", store := tmp_path / "store")
    command("label", store, "--episodes", "*", "--set", "patient=SECRET")
    command("label", store, "--episodes", "*", "--unset", "patient")
    converted(store, copy := tmp_path / "copy")
    assert SECRET not in everything_in(copy) and not epireel.convert(copy, store, workers=1).conflicts
    command("label", store, "--episodes", "*", "--undo")
    assert converted(store, copy).catalog["patient"].to_pylist() == ["SECRET"]


def test_a_dataset_with_the_very_same_list_of_tasks_keeps_it(tmp_path):
    for name, lengths in (("one", (2, 2)), ("other", (2,))):
        lerobot.dataset(tmp_path / "in" / name, lengths=lengths, features={lerobot.CAMERA: None})
    epireel.remove(converted(tmp_path / "in", tmp_path / "store")[1])
    assert SAFE in command("verify", tmp_path / "store", "--against", tmp_path / "in/other")


def ordered(root, order):
    """Episode k is recording `order[k]`, with its task, values and pictures."""

    def rows(episode, length):
        values = pa.array([[100 * order[episode] + row, row * row] for row in range(length)], pa.list_(pa.float32()))
        return {"task_index": np.full(length, episode), "observation.state": values, "action": values}

    shutil.rmtree(root, ignore_errors=True)
    lerobot.dataset(root, "v2.1", (12,) * len(order), rows, lambda episode, n: lerobot.clip_of(order[episode], n))
    entries = [{"episode_index": k, "tasks": [TASKS[each]], "length": 12} for k, each in enumerate(order)]
    lerobot.write_lines(root / "meta/episodes.jsonl", entries)
    lerobot.write_lines(root / "meta/tasks.jsonl", [{"task_index": k, "task": TASKS[n]} for k, n in enumerate(order)])
    return root


@pytest.mark.parametrize("has_digests", [True, False])
@pytest.mark.parametrize(("order", "profile"), [((1, 2, 0), "exact"), ((0, 3, 2, 1), "raw")])
def test_a_renumbered_recording_leaves_every_version_and_takes_no_other(
    tmp_path, monkeypatch, order, profile, has_digests
):
    with monkeypatch.context() as earlier:
        if not has_digests:
            earlier.setattr("epireel.converters.pipeline.job.motion_digests", lambda *_: {"content_digest": None})
        converted(ordered(tmp_path / "set", (0, 1, 2)), store := tmp_path / "store")
    before = seen(store, epireel.tag(store, "run"))
    converted(ordered(tmp_path / "set", order), store, overwrite=True, profile=profile)
    assert "too: run." in command("remove", store, "--where", "task=*SECRET*", "--yes")
    assert SECRET not in everything_in(store) and "Note" not in command("verify", store, "--deep")
    assert seen(store, "run") == {name: each for name, each in before.items() if not name.endswith("1")}
    command("label", store, "--undo", "--episodes", "*1", status=2)


def test_a_removal_is_cut_out_of_the_side_files_of_earlier_versions(tmp_path):
    converted(dataset(tmp_path / "set", "v3.0"), store := tmp_path / "store")
    epireel.tag(store, "run"), epireel.label(store, outcome="success")
    opened = epireel.open(store, at="run")
    epireel.remove(store, episodes="*1"), epireel.label(store, undo=True, episodes="*")
    assert SECRET not in everything_in(store) and "Note" not in command("verify", store)
    assert opened[0].side_files["LICENSE"] == b"MIT" and TASKS[0].encode() in opened[0].side_files["README.md"]
