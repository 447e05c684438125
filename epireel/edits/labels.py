"""`epireel.label`: tasks, outcomes, marks, spans, fields and exclusions, with warnings about likely typos."""

import os
import shlex
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from epireel.common.progress import Progress
from epireel.common.text import Lines, as_list, plain_text, printable
from epireel.converters.writing import edit_log
from epireel.converters.writing.labels import look_alike, new_classes
from epireel.edits.calls import choose_episodes, edit_episodes
from epireel.edits.request import (
    LabelRequest,
    Ranges,
    parse_dismissal,
    parse_fields,
    parse_marks,
    parse_spans,
    parse_values,
)
from epireel.edits.undo import take_back
from epireel.readers.episode import Episode
from epireel.readers.filters import layouts
from epireel.readers.opened import open_catalog
from epireel.readers.store import Store
from epireel.schema.catalog import field_names
from epireel.schema.errors import UnknownKeyError, UsageError, suggest
from epireel.schema.history import Kind
from epireel.schema.record import Value
from epireel.schema.snapshot import take_snapshot
from epireel.schema.storage import Location


def label(
    store: Store | Episode | Location,
    *,
    episodes: str | Iterable[str] | None = None,
    task: str | None = None,
    outcome: str | None = None,
    bad: Ranges = None,
    reason: str | Sequence[str] | None = None,
    unmark: Ranges = None,
    dismiss: str | Iterable[str] = (),
    exclude: bool | None = None,
    span: Ranges = None,
    text: str | Sequence[str] | None = None,
    unspan: Ranges = None,
    fields: Mapping[str, str | float | bool | None] | None = None,
    from_csv: str | os.PathLike[str] | None = None,
    undo: bool = False,
    redo: bool = False,
) -> list[str]:
    """Change the labels of episodes. No video is rewritten, and a later `convert` keeps the edits.

        epireel.label("store", episodes="*/episode_101500_*", outcome="failure", bad=(120, 150), reason="hand in view")
        epireel.label(store[0], span="4.5s:6s", text="reach", fields={"operator": "A"})

    Rows are given as (start, stop), without stop itself; as a text, such as "120:" or "4.5s:6s"; or as a list of those.
    Seconds count from the episode's first row, by the rows' own times. Texts are stored in Unicode's NFC, with ordinary
    spaces and without invisible characters. `episode.metadata["labels"]["edits"]` has each edit and its time.
    A store that is already open does not see the change: open it again.

    Args:
        store: a path or URL, a Store, a selection or an episode.
        episodes: one or more globs of ids. By default, all of `store`.
        task: the new task.
        outcome: the new outcome.
        bad: rows to mark bad. They need a `reason`.
        reason: why, or a list with one for each range. With `unmark`, only marks with this reason are removed.
        unmark: rows in which to remove your marks, and to dismiss those of the checks and `doubtful_pairing`.
            All other findings of the converter stay.
        dismiss: checks that must not report or mark these episodes again, each as "frozen", "frozen:cam_high", or
            for some rows only "frozen:cam_high@40:90". The converter's "doubtful_pairing" is dismissed in the same way.
        exclude: True leaves the episodes out of windows, statistics, splits, replay and export. They stay in the
            catalog, and still open. False includes them again.
        span: rows to name with a `text`, such as a subtask. A row has one text, the latest, in the column `span`.
        text: the span's text, or a list with one for each span.
        unspan: rows whose text to remove.
        fields: your own columns of the catalog, as text, numbers or booleans. A field with values of several kinds
            reads as text. None removes a field or a derived column. The old value stays in this store's history, for
            `undo`, but goes into no copy.
        from_csv: instead of all those, a sheet as `epireel info --csv` writes it, or your own. It needs a column `id`.
            `task`, `outcome` and `excluded` set those labels. `start` and `stop` give a span with `text`, or bad rows
            with `reason`. Any other column is a field. Empty cells, and cells that nobody changed, set nothing.
        undo: instead of all those, take back the store's newest call, of any kind, and say which. It is refused if
            that call removed or added episodes. With `episodes`, a selection or an episode, it takes back the newest
            call that changed any of those, and only in those. Repeat it to go further back.
        redo: likewise, take back the newest undo, if no other call has changed the episodes since.

    Returns:
        The ids of the episodes that changed. A likely typo, such as "fail" beside "failure", gets a warning.

    Raises:
        UsageError: an argument is wrong, no episode matches, or an episode lacks the rows. Nothing is changed then.
        StoreError: the store cannot be read or written.
    """
    marks, unmarks = parse_marks(bad, unmark, reason)
    request = LabelRequest(
        values=parse_values(task, outcome, exclude),
        fields=parse_fields(fields),
        marks=marks,
        unmarks=unmarks,
        spans=parse_spans(span, unspan, text),
        dismissals=[parse_dismissal(each) for each in as_list(dismiss or ())],
    )
    modes = [bool(request), bool(undo), bool(redo), from_csv is not None].count(True)
    if not modes:
        raise UsageError(
            "Say what to change: a task, an outcome, bad rows, a span, a field, or what to exclude or dismiss."
        )
    if modes > 1:
        raise UsageError("--undo, --redo and --from cannot be combined with each other, or with another change.")
    progress = Progress()
    if undo or redo:
        undone = take_back(store, episodes, Kind.REDO if redo else Kind.UNDO, progress)
        progress.say(undone.text)
        return undone.ids
    chosen = choose_episodes(store, episodes, "labelled")
    storage, ids = chosen.storage, chosen.catalog["id"].to_pylist()
    opened, catalog = open_catalog(storage, take_snapshot(storage))
    if from_csv is None:
        _require_known_names(request, chosen, catalog)
        requests = dict.fromkeys(ids, request)
    else:
        # Not `chosen`, which may have been opened long ago: the sheet is compared with the logs as they are now.
        current = Store(opened, catalog.filter(pc.is_in(catalog["id"], pa.array(ids))))
        requests = _requests_of_sheet(from_csv, current, progress)
    topics = ", ".join(dict.fromkeys(topic for each in requests.values() for topic in each.topics()))
    changed = edit_episodes(
        storage,
        requests,
        lambda record, at: requests[record.id].apply(storage, record, at),
        Kind.LABEL,
        topics,
        progress,
    )
    if unmarks and not changed:
        raise UsageError(
            f"There is no mark in {unmarks[0][0]}. The converter's findings cannot be taken back, except for "
            "doubtful_pairing."
        )
    _report_typos([request] if request else requests.values(), catalog, progress)
    _warn_of_invisible_differences(requests, catalog)
    return changed


