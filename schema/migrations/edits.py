"""Labels, label sheets and streams that earlier releases wrote, as the writer and the edits need them.

1.0.0 stored labels without a log and without times. Its labels count as older than any other edit, and cannot be
undone. 1.1.0 kept a log, but did not note which cells of a sheet it had imported.

Some differences need no code. A `seek` episode of 1.0.0 keeps its lossy tactile streams, and is skipped like any
unchanged episode. 1.1.0 noted no inputs for a derived column, so a shift never makes that column stale. It also left
the fields of removed episodes in the catalog, which every removal now writes again.
"""

import zlib
from collections.abc import Iterable
from operator import attrgetter

from msgspec.structs import astuple, replace

from epireel.schema.record import Edit, Labels, Record, Span

# Substitutes for the times that 1.0.0 did not keep, in this order. A mark's time is a CRC above them.
_INHERITED, _FROM_FLAG = 0, 1
UNTIMED = 2
"""The time of an edit whose real time is not known."""
_FIRST_REAL_TIME = 1 << 33

_TEXT_LABELS = ("task", "outcome")
_WRITERS_THAT_MISSED_LOSSES = ("epireel 1.0.0", "epireel 1.1.0")


def is_real_time(at: int) -> bool:
    return at >= _FIRST_REAL_TIME


def is_inherited(edit: Edit) -> bool:
    """Whether a copy got this label from its original. 1.0.0 stored it as one of the copy's own."""
    return edit.at == _INHERITED


def unlogged_edits(record: Record, next_time: int) -> list[Edit]:
    """The edits that explain where a record's labels differ from its log. `next_time` is later than all in the log."""
    stored = record.labels
    texts = {name: getattr(stored, name) for name in _TEXT_LABELS}
    at, edits = next_time, list[Edit]()
    if not stored.edits:
        at, flags, is_copy = UNTIMED, dict(stored.from_convert), stored.marks_from_convert is not None
        for name in _TEXT_LABELS:
            # A copy was labelled with its recording's own task and outcome, which no person set.
            if is_copy and name in flags and flags[name] == getattr(record, name):
                texts[name] = None if texts[name] == flags[name] else texts[name]
                del flags[name]
        flag_time = _INHERITED if is_copy else _FROM_FLAG
        edits += [Edit(flag_time, name, value=text, by_convert=True) for name, text in flags.items()]
        edits += map(_untimed_mark, stored.marks_from_convert or [])

    log, undone = _with_log(stored, edits), stored.undone
    logged = {edit.kind: edit.value for edit in log.edits if edit.kind in texts and edit.at not in undone}
    edits += [Edit(at, name, value=text) for name, text in texts.items() if text != logged.get(name)]
    marks, logged_marks = set(stored.marks), list(log.marks_in(None))
    if marks == {mark for _, mark in logged_marks}:
        return edits
    edits += [
        Edit(at, "unmark", mark.reason, rows=(mark.start, mark.stop), cancels=(edit.at,))
        for edit, mark in logged_marks
        if mark not in marks
    ]
    left = {mark for _, mark in _with_log(stored, edits).marks_in(None)}
    missing = [_untimed_mark(mark) for mark in stored.marks if mark not in left]
    return edits + ([replace(edit, at=at) for edit in missing] if stored.edits else missing)


def unlogged_unmarks(copy: Labels, original: Labels) -> list[Edit]:
    """The marks that the original has lost since it was copied, as edits.

    1.0.0 kept no trace of an unmark, but its copies list the marks that they received.
    """
    lost = [mark for mark in map(_untimed_mark, copy.marks_from_convert or []) if mark not in original.edits]
    return [Edit(UNTIMED, "unmark", mark.name, rows=mark.rows, cancels=(mark.at,)) for mark in lost]


def must_log_flag_again(own: Labels, last: Edit, text: str, earlier_flag: str) -> bool:
    """Whether a repeated --task or --outcome needs a new edit. `last` is the latest edit of that label after a merge.

    Between two labels of 1.0.0, the order is only a guess, and must not replace the value that the flag confirms.
    1.1.0 stored a flag's no-break spaces, so its text must be replaced by the normalized one.
    """
    lost_to_a_guess = not is_real_time(last.at) and getattr(own, last.kind) == text != last.value
    return lost_to_a_guess or (last.by_convert and earlier_flag != text)


def may_lack_receipts(as_exported: str) -> bool:
    """Whether a sheet's row may have been imported without a note in the log.

    1.1.0 left no such note. Its sheets, like those that people write themselves, name no revision in `as_exported`.
    """
    return ".r" not in as_exported


def may_be_source_of(as_exported: str, saved_at: int, edit_times: Iterable[int]) -> bool:
    """Whether one of these edits may come from importing this row, since the file was saved before the edit."""
    return may_lack_receipts(as_exported) and any(saved_at < at for at in edit_times)


def names_its_recording(as_exported: str) -> bool:
    """Sheets of 1.1.0 have only the digests of their values."""
    return ".o" in as_exported


def may_hide_lost_packets(record: Record) -> bool:
    """Whether its writer copied video without looking for lost packets, so that its findings may be incomplete."""
    return record.writer in _WRITERS_THAT_MISSED_LOSSES


def _with_log(labels: Labels, edits: list[Edit]) -> Labels:
    return replace(labels, edits=sorted(dict.fromkeys([*labels.edits, *edits]), key=attrgetter("at")))


def _untimed_mark(mark: Span) -> Edit:
    """It is the same edit in every store that has the mark."""
    at = UNTIMED + 1 + zlib.crc32(repr(astuple(mark)).encode())
    return Edit(at, "mark", mark.reason, rows=(mark.start, mark.stop))
