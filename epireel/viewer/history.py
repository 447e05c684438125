"""An episode's latest edit, which an undo would take back."""

from typing import NamedTuple

from epireel.common.text import printable
from epireel.converters.writing import edits
from epireel.readers.episode import Episode
from epireel.schema.record import Edit


class LastEdit(NamedTuple):
    at: str
    """As text, since a script's numbers cannot hold nanoseconds."""
    words: str


def last_edit(data: Episode) -> LastEdit | None:
    labels = edits.logged(data.record)
    if (at := edits.last_change(labels)) is None:
        return None
    totals = [pair for shift in labels.shifts if shift.at == at for pair in shift.totals.items()]
    parts = [_words(edit) for edit in labels.edits if edit.at == at and edit.kind not in edits.NOTES]
    parts += [f"{key} shifted to {frames:+d}" for key, frames in totals]
    return LastEdit(str(at), printable(", ".join(dict.fromkeys(parts))))


def _words(edit: Edit) -> str:
    rows = "rows {}:{}".format(*edit.rows) if edit.rows else ""
    sentences = {
        "mark": f"{rows} bad for {edit.name}",
        "unmark": f"{rows} no longer bad for {edit.name}",
        "span": f"{rows} without a text" if edit.value is None else f"{rows} named {edit.value}",
        "dismiss": f"{edit.name} dismissed in {rows}",
        "excluded": "excluded" if edit.value else "included",
        "column": f"the column {edit.name}",
    }
    return sentences.get(edit.kind, f"{edit.name or edit.kind} {'unset' if edit.value is None else edit.value}")
