"""Which stored episodes were made from which recording."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from pathlib import PurePosixPath

import msgspec

from epireel.converters.api import Original
from epireel.converters.pipeline.discovery import Claim
from epireel.converters.pipeline.fetching import on_disk
from epireel.converters.pipeline.source_options import of_source
from epireel.readers.store import Store
from epireel.schema import layout
from epireel.schema.errors import EpireelError
from epireel.schema.record import FileSum, Record, to_fields


def original_of(claim: Claim, record: Record) -> Original:
    options = record.decisions.get("from_store", {}).get("options", record.options)
    return Original(claim.origin, claim.prepare(options), to_fields(record), of_source(claim.source, options))


def converted_files(record: Record) -> dict[str, FileSum]:
    """The originals as they were at the first conversion."""
    if "from_store" in record.decisions:
        return msgspec.convert(record.decisions["from_store"]["files"], dict[str, FileSum])
    return record.fingerprint.files


def pairs(store: Store, claims: list[Claim], removed: Collection[str]) -> Iterator[tuple[Claim, list[int]]]:
    """Each recording with the numbers of its episodes. An id may have any prefix, so several may fit."""
    numbers, lengthened = defaultdict(list), defaultdict(list)
    for number, row in enumerate(store.catalog.select(["id", "source"]).to_pylist()):
        for match in re.finditer(re.escape(f"{row['source']}/"), row["id"]):
            numbers[row["id"][match.start() :]].append(number)
            # Beside a namesake, an id has the folders that its recording then lay in.
            parts = row["id"][match.end() :].split("/")
            for start in range(1, len(parts)):
                lengthened["/".join([row["source"], *parts[start:]])].append(number)
    namesakes = Counter(claim.id for claim in claims)
    for claim in claims:
        named = [number for each in claim.possible_parents() for number in numbers.get(claim.id_with(each), [])]
        fitting, is_gone = list(dict.fromkeys([*named, *lengthened[claim.id]])), was_removed(claim, removed)
        if fitting and (len(fitting) > 1 or namesakes[claim.id] > 1 or is_gone or not named):
            shares = {number: _unchanged_share(store, number, claim) for number in fitting}
            if (best := max(shares.values())) < 1:
                is_taken = is_gone or namesakes[claim.id] > len(fitting)
                fitting = [] if is_taken else named
                best = max((shares[number] for number in fitting), default=0)
            fitting = [number for number in fitting if shares[number] == best]
        yield claim, fitting


def was_removed(claim: Claim, removed: Collection[str]) -> bool:
    """`removed` are the keys of records."""
    return any(layout.record_key(claim.id_with(each)) in removed for each in claim.possible_parents())


def holds_path(record: Record, path: str) -> bool:
    """Whether the episode has these folders' names, and that of its recording, in this order."""
    name = PurePosixPath(path)
    known = [record.source_path, record.id, record.id + name.suffix, f"{record.source_folder}/{name.name}"]
    return any(f"/{each}".endswith(f"/{path}") for each in known if each)


def _unchanged_share(store: Store, number: int, claim: Claim) -> float:
    try:
        record = store.episode(number).record
        then = converted_files(record)
        with on_disk(original_of(claim, record).recording) as (_, sums):
            return sum(now == then.get(name) for name, now in sums.items()) / len({*then, *sums})
    except (EpireelError, OSError):
        return 0.0
