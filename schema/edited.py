"""The columns that a user's edits add to an episode's table."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from epireel.schema import columns
from epireel.schema.record import Labels, Span

SPAN = "span"
VALUES = "values"
"""The column of a derived column's own file, beside `timestamp_ns`."""


def added_columns(labels: Labels) -> list[str]:
    return [*labels.columns, *[SPAN] * bool(labels.spans)]


def without_edits(table: pa.Table, labels: Labels) -> pa.Table:
    return table.drop_columns(added_columns(labels))


def with_edits(table: pa.Table, bad: list[Span], spans: list[Span], derived: Mapping[str, pa.Table]) -> pa.Table:
    for name, version in derived.items():
        table = table.append_column(name, version[VALUES])
    if spans:
        table = table.append_column(SPAN, span_texts(spans, len(table)))
    return columns.with_mask(table, bad)


def span_texts(spans: list[Span], count: int) -> pa.Array:
    which = np.full(count, len(spans))
    for number, span in enumerate(spans):
        which[span.start : span.stop] = number
    return pa.array([*(span.reason for span in spans), None], pa.string()).take(pa.array(which))
