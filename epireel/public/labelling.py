"""`epireel.label`: choosing episodes is reading, and relabelling them is writing."""

from collections.abc import Iterable

from ..common.progress import Progress
from ..converters.writing.labels import label_change, label_episodes
from ..schema.errors import UsageError
from ..schema.storage import Location
from .stores import Store, selection_of


def label(
    store: Store | Location,
    *,
    episodes: str | Iterable[str] | None = None,
    task: str | None = None,
    outcome: str | None = None,
    bad: tuple[int, int] | None = None,
    reason: str | None = None,
    unmark: tuple[int, int] | None = None,
) -> list[str]:
    """Label a store's episodes, or a selection's, and give the ids of those that changed.

    `bad` marks the rows [start, stop) for a `reason`. `unmark` takes marks in such a range back, with `reason` only
    those. A store that is open already does not see the change: open it again.
    """
    change = label_change(task, outcome, bad, reason, unmark)
    chosen = selection_of(store).select(None, episodes, (), {})
    if not len(chosen):
        raise UsageError("No episode matches, so nothing was labelled.")
    changed = label_episodes(chosen.storage, chosen.catalog["id"].to_pylist(), change, Progress())
    if unmark is not None and not changed:
        raise UsageError(f"No mark lies in {unmark[0]}:{unmark[1]}. What the converter found cannot be taken back.")
    return changed
