"""An episode while it is recorded. Each call is checked here, at once, so that its commit cannot be refused later."""

import os
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from epireel.common.text import printable, valid_text
from epireel.converters.formats.pictures import ImageFrames
from epireel.converters.recording.describe import RECORDED_TIME
from epireel.converters.recording.folder import End, Folder, Header, Label, Message, Row, Value
from epireel.converters.recording.journal import Journal
from epireel.converters.writing.arguments import checked_frame, require_mappings
from epireel.converters.writing.draft import as_vectors, require_name, require_stream_names
from epireel.converters.writing.labels import label_text
from epireel.schema import limits
from epireel.schema.errors import SourceError, UsageError
from epireel.schema.spans import Array

_OTHER_CLOCK_NS = 24 * 3600 * 10**9
_SAME_CLOCK_NS = 10 * 10**9
_UNIT_ROWS, _UNIT_FACTOR = 5, 100
"""After this many rows, times that are this much closer than both fps and the real clock say are in another unit."""


@dataclass
class _Track:
    """What the rows, or the messages of one signal, have been so far."""

    forms: dict[str, str] = field(default_factory=dict)
    """In words, the shape of each part, by its title."""
    count: int = 0
    first_time: int = 0
    last_time: int = 0
    began: int = 0
    """By the recorder's clock."""


