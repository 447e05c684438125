"""An episode's log of edits: the labels that follow from it, and how the logs of two stores merge.

The edits of one call share one time. docs/reference/format.md lists their kinds. Nothing here reads or writes a file.

A merge is the union of two logs, whichever store is the copy:

- Where a label has one value, the later edit wins, by the clocks of the machines that made them. If neither store had
  seen the other's edit, the user is told. The earlier edit stays in the log.
- Marks add up. An unmark cuts only the marks that its author saw.
- A label is about what was shown when it was made, so the merge notes which shifts its author saw.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from operator import attrgetter
from typing import Any

from msgspec.structs import replace

from epireel.common.text import plain_text
from epireel.schema import spans
from epireel.schema.findings import Findings
from epireel.schema.migrations import edits as migrations
from epireel.schema.record import CheckedRows, Edit, Labels, Record, Span, outside
from epireel.schema.storage import Storage

TEXT_LABELS = ("task", "outcome")
ROW_KINDS = ("mark", "unmark", "span", "column")
"""Edits that are about certain rows."""
NOTE_KINDS = ("retimed", "seen", "input", "imported")
"""What the log notes about other edits. No person made these."""
ABOUT_ROWS = (*ROW_KINDS, "dismiss", "retimed", "seen", "input")
"""All edits that a mapping must move to its rows, or drop."""
_SINGLE_VALUE_KINDS = (*TEXT_LABELS, "excluded", "field", "column")

ColumnFiles = Mapping[str, tuple[Storage, str] | bytes]
"""The files with the values of derived columns, or their bytes, by digest. Earlier values are kept, for an undo."""


def labels_of(record: Record) -> Labels:
    """The record's labels, with a log that explains all of them. Every change starts from these."""
    labels = record.labels
    return with_edits(labels, migrations.unlogged_edits(record, next_time(labels, migrations.UNTIMED)))


def with_edits(labels: Labels, new_edits: Iterable[Edit]) -> Labels:
    """Add edits to the log, and compute all labels from it again."""
    labels = replace(labels, edits=sorted(dict.fromkeys([*labels.edits, *new_edits]), key=attrgetter("at")))
    edits, undone = active_edits(labels), labels.undone
    labels = replace(labels, shifts=[shift for shift in labels.shifts if shift.at not in undone])
    stale = stale_columns(labels)
    values: dict[str, dict[Any, Any]] = defaultdict(dict)
    for (kind, name), edit in latest(edits).items():
        if edit.value is not None:
            values[kind][name] = edit.value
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
        columns={name: digest for name, digest in values["column"].items() if name not in stale},
        marks=list(dict.fromkeys(mark for _, mark in labels.marks_in(None))),
        spans=[span for _, span in spans_of(edits)],
        dismissed=list(dict.fromkeys(dismissed)),
    )


def next_time(labels: Labels, now: int) -> int:
    """`now`, unless this machine's clock is behind the one that made an earlier edit."""
    return max([now, *(edit.at + 1 for edit in labels.edits), *(shift.at + 1 for shift in labels.shifts)])


def active_edits(labels: Labels) -> list[Edit]:
    """Those that were not undone."""
    undone = labels.undone
    return [edit for edit in labels.edits if edit.at not in undone and edit.kind != "undo"]


def latest(edits: Iterable[Edit]) -> dict[tuple[str, str | None], Edit]:
    """For each label that has a single value, by kind and name, the last edit of it."""
    return {(edit.kind, edit.name): edit for edit in edits if edit.kind in _SINGLE_VALUE_KINDS}


def spans_of(edits: list[Edit]) -> list[tuple[Edit, Span]]:
    """What is left of each span. A row has one text, the latest."""
    shown: list[tuple[Edit, Span]] = []
    for edit in edits:
        if edit.kind == "span" and edit.rows:
            start, stop = edit.rows
            first = bisect_right(shown, start, key=lambda each: each[1].stop)
            last = bisect_left(shown, stop, key=lambda each: each[1].start)
            left = [(earlier, part) for earlier, span in shown[first:last] for part in outside(span, start, stop)]
            new = [] if edit.value is None else [(edit, Span(start, stop, str(edit.value)))]
            shown[first:last] = sorted(left + new, key=lambda each: each[1].start)
    return shown


def columns_of(labels: Labels) -> dict[str, Edit]:
    """The edit that set each derived column, including the stale columns."""
    newest = latest(active_edits(labels))
    return {name: edit for (kind, name), edit in newest.items() if kind == "column" and name and edit.value}


