"""An edit of several episodes that were chosen in the list. It is one call of the store's log, and is undone as one."""

import warnings
from contextlib import suppress

import msgspec
from msgspec import Struct

from epireel.common.text import counted, plain_text, printable
from epireel.edits.labels import label
from epireel.pages.overview import without_paths
from epireel.pages.viewer.editing import Field, fields_asked
from epireel.pages.viewer.live_store import ConflictError, LiveStore, StoreSnapshot
from epireel.pages.viewer.undoing import Saved, TakeBack, own_call
from epireel.schema import history
from epireel.schema.catalog import as_text, field_names
from epireel.schema.errors import StoreError, UsageError
from epireel.schema.history import Kind

MOST_EPISODES = 50_000
MOST_BODY_BYTES = 100 * MOST_EPISODES


class Label(Struct, frozen=True, tag="label", forbid_unknown_fields=True):
    pages: list[str]
    outcome: str | None = None
    task: str | None = None
    exclude: bool | None = None
    field: Field | None = None


def parse(body: bytes) -> Label | TakeBack:
    request: Label | TakeBack = msgspec.json.decode(body, type=Label | TakeBack)
    if isinstance(request, Label) and len(request.pages) > MOST_EPISODES:
        raise UsageError(f"The viewer edits up to {MOST_EPISODES:,} episodes at once. For more, use `epireel label`.")
    return request


def save(store: LiveStore, request: Label) -> Saved:
    """Call it for one edit at a time. It waits for the store's lock."""
    saved = _label(store.current(force=True), request)
    with suppress(StoreError):  # it is saved, whatever fails now
        store.current(force=True)
    return saved


def _label(now: StoreSnapshot, request: Label) -> Saved:
    whole, chosen = now.selection, now.with_pages(set(request.pages))
    if gone := len(set(request.pages)) - len(chosen):
        raise ConflictError(f"The store no longer has {gone:,} of the chosen episodes. Nothing was changed.")
    texts = {name: text for name in ("outcome", "task") if (text := getattr(request, name)) is not None}
    fields, last = fields_asked(request.field, field_names(whole.catalog)), history.last_number(whole.storage)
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
    call = own_call(whole.storage, last, Kind.LABEL, changed)
    return Saved(printable(", ".join(parts)), list(map(printable, remarks)), call.number if call else None)
