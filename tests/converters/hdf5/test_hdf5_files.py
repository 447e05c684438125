"""Which HDF5 files are taken, under which ids, what is read of them, and what happens to bad ones."""

import os
import random
import re
import shutil
import tracemalloc
from functools import partial

import h5py
import numpy as np
import pytest

import epireel
from epireel.converters import api
from epireel.converters.ph2d.sample import padded_jpegs
from support import hdf5_files as made
from support.commands import command, converted, python, refusal
from support.fuzzing import FACTOR, outcomes
from support.hdf5_files import FRAMES, ROWS, values
from support.hub import REPOSITORY, hub_serving
from support.recordings import number_of, ph2d_file

CAMERA = "observations/images/cam_high"
convert = partial(epireel.convert, workers=1, progress=False)


def failures(source, out, **options):
    with pytest.raises(epireel.ConvertError) as caught:
        convert(source, out, **options)
    return caught.value.summary.failed


def test_files_of_one_name_in_different_folders(tmp_path):
    for seed, task in enumerate(("cups", "towels")):  # in runs of their own
        summary = convert(made.aloha(tmp_path / task / "episode_0.hdf5", seed), tmp_path / "store", recorded_fps=50)
        assert summary.converted == [f"hdf5/{task}/episode_0"]
    for number, task in enumerate(("can", "lift")):
        made.demos(tmp_path / "in" / task / "ph/image.hdf5", [0], {"actions": values(7, 50 + number)})
    ids = ["hdf5/can/ph/image/demo_0", "hdf5/lift/ph/image/demo_0"]
    assert convert(tmp_path / "in", tmp_path / "store").converted == ids
    assert convert(tmp_path / "in/lift", tmp_path / "store").skipped == ids[1:]


def test_a_demonstration_stays_the_same_when_others_change(tmp_path):
    source, store = made.demos(tmp_path / "in/lift.hdf5"), tmp_path / "store"
    convert(source, store)
    made.demos(source, [2])
    assert convert(source, store).converted == ["hdf5/lift/demo_2"]
    with h5py.File(source, "r+") as file:
        file["data/demo_1/obs/agentview_image"][0, 0, 0] = 7
    assert list(failures(source, store)) == ["hdf5/lift/demo_1"]
    assert convert(source, store, overwrite=True).converted == ["hdf5/lift/demo_1"]
    command("remove", store, "--episodes", "hdf5/lift/demo_0", "--yes")
    assert len(convert(source, store).skipped) == 3 and len(epireel.open(store)) == 2
    assert "data/demo_0/actions" in command("verify", store, "--against", source)


@pytest.mark.pins
def test_a_demonstration_may_be_stored_in_any_way(tmp_path):
    jpegs, ragged = padded_jpegs(FRAMES), np.empty(ROWS, h5py.vlen_dtype(np.uint8))
    ragged[:] = list(jpegs)
    more = {"obs/ragged": ragged, "obs/fixed": np.array([row.tobytes() for row in jpegs]), "words": list("abcdef")}
    more |= {"instruction": "fold it", "gain": 1.5, "nothing": h5py.Empty("f4"), "none": np.zeros((0, 3))}
    source = made.demos(tmp_path / "a.hdf5", [0], more | {"swapped": values(2).astype(">f8")})
    filters = {"gzip": {"compression": "gzip", "shuffle": True, "fletcher32": True}, "lzf": {"compression": "lzf"}}
    with h5py.File(source, "r+") as file:
        for name, options in filters.items():
            file.create_dataset(f"data/demo_0/obs/{name}", data=FRAMES, chunks=(4, 20, 20, 1), **options)
        file.create_dataset("data/demo_0/rewards", (ROWS,), "f4", chunks=(2,), maxshape=(None,), fillvalue=-1)[5] = 1
    episode = converted(source, tmp_path / "store")[0]
    assert all(np.array_equal(episode[name][:], FRAMES) for name in filters) and episode.metadata["task"] == "fold it"
    assert number_of(episode["ragged"][:]) == number_of(episode["fixed"][:]) == list(range(ROWS))
    assert episode["rewards"].tolist() == [-1] * 5 + [1] and episode.table["words"].to_pylist() == list("abcdef")
    assert "are safe to delete" in command("verify", tmp_path / "store", "--against", source)


