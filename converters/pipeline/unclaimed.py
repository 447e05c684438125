"""What lies under a SRC that no source claims: layouts that are known by sight, and what came closest."""

import re
from collections.abc import Mapping
from contextlib import suppress

from ...common.text import as_lines
from ...schema.errors import EpireelError
from ..api import Source
from ..formats.mcap import profile_of
from ..formats.paths import Folder, SourcePath

_DATA_SUFFIXES = (".mcap", ".mp4", ".mkv", ".npy", ".parquet", ".hdf5", ".h5", ".db3", ".bag")
_XDOF_FILE = re.compile(r"\w+-joint_pos\.npy|.*_frame_mappings\.json|write_complete\.flag|camera_\w+-timestamp\.npy")
_OTHER_WAYS = "For another layout, use epireel.writer or a source plug-in: see docs/plugins.md."
_ALOHA = "an ALOHA file, for which examples/aloha is a plug-in"
_FILES_LOOKED_INTO = 3


class Unclaimed:
    def __init__(self) -> None:
        self._seen: dict[str, list[str]] = {}
        self._closest = (0, "")
        self.refused: dict[str, str] = {}
        """Episodes of a layout that passes for a known one, which a user will expect to be converted."""

    def look_at(self, folder: Folder, claimed: list[SourcePath]) -> None:
        if any(origin.parent != folder.path or origin.name not in folder.files for origin in claimed):
            return  # the folder as a whole is claimed
        taken = {origin.name for origin in claimed}
        files = {name: file for name, file in folder.files.items() if name not in taken}
        alike = [name for name in files if name.lower().endswith(_DATA_SUFFIXES)]
        if alike:
            self._closest = max(self._closest, (len(alike), f"{folder.path}, with {', '.join(alike[:4])}"))
        if alike and (folder.path.name.endswith(".npy.mp4") or any(map(_XDOF_FILE.fullmatch, files))):
            self.refused[str(folder.path)] = (
                f"{folder.path} has the XDOF layout, which no installed source takes. {_OTHER_WAYS}"
            )
        elif "metadata.yaml" in files and any(name.endswith((".mcap", ".db3")) for name in alike):
            self._seen.setdefault("a ROS 2 bag", []).append(str(folder.path))
        else:
            for name in [name for name in alike if name.endswith((".mcap", ".bag", ".hdf5", ".h5"))][
                :_FILES_LOOKED_INTO
            ]:
                if kind := _kind_of(files[name]):
                    self._seen.setdefault(kind, []).append(str(files[name]))

    def _sightings(self) -> list[str]:
        return [f"{paths[0]}{' (and others)' * (len(paths) > 1)} is {kind}." for kind, paths in self._seen.items()]

    def notices(self) -> list[str]:
        return [
            f"{sighting} No installed source takes it, so it is passed over. {_OTHER_WAYS}"
            for sighting in self._sightings()
        ]

    def nothing_found(self, name: str, sources: Mapping[str, Source]) -> str:
        seen = self._sightings() + [f"{path} has the XDOF layout." for path in list(self.refused)[:1]]
        closest = f"What came closest: {self._closest[1] or 'nothing; there is no video, table or log'}."
        takes = [f"  {source}: {each.looks_for}" for source, each in sources.items()]
        return as_lines(
            [f"No recording at or under {name}.", *(seen or [closest]), "epireel takes:", *takes, _OTHER_WAYS]
        )


def _kind_of(file: SourcePath) -> str | None:
    with suppress(OSError, ValueError, EpireelError), file.open() as opened:
        if file.name.endswith(".bag"):
            return "a ROS 1 bag" if opened.read(7) == b"#ROSBAG" else None
        if file.name.endswith(".mcap"):
            return {"ros1": "a ROS 1 bag", "ros2": "a ROS 2 bag"}.get(profile_of(opened.read(64)))
        import h5py

        with h5py.File(opened, "r") as content:
            return _ALOHA if "observations/qpos" in content else None
    return None
