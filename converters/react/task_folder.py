"""The index and calibration files of a task folder, read once for all of its episodes."""

import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from epireel.converters.api import (
    Folder,
    SourceError,
    SourcePath,
    read_json_object,
    read_json_objects,
)

T = TypeVar("T")

TABLE = "table.parquet"
_DATA_FOLDERS = ("data", "old_data")


@dataclass(frozen=True)
class Entries:
    """One episode's entries in the index files. Each is None if the file or the entry is missing."""

    bad_frames: dict[str, Any] | None
    segments: list[Any] | None
    summary: dict[str, Any] | None
    split: dict[str, Any] | None
    calibration: dict[str, Any]
    calibration_note: str | None

    def fingerprinted(self) -> dict[str, Any]:
        """Stores hold digests of this, so its form is fixed. calibration.json is left out: it lists other dates."""
        own = {"bad_frames": self.bad_frames, "segments": self.segments, "summary": self.summary, "split": self.split}
        return own | {"calibration": {name: each for name, each in self.calibration.items() if name != "calibration"}}


class TaskFolder:
    """A folder with videos/, meta/ and the index files. With `any_case`, those may be named in any letter case."""

    def __init__(self, location: SourcePath, any_case: bool = True) -> None:
        self.path, self._any_case = location, any_case
        self.has_other_case = False
        """Whether a file that was read has its name in another letter case."""
        self._known: dict[object, Any] = {}

    def once(self, key: object, compute: Callable[[], T]) -> T:
        """A cache that also keeps a failure, and raises it for each episode that needs the value."""
        if key not in self._known:
            try:
                self._known[key] = compute()
            except SourceError as error:
                self._known[key] = error
        if isinstance(self._known[key], SourceError):
            raise SourceError(*self._known[key].args)
        value: T = self._known[key]
        return value

    def index_file(self, path: SourcePath) -> SourcePath:
        found = path.in_any_case() if self._any_case else path
        self.has_other_case |= found.name != path.name
        return found

    def side_files(self) -> dict[str, SourcePath]:
        """The index and calibration files, by their paths in the task folder, and the dataset's tasks.json."""
        found: dict[str, SourcePath] = {}
        with suppress(SourceError):  # one that cannot be listed is not kept, and verify lists it
            top, calibration = self.path.listing(), (self.path / "calibration").listing()
            found |= {name: file for name, file in top.files.items() if name.lower().endswith((".json", ".jsonl"))}
            found |= {f"calibration/{name}": file for name, file in calibration.files.items()}
            for epoch, folder in calibration.folders.items():
                found |= {f"calibration/{epoch}/{name}": file for name, file in folder.listing().files.items()}
        with suppress(Exception):  # a folder above SRC may not be readable
            # Outside the task folder, a file of this name may belong to something else.
            tasks = (self.path.parent.parent / "tasks.json").in_any_case()
            content = read_json_object(tasks)
            if content is not None and ("tactile_latency" in content or self.path.parent.name in _DATA_FOLDERS):
                found = {"dataset/tasks.json": tasks} | found
        return found

    def tables(self, date: str) -> dict[str, SourcePath]:
        """By episode."""

        def listed() -> dict[str, SourcePath]:
            files = (self.path / "meta" / date).listing().files
            return {name.removesuffix(".parquet"): file for name, file in files.items() if name.endswith(".parquet")}

        return self.once(("tables", date), listed)

    def table(self, date: str, episode: str) -> SourcePath:
        location = self.tables(date).get(episode)
        if location is None:
            raise SourceError(f"{self.path / 'meta' / date / episode}.parquet is missing.")
        return location

    def entries(self, date: str, episode: str) -> Entries:
        key = f"{date}/{episode}"
        splits = self.once("splits", lambda: self._member("splits.json", "episodes", dict))
        bad_frames = self.once("bad", lambda: self._member("bad_frames.json", "episodes", dict))
        return Entries(
            (bad_frames or {}).get(key),
            self.once("segments", self._segments).get(key),
            self.once("summaries", self._summaries).get(key),
            None if splits is None else splits.get(key, {}),
            *self.once(("calibration", date), lambda: self._calibration(date)),
        )

    def _member(self, name: str, member: str, kind: type) -> Any:
        content = read_json_object(self.index_file(self.path / name))
        if content is None:
            return None
        value = content.get(member)
        items = value.values() if isinstance(value, dict) else value
        if not isinstance(value, kind) or not all(isinstance(item, dict) for item in items or ()):
            raise SourceError(f'{self.path / name} must have "{member}", with an object for each entry.')
        return value

    def _segments(self) -> dict[str, list[Any]]:
        ranges = defaultdict(list)
        for segment in self._member("segments.json", "segments", list) or []:
            if not isinstance(segment.get("source_episode"), str):
                raise SourceError(f'{self.path / "segments.json"} has a segment without "source_episode".')
            ranges[segment["source_episode"]].append(segment.get("frame_range"))
        return dict(ranges)

    def _summaries(self) -> dict[str, dict[str, Any]]:
        location = self.index_file(self.path / "episodes.jsonl")
        summaries: dict[str, dict[str, Any]] = {}
        for line in read_json_objects(location) or []:
            if not isinstance(line.get("episode"), str):
                raise SourceError(f'{location} has a line without "episode".')
            if summaries.setdefault(line["episode"], line) != line:
                raise SourceError(f"{location} has two different lines for {line['episode']}.")
        return summaries

    def _calibration(self, date: str) -> tuple[dict[str, Any], str | None]:
        """The set that names this date; else the latest epoch up to it; else the loose files."""
        sets = self.once("calibrations", self._calibration_sets)
        for files in sets.values():
            if date in self._dates_of(files):
                return files, None
        earlier = [name for name in sets if name and name <= f"epoch_{date}"]
        name = max(earlier, default="")
        if name not in sets:
            return {}, f"No calibration applies to {date}." if sets else None
        is_in_doubt = bool(self._dates_of(sets[name])) or name not in ("", f"epoch_{date}")
        return sets[name], f"No calibration names {date}, so calibration/{name} is used." if is_in_doubt else None

    def _calibration_sets(self) -> dict[str, dict[str, Any]]:
        top = (self.path / "calibration").listing()
        folders = {"": top} | {
            name: location.listing() for name, location in top.folders.items() if name.startswith("epoch_")
        }
        sets = {name: self._json_files(folder) for name, folder in folders.items()}
        return {name: files for name, files in reversed(sets.items()) if files}

    def _json_files(self, folder: Folder) -> dict[str, Any]:
        stems = dict.fromkeys(name[:-5] for name in folder.files if name.lower().endswith(".json"))
        contents = {stem: read_json_object(self.index_file(folder.path / f"{stem}.json")) for stem in stems}
        return {stem: content for stem, content in contents.items() if content is not None}

    def _dates_of(self, files: dict[str, Any]) -> list[str]:
        dates = (files.get("calibration") or {}).get("applies_to_dates") or []
        listed = [str(date) for date in (dates if isinstance(dates, list) else [dates])]
        # 10/05/2026 could be either of two days, and the wrong one would pick the wrong calibration.
        if odd := [date for date in listed if not re.match(r"\d{4}-\d\d-\d\d", date)]:
            raise SourceError(f"A calibration.json of {self.path} applies to {odd[0]!r}. Write dates as YYYY-MM-DD.")
        return [date[:10] for date in listed]
