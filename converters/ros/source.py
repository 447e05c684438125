"""Finds bags: folders with `metadata.yaml`, and lone files. The MCAP files of karma and XDOF are not claimed."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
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
from epireel.converters.ros.listing import SQLITE_START, WRITE_AHEAD_LOG, Listing, natural

_METADATA = "metadata.yaml"
_ROS2_ENDING = r"\.(?:db3|mcap)(?:\.zstd)?"
_FILE = re.compile(rf"(.+?)(\.bag(?:\.active)?|{_ROS2_ENDING})", re.IGNORECASE | re.DOTALL)
_PART = re.compile(r"(.*)(\d{4}(?:-\d\d){5})_(\d{1,9})\.bag(?:\.active)?")
# karma and XDOF record an MCAP file for each node, beside these. A damaged folder may have only the MCAP files left.
_BESIDE_NODES = re.compile(
    r"(?i)session_meta\.json|.*-images-rgb.*\.mp4|.*-timestamp\.npy|write_complete\.flag|\w+-joint_pos\.npy"
    r"|.*_frame_mappings\.json"
)
_LIKE_A_NODE = re.compile(r".*(left|right|leader|gello|policy|yam).*\.mcap")
_NODE = re.compile(r"((yam_|leader_|gello_)*(left|right)|\w+_policy)\.mcap")
_HEAD_BYTES = 1 << 16


class Ros(Source):
    """ROS 1 and 2 bags, and other MCAP files, such as Foxglove's with protobuf or JSON messages. No ROS is needed.

    It finds `.bag`, `.db3` and `.mcap` files, also compressed ones. A folder with `metadata.yaml` is one bag, however
    many files it has. So are the files `<folder>_0`, `<folder>_1` and so on without it, and those of `rosbag record
    --split` that end in a date and a number. Any other file is a bag of its own.
    Ids are `ros/<bag>`. A bag is one episode, unless a mapping cuts it.

    - Rows: the times of the first camera by name, passing over depth and a camera that is silent for long. With no
      camera, those of the state, or of the busiest topic. `--rows-from` names another.
    - Times: the headers' stamps, if those of all measurements agree with the log's times up to one offset, within
      0.25 s. Otherwise the log's. The record's `decisions` say which.
    - Streams: `Image`, `CompressedImage`, `RawImage`, `CompressedVideo` and `FFMPEGPacket` topics. A row shows the
      nearest frame. JPEG, PNG, H.264 and HEVC are copied, and pixels are stored without loss. Depth is in millimetres.
      Where a picture lacks some of a message's bits, as with float depth and YUV, the streams `<stream>_bits0` and
      so on have all of them.
    - Signals: every other topic, and `<stream>_timestamps`. Values that have names, as in a `JointState`, are in the
      order of the sorted names, with null for a joint that a message lacks. `name` has that order too, and
      `name_as_sent` the message's own.
    - `state`: if there is one `JointState` topic, each joint's nearest position. The action needs a mapping.
    - Calibration: `CameraInfo` topics and `/tf_static`.
    - Not kept, and listed: point clouds, maps, other large messages, other video codecs, and types whose definition is
      neither in the bag nor a standard one.
    - Side files: `metadata.yaml`.

    A row is marked bad for these reasons:

    - `<stream>_gap`, `state_gap`: the nearest frame or position is over two of its periods away, and over 50 ms.
    - `<stream>_lost`: the picture is empty or broken, is of another size, or comes before the first keyframe.
    - `<stream>_damaged`: the frame depends on a lost packet.
    - `doubtful_pairing:<stream>`: the video goes on without a keyframe after a hole in which one may have been lost.
    - `state_not_finite`: a position is NaN or infinite.
    - `step_back`: the log's clock stepped back, so two moments have this time.

    A bag that is cut off, is damaged or lacks a file is refused. `--salvage` converts each file up to its first damage.
    """

    looks_for = "ROS 1 and 2 bags, and other MCAP files: *.bag, *.db3 and *.mcap"
    options = (
        Option("salvage", False, "Convert what a crashed recorder left."),
        Option("rows_from", "", "The topic whose times make the rows, in place of the first camera.", metavar="TOPIC"),
    )

    def __init__(self) -> None:
        self._surroundings = cache(_surroundings)  # since SRC may name each of a folder's files

    def find(self, folder: Folder) -> Iterable[Candidate]:
        files = {name: file for name, file in folder.files.items() if _FILE.fullmatch(name)}
        if not files:
            return
        beside, is_of_nodes, stems = (
            self._surroundings(folder.path, str(folder.path)) if folder.partial else _facts(folder)
        )
        beside = replace(beside, files=beside.files | files)
        if is_of_nodes:
            files = {name: file for name, file in files.items() if not name.endswith(".mcap")}
        if files and not folder.partial and (found := _split_bag(folder, files)):
            names, listing = found
            files = {name: file for name, file in files.items() if name not in names}
            yield Candidate(folder.path.name, folder.path, partial(_prepare, folder, names, listing))
        for names in _ros1_parts(files):
            first, *_ = [files.pop(name) for name in names]
            yield Candidate(
                names[0].removesuffix(".bag"), first, partial(_prepare, beside, names, Listing(str(first), ()))
            )
        for name, file in files.items():
            if (match := _FILE.fullmatch(name)) and not _is_another_database(file):
                own = match[1] if stems[match[1]] < 2 else name  # as where a bag lies beside its conversion to MCAP
                yield Candidate(own, file, partial(_prepare, beside, [name], Listing(str(file), ())))

    def read_plainly(self, original: Original, paths: dict[str, Path]) -> PlainEpisode | None:
        from epireel.converters.ros import reference

        # The libraries that are the independent readers take only whole files.
        return None if "salvage" in original.record["decisions"] else reference.read(original, paths)

    def write_samples(self, folder: Path, seconds: float, size: tuple[int, int]) -> None:
        from epireel.converters.ros import sample

        sample.write_samples(folder, seconds, size)


def _surroundings(path: SourcePath, url: str) -> tuple[Folder, bool, Counter[str]]:
    """Where SRC names one file, what is beside it still tells whose it is. Paths compare without their `url`."""
    with suppress(SourceError):
        return _facts(path.listing())
    return _facts(Folder(path, {}, {}))


def _facts(folder: Folder) -> tuple[Folder, bool, Counter[str]]:
    """The folder, whether its MCAP files are another recorder's, and how many bags have each name."""
    return folder, _is_of_nodes(folder), Counter(match[1] for name in folder.files if (match := _FILE.fullmatch(name)))


