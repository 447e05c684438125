"""Which of an imported dataset's other files an export copies, and to where."""

import pytest

import epireel
from support.commands import command, converted, files_of
from support.lerobot_cases import VERSION_2, exported
from support.lerobot_write_plainly import write_dataset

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
