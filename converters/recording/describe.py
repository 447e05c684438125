"""An episode's folder as an EpisodeSpec. Whatever `add` accepted must be committed, so a doubt becomes a note."""

from array import array
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from epireel.common.text import counted
from epireel.converters.formats.times import require_nanoseconds, require_signal_nanoseconds, times_from_rate
from epireel.converters.recording.folder import FRAMES, End, Folder, Header, Label, Message, Row, Value
from epireel.converters.recording.segments import encode_segment, joined_streams
from epireel.converters.writing.arguments import named_vector, precise_columns
from epireel.converters.writing.draft import as_column
from epireel.converters.writing.spec import EpisodeSpec, StreamSpec
from epireel.schema.errors import SourceError
from epireel.schema.spans import Array
from epireel.schema.times import measured_rate, without_strays

INTERRUPTED = "interrupted"
"""The outcome of such an episode unless it was given one, and a key of its `decisions`."""
RECORDED_TIME = "recorded_timestamp_ns"
"""The column for times that cannot be the `timestamp_ns`."""

_NOT_LIVE = 3
"""A loop that runs this many times faster than its fps does not follow the clock."""
_RATE_TOLERANCE = 0.1
_PAUSE_ROWS = 3


class _Column:
    """Values of one shape. Their type may change, as from 0 to 0.5."""

    def __init__(self) -> None:
        self._texts: list[str] = []
        self._runs: list[tuple[Value, bytearray]] = []

    def add(self, value: Value | str) -> None:
        if isinstance(value, str):
            self._texts.append(value)
        elif self._runs and self._runs[-1][0].dtype == value.dtype:
            self._runs[-1][1].extend(value.data)
        else:
            self._runs.append((value, bytearray(value.data)))

    def whole(self) -> Array | list[Any]:
        runs = [np.frombuffer(data, first.dtype).reshape(-1, *first.shape) for first, data in self._runs]
        if not runs:
            return self._texts
        whole = np.concatenate(runs)
        if whole.dtype.kind != "f" or not any(run.dtype.kind in "iu" and np.abs(run).max() > 2**53 for run in runs):
            return whole
        # One NaN among times in nanoseconds would round them all.
        exact = np.concatenate([run.astype(object) for run in runs])
        is_known = np.isfinite(whole)
        if (whole[is_known] % 1).any() or np.abs(whole[is_known]).max() >= 2**63:
            return whole
        exact[is_known], exact[~is_known] = list(map(int, exact[is_known])), None
        return list(exact.tolist())


class _Table:
    def __init__(self) -> None:
        self.times, self._columns = array("q"), defaultdict[str, _Column](_Column)

    def add(self, time: int, values: Mapping[str, Value | str]) -> None:
        self.times.append(time)
        for name, value in values.items():
            self._columns[name].add(value)

    def whole(self) -> dict[str, Array | list[Any]]:
        return {name: column.whole() for name, column in self._columns.items()}

    def columns(self) -> dict[str, pa.Array]:
        return {name: as_column(name, values) for name, values in self.whole().items()}


def describe(folder: Folder, header: Header) -> EpisodeSpec | None:
    """It encodes what is not encoded yet. None if there is no row."""
    vectors, rows, signals = _Table(), _Table(), defaultdict[str, _Table](_Table)
    labels, end, are_times_given = {"task": header.task, "outcome": None}, None, False
    for entry in folder.entries():
        match entry:
            case Row():
                vectors.add(entry.time, entry.vectors)
                rows.add(entry.time, entry.columns)
                are_times_given = entry.is_time_given
            case Message():
                signals[entry.signal].add(entry.time, entry.values)
            case Label():
                labels[entry.name] = entry.text
            case End():
                end = entry
    if not (count := len(rows.times)):
        return None
    for first_row in folder.segments(FRAMES):
        encode_segment(folder, header, first_row)
    streams, source, given = joined_streams(folder, count), header.id.partition("/")[0], vectors.whole()
    is_interrupted = end is None or end.exception is not None
    cause = f"{end.exception} ended its block" if end else "its recorder was killed, or could not write"
    spec = EpisodeSpec(
        fps=header.fps,
        timestamps_ns=np.array(rows.times),
        streams={
            name: StreamSpec(pictures, kind="tactile" if name in header.tactile else None)
            for name, pictures in streams.items()
            if pictures
        },
        state=given.get("state"),
        state_vector=named_vector(source, "state", header.state_names),
        action=given.get("action"),
        action_vector=named_vector(source, "action", header.action_names),
        columns=(columns := rows.columns()),
        precise_columns=precise_columns(columns),
        signals={
            name: pa.table({"timestamp_ns": np.array(table.times), **table.columns()})
            for name, table in signals.items()
        },
        task=labels["task"],
        outcome=labels["outcome"] or (INTERRUPTED if is_interrupted else None),
        embodiment=header.embodiment,
        date=header.date,
        recording=header.recording,
        decisions={INTERRUPTED: True} if is_interrupted else {},
        notes=[f"It was interrupted after {counted(count, 'row')}: {cause}."] if is_interrupted else [],
        not_kept=[f"{name}: none of its images decodes" for name, pictures in streams.items() if not pictures],
        source_metadata=header.metadata,
    )
    return _with_checked_signals(_with_checked_times(spec, header.fps, are_times_given))


