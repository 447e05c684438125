"""Whether two written episodes are one recording, and where they show the same, whatever their ids and profiles.

They are one recording if they have the same signals, or if they share most of the shorter one's states and look alike
at five of those rows. If neither state nor action moves, the pictures decide. Under different ids, different dates or
Unix times rule it out.
"""

import hashlib
from collections.abc import Iterable
from functools import cached_property

import numpy as np
import pyarrow as pa

from epireel.converters.writing.revisions import unshifted_crcs, unshifted_table
from epireel.converters.writing.stored_pictures import StoredPictures
from epireel.schema import columns
from epireel.schema.errors import UndecodableError
from epireel.schema.files import read_file
from epireel.schema.record import SOURCE_ROWS, FileSum, Key, Record
from epireel.schema.spans import Array
from epireel.schema.storage import Storage
from epireel.schema.video.opencv import with_opencv
from epireel.schema.video.pixels import PixelConverter

DIGEST_FIELDS = ("content_digest", "content_sketch")
_SAMPLES = 5
_SKETCH_WORDS = 12
_DISTINCTIVE_ROWS = 10
_UNIX_FROM_NS = 10**18
_ONE, _MULTIPLIER, _SHIFT = map(np.uint64, (1, 0x9E3779B97F4A7C15, 29))
_THUMBNAIL = (24, 32)
# In levels of a thumbnail. Encoding again stays under these limits. A hand or a gripper that has moved does not.
_MEAN_DIFFERENCE, _LARGEST_DIFFERENCE = 2.5, 20


def motion_digests(table: pa.Table, keys: dict[str, Key]) -> dict[str, str]:
    """A record's `content_digest` and `content_sketch`, or neither where nothing moves.

    They cover the state and the action, which no conversion or export changes.
    """
    values = [_values(table, keys, name) for name in ("state", "action")]
    moving = next(filter(_moves, values), None)
    return {} if moving is None else {"content_digest": _digest(values), "content_sketch": _sketch(moving)}


def spread(rows: Array) -> Array:
    """A few of them, with the first and the last."""
    return np.asarray(rows[np.unique(np.linspace(0, len(rows) - 1, _SAMPLES).round().astype(int))])


