"""The log of a user's edits, and the labels that follow from it. docs/format.md lists the kinds."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime
from operator import attrgetter
from typing import Any

from msgspec.structs import astuple, replace

from ...schema.record import CheckedRows, Edit, Labels, Record, Span

LABELLED = ("task", "outcome")
VALUED = (*LABELLED, "excluded", "field", "column")
OF_ROWS = ("mark", "unmark", "span", "column")

# 1.0.0 kept no times. These stand in for them, in this order, and marks are told apart by a CRC above them.
_COPIED, _FLAGGED, UNTIMED = 0, 1, 2
FIRST_TIME = 1 << 33


def next_time(labels: Labels, now: int) -> int:
    """`now`, unless this machine's clock is behind the one that made an earlier edit."""
    return max([now, *(each.at + 1 for each in labels.edits), *(each.at + 1 for each in labels.shifts)])


def undone(edits: Iterable[Edit]) -> set[int]:
    return {at for edit in edits if edit.kind == "undo" for at in edit.cancels}


def standing(labels: Labels) -> list[Edit]:
    gone = undone(labels.edits)
    return [edit for edit in labels.edits if edit.at not in gone and edit.kind != "undo"]


def latest(edits: Iterable[Edit]) -> dict[tuple[str, str | None], Edit]:
    """For each thing that has one value, the edit that gave it."""
    return {(edit.kind, edit.name): edit for edit in edits if edit.kind in VALUED}


def with_edits(labels: Labels, news: Iterable[Edit]) -> Labels:
    labels = replace(labels, edits=sorted(dict.fromkeys([*labels.edits, *news]), key=attrgetter("at")))
    edits, gone = standing(labels), undone(labels.edits)
    values: dict[str, dict[Any, Any]] = defaultdict(dict)
    for (kind, name), edit in latest(edits).items():
        values[kind] |= {} if edit.value is None else {name: edit.value}
    dismissed = [
        CheckedRows(edit.name, None if edit.value is None else str(edit.value), *edit.rows)
        for edit in edits
        if edit.kind == "dismiss" and edit.name and edit.rows
    ]
    return replace(
        labels,
        task=values["task"].get(None),
        outcome=values["outcome"].get(None),
        excluded=bool(values["excluded"].get(None)),
        fields=values["field"],
        columns=values["column"],
        marks=list(dict.fromkeys(mark for _, mark in marks_of(edits))),
        spans=[span for _, span in spans_of(edits)],
        dismissed=list(dict.fromkeys(dismissed)),
        shifts=[shift for shift in labels.shifts if shift.at not in gone],
    )


def marks_of(edits: list[Edit]) -> Iterator[tuple[Edit, Span]]:
    """What is left of each mark. An unmark cuts only those that it saw, so the same mark made elsewhere stays."""
    cuts = defaultdict(list)
    for edit in edits:
        for at in edit.cancels if edit.kind == "unmark" else ():
            cuts[at, edit.name].append(edit.rows or (0, 0))
    for edit in edits:
        if edit.kind == "mark" and edit.name and edit.rows:
            left = [Span(*edit.rows, edit.name)]
            for rows in cuts[edit.at, edit.name]:
                left = [part for mark in left for part in _outside(mark, *rows)]
            yield from ((edit, mark) for mark in left)


def spans_of(edits: list[Edit]) -> list[tuple[Edit, Span]]:
    """A row has one text, the latest."""
    spans: list[tuple[Edit, Span]] = []
    for edit in edits:
        if edit.kind == "span" and edit.rows:
            spans = [(earlier, part) for earlier, span in spans for part in _outside(span, *edit.rows)]
            spans += [] if edit.value is None else [(edit, Span(*edit.rows, str(edit.value)))]
    return sorted(spans, key=lambda each: each[1].start)


def _outside(span: Span, start: int, stop: int) -> list[Span]:
    if stop <= span.start or span.stop <= start:
        return [span]
    return [Span(first, last, span.reason) for first, last in ((span.start, start), (stop, span.stop)) if first < last]


