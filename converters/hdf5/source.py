"""Finds HDF5 files, and the groups in them that are episodes."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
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
    SourcePath,
    hdf5,
    limits,
    remembered,
    require_file,
    strict_json,
)
from epireel.converters.hdf5 import droid, layouts
from epireel.converters.hdf5.describe import FILE, HELD_OUT_MASKS, PART, describe

_SUFFIX = re.compile(r"\.(hdf5|h5|hdf)$", re.IGNORECASE)
_WORDS = "demo|demonstration|episode|ep|traj|trajectory|rollout"
_EPISODE_GROUP = re.compile(rf"({_WORDS})[_-]?\d+", re.IGNORECASE)
_REPEATING_STEM = re.compile(rf"({_WORDS})?[_-]?\d*", re.IGNORECASE)
_OF_KERAS = ("keras_version", "layer_names", "model_weights", "vars")
_SIGNATURE = b"\x89HDF"
_MOST_NAMED = 5


class Hdf5(Source):
    """HDF5 files: those of ALOHA, robomimic, robosuite, LIBERO, Isaac Lab and DROID, and any other layout.

    It finds the `*.hdf5`, `*.h5` and `*.hdf` files that no other source takes. Numbered groups such as `/data/demo_3`
    or `/traj_3` are an episode each, with the id `hdf5/<file stem>/<group>`. Any other file is one episode,
    `hdf5/<file stem>`. A stem that every dataset has, such as `episode_0` or `trajectory`, gets its folder in front.

    - ALOHA: the state is `observations/qpos`, and the action `action`. Its JPEGs have red and blue swapped, so a chunk
      looks wrong in a video player, and right in epireel. The files have no clock: give `--recorded-fps`, usually 50.
    - robomimic, robosuite, LIBERO and Isaac Lab: the action is `actions`. The state is the end effector's pose and the
      gripper from `obs/`, or else `obs/joint_pos`, or else the simulator's `states`. The rate is `control_freq`, or
      follows from Isaac Lab's `sim_args`. The task is the language instruction. The demonstrations in `/mask/valid` or
      `/mask/test` are held out. Pictures stay as they are, even upside down. Those in `next_obs` are left out.
    - DROID: the state and the action are 7 joint positions and the gripper's. A row with `skip_action` has no valid
      action. The videos in `recordings/MP4` are copied as `wrist`, `ext1` and `ext2`, and frame i goes with row i. Its
      JSON files are side files. SVO files and `trajectory_im128.h5` are not read.
    - Any other layout: the rows have the length of the pictures, or else of most arrays. A dataset is the state or the
      action only if it alone is named like one. Give the rest its meaning with a mapping. JPEGs are taken as RGB.
      If the actions are one fewer than the rows, as in ManiSkill, the arrays of that length have NaN in the last row.

    The record's `decisions` say which datasets were taken. In every layout:

    - Streams: 8-bit colour or grey pixels, 16-bit pixels, and a JPEG or PNG for each row. Float depth is taken as
      metres, or as millimetres if most of it is over 65, and is rounded to millimetres.
    - Columns: the other datasets with a text or up to 4,096 numbers for each row, named by their paths. Those of a
      float64 state or action stay too.
    - A dataset of another length is in `source_metadata["constants"]` if it is small and has no clock beside it,
      and else a signal. The rest is listed in the record's `not_kept`. Links to other files are not followed.
    - The clock is a dataset such as `timestamp` or `time_ms`, if its name or its values show the unit. Else the rate is
      an attribute such as `fps`. The attributes `language_instruction` or `task`, and `success`, are the labels.

    A row is marked bad for these reasons:

    - `<stream>_lost`: its JPEG is empty or broken, or its video has ended. The row shows the nearest good frame.
    - `doubtful_pairing:<stream>`: a DROID video's length is more than one frame off.
    - `state_not_finite`: a value is NaN or infinite.

    JPEGs and PNGs do not say their order of channels. If red and blue look swapped, give `--jpeg-channels`.
    """

    looks_for = "*.hdf5 and *.h5 files with arrays of rows"
    is_fallback = True
    options = (
        Option(
            "jpeg_channels",
            "usual",
            "bgr if RGB arrays were given to OpenCV's encoder. The usual is bgr for ALOHA's layout, and else rgb.",
            choices=("usual", "rgb", "bgr"),
        ),
    )

    def find(self, folder: Folder) -> Iterable[Candidate | str]:
        for name in sorted(filter(_SUFFIX.search, folder.files), key=_by_number):
            if not (droid.is_derived(name) and droid.TRAJECTORY in folder.files):
                yield from _episodes(folder.files[name], folder)

    def read_plainly(self, original: Original, paths: dict[str, Path]) -> PlainEpisode:
        from epireel.converters.hdf5 import reference

        return reference.read(original, paths)

    def shared_files(self, originals: list[Original]) -> list[SharedFile]:
        files = {str(each.origin): each.origin for each in originals if each.recording.parts}
        return list(map(SharedFile, files.values()))

    def write_samples(self, folder: Path, seconds: float, size: tuple[int, int]) -> None:
        from epireel.converters.hdf5 import sample

        sample.write_samples(folder, seconds, size)


def _by_number(name: str) -> list[Any]:
    """So that `demo_2` comes before `demo_10`."""
    return [(len(part), part) if place % 2 else part for place, part in enumerate(re.split(r"(\d+)", name))]


def _episodes(file: SourcePath, folder: Folder) -> Iterator[Candidate | str]:
    stem = _SUFFIX.sub("", file.name)
    name = f"{folder.path.name}/{stem}".lstrip("/") if _REPEATING_STEM.fullmatch(stem) else stem
    try:
        with hdf5.opened(file) as content:
            groups, others = _episode_groups(content)
            is_droid = hdf5.group(content, droid.ROBOT_STATE) is not None and file.name == droid.TRAJECTORY
            is_episode = groups is None and (folder.partial or name != stem or _has_rows(content, file))
    except SourceError as error:
        if name != stem or _has_signature(file):
            yield Candidate(name, file, partial(_refuse, str(error)))
        return
    if is_episode:
        if is_droid:
            folder.folders.pop(droid.RECORDINGS, None)
        yield Candidate(name, file, partial(_prepare_file, file, is_droid))
    for group in groups or ():
        yield Candidate(f"{stem}/{group.rpartition('/')[2]}", file, partial(_prepare_group, file, group))
    if groups == []:
        yield f"{file} holds no demonstration."
    elif others:
        more = f" and {len(others) - _MOST_NAMED} more" if len(others) > _MOST_NAMED else ""
        yield f"Of {file}, these are in no episode, and are not converted: {', '.join(others[:_MOST_NAMED])}{more}."


def _episode_groups(content: Any) -> tuple[list[str] | None, list[str]]:
    """Their paths, or None if the file is not made of them, and the paths of its other members."""
    for above in ("data/", ""):
        if (parent := hdf5.group(content, above)) is None:
            continue
        names = list(map(strict_json, parent))
        is_declared = bool(above) and "env_args" in parent.attrs  # robomimic then takes any name
        numbered = sorted((name for name in names if is_declared or _EPISODE_GROUP.fullmatch(name)), key=_by_number)
        # Only the first is opened, since on a server each would cost a request.
        if (is_declared and not names) or (numbered and hdf5.dataset(parent, numbered[0]) is None):
            paths = [above + name for name in numbered]
            members = {*map(strict_json, content), *(above + name for name in names)}
            return paths, sorted(members - {*paths, above.rstrip("/"), "mask"})
    return None, []


def _has_rows(content: Any, file: SourcePath) -> bool:
    """A network's weights are often saved in HDF5 too."""
    if hdf5.member(content, layouts.QPOS) is not None:
        return True
    if not {*content, *content.attrs}.isdisjoint(_OF_KERAS):
        return False
    return any(each is not None and (each.shape or (0,))[0] > 1 for _, each in hdf5.walk(content, file))


