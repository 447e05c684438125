"""An episode's record, as typed values. The episode exists when its record does.

docs/reference/format.md describes each field. `record_file` turns a record into bytes and back.
"""

import json
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from enum import StrEnum
from itertools import groupby
from operator import itemgetter
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from epireel.schema import layout, limits, spans

Count = Annotated[int, Meta(ge=0, lt=1 << 62)]
Row = Annotated[int, Meta(ge=0, le=limits.ROWS)]
Positive = Annotated[int, Meta(ge=1, le=limits.ROWS)]

SIXTEEN_BIT_KINDS = ("depth", "grey16")
"""One channel: millimetres, or values with no unit, such as a segmentation's labels."""
PICTURE_KINDS = ("rgb", "tactile", *SIXTEEN_BIT_KINDS)
DOUBTFUL_PAIRING = "doubtful_pairing"
LOSSY_SOURCE = "lossy_source"
"""A key of `decisions`. It is true if the recording is an export of a lossy store."""

SOURCE_ROWS = "source_rows"
"""The signal in which a mapped episode keeps the table that its source gave."""

Value = str | bool | int | float

_START, _STOP = itemgetter(0), itemgetter(1)


class Requirement(StrEnum):
    """The names in a record's `requires`. A reader that does not know one would misread the episode, so it refuses."""

    ABSENT_VALUES = "absent_values"
    CHECK_MARKS = "check_marks"
    DEPTH_TABLE = "depth_table"
    DISMISSED_FINDINGS = "dismissed_findings"
    EXCLUDED = "excluded"
    GREY16 = "grey16"
    MIRRORED = "mirrored"
    MOVED_MARKS = "moved_marks"
    PARAMETER_SETS = "parameter_sets"
    PNG = "png"
    PNG16 = "png16"
    REMOVED = "removed"
    TASK_SPANS = "task_spans"


class Span(Struct, frozen=True):
    """Rows [start, stop), with a reason or a text.

    Span(40, 47, "hand_in_view")
    """

    start: Row
    stop: Row
    reason: str


class Key(Struct, frozen=True, omit_defaults=True):
    """What one row of a stream or a numeric column holds. Values mean the same only within one `space`."""

    kind: str
    shape: tuple[Count, ...]
    dtype: str
    space: str | None = None
    pixel_format: str | None = None
    absent: tuple[Count, ...] | None = None
    """For a vector that several robots share, the elements that this episode lacks."""

    @property
    def is_picture(self) -> bool:
        return self.kind in PICTURE_KINDS

    @property
    def is_16_bit(self) -> bool:
        return self.kind in SIXTEEN_BIT_KINDS


class Vector(Struct, frozen=True):
    """What the values of a state or an action mean. Episodes are pooled only where their `space` is the same.

    Vector("aloha/joints", ["left_waist", "left_gripper"], ["rad", ""])
    """

    space: str | None
    names: list[str]
    units: list[str] = []


class IndexPlace(Struct, frozen=True):
    """Where the index is in a chunk's file."""

    offset: Count
    size: Annotated[int, Meta(ge=0, le=limits.CHUNK_INDEX_BYTES)]
    crc32: Count


class StoredStream(Struct, frozen=True):
    codec: str
    lossy: bool
    chunk_rows: Positive
    chunks: list[IndexPlace]
    keyframes: list[Row]
    source_file: str
    source_frames: Count
    clock: str | None = None


class FileSum(Struct, frozen=True):
    size: Count
    sha256: str


class Shift(Struct, frozen=True):
    """From the time `at` on, each key in `totals` is shifted by that many frames from where it was converted."""

    at: Count
    totals: dict[str, int]
    reason: str


class CheckedRows(Struct, frozen=True):
    """Rows of a finding, counted as before any shift of its key. In a dismissal, no key means any."""

    check: str
    key: str | None
    start: Row
    stop: Row

    @property
    def reason(self) -> str:
        return self.check if self.key is None else f"{self.check}:{self.key}"


class Checked(Struct, frozen=True):
    """The rows that the checks have marked as bad, and when."""

    at: Count
    marks: list[CheckedRows]


