"""The dataset's features: which there are, how meta/info.json declares them, and their values.

To add a feature, write a function from a `Segment` to an array with one entry for each row, and list it in `COMPUTED`:

    "is_last": Computed("bool", lambda segment: np.arange(len(segment)) == len(segment) - 1),

It is then declared and written in both versions of the format, with statistics, and new links serve it. It replaces
an imported column of the same name in every export, so choose a name that datasets do not use. A `Segment` is a run of
rows: it has `len()`, `start`, `stop` and `episode`. For a column of one store only, use `epireel add-column`.

A column or camera of the store needs no code. `choose_features` exports each one that all episodes share and that
LeRobot can read, and records why it skipped the others.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct

from epireel.common.text import counted
from epireel.export.cameras import Camera, Declared, Form, common_camera, imported_camera, new_camera, with_depth_units
from epireel.export.rows import (
    TIMESTAMP,
    Runs,
    Segment,
    derived_columns,
    edit_columns,
    is_imported,
    original_numbers,
    store_names,
)
from epireel.export.tasks import (
    ANNOTATION,
    LANGUAGE,
    LANGUAGE_KEYS,
    SUBTASK,
    SUBTASK_INDEX,
    Subtasks,
    has_subtask_column,
    subtask_table,
)
from epireel.readers.episode import Episode
from epireel.readers.filters import has_key, layouts
from epireel.readers.store import Store
from epireel.schema import columns, spans
from epireel.schema.errors import UsageError
from epireel.schema.record import Key
from epireel.schema.spans import Array

VECTOR_KEYS = {"state": "observation.state", "action": "action"}
# LeRobot's policies take every `observation.*` as an input, so the other columns get keys outside it.
_FIXED_KEYS = VECTOR_KEYS | {"state_valid": "state_valid"}
MASK_KEYS = {f"mask.{name}": name for name in VECTOR_KEYS}
"""For a vector that robots share, which elements an episode has. LeRobot would take `action_mask` for an action."""
_NOT_SHARED = "keys that the episodes do not share in one shape"
_MOST_AXES = 5


@dataclass(frozen=True)
class Computed:
    """A feature whose values the export computes."""

    dtype: str
    values: Callable[[Segment], Array]
    shape: tuple[int, ...] = ()
    """Of one row."""


def _frame_indexes(segment: Segment) -> Array:
    original = original_numbers(segment.episode, "frame_index")
    if original is None or segment.start or not np.isfinite(original).all():
        return np.arange(len(segment))
    return original[segment.rows]


COMPUTED = {
    TIMESTAMP: Computed("float32", lambda segment: segment.seconds),
    "frame_index": Computed("int64", _frame_indexes),
    "episode_index": Computed("int64", lambda segment: np.full(len(segment), segment.number)),
    "index": Computed("int64", lambda segment: segment.first_index + np.arange(len(segment))),
    "task_index": Computed("int64", lambda segment: segment.task_indexes),
}


@dataclass(frozen=True)
class Column:
    """A feature that is a column of the store."""

    name: str
    declared: Declared
    shape: tuple[int, ...] | None
    """Of one row as it is written. None if the rows are not numbers of one shape."""
    arrow_type: pa.DataType | None = None
    """The type that an imported column keeps. Others are written as the reader gives them."""
    is_mask: bool = False
    """In place of the vector's values, it has which of them the episode has."""

    def _values(self, segment: Segment) -> Array:
        if not self.is_mask:
            return segment.episode.column(self.name)[segment.rows]
        key = segment.episode.key_info[self.name]
        return np.tile(~np.isin(np.arange(key.shape[0]), key.absent or []), (len(segment), 1))

    def arrow(self, segment: Segment) -> pa.Array | pa.ChunkedArray:
        """LeRobot reads a shape of (1,) as a plain number."""
        episode = segment.episode
        if self.arrow_type is None:
            flat = pa.array(self._values(segment).ravel())
            return pa.FixedSizeListArray.from_arrays(flat, self.shape[0]) if self.shape else flat
        stored = episode.table[self.name][segment.rows]
        if self.shape == () and episode.key_info[self.name].shape:
            stored = pc.list_element(stored, 0)
        # Even a cast to its own type corrupts a list of structs that have a field of nulls, as annotations do.
        return stored if stored.type == self.arrow_type else stored.cast(self.arrow_type)

    def numpy(self, segment: Segment) -> Array:
        if self.shape is None:
            return np.fromiter(segment.episode.table[self.name][segment.rows].to_pylist(), object)
        return self._values(segment).reshape(len(segment), *self.shape)


