"""Erasing removed episodes from every version of a store, with their entries in the side files that others share.

Each step can be repeated, so that the next writer finishes a removal that was killed. The episode's own record goes
last, since it says what to erase. A small record of the removal stays, so that a later conversion recognizes the
recording and skips it. A copy of that takes the place of each of the episode's records in the history.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress

from msgspec.structs import replace

from epireel.converters.formats.entries import digest
from epireel.converters.writing import retention
from epireel.converters.writing.content import DIGEST_FIELDS, Content
from epireel.converters.writing.side_files import AbsentEpisode, Archives, readable_removals, trimmed
from epireel.converters.writing.transaction import Transaction
from epireel.schema import FORMAT_VERSION, files, layout
from epireel.schema.errors import FullError, StoreError
from epireel.schema.history import Effect, Kind
from epireel.schema.record import Record, Removal, Requirement, to_fields
from epireel.schema.record_file import encode_record
from epireel.schema.snapshot import Snapshot, read_record
from epireel.schema.storage import Storage

_Records = Mapping[str, Record | None]
"""By path. None for one that cannot be read."""


def still_to_remove(writing: Transaction) -> list[str]:
    """The episodes of the call that have no record of their removal yet."""
    going = [change for change in writing.call.changes if change.effect == Effect.REMOVED]
    present = set(writing.storage.names(layout.RECORDS)) if going else set()
    paths = {change.old_path for change in going if change.new_path not in present}
    rows = writing.before.catalog.select(["id", "record"]).to_pylist() if paths else []
    return [row["id"] for row in rows if row["record"] in paths]


def erase(writing: Transaction, checks_all: bool = False) -> None:
    """Carry out the call if it is a removal, and finish any earlier one whose episodes' records are still there.

    With `checks_all`, it also looks for entries that an earlier release has left in side files.
    """
    is_removal = writing.call.kind == Kind.REMOVE
    is_unfinished = any(layout.key_of(path) in writing.before.removed for path in writing.unmoved_before)
    if not (is_removal or is_unfinished or (checks_all and writing.before.removed)):
        return
    if is_removal:
        writing.begin()
    for episode_id in still_to_remove(writing):
        _record_removal(writing, episode_id)
    storage, now = writing.storage, writing.now()
    removals = {layout.record_key(each.id): each for each in readable_removals(storage, now.removed.values())}
    replaced = dict(retention.read_records(storage, retention.replaced_records(storage, now)))
    going = writing.call.keys(Effect.REMOVED)
    # A lost record is not listed, but its files must go too.
    lost = {change.old_path: None for change in writing.call.changes if change.old_path and change.key in going}
    doomed = {path: removals[key] for path in lost | replaced if (key := layout.key_of(path)) in removals}
    doomed |= _under_other_ids(storage, now, replaced, list(doomed.values()))
    kept = {path: record for path, record in replaced.items() if path not in doomed and record}
    slugs = set(map(layout.slug_of, doomed))
    candidates = [path for path in retention.unreferenced(storage, now) if layout.slug_of(path) in slugs]
    writing.delete(retention.unused_data(storage, now, kept, candidates))
    own = retention.unused_archives(storage, now, kept, lambda _, archive: archive.owner in slugs)
    writing.delete(own)
    if any(map(files.is_shared, storage.names(layout.SIDE_FILES))):
        gone = [
            AbsentEpisode.of(record)
            for path in doomed
            if (record := replaced.get(path)) and record.id == doomed[path].id
        ]
        _trim_the_others(writing, now, kept, [*gone, *map(AbsentEpisode.of_removal, removals.values())])
        _delete_untrimmed(writing, doomed)
    for path, removal in sorted(doomed.items(), key=lambda item: layout.record_number(item[0])):
        _replace_in_history(writing, path, to_fields(replace(removal, replaces_a_version=True)))


def _record_removal(writing: Transaction, episode_id: str) -> None:
    """It starts from the catalog, so that an episode with a damaged record can be removed too."""
    storage, row = writing.storage, {name: writing.stored(episode_id, name) for name in ("arrays", "table")}
    removal = Removal(
        format_version=FORMAT_VERSION,
        requires=[Requirement.REMOVED.value],
        id=episode_id,
        at=writing.call.at,
        stamp=writing.stored(episode_id, "stamp"),
        lineage=[writing.stored(episode_id, "fingerprint")],
        **{name: writing.stored(episode_id, name) for name in DIGEST_FIELDS},
    )
    with suppress(StoreError):
        record = writing.read(episode_id)[0]
        removal = replace(removal, lineage=record.lineage, texts=sorted(map(digest, AbsentEpisode.of(record).texts)))
        content = Content(storage, record)
        removal = replace(removal, **{} if record.content_digest else content.digests())
        removal = replace(removal, pictures_digest=content.pictures_digest())
    try:
        writing.remove(removal)
    except FullError:
        writing.delete([row["arrays"], row["table"], layout.signals_folder(row["arrays"])])
        writing.remove(removal)


def _under_other_ids(
    storage: Storage, now: Snapshot, replaced: _Records, removals: Iterable[Removal]
) -> dict[str, Removal]:
    """The earlier versions of other ids that held a removed recording, as before a dataset was renumbered."""
    staying = set(now.catalog["content_digest"].to_pylist())
    by_content = {each.content_digest: each for each in removals if each.content_digest and each.pictures_digest}
    found = {}
    for path, record in replaced.items():
        if record and record.content_digest not in staying and (removal := by_content.get(record.content_digest or "")):
            # If its pictures cannot be read, a removal that was killed has deleted them.
            found[path] = removal
            with suppress(StoreError):
                if Content(storage, record).pictures_digest() != removal.pictures_digest:
                    del found[path]
    return found


def _trim_the_others(writing: Transaction, now: Snapshot, kept: _Records, gone: list[AbsentEpisode]) -> None:
    """Cut the entries of removed episodes out of the side files of the remaining ones, in every version."""
    storage, rows = writing.storage, now.catalog.select(["source", "record"]).to_pylist()
    sources = {source for source in {row["source"] for row in rows} if any(each.may_be_of(source) for each in gone)}
    found = retention.read_records(storage, (row["record"] for row in rows if row["source"] in sources))
    current = {path: record for path, record in found if record}
    versions = {path: record for path, record in {**kept, **current}.items() if record}
    archives = Archives(writing)
    contents = trimmed(storage, versions.values(), gone)
    archives.commit(current.values(), contents)
    for path, record in versions.items():
        if contents.keys() & record.side_files.keys():
            side_files = archives.with_contents(record, contents, record.side_files)
            if side_files != record.side_files:
                _replace_in_history(writing, path, read_record(storage, path)[1] | {"side_files": side_files})


def _delete_untrimmed(writing: Transaction, doomed: Iterable[str]) -> None:
    storage, now = writing.storage, writing.now()
    others = set(retention.replaced_records(storage, now)).difference(doomed)
    kept = [path for path, record in retention.read_records(storage, others) if record]
    owners = {None, *map(layout.slug_of, now.records)}
    writing.delete(retention.unused_archives(storage, now, kept, lambda _, archive: archive.owner in owners))


def _replace_in_history(writing: Transaction, path: str, fields: Mapping[str, object]) -> None:
    """The only place where a record changes."""
    writing.write(layout.in_history(path), encode_record(fields))
    writing.delete([path])
