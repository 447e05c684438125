"""Erasing removed episodes from every version of a store, with their entries in the side files that others share.

Each step can be repeated, so that the next writer finishes a removal that was killed. The episode's own record goes
last, since it says what to erase. A small record of the removal stays, so that a later conversion recognizes the
recording and skips it. A copy of that takes the place of each of the episode's records in the history.
"""

from collections import defaultdict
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

_Records = Mapping[str, Record | None]
"""By path. None for one that cannot be read."""


def still_to_remove(writing: Transaction) -> list[str]:
    """The episodes of the call that have no record of their removal yet."""
    going = [change for change in writing.call.changes if change.effect == Effect.REMOVED]
    present = set(writing.storage.names(layout.RECORDS)) if going else set()
    paths = {change.old_path for change in going if change.new_path not in present}
    rows = writing.before.catalog.select(["id", "record"]).to_pylist() if paths else []
    return [row["id"] for row in rows if row["record"] in paths]


def erase(writing: Transaction, checks_all: bool = False) -> set[str]:
    """Carry out the call if it is a removal, and finish any earlier one. Gives the paths of the erased records.

    With `checks_all`, it also looks for what an earlier release has left of removed episodes.
    """
    is_removal = writing.call.kind == Kind.REMOVE
    is_unfinished = any(layout.key_of(path) in writing.before.removed for path in writing.unmoved_before)
    if not (is_removal or is_unfinished or (checks_all and writing.before.removed)):
        return set()
    if is_removal:
        writing.begin()
    storage = writing.storage
    replaced = dict(retention.read_records(storage, retention.replaced_records(storage, writing.now())))
    if ids := still_to_remove(writing):
        formers = _FormerRecordings(writing, replaced)
        for episode_id in ids:
            _record_removal(writing, episode_id, formers)
        replaced |= retention.read_records(storage, [writing.stored(episode_id, "record") for episode_id in ids])
    now = writing.now()
    removals = list(readable_removals(storage, now.removed.values()))
    doomed = _doomed(writing, replaced, removals)
    kept = {path: record for path, record in replaced.items() if path not in doomed and record}
    slugs = set(map(layout.slug_of, doomed))
    candidates = [path for path in retention.unreferenced(storage, now) if layout.slug_of(path) in slugs]
    writing.delete(retention.unused_data(storage, now, kept, candidates))
    writing.delete(retention.unused_archives(storage, now, kept, lambda _, archive: archive.owner in slugs))
    if any(map(files.is_shared, storage.names(layout.SIDE_FILES))):
        _trim_the_others(writing, now, kept, [record for path in doomed if (record := replaced.get(path))], removals)
        _delete_untrimmed(writing, doomed)
    for path in sorted(doomed, key=layout.record_number):
        removal, record = doomed[path], replaced.get(path)
        stand_in = replace(removal, id=record.id if record else removal.id, also=[], spared=[], replaces_a_version=True)
        _replace_in_history(writing, path, to_fields(stand_in))
    return set(doomed)


def _doomed(writing: Transaction, replaced: _Records, removals: list[Removal]) -> dict[str, Removal]:
    """The records to erase. A lost one is not listed, but its files must go too."""
    by_key, going = {layout.record_key(each.id): each for each in removals}, writing.call.keys(Effect.REMOVED)
    lost = [change.old_path for change in writing.call.changes if change.old_path and change.key in going]
    own = ((path, by_key.get(layout.key_of(path))) for path in (*lost, *replaced))
    others = {path: each for each in removals for path in each.also if path in replaced}
    return others | {path: removal for path, removal in own if removal and path not in removal.spared}


