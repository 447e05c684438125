"""An episode of an HDF5 file, or of one group in it.

Each dataset becomes a stream or a column if it has a value for each row. One of another length becomes a constant in
the metadata if it is small, and else a signal. What is left is listed.
"""

import math
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from epireel.converters.api import (
    EpisodeSpec,
    SourceError,
    Span,
    StreamSpec,
    Vector,
    hdf5,
    limits,
    slug,
    strict_json,
)
from epireel.converters.hdf5 import droid, layouts, pictures
from epireel.converters.hdf5.layouts import Joined, Layout

FILE, PART = "episode.hdf5", "group.hdf5"
HELD_OUT_MASKS = ("valid", "val", "validation", "test")

_CAMERAS = "observations/images/"
_LENGTHS_BY_CAMERA = re.compile(r"\w*compress_len")
_MOST_CONSTANT_VALUES, _LONGEST_TEXT = 256, 1 << 20
_TIME = re.compile(r"(time|time_?stamps?|stamps?|times)(_(?P<unit>s|sec|ms|us|ns))?", re.IGNORECASE)
_UNITS_NS = {"s": 10**9, "sec": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_UNIX_SECONDS = (1e9, 4e9)
_LONGEST_UNIX_STEP_NS = 1.5e9
"""A clock that counts from the machine's start may look like Unix time in a larger unit."""
_LONGEST_UNNAMED_STEP_S = 0.5


def describe(channels: str, paths: dict[str, Path]) -> EpisodeSpec:
    """`paths` has a whole file or a group's part, and for DROID the videos too."""
    path = paths.get(PART) or paths[FILE]
    with hdf5.explaining_errors(path):
        found = hdf5.read_part(path) if PART in paths else hdf5.contents(hdf5.open_file(path), path)
        episode = _Episode(found, path, PART in paths, channels)
        spec = episode.spec()
    return droid.completed(spec, episode.rows, paths) if episode.layout.name == "droid" else spec


@dataclass
class _Roles:
    """The paths of the datasets, by what they become."""

    streams: list[str] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    constants: list[str] = field(default_factory=list)
    signals: list[str] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    """With the reason."""


class _Episode:
    def __init__(self, found: hdf5.Contents, file: Path, is_group: bool, channels: str) -> None:
        self._found, self._datasets, self._file = found, found.datasets, file
        self._lengths = {path: each.shape[0] for path, each in self._datasets.items() if each.shape and each.size}
        forms = {path: pictures.form_of(path, self._datasets[path], self._where(path)) for path in self._lengths}
        self._forms = {path: form for path, form in forms.items() if form}
        known = self._known_layout(is_group)
        self.rows = self._row_count(known)
        self._short = [] if known else self._with_actions_of(self.rows - 1)
        self.layout = known or layouts.unknown(found, self._widths())
        self._is_swapped = self.layout.is_swapped if channels == "usual" else channels == "bgr"
        self._notes: list[str] = []
        self._lost = [f"{path}: a link to another file, or to nothing" for path in found.not_followed]

    def spec(self) -> EpisodeSpec:
        layout, roles = self.layout, self._roles()
        self._require_limits(roles)
        columns = {path: self._column(path) for path in roles.columns}
        (state, state_vector), (action, action_vector) = (
            self._joined(each, columns) for each in (layout.state, layout.action)
        )
        keys = {part: each.paths[0] for part, each in self._vectors().items() if len(each.paths) == 1}
        # One that float32 cannot hold stays a column too, so that no digit is lost.
        only_vectors = [path for path in keys.values() if np.can_cast(self._datasets[path].dtype, np.float32)]
        clock = layout.clock or self._clock_among(columns, self.rows)
        times = self._times(*clock) if clock else None
        names = pictures.stream_names(roles.streams)
        streams = {name: self._stream(path) for path, name in names.items()}
        signals, signal_sources = self._signals(roles.signals, names, times)
        constants = {path: strict_json(self._read(path)) for path in roles.constants}
        texts = {path: each.unique().to_pylist() for path, each in columns.items() if isinstance(each, pa.Array)}
        labels = layouts.usual_labels(texts | constants | self._found.attributes)
        if not labels["task"]:
            labels |= layouts.changing_task({path: columns[path].to_pylist() for path in texts})
        labels |= {name: value for name, value in layout.labels.items() if value is not None}
        context = self._found.context
        is_held_out = any(mask in HELD_OUT_MASKS for mask in context.get("masks", ()))
        keys |= {name: path for path, name in names.items()} | {name: each[0] for name, each in signal_sources.items()}
        return EpisodeSpec(
            fps=None if clock else layout.fps,
            declared_fps=layout.fps,
            timestamps_ns=times,
            streams=streams,
            state=state,
            state_vector=state_vector,
            action=action,
            action_vector=action_vector,
            columns={path: values for path, values in columns.items() if path not in only_vectors},
            precise_columns=[path for path in columns if "time" in path.lower() or (clock and path == clock[0])],
            signals=signals,
            held_out=([Span(0, self.rows, "test")] if is_held_out else []) if context.get("has_split") else None,
            original_keys=keys,
            decisions={
                "layout": layout.name,
                **{part: list(each.paths) for part, each in self._vectors().items()},
                "clock": clock,
                "pictures": {name: path for path, name in names.items()},
                "millimetres_in_unit": {
                    path: pictures.depth_scale(self._datasets[path], self._where(path))
                    for path in names
                    if self._forms[path] == "float depth"
                },
                "signals": signal_sources,
                "left_out": list(roles.left_out),
                "one_row_short": self._short,
            },
            notes=self._notes,
            not_kept=[*(f"{path}: {why}" for path, why in roles.left_out.items()), *self._lost],
            source_metadata={"attributes": self._found.attributes, "constants": constants}
            | ({"masks": context["masks"]} if context else {}),
            **labels,
        )

    def _where(self, path: str) -> str:
        return f"{path} of {self._file}"

    def _read(self, path: str) -> NDArray[Any]:
        return hdf5.read(self._datasets[path], self._where(path))

    def _vectors(self) -> dict[str, Joined]:
        return {"state": self.layout.state, "action": self.layout.action}

    def _known_layout(self, is_group: bool) -> Layout | None:
        if layouts.QPOS in self._datasets:
            # A camera whose JPEGs are all broken must fail, and not become a column.
            cameras = (path for path in self._lengths if path.startswith(_CAMERAS) and path not in self._forms)
            self._forms |= {path: "encoded" for path in cameras if pictures.may_hold_images(self._datasets[path])}
            return layouts.aloha(self._found)
        if any(path.startswith(f"{droid.ROBOT_STATE}/") for path in self._datasets):
            return droid.layout(self._found)
        is_demo = "states" in self._datasets or any(path.startswith(("obs/", "states/")) for path in self._datasets)
        is_demo = is_demo or not {"env_args", "env_info"}.isdisjoint(self._found.attributes)
        if not (is_group and is_demo and "actions" in self._lengths):
            return None
        # Other tools use these names too, and save one observation more than actions.
        rows = self._lengths["actions"]
        has_own_lengths = any(n != rows for path, n in self._lengths.items() if path.startswith("obs/"))
        is_declared = "env_args" in self._found.attributes
        return None if has_own_lengths and not is_declared else layouts.robomimic(self._found)

    def _row_count(self, known: Layout | None) -> int:
        lengths = self._lengths
        if known and (needed := [*known.state.paths, *known.action.paths, *(known.clock or ())[:1]]):
            # A lone picture, such as a goal, is no camera.
            needed += [path for path in self._forms if lengths[path] > 1]
            own = {path: lengths.get(path, 0) for path in needed}
            if len(set(own.values())) > 1:
                raise SourceError(f"{self._file} has datasets of different lengths: {own}.")
            rows = own[needed[0]]
        else:
            pictured = Counter(n for path, n in lengths.items() if path in self._forms and n > 1)
            counts = Counter(n for n in lengths.values() if n > 1)
            rows = max(counts, key=lambda length: (pictured[length], counts[length], length), default=0)
            rows += bool(not pictured and counts[rows + 1] and self._with_actions_of(rows))
        if not rows:
            links = " Links to other files are not followed." if self._found.not_followed else ""
            raise SourceError(f"{self._file} holds no rows.{links}")
        if rows > limits.ROWS:
            raise SourceError(f"{self._file} has {rows:,} rows, over the limit of {limits.ROWS:,}.")
        return int(rows)

    def _with_actions_of(self, length: int) -> list[str]:
        """The arrays of this length, if the actions are among them. After the last observation, there may be none."""
        own = [path for path in self._lengths if path not in self._forms and _has_numbers(self._datasets[path], length)]
        return own if length > 1 and any(posixpath.basename(path) in ("action", "actions") for path in own) else []

    def _is_column(self, path: str) -> bool:
        return path in self._short or _has_numbers(self._datasets[path], self.rows)

    def _widths(self) -> dict[str, int]:
        vectors = {path: each for path, each in self._datasets.items() if path not in self._forms and each.ndim <= 2}
        return {path: math.prod(each.shape[1:]) for path, each in vectors.items() if self._is_column(path)}

    def _has_own_clock(self, path: str) -> bool:
        """It is then a signal, however short."""
        folder, length = posixpath.dirname(path), self._lengths.get(path, 0)
        times = (each for each in self._lengths if _TIME.fullmatch(posixpath.basename(each)))
        return length > 1 and any(posixpath.dirname(each) == folder and self._lengths[each] == length for each in times)

    def _roles(self) -> _Roles:
        roles = _Roles()
        for path, dataset in self._datasets.items():
            length, kind = self._lengths.get(path), f"{dataset.dtype} {dataset.shape}"
            if path in self._forms:
                reasons = [why for pattern, why in self.layout.left_out.items() if re.fullmatch(pattern, path)]
                reasons += [] if length == self.rows else [f"{length:,} pictures for {self.rows:,} rows"]
                if reasons:
                    roles.left_out[path] = reasons[0]
                else:
                    roles.streams.append(path)
            elif self._is_by_camera(path) or self._is_column(path) or _has_texts(dataset, self.rows):
                roles.columns.append(path)
            elif _is_constant(dataset) and (_is_text(dataset) or not self._has_own_clock(path)):
                roles.constants.append(path)
            elif length and length <= limits.ROWS and _has_numbers(dataset, length) and hdf5.is_written(dataset):
                roles.signals.append(path)
            elif dataset.size:
                roles.left_out[path] = kind
        return roles

    def _is_by_camera(self, path: str) -> bool:
        """ALOHA has the lengths of its JPEGs as (cameras, rows)."""
        dataset = self._datasets[path]
        is_named = self.layout.name == "aloha" and _LENGTHS_BY_CAMERA.fullmatch(path) is not None
        return is_named and (dataset.shape or ())[1:] == (self.rows,) and 0 < len(dataset) <= hdf5.WIDEST_COLUMN

    def _require_limits(self, roles: _Roles) -> None:
        if sum(self._datasets[path].nbytes for path in (*roles.columns, *roles.signals)) > limits.TABLE_BYTES:
            raise SourceError(f"{self._file}: its arrays are over the limit of {limits.TABLE_BYTES >> 30} GiB in all.")
        vectors = [path for each in self._vectors().values() for path in each.paths]
        for path in vectors:
            dataset = self._datasets[path]
            if dataset.ndim > 2 or not self._is_column(path):
                raise SourceError(f"{self._where(path)} is {dataset.dtype} {dataset.shape}, not one vector a row.")
        for path in roles.streams:
            if (dataset := self._datasets[path]).ndim > 2 and max(dataset.shape[1:]) > limits.PICTURE_SIDE:
                raise SourceError(
                    f"{self._where(path)} is {dataset.shape}. The limit is {limits.PICTURE_SIDE} pixels a side."
                )
        for path in (*vectors, *roles.streams):
            if not hdf5.is_written(self._datasets[path]):
                raise SourceError(f"{self._where(path)} was not written to its end. Its recorder may have been killed.")

    def _column(self, path: str) -> Any:
        values = self._read(path)
        if values.dtype.kind in "SO":
            return pa.array(strict_json(values), pa.string())
        values = values.astype(np.float32) if values.dtype.itemsize == 2 and values.dtype.kind == "f" else values
        if path in self._short:
            values = np.concatenate([values, np.full((1, *values.shape[1:]), np.nan, np.float32)])
        return values.T if self._is_by_camera(path) else values

    def _joined(self, joined: Joined, columns: Mapping[str, Any]) -> tuple[NDArray[Any] | None, Vector | None]:
        if not joined.paths:
            return None, None
        parts = {posixpath.basename(path): columns[path].reshape(self.rows, -1) for path in joined.paths}
        names = [f"{name}_{number}" for name, values in parts.items() for number in range(values.shape[1])]
        space = f"hdf5/{'+'.join(parts)}-{len(names)}" + (f"@{self.layout.setup}" if self.layout.setup else "")
        return np.concatenate(list(parts.values()), axis=1), joined.vector or Vector(space, names)

    def _stream(self, path: str) -> StreamSpec:
        dataset, form = self._datasets[path], self._forms[path]
        if form == "float depth":
            self._lost.append(f"{path}: its digits below a millimetre, and distances over 65.5 m")
        elif form == "colour" and dataset.shape[3] == 4:
            self._lost.append(f"{path}: its fourth channel")
        try:
            return pictures.stream(path, dataset, form, self._is_swapped, self._where(path))
        except SourceError as error:
            raise SourceError(str(error) if str(self._file) in str(error) else f"{self._file}: {error}") from None

    def _clock_among(self, paths: Iterable[str], length: int) -> tuple[str, int] | None:
        """The first dataset of times from the top whose name or values leave no doubt of the unit."""
        named = [path for path in paths if _TIME.fullmatch(posixpath.basename(path))]
        named = [path for path in named if self._datasets[path].shape in ((length,), (length, 1))]
        named = [path for path in named if length > 1 and self._datasets[path].dtype.kind in "fiu"]
        top = sorted(path for path in named if path.count("/") == min(each.count("/") for each in named))
        for path in top:
            if unit := _unit_of(posixpath.basename(path), self._read(path).ravel()):
                self._notes += [f"Of the clocks {', '.join(top)}, it takes {path}."] if len(top) > 1 else []
                return path, unit
            self._notes.append(f"{path} is not used as a clock: its unit is unknown, or its times do not advance.")
        return None

    def _times(self, path: str, unit_ns: int) -> NDArray[np.int64]:
        values = self._read(path)
        is_valid = values.size == len(values) and values.dtype.kind in "fiu"
        if not is_valid or not (np.abs(values.astype(np.float64)) < 2**63 / unit_ns).all():
            raise SourceError(f"{self._where(path)} does not hold a time for each row.")
        wide = values.ravel().astype(np.float64 if values.dtype.kind == "f" else np.int64)
        return np.asarray(np.round(wide * unit_ns), np.int64)

    def _signals(
        self, paths: list[str], streams: Mapping[str, str], row_times: NDArray[np.int64] | None
    ) -> tuple[dict[str, Any], dict[str, tuple[str, tuple[str, int] | None]]]:
        """A signal for each dataset, and for each signal its path and its clock."""
        wanted = {**streams, **{path: slug(path) for path in paths}}
        names, signals, sources = pictures.unique_names(wanted), {}, {}
        groups: dict[tuple[str, int], list[str]] = {}
        for path in paths:
            groups.setdefault((posixpath.dirname(path), self._lengths[path]), []).append(path)
        for (_, length), members in groups.items():
            clock = None if row_times is None else self._clock_among(members, length)
            times = {"timestamp_ns": self._times(*clock)} if clock else {}
            for path in members:
                signals[names[path]], sources[names[path]] = {**times, "values": self._column(path)}, (path, clock)
        if untimed := [path for path, clock in sources.values() if not clock]:
            self._notes.append(
                f"These have no value for each row, and are signals without times: {', '.join(untimed)}."
            )
        return signals, sources


def _has_numbers(dataset: Any, rows: int) -> bool:
    return hdf5.fits_a_column(dataset, rows) and dataset.dtype.itemsize <= 8


def _is_text(dataset: Any) -> bool:
    import h5py

    return h5py.check_string_dtype(dataset.dtype) is not None and dataset.dtype.itemsize <= _LONGEST_TEXT


def _has_texts(dataset: Any, rows: int) -> bool:
    return dataset.shape == (rows,) and _is_text(dataset)


def _is_constant(dataset: Any) -> bool:
    """Such as an initial state, a camera's matrix or an instruction."""
    if not dataset.size or not (_is_text(dataset) or (dataset.dtype.kind in "fiub" and dataset.dtype.itemsize <= 8)):
        return False
    is_one_row = dataset.shape[:1] == (1,) and math.prod(dataset.shape) <= hdf5.WIDEST_COLUMN
    return bool(dataset.size <= _MOST_CONSTANT_VALUES or is_one_row)


def _unit_of(name: str, times: NDArray[Any]) -> int | None:
    """In nanoseconds: as the name says, or as Unix time shows, or seconds for fractions that are close together."""
    values = times.astype(np.float64)
    if not np.isfinite(values).all() or (step := np.median(np.diff(values))) <= 0:
        return None
    if (match := _TIME.fullmatch(name)) and match["unit"]:
        return _UNITS_NS[match["unit"].lower()]
    for unit in _UNITS_NS.values():
        if _UNIX_SECONDS[0] < np.median(values) * unit / 1e9 < _UNIX_SECONDS[1] and step * unit < _LONGEST_UNIX_STEP_NS:
            return unit
    return 10**9 if step < _LONGEST_UNNAMED_STEP_S else None
