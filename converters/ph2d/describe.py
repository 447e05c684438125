"""A PH2D episode: a row for each row of its datasets.

h5py is imported inside functions, since every command that lists the sources imports this module.
"""

from pathlib import Path
from typing import Any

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
    hdf5,
    limits,
    spans_where,
)

METADATA = "ph2d_metadata.json"
FILE = "episode.hdf5"
CAMERAS = {"image_left": "observation.image.left", "image_right": "observation.image.right"}
STATE, ACTION = "observation.state", "action"

_ALOHA = "sim_aloha"
_SLOTS = 128
_POINTS = ("palm", "thumb", "index", "middle", "ring", "little")


def describe(location: SourcePath, metadata: dict[str, Any] | None, paths: dict[str, Path]) -> EpisodeSpec:
    """`metadata` is the episode's share of the metadata file, if there is one."""
    with hdf5.explaining_errors(path := paths[FILE]):
        return _describe(location, metadata, path, hdf5.open_file(path))


def _describe(location: SourcePath, metadata: dict[str, Any] | None, path: Path, file: Any) -> EpisodeSpec:
    datasets = {name: each for name in file if (each := hdf5.dataset(file, name)) is not None}
    cameras = {stream: datasets[name] for stream, name in CAMERAS.items() if name in datasets}
    if not cameras:
        raise SourceError(f"{path} has neither {' nor '.join(CAMERAS.values())}.")
    known = {name: datasets[name] for name in (*CAMERAS.values(), STATE, ACTION) if name in datasets}
    rows = _row_count(known, path)
    attributes = hdf5.attributes(file)
    embodiment, is_robot, notes = _embodiment(attributes, metadata)
    fps = 50.0 if embodiment == _ALOHA else 30.0

    streams, findings, lost = {}, list[Span](), []
    for name, dataset in cameras.items():
        try:
            streams[name] = _stream(dataset, path, fps)
        except SourceError as error:
            raise SourceError(f"{path}: {error}") from None
        if gaps := spans_where(np.asarray(streams[name].rows) != np.arange(rows), f"{name}_lost"):
            listed = ", ".join(
                f"{gap.start}" if gap.stop == gap.start + 1 else f"{gap.start}-{gap.stop - 1}" for gap in gaps
            )
            findings += gaps
            notes.append(f"{location.name}: the JPEG of {name} is empty or broken in row {listed}. Such rows are bad.")
            lost.append(f"{CAMERAS[name]}: the broken JPEGs")

    state, action = (_vectors(datasets.get(name), path) for name in (STATE, ACTION))
    for name, key, values in (("state", STATE, state), ("action", ACTION, action)):
        if values is None:
            notes.append(f"It has no {name}.")
            continue
        findings += spans_where(~np.isfinite(values).all(axis=1), f"{name}_not_finite")
        if not np.array_equal(values, datasets[key][()], equal_nan=True):
            lost.append(f"the precision of its {name} beyond float32")
    has_state = state is not None
    state = np.zeros((rows, _SLOTS)) if state is None else state
    state_vector = _vector(embodiment, state.shape[1])
    action_vector = _vector(embodiment, (state if action is None else action).shape[1])

    extra = {name: each for name, each in datasets.items() if name not in known and hdf5.fits_a_column(each, rows)}
    if sum(each.nbytes for each in extra.values()) > limits.TABLE_BYTES:
        raise SourceError(f"{path}: its other datasets are over the limit of {limits.TABLE_BYTES >> 30} GiB in all.")
    are_duplicates = len(cameras) == 2 and _are_equal(cameras["image_left"], cameras["image_right"], path)
    return EpisodeSpec(
        task=_text(attributes.get("description")),
        outcome="success",
        embodiment=embodiment,
        is_robot=is_robot,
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
        decisions={"duplicate_cameras": are_duplicates},
        notes=notes,
        not_kept=[f"{location.name}: {name}" for name in file if name not in known and name not in extra] + lost,
        source_metadata={"attributes": attributes, **(metadata or {})},
        state=state,
        state_valid=np.isfinite(state) & has_state,
        action=action,
        streams=streams,
        columns={name: each[()] for name, each in extra.items()},
        precise_columns=frozenset(name for name in extra if "time" in name),
    )


