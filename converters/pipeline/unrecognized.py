"""Files under SRC that no source takes. Messages name their format, if it is a well-known one, or the closest match."""

import re
import sys
import tarfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import IO, NamedTuple

from epireel.common.text import as_lines
from epireel.converters.api import Candidate, Source
from epireel.converters.formats.paths import LFS_POINTER, Folder, SourcePath
from epireel.schema import layout
from epireel.schema.errors import EpireelError, SourceError

_XDOF_FILE = re.compile(r"\w+-joint_pos\.npy|.*_frame_mappings\.json|write_complete\.flag|camera_\w+-timestamp\.npy")
_OTHER_LAYOUTS = "For another layout, use epireel.writer or a source plug-in: see docs/guides/importing.md."
_MOST_POINTER_BYTES = 1024
_MOST_OPENED_IN_A_FOLDER, _MOST_OPENED = 8, 200
_FOLDERS_ABOVE = 4


class _Kind(NamedTuple):
    what: str
    advice: str = ""
    """What to do, if there is a better way than a plug-in."""


_UNPACK = "Unpack it, and give the folder."
_POINTER = _Kind("a Git LFS pointer, not the data", "Run `git lfs pull`.")
_STORE = _Kind("an epireel store", "To copy its episodes, give the store's own folder as SRC.")


def _tar(file: IO[bytes]) -> _Kind:
    """WebDataset puts the files of a sample one after another, under one name with several extensions."""
    with tarfile.open(fileobj=file, mode="r:") as archive:
        stems = [re.sub(r"\.[^/]*$", "", member.name) for member in islice(archive, 8) if member.isfile()]
    is_samples = len(stems) > 1 and len(set(stems)) <= (len(stems) + 1) // 2
    return _Kind("a WebDataset shard") if is_samples else _Kind("a tar archive", _UNPACK)


def _starting(magic: bytes, kind: _Kind) -> Callable[[IO[bytes]], _Kind | None]:
    return lambda file: kind if file.read(len(magic)) == magic else None


# By the end of a file's name: what it is, or how to tell. With None it is data, but of no particular format.
_FILES: dict[str, _Kind | Callable[[IO[bytes]], _Kind | None] | None] = {
    r"tfrecords?([-.].*)?": _Kind(
        "a TFRecord file", "Its dataset's features.json and dataset_info.json must lie beside it."
    ),
    r"rrd": _starting(b"RRF", _Kind("a Rerun recording")),
    r"lance": _Kind("a file of a Lance dataset"),
    r"zarr\.zip": _Kind("a Zarr store in a zip archive, such as a replay buffer"),
    r"zip": _Kind("a zip archive", _UNPACK),
    r"tar": _tar,
    r"tgz|tar\.\w+(\.\w+)?": _Kind("a tar archive", _UNPACK),
    r"7z|rar": _Kind("an archive", _UNPACK),
    r"mp4|mkv|npy|parquet|bag|db3|mcap|hdf5?|h5": None,
}
_ENDINGS = {ending: re.compile(rf"\.({ending})$", re.IGNORECASE) for ending in _FILES}


def _ending_of(name: str) -> str | None:
    return next((ending for ending, pattern in _ENDINGS.items() if pattern.search(name)), None)


def _kind_of_file(file: SourcePath, ending: str) -> _Kind | None:
    with suppress(OSError, ValueError, TypeError, RuntimeError, KeyError, tarfile.TarError, EpireelError):
        if not (size := file.status().size):  # a pipe too, which would never open
            return None
        if size <= _MOST_POINTER_BYTES and (file.read() or b"").startswith(LFS_POINTER):
            return _POINTER
        if not callable(kind := _FILES[ending]):
            return kind
        with file.open() as opened:
            return kind(opened)
    return None


def _kind_of_folder(folder: Folder) -> _Kind | None:
    name, files, folders = folder.path.name, folder.files, folder.folders
    if layout.MARKER in files:
        return _STORE
    if {"dataset_info.json", "features.json"} <= files.keys():
        return _Kind("a dataset of TensorFlow Datasets that has no steps")
    with suppress(EpireelError):
        if {"data", "meta"} <= folders.keys() and "episode_ends" in folders["meta"].listing().folders:
            return _Kind("a Zarr replay buffer, as Diffusion Policy and UMI write")
    if name.endswith(".zarr") or "zarr.json" in files:
        return _Kind("a Zarr store that is not epireel's")
    if name.endswith(".lance") or {"_versions", "data"} <= folders.keys():
        return _Kind("a Lance dataset")
    return None