@pytest.mark.heavy
def test_only_a_demonstrations_own_bytes_are_fetched(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (ROWS, 300, 300, 3), np.uint8)
    source = made.demos(tmp_path / "hub/lift.hdf5", range(4), {"obs/agentview_image": noise})
    made.droid(tmp_path / "hub/droid")
    code = """
import sys, epireel
from epireel.schema.storage.web import HubStorage
fetched, get = [], HubStorage.get
HubStorage.get = lambda *arguments: fetched.append(len(data := get(*arguments))) or data
for store, workers in (("store", 1), ("store", 1), ("in workers", 2)):
    print(len(epireel.convert(sys.argv[1], store, workers=workers, progress=False).converted), sum(fetched))
    fetched.clear()
"""
    with hub_serving(source.parent) as hub:
        output = python(code, f"hf://datasets/{REPOSITORY}", env=hub.environment(tmp_path / "home"), cwd=tmp_path)
    first, second, in_workers = (list(map(int, line.split())) for line in output.splitlines())
    assert first[0] == in_workers[0] == 5 and 1 < first[1] / source.stat().st_size < 2
    assert second[0] == 0 and second[1] < source.stat().st_size / 10
    assert np.array_equal(epireel.open(tmp_path / "in workers")["hdf5/lift/demo_3"]["agentview_image"][:], noise)


@pytest.mark.heavy
@pytest.mark.parametrize("group", ["", "data/demo_0/"])
def test_pictures_are_never_all_in_memory(tmp_path, group):
    with h5py.File(source := tmp_path / "long.h5", "w") as file:
        camera = file.create_dataset(
            f"{group}top", (120, 480, 640, 3), np.uint8, chunks=(1, 480, 640, 3), compression=1
        )
        for row in range(len(camera)):
            camera[row] = np.full(camera.shape[1:], row, np.uint8)
    tracemalloc.start()
    try:
        episode, peak = converted(source, tmp_path / "store", recorded_fps=30)[0], tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 40 << 20 and episode["top"][119].max() == 119


def test_ph2d_keeps_its_files_and_other_files_are_passed_over(tmp_path):
    good = ph2d_file(source := tmp_path / "in", frames=3)
    shutil.copy(good, good.with_name("renamed.hdf5"))
    good.with_name("processed_episode_1.hdf5").write_text("not HDF5")
    good.with_name("episode_2.hdf5").write_bytes(b"")
    good.with_name("cut.hdf5").write_bytes(good.read_bytes()[:9000])
    cut = made.aloha(source / "cups/episode_0.hdf5")
    cut.write_bytes(cut.read_bytes()[:9000])
    (source / "cups/episode_1.hdf5").write_text("version https://git-lfs.github.com/spec/v1")
    made.write(source / "model.h5", {"dense/kernel": np.eye(8)}, {"/": {"keras_version": "2"}})
    (source / "notes.h5").write_text("something else")
    failed = failures(source, tmp_path / "store")
    of_ph2d = [f"ph2d/001-grasp/{name}" for name in ("cut", "episode_2", "processed_episode_1")]
    assert sorted(failed) == ["hdf5/cups/episode_0", "hdf5/cups/episode_1", *of_ph2d]
    assert list(failures(good.with_name("cut.hdf5"), tmp_path / "store")) == of_ph2d[:1]
    assert str(cut) in failed["hdf5/cups/episode_0"] and "git lfs pull" in failed["hdf5/cups/episode_1"]
    assert epireel.open(tmp_path / "store").catalog["source"].to_pylist() == ["ph2d", "ph2d"]


class OldAloha(api.Source):
    """The ids, the option and the fingerprint of the plug-in that examples/ once had."""

    options = (api.Option("aloha_fps", 50.0, ""),)

    def find(self, folder):
        for name, file in folder.files.items():
            yield api.Candidate(f"{folder.path.name}/{name.removesuffix('.hdf5')}", file, partial(self.prepare, file))

    def prepare(self, file, options):
        return api.Recording(
            files={"episode.hdf5": file}, shaped_by={"fps": options["aloha_fps"]}, describe=self.describe
        )

    def describe(self, paths):
        with h5py.File(paths["episode.hdf5"]) as file:
            streams = {
                "cam_high": api.StreamSpec(api.PixelFrames("cam_high", FRAMES.shape, file[CAMERA][()].__getitem__))
            }
            return api.EpisodeSpec(
                fps=25, state=file["observations/qpos"][()], action=file["action"][()], streams=streams
            )


