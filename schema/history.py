"""The files of a store's history: the log of calls, the tags, and the names of versions.

A *state* of a store is the set of its current records. Records never change, so their paths describe it. Each call
lists the records that it replaced, and so any earlier state follows from the present one. Neither the log nor a tag
holds a user's text, so a removal has nothing to erase in them.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from enum import StrEnum

import msgspec
import pyarrow as pa
from msgspec import Struct

from epireel.schema import columns, layout
from epireel.schema.errors import DamageError, MissingFileError, UsageError
from epireel.schema.record import Count, to_fields
from epireel.schema.record_file import decode_fields, encode_record
from epireel.schema.storage import Storage

_VERSION = re.compile(r"(\d{1,18})-([0-9a-f]{10})", re.ASCII)
_TAG_NAME = re.compile(r"[A-Za-z0-9][\w.+-]{0,99}", re.ASCII)
_TAG_METADATA = b"epireel.tag"
_CALLS_AT_ONCE = 16
NAMING_COLUMNS = ("record", "arrays", "table", "task", "outcome")


class Kind(StrEnum):
    ADD_COLUMN = "add-column"
    CHECK = "check"
    CONVERT = "convert"
    LABEL = "label"
    REDO = "redo"
    REMOVE = "remove"
    SHIFT = "shift"
    UNDO = "undo"


class Effect(StrEnum):
    ADDED = "added"
    CHANGED = "changed"
    REMOVED = "removed"
    NONE = ""
    """The record has changed, but no reader would notice."""


class Change(Struct, frozen=True, array_like=True):
    """One new record, and the one that it replaced, by their numbers. `before` is 0 if there was none."""

    key: str
    before: Count
    after: Count
    effect: str

    @property
    def old_path(self) -> str | None:
        return layout.numbered_record(self.key, self.before) if self.before else None

    @property
    def new_path(self) -> str:
        return layout.numbered_record(self.key, self.after)

    @property
    def digest(self) -> int:
        return digest_of(filter(None, [self.old_path, self.new_path]))


class Call(Struct, frozen=True, kw_only=True):
    """An entry of the log."""

    number: Count
    run: str
    kind: str
    at: Count
    """In Unix nanoseconds. The edits that it made have the same time, except those of a conversion."""
    summary: str = ""
    takes_back: Count | None = None
    """For an undo or a redo, the number of that call, if it is in the log."""
    stopped: bool = False
    before: Count
    """The digest of the state that it found."""
    follows: str = ""
    """The version of that state."""
    changes: list[Change] = []
    """In the order of writing."""
    findings: Count = 0
    """The number of the call whose file of findings counts after this one, or 0 if there is none."""
    earlier_findings: Count = 0
    """The same before it."""

    @property
    def changes_findings(self) -> bool:
        return self.findings != self.earlier_findings

    @property
    def has_effect(self) -> bool:
        """Only then does it go into the log."""
        return bool(self.changes) or self.changes_findings

    @property
    def is_atomic(self) -> bool:
        """Readers see none of it until it ends. A conversion shows each episode at once, and a removal hides all."""
        return self.kind not in (Kind.CONVERT, Kind.REMOVE)

    @property
    def after(self) -> int:
        digest = self.before
        for change in self.changes:
            digest ^= change.digest
        return digest

    @property
    def version(self) -> str:
        return self.version_of(self.after)

    def version_of(self, digest: int) -> str:
        """The name of a state that this call made. The run's token tells apart two copies that were edited alike."""
        return _version(self.number, digest ^ int(self.run, 16))

    def keys(self, effect: Effect) -> set[str]:
        return {change.key for change in self.changes if change.effect == effect}


def digest_of(records: Iterable[str]) -> int:
    """Of a state. It is an XOR, so that a change can be applied to it, or taken out."""
    digest = 0
    for path in records:
        digest ^= int.from_bytes(hashlib.blake2b(path.encode(), digest_size=5).digest())
    return digest


def unlogged_version(catalog: pa.Table, other_records: Iterable[str]) -> str:
    """The name of a state that no call of the log has made. Two stores may have the same paths, so rows count too."""
    rows = zip(*(catalog[name].to_pylist() for name in NAMING_COLUMNS), strict=True)
    return _version(0, digest_of([*map(json.dumps, rows), *other_records]))


