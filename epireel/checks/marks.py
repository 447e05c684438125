"""Findings and the mask: leaving out what a user has dismissed, and marking the rest as bad."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec
import pyarrow as pa

from epireel.common.progress import Progress
from epireel.converters.writing.transaction import Transaction
from epireel.edits.calls import edit_episodes
from epireel.readers.episode import Episode
from epireel.readers.store import Store
from epireel.schema import spans
from epireel.schema.errors import StoreError
from epireel.schema.findings import Finding
from epireel.schema.history import Kind
from epireel.schema.record import Checked, CheckedRows, Labels, Record
from epireel.schema.snapshot import take_snapshot

IDLE = "idle"


def undismissed(episode: Episode, findings: Iterable[Finding]) -> Iterator[Finding]:
    """The findings without the rows that a user has dismissed."""
    dismissed_checks = episode.row["dismissed_checks"]  # None in an old catalog
    for finding in findings:
        if dismissed_checks is not None and finding.check not in dismissed_checks:
            yield finding
            continue
        record = episode.record
        frames = record.shift_of(finding.key)
        own = [
            each for each in record.labels.dismissed if each.check == finding.check and each.key in (None, finding.key)
        ]
        if not any(each.stop - each.start == record.frames for each in own):
            dismissed = spans.as_spans([(each.start - frames, each.stop - frames) for each in own])
            for start, stop in spans.gaps(dismissed, finding.start, finding.stop).tolist():
                yield msgspec.structs.replace(finding, start=start, stop=stop)


def mark(
    store: Store,
    rows: list[dict[str, Any]],
    failed: Iterable[str],
    spoiling: bool,
    idle: bool,
    progress: Progress,
    also: Callable[[Transaction], None],
) -> list[str]:
    """Replace the checks' marks of the kinds that are asked for, in one store. Gives the episodes that changed."""
    wanted, arrays = (
        defaultdict(list),
        dict(zip(*(store.catalog[name].to_pylist() for name in ("id", "arrays")), strict=True)),
    )
    for row in rows:
        if (idle and row["check"] == IDLE) or (spoiling and row["spoils"]):
            wanted[row["episode"]].append((row["check"], row["key"], row["start"], row["stop"]))

    def change(record: Record, at: int) -> Labels:
        if record.arrays != arrays[record.id]:
            raise StoreError(f"{record.id} was replaced during the check, so nothing was marked. Run it again.")
        before = record.labels.checked or Checked(0, [])
        marks = {each for each in before.marks if not (idle if each.check == IDLE else spoiling)}
        marks |= {each for found in wanted[record.id] for each in record.rows_as_converted(*found)}
        if _undismissed(record, marks) == _undismissed(record, before.marks):
            return record.labels
        ordered = sorted(marks, key=lambda each: (each.start, each.stop, each.reason))
        return msgspec.structs.replace(record.labels, checked=Checked(max(at, before.at + 1), ordered))

    ids = sorted(arrays.keys() - set(failed))
    return edit_episodes(store.storage, ids, change, Kind.CHECK, "bad rows", progress, also=also)


def _undismissed(record: Record, marks: Iterable[CheckedRows]) -> set[CheckedRows]:
    return {part for each in marks for part in record.labels.undismissed(each)}


def with_current_masks(findings: pa.Table, store: Store) -> pa.Table:
    """The findings, with `masked` read again: `store` was opened before the marks changed."""
    bad = {}
    for part in store.by_store():
        for row in take_snapshot(part.storage).catalog.select(["id", "bad_intervals"]).to_pylist():
            bad[row["id"]] = spans.as_spans([(each["start"], each["stop"]) for each in row["bad_intervals"]])
    rows = findings.select(["episode", "start", "stop"]).to_pylist()
    masked = [
        row["episode"] in bad and not len(spans.gaps(bad[row["episode"]], row["start"], row["stop"])) for row in rows
    ]
    return findings.set_column(findings.schema.get_field_index("masked"), "masked", pa.array(masked, pa.bool_()))
