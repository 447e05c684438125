"""meta/info.json: a dataset's version, rate and features, and the names and spaces of its state and action."""

import hashlib
import json
import math
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from epireel.converters.api import SourceError, SourcePath, Vector, are_placeholders, declared_names, slug

STATE, ACTION = "observation.state", "action"
_CHANGING = re.compile(r"total_\w+|splits|features")
"""Members that change as episodes are added, or that the record has elsewhere."""

_RESERVED = {"episode", "frame_index", "timestamp_ns", "state", "state_valid", "action", "action_valid"}
_RESERVED |= {"bad", "bad_reasons", "zarr.json"}
"""Names that no stream may have."""
_TRUE = (True, "true", "True")
_DEPTH_NAME = re.compile("depth|distance", re.IGNORECASE)
_LABEL_NAME = re.compile("mask|label|segment|confidence", re.IGNORECASE)
_DEPTH_CODES = 4096
_DEPTH_DEFAULTS = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}


@dataclass(frozen=True)
class Info:
    path: SourcePath
    content: dict[str, Any]
    modality: dict[str, Any] | None
    """GR00T's meta/modality.json."""
    given_version: Any
    """Its codebase_version, or else the version that the form of the episode list shows."""

    def __post_init__(self) -> None:
        version, storage = self.version, self.content.get("storage_format")
        if not re.fullmatch(r"v[23](\.\d+)*", version):
            raise SourceError(f"{self.path} has LeRobot's format {version}. epireel reads v2.0, v2.1 and v3.0.")
        if storage == "epireel":
            raise SourceError(
                f"{self.path} belongs to a link made by `epireel export --link`, which has no rows. Convert the "
                "store that meta/epireel-link.json names."
            )
        if storage not in (None, "lerobot"):
            raise SourceError(
                f"{self.path} has the storage format {storage!r}. epireel reads only Parquet and MP4. Convert the "
                "dataset that it was made from."
            )
        features = self.content.get("features")
        if not isinstance(features, dict) or not all(isinstance(each, dict) for each in features.values()):
            raise SourceError(f'{self.path} must have "features", with an object for each.')
        if not 0 < self.fps < math.inf:
            raise SourceError(f'{self.path}: "fps" must be a positive number, not {self.content.get("fps")!r}.')

    @property
    def version(self) -> str:
        return "v" + str(self.given_version).strip().lower().removeprefix("v")

    @property
    def shares_files(self) -> bool:
        return self.version.startswith("v3")

    @property
    def fps(self) -> float:
        return number_in(self.content.get("fps"))

    @property
    def features(self) -> dict[str, dict[str, Any]]:
        return dict(self.content["features"])

    @property
    def robot(self) -> str | None:
        robot = self.content.get("robot_type")
        return robot if isinstance(robot, str) and robot.strip().lower() not in ("", "unknown", "none") else None

    @property
    def stable_fields(self) -> dict[str, Any]:
        return {name: value for name, value in self.content.items() if not _CHANGING.fullmatch(name)}

    def keys_of(self, *dtypes: str) -> list[str]:
        return [key for key, feature in self.features.items() if str(feature.get("dtype")).lower() in dtypes]

    @cached_property
    def stream_names(self) -> dict[str, str]:
        """By feature. The short name, unless that is taken."""
        names: dict[str, str] = {}
        for key in self.keys_of("video", "image"):
            short = short_name(key)
            name = short if re.fullmatch(r"\w[\w.-]*", short, re.ASCII) else slug(short)
            while name in (*_RESERVED, *names.values()) or (name != key and name in self.features):
                name = f"{name}_stream"
            names[key] = name
        return names

    def details(self, key: str) -> dict[str, Any]:
        """A picture feature's `info` or `video_info`, without the `video.` before its names."""
        members = [self.features[key].get(name) for name in ("video_info", "info")]
        return {
            name.removeprefix("video."): value
            for each in members
            if isinstance(each, dict)
            for name, value in each.items()
        }

    def is_depth(self, key: str) -> bool:
        return self.details(key).get("is_depth_map") in _TRUE

    def kind_of(self, key: str, is_16_bit: bool) -> str:
        """Many writers do not declare depth, or always write `is_depth_map: false`. So the name counts too."""
        details = self.details(key)
        if not is_16_bit:
            return "tactile" if details.get("is_tactile") in _TRUE else "rgb"
        is_named = _DEPTH_NAME.search(key) and not _LABEL_NAME.search(key)
        return "depth" if self.is_depth(key) or details.get("depth_unit") or is_named else "grey16"

    def depth_table(self, key: str) -> NDArray[np.uint16]:
        """The millimetres of each 12-bit code. In float32, as LeRobot's reader has it, so that both round alike.

        As in LeRobot, a pixel without a reading becomes `depth_min`, not 0.
        """
        given = _DEPTH_DEFAULTS | {name: value for name, value in self.details(key).items() if value is not None}
        near, far, shift = (number_in(given[name]) for name in ("depth_min", "depth_max", "shift"))
        is_log = bool(given["use_log"])
        if not 0 <= near < far <= 65.535 or (is_log and not 0 < near + shift < math.inf):
            raise SourceError(
                f"{self.path}: the depth of {key} runs from {near} to {far} m with a shift of {shift}, "
                "which 16-bit millimetres cannot hold."
            )
        low, high = (math.log(near + shift), math.log(far + shift)) if is_log else (near, far)
        step = np.float32((high - low) / (_DEPTH_CODES - 1))
        line = np.arange(_DEPTH_CODES, dtype=np.float32) * step + np.float32(low)
        metres = np.exp(line.astype(np.float64)).astype(np.float32) - np.float32(shift) if is_log else line
        return np.asarray(np.rint(metres.clip(near, far) * np.float32(1000)), np.uint16)


def vector(info: Info, part: str, key: str, width: int, dataset: str) -> Vector:
    """Datasets share a space only if they name the same robot and values. Names like `motor_0` do not count."""
    declared = declared_names(info.features.get(key, {}).get("names"), width)
    own = declared or [f"{part}_{number}" for number in range(width)]
    names = _with_modality(info, part, key, own)
    # A modality names whole slices, and would hide the order of the joints within them.
    if not (meaningful := next((each for each in (own, names) if not are_placeholders(each)), None)):
        return Vector(f"lerobot/{dataset}/{part}-{width}", names)
    digest = hashlib.sha256(json.dumps(meaningful).encode()).hexdigest()[:6]
    if info.robot:
        return Vector(f"lerobot/{info.robot}/{part}-{width}-{digest}", names)
    return Vector(f"lerobot/{dataset}/{part}-{width}+{digest}", names)


def _with_modality(info: Info, part: str, key: str, own: list[str]) -> list[str]:
    slices, names = (info.modality or {}).get(part), list(own)
    for name, piece in slices.items() if isinstance(slices, dict) else ():
        if isinstance(piece, dict) and piece.get("original_key") in (None, key):
            start, stop = number_in(piece.get("start")), number_in(piece.get("end"))
            if 0 <= start < stop <= len(own):
                names[int(start) : int(stop)] = [f"{name}_{n}" for n in range(int(stop) - int(start))]
    return names


def short_name(key: str) -> str:
    return key.removeprefix("observation.").removeprefix("images.")


def whole_number(value: Any) -> int | None:
    """None unless it is a whole number, and 0 or more."""
    number = number_in(value)
    return int(number) if 0 <= number < 10**12 and not number % 1 else None


def number_in(value: Any) -> float:
    """NaN unless it is a number, or a text that holds one."""
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan
