"""A PH2D episode, with both of its cameras."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from epireel.converters.api import (
    EpisodeSpec,
    ImageFrames,
    PixelFrames,
    Request,
    SourceError,
    SourcePath,
    Span,
    StreamSpec,
    Vector,
    limits,
    require_file,
    spans_where,
    strict_json,
)
from epireel.converters.ph2d import layout
from epireel.converters.ph2d.layout import ACTION, CAMERAS, METADATA, STATE

_BLOCK_BYTES = 8 << 20
_WIDEST_COLUMN = 4096


def describe(location: SourcePath, shared: dict[str, Any] | None, path: Path) -> EpisodeSpec:
    require_file(path)
    try:
        # It closes with its last dataset, which the streams hold until they are written.
        return _describe(location, shared, path, h5py.File(path, "r", locking=False))
    except (OSError, KeyError, RuntimeError) as error:
        raise SourceError(f"{path} is not a readable HDF5 file: {error}") from None


def _describe(location: SourcePath, shared: dict[str, Any] | None, path: Path, file: Any) -> EpisodeSpec:
    datasets = {name: file[name] for name in file if _is_own_dataset(file, name)}
    cameras = {stream: datasets[name] for stream, name in CAMERAS.items() if name in datasets}
    if not cameras:
        raise SourceError(f"{path} has neither {' nor '.join(CAMERAS.values())}.")
    lengths = {
        name: (datasets[name].shape or (0,))[0] for name in (*CAMERAS.values(), STATE, ACTION) if name in datasets
    }
    rows = max(lengths.values())
    if min(lengths.values()) != rows:
        raise SourceError(f"{path} has datasets of different lengths: {lengths}.")
    if rows > limits.ROWS:
        raise SourceError(f"{path} has {rows:,} rows, over the limit of {limits.ROWS:,}.")
    attributes = strict_json(dict(file.attrs))
    entry = (shared or {}).get("folder") or {}
    embodiment = _text(attributes.get("embodiment")) or _text(entry.get("embodiment_type"))
    kind = _text(entry.get("embodiment_type")) or embodiment
    fps = 50.0 if embodiment == layout.ALOHA else 30.0
    notes = (
        []
        if entry
        else [f"{METADATA} {'does not list its folder' if shared else 'is missing'}. Its attributes are used."]
    )
    if embodiment and kind and ("human" in embodiment) != ("human" in kind):
        notes.append(f"It says {embodiment}, and {METADATA} says {kind}. is_robot follows the latter.")
    streams, findings, lost = {}, list[Span](), []
    for name, dataset in cameras.items():
        try:
            streams[name] = _stream(dataset, path, fps)
        except SourceError as error:
            raise SourceError(f"{path}: {error}") from None
        gaps = spans_where(np.asarray(streams[name].rows) != np.arange(rows), f"{name}_lost")
        findings += gaps
        if gaps:
            listed = ", ".join(
                f"{gap.start}" if gap.stop == gap.start + 1 else f"{gap.start}-{gap.stop - 1}" for gap in gaps
            )
            notes.append(f"{location.name}: the JPEG of {name} is empty or broken in row {listed}. Such rows are bad.")
            lost.append(f"{CAMERAS[name]}: the broken JPEGs")
    state, action = (_vectors(datasets.get(name), path) for name in (STATE, ACTION))
    for name, values in (("state", state), ("action", action)):
        if values is None:
            notes.append(f"It has no {name}.")
        else:
            findings += spans_where(~np.isfinite(values).all(axis=1), f"{name}_not_finite")
            if not np.array_equal(values, datasets[STATE if name == "state" else ACTION][()], equal_nan=True):
                lost.append(f"the precision of its {name} beyond float32")
    extra = {name: each for name, each in datasets.items() if name not in lengths and _fits_a_column(each, rows)}
    if sum(each.nbytes for each in extra.values()) > limits.TABLE_BYTES:
        raise SourceError(f"{path}: its further datasets are over the limit of {limits.TABLE_BYTES >> 30} GiB in all.")
    has_state, state = state is not None, np.zeros((rows, 128)) if state is None else state
    state_vector = layout.vector(embodiment, state.shape[1])
    action_vector = layout.vector(embodiment, (state if action is None else action).shape[1])
    return EpisodeSpec(
        task=_text(attributes.get("description")),
        outcome="success",
        embodiment=embodiment,
        is_robot=None if kind is None else "human" not in kind,
        sim=bool(attributes["sim"]) if isinstance(attributes.get("sim"), int) else None,
        fps=fps,
        state_vector=state_vector if has_state else Vector("ph2d/none", state_vector.names, state_vector.units),
        action_vector=action_vector if action is not None else Vector(None, action_vector.names, action_vector.units),
        request=Request(
            {"state": "state", **{name: name for name in streams}},
            {} if has_state else {"state": STATE},
            task="stack the cubes",
        ),
        findings=findings,
        decisions={
            "duplicate_cameras": len(cameras) == 2 and _are_equal(cameras["image_left"], cameras["image_right"], path)
        },
        notes=notes,
        not_kept=[f"{location.name}: {name}" for name in file if name not in lengths and name not in extra] + lost,
        source_metadata={"attributes": attributes, **(shared or {})},
        state=state,
        state_valid=np.isfinite(state) & has_state,
        action=action,
        streams=streams,
        columns={name: each[()] for name, each in extra.items()},
        precise_columns=frozenset(name for name in extra if "time" in name),
    )


def _is_own_dataset(file: Any, name: str) -> bool:
    """Links and external storage would read other files than the one that was given."""
    if not isinstance(file.get(name, getlink=True), h5py.HardLink | h5py.SoftLink):
        return False
    dataset = file.get(name)
    return (
        isinstance(dataset, h5py.Dataset) and dataset.file == file and not dataset.is_virtual and not dataset.external
    )


def _text(value: object) -> str | None:
    return value if isinstance(value, str) and value else None


def _fits_a_column(dataset: Any, rows: int) -> bool:
    is_small = 0 < (dataset.size or 0) <= rows * _WIDEST_COLUMN and dataset.nbytes <= limits.TABLE_BYTES
    return bool(is_small and dataset.shape[:1] == (rows,) and dataset.dtype.kind in "fiub")


def _vectors(dataset: Any, path: Path) -> NDArray[Any] | None:
    if dataset is None:
        return None
    if dataset.ndim != 2 or not _fits_a_column(dataset, len(dataset)):
        raise SourceError(f"{path}: {dataset.name[1:]} is {dataset.dtype} {dataset.shape}, not one vector a row.")
    with np.errstate(over="ignore"):
        return np.asarray(dataset[()], np.float32)


def _row_reader(dataset: Any, path: Path) -> Callable[[int], NDArray[Any]]:
    """Reads in blocks, since h5py is slow row by row and a whole dataset may be large."""
    length = max(1, _BLOCK_BYTES * len(dataset) // max(dataset.nbytes, 1)) if dataset.ndim > 1 else 64

    @lru_cache(1)
    def block(number: int) -> NDArray[Any]:
        try:
            return np.asarray(dataset[number * length : (number + 1) * length])
        except OSError as error:
            raise SourceError(f"{dataset.name[1:]} of {path} cannot be read: {error}") from None

    return lambda row: np.asarray(block(row // length)[row % length])


def _stream(dataset: Any, path: Path, fps: float) -> StreamSpec:
    name, rows, read = dataset.name[1:], len(dataset), _row_reader(dataset, path)
    if dataset.dtype == np.uint8 and dataset.ndim == 4 and dataset.shape[1] == 3:
        height, width = dataset.shape[2:]
        pixels = PixelFrames(name, (rows, height, width, 3), lambda row: read(row).transpose(1, 2, 0))
        return StreamSpec(pixels, np.arange(rows))
    is_padded = dataset.dtype == np.uint8 and dataset.ndim == 2 and dataset.shape[1] <= limits.JPEG_BYTES
    if not is_padded and not (dataset.ndim == 1 and h5py.check_vlen_dtype(dataset.dtype) == np.uint8):
        raise SourceError(f"{name} is {dataset.dtype} {dataset.shape}: neither JPEG rows nor (T, 3, H, W) pixels.")
    # The producer gave RGB arrays to a BGR encoder.
    jpegs = ImageFrames(name, rows, lambda row: read(row).tobytes(), fps, channels="bgr")
    return StreamSpec(jpegs, jpegs.usual_rows())


def _are_equal(left: Any, right: Any, path: Path) -> bool:
    reads = _row_reader(left, path), _row_reader(right, path)
    return all(
        reads[0](row).tobytes().rstrip(b"\0") == reads[1](row).tobytes().rstrip(b"\0") for row in range(len(left))
    )
