"""The edits that a page can request. Each is one call of `epireel.label` or `epireel.shift`, made at once.

A request says what its page showed, so two tabs keep each other's edits. If both set the same thing, the later edit
wins, and its page says what it replaced. Rows and shifts are refused if the episode was shifted in the meantime.
"""

import threading
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from msgspec import Struct

from epireel.common.text import printable
from epireel.converters.writing import edit_log
from epireel.edits.labels import label
from epireel.edits.request import parse_value
from epireel.edits.shifts import shift
from epireel.pages.viewer.live_store import ConflictError, LiveStore
from epireel.pages.viewer.undoing import Saved, own_call
from epireel.readers.episode import Episode
from epireel.schema import history
from epireel.schema.catalog import as_text
from epireel.schema.errors import EpireelError, UsageError
from epireel.schema.history import Kind
from epireel.schema.record import Edit, Value

Rows = tuple[int, int]
Field = tuple[str, str | None]
"""A name, and a value as typed after `--set NAME=`. None removes the field."""


class Seen(Struct, frozen=True):
    """What the page showed of its episode."""

    record: str
    arrays: str
    outcome: str | None

    @classmethod
    def of(cls, episode: Episode) -> "Seen":
        return cls(episode.row["record"], episode.row["arrays"], episode.row["outcome"])


class Label(Struct, frozen=True, tag="label", forbid_unknown_fields=True):
    """Arguments of `epireel.label`. None of these names a file, or another episode."""

    seen: Seen
    outcome: str | None = None
    task: str | None = None
    field: Field | None = None
    exclude: bool | None = None
    bad: Rows | None = None
    reason: str | None = None
    unmark: Rows | None = None
    span: Rows | None = None
    text: str | None = None
    unspan: Rows | None = None
    dismiss: list[str] = []


class Shift(Struct, frozen=True, tag="shift", forbid_unknown_fields=True):
    seen: Seen
    streams: list[str]
    frames: int


Request = Label | Shift


def save(store: LiveStore, page: str, request: Request) -> Saved:
    """Call it for one edit at a time. It waits for the store's lock."""
    storage = store.last.selection.storage
    if isinstance(request, Shift):
        # It depends on the episode's state, so a running convert must end before that is read.
        with storage.lock(lambda: None):
            pass
    episode, last = store.current(force=True).episode(page), history.last_number(storage)
    with _warnings_of_this_thread() as remarks:
        if isinstance(request, Shift):
            kind, has_changed = Kind.SHIFT, _shift(episode, request, remarks)
        else:
            kind, has_changed = Kind.LABEL, _label(episode, request, remarks)
    with suppress(EpireelError):  # it is saved, whatever fails now
        episode = store.current(force=True).episode(page)
        if has_changed and (call := own_call(storage, last, kind, [episode.id])):
            return Saved(_edits_at(episode, call.at), remarks, call.number)
    return Saved("the edit" if has_changed else None, remarks, None)


def fields_asked(field: Field | None, names: Collection[str]) -> dict[str, Value | None]:
    """`names` are the fields that can be removed. `label` would also delete a derived column."""
    if field is None:
        return {}
    name, text = field
    if text is None and name not in names:
        raise UsageError(f"There is no field {name!r} to remove.")
    return {name: None if text is None else parse_value(text)}


def _edits_at(episode: Episode, at: int) -> str:
    labels = edit_log.labels_of(episode.record)
    totals = [pair for shift in labels.shifts if shift.at == at for pair in shift.totals.items()]
    parts = [_describe(edit) for edit in labels.edits if edit.at == at and edit.kind not in edit_log.NOTE_KINDS]
    parts += [f"{key} shifted to {frames:+d}" for key, frames in totals]
    return printable(", ".join(dict.fromkeys(parts)))


def _describe(edit: Edit) -> str:
    rows = "rows {}:{}".format(*edit.rows) if edit.rows else ""
    sentences = {
        "mark": f"{rows} bad for {edit.name}",
        "unmark": f"{rows} no longer bad for {edit.name}",
        "span": f"{rows} without a text" if edit.value is None else f"{rows} labelled {edit.value}",
        "dismiss": f"{edit.name} dismissed in {rows}",
        "excluded": "excluded" if edit.value else "included",
    }
    value = "removed" if edit.value is None else as_text(edit.value)
    return sentences.get(edit.kind, f"{edit.name or edit.kind} {value}")


def _label(episode: Episode, request: Label, remarks: list[str]) -> bool:
    """The later edit wins, as everywhere, and a remark says what it replaced."""
    names_rows = request.bad or request.unmark or request.span or request.unspan or request.dismiss
    if names_rows and request.seen.arrays != episode.row["arrays"]:
        raise ConflictError("The episode was shifted or replaced since you chose these rows. Choose them again.")
    arguments: dict[str, Any] = {name: getattr(request, name) for name in Label.__struct_fields__ if name != "seen"}
    arguments["fields"] = fields_asked(arguments.pop("field"), episode.record.labels.fields)
    if request.outcome and episode.row["outcome"] not in (request.seen.outcome, request.outcome, None):
        remarks.append(printable(f"This replaced the outcome {episode.row['outcome']}, which was set elsewhere."))
    elif request.seen.record != episode.row["record"]:
        remarks.append("The episode was also changed elsewhere.")
    if rows := request.span:
        under = [span["reason"] for span in episode.row["spans"] if span["start"] < rows[1] and rows[0] < span["stop"]]
        if others := [text for text in dict.fromkeys(under) if text != request.text]:
            remarks.append(printable(f"In these rows, this replaced the text {', '.join(others)}."))
    return bool(label(episode, **arguments))


def _shift(episode: Episode, request: Shift, remarks: list[str]) -> bool:
    if request.seen.arrays != episode.row["arrays"]:
        raise ConflictError(
            "The episode was shifted or replaced elsewhere. Check the pictures, and try the shift again."
        )
    summary = shift(episode, request.streams, request.frames, reason="by eye, in the viewer", progress=False)
    if summary.marks_left:
        remarks.append("Your marks and spans stayed on their rows. The frames that you marked are still bad too.")
    if summary.derived_stale:
        names = printable(", ".join(summary.derived_stale))
        remarks.append(f"These derived columns are left out until you compute them again: {names}.")
    return bool(summary.totals)


@contextmanager
def _warnings_of_this_thread() -> Iterator[list[str]]:
    remarks, thread, show = list[str](), threading.current_thread(), warnings.showwarning

    def keep(message: Warning | str, *rest: Any, **more: Any) -> None:
        if threading.current_thread() is thread:
            remarks.append(printable(str(message)))
        else:
            show(message, *rest, **more)

    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = keep
        yield remarks
