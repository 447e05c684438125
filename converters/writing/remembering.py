"""What a run learns of an episode that it skips. Its labels and its data stay as they are."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from epireel.converters.writing.transaction import Transaction
from epireel.schema import layout
from epireel.schema.errors import DamageError, MissingFileError, StoreError
from epireel.schema.record import Record, Removal
from epireel.schema.snapshot import read_record, read_removal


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
