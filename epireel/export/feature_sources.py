"""The features of episodes that did not come from a LeRobot dataset."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa

from epireel.common.text import counted
from epireel.export.features import (
    DETAILS,
    TIMESTAMP,
    UNSHARED,
    Camera,
    Column,
    Declared,
    Features,
    Form,
    sixteen_bit_kind,
    written_shape,
)
from epireel.export.origin import Derived, added_names, derived_names, store_names
from epireel.export.rows import Segments
from epireel.export.staging import leaves_folder
from epireel.export.tasks import LANGUAGE, LANGUAGE_KEYS, SUBTASK, SUBTASK_INDEX, Subtasks, has_own_texts, subtask_table
from epireel.export.videos import keeps_its_codec
from epireel.readers.episode import Episode
from epireel.readers.filters import has_key, layouts
from epireel.readers.store import Store
from epireel.schema import columns, spans
from epireel.schema.errors import UsageError
from epireel.schema.record import Key
from epireel.schema.video.chunk import JPEG, PNG

# MERGED from new_features.py: The features of episodes that did not come from a LeRobot dataset.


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


# MERGED from kept_features.py: The features of imported episodes, as their dataset declared them.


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
                new = (
                    _kept_features_camera(data, runs, names[key], own) if is_camera else _column(data, names[key], own)
                )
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


def _kept_features_camera(data: Episode, runs: list[tuple[int, int]], name: str, declared: Declared) -> Camera:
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


# MERGED from edited_features.py: The features that a user's edits add to a dataset: spans as subtasks, and derived
# columns.


_PREFIX = "edited."
_MOST_AXES = 5


def add_subtasks(features: Features, store: Store, segments: Segments, is_version_2: bool) -> list[str]:
    """Gives notices."""
    for key in LANGUAGE_KEYS if is_version_2 else ():
        if features.columns.pop(key, None):
            features.skip("language columns, which version 2.1 does not have", key)
    with_spans = sum(bool(store.episode(number).spans) for number in segments)
    is_split = any(start for runs in segments.values() for start, _ in runs)
    has_language = not is_version_2 and (with_spans > 0 or (is_split and LANGUAGE in features.columns))
    if has_language:
        features.replace(LANGUAGE)
    if table := subtask_table(store, segments):
        features.replace(SUBTASK_INDEX)
    if not with_spans and not table:
        features.subtasks = Subtasks(None, has_language)
        return []
    if any(has_own_texts(store.episode(number)) for number in segments):
        features.replace(SUBTASK)
    features.subtasks = Subtasks(key := _free_key(SUBTASK, features), has_language, table)
    if not with_spans:
        return []
    told = f"The spans of {with_spans:,} of {counted(len(segments), 'episode')} are the text `{key}`"
    if not has_language:
        return [f"{told}, which is empty on rows that have none."]
    return [
        f"{told}, which is empty on rows that have none, and subtasks in `{LANGUAGE}`. A DataLoader of your own then "
        "needs collate_fn=lerobot.utils.collate.lerobot_collate_fn."
    ]


def add_derived(features: Features, store: Store, segments: Segments) -> list[str]:
    """Gives notices."""
    told = []
    for name in sorted({name for number in segments for name in derived_names(store.episode(number))}):
        found = [own for number in segments if (own := store.episode(number).key_info.get(name))]
        shape, lacking = written_shape(found[0]), len(segments) - len(found)
        if any(key.is_picture or written_shape(key) != shape for key in found):
            features.skip(UNSHARED, name)
        elif 0 in shape or len(shape) > _MOST_AXES:
            features.skip("derived columns of a shape that LeRobot does not have", name)
        else:
            features.unskip(name)
            features.derived[key := _free_key(name, features)] = Derived(name, shape, _dtype(found, lacking > 0))
            if key != name:
                told.append(f"The derived column {name} is `{key}`, since LeRobot has another use for such a name.")
            if lacking:
                told.append(f"`{key}` is NaN for {counted(lacking, 'episode')} of the store without that column.")
    return told


def _dtype(keys: list[Key], needs_nan: bool) -> str:
    dtype = np.result_type(*(key.dtype for key in keys), *[np.float32] * needs_nan)
    return "float64" if dtype == np.uint64 else dtype.name


def _free_key(name: str, features: Features) -> str:
    """LeRobot takes `/` for nesting, a key with `image` for a picture, and one that begins so for the action."""
    key = name.replace("/", ".").replace("image", "img").replace("_is_pad", "_pad")
    taken = {"task", *LANGUAGE_KEYS, *features.declared_columns(), *features.cameras, *features.counters}
    while key in taken or key.startswith("action"):
        key = _PREFIX + key
    return key
