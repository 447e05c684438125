"""How to add a source. This module has all that a source imports, whether it is built in or a plug-in.

A source only describes recordings. The pipeline adds workers, Ray, URLs, second runs, labels and the writing, and the
store that results can be read without the source. For data in memory, or a script that runs once, `epireel.writer` is
simpler.

First, write a subclass of `Source`. It works in three steps:

    from functools import partial
    import numpy as np
    from epireel.converters import api

    class Lab(api.Source):
        looks_for = "folders with joints.npy and front.mp4"

        def find(self, folder):  # for every folder under SRC
            if {"joints.npy", "front.mp4"} <= folder.files.keys():
                # The name becomes the id. If folder names repeat, put the parent's name in front.
                yield api.Candidate(folder.path.name, folder.path, partial(prepare, folder))

    def prepare(folder, options):  # for every candidate on every run, so keep it cheap
        files = {name: folder.files[name] for name in ("joints.npy", "front.mp4")}
        return api.Recording(files=files, side_files={"joints.npy": files["joints.npy"]}, describe=describe)

    def describe(paths):  # in a worker, and only if the recording is new or has changed
        front = api.StreamSpec(api.VideoFile(paths["front.mp4"], "front.mp4"))
        return api.EpisodeSpec(fps=30, streams={"front": front}, state=np.load(paths["joints.npy"]))

Second, register the class in your pyproject.toml, and install the package. The entry's name begins the episodes' ids:

    [project.entry-points."epireel.sources"]
    lab = "epireel_lab:Lab"

`epireel convert` now takes those folders. examples/arm_log is a complete plug-in. A built-in source is added the same
way: as a package under converters/, with an entry in epireel's own pyproject.toml, and then `pip install -e .` again.
No other code changes. converters/ph2d is the smallest to copy from.

Raise `SourceError` for a recording that is damaged or ambiguous, and only that one fails. `EpisodeSpec` lists all that
an episode can have. `Source` has the optional parts: options, samples, and the reference reading for verify.

Only the names in `__all__`, and the members that their docstrings name, are public.
"""

import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from epireel.common.text import slug
from epireel.converters.formats import hdf5, scene
from epireel.converters.formats.json_files import read_json_object, read_json_objects
from epireel.converters.formats.mcap import McapFile, Topic, json_column
from epireel.converters.formats.parquet import ParquetFile, numbers
from epireel.converters.formats.parts import Part, VideoExtent, hash_values, remembered, video_extent, video_part
from epireel.converters.formats.paths import Folder, SourcePath, require_file
from epireel.converters.formats.pictures import ImageFrames, PixelFrames, millimetres_in_unit
from epireel.converters.formats.reference import (
    PlainEpisode,
    PlainStream,
    PlainVideo,
    SharedFile,
    as_float32,
    closest,
    python_values,
    rgb_converter,
)
from epireel.converters.formats.times import read_times, seconds_to_ns
from epireel.converters.formats.video_file import VideoFile
from epireel.converters.formats.video_packets import VideoPackets
from epireel.converters.writing.spec import EpisodeSpec, StreamSpec
from epireel.schema import limits
from epireel.schema.errors import SourceError
from epireel.schema.jsontext import strict as strict_json
from epireel.schema.record import Request, Span, Vector, doubtful_pairing, spans_where, text_spans
from epireel.schema.spaces import are_placeholders, declared_names, vector_candidates
from epireel.schema.spans import nearest
from epireel.schema.times import stray_times, without_strays
from epireel.schema.video.encoder import Encoder

