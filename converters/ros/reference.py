"""The reference reading of a bag: through the readers of `rosbags` and `mcap`, and plain SQL, a message at a time.

It takes these from the record as given: which topics are kept and under which names, the clock, and the topic that
gives the rows. It shares with the conversion only the libraries that decode a message's bytes.
"""

import dataclasses
import json
import re
import shutil
import sqlite3
import statistics
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import zstandard
from mcap.records import Channel, Message, Schema
from mcap.stream_reader import StreamReader
from rosbags.rosbag1 import Reader
from rosbags.typesys import Stores, get_types_from_idl, get_types_from_msg, get_typestore

from epireel.converters.api import Original, PlainEpisode, PlainStream, as_float32, closest
from epireel.converters.ros.reference_pictures import PlainCamera

_ZSTD = b"\x28\xb5\x2f\xfd"
_STANDARD = (Stores.ROS2_HUMBLE, Stores.ROS2_JAZZY, Stores.ROS2_FOXY, Stores.ROS2_DASHING)
_Values = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class _Raw:
    topic: str
    type: str
    encoding: str
    schema: Schema
    publisher: Any
    logged: int
    published: int
    sequence: int
    data: bytes


def read(original: Original, paths: dict[str, Path]) -> PlainEpisode:
    record = original.record
    files = sorted((key for key in paths if key[0].isdigit() and not key.endswith("-wal")), key=_number_of)
    names = {
        _identity(each["topic"], each["type"], each["encoding"]): each["name"]
        for each in record["source_metadata"]["topics"]
    }
    cameras, lists, left_out, topics = record["streams"].keys(), dict[str, list[tuple[_Raw, _Values]]](), set(), set()

    def messages_of(wanted: str | None) -> Iterator[tuple[str, _Raw, _Values]]:
        for raw in (raw for key in files for raw in _messages(paths[key], paths.get(f"{key}-wal"))):
            topics.add(raw.topic)
            if (name := names.get(_identity(raw.topic, raw.type, raw.encoding))) is None:
                left_out.add(f"the topic {raw.topic}")
            elif wanted in (None, name):
                yield name, raw, _values(raw)

    plain = {name: PlainCamera(partial(lambda own: (each[2] for each in messages_of(own)), name)) for name in cameras}
    for name, raw, values in messages_of(None):
        if name in plain:
            plain[name].look_at(values, raw.logged)
            values.pop("data", None)
        lists.setdefault(name, []).append((dataclasses.replace(raw, data=b""), values))
    rows = {name: _rows(each, record["decisions"]["clock"]) for name, each in lists.items()}
    orders = {
        name: sorted(range(len(own)), key=lambda n: (own[n]["timestamp_ns"], own[n]["log_time_ns"]))
        for name, own in rows.items()
    }
    signals = {name: [rows[name][n] for n in orders[name]] for name in rows if name not in plain}
    joint_names = {name: _order_by_name(signal) for name, signal in signals.items()}
    joints = [name for name in signals if lists[name][0][0].type.replace("/msg/", "/") == "sensor_msgs/JointState"]
    tracks = _tracks(signals[joints[0]]) if len(joints) == 1 else []

    sent = {name: plain[name].sent(orders[name]) for name in plain if name in rows}
    sent_times = {name: [rows[name][number]["timestamp_ns"] for number, _ in each] for name, each in sent.items()}
    if (leader := record["decisions"]["rows"]) in sent:
        times = sent_times[leader]
    else:
        is_by_joint = tracks and not original.options.get("rows_from")
        times = sorted(set(max(tracks, key=lambda track: len(track[0]))[0] if is_by_joint else _times(signals[leader])))
    streams, bad, unheld = dict[str, PlainStream](), dict[str, Any](), sorted(left_out)
    for name, each in sent.items():
        camera, own = plain[name], sent_times[name]
        chosen = range(len(times)) if name == leader else [closest(own, time) for time in times]
        shown, reach = camera.frames_shown(each), _reach(own)
        bad[f"{name}_lost"] = [row for row, n in enumerate(chosen) if not each[n][1]]
        bad[f"{name}_gap"] = [row for row, n in enumerate(chosen) if abs(own[n] - times[row]) > reach]
        frames = camera.frame_messages(each)
        signals[_numbered(f"{name}_timestamps", rows)] = [rows[name][number] for number in frames]
        for suffix, stream in camera.streams(frames, [shown[n] for n in chosen]).items():
            streams[_numbered(name + suffix, rows) if suffix else name] = stream
        if lacking := len(rows[name]) - sum(is_good for _, is_good in each):
            unheld.append(f"{lacking} of the messages of {lists[name][0][0].topic}, which hold no frame that is kept")
    state, valid = _state(tracks, times)
    bad["state_gap"] = [
        row for row, flags in enumerate(valid) if tracks and not any(flags) and np.isfinite(state[row]).all()
    ]
    declared = joint_names[joints[0]] if tracks else None
    return PlainEpisode(
        common={
            "timestamp_ns": times,
            "state": state,
            "state_valid": valid,
            "action": [None] * len(times),
            "action_valid": [False] * len(times),
        },
        streams=streams,
        signals=dict(signals),
        described={"state": {"names": declared}} if declared else {},
        bad=bad,
        compared={key: {*topics, "Message.publish_time", "Message.sequence"} for key in paths},
        unheld=unheld + [f"the headers and metadata in {key}" for key in files if key.endswith(".mcap.zstd")],
    )


