"""What a convert brings to an episode's labels: another store's edits, and its own flags. The later edit wins."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from operator import attrgetter

from msgspec.structs import replace

from epireel.common.text import plain_text
from epireel.converters.writing import edits
from epireel.converters.writing.labelled_files import Versions
from epireel.schema.record import Edit, Labels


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
        last = edits.latest(edits.standing(labels)).get((name, None))
        is_unsure = last and last.at < edits.FIRST_TIME and getattr(own, name) == text != last.value
        # Running the same command again does not undo a label set since.
        given = labels.from_convert.get(name, "")
        is_respelt = given != text and last and last.by_convert  # 1.1.0 kept a no-break space
        if text == plain_text(given) and not is_unsure and not is_respelt:
            continue
        if last and not last.by_convert and last.value not in (None, text):
            conflicts.append(f"its {name} was labelled {edits.told(last)}, and is now {text!r}, as this run says.")
        edit = Edit(edits.next_time(labels, brought.now), name, value=text, by_convert=True)
        labels = edits.with_edits(replace(labels, from_convert=labels.from_convert | {name: text}), [edit])
    return labels, conflicts


def _joined(own: Labels, theirs: Labels, is_from_parent: bool) -> Labels:
    shifts = sorted([*own.shifts, *(each for each in theirs.shifts if each not in own.shifts)], key=attrgetter("at"))
    checked = max(filter(None, [own.checked, theirs.checked]), key=attrgetter("at"), default=None)
    checked = checked if is_from_parent else own.checked or checked  # a copy may have poorer pictures
    known = set(own.edits)
    # Theirs go first, so that of two edits of one time this store keeps its own.
    log = [*(edit for edit in theirs.edits if edit not in known), *own.edits]
    both = edits.with_edits(replace(own, shifts=shifts, checked=checked, edits=log), [])
    both = edits.with_edits(both, _shifts_seen(own, theirs, both))
    withdrawn = _withdrawn_values(both) - known
    return replace(both, edits=[edit for edit in both.edits if edit not in withdrawn])


def _shifts_seen(own: Labels, theirs: Labels, both: Labels) -> Iterator[Edit]:
    """Notes for the edits of rows that were made under other shifts than the joined log has at their time."""
    # Shifts go wherever edits go, so of two stores that have an edit, the one with fewer is nearer to its maker.
    nearer, other = sorted([own, theirs], key=lambda labels: len(labels.shifts))
    seen, now = other.totals_seen() | nearer.totals_seen(), both.totals_seen()
    noted = {edit.at for edit in both.edits if edit.kind == "seen"}
    for at in sorted({edit.at for edit in edits.standing(both) if edit.kind in edits.OF_ROWS} - noted):
        if seen[at] != now[at]:
            yield from [Edit(at, "seen", *total) for total in sorted(seen[at].items())] or [Edit(at, "seen")]


def _withdrawn_values(labels: Labels) -> set[Edit]:
    """A field's value that was unset or undone may be private, so it goes into no other store."""
    unset = {edit.name: edit.at for edit in edits.standing(labels) if edit.kind == "field" and edit.value is None}
    gone = labels.undone
    values = (edit for edit in labels.edits if edit.kind == "field" and edit.value is not None)
    return {edit for edit in values if edit.at in gone or edit.at < unset.get(edit.name, 0)}


def _less_forgotten_marks(labels: Labels, theirs: Labels) -> Labels:
    """1.0.0 leaves no trace of an unmark, but its copies list the marks that they were given."""
    gone = [mark for mark in map(edits.untimed_mark, labels.marks_from_convert or []) if mark not in theirs.edits]
    cuts = [Edit(edits.UNTIMED, "unmark", mark.name, rows=mark.rows, cancels=(mark.at,)) for mark in gone]
    return edits.with_edits(replace(labels, marks_from_convert=None), cuts)


def _conflicts(own: Labels, theirs: Labels, both: Labels) -> Iterator[str]:
    """Where each store has an edit that the other had not seen, and the two disagree."""
    gone = both.undone
    here, there = (
        [edit for edit in _deciding(one) if edit not in seen and edit.at not in gone]
        for one, other in ((own, theirs), (theirs, own))
        for seen in [{*other.edits, *edits.shifts_as_edits(other)}]
    )
    for ours in here:
        for other in there:
            rows = ours.rows and other.rows and (max(ours.rows[0], other.rows[0]), min(ours.rows[1], other.rows[1]))
            is_same_thing = (ours.kind, ours.name) == (other.kind, other.name) and (not rows or rows[0] < rows[1])
            # 1.0.0's copies hold their source's label as one of their own.
            if is_same_thing and ours.value != other.value and other.at > 0:
                what = " ".join(filter(None, [ours.kind, ours.name, rows and "{}:{}".format(*rows)]))
                stands = "SRC's is later, and stands" if other.at > ours.at else "This store's stands"
                yield f"conflict over {what}: {edits.told(ours)} here, and {edits.told(other)} in SRC. {stands}."


def _under_other_shifts(own: Labels, theirs: Labels, both: Labels) -> Iterator[str]:
    for one, other, where in ((own, theirs, "here"), (theirs, own, "in SRC")):
        unseen = set(edits.standing(one)) - set(other.edits)
        if one.totals != both.totals and any(edit.kind in edits.OF_ROWS for edit in unseen):
            yield (
                f"marks, spans or derived columns were made {where} under another shift. They stay on their rows, and "
                "marked frames stay bad."
            )


def _deciding(labels: Labels) -> list[Edit]:
    standing = edits.standing(labels)
    shifts = {edit.name: edit for edit in edits.shifts_as_edits(labels)}
    texts = {edit for edit, _ in edits.spans_of(standing)}
    spans = [edit for edit in standing if edit.kind == "span" and (edit.value is None or edit in texts)]
    return [*edits.latest(standing).values(), *shifts.values(), *spans]
