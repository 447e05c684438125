"""Sources of other packages. The registry is read once in a process, so cases that register one start their own."""

import inspect
import os
import re
import shutil
import subprocess
import sys
from textwrap import dedent

import cv2
import h5py
import numpy as np
import pytest

import epireel
from epireel.converters import api
from epireel.converters.karma.sample import ENCODER
from support.commands import EPIREEL, command, converted, python
from support.recordings import number_of, numbered, ph2d_file
from support.shared import REPOSITORY

FRAMES = np.stack([numbered(number) for number in range(6)])
QPOS = np.arange(6 * 14).reshape(6, 14) / 8


def arm_log(folder, frames=FRAMES):
    (folder / "front").mkdir(parents=True, exist_ok=True)
    rows = [f"{row / 25},{pan},{pan + 1},{lift},{lift + 1},{row}" for row, (pan, lift) in enumerate(QPOS[:, :2])]
    (folder / "arm_log.csv").write_text("\n".join(["time_s,pan.pos,pan.target,lift.pos,lift.target,force", *rows]))
    for row, frame in enumerate(frames):
        cv2.imwrite(str(folder / f"front/{row}.jpg"), frame[..., ::-1])
    return folder


def register(site, package, entries):
    """What an installer leaves for the registry to find."""
    (folder := site / f"{package}-1.dist-info").mkdir(parents=True)
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1\n")
    (folder / "entry_points.txt").write_text(f"[epireel.sources]\n{entries}\n")


def run(site, *arguments, status=0):
    environment = os.environ | {"PYTHONPATH": str(site)}
    done = subprocess.run([*EPIREEL, *map(str, arguments)], env=environment, capture_output=True, text=True)
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    return done.stdout + done.stderr


@pytest.mark.heavy
@pytest.mark.parametrize("how", ["registered", "installed by pip"])
def test_the_example_as_a_package_of_its_own(tmp_path, how):
    site, example = tmp_path / "site", REPOSITORY / "examples/arm_log"
    if how == "registered":
        register(shutil.copytree(example, site), "epireel_arm_log", "arm_log = epireel_arm_log:ArmLog")
    else:
        package = shutil.copytree(example, tmp_path / "package")
        subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "--target", site, package], check=True)
    source, out = tmp_path / "in", tmp_path / "store"
    arm_log(source / "cups/run_0")
    (arm_log(source / "cups/run_1") / "front/4.jpg").unlink()
    ph2d_file(source, frames=3)
    assert "--arm-log-unit" in run(site, "convert", "--help")
    assert "3 converted" in run(site, "convert", source, "--out", out, "--arm-log-unit", "deg", "--workers", 2)
    whole, gapped = epireel.open(out).select(source="arm_log")  # this process has no plug-in, and needs none
    assert whole.id == "arm_log/cups/run_0" and whole.metadata["fps"] == pytest.approx(25)
    assert whole.metadata["state"]["units"] == ["deg", "deg"] and whole["force"].tolist() == list(range(6))
    assert np.array_equal(whole["state"], QPOS[:, :2]) and np.array_equal(whole["action"], QPOS[:, :2] + 1)
    assert np.array_equal(whole["front"][3], cv2.imread(str(source / "cups/run_0/front/3.jpg"))[..., ::-1])
    assert gapped["bad"].tolist() == [row == 4 for row in range(6)]
    output = run(site, "verify", out, "--against", source)
    assert "2 episodes of arm_log" in output and "not safe to delete" in output
    arm_log(source / "cups/run_0", FRAMES[::-1])
    assert "the bytes of 0.jpg" in run(site, "verify", out, "--against", source, status=1)
    code = "import epireel, sys; print(epireel.convert(*sys.argv[1:], arm_log_unit='deg', overwrite=True).converted)"
    assert python(code, source, out, env=os.environ | {"PYTHONPATH": str(site)}) == "['arm_log/cups/run_0']\n"