def _has_signature(file: SourcePath) -> bool:
    with suppress(SourceError, OSError):
        require_file(file)
        with file.open() as opened:
            return bool(opened.read(min(len(_SIGNATURE), file.status().size)) == _SIGNATURE)
    return False


def _refuse(cause: str, options: Mapping[str, Any]) -> Recording:
    raise SourceError(cause)


def _prepare_file(file: SourcePath, is_droid: bool, options: Mapping[str, Any]) -> Recording:
    beside, ignored = droid.files_beside(file) if is_droid else ({}, [])
    return Recording(
        files={FILE: file, **beside},
        side_files={name: each for name, each in beside.items() if name.endswith(".json")},
        ignored=tuple(ignored),
        **_described(options),
    )


def _prepare_group(file: SourcePath, group: str, options: Mapping[str, Any]) -> Recording:
    return Recording(parts={PART: hdf5.group_part(file, group, partial(_masks_of, file))}, **_described(options))


def _described(options: Mapping[str, Any]) -> dict[str, Any]:
    channels = options["jpeg_channels"]
    return {"describe": partial(describe, channels), "shaped_by": {} if channels == "usual" else {"channels": channels}}


def _masks_of(file: SourcePath, content: Any, group: str) -> dict[str, Any]:
    """The masks that list a demonstration, and whether the file has one that is held out."""
    masks = remembered("hdf5 masks", file.version, partial(_read_masks, file, content))
    has_split = any(mask in HELD_OUT_MASKS for mask in masks)
    return {
        "masks": [mask for mask, names in masks.items() if group.rpartition("/")[2] in names],
        "has_split": has_split,
    }


def _read_masks(file: SourcePath, content: Any) -> dict[str, set[str]]:
    masks = defaultdict[str, set[str]](set)
    if (top := hdf5.group(content, "mask")) is not None:
        for name, dataset in hdf5.contents(top, file).datasets.items():
            if (
                dataset.ndim != 1
                or dataset.nbytes > limits.JSON_BYTES
                or (dataset.size and dataset.dtype.kind not in "SO")
            ):
                raise SourceError(f"mask/{name} of {file} is {dataset.dtype} {dataset.shape}, not a list of names.")
            masks[name].update(map(str, strict_json(hdf5.read(dataset, f"mask/{name} of {file}"))))
    return masks