class Derived(Struct, frozen=True):
    """A feature that is a user's derived column. It is NaN for an episode without that column."""

    name: str
    shape: tuple[int, ...]
    """Of one row as it is written."""
    dtype: str

    def numpy(self, segment: Segment) -> Array:
        if self.name not in segment.episode.key_info:
            return np.full((len(segment), *self.shape), np.nan, self.dtype)
        return segment.episode.column(self.name)[segment.rows].reshape(-1, *self.shape).astype(self.dtype)


@dataclass
class Features:
    """All features of a dataset, by their keys."""

    computed: dict[str, Declared]
    columns: dict[str, Column] = field(default_factory=dict)
    derived: dict[str, Derived] = field(default_factory=dict)
    subtasks: Subtasks = field(default_factory=Subtasks)
    cameras: dict[str, Camera] = field(default_factory=dict)
    skipped: dict[str, list[str]] = field(default_factory=dict)
    """The names that are not exported, by reason."""
    notices: list[str] = field(default_factory=list)

    def declared(self, cameras: dict[str, Declared]) -> dict[str, Declared]:
        """As meta/info.json lists them. The cameras' declarations are only known once their files are written."""
        return {
            **{key: column.declared for key, column in self.columns.items()},
            **{key: _declaration(each.dtype, each.shape) for key, each in self.derived.items()},
            **{key: _declaration(dtype) for key, dtype in self.subtasks.dtypes().items()},
            **cameras,
            **self.computed,
        }

    def arrow(self, segment: Segment) -> dict[str, pa.Array]:
        """The values of all but the cameras, as a dataset's files hold them."""
        values = {key: column.arrow(segment) for key, column in self.columns.items()}
        for key in _task_annotations(segment.episode, self.columns):
            values[key] = pa.array(segment.task_indexes).cast(values[key].type)
        values |= {key: columns.from_numpy(each.numpy(segment)) for key, each in self.derived.items()}
        values |= self.subtasks.arrow(segment)
        return values | {key: columns.from_numpy(each) for key, each in self._computed_values(segment).items()}

    def numpy(self, segment: Segment) -> dict[str, Array]:
        """The same values, as a link serves them. What is not numbers is in an array of objects."""
        values = {key: column.numpy(segment) for key, column in self.columns.items()}
        values |= dict.fromkeys(_task_annotations(segment.episode, self.columns), segment.task_indexes)
        values |= {key: each.numpy(segment) for key, each in self.derived.items()}
        return values | self.subtasks.numpy(segment) | self._computed_values(segment)

    def _computed_values(self, segment: Segment) -> dict[str, Array]:
        return {key: COMPUTED[key].values(segment).astype(each["dtype"]) for key, each in self.computed.items()}

    def shape_of(self, key: str) -> tuple[int, ...] | None:
        """Of one row of a feature that is not a camera. None if its rows are not numbers of one shape."""
        if found := self.columns.get(key) or self.derived.get(key) or COMPUTED.get(key):
            return found.shape
        return () if key == SUBTASK_INDEX else None

    @property
    def videos(self) -> dict[str, Camera]:
        return {key: camera for key, camera in self.cameras.items() if camera.form is Form.VIDEO}

    def skip(self, reason: str, name: str) -> None:
        if name not in self.skipped.setdefault(reason, []):
            self.skipped[reason].append(name)

    def unskip(self, name: str) -> None:
        left = {reason: [each for each in names if each != name] for reason, names in self.skipped.items()}
        self.skipped = {reason: names for reason, names in left.items() if names}


