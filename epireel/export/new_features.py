"""The features of episodes that did not come from a LeRobot dataset."""

import numpy as np

from epireel.export.derived import derived_names
from epireel.export.features import UNSHARED, Camera, Column, Features, sixteen_bit_kind, written_shape
from epireel.export.origin import added_names
from epireel.export.rows import Segments
from epireel.readers.filters import has_key, layouts
from epireel.readers.store import Store
from epireel.schema import columns, spans
from epireel.schema.errors import UsageError
from epireel.schema.record import Key

_MASKS = ("bad", "action_valid")
# LeRobot's policies take every `observation.*` as an input, so the other columns stay outside it.
_OWN_KEYS = {"state": "observation.state", "action": "action", "state_valid": "state_valid"}
_VIDEO_FACTS = ("height", "width", "channels", "fps", "codec", "pix_fmt")


def new_features(store: Store, segments: Segments) -> Features:
    features, distinct, first = Features(), layouts(store.catalog)[0], store.episode(0).record
    value_names = {"state": first.state.names, "state_valid": first.state.names, "action": first.action.names}
    names = dict.fromkeys(name for keys in distinct for name in keys)
    derived = {"frame_index", "timestamp_ns", *_MASKS, *map(columns.source_index, names)}
    derived |= {name for data in store for name in derived_names(data)}  # these keep their own names
    for name in names:
        if name in derived or (name in _OWN_KEYS and not has_key(first.keys, name.removesuffix("_valid"))):
            continue
        found = [keys[name] for keys in distinct if name in keys]
        key = found[0]
        if len(found) < len(distinct) or len({(k.kind, k.shape, k.dtype, k.space) for k in found}) > 1:
            if name in ("state", "action"):
                raise UsageError(f"The episodes' {name} vectors differ in length. Select some with --episodes.")
            features.skip(UNSHARED, name)
        elif key.is_16_bit:
            features.skip(sixteen_bit_kind(key), name)
        elif key.is_picture:
            features.cameras[f"observation.images.{name}"] = _camera(name, key)
        elif _is_misread(name, key):
            features.skip("columns whose type or name LeRobot would misread", name)
        else:
            declared = {"dtype": key.dtype, "shape": list(key.shape) or [1], "names": value_names.get(name)}
            features.columns[_OWN_KEYS.get(name, f"source.{name}")] = Column(name, declared, written_shape(key))
    _skip_by_values(features, store, segments)
    return features


def _camera(name: str, key: Key) -> Camera:
    """Its facts are filled in from the files."""
    info = {f"video.{fact}": None for fact in _VIDEO_FACTS} | {"has_audio": False, "is_depth_map": False}
    return Camera(name, key, {"dtype": "video", "shape": [], "names": ["height", "width", "channels"], "info": info})


def _is_misread(name: str, key: Key) -> bool:
    """LeRobot takes `/` for nesting and a key with `image` for a picture, and reads every float as float32."""
    is_odd = len(key.shape) > 1 or 0 in key.shape or key.dtype.endswith(("float64", "uint64"))
    return is_odd or "/" in name or "image" in name


def _skip_by_values(features: Features, store: Store, segments: Segments) -> None:
    for number, runs in segments.items():
        data = store.episode(number)
        exported = spans.to_mask(runs, data.frames)
        for key, column in list(features.columns.items()):
            if not np.isfinite(data.column(column.name)[exported]).all():
                features.skip("columns with NaN in them", features.columns.pop(key).name)
        for name in sorted(
            set(data.table.column_names) - data.key_info.keys() - {*columns.COMMON.names, *added_names(data)}
        ):
            features.skip("columns that are not numbers of one shape", name)
