"""Values that a message labels with names, as a `JointState` does, and the state that is made of them.

A publisher orders its joints as it likes, and two may share a topic. So each list is put into one order, that of the
sorted names, with null for a joint that a message is not about. The names get that order too.
"""

import json
from dataclasses import dataclass
from hashlib import sha256

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from epireel.converters.api import Span, Vector, limits, nearest, spans_where
from epireel.converters.ros.cameras import reach_of
from epireel.converters.ros.images import Array
from epireel.converters.ros.listing import natural

JOINT_STATE = "sensor_msgs/msg/JointState"
_NAMES = ("name", "joint_names", "names")
_ELEMENT_NAMES = b"element_names"
_MOST_NAMES = 1024
_FLOATS, _INTEGERS = (
    ("double", "float"),
    ("bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))),
)
_TARGETS = ("positions", "velocities", "accelerations", "effort")


def by_name(signal: pa.Table) -> pa.Table:
    """Lists that do not match their message's names cannot be ordered. They go into a column `<name>_unnamed`."""
    key = next((key for key in _NAMES if key in signal.column_names and _is_list_of(signal[key], "string")), None)
    if key is None:
        return signal
    labels, counts = pc.list_flatten(signal[key]).fill_null(""), _lengths(signal[key])
    found = labels.unique().to_pylist()
    if not 0 < len(found) <= _MOST_NAMES or 8 * len(found) * len(signal) > limits.TABLE_BYTES // 4:
        return signal
    names = sorted(found, key=natural)
    places = pc.index_in(labels, pa.array(names)).to_numpy()
    owners = np.repeat(np.arange(len(signal), dtype=np.int32), counts)
    is_sent = np.zeros((len(signal), len(names)), bool)
    is_sent[owners, places] = True
    is_usable = (counts > 0) & (is_sent.sum(axis=1) == counts)  # no name comes twice
    own, ordered_columns = signal.column_names, []
    signal = _with_single_points(signal)
    for number, field in enumerate(signal.schema):
        if not _is_list_of(signal[number], *_FLOATS, *_INTEGERS):
            continue
        lists = signal[number].combine_chunks()
        fits = is_usable & ((lengths := _lengths(lists)) == counts)
        is_odd = ~fits & (lengths > 0)
        if not fits.any() or (is_odd.any() and _is_list_of(lists, *_INTEGERS)):  # those may be a list of their own
            continue
        ordered_columns.append(field.name)
        items, taken = lists.flatten().to_numpy(zero_copy_only=False), fits[owners]
        values = np.zeros(is_sent.shape, items.dtype)
        values[owners[taken], places[taken]] = items[np.repeat(fits, lengths)]
        offsets = pa.array(np.append(0, np.cumsum(fits * len(names))), pa.int32())
        items = pa.array(values[fits].ravel(), mask=~is_sent[fits].ravel())
        ordered = pa.ListArray.from_arrays(offsets, items, mask=pa.array(~fits))
        signal = signal.set_column(number, field.with_metadata({_ELEMENT_NAMES: json.dumps(names)}), ordered)
        if is_odd.any():
            odd = lists.take(pa.array(np.arange(len(lists)), mask=~is_odd))
            signal = signal.append_column(f"{field.name}_unnamed", odd)
    if not ordered_columns:
        return signal
    in_order = pa.repeat(pa.scalar(names, signal[key].type), len(signal))
    if set(ordered_columns).isdisjoint(own):  # a trajectory's names still go with its points
        return signal.append_column(f"{key}_in_order", in_order)
    if (counts == len(names)).all() and np.array_equal(places, np.tile(np.arange(len(names)), len(signal))):
        return signal
    return signal.append_column(f"{key}_as_sent", signal[key]).set_column(own.index(key), key, in_order)


def _with_single_points(signal: pa.Table) -> pa.Table:
    """A `JointTrajectory` of one point is a command. Its lists become columns, as those of a `JointState` are.

    One of several points gives NaN, so that the command before it does not count on.
    """
    if "points" not in signal.column_names or not _is_list_of(signal["points"], "struct"):
        return signal
    points = signal["points"].combine_chunks()
    lengths = _lengths(points)
    single = points.flatten().take(pa.array(np.cumsum(lengths) - lengths, mask=lengths == 0))
    for field, values in zip(single.type, single.flatten(), strict=True):
        is_wanted = field.name in _TARGETS and field.name not in signal.column_names and _is_list_of(values, "double")
        if is_wanted and _lengths(values).any():
            sizes = _lengths(values)
            items = np.where(np.repeat(lengths > 1, sizes), np.nan, values.flatten().to_numpy(zero_copy_only=False))
            offsets = pa.array(np.append(0, np.cumsum(sizes)), pa.int32())
            signal = signal.append_column(field.name, pa.ListArray.from_arrays(offsets, items, mask=values.is_null()))
    return signal


def longer_trajectories(signal: pa.Table) -> int:
    is_trajectory = "positions" in signal.column_names and "points" in signal.column_names
    return (
        int((_lengths(signal["points"]) > 1).sum()) if is_trajectory and _is_list_of(signal["points"], "struct") else 0
    )


def _is_list_of(column: pa.Array | pa.ChunkedArray, *kinds: str) -> bool:
    return pa.types.is_list(column.type) and str(column.type.value_type).partition("<")[0] in kinds


def _lengths(lists: pa.Array | pa.ChunkedArray) -> Array:
    return np.asarray(pc.list_value_length(lists).fill_null(0).to_numpy(), np.int64)


@dataclass(frozen=True)
class Positions:
    """Those of a `JointState` topic, with a row for each message."""

    times: Array
    values: Array
    is_sent: Array
    names: list[str] | None

    @classmethod
    def of(cls, signal: pa.Table) -> "Positions | None":
        """None if it has none, or if they have neither names nor one length."""
        if "position" not in signal.column_names or not _is_list_of(signal["position"], "double", "float"):
            return None
        lists, names = (
            signal["position"].combine_chunks(),
            (signal.field("position").metadata or {}).get(_ELEMENT_NAMES),
        )
        lengths, items = _lengths(lists), lists.flatten()
        if len(widths := np.unique(lengths[lengths > 0])) != 1:
            return None
        values, is_sent = (
            each.to_numpy(zero_copy_only=False).reshape(-1, widths[0]) for each in (items, items.is_valid())
        )
        return cls(signal["timestamp_ns"].to_numpy()[lengths > 0], values, is_sent, names and json.loads(names))

    @property
    def row_times(self) -> Array:
        """Those of the joint that is sent most often."""
        return np.unique(self.times[self.is_sent[:, self.is_sent.sum(axis=0).argmax()]])

    @property
    def vector(self) -> Vector | None:
        if self.names is None:
            return None
        digest = sha256(json.dumps(self.names).encode()).hexdigest()[:6]
        return Vector(f"ros/state-{len(self.names)}-{digest}", self.names)

    def at(self, rows_ns: Array) -> tuple[Array, Array, list[Span]]:
        """Each joint's nearest value, which of those are valid, and the bad rows."""
        state = np.zeros((len(rows_ns), self.values.shape[1]), np.float32)
        is_near, is_known = np.zeros(state.shape, bool), self.is_sent.any(axis=0)
        for joint in np.flatnonzero(is_known):
            own = np.flatnonzero(self.is_sent[:, joint])
            chosen = own[nearest(self.times[own], rows_ns)]
            with np.errstate(over="ignore"):
                state[:, joint] = self.values[chosen, joint]
            is_near[:, joint] = np.abs(self.times[chosen] - rows_ns) <= reach_of(self.times[own])
        findings = spans_where(np.asarray(~is_near[:, is_known].all(axis=1)), "state_gap")
        findings += spans_where(np.asarray(~np.isfinite(state).all(axis=1)), "state_not_finite")
        return state, is_near & np.isfinite(state), findings
