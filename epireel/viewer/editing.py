"""The edits that a page may ask for. Each is one call of `epireel.label` or `epireel.shift`."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, Any

from msgspec import Meta, Struct

from epireel.common.text import printable
from epireel.public.labelling import label
from epireel.public.shifting import shift
from epireel.readers.episode import Episode
from epireel.schema.errors import EpireelError, StoreError
from epireel.viewer.history import LastEdit, last_edit
from epireel.viewer.live import LiveStore

Rows = tuple[int, int]


class ConflictError(EpireelError):
    """The episode is no longer as the page shows it."""


class Seen(Struct, frozen=True):
    """What the page showed of its episode."""

    record: str
    arrays: str
    outcome: str | None

    @classmethod
    def of(cls, data: Episode) -> "Seen":
        return cls(data.row["record"], data.row["arrays"], data.row["outcome"])


class Label(Struct, frozen=True, tag="label", forbid_unknown_fields=True):
    """Arguments of `epireel.label`. None of these names a file, or another episode."""

    seen: Seen
    outcome: str | None = None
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


class Undo(Struct, frozen=True, tag="undo", forbid_unknown_fields=True):
    at: Annotated[str, Meta(pattern=r"^[0-9]{1,19}$")]
    """The time of the edit that is meant."""


Request = Label | Shift | Undo


class Saved(Struct, frozen=True):
    said: str
    remarks: list[str]
    at: str | None = None
    """What to name in order to undo it."""


def save(store: LiveStore, page: str, request: Request) -> Saved:
    """One at a time. It waits for the store's lock."""
    if not isinstance(request, Label):
        # These depend on the episode's state, so a running convert must end before that is looked at.
        with store.last.selection.storage.lock(lambda: None):
            pass
    data = store.current(surely=True).episode(page)
    if isinstance(request, Undo):
        return _undo(store, data, request)
    with _warnings_of_this_thread() as remarks:
        has_changed = _shift(data, request, remarks) if isinstance(request, Shift) else _label(data, request, remarks)
    made: LastEdit | None = None
    with suppress(EpireelError):  # it is saved, whatever fails now
        made = last_edit(store.current(surely=True).episode(page))
    if not has_changed:
        return Saved("It was so already.", remarks)
    return Saved(f"Saved: {made.words}.", remarks, made.at) if made else Saved("Saved.", remarks)


def _label(data: Episode, request: Label, remarks: list[str]) -> bool:
    """The later edit wins, as everywhere, and the person hears what it replaced."""
    is_of_rows = request.bad or request.unmark or request.span or request.unspan or request.dismiss
    if is_of_rows and request.seen.arrays != data.row["arrays"]:
        raise ConflictError("The episode was shifted or replaced since you chose these rows. Choose them again.")
    arguments: dict[str, Any] = {name: getattr(request, name) for name in Label.__struct_fields__ if name != "seen"}
    if request.outcome and data.row["outcome"] not in (request.seen.outcome, request.outcome, None):
        remarks.append(printable(f"This replaced the outcome {data.row['outcome']}, which was set elsewhere."))
    elif request.seen.record != data.row["record"]:
        remarks.append("The episode had been changed elsewhere too.")
    if rows := request.span:
        under = [span["reason"] for span in data.row["spans"] if span["start"] < rows[1] and rows[0] < span["stop"]]
        if others := [text for text in dict.fromkeys(under) if text != request.text]:
            remarks.append(printable(f"In these rows it replaced {', '.join(others)}."))
    return bool(label(data, **arguments))


def _shift(data: Episode, request: Shift, remarks: list[str]) -> bool:
    if request.seen.arrays != data.row["arrays"]:
        raise ConflictError("The episode was shifted or replaced elsewhere. Try the shift on what it shows now.")
    summary = shift(data, request.streams, request.frames, reason="by eye, in the viewer", progress=False)
    if summary.marks_left:
        remarks.append("Your marks and spans stayed on their rows. The frames that you marked are still bad too.")
    if summary.derived_stale:
        remarks.append(printable(f"Left out until it is computed again: {', '.join(summary.derived_stale)}."))
    return bool(summary.totals)


def _undo(store: LiveStore, data: Episode, request: Undo) -> Saved:
    if (last := last_edit(data)) is None or int(last.at) < int(request.at):
        raise ConflictError("That edit has been taken back already.")
    if last.at != request.at:
        raise ConflictError(f"The episode was edited elsewhere since: {last.words}. Nothing was taken back.")
    label(data, undo=True)
    with suppress(StoreError):
        store.current(surely=True)
    return Saved(f"Took back: {last.words}.", [])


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