def choose_features(store: Store, runs: Runs, is_version_2: bool) -> Features:
    features = Features({key: _declaration(each.dtype, each.shape) for key, each in COMPUTED.items()})
    if is_imported(store.episode(0)):
        _add_imported(features, store, runs)
    else:
        _add_recorded(features, store)
        _skip_unreadable_values(features, store, runs)
    if is_version_2:
        _skip_version_3_features(features)
    _add_subtasks(features, store, runs, is_version_2)
    _add_derived(features, store, runs)
    return features


def is_unsafe_path(name: str) -> bool:
    """Whether a key or file name from a store is anything but a plain relative path."""
    return bool(re.search(r"(^|/)\.{0,2}(/|$)|[\\\0]", name))


def _add_recorded(features: Features, store: Store) -> None:
    """The columns and cameras of episodes that were not imported."""
    distinct, first = layouts(store.catalog)[0], store.episode(0).record
    value_names = {"state": first.state.names, "state_valid": first.state.names, "action": first.action.names}
    names = dict.fromkeys(name for keys in distinct for name in keys)
    is_mapped = any(episode.record.mapping for episode in store)
    ignored = {"frame_index", "timestamp_ns", "bad", "action_valid", *map(columns.source_index, names)}
    ignored |= {name for episode in store for name in derived_columns(episode)}  # `_add_derived` adds these
    for name in names:
        if name in ignored or (name in _FIXED_KEYS and not has_key(first.keys, name.removesuffix("_valid"))):
            continue
        found = [keys[name] for keys in distinct if name in keys]
        key = found[0]
        if is_mapped and all(each.is_picture and not each.is_16_bit for each in found):
            features.cameras[f"observation.images.{name}"] = _mapped_camera(features, store, name)
        elif len(found) < len(distinct) or len({(k.kind, k.shape, k.dtype, k.space) for k in found}) > 1:
            if name in VECTOR_KEYS:
                raise UsageError(f"The episodes' {name} vectors differ in length. Select some with --episodes.")
            features.skip(_NOT_SHARED, name)
        elif key.is_16_bit:
            features.skip(_sixteen_bit_kind(key), name)
        elif key.is_picture:
            features.cameras[f"observation.images.{name}"] = new_camera(name, key)
        elif _would_be_misread(name, key):
            features.skip("columns whose type or name LeRobot would misread", name)
        else:
            declared = _declaration(key.dtype, key.shape, value_names.get(name))
            features.columns[_FIXED_KEYS.get(name, f"source.{name}")] = Column(name, declared, _written_shape(key))
            if any(each.absent is not None for each in found):
                mask = Column(name, declared | {"dtype": "bool"}, _written_shape(key), is_mask=True)
                features.columns[f"mask.{name}"] = mask


def _mapped_camera(features: Features, store: Store, name: str) -> Camera:
    """A mapping names the cameras that are wanted, so none is left out. Each gets its most common size."""
    keys = {episode.id: episode.key_info.get(name) for episode in store}
    if lacking := [episode_id for episode_id, key in keys.items() if key is None or not key.is_picture]:
        raise UsageError(
            f"A LeRobot dataset has each camera in every episode, but {name} is missing in "
            f"{counted(len(lacking), 'episode')}, such as {lacking[0]}. Leave them out with --where or --episodes, or "
            "map the store into one whose `streams` are those that all have."
        )
    found = list(filter(None, keys.values()))
    ((shape, count),) = Counter(key.shape for key in found).most_common(1)
    if count < len(found):
        features.notices.append(
            f"{name} is scaled to {shape[0]}x{shape[1]} in {counted(len(found) - count, 'episode')}, whatever its "
            "aspect ratio. To choose the size, export a copy that was made with `convert --resize`."
        )
    kind = "tactile" if any(key.kind == "tactile" for key in found) else "rgb"
    return new_camera(name, Key(kind, shape, found[0].dtype))