class Content:
    """An episode as it was converted, before any shift. It need not be committed."""

    def __init__(self, storage: Storage, record: Record) -> None:
        self._storage, self.record = storage, record
        self._pictures: dict[str, tuple[StoredPictures, Array]] = {}

    @cached_property
    def table(self) -> pa.Table:
        return unshifted_table(self._storage, self.record)

    @cached_property
    def _times(self) -> Array:
        path = self.record.unshifted.table if self.record.unshifted else self.record.table
        return np.asarray(columns.decode_table(read_file(self._storage, self.record, path), ["timestamp_ns"])[0])

    @cached_property
    def motion(self) -> Array:
        """For each row, the state, or the action where only that moves."""
        state, action = (_values(self.table, self.record.keys, name) for name in ("state", "action"))
        return action if _moves(action) and not _moves(state) else state

    @cached_property
    def _signals(self) -> dict[str, FileSum]:
        """Its signals, but for those that may hold only times."""
        clocks = {SOURCE_ROWS, *(stream.clock for stream in self.record.streams.values())}
        return {name: self.record.files[path] for name, path in self.record.signals.items() if name not in clocks}

    def digests(self) -> dict[str, str]:
        """For its record. Episodes that share one are likely one recording, and `is_recording_of` makes sure."""
        if digests := motion_digests(self.table, self.record.keys):
            return digests
        return {"content_digest": self.pictures_digest() if self.record.streams else self.record.fingerprint.content}

    def pictures_digest(self) -> str:
        """Of the packets, so it differs between profiles."""
        return _digest(self._stream(name)[1].astype("<i8") for name in sorted(self.record.streams))

    def frames(self, stream: str) -> Array:
        """The source's frame that each row shows."""
        return np.asarray(self.table[columns.source_index(stream)].to_numpy())

    def is_recording_of(self, other: "Content") -> bool:
        """They have most of the shorter one's moments in common, so one may be a longer or a trimmed copy."""
        streams = [name for name in self.record.streams if name in other.record.streams]
        if self.record.id != other.record.id and self._is_of_another_time(other):
            return False
        if self.record.mapping_steps != other.record.mapping_steps:  # only their source's own values can be compared
            return bool(self.record.content_sketch or other.record.content_sketch) and self._digest() == other._digest()
        if self.motion.shape[1] != other.motion.shape[1]:
            return False
        if not _moves(self.motion) and not _moves(other.motion):
            rows = spread(np.arange(min(self.record.frames, other.record.frames)))
            matches = [each for name in streams for each in self.looks_like(other, name, rows, rows)]
            return bool(matches) and all(matches) and self.has_motion_of(other, rows)
        if self._signals and self._signals == other._signals:  # rows that are sampled from them at other times differ
            return True
        own, theirs = (np.ascontiguousarray(each.motion).view(f"V{each.motion[0].nbytes}") for each in (self, other))
        _, rows, their_rows = np.intersect1d(own, theirs, return_indices=True)
        if 2 * len(rows) <= max(2, min(len(np.unique(own)), len(np.unique(theirs)))):
            return False
        if not self._is_distinctive(rows, streams):
            is_in_place = self.record.id == other.record.id and np.array_equal(rows, their_rows)
            if not is_in_place and not np.array_equal(self.motion, other.motion):
                return False
        chosen = spread(np.argsort(rows))
        matches = [each for name in streams for each in self.looks_like(other, name, rows[chosen], their_rows[chosen])]
        return not matches or 2 * sum(matches) > len(matches)

    def is_copy_of(self, other: "Content") -> bool:
        """A quick case of `is_recording_of`: by their records, they have the same motion and the same chunks."""
        own, theirs = self.record, other.record
        if not own.content_sketch or own.content_digest != theirs.content_digest or own.unshifted or theirs.unshifted:
            return False
        is_plain = not own.mapping_steps and not theirs.mapping_steps
        return is_plain and _chunk_sums(own) == _chunk_sums(theirs) and not self._is_of_another_time(other)

    def _digest(self) -> str:
        return self.record.content_digest or self.digests()["content_digest"]

    def _is_of_another_time(self, other: "Content") -> bool:
        """A scripted robot repeats its states, but dates and Unix times tell its runs apart."""
        if len({self.record.date, other.record.date} - {None}) > 1:
            return True
        if (own := self._times).max() <= _UNIX_FROM_NS:
            return False
        theirs = other._times
        return bool(_UNIX_FROM_NS < own.max() < theirs.min() or _UNIX_FROM_NS < theirs.max() < own.min())

    def _is_distinctive(self, rows: Array, streams: list[str]) -> bool:
        """A few states, or those of one counter, recur by chance. Pictures that change can still decide."""
        moving = (self.motion[rows] != self.motion[rows[0]]).any(axis=0).sum()
        if moving > 1 and len(rows) >= _DISTINCTIVE_ROWS:
            return True
        return any(2 * len(np.unique(self._stream(name)[1][rows])) > len(rows) for name in streams)

    def has_motion_of(self, other: "Content", rows: Array) -> bool:
        return np.array_equal(self.motion[rows], other.motion[rows])

    def has_frames_of(self, other: "Content", stream: str, rows: Array) -> bool:
        """The very same frames, as their packets or their source's file prove."""
        if stream not in self.record.streams or stream not in other.record.streams:
            return False
        own, theirs = (
            each.record.fingerprint.files.get(each.record.streams[stream].source_file) for each in (self, other)
        )
        if own and own == theirs:
            return np.array_equal(self.frames(stream)[rows], other.frames(stream)[rows])
        return np.array_equal(self._stream(stream)[1][rows], other._stream(stream)[1][rows])

    def looks_like(self, other: "Content", stream: str, rows: Array, their_rows: Array) -> list[bool]:
        """For each pair of rows whose pictures both decode."""
        if np.array_equal(self._stream(stream)[1][rows], other._stream(stream)[1][their_rows]):
            return [True] * len(rows)
        own, theirs = self.record.keys[stream], other.record.keys[stream]
        if own.dtype != theirs.dtype:
            return [False] * len(rows)
        sides = zip(own.shape, theirs.shape, _THUMBNAIL, strict=False)
        size = tuple(max(2, min(one // 4, another // 4, most)) for one, another, most in sides)
        matches = []
        for row, their_row in zip(rows.tolist(), their_rows.tolist(), strict=True):
            try:
                both = np.abs(self._thumbnails(stream, row, size) - other._thumbnails(stream, their_row, size))
            except UndecodableError:
                continue
            matches.append(any(each.mean() <= _MEAN_DIFFERENCE and each.max() <= _LARGEST_DIFFERENCE for each in both))
        return matches

    def _stream(self, name: str) -> tuple[StoredPictures, Array]:
        """With the CRC of each row's packet."""
        if name not in self._pictures:
            pictures = StoredPictures(self._storage, self.record, name)
            unshifted = unshifted_crcs(self._storage, self.record)
            self._pictures[name] = pictures, unshifted[name] if name in unshifted else pictures.crcs_of_rows()
        return self._pictures[name]

    def _thumbnails(self, stream: str, row: int, size: tuple[int, ...]) -> Array:
        """Scaled before the conversion to RGB, as a resized copy was, and after it, as a `raw` one must be."""
        pictures = self._stream(stream)[0]
        coding = pictures.coding
        small, whole = np.zeros((*size, *coding.shape[2:]), coding.dtype), np.zeros(coding.shape, coding.dtype)
        for picture in pictures.decode(self.frames(stream)[row : row + 1]):
            for pixels in (small, whole):
                PixelConverter().convert(picture, coding, pixels)
        scaled = with_opencv(lambda cv2: cv2.resize(whole, size[::-1], interpolation=cv2.INTER_AREA))
        return np.array([small, scaled], np.int32)


def _chunk_sums(record: Record) -> dict[str, list[FileSum]]:
    return {
        name: [record.files[record.chunk_path(name, number)] for number in range(len(stream.chunks))]
        for name, stream in record.streams.items()
    }


def _sketch(values: Array) -> str:
    """MinHash: the smallest hashes of the steps from row to row. A piece of a recording has some of the same."""
    hashes = np.zeros(len(values), np.uint64)
    for column in values.T:
        hashes = _mixed(hashes ^ column)
    steps = _mixed(_mixed(hashes[:-1]) ^ hashes[1:])[hashes[:-1] != hashes[1:]]
    return " ".join(f"{each & 0xFFFFFFFF:08x}" for each in np.unique(steps)[:_SKETCH_WORDS].tolist())


def _mixed(hashes: Array) -> Array:
    hashes = (hashes + _ONE) * _MULTIPLIER
    return np.asarray(hashes ^ (hashes >> _SHIFT))


def _values(table: pa.Table, keys: dict[str, Key], name: str) -> Array:
    """As their bits, so that NaN equals itself."""
    values = columns.to_numpy(table[name], keys[name].shape, "float32")
    return np.where(np.isnan(values), np.float32("nan"), values).astype("<f4").view("<u4")


def _moves(values: Array) -> bool:
    return bool((values != values[0]).any())


def _digest(arrays: Iterable[Array]) -> str:
    return hashlib.sha256(b"".join(repr(each.shape).encode() + each.tobytes() for each in arrays)).hexdigest()[:32]
