"""The folder of a report: which files in it are ours, and what its pages were made from."""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import msgspec

from epireel.display.listing import LISTING
from epireel.display.templating import assets
from epireel.schema.errors import UsageError

INDEX, EPISODES = "index.html", "episodes"
_MARKER, _STAMPS = "epireel-report.txt", "stamps.json"
_MARKER_TEXT = f"`epireel report` wrote this folder, and brings it up to date when run again. Open {INDEX}.\n"
_OF_RELEASE_1 = ("episode.js",)
_EPISODE_FILE = re.compile(r"\w+-[0-9a-f]+(\.[0-9a-f]+)?\.(html|mp4|jpg)")
_UNFINISHED = ".tmp"
_LEFT_BY_FILE_MANAGERS = (".DS_Store", "Thumbs.db", "desktop.ini")


def write_whole(path: Path, content: bytes) -> None:
    """A run that is cut off must leave no half of a file, which the next would keep."""
    unfinished = path.with_name(path.name + _UNFINISHED)
    unfinished.write_bytes(content)
    os.replace(unfinished, path)


def prepare(out: Path) -> set[str]:
    """Write the shared files. Gives the names of the episodes' files that an earlier report left."""
    if out.parts and re.fullmatch(r"[a-z][a-z0-9]+:", out.parts[0]):
        raise UsageError("A report is written to a folder on this machine. Give one as --out, and upload it then.")
    earlier = _earlier_report(out)
    out.mkdir(parents=True, exist_ok=True)
    (out / _MARKER).write_text(_MARKER_TEXT, "utf-8")  # first, so that a run that is cut off can be run again
    (out / EPISODES).mkdir(exist_ok=True)
    for name, content in assets().items():
        write_whole(out / name, content)
    return {path.name for path in earlier if path.parent.name == EPISODES and path.parent != out}


def read_stamps(out: Path) -> dict[str, str]:
    with suppress(FileNotFoundError, msgspec.DecodeError):
        return msgspec.json.decode((out / _STAMPS).read_bytes(), type=dict[str, str])
    return {}


def write_stamps(out: Path, stamps: dict[str, str]) -> None:
    write_whole(out / _STAMPS, msgspec.json.encode(stamps, order="sorted"))


def tidy(out: Path, kept: Collection[str]) -> None:
    """Delete every episode's file but these."""
    for name in os.listdir(out / EPISODES):
        if name not in kept and _EPISODE_FILE.fullmatch(name.removesuffix(_UNFINISHED)):
            (out / EPISODES / name).unlink()
    for name in _OF_RELEASE_1:
        (out / name).unlink(missing_ok=True)


def _earlier_report(out: Path) -> list[Path]:
    """Nothing is touched unless all in the folder is ours."""
    if out.exists() and not out.is_dir():
        raise UsageError(f"{out} is a file. Give a new or empty folder as --out.")
    folder, own_names = out / EPISODES, {_MARKER, _STAMPS, INDEX, LISTING, *assets(), *_OF_RELEASE_1}
    found = [path for path in out.glob("*") if path.name not in _LEFT_BY_FILE_MANAGERS]
    is_report = (out / _MARKER).is_file()
    if is_report and folder.is_dir() and not folder.is_symlink():
        found.remove(folder)
        found += [path for path in folder.iterdir() if path.name not in _LEFT_BY_FILE_MANAGERS]
    for path in sorted(found):
        name = path.name.removesuffix(_UNFINISHED)
        is_named_so = _EPISODE_FILE.fullmatch(name) if path.parent == folder else name in own_names
        if not (is_report and is_named_so and path.is_file() and not path.is_symlink()):
            raise UsageError(
                f"{out} holds {path.relative_to(out)}, which is no part of a report. Give a new or empty folder as "
                "--out, or one with only an earlier report."
            )
    return found
