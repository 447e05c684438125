"""A selection in figures, from its catalog."""

import json
from collections import Counter, defaultdict
from typing import Any

import numpy as np
import pyarrow as pa

from epireel.common.text import as_lines, byte_size, counted, printable
from epireel.readers.filters import layouts
from epireel.readers.store import Store
from epireel.schema import FORMAT_VERSION, catalog, fields, spans

_LISTED = ("id", "source", "task", "outcome", "profile", "frames", "bad_frames", "fps", "bytes", "excluded")
_MOST_LINES = 40


def overview(store: Store) -> dict[str, Any]:
    table = store.catalog
    return {
        "store": store.name,
        "format_version": FORMAT_VERSION,
        **totals(table),
        "streams": [
            {"name": name, "kind": kind, "shape": list(shape), "episodes": count}
            for (name, kind, shape), count in stream_counts(table).items()
        ],
        "bad_frames_by_reason": bad_frames_by_reason(table),
        "good_frames_in_no_segment": good_frames_in_no_segment(table),
        "episodes": [
            row | {"fields": json.loads(row["fields"])}
            for row in table.select([*_LISTED, "spans", "fields"]).to_pylist()
        ],
    }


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


def good_frames_in_no_segment(table: pa.Table) -> int:
    frames = table["frames"].to_numpy()
    found = (catalog.intervals(table, name) for name in ("segments", "bad_intervals"))
    covered = spans.merge(
        np.concatenate([rows + (frames.cumsum() - frames)[episodes, None] for episodes, rows in found])
    )
    return int(frames.sum() - (covered[:, 1] - covered[:, 0]).sum())


def as_text(facts: dict[str, Any]) -> str:
    episodes = facts["episodes"]
    lines = [
        f"{facts['store']}: {counted(len(episodes), 'episode')}, {counted(facts['frames'], 'row')} "
        f"({facts['bad_frames']:,} bad), {byte_size(facts['bytes'])}"
    ]
    if excluded := sum(episode["excluded"] for episode in episodes):
        lines.append(f"{excluded:,} excluded, and so left out of windows, statistics, splits, replay and export.")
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
            f"No segment holds {counted(outside, 'good row')}: the source lists its own segments, and left them out.",
            'Windows pass over them, unless they have mode="window".',
        ]
    return as_lines(lines)


def _fields(episodes: list[dict[str, Any]]) -> list[list[Any]]:
    values = defaultdict[str, Counter[str]](Counter)
    for name, value in (item for episode in episodes for item in episode["fields"].items()):
        values[name][fields.as_text(value)[:30]] += 1
    return [
        [name, seen.total(), ", ".join(value for value, _ in seen.most_common(5)) + ", ..." * (len(seen) > 5)]
        for name, seen in sorted(values.items())
    ]


def _cells(row: dict[str, Any]) -> list[Any]:
    figures = [row["frames"], row["bad_frames"], f"{row['fps']:.1f}", byte_size(row["bytes"])]
    return [row["id"] + " (excluded)" * row["excluded"], *figures, row["profile"], row["outcome"], row["task"]]


def _aligned(header: list[str], rows: list[list[Any]]) -> list[str]:
    cells = [["-" if cell is None else printable(str(cell)) for cell in row] for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)] if rows else []
