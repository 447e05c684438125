"""Duplicates and pieces of one recording, and removals that have no digests, as in older stores."""

import shutil

import msgspec
import numpy as np
import pytest

import epireel
from epireel.common.progress import Progress
from epireel.converters import api
from epireel.converters.writing.locking import transaction
from epireel.converters.writing.transaction import Transaction
from epireel.schema.snapshot import read_removal
from epireel.schema.storage import open_storage
from support.commands import command, converted, files_of
from support.edits import add, column
from support.lerobot_datasets import dataset
from support.shared import shared

MOVING, STILL = np.random.default_rng(0).normal(size=(20, 3)), np.ones((20, 3))


def test_a_recording_that_comes_twice_is_one_recording_and_the_first_stays_as_it_is(small):
    add(small, "lab/0 again", seed=1)
    with epireel.writer(small, progress=False) as writer:
        episode = epireel.open(small)["lab/b"]
        values = {"fps": 10, "state": episode["state"], "action": episode["action"]}
        writer.add("lab/other pictures", streams={"front": 255 - episode["front"][:]}, **values)
    assert column(small, "recording") == ["lab/b", "lab/a", "lab/b", "lab/c", "lab/other pictures"]


@pytest.mark.parametrize("is_killed", [False, True])
def test_duplicates_are_united_after_a_run_that_ended_early(tmp_path, monkeypatch, is_killed):
    converted(dataset(tmp_path / "first", lengths=[4]), path := tmp_path / "store")
    again, commit = dataset(tmp_path / "second", lengths=[4, 5]), Transaction.commit_all

    def end_early(writing, group, **more):
        if any(new.record.id.endswith("1") for new in group):
            raise SystemExit if is_killed else KeyboardInterrupt
        commit(writing, group, **more)

    with monkeypatch.context() as patch, pytest.raises((SystemExit, KeyboardInterrupt)):
        patch.setattr("epireel.converters.pipeline.run._GROUP_S", 0)
        patch.setattr(Transaction, "commit_all", end_early)
        if is_killed:
            patch.setattr(Transaction, "finish", lambda *_: None)
        converted(again, path)
    converted(again, path)
    assert column(path, "recording") == [*["lerobot/first/episode_000000"] * 2, "lerobot/second/episode_000001"]


@pytest.mark.pins
def test_pieces_are_one_recording_whichever_comes_first(tmp_path):
    one, other = np.random.default_rng(0).normal(size=(2, 90, 3))
    pieces = {
        "c": one[:40],
        "b": one,
        "a": one[35:],
        "d": other,
        "e": other[20:70],
        "f": np.r_[one[:5], other[::-1] * 2],
    }
    with epireel.writer(path := tmp_path / "store", progress=False) as writer:
        for name, state in pieces.items():
            writer.add(f"lab/{name}", fps=30, state=state)
    assert column(path, "recording") == ["lab/c", "lab/c", "lab/c", "lab/d", "lab/d", "lab/f"]


def test_runs_of_one_script_are_told_apart_by_their_times(tmp_path):
    state = np.random.default_rng(0).normal(size=(20, 3))
    with epireel.writer(path := tmp_path / "store", progress=False) as writer:
        for name, hour in {"a": 0, "b": 1, "c": 0}.items():
            writer.add(
                f"lab/{name}", timestamps_ns=(1_780_000_000 + 3600 * hour) * 10**9 + np.arange(20) * 10**8, state=state
            )
    assert column(path, "recording") == ["lab/a", "lab/b", "lab/a"]


def test_counters_that_overlap_are_no_pieces(tmp_path):
    with epireel.writer(path := tmp_path / "store", progress=False) as writer:
        for start in range(3):
            writer.add(
                f"lab/{start}",
                fps=30,
                state=np.arange(start, 40),
                streams={"cam": np.zeros((40 - start, 8, 8, 3), "u1")},
            )
    assert column(path, "recording") == column(path, "id")


@pytest.mark.heavy
def test_a_real_recording_is_known_under_another_name_and_size_or_in_pieces(tmp_path):
    source, path = shared("real/g1-v3.0"), tmp_path / "store"
    ids = converted(source, path).catalog["id"].to_pylist()
    epireel.label(path, episodes=ids[0], bad=(100, 110), reason="hand")
    command("export", path, "--episodes", ids[0], "--lerobot", tmp_path / "pieces")
    converted(shutil.copytree(source, tmp_path / "renamed"), path, resize=(60, 80))
    converted(tmp_path / "pieces", path)
    assert column(path, "recording") == [*ids, ids[0], ids[0], *ids]


@pytest.fixture
def source(monkeypatch):
    """A plug-in for .npy files. It counts the recordings that it describes, and raises `error` if that is set."""

    class Arrays(api.Source):
        described, error = 0, None

        def find(self, folder):
            for name, file in folder.files.items():
                recording = api.Recording(files={"state.npy": file}, describe=self.describe)
                yield api.Candidate(name, file, lambda options, found=recording: found)

        def describe(self, paths):
            Arrays.described += 1
            if self.error:
                raise self.error
            return api.EpisodeSpec(fps=30, state=np.load(paths["state.npy"]))

    monkeypatch.setitem(api.installed_sources(), "arrays", Arrays)
    return Arrays


def removed_without_digests(tmp_path, state):
    (folder := tmp_path / "in").mkdir()
    np.save(folder / "a.npy", state)
    epireel.remove(converted(folder, store := tmp_path / "store")[0])
    with transaction(open_storage(store), Progress(False)) as writing:
        (path,) = writing.before.removed.values()
        removal = read_removal(writing.storage, path)
        writing.remove(msgspec.structs.replace(removal, content_digest=None, content_sketch=None, pictures_digest=None))
    return folder, store


def repair(folder, store):
    return epireel.convert(folder, store, repair=True, workers=1, progress=False)


@pytest.mark.parametrize("error", [api.SourceError("This layout is no longer read."), KeyError("state")])
def test_a_removed_recording_that_cannot_be_described_is_skipped(source, tmp_path, error):
    folder, store = removed_without_digests(tmp_path, MOVING)
    source.error = error
    assert repair(folder, store).skipped == ["arrays/a.npy"] and not len(epireel.open(store))


@pytest.mark.parametrize("state", [MOVING, STILL], ids=["moving", "still"])
def test_only_the_first_repair_reads_a_removed_recording(source, tmp_path, state):
    folder, store = removed_without_digests(tmp_path, state)
    source.described = 0
    assert repair(folder, store).skipped == ["arrays/a.npy"] and source.described == 1
    before = files_of(store)
    assert repair(folder, store).skipped == ["arrays/a.npy"] and source.described == 1
    assert files_of(store) == before
    assert not len(converted(folder, store, overwrite=True, profile="raw"))


def test_after_a_repair_an_overwrite_knows_it_under_another_name(source, tmp_path):
    folder, store = removed_without_digests(tmp_path, MOVING)
    repair(folder, store)
    (folder / "a.npy").rename(folder / "b.npy")
    assert not len(converted(folder, store, overwrite=True))


def test_more_duplicates_than_a_word_lists_are_still_one_recording(tmp_path, monkeypatch):
    monkeypatch.setattr("epireel.converters.pipeline.matching._MOST_PER_WORD", 2)
    for names in ("abcd", "ef"):
        with epireel.writer(tmp_path / "store", progress=False) as writer:
            for name in names:
                writer.add(f"lab/{name}", fps=30, state=np.arange(60).reshape(30, 2))
    assert set(epireel.open(tmp_path / "store").catalog["recording"].to_pylist()) == {"lab/a"}
