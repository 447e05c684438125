"""Whichever releases of its libraries epireel runs on, it gives the same pixels, and it moves no trainer's pins."""

import json
import platform
import shlex
import subprocess
import sys

import av
import numpy as np
import pytest

import epireel
from support.commands import command, python
from support.lerobot_cases import NEEDS_LEROBOT, run_in_lerobot
from support.same_pixels import GOLDEN, clip_digests, read, store_digests, write_clips
from support.shared import REPOSITORY

DIGESTS = json.loads((GOLDEN / "pixels" / "digests.json").read_text())
ON_X86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="FFmpeg may round otherwise on other processors")


def in_lerobots_environment(test):
    for mark in NEEDS_LEROBOT:
        test = mark(test)
    return test


@ON_X86
@pytest.mark.pins
def test_released_stores_give_the_same_rgb():
    assert store_digests() == DIGESTS["stores"]


@ON_X86
@pytest.mark.pins
def test_clips_give_the_rgb_of_a_plain_decode_at_any_size(tmp_path):
    assert clip_digests(write_clips(tmp_path / "store")) == DIGESTS["clips"]
    command("verify", tmp_path / "store", "--deep")


@ON_X86
@pytest.mark.parametrize("profile", ["raw", "seek"])
@pytest.mark.parametrize("size", [None, (14, 22)])
@pytest.mark.pins
def test_what_is_stored_without_loss_holds_that_rgb(profile, size, tmp_path):
    store = write_clips(tmp_path / "store", is_tactile=True, profile=profile, resize=size)
    expected = {name: digest for name, digest in DIGESTS["clips"].items() if name.endswith(str(size))}
    assert clip_digests(store, [size]) == expected


@ON_X86
@pytest.mark.pins
def test_420_of_odd_size_is_exact_or_refused(tmp_path):
    with epireel.writer(tmp_path / "store", progress=False) as writer:
        writer.add("lab/odd", fps=30, streams={"odd": GOLDEN / "pixels" / "odd_420.mkv"})
    store, is_ffmpeg_7 = epireel.open(tmp_path / "store"), av.library_versions["libswscale"] < (9,)
    with np.load(GOLDEN / "pixels" / "odd_420.npz") as saved:
        for expected in saved.values():
            height, width = expected.shape[1:3]
            if is_ffmpeg_7 and height == 31 and width % 2:
                with pytest.raises(epireel.EpireelError, match="PyAV 16"):
                    read(store, "odd", (height, width))
            else:
                assert np.array_equal(read(store, "odd", (height, width)), expected)


@ON_X86
@in_lerobots_environment
def test_the_pixels_are_the_same_beside_lerobot(tmp_path):
    assert json.loads(run_in_lerobot(tmp_path, "same_pixels.py", tmp_path / "store")) == DIGESTS


@in_lerobots_environment
def test_installing_beside_lerobot_moved_nothing():
    folder = REPOSITORY / ".venv-lerobot"
    pip = [folder / "bin" / "python", "-m", "pip"]
    chosen = set((folder / "chosen.txt").read_text().splitlines())
    assert "lerobot==0.7.1" in chosen
    assert not chosen - set(subprocess.check_output([*pip, "freeze"], text=True).splitlines())
    assert subprocess.run([*pip, "check"], capture_output=True, text=True).stdout == "No broken requirements found.\n"


# As pyarrow 26 and later are beside NumPy 1. tests/test_install.py has the real ones.
BESIDE_NUMPY_1 = """
import importlib, sys, numpy, epireel, epireel.cli
from click.testing import CliRunner

class Refusing:
    def find_spec(name, *_):
        if name == "pyarrow":
            raise ImportError("pyarrow requires NumPy 2.0 or newer")

numpy.__version__ = "1.26.4"
sys.meta_path.insert(0, Refusing)
for arguments in (["convert", "in", "--out", "store"], ["info", "store"], ["verify", "store"], ["check", "store"]):
    print(CliRunner().invoke(epireel.cli.cli, arguments).output.strip())
for way_in in (
    "epireel.open", "epireel.CheckSummary", "epireel.Normalizer", "import epireel.compat",
    "import epireel.converters.api", "import epireel.converters.pipeline.job",
):
    try:
        exec(way_in)
    except epireel.EpireelError as error:
        print(error)
"""


def test_a_pyarrow_that_needs_numpy_2_gives_the_command_that_fixes_it(tmp_path):
    lines = python(BESIDE_NUMPY_1, cwd=tmp_path).splitlines()
    advice = f"{shlex.quote(sys.executable)} -m pip install 'pyarrow<26'"
    assert len(lines) == 10 and all(advice in each for each in lines)