def inputs_of(labels: Labels, column: Edit) -> set[str]:
    """The keys that a derived column was computed from, and that a shift can move."""
    notes = (edit for edit in labels.edits if (edit.at, edit.kind, edit.name) == (column.at, "input", column.name))
    return {str(edit.value) for edit in notes}


def stale_columns(labels: Labels) -> set[str]:
    """The derived columns that were computed from a key which now has another shift."""
    if not labels.shifted_keys:
        return set()
    seen, totals = labels.totals_seen(), labels.totals
    return {
        name
        for name, edit in columns_of(labels).items()
        if any(seen[edit.at].get(key) != totals.get(key) for key in inputs_of(labels, edit))
    }


def shifts_as_edits(labels: Labels) -> list[Edit]:
    return [Edit(shift.at, "shift", key, total) for shift in labels.shifts for key, total in shift.totals.items()]


def effect(labels: Labels) -> tuple[Any, ...]:
    """Equal for two sets of labels if no reader could tell them apart, now or after a shift."""
    marks = set(labels.marks)
    by_key = {key: own for key in labels.shifted_keys if (own := {mark for _, mark in labels.marks_in(key)}) != marks}
    columns = {name: edit.value for name, edit in columns_of(labels).items()}
    of_rows = marks, by_key, labels.spans, labels.columns, columns, set(labels.dismissed), labels.checked
    fields = {name: (type(value), value) for name, value in labels.fields.items()}
    return labels.task, labels.outcome, labels.excluded, fields, labels.totals, *of_rows


def describe_target(edit: Edit) -> str:
    """What the edit is about, such as "outcome" or "mark blur 3:9"."""
    return " ".join(filter(None, [edit.kind, edit.name, edit.rows and "{}:{}".format(*edit.rows)]))


def describe_value(edit: Edit) -> str:
    """Its value and its time, for a message."""
    parts = []
    if edit.kind not in ("mark", "unmark"):
        parts.append("none" if edit.value is None else "values" if edit.kind == "column" else repr(edit.value))
    if migrations.is_real_time(edit.at):
        parts.append(f"({datetime.fromtimestamp(edit.at / 1e9):%Y-%m-%d %H:%M:%S})")
    return " ".join(parts)


@dataclass(frozen=True)
class IncomingLabels:
    """What a conversion adds to an episode's labels."""

    now: int
    flags: Mapping[str, str]
    """The task and the outcome that the run was given."""
    labels: Labels | None = None
    """Those of the episode in SRC, if that is a store."""
    column_files: ColumnFiles = field(default_factory=dict)
    is_from_parent: bool = True
    """The episode was copied from SRC, and not SRC from the episode."""
    replaces: frozenset[int] = frozenset()
    """Under a mapping, the times of SRC's edits. What an earlier run made of them gives way to `labels`."""
    findings: Findings | None = None
    """What the checks have found in SRC's episode, under its id there."""


def times_of(labels: Labels) -> frozenset[int]:
    """Those of its edits, its shifts and the checks' marks."""
    return frozenset(each.at for each in (*labels.edits, *labels.shifts, labels.checked) if each)


def without_replaced(own: Labels, times: frozenset[int]) -> Labels:
    if not times:
        return own
    edits = [edit for edit in own.edits if edit.at not in times or edit.kind not in ABOUT_ROWS]
    shifts = [shift for shift in own.shifts if shift.at not in times]
    checked = None if own.checked and own.checked.at in times else own.checked
    return with_edits(replace(own, edits=[], shifts=shifts, checked=checked), edits)


def merge(own: Labels, incoming: IncomingLabels) -> tuple[Labels, list[str]]:
    """The merged labels, and a sentence for each conflict."""
    labels = own = without_replaced(own, incoming.replaces)
    conflicts = []
    if (theirs := incoming.labels) is not None:
        labels = _union(own, theirs, incoming.is_from_parent)
        if incoming.is_from_parent:
            labels = with_edits(replace(labels, marks_from_convert=None), migrations.unlogged_unmarks(labels, theirs))
        conflicts = [*_value_conflicts(own, theirs, labels), *_shift_conflicts(own, theirs, labels)]
    for name, text in incoming.flags.items():
        last, earlier_flag = latest(active_edits(labels)).get((name, None)), labels.from_convert.get(name, "")
        # A repeated flag is no edit, so that a daily run of the same command does not replace a label set since.
        is_repeat = text == plain_text(earlier_flag)
        if is_repeat and not (last and migrations.must_log_flag_again(own, last, text, earlier_flag)):
            continue
        if last and not last.by_convert and last.value not in (None, text):
            conflicts.append(f"its {name} was labelled {describe_value(last)}. This run has changed it to {text!r}.")
        edit = Edit(next_time(labels, incoming.now), name, value=text, by_convert=True)
        labels = with_edits(replace(labels, from_convert=labels.from_convert | {name: text}), [edit])
    return labels, conflicts


