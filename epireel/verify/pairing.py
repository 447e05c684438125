"""Which stored episodes were made from which recording."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

import msgspec

from ..converters.api import Original
from ..converters.pipeline.discovery import Claim
from ..converters.pipeline.fetching import on_disk
from ..converters.pipeline.source_options import of_source
from ..readers.store import Selection
from ..schema.errors import EpireelError
from ..schema.record import FileSum, Record, to_fields


def original_of(claim: Claim, record: Record) -> Original:
    options = record.decisions.get("from_store", {}).get("options", record.options)
    return Original(claim.origin, claim.prepare(options), to_fields(record), of_source(claim.source, options))


def converted_files(record: Record) -> dict[str, FileSum]:
    """The originals as they were at the first conversion."""
    if "from_store" in record.decisions:
        return msgspec.convert(record.decisions["from_store"]["files"], dict[str, FileSum])
    return record.fingerprint.files


def pairs(store: Selection, claims: list[Claim]) -> Iterator[tuple[Claim, list[int]]]:
    """Each recording with the numbers of its episodes. An id may have any prefix, so several may fit."""
    numbers = defaultdict(list)
    for number, row in enumerate(store.catalog.select(["id", "source"]).to_pylist()):
        for match in re.finditer(re.escape(f"{row['source']}/"), row["id"]):
            numbers[row["id"][match.start() :]].append(number)
    namesakes = Counter(claim.id for claim in claims)
    for claim in claims:
        fitting = numbers[claim.id]
        if len(fitting) > 1 or (fitting and namesakes[claim.id] > 1):
            shares = {number: _unchanged_share(store, number, claim) for number in fitting}
            best = max(shares.values())
            is_taken = best < 1 and namesakes[claim.id] > len(fitting)
            fitting = [] if is_taken else [number for number in fitting if shares[number] == best]
        yield claim, fitting


def _unchanged_share(store: Selection, number: int, claim: Claim) -> float:
    try:
        record = store.episode(number).record
        then = converted_files(record)
        with on_disk(original_of(claim, record).recording) as (_, sums):
            return sum(now == then.get(name) for name, now in sums.items()) / len({*then, *sums})
    except (EpireelError, OSError):
        return 0.0
