"""Which archives of side files no episode uses any more. The catalog does not name them, so records are read."""

from collections.abc import Collection

from epireel.schema import layout, side_files
from epireel.schema.errors import RemovedError, StoreError
from epireel.schema.snapshot import Snapshot, read_record
from epireel.schema.storage import Storage


def unused_archives(
    storage: Storage, snapshot: Snapshot, runs: set[str], old_records: list[str], committed: Collection[str]
) -> list[str]:
    """Of those that these runs wrote or the superseded records may name. `committed` are known to be in use."""
    listed = {
        path: archive
        for path in storage.names(layout.SIDE_FILES)
        if (archive := side_files.archive_at(path.removesuffix(layout.UNFINISHED_SUFFIX))) and path not in committed
    }
    outdated, shared = set(map(layout.slug_of, old_records)), {path for path in listed if not listed[path].owner}
    suspects = {path for path, archive in listed.items() if archive.run in runs or archive.owner in outdated}
    for path in old_records:
        if not shared <= suspects:
            named = _named_by(storage, path)
            suspects |= shared if named is None else shared & named
    if not suspects:
        return []
    current = [*snapshot.unreadable, *snapshot.catalog["record"].to_pylist()]
    owners = {listed[path].owner for path in suspects}
    # An episode's neighbours share its files, so starting there ends the search early.
    nearest = min(outdated, default="")
    first = sum(layout.slug_of(path) < nearest for path in current)
    for path in [*current[first:], *reversed(current[:first])]:
        if (slug := layout.slug_of(path)) in owners or not suspects.isdisjoint(shared):
            named = _named_by(storage, path)
            suspects -= {each for each in suspects if listed[each].owner in (None, slug)} if named is None else named
    return sorted(suspects)


def _named_by(storage: Storage, record: str) -> set[str] | None:
    """None where it cannot be read, and so may name any."""
    try:
        return set(read_record(storage, record)[0].side_files)
    except RemovedError:
        return set()
    except StoreError:
        return None
