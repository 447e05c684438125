"""A summary of a selection, made from its catalog and its history. No episode is read.

It is the output of `epireel info`. The pages share its totals, and its ways to name and to show things.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from epireel.common.text import as_lines, byte_size, counted, printable
from epireel.history.versions import prunable_bytes, readable_tags
from epireel.readers.filters import layouts
from epireel.readers.store import Store
from epireel.schema import FORMAT_VERSION, catalog, spans
from epireel.schema.record import Value

_INFO_COLUMNS = ("id", "source", "task", "outcome", "profile", "frames", "bad_frames", "fps", "bytes", "excluded")
_MOST_LINES = 40

_LARGEST_EXACT_IN_JAVASCRIPT = 1 << 53


def overview(store: Store) -> dict[str, Any]:
    table = store.catalog
    return {
        "store": store.name,
        "format_version": FORMAT_VERSION,
        "version": store.version,
        "tags": {tag.name: tag.version for tag in readable_tags(store.storage)},
        "prunable_bytes": prunable_bytes(store.storage),
        **totals(table),
        "streams": [
            {"name": name, "kind": kind, "shape": list(shape), "episodes": count}
            for (name, kind, shape), count in stream_counts(table).items()
        ],
        "bad_frames_by_reason": bad_frames_by_reason(table),
        "good_frames_in_no_segment": _good_frames_in_no_segment(table),
        "episodes": [
            row | {"fields": json.loads(row["fields"])}
            for row in table.select([*_INFO_COLUMNS, "spans", "fields"]).to_pylist()
        ],
    }


def as_text(facts: dict[str, Any]) -> str:
    episodes = facts["episodes"]
    lines = [
        f"{facts['store']}: {counted(len(episodes), 'episode')}, {counted(facts['frames'], 'row')} "
        f"({facts['bad_frames']:,} bad), {byte_size(facts['bytes'])}"
    ]
    tags = [f"{name} ({version})" for name, version in list(facts["tags"].items())[-_MOST_LINES:]]
    lines.append(f"Version {facts['version']}." + (f" Tags: {', '.join(tags)}." if tags else ""))
    if size := facts["prunable_bytes"]:
        lines.append(f"`epireel prune` would free {byte_size(size)} of earlier versions.")
    if excluded := sum(episode["excluded"] for episode in episodes):
        lines.append(f"{excluded:,} excluded. These are left out of windows, statistics, splits, replay and export.")
    rows = [_cells(episode) for episode in episodes[:_MOST_LINES]]
    lines += _aligned(["episode", "rows", "bad", "fps", "size", "profile", "outcome", "task"], rows)
    if len(episodes) > _MOST_LINES:
        lines.append(f"... and {len(episodes) - _MOST_LINES:,} more. --json lists all.")
    streams = [[s["name"], s["kind"], "x".join(map(str, s["shape"][:2])), s["episodes"]] for s in facts["streams"]]
    lines += _aligned(["stream", "kind", "HxW", "episodes"], streams)
    lines += _aligned(["bad because", "rows"], [list(pair) for pair in facts["bad_frames_by_reason"].items()])
    lines += _aligned(["field", "episodes", "values"], _fields(episodes))
    texts = Counter[str]()
    for span in (span for episode in episodes for span in episode["spans"]):
        texts[span["reason"]] += span["stop"] - span["start"]
    lines += _aligned(["span", "rows"], [list(pair) for pair in texts.most_common(_MOST_LINES)])
    if outside := facts["good_frames_in_no_segment"]:
        lines += [
            "",
            f"Outside the segments that the source lists: {counted(outside, 'good row')}.",
            'Windows skip them, unless you give mode="window".',
        ]
    return as_lines(lines)


def totals(table: pa.Table) -> dict[str, Any]:
    sums = {name: int(table[name].to_numpy().sum()) for name in ("frames", "bad_frames", "bytes")}
    return sums | {"sources": {each["values"]: each["counts"] for each in table["source"].value_counts().to_pylist()}}


def stream_counts(table: pa.Table) -> Counter[tuple[str, str, tuple[int, ...]]]:
    """How many episodes have a stream of each name, kind and shape."""
    distinct, which = layouts(table)
    streams = Counter[tuple[str, str, tuple[int, ...]]]()
    for layout, count in Counter(which.tolist()).items():
        streams.update({(name, key.kind, key.shape): count for name, key in distinct[layout].items() if key.is_picture})
    return streams


def bad_frames_by_reason(table: pa.Table) -> dict[str, int]:
    """A row counts once for each of its reasons."""
    frames = table["frames"].to_numpy()
    episodes, rows = catalog.intervals(table, "bad_intervals")
    rows = rows + (frames.cumsum() - frames)[episodes, None]
    reasons = table["bad_intervals"].combine_chunks().flatten().field("reason").dictionary_encode()
    merged = {
        reason: spans.merge(rows[reasons.indices.to_numpy() == number])
        for number, reason in enumerate(reasons.dictionary.to_pylist())
    }
    return {reason: int((each[:, 1] - each[:, 0]).sum()) for reason, each in sorted(merged.items())}


def fields_of(row: Mapping[str, Any]) -> dict[str, Value]:
    """The user's fields, ready to be shown."""
    return {printable(name): _shown(value) for name, value in msgspec.json.decode(row["fields"]).items()}