def test_what_the_old_plug_in_converts_is_not_converted_again(tmp_path, monkeypatch):
    source, store, old = tmp_path / "cups", tmp_path / "store", [f"aloha/cups/episode_{number}" for number in range(3)]
    for number in range(3):
        made.aloha(source / f"episode_{number}.hdf5", 10 * number)
    with monkeypatch.context() as patch:
        patch.setitem(api.installed_sources(), "aloha", OldAloha)
        assert convert(source, store, aloha_fps=25).converted == old
    command("remove", store, "--episodes", old[2], "--yes")
    os.utime(source / "episode_1.hdf5", (0, 0))
    made.aloha(source / "episode_3.hdf5", 30)
    summary = convert(source, store, recorded_fps=25)
    assert summary.converted == ["hdf5/cups/episode_3"] and summary.skipped == [*old[:2], "hdf5/cups/episode_2"]


@pytest.mark.pins
@pytest.mark.parametrize("group", ["", "data/demo_0/"])
def test_no_other_file_is_read(tmp_path, group):
    other = str(made.write(tmp_path / "private.h5", {"secret": values(2, 5)}))
    (tmp_path / "private.bin").write_bytes(bytes(range(ROWS)))
    own = {"qpos": values(2), "linked": h5py.ExternalLink(other, "secret"), "door": h5py.ExternalLink(other, "/")}
    links = {"through": f"/{group}door/secret", "ring": f"/{group}ring", "alias": f"/{group}qpos"}
    own |= {name: h5py.SoftLink(path) for name, path in links.items()}
    source = made.write(tmp_path / "in/run.h5", {group + name: each for name, each in own.items()})
    with h5py.File(source, "r+") as file:
        (layout := h5py.VirtualLayout((ROWS, 2), "f8"))[:] = h5py.VirtualSource(other, "secret", (ROWS, 2))
        file.create_virtual_dataset(f"{group}virtual", layout)
        file.create_dataset(f"{group}stored", (ROWS,), "u1", external=[(str(tmp_path / "private.bin"), 0, ROWS)])
        file[f"{group}loop"] = file[group or "/"]
    episode = converted(source, tmp_path / "store", recorded_fps=10)[0]
    listed = [item.partition(":")[0] for item in episode.metadata["not_kept"]]
    assert listed == ["door", "linked", "ring", "stored", "through", "virtual"]
    assert (
        not set(listed) & set(episode.table.column_names) and episode.table["alias"].to_pylist() == values(2).tolist()
    )
    assert "No problems" in command("verify", tmp_path / "store", "--against", source)


@pytest.mark.parametrize("group", ["", "data/demo_0/"])
@pytest.mark.parametrize(
    ("cause", "shapes"),
    [
        ("10,000,000,000 rows", {"observations/qpos": (10**10, 14)}),
        ("4 GiB", {"observations/qpos": (10**6, 14), **dict.fromkeys("ab", (10**6, 4000))}),
        ("8192 pixels", {CAMERA: (ROWS, 10**5, 10**5, 3)}),
        ("not written to its end", {CAMERA: (10**6, 8192, 8192, 3)}),
        ("not one vector a row", {"observations/qpos": (ROWS, 10**9)}),
        ("different lengths", {"observations/qpos": (ROWS, 14), CAMERA: (ROWS - 1, 48, 64, 3)}),
        ("holds no rows", {"observations/qpos": (0, 14)}),
    ],
)
def test_declared_sizes_are_checked_before_anything_is_read(tmp_path, group, cause, shapes):
    with h5py.File(source := tmp_path / "episode_0.hdf5", "w") as file:
        for name, shape in shapes.items():
            file.create_dataset(group + name, shape, np.uint8)
    message = refusal(source, tmp_path / "store", recorded_fps=50)
    assert cause in message and str(source) in message


def test_a_bad_demonstration_costs_only_itself(tmp_path):
    source = made.demos(tmp_path / "lift.hdf5", range(4))
    with h5py.File(source, "r+") as file:
        for number, options in {
            1: {"compression": "gzip"},
            2: {},
            3: {"compression": 32015, "allow_unknown_filter": True},
        }.items():
            del file[name := f"data/demo_{number}/obs/agentview_image"]
            camera = file.create_dataset(name, FRAMES.shape, np.uint8, chunks=(1, *FRAMES.shape[1:]), **options)
            for row in range(3 if number == 2 else ROWS):
                camera.id.write_direct_chunk((row, 0, 0, 0), FRAMES[row].tobytes())
    damaged, unfinished, filtered = failures(source, tmp_path / "store").values()
    assert "cannot be read" in damaged and "killed" in unfinished and "filter 32015" in filtered
    assert all(str(source) in cause for cause in (damaged, unfinished, filtered))
    assert [episode.id for episode in epireel.open(tmp_path / "store")] == ["hdf5/lift/demo_0"]