def _number_of(key: str) -> int:
    return int(key.partition(".")[0])


def _identity(topic: str, type_name: str, encoding: str) -> tuple[str, str, str]:
    return topic.strip("/"), type_name.replace("/msg/", "/"), encoding


def _numbered(name: str, taken: Any) -> str:
    return f"{name}_2" if name in taken else name


def _messages(path: Path, log: Path | None) -> Iterator[_Raw]:
    with tempfile.TemporaryDirectory(prefix="epireel-") as folder, path.open("rb") as file:
        start, copy = file.read(4), Path(folder, "copy")
        file.seek(0)
        if start == _ZSTD or log:
            with copy.open("wb") as out:
                shutil.copyfileobj(
                    zstandard.ZstdDecompressor().stream_reader(file, closefd=False) if not log else file, out
                )
            if log:
                shutil.copyfile(log, f"{copy}-wal")
            with (path := copy).open("rb") as unpacked:
                start = unpacked.read(4)
        for raw in _ros1(path) if start == b"#ROS" else _sqlite(path, bool(log)) if start == b"SQLi" else _mcap(path):
            data = zstandard.ZstdDecompressor().stream_reader(raw.data).read() if raw.data[:4] == _ZSTD else raw.data
            yield dataclasses.replace(raw, data=data)


def _ros1(path: Path) -> Iterator[_Raw]:
    with Reader(path) as reader:
        for each, logged, data in reader.messages():
            schema = Schema(id=0, name=each.msgtype, encoding="ros1msg", data=each.msgdef.data.encode())
            yield _Raw(each.topic, each.msgtype, "ros1", schema, each.ext, logged, logged, 0, data)


def _sqlite(path: Path, has_log: bool) -> Iterator[_Raw]:
    with closing(sqlite3.connect(path.absolute().as_uri() + ("" if has_log else "?immutable=1"), uri=True)) as database:
        database.row_factory, known = sqlite3.Row, {}
        if database.execute("SELECT 1 FROM sqlite_master WHERE name = 'message_definitions'").fetchone():
            for row in database.execute("SELECT * FROM message_definitions"):
                known[row["topic_type"]] = row["encoding"], row["encoded_message_definition"].encode()
        topics = {row["id"]: row for row in database.execute("SELECT * FROM topics")}
        for row in database.execute("SELECT * FROM messages ORDER BY id"):
            topic, logged = topics[row["topic_id"]], row["timestamp"]
            encoding, text = known.get(topic["type"], ("", b""))
            schema, form = Schema(id=0, name=topic["type"], encoding=encoding, data=text), topic["serialization_format"]
            yield _Raw(topic["name"], topic["type"], form, schema, tuple(topic)[1:], logged, logged, 0, row["data"])


def _mcap(path: Path) -> Iterator[_Raw]:
    schemas, channels = {0: Schema(id=0, name="", encoding="", data=b"")}, {}
    with path.open("rb") as file:
        for each in StreamReader(file).records:
            if isinstance(each, Schema):
                schemas[each.id] = each
            elif isinstance(each, Channel):
                channels[each.id] = each
            elif isinstance(each, Message):
                schema = schemas[(channel := channels[each.channel_id]).schema_id]
                numbers = each.log_time, each.publish_time, each.sequence
                publisher = schema.name, schema.data
                yield _Raw(channel.topic, schema.name, channel.message_encoding, schema, publisher, *numbers, each.data)


def _values(raw: _Raw) -> _Values:
    """The fields by their dotted names."""
    if raw.encoding == "json":
        value = json.loads(raw.data)
        return _dotted(value if isinstance(value, dict) else {"data": value})
    *others, last = _decoders(raw.type, raw.encoding, raw.schema.encoding, raw.schema.data)
    for decode in others:
        try:
            return _dotted(decode(raw.data))
        except Exception:  # it fits another version of its type
            continue
    return _dotted(last(raw.data))