class Edit(Struct, frozen=True, omit_defaults=True):
    """One thing that a user did. Those of one call share their `at`, in Unix nanoseconds."""

    at: Count
    kind: str
    name: str | None = None
    value: Value | None = None
    rows: tuple[Row, Row] | None = None
    cancels: tuple[Count, ...] = ()
    """The times of the marks that an `unmark` cuts, or of the edits that an `undo` reverts."""
    by_convert: bool = False


class Labels(Struct, frozen=True):
    """A user's labels, separate from the converter's findings. All but shifts and checks follow from `edits`."""

    task: str | None = None
    outcome: str | None = None
    marks: list[Span] = []
    """On the rows where they were made. `Record.moved_marks` has the rows to which a shift has moved their frames."""
    from_convert: dict[str, str] = {}
    marks_from_convert: list[Span] | None = None
    shifts: list[Shift] = []
    checked: Checked | None = None
    dismissed: list[CheckedRows] = []
    spans: list[Span] = []
    fields: dict[str, Value] = {}
    excluded: bool = False
    columns: dict[str, str] = {}
    """From a derived column's name to the digest of its values."""
    edits: list[Edit] = []

    @property
    def totals(self) -> dict[str, int]:
        """How far each key is to be shifted, where that is not 0."""
        return _totals(self.shifts)

    @property
    def undone(self) -> set[int]:
        """The times of the edits that do not count. A redo is the undo of an undo."""
        undone: set[int] = set()
        for edit in reversed(self.edits):
            if edit.kind == "undo" and edit.at not in undone:
                undone.update(edit.cancels)
        return undone

    def totals_seen(self) -> dict[int, dict[str, int]]:
        """For each edit's time, the shifts that its author saw: the earlier ones, unless a merge has noted others."""
        noted: dict[int, dict[str, int]] = defaultdict(dict)
        for edit in self.edits:
            if edit.kind == "seen":
                noted[edit.at] |= {edit.name: edit.value} if edit.name and isinstance(edit.value, int) else {}
        times = {edit.at for edit in self.edits}
        return {at: _totals(shift for shift in self.shifts if shift.at < at) for at in times} | noted

    def marks_in(self, key: str | None) -> Iterator[tuple[Edit, Span]]:
        """What is left of each mark for one key, counted as before any shift. None means the unshifted keys.

        A mark does not say which key it is about, so it applies to all. An unmark cuts only the marks that it saw, so
        the same mark made elsewhere stays.
        """
        gone, seen = self.undone, self.totals_seen() if key else {}
        edits = [edit for edit in self.edits if edit.kind in ("mark", "unmark") and edit.at not in gone]

        def rows_of(edit: Edit, shown_at: int) -> tuple[int, int]:
            (start, stop), frames = edit.rows or (0, 0), seen[shown_at].get(key, 0) if key else 0
            return start + frames, stop + frames

        cuts, times = defaultdict(list), {edit.at for edit in edits}
        for cut in edits:
            for at in times.intersection(cut.cancels):
                cuts[at, cut.name].append(rows_of(cut, cut.at if cut.value == "shown" else at))
        merged = {marks: spans.as_pairs(spans.merge(spans.as_spans(rows))) for marks, rows in cuts.items()}
        for edit in edits:
            if edit.kind == "mark" and edit.name:
                start, stop = rows_of(edit, edit.at)
                own = merged.get((edit.at, edit.name), [])
                for first, last in own[bisect_right(own, start, key=_STOP) : bisect_left(own, stop, key=_START)]:
                    if start < first:
                        yield edit, Span(start, first, edit.name)
                    start = last
                if start < stop:
                    yield edit, Span(start, stop, edit.name)

    @property
    def shifted_keys(self) -> list[str]:
        """The keys that are shifted now, or ever were."""
        noted = (edit.name for edit in self.edits if edit.kind == "seen" and edit.name)
        return sorted({*noted, *(key for shift in self.shifts for key in shift.totals)})

    def shown_marks(self, count: int) -> Iterator[tuple[Edit, Span]]:
        """The rows that now show anything that was marked."""
        yield from self.marks_in(None)
        for key in self.shifted_keys:
            frames = self.totals.get(key, 0)
            for edit, mark in self.marks_in(key):
                pairs = spans.within(count, [(max(mark.start, 0) - frames, min(mark.stop, count) - frames)])
                yield from ((edit, Span(*pair, mark.reason)) for pair in pairs)

    @property
    def has_check_marks(self) -> bool:
        return any(map(self.undismissed, self.checked.marks if self.checked else []))

    def check_marks(self, totals: Mapping[str, int], count: int) -> list[Span]:
        """The checks' marks, on the rows of an episode that has these shifts."""
        marks = []
        for mark in self.checked.marks if self.checked else []:
            frames = totals.get(mark.key or "", 0)
            pairs = [(part.start - frames, part.stop - frames) for part in self.undismissed(mark)]
            marks += [Span(*pair, mark.reason) for pair in spans.within(count, pairs)]
        return marks

    def undismissed(self, rows: CheckedRows) -> list[CheckedRows]:
        own = [each for each in self.dismissed if each.check == rows.check and each.key in (None, rows.key)]
        left = spans.gaps(spans.as_spans([(each.start, each.stop) for each in own]), rows.start, rows.stop)
        return [CheckedRows(rows.check, rows.key, *pair) for pair in left.tolist()]


