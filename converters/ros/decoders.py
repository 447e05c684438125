"""The values in messages: ROS 1 and CDR through `rosbags`, protobuf through `mcap_protobuf`, and JSON.

A table has a column for each field, with nested ones as `pose.position.x`. A list of messages stays a list of structs.
"""

import base64
import json
import keyword
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import chain, count
from typing import Any

import numpy as np
import pyarrow as pa

from epireel.converters.api import json_column, limits, strict_json
from epireel.converters.ros.storage import Connection

_SEPARATOR = "=" * 80
_CONSTANT = re.compile(r"\S+\s+\w+\s*=")
_PLACEHOLDER = "structure_needs_at_least_one_member"
_DEPTH_UNITS = "uint8[] data\nfloat32 depth_units"
_MOST_FIELDS, _DEEPEST = 5000, 16
# Bags without definitions are from Humble or before. A few standard types changed between the releases.
_RELEASES = {"ros1": ("ros1_noetic",), "cdr": ("ros2_humble", "ros2_jazzy", "ros2_foxy", "ros2_dashing")}
_ROS_TYPES = {"bool": pa.bool_(), "string": pa.string(), "byte": pa.int8(), "char": pa.uint8()}
_PROTOBUF_TYPES = ("", "int32", "int64", "uint32", "uint64", "float64", "float32", "bool", "int32", "string")
"""By a field's `cpp_type`."""


class UndecodableError(Exception):
    """Why a topic has no values, as the rest of a sentence about it."""


@dataclass(frozen=True)
class Decoder:
    decode: Callable[[bytes], Any]
    """Each library has its own errors for a message that does not fit."""
    get: Callable[[Any, str], Any]
    """A field of a message, or None."""
    table: Callable[[list[Any], str], pa.Table]
    """Of these messages, without the named field."""

    def data_of(self, message: Any) -> memoryview:
        """The bytes of a picture."""
        data = self.get(message, "data")
        return memoryview(base64.b64decode(data) if isinstance(data, str) else data if data is not None else b"")


def type_name(name: str) -> str:
    """ROS 1 spells `sensor_msgs/msg/Image` as `sensor_msgs/Image`, and so do some writers of MCAP."""
    return name.replace("/", "/msg/") if name.count("/") == 1 else name


def decoder_for(connection: Connection, first: bytes) -> Decoder:
    """Where the bag has no definition, its `first` message chooses among the standard ones."""
    name, encoding, definition = type_name(connection.type), connection.encoding, connection.definition
    if len(definition) > limits.BAG_DEFINITION_BYTES:
        raise UndecodableError(f"has a definition over the limit of {limits.BAG_DEFINITION_BYTES >> 20} MiB")
    try:
        if encoding == "json":
            return Decoder(_json_object, dict.get, _json_table)
        if encoding == "protobuf":
            return _protobuf_decoder(name, definition)
        if encoding not in _RELEASES:
            raise UndecodableError(f"is encoded as {encoding!r}, and epireel reads ros1, cdr, protobuf and json")
        # An empty definition is a true one for a message without fields.
        if definition.strip() or (encoding == "ros1" and not first):
            text = definition.decode(errors="replace")
            decoder = _ros_decoder(name, encoding, connection.definition_encoding, text)
            if (name, encoding) == ("sensor_msgs/msg/Image", "ros1") and not _fits(decoder, first):
                # RealSense's recorder appends a field that its definition lacks.
                longer = _ros_decoder(name, encoding, "", re.sub(r"(?m)^uint8\[\] data\b", _DEPTH_UNITS, text, count=1))
                return longer if _fits(longer, first) else decoder
            return decoder
        return _standard_decoder(name, encoding, first)
    except UndecodableError:
        raise
    except Exception as error:  # each library has its own
        cause = str(error).partition("\n")[0].rstrip(":.")[:100]
        raise UndecodableError(f"has a definition of {name} that cannot be used ({cause})") from None


def _fits(decoder: Decoder, payload: bytes) -> bool:
    try:
        decoder.decode(payload)
    except Exception:
        return False
    return True


