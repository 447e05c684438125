"""An episode's table, signals and metadata against the reference reading, exactly and value by value.

Labels may have changed the record since the conversion, so it is compared as it was converted. A shift is applied to
the reference reading, and the table from before the shift is compared too.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import msgspec
import pyarrow as pa

from epireel.common.text import counted
from epireel.converters.formats.reference import PlainEpisode, python_values
from epireel.converters.writing.revisions import column_shifts, unshifted_table
from epireel.readers.episode import Episode
from epireel.schema import columns, spans
from epireel.schema.columns import SPAN
from epireel.schema.jsontext import strict
from epireel.schema.record import Record, Span, bounds, to_fields

_BATCH_ROWS = 2048
MASK = ("bad", "bad_reasons")


def compare_values(episode: Episode, reference: PlainEpisode, served: PlainEpisode) -> list[str]:
    """The differences, in words. `served` is `reference` after any shift."""
    table = episode.table.drop_columns([*json.loads(episode.row["derived"]), *([SPAN] if episode.spans else [])])
    ids = {"episode": [episode.id] * episode.frames}
    differences = compare_table("", table, ids | expected_columns(served))
    if episode.record.unshifted:
        before = unshifted_table(episode.storage, episode.record)
        differences += compare_table("before its shift, ", before, ids | expected_columns(reference))
    differences += unmatched("the signal", episode.record.signals, reference.signals)
    for name in episode.record.signals:
        if name in reference.signals:
            differences += compare_rows(f"the signal {name}: ", episode.signal(name), reference.signals[name])
    return differences + compare_described(to_fields(episode.record.as_converted()), reference)


def shifted(reference: PlainEpisode, record: Record) -> PlainEpisode:
    """The reference reading with the episode's shifts applied."""
    totals = record.labels.totals
    renamed = {own: stored for stored, own in record.original_keys.items() if stored.startswith("raw_")}
    moves = column_shifts(record, [renamed.get(name, name) for name in reference.own], totals)
    return replace(
        reference,
        streams={
            name: replace(each, rows=_moved(each.rows, totals.get(name))) for name, each in reference.streams.items()
        },
        own={name: _moved(values, moves.get(renamed.get(name, name))) for name, values in reference.own.items()},
    )


def _moved(values: Sequence[Any], frames: int | None) -> Sequence[Any]:
    return [values[min(max(row + frames, 0), len(values) - 1)] for row in range(len(values))] if frames else values


def compare_table(title: str, table: pa.Table, expected: Mapping[str, Sequence[Any]]) -> list[str]:
    table = table.drop_columns([name for name in MASK if name in table.column_names])
    shared = [name for name in table.column_names if name in expected]
    rows = (dict(zip(shared, values, strict=False)) for values in zip_longest(*(expected[name] for name in shared)))
    return unmatched(f"{title}the column", table.column_names, expected) + compare_rows(
        title, table.select(shared), rows
    )


def compare_described(fields: dict[str, Any], reference: PlainEpisode) -> list[str]:
    """`fields` are those of the record."""
    kept, findings = fields["source_metadata"], msgspec.convert(fields["findings"], list[Span])
    wrong = [key for key, value in strict(reference.metadata).items() if key not in kept or kept[key] != value]
    differences = [f"the metadata's {key}" for key in wrong]
    for name, expected in strict(reference.described).items():
        # Of a nested field, only the members that the source names.
        stored = {key: fields[name].get(key) for key in expected} if isinstance(expected, dict) else fields[name]
        if stored != expected:
            differences.append(f"the record's {name}{_contrast(stored, expected)}")
    for reason, rows in reference.bad.items():
        marked = spans.to_mask(bounds([span for span in findings if span.reason == reason]), fields["frames"])
        if missed := [row for row in rows if not marked[row]]:
            differences.append(f"{counted(len(missed), 'row')} should be bad for {reason}, first row {missed[0]}")
    return differences


def unmatched(kind: str, stored: Iterable[str], original: Iterable[str]) -> list[str]:
    ours, theirs = set(stored), set(original)
    lacking = [f"{kind} {name} is not in the store" for name in sorted(theirs - ours)]
    return lacking + [f"{kind} {name} is not in the original" for name in sorted(ours - theirs)]


def expected_columns(reference: PlainEpisode) -> dict[str, Sequence[Any]]:
    expected: dict[str, Sequence[Any]] = {"frame_index": range(len(reference.common["timestamp_ns"]))}
    expected |= reference.common | {
        columns.source_index(name): stream.rows for name, stream in reference.streams.items()
    }
    expected["action"] = [
        None if row is None or all(value != value for value in row) else row for row in expected["action"]
    ]
    taken = {"episode", *expected, *MASK, *reference.streams}
    for own_name, values in reference.own.items():
        name = own_name
        if name in taken:
            while name in expected or name in taken or name in reference.own:
                name = f"raw_{name}"
        expected[name] = values
    return expected


def compare_rows(title: str, table: pa.Table, expected: Iterable[dict[str, Any]]) -> list[str]:
    """A line for each column that differs, with its first case."""
    counts: dict[str, int] = {}
    firsts: dict[str, str] = {}
    originals = 0
    for row, (stored, original) in enumerate(zip_longest(_rows_of(table), expected)):
        originals += original is not None
        if stored is None or original is None or stored == original:
            continue
        for name in stored | original:
            ours, theirs = stored.get(name), original.get(name)
            if not _is_same(ours, theirs):
                counts[name] = counts.get(name, 0) + 1
                if name not in firsts:
                    firsts[name] = f"first in row {row}{_contrast(ours, theirs)}"
    differences = [f"{title}{name} in {counted(counts[name], 'row')}, {firsts[name]}" for name in counts]
    if originals != len(table):
        differences.insert(0, f"{title}{originals} rows in the original, {len(table)} in the store")
    return differences


def _rows_of(table: pa.Table) -> Iterator[dict[str, Any]]:
    for batch in table.to_batches(_BATCH_ROWS):
        for values in zip(*map(python_values, batch.columns), strict=True):
            yield dict(zip(table.column_names, values, strict=True))


def _is_same(stored: Any, original: Any) -> bool:
    if stored == original or (stored != stored and original != original):  # NaN
        return True
    if isinstance(stored, dict) and isinstance(original, dict):
        return stored.keys() == original.keys() and all(_is_same(stored[key], original[key]) for key in stored)
    if isinstance(stored, list | tuple):
        # Where some messages have a list and others a number, the number is stored as a list of one.
        items = [original] if isinstance(original, int | float) else original
        return isinstance(items, list | tuple) and len(stored) == len(items) and all(map(_is_same, stored, items))
    if isinstance(stored, str) and original is not None:  # values of mixed types are stored as JSON text
        try:
            return _is_same(json.loads(stored), original)
        except ValueError:
            return False
    return False


def _contrast(stored: Any, original: Any) -> str:
    if isinstance(stored, list) and isinstance(original, list) and len(stored) == len(original):
        place = next(place for place in range(len(stored)) if not _is_same(stored[place], original[place]))
        return f"[{place}]{_contrast(stored[place], original[place])}"
    return f": {original!r:.60} in the original, {stored!r:.60} in the store"
