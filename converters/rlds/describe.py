"""An RLDS episode: a row for each step. Features outside the steps are its metadata."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from epireel.converters.api import EpisodeSpec, SourceError, Span, Vector, slug, strict_json, text_spans
from epireel.converters.rlds.example import parse_example
from epireel.converters.rlds.features import Decoder, Feature, Values, as_arrow
from epireel.converters.rlds.streams import Stream, stream_of

RECORD = "episode.pb"
EPISODE_SIGNAL = "episode_metadata"

_VECTORS = {"state": "observation/state", "action": "action"}
_IS_LAST = "is_last"
_INSTRUCTIONS = (
    *("language_instruction", "natural_language_instruction", "instruction"),
    *("language_instruction_2", "language_instruction_3"),  # DROID may leave the first one empty
    *("episode_language_instruction", "task_description", "task"),
)
_MOST_METADATA_BYTES = 16 << 10
"""Of one value in the record, which every reader of the episode parses."""
_RESERVED = {"state", "action", "episode", "bad"}


@dataclass(frozen=True)
class Episode:
    """What `describe` needs to know of the dataset."""

    dataset: str
    split: str
    has_other_splits: bool
    features: tuple[Feature, ...]


def describe(episode: Episode, where: str, paths: dict[str, Path]) -> EpisodeSpec:
    """`where` names the record and its shard, for messages."""
    steps, others, unread = _read(paths[RECORD], episode.features, where)
    rows = np.arange(len(next(iter(steps.values()))))
    pictures = {each.name: stream for each, values in steps.items() if (stream := stream_of(each, values, where))}
    names = _stream_names(list(pictures))
    streams = {name: pictures[key] for name, key in names.items()}
    own = {feature.name: values for feature, values in steps.items() if feature.name not in pictures}
    notes = [f"{name} {stream.note}" for name, stream in streams.items() if stream.note]
    notes += [
        f"{feature.name} is neither 8-bit JPEG or PNG nor depth, one image a step. Its bytes stay a column."
        for feature in steps
        if feature.encoding == "image" and feature.name in own
    ]
    tasks = _tasks(own, others, len(rows))
    is_last = own.get(_IS_LAST, [])
    has_flags = isinstance(is_last, np.ndarray) and is_last.size == len(rows)
    vectors = {part: values for part, key in _VECTORS.items() if (values := _take_vectors(own, key)) is not None}
    spaces = {part: _vector(episode.dataset, part, values) for part, values in vectors.items()}
    action_valid = None
    if "action" in vectors and has_flags:
        action_valid = np.isfinite(vectors["action"]).all(axis=1) & (np.asarray(is_last).ravel() == 0)

    large = {feature.key: value for feature, value in others.items() if not _fits_a_record(value)}
    metadata = _nested({each: value[0].as_py() for each, value in others.items() if each.key not in large})
    notes += [f"Its {', '.join(large)} is kept in the signal {EPISODE_SIGNAL}."] if large else []
    signals = {f"{name}_originals": {"step": rows, "bytes": s.originals} for name, s in streams.items() if s.originals}
    success = _flag(metadata, "success")
    held_out = [] if episode.split == "train" else [Span(0, len(rows), "test")]
    decisions: dict[str, Any] = {"split": episode.split} | ({"no_action_where": _IS_LAST} if has_flags else {})
    scales = {name: stream.scale for name, stream in streams.items() if stream.scale}
    decisions |= {name: value for name, value in (("depth_scale", scales), ("large_metadata", list(large))) if value}
    return EpisodeSpec(
        streams={name: stream.spec for name, stream in streams.items()},
        state=vectors.get("state"),
        state_vector=spaces.get("state"),
        action=vectors.get("action"),
        action_valid=action_valid,
        action_vector=spaces.get("action"),
        columns={name: as_arrow(values) for name, values in own.items()},
        precise_columns=[name for name, values in own.items() if getattr(values, "dtype", None) == np.float64],
        signals=signals | ({EPISODE_SIGNAL: large} if large else {}),
        findings=[Span(0, len(rows), "invalid")] if _flag(metadata, "invalid") else [],
        held_out=held_out if held_out or episode.has_other_splits else None,
        task=tasks[0].reason if tasks else None,
        task_spans=tasks if len({span.reason for span in tasks}) > 1 else (),
        outcome=None if success is None else "success" if success else "failure",
        original_keys=names | {part: _VECTORS[part] for part in vectors},
        decisions=decisions,
        notes=notes,
        not_kept=[f"{key}, of which features.json gives no known kind" for key in unread] + _lost_images(streams),
        source_metadata=strict_json(metadata),
    )


def _read(
    path: Path, features: tuple[Feature, ...], where: str
) -> tuple[dict[Feature, Values], dict[Feature, pa.Array], list[str]]:
    """The features of the steps, the others, and the keys that belong to none."""
    try:
        decoder = Decoder(parse_example(path.read_bytes()))
    except ValueError as error:
        raise SourceError(f"{where} is not a tf.train.Example: {error}.") from None
    try:
        return decoder.steps(features), decoder.of_episode(features), decoder.unread
    except ValueError as error:
        raise SourceError(f"{where} does not fit features.json: {error}.") from None


def _stream_names(keys: list[str]) -> dict[str, str]:
    """For each name, its key. `observation/wrist_image` becomes `wrist_image`, if that is free."""
    names: dict[str, str] = {}
    for key in keys:
        name = slug(key.removeprefix("observation/"))
        while name in names or name in _RESERVED:
            name = f"stream_{name}"
        names[name] = key
    return names


def _lost_images(streams: dict[str, Stream]) -> list[str]:
    pictures = (stream.spec.pictures for stream in streams.values())
    return [f"{each.name}: the broken images" for each in pictures if len(set(each.usual_rows())) < each.count]


def _take_vectors(own: dict[str, Values], key: str) -> NDArray[Any] | None:
    """Its column stays in `own` unless it is float32, which the store holds whole."""
    values = own.get(key)
    if not isinstance(values, np.ndarray) or values.ndim > 2 or not values.size:
        return None
    if values.dtype == np.float32:
        del own[key]
    with np.errstate(over="ignore"):
        return values.reshape(len(values), -1).astype(np.float32)


def _vector(dataset: str, part: str, values: NDArray[Any]) -> Vector:
    """RLDS names no value, so only the splits of one dataset share a space."""
    width = values.shape[1]
    return Vector(f"rlds/{dataset}/{part}-{width}", [f"{part}_{number}" for number in range(width)])


def _tasks(own: dict[str, Values], others: dict[Feature, pa.Array], count: int) -> list[Span]:
    """The runs of steps with one instruction, from the first of its usual keys that has any."""
    found = [*own.items(), *((feature.key, value) for feature, value in others.items())]
    for spelling in _INSTRUCTIONS:
        for texts in (_texts(values) for key, values in found if key.rpartition("/")[2] == spelling):
            every = text_spans(texts * count if len(texts) == 1 else texts)
            if runs := [run for run in every if run.reason.strip()]:
                return runs
    return []


def _texts(values: Values) -> list[str]:
    """Empty if the values are not text."""
    if isinstance(values, np.ndarray):  # Language Table has a number for each byte, and zeros after the last
        if values.ndim != 2 or values.dtype.kind not in "iu" or values.size == len(values) or (values >> 8).any():
            return []
        texts = [row.tobytes().rstrip(b"\0").decode(errors="replace") for row in values.astype(np.uint8)]
        return texts if all(text.isprintable() and "\ufffd" not in text for text in texts) else []
    items = [each[0] if isinstance(each, list) and len(each) == 1 else each for each in as_arrow(values).to_pylist()]
    texts = [each.decode(errors="replace") if isinstance(each, bytes) else each for each in items]
    return texts if all(isinstance(text, str) for text in texts) else []


def _fits_a_record(value: pa.Array) -> bool:
    kind = value.type
    while pa.types.is_list(kind):
        kind = kind.value_type
    return bool(kind != pa.binary() and value.nbytes <= _MOST_METADATA_BYTES)


def _nested(values: dict[Feature, Any]) -> dict[str, Any]:
    metadata: dict[str, Any] = {}
    for feature, value in values.items():
        place = metadata
        for name in feature.path[:-1]:
            place = place.setdefault(name, {})
        place[feature.path[-1]] = value
    return metadata


def _flag(metadata: dict[str, Any], name: str) -> bool | None:
    inner = metadata.get("episode_metadata")
    value = metadata.get(name, inner.get(name) if isinstance(inner, dict) else None)
    return value if isinstance(value, bool) else None