def _standard_decoder(name: str, encoding: str, first: bytes) -> Decoder:
    from rosbags.typesys import Stores, get_typestore

    decoder = None
    for release in _RELEASES[encoding]:
        if name in (store := get_typestore(Stores(release))).fielddefs:
            text, _ = store.generate_msgdef(name, ros_version=1 if encoding == "ros1" else 2)
            if _fits(decoder := _ros_decoder(name, encoding, "", text), first):
                break
    if decoder is None:
        raise UndecodableError(f"needs the definition of {name}, which is neither in the bag nor a standard one")
    return decoder


@lru_cache(256)
def _ros_decoder(name: str, encoding: str, language: str, text: str) -> Decoder:
    """Each type gets a store of its own, since a bag may hold two versions of another that it uses."""
    from rosbags.typesys import Stores, get_types_from_idl, get_types_from_msg, get_typestore

    types: dict[str, Any] = {}
    if language.endswith("idl"):
        for part in filter(str.strip, re.split(r"(?m)^=+\r?\nIDL: .*\n", text)):
            types |= get_types_from_idl(re.sub(r"(?m)^\s*#.*", "", part))
    else:
        types |= get_types_from_msg("\n".join(_field_lines(text, encoding)) + "\n", name)
    store, fields = get_typestore(Stores.EMPTY), count()
    types |= store.fielddefs

    def kind_of(node: Any, depth: int) -> pa.DataType:
        form, detail = node[0].name, node[1]
        if next(fields) > _MOST_FIELDS or depth > _DEEPEST:
            raise ValueError("it has too many fields")
        if form == "BASE":
            return _ROS_TYPES.get(detail[0]) or pa.type_for_alias(detail[0])
        if form == "NAME":
            return struct_of(detail, depth + 1)
        item = kind_of(detail[0], depth)
        if form == "ARRAY" and not pa.types.is_primitive(item):  # rosbags writes code for each item
            for _ in range(detail[1]):
                kind_of(detail[0], depth)
        return pa.list_(item)

    def struct_of(own: str, depth: int) -> pa.DataType:
        if own not in types:
            if own not in (standard := get_typestore(Stores(_RELEASES[encoding][0])).fielddefs):
                raise UndecodableError(f"needs the definition of {own}, which is neither in the bag nor a standard one")
            types[own] = standard[own]
        members = [(f"{key}_" if keyword.iskeyword(key) else key, node) for key, node in types[own][1]]
        return _struct([(key, kind_of(node, depth)) for key, node in members if key != _PLACEHOLDER])

    kind = struct_of(name, 0)
    store.register({key: value for key, value in types.items() if key not in store.fielddefs})
    decode = partial(store.deserialize_ros1 if encoding == "ros1" else store.deserialize_cdr, typename=name)
    return Decoder(decode, lambda message, key: getattr(message, key, None), partial(_table, kind, getattr))


def _field_lines(text: str, encoding: str) -> Iterator[str]:
    """Without comments, constants and defaults. ROS allows more spellings of those than the parser does."""
    for line in text.split("\n"):
        words = line.partition("#")[0].split()
        if words and words[0].startswith("==="):
            yield _SEPARATOR
        elif words and not _CONSTANT.match(line.strip()):
            # A byte has a sign only in ROS 1.
            yield re.sub(r"^byte\b", "uint8" if encoding == "cdr" else "int8", " ".join(words[:2]))


@lru_cache(256)
def _protobuf_decoder(name: str, definition: bytes) -> Decoder:
    from mcap.records import Schema
    from mcap_protobuf.decoder import DecoderFactory

    decode = DecoderFactory().decoder_for("protobuf", Schema(id=1, data=definition, encoding="protobuf", name=name))
    assert decode
    fields = count()

    def kind_of(field: Any, above: tuple[Any, ...]) -> pa.DataType:
        if next(fields) > _MOST_FIELDS:
            raise ValueError("it has too many fields")
        if field.type == field.TYPE_BYTES or field.message_type in above or len(above) > _DEEPEST:
            item = pa.binary()  # a type that holds itself stays serialised from there on
        elif field.message_type:
            item = struct_of(field.message_type, above)
        else:
            item = pa.type_for_alias(_PROTOBUF_TYPES[field.cpp_type])
        is_repeated = field.is_repeated if hasattr(field, "is_repeated") else field.label == field.LABEL_REPEATED
        return pa.list_(item) if is_repeated else item

    def struct_of(descriptor: Any, above: tuple[Any, ...]) -> pa.DataType:
        return _struct([(field.name, kind_of(field, (*above, descriptor))) for field in descriptor.fields])

    return Decoder(decode, _protobuf_field, partial(_table, struct_of(decode(b"").DESCRIPTOR, ()), _protobuf_field))


