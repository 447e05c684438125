"""Undo and redo in the viewer. A tab names one of its own calls, so it never takes back what was done elsewhere."""

from contextlib import suppress
from itertools import takewhile

from msgspec import Struct

from epireel.common.progress import Progress
from epireel.edits.undo import take_back
from epireel.pages.viewer.live_store import ConflictError, LiveStore
from epireel.schema import history, layout
from epireel.schema.errors import StoreError, UsageError
from epireel.schema.history import Call, Effect, Kind
from epireel.schema.record import Count
from epireel.schema.storage import Storage


class TakeBack(Struct, frozen=True, tag="take back", forbid_unknown_fields=True):
    """Undoes an edit's call, or redoes what an undo's call took back."""

    call: Count


class Saved(Struct, frozen=True):
    """The answer to every request that writes."""

    what: str | None
    """What an edit changed, or None if nothing."""
    remarks: list[str]
    call: int | None
    """The new call's number in the log."""


def save(store: LiveStore, request: TakeBack) -> Saved:
    now = store.current(force=True)
    storage = now.selection.storage
    call, last = history.read_call(storage, request.call), history.last_number(storage)
    if call is None or call.kind not in (Kind.LABEL, Kind.SHIFT, Kind.UNDO):
        raise UsageError(f"The store's log has no label, shift or undo with the number {request.call}.")
    kind = Kind.REDO if call.kind == Kind.UNDO else Kind.UNDO
    try:  # with episodes named, it reaches past later calls that changed none of them
        ids = take_back(now.with_pages(call.keys(Effect.CHANGED)), "*", kind, Progress(False), call.at).ids
    except UsageError:
        raise ConflictError(
            "A later change is in the way, or it was taken back elsewhere. `epireel log` lists the calls."
        ) from None
    with suppress(StoreError):  # it is saved, whatever fails now
        store.current(force=True)
    own = own_call(storage, last, kind, ids)
    return Saved(None, [], own.number if own else None)


def own_call(storage: Storage, after: int, kind: Kind, ids: list[str]) -> Call | None:
    """The call that has just changed these episodes. Another writer may have come just before or after it."""
    keys = set(map(layout.record_key, ids))
    since = takewhile(lambda call: call.number > after, history.calls_from(storage, history.last_number(storage)))
    own = [call for call in since if call.kind == kind and call.keys(Effect.CHANGED) == keys]
    return own[0] if len(own) == 1 else None