def _require_known_names(request: LabelRequest, chosen: Store, catalog: pa.Table) -> None:
    """The keys to dismiss a check for, and the fields to remove."""
    keys = list(dict.fromkeys(name for each in layouts(chosen.catalog)[0] for name in each))
    for (_, key), _ in request.dismissals:
        if key is not None and key not in keys:
            raise UnknownKeyError(f"No chosen episode has {key!r}. {suggest(key, keys)}")
    names = [*field_names(catalog), *(name for each in layouts(catalog)[0] for name in each)]
    for name in (name for name, value in request.fields.items() if value is None and name not in names):
        # The catalog does not list a stale column.
        if not any(name in edit_log.columns_of(episode.record.labels) for episode in chosen):
            raise UnknownKeyError(f"The store has no field or derived column {name!r}. {suggest(name, names)}")


def _requests_of_sheet(path: str | os.PathLike[str], store: Store, progress: Progress) -> dict[str, LabelRequest]:
    from epireel.edits.sheets import SheetImport

    sheet = SheetImport(path, store)
    for note in sheet.notes:
        progress.say(Lines(f"Note: {printable(note)}"))
    return {episode_id: request for episode_id, request in sheet.requests.items() if request}


def _report_typos(requests: Collection[LabelRequest], catalog: pa.Table, progress: Progress) -> None:
    """`catalog` is the whole store's, before the edits. A new outcome gets a note, and a likely typo a warning."""
    outcomes = [request.values.get("outcome") for request in requests]
    for message, is_likely_typo in new_classes(catalog, "outcome", outcomes):
        if is_likely_typo:
            warnings.warn(message, stacklevel=3)
        else:
            progress.say(f"Note: {message}")
    for message in _typos_in_fields(requests, catalog):
        warnings.warn(message, stacklevel=3)


def _typos_in_fields(requests: Collection[LabelRequest], catalog: pa.Table) -> Iterator[str]:
    known = field_names(catalog)
    for name in dict.fromkeys(name for request in requests for name in request.fields):
        given = [value for request in requests if (value := request.fields.get(name)) is not None]
        before = catalog[name].drop_null().unique().to_pylist() if name in known else []
        if given and name not in known and (alike := look_alike(name, known)):
            yield f"{name} is a new field, but similar to {alike}. Did you mean that one?"
        if len(kinds := sorted(set(map(_kind, [*before, *given])))) > 1:
            yield f"{name} has been given {' and '.join(kinds)}. While it has both, it reads as text."
        seen, spellings = set(before), {value.casefold(): value for value in before if isinstance(value, str)}
        for value in dict.fromkeys(given):
            if isinstance(value, str) and value not in seen and spellings.setdefault(value.casefold(), value) != value:
                yield f"The {name} {value!r} is a new class, but similar to {spellings[value.casefold()]!r}."


def _kind(value: Value) -> str:
    return "text" if isinstance(value, str) else "true or false" if isinstance(value, bool) else "numbers"


def _warn_of_invisible_differences(requests: Mapping[str, LabelRequest], catalog: pa.Table) -> None:
    """A recording's own text stays as it was recorded, so it may look like a label and still differ from it."""
    for name in edit_log.TEXT_LABELS:
        given = {episode: request.values[name] for episode, request in requests.items() if name in request.values}
        pairs = zip(catalog["id"].to_pylist(), catalog[name].to_pylist(), strict=True) if given else ()
        others, texts = {text for episode, text in pairs if text and episode not in given}, set(given.values())
        for text in sorted(others - texts):
            if plain_text(text) in texts:
                flags = shlex.join(["--where", f"{name}={text}", f"--set-{name}", plain_text(text)])
                warnings.warn(
                    f"Other episodes have the {name} {text!a}, which looks the same but has other characters. To merge "
                    f"the two: "
                    f"epireel label STORE {flags}",
                    stacklevel=3,
                )