class Unshifted(Struct, frozen=True):
    """A shifted episode as it was converted. `totals` are the shifts that its files have."""

    totals: dict[str, int]
    table: str
    packets: str
    findings: list[Span]
    segments: list[tuple[Row, Row]] | None
    held_out: list[Span] | None


class Request(Struct, frozen=True):
    """How replay sends the episode unless told otherwise.

        Request({"state": "state", "top_camera-images-rgb": "camera_top"}, task="stack the cubes")

    Args:
        keys: from each name in a request to the episode's key.
        gaps: for a key that is incomplete, what it lacks. Replay then refuses to send it.
        never_send: reasons whose rows are left out even when bad rows are asked for.
        task: what to send for an episode that has none. With None, the request has no task.
        always_send: reasons that alone do not keep a row from being sent.
    """

    keys: dict[str, str]
    gaps: dict[str, str] = {}
    never_send: list[str] = []
    task: str | None = None
    always_send: list[str] = []


class Fingerprint(Struct, frozen=True):
    """Identifies the source files. `stamp` also changes when they are only copied or touched."""

    content: str
    stamp: str
    files: dict[str, FileSum]


class Mapped(Struct, frozen=True):
    """How mappings have made an episode, and what leads back to its source's own description."""

    steps: list[dict[str, Any]]
    """The rule of each mapping, in order, with what was decided under it."""
    source: dict[str, Any]
    """The fields of the record that a mapping may change, as they were before the first."""
    rows: tuple[Row, Row]
    """Which of the source's rows the signal `source_rows` has."""
    same_columns: dict[str, str]
    """The columns that this signal leaves out, since the table has them: from the source's name to the table's."""
    streams: dict[str, str]
    """From each stream's name to the source's."""
    messages: dict[str, tuple[Count, Count]]
    """For each signal that was cut, which of the source's messages it has."""
    cuts: int = 1
    """How many episodes the last mapping made of its input."""
    digest: str | None = None
    """Of the rows, if the input was a store. Its labels can change them, while the fingerprint stays."""


