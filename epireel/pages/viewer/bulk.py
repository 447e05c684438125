"""An edit of several episodes that were chosen in the list. It is one call of the store's log, and is undone as one."""

import warnings
from collections.abc import Collection
from contextlib import suppress
from itertools import takewhile
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from epireel.common.progress import Progress
from epireel.common.text import counted, plain_text, printable
from epireel.edits.labels import label
from epireel.edits.request import parse_value
from epireel.edits.undo import take_back
from epireel.pages.overview import page_name, without_paths
from epireel.pages.viewer.editing import ConflictError, LiveStore
from epireel.readers.store import Store
from epireel.schema import history, layout
from epireel.schema.catalog import as_text, field_names
from epireel.schema.errors import StoreError, UsageError
from epireel.schema.history import Effect, Kind
from epireel.schema.record import Count
from epireel.schema.storage import Storage

MOST_EPISODES = 50_000
MOST_BODY_BYTES = 100 * MOST_EPISODES


class Label(Struct, frozen=True, tag="label", forbid_unknown_fields=True):
    pages: list[str]
    outcome: str | None = None
    task: str | None = None
    exclude: bool | None = None
    field: tuple[str, str | None] | None = None
    """A name, and a value as typed after `--set NAME=`. None removes the field."""


class TakeBack(Struct, frozen=True, tag="take back", forbid_unknown_fields=True):
    """Undoes a label's call, or redoes what an undo's call took back."""

    call: Count


class Saved(Struct, frozen=True):
    what: str | None
    """What a label changed, or None if nothing."""
    remarks: list[str]
    call: int | None
    """The new call's number in the log."""


def parse(body: bytes) -> Label | TakeBack:
    request: Label | TakeBack = msgspec.json.decode(body, type=Label | TakeBack)
    if isinstance(request, Label) and len(request.pages) > MOST_EPISODES:
        raise UsageError(f"The viewer edits up to {MOST_EPISODES:,} episodes at once. For more, use `epireel label`.")
    return request


def save(store: LiveStore, request: Label | TakeBack) -> Saved:
    """Call it for one edit at a time. It waits for the store's lock."""
    whole = store.current(force=True).selection
    saved = _label(whole, request) if isinstance(request, Label) else _take_back(whole, request.call)
    with suppress(StoreError):  # it is saved, whatever fails now
        store.current(force=True)
    return saved


def _label(whole: Store, request: Label) -> Saved:
    chosen, last = _with_pages(whole, set(request.pages)), history.last_number(whole.storage)
    if gone := len(set(request.pages)) - len(chosen):
        raise ConflictError(f"The store no longer has {gone:,} of the chosen episodes. Nothing was changed.")
    texts = {name: text for name in ("outcome", "task") if (text := getattr(request, name)) is not None}
    fields: dict[str, Any] = {}
    if request.field:
        name, text = request.field
        if text is None and name not in field_names(whole.catalog):  # `label` would also delete a derived column
            raise UsageError(f"No episode has a field {name!r}.")
        fields[name] = None if text is None else parse_value(text)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        changed = label(chosen, **texts, exclude=request.exclude, fields=fields)
    remarks = [without_paths(str(each.message), whole) for each in caught if each.category is UserWarning]
    if not changed:
        return Saved(None, list(map(printable, remarks)), None)
    extent = counted(len(changed), "episode")
    parts = [] if request.exclude is None else [f"{'excluded' if request.exclude else 'included'} {extent}"]
    for name, value in (texts | fields).items():
        parts.append(
            f"removed {name} from {extent}" if value is None else f"set {name} to {as_text(value)} in {extent}"
        )
        before = chosen.catalog[name].drop_null().to_pylist() if name in chosen.catalog.column_names else []
        if value is not None and (count := sum(each not in (value, plain_text(as_text(value))) for each in before)):
            remarks.append(f"This replaced another {name} in {counted(count, 'episode')}.")
    if same := len(chosen) - len(changed):
        remarks.append(f"{counted(same, 'other chosen episode')} needed no change.")
    what = printable(", ".join(parts))
    return Saved(what, list(map(printable, remarks)), _own_call(whole.storage, last, Kind.LABEL, changed))


def _take_back(whole: Store, number: int) -> Saved:
    call, last = history.read_call(whole.storage, number), history.last_number(whole.storage)
    if call is None or call.kind not in (Kind.LABEL, Kind.UNDO):
        raise UsageError(f"The store's log has no label or undo with the number {number}.")
    kind = Kind.UNDO if call.kind == Kind.LABEL else Kind.REDO
    try:  # with episodes named, it reaches past later calls that changed none of them
        ids = take_back(_with_pages(whole, call.keys(Effect.CHANGED)), "*", kind, Progress(False), call.at).ids
    except UsageError:
        raise ConflictError(
            "Some of its episodes were changed since, or it was taken back elsewhere. `epireel log` lists the calls."
        ) from None
    return Saved(None, [], _own_call(whole.storage, last, kind, ids))


def _with_pages(whole: Store, pages: Collection[str]) -> Store:
    return whole.where(np.array([page_name(path) in pages for path in whole.catalog["record"].to_pylist()], bool))


def _own_call(storage: Storage, after: int, kind: Kind, ids: list[str]) -> int | None:
    """Another writer may have come just before or after it."""
    keys = set(map(layout.record_key, ids))
    since = takewhile(lambda call: call.number > after, history.calls_from(storage, history.last_number(storage)))
    own = [call.number for call in since if call.kind == kind and call.keys(Effect.CHANGED) == keys]
    return own[0] if len(own) == 1 else None
