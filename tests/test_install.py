"""The wheel, an install from git, and the Makefile, each outside the checkout."""

import re
import shlex
import shutil
import subprocess
import sys
import zipfile

import pytest

from support.commands import converted
from support.plain_zarr import REACT, READ, assert_aligned
from support.servers import prefix_server
from support.shared import REPOSITORY

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]
PACKAGES = {"epireel": "epireel", **{name: f"epireel/{name}" for name in ("schema", "converters", "readers")}}


@pytest.fixture(autouse=True)
def _pip_compiles_nothing(monkeypatch):
    """Compiling every module of every library takes longer than the rest."""
    monkeypatch.setenv("PIP_COMPILE", "false")


def run(*arguments, **options):
    done = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def environment(folder, *requirements):
    run(sys.executable, "-m", "venv", folder)
    run(folder / "bin" / "pip", "install", *requirements)
    return folder / "bin"


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """The work tree's files as a repository of their own, in a folder with a space."""
    folder = tmp_path_factory.mktemp("install") / "my checkout"
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=REPOSITORY).splitlines():
        if (REPOSITORY / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, folder / name, follow_symlinks=False)
    for arguments in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "x"],
    ):
        run("git", *arguments, cwd=folder)
    return folder


def test_the_wheel_has_every_module_and_converts_and_so_does_an_install_from_git(checkout, recordings, tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path, checkout)  # an sdist, and the wheel from that
    (wheel,) = tmp_path.glob("*.whl")
    expected = {
        f"{package}/{path.relative_to(checkout / folder)}"
        for folder, package in PACKAGES.items()
        for path in (checkout / folder).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected
    programs = environment(tmp_path / "env", wheel)
    run(programs / "epireel", "sample", "samples", cwd=tmp_path)
    assert "6 converted" in run(programs / "epireel", "convert", "samples", "--out", "a", cwd=tmp_path)
    run(programs / "pip", "install", "--force-reinstall", "--no-deps", f"git+{checkout.as_uri()}")
    assert "6 converted" in run(programs / "epireel", "convert", recordings, "--out", "b", cwd=tmp_path)
    assert_aligned(run(programs / "python", "-c", READ, "b", REACT, cwd=tmp_path))


def test_beside_numpy_1_and_no_other_pin_it_converts_or_gives_the_command_after_which_it_does(
    checkout, recordings, tmp_path
):
    """pip chooses all else, as it does for a user. A library that needs NumPy 2 and does not say so shows here."""
    programs = environment(tmp_path / "my env", "numpy==1.26.4", checkout)
    convert = [programs / "epireel", "convert", recordings, "--out", tmp_path / "store", "--workers", "2"]
    if (first := subprocess.run(convert, capture_output=True, text=True)).returncode:
        mend = re.search(r"with: (.* -m pip install .*?)  ", first.stderr)
        assert mend, first.stderr
        run(*shlex.split(mend[1]))
        run(*convert)
    assert_aligned(run(programs / "python", "-c", READ, "store", REACT, cwd=tmp_path))
    assert run(programs / "python", "-c", "import numpy; print(numpy.__version__)") == "1.26.4\n"


def test_a_raw_store_reads_where_epireel_is_not_installed(store, tmp_path):
    converted(store.select(episodes=REACT), tmp_path / "raw", profile="raw")
    programs = environment(tmp_path / "env", "zarr", "pyarrow")
    assert_aligned(run(programs / "python", "-c", READ, "raw", REACT, cwd=tmp_path))


def test_make_demo_convert_and_replay_on_a_fresh_checkout(checkout, monkeypatch):
    for name in ("MAKEFLAGS", "ARGS", "VENV"):  # those of the make that runs the tests
        monkeypatch.delenv(name, raising=False)
    assert "2 episodes finished" in run("make", "demo", f"PYTHON={sys.executable}", cwd=checkout)
    # An editor follows a plain path, but not an import hook.
    (added,) = checkout.glob(".venv/lib/*/site-packages/*epireel*.pth")
    assert added.read_text().strip() == str(checkout)
    source = shutil.copytree(checkout / "demo/recordings/recordings_fail", checkout / "Ann's rollouts (2)")
    assert "2 converted" in run(
        "make", "convert", f"SRC={source}", "OUT=my store", "ARGS=--task 'pick it up'", cwd=checkout
    )
    with prefix_server() as server:
        run("make", "replay", "STORE=my store", f"URI={server.uri}", cwd=checkout)
    assert [request["task"] for request in server.requests] == ["pick it up"] * 10
