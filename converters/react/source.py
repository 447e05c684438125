"""Finds React episodes from a task folder, or from anywhere inside one."""

import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from ...schema.errors import SourceError
from ..formats.paths import Folder, SourcePath
from ..writing.options import Options
from ..writing.spec import Candidate, EpisodeSpec, Recording
from .latency import Shift, resolve_shift
from .task_folder import TABLE, Entries, TaskFolder

_PARTS = ("videos", "depth", "meta")
_REQUIRED = ("view_left", "view_middle", "view_right", "tactile_left", "tactile_right")
_STREAM_FILE = re.compile(r"(view|tactile|wrist)_\w+\.mp4|depth_\w+\.mkv", re.ASCII)
_DATE = re.compile(r"\d{4}-\d\d-\d\d")


class SourceFinder:
    looks_for = "React: a task folder with videos/<date>/episode_*/ and meta/<date>/episode_*.parquet"
    suffixes: tuple[str, ...] = (".mp4", ".mkv", ".parquet")

    def __init__(self) -> None:
        self._tasks: dict[str, TaskFolder] = {}

    def find(self, folder: Folder) -> Iterable[Candidate | str]:
        place, above = folder.place, folder.place.parent
        keys: set[tuple[str, str]] = set()
        if place.name in _PARTS:
            task, keys = above, _in_part(folder)
        elif above.name in _PARTS:
            task, keys = above.parent, _in_date(folder)
        elif above.parent.name in _PARTS and not folder.partial and any(map(_STREAM_FILE.fullmatch, folder.files)):
            task, keys = above.parent.parent, {(above.name, place.name)}
        if not keys:
            task = place
            for part in [part for part in _PARTS if part in folder.folders]:
                if found := _in_part(folder.folders[part].listing()):
                    keys |= found
                    del folder.folders[part]
        for date, episode in sorted(keys):
            index = self._tasks.setdefault(str(task), TaskFolder(task))
            origin = str(task / "videos" / date / episode)
            yield Candidate(f"react/{task.name}/{date}/{episode}", origin, partial(_prepare, index, date, episode))


def _in_part(folder: Folder) -> set[tuple[str, str]]:
    dates = [place for name, place in folder.folders.items() if _DATE.match(name)]
    return {key for place in dates for key in _in_date(place.listing())}


def _in_date(folder: Folder) -> set[tuple[str, str]]:
    """A table without videos counts too, so that it is reported instead of passed over."""
    tables = [name.removesuffix(".parquet") for name in folder.files if name.endswith(".parquet")]
    names = [name for name in (*folder.folders, *tables) if name.startswith("episode_")]
    return {(folder.place.name, name) for name in names} if _DATE.match(folder.place.name) else set()


def _prepare(task: TaskFolder, date: str, episode: str, options: Options) -> Recording:
    videos = task.place / "videos" / date / episode
    listed = videos.listing().files | (task.place / "depth" / date / episode).listing().files
    files = {name: place for name, place in listed.items() if _STREAM_FILE.fullmatch(name)}
    for name in _REQUIRED:
        if f"{name}.mp4" not in files:
            raise SourceError(f"{videos / name}.mp4 is missing.")
    files[TABLE] = task.table(date, episode)
    entries, shift = task.entries(date, episode), resolve_shift(task, date, episode, options)
    return Recording(
        files=files,
        shaped_by={**entries.fingerprinted(), "shift": [shift.ours, shift.producers]},
        describe=partial(_describe, task.place, date, episode, entries, shift),
        ignored=tuple(name for name in listed if name not in files),
    )


def _describe(
    task: SourcePath, date: str, episode: str, entries: Entries, shift: Shift, paths: dict[str, Path]
) -> EpisodeSpec:
    from .describe import describe

    return describe(task, date, episode, entries, shift, paths)
