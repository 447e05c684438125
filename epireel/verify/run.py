"""One verification, from the cheap checks to the dear ones."""

from epireel.common.progress import Progress
from epireel.converters.pipeline.discovery import discover
from epireel.readers.episode import Episode
from epireel.readers.store import Store
from epireel.schema.errors import StoreError
from epireel.verify.integrity import (
    check_episode,
    check_side_files,
    check_store,
    note_unfinished_removals,
    note_unused_archives,
)
from epireel.verify.verdict import Verdict


def verify(store: Store, deep: bool, against: tuple[str, ...], is_whole: bool, progress: Progress) -> Verdict:
    """`is_whole` is false for a selection, which need not have every recording under `against`."""
    found = discover(against, store.storage)  # first, so that a mistyped SRC costs no wait
    storage = store.storage
    verdict, damaged = Verdict(storage.name, len(store), decoded=0 if deep else None), set()
    verdict.notices += found.revisions
    archives: set[str] = set()
    check_store(storage, is_whole, verdict)
    with progress.counting("Checking", len(store), "episode"):
        for number in range(len(store)):
            data = store.episode(number)
            if not check_episode(data, verdict) or (deep and not _decodes(data, verdict)):
                damaged.add(number)
            check_side_files(data, archives, verdict)
            progress.advance(f"decoded {data.id}" if deep else None)
    if is_whole:
        note_unused_archives(storage, archives, verdict)
        note_unfinished_removals(storage, verdict)
    if against:
        from epireel.verify.originals import Originals

        Originals(store, damaged, is_whole, verdict).compare(against, found, progress)
    return verdict


def _decodes(data: Episode, verdict: Verdict) -> bool:
    from epireel.verify.frames import decode_all

    before = len(verdict.problems)
    for stream in data.record.streams:
        try:
            count, problems = decode_all(data, stream)
        except StoreError as error:
            count, problems = 0, [str(data.explained(error))]
        verdict.decoded = (verdict.decoded or 0) + count
        verdict.problems += problems
    return len(verdict.problems) == before
