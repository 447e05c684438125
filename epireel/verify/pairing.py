"""Which stored episodes were made from which recording."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

import msgspec

from ..converters.formats.paths import on_disk
from ..converters.formats.plain import Original
from ..converters.pipeline.fingerprint import file_sum
from ..converters.sources import SOURCES
from ..converters.writing.options import Options
from ..converters.writing.spec import Candidate
from ..readers.store import Selection
from ..schema.errors import EpireelError
from ..schema.record import FileSum, Record

_SOURCE = re.compile(f"(?:{'|'.join(SOURCES)})/")


def original_of(candidate: Candidate, record: Record) -> Original:
    options = Options.from_recorded(record.decisions.get("from_store", {}).get("options", record.options))
    return Original(candidate.prepare(options), record, options)


def converted_files(record: Record) -> dict[str, FileSum]:
    """The originals as they were at the first conversion."""
    if "from_store" in record.decisions:
        return msgspec.convert(record.decisions["from_store"]["files"], dict[str, FileSum])
    return record.fingerprint.files


def pairs(store: Selection, candidates: list[Candidate]) -> Iterator[tuple[Candidate, list[int]]]:
    """Each recording with the numbers of its episodes. An id may have any prefix, so several may fit."""
    numbers = defaultdict(list)
    for number, episode_id in enumerate(store.catalog["id"].to_pylist()):
        for match in _SOURCE.finditer(episode_id):
            numbers[episode_id[match.start() :]].append(number)
    namesakes = Counter(candidate.id for candidate in candidates)
    for candidate in candidates:
        fitting = numbers[candidate.id]
        if len(fitting) > 1 or (fitting and namesakes[candidate.id] > 1):
            shares = {number: _unchanged_share(store, number, candidate) for number in fitting}
            best = max(shares.values())
            is_taken = best < 1 and namesakes[candidate.id] > len(fitting)
            fitting = [] if is_taken else [number for number in fitting if shares[number] == best]
        yield candidate, fitting


def _unchanged_share(store: Selection, number: int, candidate: Candidate) -> float:
    try:
        record = store.episode(number).record
        then = converted_files(record)
        with on_disk(original_of(candidate, record).recording.files) as paths:
            return sum(file_sum(path) == then.get(name) for name, path in paths.items()) / len({*then, *paths})
    except (EpireelError, OSError):
        return 0.0
