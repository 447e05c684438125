"""A dataset's folder: which shards of which splits are there, and the number of each one's first episode.

The numbers come from `shardLengths` in dataset_info.json. So they do not depend on which shards are present, and
finding the episodes opens no shard. Only where that list is missing, or is for other shards, are the records counted.
"""

import re
from collections import defaultdict
from dataclasses import dataclass
from itertools import accumulate
from typing import Annotated, Any

import msgspec

from epireel.converters.api import Folder, SourceError, SourcePath, limits, read_json_object, require_file
from epireel.converters.rlds.shards import FRAMING_BYTES, Shard, count_records

INFO, FEATURES = "dataset_info.json", "features.json"
SHARD_LIKE = re.compile(r"\.(tfrecords?|array_record|riegeli)\b")

_USUAL_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_USUAL_NAME = re.compile(r"(?P<dataset>.+)-(?P<split>\w+)\.tfrecord-\d{1,9}(-of-\d{1,9})?")
_FIELDS = {
    "{DATASET}": "(?P<dataset>.+)",
    "{FILEFORMAT}": "tfrecord",
    "{SHARD_INDEX}": r"(?P<number>\d{1,9})",
    "{NUM_SHARDS}": r"(?P<total>\d{1,9})",
    "{SHARD_X_OF_Y}": r"(?P<number>\d{1,9})(-of-(?P<total>\d{1,9}))?",
}


class _SplitInfo(msgspec.Struct, rename="camel"):
    name: Annotated[str, msgspec.Meta(pattern=r"^\w[\w.-]*$")]
    shard_lengths: list[Annotated[int, msgspec.Meta(ge=0, le=limits.ROWS)]] = []
    filepath_template: str = ""


class _Info(msgspec.Struct, rename="camel"):
    name: Annotated[str, msgspec.Meta(pattern=r"^(\w[^/]*)?$")] = ""
    config_name: str = ""
    splits: list[_SplitInfo] = []


@dataclass(frozen=True)
class Split:
    name: str
    shards: dict[int, Shard]
    """Those that are present, by the number of their first episode."""
    absence: str | None
    """How much of it is absent, in words."""