def _would_be_misread(name: str, key: Key) -> bool:
    """LeRobot reads `/` as nesting, a key with `image` as a picture, and every float as float32."""
    has_odd_type = len(key.shape) > 1 or 0 in key.shape or key.dtype.endswith(("float64", "uint64"))
    return has_odd_type or "/" in name or "image" in name


def _skip_unreadable_values(features: Features, store: Store, runs: Runs) -> None:
    for number, pairs in runs.items():
        episode = store.episode(number)
        exported = spans.to_mask(pairs, episode.frames)
        for key, column in list(features.columns.items()):
            if not np.isfinite(episode.column(column.name)[exported]).all():
                features.skip("columns with NaN in them", features.columns.pop(key).name)
        known = {*episode.key_info, *columns.COMMON.names, *edit_columns(episode)}
        for name in sorted(set(episode.table.column_names) - known):
            features.skip("columns that are not numbers of one shape", name)


def _add_imported(features: Features, store: Store, runs: Runs) -> None:
    """The columns and cameras of imported episodes, as their datasets declared them."""
    found, episodes_with = dict[str, Column | Camera | None](), Counter[str]()
    for number, pairs in runs.items():
        episode = store.episode(number)
        names, declared = store_names(episode), episode.record.features
        for key, original in declared.items():
            if ours := features.computed.get(key):
                dtype = "float64" if key == TIMESTAMP and original.get("dtype") == "float64" else ours["dtype"]
                features.computed[key] = original | {"dtype": dtype, "shape": ours["shape"]}
            elif key not in names:
                found.setdefault(key, None)
            else:
                feature = (
                    imported_camera(episode, pairs, names[key], original)
                    if names[key] in episode.record.streams
                    else _imported_column(episode, names[key], original)
                )
                found[key] = _common_feature(found[key], feature) if episodes_with[key] else feature
                episodes_with[key] += 1
        exported_anyway = {*features.computed, *(["task"] if episode.record.task_spans else [])}
        for key in sorted(names.keys() - declared.keys() - exported_anyway):
            features.skip("columns that the original dataset did not declare", key)
    for key, common in found.items():
        if common is None or episodes_with[key] < len(runs):
            features.skip(_NOT_SHARED if episodes_with[key] else "features that no episode has", key)
        elif isinstance(common, Column):
            features.columns[key] = common
        elif common.form is Form.VIDEO and is_unsafe_path(key):
            features.skip("videos whose key cannot be a folder's name", key)
        else:
            features.cameras[key] = with_depth_units(common)


def _imported_column(episode: Episode, name: str, declared: Declared) -> Column:
    key, arrow_type = episode.key_info.get(name), episode.table.schema.field(name).type
    if key is None:
        return Column(name, declared, None, arrow_type)
    shape = _written_shape(key)
    if columns.is_list(arrow_type) and not shape:
        arrow_type = arrow_type.value_type
    return Column(name, declared | {"shape": list(shape) or [1]}, shape, arrow_type)


def _common_feature(old: Column | Camera | None, new: Column | Camera) -> Column | Camera | None:
    """A feature that fits the episodes of both, if there is one."""
    if old is None or old.name != new.name or old.declared.get("dtype") != new.declared.get("dtype"):
        return None
    if isinstance(old, Camera) and isinstance(new, Camera):
        return common_camera(old, new)
    if isinstance(old, Camera) or isinstance(new, Camera) or old.shape != new.shape:
        return None
    if old.declared.get("names") != new.declared.get("names"):
        old = replace(old, declared=old.declared | {"names": None})
    schemas = [pa.schema({"": each.arrow_type}) for each in (old, new)]
    try:
        return replace(old, arrow_type=pa.unify_schemas(schemas, promote_options="permissive").types[0])
    except pa.ArrowException:
        return None


def _skip_version_3_features(features: Features) -> None:
    for key in [key for key, camera in features.cameras.items() if camera.key.is_16_bit]:
        features.skip(f"{_sixteen_bit_kind(features.cameras.pop(key).key)}, which version 2.1 does not have", key)
    for key in LANGUAGE_KEYS:
        if features.columns.pop(key, None):
            features.skip("language columns, which version 2.1 does not have", key)