def _with_checked_times(spec: EpisodeSpec, fps: float, are_given: bool) -> EpisodeSpec:
    times = np.asarray(spec.timestamps_ns)
    steady = without_strays(times)
    if not (rate := measured_rate(steady)):
        return _on_grid(spec, fps, "Its rows all have one time") if len(times) > 1 else spec
    cause = f"Its rows came at {rate:,.1f} a second, and its fps is {fps:g}"
    try:
        require_nanoseconds(steady, fps, bool(spec.streams))
    except SourceError:
        return _on_grid(spec, fps, cause)
    if not are_given and rate > _NOT_LIVE * fps:
        return _on_grid(spec, fps, cause)
    notes, steps = list(spec.notes), np.diff(steady) / 1e9
    if abs(rate / fps - 1) > _RATE_TOLERANCE:
        notes.append(f"{cause}. Their timestamps are the real ones.")
    if pauses := int((steps > _PAUSE_ROWS / min(rate, fps)).sum()):
        notes.append(
            f"Its loop had {counted(pauses, 'pause')}, the longest of {steps.max():.2f} s before row "
            f"{steps.argmax() + 1}."
        )
    return replace(spec, notes=notes)


def _on_grid(spec: EpisodeSpec, fps: float, cause: str) -> EpisodeSpec:
    """The rows' times follow from fps, and each message of a signal keeps its place between them."""
    recorded = np.asarray(spec.timestamps_ns)
    grid, since = times_from_rate(len(recorded), fps), recorded - recorded[0]

    def moved(signal: pa.Table) -> pa.Table:
        own = signal["timestamp_ns"].to_numpy() - recorded[0]
        times = np.interp(own, since, grid).round().astype(np.int64) + own - own.clip(0, since[-1])
        return _untimed(signal).add_column(0, "timestamp_ns", pa.array(times))

    note = f"{cause}. So its times follow from fps, and the recorded ones are in {RECORDED_TIME}."
    return replace(
        spec,
        timestamps_ns=None,
        columns={**spec.columns, RECORDED_TIME: recorded},
        signals={name: moved(signal) for name, signal in spec.signals.items()},
        notes=[*spec.notes, note],
    )


def _with_checked_signals(spec: EpisodeSpec) -> EpisodeSpec:
    assert spec.fps
    is_on_grid = spec.timestamps_ns is None
    rows = times_from_rate(len(spec.columns[RECORDED_TIME]), spec.fps) if is_on_grid else spec.timestamps_ns
    signals, notes = dict(spec.signals), list(spec.notes)
    for name, signal in spec.signals.items():
        try:
            require_signal_nanoseconds(name, signal["timestamp_ns"].to_numpy(), without_strays(np.asarray(rows)))
        except SourceError as error:
            signals[name] = signal.drop_columns("timestamp_ns") if is_on_grid else _untimed(signal)
            notes.append(f"{error} Its times are kept in {RECORDED_TIME}.")
    return replace(spec, signals=signals, notes=notes)


def _untimed(signal: pa.Table) -> pa.Table:
    return signal.rename_columns({"timestamp_ns": RECORDED_TIME})
