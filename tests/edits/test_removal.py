"""`epireel.remove`."""

import shutil

import pytest
from click.testing import CliRunner

import epireel
from epireel.cli import cli
from support.commands import command, converted, files_of
from support.edits import add, column
from support.history import assert_tidy
from support.recordings import karma_episode


@pytest.mark.heavy
def test_remove_lists_asks_and_is_not_undone_by_a_convert(recordings, own_store, tmp_path):
    ids, before = column(own_store, "id"), epireel.open(own_store)
    files, gone = files_of(own_store), ("remove", str(own_store), "--episodes", ids[0])
    for answer in ("", "n\n"):
        result = CliRunner().invoke(cli, gone, input=answer)
        assert result.exit_code == 2 and f"{ids[0]}  (296 rows" in result.output and files_of(own_store) == files
    assert CliRunner().invoke(cli, gone, input="yes\n").exit_code == 0
    assert epireel.remove(before[1]) == ids[1:2] and column(own_store, "id") == ids[2:]
    epireel.prune(own_store)
    left = [name for name in files_of(own_store) if "karma" in name]
    assert len(left) == 2 and all(name.startswith("records/") for name in left)
    with pytest.raises(epireel.StoreError, match="removed"):
        before[0]["state"]
    for source in (recordings, shutil.copytree(recordings, tmp_path / "copy")):
        said = command("convert", source, "--out", own_store, "--repair")
        assert "0 converted, 6 skipped" in said and "--restore" in said
    said = command("verify", own_store, "--against", recordings)
    assert "removed" in said and "not safe to delete" in said
    (own_store / "episodes.parquet").unlink()
    assert column(own_store, "id") == ids[2:]
    assert converted(recordings, own_store, restore="*").catalog["id"].to_pylist() == ids
    assert_tidy(own_store)


def test_remove_needs_a_selection_and_another_recording_is_not_skipped_silently(small):
    with pytest.raises(epireel.UsageError, match="episodes="):
        epireel.remove(small)
    for change in (lambda: add(small, "lab/a", seed=7, overwrite=True), lambda: epireel.label(small, task="keep")):
        stale = epireel.open(small)
        change()
        with pytest.raises(epireel.UsageError, match="lab/a has changed"):
            epireel.remove(stale)
    assert "3 episodes" in command("remove", small, "--episodes", "*", "--yes")
    assert not len(epireel.open(small)) and add(small, "lab/b", seed=1).skipped == ["lab/b"]
    with pytest.raises(epireel.ConvertError, match="removed"):
        add(small, "lab/b", seed=9)


def test_a_removed_episode_does_not_stop_a_repair_or_a_check(tmp_path):
    folder, path = karma_episode(tmp_path / "in"), tmp_path / "store"
    epireel.remove(converted(folder, path, profile="raw"))
    assert not len(converted(folder, path, repair=True)) and not len(converted(folder, path, profile="raw", check=True))