def _is_of_nodes(folder: Folder) -> bool:
    if any(map(_BESIDE_NODES.fullmatch, folder.files)) or folder.path.name.endswith(".npy.mp4"):
        return True
    if _METADATA in folder.files:
        return False
    if folder.path.name.startswith("episode_"):
        return any(map(_LIKE_A_NODE.fullmatch, folder.files))
    return any(b"\4\0\0\0ros" not in _head(file)[:25] for name, file in folder.files.items() if _NODE.fullmatch(name))


def _is_another_database(file: SourcePath) -> bool:
    head = _head(file) if file.name.lower().endswith(".db3") else b""
    return head.startswith(SQLITE_START) and b"serialization_format" not in head


def _head(file: SourcePath) -> bytes:
    with suppress(OSError, SourceError):  # converting it will say what is wrong
        if file.status().size:  # a pipe has none, and would never open
            with file.open() as opened:
                return bytes(opened.read(_HEAD_BYTES))
    return b""


def _ros1_parts(files: Iterable[str]) -> list[list[str]]:
    """The files of each bag that `rosbag record --split` has named. Without a date, they could be bags of their own."""
    runs: list[list[str]] = []
    before = None
    for prefix, _, number, name in sorted((m[1], m[2], int(m[3]), m[0]) for m in map(_PART.fullmatch, files) if m):
        runs += [] if before == (prefix, number - 1) else [[]]
        runs[-1].append(name)
        before = prefix, number
    return [names for names in runs if len(names) > 1]


