"""The log of a user's edits, and the labels that follow from it. docs/format.md lists the kinds."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from operator import attrgetter
from typing import Any

from msgspec.structs import astuple, replace

from epireel.common.text import plain_text
from epireel.converters.writing.revisions import Versions
from epireel.schema.record import CheckedRows, Edit, Labels, Record, Span, outside

# MERGED from edits.py: The log of a user's edits, and the labels that follow from it. docs/format.md lists the kinds.


LABELLED = ("task", "outcome")
VALUED = (*LABELLED, "excluded", "field", "column")
OF_ROWS = ("mark", "unmark", "span", "column")
NOTES = ("retimed", "seen", "input", "imported")
"""What the log notes about edits. No person made these."""

# 1.0.0 kept no times. These stand in for them, in this order, and marks are told apart by a CRC above them.
_COPIED, _FLAGGED, UNTIMED = 0, 1, 2
FIRST_TIME = 1 << 33


def next_time(labels: Labels, now: int) -> int:
    """`now`, unless this machine's clock is behind the one that made an earlier edit."""
    return max([now, *(each.at + 1 for each in labels.edits), *(each.at + 1 for each in labels.shifts)])


def standing(labels: Labels) -> list[Edit]:
    gone = labels.undone
    return [edit for edit in labels.edits if edit.at not in gone and edit.kind != "undo"]


def latest(edits: Iterable[Edit]) -> dict[tuple[str, str | None], Edit]:
    """For each thing that has one value, the edit that gave it."""
    return {(edit.kind, edit.name): edit for edit in edits if edit.kind in VALUED}


def with_edits(labels: Labels, news: Iterable[Edit]) -> Labels:
    labels = replace(labels, edits=sorted(dict.fromkeys([*labels.edits, *news]), key=attrgetter("at")))
    edits, gone = standing(labels), labels.undone
    labels = replace(labels, shifts=[shift for shift in labels.shifts if shift.at not in gone])
    stale = stale_columns(labels)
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
        columns={name: digest for name, digest in values["column"].items() if name not in stale},
        marks=list(dict.fromkeys(mark for _, mark in labels.marks_in(None))),
        spans=[span for _, span in spans_of(edits)],
        dismissed=list(dict.fromkeys(dismissed)),
    )


def columns_of(labels: Labels) -> dict[str, Edit]:
    """Each derived column, whether it is stale or not."""
    newest = latest(standing(labels))
    return {name: edit for (kind, name), edit in newest.items() if kind == "column" and name and edit.value}


def inputs_of(labels: Labels, column: Edit) -> set[str]:
    """The keys that it was computed from, and that a shift can move. 1.1.0 noted none."""
    own = (edit for edit in labels.edits if (edit.at, edit.kind, edit.name) == (column.at, "input", column.name))
    return {str(edit.value) for edit in own}


def stale_columns(labels: Labels) -> set[str]:
    """Those that were computed from a key which is now shifted otherwise."""
    seen, totals = labels.totals_seen() if labels.shifted_keys else {}, labels.totals
    return {
        name
        for name, edit in columns_of(labels).items()
        if seen and any(seen[edit.at].get(key) != totals.get(key) for key in inputs_of(labels, edit))
    }


def spans_of(edits: list[Edit]) -> list[tuple[Edit, Span]]:
    """A row has one text, the latest."""
    spans: list[tuple[Edit, Span]] = []
    for edit in edits:
        if edit.kind == "span" and edit.rows:
            spans = [(earlier, part) for earlier, span in spans for part in outside(span, *edit.rows)]
            spans += [] if edit.value is None else [(edit, Span(*edit.rows, str(edit.value)))]
    return sorted(spans, key=lambda each: each[1].start)


