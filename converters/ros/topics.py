"""One pass over a bag, which gathers each topic's values and times, and the choice of the clock.

Of a picture only its place and its form stay in memory.
"""

import re
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from epireel.converters.api import SourceError, limits
from epireel.converters.ros import images
from epireel.converters.ros.decoders import Decoder, UndecodableError, decoder_for, joined, type_name
from epireel.converters.ros.images import Array, Form
from epireel.converters.ros.storage import BagFile, Connection, Place

SALVAGE = "Use --salvage to convert what can be read."
_BATCH_MESSAGES, _BATCH_BYTES = 1024, 1 << 20
_NOT_FOR_TABLES = re.compile(
    r".*[./](PointCloud2?|CompressedPointCloud2?|OccupancyGrid|Grid|GridMap|VoxelGrid|Octomap|SceneUpdate|VelodyneScan)"
    r"|livox\w*/msg/CustomMsg|ouster\w*/msg/PacketMsg|theora_image_transport/msg/Packet"
)
_LARGE_BYTES, _MOST_LARGE_BYTES = 32 << 10, 8 << 20
"""A topic of any other type is left out too, once its large messages add up to this."""
_STAMPS = [(f"{name}.{s}", f"{name}.{ns}") for name in ("header.stamp", "timestamp") for s, ns in (
    ("sec", "nanosec"), ("sec", "nsec"), ("seconds", "nanos"))]  # fmt: skip
_NO_MEASUREMENT = re.compile(
    r".*[./](Log|DiagnosticArray|CameraInfo|CameraCalibration|Marker|FrameTransform|\w*JointTrajectory|JointJog)"
)
_LATENCY_NS = 250_000_000
"""Stamps on one clock may differ from the log's times by this much, in how long their messages took to arrive."""
_STALL_NS = 5 * 10**9
"""A recorder that stalls may log a few messages this late."""
_MOST_OVERTAKEN = 2


