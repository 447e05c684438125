"""Edits: choosing episodes is reading, and changing them is writing."""

import os
import shlex
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from epireel.common.progress import Progress
from epireel.common.text import Lines, plain_text, printable
from epireel.converters.pipeline.summary import look_alike, new_classes
from epireel.converters.writing import edit_log
from epireel.converters.writing.edit_log import LABELLED
from epireel.converters.writing.labels import label_episodes, undo_last
from epireel.edits import columns
from epireel.edits.columns import checked_name
from epireel.edits.removal import remove_chosen
from epireel.edits.request import LabelRequest, Ranges
from epireel.readers.episode import Episode
from epireel.readers.filters import layouts
from epireel.readers.store import Store, as_store
from epireel.schema.catalog import field_names, with_fields
from epireel.schema.columns import source_index
from epireel.schema.errors import UnknownKeyError, UsageError, suggest
from epireel.schema.record import Value
from epireel.schema.snapshot import take_snapshot
from epireel.schema.storage import Location

# MERGED from remarks.py: What a user should hear about an edit that may be a slip.


def remark_on(requests: Collection[LabelRequest], catalog: pa.Table, progress: Progress) -> None:
    """`catalog` is the whole store's, before the edits. What looks like a slip is a warning."""
    outcomes = [request.values.get("outcome") for request in requests]
    for remark, is_doubtful in [*new_classes(catalog, "outcome", outcomes), *_on_fields(requests, catalog)]:
        if is_doubtful:
            warnings.warn(remark, stacklevel=3)
        else:
            progress.say(f"Note: {remark}")


def on_look_alikes(requests: Mapping[str, LabelRequest], catalog: pa.Table) -> None:
    """A recording's own text stays as it was recorded, and so may differ from a label in nothing that shows."""
    for name in LABELLED:
        given = {episode: request.values[name] for episode, request in requests.items() if name in request.values}
        pairs = zip(catalog["id"].to_pylist(), catalog[name].to_pylist(), strict=True) if given else ()
        others, texts = {text for episode, text in pairs if text and episode not in given}, set(given.values())
        for text in sorted(others - texts):
            if plain_text(text) in texts:
                flags = shlex.join(["--where", f"{name}={text}", f"--set-{name}", plain_text(text)])
                warnings.warn(
                    f"Other episodes have the {name} {text!a}, which only looks the same. To make them one: "
                    f"epireel label STORE {flags}",
                    stacklevel=3,
                )


def _on_fields(requests: Collection[LabelRequest], catalog: pa.Table) -> Iterator[tuple[str, bool]]:
    known = field_names(catalog)
    for name in dict.fromkeys(name for request in requests for name in request.fields):
        given = [value for request in requests if (value := request.fields.get(name)) is not None]
        before = catalog[name].drop_null().unique().to_pylist() if name in known else []
        if given and name not in known and (alike := look_alike(name, known)):
            yield f"{name} is a new field, beside {alike}.", True
        if len(kinds := sorted(set(map(_kind, [*before, *given])))) > 1:
            yield f"{name} has been given {' and '.join(kinds)}. While it holds both, it reads as text.", True
        seen, spellings = set(before), {value.casefold(): value for value in before if isinstance(value, str)}
        for value in dict.fromkeys(given):
            if isinstance(value, str) and value not in seen and spellings.setdefault(value.casefold(), value) != value:
                yield f"The {name} {value!r} makes a new class, beside {spellings[value.casefold()]!r}.", True


def _kind(value: Value) -> str:
    return "text" if isinstance(value, str) else "true or false" if isinstance(value, bool) else "numbers"