def unmarking(record: Record, at: int, start: int, stop: int, reason: str | None) -> list[Edit]:
    """It frees what these rows show now. A mark that is then left on no row goes whole, with what no row shows."""
    labels = record.labels
    shown, seen = list(labels.shown_marks(record.frames)), labels.totals_seen()
    staying = {edit for edit, mark in shown if mark.start < start or stop < mark.stop}
    times = defaultdict(set)
    for edit, mark in shown:
        if reason in (None, plain_text(mark.reason)) and mark.start < stop and start < mark.stop:
            cut = Edit(at, "unmark", mark.reason, rows=(start, stop))
            if seen[edit.at] != labels.totals:
                cut = replace(cut, value="shown") if edit in staying else replace(cut, rows=edit.rows)
            times[cut].add(edit.at)
    return [replace(cut, cancels=tuple(sorted(of))) for cut, of in times.items()]


def effect(labels: Labels) -> tuple[Any, ...]:
    """What a reader would notice, now or after a shift."""
    marks = set(labels.marks)
    in_keys = {key: own for key in labels.shifted_keys if (own := {mark for _, mark in labels.marks_in(key)}) != marks}
    columns = {name: edit.value for name, edit in columns_of(labels).items()}
    of_rows = marks, in_keys, labels.spans, labels.columns, columns, set(labels.dismissed), labels.checked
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
    times = {edit.at for edit in standing(labels) if edit.kind not in NOTES} | {shift.at for shift in labels.shifts}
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
        for edit, mark in labels.marks_in(None)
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
        if edit.at >= since and edit.kind not in NOTES:
            what = " ".join(filter(None, [edit.kind, edit.name, edit.rows and "{}:{}".format(*edit.rows)]))
            yield f"{what} ({_when(edit.at)})" if edit.kind in ("mark", "unmark") else f"{what} {told(edit)}"


def shifts_as_edits(labels: Labels) -> list[Edit]:
    return [Edit(shift.at, "shift", key, total) for shift in labels.shifts for key, total in shift.totals.items()]


def _when(at: int) -> str:
    return f"{datetime.fromtimestamp(at / 1e9):%Y-%m-%d %H:%M:%S}"


# MERGED from merging.py: What a convert brings to an episode's labels: another store's edits, and its own flags. The
# later edit wins.


@dataclass(frozen=True)
class Brought:
    now: int
    flags: Mapping[str, str]
    """The task and the outcome that the run was given."""
    labels: Labels | None = None
    """Those of the episode in the store that is SRC."""
    versions: Versions = field(default_factory=dict)
    is_from_parent: bool = True
    """SRC is what the episode was copied from, and not a copy of it."""


def merged(own: Labels, brought: Brought) -> tuple[Labels, list[str]]:
    """Also gives the conflicts, as sentences."""
    labels, conflicts = own, []
    if (theirs := brought.labels) is not None:
        labels = _joined(own, theirs, brought.is_from_parent)
        labels = _less_forgotten_marks(labels, theirs) if brought.is_from_parent else labels
        conflicts = [*_conflicts(own, theirs, labels), *_under_other_shifts(own, theirs, labels)]
    for name, text in brought.flags.items():
        last = latest(standing(labels)).get((name, None))
        is_unsure = last and last.at < FIRST_TIME and getattr(own, name) == text != last.value
        # Running the same command again does not undo a label set since.
        given = labels.from_convert.get(name, "")
        is_respelt = given != text and last and last.by_convert  # 1.1.0 kept a no-break space
        if text == plain_text(given) and not is_unsure and not is_respelt:
            continue
        if last and not last.by_convert and last.value not in (None, text):
            conflicts.append(f"its {name} was labelled {told(last)}, and is now {text!r}, as this run says.")
        edit = Edit(next_time(labels, brought.now), name, value=text, by_convert=True)
        labels = with_edits(replace(labels, from_convert=labels.from_convert | {name: text}), [edit])
    return labels, conflicts


def _joined(own: Labels, theirs: Labels, is_from_parent: bool) -> Labels:
    shifts = sorted([*own.shifts, *(each for each in theirs.shifts if each not in own.shifts)], key=attrgetter("at"))
    checked = max(filter(None, [own.checked, theirs.checked]), key=attrgetter("at"), default=None)
    checked = checked if is_from_parent else own.checked or checked  # a copy may have poorer pictures
    known = set(own.edits)
    # Theirs go first, so that of two edits of one time this store keeps its own.
    log = [*(edit for edit in theirs.edits if edit not in known), *own.edits]
    both = with_edits(replace(own, shifts=shifts, checked=checked, edits=log), [])
    both = with_edits(both, _shifts_seen(own, theirs, both))
    withdrawn = _withdrawn_values(both) - known
    return replace(both, edits=[edit for edit in both.edits if edit not in withdrawn])


