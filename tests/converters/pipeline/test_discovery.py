"""Whatever SRC is, the same recordings get the same ids."""

import os
import shutil
import unicodedata

import h5py
import pytest

import epireel
from support.commands import command, converted, files_of
from support.recordings import NEW, OLD, karma_episode, ph2d_file, write_camera
from support.servers import prefix_server

KARMA = "karma/20260602/episode_101500_0a1b2c3d"
REACT = f"react/motherboard/{OLD}/episode_000"
PH2D = "ph2d/001-grasp/processed_episode_0"


def ids(store):
    return store.catalog["id"].to_pylist()


@pytest.mark.parametrize(
    ("inside", "expected"),
    [
        ("recordings_fail/20260602/episode_101500_0a1b2c3d/", [KARMA]),
        ("recordings_fail/20260602", [KARMA, "karma/20260602/episode_102000_0a1b2c3e"]),
        (f"React/data/motherboard/videos/{OLD}/episode_000", [REACT]),
        (f"React/data/motherboard/videos/{OLD}", [REACT]),
        (f"React/data/motherboard/meta/{OLD}/episode_000.parquet", [REACT]),
        *(
            (place, [REACT, f"react/motherboard/{NEW}/episode_001"])
            for place in ("React", "React/data/motherboard/videos")
        ),
        ("PH2D/001-grasp/processed_episode_0.hdf5", [PH2D]),
        ("PH2D/002-pour/../001-grasp", [PH2D]),
    ],
)
def test_any_level_gives_the_same_ids_and_fingerprints(recordings, store, tmp_path, monkeypatch, inside, expected):
    monkeypatch.chdir(recordings)
    part = converted(f"./{inside}", tmp_path / "store")
    assert ids(part) == expected
    assert part.catalog["fingerprint"] == store.select(episodes=expected).catalog["fingerprint"]


def test_links_to_folders_are_followed_and_files_keep_their_links_names(recordings, tmp_path):
    (tmp_path / "latest").symlink_to(recordings / "recordings_fail/20260602/episode_101500_0a1b2c3d")
    blobs, snapshot = tmp_path / "blobs", shutil.copytree(recordings, tmp_path / "snapshot")
    blobs.mkdir()
    for number, path in enumerate([path for path in snapshot.rglob("*") if path.is_file()]):
        path.rename(blobs / str(number))
        path.symlink_to(blobs / str(number))
    (snapshot / "loop").symlink_to(tmp_path)
    assert ids(converted(tmp_path / "latest", tmp_path / "a")) == [KARMA]
    assert ids(converted(snapshot / "PH2D/001-grasp/processed_episode_0.hdf5", tmp_path / "b")) == [PH2D]
    assert len(converted([snapshot, snapshot / "React"], tmp_path / "c")) == 6


def test_an_untidy_read_only_tree_with_the_store_inside(recordings, store, tmp_path):
    root = shutil.copytree(recordings, tmp_path / "my data [v2] é")
    for path in list(root.rglob("*")):
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\x16\7")
        (path.parent / ".DS_Store").write_bytes(b"x")
    (root / "PH2D" / "001-grasp.pkl").write_bytes(b"never loaded")
    with h5py.File(root / "weights.hdf5", "w") as file:
        file["layer"] = [1]
    for path in root.glob("*/**/*"):
        path.chmod(0o555)
    before = files_of(root)
    assert ids(converted(root, root / "store")) == ids(store)
    assert len(epireel.convert(root, root / "store").skipped) == 6
    assert {name: data for name, data in files_of(root).items() if not name.startswith("store/")} == before
    assert not any(str(tmp_path).encode() in data for data in files_of(root / "store").values())


def test_ids_are_nfc_and_select_by_their_own_brackets(tmp_path):
    ph2d_file(tmp_path / "in", unicodedata.normalize("NFD", "café [1]"))
    store = converted(tmp_path / "in", tmp_path / "store")
    assert ids(store) == ["ph2d/caf\u00e9 [1]/processed_episode_0"] and len(store.select(episodes=ids(store))) == 1
    assert store[unicodedata.normalize("NFD", ids(store)[0])].id == ids(store)[0]


