"""A record as bytes, and what makes one valid."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec

from epireel.schema import FORMAT_VERSION, jsontext, layout
from epireel.schema.errors import DamageError, RemovedError, StoreError, TooNewError
from epireel.schema.record import Record, Removal, Requirement, bounds

UNDERSTOOD_REQUIREMENTS = frozenset(name.value for name in Requirement)

_OPENING = b'{"checksum":"'
_BODY_START = len(_OPENING) + 64 + len(b'",')


def encode_record(fields: Mapping[str, Any]) -> bytes:
    """Strict JSON whose first member is the SHA-256 of all the bytes after it."""
    body = json.dumps(fields, allow_nan=False, ensure_ascii=False, separators=(",", ":")).encode()[1:] + b"\n"
    return _OPENING + layout.checksum(body).encode() + b'",' + body


def decode_fields(data: bytes, where: str) -> dict[str, Any]:
    """Every field of a record, known or not."""
    body = data[_BODY_START:]
    if data[:_BODY_START] != _OPENING + layout.checksum(body).encode() + b'",':
        raise DamageError(f"{where} does not match its checksum")
    try:
        fields: dict[str, Any] = msgspec.json.decode(b"{" + body)
    except (ValueError, RecursionError) as error:
        raise DamageError(f"{where} is not a record: {error}") from None
    return fields


def parse_record(fields: Mapping[str, Any], where: str) -> Record:
    if unmet := unmet_requirements(fields, where):
        raise unmet
    try:
        if isinstance(requires := fields.get("requires"), list) and Requirement.REMOVED in requires:
            raise RemovedError(f"{msgspec.convert(fields, Removal).id} was removed from the store ({where}).")
        record = msgspec.convert(fields, Record)
    except msgspec.ValidationError as error:
        raise DamageError(f"{where} is not a valid record: {error}") from None
    if problem := _inconsistency(record):
        raise DamageError(f"{where} is not a valid record: {problem}")
    return record


def unmet_requirements(fields: Mapping[str, Any], where: str) -> StoreError | None:
    """The error for a record's fields or a catalog row that this version cannot read, else None."""
    version, requires = fields.get("format_version"), fields.get("requires")
    unknown = (
        [str(name) for name in requires if str(name) not in UNDERSTOOD_REQUIREMENTS] if type(requires) is list else []
    )
    if isinstance(version, int) and version > FORMAT_VERSION:
        unknown.append(f"format version {version}")
    message = (
        f"{jsontext.strict(fields.get('id'))} requires {', '.join(unknown)} ({where}). Upgrade epireel to read it."
    )
    return TooNewError(message, episode=fields.get("id")) if unknown else None


def _inconsistency(record: Record) -> str | None:
    for path in (record.arrays, record.table, *record.signals.values(), *record.files):
        if not layout.stays_inside(path) or layout.revision_of(path) is None or path.startswith(layout.HISTORY):
            return f"{path!r} is not the name of a data file"
    unshifted = (record.unshifted.table, record.unshifted.packets) if record.unshifted else ()
    if not {record.table, *record.signals.values(), *unshifted} <= record.files.keys():
        return "a table has no checksum"
    if record.streams.keys() != {name for name, key in record.keys.items() if key.is_picture}:
        return "its streams and keys disagree"
    for name, key in record.keys.items():
        if key.absent and (len(key.shape) != 1 or max(key.absent) >= key.shape[0]):
            return f"{name} lacks an element that it cannot have"
    for name, stream in record.streams.items():
        if len(stream.chunks) != -(-record.frames // stream.chunk_rows):
            return f"the chunks of {name} do not cover its rows"
        if any(record.chunk_path(name, number) not in record.files for number in range(len(stream.chunks))):
            return f"a chunk of {name} has no checksum"
    pairs = [
        *bounds(record.bad_spans + record.task_spans + record.labels.spans + (record.held_out or [])).tolist(),
        *(record.segments or []),
        *record.no_action,
    ]
    if any(not start < stop <= record.frames for start, stop in pairs):
        return "an interval lies outside its rows"
    return None
