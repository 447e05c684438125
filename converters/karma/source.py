"""Finds karma episodes, and tells them from their look-alikes."""

import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from ...schema.errors import SourceError
from ..formats.paths import Folder, SourcePath
from ..writing.options import Options
from ..writing.spec import Candidate, EpisodeSpec, Recording

META = "session_meta.json"
VIDEO_SUFFIX = "-images-rgb.mp4"
TIMES_SUFFIX = "-rgb-timestamp.npy"
_OWN = (".mcap", VIDEO_SUFFIX, TIMES_SUFFIX, META)


class SourceFinder:
    looks_for = f"karma: episode_* folders with *.mcap and *{VIDEO_SUFFIX}"
    suffixes: tuple[str, ...] = (".mcap", ".mp4", ".npy")

    def find(self, folder: Folder) -> Iterable[Candidate | str]:
        place = folder.place
        if _is_lerobot(folder):
            folder.folders.clear()
            raise SourceError(
                f"{place} is a LeRobot dataset, as later karma (`openpi-control record`) writes. That is a different "
                "format, with gripper 0 = open, and epireel does not convert it."
            )
        own = {name: file for name, file in folder.files.items() if name.endswith(_OWN)}
        has_video = any(name.endswith(VIDEO_SUFFIX) for name in own)
        is_named = place.name.startswith("episode_")
        if not folder.partial and ((is_named and own) or (has_video and META in own)):
            others = tuple(name for name in (*folder.files, *folder.folders) if name not in own)
            yield Candidate(
                f"karma/{place.parent.name}/{place.name}", str(place), partial(_prepare, place, own, others)
            )


def _is_lerobot(folder: Folder) -> bool:
    if not {"meta", "data"} <= folder.folders.keys():
        return False
    return b"codebase_version" in ((folder.folders["meta"] / "info.json").read() or b"")


def _prepare(place: SourcePath, files: dict[str, SourcePath], others: tuple[str, ...], options: Options) -> Recording:
    cameras = [name.removesuffix(VIDEO_SUFFIX) for name in files if name.endswith(VIDEO_SUFFIX)]
    lacks_times = not cameras or any(camera + TIMES_SUFFIX not in files for camera in cameras)
    has_xdof_files = any(re.fullmatch(r"write_complete\.flag|camera_\w+-timestamp\.npy", name) for name in others)
    if place.name.endswith(".npy.mp4") or (has_xdof_files and lacks_times):
        raise SourceError(f"{place} has the XDOF layout, which only looks like karma's. epireel does not convert it.")
    return Recording(
        files=files,
        shaped_by={"align": options.align},
        describe=partial(_describe, place, options),
        may_be_growing=lacks_times,
        ignored=others,
    )


def _describe(place: SourcePath, options: Options, paths: dict[str, Path]) -> EpisodeSpec:
    from .describe import describe

    return describe(place, options, paths)