def _split_bag(folder: Folder, files: dict[str, SourcePath]) -> tuple[list[str], Listing] | None:
    """The names of its files, if the folder is a ROS 2 bag."""
    where, ours = str(folder.path), [name for name in files if re.search(f"{_ROS2_ENDING}$", name)]
    ours.sort(key=lambda name: natural(name)[0])
    if not ours:
        return None
    if _METADATA not in folder.files:
        pattern = re.escape(folder.path.name) + r"_{}" + _ROS2_ENDING
        names = [name for name in ours if re.fullmatch(pattern.replace("_{}", r"_[0-9]+"), name)]
        if not names or not all(re.fullmatch(pattern.replace("_{}", f"_{n}"), name) for n, name in enumerate(names)):
            return None
        note = f"It has no {_METADATA}, so its recorder may have been killed. Its files are known by their names."
        return names, Listing(where, (), notes=(note,))
    try:
        if (about := _read_metadata(folder.files[_METADATA])) is None:
            return None
    except ValueError as error:
        return ours, Listing(where, (), (f"{folder.files[_METADATA]} cannot be read: {error}.",))
    listed = list(dict.fromkeys(re.split(r"[/\\]", path)[-1] for path in about["relative_file_paths"]))
    # People unpack a compressed file in place, and leave the metadata as it is.
    present = {
        name: next((each for each in (name, name.removesuffix(".zstd")) if each in files), "") for name in listed
    }
    missing = [name for name, found in present.items() if not found]
    faults = (f"{where} lacks {', '.join(missing)}, which its {_METADATA} lists.",) if missing else ()
    custom = about.get("custom_data")
    custom = (
        {str(k): v for k, v in custom.items() if isinstance(v, str | int | float)} if isinstance(custom, dict) else None
    )
    return list(dict.fromkeys(filter(None, present.values()))) or ours, Listing(where, (), faults, custom_data=custom)


def _read_metadata(file: SourcePath) -> dict[str, Any] | None:
    """None for a file of that name that is not a bag's. Raises ValueError."""
    import yaml

    if not 0 < file.status().size <= limits.BAG_METADATA_BYTES:
        raise ValueError(f"it is empty, or over the limit of {limits.BAG_METADATA_BYTES >> 20} MiB")
    if b"rosbag2_bagfile" not in (data := file.read() or b"").replace(b"\0", b""):
        return None
    loader, depth = getattr(yaml, "CBaseLoader", yaml.BaseLoader), 0  # it makes only texts, lists and mappings
    try:
        for event in yaml.parse(data, loader):  # the fast loader would overflow its stack
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > limits.JSON_DEPTH:
                raise ValueError(f"it nests deeper than the limit of {limits.JSON_DEPTH} levels")
        content = yaml.load(data, loader)
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())[:200]) from None
    about = content.get("rosbag2_bagfile_information") if isinstance(content, dict) else None
    if not isinstance(about, dict):
        raise ValueError("it has no rosbag2_bagfile_information")
    paths = about.get("relative_file_paths")
    if not paths or not isinstance(paths, list) or not all(isinstance(path, str) for path in paths):
        raise ValueError("it lists no relative_file_paths")
    return about


def _prepare(folder: Folder, names: list[str], listing: Listing, options: Mapping[str, Any]) -> Recording:
    """Files are known by their numbers, so that a bag may be renamed."""
    from epireel.converters.ros.describe import describe

    files, keys, rows_from = {}, [], options["rows_from"]
    for number, name in enumerate(names):
        match = _FILE.fullmatch(name)
        assert match
        keys.append(key := f"{number}{match[2].lower().removesuffix('.active')}")
        files[key] = folder.files[name]
        if (log := folder.files.get(name + WRITE_AHEAD_LOG)) and log.status().size:
            files[key + WRITE_AHEAD_LOG] = log
    is_folder = listing.where == str(folder.path)
    side_files = {_METADATA: folder.files[_METADATA]} if is_folder and _METADATA in folder.files else {}
    return Recording(
        files=files | side_files,
        side_files=side_files,
        describe=partial(describe, replace(listing, files=tuple(keys), rows_from=rows_from), options["salvage"]),
        shaped_by={"rows_from": rows_from} if rows_from else {},
        may_be_growing=names[-1].endswith(".active") or (is_folder and not side_files),
    )