# fmt: off
__all__ = [  # noqa: RUF022 (by purpose)
    # Finding and describing
    "Source", "Option", "Candidate", "Recording", "Folder", "SourcePath", "SourceError",
    "EpisodeSpec", "StreamSpec", "Vector", "Span", "Request",
    # Reading files
    "VideoFile", "VideoPackets", "ImageFrames", "PixelFrames", "ParquetFile", "McapFile", "Topic", "hdf5",
    "read_json_object", "read_json_objects", "read_times", "require_file", "limits", "json_column",
    # Files that episodes share
    "Part", "video_part", "VideoExtent", "video_extent", "hash_values", "remembered",
    # Making rows
    "doubtful_pairing", "nearest", "numbers", "seconds_to_ns", "slug", "spans_where", "stray_times", "strict_json",
    "without_strays", "are_placeholders", "declared_names", "vector_candidates", "millimetres_in_unit", "text_spans",
    # Optional: the reference reading for verify, and samples
    "Original", "PlainEpisode", "PlainStream", "PlainVideo", "SharedFile", "as_float32", "closest", "python_values",
    "rgb_converter", "Encoder", "scene",
]
# fmt: on
_GROUP = "epireel.sources"
_OWN_OPTIONS = {
    *("src", "out", "profile", "resize", "task", "outcome", "id_prefix", "overwrite", "repair", "workers"),
    *("executor", "ray_address", "progress", "episodes", "where", "debug", "help", "restore", "keep_labels"),
    *("check", "trim_idle", "mapping", "state", "action", "fps", "recorded_fps", "at"),
}


@dataclass(frozen=True)
class Option:
    """A setting of a source, which becomes a keyword of `epireel.convert` and a flag.

        Option("align", "time", "How cameras are paired with rows.", choices=("time", "index"))

    Records keep its value, so never pass a secret this way. If it changes the episode, put it in `Recording.shaped_by`.
    Sources that declare equal options share one flag.

    Args:
        name: in lower case, with `_` where the flag has `-`.
        default: a JSON value. False makes a switch.
        help: a sentence for --help.
        choices: the allowed values.
        parse: turns a flag's text, or a keyword's value, into a JSON value, and raises ValueError for a wrong one.
            Without it, a flag's text is read as the default's type.
        metavar: what --help calls the value.
    """

    name: str
    default: Any
    help: str
    choices: tuple[str, ...] = ()
    parse: Callable[[Any], Any] | None = None
    metavar: str | None = None


@dataclass(frozen=True, kw_only=True)
class Recording:
    """What one episode is made from. It is pickled and sent to a worker, so it holds nothing open or large.

        Recording(files={"episode.hdf5": file}, describe=describe)

    The content of `files` and `parts`, and `shaped_by`, make its fingerprint. While that stays the same, the recording
    is skipped, even if a new version of the source would describe it differently. `--repair` then converts it again.

    Args:
        describe: gets a path on disk for each name in `files` and `parts`, and returns the EpisodeSpec. It raises
            SourceError for a recording that is damaged or ambiguous.
        files: the files that belong to it alone, under names that do not depend on where it is.
        parts: its shares of files that hold other episodes too.
        side_files: small files to keep byte for byte, under the names that `episode.side_files` gives them: those of
            `files` that are no video, MCAP, HDF5 or Parquet file, and index or calibration files. One that several
            episodes name is stored once. They are not in the fingerprint, so name one in `files` too if a change
            to it changes the episode.
        shaped_by: whatever else decides the result, as JSON values: options, and its entries in shared index files.
        may_be_growing: it looks unfinished, so it is watched for a moment, and left for the next run if it changes.
        lacks_a_rate: it is known to have neither a clock nor a rate, so without `--recorded-fps` it fails unread.
        ignored: the names of files that belong to it and are not read.
        formerly: the same recording as an earlier version of the source saw it, if that read fewer files or cut its
            parts differently. An episode made that way still counts as unchanged, and --repair brings it up to date.
        source_folder: for the catalog. By default the two folders above the recording. It follows a move.
    """

    describe: Callable[[dict[str, Path]], EpisodeSpec]
    files: Mapping[str, SourcePath] = field(default_factory=dict)
    parts: Mapping[str, Part] = field(default_factory=dict)
    side_files: Mapping[str, SourcePath] = field(default_factory=dict)
    shaped_by: Mapping[str, Any] = field(default_factory=dict)
    may_be_growing: bool = False
    lacks_a_rate: bool = False
    ignored: tuple[str, ...] = ()
    formerly: "Recording | None" = None
    source_folder: str | None = None