@pytest.mark.parametrize(
    ("cause", "sound", "damaged"),
    [
        ("heap", b"GCOL\1\0\0\0\0\x10" + bytes(6) + b"\1\0", None),
        ("type of task", b"\x19\1\1\0\x10", b"\x19\7\1\0\x10"),
    ],
)
def test_damage_on_which_hdf5_itself_hangs_or_crashes(tmp_path, cause, sound, damaged):
    source = made.write(tmp_path / "run.h5", {"qpos": values(2)}, {"/": {"task": "fold it"}})
    start = (data := source.read_bytes()).index(sound)
    damaged = damaged or sound[:-2] + bytes(16)  # as a download that left a hole
    source.write_bytes(data[:start] + damaged + data[start + len(damaged) :])
    message = refusal(source, tmp_path / "store", recorded_fps=10)
    assert cause in message and str(source) in message


def with_changed_bytes(data, runs):
    """In place, since HDF5 refuses at once a file whose length or offsets have moved."""
    draw, used = random.Random(0), np.flatnonzero(np.frombuffer(data, np.uint8)).tolist()
    for _ in range(runs * FACTOR):
        changed = bytearray(data)
        for place in draw.sample(used, draw.choice([1, 2, 8])):
            changed[min(place + draw.choice([0, 0, 1, 3]), len(data) - 1)] = draw.choice(
                [0, 1, 255, draw.randrange(256)]
            )
        yield bytes(changed)


def with_odd_datasets(path, runs):
    draw, data, names = random.Random(0), path.read_bytes(), []
    with h5py.File(path) as file:
        file.visit(names.append)
    odd = [
        h5py.Empty("f4"),
        1.5,
        "x",
        np.zeros(0),
        np.zeros((ROWS, 0)),
        np.full(ROWS, np.nan),
        ["x"] * ROWS,
        values(3, rows=5),
    ]
    odd += [
        np.zeros(ROWS, "c8"),
        np.zeros(ROWS, "i4,f4"),
        np.ones((ROWS, 2, 2)),
        np.ones((ROWS, 99), "u1"),
        np.dtype("f4"),
    ]
    odd += [
        np.ones((ROWS, 16, 16), ">u2"),
        np.ones(ROWS, "f2"),
        np.full(ROWS, 2**63, "u8"),
        h5py.SoftLink("/"),
        np.ones(ROWS, bool),
    ]
    texts = [
        '{"env_kwargs": {"robots": 1, "control_freq": -1, "controller_configs": []}}',
        "[" * 10**4,
        np.arange(3),
        b"\xff",
    ]
    for _ in range(runs * FACTOR):
        path.write_bytes(data)
        with h5py.File(path, "r+") as file:
            attribute = draw.choice(["env_args", "problem_info", "success", "fps", "time", "sim", "task"])
            file.get("data", file).attrs[attribute] = (
                np.void(b"\1") if (text := draw.choice(texts)) is texts[-1] else text
            )
            del file[name := draw.choice(names)]
            file[name] = draw.choice(odd)
        yield path.read_bytes()


@pytest.mark.heavy
@pytest.mark.parametrize("change", ["bytes", "datasets"])
@pytest.mark.parametrize("layout", ["aloha", "robomimic", "droid"])
def test_fuzz_hdf5(tmp_path, layout, change):
    tiny = FRAMES[:, :2, :2]
    path = {
        "aloha": lambda: made.aloha(tmp_path / "in/episode_0.hdf5", datasets={CAMERA: tiny}),
        "robomimic": lambda: made.write(
            made.demos(tmp_path / "in/a.hdf5", [0], {"obs/agentview_image": tiny}),
            {"mask/valid": np.array([b"demo_0"])},
        ),
        "droid": lambda: made.droid(tmp_path / "in"),
    }[layout]()

    def read(data):
        path.write_bytes(data)
        shutil.rmtree(tmp_path / "store", ignore_errors=True)
        try:
            convert(path, tmp_path / "store", recorded_fps=50)
        except epireel.EpireelError as error:
            assert not re.search(r"[a-z]Error\b|Arrow[A-Z]", str(error)), "an unexpected exception was wrapped"
            raise

    whole = path.read_bytes()
    changed = list(with_changed_bytes(whole, 25) if change == "bytes" else with_odd_datasets(path, 20))
    assert outcomes(read, [whole, *changed], epireel.EpireelError) == {True, False}