class Dataset:
    def __init__(self, folder: Folder, content: dict[str, Any] | None) -> None:
        """`content` is that of dataset_info.json, if there is one."""
        self._folder = folder
        try:
            info = msgspec.convert(_in_camel_case(content or {}), _Info, strict=False)
        except msgspec.ValidationError as error:
            raise SourceError(f"{folder.path / INFO} is not as TensorFlow Datasets writes it: {error}.") from None
        usual = [match for name in folder.files if (match := _USUAL_NAME.fullmatch(name))]
        self._own_name = info.name or (usual[0]["dataset"] if usual else folder.path.name)
        self.name = "/".join(filter(None, [self._own_name, info.config_name]))
        self.faults: list[str] = []
        """Each costs a shard or a split."""
        self._taken: set[str] = set()
        self.splits = [split for each in {s.name: s for s in info.splits}.values() if (split := self._split(each))]
        # A writer that was stopped has not listed its split.
        unlisted = {match["split"] for match in usual if str(folder.files[match[0]]) not in self._taken}
        unlisted -= {each.name for each in info.splits}
        self.splits += [split for name in sorted(unlisted) if (split := self._split(_SplitInfo(name)))]
        self.strays = [n for n, file in folder.files.items() if SHARD_LIKE.search(n) and str(file) not in self._taken]
        """The names of files that look like shards, and belong to no split."""

    def _split(self, info: _SplitInfo) -> Split | None:
        try:
            files, total = self._files_of(info)
            self._taken.update(map(str, files.values()))
            is_listed = total in (None, len(info.shard_lengths)) and max(files, default=-1) < len(info.shard_lengths)
            lengths = info.shard_lengths if is_listed and any(info.shard_lengths) else self._counted(info, files)
        except SourceError as error:
            self.faults.append(str(error))
            return None
        firsts, shards = [0, *accumulate(lengths)], {}
        for number, file in files.items():
            try:
                if lengths[number]:
                    shards[firsts[number]] = _shard(file, lengths[number])
                elif count_records(file):
                    raise SourceError(f'{file} has records, but {INFO} lists none. Correct its "shardLengths".')
            except SourceError as error:
                self.faults.append(str(error))
        absence, total = None, total or len(lengths)
        if len(files) < total:
            absence = f"{total - len(files):,} of the {total:,} shards of {info.name} are absent"
            episodes = firsts[-1] - sum(lengths[number] for number in files)
            absence += f", with {episodes:,} of its {firsts[-1]:,} episodes" if episodes else ""
        return Split(info.name, shards, absence)

    def _files_of(self, info: _SplitInfo) -> tuple[dict[int, SourcePath], int | None]:
        """A split's shards by their numbers, and the total that their names give."""
        template = (info.filepath_template or _USUAL_TEMPLATE).replace("{SPLIT}", info.name)
        *above, name = template.split("/")
        folder = self._folder
        for each in above:
            below = folder.folders.get(each.replace("{DATASET}", self._own_name))
            folder = below.listing() if below else Folder(folder.path, {}, {})
        pieces = re.split(r"(\{\w+\})", name)
        try:
            pattern = re.compile("".join(_FIELDS.get(piece) or re.escape(piece) for piece in pieces))
        except re.error:
            raise SourceError(f"{self._folder.path / INFO} has a field twice in the template {template!r}.") from None
        # A folder may hold the shards of an earlier build too, or of a dataset that was renamed.
        sets = defaultdict[tuple[str, int | None], dict[int, SourcePath]](dict)
        for name, file in folder.files.items():
            if match := pattern.fullmatch(name):
                found = match.groupdict()
                total = int(found["total"]) if found.get("total") else None
                sets[found.get("dataset", self._own_name), total][int(found.get("number", 0))] = file
        fitting = [key for key in sets if key[0] == self._own_name] or list(sets)
        fitting = [key for key in fitting if key[1] == len(info.shard_lengths)] or fitting
        if len(fitting) > 1:
            examples = " and ".join(next(iter(sets[key].values())).name for key in fitting[:2])
            raise SourceError(f"{folder.path} has several sets of shards for {info.name}, as {examples}. Keep one.")
        return (dict(sorted(sets[fitting[0]].items())), fitting[0][1]) if fitting else ({}, None)

    def _counted(self, info: _SplitInfo, files: dict[int, SourcePath]) -> list[int]:
        if absent := [number for number in range(len(files)) if number not in files]:
            raise SourceError(
                f"The episodes of {info.name} in {self._folder.path} cannot be numbered: shard {absent[0]} is absent, "
                f'and there is no {INFO} with the "shardLengths" of these shards. Add one of the two.'
            )
        return [count_records(file) for file in files.values()]


def _shard(file: SourcePath, count: int) -> Shard:
    """A file that is plainly not the shard fails once, and not for each of its episodes."""
    if (size := file.status().size) < max(count * FRAMING_BYTES, 1024):
        require_file(file)
    if size < count * FRAMING_BYTES:
        raise SourceError(f"{file} is too short for the {count:,} episodes that {INFO} lists. Copy it again.")
    return Shard(file, count)


def _in_camel_case(value: Any) -> Any:
    """Protobuf's JSON allows both spellings of a name, and null for a default."""
    if isinstance(value, dict):
        members = ((re.sub(r"_(.)", lambda match: match[1].upper(), key), each) for key, each in value.items())
        return {key: _in_camel_case(each) for key, each in members if each is not None}
    return list(map(_in_camel_case, value)) if isinstance(value, list) else value


def read_index(folder: Folder, name: str) -> dict[str, Any] | None:
    return read_json_object(folder.files[name]) if name in folder.files else None