def _version(number: int, digest: int) -> str:
    return f"{number}-{digest:010x}"


def number_in(version: str) -> int | None:
    """The number of the call that made a version. None if the text is not a version."""
    match = _VERSION.fullmatch(version)
    return int(match[1]) if match else None


def changes_of(before: Iterable[str], written: Iterable[str], effects: Mapping[str, str]) -> list[Change]:
    """From the records of a state, and the new ones in the order of writing. `effects` is by the new paths."""
    numbers, changes = dict(filter(None, map(layout.split_record_path, before))), []
    for path in written:
        if (parts := layout.split_record_path(path)) and parts[1] > (last := numbers.get(parts[0], 0)):
            changes.append(Change(parts[0], last, parts[1], effects[path]))
            numbers[parts[0]] = parts[1]
    return changes


def encode_call(call: Call) -> bytes:
    return encode_record(to_fields(call))


def read_call(storage: Storage, number: int) -> Call | None:
    """None if it is lost or damaged."""
    path = layout.call_path(number)
    try:
        return msgspec.convert(decode_fields(storage.get(path), storage.where(path)), Call)
    except (MissingFileError, DamageError, msgspec.ValidationError):
        return None


def last_number(storage: Storage) -> int:
    return max(numbers_in(storage, layout.CALLS), default=0)


def numbers_in(storage: Storage, folder: str) -> list[int]:
    """Of the calls after which its files are named."""
    paths = storage.names(folder) if storage.can_list else []
    names = (path.rpartition("/")[2].removesuffix(".json") for path in paths)
    return [int(name) for name in names if name.isdecimal()]


def calls_from(storage: Storage, newest: int) -> Iterator[Call]:
    """Newest first, without those that cannot be read."""
    for first in range(newest, 0, -_CALLS_AT_ONCE):
        numbers = range(first, max(first - _CALLS_AT_ONCE, 0), -1)
        yield from filter(None, storage.map(lambda number: read_call(storage, number), numbers))


class Tag(Struct, frozen=True):
    name: str
    version: str
    at: Count
    digest: Count
    records: list[str] = []


def checked_tag_name(name: object) -> str:
    if not isinstance(name, str) or not is_tag_name(name):
        raise UsageError(
            f"{name!r:.120} cannot be a tag. Use up to 100 ASCII letters, digits and _ . + -, begin with a letter or a "
            "digit, and do not use the form of a version."
        )
    return name


def is_tag_name(name: str) -> bool:
    return bool(_TAG_NAME.fullmatch(name)) and number_in(name) is None


def encode_tag(tag: Tag) -> bytes:
    metadata = {_TAG_METADATA: msgspec.json.encode(msgspec.structs.replace(tag, records=[]))}
    table = pa.table({"record": pa.array(sorted(tag.records), pa.string())}, metadata=metadata)
    return columns.encode_table(table)


def read_tag(storage: Storage, name: str) -> Tag:
    """Raises MissingFileError if there is none."""
    data = storage.get(path := layout.tag_path(name))
    try:
        table = columns.decode_table(data)
        tag = msgspec.json.decode(table.schema.metadata[_TAG_METADATA], type=Tag)
        records = table["record"].to_pylist()
        if digest_of(records) != tag.digest:
            raise ValueError("it does not match its checksum")
    except (pa.ArrowException, OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamageError(
            f"{storage.where(path)} is damaged: {error}. Restore it from a copy, or delete the tag with "
            f"`epireel tag STORE {name} --delete`."
        ) from None
    return msgspec.structs.replace(tag, name=name, records=records)


def tag_names(storage: Storage) -> list[str]:
    names = (path.rpartition("/")[2].rpartition(".") for path in storage.names(layout.TAGS))
    return sorted(name for name, _, suffix in names if suffix == "parquet" and is_tag_name(name))


def read_tags(storage: Storage) -> list[Tag]:
    """Oldest first."""
    return sorted(storage.map(lambda name: read_tag(storage, name), tag_names(storage)), key=lambda tag: tag.at)