@cache
def _decoders(name: str, encoding: str, language: str, definition: bytes) -> list[Callable[[bytes], _Values]]:
    if encoding == "protobuf":
        from mcap_protobuf.decoder import DecoderFactory

        parse: Any = DecoderFactory().decoder_for(encoding, Schema(id=1, name=name, encoding=language, data=definition))
        return [lambda data: _of_protobuf(parse(data), ())]
    name, is_ros1 = name if name.count("/") > 1 else name.replace("/", "/msg/"), encoding == "ros1"
    standard = [
        get_typestore(each) for each in ([Stores.ROS1_NOETIC] if is_ros1 else _STANDARD[: 1 if definition else 4])
    ]
    texts = [definition.decode(errors="replace")]
    if not definition.strip() and (stores := [store for store in standard if name in store.types]):
        texts = [store.generate_msgdef(name, ros_version=1 if is_ros1 else 2)[0] for store in stores]
    if is_ros1 and name == "sensor_msgs/msg/Image":  # as RealSense's recorder writes it
        texts.append(texts[0].replace("\nuint8[] data", "\nuint8[] data\nfloat32 depth_units", 1))

    def decoder(text: str) -> Callable[[bytes], _Values]:
        types, store = dict(standard[0].fielddefs), get_typestore(Stores.EMPTY)
        if language.endswith("idl"):
            for part in filter(str.strip, re.split(r"=+\r?\nIDL: \S+", re.sub(r"(?m)^\s*#.*", "", text))):
                types |= get_types_from_idl(part)
        else:
            text = re.sub(r"(?m)^[ \t]*\S+[ \t]+\w+[ \t]*=.*|#.*|\r", "", text)
            text = re.sub(r"(?m)^={3,}", "=" * 80, text if is_ros1 else re.sub(r"(?m)^[ \t]*byte\b", "uint8", text))
            types |= get_types_from_msg(text + "\n", name)
        used, waiting = {}, [name]
        while waiting:
            if (own := waiting.pop()) not in used and own not in store.types:
                used[own] = types[own]
                waiting += re.findall(r"'(\w+/\w+/[\w/]+)'", repr(types[own][1]))
        store.register(used)
        return lambda data: _of_ros((store.deserialize_ros1 if is_ros1 else store.deserialize_cdr)(data, name)) or {}

    return list(map(decoder, texts))


def _of_ros(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if field.type != "ClassVar"]
        names = [name for name in names if name not in ("__msgtype__", "structure_needs_at_least_one_member")]
        return {name: _of_ros(getattr(value, name)) for name in names} or None
    if isinstance(value, np.ndarray):
        return value if value.dtype == np.uint8 else value.tolist()  # a picture's bytes are not made a list
    return [_of_ros(item) for item in value] if isinstance(value, list) else value


def _of_protobuf(message: Any, above: tuple[str, ...]) -> Any:
    if not hasattr(message, "DESCRIPTOR"):
        return message
    if (name := message.DESCRIPTOR.full_name) in above:
        return message.SerializeToString()
    values: _Values = {}
    for field in message.DESCRIPTOR.fields:
        value, inner = getattr(message, field.name), partial(_of_protobuf, above=(*above, name))
        if field.has_presence and not message.HasField(field.name):
            values[field.name] = None
        elif field.message_type and field.message_type.GetOptions().map_entry:
            values[field.name] = [{"key": key, "value": inner(value[key])} for key in sorted(value)]
        else:
            values[field.name] = list(map(inner, value)) if hasattr(value, "extend") else inner(value)
    return values or (None if above else {})


def _dotted(values: _Values) -> _Values:
    flat: _Values = {}
    for key, value in values.items():
        is_nested = isinstance(value, dict) and value
        flat |= {f"{key}.{name}": item for name, item in _dotted(value).items()} if is_nested else {key: value}
    return flat


def _listed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _listed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_listed(item) for item in value] if value and not isinstance(value[0], float) else value
    return value.tolist() if isinstance(value, np.ndarray) else value