def _union(own: Labels, theirs: Labels, is_from_parent: bool) -> Labels:
    shifts = sorted([*own.shifts, *(each for each in theirs.shifts if each not in own.shifts)], key=attrgetter("at"))
    checked = max(filter(None, [own.checked, theirs.checked]), key=attrgetter("at"), default=None)
    if not is_from_parent:  # a copy may have worse pictures, so its checks count only where this store has none
        checked = own.checked or checked
    known = set(own.edits)
    # Theirs go first, so that this store's edit wins where two have the same time.
    log = [*(edit for edit in theirs.edits if edit not in known), *own.edits]
    both = with_edits(replace(own, shifts=shifts, checked=checked, edits=log), [])
    both = with_edits(both, _notes_on_shifts_seen(own, theirs, both))
    withdrawn = _withdrawn_values(both) - known
    return replace(both, edits=[edit for edit in both.edits if edit not in withdrawn])


def _notes_on_shifts_seen(own: Labels, theirs: Labels, both: Labels) -> Iterator[Edit]:
    """For edits of rows whose author saw other shifts than the merged log has at that time."""
    # Shifts travel with edits. So of two stores that have an edit, the one with fewer shifts is nearer to its author.
    nearer, other = sorted([own, theirs], key=lambda labels: len(labels.shifts))
    seen, merged = other.totals_seen() | nearer.totals_seen(), both.totals_seen()
    noted = {edit.at for edit in both.edits if edit.kind == "seen"}
    for at in sorted({edit.at for edit in active_edits(both) if edit.kind in ROW_KINDS} - noted):
        if seen[at] != merged[at]:
            yield from [Edit(at, "seen", *total) for total in sorted(seen[at].items())] or [Edit(at, "seen")]


def _withdrawn_values(labels: Labels) -> set[Edit]:
    """A field's value that was unset or undone may be private, so it is not copied to another store."""
    unset = {edit.name: edit.at for edit in active_edits(labels) if edit.kind == "field" and edit.value is None}
    undone = labels.undone
    values = (edit for edit in labels.edits if edit.kind == "field" and edit.value is not None)
    return {edit for edit in values if edit.at in undone or edit.at < unset.get(edit.name, 0)}


def _value_conflicts(own: Labels, theirs: Labels, both: Labels) -> Iterator[str]:
    """Where each store has an edit that the other had not seen, and the two disagree."""
    only_there = [edit for edit in _values_unseen_by(own, theirs, both) if not migrations.is_inherited(edit)]
    starts, stops = spans.as_spans([edit.rows or (-1, 0) for edit in only_there]).T
    for here in _values_unseen_by(theirs, own, both):
        start, stop = here.rows or (-1, 0)  # so that those without rows meet each other
        for there in (only_there[number] for number in ((starts < stop) & (start < stops)).nonzero()[0]):
            rows = here.rows and there.rows and (max(here.rows[0], there.rows[0]), min(here.rows[1], there.rows[1]))
            is_same_label = (here.kind, here.name) == (there.kind, there.name) and (not rows or rows[0] < rows[1])
            if is_same_label and here.value != there.value:
                kept = "the newer label from SRC" if there.at > here.at else "this store's label"
                yield (
                    f"conflict over {describe_target(replace(here, rows=rows))}: {describe_value(here)} here, and "
                    f"{describe_value(there)} in SRC. Kept {kept}."
                )


def _values_unseen_by(other: Labels, labels: Labels, both: Labels) -> list[Edit]:
    """The edits that decide a value, a shift or a row's text in `labels`, and that are new to `other`."""
    edits, seen, undone = active_edits(labels), {*other.edits, *shifts_as_edits(other)}, both.undone
    shifts = {edit.name: edit for edit in shifts_as_edits(labels)}
    shown = {edit for edit, _ in spans_of(edits)}
    texts = [edit for edit in edits if edit.kind == "span" and (edit.value is None or edit in shown)]
    deciding = [*latest(edits).values(), *shifts.values(), *texts]
    return [edit for edit in deciding if edit not in seen and edit.at not in undone]


def _shift_conflicts(own: Labels, theirs: Labels, both: Labels) -> Iterator[str]:
    for one, other, where in ((own, theirs, "here"), (theirs, own, "in SRC")):
        unseen = set(active_edits(one)) - set(other.edits)
        if one.totals != both.totals and any(edit.kind in ROW_KINDS for edit in unseen):
            yield (
                f"marks, spans or derived columns were made {where} with a different shift. They stay on their rows, "
                "and the marked frames stay bad."
            )