class Description(Struct, frozen=True, kw_only=True):
    """What a converter says about an episode, beside its rows."""

    source: str
    recording: str
    source_folder: str
    source_path: str | None = None
    """The recording's path under SRC, with SRC's own name in front."""
    date: str | None = None
    task: str | None = None
    task_spans: list[Span] = []
    outcome: str | None = None
    embodiment: str | None = None
    is_robot: bool | None = None
    sim: bool | None = None
    alignment: str
    clock: str
    fps: float
    declared_fps: float | None = None
    state: Vector
    action: Vector
    request: Request
    findings: list[Span] = []
    segments: list[tuple[Row, Row]] | None = None
    held_out: list[Span] | None = None
    decisions: dict[str, Any] = {}
    notes: list[str] = []
    not_kept: list[str] = []
    calibration: dict[str, Any] = {}
    intrinsics: list[str] = []
    plots: dict[str, list[str]] | None = None
    derived: dict[str, list[str]] = {}
    features: dict[str, Any] = {}
    original_keys: dict[str, str] = {}
    source_metadata: dict[str, Any] = {}
    absent: dict[str, list[Count]] = {}
    mapping: Mapped | None = None

    @property
    def mapping_steps(self) -> list[dict[str, Any]]:
        return self.mapping.steps if self.mapping else []


class Record(Description, frozen=True, kw_only=True):
    """A description, with what the writer stored and what users have labelled."""

    format_version: int
    writer: str
    requires: list[str]
    id: str
    frames: Positive
    profile: str
    options: dict[str, Any]
    fingerprint: Fingerprint
    labels: Labels
    keys: dict[str, Key]
    streams: dict[str, StoredStream]
    no_action: list[tuple[Row, Row]]
    arrays: str
    table: str
    signals: dict[str, str]
    files: dict[str, FileSum]
    content_digest: str | None = None
    """The same for one recording under any name, number and profile."""
    content_sketch: str | None = None
    """Hashes of parts of the content. A recording and a piece of it share some."""
    unshifted: Unshifted | None = None
    former_fingerprints: list[str] = []
    """Fingerprints of the same recording under the profiles and sizes that this one replaced."""
    side_files: dict[str, list[str]] = {}
    """From the path of an archive to the names in it that are this episode's."""

    @property
    def bad_spans(self) -> list[Span]:
        return [*self.open_findings, *self.check_marks, *self.labels.marks, *self.moved_marks]

    @property
    def moved_marks(self) -> list[Span]:
        """The further rows that a user's marks make bad, since a shift has moved marked frames there."""
        if not self.labels.shifted_keys:
            return []
        made = {mark for _, mark in self.labels.marks_in(None)}
        return list(dict.fromkeys(mark for _, mark in self.labels.shown_marks(self.frames) if mark not in made))

    @property
    def open_findings(self) -> list[Span]:
        """The converter's findings, without the doubtful pairings that a user has dismissed."""
        if not self.labels.dismissed:
            return self.findings
        left = []
        for span in self.findings:
            if stream := doubted_stream(span):
                frames = self.shift_of(stream)
                parts = self.labels.undismissed(
                    CheckedRows(DOUBTFUL_PAIRING, stream, span.start + frames, span.stop + frames)
                )
                left += [Span(part.start - frames, part.stop - frames, span.reason) for part in parts]
            else:
                left.append(span)
        return left

    @property
    def doubts(self) -> list[CheckedRows]:
        """The converter's findings that a user may dismiss."""
        named = ((doubted_stream(span), span) for span in self.as_converted().findings)
        return [CheckedRows(DOUBTFUL_PAIRING, stream, span.start, span.stop) for stream, span in named if stream]

    @property
    def check_marks(self) -> list[Span]:
        return self.labels.check_marks(self.unshifted.totals if self.unshifted else {}, self.frames)

    def shift_of(self, key: str | None) -> int:
        return self.unshifted.totals.get(key or "", 0) if self.unshifted else 0

    def rows_as_converted(self, check: str, key: str | None, start: int, stop: int) -> list[CheckedRows]:
        frames = self.shift_of(key)
        return [CheckedRows(check, key, *pair) for pair in spans.within(self.frames, [(start + frames, stop + frames)])]

    def as_converted(self) -> "Record":
        """The record with the intervals that it had before any shift. Its files are still the shifted ones."""
        if (before := self.unshifted) is None:
            return self
        return msgspec.structs.replace(
            self, findings=before.findings, segments=before.segments, held_out=before.held_out
        )

    @property
    def lineage(self) -> list[str]:
        """Its fingerprint, and then those of the episodes that it has replaced or is a copy of."""
        originals = self.decisions.get("from_store", {}).get("lineage", [])
        return [self.fingerprint.content, *self.former_fingerprints, *originals]

    @property
    def source_rows(self) -> tuple[int, int]:
        """The rows of its recording that it was made from."""
        return self.mapping.rows if self.mapping else (0, self.frames)

    @property
    def mapped_digest(self) -> str | None:
        return self.mapping.digest if self.mapping else None

    @property
    def source_streams(self) -> dict[str, str]:
        """From each stream's name to its source's."""
        return self.mapping.streams if self.mapping else {name: name for name in self.streams}

    @property
    def source_frames(self) -> int:
        """How many rows its whole recording has."""
        return int(self.mapping.source["frames"]) if self.mapping else self.frames

    @property
    def lossy(self) -> bool:
        return any(stream.lossy for stream in self.streams.values())

    def labelled(self, name: str) -> str | None:
        """The task or the outcome: the user's, else the recording's."""
        label: str | None = getattr(self.labels, name)
        return getattr(self, name) if label is None else label

    def chunk_path(self, stream: str, number: int) -> str:
        return layout.chunk_path(f"{self.arrays}/{stream}", number, 1 + len(self.keys[stream].shape))


