"""What a store, an episode, a stream and windows show in a notebook."""

from collections import Counter
from typing import Any

import numpy as np

from ..common.text import byte_size, counted
from ..readers.episode import EpisodeReader
from ..readers.filters import layouts
from ..readers.store import Selection
from ..readers.windows.outputs import FIELD
from ..readers.windows.window_set import WindowSet
from ..schema.errors import StoreError
from ..schema.record import Key
from .headline import duration, episode_facts, share, store_facts
from .markup import Html, facts, joined, notebook_output, table, tag
from .overview import bad_frames_by_reason
from .timeline import bad_lanes, reasons_at, timeline

_MOST_ROWS = 10
_THUMBNAIL = (96, 128)
_STREAM_FRAMES = 6


def store_html(store: Selection) -> str:
    """From the catalog alone, and the same size however many episodes there are."""
    catalog = store.catalog
    episodes = [
        [
            *(row[name] for name in ("id", "task", "outcome")),
            f"{row['frames']:,}",
            duration(row["frames"] / row["fps"]),
            share(row["bad_frames"], row["frames"]),
            byte_size(row["bytes"]),
        ]
        for row in catalog.slice(0, _MOST_ROWS).to_pylist()
    ]
    reasons = Counter(bad_frames_by_reason(catalog) if len(store) else {})
    return notebook_output(
        _heading("Store", store.storage.name + (f" ({store.part} rows only)" if store.part else "")),
        facts(store_facts(catalog)),
        table(["episode", "task", "outcome", "rows", "length", "bad", "size"], episodes, numbers=range(3, 7)),
        _more(len(store), "episode", "; store.to_pandas() has all"),
        tag(
            "div.beside",
            _folded("Streams", _streams_table(catalog) if len(store) else Html()),
            _folded(
                "Bad rows by reason",
                table(["reason", "rows"], ([why, f"{n:,}"] for why, n in reasons.most_common(_MOST_ROWS)), [1]),
                _more(len(reasons), "reason"),
            ),
        ),
    )


def _streams_table(catalog: Any) -> Html:
    distinct, which = layouts(catalog)
    streams = Counter[tuple[str, str, str]]()
    for keys, count in zip(distinct, np.bincount(which).tolist(), strict=True):
        streams.update({(name, key.kind, _size(key.shape)): count for name, key in keys.items() if key.is_picture})
    most = 3 * _MOST_ROWS
    rows = ([*stream, f"{count:,}"] for stream, count in streams.most_common(most))
    return joined(table(["stream", "kind", "HxW", "episodes"], rows, [3]), _more(len(streams), "stream", most=most))


def episode_html(data: EpisodeReader) -> str:
    keys = ([name, key.kind, _shape(data.frames, key), key.dtype, key.space] for name, key in data.keys.items())
    streams = [name for name, key in data.keys.items() if key.is_picture]
    try:
        notes = [tag("p.muted", note) for note in data.record.notes]
        pictures = tag("div.strip", [_frames(data, name, 1, name) for name in streams])
    except StoreError as error:
        notes, pictures = [], tag("p.problem", str(error))
    return notebook_output(
        _heading("Episode", data.id),
        facts(episode_facts(data.row)),
        pictures,
        timeline(data),
        notes,
        _folded(counted(len(data.keys), "key"), table(["key", "kind", "shape", "dtype", "space"], keys)),
    )


def stream_html(data: EpisodeReader, name: str) -> str:
    key = data.keys[name]
    try:
        stored = data.record.streams[name]
        details = {"stored as": stored.codec + (", re-encoded" if stored.lossy else ""), "from": stored.source_file}
        pictures = tag("div.strip", _frames(data, name, _STREAM_FRAMES))
    except StoreError as error:
        details, pictures = {}, tag("p.problem", str(error))
    return notebook_output(
        _heading("Stream", f"{name} of {data.id}"),
        facts({"kind": key.kind, "shape": _shape(data.frames, key), "dtype": key.dtype, **details}),
        pictures,
    )


def _frames(data: EpisodeReader, stream: str, count: int, caption: str | None = None) -> Html:
    from . import previews

    rows, lanes = previews.evenly_spaced(data.frames, count), bad_lanes(data)
    frames, legend = previews.in_colour(previews.small_frames(data, stream, rows, _THUMBNAIL))
    figures = [
        previews.figure(frame, caption or f"row {row}", reasons_at(lanes, row))
        for row, frame in zip(rows, frames, strict=True)
    ]
    return joined(figures, tag("span.muted", legend) if legend and not caption else None)


def windows_html(windows: WindowSet) -> str:
    spec, counts = windows.spec, np.diff(windows.episode_bounds())
    keys = [
        [
            output.name,
            "catalog field" if output.key.kind == FIELD else output.key.kind,
            None if output.key.kind == FIELD else _shape(len(spec.rows_of(output)), output.key),
            output.key.dtype,
            ", ".join(output.masks.values()),
        ]
        for output in spec.outputs
    ]
    notes = [f"Left out, since the episodes do not share them: {', '.join(spec.left_out)}."] if spec.left_out else []
    if len(barren := np.flatnonzero(counts == 0)):
        example = windows.store.catalog["id"][int(barren[0])].as_py()
        notes.append(f"No window fits in {counted(len(barren), 'episode')}, such as {example}.")
    return notebook_output(
        _heading("Windows", f"{len(windows):,} from {counted(int((counts > 0).sum()), 'episode')}"),
        facts(
            {
                "length": counted(spec.length, "row"),
                "stride": spec.stride,
                "step": spec.step,
                "mode": spec.mode,
                "bad rows": "skipped" if spec.skip_bad else "kept",
            }
        ),
        table(["key", "kind", "shape", "dtype", "with" if any(key[-1] for key in keys) else ""], keys),
        (tag("p.muted", note) for note in ["Every window also has episode and frame_start.", *notes]),
    )


def _heading(kind: str, name: str) -> Html:
    return tag("div.heading", tag("span.kind", kind), name)


def _folded(title: str, content: Html, *rest: object) -> Html | None:
    return tag("details", tag("summary", title), content, rest) if content else None


def _more(count: int, noun: str, advice: str = "", most: int = _MOST_ROWS) -> Html | None:
    return tag("p.muted", f"and {counted(count - most, f'more {noun}')}{advice}") if count > most else None


def _shape(rows: int, key: Key) -> str:
    return str((rows, *key.shape))


def _size(shape: tuple[int, ...]) -> str:
    return f"{shape[0]}x{shape[1]}"
