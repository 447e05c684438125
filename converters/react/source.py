"""Finds React episodes from a task folder, or from anywhere inside one."""

import operator
import re
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from epireel.converters.api import (
    Candidate,
    Folder,
    Option,
    Original,
    PlainEpisode,
    Recording,
    SharedFile,
    Source,
    SourceError,
)
from epireel.converters.react.describe import describe
from epireel.converters.react.latency import resolve_shift
from epireel.converters.react.task_folder import TABLE, TaskFolder

_PARTS = ("videos", "depth", "meta")
_REQUIRED = ("view_left", "view_middle", "view_right", "tactile_left", "tactile_right")
_STREAM_FILE = re.compile(r"(view|tactile|wrist)_\w+\.mp4|depth_\w+\.mkv", re.ASCII)
_DATE = re.compile(r"\d{4}-\d\d-\d\d")


def _parse_latency(value: Any) -> int | str:
    if value == "auto":
        return "auto"
    frames = int(value) if isinstance(value, str) and value.isdecimal() else value
    if isinstance(frames, bool) or not hasattr(frames, "__index__") or frames < 0:
        raise ValueError("it is neither auto nor a whole number of frames")
    return operator.index(frames)


class React(Source):
    """Hand-held tactile sensors with RGB-D cameras and tracked poses, as in `yxma/React` (CC-BY-4.0).

    It finds task folders with `videos/<date>/episode_*/` and `meta/<date>/episode_*.parquet`. Ids are
    `react/<task folder>/<date>/<episode>`. Row i of the table goes with frame i of each video. A video or an index
    entry of another length is refused.

    - Streams: three `view_*` and two `tactile_*`, and `wrist_*` and `depth_*` if they exist.
    - `state`: the left and right sensor pose, x y z qx qy qz qw. A pose with a zero quaternion is not valid. The up
      axis is never converted, and is part of the state space.
    - `action`, if the table has one: the next frame's absolute poses. It is valid where every `action_valid*` column
      says so.
    - Columns: all those of the table.
    - Segments: those of `segments.json`, or else the runs of 16 or more good rows. `splits.json` gives the held-out
      rows.
    - Bad rows: every key of `bad_frames.json` that has intervals, and `tactile_padding`.
    - Calibration: the set that names the episode's date, else the latest epoch up to that date, else the files in
      `calibration/` itself.
    - Side files: the task folder's JSON files, `calibration/` and the dataset's `tasks.json`.

    In recordings up to 2026-06-18, the tactile frames lag by 15. The published data is already corrected, and a
    second shift would misalign it. With a shift of L, row i has the tactile frames and the `tactile_*` and `force_*`
    columns of row i + L. The first L values go to the signal `tactile_before_shift`. `--tactile-latency auto` chooses:

    - 0 for recordings from 2026-06-27 on.
    - 0 for the old ones if `tasks.json`, two folders above the task folder, marks them as corrected, or if the last
      16 tactile rows repeat in every uncut episode.
    - 15 for an old one that has no such mark, and whose last tactile rows differ.

    In any other case it asks for a number. A shift of data that seems corrected needs `--force-latency`.

    Windows equal those of React's own loader, with three corrections. Every key of `bad_frames.json` counts, not just
    five. A tactile fault marks the rows that show it after the shift. The last rows, which repeat the final tactile
    frame, are bad.

    This source follows the producer's code, and is tested with generated recordings only.
    """

    looks_for = "a task folder with videos/<date>/episode_*/ and meta/<date>/episode_*.parquet"
    is_sampled_unasked = True
    options = (
        Option("tactile_latency", "auto", "How many frames touch lags.", parse=_parse_latency, metavar="auto|N"),
        Option("force_latency", False, "Shift even if the data seems to be corrected already."),
    )

    def __init__(self) -> None:
        self._tasks: dict[str, TaskFolder] = {}

    def find(self, folder: Folder) -> Iterable[Candidate | str]:
        location, above = folder.path, folder.path.parent
        keys: set[tuple[str, str]] = set()
        if location.name in _PARTS:
            task, keys = above, _in_part(folder)
        elif above.name in _PARTS:
            task, keys = above.parent, _in_date(folder)
        elif above.parent.name in _PARTS and not folder.partial and any(map(_STREAM_FILE.fullmatch, folder.files)):
            task, keys = above.parent.parent, {(above.name, location.name)}
        if not keys:
            task = location
            for part in [part for part in _PARTS if part in folder.folders]:
                if found := _in_part(folder.folders[part].listing()):
                    keys |= found
                    del folder.folders[part]
        for date, episode in sorted(keys):
            index = self._tasks.setdefault(str(task), TaskFolder(task))
            origin = task / "videos" / date / episode
            yield Candidate(f"{task.name}/{date}/{episode}", origin, partial(_prepare, index, date, episode))

    def read_plainly(self, original: Original, paths: dict[str, Path]) -> PlainEpisode:
        from epireel.converters.react import reference

        return reference.read(original, paths)

    def shared_files(self, originals: list[Original]) -> list[SharedFile]:
        from epireel.converters.react import reference

        return reference.shared_files(originals)

    def write_samples(self, folder: Path, seconds: float, size: tuple[int, int]) -> None:
        from epireel.converters.react import sample

        sample.write_samples(folder, seconds, size)


def _in_part(folder: Folder) -> set[tuple[str, str]]:
    dates = [location for name, location in folder.folders.items() if _DATE.match(name)]
    return {key for location in dates for key in _in_date(location.listing())}


def _in_date(folder: Folder) -> set[tuple[str, str]]:
    """A table without videos counts too, so that it is reported instead of ignored."""
    tables = [name.removesuffix(".parquet") for name in folder.files if name.endswith(".parquet")]
    names = [name for name in (*folder.folders, *tables) if name.startswith("episode_")]
    return {(folder.path.name, name) for name in names} if _DATE.match(folder.path.name) else set()


def _prepare(task: TaskFolder, date: str, episode: str, options: Mapping[str, Any]) -> Recording:
    videos = task.path / "videos" / date / episode
    listed = videos.listing().files | (task.path / "depth" / date / episode).listing().files
    files = {name: location for name, location in listed.items() if _STREAM_FILE.fullmatch(name)}
    for name in _REQUIRED:
        if f"{name}.mp4" not in files:
            raise SourceError(f"{videos / name}.mp4 is missing.")
    files[TABLE] = task.table(date, episode)
    entries, shift = task.entries(date, episode), resolve_shift(task, date, episode, options)
    return Recording(
        files=files,
        side_files=task.once("side files", task.side_files),
        shaped_by={**entries.fingerprinted(), "shift": [shift.ours, shift.producers]},
        describe=partial(describe, task.path, date, episode, entries, shift),
        ignored=tuple(name for name in listed if name not in files),
        source_folder=f"{task.path.name}/{date}",
        formerly=_with_exact_names(task, date, episode, options) if task.has_other_case else None,
    )


def _with_exact_names(task: TaskFolder, date: str, episode: str, options: Mapping[str, Any]) -> Recording | None:
    """Without the index files whose names are in another letter case. Stored fingerprints may have been made so."""
    try:
        return _prepare(task.once("exact names", lambda: TaskFolder(task.path, any_case=False)), date, episode, options)
    except SourceError:
        return None
