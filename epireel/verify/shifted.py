"""A plain reading with the episode's shifts applied, the slow and obvious way."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from epireel.converters.formats.plain import PlainEpisode
from epireel.converters.writing.followers import column_shifts
from epireel.schema.record import Record


def shifted(plain: PlainEpisode, record: Record) -> PlainEpisode:
    totals = record.labels.totals
    renamed = {own: stored for stored, own in record.original_keys.items() if stored.startswith("raw_")}
    moves = column_shifts(record, [renamed.get(name, name) for name in plain.own], totals)
    return replace(
        plain,
        streams={name: replace(each, rows=_moved(each.rows, totals.get(name))) for name, each in plain.streams.items()},
        own={name: _moved(values, moves.get(renamed.get(name, name))) for name, values in plain.own.items()},
    )


def _moved(values: Sequence[Any], frames: int | None) -> Sequence[Any]:
    return [values[min(max(row + frames, 0), len(values) - 1)] for row in range(len(values))] if frames else values