class _FormerRecordings:
    """The recordings that ids had before an overwrite. After a renumbering, each is now under another id."""

    def __init__(self, writing: Transaction, replaced: _Records) -> None:
        going = writing.call.keys(Effect.REMOVED)
        rows = writing.before.catalog.select(["record", "content_digest"]).to_pylist()
        staying = {row["content_digest"] for row in rows if layout.key_of(row["record"]) not in going} - {None}
        versions = defaultdict[tuple[str, str], dict[str, Record]](dict)
        for path, record in replaced.items():
            if not record:
                continue
            if not writing.holds(record.id) or writing.stored(record.id, "fingerprint") != record.fingerprint.content:
                versions[record.id, record.fingerprint.content][path] = record
        self._by_word = defaultdict[str, list[tuple[Record, list[str]]]](list)
        self._elsewhere = defaultdict[str, list[tuple[str | None, list[str]]]](list)
        self._by_uncut_id = defaultdict[str, list[tuple[Record, list[str]]]](list)
        self._storage = writing.storage
        for (episode_id, _), records in versions.items():
            record = records[max(records, key=layout.record_number)]
            self._by_uncut_id[layout.uncut_id(episode_id)].append((record, list(records)))
            digests = _digests_of(Content(writing.storage, record))
            if digests.get("content_digest") in staying:
                self._elsewhere[episode_id].append((digests["content_digest"], list(records)))
                continue
            for word in " ".join(digests.values()).split():
                self._by_word[word].append((record, list(records)))

    def under_other_ids(self, content: Content, digests: Mapping[str, str]) -> list[str]:
        """The records of other ids that are this recording, unless a duplicate of it stays in the store."""
        words, own = " ".join(digests.values()).split(), content.record.id
        candidates = {paths[0]: (record, paths) for word in words for record, paths in self._by_word.get(word, ())}
        found = []
        for record, paths in candidates.values():
            with suppress(StoreError):
                found += paths if record.id != own and content.is_recording_of(Content(self._storage, record)) else []
        start, stop = content.record.source_rows
        for record, paths in self._by_uncut_id[layout.uncut_id(own)]:  # as an earlier mapping had cut it
            first, last = record.source_rows
            found += paths if record.id != own and first < stop and start < last else []
        return list(dict.fromkeys(found))

    def still_in_the_store(self, episode_id: str, content_digest: str | None) -> list[str]:
        """The records of this id that are another recording, which stays."""
        return [path for digest, paths in self._elsewhere[episode_id] if digest != content_digest for path in paths]


def _digests_of(content: Content) -> dict[str, str]:
    """Records of earlier releases have none."""
    if stored := {name: value for name in DIGEST_FIELDS if (value := getattr(content.record, name))}:
        return stored
    with suppress(StoreError):
        return content.digests()
    return {}


def _record_removal(writing: Transaction, episode_id: str, formers: _FormerRecordings) -> None:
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
        removal = replace(removal, source_rows=record.mapping.rows if record.mapping else None)
        content = Content(storage, record)
        digests = _digests_of(content)
        removal = replace(removal, **digests, also=formers.under_other_ids(content, digests))
        removal = replace(removal, pictures_digest=content.pictures_digest())
    removal = replace(removal, spared=formers.still_in_the_store(episode_id, removal.content_digest))
    try:
        writing.remove(removal)
    except FullError:
        writing.delete([row["arrays"], row["table"], layout.signals_folder(row["arrays"])])
        writing.remove(removal)


def _trim_the_others(
    writing: Transaction, now: Snapshot, kept: _Records, erased: list[Record], removals: list[Removal]
) -> None:
    """Cut the entries of removed episodes out of the side files of the remaining ones, in every version."""
    storage, rows = writing.storage, now.catalog.select(["source", "record"]).to_pylist()
    gone = [AbsentEpisode.of(record) for record in erased if layout.record_key(record.id) in now.removed]
    gone += map(AbsentEpisode.of_removal, removals)
    sources = {source for source in {row["source"] for row in rows} if any(each.may_be_of(source) for each in gone)}
    found = retention.read_records(storage, (row["record"] for row in rows if row["source"] in sources))
    current = {path: record for path, record in found if record}
    versions = {path: record for path, record in {**kept, **current}.items() if record}
    archives = Archives(writing)
    contents = trimmed(storage, versions.values(), gone)
    # Under an id that stays, the recording has entries only in the archives from before that id was given to another.
    if moved := [record for record in erased if layout.record_key(record.id) not in now.removed]:
        in_use = {(record.id, path) for record in versions.values() for path in record.side_files}
        old = {path for record in moved for path in record.side_files if (record.id, path) not in in_use}
        users = [record for record in versions.values() if not old.isdisjoint(record.side_files)]
        more = trimmed(storage, users, [*gone, *map(AbsentEpisode.of, moved)])
        contents |= {path: data for path, data in more.items() if path in old}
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