def test_the_source_in_the_guide_works(tmp_path, monkeypatch):
    example = api.__doc__.partition("three steps:")[2].partition("Second,")[0]
    exec(dedent(example), names := {})
    monkeypatch.setitem(api.installed_sources(), "lab", names["Lab"])
    (folder := tmp_path / "in/run_1").mkdir(parents=True)
    np.save(folder / "joints.npy", QPOS)
    ENCODER.write(folder / "front.mp4", FRAMES)
    episode = converted(tmp_path / "in", tmp_path / "store")["lab/run_1"]
    assert np.array_equal(episode["state"], QPOS) and number_of(episode["front"][:]) == list(range(6))


def test_no_option_may_have_the_name_of_an_argument_of_convert():
    of_sources = {option.name for source in api.installed_sources().values() for option in source.options}
    assert inspect.signature(epireel.convert).parameters.keys() - of_sources <= api._OWN_OPTIONS


BROKEN = """
from epireel.converters.api import *

class Crashes(Source):
    def find(self, folder):
        raise KeyError("oops")

class Greedy(Source):
    options = (Option("align", 1, ""),)

class Sloppy(Source):
    def find(self, folder):
        specs = {"short": EpisodeSpec(fps=1, state=[[1]], action=[[1], [2]])}
        specs["outside"] = EpisodeSpec(fps=1, state=[[1]], findings=[Span(0, 5, "x")])
        for name, spec in specs.items() if "001-grasp" in folder.folders else ():
            yield Candidate(name, folder.path / name, lambda _, spec=spec: Recording(describe=lambda paths: spec))
            yield Candidate("crash", folder.path / "crash", lambda _: 1 / 0)
"""


def test_a_broken_plug_in_costs_only_its_own_recordings(tmp_path):
    entries = "gone = nowhere:Source\ncrashes = broken:Crashes\ngreedy = broken:Greedy\nsloppy = broken:Sloppy"
    register(site := tmp_path / "site", "broken", f"{entries}\nph2d = broken:Crashes")
    (site / "broken.py").write_text(BROKEN)
    ph2d_file(tmp_path / "in", frames=3)
    output = run(site, "convert", tmp_path / "in", "--out", tmp_path / "store", "--workers", 1, status=1)
    assert epireel.open(tmp_path / "store").catalog["source"].to_pylist() == ["ph2d"]
    for words in (
        "Warning: The source gone (nowhere:Source) is left out",
        "option 'align' is taken",
        "ph2d (broken:Crashes) is left out",
        "The source crashes failed while it looked for recordings: KeyError('oops')",
        "sloppy/short: ",
        "sloppy/outside: ",
        "sloppy/crash: The source sloppy failed",
    ):
        assert output.count(words) == 1, words


def test_no_plug_in_can_take_an_option_of_convert_itself(tmp_path):
    of_sources = {option.name for source in api.installed_sources().values() for option in source.options}
    flags = {flag.replace("-", "_") for flag in re.findall(r"^  --([a-z-]+)", command("convert", "--help"), re.M)}
    names = sorted({*flags, *inspect.signature(epireel.convert).parameters} - of_sources - {"options"})
    register(site := tmp_path / "site", "own", "\n".join(f"s_{name} = own:s_{name}" for name in names))
    classes = [f"class s_{name}(Source):\n    options = (Option({name!r}, 1, ''),)" for name in names]
    (site / "own.py").write_text("\n".join(["from epireel.converters.api import *", *classes]))
    ph2d_file(tmp_path / "in", frames=3)
    output = run(site, "convert", tmp_path / "in", "--out", tmp_path / "store", "--workers", 1)
    assert {"at", "check"} < set(names) and sorted(re.findall(r"option '(\w+)' is taken", output)) == names


WITH_PANDAS = """
import pyarrow as pa
from epireel.converters.api import *

def describe(paths):
    pa.array([1])  # Arrow looks for pandas once, and remembers
    import pandas
    table = pa.table(pandas.read_csv(paths["rows.csv"]))
    return EpisodeSpec(fps=1, columns={"force": table["force"].to_pandas().to_numpy()})

class Sheets(Source):
    def find(self, folder):
        for name, file in folder.files.items():
            yield Candidate(name, file, lambda _, file=file: Recording(files={"rows.csv": file}, describe=describe))

def doubled(episode):
    return 2 * episode.to_pandas()["force"].to_numpy()
"""


