"""What --repair does about a removal that has no digests, as older stores have."""

import msgspec
import numpy as np
import pytest

import epireel
from epireel.common.progress import Progress
from epireel.converters import api
from epireel.converters.writing.transaction import transaction
from epireel.schema.snapshot import read_removal
from epireel.schema.storage import open_storage
from support.commands import converted, files_of

MOVING, STILL = np.random.default_rng(0).normal(size=(20, 3)), np.ones((20, 3))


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
