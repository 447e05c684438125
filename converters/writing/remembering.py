"""What a run learns of an episode that it skips. Its labels and its data stay as they are."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from ...schema import layout
from ...schema.errors import StoreError
from ...schema.snapshot import read_record, read_removal
from .transaction import Transaction


def remember(writing: Transaction, episode_id: str, stamp: str | None, news: Mapping[str, Any]) -> None:
    """`stamp` is that of the files whose content was found unchanged, and `news` are further fields of the record."""
    if not writing.holds(episode_id):
        removal = read_removal(writing.storage, writing.before.removed[layout.record_key(episode_id)])
        if stamp and stamp != removal.stamp:
            writing.remove(replace(removal, stamp=stamp))
        return
    try:
        record, fields = read_record(writing.storage, writing.stored(episode_id, "record"))
    except StoreError:
        return  # it is skipped all the same, and verify tells of its record
    amended = fields | {"fingerprint": fields["fingerprint"] | {"stamp": stamp or record.fingerprint.stamp}, **news}
    if amended != fields:
        writing.commit(amended)