class LiveEpisode:
    """An episode that is being recorded. Get one from `Recorder.episode`. Any thread may use it.

    with epireel.recorder("store", fps=30) as recorder, recorder.episode("lab/run_008") as episode:
        episode.add(streams={"front": frames[0]}, state=state[0])
    """

    def __init__(
        self, header: Header, folder: Folder, journal: Journal, on_end: Callable[["LiveEpisode", bool, bool], None]
    ) -> None:
        """`on_end` is told whether the episode is to be kept, and whether an exception is under way."""
        self._header, self._folder, self._journal, self._on_end = header, folder, journal, on_end
        self._labels = {"task": header.task, "outcome": None}
        self._rows, self._signals = _Track(), dict[str, _Track]()
        self._latest: int | None = None
        self._lock, self._process = threading.RLock(), os.getpid()
        self._has_ended = self._is_discarded = False
        self._clock_start = time.time_ns() - time.monotonic_ns()  # Unix time that never steps back

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        if os.getpid() != self._process:
            return
        self._has_ended = True
        with self._lock:
            self._journal.close(None if self._is_discarded else End(kind.__name__ if kind else None))
        self._on_end(self, not self._is_discarded, kind is not None)

    def add(
        self,
        *,
        streams: Mapping[str, ArrayLike | bytes] | None = None,
        state: ArrayLike | None = None,
        action: ArrayLike | None = None,
        columns: Mapping[str, Any] | None = None,
        timestamp_ns: int | None = None,
    ) -> None:
        """Add one row. It is copied, so buffers may be used again at once. All rows have the parts of the first.

            with epireel.recorder("store", fps=30) as recorder, recorder.episode("lab/run_008") as episode:
                episode.add(streams={"front": frames[0]}, state=state[0], action=action[0], columns={"phase": "reach"})

        It waits only if the disk is over half a second behind. No row is ever dropped.

        Args:
            streams: by name, uint8 RGB of (H, W, 3), uint16 depth in millimetres of (H, W), or the bytes of a JPEG or
                PNG, which are stored as they are. If a later image is broken, its row is bad.
            state: N numbers, stored as float32. A row with a masked or non-finite value is bad.
            action: M numbers, stored as float32. Give NaN for a row that has no action.
            columns: further values: by name, a number, an array of numbers or a text.
            timestamp_ns: the row's time, as integer nanoseconds. By default, the Unix time of this call.

        Raises:
            SourceError: the row does not fit the earlier ones, or its time is before theirs. It is not added, and the
                episode can go on.
            StoreError: the disk is full, or cannot be written. The earlier rows are kept.
            UsageError: an argument is wrong, or the episode has ended.
        """
        now = self._now()
        require_mappings(streams=streams, columns=columns)
        with self._lock:
            if not self._is_open():
                return
            track, frames, vectors = self._rows, {}, {}
            where = f"Row {track.count} of {self._header.id}"
            own, forms = _values(where, columns or {})
            for name, picture in (streams or {}).items():
                title = f"the stream {name}"
                frames[name], forms[title] = checked_frame(name, track.count, picture, track.forms.get(title))
            for name, given in {"state": state, "action": action}.items():
                if given is not None:
                    vectors[name] = _vector(where, name, given)
                    forms[f"the {name}"] = f"{vectors[name].shape[0]} numbers"
            if not track.count:
                self._check_first_row(forms, vectors)
                self._check_streams(frames)
            if timestamp_ns is not None:
                forms["timestamp_ns"] = ""
            at = self._checked_time(where, track, forms, timestamp_ns, now)
            # Times near a clock of this machine are nanoseconds, even if the first rows come in a burst.
            if track.count == _UNIT_ROWS and min(abs(at - now), abs(at - now + self._clock_start)) > _SAME_CLOCK_NS:
                self._check_unit(at - track.first_time, now - track.began)
            self._journal.put(Row(at, timestamp_ns is not None, vectors, own), frames)
            self._count(track, forms, at, now)

    def add_signal(self, name: str, values: Mapping[str, Any], *, timestamp_ns: int | None = None) -> None:
        """Add one message of a signal, which has a rate of its own. All its messages have the values of the first.

            with epireel.recorder("store", fps=30) as recorder, recorder.episode("lab/run_008") as episode:
                episode.add(state=state[0])
                episode.add_signal("imu", {"gyro": gyro[0]})

        Args:
            name: the signal's.
            values: by name, a number, an array of numbers or a text.
            timestamp_ns: on the clock of the rows. By default, the Unix time of this call.

        Raises:
            SourceError, StoreError, UsageError: as in `add`.
        """
        require_mappings(values=() if values is None else values)
        with self._lock:
            now = self._now()  # in the lock, so that threads which share a signal stay in order
            if not self._is_open():
                return
            if not isinstance(name, str) or name not in self._signals:
                require_name(name)
            track = self._signals.get(name) or _Track()
            where = f"Message {track.count} of the signal {name}"
            if "timestamp_ns" in values:
                raise UsageError("timestamp_ns is an argument of add_signal, and not one of its values.")
            own, forms = _values(where, values)
            if timestamp_ns is not None:
                forms["timestamp_ns"] = ""
            at = self._checked_time(where, track, forms, timestamp_ns, now)
            self._journal.put(Message(name, at, own))
            self._signals[name] = track
            self._count(track, forms, at, now)

    def discard(self) -> None:
        """Give the episode up. Nothing of it is committed, later rows are ignored, and its id is free again.

        with epireel.recorder("store", fps=30) as recorder, recorder.episode("lab/run_008") as episode:
            episode.discard()
        """
        with self._lock:
            if self._is_open():
                self._folder.discard()
                self._is_discarded = True

    @property
    def outcome(self) -> str | None:
        """How it went, such as "success" or "failure". Set it at any time within the block.

        with epireel.recorder("store", fps=30) as recorder, recorder.episode("lab/run_008") as episode:
            episode.add(state=state[0])
            episode.outcome = "success"
        """
        return self._labels["outcome"]

    @outcome.setter
    def outcome(self, text: str | None) -> None:
        self._label("outcome", text)

    @property
    def task(self) -> str | None:
        """What was to be done. Set it at any time within the block.

        with epireel.recorder("store", fps=30) as recorder, recorder.episode("lab/run_008") as episode:
            episode.add(state=state[0])
            episode.task = "open the jar"
        """
        return self._labels["task"]

    @task.setter
    def task(self, text: str | None) -> None:
        self._label("task", text)

    def __repr__(self) -> str:
        stage = "discarded" if self._is_discarded else "ended" if self._has_ended else "recording"
        return printable(f"<LiveEpisode {self._header.id}, {self._rows.count:,} rows, {stage}>")

    def _now(self) -> int:
        return self._clock_start + time.monotonic_ns()

    def _is_open(self) -> bool:
        """False once it is discarded."""
        if os.getpid() != self._process:
            raise UsageError("An episode can be used only in the process that began it.")
        if self._has_ended:
            raise UsageError(f"The block of {self._header.id} has ended. `epireel.label` can still label it.")
        return not self._is_discarded

    def _label(self, name: str, text: str | None) -> None:
        text = label_text(name, text)
        with self._lock:
            if self._is_open():
                self._journal.put(Label(name, text))
            self._labels[name] = text

    def _check_first_row(self, forms: dict[str, str], vectors: dict[str, Value]) -> None:
        if not forms:
            raise SourceError("A row needs a stream, a state, an action or a column.")
        for part, names in {"state": self._header.state_names, "action": self._header.action_names}.items():
            if names is not None and len(names) != (width := vectors[part].shape[0] if part in vectors else 0):
                raise SourceError(f"The {part} has {width} values, and {len(names)} names.")

    def _check_streams(self, frames: Mapping[str, Array | bytes]) -> None:
        require_stream_names(frames)
        for name, frame in frames.items():
            if isinstance(frame, bytes):  # if the first does not decode, perhaps none will
                ImageFrames(f"Frame 0 of {name}", 1, [frame].__getitem__)
        for name in self._header.tactile:
            if name not in frames:
                raise UsageError(f"tactile names {name!r}, which is not in streams.")
            if np.ndim(frames[name]) == 2:
                raise UsageError(f"tactile names {name!r}, which is depth. That is stored without loss anyway.")

    def _checked_time(self, where: str, track: _Track, forms: dict[str, str], given: Any, now: int) -> int:
        """The time of a row or a message, if all of it fits the earlier ones."""
        if track.count and forms != track.forms:
            raise SourceError(f"{where} {_difference(forms, track.forms)}.")
        if track.count >= limits.ROWS:
            raise SourceError(f"{where} is over the limit of {limits.ROWS:,}. Begin another episode.")
        if given is None:
            at = max(now, track.last_time)
        elif isinstance(given, int | np.integer) and not isinstance(given, bool) and abs(int(given)) < 2**62:
            at = int(given)
        else:
            raise SourceError(
                f"{where}: timestamp_ns must be integer nanoseconds, as of time.time_ns(), not {given!r}."
            )
        if track.count and at < track.last_time:
            raise SourceError(f"{where} goes back in time: its timestamp_ns is {at:,}, after {track.last_time:,}.")
        if self._latest is not None and abs(at - self._latest) > _OTHER_CLOCK_NS:
            raise SourceError(
                f"{where} is on another clock: its time is {at:,}, and the episode is at {self._latest:,}. Without "
                "timestamp_ns, a row or a message gets Unix nanoseconds."
            )
        return at

    def _check_unit(self, span: int, real_span: int) -> None:
        if 0 < span * _UNIT_FACTOR < min(real_span, _UNIT_ROWS * 1e9 / self._header.fps):
            raise SourceError(
                f"timestamp_ns must be nanoseconds, but the rows are only {span / _UNIT_ROWS:,.0f} apart, and fps is "
                f"{self._header.fps:g}. Multiply microseconds by 10**3, and milliseconds by 10**6."
            )

    def _count(self, track: _Track, forms: dict[str, str], at: int, now: int) -> None:
        if not track.count:
            track.forms, track.first_time, track.began = forms, at, now
        track.count, track.last_time, self._latest = track.count + 1, at, at


