"""Finds karma episodes. XDOF episodes and ROS 2 bags look similar, and are not claimed."""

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
    Source,
    SourceError,
    SourcePath,
    limits,
)
from epireel.converters.karma.cameras import TIMES_SUFFIX, VIDEO_SUFFIX, camera_of
from epireel.converters.karma.describe import META, describe

_ENDINGS = (".mcap", VIDEO_SUFFIX, TIMES_SUFFIX, META)
_NODE_FILE = re.compile(r".*(left|right|leader|gello|policy|yam).*\.mcap")
_XDOF_FILE = re.compile(r"write_complete\.flag|camera_\w+-timestamp\.npy|\w+-joint_pos\.npy|.*_frame_mappings\.json")


class Karma(Source):
    """Rollouts of two YAM arms from the karma recorder, as MCAP and MP4 files.

    It finds folders with MCAP files and `<camera>-images-rgb.mp4` that are named `episode_*` or have a
    `session_meta.json`. Ids are `karma/<date>/<episode folder>`. An episode has a row for each timestamp of
    `camera_top`, or of another camera if that one is absent.

    - Streams: `camera_top`, `camera_left`, `camera_right`, and any other camera by its name. A stereo pair
      (`<camera>-images-rgb-left_rgb.mp4` and `-right_rgb.mp4`) becomes `<camera>_left` and `<camera>_right`. A row
      shows the frame nearest in time, or with `--align index` the frame of the same number.
    - `state`: each arm's nearest message, left then right: 6 joints in radians and the gripper (0 closed, 1 open). A
      missing arm or gripper is 0.0 and not valid.
    - `action`: each arm's last command, for up to 1 s. After that it is not valid. The policy also publishes while
      the arms are paused, so a command was not always executed.
    - Signals: the arm, command, `chunk` and `record` topics at their own rates, `<camera>_timestamps`, and for a
      video with dropped frames `<camera>_frame_times`. Other topics and files are listed in the record's `not_kept`.
    - Task: `instruction` or `prompt` of the metadata. There is no outcome.
    - Side files: `session_meta.json` and the timestamp files.

    A row is marked bad for these reasons:

    - `<side>_arm_gap`: the nearest arm message is over 50 ms away.
    - `state_not_finite`: a state value is NaN or infinite.
    - `<camera>_gap`: the frame was dropped, or is over two frame periods away.
    - `<camera>_order`: timestamps are so far out of order that the frame is unknown.
    - `<camera>_ended`: with `--align index`, the row is past the last frame.
    - `<camera>_damaged`: the frame depends on a lost packet.
    - `doubtful_pairing:<camera>`: the picture may belong to another row. Frames and timestamps differ in number by
      over two, a clock stepped back, or times were estimated. If the pictures fit, use `epireel label --dismiss`.

    An episode from a killed recorder is refused. `--salvage` converts the whole MCAP chunks and the readable start of
    each video, and estimates missing timestamps from the frame rate. Protobuf or CDR messages, commands without a
    gripper, and an MP4 without its `moov` box are always refused.

    Later versions of karma record LeRobot datasets. There 0 is an open gripper, so they get another state space.

    This source follows the recorder's code, and is tested with generated recordings only.
    """

    looks_for = f"episode_* folders with *.mcap and *{VIDEO_SUFFIX}"
    is_sampled_unasked = True
    options = (
        Option(
            "align", "time", "Pair cameras with rows by their times, or by frame number.", choices=("time", "index")
        ),
        Option("salvage", False, "Convert what a crashed recorder left."),
    )

    def find(self, folder: Folder) -> Iterable[Candidate]:
        files = {name: file for name, file in folder.files.items() if name.endswith(_ENDINGS)}
        if folder.partial or not files:
            return
        # The videos of a stereo pair have other endings, and the metadata may be in another letter case.
        nodes = {name: camera[0] for name in folder.files if (camera := camera_of(name))}
        videos = {name: folder.files[name] for name, node in nodes.items() if node + TIMES_SUFFIX in files}
        meta = {name.lower(): file for name, file in folder.files.items() if name.lower() == META}
        files = videos | meta | files
        others = tuple(name for name, path in (folder.files | folder.folders).items() if path not in files.values())
        if _is_episode(folder.path.name, files, others):
            name = f"{folder.path.parent.name}/{folder.path.name}"
            yield Candidate(name, folder.path, partial(_prepare, folder.path, files, others))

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
    folder: SourcePath, files: dict[str, SourcePath], others: tuple[str, ...], options: Mapping[str, Any]
) -> Recording:
    # Sizes are checked before the files are fetched and hashed. Files that need not be read have no limit.
    nodes = {camera[0] for name in files if (camera := camera_of(name))}
    size_limits = {node + TIMES_SUFFIX: limits.TIMES_BYTES for node in nodes}
    if not options["salvage"]:
        size_limits[META] = limits.JSON_BYTES
    for name, file in files.items():
        if name in size_limits and file.status().size > size_limits[name]:
            raise SourceError(f"{file} is over the limit of {size_limits[name] >> 20} MiB for such a file.")
    return Recording(
        files=files,
        side_files={name: file for name, file in files.items() if not name.endswith((".mcap", ".mp4"))},
        shaped_by={"align": options["align"]},
        describe=partial(describe, folder, options),
        may_be_growing=_lacks_times(files),
        ignored=others,
    )