def _shifts_seen(own: Labels, theirs: Labels, both: Labels) -> Iterator[Edit]:
    """Notes for the edits of rows that were made under other shifts than the joined log has at their time."""
    # Shifts go wherever edits go, so of two stores that have an edit, the one with fewer is nearer to its maker.
    nearer, other = sorted([own, theirs], key=lambda labels: len(labels.shifts))
    seen, now = other.totals_seen() | nearer.totals_seen(), both.totals_seen()
    noted = {edit.at for edit in both.edits if edit.kind == "seen"}
    for at in sorted({edit.at for edit in standing(both) if edit.kind in OF_ROWS} - noted):
        if seen[at] != now[at]:
            yield from [Edit(at, "seen", *total) for total in sorted(seen[at].items())] or [Edit(at, "seen")]


def _withdrawn_values(labels: Labels) -> set[Edit]:
    """A field's value that was unset or undone may be private, so it goes into no other store."""
    unset = {edit.name: edit.at for edit in standing(labels) if edit.kind == "field" and edit.value is None}
    gone = labels.undone
    values = (edit for edit in labels.edits if edit.kind == "field" and edit.value is not None)
    return {edit for edit in values if edit.at in gone or edit.at < unset.get(edit.name, 0)}


def _less_forgotten_marks(labels: Labels, theirs: Labels) -> Labels:
    """1.0.0 leaves no trace of an unmark, but its copies list the marks that they were given."""
    gone = [mark for mark in map(untimed_mark, labels.marks_from_convert or []) if mark not in theirs.edits]
    cuts = [Edit(UNTIMED, "unmark", mark.name, rows=mark.rows, cancels=(mark.at,)) for mark in gone]
    return with_edits(replace(labels, marks_from_convert=None), cuts)


def _conflicts(own: Labels, theirs: Labels, both: Labels) -> Iterator[str]:
    """Where each store has an edit that the other had not seen, and the two disagree."""
    gone = both.undone
    here, there = (
        [edit for edit in _deciding(one) if edit not in seen and edit.at not in gone]
        for one, other in ((own, theirs), (theirs, own))
        for seen in [{*other.edits, *shifts_as_edits(other)}]
    )
    for ours in here:
        for other in there:
            rows = ours.rows and other.rows and (max(ours.rows[0], other.rows[0]), min(ours.rows[1], other.rows[1]))
            is_same_thing = (ours.kind, ours.name) == (other.kind, other.name) and (not rows or rows[0] < rows[1])
            # 1.0.0's copies hold their source's label as one of their own.
            if is_same_thing and ours.value != other.value and other.at > 0:
                what = " ".join(filter(None, [ours.kind, ours.name, rows and "{}:{}".format(*rows)]))
                stands = "SRC's is later, and stands" if other.at > ours.at else "This store's stands"
                yield f"conflict over {what}: {told(ours)} here, and {told(other)} in SRC. {stands}."


def _under_other_shifts(own: Labels, theirs: Labels, both: Labels) -> Iterator[str]:
    for one, other, where in ((own, theirs, "here"), (theirs, own, "in SRC")):
        unseen = set(standing(one)) - set(other.edits)
        if one.totals != both.totals and any(edit.kind in OF_ROWS for edit in unseen):
            yield (
                f"marks, spans or derived columns were made {where} under another shift. They stay on their rows, and "
                "marked frames stay bad."
            )


def _deciding(labels: Labels) -> list[Edit]:
    current = standing(labels)
    shifts = {edit.name: edit for edit in shifts_as_edits(labels)}
    texts = {edit for edit, _ in spans_of(current)}
    spans = [edit for edit in current if edit.kind == "span" and (edit.value is None or edit in texts)]
    return [*latest(current).values(), *shifts.values(), *spans]
