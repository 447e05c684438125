"""Finds karma episodes, and leaves their look-alikes alone."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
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
    Source,
    SourceError,
    SourcePath,
    limits,
)
from epireel.converters.karma.describe import describe
from epireel.converters.karma.layout import META, TIMES_SUFFIX, VIDEO_SUFFIX, camera_of

_OWN = (".mcap", VIDEO_SUFFIX, TIMES_SUFFIX, META)
_NODE_FILE = re.compile(r".*(left|right|leader|gello|policy|yam).*\.mcap")
_XDOF_FILE = re.compile(r"write_complete\.flag|camera_\w+-timestamp\.npy|\w+-joint_pos\.npy|.*_frame_mappings\.json")


class Karma(Source):
    looks_for = f"episode_* folders with *.mcap and *{VIDEO_SUFFIX}"
    is_sampled_unasked = True
    options = (
        Option(
            "align", "time", "Pair cameras with rows by their times, or by frame number.", choices=("time", "index")
        ),
        Option("salvage", False, "Convert what a crashed recorder left."),
    )

    def find(self, folder: Folder) -> Iterable[Candidate]:
        files = {name: file for name, file in folder.files.items() if name.endswith(_OWN)}
        if folder.partial or not files:
            return
        videos = {name: camera[0] for name in folder.files if (camera := camera_of(name))}
        later = {name: folder.files[name] for name, node in videos.items() if node + TIMES_SUFFIX in files}
        later |= [(META, file) for name, file in folder.files.items() if name.lower() == META]
        used = (later | files).values()
        others = tuple(name for name, path in (folder.files | folder.folders).items() if path not in used)
        if _is_episode(folder.path.name, later | files, others):
            name = f"{folder.path.parent.name}/{folder.path.name}"
            yield Candidate(name, folder.path, partial(_prepare, folder.path, later | files, files, others))

    def read_plainly(self, original: Original, paths: dict[str, Path]) -> PlainEpisode:
        from epireel.converters.karma import reference

        return reference.read(original, paths)

    def write_samples(self, folder: Path, seconds: float, size: tuple[int, int]) -> None:
        from epireel.converters.karma import sample

        sample.write_samples(folder, seconds, size)


def _is_episode(folder: str, files: dict[str, SourcePath], others: tuple[str, ...]) -> bool:
    if folder.endswith(".npy.mp4") or (any(map(_XDOF_FILE.fullmatch, others)) and _lacks_times(files)):
        return False
    if not folder.startswith("episode_"):
        return META in files and any(map(camera_of, files))
    # MCAP files alone may be anyone's. With metadata.yaml they are a ROS 2 bag.
    has_nodes = "metadata.yaml" not in others and any(map(_NODE_FILE.fullmatch, files))
    return has_nodes or not all(name.endswith(".mcap") for name in files)


def _lacks_times(files: dict[str, SourcePath]) -> bool:
    cameras = [camera[0] for name in files if (camera := camera_of(name))]
    return not cameras or any(camera + TIMES_SUFFIX not in files for camera in cameras)


def _prepare(
    folder: SourcePath,
    files: dict[str, SourcePath],
    first_read: dict[str, SourcePath],
    others: tuple[str, ...],
    options: Mapping[str, Any],
) -> Recording:
    """`first_read` are the files that 1.0.0 read: no stereo pair, and no name in another letter case."""
    nodes = {camera[0] for name in files if (camera := camera_of(name))}
    for name, file in files.items():  # before they are fetched and hashed
        most = limits.JSON_BYTES if name == META else limits.TIMES_BYTES if name.endswith(TIMES_SUFFIX) else None
        may_go_unread = options["salvage"] if name == META else name.removesuffix(TIMES_SUFFIX) not in nodes
        if most and not may_go_unread and file.status().size > most:
            raise SourceError(f"{file} is over the limit of {most >> 20} MiB for such a file.")
    recording = Recording(
        files=files,
        side_files={name: file for name, file in files.items() if not name.endswith((".mcap", ".mp4"))},
        shaped_by={"align": options["align"]},
        describe=partial(describe, folder, options),
        may_be_growing=_lacks_times(files),
        ignored=others,
    )
    return recording if files == first_read else replace(recording, formerly=replace(recording, files=first_read))
