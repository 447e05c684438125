"""`epireel.diff`: what differs between two versions of a store, in the words of those who train on it."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from epireel.common.text import as_lines, counted
from epireel.history.versions import storage_of
from epireel.readers.store import Store
from epireel.schema import findings, past, spans
from epireel.schema.record import Record
from epireel.schema.snapshot import Snapshot, read_record, take_snapshot
from epireel.schema.storage import Location, Storage

_MOST_LISTED = 40
_MOST_RANGES = 5

_Row = Mapping[str, Any]
_Difference = tuple[str, str]
"""A word for programs, and a sentence for people."""


def diff(store: Store | Location, old: str, new: str | None = None) -> dict[str, Any]:
    """What has changed from one version of a store to another.

        changes = epireel.diff("store", epireel.open("store").version)

    Args:
        store: a path or URL, or a Store. The whole store is compared.
        old: a tag or a version.
        new: another. By default, the store as it is now.

    Returns:
        `{"added": [ids], "removed": [ids], "changed": {id: [what]}}`. `what` is any of "excluded", "included",
        "outcome", "task", "masked", "unmasked", "shifted", "spans", "fields", "columns" (derived ones), "dismissals",
        "recording" (by which it is split) and "content" (converted again). The command also prints the values.

    Raises:
        UsageError: there is no such tag or version.
        StoreError: a version was pruned, or the store cannot be read.
    """
    return compare(storage_of(store), old, new).as_json()


@dataclass(frozen=True)
class Comparison:
    versions: tuple[str, str]
    added: list[str]
    removed: list[str]
    changed: dict[str, list[_Difference]]
    has_other_findings: bool

    def as_json(self) -> dict[str, Any]:
        changed = {name: list(dict.fromkeys(word for word, _ in each)) for name, each in self.changed.items()}
        return {"added": self.added, "removed": self.removed, "changed": changed}

    def __str__(self) -> str:
        counts = f"{len(self.added):,} added, {len(self.removed):,} removed, {len(self.changed):,} changed"
        lines = [f"From {self.versions[0]} to {self.versions[1]}: {counts}."]
        changes = [f"{name}: {'; '.join(text for _, text in each)}" for name, each in self.changed.items()]
        for title, items in {"Added": self.added, "Removed": self.removed, "Changed": changes}.items():
            lines += [f"{title}:", *(f"  {item}" for item in items[:_MOST_LISTED])] if items else []
            if len(items) > _MOST_LISTED:
                lines.append(f"  and {counted(len(items) - _MOST_LISTED, 'more episode')}. --json lists all.")
        if self.has_other_findings:
            lines.append("The findings of `epireel check` have changed.")
        return as_lines(lines)


def compare(storage: Storage, old: str, new: str | None) -> Comparison:
    now = take_snapshot(storage)
    first = past.snapshot_of(storage, now, *past.state_at(storage, now, old))
    second = now if new is None else past.snapshot_of(storage, now, *past.state_at(storage, now, new))
    for error in (*first.unreadable.values(), *second.unreadable.values()):
        raise error  # its episode would seem added or removed
    before, after = _rows_only_in(first, second), _rows_only_in(second, first)
    # An erased episode is named where it leaves or enters. If its id is in use again, that is another episode.
    gone, come = set(first.erased) - set(second.erased), set(second.erased) - set(first.erased)
    both = sorted(before.keys() & after.keys())
    found = storage.map(lambda name: list(_differences(storage, before[name], after[name])), both)
    return Comparison(
        (first.version, second.version),
        sorted(after.keys() - before.keys() | come),
        sorted(before.keys() - after.keys() | gone),
        {name: each for name, each in zip(both, found, strict=True) if each},
        findings.number_at(storage, first.version) != findings.number_at(storage, second.version),
    )


def _rows_only_in(one: Snapshot, other: Snapshot) -> dict[str, _Row]:
    shared = set(other.catalog["record"].to_pylist())
    is_own = [path not in shared for path in one.catalog["record"].to_pylist()]
    return {row["id"]: row for row in one.catalog.filter(is_own).to_pylist()} if is_own else {}


def _differences(storage: Storage, old: _Row, new: _Row) -> Iterator[_Difference]:
    if old["excluded"] != new["excluded"]:
        yield ("excluded", "excluded") if new["excluded"] else ("included", "included again")
    for name in ("outcome", "task", "recording"):
        if old[name] != new[name]:
            yield name, f"{name} {_shown(old[name])} -> {_shown(new[name])}"
    then, now = (read_record(storage, row["record"])[0] for row in (old, new))
    if _content(then) != _content(now):
        yield "content", f"converted again ({then.profile}, {then.frames:,} rows -> {now.profile}, {now.frames:,} rows)"
    for key in sorted(then.labels.totals.keys() | now.labels.totals.keys()):
        if frames := now.shift_of(key) - then.shift_of(key):
            yield "shifted", f"{key} shifted by {frames:+d}"
    yield from _of_masks(old, new)
    if old["spans"] != new["spans"]:
        yield "spans", f"spans changed ({len(old['spans']):,} -> {len(new['spans']):,})"
    before, after = json.loads(old["fields"]), json.loads(new["fields"])
    for name in sorted(before.keys() | after.keys()):
        if repr(before.get(name)) != repr(after.get(name)):
            yield "fields", f"field {name} {_shown(before.get(name))} -> {_shown(after.get(name))}"
    before, after = then.labels.columns, now.labels.columns
    for name in sorted(before.keys() | after.keys()):
        if before.get(name) != after.get(name):
            yield (
                "columns",
                f"column {name} {'added' if name not in before else 'changed' if name in after else 'gone'}",
            )
    if set(then.labels.dismissed) != set(now.labels.dismissed):
        yield "dismissals", "dismissed findings changed"


def _content(record: Record) -> tuple[Any, ...]:
    """What a conversion decides, and no edit changes."""
    converted = record.as_converted()
    keys = {name: key for name, key in record.keys.items() if name not in record.labels.columns}
    described = record.frames, record.fps, keys, converted.findings, converted.segments, converted.held_out
    return record.fingerprint.content, record.profile, record.content_digest, record.task_spans, *described


def _of_masks(old: _Row, new: _Row) -> Iterator[_Difference]:
    """For each reason, since a reader may skip only some."""
    length = max(old["frames"], new["frames"])
    for reason in sorted({each["reason"] for row in (old, new) for each in row["bad_intervals"]}):
        before, after = (
            spans.to_mask(
                [(each["start"], each["stop"]) for each in row["bad_intervals"] if each["reason"] == reason], length
            )
            for row in (old, new)
        )
        for word, rows in {"masked": after & ~before, "unmasked": before & ~after}.items():
            if pairs := spans.as_pairs(spans.runs(rows)):
                ranges = [f"{start}:{stop}" for start, stop in pairs[:_MOST_RANGES]]
                listed = ", ".join([*ranges, "..."] if len(pairs) > _MOST_RANGES else ranges)
                yield word, f"{counted(int(rows.sum()), 'row')} {word} for {reason} ({listed})"


def _shown(value: object) -> str:
    return "none" if value is None else repr(value)
