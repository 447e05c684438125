"""The features of imported episodes, as their dataset declared them."""

from collections import Counter
from dataclasses import replace

import pyarrow as pa

from epireel.export.features import (
    DETAILS,
    TIMESTAMP,
    UNSHARED,
    Camera,
    Column,
    Declared,
    Features,
    Form,
    written_shape,
)
from epireel.export.origin import store_names
from epireel.export.rows import Segments
from epireel.export.staging import leaves_folder
from epireel.export.videos import keeps_its_codec
from epireel.readers.episode import Episode
from epireel.readers.store import Store
from epireel.schema import columns
from epireel.schema.video.index import JPEG, PNG

_MILLIMETRES = 1000


def kept_features(store: Store, segments: Segments) -> Features:
    features, found, holders = Features(), dict[str, Column | Camera | None](), Counter[str]()
    for number, runs in segments.items():
        data = store.episode(number)
        names, declared = store_names(data), data.record.features
        for key, own in declared.items():
            if key in features.counters:
                is_precise = key == TIMESTAMP and "float64" in (own.get("dtype"), features.counters[key]["dtype"])
                dtype = "float64" if is_precise else features.counters[key]["dtype"]
                features.counters[key] = own | {"dtype": dtype, "shape": [1]}
            elif key not in names:
                found.setdefault(key, None)
            else:
                is_camera = names[key] in data.record.streams
                new = _camera(data, runs, names[key], own) if is_camera else _column(data, names[key], own)
                found[key] = _common(found[key], new) if holders[key] else new
                holders[key] += 1
        derived = {*features.counters, *(["task"] if data.record.task_spans else [])}
        for key in sorted(names.keys() - declared.keys() - derived):
            features.skip("columns that the original did not declare", key)
    for key, feature in found.items():
        if feature is None or holders[key] < len(segments):
            features.skip(UNSHARED if holders[key] else "features that no episode has", key)
        elif isinstance(feature, Camera) and feature.form is Form.VIDEO and leaves_folder(key):
            features.skip("videos whose key cannot be a folder's name", key)
        elif isinstance(feature, Camera):
            features.cameras[key] = _as_written(feature)
        else:
            features.columns[key] = feature
    return features


def _column(data: Episode, name: str, declared: Declared) -> Column:
    key, kind = data.key_info.get(name), data.table.schema.field(name).type
    if key is None:
        return Column(name, declared, None, kind)
    shape = written_shape(key)
    kind = kind.value_type if columns.is_list(kind) and not shape else kind
    return Column(name, declared | {"shape": list(shape) or [1]}, shape, kind)


def _camera(data: Episode, runs: list[tuple[int, int]], name: str, declared: Declared) -> Camera:
    camera, stored = Camera(name, data.key_info[name], declared), data.record.streams[name]
    if camera.originals in data.record.signals and not stored.lossy:
        return replace(camera, form=Form.ORIGINAL_IMAGES, channels=_declared_channels(camera))
    if str(declared.get("dtype")).lower() == "image":
        is_copied = stored.codec in (JPEG, PNG)
        return replace(camera, form=Form.IMAGES, channels=_declared_channels(camera) if is_copied else 3)
    # Depth stays video only as the codes that it came in, since it is never quantised a second time.
    if camera.key.is_16_bit and not (data.index(name, 0).coding.depth_table and keeps_its_codec(data, name, runs)):
        return replace(camera, form=Form.IMAGES)
    return camera


def _declared_channels(camera: Camera) -> int:
    """Copied images may be grey, or have an alpha channel."""
    sides = list(camera.key.shape[:2])
    return next((count for count in (1, 4) if camera.declared.get("shape") in ([*sides, count], [count, *sides])), 3)


def _common(old: Column | Camera | None, new: Column | Camera) -> Column | Camera | None:
    """The feature that serves the episodes of both, if there is one."""
    if old is None or old.name != new.name or old.declared.get("dtype") != new.declared.get("dtype"):
        return None
    if isinstance(old, Camera) and isinstance(new, Camera):
        if (old.key.shape, old.is_depth) != (new.key.shape, new.is_depth):
            return None
        is_alike = (old.form, old.channels) == (new.form, new.channels)
        # The same codes or bytes mean another depth under other settings.
        if is_alike and not (old.is_depth and old.details != new.details):
            return old
        return replace(old, form=Form.IMAGES, channels=3)
    if isinstance(old, Camera) or isinstance(new, Camera) or old.shape != new.shape:
        return None
    if old.declared.get("names") != new.declared.get("names"):
        old = replace(old, declared=old.declared | {"names": None})
    try:
        both = pa.unify_schemas([pa.schema({"": each.kind}) for each in (old, new)], promote_options="permissive")
    except pa.ArrowException:
        return None
    return replace(old, kind=both.types[0])


def _as_written(camera: Camera) -> Camera:
    """Depth that goes out as the store's pixels is in millimetres, whatever it came as."""
    if not camera.is_depth:
        return replace(camera, channels=1, full_scale=1) if camera.key.is_16_bit else camera
    unit = camera.details.get("depth_unit")
    if camera.form is not Form.IMAGES:
        is_metres = unit == "m" or (unit is None and camera.form is Form.ORIGINAL_IMAGES)
        return replace(camera, channels=1, full_scale=_MILLIMETRES if is_metres else 1)
    declared = camera.declared
    if unit == "m" or str(declared.get("dtype")).lower() != "image":
        declared = {name: value for name, value in declared.items() if name not in DETAILS}
        declared["info"] = {"is_depth_map": True, "depth_unit": "mm"}
    return replace(camera, declared=declared, channels=1, full_scale=1)