def title_of(store: Store) -> str:
    """Pages are shared with others, so they do not name the folders above the store."""
    return " + ".join(PurePosixPath(each.storage.name).name or "store" for each in store.by_store())


def without_paths(text: str, store: Store) -> str:
    for name in sorted((each.storage.name for each in store.by_store()), key=len, reverse=True):
        text = text.replace(printable(name), PurePosixPath(name).name)
    return text


def page_name(record_path: str) -> str:
    """The record's key, which does not change when the episode is edited."""
    return record_path.rpartition("/")[2].partition(".")[0]


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60:,} h {minutes % 60} min"


def share(part: int, whole: int) -> str:
    """One bad row in a long episode must not show as 0%."""
    if not part:
        return "0%"
    return f"{part / whole:.1%}" if part / whole >= 0.001 else "<0.1%"


def _good_frames_in_no_segment(table: pa.Table) -> int:
    frames = table["frames"].to_numpy()
    found = (catalog.intervals(table, name) for name in ("segments", "bad_intervals"))
    covered = spans.merge(
        np.concatenate([rows + (frames.cumsum() - frames)[episodes, None] for episodes, rows in found])
    )
    return int(frames.sum() - (covered[:, 1] - covered[:, 0]).sum())


def _fields(episodes: list[dict[str, Any]]) -> list[list[Any]]:
    values = defaultdict[str, Counter[str]](Counter)
    for name, value in (item for episode in episodes for item in episode["fields"].items()):
        values[name][catalog.as_text(value)[:30]] += 1
    return [
        [name, seen.total(), ", ".join(value for value, _ in seen.most_common(5)) + (", ..." if len(seen) > 5 else "")]
        for name, seen in sorted(values.items())
    ]


def _cells(row: dict[str, Any]) -> list[Any]:
    numbers = [row["frames"], row["bad_frames"], f"{row['fps']:.1f}", byte_size(row["bytes"])]
    name = f"{row['id']} (excluded)" if row["excluded"] else row["id"]
    return [name, *numbers, row["profile"], row["outcome"], row["task"]]


def _aligned(header: list[str], rows: list[list[Any]]) -> list[str]:
    cells = [["-" if cell is None else printable(str(cell)) for cell in row] for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)] if rows else []


def _shown(value: Value) -> Value:
    if isinstance(value, bool):
        return str(value).lower()
    return printable(str(value)) if isinstance(value, str) or abs(value) > _LARGEST_EXACT_IN_JAVASCRIPT else value