def _rows(messages: list[tuple[_Raw, _Values]], clock: dict[str, Any]) -> list[_Values]:
    """A topic's rows, in the order in which they were read."""
    raws, rows = [raw for raw, _ in messages], []
    publishers = list(dict.fromkeys(raw.publisher for raw in raws))
    has_published, has_sequence = any(raw.published != raw.logged for raw in raws), any(raw.sequence for raw in raws)
    is_stamped = raws[0].topic.strip("/") in [topic.strip("/") for topic in clock.get("stamped", ())]
    for raw, values in messages:
        ours = {"log_time_ns": raw.logged, "timestamp_ns": raw.logged - clock.get("log_minus_header_ns", 0)}
        ours |= {"publish_time_ns": raw.published} if has_published else {}
        ours |= {"sequence_number": raw.sequence} if has_sequence else {}
        ours |= {"connection_number": publishers.index(raw.publisher)} if len(publishers) > 1 else {}
        stem = "header.stamp." if "header.stamp.sec" in values else "timestamp."
        if is_stamped and (parts := {key.removeprefix(stem): v for key, v in values.items() if key.startswith(stem)}):
            seconds = parts.get("sec") or parts.get("seconds") or 0
            ours["timestamp_ns"] = seconds * 10**9 + (
                parts.get("nanosec") or parts.get("nsec") or parts.get("nanos") or 0
            )
        rows.append({f"raw_{key}" if key in ours else key: _listed(value) for key, value in values.items()} | ours)
    return rows


def _order_by_name(rows: list[_Values]) -> list[str] | None:
    """Puts the lists of numbers into the order of the sorted names. Gives those, if the positions are among them."""
    keys = [key for key in ("name", "joint_names", "names") if any(_is_list_of(str, row.get(key)) for row in rows)]
    everyone = {name for row in rows for name in row.get(keys[0]) or ()} if keys else set()
    if not 0 < len(everyone) <= 1024:
        return None
    names = sorted(
        everyone,
        key=lambda name: ([part.zfill(20) if part.isdigit() else part for part in re.findall(r"[0-9]+|.", name)], name),
    )
    own = {column for row in rows for column in row}
    for row in rows:
        if _is_list_of(dict, points := row.get("points", [])):
            targets = ("positions", "velocities", "accelerations", "effort")
            first = {key: points[0][key] for key in targets if points[0].get(key) and key not in row}
            row |= {key: values if len(points) == 1 else [np.nan] * len(values) for key, values in first.items()}

    def fits(row: _Values, column: str) -> bool:
        labels = row.get(keys[0]) or ()
        return bool(labels) and len(set(labels)) == len(labels) == len(row.get(column) or ())

    columns = {
        column for row in rows for column, value in row.items() if _is_list_of(float, value) and fits(row, column)
    }
    columns |= {
        column
        for column in own
        if any(_is_list_of(int, row.get(column)) for row in rows)
        and all(fits(row, column) for row in rows if row.get(column))
    }
    for row, column in ((row, column) for row in rows for column in columns):
        if fits(row, column):
            row[column] = list(map(dict(zip(row[keys[0]], row[column], strict=True)).get, names))
        else:
            row[f"{column}_unnamed"], row[column] = row.get(column) or None, None
    is_in_order = all(row.get(keys[0]) == names for row in rows)
    for row in rows if columns else ():
        if not columns & own:
            row[f"{keys[0]}_in_order"] = names
        elif not is_in_order:
            row |= {f"{keys[0]}_as_sent": row.get(keys[0]), keys[0]: names}
    return names if "position" in columns else None


def _is_list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, kind) for item in value)


def _times(rows: list[_Values]) -> list[int]:
    return [row["timestamp_ns"] for row in rows]


def _tracks(rows: list[_Values]) -> list[tuple[list[int], list[float]]]:
    """For each joint, the times and the positions of the messages that have it."""
    rows = [row for row in rows if row.get("position")]
    if len(widths := {len(row["position"]) for row in rows}) != 1:
        return []
    having = [[row for row in rows if row["position"][joint] is not None] for joint in range(widths.pop())]
    return [(_times(own), [row["position"][joint] for row in own]) for joint, own in enumerate(having)]


def _reach(times: list[int]) -> int:
    steps = [later - earlier for earlier, later in pairwise(sorted(set(times)))]
    return max(2 * statistics.median_low(steps or [0]), 50_000_000)


def _state(tracks: list[tuple[list[int], list[float]]], times: list[int]) -> tuple[list[Any], list[Any]]:
    state, valid = [list[float]() for _ in times], [list[bool]() for _ in times]
    for own, positions in tracks:
        reach = _reach(own)
        for row, time in enumerate(times):
            number = closest(own, time) if own else None
            state[row].append(value := 0.0 if number is None else as_float32(positions[number]))
            valid[row].append(number is not None and abs(own[number] - time) <= reach and bool(np.isfinite(value)))
    return state, valid