class Removal(Struct, frozen=True, kw_only=True):
    """The record of an episode that was removed permanently. It lets a conversion recognise the recording."""

    format_version: int
    requires: list[str]
    id: str
    at: Count
    stamp: str
    lineage: Annotated[list[str], Meta(min_length=1)]
    content_digest: str | None = None
    content_sketch: str | None = None
    pictures_digest: str | None = None
    texts: list[str] = []
    """Digests of its texts, by which a later conversion recognises them in a shared side file."""
    also: list[str] = []
    """The records in the history that are this recording under other ids."""
    spared: list[str] = []
    """The records of this id in the history that are another recording, which is still in the store."""
    replaces_a_version: bool = False
    """It stands in the history in place of one of the episode's own records."""
    source_rows: tuple[Row, Row] | None = None
    """For a cut, the rows of its recording that it had."""
    superseded: bool = False
    """Nothing was erased: a new mapping has cut the recording otherwise, and this id is not among its episodes."""


def bounds(marked: list[Span]) -> spans.Array:
    return spans.as_spans([(span.start, span.stop) for span in marked])


def outside(span: Span, start: int, stop: int) -> list[Span]:
    """The parts of a span that are not in [start, stop)."""
    if stop <= span.start or span.stop <= start:
        return [span]
    return [Span(first, last, span.reason) for first, last in ((span.start, start), (stop, span.stop)) if first < last]


def spans_where(mask: spans.Array, reason: str) -> list[Span]:
    """A Span for each run of true rows.

    findings = spans_where(force > 40, "overload")
    """
    return [Span(start, stop, reason) for start, stop in spans.runs(mask).tolist()]


def text_spans(texts: Iterable[str | None]) -> list[Span]:
    """A Span for each run of rows with one text. Rows that have none are in no Span.

    tasks = text_spans(["reach", "reach", "", "lift"])
    """
    runs, start = [], 0
    for text, rows in groupby(texts):
        stop = start + len(list(rows))
        runs += [Span(start, stop, text)] if text else []
        start = stop
    return runs


def doubtful_pairing(stream: str, mask: spans.Array) -> list[Span]:
    """For rows that may show another row's picture, where the data cannot say. A user can dismiss these.

    findings = doubtful_pairing("wrist", np.ones(rows, bool))
    """
    return spans_where(mask, f"{DOUBTFUL_PAIRING}:{stream}")


def doubted_stream(finding: Span) -> str | None:
    kind, _, stream = finding.reason.partition(":")
    return stream if kind == DOUBTFUL_PAIRING else None


def to_fields(value: Struct) -> dict[str, Any]:
    fields: dict[str, Any] = json.loads(msgspec.json.encode(value))
    return fields


def _totals(shifts: Iterable[Shift]) -> dict[str, int]:
    latest = {key: frames for shift in shifts for key, frames in shift.totals.items()}
    return {key: frames for key, frames in latest.items() if frames}