class Topic:
    """The messages of one topic and type. Its arrays have an entry for each, in the bag's order."""

    def __init__(self, connection: Connection, first: bytes) -> None:
        self.topic, self.type = connection.topic, type_name(connection.type)
        self.is_camera, self._is_raw = self.type in images.PICTURE_TYPES, self.type in images.RAW_TYPES
        self.connections: dict[Connection, int] = {}
        self.count = self.misfits = self.bytes = self._large_bytes = self._batch_bytes = 0
        self.left_out: str | None = None
        """Why the store does not get it, as the rest of a sentence."""
        self.is_unexpected = False
        """It is left out for a reason that its user may not foresee."""
        self.forms: list[Form | None] = []
        self.has_alpha = False
        self.columns: dict[str, pa.ChunkedArray] = {}
        self.times = self.logged = np.zeros(0, np.int64)
        self._numbers, self._places = array("q"), array("q")
        self._known_forms: dict[Form | None, Form | None] = {}
        self._batch, self._tables, self._lengths = list[Any](), list[pa.Table](), list[int]()
        try:
            if _NOT_FOR_TABLES.fullmatch(self.type):
                self.left_out = "holds what a store has no place for"
            else:
                self.decoder: Decoder = decoder_for(connection, first)
        except UndecodableError as error:
            self.leave_out(str(error))

    def leave_out(self, why: str) -> None:
        self.left_out, self.is_unexpected, self._batch, self._tables, self.columns = why, True, [], [], {}

    def add(self, payload: bytes, numbers: tuple[int, int, int, int], file: int, place: Place) -> None:
        """`numbers` are the log time, the publish time, the sequence number and that of the connection."""
        if (size := len(payload)) > _LARGE_BYTES and not self.is_camera:
            self._large_bytes += size
            if self._large_bytes > _MOST_LARGE_BYTES:
                self.leave_out("has messages that are too large for a table")
                return
        try:
            message = self.decoder.decode(payload)
            form = images.form_of(self._is_raw, self.decoder, message) if self.is_camera else None
        except Exception:  # each library has its own
            self.misfits += 1
            return
        if self.is_camera:
            self.forms.append(self._known_forms.setdefault(form, form))
            self.has_alpha = self.has_alpha or bool(form and images.has_alpha(form, self.decoder, message))
            self._places.extend((file, *place))
        self._numbers.extend(numbers)
        self._batch.append(message)
        self._batch_bytes += size
        if len(self._batch) >= _BATCH_MESSAGES or self._batch_bytes > _BATCH_BYTES:
            self._flush()

    def _flush(self) -> None:
        try:
            table = self.decoder.table(self._batch, "data" if self.is_camera else "")
        except UndecodableError as error:
            self.leave_out(str(error))
            return
        self._tables.append(table)
        self._lengths.append(len(self._batch))
        self.bytes += table.nbytes
        self._batch, self._batch_bytes = [], 0
        if self.is_camera and len(self._tables) % 64 == 0:  # a batch of pictures is a few rows, in many small buffers
            merged = pa.table(joined(self._tables[-64:], self._lengths[-64:])).combine_chunks()
            self._tables[-64:], self._lengths[-64:] = [merged], [sum(self._lengths[-64:])]

    def finish(self) -> None:
        if self._batch:
            self._flush()
        if self.left_out:
            return
        if not self._tables:
            self.misfits = 0
            self.leave_out("has no message that fits the definition of its type")
            return
        try:
            self.columns, self._tables = joined(self._tables, self._lengths), []
        except UndecodableError as error:
            self.leave_out(str(error))
            return
        self.logged, published, sequence, connection = map(np.array, np.asarray(self._numbers).reshape(-1, 4).T)
        self.places, self._numbers = np.array(self._places).reshape(-1, 4), array("q")
        further = {"log_time_ns": self.logged}
        further |= {"publish_time_ns": published} if (published != self.logged).any() else {}
        further |= {"sequence_number": sequence} if sequence.any() else {}
        further |= {"connection_number": connection} if connection.any() else {}
        for name, values in further.items():
            put(self.columns, name, pa.chunked_array([values]))

    @cached_property
    def stamps(self) -> Array | None:
        """Those of its headers, with 0 for one that is no time."""
        for names in _STAMPS:
            if all(name in self.columns and pa.types.is_integer(self.columns[name].type) for name in names):
                seconds, rest = (self.columns[name].fill_null(0).to_numpy().astype(np.int64) for name in names)
                return np.where((seconds >= 0) & (seconds < 1 << 32), seconds * 10**9 + rest.clip(0, 1 << 32), 0)
        return None

    @cached_property
    def delay(self) -> int | None:
        """How far the log's times are after its stamps, if that is one offset."""
        if (stamps := self.stamps) is None or (len(stamps) > 1 and (stamps == 0).sum() > 1):
            return None
        delays = self.logged - stamps
        usual = int(np.partition(delays, middle := (len(delays) - 1) // 2)[middle])
        late, distinct = delays - usual, len(np.unique(stamps))
        is_steady = late.min() >= -_LATENCY_NS and late.max() <= _STALL_NS and (late <= _LATENCY_NS).mean() >= 0.9
        # A stall keeps the stamps in order. A second publisher on another clock does not, however seldom it sends.
        is_steady &= (np.diff(stamps[np.argsort(self.logged, kind="stable")]) < -_LATENCY_NS).sum() <= _MOST_OVERTAKEN
        advances = distinct >= (0.9 * len(stamps) if self.is_camera else min(len(stamps), 2))
        return usual if is_steady and advances and (stamps.all() or abs(usual) <= _LATENCY_NS) else None

    @cached_property
    def order(self) -> Array:
        """The messages by their times."""
        return np.lexsort((self.logged, self.times))

    def take_signal(self, chosen: Array | None = None) -> pa.Table:
        """In the order of time. `chosen` is a mask of the messages. The topic lets go of its columns."""
        order = self.order if chosen is None else self.order[chosen[self.order]]
        columns, self.columns = self.columns, {}
        put(columns, "timestamp_ns", pa.chunked_array([self.times]))
        table = pa.table({"timestamp_ns": columns.pop("timestamp_ns")} | columns)
        return table if np.array_equal(order, np.arange(len(self.times))) else table.take(order)


def put(columns: dict[str, Any], name: str, values: Any) -> None:
    """Add a column of our own. A field of that name gets `raw_` in front."""
    if name in columns:
        put(columns, f"raw_{name}", columns.pop(name))
    columns[name] = values


@dataclass
class Bag:
    where: str
    files: list[BagFile]
    topics: list[Topic] = field(default_factory=list)
    """By name."""
    faults: list[str] = field(default_factory=list)
    """What was salvaged, in sentences."""

    def reader(self, topic: Topic) -> Callable[[int], Any]:
        """Gives a camera's message of that number again, decoded."""
        files, places, decode = self.files, topic.places, topic.decoder.decode

        def read(number: int) -> Any:
            file, chunk, start, stop = places[number].tolist()
            return decode(files[file].payload_at((chunk, start, stop)))

        return read

    def tolerate(self, fault: str, salvage: bool) -> None:
        if not salvage:
            raise SourceError(f"{fault} {SALVAGE}")
        self.faults.append(fault)

    def read(self, salvage: bool) -> None:
        topics: dict[tuple[str, str, str], Topic] = {}
        for number, file in enumerate(self.files):
            try:
                self._gather(number, file, topics)
            except _OverLimitError as error:
                raise SourceError(f"{self.where} is over the limit of {error}.") from None
            except SourceError as error:
                self.tolerate(str(error), salvage)
        self.topics = [topics[key] for key in sorted(topics)]
        for topic in self.topics:
            topic.finish()
            if topic.misfits and not topic.left_out:
                counts = f"{topic.misfits:,} of the {topic.count:,} messages of {topic.topic}"
                self.tolerate(f"{self.where} is damaged: {counts} do not fit the type {topic.type}.", salvage)

    def _gather(self, number: int, file: BagFile, topics: dict[tuple[str, str, str], Topic]) -> None:
        known: dict[Connection, tuple[Topic, int]] = {}
        for connection, logged, published, sequence, payload, place in file.messages():
            if (found := known.get(connection)) is None:
                if (key := (connection.topic, type_name(connection.type), connection.encoding)) not in topics:
                    if len(topics) == limits.BAG_TOPICS:
                        raise _OverLimitError(f"{limits.BAG_TOPICS:,} topics")
                    topics[key] = Topic(connection, payload)
                own = topics[key].connections
                found = known[connection] = topics[key], own.setdefault(connection, len(own))
            topic, publisher = found
            topic.count += 1
            if topic.left_out:
                continue
            if not 0 <= logged < 1 << 62 or published >> 63:
                raise SourceError(f"{self.where} is damaged: a message of {topic.topic} has an impossible time.")
            before = topic.bytes
            topic.add(payload, (logged, published, sequence, publisher), number, place)
            if topic.count > limits.ROWS:
                raise _OverLimitError(f"{limits.ROWS:,} messages of one topic, in {topic.topic}")
            if topic.bytes > before and sum(each.bytes for each in topics.values()) > limits.TABLE_BYTES:
                raise _OverLimitError(f"{limits.TABLE_BYTES >> 30} GiB for its tables. Split it, or drop some topics")


class _OverLimitError(Exception):
    pass


def set_times(topics: list[Topic]) -> dict[str, Any]:
    """Give each topic its times, and say which were taken.

    Stamps say when something was measured, so they are better than the log's times. But they are taken only if those of
    all measurements are on one clock. Other topics then get their log times, moved to that clock.
    """
    stamped = [topic for topic in topics if topic.stamps is not None]
    deciding = [t for t in stamped if t.is_camera or (len(t.logged) > 1 and not _NO_MEASUREMENT.fullmatch(t.type))]
    delays = [topic.delay for topic in deciding if topic.delay is not None]
    why = None
    if not deciding:
        why = "no measurement has stamps"
    elif odd := [topic.topic for topic in deciding if topic.delay is None]:
        why = f"the stamps of {', '.join(odd)} are zero, or do not follow the log's times"
    elif max(delays) - min(delays) > _LATENCY_NS:
        early, late = (deciding[delays.index(extreme(delays))].topic for extreme in (max, min))
        why = f"the stamps of {early} and {late} are {(max(delays) - min(delays)) / 1e9:,.2f} s apart"
    if why:
        for topic in topics:
            topic.times = topic.logged
        return {"times": "log", "because": why}
    offset = min(delays) if abs(min(delays)) > _LATENCY_NS else 0
    agreeing = [
        t for t in stamped if t in deciding or (t.delay is not None and abs(t.delay - min(delays)) <= _LATENCY_NS)
    ]
    for topic in topics:
        topic.times = topic.stamps if topic in agreeing and topic.stamps is not None else topic.logged - offset
    return {"times": "header", "log_minus_header_ns": offset, "stamped": [topic.topic for topic in agreeing]}