# MERGED from labelling.py: Edits: choosing episodes is reading, and changing them is writing.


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
) -> list[str]:
    """Edit what is said about episodes. No video is rewritten, and the edits outlive a later `convert`.

        epireel.label("store", episodes="*/episode_101500_*", outcome="failure", bad=(120, 150), reason="hand in view")
        epireel.label(store[0], span="4.5s:6s", text="reach", fields={"operator": "A"})

    Rows are (start, stop), from start up to but not including stop; or a text, such as "120:" or "4.5s:6s"; or a list
    of those. A store that is open already does not see the change: open it again.

    Args:
        store: a path or URL, a Store, a selection or an episode.
        episodes: one or more globs of ids. By default, all of `store`.
        task: the new task.
        outcome: the new outcome.
        bad: rows to mark bad. They need a `reason`.
        reason: why, or a list with one for each range. With `unmark`, only marks for this reason are taken back.
        unmark: rows in which to take back your marks, and to dismiss those of the checks and `doubtful_pairing`.
            All else that the converter found stays.
        dismiss: checks that shall never report or mark these episodes again, each as "frozen", "frozen:cam_high", or
            for some rows only "frozen:cam_high@40:90". The converter's "doubtful_pairing" is dismissed likewise.
        exclude: True leaves the episodes out of windows, statistics, splits, replay and export. False takes that back.
        span: rows to name with a `text`, such as a subtask. A row has one text, the latest.
        text: the span's, or a list with one for each.
        unspan: rows to take the text from.
        fields: your own columns of the catalog, as text, numbers or booleans. None takes away a field, or a derived
            column.
        from_csv: in place of all those, a file with a column `id`, and one for each thing to set.
        undo: in place of all those, take back the latest call that changed any of the episodes, a shift included.

    Returns:
        The ids of the episodes that changed. What looks like a slip, such as "fail" beside "failure", gets a warning.

    Raises:
        UsageError: an argument is wrong, no episode matches, or the rows are not in one. Nothing is changed then.
        StoreError: the store cannot be read or written.
    """
    request = LabelRequest.checked(locals())
    if (ways := bool(request) + bool(undo) + (from_csv is not None)) != 1:
        raise UsageError(
            "--undo and --from each go alone, without another change."
            if ways
            else "Say what to change: a task, an outcome, bad rows, a span, a field, or what to exclude or dismiss."
        )
    chosen, progress = _chosen(store, episodes, "labelled"), Progress()
    storage, ids = chosen.storage, chosen.catalog["id"].to_pylist()
    if undo:
        return undo_last(storage, ids, progress)
    whole = with_fields(take_snapshot(storage).catalog)
    if from_csv is None:
        _require_known(request, chosen, [*field_names(whole), *(name for keys in layouts(whole)[0] for name in keys)])
        requests = dict.fromkeys(ids, request)
    else:
        requests = _requests_of_sheet(from_csv, whole.filter(pc.is_in(whole["id"], pa.array(ids))), chosen, progress)
    changed = label_episodes(
        storage, requests, lambda record, at: requests[record.id].applied(storage, record, at), progress
    )
    if request.unmarks and not changed:
        raise UsageError(
            f"No mark lies in {request.unmarks[0][0]}. What the converter found cannot be taken back, but for "
            "doubtful_pairing."
        )
    remark_on([request] if request else requests.values(), whole, progress)
    on_look_alikes(requests, whole)
    return changed


def _requests_of_sheet(
    path: str | os.PathLike[str], catalog: pa.Table, chosen: Store, progress: Progress
) -> dict[str, LabelRequest]:
    from epireel.edits.sheets import SheetOfLabels

    sheet = SheetOfLabels(path, catalog, chosen)
    for remark in sheet.remarks:
        progress.say(Lines(f"Note: {printable(remark)}"))
    return {episode_id: request for episode_id, request in sheet.requests.items() if request}


def _require_known(request: LabelRequest, chosen: Store, names: list[str]) -> None:
    keys = list(dict.fromkeys(name for each in layouts(chosen.catalog)[0] for name in each))
    for (_, key), _ in request.dismissals:
        if key is not None and key not in keys:
            raise UnknownKeyError(f"No chosen episode has {key!r}. {suggest(key, keys)}")
    for name, value in request.fields.items():
        if (
            value is None
            and name not in names
            and not any(name in edit_log.columns_of(e.record.labels) for e in chosen)
        ):
            raise UnknownKeyError(f"The store has no field or derived column {name!r}. {suggest(name, names)}")


