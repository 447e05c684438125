"""PH2D against its loader, and every variant of its files."""

import pickle

import h5py
import numpy as np
import pytest

import epireel
from epireel.compat import load_ph2d_dataset
from epireel.converters.ph2d.sample import padded_jpegs, write_metadata
from support.commands import command, converted, refusal
from support.recordings import has_words, notes, number_of, numbered, ph2d_file
from support.shared import reference

LEFT, RIGHT = "observation.image.left", "observation.image.right"


def jpegs(count=20):
    return padded_jpegs(map(numbered, range(count)))


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # the loader leaves its metadata file open
def test_the_adapter_and_the_frames_equal_the_loaders(recordings, store_path):
    theirs = reference("ph2d_loader").load_ph2d_dataset(str(recordings / "PH2D"))
    ours = pickle.loads(pickle.dumps(load_ph2d_dataset(store_path)))
    assert list(ours) == list(theirs) == ["001-grasp", "002-pour"]
    for folder in theirs:
        for mine, expected in zip(ours[folder], theirs[folder], strict=True):
            assert np.array_equal(mine.pop("frames")(), expected.pop("frames")())
            assert mine | {"id": None} == expected | {"id": None}


def test_red_is_red_and_the_rest_is_kept(store):
    episode, row = store["ph2d/002-pour/processed_episode_3"], store.select(source="ph2d").catalog.to_pylist()[1]
    assert episode["image_left"][0][-1, 0].tolist() == pytest.approx(numbered(0)[-1, 0].tolist(), abs=20)
    assert episode["state"][:3, 30].tolist() == [0, 1, 2] and episode["action"][:3, 30].tolist() == [1, 2, 3]
    assert [row[name] for name in ("task", "outcome", "embodiment", "is_robot", "sim")] == [
        *("pour the water", "success", "h1_inspire", True, False)
    ]
    metadata = episode.metadata
    assert metadata["clock"] == "frame_rate" and episode["timestamp_ns"][3] == 10**8
    assert [metadata["state"]["names"][slot] for slot in (30, 80, 125)] == [
        "right_wrist_x",
        "left_wrist_x",
        "right_hand_joint_5",
    ]


@pytest.mark.pins
def test_duplicate_single_and_raw_cameras(tmp_path):
    pixels = np.stack([numbered(n) for n in range(20)])
    ph2d_file(tmp_path / "in", number=0, datasets={LEFT: jpegs(), RIGHT: np.pad(jpegs(), ((0, 0), (0, 9)))})
    ph2d_file(tmp_path / "in", number=1, datasets={LEFT: None})
    ph2d_file(tmp_path / "in", number=2, datasets={LEFT: pixels.transpose(0, 3, 1, 2)})
    twins, single, raw = converted(tmp_path / "in", tmp_path / "store")
    assert [episode.metadata["decisions"]["duplicate_cameras"] for episode in (twins, single, raw)] == [
        True,
        False,
        False,
    ]
    assert np.array_equal(twins["image_left"], twins["image_right"])
    assert "image_left" not in single and number_of(single["image_right"][4]) == 4
    assert np.array_equal(raw["image_left"], pixels)


def test_aloha_has_its_own_rate_and_space(tmp_path):
    ph2d_file(tmp_path / "in", "000-sim_test", embodiment="sim_aloha", sim=True)
    ph2d_file(tmp_path / "in", "108-water-human _2024")
    store = converted(tmp_path / "in", tmp_path / "store")
    aloha, human = store.catalog.to_pylist()
    assert (aloha["fps"], aloha["sim"], human["fps"], human["is_robot"]) == (50, True, 30, False)
    assert aloha["state_space"] != human["state_space"] and store[0].metadata["state"]["names"][6] == "left_gripper"


def test_metadata_that_does_not_match_the_folders_is_reported(tmp_path):
    ph2d_file(tmp_path / "in", "unlisted", embodiment=np.bytes_(b"h1_inspire"), description=np.bytes_("café".encode()))
    write_metadata(tmp_path / "in", {"absent": "human_avp"})
    output = command("convert", tmp_path / "in", "--out", tmp_path / "store")
    assert "absent" in output and "ph2d_metadata.json" in notes(epireel.open(tmp_path / "store")[0])
    row = epireel.open(tmp_path / "store").catalog.to_pylist()[0]
    assert (row["task"], row["is_robot"]) == ("café", True)


@pytest.mark.pins
def test_extra_datasets_are_kept_or_reported(tmp_path):
    path = ph2d_file(
        tmp_path / "in", datasets={"old_action": np.ones((20, 3), ">f8"), "calibration": np.eye(3)}, gain=np.nan
    )
    with h5py.File(path, "a") as file:
        file["elsewhere"] = h5py.ExternalLink("other.hdf5", "/x")
    episode = converted(path, tmp_path / "store")[0]
    assert episode["old_action"].tolist() == [[1, 1, 1]] * 20
    assert [item.split()[-1] for item in episode.metadata["not_kept"]] == ["calibration", "elsewhere"]
    assert episode.metadata["source_metadata"]["attributes"]["gain"] == "NaN"


@pytest.mark.parametrize("profile", ["exact", "seek", "raw"])
def test_a_lost_jpeg_makes_a_bad_row_that_shows_the_nearest_good_frame(tmp_path, profile):
    rows, state = jpegs(), np.zeros((20, 128), np.float32)
    rows[0], rows[7, 700:], rows[8, 2:] = 0, 0, 7
    state[15, 3] = np.inf
    path = ph2d_file(tmp_path / "in", datasets={LEFT: rows, "observation.state": state})
    assert "row 0, 7-8" in command("convert", path, "--out", tmp_path / "store", "--profile", profile)
    episode, expected = epireel.open(tmp_path / "store")[0], [1, 1, 2, 3, 4, 5, 6, 6, 9, *range(9, 20)]
    assert number_of(episode["image_left"][:]) == episode["image_left_source_index"].tolist() == expected
    assert np.flatnonzero(episode["bad"]).tolist() == [0, 7, 8, 15]
    with pytest.warns(UserWarning, match="has bad rows"):
        load_ph2d_dataset(tmp_path / "store")["001-grasp"][1]["frames"]()


@pytest.mark.parametrize(
    ("cause", "datasets"),
    [
        (f"{LEFT} {RIGHT}", {LEFT: None, RIGHT: None}),
        ("lengths", {LEFT: jpegs(19)}),
        (f"{LEFT} decodes", {LEFT: np.zeros((20, 50), np.uint8)}),
        (f"{LEFT} (20, 48, 64, 3)", {LEFT: np.zeros((20, 48, 64, 3), np.uint8)}),
        ("action vector", {"action": np.zeros(20)}),
        ("HDF5", {}),
    ],
)
def test_a_faulty_file_is_named(tmp_path, cause, datasets):
    path = ph2d_file(tmp_path / "in", datasets=datasets)
    if not datasets:
        path.write_bytes(path.read_bytes()[:9000])
    message = refusal(path, tmp_path / "store")
    assert has_words(message, cause) and str(path) in message


@pytest.mark.parametrize(("rows", "others", "cause"), [(10**9, 0, "1,000,000,000 rows"), (50_000, 3, "4 GiB")])
def test_sizes_are_checked_before_anything_is_read(tmp_path, rows, others, cause):
    with h5py.File(path := tmp_path / "processed_episode_0.hdf5", "w") as file:
        file.create_dataset("observation.image.left", (rows, 3, 1, 1), np.uint8)
        for number in range(others):
            file.create_dataset(f"wide_{number}", (rows, 4096), np.float64)
    assert cause in refusal(path, tmp_path / "store")