def _protobuf_field(message: Any, name: str) -> Any:
    field = None if message is None else message.DESCRIPTOR.fields_by_name.get(name)
    if field is None or (field.has_presence and not message.HasField(name)):
        return None
    value = getattr(message, name)
    if field.message_type and field.message_type.GetOptions().map_entry:
        return [value.GetEntryClass()(key=key, value=value[key]) for key in sorted(value)]
    return value


def _struct(members: list[tuple[str, pa.DataType]]) -> pa.DataType:
    return pa.struct(members) if members else pa.null()  # Parquet has no struct without members


def _table(kind: pa.DataType, get: Callable[[Any, str], Any], messages: list[Any], without: str) -> pa.Table:
    fields = [field for field in (kind if kind.num_fields else ()) if field.name != without]
    table = pa.table({f.name: _array(f.type, [get(each, f.name) for each in messages], get) for f in fields})
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    return table


def _array(kind: pa.DataType, values: list[Any], get: Callable[[Any, str], Any]) -> pa.Array:
    """A column at a time, which is several times faster than making a dict of each message."""
    if pa.types.is_null(kind):
        return pa.nulls(len(values))
    if pa.types.is_binary(kind):
        return pa.array([each.SerializeToString() if hasattr(each, "DESCRIPTOR") else each for each in values], kind)
    if not pa.types.is_nested(kind):
        return pa.array(values, kind)
    absent = [each is None for each in values]
    mask = pa.array(absent) if any(absent) else None
    if pa.types.is_struct(kind):
        members = [_array(field.type, [get(each, field.name) for each in values], get) for field in kind]
        return pa.StructArray.from_arrays(members, fields=list(kind), mask=mask)
    values = [() if each is None else each for each in values] if mask else values
    if values and isinstance(values[0], np.ndarray):
        items = pa.array(np.concatenate(values, dtype=values[0].dtype.newbyteorder("=")), kind.value_type)
    else:
        items = _array(kind.value_type, list(chain.from_iterable(values)), get)
    return pa.ListArray.from_arrays(pa.array(np.cumsum([0, *map(len, values)]), pa.int32()), items, mask=mask)


def _json_object(payload: bytes) -> dict[str, Any]:
    value = json.loads(payload)
    return value if isinstance(value, dict) else {"data": value}


def _json_table(messages: list[dict[str, Any]], without: str) -> pa.Table:
    flat = [dict(_json_leaves(message, "", 0)) for message in messages]
    keys = require_few_columns([key for key in dict.fromkeys(chain.from_iterable(flat)) if key != without])
    return pa.table({strict_json(key): json_column([message.get(key) for message in flat]) for key in keys})


def _json_leaves(members: dict[str, Any], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    for key, value in members.items():
        if isinstance(value, dict) and value and depth < _DEEPEST:
            yield from _json_leaves(value, f"{prefix}{key}.", depth + 1)
        else:
            yield prefix + key, value


def require_few_columns(names: list[str]) -> list[str]:
    if len(names) > _MOST_FIELDS:
        raise UndecodableError(f"has over {_MOST_FIELDS:,} different keys, which is the limit")
    return names


def joined(tables: list[pa.Table], lengths: list[int]) -> dict[str, pa.ChunkedArray]:
    """The columns of a topic's batches. Only in JSON may those differ in their keys and types."""
    if all(table.schema == tables[0].schema for table in tables):
        return dict(zip(tables[0].column_names, pa.concat_tables(tables).columns, strict=True))
    columns = {}
    for name in require_few_columns(list(dict.fromkeys(name for table in tables for name in table.column_names))):
        parts = [
            table.select([name]) if name in table.column_names else pa.table({name: pa.nulls(length)})
            for table, length in zip(tables, lengths, strict=True)
        ]
        try:
            columns[name] = pa.concat_tables(parts, promote_options="permissive")[name]
        except pa.ArrowException:
            columns[name] = pa.chunked_array([json_column([each for part in parts for each in part[0].to_pylist()])])
    return columns