def test_nothing_found_says_what_was_looked_for_and_what_came_closest(tmp_path):
    (tmp_path / "in" / "clips").mkdir(parents=True)
    (tmp_path / "in" / "clips" / "holiday.mp4").touch()
    output = command("convert", tmp_path / "in", "--out", tmp_path / "store", status=1)
    assert all(words in output for words in ("karma: episode_*", "react:", "ph2d:", "clips, with holiday.mp4"))
    assert not (tmp_path / "store").exists()
    assert "nowhere" in command("convert", tmp_path / "nowhere", "--out", tmp_path / "store", status=2)


def test_a_newline_in_a_name_starts_no_line(tmp_path):
    forged = "a\nNo problems here"
    source, store = tmp_path / forged, tmp_path / f"store of {forged}"
    karma_episode(source, f"episode_{forged}", seconds=0.5)
    (karma_episode(source, f"episode_broken{forged}", seconds=0.5) / "left.mcap").write_text("no MCAP")
    (empty := tmp_path / f"empty{forged}").mkdir()
    outputs = [
        command("convert", source, empty, "--out", store, "--workers", 1, status=1),
        command("convert", source / "none", "--out", store, status=2),
        command("verify", store, "--against", source, status=1),
        command("info", store),
        command("info", source, status=1),
        command("label", store, "--episodes", "*", "--bad", "900:990", "--reason", "x", status=2),
        command("export", store, "--lerobot", source, status=2),
    ]
    assert all("\nNo problems here" not in each and "a\\nNo problems here" in each for each in outputs), outputs
    assert "\n    epireel takes:\n" in outputs[0]


def test_names_stay_inside_the_store_and_stay_text_in_a_terminal(tmp_path):
    hostile = "\x1b]0;owned\x07\x1b[2J"
    folder = karma_episode(
        tmp_path / "in", f"episode_..{hostile}", os.fsdecode(b"\xff.."), instruction=f"{hostile}\ud800\n"
    )
    write_camera(folder, f"a..{hostile}", [0, 0.1])
    store = tmp_path / "deep" / "store"
    outputs = [command("convert", tmp_path / "in", "--out", store, "--id-prefix", "../../"), command("info", store)]
    with prefix_server() as server:
        outputs += [command("replay", store, "--check", "--uri", server.uri), repr(epireel.open(store)[0])]
    assert all("\x1b" not in output and "\x07" not in output and "\\x1b" in output for output in outputs)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["deep", "in"] and os.listdir(store.parent) == ["store"]
    assert all(name.isascii() and name.isprintable() and ".." not in name for name in files_of(store))


def test_side_files_are_read_in_any_letter_case(recordings, tmp_path):
    root = shutil.copytree(recordings, tmp_path / "in")
    (root / "React/data/motherboard/splits.json").write_text(
        f'{{"episodes": {{"{OLD}/episode_000": {{"whole": "test"}}}}}}'
    )
    clean = converted(root, tmp_path / "clean")
    for path in [*root.rglob("*.json"), *root.rglob("*.jsonl"), *root.rglob("*.hdf5")]:
        path.rename(path.with_suffix(path.suffix.upper()))
    shouted = converted(root, tmp_path / "shouted")
    assert shouted[REACT].metadata["held_out"] and shouted.catalog["fingerprint"] == clean.catalog["fingerprint"]
    for field in ("task", "findings", "segments", "held_out", "calibration", "source_metadata", "not_kept"):
        assert [each.metadata[field] for each in shouted] == [each.metadata[field] for each in clean]


def test_a_newline_in_an_extra_argument_starts_no_line(tmp_path):
    assert "(a\\nb)" in command("info", tmp_path, "a\nb", status=2)