def _add_subtasks(features: Features, store: Store, runs: Runs, is_version_2: bool) -> None:
    """Spans, and the subtasks of imported episodes. These features replace the stored columns of the same keys."""
    episodes = [store.episode(number) for number in runs]
    with_spans, table = sum(bool(episode.spans) for episode in episodes), subtask_table(store, runs)
    is_split = any(start for pairs in runs.values() for start, _ in pairs)
    has_language = not is_version_2 and (with_spans > 0 or (is_split and LANGUAGE in features.columns))
    has_text = bool(with_spans or table)
    replaces_text = has_text and any(map(has_subtask_column, episodes))
    for key, is_replaced in {LANGUAGE: has_language, SUBTASK_INDEX: bool(table), SUBTASK: replaces_text}.items():
        if is_replaced:
            features.columns.pop(key, None)
            features.unskip(key)
    text_key = _free_key(SUBTASK, features) if has_text else None
    features.subtasks = Subtasks(text_key, has_language, table)
    if with_spans:
        notice = (
            f"The spans of {with_spans:,} of {counted(len(runs), 'episode')} are in the text feature `{text_key}`, "
            "which is empty outside spans."
        )
        if has_language:
            notice += (
                f" They are also subtasks in `{LANGUAGE}`, so your own DataLoader needs "
                "collate_fn=lerobot.utils.collate.lerobot_collate_fn."
            )
        features.notices.append(notice)


def _add_derived(features: Features, store: Store, runs: Runs) -> None:
    for name in sorted({name for number in runs for name in derived_columns(store.episode(number))}):
        found = [key for number in runs if (key := store.episode(number).key_info.get(name))]
        shape, missing = _written_shape(found[0]), len(runs) - len(found)
        if any(key.is_picture or _written_shape(key) != shape for key in found):
            features.skip(_NOT_SHARED, name)
        elif 0 in shape or len(shape) > _MOST_AXES:
            features.skip("derived columns of a shape that LeRobot does not support", name)
        else:
            features.unskip(name)
            dtype = np.result_type(*(key.dtype for key in found), *([np.float32] if missing else []))
            new_key = _free_key(name, features)
            features.derived[new_key] = Derived(name, shape, "float64" if dtype == np.uint64 else dtype.name)
            if new_key != name:
                features.notices.append(
                    f"The derived column {name} is exported as `{new_key}`, because LeRobot would misread its name."
                )
            if missing:
                features.notices.append(f"`{new_key}` is NaN for {counted(missing, 'episode')} without that column.")


def _free_key(name: str, features: Features) -> str:
    """LeRobot reads `/` as nesting, a key with `image` as a picture, and one that starts with `action` as an action."""
    key = name.replace("/", ".").replace("image", "img").replace("_is_pad", "_pad")
    taken = {"task", *LANGUAGE_KEYS, *features.declared({}), *features.cameras}
    while key in taken or key.startswith("action"):
        key = f"edited.{key}"
    return key


def _task_annotations(episode: Episode, keys: Iterable[str]) -> list[str]:
    """The annotations that were equal to `task_index`. GR00T reads the task there, so they follow a new label too."""
    if (tasks := original_numbers(episode, "task_index")) is None:
        return []
    annotations = {key: original_numbers(episode, key) for key in keys if key.startswith(ANNOTATION)}
    return [key for key, values in annotations.items() if values is not None and np.array_equal(values, tasks)]


def _declaration(dtype: str, shape: tuple[int, ...] = (), names: list[str] | None = None) -> Declared:
    return {"dtype": dtype, "shape": list(shape) or [1], "names": names}


def _written_shape(key: Key) -> tuple[int, ...]:
    return () if key.shape == (1,) else key.shape


def _sixteen_bit_kind(key: Key) -> str:
    return "depth" if key.kind == "depth" else "16-bit grey"