def _row_count(datasets: dict[str, Any], path: Path) -> int:
    lengths = {name: (dataset.shape or (0,))[0] for name, dataset in datasets.items()}
    rows: int = max(lengths.values())
    if min(lengths.values()) != rows:
        raise SourceError(f"{path} has datasets of different lengths: {lengths}.")
    if rows > limits.ROWS:
        raise SourceError(f"{path} has {rows:,} rows, over the limit of {limits.ROWS:,}.")
    return rows


def _embodiment(
    attributes: dict[str, Any], metadata: dict[str, Any] | None
) -> tuple[str | None, bool | None, list[str]]:
    """Its name, whether it is a robot, and notes."""
    entry, notes = (metadata or {}).get("folder") or {}, []
    own, listed = _text(attributes.get("embodiment")), _text(entry.get("embodiment_type"))
    if not entry:
        notes.append(f"{METADATA} {'does not list its folder' if metadata else 'is missing'}. Its attributes are used.")
    if own and listed and ("human" in own) != ("human" in listed):
        notes.append(f"Its embodiment is {own}, but {METADATA} says {listed}. is_robot follows {METADATA}.")
    kind = listed or own
    return own or listed, None if kind is None else "human" not in kind, notes


def _text(value: object) -> str | None:
    return value if isinstance(value, str) and value else None


def _vectors(dataset: Any, path: Path) -> NDArray[Any] | None:
    if dataset is None:
        return None
    if dataset.ndim != 2 or not hdf5.fits_a_column(dataset, len(dataset)):
        raise SourceError(f"{path}: {dataset.name[1:]} is {dataset.dtype} {dataset.shape}, not one vector a row.")
    with np.errstate(over="ignore"):
        return np.asarray(dataset[()], np.float32)


def _stream(dataset: Any, path: Path, fps: float) -> StreamSpec:
    import h5py

    name, rows = dataset.name[1:], len(dataset)
    read = hdf5.row_reader(dataset, f"{name} of {path}")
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
    reads = [hdf5.row_reader(each, f"{each.name[1:]} of {path}") for each in (left, right)]
    return all(
        reads[0](row).tobytes().rstrip(b"\0") == reads[1](row).tobytes().rstrip(b"\0") for row in range(len(left))
    )


def _vector(embodiment: str | None, width: int) -> Vector:
    """What the values of a state or an action mean."""
    is_aloha = embodiment == _ALOHA
    named = (_aloha_slots() if is_aloha else _unified_slots()) if width == _SLOTS else {}
    slots = [named.get(slot, (f"{'unused' if named else 'value'}_{slot}", "")) for slot in range(width)]
    # People and robots share the layout of the 128 slots. Other widths have no known names.
    space = f"ph2d/{'aloha' if is_aloha else 'unified'}" + ("" if named else f"-{width}@{embodiment}")
    return Vector(space, [name for name, _ in slots], [unit for _, unit in slots])


def _aloha_slots() -> dict[int, tuple[str, str]]:
    parts = [*((f"joint_{number}", "rad") for number in range(6)), ("gripper", "")]
    return dict(enumerate((f"{side}_{part}", unit) for side in ("left", "right") for part, unit in parts))


def _unified_slots() -> dict[int, tuple[str, str]]:
    def pose(name: str) -> list[tuple[str, str]]:
        return [(f"{name}_{axis}", "m") for axis in "xyz"] + [
            (f"{name}_r{i}{j}", "") for i in (0, 1) for j in (0, 1, 2)
        ]

    def hand(side: str) -> list[tuple[str, str]]:
        return [(f"{side}_{point}_{axis}", "m") for point in _POINTS for axis in "xyz"]

    joints = [
        (f"{side}_{part}_joint_{number}", "rad")
        for side in ("left", "right")
        for part, count in (("arm", 7), ("hand", 6))
        for number in range(count)
    ]
    runs = {0: pose("head"), 10: hand("left"), 30: pose("right_wrist"), 40: hand("right"), 80: pose("left_wrist")}
    return {start + step: slot for start, run in (runs | {100: joints}).items() for step, slot in enumerate(run)}
