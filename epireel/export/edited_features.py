"""The features that a user's edits add to a dataset: spans as subtasks, and derived columns."""

import numpy as np

from epireel.common.text import counted
from epireel.export.derived import Derived, derived_names
from epireel.export.features import UNSHARED, Features, written_shape
from epireel.export.rows import Segments
from epireel.export.subtasks import (
    LANGUAGE,
    LANGUAGE_KEYS,
    SUBTASK,
    SUBTASK_INDEX,
    Subtasks,
    has_own_texts,
    subtask_table,
)
from epireel.readers.store import Store
from epireel.schema.record import Key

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