def _chosen(store: Store | Episode | Location, episodes: str | Iterable[str] | None, done: str) -> Store:
    chosen = as_store(store).select(episodes=episodes)
    if not len(chosen):
        raise UsageError(f"No episode matches, so nothing was {done}.")
    return chosen


def remove(store: Store | Episode | Location, *, episodes: str | Iterable[str] | None = None) -> list[str]:
    """Delete episodes for good, with their labels. Nothing is asked, and there is no undo.

        epireel.remove(store.select(outcome="discard"))

    The recordings are not touched. A later `convert` leaves them out, unless `restore` names them. To leave episodes
    out and keep them, use `label(..., exclude=True)`.

    Args:
        store: a selection or an episode; or a path or URL, with `episodes`.
        episodes: one or more globs of ids.

    Returns:
        Their ids.

    Raises:
        UsageError: no episode matches, or one was edited or replaced since it was chosen. Nothing is removed then.
        StoreError: the store cannot be read or written.
    """
    if episodes is None and not isinstance(store, Store | Episode):
        raise UsageError('Say which episodes to remove, with a selection or episodes=. For all: episodes="*".')
    chosen = _chosen(store, episodes, "removed")
    if chosen.part:
        raise UsageError("One side of source_split() has parts of episodes, and only whole ones can be removed.")
    rows = chosen.catalog.to_pylist()
    remove_chosen(chosen.storage, rows, Progress())
    return [row["id"] for row in rows]


def add_column(
    store: Store | Episode | Location,
    name: str,
    function: Callable[[Episode], Any],
    *,
    episodes: str | Iterable[str] | None = None,
    progress: bool = True,
) -> list[str]:
    """Store a column that you compute from each episode, such as a reward. It is then a key like any other.

        epireel.add_column("store", "speed", lambda episode: np.abs(np.gradient(episode["state"], axis=0)).sum(axis=1))

    The values are kept, and not the function. Calling it again replaces them, `label(..., undo=True)` brings back the
    earlier ones, and `label(..., fields={name: None})` takes the column away. Open the store again to see it.
    After a shift of a key that the function read, the column is left out until you compute it again.

    Args:
        store: a path or URL, a Store, a selection or an episode.
        name: the column's.
        function: gets an Episode, and gives a number or an array of numbers for each of its rows.
        episodes: one or more globs of ids. By default, all of `store`, excluded ones too.
        progress: show a bar on stderr.

    Returns:
        The ids of the episodes that changed.

    Raises:
        UsageError: the name is taken, or the values do not fit. Nothing is changed then, nor if the function raises.
        StoreError: the store cannot be read or written.
    """
    name, chosen = checked_name(name), _chosen(store, episodes, "added")
    if not callable(function):
        raise UsageError(f"function must be a function of one episode, not a {type(function).__name__}.")
    if name in field_names(chosen.catalog):
        raise UsageError(f"{name} is a field of this store, so a column cannot have that name.")
    return columns.add_column(chosen, name, lambda data, read: function(_Watched(data, read)), Progress(progress))


class _Watched(Episode):
    """It notes the keys that are read."""

    def __init__(self, data: Episode, read: set[str]) -> None:
        super().__init__(data.store, data.row)
        self._plain, self._streams, self._read = data, data.record.streams, read

    def __getitem__(self, key: str) -> Any:
        values = self._plain[key]
        self._read.add(key)
        return values

    @property
    def table(self) -> pa.Table:
        """Any of its columns may be used. The frames' numbers say nothing of their pictures."""
        table = super().table
        self._read.update(set(table.column_names) - set(map(source_index, self._streams)))
        return table