class Unrecognized:
    def __init__(self) -> None:
        self._seen: dict[_Kind, list[SourcePath]] = {}
        self._inside: tuple[str, ...] = ()
        """The last folder that was recognized as a whole. Its subfolders come next, and are not looked at."""
        self._opened: Counter[str] = Counter()
        self._closest = (0, "")
        self.refused: dict[str, str] = {}
        """Folders whose layout resembles a known one. Users expect them to be converted, so they count as failures."""

    def look_at(self, folder: Folder, taken_paths: list[SourcePath]) -> None:
        if any(origin.parent != folder.path or origin.name not in folder.files for origin in taken_paths):
            return  # the folder as a whole is a recording
        if folder.path.key.startswith(self._inside):
            return
        taken = {origin.name for origin in taken_paths}
        files = {name: file for name, file in folder.files.items() if name not in taken}
        endings = {name: ending for name in files if (ending := _ending_of(name))}
        if endings:
            self._closest = max(self._closest, (len(endings), f"{folder.path}, with {', '.join(list(endings)[:4])}"))
        if folder.path.name == "meta" and "info.json" in files:
            self._closest = (sys.maxsize, f"{files['info.json']}, which does not describe a LeRobot dataset")
        if endings and (folder.path.name.endswith(".npy.mp4") or any(map(_XDOF_FILE.fullmatch, files))):
            self.refused[str(folder.path)] = (
                f"{folder.path} has the XDOF layout, which no installed source takes. {_OTHER_LAYOUTS}"
            )
        elif kind := _kind_of_folder(Folder(folder.path, folder.folders, files)):
            self._seen.setdefault(kind, []).append(folder.path)
            self._inside = (f"{folder.path.key}/",)
        else:
            self._look_into({files[name]: ending for name, ending in endings.items()})

    def _look_into(self, endings: dict[SourcePath, str]) -> None:
        """A few of each kind, since on a server each costs requests."""
        here: Counter[str] = Counter()
        for file, ending in endings.items():
            if here[ending] < _MOST_OPENED_IN_A_FOLDER and self._opened[ending] < _MOST_OPENED:
                here[ending] += 1
                self._opened[ending] += 1
                if kind := _kind_of_file(file, ending):
                    self._seen.setdefault(kind, []).append(file)

    def _sentences(self) -> Iterator[tuple[_Kind, str]]:
        for kind, paths in self._seen.items():
            yield kind, f"{paths[0]}{' (and others)' if len(paths) > 1 else ''} is {kind.what}."

    def notices(self) -> list[str]:
        """For a SRC that has recordings too. A store among them is usually the one that they go into."""
        return [
            f"{sentence} No installed source takes it, so it is ignored. {kind.advice or _OTHER_LAYOUTS}"
            for kind, sentence in self._sentences()
            if kind != _STORE
        ]

    def nothing_found(self, source: SourcePath, sources: Mapping[str, Source]) -> str:
        seen = [f"{sentence} {kind.advice}".rstrip() for kind, sentence in self._sentences()]
        seen += [f"{path} has the XDOF layout." for path in list(self.refused)[:1]]
        if not seen and (dataset := _enclosing_dataset(source, sources)):
            seen.append(dataset)
        closest = f"What came closest: {self._closest[1] or 'nothing; there is no video, table or log'}."
        takes = [f"  {name}: {each.looks_for}" for name, each in sources.items()]
        return as_lines(
            [f"No recording at or under {source}.", *(seen or [closest]), "epireel takes:", *takes, _OTHER_LAYOUTS]
        )


def _enclosing_dataset(part: SourcePath, sources: Mapping[str, Source]) -> str | None:
    """SRC may name a part of a dataset, such as its folder of tables or its index file."""
    above = part
    for _ in range(_FOLDERS_ABOVE):
        above = above.parent
        with suppress(EpireelError):  # a folder above SRC may be closed to us
            folder = above.listing()
            if kind := _kind_of_folder(folder):
                return f"It is inside {above}, which is {kind.what}. {kind.advice}".rstrip()
            for source in sources.values():
                if _has_recordings(source, folder):
                    return f"It is inside {above}, a folder of {type(source).__name__} recordings. Give that folder."
    return None


def _has_recordings(source: Source, folder: Folder) -> bool:
    try:
        return any(isinstance(each, Candidate) for each in source.find(folder))
    except Exception as error:  # a folder outside SRC must cause no failure
        return isinstance(error, SourceError)
