"""One verification, from the cheap checks to the dear ones."""

from contextlib import suppress

import pyarrow as pa

from epireel.common.progress import Progress
from epireel.common.text import counted
from epireel.converters.pipeline.discovery import discover
from epireel.converters.writing.side_files import readable_records, removed_from, trimmed
from epireel.converters.writing.transaction import unreferenced
from epireel.readers.episode import Episode
from epireel.readers.store import Store
from epireel.schema import catalog, files, layout
from epireel.schema.errors import DamageError, MissingFileError, StoreError
from epireel.schema.files import damage_in
from epireel.schema.snapshot import Snapshot, read_record, take_snapshot
from epireel.schema.storage import Storage
from epireel.verify.verdict import Verdict

# MERGED from integrity.py: A store against its own records.


_CONVERT = "`epireel convert SRC --out STORE --repair`"
_REPAIR = f"Restore it from a copy, or run {_CONVERT}."


def check_episode(data: Episode, verdict: Verdict) -> bool:
    """Whether its record and all its files are sound."""
    storage, path = data.store.storage, data.row["record"]
    try:
        record = data.record
    except StoreError as error:
        verdict.problems.append(str(error))
        return False
    problems = [f"{data.id}: {damage}. {_REPAIR}" for damage in damage_in(storage, record)]
    (expected,) = pa.Table.from_pylist([catalog.row_of(record, path)], catalog.SCHEMA).to_pylist()
    if (wrong := [name for name, value in expected.items() if data.row[name] != value]) and _exists(storage, path):
        problems.append(
            f"{data.id}: {storage.where(layout.CATALOG)} disagrees with {path} on {', '.join(wrong)}. "
            f"Delete the catalog, and run {_CONVERT} to write it again."
        )
    verdict.files += len(record.files)
    verdict.problems += problems
    return not problems


def check_side_files(data: Episode, checked: set[str], verdict: Verdict) -> None:
    """`checked` are the archives that other episodes share, and gains this one's."""
    with suppress(StoreError):  # its record's fault has been told
        for path in sorted(data.record.side_files.keys() - checked):
            checked.add(path)
            verdict.files += 1
            try:
                files.read_archive(data.store.storage, path)
            except StoreError as error:
                names = ", ".join(data.record.side_files[path])
                verdict.problems.append(f"{data.id}: {error}. It holds {names}. {_REPAIR}")


def note_unused_archives(storage: Storage, used: set[str], verdict: Verdict) -> None:
    with suppress(StoreError):  # a store that cannot be listed has had its notice
        if unused := sorted(set(filter(files.archive_at, storage.names(layout.SIDE_FILES))) - used):
            verdict.notices.append(
                f"No episode uses {unused[0]}"
                + (f" and {len(unused) - 1} more" if len(unused) > 1 else "")
                + ". Such side files are from a conversion that is running or was stopped, or from an episode whose "
                "record is lost, or which 1.0.0 has replaced."
            )


def note_unfinished_removals(storage: Storage, verdict: Verdict) -> None:
    with suppress(StoreError):  # a store that cannot be listed has had its notice
        snapshot = take_snapshot(storage)
        gone = removed_from(storage, snapshot.removed.values())
        if gone and trimmed(storage, readable_records(storage, snapshot.catalog["record"].to_pylist()), gone):
            verdict.notices.append(
                "Side files still have entries of episodes that were removed. `epireel remove STORE --finish` takes "
                "them out."
            )


def _exists(storage: Storage, record_path: str) -> bool:
    """False once a relabel has replaced the record that the catalog row was made from."""
    try:
        read_record(storage, record_path)
    except MissingFileError:
        return False
    return True


def check_store(storage: Storage, is_whole: bool, verdict: Verdict) -> None:
    """What belongs to no episode of the catalog: the marker, the catalog itself, and files beside it."""
    try:
        snapshot = take_snapshot(storage, check_records=True)
        strays = unreferenced(storage, snapshot)
    except StoreError as error:
        verdict.notices.append(f"Records and files that the catalog lacks were not looked for. {error}")
        return
    for fault in snapshot.unreadable.values():
        advice = f". {_REPAIR}" if isinstance(fault, DamageError) else ""
        (verdict.problems if is_whole else verdict.notices).append(f"An episode cannot be read: {fault}{advice}")
    _check_catalog(storage, snapshot, verdict)
    if strays:
        verdict.notices.append(
            f"No episode uses {', '.join(sorted(strays)[:3])}"
            + (f" and {len(strays) - 3} more" if len(strays) > 3 else "")
            + ". They are from a conversion that is running or was stopped, or from an episode whose record is lost."
        )


def _check_catalog(storage: Storage, snapshot: Snapshot, verdict: Verdict) -> None:
    made_up = f"The records make up for it, and {_CONVERT} writes it again."
    if snapshot.marker is None:
        verdict.notices.append(f"{storage.where(layout.MARKER)} is lost or damaged. {made_up}")
        return
    where = storage.where(layout.CATALOG)
    try:
        is_trusted = layout.checksum(storage.get(layout.CATALOG)) == snapshot.marker.catalog
    except MissingFileError:
        is_trusted = False
    if not is_trusted:
        verdict.notices.append(f"{where} is lost, damaged or out of date. {made_up}")
        return
    seen = take_snapshot(storage).catalog["record"].to_pylist()
    if unseen := sorted(set(snapshot.catalog["record"].to_pylist()) - set(seen)):
        verdict.problems.append(
            f"{where} passes for current, so readers miss {counted(len(unseen), 'newer record')}, such as "
            f"{unseen[0]}. Delete the catalog, and run {_CONVERT} to write it again."
        )


# MERGED from run.py: One verification, from the cheap checks to the dear ones.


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
    from epireel.verify.pictures import decode_all

    before = len(verdict.problems)
    for stream in data.record.streams:
        try:
            count, problems = decode_all(data, stream)
        except StoreError as error:
            count, problems = 0, [str(data.explained(error))]
        verdict.decoded = (verdict.decoded or 0) + count
        verdict.problems += problems
    return len(verdict.problems) == before
