"""A dataset's list of episodes. An entry that is broken costs only its own episode."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from epireel.converters.api import SourceError, SourcePath, limits, strict_json
from epireel.converters.lerobot.info import whole_number
from epireel.converters.lerobot.texts import read_records

WHEREABOUTS = ("data/", "videos/", "meta/episodes/", "dataset_from_index", "dataset_to_index")
_LENGTHS = ("length", "num_frames", "episode_length")


@dataclass(frozen=True)
class Entry:
    number: int
    length: int
    fields: dict[str, Any]
    where: SourcePath

    @property
    def lasting(self) -> dict[str, Any]:
        """Without where it lies, which changes when a dataset's files are joined or split."""
        return {name: value for name, value in self.fields.items() if not name.startswith(WHEREABOUTS)}


@dataclass
class EpisodeList:
    entries: list[Entry] = field(default_factory=list)
    """The sound ones, by number."""
    broken: dict[int, str] = field(default_factory=dict)
    """What is wrong with each of the others."""
    faults: list[str] = field(default_factory=list)
    """Files, lines and entries that do not say which episode they are of."""


def read_list(files: Iterable[SourcePath]) -> EpisodeList:
    listed, entries = EpisodeList(), dict[int, Entry]()
    for file in files:
        try:
            records = read_records(file, listed.faults)
        except SourceError as error:
            listed.faults.append(str(error))
            continue
        for fields in records:
            given = next((fields[name] for name in _LENGTHS if name in fields), None)
            number, length = whole_number(fields.get("episode_index")), whole_number(given)
            if number is None:
                listed.faults.append(f"{file} has an entry whose episode_index is {fields.get('episode_index')!r:.50}.")
            elif length is None or length > limits.ROWS:
                listed.broken[number] = (
                    f"{file} gives episode {number} the length {given!r:.50}. It must be a whole number, and at most "
                    f"{limits.ROWS:,}."
                )
            elif _differ(entries.setdefault(number, Entry(number, length, fields, file)).fields, fields):
                listed.broken[number] = f"{file} has two different entries for episode {number}. Remove the wrong one."
    listed.entries = [entries[number] for number in sorted(entries.keys() - listed.broken.keys())]
    return listed


def _differ(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Apart from where the entries themselves lie. As strict JSON, since NaN differs from itself."""
    if first is second:
        return False
    names = [name for name in first | second if not name.startswith("meta/episodes/")]
    return any(strict_json(first.get(name)) != strict_json(second.get(name)) for name in names)