def unmarking(labels: Labels, at: int, start: int, stop: int, reason: str | None) -> list[Edit]:
    times = defaultdict(set)
    for edit, mark in marks_of(standing(labels)):
        if reason in (None, mark.reason) and mark.start < stop and start < mark.stop:
            times[mark.reason].add(edit.at)
    return [Edit(at, "unmark", name, rows=(start, stop), cancels=tuple(sorted(of))) for name, of in times.items()]


def effect(labels: Labels) -> tuple[Any, ...]:
    """What a reader would notice."""
    of_rows = set(labels.marks), labels.spans, labels.columns, set(labels.dismissed), labels.checked
    fields = {name: (type(value), value) for name, value in labels.fields.items()}
    return labels.task, labels.outcome, labels.excluded, fields, labels.totals, *of_rows


def undoing(labels: Labels, since: int, now: int) -> Labels:
    """Take back all that was done from that time on."""
    times = sorted(at for at in _undoable(labels) if at >= since)
    return with_edits(labels, [Edit(next_time(labels, now), "undo", cancels=tuple(times))]) if times else labels


def last_change(labels: Labels) -> int | None:
    """The time of the latest edit whose undoing would be noticed."""
    times = sorted(_undoable(labels), reverse=True)
    return next((at for at in times if effect(undoing(labels, at, 0)) != effect(labels)), None)


def _undoable(labels: Labels) -> set[int]:
    times = {edit.at for edit in standing(labels) if edit.kind != "retimed"} | {shift.at for shift in labels.shifts}
    return {at for at in times if at >= FIRST_TIME}


def untimed_mark(mark: Span) -> Edit:
    """The same in every store that has the mark."""
    at = UNTIMED + 1 + zlib.crc32(repr(astuple(mark)).encode())
    return Edit(at, "mark", mark.reason, rows=(mark.start, mark.stop))


def logged(record: Record) -> Labels:
    """Its labels, with edits for whatever 1.0.0 set, which keeps no log."""
    stated = labels = record.labels
    at, is_copy = next_time(labels, UNTIMED), stated.marks_from_convert is not None
    if not stated.edits:
        at, given = UNTIMED, dict(stated.from_convert)
        for name in LABELLED:
            # A copy was labelled with its recording's own task and outcome, which nobody set.
            if is_copy and name in given and given[name] == getattr(record, name):
                stated = replace(stated, **{name: None}) if getattr(stated, name) == given[name] else stated
                del given[name]
        flags = [Edit(_COPIED if is_copy else _FLAGGED, name, value=given[name], by_convert=True) for name in given]
        labels = with_edits(labels, [*flags, *map(untimed_mark, stated.marks_from_convert or [])])
    else:
        labels = with_edits(labels, [])
    news = [Edit(at, name, value=text) for name in LABELLED if (text := getattr(stated, name)) != getattr(labels, name)]
    if not news and set(labels.marks) == set(stated.marks):
        return labels
    news += [
        Edit(at, "unmark", mark.reason, rows=(mark.start, mark.stop), cancels=(edit.at,))
        for edit, mark in marks_of(standing(labels))
        if mark not in stated.marks
    ]
    labels = with_edits(labels, news)
    lacking = [untimed_mark(mark) for mark in stated.marks if mark not in labels.marks]
    return with_edits(labels, [replace(edit, at=at) for edit in lacking] if stated.edits else lacking)


def told(edit: Edit) -> str:
    """Its value and its time, for a person."""
    value = "none" if edit.value is None else "a version" if edit.kind == "column" else repr(edit.value)
    return value if edit.at < FIRST_TIME else f"{value} ({_when(edit.at)})"


def told_since(labels: Labels, since: int) -> Iterator[str]:
    for edit in [*standing(labels), *shifts_as_edits(labels)]:
        if edit.at >= since and edit.kind != "retimed":
            what = " ".join(filter(None, [edit.kind, edit.name, edit.rows and "{}:{}".format(*edit.rows)]))
            yield f"{what} ({_when(edit.at)})" if edit.kind in ("mark", "unmark") else f"{what} {told(edit)}"


def shifts_as_edits(labels: Labels) -> list[Edit]:
    return [Edit(shift.at, "shift", key, total) for shift in labels.shifts for key, total in shift.totals.items()]


def _when(at: int) -> str:
    return f"{datetime.fromtimestamp(at / 1e9):%Y-%m-%d %H:%M:%S}"