def _vector(where: str, name: str, given: Any) -> Value:
    numbers = as_vectors(name, given if np.iterable(given) else np.reshape(given, 1))
    if numbers is None or numbers.shape[1] != 1 or not numbers.size:
        raise SourceError(f"{where}: the {name} has shape {np.shape(given)}, and must be one vector.")
    return Value(numbers.dtype.str, (len(numbers),), numbers.tobytes())


def _values(where: str, given: Mapping[str, Any]) -> tuple[dict[str, Value | str], dict[str, str]]:
    """Also their forms."""
    values, forms = dict[str, Value | str](), {}
    for name, value in given.items():
        if name == RECORDED_TIME or not name or valid_text(name) != name:
            raise UsageError(f"{name!r} cannot be the name of a value.")
        if isinstance(value, str):
            values[valid_text(name)], forms[f"the value {name}"] = valid_text(value), "text"
            continue
        try:
            numbers = value.astype(np.float64).filled(np.nan) if np.ma.is_masked(value) else np.asarray(value)
        except (TypeError, ValueError):
            numbers = np.empty(0)
        if numbers.dtype.kind not in "biuf" or numbers.itemsize > 8 or not numbers.size:
            raise SourceError(f"{where}: {name} must be a number, an array of numbers or a text, not {value!r:.60}.")
        values[valid_text(name)] = Value(numbers.dtype.str, numbers.shape, numbers.tobytes())
        forms[f"the value {name}"] = f"shape {numbers.shape}" if numbers.ndim else "a number"
    return values, forms


def _difference(forms: dict[str, str], earlier: dict[str, str]) -> str:
    if missing := [title for title in earlier if title not in forms]:
        hint = ". For a row without an action, give NaN" if missing[0] == "the action" else ""
        return f"lacks {missing[0]}, which the earlier ones have{hint}"
    title = next(title for title in forms if forms[title] != earlier.get(title))
    if title not in earlier:
        return f"has {title}, which the earlier ones lack"
    return f"has {forms[title]} as {title}, and the earlier ones have {earlier[title]}"