@dataclass(frozen=True)
class Candidate:
    """A recording that a source has found.

        Candidate("20260602/episode_7", folder.path, partial(prepare, folder))

    Args:
        name: the episode's id, after the source's name and `/`. It must not depend on which folder SRC names.
        origin: its file or folder.
        prepare: gets the values of the source's options, and returns the Recording. A SourceError fails only this
            one.
    """

    name: str
    origin: SourcePath
    prepare: Callable[[Mapping[str, Any]], Recording]


@dataclass(frozen=True)
class Original:
    """A recording that verify compares with its episode.

        shift = original.record["decisions"]["shift"]

    Args:
        origin: as in its Candidate.
        recording: as prepared with `options`.
        record: the episode's, as `episode.metadata` has it.
        options: the values that it was converted with.
    """

    origin: SourcePath
    recording: Recording
    record: dict[str, Any]
    options: Mapping[str, Any]


class Source:
    """One layout of recordings. An instance lives for one run, so it may keep index files that it has read.

        class Lab(Source):
            looks_for = "folders with joints.npy and front.mp4"

            def find(self, folder): ...

    Only `find` is required. A plug-in that cannot be loaded gets a warning, and one that crashes loses only its own
    recordings.

    Attributes:
        looks_for: what it takes, in a few words, for the message when nothing is found.
        options: its Options.
        is_sampled_unasked: `epireel sample` writes its samples even when --source is not given.
        is_fallback: it takes any file of some container format, so it is shown only what no other source has taken.
        revisions: the tags or branches at which its datasets are read, best first, if SRC is on the Hub or in its cache
            and names no revision.
    """

    looks_for = ""
    options: tuple[Option, ...] = ()
    is_sampled_unasked = False
    is_fallback = False
    revisions: tuple[str, ...] = ()

    def find(self, folder: Folder) -> Iterable[Candidate | str]:
        """The recordings that it is sure of in this folder, and notices as text. Every folder under SRC comes here.

        Subfolders that it deletes from `folder.folders` are not walked. A SourceError fails the folder.
        """
        raise NotImplementedError

    def read_plainly(self, original: Original, paths: dict[str, Path]) -> PlainEpisode | None:
        """The reference reading for `verify --against`: the recording read again, with none of `describe`'s code.

        Without it, verify compares only the files' checksums, and never calls the originals safe to delete. Verify
        lists whatever is neither compared nor kept, so a reading that says too little never costs an original.

        MP4 and Matroska files need nothing. For an MCAP, HDF5 or Parquet file, name in `PlainEpisode.compared` the
        topics, datasets or columns that the reading has whole, and give JPEGs or PNGs inside it as
        `PlainStream.encoded`. A file of another format gets an entry in `compared` if the reading has all of it.
        """
        return None

    def shared_files(self, originals: list[Original]) -> Iterable[SharedFile]:
        """The index files and the files of parts that these recordings used, compared with their records.

        Without it, verify lists each index file that has changed, and each file of parts that is not a video.
        """
        return ()

    def write_samples(self, folder: Path, seconds: float, size: tuple[int, int]) -> None:
        """Write small recordings of that length and (height, width) under the folder, for `epireel sample`."""


@cache
def installed_sources() -> dict[str, type[Source]]:
    """By name. One that cannot be loaded is left out, with a warning."""
    sources: dict[str, type[Source]] = {}
    # Ours come first, so that no plug-in takes their names or options.
    for entry in sorted(
        entry_points(group=_GROUP), key=lambda entry: (not entry.module.startswith("epireel."), entry.name)
    ):
        try:
            if entry.name in sources or not re.fullmatch(r"[\w.-]+", entry.name):
                raise ValueError("its name is taken, or is not one word")
            if not issubclass(source := entry.load(), Source):
                raise TypeError("it is not a subclass of Source")
            others = [option for other in sources.values() for option in other.options]
            taken = _OWN_OPTIONS | {option.name for option in others if option not in source.options}
            if wrong := [
                each.name for each in source.options if each.name in taken or not re.fullmatch(r"[a-z]\w*", each.name)
            ]:
                raise ValueError(f"the name of its option {wrong[0]!r} is taken, or is not one word")
            sources[entry.name] = source
        except Exception as error:
            warnings.warn(f"The source {entry.name} ({entry.value}) is left out: {error!r}", stacklevel=2)
    return sources