@pytest.mark.heavy
@pytest.mark.parametrize("workers", [1, 2])
def test_users_code_can_use_pandas_in_the_command_and_in_workers(tmp_path, workers):
    register(site := tmp_path / "site", "sheets", "sheets = sheets:Sheets")
    (site / "sheets.py").write_text(WITH_PANDAS)
    (tmp_path / "in").mkdir()
    for name in "ab":
        (tmp_path / "in" / f"{name}.csv").write_text("force\n1\n3\n")
    run(site, "convert", tmp_path / "in", "--out", tmp_path / "store", "--workers", workers)
    run(site, "add-column", tmp_path / "store", "twice", f"{site}/sheets.py:doubled")
    assert [episode["twice"].tolist() for episode in epireel.open(tmp_path / "store")] == [[2, 6], [2, 6]]


class PartlyVerified(api.Source):
    """Its reference reading leaves out a dataset and a file."""

    def find(self, folder):
        if "run.h5" in folder.files:
            files = {name: file for name, file in folder.files.items() if name != "rig.yaml"}
            side_files = {"rig.yaml": folder.files["rig.yaml"]}
            recording = api.Recording(describe=self.describe, files=files, side_files=side_files)
            yield api.Candidate(folder.path.name, folder.path, lambda _: recording)

    def describe(self, paths):
        with h5py.File(paths["run.h5"]) as file:
            return api.EpisodeSpec(fps=1, state=file["qpos"][()])

    def read_plainly(self, original, paths):
        common = {"timestamp_ns": [0], "state": [[1.0]], "state_valid": [[True]]}
        common |= {"action": [None], "action_valid": [False]}
        return api.PlainEpisode(common=common, streams={}, compared={"run.h5": ["qpos"], "compared.bin": []})


def test_what_a_plug_in_does_not_compare_is_listed(tmp_path, monkeypatch):
    monkeypatch.setitem(api.installed_sources(), "lab", PartlyVerified)
    (source := tmp_path / "run").mkdir()
    with h5py.File(source / "run.h5", "w") as file:
        file["qpos"], file["qvel"], file.attrs["rig"] = [[1.0]], [[2.0]], "B"
    for name in ("rig.yaml", "compared.bin", "other.bin"):
        (source / name).write_text("# left arm")
    converted(source, tmp_path / "store")
    output = command("verify", tmp_path / "store", "--against", source)
    assert f"does not hold:\n  {source}: other.bin\n  {source}: run.h5: qvel\nNo problems" in output
    assert epireel.open(tmp_path / "store")[0].side_files["rig.yaml"] == b"# left arm"


def test_an_option_that_no_recording_uses_gets_a_warning(tmp_path):
    source = ph2d_file(tmp_path / "in", frames=3)
    output = command("convert", source, "--out", tmp_path / "store", "--tactile-latency", 15)
    assert "Warning: --tactile-latency" in output and "react" in output
    with pytest.warns(UserWarning, match="--salvage") as caught:
        epireel.convert(source, tmp_path / "store", salvage=True, align="time", progress=False)
    assert caught[0].filename == __file__
    with pytest.raises(TypeError, match="Did you mean 'salvage'"):
        epireel.convert(source, tmp_path / "store", salvag=True)


def test_layouts_that_no_source_takes_are_named(tmp_path):
    (lance := tmp_path / "in/runs.lance").mkdir(parents=True)
    (xdof := tmp_path / "xdof/episode_9").mkdir(parents=True)
    for name in ("left-joint_pos.npy", "top_camera_frame_mappings.json", "top_camera-images-rgb.mp4"):
        (xdof / name).write_text("x")
    seen = {
        lance: "is a Lance dataset",
        xdof: "has the XDOF layout",
    }
    for source, words in seen.items():
        output = command("convert", source, "--out", tmp_path / "store", status=1)
        assert words in output and "docs/guides/importing.md" in output and "lerobot: a dataset's own folder" in output
    ph2d_file(tmp_path / "in", frames=3)
    output = command("convert", tmp_path / "in", "--out", tmp_path / "store")
    assert "1 converted" in output and "is a Lance dataset" in output
