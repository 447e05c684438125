"""Changing what a user says about episodes, under the store's lock."""

import json
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from msgspec.structs import replace

from epireel.common.progress import Progress
from epireel.common.text import plain_text, printable
from epireel.converters.writing import edit_log
from epireel.converters.writing.revisions import Versions, versions_of, write_labelled
from epireel.converters.writing.transaction import Transaction, transaction
from epireel.schema import layout
from epireel.schema.errors import DamageError, MissingFileError, StoreError, UsageError
from epireel.schema.record import Labels, Record, Removal, to_fields
from epireel.schema.snapshot import read_record, read_removal
from epireel.schema.storage import Storage

# MERGED from labels.py: Changing what a user says about episodes, under the store's lock.


Change = Callable[[Record, int], Labels]
"""It gets the record with a whole log of edits, and the time of the call, which is later than all in it."""
_MOST_TOLD = 10


def label_text(name: str, text: str | None) -> str | None:
    if text is not None and (not isinstance(text, str) or not plain_text(text).strip()):
        raise UsageError(f"{name} must be some text, not {text!r}.")
    return text and plain_text(text)


def label_flags(task: str | None, outcome: str | None) -> dict[str, str]:
    given = {"task": label_text("task", task), "outcome": label_text("outcome", outcome)}
    return {name: text for name, text in given.items() if text}


def label_episodes(
    storage: Storage,
    ids: Iterable[str],
    change: Change,
    progress: Progress,
    title: str | None = None,
    versions: Versions | None = None,
) -> list[str]:
    """Gives the episodes in which a reader would notice it."""
    with transaction(storage, progress) as writing:
        return _change_all(writing, ids, change, progress, title, versions or {})


def undo_last(storage: Storage, ids: list[str], progress: Progress) -> list[str]:
    """Take back the latest call that changed any of these episodes."""
    with transaction(storage, progress) as writing:
        times = [edit_log.last_change(_logged(writing, episode_id).labels) for episode_id in ids]
        if not (since := max((at or 0 for at in times), default=0)):
            raise UsageError("These episodes have no edit to take back.")
        taken: dict[str, str] = {}

        def change(record: Record, at: int) -> Labels:
            before, labels = record.labels, edit_log.undoing(record.labels, since, at)
            taken[record.id] = "; ".join(islice(edit_log.told_since(before, since), _MOST_TOLD))
            keys = [None, *before.shifted_keys]
            then, now = ({(key, mark) for key in keys for _, mark in each.marks_in(key)} for each in (before, labels))
            adds_rows = not now <= then or not {*labels.spans} <= {*before.spans}
            if adds_rows and any(edit.kind == "retimed" and edit.at > since for edit in before.edits):
                raise UsageError(f"{record.id} has other rows than at its last edit, so that cannot be taken back.")
            return labels

        changed = _change_all(writing, ids, change, progress, None, {})
    for episode_id in changed[:_MOST_TOLD]:
        progress.say(printable(f"Undone in {episode_id}: {taken[episode_id]}"))
    return changed


def _logged(writing: Transaction, episode_id: str) -> Record:
    if not writing.holds(episode_id):
        raise UsageError(f"{episode_id} is no longer in {writing.storage.name}.")
    record = read_record(writing.storage, writing.stored(episode_id, "record"))[0]
    return replace(record, labels=edit_log.logged(record))


def _change_all(
    writing: Transaction, ids: Iterable[str], change: Change, progress: Progress, title: str | None, versions: Versions
) -> list[str]:
    """All files are written before the first record is, so a wrong call or an early end changes nothing."""
    ids, at, earliest = list(ids), 0, time.time_ns()
    while at < earliest:  # once more, if an edit came from a clock that is ahead: a call has one time, for its undo
        at, edited, noticed = earliest, dict[str, Labels](), list[str]()
        for episode_id in ids:
            record = _logged(writing, episode_id)
            earliest = edit_log.next_time(record.labels, earliest)
            if (labels := change(record, earliest)) != record.labels:
                edited[episode_id] = labels
                noticed += [episode_id] if edit_log.effect(labels) != edit_log.effect(record.labels) else []
    prepared = []
    with progress.counting(title or "", len(edited) if title else 0, "episode"):
        for episode_id, labels in edited.items():
            own = {digest: versions[digest] for digest in labels.columns.values() if digest in versions}
            prepared.append(json.dumps(_prepare(writing, episode_id, labels, own)))  # as text, since that is small
            progress.advance()
    for fields in prepared:
        writing.commit(json.loads(fields))
    return noticed


def relabel(writing: Transaction, episode_id: str, change: Change, versions: Versions, news: Mapping[str, str]) -> bool:
    """Whether a reader would notice other labels. `news` are further fields of the record to set."""
    record = _logged(writing, episode_id)
    labels = change(record, edit_log.next_time(record.labels, time.time_ns()))
    if news or labels != record.labels or record.has_outdated_mask:
        own = versions_of(writing.storage, record)
        lacking = {digest: place for digest, place in versions.items() if digest not in own}
        writing.commit(_prepare(writing, episode_id, labels, lacking) | dict(news))
    return record.has_outdated_mask or edit_log.effect(labels) != edit_log.effect(record.labels)


def _prepare(writing: Transaction, episode_id: str, labels: Labels, versions: Versions) -> dict[str, Any]:
    """The fields of the new record. Those that do not change stay as they stand, unknown ones too."""
    record, fields = read_record(writing.storage, writing.stored(episode_id, "record"))
    before = to_fields(record)
    after = to_fields(write_labelled(writing.storage, writing.run, record, labels, versions, writing.begin))
    news = {name: value for name, value in after.items() if value != before[name]}
    return fields | news | {"labels": fields["labels"] | after["labels"]}


# MERGED from remembering.py: What a run learns of an episode that it skips. Its labels and its data stay as they are.


def remember(writing: Transaction, episode_id: str, stamp: str | None, news: Mapping[str, Any]) -> None:
    """`stamp` is that of the files whose content was found unchanged, and `news` are further fields of the record."""
    if not writing.holds(episode_id):
        removal = read_removal(writing.storage, writing.before.removed[layout.record_key(episode_id)])
        known = {name: value for name, value in news.items() if name in Removal.__struct_fields__}
        if (later := replace(removal, stamp=stamp or removal.stamp, **known)) != removal:
            writing.remove(later)
        return
    try:
        record, fields = read_record(writing.storage, writing.stored(episode_id, "record"))
    except StoreError:
        return  # it is skipped all the same, and verify tells of its record
    amended = fields | {"fingerprint": fields["fingerprint"] | {"stamp": stamp or record.fingerprint.stamp}, **news}
    if amended != fields:
        writing.commit(amended)


def keep_removal(writing: Transaction, record: Record) -> None:
    """Before another recording takes a removed one's id. The removal lives on under an id that no recording has."""
    path = writing.before.removed.get(layout.record_key(record.id)) if writing.before.removed else None
    with suppress(MissingFileError, DamageError):  # such a one tells nothing
        removal = read_removal(writing.storage, path) if path and not writing.holds(record.id) else None
        if removal and removal.content_digest and removal.content_digest != record.content_digest:
            writing.remove(replace(removal, id=f"{removal.id} (formerly, {removal.content_digest:.8})"))
